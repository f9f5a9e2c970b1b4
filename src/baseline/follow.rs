//! Brings the items from one position in history to a later one, and fills in those that are due.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use super::exact::Reads;
use super::pace::Pace;
use super::{CatchUp, Keeper};
use crate::error::{Context, Result};
use crate::history::{Doubt, History, Node, Split};
use crate::policy::{Action, CACHE_TAG, Rules, has_cache_tag};
use crate::store::baseline::{Coverage, Edit, Holds, Item, Omitted, Position, Row, Table};
use crate::store::{Change, Class, Instant, Op, Seq};
use crate::sys::Cursor;
use crate::sys::{Meta, RelPath};

/// A snapshot of history keeps the index's log from being folded in, so filling takes a new one this often.
const SLICE: Duration = Duration::from_secs(2);
const DUE_AT_ONCE: u32 = 512;
const EDITS_AT_ONCE: usize = 4000;

/// What the records since the last position say of a path.
#[derive(Debug, Default, Clone, Copy)]
pub(super) struct PathChanges {
    /// A directory came or went there.
    pub is_deep: bool,
    /// The last record left something there, and the item has not gone into history since.
    is_guarded: bool,
}

#[derive(Default)]
pub(super) struct ChangedPaths(pub BTreeMap<RelPath, PathChanges>);

impl ChangedPaths {
    fn add(&mut self, change: &Change, table: Option<&Table>) -> Result<()> {
        if !change.concerns_baseline()
            || (matches!(change.op, Op::Blind(_)) && change.unseen.is_none())
        {
            return Ok(());
        }
        let mark = self.0.entry(change.path.clone()).or_default();
        mark.is_deep |= change.meta.is_dir() && change.op.changes_name();
        mark.is_guarded = !change.op.is_departure() && change.unseen.is_none();
        if let Some(table) = table {
            for (path, _) in table.of_inode(change.meta.ino)? {
                self.0.entry(path).or_insert(PathChanges {
                    is_deep: false,
                    is_guarded: true,
                });
            }
        }
        Ok(())
    }

    pub fn between(keeper: &Keeper, history: &History, after: Seq, upto: Seq) -> Result<Self> {
        let mut marks = Self::default();
        history.index.scan(after, upto, |entry| {
            entry.change().map_or(Ok(()), |change| {
                // Most records need no look at the items.
                if change.meta.has_other_names() || matches!(change.op, Op::Linked { .. }) {
                    keeper
                        .store()
                        .with_baseline(|table| marks.add(change, Some(table)))
                } else {
                    marks.add(change, None)
                }
            })
        })?;
        Ok(marks)
    }

    /// Something new is there, of which history will have no record.
    pub fn add_new(&mut self, path: RelPath) {
        self.0.entry(path).or_default().is_deep = true;
    }

    fn is_below_deep(&self, path: &RelPath) -> bool {
        path.ancestors()
            .skip(1)
            .any(|above| self.0.get(&above).is_some_and(|mark| mark.is_deep))
    }
}

/// How the baseline treats a name.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Share {
    Copied,
    Listed(Coverage),
    /// It has an item that only says that it is there.
    Regenerable,
}

/// `None` for a name that gets no item.
pub(super) fn share_of(
    rules: &Rules,
    parent: Coverage,
    path: &RelPath,
    meta: &Meta,
) -> Option<Share> {
    let class = rules.treatment(path, meta.is_dir(), None).0?;
    let is_regenerable = class.is_regenerable() || parent == Coverage::Kept;
    match () {
        () if class == Class::Keep || (parent == Coverage::All && !is_regenerable) => {
            Some(if meta.is_dir() {
                Share::Listed(Coverage::All)
            } else {
                Share::Copied
            })
        }
        () if meta.is_dir() && is_regenerable && rules.may_match_within(Action::Keep, path) => {
            Some(Share::Listed(Coverage::Kept))
        }
        () if is_regenerable => (parent == Coverage::All).then_some(Share::Regenerable),
        () => meta
            .is_dir()
            .then_some(Share::Listed(Coverage::Directories)),
    }
}

/// One move of the baseline, to the instant `at`.
pub(super) struct Pass<'a, 'b> {
    pub keeper: &'a Keeper,
    pub history: Arc<History>,
    /// A later snapshot, for files that have changed since `history` was taken.
    pub later: Option<Arc<History>>,
    pub at: Instant,
    pub pace: &'a mut Pace<'b>,
    /// How many more bytes may be copied, and how many have been since the last commit.
    pub room: i64,
    pub unsynced: u64,
    pub cursor: Cursor,
    /// Only kept during a correction.
    pub reads: Option<Reads>,
    rules: Arc<Rules>,
    edits: Vec<Edit>,
    /// Paths that are not as their records say.
    suspects: Vec<RelPath>,
}

impl Keeper {
    /// The caller has the turn. Without a goal, it fills for one slice of time.
    pub(super) fn advance(&self, goal: Option<CatchUp>, pace: &mut Pace<'_>) -> Result<()> {
        let (store, rules) = (self.store(), self.recorder.coverage.rules());
        let position = store.with_baseline(Table::position)?;
        let mut history = self.history()?;
        // Records that the items had yet to follow may have been dropped.
        if position
            .as_ref()
            .is_some_and(|position| position.at.seq < history.base.start.seq)
        {
            store
                .recheck(vec![RelPath::root()], None)
                .context("cannot write the journal")?;
            history = self.history()?;
        }
        let latest = history.latest()?;
        // Changes went on while the journal was being indexed, and some are in the snapshot.
        let at = history
            .index
            .entry_up_to(latest.seq)?
            .map_or(latest, |last| Instant {
                time: last.time.max(latest.time),
                ..latest
            });
        let mut marks = ChangedPaths::default();
        if let Some(position) = &position {
            let new = self.recheck_all(&mut history, position.at, at, pace)?;
            marks = ChangedPaths::between(self, &history, position.at.seq, at.seq)?;
            new.into_iter().for_each(|path| marks.add_new(path));
        }
        let reached = Position {
            at,
            rules: format!(
                "{:?}{}",
                [Action::Skip, Action::Keep, Action::Regenerable]
                    .map(|action| rules.patterns(action)),
                // What may be copied depends on who reads the copy.
                store
                    .owner
                    .as_ref()
                    .map_or(String::new(), |owner| format!("{owner:?}"))
            ),
        };
        let history = Arc::new(history);
        let mut pass = Pass {
            keeper: self,
            history,
            later: None,
            at,
            pace,
            room: store.baseline_room(),
            unsynced: 0,
            cursor: self.recorder.tree.cursor(),
            reads: None,
            rules,
            edits: Vec::new(),
            suspects: Vec::new(),
        };
        let has_new_rules = position
            .as_ref()
            .is_some_and(|position| position.rules != reached.rules);
        let followed = (|| {
            if position.is_none() {
                pass.begin()?;
            }
            pass.refresh(&marks, true)?;
            pass.commit()?;
            if self.retries.swap(false, SeqCst) || has_new_rules {
                store.with_baseline(|table| table.make_due(has_new_rules))?;
            }
            store
                .recheck(std::mem::take(&mut pass.suspects), None)
                .context("cannot write the journal")?;
            if position.is_none_or(|position| position.at.seq != at.seq || has_new_rules)
                || goal == Some(CatchUp::Exact)
            {
                pass.edits.push(Edit::Reach(reached));
                pass.commit()?;
            }
            self.is_filled.store(false, SeqCst);
            self.reached.store(at.seq.0, SeqCst);
            match goal {
                Some(CatchUp::Exact) => pass.make_exact(),
                None | Some(CatchUp::Complete) => {
                    pass.fill(Some(std::time::Instant::now() + SLICE))
                }
                Some(_) => Ok(()),
            }
        })();
        // What has been copied is kept, even if the time is up.
        pass.commit().and(followed)?;
        if store.with_baseline(|table| table.due(1))?.is_empty() {
            self.is_filled.store(true, SeqCst);
            store.tidy_baseline()
        } else {
            store.wake_baseline();
            Ok(())
        }
    }
}

impl Pass<'_, '_> {
    pub fn row(&self, path: &RelPath) -> Result<Option<Row>> {
        self.keeper.store().with_baseline(|table| table.get(path))
    }

    pub fn push(&mut self, edit: Edit) -> Result<()> {
        self.edits.push(edit);
        if self.edits.len() >= EDITS_AT_ONCE {
            self.commit()
        } else {
            Ok(())
        }
    }

    pub fn put(&mut self, path: &RelPath, item: Item, is_due: bool) -> Result<()> {
        self.push(Edit::Put(path.clone(), Row { item, is_due }.into()))
    }

    pub fn commit(&mut self) -> Result<()> {
        if self.edits.is_empty() && self.unsynced == 0 {
            return Ok(());
        }
        let store = self.keeper.store();
        store.commit_baseline(std::mem::take(&mut self.edits))?;
        (self.room, self.unsynced) = (store.baseline_room(), 0);
        Ok(())
    }

    /// An item with all but the contents.
    pub fn describe(&self, history: &History, node: &Node, holds: Holds) -> Result<Item> {
        let extras = history.extras_of(node).split()?;
        let is_whole = extras.is_ok() || node.meta.is_dir();
        let extras = extras.unwrap_or_default();
        let item = Item {
            meta: node.meta,
            xattrs: extras.xattrs,
            link: extras.link,
            seq: self.at.seq,
            holds,
        };
        Ok(if is_whole {
            item
        } else {
            item.without(Omitted::Changing)
        })
    }

    fn describe_dir(&mut self, dir: &Node, holds: Holds) -> Result<Item> {
        let item = self.describe(&self.history, dir, holds)?;
        self.check_place(dir)?;
        self.note_lookup(&dir.path, false).map(|()| item)
    }

    pub fn bare(&self, meta: Meta, why: Omitted) -> Item {
        Item {
            meta,
            xattrs: Default::default(),
            link: None,
            seq: self.at.seq,
            holds: Holds::Nothing(why),
        }
    }

    fn begin(&mut self) -> Result<()> {
        let (root, store) = (RelPath::root(), self.keeper.store());
        let coverage = if store.layout.is_home() {
            Coverage::Directories
        } else {
            Coverage::All
        };
        let node = self.history.root(self.at).or_refuse(&root)?;
        self.put(
            &root,
            self.describe(&self.history, &node, Holds::Directory(coverage))?,
            true,
        )
    }

    /// With `is_guarding`, an item stays if its path is not as the records say.
    pub fn refresh(&mut self, marks: &ChangedPaths, is_guarding: bool) -> Result<()> {
        let mut by_parent: BTreeMap<RelPath, Vec<(&RelPath, PathChanges)>> = BTreeMap::new();
        for (path, mark) in marks
            .0
            .iter()
            .filter(|(path, _)| !marks.is_below_deep(path))
        {
            let mark = PathChanges {
                is_guarded: mark.is_guarded && is_guarding,
                ..*mark
            };
            by_parent
                .entry(path.parent())
                .or_default()
                .extend((!path.is_root()).then_some((path, mark)));
        }
        for (dir, paths) in by_parent {
            let Some((row, coverage)) = self
                .row(&dir)?
                .and_then(|row| row.item.coverage().map(|coverage| (row, coverage)))
            else {
                continue;
            };
            let node = self
                .history
                .sighting_at(&dir, self.at)
                .split()?
                .ok()
                .flatten();
            self.visit(&dir, &row.item, node.as_ref());
            let Some(node) = node.filter(|node| node.meta.is_dir()) else {
                self.suspects
                    .extend((is_guarding && self.keeper.has_tree).then_some(dir));
                continue;
            };
            let changes_coverage = paths.iter().any(|(path, _)| {
                path.name() == CACHE_TAG || (path.name() == ".git" && coverage != Coverage::All)
            });
            if coverage == Coverage::All || changes_coverage || marks.0.contains_key(&dir) {
                let item = self.describe_dir(&node, row.item.holds)?;
                self.put(&dir, item, row.is_due || changes_coverage)?;
            }
            for (path, mark) in paths {
                self.pace.tick()?;
                self.refresh_path(&node, coverage, path, mark)?;
            }
        }
        Ok(())
    }

    fn refresh_path(
        &mut self,
        dir: &Node,
        coverage: Coverage,
        path: &RelPath,
        mark: PathChanges,
    ) -> Result<()> {
        let row = self.row(path)?;
        if row.is_none()
            && coverage != Coverage::All
            && !mark.is_deep
            && !self.rules.has(Action::Keep)
        {
            return Ok(());
        }
        let node = self
            .history
            .sighting(dir, path.name())
            .split()?
            .ok()
            .flatten();
        self.note_lookup(path, true)?;
        self.check_place(dir)?;
        let is_as_recorded = match &node {
            Some(node) => {
                node.meta.is_dir()
                    || !node.is_unchanged()
                    || node.meta.ctime > self.at.time
                    || self.history.explains(&node.meta, Seq::END)?
            }
            None => false,
        };
        if mark.is_guarded && !is_as_recorded && row.is_some() {
            self.suspects.push(path.clone());
            return Ok(());
        }
        let share = node
            .as_ref()
            .and_then(|node| share_of(&self.rules, coverage, path, &node.meta));
        let stays_a_directory =
            !mark.is_deep && node.as_ref().is_some_and(|node| node.meta.is_dir());
        match (node.zip(share), row) {
            (Some((node, _)), Some(row)) if stays_a_directory && row.item.meta.is_dir() => {
                let is_due = row.is_due
                    || row.item.omitted() == Some(Omitted::Unreadable)
                    || self.is_private(&node);
                self.visit(path, &row.item, Some(&node));
                let item = self.describe_dir(&node, row.item.holds)?;
                self.put(path, item, is_due)
            }
            (Some((node, Share::Copied)), Some(row)) if !row.item.meta.is_dir() => {
                self.put_file(&node, Some(row))
            }
            (wanted, row) => {
                row.map(|_| self.push(Edit::Remove(path.clone())))
                    .transpose()?;
                wanted.map_or(Ok(()), |(node, share)| self.add(&node, share))
            }
        }
    }

    fn add(&mut self, node: &Node, share: Share) -> Result<()> {
        match share {
            Share::Copied => self.put_file(node, None),
            Share::Listed(coverage) => self.put(
                &node.path,
                Item {
                    holds: Holds::Directory(coverage),
                    ..self.bare(node.meta, Omitted::Changing)
                },
                true,
            ),
            Share::Regenerable => self.put(
                &node.path,
                self.bare(node.meta, Omitted::Regenerable),
                false,
            ),
        }
    }

    fn put_file(&mut self, node: &Node, old: Option<Row>) -> Result<()> {
        let is_purged = |row: &Row| {
            row.item.omitted() == Some(Omitted::Purged) && row.item.is_version(&node.meta)
        };
        if let Some(row) = old.as_ref().filter(|row| is_purged(row)) {
            return self.put(&node.path, row.item.clone(), false);
        }
        let copy = self.copy(node)?;
        let is_found = |item: &Item| {
            item.meta.same_inode(&node.meta) && item.omitted() != Some(Omitted::Changing)
        };
        if !copy.as_ref().is_some_and(is_found) {
            self.note_miss(&node.path.parent());
        }
        match copy {
            // An older version is better than none, and the recheck needs it.
            Some(item)
                if item.omitted() == Some(Omitted::Changing)
                    && old.as_ref().is_some_and(|row| row.item.body().is_some()) =>
            {
                Ok(())
            }
            Some(item) => self.put(&node.path, item, false),
            None => self.push(Edit::Remove(node.path.clone())),
        }
    }

    /// Works on what is due until there is nothing, or the time has come.
    pub fn fill(&mut self, until: Option<std::time::Instant>) -> Result<()> {
        loop {
            let due = self
                .keeper
                .store()
                .with_baseline(|table| table.due(DUE_AT_ONCE))?;
            let mut done: Vec<RelPath> = Vec::new();
            for (path, row) in due {
                if until.is_some_and(|until| std::time::Instant::now() > until) {
                    return Ok(());
                }
                // Listing a directory can change the rows below it.
                if !done.iter().any(|dir| path.within(dir)) {
                    self.pace.tick()?;
                    self.fill_path(&path, row)?;
                    done.push(path);
                }
            }
            if done.is_empty() {
                return Ok(());
            }
            self.commit()?;
        }
    }

    fn fill_path(&mut self, path: &RelPath, row: Row) -> Result<()> {
        let node = self
            .history
            .sighting_at(path, self.at)
            .split()?
            .ok()
            .flatten();
        self.visit(path, &row.item, node.as_ref());
        let parent = self
            .row(&path.parent())?
            .and_then(|parent| parent.item.coverage());
        let share = match (&node, parent) {
            _ if path.is_root() => Some(Share::Listed(if self.keeper.store().layout.is_home() {
                Coverage::Directories
            } else {
                Coverage::All
            })),
            (Some(node), Some(parent)) => share_of(&self.rules, parent, path, &node.meta),
            _ => None,
        };
        match (
            node.filter(|node| node.meta.is_dir() == row.item.meta.is_dir()),
            share,
        ) {
            // It has gone since. A record or a recheck will say how.
            (None, _) => self.put(path, row.item, false),
            (Some(node), Some(Share::Copied)) => self.put_file(&node, Some(row)),
            (Some(node), Some(Share::Listed(coverage))) => {
                // A repository stays covered without its `.git`, whose loss may be the very damage.
                let was_covered =
                    coverage == Coverage::Directories && row.item.coverage() == Some(Coverage::All);
                self.list(&node, if was_covered { Coverage::All } else { coverage })
            }
            (Some(node), share) => {
                self.push(Edit::Remove(path.clone()))?;
                share.map_or(Ok(()), |share| self.add(&node, share))
            }
        }
    }

    /// What a directory's own names say of its coverage. `None` if it is a cache.
    fn coverage_by_names(
        &self,
        dir: &Node,
        names: &BTreeSet<OsString>,
        coverage: Coverage,
    ) -> Result<Option<Coverage>> {
        let has =
            |name: &str| !dir.path.is_root() && names.contains::<std::ffi::OsStr>(name.as_ref());
        let is_tagged = has(CACHE_TAG)
            && self.history.home_of_dir(dir)?.is_some_and(|home| {
                self.keeper
                    .recorder
                    .tree
                    .cursor()
                    .dir(&home)
                    .is_ok_and(has_cache_tag)
            });
        Ok(match coverage {
            _ if is_tagged && self.rules.find(Action::Keep, &dir.path, true).is_none() => self
                .rules
                .may_match_within(Action::Keep, &dir.path)
                .then_some(Coverage::Kept),
            Coverage::Directories if has(".git") => Some(Coverage::All),
            _ => Some(coverage),
        })
    }

    /// Gives an item to each name that should have one and has none.
    fn list(&mut self, dir: &Node, coverage: Coverage) -> Result<()> {
        let history = self.history.clone();
        if self.is_private(dir) {
            self.push(Edit::Remove(dir.path.clone()))?;
            return self.put(&dir.path, self.bare(dir.meta, Omitted::Unreadable), false);
        }
        // First, as it does not follow the directory if that moves.
        let item = self.describe_dir(dir, Holds::Directory(coverage))?;
        self.note_listing(&dir.path);
        let Ok(names) = history.candidates(dir).split()? else {
            return self.put(&dir.path, self.bare(dir.meta, Omitted::Unreadable), false);
        };
        let Some(coverage) = self.coverage_by_names(dir, &names, coverage)? else {
            self.push(Edit::Remove(dir.path.clone()))?;
            return self.add(dir, Share::Regenerable);
        };
        let known = self
            .keeper
            .store()
            .with_baseline(|table| table.names(&dir.path))?;
        for name in &names {
            self.pace.tick()?;
            let sighting = history.sighting(dir, name).split()?;
            self.check_place(dir)?;
            let node = match sighting {
                Ok(Some(node)) => node,
                Err(Doubt::Unreadable(_)) => {
                    return self.put(&dir.path, self.bare(dir.meta, Omitted::Unreadable), false);
                }
                _ => continue,
            };
            let row = known
                .binary_search(name)
                .ok()
                .map(|_| self.row(&node.path))
                .transpose()?
                .flatten();
            match (share_of(&self.rules, coverage, &node.path, &node.meta), row) {
                (Some(share), None) => self.add(&node, share)?,
                (None, Some(_)) => self.push(Edit::Remove(node.path))?,
                (Some(Share::Regenerable), Some(row)) if row.item.body().is_some() => {
                    self.add(&node, Share::Regenerable)?
                }
                (Some(Share::Copied), Some(row))
                    if row.item.body().is_some() && self.is_private(&node) =>
                {
                    self.put_file(&node, None)?
                }
                (Some(Share::Listed(Coverage::All)), Some(row))
                    if row.item.coverage().is_some_and(|had| had != Coverage::All) =>
                {
                    self.put(&node.path, row.item, true)?
                }
                _ => {}
            }
        }
        let holds = Holds::Directory(coverage);
        self.put(&dir.path, Item { holds, ..item }, false)
    }
}
