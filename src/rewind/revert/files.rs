//! Takes back what a step did to one file, merging it with later work.

use std::cell::OnceCell;
use std::collections::BTreeSet;

use super::later::LaterVersions;
use super::{Conflict, DraftFile, RevertDraft};
use crate::changes::{Difference, PathChange};
use crate::error::Result;
use crate::history::text::{self, HunkId};
use crate::lines::Lines;
use crate::rewind::merge::{
    ConflictChoice, FileVersion, OnConflict, merge_following, same_contents,
};
use crate::store::{Instant, Op, Seq, StepId};
use crate::sys::RelPath;
use crate::tree::{Node, OrDoubt, failure};

impl<'a> RevertDraft<'a> {
    fn version(&self, node: Option<&Node>) -> Option<FileVersion<'a>> {
        FileVersion::of(self.history, node)
    }

    fn live_version(&self, path: &RelPath) -> OrDoubt<Option<FileVersion<'a>>> {
        let now = self.history.node(path, self.present)?;
        Ok(self.version(now.as_ref()))
    }

    /// Where `path`, as of `at`, belongs once the draft has moved its directories.
    pub(super) fn place(&self, path: &RelPath, at: Instant) -> OrDoubt<RelPath> {
        self.history.renames().place_after(path, at, &self.moves)
    }

    /// What the draft calls the file that was at `path` just after `seq`.
    pub(super) fn key(&self, path: &RelPath, seq: Seq) -> Result<RelPath> {
        let (renames, mut known) = (self.history.renames(), None);
        if !self.revived.contains_key(path)
            && let (home, has_kept_name) = renames.way_of(path, seq)?
            && (has_kept_name || self.revived.is_empty())
        {
            return Ok(home);
        }
        let live = renames.whereabouts(path, seq, |change, seq| {
            let revivals = self.revived.get(&change.path);
            known = revivals.and_then(|all| all.iter().find(|(during, _)| during.contains(&seq)));
            known.is_some()
        })?;
        Ok(known.map_or(live, |(_, key)| key.clone()))
    }

    /// The key for a deleted file: that of what has its name in the draft, or else a vacant one. A file
    /// that had the name for a while and has moved on is no concern of it.
    pub(super) fn key_of_deleted(
        &self,
        path: &RelPath,
        at: Instant,
        step: StepId,
    ) -> OrDoubt<RelPath> {
        let name = self.history.renames().place_now(path, at.seq)?;
        let place = self.place(path, at)?;
        let is_at_place = |key: &RelPath| {
            self.files
                .get(key)
                .map_or(*key == name, |item| item.place == place)
        };
        let found = [self.key(path, at.seq)?, name.clone()]
            .into_iter()
            .find(is_at_place);
        // Nothing can lie below the name of a file.
        Ok(found.unwrap_or_else(|| name.join(step.to_string())))
    }

    /// The later step, if one is kept, by whose doing the file at the new name of a rename is another file.
    pub(super) fn replacer(
        &self,
        old: &Node,
        rename: &PathChange,
        at: Instant,
        key: &RelPath,
    ) -> OrDoubt<Option<StepId>> {
        let history = self.history;
        let replacers = history.renames().replacers(&rename.path, at.seq)?;
        let Some(&replacer) = replacers.iter().find(|it| !self.rejected.contains(it)) else {
            return Ok(None);
        };
        let now = match self.files.get(key) {
            Some(item) => item.version.clone(),
            None => self.live_version(key)?,
        };
        // Whatever has the name in a directory that moved goes back with that directory.
        let moved_along = history.renames().place_now(&old.path, old.at.seq)?
            == history.renames().place_now(&rename.path, at.seq)?;
        let is_harmless = moved_along
            || now.is_none()
            || same_contents(now.as_ref(), self.version(rename.after.as_ref()).as_ref())?;
        Ok((!is_harmless).then_some(replacer))
    }

    /// Takes back a rename whose file `replacer` has replaced since, which is a conflict.
    fn take_back_replaced(
        &mut self,
        [step, replacer]: [StepId; 2],
        ended: Instant,
        old: &Node,
        key: &RelPath,
    ) -> OrDoubt<()> {
        let path = &old.path;
        let reason =
            format!("the step renamed {path} to it, and {replacer} has put another file there");
        self.conflict(key, step, reason, ConflictChoice::Side);
        if self.choices.at(key, None) != OnConflict::Theirs {
            return Ok(());
        }
        self.take_back(step, ended, &PathChange::deleted(old.clone()), None)
    }

    pub(super) fn take_back(
        &mut self,
        step: StepId,
        ended: Instant,
        change: &PathChange,
        hunks: Option<&BTreeSet<HunkId>>,
    ) -> OrDoubt<()> {
        if let Difference::Unknown(doubt) = &change.difference {
            return Err(doubt.clone().into());
        }
        if change.is_dir() {
            return self.take_back_dir(change, ended);
        }
        let at = change.after.as_ref().map_or(ended, |after| after.at);
        let key = match change.after {
            Some(_) => self.key(&change.path, at.seq)?,
            None => self.key_of_deleted(&change.path, at, step)?,
        };
        let renamed = change
            .before
            .as_ref()
            .filter(|old| old.path != change.path && hunks.is_none());
        if let Some(old) = renamed
            && let Some(replacer) = self.replacer(old, change, at, &key)?
        {
            return self.take_back_replaced([step, replacer], ended, old, &key);
        }
        if let (Some(before), None) = (&change.before, &change.after) {
            let revivals = self.revived.entry(change.path.clone()).or_default();
            revivals.push((before.at.seq..=at.seq, key.clone()));
        }
        let [mut before, after] =
            [&change.before, &change.after].map(|node| self.version(node.as_ref()));
        if let Some((chosen, after)) = hunks.zip(after.as_ref()) {
            before = Some(without_hunks(before.as_ref(), after, chosen)?);
        }
        let mut file = match self.files.remove(&key) {
            Some(file) => file,
            None => {
                let version = self.live_version(&key)?;
                DraftFile {
                    place: match (&version, &after) {
                        (None, None) => self.place(&change.path, at)?,
                        _ => key.clone(),
                    },
                    is_there_now: version.is_some(),
                    version,
                    is_changed: false,
                    step,
                }
            }
        };
        // If somebody has renamed it since, their name stays.
        if let Some(old) = renamed
            && file.place == self.place(&change.path, at)?
        {
            (file.place, file.is_changed) = (self.place(&old.path, ended)?, true);
        }
        let shown = if file.is_there_now {
            key.clone()
        } else {
            file.place.clone()
        };
        let mut sides = [after, file.version.clone(), before];
        self.files.insert(key.clone(), file);
        if hunks.is_none() && self.is_edited_stranger(&sides)? {
            sides[0] = None;
        }
        self.merge_file(step, at, [&key, &shown], &sides)
    }

    /// Whether the step moved an unrelated file over this one, and that has been edited since. Those
    /// edits are about the other file, however well they would fit.
    fn is_edited_stranger(&self, sides: &[Option<FileVersion<'a>>; 3]) -> OrDoubt<bool> {
        let [Some(after), Some(now), Some(before)] = sides else {
            return Ok(false);
        };
        let (meta, was) = (&after.node.meta, &before.node);
        let during = (was.at.seq, after.node.at.seq.plus(1));
        if meta.same_inode(&was.meta)
            || was.path != after.node.path
            || (self.history.index).has_change(meta.ino, during, |_, it| it.op == Op::Born)?
            || same_contents(Some(after), Some(now))?
        {
            return Ok(false);
        }
        let Some((old, new)) = before.text()?.zip(after.text()?) else {
            return Ok(false);
        };
        let removed: usize = text::hunks(&old, &new)
            .iter()
            .map(|it| it.count(b'-'))
            .sum();
        Ok(2 * removed > Lines::of(&old).len())
    }

    /// Takes the change from the last of `sides` to the first, which ended at `at`, out of the draft's
    /// file `key`. A conflict has the name `shown`.
    fn merge_file(
        &mut self,
        step: StepId,
        at: Instant,
        [key, shown]: [&RelPath; 2],
        sides: &[Option<FileVersion<'a>>; 3],
    ) -> OrDoubt<()> {
        let (history, during, known) = (self.history, [at, self.present], OnceCell::new());
        let later = || -> Result<&LaterVersions> {
            match known.get() {
                Some(known) => Ok(known),
                None => (self.walks.later(history, key, during, &self.rejected))
                    .map(|it| known.get_or_init(|| it)),
            }
        };
        let (sides, label) = (
            sides.each_ref().map(Option::as_ref),
            format!("before {step}"),
        );
        let between = || Ok(later()?.texts());
        let merged = merge_following(
            sides,
            &between,
            &|overlap| self.choices.at(shown, overlap),
            &label,
            shown.in_git_dir(),
        )?;
        if let Some((version, file)) = merged.replacement.zip(self.files.get_mut(key)) {
            (file.version, file.is_changed) = (version, true);
        }
        if let Some((reason, choice)) = merged.conflict {
            self.conflicts.push(Conflict {
                later: later()?.steps(history, &merged.overlaps, &self.rejected)?,
                overlaps: merged.overlaps,
                ..Conflict::new(shown.clone(), step, reason, choice)
            });
        }
        Ok(())
    }
}

/// `after`, with the `chosen` hunks of the change from `before` taken back.
fn without_hunks<'a>(
    before: Option<&FileVersion<'a>>,
    after: &FileVersion<'a>,
    chosen: &BTreeSet<HunkId>,
) -> OrDoubt<FileVersion<'a>> {
    let old = before.map_or(Ok(Some(Vec::new())), FileVersion::text)?;
    let (old, new) = old.zip(after.text()?).unwrap_or_default();
    let mut hunks = text::hunks(&old, &new);
    hunks.retain(|hunk| chosen.contains(&hunk.id()));
    if hunks.len() < chosen.len() {
        return failure("a hunk that was picked has changed since it was shown");
    }
    Ok(after.edited(text::without(&new, hunks.iter()), after.perm()))
}
