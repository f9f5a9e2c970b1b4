//! Checks ledger, index and blobs against their checksums and against each other.

use std::collections::HashMap;
use std::fs::File;

use serde::{Deserialize, Serialize};

use super::archive::Archive;
use super::generation::{Page, parse_page};
use super::index::damaged;
use super::packs::{BlobFault, BlobReader};
use super::{
    BlobId, Body, Entry, EntryKind, Event, Gap, GapCause, Index, Layout, Lease, Loss, Seq, frame,
};
use crate::error::{Context, Result};
use crate::store::baseline::{Table, is_intact};
use crate::sys::{RelPath, Timestamp};

/// A report lists no more problems than this, and counts the rest.
const LISTED: usize = 1000;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Part {
    Journal,
    Ledger,
    Index,
    Blob,
    Baseline,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Problem {
    pub part: Part,
    pub path: Option<RelPath>,
    pub time: Option<Timestamp>,
    pub what: String,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Verdict {
    pub entries: u64,
    pub blobs: u64,
    pub problems: Vec<Problem>,
    pub unlisted: u64,
    pub ledger_damaged: bool,
    pub index_damaged: bool,
}

impl Verdict {
    /// What a repair has mended, and what is still lost `after` it.
    pub(super) fn with_losses_of(mut self, after: Self) -> Self {
        let is_loss = |problem: &Problem| matches!(problem.part, Part::Blob | Part::Journal);
        self.problems.retain(|problem| !is_loss(problem));
        self.problems
            .splice(..0, after.problems.into_iter().filter(is_loss));
        if self.problems.is_empty() {
            self.report(Part::Index, None, "it had lost track of saved bytes");
        }
        Self {
            unlisted: self.unlisted.max(after.unlisted),
            ..self
        }
    }

    fn report(&mut self, part: Part, entry: Option<&Entry>, what: &str) {
        let path = entry.and_then(|entry| Some(entry.change()?.path.clone()));
        self.add(part, path, entry.map(|entry| entry.time), what);
    }

    fn add(&mut self, part: Part, path: Option<RelPath>, time: Option<Timestamp>, what: &str) {
        self.ledger_damaged |= part == Part::Ledger;
        self.index_damaged |= part == Part::Index;
        if self.problems.len() < LISTED {
            let what = what.into();
            self.problems.push(Problem {
                part,
                path,
                time,
                what,
            });
        } else {
            self.unlisted += 1;
        }
    }
}

struct Check<'a> {
    index: &'a Index,
    reader: BlobReader,
    /// Blobs checked lately, and what was wrong with them.
    checked: HashMap<BlobId, Option<BlobFault>>,
    verdict: Verdict,
}

/// The store at one instant. It can be checked while history goes on.
pub struct CheckedStore {
    pub generation: u64,
    layout: Layout,
    lease: Lease,
    index: Index,
    ledger: File,
    baseline: Result<Option<Table>>,
    /// The length of the ledger's file, and how much of it the index has.
    len: u64,
    indexed_len: u64,
}

const DOING: &str = "cannot read the ledger";

impl CheckedStore {
    pub fn of(archive: &mut Archive) -> Result<Self> {
        archive.rest()?;
        let (layout, generation) = (archive.layout.clone(), archive.generation.number);
        let ledger = File::open(layout.ledger(generation)).context(DOING)?;
        Ok(Self {
            generation,
            lease: layout.lease(),
            // Its blobs are committed before it is, so it is opened first.
            baseline: Table::snapshot(&layout),
            index: archive.snapshot()?,
            len: ledger.metadata().context(DOING)?.len(),
            indexed_len: archive.generation.progress.ledger_len,
            ledger,
            layout,
        })
    }

    pub fn verify(&self) -> Result<Verdict> {
        let index = &self.index;
        let mut check = Check {
            index,
            reader: BlobReader::with_lease(&self.layout, &self.lease)?,
            checked: HashMap::new(),
            verdict: Verdict::default(),
        };
        let answer = index.row("PRAGMA integrity_check(1)", [], |row| row.get(0));
        if answer.ok().flatten() != Some(String::from("ok")) || index.base().is_err() {
            let what = "its structure is damaged";
            check.verdict.report(Part::Index, None, what);
        }
        let mut frames = frame::Reader::new(&self.ledger, 0)
            .context(DOING)?
            .up_to(self.len);
        let (mut last, mut lost) = (Seq(0), false);
        while let Some(frame) = frames.next().context(DOING)? {
            let page = parse_page(frame.payload);
            lost |= frame.after_damage || page.is_none();
            let Some(Page::Entries { entries, .. }) = page else {
                continue;
            };
            for entry in entries {
                if std::mem::take(&mut lost) {
                    check.lost_frames(last, entry.seq.previous());
                }
                last = entry.seq;
                check.indexed(&entry);
                check.saved_bytes(&entry);
            }
        }
        if lost || frames.has_tail() || frames.end < self.indexed_len {
            check.lost_frames(last, Seq::END);
        }
        let mut each = |table: &Table, path, item| {
            if !is_intact(table, &item, index, &mut check.reader) {
                let what = "its copy is damaged or missing";
                check.verdict.add(Part::Baseline, Some(path), None, what);
            }
            Ok(true)
        };
        let is_sound = |table: &Option<Table>| {
            (table.iter()).all(|it| it.scan(|path, item| each(it, path, item)).is_ok())
        };
        if !self.baseline.as_ref().is_ok_and(is_sound) {
            let what = "its list of files is damaged";
            check.verdict.report(Part::Baseline, None, what);
        }
        Ok(check.verdict)
    }
}

impl Check<'_> {
    /// The index may still know what the frames held.
    fn lost_frames(&mut self, after: Seq, upto: Seq) {
        self.verdict
            .report(Part::Ledger, None, "a frame fails its checksum");
        _ = self.index.scan(after, upto, |entry| {
            if entry.change().is_some() {
                let what = "only the index still has this change";
                self.verdict.report(Part::Ledger, Some(&entry), what);
            }
            self.saved_bytes(&entry);
            Ok(())
        });
    }

    fn indexed(&mut self, entry: &Entry) {
        self.verdict.entries += 1;
        if !self.is_indexed(entry).unwrap_or(false) {
            let what = "the index differs from the ledger";
            self.verdict.report(Part::Index, Some(entry), what);
        }
    }

    /// Whether every way of finding `entry` in the index leads to it.
    fn is_indexed(&self, entry: &Entry) -> Result<bool> {
        let (index, seq) = (self.index, entry.seq.0 as i64);
        let query = "SELECT kind, ino, step FROM entries WHERE seq = ?";
        let read = |row: &rusqlite::Row<'_>| <(i64, Option<i64>, Option<i64>)>::try_from(row);
        let (kind, ino, step) = index.row(query, [seq], read)?.ok_or_else(damaged)?;
        let mut sound = index.entry(entry.seq)?.as_ref() == Some(entry)
            && kind == EntryKind::of(&entry.event) as i64;
        sound &= step == entry.event.step().map(|step| step.0 as i64);
        if let Some(id) = entry.event.step() {
            sound &= index.step(id)?.is_some_and(|span| {
                (span.first..=span.last).contains(&entry.seq) && span.step.id == id
            });
        }
        if let Some(change) = entry.change() {
            let query = "SELECT id FROM paths WHERE parent = ? AND name = ? AND last >= ?";
            let path = change.path.names().try_fold(0, |parent: i64, name| {
                let values = (parent, name.as_encoded_bytes(), seq);
                index
                    .row(query, values, |row| row.get(0))?
                    .ok_or_else(damaged)
            })?;
            sound &= index
                .first_at_path(super::PathId(path), entry.seq.previous(), entry.seq.plus(1))?
                .is_some();
            sound &= ino.is_none_or(|ino| ino as u64 == change.meta.ino.0);
        }
        Ok(sound)
    }

    fn saved_bytes(&mut self, entry: &Entry) {
        if let Event::Gap(Gap { from, to, cause }) = entry.event
            && cause == GapCause::Damage
        {
            let what = format!("the records from {from} to {to} were damaged and are lost");
            self.verdict.report(Part::Journal, Some(entry), &what);
        }
        let Some(saved) = entry.event.saved() else {
            return;
        };
        if saved.body == Body::Lost(Loss::Damaged) {
            let what = "the saved bytes were damaged before they were indexed";
            self.verdict.report(Part::Blob, Some(entry), what);
        }
        let may_expire = entry.is_regenerable();
        let (loose, mut worst) = (saved.body.loose_file(), None);
        for piece in saved.body.pieces() {
            let fault = match self.checked.get(&piece.blob).filter(|_| loose.is_none()) {
                Some(&known) => known,
                None => {
                    self.verdict.blobs += 1;
                    self.reader
                        .read(self.index, piece, loose)
                        .map_or(Some(BlobFault::Corrupt), std::result::Result::err)
                }
            };
            if self.checked.len() >= 100_000 {
                self.checked.clear();
            }
            if loose.is_none() {
                self.checked.insert(piece.blob, fault);
            }
            worst = worst.or(fault.filter(|&fault| fault == BlobFault::Corrupt || !may_expire));
        }
        let what = match worst {
            Some(BlobFault::Corrupt) => "the saved bytes fail their hash",
            Some(BlobFault::Missing) => "the saved bytes are missing",
            Some(BlobFault::Private) | None => return,
        };
        self.verdict.report(Part::Blob, Some(entry), what);
    }
}
