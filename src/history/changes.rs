//! The net difference between two instants.

use std::collections::{HashMap, HashSet};

use super::{Doubt, History, Node, OrDoubt, Reach, Selection, Split};
use crate::error::Result;
use crate::store::Instant;
use crate::sys::RelPath;
use crate::tree::{Mismatch, Tree};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Difference {
    Added,
    Deleted,
    /// Contents, link target or type.
    Modified,
    /// Only mode, owner or xattrs.
    Attributes,
    /// `before.path` says from where.
    Renamed {
        modified: bool,
    },
    Unknown(Doubt),
}

#[derive(Debug, Clone)]
pub struct PathChange {
    pub path: RelPath,
    pub difference: Difference,
    pub before: Option<Node>,
    pub after: Option<Node>,
}

impl PathChange {
    pub fn is_dir(&self) -> bool {
        [&self.before, &self.after]
            .into_iter()
            .flatten()
            .all(|node| node.meta.is_dir())
            && (self.before.is_some() || self.after.is_some())
    }

    /// The same change under other names. It is only good for rendering.
    pub fn renamed(&self, name: impl Fn(&RelPath) -> RelPath) -> Self {
        let mut change = Self {
            path: name(&self.path),
            ..self.clone()
        };
        for node in [&mut change.before, &mut change.after]
            .into_iter()
            .flatten()
        {
            node.path = name(&node.path);
        }
        change
    }

    /// Whether it is a regular file before and after.
    pub fn is_edit(&self) -> bool {
        [&self.before, &self.after]
            .iter()
            .all(|node| node.as_ref().is_some_and(|node| node.meta.is_file()))
    }

    /// The path, and for a rename the one that it had before.
    pub fn paths(&self) -> impl Iterator<Item = &RelPath> {
        self.before
            .iter()
            .map(|node| &node.path)
            .filter(|old| **old != self.path)
            .chain([&self.path])
    }
}

/// Collects changes, up to a limit.
pub(super) struct Walk<'a> {
    history: &'a History,
    limit: usize,
    selection: Option<&'a Selection>,
    found: Vec<PathChange>,
    closed: HashSet<RelPath>,
    /// The directories of the last path, before and after, since neighbours come in a row.
    parents: [Option<(RelPath, Instant, Option<Node>)>; 2],
}

impl<'a> Walk<'a> {
    pub fn new(history: &'a History, limit: usize) -> Self {
        Self {
            history,
            limit,
            selection: None,
            found: Vec::new(),
            closed: HashSet::new(),
            parents: [None, None],
        }
    }

    pub fn within(self, selection: &'a Selection) -> Self {
        Self {
            selection: Some(selection),
            ..self
        }
    }

    /// The changes of a step's reach, and whether there may be more than the limit.
    pub fn over(mut self, mut reach: Vec<Reach>) -> Result<(Vec<PathChange>, bool)> {
        // What git does to its own directory must not use up the limit.
        reach.sort_by_key(|reach| reach.path.in_git_dir());
        for reach in reach {
            if !self.is_full() {
                self.compare(&reach.path, reach.before, reach.after, reach.deep)?;
            }
        }
        let is_partial = self.is_full();
        Ok((self.finish()?, is_partial))
    }

    /// Compares what had one name at one instant with what had another at the other.
    pub fn compare_across(
        &mut self,
        old: (&RelPath, Instant),
        new: (&RelPath, Instant),
    ) -> Result<()> {
        let (before, after) = (self.lookup(0, old.0, old.1), self.lookup(1, new.0, new.1));
        self.visit(new.0, before, after, true)
    }

    fn is_left_out(&self, path: &RelPath, dir: Option<&Node>) -> bool {
        self.selection.is_some_and(|selection| {
            selection.excludes(path)
                || (selection.skips_regenerable
                    && dir.is_some_and(|dir| self.history.is_regenerable(dir)))
        })
    }

    pub fn is_full(&self) -> bool {
        self.found.len() >= self.limit
    }

    pub fn compare(
        &mut self,
        path: &RelPath,
        before: Instant,
        after: Instant,
        deep: bool,
    ) -> Result<()> {
        let (before, after) = (self.lookup(0, path, before), self.lookup(1, path, after));
        self.visit(path, before, after, deep)
    }

    fn lookup(&mut self, side: usize, path: &RelPath, at: Instant) -> OrDoubt<Option<Node>> {
        if path.is_root() {
            return self.history.node(path, at);
        }
        let parent = path.parent();
        let known = self.parents[side]
            .take()
            .filter(|(known, then, _)| *known == parent && *then == at);
        let (_, _, dir) = self.parents[side].insert(match known {
            Some(known) => known,
            None => (
                parent.clone(),
                at,
                self.history
                    .node(&parent, at)?
                    .filter(|node| node.meta.is_dir()),
            ),
        });
        dir.as_ref()
            .map_or(Ok(None), |dir| self.history.child(dir, path.name()))
    }

    fn visit(
        &mut self,
        path: &RelPath,
        before: OrDoubt<Option<Node>>,
        after: OrDoubt<Option<Node>>,
        deep: bool,
    ) -> Result<()> {
        let nodes = [&after, &before].map(|node| node.as_ref().ok().and_then(Option::as_ref));
        if self.is_left_out(
            path,
            nodes.into_iter().flatten().find(|node| node.meta.is_dir()),
        ) {
            return Ok(());
        }
        let (before, after) = match (before.split()?, after.split()?) {
            (Ok(before), Ok(after)) => (before, after),
            (Err(Doubt::Closed(dir)), _) | (_, Err(Doubt::Closed(dir))) => {
                return self.push_closed(dir);
            }
            (Err(doubt), _) | (_, Err(doubt)) => {
                return self.push(path, Difference::Unknown(doubt), None, None);
            }
        };
        let is_dir = |node: &&Node| node.meta.is_dir();
        let dirs = [
            before.as_ref().filter(is_dir).cloned(),
            after.as_ref().filter(is_dir).cloned(),
        ];
        match (before, after) {
            (Some(before), Some(after)) if before.meta.is_dir() == after.meta.is_dir() => {
                if let Some(difference) = self
                    .history
                    .difference(&before, &after)
                    .split()?
                    .unwrap_or_else(|doubt| Some(Difference::Unknown(doubt)))
                {
                    self.push(path, difference, Some(before), Some(after))?;
                }
            }
            (before, after) => {
                before
                    .map(|before| {
                        self.push(
                            &before.path.clone(),
                            Difference::Deleted,
                            Some(before),
                            None,
                        )
                    })
                    .transpose()?;
                after
                    .map(|after| self.push(path, Difference::Added, None, Some(after)))
                    .transpose()?;
            }
        }
        if !deep || dirs.iter().all(Option::is_none) {
            return Ok(());
        }
        if let Some(doubt) = self.unseen_entries(&dirs)? {
            self.push(path, Difference::Unknown(doubt), None, None)?;
        }
        let names = match self.names(&dirs).split()? {
            Ok(names) => names,
            Err(doubt) => return self.push(path, Difference::Unknown(doubt), None, None),
        };
        let is_closed = |dir: &&Node| self.history.check_open(dir).is_err();
        if let Some(dir) = dirs
            .iter()
            .flatten()
            .find(is_closed)
            .filter(|_| !names.is_empty())
        {
            return self.push_closed(dir.path.clone());
        }
        for name in names {
            if self.is_full() {
                break;
            }
            let [before, after] = dirs.each_ref().map(|dir| {
                dir.as_ref()
                    .map_or(Ok(None), |dir| self.history.child(dir, &name))
            });
            self.visit(&path.join(name), before, after, true)?;
        }
        Ok(())
    }

    /// Whether names may have left the directory unseen between the two instants.
    fn unseen_entries(&self, dirs: &[Option<Node>; 2]) -> Result<Option<Doubt>> {
        let [Some(one), Some(other)] = dirs else {
            return Ok(None);
        };
        let (early, late) = if one.at <= other.at {
            (one, other)
        } else {
            (other, one)
        };
        let doubt = self.history.directory_doubt(early)?;
        Ok(doubt.filter(|doubt| matches!(doubt, Doubt::Entries(gap) if gap.from < late.at.time)))
    }

    fn names(
        &self,
        dirs: &[Option<Node>; 2],
    ) -> OrDoubt<std::collections::BTreeSet<std::ffi::OsString>> {
        let history = self.history;
        if let [Some(one), Some(other)] = dirs {
            return history
                .at(one.at)
                .differing_names(one, (&history.at(other.at), other));
        }
        dirs.iter()
            .flatten()
            .try_fold(std::collections::BTreeSet::new(), |mut names, dir| {
                names.extend(history.candidates(dir)?);
                Ok(names)
            })
    }

    /// All that has changed in a directory that the reader could not look into is one change.
    fn push_closed(&mut self, dir: RelPath) -> Result<()> {
        if self.closed.insert(dir.clone()) {
            self.push(
                &dir.clone(),
                Difference::Unknown(Doubt::Closed(dir)),
                None,
                None,
            )
        } else {
            Ok(())
        }
    }

    fn push(
        &mut self,
        path: &RelPath,
        difference: Difference,
        before: Option<Node>,
        after: Option<Node>,
    ) -> Result<()> {
        self.found.push(PathChange {
            path: path.clone(),
            difference,
            before,
            after,
        });
        Ok(())
    }

    pub fn finish(self) -> Result<Vec<PathChange>> {
        let selection = self.selection;
        let mut changes = self.pair_renames()?;
        // Where a directory is unknown, so is whether a glob matches anything in it.
        changes.retain(|change| {
            matches!(
                change.difference,
                Difference::Unknown(Doubt::Entries(_) | Doubt::Closed(_))
            ) || selection.is_none_or(|selection| selection.has(change))
        });
        Ok(changes)
    }

    /// Pairs each deletion with the addition that makes it a rename: one of the same inode, or else
    /// of the same file, which a save has given another inode on the way.
    fn pair_renames(self) -> Result<Vec<PathChange>> {
        let (history, mut changes) = (
            self.history,
            self.found.into_iter().map(Some).collect::<Vec<_>>(),
        );
        let (deleted, added) = unpaired(&changes);
        let inode = |node: &Node| (node.meta.ino, node.meta.btime);
        let mut deleted: HashMap<_, _> = deleted
            .into_iter()
            .map(|(at, node)| (inode(&node), (at, node)))
            .collect();
        for (to, after) in added {
            if let Some((from, before)) = deleted.remove(&inode(&after))
                && before.meta.kind() == after.meta.kind()
                && !history.ends_between(&before, &after)?
            {
                pair(history, &mut changes, (from, before), (to, &after))?;
            }
        }

        let (deleted, added) = unpaired(&changes);
        let Some(until) = added
            .iter()
            .map(|(_, node)| node.at.seq)
            .max()
            .filter(|_| !deleted.is_empty())
        else {
            return Ok(changes.into_iter().flatten().collect());
        };
        let mut arrivals = HashMap::new();
        for (to, after) in added.into_iter().filter(|(_, node)| node.meta.is_file()) {
            arrivals.insert(history.place_now(&after.path, after.at.seq)?, (to, after));
        }
        for (from, before) in deleted
            .into_iter()
            .filter(|(_, node)| node.meta.is_file() && node.at.seq < until)
        {
            if let Some((to, after)) =
                arrivals.remove(&history.whereabouts_at(&before.path, before.at.seq, until)?)
                && before.path != after.path
            {
                pair(history, &mut changes, (from, before), (to, &after))?;
            }
        }
        Ok(changes.into_iter().flatten().collect())
    }
}

/// A node, and the position of its change.
type Half = (usize, Node);

/// The deletions and the additions.
fn unpaired(changes: &[Option<PathChange>]) -> (Vec<Half>, Vec<Half>) {
    let of_kind = |wanted: Difference| {
        let half = |(at, change): (usize, &Option<PathChange>)| {
            let change = change
                .as_ref()
                .filter(|change| change.difference == wanted)?;
            Some((
                at,
                change.before.as_ref().or(change.after.as_ref())?.clone(),
            ))
        };
        changes.iter().enumerate().filter_map(half).collect()
    };
    (of_kind(Difference::Deleted), of_kind(Difference::Added))
}

fn pair(
    history: &History,
    changes: &mut [Option<PathChange>],
    (from, before): Half,
    (to, after): (usize, &Node),
) -> Result<()> {
    let modified = !matches!(
        history.difference(&before, after).split()?,
        Ok(None | Some(Difference::Attributes))
    );
    changes[from] = None;
    if let Some(change) = &mut changes[to] {
        (change.before, change.difference) = (Some(before), Difference::Renamed { modified });
    }
    Ok(())
}

impl History {
    /// What differs at or below `paths`.
    pub fn changes(
        &self,
        before: Instant,
        after: Instant,
        paths: &[RelPath],
    ) -> Result<Vec<PathChange>> {
        self.changes_in(before, after, &Selection::of(paths.iter().cloned()))
    }

    /// Whether the number of one node's inode was reused by the time of the other.
    fn ends_between(&self, one: &Node, other: &Node) -> Result<bool> {
        let (early, late) = if one.at <= other.at {
            (one, other)
        } else {
            (other, one)
        };
        let mut died = false;
        self.follow(early, |seq, change| {
            died = seq <= late.at.seq && change.is_death();
            if seq < late.at.seq {
                std::ops::ControlFlow::Continue(())
            } else {
                std::ops::ControlFlow::Break(())
            }
        })?;
        Ok(died)
    }

    /// How two nodes differ. Times do not count, and neither does writing the same bytes again.
    pub fn difference(&self, before: &Node, after: &Node) -> OrDoubt<Option<Difference>> {
        Ok(self
            .mismatch(before, after)?
            .map(|mismatch| match mismatch {
                Mismatch::Contents => Difference::Modified,
                Mismatch::Attributes => Difference::Attributes,
            }))
    }
}
