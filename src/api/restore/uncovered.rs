//! Names what a restore was asked to take back, but history never covered: skipped paths, other file
//! systems, other repositories, and what hooks marked as beyond any copy.
//!
//! It counts only what the restore's own steps did, so other programs may churn in such places.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::Duration;

use super::report::{OutsideReport, RestoreReport};
use crate::api::report::{PathName, Unrestored, WorkName};
use crate::api::workspace::{Scope, View, Workspace};
use crate::changes;
use crate::error::Result;
use crate::history::{History, Selection};
use crate::location::paths_in;
use crate::policy::Action;
use crate::store::{EntryKind, Event, Instant, StepKind, StepSpan, USER, UncoveredBy, WorkId};
use crate::sys::clock::{FILE_CLOCK_LAG, SECOND};
use crate::sys::{RelPath, Timestamp};

/// Another file system is searched for a change no further than this.
const MOST_ENTRIES: usize = 20_000;
const PATIENCE: Duration = Duration::from_secs(2);

const SKIPPED: &str = "a `skip` rule covers it, so it was not saved";
const EXPIRED: &str = "it is regenerable, and its history has expired";
const BEGAN_EARLIER: &str =
    "this work began before the start of history, and what it did until then stays";
const MOUNTED: &str = "another file system is mounted there, so its changes were not saved";
const WORKSPACE: &str = "it lies in another workspace; take it back there";
const REPOSITORY: &str =
    "it is another repository, which the agent changed too; --outside takes that back";

/// What a restore is to take back.
pub struct Asked<'a> {
    workspace: &'a Workspace,
    history: &'a History,
    scope: &'a Scope,
    /// The paths that go back. If they were named, nothing else counts.
    selection: &'a Selection,
    roots: Vec<RelPath>,
    /// The oldest first.
    steps: Vec<StepSpan>,
    /// What the user has called them.
    names: &'a [WorkName],
    /// For a rewind: all that has happened to the selection since then goes back, whoever did it.
    rewinds_to: Option<Instant>,
    /// No mark that counts is older.
    since: Instant,
}

impl<'a> Asked<'a> {
    /// For a rewind.
    pub fn since(view: View<'a>, selection: &'a Selection, at: Instant) -> Result<Self> {
        let all = view.history.steps();
        let steps = match selection.is_named {
            true => all.around(&selection.roots(at.seq), at.seq)?,
            false => all.within(selection, at.seq).collect::<Result<_>>()?,
        };
        let asked = Self::of_steps(view, selection, &steps)?;
        Ok(Self {
            since: asked.since.min(at),
            rewinds_to: Some(at),
            ..asked
        })
    }

    pub fn of_steps(view: View<'a>, selection: &'a Selection, steps: &[StepSpan]) -> Result<Self> {
        let (history, mut steps) = (view.history, steps.to_vec());
        steps.sort_by_key(|span| span.first);
        // A mark of the user's can come before the first saved change of its step.
        let since = match steps.iter().min_by_key(|span| span.step.id) {
            Some(span) => history
                .steps()
                .announcement_of(span.step.id)?
                .min(history.steps().bounds(&steps[0])?.0),
            None => History::NOW,
        };
        Ok(Self {
            workspace: view.workspace,
            history,
            scope: view.scope,
            selection,
            roots: selection.roots(since.seq),
            steps,
            names: &[],
            rewinds_to: None,
            since,
        })
    }

    pub fn named_as(self, names: &'a [WorkName]) -> Self {
        Self { names, ..self }
    }

    /// Has the steps that were under way at the instant count in whole, as one that deleted a directory does.
    pub fn with_whole_steps(self) -> Self {
        Self {
            rewinds_to: None,
            ..self
        }
    }

    fn selects(&self, path: &RelPath) -> bool {
        self.selection.contains(path) || self.roots.iter().any(|root| root.within(path))
    }

    /// Sets `uncovered` and `outside.irreversible`. Call it once `outside.included` is set.
    pub fn name_uncovered(&self, report: &mut RestoreReport) -> Result<()> {
        let place = RelPath::from_root(self.workspace.place()).unwrap_or_default();
        let inside = |path: &RelPath| path.rebased(&place, &RelPath::root());
        let name = |path: &RelPath| {
            inside(path).map_or_else(|| PathName(path.absolute()), |it| self.scope.name(&it))
        };
        let (outside, mut left) = (&mut report.outside, BTreeMap::new());
        outside.irreversible = self.irreversible(&self.steps)?;
        let unmarked = self.unmarked(outside)?;
        for (path, reason) in self.marked(&place)? {
            match inside(&path).is_some_and(|path| self.selects(&path)) {
                false if self.selection.is_named => {}
                false if !outside.included && reason != WORKSPACE => outside
                    .irreversible
                    .push(format!("{}: {reason}", name(&path))),
                _ => _ = left.insert(path, reason),
            }
        }
        for (path, reason) in unmarked {
            let path = place.join(path.as_path());
            // A mark below it is more exact.
            if !left.keys().any(|marked| marked.within(&path)) {
                left.insert(path, reason);
            }
        }
        let unrestored = |path: RelPath| Unrestored::new(name(&path), left[&path]);
        let outermost = RelPath::outermost(left.keys());
        report.uncovered = outermost.into_iter().map(unrestored).collect();
        let steps = self.steps.iter().map(|span| WorkId::Step(span.step.id));
        let mut work = self.names.iter().map(|name| name.0).chain(steps);
        if self.rewinds_to.is_none() && work.any(|id| self.history.steps().has_expired_part(id)) {
            let top = self.scope.name(self.scope.top());
            report.uncovered.push(Unrestored::new(top, BEGAN_EARLIER));
        }
        Ok(())
    }

    /// Adds what later tool calls did that changed no file. `undo` passes over those, and they may be what is meant.
    pub fn name_later_effects(&self, report: &mut RestoreReport) -> Result<()> {
        let (steps, mut later) = (self.history.steps(), Vec::new());
        let end = self.steps.iter().map(|span| span.last).max();
        for span in end
            .into_iter()
            .flat_map(|end| steps.within(self.selection, end))
        {
            let span = span?;
            let is_call = span.step.session.is_some() && span.step.log.is_none();
            if is_call && steps.reach(&span, &[RelPath::root()])?.is_empty() {
                later.insert(0, span);
            }
        }
        (report.outside.irreversible).extend(self.irreversible(&later)?);
        Ok(())
    }

    /// What hooks have said of some steps.
    fn irreversible(&self, steps: &[StepSpan]) -> Result<Vec<String>> {
        let mut said = Vec::new();
        let may_have_hook = |span: &&StepSpan| span.step.actor != USER && !self.selection.is_named;
        for span in steps.iter().filter(may_have_hook) {
            self.history.index.notes_of_step(span, |entry| {
                if let Event::Irreversible { step, what } = entry.event {
                    said.push(format!("{step}: {what}"));
                }
                Ok(())
            })?;
        }
        Ok(said)
    }

    /// What the recorder and the hooks have marked, by its path from `/`. The workspace is at `place`.
    fn marked(&self, place: &RelPath) -> Result<BTreeMap<RelPath, &'static str>> {
        let steps =
            HashMap::<_, _>::from_iter(self.steps.iter().map(|span| (span.step.id, span.first)));
        let (index, mut marked, mut searched) =
            (&self.history.index, BTreeMap::new(), HashSet::new());
        for entry in index.of_kind(EntryKind::Uncovered, self.since.seq)? {
            let Event::Uncovered(mark) = entry.event else {
                continue;
            };
            let path = match mark.by {
                UncoveredBy::SkipRule => place.join(mark.path.as_path()),
                UncoveredBy::OtherMount => mark.path,
            };
            let inside = path.rebased(place, &RelPath::root());
            let counts = match (steps.get(&mark.step), self.rewinds_to) {
                (Some(&first), at) => at.is_none_or(|at| first.max(entry.seq) > at.seq),
                (None, Some(at)) => {
                    entry.seq > at.seq
                        && inside.as_ref().is_some_and(|it| self.selects(it))
                        && (mark.is_agents || index.step(mark.step)?.is_some())
                }
                (None, None) => false,
            };
            if counts && mark.by == UncoveredBy::SkipRule {
                marked.insert(path, SKIPPED);
            // A hook only foresees a change.
            } else if counts
                && searched.insert(path.clone())
                && has_changed(path.absolute(), entry.time, Timestamp::MAX) != Some(false)
            {
                marked.insert(path, if inside.is_some() { MOUNTED } else { WORKSPACE });
            }
        }
        // A plan that goes back in time comes across these by itself.
        if self.rewinds_to.is_none() && !self.selection.is_named {
            for entry in index.of_kind(EntryKind::Blind, self.since.seq)? {
                let own = entry
                    .change()
                    .filter(|it| !it.only_begins_step && steps.contains_key(&it.by.step));
                marked.extend(own.map(|it| (place.join(it.path.as_path()), EXPIRED)));
            }
        }
        Ok(marked)
    }

    /// What no mark tells of, by its path in the workspace.
    fn unmarked(&self, outside: &OutsideReport) -> Result<Vec<(RelPath, &'static str)>> {
        let (workspace, since) = (self.workspace, self.rewinds_to.unwrap_or(self.since));
        let skips = self.history.skips_since(since)?;
        let is_skipped = |path: &RelPath| {
            let skips = |is_dir| {
                skips
                    .iter()
                    .any(|it| it.find(Action::Skip, path, is_dir).is_some())
            };
            let is_file =
                || matches!(self.history.live_meta(path), Ok(Some(meta)) if !meta.is_dir());
            skips(false) || (skips(true) && !is_file())
        };
        let mut left = Vec::new();
        if self.selection.is_named {
            let named = self.roots.iter().filter(|path| is_skipped(path));
            left.extend(named.map(|path| (path.clone(), SKIPPED)));
        } else if !outside.included {
            let tops = self.other_repositories()?.into_iter();
            left.extend(tops.map(|top| (top, REPOSITORY)));
        }
        let agents_time = self.agents_time()?;
        for mount in workspace.client.overmounted()? {
            let changed =
                |(from, to)| has_changed(workspace.place().join(mount.as_path()), from, to);
            let (is_selected, is_bypassed) = (self.selects(&mount), is_skipped(&mount));
            let is_left = match self.rewinds_to.filter(|_| is_selected && !is_bypassed) {
                Some(at) => changed((at.time, Timestamp::MAX)) != Some(false),
                // Running containers change their storage all the time. It counts once a hook has warned.
                None if is_bypassed && outside.irreversible.is_empty() => false,
                None => {
                    (is_selected || outside.included) && agents_time.and_then(changed) == Some(true)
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
        let (history, mut began) = (self.history, self.history.steps().bounds(first)?.0.time);
        if first.step.session.is_some_and(|it| it.prompt.is_some())
            && let Some(prompt) = history.index.last_of_kind(EntryKind::Prompt, first.first)?
        {
            began = prompt.time;
        }
        let ended = history.steps().bounds(last)?.1.time;
        Ok(Some((began, ended.plus(SECOND))))
    }

    /// The repositories in the workspace, other than the scope's project, that were there and that agents' steps changed.
    fn other_repositories(&self) -> Result<BTreeSet<RelPath>> {
        let mut steps = self.steps.clone();
        steps.retain(|span| span.step.session.is_some() || span.step.kind != StepKind::Command);
        let has_agent = steps.iter().any(|span| span.step.session.is_some());
        let Some(rest) = self.scope.elsewhere.as_ref().filter(|_| has_agent) else {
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
            let above = top.ancestors().find_map(|dir| dir.metadata().ok());
            return above.as_ref().map(is_then);
        }
        let mut paths = std::collections::VecDeque::from([top]);
        for _ in 0..MOST_ENTRIES {
            let Some(path) = paths.pop_front() else {
                return Some(false);
            };
            match path.symlink_metadata() {
                Ok(meta) if is_then(&meta) => return Some(true),
                Ok(meta) if meta.is_dir() => {
                    paths.extend(paths_in(&path).take(MOST_ENTRIES - paths.len()));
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
