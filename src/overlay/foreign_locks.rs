//! Keeps the mount's side away from a file while a process beneath has it locked.
//!
//! Locks and shared mappings do not cross the mount, so both sides could hold one lock at once. A
//! SQLite reader would then take itself for the last user, and delete the other side's log.
//! Files are only tested for locks while some process can reach the bare directory.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;

use parking_lot::Mutex;

use super::Overlay;
use crate::sys::open_call::Call;
use crate::sys::{self, Access, Meta};

/// A test takes a lock for an instant, which a second test would find.
static TESTING: Mutex<()> = Mutex::new(());

fn is_locked(file: &File) -> bool {
    let _alone = TESTING.lock();
    sys::is_locked(file)
}

impl Overlay {
    pub(super) fn check_unlocked(&self, file: &File) -> io::Result<()> {
        if self.beneath.is_exposed() && is_locked(file) {
            Err(sys::errno(libc::EBUSY))
        } else {
            Ok(())
        }
    }

    /// The attributes of such a file are not cached, so that each `open` asks for them.
    pub fn may_be_locked_beneath(&self, meta: &Meta) -> bool {
        meta.is_file() && self.beneath.is_exposed()
    }

    /// The kernel keeps the mount's locks to itself, so an `open` is the last chance to keep a program
    /// from taking one. A call that cannot be told may be an `open`.
    pub(super) fn check_open_unlocked(&self, meta: &Meta, call: Option<Call>) -> io::Result<()> {
        if call == Some(Call::Other) || !self.may_be_locked_beneath(meta) {
            return Ok(());
        }
        self.handle(meta.ino, Access::Path)
            .and_then(|file| sys::reopen(file.as_fd(), Access::Read))
            .map_or(Ok(()), |file| self.check_unlocked(&file))
    }
}
