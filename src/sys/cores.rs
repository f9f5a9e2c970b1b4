//! Where, and at what priority, the kernel runs one of this process's threads.

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

thread_local! {
    static ID: u32 = nix::unistd::gettid().as_raw() as u32;
}

pub fn thread_id() -> u32 {
    ID.with(|id| *id)
}

fn set_policy(thread: u32, policy: i32) -> bool {
    // SAFETY: the parameter outlives the call, which only reads it.
    unsafe {
        libc::sched_setscheduler(
            thread as i32,
            policy,
            &libc::sched_param { sched_priority: 0 },
        ) == 0
    }
}

/// Whether a thread may leave `SCHED_IDLE`, which takes root or an `RLIMIT_NICE` that allows its
/// nice value. A thread is spent on finding out.
pub fn can_leave_idle() -> bool {
    let try_it = || set_policy(0, libc::SCHED_IDLE) && set_policy(0, libc::SCHED_OTHER);
    std::thread::Builder::new()
        .spawn(try_it)
        .is_ok_and(|thread| thread.join().unwrap_or(false))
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
    /// `None` on a single core, under a policy that somebody has chosen, or if there is no way back.
    pub fn of_this_thread() -> Option<Self> {
        let cores = sched_getaffinity(Pid::from_raw(0)).ok()?;
        // SAFETY: the calls take no pointers.
        let (policy, io) = unsafe {
            (
                libc::sched_getscheduler(0),
                libc::syscall(libc::SYS_ioprio_get, IOPRIO_WHO_THREAD, 0),
            )
        };
        let has_several = (0..CpuSet::count())
            .filter(|&core| cores.is_set(core) == Ok(true))
            .nth(1)
            .is_some();
        let io_priority = if io >> 13 > 0 { io } else { ORDINARY_IO };
        (has_several && policy == libc::SCHED_OTHER && can_leave_idle())
            .then_some(Self { cores, io_priority })
    }

    /// Has `thread` run only on `core`, and only while nothing else does.
    pub fn idle_on(&self, thread: u32, core: usize) {
        let mut only = CpuSet::new();
        if self.cores.is_set(core) != Ok(true) || only.set(core).is_err() {
            return self.restore(thread);
        }
        // SAFETY: the call takes no pointers. Without it, the thread's disk requests would wait for idle time too.
        unsafe {
            libc::syscall(
                libc::SYS_ioprio_set,
                IOPRIO_WHO_THREAD,
                libc::c_long::from(thread as i32),
                self.io_priority,
            )
        };
        set_policy(thread, libc::SCHED_IDLE);
        _ = sched_setaffinity(Pid::from_raw(thread as i32), &only);
    }

    pub fn restore(&self, thread: u32) {
        set_policy(thread, libc::SCHED_OTHER);
        _ = sched_setaffinity(Pid::from_raw(thread as i32), &self.cores);
    }
}
