//! Names what a restore was asked to take back, but history never covered: skipped paths, other file
//! systems, other repositories, and what hooks marked as beyond any copy.
//!
//! It counts only what the restore's own steps did, so other programs may churn in such places.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::Duration;

use super::report::RestoreReport;
use crate::api::report::{PathName, Unrestored};
use crate::api::workspace::{Scope, Workspace};
use crate::changes;
use crate::error::Result;
use crate::history::{History, Selection};
use crate::policy::Action;
use crate::store::{EntryKind, Event, Instant, StepKind, StepSpan, UncoveredBy};
use crate::sys::clock::{FILE_CLOCK_LAG, SECOND};
use crate::sys::{RelPath, Timestamp};

/// Another file system is searched for a change no further than this.
const MOST_ENTRIES: usize = 20_000;
const PATIENCE: Duration = Duration::from_secs(2);

const SKIPPED: &str = "a `skip` rule covers it, so it was not saved";
const MOUNTED: &str = "another file system is mounted there, so its changes were not saved";
const WORKSPACE: &str = "it lies in another workspace; take it back there";
const REPOSITORY: &str =
    "it is another repository, which the agent changed too; --outside takes that back";

/// What a restore is to take back.
pub struct Asked<'a> {
    history: &'a History,
    scope: &'a Scope,
    /// The paths that go back. If they were named, nothing else counts.
    selection: &'a Selection,
    /// The oldest first.
    steps: Vec<StepSpan>,
    since: Instant,
    /// All that happened to the selection since then goes back, whoever did it.
    is_rewind: bool,
}

impl<'a> Asked<'a> {
    /// For a rewind.
    pub fn since(
        history: &'a History,
        scope: &'a Scope,
        selection: &'a Selection,
        since: Instant,
    ) -> Result<Self> {
        let steps = history
            .steps()
            .within(selection, since.seq)
            .collect::<Result<Vec<_>>>()?;
        Ok(Self {
            since,
            is_rewind: true,
            ..Self::of_steps(history, scope, selection, &steps)?
        })
    }

    pub fn of_steps(
        history: &'a History,
        scope: &'a Scope,
        selection: &'a Selection,
        steps: &[StepSpan],
    ) -> Result<Self> {
        let mut steps = steps.to_vec();
        steps.sort_by_key(|span| span.first);
        // A mark of the user's can come before the first saved change of its step.
        let first = steps.iter().map(|span| span.step.id).min();
        let began = first
            .map(|step| history.steps().announcement_of(step))
            .transpose()?;
        let before = steps
            .first()
            .map(|span| history.steps().bounds(span))
            .transpose()?;
        let since = began
            .into_iter()
            .chain(before.map(|(before, _)| before))
            .min();
        Ok(Self {
            history,
            scope,
            selection,
            steps,
            since: since.unwrap_or(History::NOW),
            is_rewind: false,
        })
    }

    fn selects(&self, path: &RelPath) -> bool {
        let roots = self.selection.roots(self.since.seq);
        self.selection.contains(path) || roots.iter().any(|root| root.within(path))
    }

    /// Sets `uncovered` and `outside.irreversible`. Call it once `outside.included` is set.
    pub fn name_uncovered(&self, workspace: &Workspace, report: &mut RestoreReport) -> Result<()> {
        let mut left = BTreeMap::new();
        for (path, reason) in self.marked(workspace)? {
            let inside = workspace.location().relative(&path.absolute());
            let is_beyond = !inside.is_some_and(|inside| self.selects(&inside));
            if is_beyond && self.selection.is_named {
                continue;
            }
            if is_beyond && !report.outside.included && reason != WORKSPACE {
                report
                    .outside
                    .irreversible
                    .push(format!("{}: {reason}", PathName(path.absolute())));
            } else {
                left.insert(path, reason);
            }
        }
        let place = RelPath::from_root(workspace.place()).unwrap_or_default();
        let unmarked = self
            .unmarked(workspace, report.outside.included)?
            .into_iter();
        for (path, reason) in unmarked.map(|(path, reason)| (place.join(path.as_path()), reason)) {
            // A mark below it is more exact.
            if !left.keys().any(|marked| marked.within(&path)) {
                left.insert(path, reason);
            }
        }
        let name = |path: RelPath| Unrestored {
            reason: left[&path].into(),
            path: (path.rebased(&place, &RelPath::root())).map_or_else(
                || PathName(path.absolute()),
                |inside| self.scope.name(&inside),
            ),
        };
        report.uncovered = RelPath::outermost(left.keys())
            .into_iter()
            .map(name)
            .collect();
        for span in self.steps.iter().filter(|_| !self.selection.is_named) {
            self.history.index.notes_of_step(span, |entry| {
                if let Event::Irreversible { step, what } = entry.event {
                    report.outside.irreversible.push(format!("{step}: {what}"));
                }
                Ok(())
            })?;
        }
        Ok(())
    }

    /// What the recorder and the hooks have marked, by its path from `/`.
    fn marked(&self, workspace: &Workspace) -> Result<BTreeMap<RelPath, &'static str>> {
        let steps: HashSet<_> = self.steps.iter().map(|span| span.step.id).collect();
        let place = RelPath::from_root(workspace.place()).unwrap_or_default();
        let (mut marked, mut searched) = (BTreeMap::new(), HashSet::new());
        for entry in self
            .history
            .index
            .of_kind(EntryKind::Uncovered, self.since.seq)?
        {
            let Event::Uncovered(mark) = entry.event else {
                continue;
            };
            let path = match mark.by {
                UncoveredBy::SkipRule => place.join(mark.path.as_path()),
                UncoveredBy::OtherMount => mark.path,
            };
            let inside = path.rebased(&place, &RelPath::root());
            let is_rewound = self.is_rewind && inside.as_ref().is_some_and(|it| self.selects(it));
            if !(steps.contains(&mark.step) || (mark.is_agents && is_rewound)) {
                continue;
            }
            if mark.by == UncoveredBy::SkipRule {
                marked.insert(path, SKIPPED);
            // A hook only foresees a change.
            } else if searched.insert(path.clone())
                && has_changed(path.absolute(), entry.time, Timestamp::MAX) != Some(false)
            {
                marked.insert(path, if inside.is_some() { MOUNTED } else { WORKSPACE });
            }
        }
        Ok(marked)
    }

    /// What no mark tells of, by its path in the workspace.
    fn unmarked(
        &self,
        workspace: &Workspace,
        reaches_outside: bool,
    ) -> Result<Vec<(RelPath, &'static str)>> {
        let skips = self.history.skips_since(self.since)?;
        let is_skipped = |path: &RelPath| {
            let is_dir = !matches!(self.history.live_meta(path), Ok(Some(meta)) if !meta.is_dir());
            (skips.iter()).any(|rules| rules.find(Action::Skip, path, is_dir).is_some())
        };
        let mut left = Vec::new();
        if self.selection.is_named {
            let named = self.selection.roots(self.since.seq).into_iter();
            left.extend(named.filter(is_skipped).map(|path| (path, SKIPPED)));
        } else if !reaches_outside {
            left.extend(
                self.other_repositories()?
                    .into_iter()
                    .map(|top| (top, REPOSITORY)),
            );
        }
        let agents_time = self.agents_time()?;
        for mount in workspace.client.overmounted()? {
            let has_changed =
                |(from, to)| has_changed(workspace.place().join(mount.as_path()), from, to);
            let is_left = match self.selects(&mount) {
                _ if is_skipped(&mount) => false,
                true if self.is_rewind => {
                    has_changed((self.since.time, Timestamp::MAX)) != Some(false)
                }
                is_selected => {
                    (is_selected || reaches_outside)
                        && agents_time.and_then(has_changed) == Some(true)
                }
            };
            left.extend(is_left.then_some((mount, MOUNTED)));
        }
        Ok(left)
    }

    /// When agents were at work on the steps. A step spans only its captured changes, so this starts at its prompt.
    fn agents_time(&self) -> Result<Option<(Timestamp, Timestamp)>> {
        let steps = || self.steps.iter().filter(|span| span.step.session.is_some());
        let (first, last) = (steps().next(), steps().max_by_key(|span| span.last));
        let Some((first, last)) = first.zip(last) else {
            return Ok(None);
        };
        let began = match first
            .step
            .session
            .is_some_and(|session| session.prompt.is_some())
        {
            true => self
                .history
                .index
                .last_of_kind(EntryKind::Prompt, first.first)?,
            false => None,
        };
        let began = began.map_or(self.history.steps().bounds(first)?.0.time, |prompt| {
            prompt.time
        });
        Ok(Some((
            began,
            self.history.steps().bounds(last)?.1.time.plus(SECOND),
        )))
    }

    /// The repositories in the workspace, other than the scope's project, that were there and that agents' steps changed.
    fn other_repositories(&self) -> Result<BTreeSet<RelPath>> {
        let mut steps = self.steps.clone();
        steps.retain(|span| span.step.session.is_some() || span.step.kind != StepKind::Command);
        let Some(rest) = self
            .scope
            .elsewhere
            .as_ref()
            .filter(|_| steps.iter().any(|span| span.step.session.is_some()))
        else {
            return Ok(BTreeSet::new());
        };
        let (mut dirs, mut tops, mut new) = (BTreeSet::new(), BTreeSet::new(), Vec::new());
        for change in changes::of_steps(self.history, &steps, rest)? {
            match change.path.name().as_encoded_bytes() {
                b".git" if change.before.is_none() => new.push(change.path.parent()),
                b".git" => _ = tops.insert(change.path.parent()),
                // Even `git status` writes it.
                b"index" if change.path.in_git_dir() => {}
                _ => _ = dirs.insert(change.path.parent()),
            }
        }
        tops.extend(
            dirs.iter()
                .map(|dir| self.history.repositories().repository_of(dir)),
        );
        let project = [&self.scope.checkout.foreign[..], self.scope.tops(), &new].concat();
        let own_git = self.scope.checkout.git.as_ref().map(|git| git.dir.parent());
        tops.retain(|top| {
            !top.is_root() && !project.contains(top) && own_git.as_ref() != Some(top)
        });
        Ok(tops)
    }
}

/// Whether something at or below `top` changed between two times. `None` if it is too large or too slow to tell.
fn has_changed(top: PathBuf, from: Timestamp, to: Timestamp) -> Option<bool> {
    let is_then = move |meta: &std::fs::Metadata| {
        let ctime = Timestamp(meta.ctime() * SECOND + meta.ctime_nsec());
        (from.plus(-FILE_CLOCK_LAG)..=to).contains(&ctime)
    };
    let search = move || {
        if top.symlink_metadata().is_err() {
            // The directory tells whether the name has gone, or never came.
            return top
                .ancestors()
                .find_map(|dir| dir.metadata().ok())
                .as_ref()
                .map(is_then);
        }
        let mut paths = std::collections::VecDeque::from([top]);
        for _ in 0..MOST_ENTRIES {
            let Some(path) = paths.pop_front() else {
                return Some(false);
            };
            match path.symlink_metadata() {
                Ok(meta) if is_then(&meta) => return Some(true),
                Ok(meta) if meta.is_dir() => {
                    let entries = path.read_dir().into_iter().flatten().flatten();
                    paths.extend(
                        entries
                            .take(MOST_ENTRIES - paths.len())
                            .map(|entry| entry.path()),
                    );
                }
                _ => {}
            }
        }
        None
    };
    // A share whose server has gone never answers, so the thread may be left behind.
    let (answer, answered) = crossbeam_channel::bounded(1);
    std::thread::Builder::new()
        .spawn(move || answer.send(search()))
        .ok()?;
    answered.recv_timeout(PATIENCE).ok()?
}
