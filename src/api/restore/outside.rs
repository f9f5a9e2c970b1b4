//! The part of a rewind, undo or revert that lies outside the mount.

use std::collections::BTreeMap;

use crate::client::{Client, Inside};
use crate::error::{Context, Result};
use crate::history::{Doubt, History};
use crate::location::{absolute, state_dir};
use crate::protocol::Config;
use crate::rewind::calls::Calls;
use crate::rewind::outside::{Snapshots, apply};
use crate::rewind::revert::{Conflict, Cure};
use crate::rewind::{Plan, RestoreOutcome};
use crate::store::{Entry, EntryKind, Event, Instant, StepSpan};
use crate::sys::{RelPath, RootDir, Timestamp, mount};

#[derive(Debug, Default)]
pub struct OutsideRestore {
    snapshots: Snapshots,
    calls: Calls,
    /// These files stay as they are.
    kept: Vec<RelPath>,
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
    let is_theirs = |entry: &Entry| {
        let step = if let Event::CallEnded { step } = entry.event {
            Some(step)
        } else {
            entry.event.step()
        };
        spans.iter().any(|span| Some(span.step.id) == step)
    };
    let mut entries = history
        .index
        .of_kind(EntryKind::Outside, first.previous())?;
    entries.retain(is_theirs);
    Ok(OutsideRestore {
        calls: Calls::new(&entries),
        snapshots: Snapshots::new(entries),
        kept: Vec::new(),
        is_wanted,
    })
}

impl OutsideRestore {
    pub fn is_empty(&self) -> bool {
        self.snapshots.is_empty()
    }

    pub fn covers(&self, path: &RelPath) -> bool {
        self.snapshots.covers(path)
    }
    /// The files that a revert would replace although somebody has changed them since the step.
    pub fn conflicts(&self, session: &Client) -> Result<Vec<Conflict>> {
        let planned = if self.is_wanted {
            self.plan(session)?
        } else {
            None
        };
        let Some((history, plan)) = planned else {
            return Ok(Vec::new());
        };
        let conflict = |path: RelPath| {
            let meta = history
                .live_meta(&path)
                .ok()
                .flatten()
                .filter(|meta| !meta.is_dir())?;
            let step = self.calls.changed_after(&path, meta.ctime)?;
            let reason = "it lies outside the mount, and has changed since".into();
            Some(Conflict {
                path,
                is_outside: true,
                step,
                reason,
                cure: Cure::Side,
            })
        };
        Ok(plan.summary.into_keys().filter_map(conflict).collect())
    }

    pub fn keep(&mut self, conflicts: &[Conflict]) {
        self.kept
            .extend(conflicts.iter().map(|conflict| conflict.path.clone()));
    }
    /// Paths in the plan are relative to `/`.
    pub fn plan(&self, session: &Client) -> Result<Option<(History, Plan)>> {
        if self.snapshots.is_empty() {
            return Ok(None);
        }
        let workspace = &session.workspace;
        let history = History::open(
            &workspace.layout,
            Some(&RootDir::open("/".as_ref()).context("cannot open /")?),
            Timestamp::MAX,
        )?;
        let mounts = mount::mounts()
            .unwrap_or_default()
            .into_iter()
            .flat_map(|mount| [mount.point, mount.store]);
        let spared: Vec<RelPath> = mounts
            .chain([
                workspace.root.clone(),
                workspace.layout.dir.clone(),
                absolute(&state_dir())?,
            ])
            .filter_map(|path| RelPath::from_root(&path))
            .collect();
        let mut plan = self.snapshots.plan(&history, &spared, Default::default())?;
        let stays = |path: &RelPath| {
            self.kept
                .iter()
                .any(|kept| kept.within(path) || path.within(kept))
        };
        plan.actions.retain(|action| !stays(action.path()));
        plan.summary.retain(|path, _| !stays(path));
        Ok(Some((history, plan))
            .filter(|(_, plan)| !plan.summary.is_empty() || !plan.left.is_empty()))
    }

    /// Saves what is there now as part of the rewind in progress, restores, and verifies.
    pub fn restore(&self, session: &Client) -> Result<RestoreOutcome> {
        let Some((history, mut plan)) = self.plan(session)? else {
            return Ok(RestoreOutcome::default());
        };
        let paths: Vec<_> = plan.summary.keys().map(RelPath::absolute).collect();
        let unsaved = session.save_outside(
            None,
            &paths,
            Inside::Captured,
            &Config::last_used(&session.workspace.layout).settings()?,
        )?;
        let unsaved: BTreeMap<RelPath, Doubt> = unsaved
            .into_iter()
            .filter_map(|(path, why)| {
                Some((
                    RelPath::from_root(&path)?,
                    Doubt::Failed(format!("what is there now cannot be saved first: {why}")),
                ))
            })
            .collect();
        let is_unsaved = |path: &RelPath| unsaved.keys().any(|top| path.within(top));
        plan.actions.retain(|action| !is_unsaved(action.path()));
        plan.summary.retain(|path, _| !is_unsaved(path));
        let mut outcome = apply(&history, plan)?;
        for path in self
            .plan(session)?
            .into_iter()
            .flat_map(|(_, plan)| plan.summary.into_keys())
            .filter(|path| !is_unsaved(path))
        {
            outcome.changed.remove(&path);
            outcome.left.entry(path).or_insert(Doubt::Changing);
        }
        outcome.left.extend(unsaved);
        Ok(outcome)
    }
}
