//! Blobs in pack files: each stored once, compressed, and checked against its hash when read.
//!
//! Blobs of regenerable files have packs of their own, those with odd numbers. Nothing else
//! depends on such a pack, so it can expire by being deleted. So have private blobs, in packs that
//! only root can read.

mod reader;
mod writer;

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use rusqlite::params;

use super::layout::{Layout, numbered};
use super::query::unsigned;
use super::{BlobId, Event, Index};
use crate::error::Result;

pub use reader::{BlobFault, BlobReader};
pub use writer::PackWriter;

/// No blob is longer.
pub const MAX_BLOB: usize = 1 << 20;
/// A private blob starts with this many random bytes, so that its hash cannot confirm a guess.
const SALT: usize = 16;
/// The bit in the number of a pack of private blobs.
const PRIVATE: u64 = 1 << 40;
const RAW: u8 = 0;
const ZSTD: u8 = 1;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PackId(pub u64);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PackKind {
    Source,
    Regenerable,
    Private,
}

impl PackKind {
    pub fn of(event: &Event) -> Self {
        match event {
            Event::Change(change) if change.is_private => Self::Private,
            Event::Change(change) if change.class.is_regenerable() => Self::Regenerable,
            _ => Self::Source,
        }
    }
}

impl PackId {
    fn new(number: u64, kind: PackKind) -> Self {
        Self(number * 2 + [0, 1, PRIVATE][kind as usize])
    }

    fn number(self) -> u64 {
        self.0 % PRIVATE / 2
    }

    pub fn kind(self) -> PackKind {
        match () {
            () if self.is_regenerable() => PackKind::Regenerable,
            () if self.0 >= PRIVATE => PackKind::Private,
            () => PackKind::Source,
        }
    }

    pub fn is_regenerable(self) -> bool {
        self.0 % 2 == 1
    }

    pub fn path(self, layout: &Layout) -> PathBuf {
        layout.packs().join(self.0.to_string())
    }
}

/// Where a blob's frame is.
#[derive(Debug, Clone, Copy)]
pub struct BlobLocation {
    pub pack: PackId,
    pub offset: u64,
    pub size: u32,
}

impl BlobLocation {
    fn read(row: &rusqlite::Row<'_>) -> rusqlite::Result<Self> {
        Ok(Self {
            pack: PackId(unsigned(row, 0)?),
            offset: unsigned(row, 1)?,
            size: row.get(2)?,
        })
    }
}

impl Index {
    pub(super) fn blobs_in(&self, pack: PackId) -> Result<Vec<(BlobId, BlobLocation)>> {
        let query = "SELECT pack, offset, size, hash FROM blobs WHERE pack = ? ORDER BY offset";
        self.rows(query, [pack.0 as i64], |row| {
            Ok((BlobId(row.get(3)?), BlobLocation::read(row)?))
        })
    }

    /// The bytes of each pack that some blob takes.
    pub(super) fn pack_use(&self) -> Result<Vec<(PackId, u64)>> {
        self.pack_sizes("SELECT pack, sum(size) FROM blobs GROUP BY pack")
    }

    fn pack_sizes(&self, query: &str) -> Result<Vec<(PackId, u64)>> {
        self.rows(query, [], |row| {
            Ok((PackId(unsigned(row, 0)?), unsigned(row, 1)?))
        })
    }

    pub(super) fn place(&self, blob: &BlobId) -> Result<Option<BlobLocation>> {
        let query = "SELECT pack, offset, size FROM blobs WHERE hash = ?";
        self.row(query, [&blob.0], BlobLocation::read)
    }

    pub(super) fn set_place(&self, blob: &BlobId, place: BlobLocation) -> Result<()> {
        let (pack, offset) = (place.pack.0 as i64, place.offset as i64);
        self.put("blobs", params![&blob.0, pack, offset, place.size])
    }

    pub(super) fn packs(&self) -> Result<Vec<(PackId, u64)>> {
        self.pack_sizes("SELECT id, len FROM packs ORDER BY id")
    }

    pub(super) fn set_pack_len(&self, pack: PackId, len: u64) -> Result<()> {
        self.put("packs", params![pack.0 as i64, len as i64])
    }

    pub(super) fn forget_packs(&self, packs: &[PackId]) -> Result<()> {
        if !packs.is_empty() {
            let list = Vec::from_iter(packs.iter().map(|pack| pack.0.to_string())).join(",");
            self.batch(&format!(
                "DELETE FROM blobs WHERE pack IN ({list}); DELETE FROM packs WHERE id IN ({list})"
            ))?;
        }
        Ok(())
    }
}

impl Layout {
    /// The bytes of the packs that hold regenerable blobs.
    pub(super) fn regenerable_use(&self) -> u64 {
        let packs = numbered(&self.packs(), "").unwrap_or_default();
        packs
            .into_iter()
            .map(PackId)
            .filter(|pack| pack.is_regenerable())
            .filter_map(|pack| pack.path(self).metadata().ok())
            .map(|meta| meta.blocks() * 512)
            .sum()
    }
}
