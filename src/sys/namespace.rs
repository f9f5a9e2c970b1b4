//! A mount namespace in which only some paths can be written.

use std::io;
use std::path::PathBuf;

use nix::sched::{CloneFlags, unshare};
use rustix::fs::CWD;
use rustix::mount::{
    MountPropagationFlags, MoveMountFlags, OpenTreeFlags, mount_change, move_mount, open_tree,
};

/// Moves this process, which must have one thread, into such a namespace. Needs Linux 5.12.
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
