//! Brings the items from one position in history to a later one, and fills in those that are due.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;

use super::changed::{ChangedPaths, PathChanges};
use super::pass::Pass;
use super::share::{ItemKind, item_kind};
use crate::error::Result;
use crate::policy::{Action, CACHE_TAG, has_cache_tag};
use crate::store::Seq;
use crate::store::baseline::{Holds, Inclusion, Item, ItemEdit, Omitted, Row};
use crate::sys::RelPath;
use crate::tree::{Doubt, Node, Split};

const DUE_AT_ONCE: u32 = 512;

impl Pass<'_, '_> {
    fn root_inclusion(&self) -> Inclusion {
        if self.input.store().layout.is_home() {
            Inclusion::Directories
        } else {
            Inclusion::All
        }
    }

    /// What was at `path` at the instant, if that is known.
    fn node_at(&self, path: &RelPath) -> Result<Option<Node>> {
        let sighting = self.history.sighting_at(path, self.at).split()?;
        Ok(sighting.ok().flatten())
    }

    /// Gives the root its item.
    pub fn begin(&mut self) -> Result<()> {
        let (root, holds) = (RelPath::root(), Holds::Directory(self.root_inclusion()));
        let node = self.history.root(self.at).or_refuse(&root)?;
        self.put(&root, self.describe(&self.history, &node, holds)?, true)
    }

    /// An item stays if its path is not as the records say.
    pub fn refresh(&mut self, marks: &ChangedPaths) -> Result<()> {
        let mut by_parent: BTreeMap<RelPath, Vec<(&RelPath, PathChanges)>> = BTreeMap::new();
        for (path, mark) in marks
            .0
            .iter()
            .filter(|(path, _)| !marks.is_below_deep(path))
        {
            by_parent
                .entry(path.parent())
                .or_default()
                .extend((!path.is_root()).then_some((path, *mark)));
        }
        for (dir, paths) in by_parent {
            let Some((row, inclusion)) = self
                .input
                .row(&dir)?
                .and_then(|row| row.item.inclusion().map(|inclusion| (row, inclusion)))
            else {
                continue;
            };
            let node = self.node_at(&dir)?;
            let Some(node) = node.filter(|node| node.meta.is_dir()) else {
                self.suspects.extend(self.input.has_tree.then_some(dir));
                continue;
            };
            let changes_inclusion = paths.iter().any(|(path, _)| {
                path.name() == CACHE_TAG || (path.name() == ".git" && inclusion != Inclusion::All)
            });
            if inclusion == Inclusion::All || changes_inclusion || marks.0.contains_key(&dir) {
                let item = self.describe_dir(&node, row.item.holds)?;
                self.put(&dir, item, row.is_due || changes_inclusion)?;
            }
            for (path, mark) in paths {
                self.pace.tick()?;
                self.refresh_path(&node, inclusion, path, mark)?;
            }
        }
        Ok(())
    }

    fn refresh_path(
        &mut self,
        dir: &Node,
        inclusion: Inclusion,
        path: &RelPath,
        mark: PathChanges,
    ) -> Result<()> {
        let row = self.input.row(path)?;
        if row.is_none()
            && inclusion != Inclusion::All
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
            .and_then(|node| item_kind(&self.rules, inclusion, path, &node.meta));
        let stays_a_directory =
            !mark.is_deep && node.as_ref().is_some_and(|node| node.meta.is_dir());
        match (node.zip(share), row) {
            (Some((node, _)), Some(row)) if stays_a_directory && row.item.meta.is_dir() => {
                let is_due = row.is_due
                    || row.item.omitted() == Some(Omitted::Unreadable)
                    || self.is_private(&node);
                let item = self.describe_dir(&node, row.item.holds)?;
                self.put(path, item, is_due)
            }
            (Some((node, ItemKind::Copied)), Some(row)) if !row.item.meta.is_dir() => {
                self.put_file(&node, Some(row))
            }
            (wanted, row) => {
                row.map(|_| self.push(ItemEdit::Remove(path.clone())))
                    .transpose()?;
                wanted.map_or(Ok(()), |(node, share)| self.add(&node, share))
            }
        }
    }

    fn add(&mut self, node: &Node, share: ItemKind) -> Result<()> {
        match share {
            ItemKind::Copied => self.put_file(node, None),
            ItemKind::Listed(inclusion) => self.put(
                &node.path,
                Item {
                    holds: Holds::Directory(inclusion),
                    ..self.bare(node.meta, Omitted::Changing)
                },
                true,
            ),
            ItemKind::Regenerable => self.omit(node, Omitted::Regenerable),
        }
    }

    fn put_file(&mut self, node: &Node, old: Option<Row>) -> Result<()> {
        let is_purged = |row: &Row| {
            row.item.omitted() == Some(Omitted::Purged) && row.item.is_version(&node.meta)
        };
        if let Some(row) = old.as_ref().filter(|row| is_purged(row)) {
            return self.put(&node.path, row.item.clone(), false);
        }
        if node.is_file() && self.forked.is_some_and(|made| node.meta.ctime <= made) {
            let item = self.describe(&self.history, node, Holds::Nothing(Omitted::Inherited))?;
            return self.put(&node.path, item, false);
        }
        match self.copy(node)? {
            // An older version is better than none, and the recheck needs it.
            Some(item)
                if item.omitted() == Some(Omitted::Changing)
                    && old.as_ref().is_some_and(|row| row.item.has_copy()) =>
            {
                Ok(())
            }
            Some(item) => self.put(&node.path, item, false),
            None => self.push(ItemEdit::Remove(node.path.clone())),
        }
    }

    /// Works on what is due until there is nothing, or the time has come.
    pub fn fill(&mut self, until: std::time::Instant) -> Result<()> {
        loop {
            let due = self
                .input
                .store()
                .with_baseline(|table| table.due(DUE_AT_ONCE))?;
            let mut done: Vec<RelPath> = Vec::new();
            for (path, row) in due {
                if std::time::Instant::now() > until {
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
        let node = self.node_at(path)?;
        let parent = self
            .input
            .row(&path.parent())?
            .and_then(|parent| parent.item.inclusion());
        let share = match (&node, parent) {
            _ if path.is_root() => Some(ItemKind::Listed(self.root_inclusion())),
            (Some(node), Some(parent)) => item_kind(&self.rules, parent, path, &node.meta),
            _ => None,
        };
        match (
            node.filter(|node| node.meta.is_dir() == row.item.meta.is_dir()),
            share,
        ) {
            // It has gone since. A record or a recheck will say how.
            (None, _) => self.put(path, row.item, false),
            (Some(node), Some(ItemKind::Copied)) => self.put_file(&node, Some(row)),
            (Some(node), Some(ItemKind::Listed(inclusion))) => {
                // A repository stays covered without its `.git`, whose loss may be the very damage.
                let was_covered = inclusion == Inclusion::Directories
                    && row.item.inclusion() == Some(Inclusion::All);
                self.list(
                    &node,
                    if was_covered {
                        Inclusion::All
                    } else {
                        inclusion
                    },
                )
            }
            (Some(node), share) => {
                self.push(ItemEdit::Remove(path.clone()))?;
                share.map_or(Ok(()), |share| self.add(&node, share))
            }
        }
    }

    /// What a directory's own names say of its inclusion. `None` if it is a cache.
    fn inclusion_by_names(
        &self,
        dir: &Node,
        names: &BTreeSet<OsString>,
        inclusion: Inclusion,
    ) -> Result<Option<Inclusion>> {
        let has =
            |name: &str| !dir.path.is_root() && names.contains::<std::ffi::OsStr>(name.as_ref());
        let is_tagged = has(CACHE_TAG)
            && self.history.home_of_dir(dir)?.is_some_and(|home| {
                self.input
                    .recorder
                    .tree
                    .cursor()
                    .dir(&home)
                    .is_ok_and(has_cache_tag)
            });
        Ok(match inclusion {
            _ if is_tagged && self.rules.find(Action::Keep, &dir.path, true).is_none() => self
                .rules
                .may_match_within(Action::Keep, &dir.path)
                .then_some(Inclusion::Kept),
            Inclusion::Directories if has(".git") => Some(Inclusion::All),
            _ => Some(inclusion),
        })
    }

    /// Gives an item to each name that should have one and has none.
    fn list(&mut self, dir: &Node, inclusion: Inclusion) -> Result<()> {
        let history = self.history.clone();
        if self.is_private(dir) {
            self.push(ItemEdit::Remove(dir.path.clone()))?;
            return self.omit(dir, Omitted::Unreadable);
        }
        // First, as it does not follow the directory if that moves.
        let item = self.describe_dir(dir, Holds::Directory(inclusion))?;
        let Ok(names) = history.candidates(dir).split()? else {
            return self.omit(dir, Omitted::Unreadable);
        };
        let Some(inclusion) = self.inclusion_by_names(dir, &names, inclusion)? else {
            self.push(ItemEdit::Remove(dir.path.clone()))?;
            return self.add(dir, ItemKind::Regenerable);
        };
        let known = self.input.names(&dir.path)?;
        for name in &names {
            self.pace.tick()?;
            let sighting = history.sighting(dir, name).split()?;
            let node = match sighting {
                Ok(Some(node)) => node,
                Err(Doubt::Unreadable(_)) => {
                    return self.omit(dir, Omitted::Unreadable);
                }
                _ => continue,
            };
            let row = known
                .binary_search(name)
                .ok()
                .map(|_| self.input.row(&node.path))
                .transpose()?
                .flatten();
            match (
                item_kind(&self.rules, inclusion, &node.path, &node.meta),
                row,
            ) {
                (Some(share), None) => self.add(&node, share)?,
                (None, Some(_)) => self.push(ItemEdit::Remove(node.path))?,
                (Some(ItemKind::Regenerable), Some(row)) if row.item.has_copy() => {
                    self.add(&node, ItemKind::Regenerable)?
                }
                (Some(ItemKind::Copied), Some(row))
                    if row.item.has_copy() && self.is_private(&node) =>
                {
                    self.put_file(&node, None)?
                }
                (Some(ItemKind::Listed(Inclusion::All)), Some(row))
                    if row
                        .item
                        .inclusion()
                        .is_some_and(|had| had != Inclusion::All) =>
                {
                    self.put(&node.path, row.item, true)?
                }
                _ => {}
            }
        }
        let holds = Holds::Directory(inclusion);
        self.put(&dir.path, Item { holds, ..item }, false)
    }
}
