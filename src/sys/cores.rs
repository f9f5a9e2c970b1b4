//! Where, and at what priority, the kernel runs one of this process's threads.
//!
//! Any thread may become `SCHED_IDLE`, but only a privileged one may stop being so. Such a thread
//! gets a core when nothing else wants it, or after a wait of some hundred times its own running time.

use std::cell::Cell;
use std::sync::OnceLock;

use nix::libc;
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

thread_local! {
    static ID: u32 = nix::unistd::gettid().as_raw() as u32;
    static IS_IDLE: Cell<bool> = const { Cell::new(false) };
    static AVOIDED: Cell<Option<usize>> = const { Cell::new(None) };
}

/// One ordinary thread. It is started ahead of need, since a new thread inherits its parent's priority.
static STAND_IN: OnceLock<rayon_core::ThreadPool> = OnceLock::new();

pub fn thread_id() -> u32 {
    ID.with(|id| *id)
}

/// Whether the current thread has called `become_idle`.
pub fn is_idle() -> bool {
    IS_IDLE.get()
}

/// Call from an ordinary thread, before any other becomes idle.
pub fn start_stand_in() -> Result<(), rayon_core::ThreadPoolBuildError> {
    let stand_in = rayon_core::ThreadPoolBuilder::new()
        .num_threads(1)
        .thread_name(|_| "stand-in".into());
    stand_in.build().map(|stand_in| _ = STAND_IN.set(stand_in))
}

/// For work that may take more than a millisecond, which an idle thread must leave to another.
pub fn at_full_priority<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    match STAND_IN.get().filter(|_| is_idle()) {
        Some(stand_in) => stand_in.install(work),
        None => work(),
    }
}

/// How this process's threads normally run.
#[derive(Debug)]
pub struct ThreadDefaults {
    cores: CpuSet,
    io_priority: libc::c_long,
}

const IOPRIO_WHO_THREAD: libc::c_long = 1;
/// The best-effort class at its middle level, which is what an ordinary thread has.
const ORDINARY_IO: libc::c_long = 2 << 13 | 4;

impl ThreadDefaults {
    /// `None` on a single core, or under a policy that somebody has chosen.
    pub fn of_this_thread() -> Option<Self> {
        let cores = sched_getaffinity(Pid::from_raw(0)).ok()?;
        // SAFETY: the calls take no pointers.
        let (policy, io) = unsafe {
            (
                libc::sched_getscheduler(0),
                libc::syscall(libc::SYS_ioprio_get, IOPRIO_WHO_THREAD, 0),
            )
        };
        (0..CpuSet::count())
            .filter(|&core| cores.is_set(core) == Ok(true))
            .nth(1)
            .filter(|_| policy == libc::SCHED_OTHER)?;
        let io_priority = if io >> 13 > 0 { io } else { ORDINARY_IO };
        Some(Self { cores, io_priority })
    }

    /// From now on, the current thread runs only while nothing else does.
    pub fn become_idle(&self) {
        IS_IDLE.set(true);
        // SAFETY: the parameter outlives the call, which only reads it.
        unsafe {
            // Without this, the thread's disk requests would wait for idle time too.
            libc::syscall(libc::SYS_ioprio_set, IOPRIO_WHO_THREAD, 0, self.io_priority);
            libc::sched_setscheduler(
                0,
                libc::SCHED_IDLE,
                &libc::sched_param { sched_priority: 0 },
            );
        }
    }

    /// Keeps the current thread off one core, or with `None` gives it all of them back.
    pub fn avoid(&self, core: Option<usize>) {
        if AVOIDED.replace(core) != core {
            let mut others = self.cores;
            core.inspect(|&core| _ = others.unset(core));
            _ = sched_setaffinity(Pid::from_raw(0), &others);
        }
    }

    /// Keeps `thread` to one core, or with `None` gives it all of them back.
    pub fn pin(&self, thread: u32, core: Option<usize>) {
        let mut only = CpuSet::new();
        let is_usable =
            core.is_some_and(|core| self.cores.is_set(core) == Ok(true) && only.set(core).is_ok());
        _ = sched_setaffinity(
            Pid::from_raw(thread as i32),
            if is_usable { &only } else { &self.cores },
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_idle_thread_leaves_long_work_to_an_ordinary_one() {
        // SAFETY: the call takes no pointers.
        let policy = || unsafe { libc::sched_getscheduler(0) };
        let usual = ThreadDefaults::of_this_thread().expect("the tests need two cores");
        start_stand_in().unwrap();
        assert_eq!(at_full_priority(thread_id), thread_id());
        let idle = std::thread::spawn(move || {
            usual.become_idle();
            (policy(), at_full_priority(policy))
        });
        assert_eq!(idle.join().unwrap(), (libc::SCHED_IDLE, libc::SCHED_OTHER));
    }
}
