//! Turns the bytes that capture saved into blobs.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsFd;

use fastcdc::v2020::FastCDC;

use super::held::{Checksum, for_each_block};
use super::packs::{MAX_BLOB, PackKind, PackWriter};
use super::{BlobId, Body, Extent, HeldId, Index, Layout, Loss, Piece, Saved};
use crate::error::{Context, Result};
use crate::sys::{self, Meta, Numbering, data_extents, read_up_to};

const READING: &str = "cannot read a held file";

/// The least, usual and greatest size of a blob. Edits to source files want small blobs, so that
/// little is stored again; large files want few.
pub fn blob_sizes(range: &Range<u64>) -> (usize, usize, usize) {
    if range.end - range.start <= 8 << 20 {
        (8 << 10, 16 << 10, 64 << 10)
    } else {
        (64 << 10, 256 << 10, MAX_BLOB)
    }
}

pub struct Ingest<'a> {
    pub layout: &'a Layout,
    pub index: &'a Index,
    pub packs: &'a mut PackWriter,
    pub kind: PackKind,
}

impl Ingest<'_> {
    /// The lasting form of `saved`, which came from the inode `meta`. A held file is packed if
    /// `has_room` for its size, and else stays where it is.
    pub fn body(
        &mut self,
        saved: &Saved,
        meta: Option<&Meta>,
        has_room: impl Fn(u64) -> bool,
    ) -> Result<Body> {
        match &saved.body {
            Body::Inline(extents) => {
                let mut pieces = Vec::new();
                let sizes = blob_sizes(&saved.range);
                for Extent { bytes, offset } in extents {
                    self.cut(bytes, *offset, sizes, true, true, &mut pieces)?;
                }
                Ok(Body::Packed(pieces))
            }
            Body::Held { id, checksum } => loop {
                if let Some(body) = self.held(*id, *checksum, &saved.range, meta, &has_room)? {
                    return Ok(body);
                }
            },
            finished => Ok(finished.clone()),
        }
    }

    /// `None` if the file was replaced by a copy meanwhile, and must be read again.
    fn held(
        &mut self,
        id: HeldId,
        checksum: Option<u32>,
        range: &Range<u64>,
        meta: Option<&Meta>,
        has_room: impl Fn(u64) -> bool,
    ) -> Result<Option<Body>> {
        let path = self.layout.held_file(id);
        let Some(file) = sys::found(File::open(&path)).context(READING)? else {
            return Ok(Some(Body::Lost(Loss::Damaged)));
        };
        let numbering =
            Numbering::rooted_at(File::open(self.layout.held()).context(READING)?.as_fd())
                .context(READING)?;
        if let Some(expected) = checksum {
            let mut actual = Checksum::default();
            let add = |offset, bytes: &[u8]| {
                actual.add(offset, bytes);
                Ok(())
            };
            for_each_block(&file, range.clone(), add).context(READING)?;
            if actual.0.finalize() != expected {
                return Ok(Some(Body::Lost(Loss::Damaged)));
            }
        }
        let data = data_extents(&file, range.clone()).context(READING)?;
        let pack = has_room(data.iter().map(|extent| extent.end - extent.start).sum());
        let pieces = self.stream(&file, range, pack)?;
        let now = numbering.of(&file).context(READING)?;
        if now.nlink == 0 {
            return Ok(None);
        }
        // The original inode can still be written through a descriptor from beneath the mount.
        let changed = meta.is_some_and(|then| {
            now.same_inode(then) && (now.size, now.mtime) != (then.size, then.mtime)
        });
        Ok(Some(match pack {
            _ if changed => Body::Lost(Loss::Damaged),
            true => Body::Packed(pieces),
            false => {
                if self.kind != PackKind::Private {
                    // Commands read it with the rights of their user, who need not own it.
                    _ = sys::Alter::Chmod { perm: 0o644 }.apply(&file);
                }
                file.sync_all()
                    .and_then(|()| super::layout::sync_dir(&self.layout.held()))
                    .context(READING)?;
                Body::Loose { id, pieces }
            }
        }))
    }

    fn stream(&mut self, file: &File, range: &Range<u64>, pack: bool) -> Result<Vec<Piece>> {
        let mut pieces = Vec::new();
        let mut buffer = vec![0; (range.end - range.start).min(4 * MAX_BLOB as u64) as usize];
        for extent in data_extents(file, range.clone()).context(READING)? {
            let (mut at, mut kept) = (extent.start, 0);
            while at < extent.end {
                let want = (extent.end - at).min(buffer.len() as u64) as usize;
                let read = read_up_to(file, &mut buffer[kept..want], at + kept as u64);
                if kept + read.context(READING)? < want {
                    return Err(io::Error::from(io::ErrorKind::UnexpectedEof)).context(READING);
                }
                let (sizes, is_last) = (blob_sizes(range), at + want as u64 == extent.end);
                let used = self.cut(&buffer[..want], at, sizes, is_last, pack, &mut pieces)?;
                buffer.copy_within(used..want, 0);
                (at, kept) = (at + used as u64, want - used);
            }
        }
        Ok(pieces)
    }

    /// Cuts `bytes` by content. Unless they are the `last`, the tail is left for the next call.
    /// Returns how many were used.
    pub fn cut(
        &mut self,
        bytes: &[u8],
        offset: u64,
        (least, usual, most): (usize, usize, usize),
        last: bool,
        pack: bool,
        pieces: &mut Vec<Piece>,
    ) -> Result<usize> {
        let mut used = 0;
        for chunk in FastCDC::new(bytes, least, usual, most) {
            if !last && bytes.len() - used < most {
                break;
            }
            let part = &bytes[chunk.offset..chunk.offset + chunk.length];
            let blob = if pack {
                self.packs.put(self.index, part, self.kind)?
            } else {
                BlobId::of(part)
            };
            pieces.push(Piece {
                offset: offset + used as u64,
                len: part.len() as u32,
                blob,
            });
            used += part.len();
        }
        Ok(used)
    }
}
