//! Where a path of the fork is in the checkout, given the renames on both sides.

use super::displaced::{is_displaced, new_place};
use super::draft::{DraftEntry, MergeDraft};
use crate::error::Result;
use crate::store::{Instant, Seq};
use crate::sys::RelPath;
use crate::tree::{NOW, OrDoubt, Split, failure};

/// Deeper than any path, unless each side has moved a directory into the other's.
const DEEPEST: usize = 512;

impl MergeDraft<'_> {
    /// Where the thing that the fork had at `path` at the base is in the checkout, or would be.
    ///
    /// A name that is still in use means itself. After `mv a a.orig; cp a.orig a`, the work belongs in `a`.
    pub fn locate(&self, path: &RelPath) -> Result<RelPath> {
        if path.is_root() {
            return Ok(self.sides.top.clone());
        } else if let Some(known) = self.located.borrow().get(path) {
            return Ok(known.clone());
        }
        let usual = self.locate(&path.parent())?.join(path.name());
        let may_have_moved =
            (self.live(&usual)).is_none_or(|it| it.is_file() && self.follows_displaced);
        let moved = may_have_moved.then(|| self.follow(path, &usual));
        let is_here = |now: &RelPath| {
            now.within(self.sides.top) && !now.in_git_dir() && self.live(now).is_some()
        };
        let found = moved
            .transpose()?
            .flatten()
            .filter(is_here)
            .unwrap_or(usual);
        self.located
            .borrow_mut()
            .insert(path.clone(), found.clone());
        Ok(found)
    }

    /// Follows it through the checkout's renames, from when the checkout got it.
    fn follow(&self, path: &RelPath, usual: &RelPath) -> Result<Option<RelPath>> {
        let (sides, renames) = (self.sides, self.sides.ours.renames());
        let (mut since, mut is_dir) = (None, false);
        for (number, base) in sides.bases.iter().enumerate().rev() {
            let then = sides.their_top_at(base.theirs)?.join(path.as_path());
            match sides.theirs.node(&then, base.theirs) {
                Ok(None) => break,
                Ok(Some(node)) if since.is_none() => is_dir = node.is_dir(),
                _ => {}
            }
            since = Some((number == 0, base.ours));
        }
        let Some((is_original, at @ Instant { seq, .. })) = since else {
            return Ok(None);
        };
        let then = match is_original {
            true => (renames.directory_origin(sides.top, seq)?).join(path.as_path()),
            false => (renames.directory_origin(&usual.parent(), seq)?).join(path.name()),
        };
        if let Ok(Some(now)) = sides.ours.node(usual, NOW).split()? {
            let file = sides.ours.node(&then, at).split()?.ok().flatten();
            let file = file.filter(|file| is_displaced(sides.ours, file, &now));
            return file.map_or(Ok(None), |file| new_place(sides.ours, &file, Seq::END));
        }
        if is_dir {
            return sides.ours.last_name_of(&then, seq).map(Some);
        }
        let home = renames.home_of(&then, seq)?;
        // Its directory may have been renamed, removed and restored.
        let is_lost = home.parent() == then.parent() && self.live(&home.parent()).is_none();
        Ok(Some(if is_lost {
            usual.parent().join(home.name())
        } else {
            home
        }))
    }

    /// The live path that corresponds to a new name of the fork, before the draft moves anything.
    pub fn counterpart(&self, named: &RelPath) -> Result<RelPath> {
        let dir = match self.name_before(&named.parent()) {
            Some(before) => self.locate(&before)?,
            None => self.counterpart(&named.parent())?,
        };
        Ok(dir.join(named.name()))
    }

    fn place_of_name(&self, named: &RelPath, depth: usize) -> OrDoubt<RelPath> {
        let dir = match self.name_before(&named.parent()) {
            Some(before) => self.place_of_live(&self.locate(&before)?, depth + 1)?,
            None => self.place_of_name(&named.parent(), depth + 1)?,
        };
        Ok(dir.join(named.name()))
    }

    pub fn place_of_live(&self, live: &RelPath, depth: usize) -> OrDoubt<RelPath> {
        match self.entry_at(live).and_then(|entry| entry.named.as_ref()) {
            _ if live == self.sides.top || live.is_root() => Ok(live.clone()),
            _ if depth > DEEPEST => failure("each side has moved a directory into the other's"),
            Some(named) => self.place_of_name(named, depth + 1),
            None => Ok(self
                .place_of_live(&live.parent(), depth + 1)?
                .join(live.name())),
        }
    }

    /// Where an entry is once the merge is done.
    pub fn place(&self, entry: &DraftEntry<'_>) -> OrDoubt<RelPath> {
        match (&entry.named, &entry.live) {
            (Some(named), _) => self.place_of_name(named, 0),
            (None, live) => self.place_of_live(live.as_ref().unwrap_or(self.sides.top), 0),
        }
    }
}
