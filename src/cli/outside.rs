//! The part of a rewind, undo or revert that lies outside the mount.

use std::collections::BTreeMap;

use crate::daemon::{Config, Session, absolute, state_dir};
use crate::error::{Context, Result};
use crate::history::{Doubt, History};
use crate::rewind::outside::{Snapshots, apply};
use crate::rewind::{Outcome, Plan};
use crate::store::{EntryKind, Instant, StepSpan};
use crate::sys::{RelPath, Timestamp, Tree, mount};

#[derive(Debug, Default)]
pub struct Outside {
    snapshots: Snapshots,
    /// `--outside` was given. Without it, the paths are only mentioned.
    pub is_wanted: bool,
}

pub fn since(history: &History, at: Instant, is_wanted: bool) -> Result<Outside> {
    Ok(Outside { snapshots: Snapshots::new(history.index.of_kind(EntryKind::Outside, at.seq)?), is_wanted })
}

pub fn of_steps(history: &History, spans: &[StepSpan], is_wanted: bool) -> Result<Outside> {
    let Some(first) = spans.iter().map(|span| span.first).min() else { return Ok(Outside::default()) };
    let entries = history.index.of_kind(EntryKind::Outside, first.previous())?.into_iter();
    Ok(Outside {
        snapshots: Snapshots::new(
            entries.filter(|entry| spans.iter().any(|span| Some(span.step.id) == entry.event.step())),
        ),
        is_wanted,
    })
}

impl Outside {
    /// Paths in the plan are relative to `/`.
    pub fn plan(&self, session: &Session) -> Result<Option<(History, Plan)>> {
        if self.snapshots.is_empty() {
            return Ok(None);
        }
        let workspace = &session.workspace;
        let history = History::open(
            &workspace.layout,
            Some(&Tree::open("/".as_ref()).context("cannot open /")?),
            Timestamp::MAX,
        )?;
        let mounts = mount::mounts().unwrap_or_default().into_iter().flat_map(|mount| [mount.point, mount.store]);
        let spared: Vec<RelPath> = mounts
            .chain([workspace.root.clone(), workspace.layout.dir.clone(), absolute(&state_dir())?])
            .filter_map(|path| RelPath::from_root(&path))
            .collect();
        let plan = self.snapshots.plan(&history, &spared)?;
        Ok(Some((history, plan)).filter(|(_, plan)| !plan.summary.is_empty() || !plan.left.is_empty()))
    }

    /// Saves what is there now as part of the rewind in progress, restores, and verifies.
    pub fn restore(&self, session: &Session) -> Result<Outcome> {
        let Some((history, mut plan)) = self.plan(session)? else { return Ok(Outcome::default()) };
        let paths: Vec<_> = plan.summary.keys().map(RelPath::absolute).collect();
        let unsaved = session.save_outside(None, &paths, &Config::last_used(&session.workspace.layout).settings()?)?;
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
