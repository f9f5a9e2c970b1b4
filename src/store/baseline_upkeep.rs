//! Commits to the baseline, tells when it has fallen behind, and gives up its copies for room.
//!
//! Invariant: an item is committed only after its blobs are durable, and under `maintenance`, so
//! that no collection misses it.

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use crossbeam_channel::{Receiver, Sender};
use parking_lot::Mutex;

use super::archive::Archive;
use super::baseline::{Holds, Item, ItemEdit, Layer, Omitted, Row, Table, is_intact};
use super::generation::{is_damage, remove_index};
use super::ingest::{Ingest, blob_sizes};
use super::policy::Eviction;
use super::rewrite::{Sweep, unchanged};
use super::{Blind, BlobReader, Body, Entry, Event, Gap, Layout, Op, Piece, Seq, Store};
use crate::error::{Context, Result};
use crate::sys::{Meta, RelPath};

/// The baseline grows only while the store, regenerable bytes aside, is below this part of its quota.
const MOST_PERCENT: u64 = 75;
const LEAST_FREE: u64 = 64 << 20;

pub(super) struct Baseline {
    /// `None` until it is used, and after an error.
    table: Mutex<Option<Table>>,
    /// Whether there are items to compare a blind spot with.
    is_begun: AtomicBool,
    /// The latest entries that it has to follow: of any kind, and of the kind `Recheck`.
    last_change: AtomicU64,
    last_recheck: AtomicU64,
    wake: (Sender<()>, Receiver<()>),
}

impl Baseline {
    pub fn new(layout: &Layout, last: Seq) -> Self {
        Self {
            table: Mutex::default(),
            is_begun: layout.baseline().exists().into(),
            last_change: last.0.into(),
            last_recheck: last.0.into(),
            wake: crossbeam_channel::bounded(1),
        }
    }

    /// Call after `events` have been written, from `seq` on.
    pub fn hear_of(&self, events: &[Event], seq: Seq) {
        for (offset, event) in events.iter().enumerate() {
            let seq = seq.plus(offset).0;
            match event {
                Event::Recheck { .. } => _ = self.last_recheck.fetch_max(seq, SeqCst),
                Event::Gap(_) => {}
                Event::Change(change) if change.concerns_baseline() => {}
                _ => continue,
            }
            self.last_change.fetch_max(seq, SeqCst);
            if self.wake.0.is_empty() {
                _ = self.wake.0.try_send(());
            }
        }
    }
}

impl Store {
    /// The position of the latest change that a copy of the workspace should have.
    pub fn last_change(&self) -> Seq {
        Seq(self.baseline.last_change.load(SeqCst))
    }

    /// When the first change after `seq` was made, of those that have been indexed.
    pub fn first_change_after(&self, seq: Seq) -> Option<crate::sys::Timestamp> {
        let mut first = None;
        let find = |entry: Entry| {
            if entry.change().is_some_and(|it| !it.concerns_baseline()) {
                return Ok(ControlFlow::Continue(()));
            }
            first = Some(entry.time);
            Ok(ControlFlow::Break(()))
        };
        let query = "entries WHERE seq > ? ORDER BY seq";
        let ask =
            |archive: &mut Archive| archive.generation.index.each(query, [seq.0 as i64], find);
        self.with_archive_once(ask).ok()?;
        Some(first.unwrap_or_else(crate::sys::Timestamp::now))
    }

    pub fn last_recheck(&self) -> Seq {
        Seq(self.baseline.last_recheck.load(SeqCst))
    }

    /// Has a message whenever the baseline may have fallen behind.
    pub fn baseline_wakes(&self) -> &Receiver<()> {
        &self.baseline.wake.1
    }

    pub fn wake_baseline(&self) {
        _ = self.baseline.wake.0.try_send(());
    }

    pub fn has_baseline(&self) -> bool {
        self.baseline.is_begun.load(SeqCst)
    }

    /// Asks for `paths` to be compared with the baseline, as they are at this point of history.
    pub fn recheck(&self, paths: Vec<RelPath>, gap: Option<Gap>) -> std::io::Result<()> {
        if paths.is_empty() || !self.has_baseline() {
            return Ok(());
        }
        self.append(&[Event::Recheck { paths, gap }], false, true)
            .map(drop)
    }

    /// Records events that are no change to the tree, and has the blind spots among them rechecked.
    /// What is found goes before the end of a gap, since it happened in it, and after a path's marker, which it settles.
    pub fn note(&self, events: &[Event]) -> std::io::Result<super::Instant> {
        let mut blind = Vec::new();
        for event in events {
            match event {
                Event::Gap(gap) => self.recheck(vec![RelPath::root()], Some(*gap))?,
                Event::Change(change)
                    if change.op == Op::Blind(Blind::Beneath) && change.concerns_baseline() =>
                {
                    blind.push(change.path.clone())
                }
                _ => {}
            }
        }
        let at = self.append(events, false, true)?;
        self.recheck(blind, None).map(|()| at)
    }

    /// Makes the table if there is none. A damaged one is deleted, so that it is made again.
    pub fn with_baseline<T>(&self, work: impl FnOnce(&Table) -> Result<T>) -> Result<T> {
        let mut slot = self.baseline.table.lock();
        self.check_not_erased()?;
        let open = slot.take().filter(|_| self.layout.baseline().exists());
        self.baseline.is_begun.store(true, SeqCst);
        let done = open
            .map_or_else(|| Table::open(&self.layout), Ok)
            .and_then(|table| Ok((work(&table)?, table)));
        match done {
            Ok((value, table)) => {
                *slot = Some(table);
                Ok(value)
            }
            Err(err) => {
                if is_damage(&err) {
                    _ = remove_index(&self.layout.baseline());
                    self.wake_baseline();
                }
                Err(err)
            }
        }
    }

    /// Its blobs go with the next collection.
    pub fn drop_baseline(&self) -> Result<()> {
        let _alone = self.maintenance.lock();
        let held = self.with_baseline(Table::held).unwrap_or_default();
        let mut slot = self.baseline.table.lock();
        *slot = None;
        self.baseline.is_begun.store(false, SeqCst);
        remove_index(&self.layout.baseline()).context("cannot delete the baseline")?;
        held.into_iter().for_each(|id| {
            _ = self
                .layout
                .retire(&self.layout.held_file(super::HeldId(id)))
        });
        Ok(())
    }

    /// How many more bytes the baseline may take.
    pub fn baseline_room(&self) -> i64 {
        let limits = self.limits();
        let used = self
            .quota_use()
            .saturating_sub(self.layout.regenerable_use());
        let in_quota = (limits.quota / 100 * MOST_PERCENT) as i64 - used as i64;
        in_quota.min(self.spare().1 - limits.floor.max(LEAST_FREE) as i64)
    }

    /// Cuts bytes from `offset` on of a file of `size` into pieces, and returns how many it used.
    /// Without `pack` they are only hashed. The next commit makes them durable.
    pub fn cut(
        &self,
        bytes: &[u8],
        (offset, size): (u64, u64),
        (is_last, pack): (bool, bool),
        pieces: &mut Vec<Piece>,
    ) -> Result<usize> {
        self.with_archive_once(|archive| {
            let mut ingest = Ingest {
                layout: &self.layout,
                index: &archive.generation.index,
                packs: &mut archive.packs,
                kind: super::packs::PackKind::Source,
            };
            ingest.cut(bytes, offset, blob_sizes(&(0..size)), is_last, pack, pieces)
        })
    }

    /// Makes the edits durable. A file whose blobs were collected meanwhile is due again.
    pub fn commit_baseline(&self, mut edits: Vec<ItemEdit>) -> Result<()> {
        let alone = self.maintenance.lock();
        self.with_archive(Archive::sync)?;
        for edit in &mut edits {
            if let ItemEdit::Put(_, row) = edit
                && !self.has_all_of(&row.item)?
            {
                **row = Row {
                    item: row.item.clone().without(Omitted::Changing),
                    is_due: true,
                };
            }
        }
        self.with_baseline(|table| table.apply(&edits))?;
        drop(alone);
        let has_margin = || self.spare().0 >= (self.limits().quota / 20) as i64;
        if has_margin() {
            Ok(())
        } else {
            self.make_room(&has_margin, Eviction::RegenerableBytes)
        }
    }

    /// Whether all that a new item names is still there.
    fn has_all_of(&self, item: &Item) -> Result<bool> {
        let mut bodies = Vec::from_iter(item.body());
        if let Holds::Layers(stack) = &item.holds {
            let is_new = stack.new.iter().any(|layer| layer.seq == stack.first);
            if !is_new && !self.with_baseline(|it| it.has_stack(item.meta.ino, stack.first))? {
                return Ok(false);
            }
            bodies.extend(stack.new.iter().flat_map(Layer::bodies));
        }
        let (loose, packed): (Vec<&Body>, Vec<&Body>) =
            bodies.iter().partition(|it| it.loose_file().is_some());
        let mut held = loose.into_iter().filter_map(Body::loose_file);
        let has_packed = |index: &super::Index| {
            for piece in packed.iter().flat_map(|body| body.pieces()) {
                if (index.place(&piece.blob)?).is_none_or(|it| it.pack.is_regenerable()) {
                    return Ok(false);
                }
            }
            Ok(true)
        };
        Ok(held.all(|id| self.layout.held_file(id).exists())
            && (packed.is_empty() || self.read(has_packed)?))
    }

    /// Lets go of what only replaced items needed. Call it when nothing is due.
    pub fn tidy_baseline(&self) -> Result<()> {
        for id in self.with_baseline(Table::tidy)? {
            _ = self.layout.retire(&self.layout.held_file(id));
        }
        Ok(())
    }

    /// Adds what a recheck has found, in the room that was left for it. `entries` is called when no
    /// collection can take the blobs of an item any more.
    pub fn insert_unseen(&self, entries: impl FnOnce() -> Result<Vec<Entry>>) -> Result<()> {
        let _alone = self.maintenance.lock();
        let entries = entries()?;
        self.with_archive(|archive| {
            archive.sync()?;
            archive.generation.insert(&entries)
        })
    }

    /// The rest of this file is for callers that hold `maintenance`.
    fn leave_out(&self, rows: Vec<(RelPath, Row)>, why: Omitted, is_due: bool) -> Result<()> {
        let without = |(path, row): (RelPath, Row)| {
            let item = row.item.without(why);
            ItemEdit::Put(path, Row { item, is_due }.into())
        };
        let edits: Vec<ItemEdit> = rows.into_iter().map(without).collect();
        self.with_baseline(|table| table.apply(&edits))?;
        self.tidy_baseline()
    }

    /// Gives up copies, the largest first, until `is_enough`. They go before any history does.
    pub(super) fn shed_baseline(&self, is_enough: &dyn Fn() -> bool) -> Result<()> {
        while self.has_baseline() && !is_enough() {
            let mut rows = Vec::new();
            self.with_baseline(|table| {
                let mut wanted = (table.totals()?[0].1 / 2).max(1 << 20);
                table.largest_copies(|path, row| {
                    wanted = wanted.saturating_sub(row.item.meta.size);
                    rows.push((path, row));
                    Ok(wanted > 0)
                })
            })?;
            if rows.is_empty() {
                break;
            }
            self.leave_out(rows, Omitted::NoRoom, false)?;
            self.rewrite(unchanged, Sweep::Tight)?;
        }
        Ok(())
    }

    /// Drops the copies at `paths`, and those of `files`, under each name that they have. A copy can
    /// still hold what was overwritten long ago, under its layers.
    pub(super) fn purge_baseline(&self, paths: &[RelPath], mut files: Vec<Meta>) -> Result<()> {
        if !self.has_baseline() {
            return Ok(());
        }
        let rows = self.with_baseline(|table| {
            let mut rows = Vec::new();
            for path in paths {
                rows.extend(table.copies_within(path)?);
            }
            let metas = rows.iter().map(|(_, row)| row.item.meta);
            files.extend(metas.filter(Meta::has_other_names));
            for file in files {
                let is_copy = |row: &Row| row.item.has_copy() && row.item.meta.same_inode(&file);
                let names = table.of_inode(file.ino)?.into_iter();
                rows.extend(names.filter(|(_, row)| is_copy(row)));
            }
            Ok(rows)
        })?;
        self.leave_out(rows, Omitted::Purged, false)
    }

    /// Has every damaged copy made again from the workspace.
    pub(super) fn repair_baseline(&self) -> Result<()> {
        let ((index, _), mut reader, mut rows) =
            (self.snapshot()?, BlobReader::new(&self.layout)?, Vec::new());
        let repaired = self.with_baseline(|table| {
            table.scan(|path, item| {
                rows.extend(
                    (!is_intact(table, &item, &index, &mut reader))
                        .then_some((path, Row { item, is_due: true })),
                );
                Ok(true)
            })
        });
        self.wake_baseline();
        match repaired {
            Err(err) if is_damage(&err) => Ok(()),
            repaired => repaired.and_then(|()| self.leave_out(rows, Omitted::Changing, true)),
        }
    }
}
