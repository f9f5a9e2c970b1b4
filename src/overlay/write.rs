//! Writes, and what they leave in the mount's page cache.
//!
//! Every write goes through that cache. Bypassing it is faster, but a program that reads a growing
//! file can then get zeros: the file's size grows while the reader still holds its old last page.

use std::io;
use std::ops::Range;

use super::{Caller, Overlay, Stale};
use crate::sys::{self, Alter, Ino};

/// A file that is written from start to end stays in the mount's cache only this far. The disk's own
/// cache has all of it, and two copies of a large file would push other files out of memory.
const CACHED_BYTES: u64 = 16 << 20;
/// The rest is dropped in pieces of this size.
const PIECE_BYTES: u64 = 4 << 20;

impl Overlay {
    /// Returns the bytes written.
    pub fn write(&self, caller: &Caller, ino: Ino, offset: u64, data: &[u8]) -> io::Result<u64> {
        let end = offset + data.len() as u64;
        match self.alter(caller, ino, Alter::Write { offset, data }) {
            Ok((len, after)) if offset + len == end => {
                let is_append = end == after.meta.size && !caller.is_writeback;
                if let Some(piece) = piece_to_drop(offset..end).filter(|_| is_append) {
                    self.beneath.invalidate(Stale::Pages(ino, piece));
                }
                Ok(len)
            }
            failed => {
                // The kernel puts the bytes into its cache before it asks, and keeps them if refused.
                self.beneath.invalidate(Stale::Inode(ino));
                let (len, _) = failed?;
                // Nobody would hear of a short write of mapped pages.
                if caller.is_writeback {
                    Err(sys::errno(libc::ENOSPC))
                } else {
                    Ok(len)
                }
            }
        }
    }
}

/// The piece that an append of `range` has completed, unless it is to stay cached.
fn piece_to_drop(range: Range<u64>) -> Option<Range<u64>> {
    let end = range.end / PIECE_BYTES * PIECE_BYTES;
    (end > range.start.max(CACHED_BYTES)).then(|| end - PIECE_BYTES..end)
}
