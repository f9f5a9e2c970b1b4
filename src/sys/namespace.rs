//! Mount namespaces.

use std::io;
use std::path::PathBuf;

use nix::sched::{CloneFlags, setns, unshare};
use rustix::fs::CWD;
use rustix::mount::{
    MountPropagationFlags, MoveMountFlags, OpenTreeFlags, mount_change, move_mount, open_tree,
};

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
    std::thread::scope(|scope| scope.spawn(inside).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Moves this process, which must have one thread, into a namespace in which only some paths can
/// be written. Needs Linux 5.12.
pub fn enter_read_only(writable: &[PathBuf]) -> io::Result<()> {
    let (uid, gid, dir) = (
        rustix::process::geteuid(),
        rustix::process::getegid(),
        std::env::current_dir()?,
    );
    if !uid.is_root() || unshare(CloneFlags::CLONE_NEWNS).is_err() {
        unshare(CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNS)?;
        std::fs::write("/proc/self/setgroups", "deny")?;
        std::fs::write("/proc/self/uid_map", format!("{uid} {uid} 1"))?;
        std::fs::write("/proc/self/gid_map", format!("{gid} {gid} 1"))?;
    }
    mount_change(
        "/",
        MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC,
    )?;

    // The copy of a directory has all that is mounted in it.
    let mut writable = writable.to_vec();
    writable.sort();
    writable.dedup_by(|inner, outer| inner.starts_with(outer));
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_RECURSIVE;
    let copies = writable
        .iter()
        .map(|path| open_tree(CWD, path, flags))
        .collect::<Result<Vec<_>, _>>()?;
    let read_only = libc::mount_attr {
        attr_set: libc::MOUNT_ATTR_RDONLY,
        attr_clr: 0,
        propagation: 0,
        userns_fd: 0,
    };
    // SAFETY: the path is NUL-terminated, and the struct outlives the call, which is told its size.
    super::check(unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            libc::AT_FDCWD,
            c"/".as_ptr(),
            libc::AT_RECURSIVE,
            &read_only,
            size_of_val(&read_only),
        )
    })?;
    for (copy, path) in copies.iter().zip(&writable) {
        move_mount(copy, "", CWD, path, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
    }
    // The working directory is still on the read-only mount.
    std::env::set_current_dir(dir)
}
