//! The process that asks for a change.

use crate::sys::{self, Meta};

/// The umask for the daemon's own files. The store's directory is what keeps them private.
pub const OWN_UMASK: u32 = 0o022;

#[derive(Debug, Default, Clone, Copy)]
pub struct Caller {
    /// A thread id, or 0 if the daemon cannot see the process.
    pub pid: u32,
    pub uid: u32,
    pub gid: u32,
    pub umask: u32,
    /// The kernel is writing back pages of a shared mapping.
    pub is_writeback: bool,
    /// A write by this caller clears setuid and setgid.
    pub drops_privileges: bool,
}

impl Caller {
    pub fn own() -> Self {
        Self {
            pid: std::process::id(),
            uid: sys::uid(),
            gid: sys::gid(),
            ..Self::default()
        }
    }

    /// Whether the caller is root or in the group, as it takes to leave setgid on a file of that group.
    pub fn may_keep_setgid(&self, gid: u32) -> bool {
        self.uid == 0 || self.gid == gid || sys::process::groups(self.pid).contains(&gid)
    }

    /// A file's permissions without setuid, and without setgid where it means that. `None` if it has neither.
    pub fn perm_after_write(&self, meta: &Meta) -> Option<u32> {
        let loses_setgid = meta.mode & sys::S_ISGID != 0
            && (meta.mode & sys::S_IXGRP != 0 || !self.may_keep_setgid(meta.gid));
        let setgid = if loses_setgid { sys::S_ISGID } else { 0 };
        Some(meta.perm() & !(sys::S_ISUID | setgid))
            .filter(|&perm| perm != meta.perm() && meta.is_file())
    }
}
