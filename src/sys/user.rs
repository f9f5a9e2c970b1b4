//! Who this process is, and what the user database says.

use std::ffi::CString;
use std::path::{Path, PathBuf};

use nix::unistd::{self, AccessFlags, User};

/// The effective user of this thread.
pub fn uid() -> u32 {
    unistd::geteuid().as_raw()
}

pub fn gid() -> u32 {
    unistd::getegid().as_raw()
}

pub fn is_root() -> bool {
    uid() == 0
}

pub fn may_write(path: &Path) -> bool {
    unistd::access(path, AccessFlags::W_OK).is_ok()
}

pub fn home_of(uid: u32) -> Option<PathBuf> {
    Some(User::from_uid(uid.into()).ok()??.dir)
}

pub fn home_of_name(name: &str) -> Option<PathBuf> {
    Some(User::from_name(name).ok()??.dir)
}

/// The groups that the database lists for a user.
pub fn groups_of(uid: u32) -> Vec<u32> {
    let listed = || {
        let entry = User::from_uid(uid.into()).ok()??;
        unistd::getgrouplist(&CString::new(entry.name).ok()?, entry.gid).ok()
    };
    listed().into_iter().flatten().map(u32::from).collect()
}
