//! Mount namespaces.

use std::io;
use std::path::PathBuf;

use nix::fcntl::{OFlag, open};
use nix::mount::MsFlags;
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::stat::Mode;

use super::{mount, user};

/// What tells the namespace of a process from others. `None` for another user's process.
pub fn of(process: impl std::fmt::Display) -> Option<PathBuf> {
    std::fs::read_link(format!("/proc/{process}/ns/mnt")).ok()
}

/// Runs `work` in the namespace of a process. Only root can.
pub fn inside(pid: u32, work: impl FnOnce() -> io::Result<()> + Send) -> io::Result<()> {
    let namespace = std::fs::File::open(format!("/proc/{pid}/ns/mnt"))?;
    // A thread of its own, since it never comes back.
    let inside = || {
        unshare(CloneFlags::CLONE_FS)?;
        setns(&namespace, CloneFlags::CLONE_NEWNS)?;
        work()
    };
    std::thread::scope(|scope| super::thread::join(scope.spawn(inside)))
}

/// Moves this process, which must have one thread, into a namespace in which only some paths can
/// be written. Needs Linux 5.12.
pub fn enter_read_only(writable: &[PathBuf]) -> io::Result<()> {
    let (uid, gid, dir) = (user::uid(), user::gid(), std::env::current_dir()?);
    if uid != 0 || unshare(CloneFlags::CLONE_NEWNS).is_err() {
        unshare(CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNS)?;
        std::fs::write("/proc/self/setgroups", "deny")?;
        std::fs::write("/proc/self/uid_map", format!("{uid} {uid} 1"))?;
        std::fs::write("/proc/self/gid_map", format!("{gid} {gid} 1"))?;
    }
    mount::set_propagation("/".as_ref(), MsFlags::MS_SLAVE)?;

    // The copy of a directory has all that is mounted in it.
    let mut writable = writable.to_vec();
    writable.sort();
    writable.dedup_by(|inner, outer| inner.starts_with(outer));
    let place = |path: &PathBuf| open(path, OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty());
    let copies = writable.iter().map(|path| mount::copy(place(path)?));
    let copies = copies.collect::<io::Result<Vec<_>>>()?;
    mount::set_read_only(mount::open_place("/".as_ref())?)?;
    for (copy, path) in copies.iter().zip(&writable) {
        mount::attach(copy, place(path)?)?;
    }
    // The working directory is still on the read-only mount.
    std::env::set_current_dir(dir)
}
