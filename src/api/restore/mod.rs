//! The one flow of rewind, undo, redo and revert: prepare, preview, commit, report.
//!
//! Preparing takes no lock, so a question about the preview holds up nobody. Committing changes a
//! path only if it is still as the plan found it.

mod report;
mod stale;

pub use stale::Stamp;

use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::outside::OutsideRestore;
use super::{PathName, Progress, RevertOptions, StepName, Workspace};
use crate::api::UseError;
use crate::api::scope::Scope;
use crate::error::Result;
use crate::history::{Doubt, History};
use crate::protocol::Job;
use crate::rewind::review::cautions;
use crate::rewind::{self, Doubts, Plan, RestoreOutcome, Round, Verb};
use crate::store::Instant;
use crate::sys::{holders, process};

pub use report::{
    CommitReport, HolderReport, OutsideReport, PathAction, Purpose, RestoreReport, RestoreScope,
    RestoredPath,
};

/// A restore that has been planned, and has changed nothing yet.
pub struct Prepared {
    pub(super) report: RestoreReport,
    pub(super) has_work: bool,
    pub(super) needs_confirmation: bool,
    /// For a revert, how to plan it again.
    pub(super) revert: Option<RevertOptions>,
    pub(super) job: Job,
    scope: Scope,
    /// What history cannot give, and no plan comes across.
    doubts: Doubts,
    seen: Instant,
    pub(super) plan: Plan,
    outside: OutsideRestore,
}

impl Prepared {
    pub(super) fn add_doubts(&mut self, mut doubts: Doubts) {
        self.doubts.append(&mut doubts);
        self.report
            .set_inside(&RestoreOutcome::of(&self.plan), &self.scope, &self.doubts);
    }
    pub fn preview(&self) -> &RestoreReport {
        &self.report
    }

    /// The report of a dry run.
    pub fn into_preview(self) -> RestoreReport {
        RestoreReport {
            dry_run: true,
            ..self.report
        }
    }

    pub fn has_work(&self) -> bool {
        self.has_work
    }

    /// Whether a person should see the preview first.
    pub fn needs_confirmation(&self) -> bool {
        self.has_work && self.needs_confirmation
    }
}

impl Workspace {
    /// History to plan on: no restore is half done in it, and it has the stores to shared mappings.
    pub(super) fn settled_history(&self) -> Result<History> {
        self.client.finish_pending()?;
        self.client.flush_mappings();
        let mut history = self.history()?;
        history.overmounted = self.client.overmounted()?;
        Ok(history)
    }

    pub(super) fn prepare(
        &self,
        history: &History,
        scope: Scope,
        job: Job,
        outside: OutsideRestore,
        purpose: Purpose,
    ) -> Result<Prepared> {
        if outside.is_wanted
            && !outside.is_empty()
            && self.location().settings_source().is_anothers()
        {
            return Err(UseError::OutsideAsRoot.into());
        }
        let plan = rewind::plan(history, &job.goal, &Round::first(&job.goal, &job.kind))?;
        let cautions = cautions(history, &job.goal, &plan)?;
        let mut report = RestoreReport {
            dry_run: false,
            step: None,
            changes: Vec::new(),
            unrestored: Vec::new(),
            outside: OutsideReport {
                included: outside.is_wanted,
                ..OutsideReport::default()
            },
            skipped: Vec::new(),
            lost_commits: cautions.commits.into_iter().map(Into::into).collect(),
            lock_files: scope.names(&cautions.locks),
            sessions: cautions.sessions.into_iter().map(Into::into).collect(),
            elsewhere: Vec::new(),
            other_worktrees: Vec::new(),
            actors: cautions
                .actors
                .into_iter()
                .map(|(actor, steps)| (actor, steps.len()))
                .collect(),
            purpose,
            newer_work: Vec::new(),
            held_open: self.holders(&plan, &scope),
            unlabelled: Vec::new(),
            rolled_back: false,
            offers_unseen: false,
            has_unseen: false,
        };
        report.set_inside(&RestoreOutcome::of(&plan), &scope, &Doubts::new());
        report.set_outside(
            &outside
                .plan(&self.client)?
                .map_or_else(RestoreOutcome::default, |(_, plan)| {
                    RestoreOutcome::of(&plan)
                }),
        );
        let has_work = !plan.actions.is_empty()
            || !plan.finally.is_empty()
            || (outside.is_wanted && !report.outside.changes.is_empty())
            || plan
                .left
                .values()
                .any(|doubt| matches!(doubt, Doubt::Unreadable(_) | Doubt::Changing));
        Ok(Prepared {
            report,
            has_work,
            needs_confirmation: false,
            revert: None,
            job,
            scope,
            doubts: Doubts::new(),
            seen: history.latest()?,
            plan,
            outside,
        })
    }

    /// Call before a question, so that with nothing mounted it does not keep the store locked.
    pub fn pause(&self) {
        self.acting().client.release();
    }

    pub fn commit(&self, prepared: Prepared, progress: Progress<'_>) -> Result<RestoreReport> {
        if self.successor.is_some() {
            return self.acting().commit(prepared, progress);
        }
        let committed = match prepared.revert.clone() {
            Some(options) => self.commit_revert(prepared, &options, progress),
            None => self.apply(prepared, progress).map(|(report, _)| report),
        };
        self.client.release();
        committed
    }

    /// Also returns whether newer work was in the way.
    pub(super) fn apply(
        &self,
        prepared: Prepared,
        progress: Progress<'_>,
    ) -> Result<(RestoreReport, bool)> {
        let Prepared {
            mut report,
            has_work,
            job,
            seen,
            plan,
            outside,
            revert,
            scope,
            doubts,
            ..
        } = prepared;
        if !has_work {
            return Ok((report, false));
        }
        if !plan.is_fresh() {
            report.held_open = self.holders(&plan, &scope);
        }
        let is_outdated = |outcome: &RestoreOutcome| {
            outcome
                .left
                .values()
                .any(|doubt| matches!(doubt, Doubt::Newer | Doubt::Changing))
        };
        let goes_on = revert.is_none()
            && matches!(
                report.purpose,
                Purpose::Rewind { .. } | Purpose::Restore { .. }
            );
        let mut reaches_outside = outside.is_wanted && !report.outside.changes.is_empty();
        let also = &mut |inside: &RestoreOutcome| {
            reaches_outside &= goes_on || !is_outdated(inside);
            if reaches_outside {
                outside
                    .restore(&self.client)
                    .map(|done| report.set_outside(&done))
            } else {
                Ok(())
            }
        };
        let (step, outcome) = self.client.restore(job, (seen, plan), progress, also)?;
        if outcome.changed.is_empty() && !reaches_outside && is_outdated(&outcome) {
            report.clear_changes();
        } else {
            report.step = Some(StepName(step));
        }
        report.set_inside(&outcome, &scope, &doubts);
        Ok((report, is_outdated(&outcome)))
    }

    fn holders(&self, plan: &Plan, scope: &Scope) -> Vec<HolderReport> {
        let planned = |path: &Path| {
            let name = path.as_os_str().as_bytes();
            let path = self.location().relative(
                std::ffi::OsStr::from_bytes(name.strip_suffix(b" (deleted)").unwrap_or(name))
                    .as_ref(),
            )?;
            plan.summary
                .get(&path)
                .is_some_and(|verb| *verb != Verb::Attributes)
                .then(|| scope.name(&path))
        };
        let holder = |pid: u32| {
            let open = holders::open_files(pid, false, |path| planned(path).is_some())
                .map(|held| held.path);
            let mapped = holders::mappings(pid)
                .into_iter()
                .map(|mapping| mapping.path);
            let paths: BTreeSet<PathName> = open
                .chain(mapped)
                .filter_map(|path| planned(&path))
                .collect();
            let name = (!paths.is_empty()).then(|| process::stat(pid))??.name;
            (name != "overlayd" && name != "overlayctl").then_some(HolderReport {
                pid,
                name,
                paths,
            })
        };
        if plan.summary.is_empty() {
            Vec::new()
        } else {
            process::all().filter_map(holder).collect()
        }
    }
}

/// Finishes the restore that a process has died in the middle of.
pub fn finish_interrupted_restore(dir: &Path) -> Result<()> {
    Workspace::open(dir)?.client.finish_pending().map(drop)
}
