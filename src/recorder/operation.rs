//! One change in progress: who makes it, and what every kind of change does alike.

use std::ffi::OsStr;
use std::fs::File;
use std::io;

use super::actors::{Attribution, Target};
use super::caller::Caller;
use super::inodes::{Inodes, KnownInode, Name};
use super::locator::Locator;
use super::place::Place;
use super::state::Recorder;
use crate::store::{Author, Change, Class, Event, Op, Room, Seq, StepId};
use crate::sys::{Ino, Meta, RelPath};

pub struct Operation<'a> {
    pub(super) at: Locator<'a>,
    pub(super) recorder: &'a Recorder,
    pub(super) inodes: &'a dyn Inodes,
    pub(super) caller: &'a Caller,
    pub who: Attribution,
}

/// What is about to change.
#[derive(Clone, Copy)]
pub enum Subject<'a> {
    Unknown,
    /// A name in a directory.
    Name(Ino, &'a OsStr),
    /// For a write, with its offset.
    Inode(Ino, Option<u64>),
}

impl Target for (Locator<'_>, Subject<'_>) {
    fn path(&self) -> Option<RelPath> {
        let table = self.0.inodes.table();
        match self.1 {
            Subject::Unknown => None,
            Subject::Name(dir, name) => table.lock().path_in(dir, name).ok(),
            Subject::Inode(ino, _) => table.lock().path_of(ino),
        }
    }

    fn appends_at(&self) -> Option<(u64, StepId)> {
        let Subject::Inode(ino, Some(offset)) = self.1 else {
            return None;
        };
        let appends = |node: &mut KnownInode| (offset >= node.size).then_some((offset, node.step));
        self.0.known(ino, appends).ok()?
    }
}

impl<'a> Operation<'a> {
    /// Finds the caller's step, or begins one.
    pub fn new(at: Locator<'a>, caller: &'a Caller, subject: Subject<'_>) -> io::Result<Self> {
        let Recorder { actors, store, .. } = at.recorder;
        let who = match subject {
            Subject::Inode(ino, _) if caller.is_writeback => {
                let (step, changed_at) = at.known(ino, |node| (node.step, node.changed_at))?;
                actors.identify_writeback(step, changed_at, &(at, subject))
            }
            _ => actors.identify(caller.pid, &(at, subject)),
        };
        Ok(Self::by(at, caller, who.map_err(|err| store.failure(err))?))
    }

    pub(super) fn by(at: Locator<'a>, caller: &'a Caller, who: Attribution) -> Self {
        Self {
            at,
            recorder: at.recorder,
            inodes: at.inodes,
            caller,
            who,
        }
    }

    /// The place of a change that is about to be made, where `ino` is, if anything.
    pub(super) fn place<'b>(
        &self,
        (parent, name): (Ino, &'b OsStr),
        ino: Option<Ino>,
        is_dir: bool,
    ) -> io::Result<Place<'b>> {
        let mut place = self.at.place(parent, name, ino, is_dir)?;
        if self.who.is_unsaved && place.treatment.is_some() {
            self.recorder.coverage.gaps.pass_unsaved(&mut place)?;
        } else {
            self.inodes.before_change(&place, ino)?;
        }
        Ok(place)
    }

    /// The same for each name of an inode.
    pub(super) fn places<'b>(&self, names: &'b [Name], meta: &Meta) -> io::Result<Vec<Place<'b>>> {
        let place =
            |name: &'b Name| self.place((name.parent, &name.name), Some(meta.ino), meta.is_dir());
        names.iter().map(place).collect()
    }

    /// Finds room for a change that is no deletion.
    pub(super) fn admit(&self, place: &Place<'_>, bytes: u64, class: Class) -> io::Result<Room> {
        let need = self.who.need(bytes, class);
        self.recorder.coverage.find_room(&self.who, place, need)
    }

    /// Call when contents are destroyed at, or taken from, a place that is not captured.
    pub(super) fn note_loss(&self, place: &Place<'_>, meta: &Meta) {
        let changed_by = self
            .at
            .known(meta.ino, |node| node.step)
            .unwrap_or_default();
        (self.recorder.coverage).note_loss(&self.who, place, meta, changed_by);
    }

    /// Fails if this is a restore that may not change or remove `ino`. The caller holds the inode's lock.
    pub(super) fn check_seen(&self, ino: Ino) -> io::Result<()> {
        self.recorder
            .restore
            .check_seen(self.inodes, &self.who, ino)
    }

    /// The record of a change at `place`. The caller holds `topology`.
    pub(super) fn change(
        &self,
        op: Op,
        place: &Place<'_>,
        class: Class,
        meta: Meta,
    ) -> io::Result<Change> {
        let path = self.at.current_path(place)?;
        Ok(Change::new(op, self.who.author, path, class, meta))
    }

    /// Completes the record of a change to a name in `dir`.
    pub(super) fn in_dir(&self, dir: &File, mut change: Change) -> io::Result<Event> {
        change.dir_mtime = Some(self.recorder.meta(dir)?.mtime);
        Ok(change.into())
    }

    /// Call before a name at `place` comes or goes in `dir`, with `topology` held. If that is skipped, it
    /// leaves no record, but wipes out the ctime which shows that `dir` has changed in a gap.
    pub(super) fn keep_trace_of_gap(&self, place: &Place<'_>, dir: &File) {
        let Recorder {
            coverage, store, ..
        } = self.recorder;
        let keep = || {
            let meta = self.recorder.meta(dir).ok();
            let meta = meta.filter(|meta| coverage.may_be_from_gap(meta.ctime))?;
            let path = self.at.current_path(place).ok()?.parent();
            let class = coverage.rules().treatment(&path, true, None).0?;
            let trace = Change::new(Op::Attr, Author::default(), path, class, meta);
            store.note(&[trace.into()]).ok()
        };
        // No failure of the store may stop a change that is not saved anyway.
        if place.treatment.is_none() && !self.who.is_unsaved {
            keep();
        }
    }

    /// Writes the intent, if there is anything to record.
    pub(super) fn begin(&self, events: &[Event]) -> io::Result<Option<Seq>> {
        let begin = || self.recorder.store.begin(events);
        (!events.is_empty()).then(begin).transpose()
    }
}
