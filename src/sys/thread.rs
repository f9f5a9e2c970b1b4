//! Settings that belong to the calling thread: who owns its new files, its umask, its priority.

use std::cell::Cell;
use std::io;

use nix::sched::{CloneFlags, unshare};

use nix::unistd::{Gid, Uid, setfsgid, setfsuid};

use rustix::fs::Mode;
use rustix::process::{setpriority_process, umask};
use rustix::thread::{CapabilitiesSecureBits, set_capabilities_secure_bits};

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
        umask(Mode::from_bits_truncate(mask));
    }
    Ok(())
}

/// Runs `create` so that new inodes belong to `uid` and `gid`. Only root can. The thread keeps
/// its capabilities, since the kernel has already checked the caller's permissions on the mount.
pub fn creating_as<T>(uid: u32, gid: u32, create: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    if !KEEPS_CAPABILITIES.get() {
        set_capabilities_secure_bits(CapabilitiesSecureBits::NO_SETUID_FIXUP)?;
        KEEPS_CAPABILITIES.set(true);
    }
    let (own_gid, own_uid) = (setfsgid(Gid::from_raw(gid)), setfsuid(Uid::from_raw(uid)));
    let created = create();
    setfsuid(own_uid);
    setfsgid(own_gid);
    created
}

/// Runs `work` on a thread that has only this user and group. The process must be root.
pub fn as_user<T: Send>((uid, gid): (u32, u32), work: impl FnOnce() -> T + Send) -> io::Result<T> {
    use rustix::thread::{Gid, Uid, set_thread_groups, set_thread_res_gid, set_thread_res_uid};
    let (uid, gid) = (Uid::from_raw(uid), Gid::from_raw(gid));
    let confined = || {
        set_thread_groups(&[])?;
        set_thread_res_gid(gid, gid, gid)?;
        set_thread_res_uid(uid, uid, uid)?;
        Ok(work())
    };
    std::thread::scope(|scope| scope.spawn(confined).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Lets this thread give way to the programs that the user is waiting for.
pub fn lower_priority() {
    // On Linux this affects the calling thread only.
    _ = setpriority_process(None, 10);
}

/// How long this thread has run, and how long it has waited for a core.
pub fn times() -> [std::time::Duration; 2] {
    let text = std::fs::read_to_string("/proc/thread-self/schedstat").unwrap_or_default();
    let mut numbers = text
        .split_whitespace()
        .map(|number| number.parse().unwrap_or(0));
    [(); 2].map(|()| std::time::Duration::from_nanos(numbers.next().unwrap_or(0)))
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
