//! Decides which threads read requests.
//!
//! Waking a sleeping thread costs more than most requests do. So one thread serves alone and polls
//! briefly for the next request before it sleeps, while the others stay parked here, where the
//! kernel does not wake them. One is let go when requests queue up or a handler takes long.
//!
//! While a lone caller is followed (see `affinity`), all of them are parked, and the follower serves.
//! It is not counted among the threads that are awake or busy.

use std::cell::RefCell;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use parking_lot::{Condvar, Mutex};

use super::affinity::{Callers, CoreAffinity};
use crate::overlay::Overlay;
use crate::sys::cores::{self, ThreadDefaults};

/// How long to poll for the next request.
const SPIN: Duration = Duration::from_micros(100);
/// How often the watchdog checks for a handler that blocks, while there is work.
const TICK: Duration = Duration::from_millis(2);
/// After this many requests in a row that were already waiting, another thread joins in.
const BACKLOG: u32 = 8;
const MOST_SERVING: usize = 6;
/// How long an unused descriptor stays cached.
const REST: Duration = Duration::from_secs(5);

pub struct ThreadPool {
    device: OwnedFd,
    overlay: Arc<Overlay>,
    cores: usize,
    /// All cores are busy, so that polling would only take time from the callers.
    is_crowded: AtomicBool,
    may_spin: bool,
    callers: Callers,
    follower: Option<Follower>,
    /// Threads that are not parked, and those of them that are inside a handler.
    awake: AtomicUsize,
    busy: AtomicUsize,
    handled: AtomicU64,
    /// How many parked threads may go.
    passes: Mutex<usize>,
    released: Condvar,
    watchdog_asleep: AtomicBool,
    watchdog: std::sync::OnceLock<std::thread::Thread>,
    threads: usize,
    /// Each thread stops for good after its next request.
    is_retiring: AtomicBool,
    pub first_request: super::takeover::FirstRequest,
}

/// The thread that serves on a caller's core. The first one to be free when it is wanted becomes it for good.
struct Follower {
    usual: ThreadDefaults,
    /// Its id, or 0.
    thread: AtomicU32,
    /// Where it is wanted, or `NOWHERE`.
    core: AtomicUsize,
    /// It is the one that reads. This changes under `passes`.
    is_on_duty: AtomicBool,
    is_parked: AtomicBool,
    called: Condvar,
}

const NOWHERE: usize = usize::MAX;

impl Follower {
    fn core(&self) -> Option<usize> {
        Some(self.core.load(SeqCst)).filter(|&core| core != NOWHERE)
    }

    fn pin(&self) {
        if let thread @ 1.. = self.thread.load(SeqCst) {
            self.usual.pin(thread, self.core());
        }
    }
}

/// Held by a handler. Dropping it, after the reply, is when the thread polls or parks.
pub struct RequestGuard<'a>(&'a ThreadPool);

/// Tells the daemon when a serving thread ends, which is when the mount has gone.
struct OnThreadExit(Box<dyn Fn()>);

impl Drop for OnThreadExit {
    fn drop(&mut self) {
        (self.0)();
    }
}

thread_local! {
    static STREAK: std::cell::Cell<u32> = const { std::cell::Cell::new(0) };
    static ON_EXIT: RefCell<Option<OnThreadExit>> = const { RefCell::new(None) };
}

impl ThreadPool {
    pub fn start(device: OwnedFd, overlay: Arc<Overlay>) -> std::io::Result<Arc<Self>> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let threads = cores.min(MOST_SERVING) + 8;
        // For measuring what each of the two gains.
        let only = std::env::var("OVERLAYD_SCHEDULING").unwrap_or_default();
        let [may_spin, may_follow] =
            ["poll", "follow"].map(|way| cores > 1 && (only.is_empty() || only == way));
        let follower = may_follow
            .then(ThreadDefaults::of_this_thread)
            .flatten()
            .map(|usual| Follower {
                usual,
                thread: 0.into(),
                core: NOWHERE.into(),
                is_on_duty: false.into(),
                is_parked: true.into(),
                called: Condvar::new(),
            });
        let pool = Arc::new(Self {
            device,
            overlay,
            cores,
            is_crowded: false.into(),
            may_spin,
            callers: Callers::default(),
            follower,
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
        });
        let watchdog = pool.clone();
        let thread = std::thread::Builder::new()
            .name("watchdog".into())
            .spawn(move || watchdog.look_out())?;
        _ = pool.watchdog.set(thread.thread().clone());
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.threads
    }

    /// Half of the cores are left to the callers. On a crowded machine a thread gets only a share of its core.
    fn most_serving(&self) -> usize {
        let cores = if self.is_crowded.load(SeqCst) {
            self.cores
        } else {
            self.cores / 2
        };
        cores.clamp(1, MOST_SERVING)
    }

    pub fn retire(&self) {
        let _no_release = self.passes.lock();
        self.is_retiring.store(true, SeqCst);
        self.follower
            .iter()
            .for_each(|follower| follower.is_on_duty.store(false, SeqCst));
    }

    /// Whether no thread will read another request.
    pub fn has_retired(&self) -> bool {
        self.awake.load(SeqCst) == 0
            && self
                .follower
                .iter()
                .all(|follower| follower.is_parked.load(SeqCst))
    }

    /// Has `ended` called when the current thread ends.
    pub fn on_exit(ended: &Arc<dyn Fn() + Send + Sync>) {
        ON_EXIT.with_borrow_mut(|on_exit| {
            on_exit.get_or_insert_with(|| {
                let ended = ended.clone();
                OnThreadExit(Box::new(move || ended()))
            });
        });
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
        let has_follower = self
            .follower
            .iter()
            .any(|follower| follower.thread.load(SeqCst) != 0);
        if self.awake.load(SeqCst) + usize::from(has_follower) < self.threads
            && !self.is_retiring.load(SeqCst)
        {
            self.awake.fetch_add(1, SeqCst);
            *passes += 1;
            self.released.notify_one();
        }
    }

    fn is_following(&self) -> bool {
        self.follower
            .iter()
            .any(|follower| follower.core().is_some())
    }

    /// Has the follower serve on `core` from the next request on, or with `None` relieves it at once.
    fn follow(&self, core: Option<usize>) {
        let Some(follower) = self
            .follower
            .as_ref()
            .filter(|follower| follower.core() != core)
        else {
            return;
        };
        follower.core.store(core.unwrap_or(NOWHERE), SeqCst);
        follower.pin();
        if core.is_none() {
            let mut passes = self.passes.lock();
            if follower.is_on_duty.swap(false, SeqCst)
                && self.awake.load(SeqCst) <= self.busy.load(SeqCst)
            {
                self.release(&mut passes);
            }
        }
    }

    /// If the follower is wanted, parks in its favour, or becomes it.
    fn give_way(&self) -> bool {
        let Some(follower) = self.follower.as_ref().filter(|_| self.is_following()) else {
            return false;
        };
        let mut passes = self.passes.lock();
        if !self.is_following() || self.is_retiring.load(SeqCst) {
            return false;
        }
        follower.is_on_duty.store(true, SeqCst);
        follower.is_parked.store(false, SeqCst);
        self.awake.fetch_sub(1, SeqCst);
        if follower
            .thread
            .compare_exchange(0, cores::thread_id(), SeqCst, SeqCst)
            .is_ok()
        {
            drop(passes);
            follower.usual.become_idle();
            follower.pin();
            self.await_request(follower);
        } else {
            follower.called.notify_one();
            self.released.wait_while(&mut passes, |passes| *passes == 0);
            *passes -= 1;
        }
        true
    }

    /// The follower waits here and not in `read`, where it could get a request after it has been relieved.
    fn await_request(&self, follower: &Follower) {
        loop {
            if !follower.is_on_duty.load(SeqCst) {
                follower.called.wait_while(&mut self.passes.lock(), |_| {
                    let is_off = !follower.is_on_duty.load(SeqCst);
                    follower.is_parked.store(is_off, SeqCst);
                    is_off
                });
            }
            if self.request_comes(PollTimeout::NONE) && follower.is_on_duty.load(SeqCst) {
                return;
            }
        }
    }

    /// Parks, unless this is the last thread that is free to read.
    fn park_if_spare(&self, keep: usize) -> bool {
        let mut passes = self.passes.lock();
        if self.awake.load(SeqCst) <= self.busy.load(SeqCst) + keep {
            return false;
        }
        self.awake.fetch_sub(1, SeqCst);
        self.released.wait_while(&mut passes, |passes| *passes == 0);
        *passes -= 1;
        true
    }

    fn request_waits(&self) -> bool {
        self.request_comes(PollTimeout::ZERO)
    }

    fn request_comes(&self, timeout: PollTimeout) -> bool {
        poll(
            &mut [PollFd::new(self.device.as_fd(), PollFlags::POLLIN)],
            timeout,
        ) != Ok(0)
    }

    fn look_out(&self) {
        let (mut seen, mut quiet, mut crowded) = (0, 0, 0u32);
        let mut affinity = CoreAffinity::default();
        let load = std::fs::File::open("/proc/loadavg").ok();
        loop {
            std::thread::sleep(TICK);
            self.overlay.close_forgotten();
            // This thread is one of those that are running. A single look says little, so they add up.
            let looks_crowded = load
                .as_ref()
                .and_then(crate::sys::process::runnable)
                .is_some_and(|count| count > self.cores + 1);
            crowded = if looks_crowded {
                (crowded + 2).min(8)
            } else {
                crowded.saturating_sub(1)
            };
            let is_crowded = crowded >= 5;
            self.is_crowded.store(is_crowded, SeqCst);
            let handled = self.handled.load(SeqCst);
            let requests = handled - std::mem::replace(&mut seen, handled);
            let stalled = requests == 0;
            self.follow(affinity.look(&self.callers, requests, self.is_following(), is_crowded));
            if stalled && self.busy.load(SeqCst) > 0 {
                self.hand_over();
            }
            quiet = if stalled && self.busy.load(SeqCst) == 0 {
                quiet + 1
            } else {
                0
            };
            if quiet >= 10 {
                self.overlay.store.idle();
                self.watchdog_asleep.store(true, SeqCst);
                while self.handled.load(SeqCst) == seen {
                    std::thread::park_timeout(REST);
                    if self.handled.load(SeqCst) == seen && !self.overlay.close_unused() {
                        crate::sys::thread::trim_heap();
                        std::thread::park();
                    }
                }
            }
        }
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
            pool.awake.fetch_sub(1, SeqCst);
            loop {
                std::thread::park();
            }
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
        let keep = if pool.is_crowded.load(SeqCst) {
            most_serving
        } else {
            1
        };
        if pool.awake.load(SeqCst) > keep && pool.park_if_spare(keep) {
            return;
        }
        let began = Instant::now();
        while pool.may_spin && !pool.is_crowded.load(SeqCst) && began.elapsed() < SPIN {
            if pool.request_waits() {
                return;
            }
        }
        pool.overlay.store.idle();
    }
}
