//! Saving bytes on the request path: into the record if they are few, else under `held/`.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::layout::Layout;
use super::{Body, Extent, HeldId, Saved};
use crate::sys::{self, Access, BLOCK, Dir, Timestamp, data_extents, is_hole, read_up_to};

/// Up to this many bytes go into the journal record.
pub const INLINE_BYTES: u64 = 1 << 20;
/// Ranges of whole sectors repeat, so that thinning can drop the later ones.
const SECTOR: usize = 512;
const COPY_BYTES: u64 = 256 << 10;

#[derive(Debug)]
pub struct Held {
    pub dir: Arc<File>,
    next: AtomicU64,
}

fn name(id: HeldId) -> String {
    id.0.to_string()
}

impl Held {
    pub fn open(layout: &Layout) -> io::Result<Self> {
        // Never reuse a number: the journal of an earlier run may still name it.
        let newest = super::layout::numbered(&layout.held(), "")?
            .pop()
            .unwrap_or(0);
        let next = AtomicU64::new((Timestamp::now().0 as u64).max(newest + 1));
        Ok(Self {
            dir: Arc::new(Dir::open_path(&layout.held())?.into()),
            next,
        })
    }

    pub fn fresh_id(&self) -> HeldId {
        HeldId(self.next.fetch_add(1, Ordering::Relaxed))
    }

    /// Copies `range` of `file` to the same offsets of a new held file, which is not yet synced.
    /// Only the daemon can read it until it is indexed.
    pub fn copy(
        &self,
        id: HeldId,
        file: &File,
        range: Range<u64>,
    ) -> io::Result<(File, Option<u32>)> {
        let copy = Dir::of(&self.dir).create(name(id), 0o600)?;
        let fill = || {
            if sys::reflink(file, &copy, range.clone()).is_ok() {
                return Ok(None);
            }
            let mut checksum = Checksum::default();
            for_each_block(file, range, |offset, bytes| {
                checksum.add(offset, bytes);
                copy.write_all_at(bytes, offset)
            })?;
            Ok(Some(checksum.0.finalize()))
        };
        let checksum =
            sys::cores::at_full_priority(fill).inspect_err(|_: &io::Error| self.discard(id))?;
        Ok((copy, checksum))
    }

    /// Takes `entry` out of `dir` and into the store in one step.
    pub fn take(&self, id: HeldId, dir: Dir<'_>, entry: &OsStr) -> io::Result<()> {
        dir.rename(entry, Dir::of(&self.dir), name(id), sys::RENAME_NOREPLACE)
    }

    pub fn link(&self, id: HeldId, file: &File) -> io::Result<()> {
        Dir::of(&self.dir).link(name(id), file)
    }

    /// Replaces a held inode by a copy, because a program that has it open is about to change it.
    pub fn detach(&self, id: HeldId) -> io::Result<()> {
        let dir = Dir::of(&self.dir);
        let Some(original) = sys::found(dir.open(name(id), Access::Read))? else {
            return Ok(());
        };
        let draft = self.fresh_id();
        let (copy, _) = self.copy(draft, &original, 0..original.metadata()?.len())?;
        copy.set_permissions(original.metadata()?.permissions())
            .and_then(|()| copy.sync_all())
            .and_then(|()| dir.rename(name(draft), dir, name(id), 0))
            .inspect_err(|_| self.discard(draft))?;
        self.dir.sync_all()
    }

    /// What stays behind is deleted at the next start.
    pub fn discard(&self, id: HeldId) {
        _ = Dir::of(&self.dir).remove(name(id), false);
    }
}

/// Calls `each` with the data of `range`, in pieces that end on block boundaries or at its end.
pub fn for_each_block(
    file: &File,
    range: Range<u64>,
    mut each: impl FnMut(u64, &[u8]) -> io::Result<()>,
) -> io::Result<()> {
    let mut buffer = vec![0; COPY_BYTES as usize];
    for extent in data_extents(file, range)? {
        let mut at = extent.start;
        while at < extent.end {
            let end = extent.end.min(at / BLOCK * BLOCK + COPY_BYTES);
            let read = read_up_to(file, &mut buffer[..(end - at) as usize], at)?;
            each(at, &buffer[..read])?;
            at = end;
        }
    }
    Ok(())
}

fn is_zero(bytes: &[u8]) -> bool {
    static ZEROS: [u8; BLOCK as usize] = [0; BLOCK as usize];
    bytes == &ZEROS[..bytes.len()]
}

/// A checksum that does not depend on whether a disk keeps zeros as holes.
#[derive(Default)]
pub struct Checksum(pub crc32fast::Hasher);

impl Checksum {
    pub fn add(&mut self, mut offset: u64, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let (block, rest) = bytes.split_at(bytes.len().min((BLOCK - offset % BLOCK) as usize));
            if !is_zero(block) {
                self.0.update(&offset.to_le_bytes());
                self.0.update(block);
            }
            (offset, bytes) = (offset + block.len() as u64, rest);
        }
    }
}

/// Reads `range` of a file of `size` bytes. A write fills the whole of a block that was a hole,
/// so the range grows to the edges of such a block.
pub fn read_inline(file: &File, size: u64, range: Range<u64>) -> io::Result<Saved> {
    let mut bytes = vec![0; (range.end - range.start) as usize];
    read_up_to(file, &mut bytes, range.start)?;
    let of = |part: &Range<u64>| {
        &bytes[(part.start - range.start) as usize..(part.end - range.start) as usize]
    };
    let mut saved = range.clone();
    let mut data: Vec<Range<u64>> = Vec::new();
    for start in (range.start / BLOCK * BLOCK..range.end).step_by(BLOCK as usize) {
        let end = (start + BLOCK).min(size);
        let part = start.max(range.start)..end.min(range.end);
        // Only zeros can be a hole, which spares most files the question.
        if is_zero(of(&part)) && reads_as_zeros(file, start..end)? && is_hole(file, start..end)? {
            saved = saved.start.min(start)..saved.end.max(end);
            continue;
        }
        match data.last_mut() {
            Some(last) if last.end == part.start => last.end = part.end,
            _ if part.is_empty() => {}
            _ => data.push(part),
        }
    }
    let extent = |offset, bytes| Extent { offset, bytes };
    let body = Body::Inline(if data.first() == Some(&range) {
        vec![extent(range.start, bytes)]
    } else {
        Vec::from_iter(
            data.iter()
                .map(|part| extent(part.start, of(part).to_vec())),
        )
    });
    Ok(Saved { range: saved, body })
}

impl Saved {
    /// Without the sectors at both ends that a write of `data` at `offset` leaves as they are, as it
    /// does with most of a database's page. `None` if that is all of them.
    pub fn replaced_by(mut self, offset: u64, data: &[u8]) -> Option<Self> {
        let Body::Inline(extents) = &mut self.body else {
            return Some(self);
        };
        // Filling a hole is a change, whatever the bytes.
        let is_all_data = |it: &Extent| self.range == (offset..offset + it.bytes.len() as u64);
        let old = match &mut extents[..] {
            [old] if old.offset == offset && is_all_data(old) && old.bytes.len() <= data.len() => {
                old
            }
            _ => return Some(self),
        };
        let sectors = old.bytes.chunks(SECTOR).zip(data.chunks(SECTOR));
        let mut changed = sectors
            .enumerate()
            .filter(|(_, (old, new))| !new.starts_with(old));
        let first = changed.next()?.0;
        let last = changed.next_back().map_or(first, |(last, _)| last);
        old.bytes.truncate((last + 1) * SECTOR);
        old.bytes.drain(..first * SECTOR);
        old.offset += (first * SECTOR) as u64;
        self.range = old.offset..old.offset + old.bytes.len() as u64;
        Some(self)
    }
}

fn reads_as_zeros(file: &File, block: Range<u64>) -> io::Result<bool> {
    let bytes = &mut [0; BLOCK as usize][..(block.end - block.start) as usize];
    read_up_to(file, bytes, block.start)?;
    Ok(is_zero(bytes))
}
