//! Keeps a plan from reaching, through a hard link, a name that its goal does not cover.
//!
//! Such an inode is never changed. The names that the goal covers get a new one, which they share.

use std::collections::BTreeSet;
use std::collections::btree_map::Entry;

use super::{Planner, WantedFile};
use crate::error::Result;
use crate::history::Links;
use crate::rewind::plan::{Mtime, Verb, stash_dir};
use crate::sys::xattr::Xattrs;
use crate::sys::{Meta, RelPath};
use crate::tree::{Doubt, Extras, Names, Node, OrDoubt, Recipe};

/// Whether a live inode may serve as a wanted one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reuse {
    Freely,
    /// It has the wanted bytes and attributes, and must keep its time.
    AsItIs,
    Not,
}

/// Tells apart the versions that one goal wants of a file.
#[derive(PartialEq)]
pub enum Version {
    /// Its mtime, its size, its mode and owners, and its xattrs.
    Recorded(i128, u64, (u32, u32, u32), Xattrs),
    Edited(u32, Vec<u8>),
}

impl Version {
    /// Of a file that is in no wanted tree.
    pub fn of_new(model: &Meta, bytes: &Recipe) -> Self {
        match bytes.base {
            Some(_) => Self::Recorded(model.mtime, bytes.size, (model.mode, 0, 0), Xattrs::new()),
            None => Self::Edited(model.perm(), bytes.literal().to_vec()),
        }
    }

    pub fn of(want: &Node, extras: &Extras) -> Self {
        let Meta { mtime, size, .. } = want.meta;
        Self::Recorded(mtime, size, want.permissions(), extras.xattrs.clone())
    }
}

/// The covered files that may have been changed through a name beyond the goal.
pub struct ChangedLinks {
    /// Their live paths, with the directories above them.
    paths: BTreeSet<RelPath>,
    /// A directory whose mode kept the search out.
    shut: Option<RelPath>,
}

impl Planner<'_> {
    /// The live paths that the goal covers, and whether each is deep.
    fn tops(&self) -> impl Iterator<Item = (RelPath, bool)> {
        let targets = self.goal.targets.iter();
        let tops = targets.map(|target| (target.path.clone(), target.deep));
        tops.chain([(stash_dir(), true)])
    }

    fn links(&self) -> Result<&Links> {
        if let Some(links) = self.links.get() {
            return Ok(links);
        }
        let found = Links::find(self.sides.have, self.tops(), Meta::has_other_names)?;
        Ok(self.links.get_or_init(|| found))
    }

    fn changed_links(&self) -> Result<&ChangedLinks> {
        if let Some(changed) = self.changed_links.get() {
            return Ok(changed);
        }
        // With no name beyond the goal, each record leads the plan to its file.
        let is_whole = self.scope.has_all_of(&RelPath::root()) && !self.goal.keep_git;
        let links = match self.sides.wanted.history().filter(|_| !is_whole) {
            Some(history) => {
                Links::changed_since(history, self.goal.earliest(), self.tops(), |_| true)?
            }
            None => Links::default(),
        };
        Ok(self.changed_links.get_or_init(|| ChangedLinks {
            paths: links.all().flat_map(RelPath::ancestors).collect(),
            shut: links.shut,
        }))
    }

    /// Whether a change to the inode would show under a name that the goal does not cover.
    pub(super) fn has_names_beyond(&self, live: &Node) -> OrDoubt<bool> {
        if !live.meta.has_other_names() {
            return Ok(!self.covers(live));
        }
        let links = self.links()?;
        let covered = links
            .of(live.meta.ino)
            .filter(|&path| self.covers(&Node::live(path.clone(), live.meta)));
        match &links.shut {
            _ if covered.count() >= live.meta.nlink as usize => Ok(false),
            // A rewind opens it up and looks again.
            Some(shut) => Err(Doubt::Unreadable(shut.clone()).into()),
            None => Ok(true),
        }
    }

    /// A name of the inode that the goal covers.
    pub(super) fn covered_name(&self, live: &Node) -> Result<Option<RelPath>> {
        let mut names = self.links()?.of(live.meta.ino);
        let is_covered = |path: &&RelPath| self.covers(&Node::live((*path).clone(), live.meta));
        Ok(names.find(is_covered).cloned())
    }

    /// Whether the goal may want `live` under several names.
    pub(super) fn is_linked(&self, live: &Node) -> bool {
        live.meta.has_other_names() || self.found.linked.contains(&live.meta.ino)
    }

    /// Notes that `live` is wanted as `version`. Returns whether it is also wanted as another, and so must not change.
    pub(super) fn is_contested(&mut self, live: &Node, version: Version) -> bool {
        let ino = live.meta.ino;
        match self.uses.get(&ino) {
            Some(first) if *first != version => _ = self.found.contested.insert(ino),
            Some(_) => {}
            None => _ = self.uses.insert(ino, version),
        }
        self.found.contested.contains(&ino)
    }

    /// `is_new_here` says that `live` is not at `path` yet, or not to a build.
    pub(super) fn reuse(
        &mut self,
        file: &WantedFile<'_>,
        live: &Node,
        is_new_here: bool,
    ) -> OrDoubt<Reuse> {
        let (path, want) = (file.path, file.node);
        if want.meta.has_other_names() && !live.meta.has_other_names() {
            self.found.linked.insert(live.meta.ino);
        }
        // Each target has its own instant, and a file may have had one name at one and another at the next.
        let is_contested = (self.is_linked(live) || self.goal.targets.len() > 1)
            && self.is_contested(live, Version::of(want, &file.extras));
        if !is_contested && !live.meta.has_other_names() && self.covers(live) {
            return Ok(Reuse::Freely);
        }
        let (old, new) = (&want.meta, &live.meta);
        let differs = want.permissions() != live.permissions()
            || (old.is_file() && old.size != new.size)
            || file.extras.xattrs != self.sides.have.extras(live)?.xattrs
            || !self
                .differences(&file.recipe, file.visit, live, 1)?
                .is_empty();
        let mtime = self.mtime(path, want, Some(live), is_new_here, false)?;
        let stays_the_same = !differs && [Mtime::Leave, Mtime::Exactly(new.mtime)].contains(&mtime);
        if stays_the_same || !(is_contested || self.has_names_beyond(live)?) {
            return Ok(Reuse::Freely);
        }
        // A link is worth more than a fresh time that no build is waiting for.
        let needs_time =
            matches!(mtime, Mtime::Fresh(_)) && self.sides.times.was_built_since(path, want)?;
        if !differs && !needs_time {
            return Ok(Reuse::AsItIs);
        }
        self.part(live)?;
        Ok(Reuse::Not)
    }

    /// Call when the plan changes `live` in place, as `path`.
    pub(super) fn note_shared(&mut self, path: &RelPath, live: &Node, verb: Verb) {
        if live.meta.has_other_names() || live.path != *path {
            self.shared.push((live.clone(), path.clone(), verb));
        }
    }

    /// A change to an inode shows under all of its names, so the summary has each.
    pub(super) fn list_other_names(&mut self) -> Result<()> {
        let claims = &self.known.claims;
        let after_moves = |name: &RelPath| {
            let mut moved = name.ancestors();
            let moved = moved.find_map(|top| name.rebased(&top, claims.get(&top)?));
            moved.unwrap_or_else(|| name.clone())
        };
        for (live, path, verb) in std::mem::take(&mut self.shared) {
            let mut names = vec![&live.path];
            if live.meta.has_other_names() {
                names.extend(self.links()?.of(live.meta.ino));
            }
            names.retain(|name| !name.within(&stash_dir()));
            for name in Vec::from_iter(names.into_iter().map(after_moves)) {
                if let Entry::Vacant(unlisted) = self.plan.summary.entry(name.clone()) {
                    unlisted.insert(verb.clone());
                    self.plan.other_names.push((name, path.clone()));
                }
            }
        }
        Ok(())
    }

    /// Has the next pass visit all names of `live` that the goal covers.
    pub(super) fn part(&mut self, live: &Node) -> Result<()> {
        let names = self.links()?.of(live.meta.ino);
        let parted = Vec::from_iter(names.flat_map(RelPath::ancestors));
        self.found.parted.extend(parted);
        Ok(())
    }

    /// The names in a live directory that lead to an inode which is to be replaced. They may have no record.
    pub(super) fn parted_names(&self, dir: &RelPath) -> Names {
        names_in(dir, &self.known.parted)
    }

    /// The same for an inode that has been changed under another name.
    pub(super) fn linked_names(&self, dir: &RelPath) -> Result<Names> {
        Ok(names_in(dir, &self.changed_links()?.paths))
    }

    /// Names the directory in which such a file may hide. A rewind opens it up and looks again.
    pub(super) fn note_unsearched(&mut self) {
        let shut = self.changed_links.get().and_then(|it| it.shut.as_ref());
        if let Some(dir) = shut.filter(|dir| !self.is_off_limits(dir, true)) {
            self.plan
                .left
                .insert(dir.clone(), Doubt::Unreadable(dir.clone()));
        }
    }
}

fn names_in(dir: &RelPath, paths: &BTreeSet<RelPath>) -> Names {
    paths
        .range(dir.clone()..)
        .take_while(|path| path.as_bytes().starts_with(dir.as_bytes()))
        .filter(|path| path.parent() == *dir)
        .map(|path| path.name().to_owned())
        .collect()
}
