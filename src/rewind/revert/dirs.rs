//! Takes back what a step did to directories, and turns the draft into targets.

use std::collections::{BTreeMap, BTreeSet};

use super::{Cure, FileVersion, RevertDraft};
use crate::changes::{Difference, PathChange};
use crate::error::Result;
use crate::history::{OrDoubt, Split};
use crate::rewind::{Target, Want};
use crate::store::Instant;
use crate::sys::RelPath;

impl RevertDraft<'_> {
    pub(super) fn take_back_dir(&mut self, change: &PathChange, ended: Instant) -> OrDoubt<()> {
        let history = self.history;
        let live = change
            .after
            .as_ref()
            .map(|after| history.home_of_dir(after))
            .transpose()?
            .flatten();
        let home = live
            .as_ref()
            .map(|live| self.moves.get(live).unwrap_or(live));
        let home = home
            .or(change.after.as_ref().map(|after| &after.path))
            .cloned();
        if let Some((before, after)) = change.before.as_ref().zip(change.after.as_ref())
            && history.mismatch(before, after)?.is_some()
        {
            self.altered.extend(live.clone());
        }
        match (&change.before, home) {
            (Some(before), Some(home)) if change.difference == Difference::Attributes => {
                _ = self.dirs.insert(home, Some(before.clone()))
            }
            (before, home) => {
                self.dirs.extend(home.map(|home| (home, None)));
                if let Some(before) = before {
                    let place = history.place_after(&before.path, ended, &self.moves)?;
                    self.new_moves
                        .extend(live.map(|live| (live, place.clone())));
                    self.dirs.insert(place, Some(before.clone()));
                }
            }
        }
        Ok(())
    }

    /// Whether the draft leaves nothing in the live directory `dir`.
    pub(super) fn is_emptied(&self, dir: &RelPath) -> OrDoubt<bool> {
        for path in self
            .history
            .live_names(dir)?
            .into_iter()
            .map(|name| dir.join(name))
        {
            let leaves = self
                .files
                .get(&path)
                .is_some_and(|item| item.version.is_none() || item.place != path);
            if !(leaves
                || matches!(self.dirs.get(&path), Some(None))
                    && self
                        .history
                        .live_meta(&path)?
                        .is_some_and(|meta| meta.is_dir())
                    && self.is_emptied(&path)?)
            {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub(super) fn targets(&mut self) -> Result<Vec<Target>> {
        let (history, present) = (self.history, self.present);
        let mut wants: BTreeMap<RelPath, Want> = BTreeMap::new();
        let mut taken = Vec::new();
        for (key, item) in self.files.iter().filter(|(_, item)| item.is_changed) {
            let Some(FileVersion { node, edit }) = item.version.clone() else {
                continue;
            };
            let is_free = |path: &RelPath| match history.live_meta(path).ok().flatten() {
                Some(meta) if meta.is_dir() => {
                    *path != item.place
                        || (matches!(self.dirs.get(path), Some(None))
                            && self.is_emptied(path).unwrap_or(false))
                }
                Some(_) => {
                    (path == key && *path == item.place)
                        || self
                            .files
                            .get(path)
                            .is_some_and(|other| other.version.is_none() || other.place != *path)
                }
                None => true,
            };
            let want = match edit {
                Some((bytes, perm)) => Want::Edited {
                    from: node.path,
                    at: node.at,
                    perm,
                    bytes,
                },
                None => Want::As {
                    from: node.path,
                    at: node.at,
                },
            };
            if !item.place.ancestors().all(|path| is_free(&path))
                || wants.insert(item.place.clone(), want).is_some()
            {
                taken.push((item.place.clone(), item.step));
            }
        }
        let needed: BTreeSet<RelPath> = wants
            .keys()
            .chain(
                self.dirs
                    .iter()
                    .filter(|(_, dir)| dir.is_some())
                    .map(|(path, _)| path),
            )
            .flat_map(|path| path.ancestors().skip(1))
            .collect();
        let altered: BTreeSet<&RelPath> = self
            .altered
            .iter()
            .filter_map(|live| self.moves.get(live))
            .collect();
        for (path, dir) in &self.dirs {
            let now = history.live_meta(path).split()?.ok().flatten();
            let is_file_that_stays = now.is_some_and(|now| !now.is_dir())
                && !self
                    .files
                    .get(path)
                    .is_some_and(|item| item.version.is_none() || item.place != *path);
            // The plan makes the directories that other targets need, like those that they come from.
            let is_implied = needed.contains(path)
                && !now.is_some_and(|now| now.is_dir())
                && !altered.contains(path);
            match dir {
                Some(_) if is_file_that_stays || is_implied => {}
                Some(dir) => {
                    _ = wants.entry(path.clone()).or_insert(Want::As {
                        from: dir.path.clone(),
                        at: dir.at,
                    })
                }
                None if now.is_some_and(|now| now.is_dir())
                    && !needed.contains(path)
                    && self.is_emptied(path).unwrap_or(false) =>
                {
                    _ = wants
                        .entry(path.clone())
                        .or_insert(Want::Nothing { at: present })
                }
                None => {}
            }
        }
        for (key, _) in self.files.iter().filter(|(key, item)| {
            item.is_there_now
                && (item.version.is_none() || item.place != **key)
                && !needed.contains(*key)
        }) {
            wants
                .entry(key.clone())
                .or_insert(Want::Nothing { at: present });
        }
        // Whatever takes the place of a directory removes all in it.
        let is_dir_target = |path: &RelPath| matches!(self.dirs.get(path), Some(Some(_)));
        let outermost = wants.iter().filter(|(path, _)| {
            !path
                .ancestors()
                .skip(1)
                .any(|above| wants.contains_key(&above) && !is_dir_target(&above))
        });
        let targets = outermost
            .map(|(path, want)| Target {
                path: path.clone(),
                want: want.clone(),
                deep: !is_dir_target(path),
            })
            .collect();
        taken.into_iter().for_each(|(path, step)| {
            self.conflict(
                &path,
                step,
                "something else has taken its place",
                Cure::Nothing,
            )
        });
        Ok(targets)
    }
}
