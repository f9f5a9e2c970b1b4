//! Keeps the mount's side away from a file while a process beneath has it locked.
//!
//! Locks and shared mappings do not cross the mount, so both sides could hold one lock at once. A
//! SQLite reader would then take itself for the last user, and delete the other side's log.
//! Files are only tested for locks while some process can reach the bare directory.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;

use super::{Found, Overlay};
use crate::sys::{self, Access, Dir};

impl Overlay {
    pub(super) fn check_unlocked(&self, file: &File) -> io::Result<()> {
        if self.beneath.is_exposed() && sys::is_locked(file) {
            Err(sys::errno(libc::EBUSY))
        } else {
            Ok(())
        }
    }

    /// The mount sees no `open`, so a lookup is the only chance to keep a program from locking the file.
    pub(super) fn check_name_unlocked(
        &self,
        dir: &File,
        name: &OsStr,
        found: &mut Found,
    ) -> io::Result<()> {
        if !self.beneath.is_exposed() || !found.meta.is_file() {
            return Ok(());
        }
        // Other files are looked up again when they change, but a lock file need not change.
        found.watched &= !name.as_bytes().to_ascii_lowercase().ends_with(b"lock");
        Dir::of(dir)
            .open(name, Access::Read)
            .map_or(Ok(()), |file| self.check_unlocked(&file))
    }
}
