//! Takes back what a step did to directories, and turns the draft into targets.

use std::collections::{BTreeMap, BTreeSet};

use super::RevertDraft;
use crate::changes::{Difference, PathChange};
use crate::rewind::goal::{Target, Want};
use crate::rewind::merge::{ConflictChoice, FileVersion};
use crate::store::Instant;
use crate::sys::{Meta, RelPath};
use crate::tree::OrDoubt;

impl RevertDraft<'_> {
    pub(super) fn take_back_dir(&mut self, change: &PathChange, ended: Instant) -> OrDoubt<()> {
        let history = self.history;
        let (mut live, mut home) = (None, None);
        if let Some(after) = &change.after {
            live = history.home_of_dir(after)?;
            let moved = live.as_ref().map(|it| self.moves.get(it).unwrap_or(it));
            home = Some(moved.unwrap_or(&after.path).clone());
        }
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
                    let place = self.place(&before.path, ended)?;
                    self.new_moves
                        .extend(live.map(|live| (live, place.clone())));
                    self.dirs.insert(place, Some(before.clone()));
                }
            }
        }
        Ok(())
    }

    /// Whether the draft takes the live file at `path` away.
    fn is_vacated(&self, path: &RelPath) -> bool {
        let file = self.files.get(path);
        file.is_some_and(|file| file.version.is_none() || file.place != *path)
    }

    fn live(&self, path: &RelPath) -> Option<Meta> {
        self.history.live_meta(path).ok().flatten()
    }

    /// Whether the draft removes the live directory `dir`, and leaves nothing in it.
    fn is_emptied(&self, dir: &RelPath) -> bool {
        let leaves = |path: RelPath| self.is_vacated(&path) || self.is_emptied(&path);
        matches!(self.dirs.get(dir), Some(None))
            && self.live(dir).is_some_and(|meta| meta.is_dir())
            && (self.history.live_names(dir))
                .is_ok_and(|names| names.iter().map(|name| dir.join(name)).all(leaves))
    }

    /// What is wanted where the draft's files go. A place that is taken is a conflict.
    fn wanted_files(&mut self) -> BTreeMap<RelPath, Want> {
        let (mut wants, mut taken) = (BTreeMap::new(), Vec::new());
        for (key, file) in self.files.iter().filter(|(_, file)| file.is_changed) {
            let Some(FileVersion { node, edit, .. }) = file.version.clone() else {
                continue;
            };
            let is_free = |path: RelPath| match self.live(&path) {
                Some(meta) if meta.is_dir() => path != file.place || self.is_emptied(&path),
                Some(_) => (path == *key && path == file.place) || self.is_vacated(&path),
                None => true,
            };
            let (from, at) = (node.path, node.at);
            let want = match edit {
                Some((bytes, perm)) => Want::Edited {
                    from,
                    at,
                    perm,
                    bytes,
                },
                None => Want::As { from, at },
            };
            if !file.place.ancestors().all(is_free)
                || wants.insert(file.place.clone(), want).is_some()
            {
                taken.push((file.place.clone(), file.step));
            }
        }
        for (path, step) in taken {
            let reason = "something else has taken its place";
            self.conflict(&path, step, reason, ConflictChoice::Nothing);
        }
        wants
    }

    /// The draft's directories into which a file comes from some other directory.
    fn unlike_their_models(&self, wants: &BTreeMap<RelPath, Want>) -> BTreeSet<RelPath> {
        let mut unlike = BTreeSet::new();
        for (place, want) in wants {
            let models = want.origin().into_iter().flat_map(|(from, _)| from.above());
            let models = models.chain(std::iter::repeat(RelPath::root()));
            for (dir, model) in place.above().zip(models) {
                if matches!(self.dirs.get(&dir), Some(Some(then)) if then.path != model)
                    && self.moves.get(&model) != Some(&dir)
                {
                    unlike.insert(dir);
                }
            }
        }
        unlike
    }

    pub(super) fn targets(&mut self) -> Vec<Target> {
        let (mut wants, nothing) = (self.wanted_files(), Want::Nothing { at: self.present });
        let is_dir_target = |path: &RelPath| matches!(self.dirs.get(path), Some(Some(_)));
        let places = wants
            .keys()
            .chain(self.dirs.keys().filter(|path| is_dir_target(path)));
        let needed: BTreeSet<RelPath> = places.flat_map(|path| path.above()).collect();
        let altered =
            BTreeSet::from_iter(self.altered.iter().filter_map(|live| self.moves.get(live)));
        let unlike = self.unlike_their_models(&wants);
        for (path, dir) in &self.dirs {
            let is_dir_now = self.live(path).map(|now| now.is_dir());
            let is_file_that_stays = is_dir_now == Some(false) && !self.is_vacated(path);
            // The plan makes the directories that other targets need, like those that they come from.
            let is_implied = needed.contains(path)
                && is_dir_now != Some(true)
                && !altered.contains(path)
                && !unlike.contains(path);
            let want = match dir {
                Some(dir) if !is_file_that_stays && !is_implied => Want::As {
                    from: dir.path.clone(),
                    at: dir.at,
                },
                None if !needed.contains(path) && self.is_emptied(path) => nothing.clone(),
                _ => continue,
            };
            wants.entry(path.clone()).or_insert(want);
        }
        for (key, file) in &self.files {
            if file.is_there_now && self.is_vacated(key) && !needed.contains(key) {
                wants.entry(key.clone()).or_insert(nothing.clone());
            }
        }
        // Whatever takes the place of a directory removes all in it.
        let is_replaced = |dir: RelPath| wants.contains_key(&dir) && !is_dir_target(&dir);
        let outermost = wants
            .iter()
            .filter(|(path, _)| !path.above().any(is_replaced));
        let target = |(path, want): (&RelPath, &Want)| Target {
            path: path.clone(),
            want: want.clone(),
            deep: !is_dir_target(path),
        };
        outermost.map(target).collect()
    }
}
