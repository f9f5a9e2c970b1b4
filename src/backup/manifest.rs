//! Every path of the workspace as it was at one instant: a look at the live tree, corrected by what
//! history has recorded since. It needs no copy of any file, and no program waits for it.
//!
//! Invariant: a path that is neither regenerable nor skipped is whole, or is left out with its reason.

use std::ffi::{OsStr, OsString};
use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};

use super::history_files::Share;
use super::scan::{Details, LiveScan, SeenDir, Sighting, between};
use super::scope::{BackupScope, PathScope};
use crate::error::Result;
use crate::history::History;
use crate::policy::CACHE_TAG;
use crate::store::{Instant, Op, Seq};
use crate::sys::xattr::Xattrs;
use crate::sys::{self, Ino, Kind, Meta, RelPath, RootDir};
use crate::tree::{Doubt, DoubtOrError, Extras, Node, OpenFile, OrDoubt, Split};

/// Gives history with all that has happened so far.
pub type Refresh<'a> = &'a dyn Fn() -> Result<History>;

/// A directory that has moved out of sight is looked for this many times.
const MOST_ROUNDS: usize = 30;
/// restic opens files by their whole paths, which the kernel limits.
const LONGEST_PATH: usize = 4000;

#[derive(Debug, Clone)]
pub struct Listed {
    pub name: OsString,
    pub parent: usize,
    pub meta: Meta,
    pub details: Option<Box<Details>>,
    /// In order of their names.
    pub children: Range<usize>,
    pub share: Share,
    /// Whether its inode has a record after the instant, so that the live file will not do.
    pub has_changed: bool,
    /// A directory that may be moving gets them when it is looked into.
    pub awaits_xattrs: bool,
}

pub struct Manifest {
    pub at: Instant,
    /// The root is first, and a directory comes before its children.
    pub items: Vec<Listed>,
    pub skipped: Vec<RelPath>,
}

/// A directory whose children are still to be listed.
struct Unlisted {
    index: usize,
    path: RelPath,
    tagged: Option<u32>,
}

/// A snapshot of history that is later than all looks so far.
struct Round<'a> {
    history: History,
    scope: &'a BackupScope,
    /// The inodes that have records after the instant, and how those were seen, under any name.
    changed: FxHashSet<Ino>,
    seen: FxHashMap<Ino, Sighting>,
}

impl Listed {
    pub fn new(name: impl Into<OsString>, parent: usize, meta: Meta) -> Self {
        Self {
            name: name.into(),
            parent,
            meta,
            details: None,
            children: 0..0,
            share: Share::Whole,
            has_changed: false,
            awaits_xattrs: false,
        }
    }

    pub fn fault(&self) -> Option<&String> {
        self.details.as_ref()?.fault.as_ref()
    }

    pub fn extras(&self) -> Option<&Extras> {
        Some(&self.details.as_ref()?.extras)
    }

    /// A regenerable directory that cannot be searched for `keep` paths stays what it is.
    pub fn leave_out(&mut self, fault: impl ToString) {
        if self.share == Share::Whole {
            self.share = Share::LeftOut;
            self.details.get_or_insert_default().fault = Some(fault.to_string());
        }
    }
}

impl Manifest {
    /// Without `tree`, the workspace has been deleted.
    pub fn take(
        tree: Option<&RootDir>,
        scope: &BackupScope,
        at: Instant,
        refresh: Refresh<'_>,
    ) -> Result<Self> {
        // From here on, each change gives a file another ctime than it had at the instant.
        sys::clock::wait_for_file_clock(at.time);
        let (root, history) = (RelPath::root(), refresh()?);
        let node = history.root(at).or_refuse(&root)?;
        let mut top = Listed::new(
            "",
            0,
            Meta {
                ino: Ino::ROOT,
                ..node.meta
            },
        );
        let extras = history.extras_of(&node).split()?.unwrap_or_default();
        top.details = Details {
            extras,
            ..Details::default()
        }
        .boxed();
        drop(history);
        let mut manifest = Self {
            at,
            items: vec![top],
            skipped: Vec::new(),
        };
        let Some(tree) = tree else {
            return Ok(manifest);
        };
        let mut scan = LiveScan::new(tree, scope);
        let first = Unlisted {
            index: 0,
            path: root.clone(),
            tagged: None,
        };
        let mut unseen = vec![(first, root)];
        for _ in 0..MOST_ROUNDS {
            if unseen.is_empty() {
                break;
            }
            for (dir, home) in &unseen {
                scan.look(home, &manifest.items[dir.index].meta, &dir.path, dir.tagged);
            }
            let round = Round::begin(refresh()?, scope, at, &scan)?;
            let mut queue = Vec::from_iter(unseen.drain(..).map(|(dir, _)| dir));
            while let Some(dir) = queue.pop() {
                let node = manifest.node(dir.index);
                // Once it has been removed, every name that it had has a record.
                let seen = match round.history.home_of_dir(&node)? {
                    None => SeenDir {
                        is_tagged: false,
                        xattrs: Xattrs::new(),
                        names: Ok(Vec::new()),
                    },
                    Some(home) => match scan.dirs.remove(&node.meta.ino) {
                        Some(seen) => seen,
                        None => {
                            unseen.push((dir, home));
                            continue;
                        }
                    },
                };
                manifest.list(&round, &dir, &node, seen, &mut queue)?;
            }
        }
        for (dir, _) in unseen {
            manifest.items[dir.index].leave_out("it was moved while it was being read");
        }
        manifest.include_ways_to_kept();
        Ok(manifest)
    }

    fn list(
        &mut self,
        round: &Round<'_>,
        dir: &Unlisted,
        node: &Node,
        seen: SeenDir,
        queue: &mut Vec<Unlisted>,
    ) -> Result<()> {
        let (history, scope) = (&round.history, round.scope);
        let mut touched = history.touched(node)?;
        if !touched.is_empty() {
            self.items[dir.index].meta.mtime = history.mtime_of_dir(node)?;
        }
        let item = &mut self.items[dir.index];
        if item.awaits_xattrs && !seen.xattrs.is_empty() {
            item.details.get_or_insert_default().extras.xattrs = seen.xattrs;
        }
        let sightings = match seen.names {
            Ok(sightings) => sightings,
            Err(fault) => {
                self.items[dir.index].leave_out(fault);
                return Ok(());
            }
        };
        let mut children = Vec::with_capacity(sightings.len());
        for Sighting {
            name,
            meta,
            details,
        } in sightings
        {
            let mut child = Listed {
                details,
                ..Listed::new(name, dir.index, meta)
            };
            if touched.remove(&child.name) || round.changed.contains(&meta.ino) {
                children.extend(round.correct(node, child, Some(meta))?);
            } else {
                child
                    .fault()
                    .cloned()
                    .into_iter()
                    .for_each(|it| child.leave_out(it));
                children.push(child);
            }
        }
        for name in touched {
            let child = Listed::new(name, dir.index, Meta::default());
            children.extend(round.correct(node, child, None)?);
        }
        children.sort_unstable_by(|one, other| one.name.cmp(&other.name));
        let had_tag = |it: &Listed| it.name == CACHE_TAG && it.has_changed && dir.index != 0;
        let is_tagged = seen.is_tagged || children.iter().any(had_tag);
        let tagged = (dir.tagged).or(is_tagged.then_some(dir.path.names().count() as u32));
        if scope.of(&dir.path, true, tagged) == PathScope::Regenerable {
            self.items[dir.index].share = Share::Regenerable;
        }
        let first = self.items.len();
        for mut child in children {
            let path = dir.path.join(&child.name);
            match scope.of(&path, child.meta.is_dir(), tagged) {
                PathScope::Skipped => {
                    self.skipped.push(path);
                    continue;
                }
                PathScope::Regenerable => child.share = Share::Regenerable,
                PathScope::Included if path.as_bytes().len() > LONGEST_PATH => {
                    child.leave_out("its path is too long for restic")
                }
                PathScope::Included => {}
            }
            if child.meta.is_dir() && child.fault().is_none() && scope.enters(&path, tagged) {
                let index = self.items.len();
                queue.push(Unlisted {
                    index,
                    path,
                    tagged,
                });
            }
            self.items.push(child);
        }
        self.items[dir.index].children = first..self.items.len();
        Ok(())
    }

    /// A regenerable directory is in the snapshot if a `keep` path lies below it.
    fn include_ways_to_kept(&mut self) {
        for index in (1..self.items.len()).rev() {
            let Listed { parent, share, .. } = self.items[index];
            if share != Share::Regenerable && self.items[parent].share == Share::Regenerable {
                self.items[parent].share = Share::Whole;
            }
        }
    }

    pub fn path(&self, mut index: usize) -> RelPath {
        let mut names = Vec::new();
        while index != 0 {
            names.push(&self.items[index].name);
            index = self.items[index].parent;
        }
        let mut path = RelPath::root();
        names.into_iter().rev().for_each(|name| path.push(name));
        path
    }

    pub fn node(&self, index: usize) -> Node {
        Node::new(self.path(index), self.at, self.items[index].meta)
    }

    pub fn child(&self, dir: usize, name: &OsStr) -> Option<usize> {
        let children = self.items[dir].children.clone();
        let found = self.items[children.clone()].binary_search_by(|it| (*it.name).cmp(name));
        Some(children.start + found.ok()?)
    }

    pub fn find(&self, path: &RelPath) -> Option<usize> {
        path.names().try_fold(0, |dir, name| self.child(dir, name))
    }

    /// The items whose directories are in the snapshot, the root included.
    pub fn reached(&self) -> Vec<usize> {
        let (mut found, mut next) = (vec![0], 0);
        while let Some(item) = found.get(next).map(|&index| &self.items[index]) {
            found.extend(item.children.clone().filter(|_| item.share == Share::Whole));
            next += 1;
        }
        found
    }

    pub fn summary(&self) -> ManifestSummary {
        let mut summary = ManifestSummary::default();
        for index in self.reached() {
            let item = &self.items[index];
            match (item.share, item.fault()) {
                (Share::Regenerable, _) => summary.regenerable.push(self.path(index)),
                (Share::LeftOut, Some(fault)) => {
                    summary.missing.push((self.path(index), fault.clone()))
                }
                _ if item.meta.is_dir() => {}
                _ => {
                    summary.files += 1;
                    summary.bytes += item.meta.size * u64::from(item.meta.is_file());
                }
            }
        }
        summary.missing.sort();
        summary
    }
}

#[derive(Debug, Default)]
pub struct ManifestSummary {
    /// All that is not a directory.
    pub files: u64,
    pub bytes: u64,
    pub regenerable: Vec<RelPath>,
    /// Each with its reason.
    pub missing: Vec<(RelPath, String)>,
}

impl<'a> Round<'a> {
    fn begin(
        history: History,
        scope: &'a BackupScope,
        at: Instant,
        scan: &LiveScan<'_>,
    ) -> Result<Self> {
        // What changed without passing the mount is taken as it was seen.
        let (history, mut changed) = (history.hiding_unseen(), FxHashSet::default());
        history.index.scan(at.seq, Seq::END, |entry| {
            let change = entry.change().filter(|it| !matches!(it.op, Op::Blind(_)));
            changed.extend(change.map(|change| change.meta.ino));
            Ok(())
        })?;
        let sightings = scan
            .dirs
            .values()
            .flat_map(|dir| dir.names.iter().flatten());
        let seen = sightings
            .filter(|it| changed.contains(&it.meta.ino) && it.fault().is_none())
            .map(|it| (it.meta.ino, it.clone()))
            .collect();
        Ok(Self {
            history,
            scope,
            changed,
            seen,
        })
    }

    /// Makes `child` what the name was at the instant. `None` if it was free.
    fn correct(&self, dir: &Node, mut child: Listed, seen: Option<Meta>) -> Result<Option<Listed>> {
        let mut correct = || {
            let Some(node) = self.history.child_given(dir, &child.name, seen)? else {
                return Ok(false);
            };
            (child.meta, child.has_changed) = (node.meta, !node.is_unchanged());
            if child.has_changed {
                child.details = self.details(&node)?.boxed();
                child.awaits_xattrs = node.is_dir() && self.recorded_extras(&node)?.0.is_none();
            }
            OrDoubt::Ok(true)
        };
        let fault = match correct().split()? {
            Ok(false) => return Ok(None),
            Ok(true) => child.fault().cloned(),
            Err(doubt) => Some(doubt.to_string()),
        };
        fault.into_iter().for_each(|it| child.leave_out(it));
        Ok(Some(child))
    }

    /// The xattrs and the link's target, as far as later records have them.
    fn recorded_extras(&self, node: &Node) -> Result<(Option<Xattrs>, Option<Vec<u8>>)> {
        let (mut xattrs, mut link) = (None, None);
        self.history.follow(node, |_, change| {
            xattrs = xattrs.take().or_else(|| change.xattrs.clone());
            link = link.take().or_else(|| change.link.clone());
            xattrs.is_none() || node.meta.kind() == Kind::Symlink
        })?;
        Ok((xattrs, link))
    }

    /// For an inode that has changed since.
    fn details(&self, node: &Node) -> OrDoubt<Details> {
        self.history.check_open(node)?;
        let seen = self.seen.get(&node.meta.ino);
        let seen = seen.filter(|seen| seen.meta.same_inode(&node.meta));
        let later = seen.map(|seen| seen.details.as_deref().cloned().unwrap_or_default());
        let known = later.as_ref().map(|later| later.extras.clone());
        let extras = match known.or_else(|| node.is_dir().then(Extras::default)) {
            Some(later) => {
                let (xattrs, link) = self.recorded_extras(node)?;
                Extras {
                    xattrs: xattrs.unwrap_or(later.xattrs),
                    link: link.or(later.link),
                }
            }
            None => self.history.extras_of(node)?,
        };
        let ctime = seen.map(|seen| seen.meta.ctime);
        let recipe = (node.meta.is_file()).then(|| self.history.recipe_over_copy(node, ctime));
        let holes = match recipe {
            Some(Ok(recipe)) => {
                let base = KnownHoles(later.map(|later| later.holes).unwrap_or_default());
                let mut contents = self.history.contents(&recipe).over(base);
                between(&contents.data(0..recipe.size)?, recipe.size)
            }
            Some(Err(lost @ DoubtOrError::Doubt(Doubt::Lost(_)))) => return Err(lost),
            _ => Vec::new(),
        };
        Ok(Details {
            extras,
            holes,
            fault: None,
        })
    }
}

/// A file of which nothing else is known.
struct KnownHoles(Vec<Range<u64>>);

impl OpenFile for KnownHoles {
    fn read(&mut self, _: u64, _: &mut [u8]) -> OrDoubt<()> {
        Err(Doubt::Changing.into())
    }

    fn data(&mut self, range: Range<u64>) -> OrDoubt<Vec<Range<u64>>> {
        let data = between(&self.0, range.end).into_iter();
        let within = data.map(|it| it.start.max(range.start)..it.end.min(range.end));
        Ok(within.filter(|it| !it.is_empty()).collect())
    }
}
