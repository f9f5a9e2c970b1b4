//! The indexer: moves journal segments into packs, ledger and index.
//!
//! The order is what makes it safe to kill: blobs are durable before the ledger names them, the
//! ledger before the index has its rows, and only then do held files and the segment go.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;

use super::generation::Generation;
use super::ingest::Ingest;
use super::journal::Outcome;
use super::layout::{Layout, numbered, remove_if_present};
use super::packs::{PackKind, PackWriter};
use super::{Base, Body, Entry, Event, HeldId, Index, Instant, Loss, Seq, segment};
use crate::error::{Context, Result};
use crate::sys::{self, Ino, Timestamp};

/// Entries go to the ledger once they weigh this much, which keeps memory flat.
const BATCH_WEIGHT: usize = 2 << 20;
/// They go at 256 MiB of blobs too, since their held files are only deleted then.
const PACKED_PER_WEIGHT: u64 = 128;

/// What the indexer may do when room is short.
#[derive(Debug, Clone, Copy)]
pub struct SpacePolicy {
    /// Keep this many bytes of the disk free, leaving held files unpacked if need be.
    pub floor: u64,
    /// History up to this time is about to be dropped, so its bytes need no saving.
    pub discard_up_to: Option<Timestamp>,
}

/// Entries on their way to the ledger.
#[derive(Default)]
pub struct Batch {
    pub entries: Vec<Entry>,
    weight: usize,
    held: Vec<HeldId>,
    /// For each disk image, the position of its latest write.
    image_writes: HashMap<Ino, usize>,
    /// The entries that a later one stands for.
    merged: HashSet<Seq>,
}

impl Batch {
    pub fn push(&mut self, entry: Entry) {
        let extra = entry.change().map_or(256, |change| {
            let values = change.xattrs.iter().flatten().map(|(_, value)| value.len());
            change.path.as_bytes().len() + values.sum::<usize>()
        });
        self.weight += 400 + extra + entry.event.pieces().len() * 48;
        self.entries.push(entry);
    }

    /// A write to a disk image saves nothing, so the last of a run of them can stand for all.
    fn merge_or_push(&mut self, mut entry: Entry) {
        if let Event::Change(change) = &mut entry.event {
            let (ino, next) = (change.meta.ino, self.entries.len());
            if !change.has_lost(Loss::DiskImage) {
                self.image_writes.remove(&ino);
            } else if let Some(position) = self.image_writes.insert(ino, next)
                && let Event::Change(first) = &mut self.entries[position].event
                && (first.ctime_after, first.by.step) == (change.meta.ctime, change.by.step)
            {
                (change.meta, change.saved) = (first.meta, first.saved.take());
                self.merged.insert(self.entries[position].seq);
            }
        }
        self.push(entry);
    }

    pub fn is_full(&self) -> bool {
        self.weight >= BATCH_WEIGHT
    }
}

pub struct Archive {
    pub layout: Layout,
    pub generation: Generation,
    pub packs: PackWriter,
}

impl Archive {
    pub fn open(layout: &Layout) -> Result<Self> {
        const DOING: &str = "cannot open the store";
        layout.upgrade_format()?;
        layout.create_directories().context(DOING)?;
        let generation = match layout.generation().context(DOING)? {
            Some(generation) => Generation::open(layout, generation)?,
            None => {
                let base = Base::starting_at(Seq(0), Timestamp::now());
                let mut generation = Generation::draft(layout, 1, base)?;
                generation.publish(layout)?;
                generation
            }
        };
        generation.remove_others(layout).context(DOING)?;
        let packs = PackWriter::open(layout, &generation.index)?;
        let mut archive = Self {
            layout: layout.clone(),
            generation,
            packs,
        };
        if archive.generation.ledger_is_short()? {
            tracing::warn!("the ledger is cut short; writing it again from the index");
            archive.rewrite_unchanged()?;
        }
        Ok(archive)
    }

    /// Makes the blobs that have been added durable, and known to readers.
    pub fn sync(&mut self) -> Result<()> {
        self.packs.sync(&self.generation.index)?;
        self.generation.index.commit()
    }

    pub fn rest(&mut self) -> Result<()> {
        self.sync().and_then(|()| self.generation.index.rest())
    }

    pub fn snapshot(&mut self) -> Result<Index> {
        self.sync()?;
        Index::snapshot(&self.layout.index(self.generation.number))
    }

    /// Indexes what a segment has beyond the ledger. The caller deletes it.
    pub fn index_segment(
        &mut self,
        file: &File,
        unwritten: Vec<Outcome>,
        space_policy: SpacePolicy,
        settle: impl FnMut(Instant, &[Event]) -> io::Result<Outcome>,
    ) -> Result<()> {
        let mut batch = Batch::default();
        let mut last = self.generation.progress.last;
        segment::read(file, unwritten, last, settle, |group| {
            batch.held.extend(group.unused);
            last = group.end;
            for mut entry in group.entries {
                let added = self.packs.added;
                self.ingest(&mut entry, file, space_policy, &mut batch.held)?;
                batch.weight += ((self.packs.added - added) / PACKED_PER_WEIGHT) as usize;
                batch.merge_or_push(entry);
            }
            if batch.is_full() {
                self.commit(std::mem::take(&mut batch), last)?;
            }
            Ok(())
        })?;
        self.packs.unclaimed.clear();
        if last.seq > self.generation.progress.last.seq {
            self.commit(batch, last)?;
        }
        Ok(())
    }

    fn ingest(
        &mut self,
        entry: &mut Entry,
        on_disk: &File,
        space_policy: SpacePolicy,
        spent: &mut Vec<HeldId>,
    ) -> Result<()> {
        let kind = PackKind::of(&entry.event);
        let meta = entry.change().map(|change| change.meta);
        let doomed = space_policy
            .discard_up_to
            .is_some_and(|limit| entry.time <= limit);
        let Some(saved) = entry.event.saved_mut() else {
            return Ok(());
        };
        // Until the batch is committed the file is there twice, which must not bring the disk near its floor.
        let has_room = |bytes: u64| {
            sys::space(on_disk).is_ok_and(|space| space.free / 2 > bytes + space_policy.floor)
        };
        let added = self.packs.added;
        let body = match saved.body {
            Body::Held { id, .. } if doomed => {
                // Its room may be what the ledger needs to go on.
                remove_if_present(&self.layout.held_file(id))
                    .context("cannot delete a held file")?;
                Body::Lost(Loss::Expired)
            }
            _ if doomed => Body::Lost(Loss::Expired),
            _ => Ingest {
                layout: &self.layout,
                index: &self.generation.index,
                packs: &mut self.packs,
                kind,
            }
            .body(saved, meta.as_ref(), has_room)?,
        };
        if let (Body::Held { id, .. }, Body::Packed(_) | Body::Lost(_)) = (&saved.body, &body) {
            spent.push(*id);
        }
        let loose = body
            .loose_file()
            .and_then(|id| self.layout.held_file(id).metadata().ok());
        let loose = loose.map_or(0, |file| file.blocks() * 512);
        saved.body = body;
        if let Event::Change(change) = &mut entry.event
            && change.exemption.is_some()
        {
            change.stored = self.packs.added - added + loose;
        }
        Ok(())
    }

    fn commit(&mut self, mut batch: Batch, last: Instant) -> Result<()> {
        batch
            .entries
            .retain(|entry| !batch.merged.contains(&entry.seq));
        self.packs.sync(&self.generation.index)?;
        self.generation.append(&batch.entries, last)?;
        for id in batch.held {
            _ = remove_if_present(&self.layout.held_file(id));
        }
        Ok(())
    }

    /// Deletes held files that nothing names. Only safe while the journal is empty and closed.
    pub fn remove_strays(&self) -> Result<()> {
        const DOING: &str = "cannot tidy the held files";
        let mut loose = self.generation.index.loose()?;
        super::baseline::read_if_sound(&self.layout, |table| {
            table.held().map(|held| loose.extend(held))
        })?;
        for id in numbered(&self.layout.held(), "").context(DOING)? {
            if !loose.contains(&id) {
                remove_if_present(&self.layout.held_file(HeldId(id))).context(DOING)?;
            }
        }
        Ok(())
    }
}
