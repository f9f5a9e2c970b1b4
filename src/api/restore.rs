//! The one flow of rewind, undo, redo and revert: prepare, preview, commit, report.
//!
//! Preparing takes no lock, so a question about the preview holds up nobody. Committing changes a
//! path only if it is still as the plan found it.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use schemars::JsonSchema;
use serde::{Serialize, Serializer};

use super::outside::OutsideRestore;
use super::{
    Completion, ConflictReport, PathName, Progress, Report, RevertOptions, StepName, StepRef, Time,
    Unrestored, Workspace, names,
};
use crate::error::Result;
use crate::history::{Doubt, History};
use crate::protocol::Job;
use crate::rewind::review::cautions;
use crate::rewind::{self, Plan, RestoreOutcome, Round, Verb};
use crate::store::Instant;
use crate::sys::{RelPath, holders, process};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum PathAction {
    Create,
    Modify,
    Move,
    Remove,
    Attributes,
}

#[derive(Debug, Clone, Serialize, JsonSchema)]
pub struct RestoredPath {
    pub path: PathName,
    pub action: PathAction,
    /// Where it is moved from.
    pub from: Option<PathName>,
}

/// Paths beyond the mount, which hooks saved.
#[derive(Debug, Default, Clone, Serialize, JsonSchema)]
pub struct OutsideReport {
    /// If not, the paths are only mentioned.
    pub included: bool,
    pub changes: Vec<RestoredPath>,
    pub unrestored: Vec<Unrestored>,
}

#[derive(Debug, Clone, Serialize, JsonSchema)]
pub struct CommitReport {
    pub id: String,
    pub subject: String,
}

/// A program that has a restored file open for writing, or mapped. It may write its old state back.
#[derive(Debug, Clone, Serialize, JsonSchema)]
pub struct HolderReport {
    pub pid: u32,
    pub name: String,
    pub paths: BTreeSet<PathName>,
}

/// What a restore covers.
#[derive(Debug, Clone)]
pub enum RestoreScope {
    Workspace(PathName),
    /// A repository below the workspace's root, and the name that it had, if another.
    Repository(PathName, Option<PathName>),
    Paths,
}

/// What was asked for.
#[derive(Debug, Clone, Serialize, JsonSchema)]
#[serde(untagged)]
pub enum Purpose {
    Rewind {
        time: Time,
        scope: Vec<PathName>,
        #[serde(skip)]
        extent: RestoreScope,
    },
    Undo {
        target: StepRef,
        /// Later steps that only refreshed git's index, wrote caches or appended to ignored files.
        passed_over: Vec<StepRef>,
        #[serde(skip)]
        is_redo: bool,
        #[serde(skip)]
        extent: RestoreScope,
    },
    Revert {
        steps: Vec<StepRef>,
        conflicts: Vec<ConflictReport>,
        /// The later steps that changed the same files.
        overlaps: Vec<StepRef>,
        /// Some conflict is not settled, so nothing can be changed.
        #[serde(skip)]
        is_blocked: bool,
        #[serde(skip)]
        leaves_markers: bool,
    },
}

/// What a restore would do, or has done.
#[derive(Debug, Clone, Serialize, JsonSchema)]
pub struct RestoreReport {
    pub dry_run: bool,
    /// The step that the restore became.
    pub step: Option<StepName>,
    pub changes: Vec<RestoredPath>,
    pub unrestored: Vec<Unrestored>,
    pub outside: OutsideReport,
    /// Left alone by a `skip` rule.
    pub skipped: Vec<PathName>,
    pub lost_commits: Vec<CommitReport>,
    /// Lock files that come back inside `.git`.
    pub lock_files: Vec<PathName>,
    /// Whose steps are taken back, and how many. JSON has the names.
    #[serde(serialize_with = "keys")]
    #[schemars(with = "Vec<String>")]
    pub actors: BTreeMap<String, usize>,
    #[serde(flatten)]
    pub purpose: Purpose,
    /// Work that arrived after the plan was made. It was kept.
    pub newer_work: Vec<PathName>,
    pub held_open: Vec<HolderReport>,
    /// Restored, but for an SELinux label that could not be set.
    pub unlabelled: Vec<PathName>,
    /// A revert that could not be completed has been undone again.
    pub rolled_back: bool,
}

fn keys<S: Serializer>(
    map: &BTreeMap<String, usize>,
    out: S,
) -> std::result::Result<S::Ok, S::Error> {
    out.collect_seq(map.keys())
}

impl Report for RestoreReport {
    fn completion(&self) -> Completion {
        let has_conflicts = matches!(self.purpose, Purpose::Revert { is_blocked, leaves_markers, .. } if is_blocked || leaves_markers);
        let is_whole_outside = self.outside.unrestored.is_empty() || !self.outside.included;
        Completion::whole_if(
            self.unrestored.is_empty() && is_whole_outside && !has_conflicts && !self.rolled_back,
        )
    }
}

fn restored_paths(
    changed: &BTreeMap<RelPath, Verb>,
    name: impl Fn(&RelPath) -> PathName,
) -> Vec<RestoredPath> {
    let one = |(path, verb): (&RelPath, &Verb)| {
        let (action, from) = match verb {
            Verb::Create => (PathAction::Create, None),
            Verb::Remove => (PathAction::Remove, None),
            Verb::Modify => (PathAction::Modify, None),
            Verb::Move { from } => (PathAction::Move, Some(name(from))),
            Verb::Attributes => (PathAction::Attributes, None),
        };
        RestoredPath {
            path: name(path),
            action,
            from,
        }
    };
    changed.iter().map(one).collect()
}

impl RestoreReport {
    fn set_inside(&mut self, outcome: &RestoreOutcome) {
        self.changes = restored_paths(&outcome.changed, |path| path.into());
        (self.unrestored, self.skipped) =
            (Unrestored::list(&outcome.left), names(&outcome.skipped));
        (self.newer_work, self.unlabelled) = (names(&outcome.spared), names(&outcome.unlabelled));
    }

    fn set_outside(&mut self, outcome: &RestoreOutcome) {
        let name = |path: &RelPath| PathName(path.absolute());
        self.outside.changes = restored_paths(&outcome.changed, name);
        self.outside.unrestored = outcome
            .left
            .iter()
            .map(|(path, doubt)| Unrestored {
                path: name(path),
                reason: doubt.to_string(),
            })
            .collect();
    }

    /// Takes out all that would be done.
    pub(super) fn clear_changes(&mut self) {
        (self.changes, self.outside.changes, self.held_open) = Default::default();
        (self.lost_commits, self.lock_files, self.actors) = Default::default();
    }
}

/// A restore that has been planned, and has changed nothing yet.
pub struct Prepared {
    pub(super) report: RestoreReport,
    pub(super) has_work: bool,
    pub(super) needs_confirmation: bool,
    /// For a revert, how to plan it again.
    pub(super) revert: Option<RevertOptions>,
    job: Job,
    seen: Instant,
    pub(super) plan: Plan,
    outside: OutsideRestore,
}

impl Prepared {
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
        self.client.history()
    }

    pub(super) fn prepare(
        &self,
        history: &History,
        job: Job,
        outside: OutsideRestore,
        purpose: Purpose,
    ) -> Result<Prepared> {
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
            lost_commits: cautions
                .commits
                .into_iter()
                .map(|commit| CommitReport {
                    id: commit.id,
                    subject: commit.subject,
                })
                .collect(),
            lock_files: names(&cautions.locks),
            actors: cautions
                .actors
                .into_iter()
                .map(|(actor, steps)| (actor, steps.len()))
                .collect(),
            purpose,
            newer_work: Vec::new(),
            held_open: self.holders(&plan),
            unlabelled: Vec::new(),
            rolled_back: false,
        };
        report.set_inside(&RestoreOutcome::of(&plan));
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
            seen: history.latest()?,
            plan,
            outside,
        })
    }

    /// Call before a question, so that with nothing mounted it does not keep the store locked.
    pub fn pause(&self) {
        self.client.release();
    }

    pub fn commit(&self, prepared: Prepared, progress: Progress<'_>) -> Result<RestoreReport> {
        let committed = match prepared.revert.clone() {
            Some(options) => self.commit_revert(prepared, &options, progress),
            None => self.carry_out(prepared, progress).map(|(report, _)| report),
        };
        self.client.release();
        committed
    }

    /// Also returns whether newer work was in the way.
    pub(super) fn carry_out(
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
            ..
        } = prepared;
        if !has_work {
            return Ok((report, false));
        }
        if !plan.is_fresh() {
            report.held_open = self.holders(&plan);
        }
        let is_outdated = |outcome: &RestoreOutcome| {
            outcome
                .left
                .values()
                .any(|doubt| matches!(doubt, Doubt::Newer | Doubt::Changing))
        };
        let goes_on = revert.is_none() && matches!(report.purpose, Purpose::Rewind { .. });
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
        report.set_inside(&outcome);
        Ok((report, is_outdated(&outcome)))
    }

    fn holders(&self, plan: &Plan) -> Vec<HolderReport> {
        let planned = |path: &Path| {
            let name = path.as_os_str().as_bytes();
            let path = self.location().relative(
                std::ffi::OsStr::from_bytes(name.strip_suffix(b" (deleted)").unwrap_or(name))
                    .as_ref(),
            )?;
            plan.summary
                .get(&path)
                .is_some_and(|verb| *verb != Verb::Attributes)
                .then(|| PathName::from(&path))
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
