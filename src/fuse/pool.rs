//! Decides which threads read requests.
//!
//! Waking a sleeping thread costs more than most requests do. So one thread serves alone and polls
//! briefly for the next request before it sleeps, while the others stay parked here, where the
//! kernel does not wake them. One is let go when requests queue up or a handler takes long.
//!
//! While a lone caller is followed (see `affinity`), all of them are parked, and the follower serves.
//! It is not counted among the threads that are awake or busy.

use std::cell::OnceCell;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::affinity::Callers;
use super::follower::Follower;
use crate::store::Store;
use crate::sys::{cores, stream};

/// How long to poll for the next request.
const SPIN: Duration = Duration::from_micros(100);

/// After this many requests in a row that were already waiting, another thread joins in.
const BACKLOG: u32 = 8;
const MOST_SERVING: usize = 6;

pub struct ThreadPool {
    device: OwnedFd,
    store: Arc<Store>,
    pub cores: usize,
    /// All cores are busy, so that polling would only take time from the callers.
    is_crowded: AtomicBool,
    pub scheduling: Scheduling,
    pub callers: Callers,
    follower: Option<Follower>,
    /// Threads that are not parked, and those of them that are inside a handler.
    awake: AtomicUsize,
    busy: AtomicUsize,
    handled: AtomicU64,
    /// How many parked threads may go.
    passes: Mutex<usize>,
    released: Condvar,
    watchdog_asleep: AtomicBool,
    pub watchdog: std::sync::OnceLock<std::thread::Thread>,
    pub threads: usize,
    /// Each thread parks after its next request.
    is_retiring: AtomicBool,
    pub first_request: super::takeover::FirstRequest,
}

/// Held by a handler. Dropping it, after the reply, is when the thread polls or parks.
pub struct RequestGuard<'a>(&'a ThreadPool);

/// Tells the daemon when a serving thread ends, which is when the mount has gone.
struct OnThreadExit(Arc<dyn Fn() + Send + Sync>);

impl Drop for OnThreadExit {
    fn drop(&mut self) {
        (self.0)();
    }
}

thread_local! {
    static STREAK: std::cell::Cell<u32> = const { std::cell::Cell::new(0) };
    static ON_EXIT: OnceCell<OnThreadExit> = const { OnceCell::new() };
}

impl ThreadPool {
    pub fn new(device: OwnedFd, store: Arc<Store>) -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let threads = cores.min(MOST_SERVING) + 8;
        let scheduling = Scheduling::from_environment();
        Self {
            device,
            store,
            cores,
            is_crowded: false.into(),
            scheduling,
            callers: Callers::default(),
            follower: (scheduling.follow && cores > 1)
                .then(Follower::new)
                .flatten(),
            awake: threads.into(),
            busy: 0.into(),
            handled: 0.into(),
            passes: 0.into(),
            released: Condvar::new(),
            watchdog_asleep: false.into(),
            watchdog: std::sync::OnceLock::new(),
            is_retiring: false.into(),
            first_request: super::takeover::FirstRequest::new(),
            threads,
        }
    }

    /// Half of the cores are left to the callers.
    fn most_serving(&self) -> usize {
        (self.cores / 2).clamp(1, MOST_SERVING)
    }

    pub fn retire(&self) {
        let _no_release = self.passes.lock();
        self.is_retiring.store(true, SeqCst);
        self.follower.as_ref().map(Follower::end_duty);
    }

    /// Whether no thread will read another request.
    pub fn has_retired(&self) -> bool {
        self.awake.load(SeqCst) == 0 && self.follower.iter().all(Follower::is_parked)
    }

    pub fn handled(&self) -> u64 {
        self.handled.load(SeqCst)
    }

    /// Whether a thread other than the follower is inside a handler.
    pub fn is_busy(&self) -> bool {
        self.busy.load(SeqCst) > 0
    }

    pub fn set_crowded(&self, is_crowded: bool) {
        self.is_crowded.store(is_crowded, SeqCst);
    }

    pub fn wake_watchdog_at_next_request(&self) {
        self.watchdog_asleep.store(true, SeqCst);
    }

    /// Has `ended` called when the current thread ends.
    pub fn on_exit(ended: &Arc<dyn Fn() + Send + Sync>) {
        ON_EXIT.with(|on_exit| _ = on_exit.get_or_init(|| OnThreadExit(ended.clone())));
    }

    pub fn begin(&self, caller: u32) -> RequestGuard<'_> {
        self.callers.note(caller);
        self.busy.fetch_add(usize::from(!cores::is_idle()), SeqCst);
        self.handled.fetch_add(1, SeqCst);
        if self.watchdog_asleep.load(SeqCst) && self.watchdog_asleep.swap(false, SeqCst) {
            self.watchdog.get().inspect(|watchdog| watchdog.unpark());
        }
        RequestGuard(self)
    }

    /// Makes sure that some thread is free to read, because this one is about to block.
    pub fn hand_over(&self) {
        self.follow(None);
        if self.awake.load(SeqCst) <= self.busy.load(SeqCst) {
            self.release(&mut self.passes.lock());
        }
    }

    fn release(&self, passes: &mut usize) {
        let has_follower = self.follower.iter().any(Follower::has_thread);
        if self.awake.load(SeqCst) + usize::from(has_follower) < self.threads
            && !self.is_retiring.load(SeqCst)
        {
            self.awake.fetch_add(1, SeqCst);
            *passes += 1;
            self.released.notify_one();
        }
    }

    fn park(&self, mut passes: MutexGuard<'_, usize>) {
        self.awake.fetch_sub(1, SeqCst);
        self.released.wait_while(&mut passes, |passes| *passes == 0);
        *passes -= 1;
    }

    pub fn is_following(&self) -> bool {
        self.follower.as_ref().and_then(Follower::core).is_some()
    }

    /// The kernel takes that core for idle. A thread that woke there would drive the caller to another.
    pub fn avoid_followed_core(&self) {
        if self.scheduling.avoid {
            self.follower.iter().for_each(Follower::avoid);
        }
    }

    /// Has the follower serve on `core` from the next request on, or with `None` relieves it at once.
    pub fn follow(&self, core: Option<usize>) {
        let Some(follower) = self.follower.as_ref().filter(|it| it.core() != core) else {
            return;
        };
        follower.move_to(core);
        if core.is_none() {
            let mut passes = self.passes.lock();
            if follower.end_duty() && self.awake.load(SeqCst) <= self.busy.load(SeqCst) {
                self.release(&mut passes);
            }
        }
    }

    /// If the follower is wanted, parks in its favour, or becomes it.
    fn give_way(&self) -> bool {
        let Some(follower) = self.follower.as_ref().filter(|_| self.is_following()) else {
            return false;
        };
        let passes = self.passes.lock();
        if !self.is_following() || self.is_retiring.load(SeqCst) {
            return false;
        }
        if follower.begin_duty() {
            self.awake.fetch_sub(1, SeqCst);
            drop(passes);
            follower.become_idle();
            self.await_request(follower);
        } else {
            self.park(passes);
        }
        true
    }

    /// The follower waits here and not in `read`, where it could get a request after it has been relieved.
    fn await_request(&self, follower: &Follower) {
        loop {
            follower.await_duty(&self.passes);
            // Mostly one is there, and a `poll` that cannot sleep costs half as much.
            let has_come = self.request_waits() || self.request_comes(None);
            if has_come && follower.is_on_duty() {
                return;
            }
        }
    }

    /// Parks, unless this is the last thread that is free to read.
    fn park_if_spare(&self, keep: usize) -> bool {
        let passes = self.passes.lock();
        if self.awake.load(SeqCst) <= self.busy.load(SeqCst) + keep {
            return false;
        }
        self.park(passes);
        true
    }

    fn request_waits(&self) -> bool {
        self.request_comes(Some(Duration::ZERO))
    }

    fn request_comes(&self, patience: Option<Duration>) -> bool {
        stream::wait_readable(&self.device, patience).unwrap_or(true)
    }
}

impl Drop for RequestGuard<'_> {
    fn drop(&mut self) {
        let pool = self.0;
        if let Some(follower) = pool.follower.as_ref().filter(|_| cores::is_idle()) {
            return pool.await_request(follower);
        }
        pool.busy.fetch_sub(1, SeqCst);
        if pool.is_retiring.load(SeqCst) {
            return pool.park(pool.passes.lock());
        }
        let most_serving = pool.most_serving();
        if pool.awake.load(SeqCst) > most_serving && pool.park_if_spare(most_serving) {
            return;
        }
        if pool.give_way() {
            return;
        }
        if pool.request_waits() {
            STREAK.set(STREAK.get() + 1);
            if STREAK.get() >= BACKLOG && pool.awake.load(SeqCst) < most_serving {
                STREAK.set(0);
                pool.release(&mut pool.passes.lock());
            }
            return;
        }
        STREAK.set(0);
        if pool.awake.load(SeqCst) > 1 && pool.park_if_spare(1) {
            return;
        }
        let began = Instant::now();
        let may_spin = pool.scheduling.poll && pool.cores > 1;
        while may_spin && !pool.is_crowded.load(SeqCst) && began.elapsed() < SPIN {
            if pool.request_waits() {
                return;
            }
        }
        pool.store.journal.write_outcomes();
    }
}

/// Switches for the ways in which the daemon schedules its threads, so that the benchmark can
/// measure each one on and off. `docs/performance.md` says what they do and gain.
#[derive(Debug, Clone, Copy)]
pub struct Scheduling {
    pub poll: bool,
    pub follow: bool,
    pub avoid: bool,
    pub closer: bool,
    pub flush: bool,
}

impl Scheduling {
    /// `OVERLAYD_SCHEDULING` lists those that are on, with commas. Without it, all are.
    pub fn from_environment() -> Self {
        let listed = std::env::var("OVERLAYD_SCHEDULING").unwrap_or_default();
        let is_on = |name| listed.is_empty() || listed.split(',').any(|each| each == name);
        Self {
            poll: is_on("poll"),
            follow: is_on("follow"),
            avoid: is_on("avoid"),
            closer: is_on("closer"),
            flush: is_on("flush"),
        }
    }
}
