//! Looks at the serving threads every moment while there is work, and sleeps while there is none.

use std::fs::File;
use std::sync::Arc;
use std::thread::{self, Thread};
use std::time::Duration;

use super::affinity::{CoreAffinity, Look};
use super::pool::ThreadPool;
use crate::overlay::Overlay;
use crate::sys;

const TICK: Duration = Duration::from_millis(2);
/// It sleeps after this many looks without a request. Each look costs as much as a request, and a
/// program that makes a few changes a second has them all spent after each.
const QUIET_LOOKS: u32 = 2;
/// How long an unused descriptor stays cached.
const REST: Duration = Duration::from_secs(5);

/// Whether more threads want to run than there are cores.
struct Crowding {
    load: Option<File>,
    cores: usize,
    score: u32,
}

impl Crowding {
    fn look(&mut self, is_following: bool) -> bool {
        // This thread is running. The follower is mostly waiting for its caller to sleep, and is in nobody's way.
        let own = 1 + usize::from(is_following);
        let runnable = self.load.as_ref().and_then(sys::process::runnable);
        // A single look says little, so they add up.
        self.score = if runnable.is_some_and(|count| count > self.cores + own) {
            (self.score + 1).min(8)
        } else {
            self.score.saturating_sub(1)
        };
        self.score >= 5
    }
}

pub fn start(pool: Arc<ThreadPool>, overlay: Arc<Overlay>) -> std::io::Result<Thread> {
    let (serving, served) = (pool.clone(), overlay.clone());
    // These chores can wait for the disk, which the watchdog must not.
    let chores = sys::thread::spawn("chores", move || {
        loop {
            thread::park();
            serving.avoid_followed_core();
            served.files.close_forgotten();
            if serving.scheduling.flush && served.wants_flush() {
                served.recorder().store.journal.flush();
            }
        }
    })?;
    let watch = move || look_out(&pool, &overlay, chores.thread());
    Ok(sys::thread::spawn("watchdog", watch)?.thread().clone())
}

fn look_out(pool: &ThreadPool, overlay: &Overlay, chores: &Thread) {
    let (mut seen, mut quiet) = (0, 0);
    let mut affinity = CoreAffinity::default();
    let mut crowding = Crowding {
        load: File::open("/proc/loadavg").ok(),
        cores: pool.cores,
        score: 0,
    };
    loop {
        thread::sleep(TICK);
        let is_following = pool.is_following();
        let is_crowded = crowding.look(is_following);
        pool.set_crowded(is_crowded);
        let handled = pool.handled();
        let requests = handled - std::mem::replace(&mut seen, handled);
        let look = Look {
            requests,
            is_following,
            is_crowded,
        };
        pool.follow(affinity.look(&pool.callers, look));
        pool.avoid_followed_core();
        let is_blocked = requests == 0 && pool.is_busy();
        if is_blocked {
            pool.hand_over();
        }
        // After the look, which would count it.
        if overlay.files.has_forgotten() || (pool.scheduling.flush && overlay.wants_flush()) {
            chores.unpark();
        }
        let is_quiet = requests == 0 && !is_blocked;
        quiet = if is_quiet { quiet + 1 } else { 0 };
        if quiet >= QUIET_LOOKS {
            overlay.recorder().store.journal.write_outcomes();
            pool.wake_watchdog_at_next_request();
            while pool.handled() == seen {
                thread::park_timeout(REST);
                if pool.handled() == seen && !overlay.files.close_unused() {
                    sys::thread::trim_heap();
                    thread::park();
                }
            }
        }
    }
}
