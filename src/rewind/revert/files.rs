//! Takes back what a step did to one file, merging it with later work.

use std::collections::BTreeSet;

use super::{Cure, FileVersion, Item, RevertDraft};
use crate::changes::{Difference, PathChange};
use crate::error::Result;
use crate::history::{Doubt, Node, OrDoubt, text};
use crate::rewind::merge::{OnConflict, merge};
use crate::store::{Instant, Seq, StepId};
use crate::sys::RelPath;
use crate::tree::Mismatch;

impl RevertDraft<'_> {
    pub(super) fn text(&self, version: &FileVersion) -> OrDoubt<Option<Vec<u8>>> {
        match &version.edit {
            Some((bytes, _)) => Ok(Some(bytes.clone())),
            None if version.node.meta.is_file() => self.history.text(Some(&version.node)),
            None => Ok(None),
        }
    }

    pub(super) fn same_contents(
        &self,
        one: Option<&FileVersion>,
        other: Option<&FileVersion>,
    ) -> OrDoubt<bool> {
        Ok(match (one, other) {
            (Some(one), Some(other)) if one.edit.is_some() || other.edit.is_some() => {
                self.text(one)? == self.text(other)?
            }
            (Some(one), Some(other)) => {
                self.history.mismatch(&one.node, &other.node)? != Some(Mismatch::Contents)
                    || self.history.stages_the_same(&one.node, &other.node)
            }
            (one, other) => one.is_none() && other.is_none(),
        })
    }

    /// What the draft calls the file that was at `path` just after `seq`.
    pub(super) fn key(&self, path: &RelPath, seq: Seq) -> Result<RelPath> {
        let mut known = None;
        let live = self.history.whereabouts(path, seq, |change, seq| {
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
        let (name, place) = (
            self.history.place_now(path, at.seq)?,
            self.history.place_after(path, at, &self.moves)?,
        );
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
        let replacers = history.replacers(&rename.path, at.seq)?;
        let Some(replacer) = replacers
            .into_iter()
            .find(|step| !self.rejected.contains(step))
        else {
            return Ok(None);
        };
        let now = match self.files.get(key) {
            Some(item) => item.version.clone(),
            None => FileVersion::of(
                history
                    .node(key, self.present)?
                    .filter(|node| !node.meta.is_dir())
                    .as_ref(),
            ),
        };
        // Whatever has the name in a directory that moved goes back with that directory.
        let moved_along =
            history.place_now(&old.path, old.at.seq)? == history.place_now(&rename.path, at.seq)?;
        let is_harmless = moved_along
            || now.is_none()
            || self.same_contents(
                now.as_ref(),
                FileVersion::of(rename.after.as_ref()).as_ref(),
            )?;
        Ok((!is_harmless).then_some(replacer))
    }

    pub(super) fn take_back(
        &mut self,
        step: StepId,
        ended: Instant,
        change: &PathChange,
        hunks: Option<&BTreeSet<usize>>,
    ) -> OrDoubt<()> {
        let history = self.history;
        if let Difference::Unknown(doubt) = &change.difference {
            return Err(doubt.clone().into());
        }
        let at = change.after.as_ref().map_or(ended, |after| after.at);
        if change.is_dir() {
            return self.take_back_dir(change, ended);
        }
        let key = match change.after {
            Some(_) => self.key(&change.path, at.seq)?,
            None => self.key_of_deleted(&change.path, at, step)?,
        };
        if let Some(old) = change
            .before
            .as_ref()
            .filter(|old| old.path != change.path && hunks.is_none())
            && let Some(replacer) = self.replacer(old, change, at, &key)?
        {
            let reason = format!(
                "the step renamed {} to it, and {replacer} has put another file there",
                old.path
            );
            self.conflict(&key, step, reason, Cure::Side);
            if self.on_conflict != OnConflict::Theirs {
                return Ok(());
            }
            let (path, before) = (old.path.clone(), Some(old.clone()));
            let deletion = PathChange {
                path,
                difference: Difference::Deleted,
                before,
                after: None,
            };
            return self.take_back(step, ended, &deletion, None);
        }
        if let (Some(before), None) = (&change.before, &change.after) {
            self.revived
                .entry(change.path.clone())
                .or_default()
                .push((before.at.seq..=at.seq, key.clone()));
        }
        let mut item = match self.files.remove(&key) {
            Some(item) => item,
            None => {
                let now = history
                    .node(&key, self.present)?
                    .filter(|node| !node.meta.is_dir());
                Item {
                    place: match (&now, &change.after) {
                        (None, None) => history.place_after(&change.path, at, &self.moves)?,
                        _ => key.clone(),
                    },
                    is_there_now: now.is_some(),
                    version: FileVersion::of(now.as_ref()),
                    is_changed: false,
                    step,
                }
            }
        };
        let (mut before, after) = (
            FileVersion::of(change.before.as_ref()),
            FileVersion::of(change.after.as_ref()),
        );
        if let (Some(chosen), Some(after)) = (hunks, &after) {
            let all = history
                .hunks(change.before.as_ref(), Some(&after.node))?
                .ok_or(Doubt::Changing)?;
            let bytes = text::without(
                &self.text(after)?.unwrap_or_default(),
                chosen.iter().filter_map(|&number| all.get(number)),
            );
            before = Some(FileVersion {
                node: after.node.clone(),
                edit: Some((bytes, after.perm())),
            });
        } else if let (Difference::Renamed { .. }, Some(old)) = (&change.difference, &change.before)
            // If somebody has renamed it since, their name stays.
            && item.place == history.place_after(&change.path, at, &self.moves)?
        {
            (item.place, item.is_changed) =
                (history.place_after(&old.path, ended, &self.moves)?, true);
        }
        let shown = if item.is_there_now {
            key.clone()
        } else {
            item.place.clone()
        };
        let merged = self.merge(&shown, step, &mut item, before, after);
        self.files.insert(key, item);
        merged
    }

    pub(super) fn merge(
        &mut self,
        path: &RelPath,
        step: StepId,
        item: &mut Item,
        before: Option<FileVersion>,
        after: Option<FileVersion>,
    ) -> OrDoubt<()> {
        let now = item.version.clone();
        let same_mode =
            now.as_ref().map(FileVersion::perm) == after.as_ref().map(FileVersion::perm);
        let only_attributes = self.same_contents(before.as_ref(), after.as_ref())?;
        if only_attributes
            && before
                .as_ref()
                .zip(after.as_ref())
                .is_none_or(|(old, new)| {
                    matches!(self.history.mismatch(&old.node, &new.node), Ok(None))
                })
        {
            return Ok(());
        }
        let untouched = self.same_contents(now.as_ref(), after.as_ref())?;
        if untouched && same_mode {
            (item.version, item.is_changed) = (before, true);
            return Ok(());
        }
        if !only_attributes && self.same_contents(now.as_ref(), before.as_ref())?
            || (only_attributes && now.is_none())
        {
            return Ok(());
        }
        let (reason, cure) = match (&before, &after, &now) {
            _ if path.in_git_dir() => ("git has changed it since", Cure::Nothing),
            (Some(old), Some(new), Some(now)) => {
                match (self.text(old)?, self.text(new)?, self.text(now)?) {
                    (Some(theirs), Some(base), Some(ours)) => {
                        let (bytes, lines) = merge(
                            &base,
                            &ours,
                            &theirs,
                            self.on_conflict,
                            &format!("before {step}"),
                        );
                        (item.version, item.is_changed) = (
                            Some(FileVersion {
                                node: now.node.clone(),
                                edit: Some((
                                    bytes,
                                    if same_mode { old.perm() } else { now.perm() },
                                )),
                            }),
                            true,
                        );
                        if !lines.is_empty() {
                            let lines: Vec<String> = lines.iter().map(usize::to_string).collect();
                            self.conflict(
                                path,
                                step,
                                format!("later changes overlap at line {}", lines.join(", ")),
                                Cure::SideOrMarkers,
                            );
                        }
                        return Ok(());
                    }
                    _ => (
                        "it is binary or too large to merge, and has changed since",
                        Cure::Side,
                    ),
                }
            }
            (None, ..) => ("the step created it, and it has changed since", Cure::Side),
            (_, None, _) => (
                "the step deleted it, and another file has taken its name",
                Cure::Side,
            ),
            (.., None) => ("it has been deleted since", Cure::Side),
        };
        self.conflict(path, step, reason, cure);
        if self.on_conflict == OnConflict::Theirs {
            (item.version, item.is_changed) = (before, true);
        }
        Ok(())
    }
}
