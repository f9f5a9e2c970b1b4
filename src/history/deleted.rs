//! The files that history has and the tree has no more, and names near to one that is not there.

use std::collections::{BTreeMap, HashSet};
use std::io::ErrorKind;

use super::steps::is_saved_by_hook;
use super::{Deletions, History, Selection};
use crate::error::Result;
use crate::policy::{is_probe, is_regenerable_name};
use crate::store::{Author, Change, Entry, EntryKind, Event, Instant, Op, PathId, Seq, StepId};
use crate::sys::{RelPath, clock};

/// Something that is gone.
#[derive(Debug, Clone)]
pub struct Deletion {
    /// Where it would be now, after the directories above it have moved.
    pub path: RelPath,
    /// Its path at `before`, the last instant that it was there.
    pub from: RelPath,
    pub before: Instant,
    pub step: StepId,
    pub is_dir: bool,
    pub is_regenerable: bool,
    /// The step made it only a moment earlier, as programs do with their temporary files.
    pub was_temporary: bool,
}

impl Deletions<'_> {
    /// Who saved `path` from a hook after `since`, if that is the last that history has of it.
    pub fn hook_that_saved(self, path: &RelPath, since: Seq) -> Result<Option<Author>> {
        let last = self.index.last_at(path)?.filter(|entry| entry.seq > since);
        let change = last.as_ref().and_then(Entry::change);
        Ok(change.filter(|it| is_saved_by_hook(it)).map(|it| it.by))
    }

    /// What last had the name whose row is `id`, if that is gone, also under any later name.
    fn deletion_at(self, mut id: PathId) -> Result<Option<Deletion>> {
        let mut followed = false;
        loop {
            let mut before = Seq::END;
            let entry = loop {
                match self.index.last_at_path(id, before)? {
                    Some(entry) if entry.event.step().is_none() => before = entry.seq,
                    entry => break entry,
                }
            };
            let Some((entry, change)) = entry.as_ref().and_then(|it| Some((it, it.change()?)))
            else {
                return Ok(None);
            };
            match change.op {
                Op::MovedOut { .. } if !followed && !change.meta.is_dir() => {
                    let last_name = self.last_name(change, entry.seq)?;
                    let Some(next) = self.index.path_id(&last_name)? else {
                        return Ok(None);
                    };
                    (id, followed) = (next, true);
                }
                Op::Removed => return self.deletion(entry, change),
                _ if is_saved_by_hook(change) => return self.deletion(entry, change),
                _ => return Ok(None),
            }
        }
    }

    /// The name under which the file that `moved` renames was last recorded.
    fn last_name(self, moved: &Change, seq: Seq) -> Result<RelPath> {
        let (renames, mut last) = (self.history.renames(), moved.path.clone());
        renames.whereabouts(&moved.path, seq.previous(), |change, _| {
            last.clone_from(&change.path);
            false
        })?;
        Ok(last)
    }

    fn deletion(self, entry: &Entry, change: &Change) -> Result<Option<Deletion>> {
        if entry.seq <= self.history.base.keep_start.seq {
            return Ok(None);
        }
        let path = self.history.renames().place_now(&change.path, entry.seq)?;
        if !matches!(self.history.live_meta(&path), Ok(None))
            || self.history.is_hidden(&change.path, entry.just_before())
        {
            return Ok(None);
        }
        self.recorded(entry, change, path).map(Some)
    }

    /// The deletion that an entry records, whatever has come to its name since. It would be at `path` now.
    pub fn recorded(self, entry: &Entry, change: &Change, path: RelPath) -> Result<Deletion> {
        let mut was_temporary = is_probe(&change.path);
        if change.meta.btime.0 == 0 || change.meta.btime.plus(clock::SECOND) > entry.time {
            let span = self.index.step(change.by.step)?;
            let during = (span.map_or(entry.seq, |it| it.first).previous(), entry.seq);
            let is_birth = |earlier: &Entry, born: &Change| {
                born.op == Op::Born
                    && born.by.step == change.by.step
                    && born.meta.same_inode(&change.meta)
                    && earlier.time.plus(clock::SECOND) > entry.time
            };
            was_temporary |= self.index.has_change(change.meta.ino, during, is_birth)?;
        }
        Ok(Deletion {
            path,
            from: change.path.clone(),
            before: entry.just_before(),
            step: change.by.step,
            is_dir: change.meta.is_dir(),
            is_regenerable: change.lies_in_regenerable_tree(),
            was_temporary,
        })
    }

    /// The instant before the step that removed a path began on it.
    pub fn before_step(self, gone: &Deletion, path: &RelPath) -> Result<Instant> {
        let steps = self.history.steps();
        let reach = steps.reach(&steps.get(gone.step)?, std::slice::from_ref(path))?;
        let first = reach.iter().map(|reach| reach.before).min();
        Ok(first.unwrap_or(gone.before))
    }

    /// Where and when the file that is gone from `path` had its last version. If the step emptied it
    /// first, as `shred -u` does, that is the version from before.
    pub fn last_version(self, path: &RelPath, gone: &Deletion) -> Result<(RelPath, Instant)> {
        let size = |path: &RelPath, at| {
            let node = self.history.sighting_at(path, at).ok().flatten()?;
            node.meta.is_file().then_some(node.meta.size)
        };
        if size(&gone.from, gone.before) == Some(0) {
            // The step may have renamed it too.
            let earlier = self.before_step(gone, path)?;
            let origin = match size(path, earlier) {
                None => self.history.renames().origin(path, earlier)?,
                Some(_) => None,
            };
            let then = origin.unwrap_or_else(|| path.clone());
            if size(&then, earlier) > Some(0) {
                return Ok((then, earlier));
            }
        }
        Ok((gone.from.clone(), gone.before))
    }

    /// The files outside the mount that a hook has saved and that are gone, each with the last step
    /// before which it was saved. Newest first, and with paths from `/`.
    pub fn outside(self) -> Result<Vec<Deletion>> {
        let (mut seen, mut found) = (HashSet::new(), Vec::new());
        let entries = (self.index).of_kind(EntryKind::Outside, self.history.base.start.seq)?;
        for entry in entries.iter().rev() {
            if let Event::Outside(saved) = &entry.event
                && saved.meta.is_some_and(|meta| !meta.is_dir())
                && !saved.lacks_bytes()
                && seen.insert(&saved.path)
                && let Err(err) = saved.path.absolute().symlink_metadata()
                && matches!(err.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
            {
                found.push(Deletion {
                    path: saved.path.clone(),
                    from: saved.path.clone(),
                    before: entry.just_before(),
                    step: saved.step,
                    is_dir: false,
                    is_regenerable: saved.path.parent().names().any(is_regenerable_name),
                    was_temporary: false,
                });
            }
        }
        Ok(found)
    }

    /// The last deletion of `path` itself, under any name that it has had, if it is still gone.
    pub fn of(self, path: &RelPath) -> Result<Option<Deletion>> {
        let (renames, mut found) = (self.history.renames(), Vec::new());
        for name in renames
            .former_names(std::slice::from_ref(path), Seq(0))?
            .all()
        {
            if let Some(id) = self.index.path_id(name)? {
                found.extend(self.deletion_at(id)?);
            }
        }
        Ok(found.into_iter().max_by_key(|gone| gone.before))
    }

    /// The last deletion of each path in the selection that is still gone, newest first.
    pub fn within(self, selection: &Selection) -> Result<Vec<Deletion>> {
        let mut found = BTreeMap::<RelPath, Deletion>::new();
        for pattern in &selection.included {
            for top in pattern.names.all() {
                let (mut rows, mut matches) = (Vec::new(), pattern.matcher_below());
                self.index.recorded_paths(top, |rest, id| {
                    if matches(rest) && !selection.excludes(&top.join(rest.as_path())) {
                        rows.push(id);
                    }
                    Ok(())
                })?;
                for id in rows {
                    if let Some(gone) = self.deletion_at(id)?
                        && !(selection.skips_regenerable && gone.is_regenerable)
                        && !selection.excludes(&gone.path)
                        && found
                            .get(&gone.path)
                            .is_none_or(|it| it.before < gone.before)
                    {
                        found.insert(gone.path.clone(), gone);
                    }
                }
            }
        }
        let mut found: Vec<Deletion> = found.into_values().collect();
        found.sort_by_key(|gone| std::cmp::Reverse(gone.step));
        Ok(found)
    }

    /// A few paths below `top`, recorded or in the same directory, that somebody who wrote `path` may have meant.
    pub fn near_names(self, top: &RelPath, path: &RelPath) -> Result<Vec<RelPath>> {
        let lower = |path: &RelPath| path.name().to_string_lossy().to_lowercase();
        let wanted = lower(path).replace(['*', '?'], "");
        let mut near = std::collections::BTreeSet::new();
        let mut weigh = |other: RelPath| {
            let name = lower(&other);
            let most = (wanted.len() / 4).clamp(1, 3);
            let typos = (name.len().abs_diff(wanted.len()) <= most)
                .then(|| strsim::osa_distance(&name, &wanted))
                .filter(|&typos| typos <= most && typos < wanted.len());
            let is_part = wanted.len() >= 3 && name.contains(&wanted);
            if let Some(distance) = typos
                .or(is_part.then_some(4))
                .filter(|_| other != *path && !other.is_root() && !other.in_git_dir())
            {
                let is_noise = other.names().any(is_regenerable_name);
                near.insert((is_noise, distance, other.parent() != path.parent(), other));
            }
        };
        for name in self.history.live_names(&path.parent()).unwrap_or_default() {
            weigh(path.parent().join(name));
        }
        self.index.recorded_paths(top, |rest, _| {
            weigh(top.join(rest.as_path()));
            Ok(())
        })?;
        let instants = [self.history.base.start, History::NOW];
        let is_hidden =
            |path: &RelPath| instants.iter().any(|&at| self.history.is_hidden(path, at));
        let near = near.into_iter().map(|(.., path)| path);
        Ok(near.filter(|path| !is_hidden(path)).take(3).collect())
    }
}
