//! Writes history again as a new generation, then frees what only the old one needed.
//!
//! The draft is made from a snapshot, while changes and queries go on. The archive is locked only
//! to copy the last few entries and switch over.
//!
//! Renaming the new ledger into place is the one step that counts. Killed before it, the draft is
//! thrown away; killed after it, some space stays taken until the next collection.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::archive::{Archive, Batch};
use super::entry::Sink;
use super::generation::Generation;
use super::layout::remove_if_present;
use super::packs::{BlobLocation, BlobReader, PackId};
use super::reserve::Spender;
use super::{Base, BlobId, HeldId, Index, Layout, Seq, Store, StoreError, is_full};
use crate::error::{Context, Result};
use crate::store::{Body, Piece};

/// With no more new entries than this, a draft is finished under the archive's lock.
const FEW_ENTRIES: u64 = 2000;
/// Writers that keep ahead of the draft for this many passes do not put the switch off further.
const MOST_PASSES: usize = 8;

/// Whether packs may keep blobs that nothing needs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Sweep {
    /// Copy a pack only when a good part of it is dead.
    Lazy,
    /// Copy every pack that has a dead blob.
    Tight,
    /// Leave no dead blob, not even for a reader with a lease.
    Thorough,
}

struct Draft {
    generation: Generation,
    base: Base,
    /// The last entry of the old generation that has been dealt with.
    copied: Seq,
    /// The packs that its blobs may lie in.
    packs: Vec<PackId>,
}

/// The files that some bodies lie in.
#[derive(Default)]
struct Needed {
    packs: HashSet<PackId>,
    loose: HashSet<HeldId>,
}

impl Needed {
    fn add(&mut self, index: &Index, body: Option<&Body>) -> Result<()> {
        match body {
            Some(Body::Loose { id, .. }) => _ = self.loose.insert(*id),
            Some(Body::Packed(pieces)) => {
                for piece in pieces {
                    self.packs
                        .extend(index.place(&piece.blob)?.map(|place| place.pack));
                }
            }
            _ => {}
        }
        Ok(())
    }
}

impl Index {
    /// The numbers of the held files that entries name.
    pub(super) fn loose(&self) -> Result<BTreeSet<u64>> {
        Ok(self.numbers("SELECT id FROM loose")?.into_iter().collect())
    }

    fn carry_over(&self, old: &Self, pieces: &[Piece]) -> Result<()> {
        for piece in pieces {
            if let Some(place) = old.place(&piece.blob)? {
                self.set_place(&piece.blob, place)?;
            }
        }
        Ok(())
    }
}

impl Draft {
    fn new(
        layout: &Layout,
        old: &Index,
        generation: u64,
        produce: impl FnOnce(&Index, Sink<'_>) -> Result<Base>,
    ) -> Result<Self> {
        let generation = Generation::draft(layout, generation + 1, old.base()?)?;
        let mut draft = Self {
            generation,
            base: Base::default(),
            copied: Seq(0),
            packs: Vec::new(),
        };
        draft.base = draft.fill(old, |sink| produce(old, sink))?;
        let new = &draft.generation.index;
        new.begin()?;
        super::baseline::read_if_sound(layout, |table| {
            table.bodies(|body| match body {
                Body::Packed(pieces) => new.carry_over(old, pieces),
                _ => Ok(()),
            })
        })?;
        new.commit()?;
        Ok(draft)
    }

    fn fill<T>(&mut self, old: &Index, produce: impl FnOnce(Sink<'_>) -> Result<T>) -> Result<T> {
        let mut batch = Batch::default();
        let flush = |batch: Batch, new: &mut Generation| {
            let Some(last) = batch.entries.last() else {
                return Ok(());
            };
            new.index.begin()?;
            for entry in &batch.entries {
                new.index.carry_over(old, entry.event.pieces())?;
            }
            new.append(&batch.entries, last.instant())
        };
        let produced = produce(&mut |entry| {
            batch.push(entry);
            if batch.is_full() {
                flush(std::mem::take(&mut batch), &mut self.generation)?;
            }
            Ok(())
        })?;
        flush(batch, &mut self.generation)?;
        self.copied = old.progress()?.last.seq;
        self.packs
            .extend(old.packs()?.into_iter().map(|(pack, _)| pack));
        Ok(produced)
    }

    /// Copies the entries that have come since. Returns about how many there were.
    fn catch_up(&mut self, old: &Index) -> Result<u64> {
        let from = self.copied;
        self.fill(old, |sink| old.scan(from, Seq::END, sink))?;
        Ok(self.copied.0.saturating_sub(from.0))
    }
}

pub fn unchanged(index: &Index, sink: Sink<'_>) -> Result<Base> {
    index.scan(Seq(0), Seq::END, sink)?;
    index.base()
}

impl Archive {
    pub fn rewrite_unchanged(&mut self) -> Result<()> {
        let Generation { index, number, .. } = &self.generation;
        let mut draft = Draft::new(&self.layout, index, *number, unchanged)?;
        self.switch_to(&mut draft).map(drop)
    }

    /// Leaves the old generation in `draft`. Returns the packs there are, to which nothing will be added.
    fn switch_to(&mut self, draft: &mut Draft) -> Result<Vec<(PackId, u64)>> {
        if draft.generation.number != self.generation.number + 1 {
            return Err(StoreError::Rewritten.into());
        }
        let (old, progress) = (&self.generation.index, self.generation.progress);
        self.packs.close(old)?;
        old.commit()?;
        draft.catch_up(old)?;
        let (new, packs) = (&mut draft.generation, old.packs()?);
        new.set_base(Base {
            adopted: old.adopted()?,
            last_seq: progress.last.seq,
            last_step: progress.last_step,
            days: old.days()?,
            ..draft.base.clone()
        })?;
        new.append(&[], progress.last)?;
        new.index.begin()?;
        packs
            .iter()
            .try_for_each(|&(pack, len)| new.index.set_pack_len(pack, len))?;
        // Regenerable packs may have made room meanwhile.
        draft
            .packs
            .retain(|pack| packs.binary_search_by_key(pack, |(pack, _)| *pack).is_err());
        new.index.forget_packs(&draft.packs)?;
        new.publish(&self.layout)?;

        std::mem::swap(&mut self.generation, new);
        let still_loose = self.generation.index.loose()?;
        for id in new.index.loose()?.difference(&still_loose) {
            let retired = self.layout.retire(&self.layout.held_file(HeldId(*id)));
            retired.context("cannot delete a held file")?;
        }
        self.generation
            .remove_others(&self.layout)
            .context("cannot delete the old ledger")?;
        Ok(packs)
    }

    /// Copies the blobs that are still in `pack` to a new one, and retires it.
    fn evacuate(
        &mut self,
        pack: PackId,
        blobs: &[(BlobId, BlobLocation)],
        reader: &mut BlobReader,
    ) -> Result<()> {
        let index = &self.generation.index;
        for (blob, place) in blobs {
            // A corrupt blob is not carried over, and reads as missing from now on.
            if index.place(blob)?.is_some_and(|now| now.pack == pack)
                && let Ok(payload) = reader.payload(*place)
            {
                self.packs.append(index, blob, pack.kind(), &[&payload])?;
            }
        }
        self.packs
            .retire(index, pack, blobs.iter().map(|(blob, _)| blob))
    }
}

impl Store {
    /// The index as it is now, to be read without the archive's lock, and its generation.
    pub(super) fn snapshot(&self) -> Result<(Index, u64)> {
        self.with_archive(|archive| Ok((archive.snapshot()?, archive.generation.number)))
    }

    /// `produce` reads the old index, feeds the sink and returns the new base. The caller holds `maintenance`.
    pub(super) fn rewrite(
        &self,
        mut produce: impl FnMut(&Index, Sink<'_>) -> Result<Base>,
        sweep: Sweep,
    ) -> Result<()> {
        let (mut reserve, mut has_freed) = (Spender::of_most(&self.layout), false);
        let packs = loop {
            match self.write_generation(&mut produce) {
                Ok(packs) => break packs,
                Err(err) => {
                    _ = self.with_archive(|archive| {
                        let removed = archive.generation.remove_others(&self.layout);
                        removed.context("cannot delete a draft")
                    });
                    if !is_full(&err) || (has_freed && !reserve.spend()) {
                        return Err(err);
                    }
                    if !std::mem::replace(&mut has_freed, true) {
                        self.free_ahead(&mut produce)?;
                    }
                }
            }
        };
        self.read(|index| self.count_deletions(index))?;
        self.sweep(packs, sweep)
    }

    /// Deletes the files that the next generation will not need, for a disk that has no room for its
    /// draft. Until that is published, what they held reads as missing.
    fn free_ahead(&self, produce: impl FnOnce(&Index, Sink<'_>) -> Result<Base>) -> Result<()> {
        let (old, _) = self.snapshot()?;
        let mut needed = Needed::default();
        produce(&old, &mut |entry| needed.add(&old, entry.event.body()))?;
        super::baseline::read_if_sound(&self.layout, |table| {
            table.bodies(|body| needed.add(&old, Some(body)))
        })?;
        let seen = old.progress()?.last.seq;
        let loose = old.loose()?;
        drop(old);
        self.with_archive(|archive| {
            if self.is_pinned() {
                return Err(StoreError::RestoreInProgress.into());
            }
            let index = &archive.generation.index;
            index.scan(seen, Seq::END, |entry| {
                needed.add(index, entry.event.body())
            })?;
            let loose = loose.iter().copied().map(HeldId);
            for id in loose.filter(|id| !needed.loose.contains(id)) {
                remove_if_present(&self.layout.held_file(id))
                    .context("cannot delete a held file")?;
            }
            let mut packs: Vec<PackId> = index.packs()?.into_iter().map(|(pack, _)| pack).collect();
            packs.retain(|pack| !needed.packs.contains(pack));
            archive.packs.delete(index, &packs)
        })
    }

    fn write_generation(
        &self,
        produce: impl FnOnce(&Index, Sink<'_>) -> Result<Base>,
    ) -> Result<Vec<(PackId, u64)>> {
        let (old, generation) = self.snapshot()?;
        let mut draft = Draft::new(&self.layout, &old, generation, produce)?;
        drop(old);
        for _ in 0..MOST_PASSES {
            draft.generation.sync_draft()?;
            if draft.catch_up(&self.snapshot()?.0)? <= FEW_ENTRIES {
                break;
            }
        }
        // The old generation is closed with the draft, after the lock: freeing its files takes time.
        self.with_archive_once(|archive| {
            if self.is_pinned() {
                return Err(StoreError::RestoreInProgress.into());
            }
            archive.switch_to(&mut draft)
        })
    }

    /// Retires packs with nothing in use, after copying the rest out of those with little.
    fn sweep(&self, mut packs: Vec<(PackId, u64)>, sweep: Sweep) -> Result<()> {
        const SMALL: u64 = 1 << 20;
        let (index, _) = self.snapshot()?;
        let used = HashMap::<_, _>::from_iter(index.pack_use()?);
        // The dead ones go first, because their room may be what copying needs.
        packs.sort_by_key(|(pack, _)| used.contains_key(pack));
        // Every mount starts a pack, so small ones pile up unless they are joined.
        let is_small = |(pack, len): &&(PackId, u64)| *len < SMALL && used.contains_key(pack);
        let many_small = packs.iter().filter(is_small).count() > 16;
        for (pack, len) in packs {
            let is_sparse = |used| used < len / 4 * 3 || (many_small && len < SMALL);
            let blobs = match used.get(&pack) {
                None => Vec::new(),
                Some(&used) if sweep != Sweep::Lazy && used < len => index.blobs_in(pack)?,
                Some(&used) if !pack.is_regenerable() && is_sparse(used) => index.blobs_in(pack)?,
                Some(_) => continue,
            };
            let mut reader = BlobReader::new(&self.layout)?;
            self.with_archive(|archive| archive.evacuate(pack, &blobs, &mut reader))?;
            drop(reader);
            self.delete_retired(sweep == Sweep::Thorough)?;
        }
        drop(index);
        self.delete_retired(sweep == Sweep::Thorough)?;
        self.with_archive(Archive::rest)
    }

    /// No lease may keep the disk below its floor.
    pub(super) fn delete_retired(&self, despite_leases: bool) -> Result<()> {
        self.layout
            .delete_retired(despite_leases || self.is_below_floor())
            .context("cannot delete expired history")
    }
}
