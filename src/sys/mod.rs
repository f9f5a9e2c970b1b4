//! System calls behind safe functions. Calls on the tree go through directory
//! descriptors and follow no symbolic link. All `unsafe` code lives here.
#![allow(unsafe_code)]

pub mod clock;
mod consts;
pub mod cores;
mod dir;
mod file;
pub mod holders;
pub mod lock_order;
pub mod memory;
mod meta;
pub mod mount;
pub mod namespace;
pub mod open_call;
pub mod open_relay;
mod path;
pub mod process;
mod root_dir;
pub mod signal;
#[cfg(test)]
pub mod simulated;
pub mod socket;
pub mod stream;
mod subvolumes;
pub mod thread;
pub mod user;
pub mod watch;
pub mod xattr;

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use procfs_core::FromRead;

pub use clock::Timestamp;
pub use consts::*;
pub use dir::{Access, Dir, NewNode, reopen};
pub use file::{
    Alter, BLOCK, SetTime, copy_range, data_extents, drop_cache, is_hole, is_locked, keep_atime,
    read_up_to, reflink, seek, start_writeback, sync_file_system,
};
pub use meta::{
    Ino, Kind, Meta, Numbering, Statvfs, can_rename_between, fstatvfs, link_count, size_and_ctime,
    space,
};
pub use path::{Escaped, RelPath, escape, quoted};
pub use root_dir::{Cursor, RootDir, remove_tree};
pub use user::{gid, is_root, may_write, uid};

pub fn errno(code: i32) -> io::Error {
    io::Error::from_raw_os_error(code)
}

/// An I/O error in the system's words, without Rust's "(os error N)".
pub fn describe(err: &io::Error) -> String {
    match err.raw_os_error() {
        Some(code) => Errno::from_raw(code).desc().to_owned(),
        None => err.to_string(),
    }
}

/// Turns "no such thing" into `None`. A file where a directory was expected counts too.
pub fn found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    let is_absent = |code| matches!(code, ENOENT | ENOTDIR | ELOOP);
    match result {
        Err(err) if err.raw_os_error().is_some_and(is_absent) => Ok(None),
        result => result.map(Some),
    }
}

/// What `file` leads to, if `meta` says that it is a symlink.
pub fn link_target(file: &File, meta: &Meta) -> io::Result<Option<Vec<u8>>> {
    let target = (meta.kind() == Kind::Symlink).then(|| Dir::of(file).read_link(""));
    Ok(target.transpose()?.map(OsStringExt::into_vec))
}

pub fn is_denied(err: &io::Error) -> bool {
    err.raw_os_error() == Some(EACCES)
}

/// A path that leads to what `fd` is open on, for calls that refuse `O_PATH` descriptors.
pub fn fd_path(fd: BorrowedFd<'_>) -> PathBuf {
    format!("/proc/self/fd/{}", fd.as_raw_fd()).into()
}

/// The result of a call on `fd`, or if that is an `O_PATH` descriptor, of the same call on its path.
fn or_by_path<T>(
    fd: BorrowedFd<'_>,
    by_fd: nix::Result<T>,
    by_path: impl FnOnce(&Path) -> nix::Result<T>,
) -> io::Result<T> {
    Ok(match by_fd {
        Err(Errno::EBADF) => by_path(&fd_path(fd)),
        done => done,
    }?)
}

/// Reads a file of `/proc`. Names that are not UTF-8 come out garbled, so paths need a parser for bytes.
fn read_proc<T: FromRead>(path: impl std::fmt::Display) -> Option<T> {
    let bytes = std::fs::read(format!("/proc/{path}")).ok()?;
    T::from_read(String::from_utf8_lossy(&bytes).as_bytes()).ok()
}

/// The first two numbers of the kernel's version.
pub fn kernel_version() -> (u32, u32) {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    let version = procfs_core::sys::kernel::Version::from_str(release.trim());
    version.map_or((0, 0), |it| (it.major.into(), it.minor.into()))
}

/// What tells this boot from all others.
pub fn boot_id() -> String {
    let id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    id.trim().to_owned()
}

pub fn page_size() -> u64 {
    let size = nix::unistd::sysconf(nix::unistd::SysconfVar::PAGE_SIZE);
    size.ok().flatten().map_or(BLOCK, |size| size as u64)
}

pub fn home() -> PathBuf {
    #[cfg(test)]
    if let Some(home) = simulated::with(|it| it.home.clone()) {
        return home;
    }
    std::env::home_dir().unwrap_or_else(|| "/".into())
}

/// Replaces a leading `~`.
pub fn expand_home(path: &str) -> PathBuf {
    Path::new(path)
        .strip_prefix("~")
        .map_or_else(|_| path.into(), |rest| home().join(rest))
}

/// An XDG base directory: the variable if it is an absolute path, else `fallback` in the home.
pub fn xdg_dir(variable: &str, fallback: &str) -> PathBuf {
    #[cfg(test)]
    if let Some(dir) = simulated::with(|it| it.home.join(fallback)) {
        return dir;
    }
    std::env::var_os(variable)
        .map(PathBuf::from)
        .filter(|dir| dir.is_absolute())
        .unwrap_or_else(|| home().join(fallback))
}

fn check<T: PartialOrd + Default>(result: T) -> io::Result<T> {
    if result < T::default() {
        Err(io::Error::last_os_error())
    } else {
        Ok(result)
    }
}
