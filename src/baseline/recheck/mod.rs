//! Compares the items with the tree as it was at a `Recheck` entry, to find what changed unseen.

mod later;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::sync::Arc;

use super::follow::{Share, share_of};
use super::pace::Pace;
use super::{BaselineError, Keeper};
use crate::error::Result;
use crate::history::{History, Node, Split};
use crate::policy::{Action, Rules};
use crate::store::baseline::{Coverage, Omitted, Row};
use crate::store::{Blind, Change, Event, Gap, Instant, Op, Seq};
use crate::sys::clock::FILE_CLOCK_LAG;
use crate::sys::{Meta, RelPath, Timestamp};

const MOST_ROUNDS: usize = 5;

/// One or more `Recheck` entries with no captured change to their paths in between.
#[derive(Debug, Default, Clone)]
pub(super) struct Recheck {
    /// The last of them.
    pub at: Instant,
    pub gap: Option<Gap>,
    paths: BTreeSet<RelPath>,
    /// The directories above `paths`, each with the names that lead to them.
    routes: BTreeMap<RelPath, BTreeSet<OsString>>,
}

impl Recheck {
    fn add(&mut self, at: Instant, paths: Vec<RelPath>, gap: Option<Gap>) {
        self.at = at;
        self.gap = match (self.gap, gap) {
            (Some(first), Some(last)) => Some(Gap {
                from: first.from.min(last.from),
                ..last
            }),
            (first, last) => first.or(last),
        };
        for path in paths {
            for above in path.ancestors() {
                self.routes
                    .entry(above.parent())
                    .or_default()
                    .insert(above.name().to_owned());
            }
            self.paths.insert(path);
        }
    }

    fn covers(&self, path: &RelPath) -> bool {
        path.ancestors()
            .chain([RelPath::root()])
            .any(|above| self.paths.contains(&above))
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Found {
    /// The item is gone.
    Gone,
    New(Meta),
    /// The item's inode is now like this.
    Changed(Meta),
    /// A directory's names have all been compared. It is now like this, unless it is the root and gone.
    Compared {
        now: Option<Meta>,
        has_other_attributes: bool,
    },
    /// It has changed, and the baseline has no copy.
    Lost,
}

#[derive(Debug, Clone)]
pub(super) struct Finding {
    pub path: RelPath,
    pub found: Found,
    /// It happened no later than this.
    pub time: Timestamp,
}

impl Finding {
    fn is_only_evidence(&self) -> bool {
        matches!(
            self.found,
            Found::Compared {
                has_other_attributes: false,
                ..
            }
        )
    }
}

struct Comparison<'a, 'b> {
    keeper: &'a Keeper,
    history: &'a History,
    /// The position of the items.
    since: Instant,
    recheck: &'a Recheck,
    later: &'a [Recheck],
    rules: Arc<Rules>,
    skips: Vec<Rules>,
    pace: &'a mut Pace<'b>,
    findings: Vec<Finding>,
    /// What is there and should have an item, but of which it is not known that it is new.
    uncovered: Vec<RelPath>,
}

/// A directory whose names are being compared.
#[derive(Clone, Copy)]
struct Parent<'a> {
    /// `None` if it is gone.
    node: Option<&'a Node>,
    coverage: Coverage,
    /// Whether a name without an item was not there.
    is_listed: bool,
    /// It has gone, but a later recheck is to record that.
    goes_later: bool,
    /// Its names changed no later than this.
    time: Timestamp,
}

fn latest_time(meta: &Meta) -> Timestamp {
    meta.ctime.plus(FILE_CLOCK_LAG)
}

impl Keeper {
    /// Carries out the rechecks between two instants, and renews `history` if that adds to it.
    /// Returns the paths that are to get items although they have no records.
    pub(super) fn recheck_all(
        &self,
        history: &mut History,
        since: Instant,
        upto: Instant,
        pace: &mut Pace<'_>,
    ) -> Result<Vec<RelPath>> {
        let (mut rechecks, mut is_open, mut uncovered) = (Vec::<Recheck>::new(), false, Vec::new());
        if self.store().last_recheck() <= since.seq {
            return Ok(uncovered);
        }
        history.index.scan(since.seq, upto.seq, |entry| {
            let at = entry.instant();
            match (entry.event, rechecks.last_mut().filter(|_| is_open)) {
                (Event::Recheck { paths, gap }, Some(open)) => open.add(at, paths, gap),
                (Event::Recheck { paths, gap }, None) => {
                    let mut recheck = Recheck::default();
                    recheck.add(at, paths, gap);
                    rechecks.push(recheck);
                    is_open = true;
                }
                (Event::Change(change), Some(open))
                    if !matches!(change.op, Op::Blind(_)) && change.concerns_baseline() =>
                {
                    is_open = !open.covers(&change.path) && !open.routes.contains_key(&change.path);
                }
                _ => {}
            }
            Ok(())
        })?;
        for number in 0..rechecks.len() {
            let (findings, new) =
                self.compare_until_sure(history, since, &rechecks[number..], pace)?;
            uncovered.extend(new);
            if !findings.is_empty() {
                self.record(history, since, &rechecks[number], findings)?;
                *history = self.history()?;
            }
        }
        Ok(uncovered)
    }

    /// A change that passes the mount after the snapshot looks like an unseen one. The next snapshot has its record.
    fn compare_until_sure(
        &self,
        history: &mut History,
        since: Instant,
        rechecks: &[Recheck],
        pace: &mut Pace<'_>,
    ) -> Result<(Vec<Finding>, Vec<RelPath>)> {
        let mut last = Vec::new();
        for _ in 0..MOST_ROUNDS {
            let rules = self.recorder.coverage.rules();
            let skips = history.skips_since(since)?;
            let (recheck, later, findings, uncovered) =
                (&rechecks[0], &rechecks[1..], Vec::new(), Vec::new());
            let mut comparison = Comparison {
                keeper: self,
                history,
                since,
                recheck,
                later,
                rules,
                skips,
                pace,
                findings,
                uncovered,
            };
            comparison.root()?;
            let Comparison {
                findings,
                uncovered,
                ..
            } = comparison;
            let real = findings
                .iter()
                .filter(|finding| !finding.is_only_evidence());
            let this: Vec<_> = real
                .map(|finding| (finding.path.clone(), std::mem::discriminant(&finding.found)))
                .collect();
            if this == last {
                return Ok((findings, uncovered));
            }
            let seen = history.latest()?.seq;
            *history = self.history()?;
            let (mut changed, mut has_links) = (BTreeSet::new(), false);
            history.index.scan(seen, Seq::END, |entry| {
                if let Some(change) = entry
                    .change()
                    .filter(|change| !matches!(change.op, Op::Blind(_)))
                {
                    has_links |=
                        change.meta.has_other_names() || matches!(change.op, Op::Linked { .. });
                    changed.insert(change.path.clone());
                }
                Ok(())
            })?;
            if !has_links
                && !this.iter().any(|(path, _)| {
                    path.ancestors()
                        .chain([RelPath::root()])
                        .any(|above| changed.contains(&above))
                })
            {
                return Ok((findings, uncovered));
            }
            last = this;
        }
        Err(BaselineError::Restless.into())
    }
}

impl Comparison<'_, '_> {
    fn row(&self, path: &RelPath) -> Result<Option<Row>> {
        self.keeper.store().with_baseline(|table| table.get(path))
    }

    fn add(&mut self, path: &RelPath, found: Found, time: Timestamp) {
        self.findings.push(Finding {
            path: path.clone(),
            found,
            time,
        });
    }

    /// The captured changes at a path since the items were made.
    fn records(&self, path: &RelPath, most: usize) -> Result<Vec<Change>> {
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
    fn recorded_names(&self, dir: &RelPath) -> Result<BTreeSet<OsString>> {
        let index = &self.history.index;
        let Some(id) = index.path_id(dir)? else {
            return Ok(BTreeSet::new());
        };
        let children = index.touched_children(id, self.since.seq)?;
        Ok(children.into_iter().map(|(name, _)| name).collect())
    }

    fn root(&mut self) -> Result<()> {
        let root = RelPath::root();
        let Some(row) = self.row(&root)? else {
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
        let (history, Some(coverage)) = (self.history, row.item.coverage()) else {
            return Ok(());
        };
        let time = node.map_or(time, |node| latest_time(&node.meta));
        let parent = Parent {
            node,
            coverage,
            is_listed: coverage == Coverage::All && !row.is_due,
            goes_later: false,
            time,
        };
        let recorded = self.recorded_names(path)?;
        let mut names = self.recheck.routes.get(path).cloned().unwrap_or_default();
        is_marked |= names
            .iter()
            .any(|name| self.recheck.paths.contains(&path.join(name)));
        if node.is_none() || self.recheck.covers(path) {
            match node
                .map(|node| history.candidates(node))
                .transpose()
                .split()?
            {
                Ok(candidates) => names.extend(
                    candidates
                        .into_iter()
                        .flatten()
                        .chain(recorded.iter().cloned()),
                ),
                Err(_) => return Ok(()),
            }
            names.extend(
                self.keeper
                    .store()
                    .with_baseline(|table| table.names(path))?,
            );
        }
        let (before, mut is_sure) = (self.findings.len(), parent.is_listed);
        for name in &names {
            self.pace.tick()?;
            is_sure &= self.name(parent, &path.join(name), name, recorded.contains(name))?;
        }
        let Some(node) = node else {
            if !is_sure {
                self.add(path, Found::Lost, time);
            }
            let gone = if path.is_root() {
                Found::Compared {
                    now: None,
                    has_other_attributes: false,
                }
            } else {
                Found::Gone
            };
            self.add(path, gone, time);
            return Ok(());
        };
        let (old, now) = (&row.item.meta, node.meta);
        let has_other_attributes = coverage == Coverage::All
            && !row.is_due
            && old.ctime != now.ctime
            && self.records(path, 1)?.is_empty()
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
        if is_sure && (has_other_attributes || has_other_names || changed_in_gap || is_marked) {
            self.add(
                path,
                Found::Compared {
                    now: Some(now),
                    has_other_attributes,
                },
                time,
            );
        }
        Ok(())
    }

    /// Returns whether it could tell what became of the name.
    fn name(
        &mut self,
        parent: Parent<'_>,
        path: &RelPath,
        name: &OsStr,
        has_records: bool,
    ) -> Result<bool> {
        let row = self.row(path)?;
        let Ok(now) = parent
            .node
            .map_or(Ok(None), |dir| self.history.sighting(dir, name))
            .split()?
        else {
            // What is there now may have been made after this recheck.
            return self.leave_to_later(path, row.as_ref(), None).map(|_| false);
        };
        if !has_records
            && row
                .as_ref()
                .zip(now.as_ref())
                .is_some_and(|(row, now)| !now.meta.is_dir() && row.item.is_version(&now.meta))
        {
            return Ok(true);
        }
        let is_dir = row
            .as_ref()
            .map(|row| &row.item.meta)
            .into_iter()
            .chain(now.as_ref().map(|now| &now.meta))
            .any(Meta::is_dir);
        let records = if has_records {
            self.records(path, if is_dir { usize::MAX } else { 1 })?
        } else {
            Vec::new()
        };
        let is_dir = is_dir || records.first().is_some_and(|last| last.meta.is_dir());
        let share = now
            .as_ref()
            .and_then(|now| share_of(&self.rules, parent.coverage, path, &now.meta));
        if self.rules.find(Action::Skip, path, is_dir).is_some()
            || self
                .skips
                .iter()
                .any(|rules| rules.find(Action::Skip, path, is_dir).is_some())
        {
            return Ok(true);
        }
        let time = now
            .as_ref()
            .map_or(parent.time, |now| latest_time(&now.meta));
        let was_there = records
            .first()
            .map_or(row.is_some(), |last| !last.op.is_departure());
        let is_same_directory = row.as_ref().is_some_and(|row| row.item.meta.is_dir())
            && !records.iter().any(|change| change.op.changes_name());
        if let (Some(row), Some(now), true) = (&row, &now, is_same_directory && was_there)
            && now.meta.is_dir()
            && row.item.coverage().is_some()
        {
            return self
                .directory(path, row, Some(now), time, false)
                .map(|()| true);
        }
        // What was in a directory cannot go later than the directory.
        let seems_later = parent.goes_later
            || (parent.node.is_some() && time > self.recheck.at.time.plus(FILE_CLOCK_LAG));
        if seems_later && self.leave_to_later(path, row.as_ref(), now.as_ref())? {
            return Ok(true);
        }
        let known = records
            .first()
            .map(|last| last.meta)
            .or(row.as_ref().map(|row| row.item.meta))
            .filter(|_| was_there);
        if let (Some(known), Some(now)) = (known, &now)
            && known.same_inode(&now.meta)
        {
            let is_as_known = now.meta.is_dir()
                || row
                    .as_ref()
                    .is_some_and(|row| row.item.is_version(&now.meta));
            if is_as_known || self.history.explains(&now.meta, self.recheck.at.seq)? {
                return Ok(true);
            }
        }
        let row = row.filter(|row| !row.item.meta.is_dir() || is_same_directory);
        match (row.filter(|_| was_there), &now) {
            (Some(row), Some(now))
                if row.item.body().is_some() && row.item.meta.same_inode(&now.meta) =>
            {
                self.add(path, Found::Changed(now.meta), time);
                return Ok(true);
            }
            (Some(row), _) if row.item.body().is_some() => self.add(path, Found::Gone, parent.time),
            (Some(row), _) if row.item.coverage().is_some() => {
                self.directory(path, &row, None, parent.time, false)?
            }
            (row, _) if row.is_some() || (was_there && parent.coverage == Coverage::All) => {
                let is_regenerable =
                    row.is_some_and(|row| row.item.omitted() == Some(Omitted::Regenerable));
                self.add(path, Found::Lost, time);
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
        let Some(share) = share_of(&self.rules, Coverage::All, &node.path, &node.meta) else {
            return Ok(());
        };
        let is_listed = share == Share::Listed(Coverage::All);
        let time = time.max(match () {
            () if is_listed => node.meta.btime.plus(FILE_CLOCK_LAG),
            // It counts as having come with all that is in it.
            () if node.meta.is_dir() => self.recheck.at.time,
            () => latest_time(&node.meta),
        });
        self.add(&node.path, Found::New(node.meta), time);
        for name in is_listed
            .then(|| self.history.candidates(node))
            .transpose()
            .split()?
            .ok()
            .flatten()
            .unwrap_or_default()
        {
            if let Ok(Some(child)) = self.history.sighting(node, &name).split()? {
                self.new_tree(&child, time)?;
            }
        }
        Ok(())
    }
}
