//! A merge as a restore: previewed and carried out like a revert, and as that, all or nothing.

use super::commit::roll_back;
use super::outside::of_steps;
use super::prepared::{Prepared, apply, job, prepare};
use super::report::{MergeConflict, MergeSummary, Purpose, RestoreReport};
use crate::api::report::Progress;
use crate::api::workspace::{View, Workspace};
use crate::error::Result;
use crate::rewind::Goal;
use crate::rewind::choices::Choices;
use crate::rewind::merge::{ConflictChoice, OnConflict};
use crate::store::{Reversal, StepKind};
use crate::tree::Doubt;

/// `summary` has the conflicts that went into `goal`.
pub(in crate::api) fn prepare_merged(
    view: View<'_>,
    (goal, mut summary): (Goal, MergeSummary),
    choices: &Choices,
    command: &str,
) -> Result<Prepared> {
    let mut job = job(goal, StepKind::Merge, command, true);
    job.reversal = Reversal::default();
    let outside = of_steps(view.history, &[], false)?;
    let mut prepared = prepare(view, job, outside, Purpose::Merge(summary.clone()))?;
    // Whatever the plan cannot do counts as a conflict.
    let mut left = Vec::from_iter(prepared.plan.left.clone());
    left.retain(|(_, doubt)| !matches!(doubt, Doubt::Unreadable(_)));
    summary
        .conflicts
        .extend(left.iter().map(|(path, doubt)| MergeConflict {
            path: view.scope.name(path),
            reason: doubt.to_string(),
            lines: Vec::new(),
            settlement: choices.settlement(path, ConflictChoice::Nothing, &[]),
            choice: match doubt {
                Doubt::Changing => ConflictChoice::Retry,
                _ => ConflictChoice::Nothing,
            },
        }));
    let settlements = || summary.conflicts.iter().map(|it| &it.settlement);
    summary.is_blocked = !settlements().all(|it| it.is_complete());
    summary.leaves_markers = settlements().any(|it| it.has(OnConflict::Markers));
    if summary.is_blocked {
        prepared.has_work = false;
        prepared.report.clear_changes();
        prepared.report.unrestored.clear();
    }
    prepared.report.purpose = Purpose::Merge(summary);
    Ok(prepared)
}

/// Also returns whether newer work was in the way, so that merging again may succeed.
pub(in crate::api) fn commit_merged(
    workspace: &Workspace,
    prepared: Prepared,
    progress: Progress<'_>,
) -> Result<(RestoreReport, bool)> {
    let (mut report, is_outdated) = apply(workspace, prepared, progress)?;
    if let Some(step) = report.step.filter(|_| !report.unrestored.is_empty()) {
        roll_back(workspace, step, "the merge could not be completed")?;
        report.rolled_back = true;
    }
    Ok((report, is_outdated))
}
