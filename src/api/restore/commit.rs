//! Commits a prepared restore. A revert is all or nothing, so it may be planned again or rolled back.

use super::options::{RevertOptions, StepChoice};
use super::prepared::{Prepared, apply};
use super::report::RestoreReport;
use super::revert::{CheckReport, Tries, plan_until_still, prepare_revert};
use crate::api::report::{Progress, StepName, UseError};
use crate::api::workspace::{Breadth, Workspace};
use crate::error::Result;
use crate::rewind::merge::OnConflict;
use std::path::Path;

pub fn commit(
    workspace: &Workspace,
    prepared: Prepared,
    progress: Progress<'_>,
) -> Result<RestoreReport> {
    if workspace.successor.is_some() {
        return commit(workspace.acting(), prepared, progress);
    }
    let committed = match prepared.revert.clone() {
        Some(options) => commit_revert(workspace, prepared, &options, progress),
        None => apply(workspace, prepared, progress).map(|(report, _)| report),
    };
    workspace.client.release();
    committed
}

/// A save that lands between the plan and its write is merged, by planning again.
pub(in crate::api) fn commit_revert(
    workspace: &Workspace,
    mut prepared: Prepared,
    options: &RevertOptions,
    progress: Progress<'_>,
) -> Result<RestoreReport> {
    let (mut tries, seen) = (Tries::new(), options.seen.or(Some(prepared.seen.seq)));
    let again = RevertOptions {
        seen,
        busy_since: options.busy_since.or(Some(prepared.seen.seq)),
        ..options.clone()
    };
    loop {
        let (mut report, is_outdated) = apply(workspace, prepared, progress)?;
        // What a roll-back has not done yet, its next plan will.
        let is_partial = !report.unrestored.is_empty() && !options.is_roll_back;
        if let Some(step) = report.step.filter(|_| is_partial) {
            roll_back(workspace, step, "it could not be completed")?;
            report.rolled_back = true;
        }
        if !is_outdated || !tries.allow_another() {
            return Ok(report);
        }
        prepared = match plan_until_still(workspace, &again, &mut tries) {
            Err(err) if matches!(err.cause(), Some(UseError::WentOn)) => return Ok(report),
            prepared => prepared?,
        };
        // To settle a conflict that way would replace the save.
        if options.choices().has(OnConflict::Theirs)
            && !prepared.report.purpose.conflicts().is_empty()
        {
            return Ok(report);
        }
    }
}

/// Undoes a revert, inside the mount and outside, and keeps what has been changed since.
pub fn roll_back(workspace: &Workspace, step: StepName, why: &str) -> Result<()> {
    if workspace.client.history()?.index.step(step.0)?.is_none() {
        return Ok(());
    }
    let command = format!("overlayctl revert ({why})");
    let options = RevertOptions {
        breadth: Breadth {
            all: true,
            outside: true,
        },
        is_roll_back: true,
        ..RevertOptions::new(StepChoice::Named(vec![step.into()]), command)
    };
    let report = commit(workspace, prepare_revert(workspace, &options)?, &|_, _| ())?;
    let conflicts = report.purpose.conflicts().iter();
    let left = report.unrestored.iter().chain(&report.outside.unrestored);
    let mut obstacles = conflicts
        .map(|it| (&it.path, &it.reason))
        .chain(left.map(|it| (&it.path, &it.reason)));
    let Some((path, reason)) = obstacles.next() else {
        return Ok(());
    };
    Err(UseError::CannotRollBack {
        step,
        why: why.into(),
        path: path.clone(),
        reason: reason.clone(),
    }
    .into())
}

/// Runs a shell command, whose output goes to standard error, and undoes the revert `step` if it fails.
pub fn check_revert(workspace: &Workspace, step: StepName, script: &str) -> Result<CheckReport> {
    let mut command = std::process::Command::new("sh");
    command.args(["-c", script]).current_dir(&workspace.dir);
    crate::sys::process::unblock_signals_in(command.stdout(std::io::stderr()));
    let failure = match command.status() {
        Ok(status) if status.success() => return Ok(CheckReport { failure: None }),
        Ok(status) => status.to_string(),
        Err(err) => err.to_string(),
    };
    roll_back(workspace, step, "its check failed").map(|()| CheckReport {
        failure: Some(failure),
    })
}

/// Finishes the restore that a process has died in the middle of.
pub fn finish_interrupted_restore(dir: &Path) -> Result<()> {
    Workspace::open(dir)?.client.finish_pending().map(drop)
}
