//! Takes back steps from the middle of history and keeps the later work.
//!
//! The steps are taken back newest first, on a draft of the tree in memory. Only the finished
//! draft becomes a goal, so a conflict anywhere changes nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use super::merge::{OnConflict, merge};
use super::rejection::Rejection;
use super::undo::refreshes_index;
use super::{Goal, Target, Want};
use crate::error::Result;
use crate::history::{Difference, Doubt, History, Node, OrDoubt, PathChange, Split, text};
use crate::store::{Instant, Seq, StepId, StepSpan};
use crate::sys::RelPath;

#[derive(Debug, Clone)]
pub struct Conflict {
    pub path: RelPath,
    /// `path` is then relative to `/`.
    pub is_outside: bool,
    pub step: StepId,
    pub reason: String,
    pub cure: Cure,
}

/// What settles a conflict.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cure {
    #[default]
    Nothing,
    /// The file changed while it was being read.
    Retry,
    Side,
    SideOrMarkers,
}

impl Conflict {
    pub fn of_doubt(path: RelPath, step: StepId, doubt: &Doubt) -> Self {
        let cure = if *doubt == Doubt::Changing {
            Cure::Retry
        } else {
            Cure::Nothing
        };
        Self {
            path,
            is_outside: false,
            step,
            reason: doubt.to_string(),
            cure,
        }
    }
    pub fn is_settled_by(&self, choice: OnConflict) -> bool {
        match choice {
            OnConflict::Stop => false,
            OnConflict::Markers => self.cure == Cure::SideOrMarkers,
            OnConflict::Ours | OnConflict::Theirs => self.cure >= Cure::Side,
        }
    }
}

#[derive(Debug)]
pub struct Revert {
    pub goal: Goal,
    pub conflicts: Vec<Conflict>,
    /// The later steps that changed the same files.
    pub overlaps: Vec<StepSpan>,
}

#[derive(Debug, Clone)]
struct FileVersion {
    node: Node,
    /// Other bytes and mode than the node's own.
    edit: Option<(Vec<u8>, u32)>,
}

impl FileVersion {
    fn of(node: Option<&Node>) -> Option<Self> {
        node.map(|node| Self {
            node: node.clone(),
            edit: None,
        })
    }

    fn perm(&self) -> u32 {
        self.edit
            .as_ref()
            .map_or(self.node.meta.perm(), |(_, perm)| *perm)
    }
}

/// A file of the draft, known by the path that it has now.
#[derive(Debug)]
struct Item {
    place: RelPath,
    version: Option<FileVersion>,
    is_there_now: bool,
    is_changed: bool,
    step: StepId,
}

struct RevertDraft<'a> {
    history: &'a History,
    present: Instant,
    rejected: &'a [StepId],
    on_conflict: OnConflict,
    files: BTreeMap<RelPath, Item>,
    /// Directories to have as they were, or with `None`, to remove if nothing stays in them.
    dirs: BTreeMap<RelPath, Option<Node>>,
    /// Where the live directories go whose renames have been taken back.
    moves: BTreeMap<RelPath, RelPath>,
    /// Those of the step at hand, which count from the next one on.
    new_moves: BTreeMap<RelPath, RelPath>,
    /// The live directories whose attributes are taken back, wherever they go.
    altered: BTreeSet<RelPath>,
    /// The names that steps took away and the draft has brought back: when that was, and the key in
    /// `files`. A file that was renamed over another goes on under its old name.
    revived: BTreeMap<RelPath, Vec<(RangeInclusive<Seq>, RelPath)>>,
    conflicts: Vec<Conflict>,
}

pub fn revert(
    history: &History,
    mut rejections: Vec<Rejection>,
    rejected: &[StepId],
    on_conflict: OnConflict,
    keep_git: bool,
) -> Result<Revert> {
    rejections.sort_by_key(|rejection| std::cmp::Reverse(rejection.span.last));
    let mut draft = RevertDraft {
        history,
        present: history.resolve("now")?,
        rejected,
        on_conflict,
        files: BTreeMap::new(),
        dirs: BTreeMap::new(),
        moves: BTreeMap::new(),
        new_moves: BTreeMap::new(),
        altered: BTreeSet::new(),
        revived: BTreeMap::new(),
        conflicts: Vec::new(),
    };
    let (mut repositories, mut touched) = (BTreeMap::new(), BTreeSet::new());
    for Rejection { span, changes } in &rejections {
        let (before, after) = history.bounds(span)?;
        for (change, hunks) in changes {
            let git = change.paths().find_map(|path| {
                path.ancestors()
                    .filter(|above| above.name() == ".git")
                    .last()
            });
            if git.is_some() && (keep_git || refreshes_index(history, change)) {
                continue;
            }
            touched.extend(git.is_none().then(|| change.path.clone()));
            repositories.extend(git.map(|git| (git, (span.step.id, before))));
            if let Err(doubt) = draft
                .take_back(span.step.id, after, change, hunks.as_ref())
                .split()?
            {
                draft.conflicts.push(Conflict::of_doubt(
                    change.path.clone(),
                    span.step.id,
                    &doubt,
                ));
            }
        }
        draft.moves.append(&mut draft.new_moves);
    }
    let since = rejections
        .iter()
        .map(|rejection| rejection.span.first)
        .min()
        .unwrap_or(draft.present.seq);
    let later = history
        .steps(since)
        .filter(|span| !matches!(span, Ok(span) if rejected.contains(&span.step.id)))
        .collect::<Result<Vec<_>>>()?;
    for (git, (step, before)) in repositories {
        draft.check_repository(&git, step, before, &later)?;
    }
    touched.extend(
        draft
            .files
            .keys()
            .filter(|path| !path.in_git_dir())
            .cloned(),
    );
    let overlaps = super::review::touching(history, later, since, |path| touched.contains(path))?;
    let targets = draft.targets()?;
    Ok(Revert {
        goal: Goal::partial(targets),
        conflicts: draft.conflicts,
        overlaps,
    })
}

impl RevertDraft<'_> {
    fn conflict(&mut self, path: &RelPath, step: StepId, reason: impl Into<String>, cure: Cure) {
        self.conflicts.push(Conflict {
            path: path.clone(),
            is_outside: false,
            step,
            reason: reason.into(),
            cure,
        });
    }

    fn text(&self, version: &FileVersion) -> OrDoubt<Option<Vec<u8>>> {
        match &version.edit {
            Some((bytes, _)) => Ok(Some(bytes.clone())),
            None if version.node.meta.is_file() => self.history.text(Some(&version.node)),
            None => Ok(None),
        }
    }

    fn same_contents(
        &self,
        one: Option<&FileVersion>,
        other: Option<&FileVersion>,
    ) -> OrDoubt<bool> {
        Ok(match (one, other) {
            (Some(one), Some(other)) if one.edit.is_some() || other.edit.is_some() => {
                self.text(one)? == self.text(other)?
            }
            (Some(one), Some(other)) => {
                let change = PathChange {
                    path: other.node.path.clone(),
                    difference: Difference::Modified,
                    before: Some(one.node.clone()),
                    after: Some(other.node.clone()),
                };
                self.history.difference(&one.node, &other.node)? != Some(Difference::Modified)
                    || refreshes_index(self.history, &change)
            }
            (one, other) => one.is_none() && other.is_none(),
        })
    }

    /// What the draft calls the file that was at `path` just after `seq`.
    fn key(&self, path: &RelPath, seq: Seq) -> Result<RelPath> {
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
    fn key_of_deleted(&self, path: &RelPath, at: Instant, step: StepId) -> OrDoubt<RelPath> {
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
    fn replacer(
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

    fn take_back(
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

    fn merge(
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
                    matches!(self.history.difference(&old.node, &new.node), Ok(None))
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

    fn take_back_dir(&mut self, change: &PathChange, ended: Instant) -> OrDoubt<()> {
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
            && history.difference(before, after)?.is_some()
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

    /// Git's files depend on each other in ways that no merge can see: a later commit may need an
    /// object that the step wrote. So any later change to the repository is a conflict.
    fn check_repository(
        &mut self,
        git: &RelPath,
        step: StepId,
        before: Instant,
        later: &[StepSpan],
    ) -> Result<()> {
        let (history, scope) = (self.history, std::slice::from_ref(git));
        let mut reason = None;
        for span in later.iter().filter(|span| span.last > before.seq) {
            for change in history.step_changes(span, scope, 64)?.0 {
                if !refreshes_index(history, &change) {
                    reason = Some(format!(
                        "step {} by {} has changed the repository since",
                        span.step.id, span.step.actor
                    ));
                }
            }
        }
        if history.has_gap_after(before)
            && history
                .changes(before, History::NOW, scope)?
                .iter()
                .any(|change| matches!(change.difference, Difference::Unknown(_)))
        {
            reason = reason.or(Some("the repository has changed unseen since".into()));
        }
        if let Some(reason) = reason {
            self.conflicts.retain(|conflict| !conflict.path.within(git));
            self.conflict(
                git,
                step,
                format!("{reason}; --keep-git takes back the rest and leaves it alone"),
                Cure::Nothing,
            );
        }
        Ok(())
    }

    /// Whether the draft leaves nothing in the live directory `dir`.
    fn is_emptied(&self, dir: &RelPath) -> OrDoubt<bool> {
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

    fn targets(&mut self) -> Result<Vec<Target>> {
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
