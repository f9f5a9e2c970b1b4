//! The one flow of rewind, undo, redo and revert: prepare, preview, commit, report.
//!
//! Preparing takes no lock, so a question about the preview holds up nobody. Committing changes a
//! path only if it is still as the plan found it.

use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::options::RevertOptions;
use super::outside::OutsideRestore;
use super::report::{HolderReport, OutsideReport, Purpose, RestoreReport};
use crate::api::report::{PathName, Progress, PromptRef, StepName, Unrestored, UseError};
use crate::api::workspace::{Scope, View, Workspace};
use crate::client::{Client, Inside};
use crate::error::Result;
use crate::history::History;
use crate::location::Location;
use crate::protocol::{Job, Request};
use crate::rewind::fate::{Fate, Fates};
use crate::rewind::review::cautions;
use crate::rewind::{self, Doubts, Goal, Plan, RestoreOutcome, Round, Verb, Versions};
use crate::store::{Instant, Reversal, Review, StepKind, StepSpan};
use crate::sys::{RelPath, holders, process};
use crate::tree::Doubt;

/// A restore that has been planned, and has changed nothing yet.
pub struct Prepared {
    pub(in crate::api) report: RestoreReport,
    pub(in crate::api) has_work: bool,
    pub(in crate::api) needs_confirmation: bool,
    /// For a revert, how to plan it again.
    pub(in crate::api) revert: Option<RevertOptions>,
    pub(in crate::api) job: Job,
    pub(super) scope: Scope,
    /// What history cannot give, and no plan comes across.
    doubts: Doubts,
    pub(super) seen: Instant,
    pub(in crate::api) plan: Plan,
    pub(super) outside: OutsideRestore,
    git_part: Option<Box<GitPart>>,
    /// A directory to touch, so that a restore which changes no file is a step all the same.
    touches: Option<RelPath>,
}

/// What a restore of a worktree does in the workspace of its repository.
pub(super) struct GitPart {
    pub location: Location,
    pub prepared: Prepared,
}

impl GitPart {
    /// Saves the files as a part of the worktree's own step first, so that an undo there has them.
    fn apply(self, worktree: &Workspace) -> Result<RestoreReport> {
        let (place, planned) = (
            self.location.place().to_owned(),
            self.prepared.plan.summary.keys(),
        );
        let paths = Vec::from_iter(planned.map(|path| place.join(path.as_path())));
        (worktree.client).save_outside(None, &paths, Inside::Captured, &worktree.settings()?)?;
        let keeper = Workspace::with(Client::open(self.location)?, place);
        apply(&keeper, self.prepared, &|_, _| ()).map(|(report, _)| report)
    }
}

impl Prepared {
    pub(in crate::api) fn add_doubts(&mut self, mut doubts: Doubts) {
        self.doubts.append(&mut doubts);
        self.report
            .set_inside(&RestoreOutcome::of(&self.plan), &self.scope, &self.doubts);
    }

    /// Has it make a step in `dir` even if it changes no file.
    pub(in crate::api) fn insist_on_step(&mut self, dir: RelPath) {
        if !self.has_work {
            (self.has_work, self.touches) = (true, Some(dir));
        }
    }

    /// Call it last, since `add_doubts` writes the lists of paths anew.
    pub(super) fn add_git_part(&mut self, part: GitPart) {
        let (report, theirs) = (&mut self.report, &part.prepared.report);
        report.changes.extend_from_slice(&theirs.changes);
        report.lost_commits.extend_from_slice(&theirs.lost_commits);
        report.lock_files.extend_from_slice(&theirs.lock_files);
        if part.prepared.has_work {
            report.unrestored.extend_from_slice(&theirs.unrestored);
            (self.has_work, self.git_part) = (true, Some(part.into()));
        } else {
            report.uncovered.extend_from_slice(&theirs.unrestored);
        }
    }

    /// The versions that it replaces in the workspace of the worktree's repository.
    pub(super) fn replaced_in_git(&self) -> Versions {
        let part = self.git_part.as_ref();
        part.map(|it| it.prepared.plan.replaces.clone())
            .unwrap_or_default()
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

/// History to plan on: no restore is half done in it, and it has the stores to shared mappings.
pub(in crate::api) fn settled_history(workspace: &Workspace) -> Result<History> {
    workspace.client.finish_pending()?;
    workspace.client.flush_mappings();
    let mut history = workspace.history()?;
    history.overmounted = workspace.client.overmounted()?;
    Ok(history)
}

/// A job that reverts no steps. `unseen` is as in `Job`.
pub(in crate::api) fn job(goal: Goal, kind: StepKind, command: &str, unseen: bool) -> Job {
    let deep = goal.targets.iter().filter(|target| target.deep);
    let names = deep.flat_map(|target| {
        let from = target.want.origin().map(|(from, _)| from);
        let names = from.filter(|from| **from != target.path).into_iter();
        (names.chain([&target.path])).map(|name| (name.clone(), target.want.at().seq))
    });
    Job {
        reversal: Reversal {
            paths: names.collect(),
            keeps_git: goal.keep_git,
            ..Reversal::default()
        },
        goal,
        command: command.into(),
        kind,
        reverts: Vec::new(),
        unseen,
    }
}

/// The prompts of some steps, oldest first, but for those that have been taken back already.
fn standing_prompts(view: View<'_>, spans: &[StepSpan]) -> Result<Vec<PromptRef>> {
    let fates = Fates::load(view.history, &view.scope.unlisted)?;
    let mut standing = Vec::new();
    for prompt in PromptRef::of_steps(spans) {
        if fates.of(&view.history.steps().of(prompt.id.0)?)? != Fate::Gone {
            standing.push(prompt);
        }
    }
    Ok(standing)
}

pub(super) fn prepare(
    view: View<'_>,
    job: Job,
    mut outside: OutsideRestore,
    purpose: Purpose,
) -> Result<Prepared> {
    let (workspace, history, scope) = (view.workspace, view.history, view.scope.clone());
    if outside.is_wanted
        && !outside.is_empty()
        && workspace.location().settings_source().is_anothers()
    {
        return Err(UseError::OutsideAsRoot.into());
    }
    let plan = rewind::plan(history, &job.goal, &Round::first(&job.goal, &job.kind))?;
    let cautions = cautions(history, &job.goal, &plan)?;
    let mut report = RestoreReport {
        prompts: match purpose.goes_back_in_time() {
            true => standing_prompts(view, &cautions.prompted)?,
            false => Vec::new(),
        },
        dry_run: false,
        step: None,
        changes: Vec::new(),
        unrestored: Vec::new(),
        uncovered: Vec::new(),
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
        held_open: holders(workspace, &plan, &scope),
        unlabelled: Vec::new(),
        rolled_back: false,
        offers_unseen: false,
        has_unseen: false,
    };
    report.set_inside(&RestoreOutcome::of(&plan), &scope, &Doubts::new());
    report.set_outside(&outside.preview(&workspace.client)?);
    let has_work = !plan.actions.is_empty()
        || !plan.finally.is_empty()
        || (outside.is_wanted && !report.outside.changes.is_empty())
        || plan.left.values().any(Doubt::may_pass);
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
        git_part: None,
        touches: None,
    })
}

/// Also returns whether newer work in the mount was in the way.
pub(super) fn apply(
    workspace: &Workspace,
    prepared: Prepared,
    progress: Progress<'_>,
) -> Result<(RestoreReport, bool)> {
    let (mut report, plan, outside) = (prepared.report, prepared.plan, prepared.outside);
    let (client, scope) = (&workspace.client, prepared.scope);
    let mut reversal = prepared.job.reversal.clone();
    if !prepared.has_work {
        if !reversal.steps.is_empty() && report.outside.changes.is_empty() {
            client.call(Request::Review(Review::TakenBack(reversal)))?;
        }
        return Ok((report, false));
    }
    if !plan.is_fresh() {
        report.held_open = holders(workspace, &plan, &scope);
    }
    let is_outdated = |outcome: &RestoreOutcome| {
        let mut doubts = outcome.left.values();
        doubts.any(|doubt| matches!(doubt, Doubt::Newer | Doubt::Changing))
    };
    let goes_on = report.purpose.goes_back_in_time();
    let mut reaches_outside = outside.is_wanted && !report.outside.changes.is_empty();
    if reaches_outside && !goes_on {
        let mut stopped = RestoreOutcome::default();
        outside.plan_shown(client, &mut stopped.left)?;
        if !stopped.left.is_empty() {
            report.clear_changes();
            report.set_outside(&stopped);
            return Ok((report, false));
        }
    }
    let (mut git_part, mut git_done) = (prepared.git_part, None);
    let also = &mut |inside: &RestoreOutcome| {
        if let Some(dir) = &prepared.touches {
            client.touch(dir)?;
        }
        if let Some(part) = git_part.take_if(|_| goes_on || inside.left.is_empty()) {
            git_done = Some((PathName::from(part.location.place()), part.apply(workspace)));
        }
        reaches_outside &= goes_on || !is_outdated(inside);
        if reaches_outside {
            report.set_outside(&outside.restore(client)?);
        }
        Ok(())
    };
    let (step, outcome) = client.restore(prepared.job, (prepared.seen, plan), progress, also)?;
    if outcome.changed.is_empty() && !reaches_outside && is_outdated(&outcome) {
        report.clear_changes();
    } else {
        report.step = Some(StepName(step));
    }
    if !outcome.left.is_empty() || !outcome.spared.is_empty() {
        reversal.by = Some(step);
        let left = outcome.left.keys().chain(&outcome.spared).cloned();
        // A directory that may have had more entries has been restored as far as they are known.
        let is_file = |path: &_| !matches!(outcome.left.get(path), Some(Doubt::Entries(_)));
        reversal.except.extend(left.filter(is_file));
        // The restore is done, and must be reported whatever becomes of this.
        _ = client.call(Request::Review(Review::TakenBack(reversal)));
    }
    report.set_inside(&outcome, &scope, &prepared.doubts);
    match git_done {
        Some((_, Ok(mut done))) => {
            report.changes.append(&mut done.changes);
            report.unrestored.append(&mut done.unrestored);
        }
        Some((place, Err(err))) => report.unrestored.push(Unrestored::new(place, err)),
        None => {}
    }
    Ok((report, is_outdated(&outcome)))
}

fn holders(workspace: &Workspace, plan: &Plan, scope: &Scope) -> Vec<HolderReport> {
    let planned = |path: &Path| {
        let name = path.as_os_str().as_bytes();
        let path = workspace.location().relative(
            std::ffi::OsStr::from_bytes(name.strip_suffix(b" (deleted)").unwrap_or(name)).as_ref(),
        )?;
        plan.summary
            .get(&path)
            .is_some_and(|verb| *verb != Verb::Attributes)
            .then(|| scope.name(&path))
    };
    let dirs = BTreeSet::from([workspace.location().place(), &workspace.location().root]);
    let holder = |pid: u32| {
        let open = holders::open_files(pid, false, |path| planned(path).is_some());
        let mapped = dirs
            .iter()
            .flat_map(|dir| holders::mappings_below(pid, dir));
        let mapped = mapped.map(|it| it.path);
        let paths = open.map(|held| held.path).chain(mapped);
        let paths: BTreeSet<PathName> = paths.filter_map(|path| planned(&path)).collect();
        let name = (!paths.is_empty()).then(|| process::stat(pid))??.name;
        (name != "overlayd" && name != "overlayctl").then_some(HolderReport { pid, name, paths })
    };
    if plan.summary.is_empty() {
        Vec::new()
    } else {
        process::all().filter_map(holder).collect()
    }
}
