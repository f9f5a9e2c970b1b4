//! Keeps a plan from reaching, through a hard link, a name that its goal does not cover.
//!
//! Such an inode is never changed. The names that the goal covers get a new one, which they share.

use std::collections::BTreeSet;
use std::collections::btree_map::Entry;
use std::ffi::OsString;

use super::{Planner, WantedFile};
use crate::error::Result;
use crate::history::Links;
use crate::rewind::plan::{Mtime, STASH, Verb};
use crate::sys::RelPath;
use crate::tree::{Doubt, Node, OrDoubt};

/// Whether a live inode may serve as a wanted one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reuse {
    Freely,
    /// It has the wanted bytes and attributes, and must keep its time.
    AsItIs,
    Not,
}

impl Planner<'_> {
    fn links(&self) -> Result<&Links> {
        if let Some(links) = self.links.get() {
            return Ok(links);
        }
        let targets = self.goal.targets.iter();
        let tops = targets.map(|target| (target.path.clone(), target.deep));
        let tops = tops.chain([(RelPath::root().join(STASH), true)]);
        let found = Links::find(self.sides.have, tops, |meta| meta.has_other_names())?;
        Ok(self.links.get_or_init(|| found))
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

    /// `is_new_here` says that `live` is not at `path` yet, or not to a build.
    pub(super) fn reuse(
        &mut self,
        file: &WantedFile<'_>,
        live: &Node,
        is_new_here: bool,
    ) -> OrDoubt<Reuse> {
        if !live.meta.has_other_names() && self.covers(live) {
            return Ok(Reuse::Freely);
        }
        let (path, want) = (file.path, file.node);
        let (old, new) = (&want.meta, &live.meta);
        let differs = want.permissions() != live.permissions()
            || (old.is_file() && old.size != new.size)
            || file.extras.xattrs != self.sides.have.extras(live)?.xattrs
            || !self
                .differences(&file.recipe, file.visit, live, 1)?
                .is_empty();
        let mtime = self.mtime(path, want, Some(live), is_new_here, false)?;
        let stays_the_same = !differs && [Mtime::Leave, Mtime::Exactly(new.mtime)].contains(&mtime);
        if stays_the_same || !self.has_names_beyond(live)? {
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
            names.retain(|name| !name.within(&RelPath::root().join(STASH)));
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
    pub(super) fn parted_names(&self, dir: &RelPath) -> BTreeSet<OsString> {
        let later = self.known.parted.range(dir.clone()..);
        later
            .take_while(|path| path.as_bytes().starts_with(dir.as_bytes()))
            .filter(|path| path.parent() == *dir)
            .map(|path| path.name().to_owned())
            .collect()
    }
}
