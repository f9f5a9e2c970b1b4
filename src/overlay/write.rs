//! Writes, and keeping the kernel's page cache true when they bypass it.
//!
//! A descriptor that creates a file and cannot read it writes *directly*: its bytes go into no page of
//! the mount's cache. That saves a copy, and the requests that filling pages takes. But another program
//! may read the file meanwhile, and not every kernel drops the pages that a direct write outdates.
//!
//! Invariant: a direct write is answered only once the kernel has no page from before it, and until
//! then no such page is written back over it.

use std::borrow::Cow;
use std::io;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::{Caller, Overlay, Stale};
use crate::sys::{self, Alter, Ino};

/// How a write's bytes have come.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Io {
    /// The kernel has put them into its cache already.
    Buffered,
    Direct,
    /// They are pages of a shared mapping.
    Writeback,
}

/// A direct write whose pages the kernel may have cached. Have it drop all from `offset` on, and then
/// drop this, before the write is answered.
#[derive(Debug)]
pub struct StalePages {
    pub ino: Ino,
    pub offset: u64,
    bytes: Vec<u8>,
}

/// All `StalePages`, oldest first.
#[derive(Debug, Default)]
pub struct Unanswered(Mutex<Vec<Weak<StalePages>>>);

impl Unanswered {
    fn of(&self, ino: Ino) -> Vec<Arc<StalePages>> {
        let mut all = self.0.lock();
        all.retain(|write| write.strong_count() > 0);
        let live = all.iter().filter_map(Weak::upgrade);
        live.filter(|write| write.ino == ino).collect()
    }

    /// Pages that are written back, with the bytes of direct writes that they have missed.
    fn laid_over<'a>(&self, ino: Ino, offset: u64, pages: &'a [u8]) -> Cow<'a, [u8]> {
        let mut pages = Cow::Borrowed(pages);
        for write in self.of(ino) {
            let start = offset.max(write.offset);
            let end = (offset + pages.len() as u64).min(write.offset + write.bytes.len() as u64);
            if start < end {
                let from = |base: u64| (start - base) as usize..(end - base) as usize;
                pages.to_mut()[from(offset)].copy_from_slice(&write.bytes[from(write.offset)]);
            }
        }
        pages
    }
}

impl Overlay {
    /// Returns the bytes written.
    pub fn write(
        &self,
        caller: &Caller,
        ino: Ino,
        offset: u64,
        data: &[u8],
    ) -> io::Result<(u64, Option<Arc<StalePages>>)> {
        if caller.io != Io::Direct {
            self.note_cached(ino);
        }
        let written = self.or_unsaved(caller, |caller| {
            self.capture_and_write(caller, ino, offset, data)
        });
        if written
            .as_ref()
            .is_ok_and(|(len, _)| *len == data.len() as u64)
        {
            return written;
        }
        // The kernel puts buffered bytes into its cache before it asks, and keeps them if refused.
        self.beneath.invalidate(Stale::Inode(ino));
        // Nobody would hear of a short write of mapped pages.
        if caller.is_writeback() {
            written.and(Err(sys::errno(libc::ENOSPC)))
        } else {
            written
        }
    }

    fn capture_and_write(
        &self,
        caller: &Caller,
        ino: Ino,
        offset: u64,
        data: &[u8],
    ) -> io::Result<(u64, Option<Arc<StalePages>>)> {
        let _open = self.locks.pass_gate()?;
        let who = self.attribute(caller, Some(ino))?;
        let locked = self.locks.lock(ino);
        let data = &*match caller.io {
            Io::Writeback => self.unanswered.laid_over(ino, offset, data),
            Io::Buffered | Io::Direct => data.into(),
        };
        let change = Alter::Write { offset, data };
        let (len, _) = self.alter_locked(caller, &who, &locked, ino, change)?;
        let stale = (caller.io == Io::Direct && self.may_have_cached(ino, offset)).then(|| {
            let bytes = data[..len as usize].to_vec();
            let stale = Arc::new(StalePages { ino, offset, bytes });
            self.unanswered.0.lock().push(Arc::downgrade(&stale));
            stale
        });
        Ok((len, stale))
    }

    /// Call before bytes are read for the kernel's cache.
    pub(super) fn note_cached(&self, ino: Ino) {
        if let Ok(node) = self.inodes.lock().get(ino) {
            node.uncached_from = None;
        }
    }

    /// Whether the kernel may have a page at or after `offset`. If so, the caller has it drop them.
    fn may_have_cached(&self, ino: Ino, offset: u64) -> bool {
        let was_uncached = self.inodes.lock().get(ino).is_ok_and(|node| {
            let from = node.uncached_from.unwrap_or(u64::MAX);
            node.uncached_from = Some(from.min(offset));
            from <= offset
        });
        // With io_uring, an earlier write may still be waiting for its pages to go.
        let is_dropping = !self.unanswered.of(ino).is_empty();
        !was_uncached || is_dropping
    }
}
