//! Keeps the mount's page cache true when a page is dropped during a write.
//!
//! The kernel copies a write into a cached page and unlocks it before it asks the daemon. If that page is
//! dropped and read again before the write reaches the disk, the cache keeps the old bytes, or zeros
//! after an append. So such a page has to be dropped once more, before the write is answered.
//!
//! One race is beyond any daemon: a reader takes hold of the last page and only then looks at the file's
//! size. If that page is dropped and an append is made in between, it copies zeros. So a file's last
//! page is dropped only when it may really be wrong.

use std::ops::Range;

use super::files::KernelInodes;
use super::inodes::Dropped;
use crate::sys::Ino;

pub struct PageCache<'a>(pub(super) &'a KernelInodes);

fn overlap(one: &Range<u64>, other: &Range<u64>) -> Range<u64> {
    one.start.max(other.start)..one.end.min(other.end)
}

fn widen(range: &mut Range<u64>, more: Range<u64>) {
    if range.is_empty() {
        *range = more;
    } else if !more.is_empty() {
        *range = range.start.min(more.start)..range.end.max(more.end);
    }
}

impl PageCache<'_> {
    /// `tell` has the kernel drop these bytes from its cache.
    pub fn drop_pages<T>(&self, ino: Ino, bytes: Range<u64>, tell: impl FnOnce() -> T) -> T {
        let mut reads = 0;
        if let Ok(node) = self.0.table.lock().get(ino) {
            let dropped = node.dropped.get_or_insert_default();
            dropped.drops_under_way += 1;
            reads = dropped.reads;
            widen(&mut dropped.bytes, bytes.clone());
        }
        let told = tell();
        self.with_dropped(ino, |dropped| {
            dropped.drops_under_way = dropped.drops_under_way.saturating_sub(1);
            // What was read before this drop began has gone with it.
            if dropped.reads == reads && overlap(&dropped.read_again, &bytes) == dropped.read_again
            {
                dropped.read_again = 0..0;
            }
        });
        told
    }

    /// Comes before the bytes are read.
    pub(super) fn note_read(&self, ino: Ino, bytes: Range<u64>) {
        self.with_dropped(ino, |dropped| {
            dropped.reads = dropped.reads.wrapping_add(1);
            widen(&mut dropped.read_again, overlap(&dropped.bytes, &bytes))
        });
    }

    /// For a write that is on the disk and not yet answered: those of its bytes that may be cached
    /// wrongly. The kernel sends a file's writes one at a time, so earlier drops matter to no other.
    pub fn take_outdated(&self, ino: Ino, written: &Range<u64>) -> Option<Range<u64>> {
        let mut inodes = self.0.table.lock();
        let dropped = &mut inodes.get(ino).ok()?.dropped;
        let outdated = overlap(&dropped.as_ref()?.read_again, written);
        dropped.take_if(|dropped| dropped.drops_under_way == 0);
        Some(outdated).filter(|bytes| !bytes.is_empty())
    }

    fn with_dropped(&self, ino: Ino, change: impl FnOnce(&mut Dropped)) {
        if let Ok(node) = self.0.table.lock().get(ino) {
            node.dropped.as_deref_mut().map(change);
        }
    }
}
