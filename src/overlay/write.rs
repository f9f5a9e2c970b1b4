//! Writes, and what they leave in the mount's page cache.
//!
//! Every write goes through that cache. Bypassing it is faster, but a program that reads a growing
//! file can then get zeros: the file's size grows while the reader still holds its old last page.

use std::io;
use std::ops::Range;

use super::{Caller, Overlay, Stale};
use crate::sys::{self, Access, Alter, Ino};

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
            // Nobody would hear of a short write of mapped pages.
            Ok(_) if caller.is_writeback => Err(sys::errno(libc::ENOSPC)),
            short => Ok(short?.0),
        }
    }

    /// Has the kernel drop these bytes when it can.
    pub fn drop_later(&self, ino: Ino, bytes: Range<u64>) {
        self.beneath.invalidate(Stale::Pages(ino, bytes));
    }

    /// The bytes that a failed write has replaced in the cache, if some program has the file mapped.
    /// That program's stores would carry the failed bytes to the disk. Otherwise none.
    pub fn mapped_contents(&self, pid: u32, ino: Ino, bytes: &Range<u64>) -> Vec<u8> {
        if !self.is_mapped(pid, ino) {
            return Vec::new();
        }
        let mut contents = vec![0; (bytes.end - bytes.start) as usize];
        let read = self
            .handle(ino, Access::Read)
            .and_then(|file| sys::read_up_to(&file, &mut contents, bytes.start));
        contents.truncate(read.unwrap_or(0));
        contents
    }
}

/// The piece that an append of `range` has completed, unless it is to stay cached.
fn piece_to_drop(range: Range<u64>) -> Option<Range<u64>> {
    let end = range.end / PIECE_BYTES * PIECE_BYTES;
    (end > range.start.max(CACHED_BYTES)).then(|| end - PIECE_BYTES..end)
}
