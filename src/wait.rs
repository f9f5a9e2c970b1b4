//! Waiting, and letting a front end say what a command is waiting for once that has taken a while.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

const PATIENCE: Duration = Duration::from_secs(2);

struct Wait {
    what: &'static str,
    began: Instant,
    is_told: bool,
}

/// The innermost wait is the last.
static WAITS: Mutex<Vec<Wait>> = Mutex::new(Vec::new());

/// Polls something of which no event tells. Returns whether it came to hold within `limit`.
pub fn until(limit: Duration, mut holds: impl FnMut() -> bool) -> bool {
    let began = Instant::now();
    while !holds() && began.elapsed() < limit {
        std::thread::sleep(Duration::from_millis(1));
    }
    holds()
}

/// Runs `work`, which may block. `what` completes "waiting for".
pub fn during<T>(what: &'static str, work: impl FnOnce() -> T) -> T {
    let began = Instant::now();
    WAITS.lock().push(Wait {
        what,
        began,
        is_told: false,
    });
    let done = work();
    WAITS
        .lock()
        .retain(|wait| (wait.what, wait.began) != (what, began));
    done
}

/// Calls `tell` once for each long wait. Run it on a thread of its own, because the one that waits
/// may be stuck in a system call.
pub fn report_with(tell: fn(&str)) -> ! {
    loop {
        std::thread::sleep(PATIENCE / 4);
        let mut waits = WAITS.lock();
        if let Some(wait) = waits
            .last_mut()
            .filter(|wait| !wait.is_told && wait.began.elapsed() >= PATIENCE)
        {
            wait.is_told = true;
            tell(wait.what);
        }
    }
}
