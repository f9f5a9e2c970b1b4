//! Takes back steps from the middle of history and keeps the later work.
//!
//! The steps are taken back newest first, on a draft of the tree in memory. Only the finished
//! draft becomes a goal, so a conflict anywhere changes nothing.

use std::collections::{BTreeMap, BTreeSet};

use super::merge::{OnConflict, merge};
use super::undo::refreshes_index;
use super::{Goal, Target, Want};
use crate::error::Result;
use crate::history::{Difference, Doubt, History, Look, Node, PathChange, Split, text};
use crate::store::{Instant, StepId, StepSpan};
use crate::sys::RelPath;

/// A step, and which of its changes to take back.
#[derive(Debug)]
pub struct Rejection {
    pub span: StepSpan,
    /// With hunk numbers, only those hunks of the change.
    pub changes: Vec<(PathChange, Option<BTreeSet<usize>>)>,
}

impl Rejection {
    pub fn whole(history: &History, span: StepSpan, scope: &[RelPath]) -> Result<Self> {
        let (changes, _) = history.step_changes(&span, scope, usize::MAX)?;
        Ok(Self { span, changes: changes.into_iter().map(|change| (change, None)).collect() })
    }
}

#[derive(Debug, Clone)]
pub struct Conflict {
    pub path: RelPath,
    pub step: StepId,
    pub reason: String,
    /// Choosing markers or a side settles it.
    pub has_sides: bool,
}

#[derive(Debug)]
pub struct Revert {
    pub goal: Goal,
    pub conflicts: Vec<Conflict>,
    /// The later steps that changed the same files.
    pub overlaps: Vec<StepSpan>,
}

#[derive(Debug, Clone)]
struct Version {
    node: Node,
    /// Other bytes and mode than the node's own.
    edit: Option<(Vec<u8>, u32)>,
}

impl Version {
    fn of(node: Option<&Node>) -> Option<Self> {
        node.map(|node| Self { node: node.clone(), edit: None })
    }

    fn perm(&self) -> u32 {
        self.edit.as_ref().map_or(self.node.meta.perm(), |(_, perm)| *perm)
    }
}

/// A file of the draft, known by the path that it has now.
#[derive(Debug)]
struct Item {
    place: RelPath,
    version: Option<Version>,
    is_there_now: bool,
    is_changed: bool,
    step: StepId,
}

struct Draft<'a> {
    history: &'a History,
    present: Instant,
    on_conflict: OnConflict,
    files: BTreeMap<RelPath, Item>,
    /// Directories to have as they were, or with `None`, to remove if nothing stays in them.
    dirs: BTreeMap<RelPath, Option<Node>>,
    conflicts: Vec<Conflict>,
}

pub fn revert(
    history: &History,
    mut rejections: Vec<Rejection>,
    on_conflict: OnConflict,
    keep_git: bool,
) -> Result<Revert> {
    rejections.sort_by_key(|rejection| std::cmp::Reverse(rejection.span.last));
    let mut draft = Draft {
        history,
        present: history.resolve("now")?,
        on_conflict,
        files: BTreeMap::new(),
        dirs: BTreeMap::new(),
        conflicts: Vec::new(),
    };
    let rejected: BTreeSet<StepId> = rejections.iter().map(|rejection| rejection.span.step.id).collect();
    let (mut repositories, mut touched) = (BTreeMap::new(), BTreeSet::new());
    for Rejection { span, changes } in &rejections {
        let (before, after) = history.bounds(span)?;
        for (change, hunks) in changes {
            let git = change.paths().find_map(|path| path.ancestors().filter(|above| above.name() == ".git").last());
            if git.is_some() && (keep_git || refreshes_index(history, change)?) {
                continue;
            }
            touched.extend(git.is_none().then(|| change.path.clone()));
            repositories.extend(git.map(|git| (git, (span.step.id, before))));
            if let Err(doubt) = draft.take_back(span.step.id, after, change, hunks.as_ref()).split()? {
                draft.conflict(&change.path, span.step.id, doubt.to_string(), false);
            }
        }
    }
    let since = rejections.iter().map(|rejection| rejection.span.first).min().unwrap_or(draft.present.seq);
    let later = history
        .steps(since)
        .filter(|span| !matches!(span, Ok(span) if rejected.contains(&span.step.id)))
        .collect::<Result<Vec<_>>>()?;
    for (git, (step, before)) in repositories {
        draft.check_repository(&git, step, before, &later)?;
    }
    touched.extend(draft.files.keys().filter(|path| !path.in_git_dir()).cloned());
    let overlaps = super::review::touching(history, later, since, |path| touched.contains(path))?;
    let targets = draft.targets()?;
    Ok(Revert { goal: Goal::partial(targets), conflicts: draft.conflicts, overlaps })
}

impl Draft<'_> {
    fn conflict(&mut self, path: &RelPath, step: StepId, reason: impl Into<String>, has_sides: bool) {
        self.conflicts.push(Conflict { path: path.clone(), step, reason: reason.into(), has_sides });
    }

    fn text(&self, version: &Version) -> Look<Option<Vec<u8>>> {
        match &version.edit {
            Some((bytes, _)) => Ok(Some(bytes.clone())),
            None if version.node.meta.is_file() => self.history.text(Some(&version.node)),
            None => Ok(None),
        }
    }

    fn same_contents(&self, one: Option<&Version>, other: Option<&Version>) -> Look<bool> {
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
                    || refreshes_index(self.history, &change)?
            }
            (one, other) => one.is_none() && other.is_none(),
        })
    }

    fn take_back(
        &mut self,
        step: StepId,
        ended: Instant,
        change: &PathChange,
        hunks: Option<&BTreeSet<usize>>,
    ) -> Look<()> {
        let history = self.history;
        if let Difference::Unknown(doubt) = &change.difference {
            return Err(doubt.clone().into());
        }
        let seq = change.after.as_ref().map_or(ended.seq, |after| after.at.seq);
        if change.is_dir() {
            return self.take_back_dir(change, seq);
        }
        let key = history.whereabouts(&change.path, seq)?;
        let mut item = match self.files.remove(&key) {
            Some(item) => item,
            None => {
                let now = history.node(&key, self.present)?.filter(|node| !node.meta.is_dir());
                Item {
                    place: key.clone(),
                    is_there_now: now.is_some(),
                    version: Version::of(now.as_ref()),
                    is_changed: false,
                    step,
                }
            }
        };
        let (mut before, after) = (Version::of(change.before.as_ref()), Version::of(change.after.as_ref()));
        if let (Some(chosen), Some(after)) = (hunks, &after) {
            let all = history.hunks(change.before.as_ref(), Some(&after.node))?.ok_or(Doubt::Changing)?;
            let bytes = text::without(
                &self.text(after)?.unwrap_or_default(),
                chosen.iter().filter_map(|&number| all.get(number)),
            );
            before = Some(Version { node: after.node.clone(), edit: Some((bytes, after.perm())) });
        } else if let (Difference::Renamed { .. }, Some(old)) = (&change.difference, &change.before)
            // If somebody has renamed it since, their name stays.
            && item.place == history.place_now(&change.path, seq)?
        {
            (item.place, item.is_changed) = (history.place_now(&old.path, seq)?, true);
        }
        let merged = self.merge(&key, step, &mut item, before, after);
        self.files.insert(key, item);
        merged
    }

    fn merge(
        &mut self,
        path: &RelPath,
        step: StepId,
        item: &mut Item,
        before: Option<Version>,
        after: Option<Version>,
    ) -> Look<()> {
        let now = item.version.clone();
        let same_mode = now.as_ref().map(Version::perm) == after.as_ref().map(Version::perm);
        let only_attributes = self.same_contents(before.as_ref(), after.as_ref())?;
        if only_attributes
            && before
                .as_ref()
                .zip(after.as_ref())
                .is_none_or(|(old, new)| matches!(self.history.difference(&old.node, &new.node), Ok(None)))
        {
            return Ok(());
        }
        let untouched = self.same_contents(now.as_ref(), after.as_ref())?;
        if untouched && same_mode {
            (item.version, item.is_changed) = (before, true);
            return Ok(());
        }
        if !only_attributes && self.same_contents(now.as_ref(), before.as_ref())? || (only_attributes && now.is_none())
        {
            return Ok(());
        }
        let (reason, has_sides) = match (&before, &after, &now) {
            _ if path.in_git_dir() => ("git has changed it since", false),
            (Some(old), Some(new), Some(now)) => match (self.text(old)?, self.text(new)?, self.text(now)?) {
                (Some(theirs), Some(base), Some(ours)) => {
                    let (bytes, lines) = merge(&base, &ours, &theirs, self.on_conflict, &format!("before {step}"));
                    (item.version, item.is_changed) = (
                        Some(Version {
                            node: now.node.clone(),
                            edit: Some((bytes, if same_mode { old.perm() } else { now.perm() })),
                        }),
                        true,
                    );
                    if !lines.is_empty() {
                        let lines: Vec<String> = lines.iter().map(usize::to_string).collect();
                        self.conflict(path, step, format!("later changes overlap at line {}", lines.join(", ")), true);
                    }
                    return Ok(());
                }
                _ => (
                    "it is binary or too large to merge, and has changed since",
                    self.on_conflict != OnConflict::Markers,
                ),
            },
            (None, ..) => ("the step created it, and it has changed since", self.on_conflict != OnConflict::Markers),
            (_, None, _) => {
                ("the step deleted it, and another file has taken its name", self.on_conflict != OnConflict::Markers)
            }
            (.., None) => ("it has been deleted since", self.on_conflict != OnConflict::Markers),
        };
        self.conflict(path, step, reason, has_sides);
        if self.on_conflict == OnConflict::Theirs {
            (item.version, item.is_changed) = (before, true);
        }
        Ok(())
    }

    fn take_back_dir(&mut self, change: &PathChange, seq: crate::store::Seq) -> Look<()> {
        let history = self.history;
        let home = change
            .after
            .as_ref()
            .map(|after| {
                Ok::<_, crate::error::Error>(history.home_of_dir(after)?.unwrap_or_else(|| after.path.clone()))
            })
            .transpose()?;
        match (&change.before, home) {
            (Some(before), Some(home)) if change.difference == Difference::Attributes => {
                _ = self.dirs.insert(home, Some(before.clone()))
            }
            (before, home) => {
                self.dirs.extend(home.map(|home| (home, None)));
                if let Some(before) = before {
                    self.dirs.insert(history.place_now(&before.path, seq)?, Some(before.clone()));
                }
            }
        }
        Ok(())
    }

    /// Git's files depend on each other in ways that no merge can see: a later commit may need an
    /// object that the step wrote. So any later change to the repository is a conflict.
    fn check_repository(&mut self, git: &RelPath, step: StepId, before: Instant, later: &[StepSpan]) -> Result<()> {
        let (history, scope) = (self.history, std::slice::from_ref(git));
        let mut reason = None;
        for span in later.iter().filter(|span| span.last > before.seq) {
            for change in history.step_changes(span, scope, 64)?.0 {
                if !refreshes_index(history, &change)? {
                    reason =
                        Some(format!("step {} by {} has changed the repository since", span.step.id, span.step.actor));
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
            self.conflict(git, step, format!("{reason}; --keep-git takes back the rest and leaves it alone"), false);
        }
        Ok(())
    }

    /// Whether the draft leaves nothing in the live directory `dir`.
    fn is_emptied(&self, dir: &RelPath) -> Look<bool> {
        for path in self.history.live_names(dir)?.into_iter().map(|name| dir.join(name)) {
            let leaves = self.files.get(&path).is_some_and(|item| item.version.is_none() || item.place != path);
            if !(leaves
                || matches!(self.dirs.get(&path), Some(None))
                    && self.history.live_meta(&path)?.is_some_and(|meta| meta.is_dir())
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
            let Some(Version { node, edit }) = item.version.clone() else { continue };
            let is_free = |path: &RelPath| match history.live_meta(path).ok().flatten() {
                Some(meta) if meta.is_dir() => {
                    *path != item.place
                        || (matches!(self.dirs.get(path), Some(None)) && self.is_emptied(path).unwrap_or(false))
                }
                Some(_) => {
                    (path == key && *path == item.place)
                        || self.files.get(path).is_some_and(|other| other.version.is_none() || other.place != *path)
                }
                None => true,
            };
            let want = match edit {
                Some((bytes, perm)) => Want::Edited { from: node.path, at: node.at, perm, bytes },
                None => Want::As { from: node.path, at: node.at },
            };
            if !item.place.ancestors().all(|path| is_free(&path)) || wants.insert(item.place.clone(), want).is_some() {
                taken.push((item.place.clone(), item.step));
            }
        }
        let needed: BTreeSet<RelPath> = wants
            .keys()
            .chain(self.dirs.iter().filter(|(_, dir)| dir.is_some()).map(|(path, _)| path))
            .flat_map(|path| path.ancestors().skip(1))
            .collect();
        for (path, dir) in &self.dirs {
            let now = history.live_meta(path).split()?.ok().flatten();
            let is_file_that_stays = now.is_some_and(|now| !now.is_dir())
                && !self.files.get(path).is_some_and(|item| item.version.is_none() || item.place != *path);
            match dir {
                // The plan makes the directories that other targets need.
                Some(_) if is_file_that_stays || (needed.contains(path) && !now.is_some_and(|now| now.is_dir())) => {}
                Some(dir) => _ = wants.entry(path.clone()).or_insert(Want::As { from: dir.path.clone(), at: dir.at }),
                None if now.is_some_and(|now| now.is_dir())
                    && !needed.contains(path)
                    && self.is_emptied(path).unwrap_or(false) =>
                {
                    _ = wants.entry(path.clone()).or_insert(Want::Nothing { at: present })
                }
                None => {}
            }
        }
        for (key, _) in self.files.iter().filter(|(key, item)| {
            item.is_there_now && (item.version.is_none() || item.place != **key) && !needed.contains(*key)
        }) {
            wants.entry(key.clone()).or_insert(Want::Nothing { at: present });
        }
        // Whatever takes the place of a directory removes all in it.
        let is_dir_target = |path: &RelPath| matches!(self.dirs.get(path), Some(Some(_)));
        let outermost = wants.iter().filter(|(path, _)| {
            !path.ancestors().skip(1).any(|above| wants.contains_key(&above) && !is_dir_target(&above))
        });
        let targets = outermost
            .map(|(path, want)| Target { path: path.clone(), want: want.clone(), deep: !is_dir_target(path) })
            .collect();
        taken
            .into_iter()
            .for_each(|(path, step)| self.conflict(&path, step, "something else has taken its place", false));
        Ok(targets)
    }
}
