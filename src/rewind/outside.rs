//! The tree outside the mount. History has only snapshots of parts of it, each taken just before a
//! tool call. So a path was as the first snapshot that covers it says, or if there is none, as it is now.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::ops::Bound;
use std::os::unix::ffi::OsStringExt;

use super::apply::Applier;
use super::builds::is_named_as_output;
use super::goal::{Goal, Times};
use super::newer::Newer;
use super::plan::{ActionKind, Mtime, Plan, RestoreOutcome};
use super::planner::{self, Round};
use super::source::{RestoredFile, Sides, TimeRule, VersionSource};
use super::writer::Direct;
use crate::error::{Context, Result};
use crate::history::History;
use crate::store::{Body, Entry, Event, Instant, Outside, StepKind};
use crate::sys::{RelPath, RootDir, Timestamp};
use crate::tree::{Doubt, Extras, Names, Node, OrDoubt, Recipe, Storage, Tree, failure};

/// Snapshots by path, relative to `/`, each with the time that it was taken.
#[derive(Debug, Default)]
pub struct Snapshots(BTreeMap<RelPath, (Outside, Timestamp)>);

/// A large file is saved in several records, so that no hook has to hold all of it.
fn append_part(file: &mut Outside, next: &Outside) {
    let version = |it: &Outside| it.meta.map(|meta| (meta.ino, meta.ctime));
    if version(file) == version(next)
        && let Some((whole, part)) = file.saved.as_mut().zip(next.saved.as_ref())
        && whole.range.end == part.range.start
        && let (Body::Packed(pieces), Body::Packed(more)) = (&mut whole.body, &part.body)
    {
        pieces.extend(more);
        whole.range.end = part.range.end;
    }
}

fn is_dir(saved: &Outside) -> bool {
    saved.meta.is_some_and(|meta| meta.is_dir())
}

/// Whether a snapshot shows that `name` was not in it. A directory without names had too many to list.
fn lacks(saved: &Outside, name: &OsStr) -> bool {
    saved.names.as_ref().map_or(!is_dir(saved), |names| {
        names
            .binary_search_by(|known| known[..].cmp(name.as_encoded_bytes()))
            .is_err()
    })
}

impl Snapshots {
    /// `entries` are in the order of history.
    pub fn new(entries: impl IntoIterator<Item = Entry>) -> Self {
        let mut first = Self::default();
        for entry in entries {
            let Event::Outside(saved) = entry.event else {
                continue;
            };
            // An earlier snapshot of something above, or below, may already say otherwise.
            let is_too_late = first.was_absent(&saved.path)
                || (!is_dir(&saved) && first.has_any_below(&saved.path));
            if let Some((known, _)) = first.0.get_mut(&saved.path) {
                append_part(known, &saved);
            } else if !is_too_late {
                first.0.insert(saved.path.clone(), (*saved, entry.time));
            }
        }
        for (file, _) in first.0.values_mut() {
            // A hook that runs out of time leaves the first parts of a file, which are no version of it.
            let size = file.meta.map_or(0, |meta| meta.size);
            file.saved.take_if(|saved| saved.range.end < size);
        }
        first
    }

    fn get(&self, path: &RelPath) -> Option<&Outside> {
        self.0.get(path).map(|(saved, _)| saved)
    }

    fn was_absent(&self, path: &RelPath) -> bool {
        let mut above = path.ancestors();
        above.any(|path| {
            self.get(&path.parent())
                .is_some_and(|dir| lacks(dir, path.name()))
        })
    }

    fn below<'a>(&'a self, dir: &'a RelPath) -> impl Iterator<Item = &'a Outside> {
        let later = self.0.range((Bound::Excluded(dir), Bound::Unbounded));
        later
            .take_while(|(path, _)| path.as_bytes().starts_with(dir.as_bytes()))
            .filter(|(path, _)| path.within(dir))
            .map(|(_, (saved, _))| saved)
    }

    fn has_any_below(&self, dir: &RelPath) -> bool {
        self.below(dir).any(|saved| saved.meta.is_some())
    }

    pub fn covers(&self, path: &RelPath) -> bool {
        path.ancestors().any(|above| self.0.contains_key(&above))
    }

    /// Whether it has something at, above or below `path`.
    pub fn reaches(&self, path: &RelPath) -> bool {
        self.covers(path) || self.below(path).next().is_some()
    }

    /// Drops those at or below `paths`, unless a directory above them was saved too.
    pub fn forget(&mut self, paths: &[RelPath]) {
        let tops = Vec::from_iter(paths.iter().filter(|path| !self.covers(&path.parent())));
        self.0
            .retain(|path, _| !path.within_any(tops.iter().copied()));
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// `history` must have `/` as its live tree. Nothing that holds one of the `workspaces` is
    /// removed, and what is `newer` stays as it is.
    pub fn plan(&self, history: &History, workspaces: &[RelPath], newer: Newer) -> Result<Plan> {
        let tree = OutsideTree {
            snapshots: self,
            history,
            workspaces,
        };
        let sides = Sides {
            wanted: &tree,
            have: history.files(),
            times: &tree,
            skips: &[],
            records: None,
        };
        let goal = Goal::rewind(&Vec::from_iter(self.0.keys().cloned()), Instant::default());
        let round = Round {
            newer,
            ..Round::first(&goal, &StepKind::Revert)
        };
        planner::plan(&sides, &goal, &round)
    }
}

#[derive(Clone, Copy)]
struct OutsideTree<'a> {
    snapshots: &'a Snapshots,
    history: &'a History,
    /// With their stores.
    workspaces: &'a [RelPath],
}

impl OutsideTree<'_> {
    /// `None` for a node that is as it is now.
    fn snapshot_of(&self, node: &Node) -> Option<&Outside> {
        self.snapshots
            .get(&node.path)
            .filter(|saved| !saved.lacks_bytes())
    }

    fn holds_workspace(&self, path: &RelPath) -> bool {
        self.workspaces.iter().any(|it| it.within(path))
    }

    fn unsaved(&self, path: &RelPath) -> OrDoubt<Option<Node>> {
        let now = self.history.files().node(path)?;
        // The directories on the way to a store are made by RewindFS itself.
        if self.snapshots.was_absent(path) && !self.snapshots.has_any_below(path) {
            return Ok(now.filter(|_| self.holds_workspace(path)));
        }
        // The size limit or a `never` pattern may have kept a name in a directory from being saved.
        let listed = self.snapshots.0.get(&path.parent());
        match (listed.filter(|(dir, _)| dir.names.is_some()), now) {
            (Some(_), None) => failure("it is gone, and was not saved"),
            (_, now)
                if !now.as_ref().is_some_and(|now| now.meta.is_dir())
                    && self.snapshots.has_any_below(path) =>
            {
                failure("its directory is gone, and was not saved")
            }
            (Some((_, taken)), Some(now)) if !now.meta.is_dir() && now.meta.ctime > *taken => {
                failure("it has changed, and was not saved")
            }
            (_, now) => Ok(now),
        }
    }
}

impl Tree for OutsideTree<'_> {
    fn node(&self, path: &RelPath) -> OrDoubt<Option<Node>> {
        let Some(saved) = self.snapshots.get(path) else {
            return self.unsaved(path);
        };
        let now = || self.history.files().node(path);
        if !is_dir(saved) && self.holds_workspace(path) && now()?.is_some() {
            return failure(format!("/{path} holds a workspace or its store"));
        }
        match saved.meta {
            Some(meta) if saved.lacks_bytes() => match now()? {
                Some(now) if (now.meta.ino, now.meta.ctime) == (meta.ino, meta.ctime) => {
                    Ok(Some(now))
                }
                _ => failure("it was not saved, being too large or unreadable"),
            },
            meta => Ok(meta.map(|meta| Node::new(path.clone(), Instant::default(), meta))),
        }
    }

    fn names(&self, dir: &Node) -> OrDoubt<Names> {
        let mut names = self.touched(dir)?.unwrap_or_default();
        if self.snapshot_of(dir).is_none() {
            names.extend(self.history.files().names(dir)?);
        }
        Ok(names)
    }

    fn extras(&self, node: &Node) -> OrDoubt<Extras> {
        let Some(saved) = self.snapshot_of(node) else {
            return self.history.files().extras(node);
        };
        let (xattrs, link) = (saved.xattrs.clone(), saved.link.clone());
        Ok(Extras { xattrs, link })
    }

    fn recipe(&self, file: &Node) -> OrDoubt<Recipe> {
        Ok(match self.snapshot_of(file) {
            Some(whole) => Recipe::of_saved(file.meta.size, whole.saved.as_ref())?,
            None => Recipe::of_live(file),
        })
    }

    fn storage(&self) -> &dyn Storage {
        self.history
    }

    fn listing_doubt(&self, dir: &Node) -> Result<Option<Doubt>> {
        let unlisted = self.snapshot_of(dir).filter(|saved| saved.names.is_none());
        let cause = "it had too many files to list, and only some were saved";
        Ok(unlisted.map(|_| Doubt::Failed(cause.into())))
    }
}

impl VersionSource for OutsideTree<'_> {
    fn tree(&self, _: Instant) -> Box<dyn Tree + '_> {
        Box::new(*self)
    }

    /// Nothing outside is followed through a rename.
    fn home(&self, want: &Node, likely: Option<&Node>) -> OrDoubt<Option<Node>> {
        let is_it = |live: &&Node| {
            (want.meta.is_dir() && live.meta.is_dir())
                || (want.meta.is_file() && live.meta.same_inode(&want.meta))
        };
        Ok(likely.filter(is_it).cloned())
    }

    fn touched(&self, dir: &Node) -> OrDoubt<Option<Names>> {
        let depth = dir.path.names().count();
        let below = self.snapshots.below(&dir.path);
        let mut names: Names = below
            .filter_map(|it| Some(it.path.names().nth(depth)?.into()))
            .collect();
        if let Some(listed) = self.snapshot_of(dir).and_then(|saved| saved.names.clone()) {
            names.extend(listed.into_iter().map(OsString::from_vec));
            names.extend(self.history.files().names(dir)?);
        }
        Ok(Some(names))
    }
}

impl TimeRule for OutsideTree<'_> {
    fn of_file(&self, file: RestoredFile<'_>, _: Times) -> Result<Mtime> {
        let old = file.want.meta.mtime;
        Ok(if !file.is_restored {
            Mtime::Leave
        } else if file.is_rewritten && !is_named_as_output(file.path) {
            // Something may have been built from the version that it replaces.
            Mtime::Fresh(old)
        } else {
            Mtime::Exactly(old)
        })
    }
}

/// Applies a plan from `Snapshots::plan`. The caller has saved what it replaces, and plans again to verify.
pub fn apply(history: &History, mut plan: Plan) -> Result<RestoreOutcome> {
    let mut writer = Direct::new(&RootDir::open("/".as_ref()).context("cannot open /")?);
    let mut applier = Applier::new(&mut writer, None, &|_, _| ())?;
    applier.apply(history, &plan)?;
    // Lifted modes go back, unless the plan has set another.
    for action in &plan.actions {
        if let ActionKind::Settle(_, Some(now)) = &action.kind {
            plan.owned.insert(now.0.ino);
        }
    }
    applier.finish(&plan)?;
    Ok(RestoreOutcome {
        left: applier.failures().chain(plan.left).collect(),
        changed: plan.summary,
        ..RestoreOutcome::default()
    })
}
