//! A program's `fsync`, and the work that can be done ahead of the next one.

use std::io;
use std::sync::atomic::Ordering::Relaxed;

use super::Overlay;
use crate::sys::clock::seconds_up;
use crate::sys::{Access, Ino};

/// For this many seconds after an `fsync` another is expected, and the journal is flushed as it grows.
/// At other times that would be a waste: the indexer often deletes it before it is due for a sync.
const FLUSH_FOR: u32 = 2;

impl Overlay {
    /// The journal goes first: a change must never be more durable than what it destroyed. But a failing
    /// store must not keep the owner of a home from saving files.
    pub fn fsync(&self, ino: Ino, data_only: bool) -> io::Result<()> {
        self.flush_until.store(seconds_up() + FLUSH_FOR, Relaxed);
        self.store.sync().or_else(|err| {
            if self.home.is_some() {
                Ok(())
            } else {
                Err(err)
            }
        })?;
        let file = self.handle(ino, Access::Read)?;
        if data_only {
            file.sync_data()
        } else {
            file.sync_all()
        }
    }

    /// Whether to call `Store::flush`.
    pub fn wants_flush(&self) -> bool {
        seconds_up() < self.flush_until.load(Relaxed) && self.store.has_unflushed()
    }
}
