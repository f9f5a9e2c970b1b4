//! Fills a new store with history that comes from elsewhere.

use super::archive::{Archive, Batch};
use super::generation::Generation;
use super::packs::{PackKind, PackWriter};
use super::{Base, BlobId, Entry, Instant, Layout};
use crate::error::{Context, Result};

/// The store has no history until this is finished.
pub struct Import {
    archive: Archive,
    batch: Batch,
    last: Instant,
}

impl Import {
    /// The caller holds the lock of the store, which is empty.
    pub fn begin(layout: &Layout, base: Base) -> Result<Self> {
        layout
            .create_directories()
            .context("cannot write to the store")?;
        let generation = Generation::draft(layout, 1, base)?;
        let packs = PackWriter::open(layout, &generation.index)?;
        Ok(Self {
            archive: Archive {
                layout: layout.clone(),
                generation,
                packs,
            },
            batch: Batch::default(),
            last: Instant::default(),
        })
    }

    pub fn add_blob(&mut self, bytes: &[u8]) -> Result<BlobId> {
        self.archive
            .packs
            .put(&self.archive.generation.index, bytes, PackKind::Source)
    }

    /// In order, and each after its blobs.
    pub fn add(&mut self, entry: Entry) -> Result<()> {
        self.last = entry.instant();
        self.batch.push(entry);
        if self.batch.is_full() {
            self.flush()?;
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        self.archive.sync()?;
        self.archive
            .generation
            .append(&std::mem::take(&mut self.batch).entries, self.last)
    }

    pub fn finish(mut self) -> Result<()> {
        self.flush()?;
        self.archive.generation.publish(&self.archive.layout)?;
        self.archive.rest()
    }
}
