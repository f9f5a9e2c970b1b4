//! Lists directories. The mount gets no `opendir`, so all that a listing remembers is in its offsets.

use std::ffi::OsStr;
use std::fs::File;
use std::io;

use super::files::{Found, KernelInodes};
use crate::recorder::Inodes;
use crate::sys::{self, Access, Dir, Ino, Meta};

/// One entry of a listing.
pub struct ListedEntry<'a> {
    pub name: &'a OsStr,
    pub next: u64,
    pub found: Found,
    /// Whether `found` has more than a number and a type. It has not for `.` and `..`, in a
    /// directory that may be read but not searched, or where a dead mount covers the name.
    pub is_examined: bool,
}

/// btrfs numbers the entries of a directory as they are made, and after a seek it lists those made
/// since the listing began as well. A program that replaces each file that it is given would never
/// be done. So there, the upper half of an offset says where the listing ends.
#[derive(Debug, Clone, Copy)]
struct ListingOffset {
    offset: u64,
    /// The offset of the last entry that there was at the start.
    last: Option<u64>,
}

impl ListingOffset {
    /// What btrfs gives as the offset after the last entry.
    const END: u64 = i32::MAX as u64;

    fn on_btrfs(dir: &File, offset: u64) -> io::Result<Self> {
        if offset > 0 {
            let last = Some(offset >> 32).filter(|&last| last > 0 && offset < i64::MAX as u64);
            return Ok(Self {
                offset: if last.is_some() {
                    offset & 0xffff_ffff
                } else {
                    offset
                },
                last,
            });
        }
        let mut ends = [0, 0];
        Dir::of(dir).read(0, 32 << 10, |entry| {
            ends = [ends[1], entry.next];
            Ok(true)
        })?;
        Ok(Self {
            offset,
            last: Some(ends[0]).filter(|last| (1..Self::END).contains(last)),
        })
    }

    fn is_past_end(self) -> bool {
        self.last.is_some_and(|last| self.offset > last)
    }

    fn encoded(self) -> u64 {
        self.last
            .map_or(self.offset, |last| last << 32 | self.offset.min(Self::END))
    }
}

/// Feeds entries from `offset` on to `add`, until it returns false for one that did not fit.
/// The kernel counts each entry that fits as a lookup. `room` is about how many will.
pub fn list(
    files: &KernelInodes,
    ino: Ino,
    offset: u64,
    room: usize,
    mut add: impl FnMut(ListedEntry<'_>) -> bool,
) -> io::Result<()> {
    let numbering = &files.recorder.tree.numbering;
    // The lock also keeps two listings from moving each other's position.
    let locked = files.recorder.locks.lock(ino);
    let dir = files.open(&locked, ino, Access::Read)?.file;
    let parent = files
        .locator()
        .names_of(ino)?
        .first()
        .map_or(ino, |name| name.parent);
    let is_btrfs = numbering.is_on_btrfs(ino, &dir);
    let mut position = if is_btrfs {
        ListingOffset::on_btrfs(&dir, offset)?
    } else {
        ListingOffset { offset, last: None }
    };
    Dir::of(&dir).read(position.offset, room * 40, |entry| {
        if position.is_past_end() {
            return Ok(false);
        }
        position.offset = entry.next;
        let dot = match entry.name.as_encoded_bytes() {
            b"." => Some(ino),
            b".." => Some(parent),
            _ => None,
        };
        let outline = |ino, mode| Found {
            meta: Meta {
                ino,
                mode,
                ..Meta::default()
            },
            generation: 0,
            watched: false,
        };
        let (found, is_examined) = match dot {
            Some(ino) => (outline(ino, sys::S_IFDIR), false),
            None => match sys::found(files.observe(ino, &dir, entry.name, 1)) {
                Ok(Some(found)) => (found, true),
                Ok(None) => return Ok(true),
                Err(_) => {
                    let unknown = numbering.listed(&dir, entry.inode)?;
                    files.table.lock().enter_unknown(unknown);
                    (outline(unknown, entry.format), false)
                }
            },
        };
        let fits = add(ListedEntry {
            name: entry.name,
            next: position.encoded(),
            found,
            is_examined,
        });
        if !fits && dot.is_none() {
            files.unpin(found.meta.ino, 1);
        }
        Ok(fits)
    })
}
