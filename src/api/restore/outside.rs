//! The part of a rewind, undo or revert that lies outside the mount.

use std::collections::BTreeSet;

use super::options::RevertOptions;
use crate::client::{Client, Inside};
use crate::error::{Context, Result};
use crate::history::History;
use crate::location::{absolute, state_dir};
use crate::protocol::Config;
use crate::rewind::calls::ToolCalls;
use crate::rewind::merge::ConflictChoice;
use crate::rewind::outside::{Snapshots, apply};
use crate::rewind::revert::Conflict;
use crate::rewind::{Doubts, Newer, Plan, RestoreOutcome, Versions};
use crate::store::{Entry, EntryKind, Event, Instant, StepSpan};
use crate::sys::{RelPath, RootDir, Timestamp};
use crate::tree::Doubt;

#[derive(Debug, Default)]
pub struct OutsideRestore {
    snapshots: Snapshots,
    calls: ToolCalls,
    /// These files stay as they are.
    kept: Vec<RelPath>,
    /// What the preview said would be replaced.
    pub(super) shown: Versions,
    /// `--outside` was given. Without it, the paths are only mentioned.
    pub is_wanted: bool,
}

pub fn since(history: &History, at: Instant, is_wanted: bool) -> Result<OutsideRestore> {
    let snapshots = Snapshots::new(history.index.of_kind(EntryKind::Outside, at.seq)?);
    Ok(OutsideRestore {
        snapshots,
        is_wanted,
        ..OutsideRestore::default()
    })
}

pub fn of_steps(history: &History, spans: &[StepSpan], is_wanted: bool) -> Result<OutsideRestore> {
    let Some(first) = spans.iter().map(|span| span.first).min() else {
        return Ok(OutsideRestore::default());
    };
    let ids = BTreeSet::from_iter(spans.iter().map(|span| span.step.id));
    let is_theirs = |entry: &Entry| {
        let step = match entry.event {
            Event::CallEnded { step } => Some(step),
            _ => entry.event.step(),
        };
        step.is_some_and(|step| ids.contains(&step))
    };
    let mut entries = history
        .index
        .of_kind(EntryKind::Outside, first.previous())?;
    entries.retain(is_theirs);
    Ok(OutsideRestore {
        calls: ToolCalls::new(&entries),
        snapshots: Snapshots::new(entries),
        is_wanted,
        ..OutsideRestore::default()
    })
}

/// The same, without the files that a revert is to spare.
pub(super) fn of_revert(
    history: &History,
    spans: &[StepSpan],
    options: &RevertOptions,
) -> Result<OutsideRestore> {
    let spared = options.spared.iter();
    Ok(OutsideRestore {
        kept: spared.filter_map(|file| RelPath::from_root(file)).collect(),
        ..of_steps(history, spans, options.breadth.outside)?
    })
}

impl OutsideRestore {
    pub fn is_empty(&self) -> bool {
        self.snapshots.is_empty()
    }

    pub fn covers(&self, path: &RelPath) -> bool {
        self.snapshots.covers(path)
    }

    pub fn reaches(&self, path: &RelPath) -> bool {
        self.snapshots.reaches(path)
    }

    pub fn forget(&mut self, paths: &[RelPath]) {
        self.snapshots.forget(paths);
    }

    /// The files that a revert would replace although somebody has changed them since the step.
    pub fn conflicts(&self, client: &Client) -> Result<Vec<Conflict>> {
        if !self.is_wanted || self.is_empty() {
            return Ok(Vec::new());
        }
        let (history, plan) = self.plan_sparing(client, &Doubts::new())?;
        let conflict = |path: RelPath| {
            let meta = history.live_meta(&path).ok()?.filter(|it| !it.is_dir())?;
            let step = self.calls.changed_after(&path, meta.ctime)?;
            let reason = "it lies outside the mount, and has changed since".into();
            Some(Conflict {
                is_outside: true,
                ..Conflict::new(path, step, reason, ConflictChoice::Side)
            })
        };
        Ok(plan.summary.into_keys().filter_map(conflict).collect())
    }

    pub fn keep<'a>(&mut self, conflicts: impl Iterator<Item = &'a Conflict>) {
        self.kept
            .extend(conflicts.map(|conflict| conflict.path.clone()));
    }

    /// Paths in the plan are relative to `/`. It leaves those in `spared` alone.
    fn plan_sparing(&self, client: &Client, spared: &Doubts) -> Result<(History, Plan)> {
        let workspace = &client.workspace;
        let root = RootDir::open("/".as_ref()).context("cannot open /")?;
        let history = History::open(&workspace.layout, Some(&root), Timestamp::MAX)?;
        let mounts = workspace.mounts_beyond_project().into_iter();
        let own = [
            workspace.root.clone(),
            workspace.layout.dir.clone(),
            absolute(&state_dir())?,
        ];
        let workspaces = mounts
            .flat_map(|mount| [mount.point, mount.store])
            .chain(own);
        let workspaces = Vec::from_iter(workspaces.filter_map(|path| RelPath::from_root(&path)));
        let mut newer = Newer::default();
        newer.spare(self.kept.iter().chain(spared.keys()).cloned());
        let plan = self.snapshots.plan(&history, &workspaces, newer)?;
        Ok((history, plan))
    }

    /// What a restore would do. The versions that it would replace are then the shown ones.
    pub fn preview(&mut self, client: &Client) -> Result<RestoreOutcome> {
        if self.is_empty() {
            return Ok(RestoreOutcome::default());
        }
        let (_, plan) = self.plan_sparing(client, &Doubts::new())?;
        let outcome = RestoreOutcome::of(&plan);
        if self.is_wanted {
            self.shown = plan.replaces;
        }
        Ok(outcome)
    }

    /// A plan that replaces only shown versions. It spares what is `left`, and adds the other paths to that.
    pub fn plan_shown(&self, client: &Client, left: &mut Doubts) -> Result<(History, Plan)> {
        loop {
            let (history, plan) = self.plan_sparing(client, left)?;
            let before = left.len();
            let unshown = plan.replaces.beyond(&self.shown);
            left.extend(unshown.map(|(path, _)| (path.clone(), Doubt::Newer)));
            if left.len() == before {
                return Ok((history, plan));
            }
        }
    }

    /// Saves what is there now as part of the rewind in progress, restores, and verifies.
    pub fn restore(&self, client: &Client) -> Result<RestoreOutcome> {
        let mut left = Doubts::new();
        let (_, plan) = self.plan_shown(client, &mut left)?;
        let paths: Vec<_> = plan.summary.keys().map(RelPath::absolute).collect();
        let settings = Config::last_used(&client.workspace.layout).settings()?;
        for (path, why) in client.save_outside(None, &paths, Inside::Captured, &settings)? {
            let doubt = Doubt::Failed(format!("what is there now cannot be saved first: {why}"));
            left.extend(RelPath::from_root(&path).map(|path| (path, doubt)));
        }
        // Nothing captures an edit that came while those were being saved.
        let (history, plan) = self.plan_shown(client, &mut left)?;
        let mut outcome = apply(&history, plan)?;
        let (_, undone) = self.plan_sparing(client, &left)?;
        for path in undone.summary.into_keys() {
            outcome.changed.remove(&path);
            outcome.left.entry(path).or_insert(Doubt::Changing);
        }
        outcome.left.extend(left);
        Ok(outcome)
    }
}
