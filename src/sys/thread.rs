//! Settings that belong to the calling thread: whose rights it has, its umask, its priority.

use std::cell::Cell;
use std::io;
use std::os::unix::process::CommandExt;
use std::panic::resume_unwind;
use std::process::Command;
use std::thread::{JoinHandle, ScopedJoinHandle};

use nix::libc;
use nix::sched::{CloneFlags, unshare};
use nix::unistd::{Gid, Uid, setfsgid, setfsuid};
use procfs_core::process::Schedstat;

use super::socket::Peer;
use super::{check, process, user};

thread_local! {
    static UMASK: Cell<Option<u32>> = const { Cell::new(None) };
    static KEEPS_CAPABILITIES: Cell<bool> = const { Cell::new(false) };
}

/// Sets the umask of this thread alone. Leaving the mask to the disk, rather than
/// applying it by hand, is what makes default ACLs behave.
pub fn set_umask(mask: u32) -> io::Result<()> {
    if UMASK.get().is_none() {
        unshare(CloneFlags::CLONE_FS)?;
    }
    if UMASK.replace(Some(mask)) != Some(mask) {
        process::set_umask(mask);
    }
    Ok(())
}

/// Runs `create` so that new inodes belong to `uid` and `gid`. Only root can. The thread keeps
/// its capabilities, since the kernel has already checked the caller's permissions on the mount.
pub fn creating_as<T>(uid: u32, gid: u32, create: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    if !KEEPS_CAPABILITIES.get() {
        let bits = libc::SECBIT_NO_SETUID_FIXUP as libc::c_ulong;
        // SAFETY: the call takes no pointers.
        check(unsafe { libc::prctl(libc::PR_SET_SECUREBITS, bits) })?;
        KEEPS_CAPABILITIES.set(true);
    }
    let (own_gid, own_uid) = (setfsgid(Gid::from_raw(gid)), setfsuid(Uid::from_raw(uid)));
    let created = create();
    setfsuid(own_uid);
    setfsgid(own_gid);
    created
}

/// Somebody for whom root does a piece of work, with their rights and no more.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
    /// The groups that their login has and the group database does not list, as from `pam_group`.
    pub session_groups: Vec<u32>,
}

impl From<(u32, u32)> for User {
    fn from((uid, gid): (u32, u32)) -> Self {
        Self {
            uid,
            gid,
            session_groups: Vec::new(),
        }
    }
}

impl User {
    pub fn of(Peer { pid, uid, gid }: Peer) -> Self {
        let mut user = Self::from((uid, gid));
        // Only root takes on another's rights.
        if uid != 0 && user::is_root() {
            let listed = user.groups();
            user.session_groups = process::groups(pid);
            user.session_groups.retain(|group| !listed.contains(group));
        }
        user
    }

    /// The database is asked each time, so that whoever is taken out of a group loses it here too.
    fn groups(&self) -> Vec<u32> {
        [&user::groups_of(self.uid)[..], &self.session_groups].concat()
    }

    /// Has the command run as this user. `Command::uid` would drop their supplementary groups.
    pub fn run(&self, command: &mut Command) {
        let (uid, gid) = (self.uid.into(), self.gid.into());
        let groups: Vec<Gid> = self.groups().into_iter().map(Gid::from_raw).collect();
        let become_user = move || {
            nix::unistd::setgroups(&groups)?;
            nix::unistd::setgid(gid)?;
            Ok(nix::unistd::setuid(uid)?)
        };
        // SAFETY: the closure makes system calls and allocates nothing, so it may run after a fork.
        unsafe { command.pre_exec(become_user) };
    }
}

/// Runs `work` on a thread that has only this user's rights. The process must be root.
pub fn as_user<T: Send>(user: (u32, u32), work: impl FnOnce() -> T + Send) -> io::Result<T> {
    let ((uid, gid), groups) = (user, User::from(user).groups());
    let confined = || {
        // SAFETY: the call is told the list's length. The raw calls change this thread only, where
        // the C library's would change them all.
        unsafe {
            check(libc::syscall(
                libc::SYS_setgroups,
                groups.len(),
                groups.as_ptr(),
            ))?;
            check(libc::syscall(libc::SYS_setresgid, gid, gid, gid))?;
            check(libc::syscall(libc::SYS_setresuid, uid, uid, uid))?;
        }
        Ok(work())
    };
    std::thread::scope(|scope| join(scope.spawn(confined)))
}

pub fn spawn<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    std::thread::Builder::new().name(name.into()).spawn(work)
}

/// Starts a thread that sees the same machine as this one, also a simulated one.
pub fn spawn_in<'scope, T: Send + 'scope>(
    scope: &'scope std::thread::Scope<'scope, '_>,
    work: impl FnOnce() -> T + Send + 'scope,
) -> ScopedJoinHandle<'scope, T> {
    #[cfg(test)]
    let machine = super::simulated::with(|machine| machine.clone());
    scope.spawn(move || {
        #[cfg(test)]
        super::simulated::install(machine);
        work()
    })
}

/// Gives this thread a copy of the table of descriptors. Locks on files belong to the table, so the
/// process's own then end with its other threads. For a short-lived thread that opens nothing.
pub fn leave_descriptor_table() -> io::Result<()> {
    Ok(unshare(CloneFlags::CLONE_FILES)?)
}

/// The same for a lasting thread, which must keep no file alive. It can then use only `kept`, and the standard streams.
pub fn keep_only_descriptor(kept: std::os::fd::RawFd) -> io::Result<()> {
    leave_descriptor_table()?;
    let kept = kept.cast_unsigned().max(2);
    for (first, last) in [(3, kept - 1), (kept + 1, u32::MAX)] {
        if first <= last {
            // SAFETY: the call takes no pointers, and closes only this thread's own copies.
            check(unsafe { libc::syscall(libc::SYS_close_range, first, last, 0) })?;
        }
    }
    Ok(())
}

/// Waits for a thread, and passes its panic on.
pub fn join<T>(thread: ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|panic| resume_unwind(panic))
}

/// Lets this thread give way to the programs that the user is waiting for.
pub fn lower_priority() {
    // SAFETY: the call takes no pointers. On Linux it affects the calling thread only.
    unsafe { libc::setpriority(libc::PRIO_PROCESS, 0, 10) };
}

/// How long this thread has run, and how long it has waited for a core.
pub fn times() -> [std::time::Duration; 2] {
    super::read_proc("thread-self/schedstat")
        .map_or([0; 2], |it: Schedstat| [it.sum_exec_runtime, it.run_delay])
        .map(std::time::Duration::from_nanos)
}

/// Keeps huge buffers off the heap, where the allocator would touch every page to clear it. `fuser`
/// gives each thread 16 MiB, of which little is ever used.
pub fn map_huge_allocations() {
    // SAFETY: the calls take no pointers. Setting one limit stops the other from adapting, so both are set.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 8 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 8 << 20);
    }
}

/// Returns freed heap memory to the system.
pub fn trim_heap() {
    // SAFETY: the call takes no pointers.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Starts a thread that no signal is delivered to, so that other threads decide what signals do.
pub fn spawn_without_signals(work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    use nix::sys::signal::{SigSet, SigmaskHow};
    let usual = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let spawned = std::thread::Builder::new().spawn(work);
    usual.thread_set_mask()?;
    spawned.map(drop)
}

/// Sets the name that `ps` shows.
pub fn set_name(name: &std::ffi::CStr) {
    _ = nix::sys::prctl::set_name(name);
}
