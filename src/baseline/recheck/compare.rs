//! Compares the items with the tree as it was at one `Recheck` entry.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::sync::Arc;

use super::finding::{Recheck, UnseenChange, UnseenKind};
use crate::baseline::input::BaselineInput;
use crate::baseline::pace::Pace;
use crate::baseline::share::{ItemKind, item_kind};
use crate::error::Result;
use crate::history::History;
use crate::policy::{Action, Rules};
use crate::store::baseline::{Inclusion, Omitted, Row};
use crate::store::{Author, Blind, Change, Instant, Op};
use crate::sys::clock::FILE_CLOCK_LAG;
use crate::sys::{Meta, RelPath, Timestamp};
use crate::tree::{Node, Split};

pub struct Comparison<'a, 'b> {
    input: &'a BaselineInput,
    pub history: &'a History,
    /// The position of the items.
    since: Instant,
    pub recheck: &'a Recheck,
    pub later: &'a [Recheck],
    rules: Arc<Rules>,
    skips: Vec<Rules>,
    pub pace: &'a mut Pace<'b>,
    findings: Vec<UnseenChange>,
    /// What is there and should have an item, but of which it is not known that it is new.
    uncovered: Vec<RelPath>,
}

/// A directory whose names are being compared.
#[derive(Clone, Copy)]
pub struct Parent<'a> {
    /// `None` if it is gone.
    pub node: Option<&'a Node>,
    pub inclusion: Inclusion,
    /// Whether a name without an item was not there.
    pub is_listed: bool,
    /// It has gone, but a later recheck is to record that.
    pub goes_later: bool,
    /// Its names changed no later than this.
    pub time: Timestamp,
}

fn latest_time(meta: &Meta) -> Timestamp {
    meta.ctime.plus(FILE_CLOCK_LAG)
}

impl Comparison<'_, '_> {
    /// Carries out the first of `rechecks`. Returns its findings, and what is to get an item without one.
    pub fn run(
        input: &BaselineInput,
        history: &History,
        since: Instant,
        rechecks: &[Recheck],
        pace: &mut Pace<'_>,
    ) -> Result<(Vec<UnseenChange>, Vec<RelPath>)> {
        let mut comparison = Comparison {
            input,
            history,
            since,
            recheck: &rechecks[0],
            later: &rechecks[1..],
            rules: input.recorder.coverage.rules(),
            skips: history.skips_since(since)?,
            pace,
            findings: Vec::new(),
            uncovered: Vec::new(),
        };
        comparison.root()?;
        Ok((comparison.findings, comparison.uncovered))
    }

    fn add(&mut self, path: &RelPath, found: UnseenKind, time: Timestamp) {
        self.findings.push(UnseenChange {
            path: path.clone(),
            found,
            time,
        });
    }

    /// The captured changes at a path since the items were made.
    pub fn records(&self, path: &RelPath, most: usize) -> Result<Vec<Change>> {
        let (index, mut before, mut records) =
            (&self.history.index, self.recheck.at.seq, Vec::new());
        let Some(id) = index.path_id(path)? else {
            return Ok(records);
        };
        while records.len() < most
            && let Some(entry) = index
                .last_at_path(id, before)?
                .filter(|entry| entry.seq > self.since.seq)
        {
            records.extend(
                entry
                    .change()
                    .filter(|change| !matches!(change.op, Op::Blind(_)))
                    .cloned(),
            );
            before = entry.seq;
        }
        Ok(records)
    }

    /// The names in a directory at or below which there are records since the items were made.
    pub fn recorded_names(&self, dir: &RelPath) -> Result<BTreeSet<OsString>> {
        let index = &self.history.index;
        let Some(id) = index.path_id(dir)? else {
            return Ok(BTreeSet::new());
        };
        let children = index.touched_children(id, self.since.seq)?;
        Ok(children.into_iter().map(|(name, _)| name).collect())
    }

    fn root(&mut self) -> Result<()> {
        let root = RelPath::root();
        let Some(row) = self.input.row(&root)? else {
            return Ok(());
        };
        let node = self
            .history
            .sighting_at(&root, self.recheck.at)
            .or_refuse(&root)?;
        let is_marked = self
            .history
            .went_blind(&root, Blind::Beneath, self.since.seq)?;
        self.directory(
            &root,
            &row,
            node.as_ref(),
            self.recheck.at.time,
            is_marked || node.is_none(),
        )
    }

    /// `time` counts if it is gone. With `is_marked`, history has a blind spot there that wants settling.
    fn directory(
        &mut self,
        path: &RelPath,
        row: &Row,
        node: Option<&Node>,
        time: Timestamp,
        mut is_marked: bool,
    ) -> Result<()> {
        let (history, Some(inclusion)) = (self.history, row.item.inclusion()) else {
            return Ok(());
        };
        let time = node.map_or(time, |node| latest_time(&node.meta));
        let parent = Parent {
            node,
            inclusion,
            is_listed: inclusion == Inclusion::All && !row.is_due,
            goes_later: false,
            time,
        };
        let recorded = self.recorded_names(path)?;
        let mut names = self.recheck.routes.get(path).cloned().unwrap_or_default();
        is_marked |= names
            .iter()
            .any(|name| self.recheck.paths.contains(&path.join(name)));
        if node.is_none() || self.recheck.covers(path) {
            let candidates = node.map(|node| history.candidates(node)).transpose();
            let Ok(candidates) = candidates.split()? else {
                return Ok(());
            };
            names.extend(
                candidates
                    .into_iter()
                    .flatten()
                    .chain(recorded.iter().cloned()),
            );
            names.extend(self.input.names(path)?);
        }
        let (before, mut is_sure) = (self.findings.len(), parent.is_listed);
        for name in &names {
            self.pace.tick()?;
            is_sure &= self.name(parent, &path.join(name), recorded.contains(name))?;
        }
        let Some(node) = node else {
            if !is_sure {
                self.add(path, UnseenKind::Lost, time);
            }
            let gone = if path.is_root() {
                UnseenKind::Compared {
                    now: None,
                    has_other_attributes: false,
                }
            } else {
                UnseenKind::Gone
            };
            self.add(path, gone, time);
            return Ok(());
        };
        let (old, now) = (&row.item.meta, node.meta);
        let mut records = self.records(path, usize::MAX)?;
        records.retain(|change| change.unseen.is_none() || change.by != Author::default());
        let has_other_attributes = inclusion == Inclusion::All
            && !row.is_due
            && old.ctime != now.ctime
            && records.is_empty()
            && ((old.mode, old.uid, old.gid) != (now.mode, now.uid, now.gid)
                || history
                    .extras_of(node)
                    .split()?
                    .is_ok_and(|extras| extras.xattrs != row.item.xattrs));
        let has_other_names = self.findings[before..]
            .iter()
            .any(|finding| finding.path.parent() == *path && !finding.is_only_evidence());
        let in_gap = |time: Timestamp| {
            self.recheck
                .gap
                .is_some_and(|gap| gap.from < time && time <= gap.to)
        };
        let changed_in_gap = old.ctime != now.ctime
            && (in_gap(now.ctime) || in_gap(Timestamp::saturating(history.mtime_of_dir(node)?)));
        // No record says what a captured change left, so the mode may have changed again in the gap.
        if changed_in_gap && records.first().is_some_and(|last| last.unseen.is_none()) {
            // A marker doubts only the time since that change. The root's would be settled by the comparison.
            is_sure &= !path.is_root();
            if is_sure {
                self.add(path, UnseenKind::Lost, time);
            }
        }
        if is_sure && (has_other_attributes || has_other_names || changed_in_gap || is_marked) {
            self.add(
                path,
                UnseenKind::Compared {
                    now: Some(now),
                    has_other_attributes,
                },
                time,
            );
        }
        Ok(())
    }

    /// Returns whether it could tell what became of the name.
    pub fn name(&mut self, parent: Parent<'_>, path: &RelPath, has_records: bool) -> Result<bool> {
        let row = self.input.row(path)?;
        let sighting = |dir| self.history.sighting(dir, path.name());
        let Ok(now) = parent.node.map_or(Ok(None), sighting).split()? else {
            // What is there now may have been made after this recheck.
            return self.leave_to_later(path, row.as_ref(), None).map(|_| false);
        };
        let then = row.as_ref().map(|row| row.item.meta);
        let live = now.as_ref().map(|now| now.meta);
        let is_copied = |live: &Meta| row.as_ref().is_some_and(|row| row.item.is_version(live));
        if !has_records && live.is_some_and(|live| !live.is_dir() && is_copied(&live)) {
            return Ok(true);
        }
        let is_dir = then.iter().chain(&live).any(Meta::is_dir);
        let records = match has_records {
            true => self.records(path, if is_dir { usize::MAX } else { 1 })?,
            false => Vec::new(),
        };
        let last = records.first();
        let is_dir = is_dir || last.is_some_and(|last| last.meta.is_dir());
        let skips = |rules: &Rules| rules.find(Action::Skip, path, is_dir).is_some();
        if skips(&self.rules) || self.skips.iter().any(skips) {
            return Ok(true);
        }
        let time = live.as_ref().map_or(parent.time, latest_time);
        let was_there = last.map_or(row.is_some(), |last| !last.op.is_departure());
        let is_same_directory = then.is_some_and(|then| then.is_dir())
            && !records.iter().any(|change| change.op.changes_name());
        if let (Some(row), Some(now), true) = (&row, &now, is_same_directory && was_there)
            && now.meta.is_dir()
            && row.item.inclusion().is_some()
        {
            self.directory(path, row, Some(now), time, false)?;
            return Ok(true);
        }
        // What was in a directory cannot go later than the directory.
        let seems_later = parent.goes_later
            || (parent.node.is_some() && time > self.recheck.at.time.plus(FILE_CLOCK_LAG));
        if seems_later && self.leave_to_later(path, row.as_ref(), now.as_ref())? {
            return Ok(true);
        }
        let known = last.map(|last| last.meta).or(then).filter(|_| was_there);
        if let (Some(known), Some(live)) = (known, live)
            && known.same_inode(&live)
            && (live.is_dir()
                || is_copied(&live)
                || self.history.explains(&live, self.recheck.at.seq)?)
        {
            return Ok(true);
        }
        let share = live.and_then(|live| item_kind(&self.rules, parent.inclusion, path, &live));
        // The file that a captured change put there has changed in place, so nothing came or went.
        let is_in_place = |file: &Meta| live.is_some_and(|live| live.same_inode(file));
        let row = row.filter(|row| match row.item.meta {
            then if then.is_dir() => is_same_directory,
            then => is_in_place(&then) || !known.as_ref().is_some_and(is_in_place),
        });
        match (row.filter(|_| was_there), &now) {
            (Some(row), Some(now))
                if row.item.has_copy() && row.item.meta.same_inode(&now.meta) =>
            {
                self.add(path, UnseenKind::Changed(now.meta), time);
                return Ok(true);
            }
            (Some(row), _) if row.item.has_copy() => self.add(path, UnseenKind::Gone, parent.time),
            (Some(row), _) if row.item.inclusion().is_some() => {
                self.directory(path, &row, None, parent.time, false)?
            }
            (row, _) if row.is_some() || (was_there && parent.inclusion == Inclusion::All) => {
                let is_regenerable =
                    row.is_some_and(|row| row.item.omitted() == Some(Omitted::Regenerable));
                self.add(path, UnseenKind::Lost, time);
                self.uncovered.extend(is_regenerable.then(|| path.clone()));
                return Ok(true);
            }
            _ if !parent.is_listed => {
                self.uncovered.extend(share.map(|_| path.clone()));
                return Ok(true);
            }
            _ => {}
        }
        now.map_or(Ok(()), |now| self.new_tree(&now, Timestamp(0)))
            .map(|()| true)
    }

    /// `time` is that of the directory above.
    fn new_tree(&mut self, node: &Node, time: Timestamp) -> Result<()> {
        self.pace.tick()?;
        let Some(share) = item_kind(&self.rules, Inclusion::All, &node.path, &node.meta) else {
            return Ok(());
        };
        let is_listed = share == ItemKind::Listed(Inclusion::All);
        let has_moved_here = node.meta.btime.0 != 0 && node.meta.btime < self.since.time;
        let time = time.max(match () {
            () if is_listed && has_moved_here => latest_time(&node.meta),
            () if is_listed => node.meta.btime.plus(FILE_CLOCK_LAG),
            // It counts as having come with all that is in it.
            () if node.meta.is_dir() => self.recheck.at.time,
            () => latest_time(&node.meta),
        });
        self.add(&node.path, UnseenKind::New(node.meta), time);
        let names = is_listed.then(|| self.history.candidates(node)).transpose();
        for name in names.split()?.ok().flatten().unwrap_or_default() {
            if let Ok(Some(child)) = self.history.sighting(node, &name).split()? {
                self.new_tree(&child, time)?;
            }
        }
        Ok(())
    }
}
