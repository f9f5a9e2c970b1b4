//! Writes history again as a new generation, then frees what only the old one needed.
//!
//! Renaming the new ledger into place is the one step that counts. Killed before it, the draft is
//! thrown away; killed after it, some space stays taken until the next collection.

use std::collections::HashMap;

use super::archive::{Archive, Batch};
use super::layout::remove_if_present;
use super::packs::{BlobReader, PackId, Place};
use super::volume::Volume;
use super::{Base, BlobId, Entry, HeldId, Index, Seq};
use crate::error::{Context, Result};

/// Takes the entries of the new generation, in order.
pub type Sink<'a> = &'a mut dyn FnMut(Entry) -> Result<()>;

/// Whether packs may keep blobs that nothing needs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Sweep {
    /// Copy a pack only when a good part of it is dead.
    Thrifty,
    Thorough,
}

impl Archive {
    pub fn rewrite_unchanged(&mut self) -> Result<()> {
        self.rewrite(|index, sink| index.scan(Seq(0), Seq::END, sink).and_then(|()| index.base()), Sweep::Thrifty)
    }

    /// `produce` reads the old index, feeds the sink and returns the new base.
    pub fn rewrite(&mut self, produce: impl FnOnce(&Index, Sink<'_>) -> Result<Base>, sweep: Sweep) -> Result<()> {
        self.packs.close(&self.volume.index)?;
        self.volume.index.commit()?;
        let (old, progress) = (&self.volume.index, self.volume.progress);
        let mut new = Volume::draft(&self.layout, self.volume.generation + 1, old.base()?)?;
        let mut batch = Batch::default();
        let flush = |batch: Batch, new: &mut Volume| {
            let Some(last) = batch.entries.last() else { return Ok(()) };
            new.index.begin()?;
            for piece in
                batch.entries.iter().filter_map(|entry| entry.event.saved()).flat_map(|saved| saved.body.pieces())
            {
                if let Some(place) = old.place(&piece.blob)? {
                    new.index.set_place(&piece.blob, place)?;
                }
            }
            new.append(&batch.entries, last.instant())
        };
        let mut base = produce(old, &mut |entry| {
            batch.push(entry);
            if batch.is_full() { flush(std::mem::take(&mut batch), &mut new) } else { Ok(()) }
        })?;
        flush(batch, &mut new)?;
        (base.adopted, base.last_seq, base.last_step) = (old.adopted()?, progress.last.seq, progress.last_step);
        new.set_base(base)?;
        new.append(&[], progress.last)?;
        for (pack, len) in old.packs()? {
            new.index.set_pack_len(pack, len)?;
        }
        new.publish(&self.layout)?;

        let old = std::mem::replace(&mut self.volume, new);
        let still_loose = self.volume.index.numbers("SELECT id FROM loose ORDER BY id")?;
        let were_loose = old.index.numbers("SELECT id FROM loose")?;
        drop(old);
        self.volume.remove_others(&self.layout).context("cannot delete the old ledger")?;
        for id in were_loose.into_iter().filter(|id| still_loose.binary_search(id).is_err()) {
            remove_if_present(&self.layout.held_file(HeldId(id))).context("cannot delete a held file")?;
        }
        self.sweep(sweep)
    }

    /// Deletes packs with nothing in use, after copying the rest out of those with little.
    fn sweep(&mut self, sweep: Sweep) -> Result<()> {
        const SMALL: u64 = 1 << 20;
        let index = &self.volume.index;
        let mut statement = index.db.prepare("SELECT pack, sum(size) FROM blobs GROUP BY pack")?;
        let sums =
            statement.query_map([], |row| Ok((PackId(row.get::<_, i64>(0)? as u64), row.get::<_, i64>(1)? as u64)))?;
        let used: HashMap<PackId, u64> = sums.collect::<rusqlite::Result<_>>()?;
        let (dead, alive): (Vec<_>, Vec<_>) =
            index.packs()?.into_iter().partition(|(pack, _)| !used.contains_key(pack));
        self.packs.delete(index, &dead.into_iter().map(|(pack, _)| pack).collect::<Vec<_>>())?;

        // Every mount starts a pack, so small ones pile up unless they are joined.
        let many_small = alive.iter().filter(|(_, len)| *len < SMALL).count() > 16;
        let mut reader = BlobReader::new(&self.layout)?;
        for (pack, len) in alive {
            let wasteful = !pack.is_regenerable() && (used[&pack] < len / 4 * 3 || (many_small && len < SMALL));
            if !(wasteful || (sweep == Sweep::Thorough && used[&pack] < len)) {
                continue;
            }
            for (blob, place) in blobs_in(index, pack)? {
                // A corrupt blob is not carried over, and reads as missing from now on.
                if let Ok(payload) = reader.payload(place) {
                    self.packs.append(index, &blob, pack.is_regenerable(), &[&payload])?;
                }
            }
            self.packs.delete(index, &[pack])?;
        }
        index.rest()
    }
}

fn blobs_in(index: &Index, pack: PackId) -> Result<Vec<(BlobId, Place)>> {
    let mut statement =
        index.db.prepare_cached("SELECT hash, offset, size FROM blobs WHERE pack = ? ORDER BY offset")?;
    let read = |row: &rusqlite::Row<'_>| {
        Ok((BlobId(row.get(0)?), Place { pack, offset: row.get::<_, i64>(1)? as u64, size: row.get(2)? }))
    };
    Ok(statement.query_map([pack.0 as i64], read)?.collect::<rusqlite::Result<_>>()?)
}
