//! Brings what a fork has changed into a checkout, and moves the fork's base on.

use std::path::PathBuf;

use super::find::{Fork, checkout, git_dirs, note};
use crate::api::report::{Completion, Progress, Report, Time};
use crate::api::restore::{
    CommitReport, MergeConflict, MergeSummary, OverlapReport, Prepared, Purpose, RestoreReport,
    commit_merged, prepare_merged, settled_history,
};
use crate::api::workspace::{View, Workspace, locate};
use crate::error::Result;
use crate::fork::Relocation;
use crate::fork::merge::{Bases, Merge, Sides};
use crate::fork::worktree::Git;
use crate::policy::Action;
use crate::rewind::choices::{Choices, Chosen};
use crate::rewind::merge::{ConflictChoice, OnConflict};
use crate::store::{ForkEvent, ForkId, ForkMerge, Instant};
use crate::sys::RelPath;

/// A merge is planned this many times if files on either side keep being saved meanwhile.
const MOST_TRIES: usize = 10;

#[derive(Debug, Clone)]
pub struct MergeOptions {
    pub fork: PathBuf,
    pub on_conflict: OnConflict,
    pub dry_run: bool,
    /// What the log is to call the step.
    pub command: String,
}

/// Also returns what history is to say of the merge once it is done, unless the fork has nothing new.
fn prepare(
    workspace: &Workspace,
    (fork, upto): (&Fork, Instant),
    options: &MergeOptions,
    choices: &Choices,
) -> Result<(Prepared, Option<ForkMerge>)> {
    let history = workspace.rechecked_snapshot(true)?;
    let top = checkout(workspace, &history, &[])?;
    let Bases {
        whole: bases,
        newer,
    } = fork.bases_for(workspace, &history, &top)?;
    let base = bases.last().map_or(fork.began, |base| base.theirs);
    let changes = fork.changes_since((base, &newer), upto)?;
    let (history, place) = (settled_history(workspace)?, workspace.place_of(&top));
    let sides = Sides {
        ours: &history,
        top: &top,
        skip_rules: &history.skips_since(history.latest()?)?,
        theirs: &fork.history,
        their_top: &fork.workspace.here(),
        bases: &bases,
        is_origin: fork
            .origin_in(&history)?
            .is_some_and(|(origin, _)| origin == top),
        upto,
        relocation: Relocation {
            from: vec![fork.dir().into()],
            to: place.clone(),
        },
    };
    let Merge {
        goal,
        conflicts: found,
        kept_logs,
        ..
    } = crate::fork::merge::merge(&sides, &changes, choices)?;
    let scope = workspace.scope(&history, &[], false)?;
    let [theirs, ours] = [fork.dir(), &place].map(|dir| git_dirs(dir).map(|git| Git(git.own)));
    let theirs = theirs.filter(|_| fork.start.branch.is_some());
    let commits = (theirs.iter())
        .flat_map(|git| git.commits_since(fork.start.commit.as_deref(), ours.as_ref()));
    let found = found.into_iter().map(|conflict| {
        let settlement = choices.settlement(&conflict.path, conflict.choice, &conflict.overlaps);
        MergeConflict {
            path: scope.name(&conflict.path),
            lines: OverlapReport::all(&conflict.overlaps, &settlement),
            settlement,
            reason: conflict.reason,
            choice: conflict.choice,
        }
    });
    let mut skip_rules = fork
        .workspace
        .settings()?
        .path_rules()?
        .patterns(Action::Skip);
    skip_rules.retain(|pattern| !pattern.starts_with('/') || sides.their_top.is_root());
    let summary = MergeSummary {
        fork: fork.dir().into(),
        base: Time(base.time),
        conflicts: found.collect(),
        branch: theirs.as_ref().and_then(Git::branch),
        commits: commits
            .map(|(id, subject)| CommitReport { id, subject })
            .collect(),
        skip_rules,
        kept_logs: scope.names(&kept_logs),
        is_blocked: false,
        leaves_markers: false,
    };
    let view = View::new(workspace, &history, &scope);
    let mut prepared = prepare_merged(view, (goal, summary), choices, &options.command)?;
    // To settle conflicts is a decision, which `undo` must find before the work that it was made for.
    if !conflicts(prepared.preview()).is_empty() && !is_blocked(prepared.preview()) {
        prepared.insist_on_step(top.clone());
    }
    let merge = ForkMerge {
        into: top.clone(),
        fork: RelPath::from_root(fork.dir()).unwrap_or_default(),
        from: base,
        upto,
        step: None,
    };
    Ok((prepared, (!changes.is_empty()).then_some(merge)))
}

fn conflicts(report: &RestoreReport) -> &[MergeConflict] {
    match &report.purpose {
        Purpose::Merge(summary) => &summary.conflicts,
        _ => &[],
    }
}

fn is_blocked(report: &RestoreReport) -> bool {
    matches!(&report.purpose, Purpose::Merge(summary) if summary.is_blocked)
}

/// A merge that has been planned, and has changed nothing yet.
pub struct PreparedMerge {
    pub files: Prepared,
    fork: ForkId,
    merge: Option<ForkMerge>,
}

/// `chosen` settles single conflicts. What is planned as a dry run is not for committing.
pub fn prepare_merge(
    workspace: &Workspace,
    options: &MergeOptions,
    chosen: &Chosen,
) -> Result<PreparedMerge> {
    let mut prepared = plan(workspace, options, chosen.clone())?;
    for _ in 1..MOST_TRIES {
        if !is_busy(prepared.files.preview()) {
            break;
        }
        prepared = plan(workspace, options, chosen.clone())?;
    }
    Ok(prepared)
}

/// Whether a file changed while it was being read.
fn is_busy(report: &RestoreReport) -> bool {
    (conflicts(report).iter()).any(|it| it.choice == ConflictChoice::Retry)
}

fn plan(workspace: &Workspace, options: &MergeOptions, chosen: Chosen) -> Result<PreparedMerge> {
    let mut fork = Fork::open(&locate(&workspace.dir, &options.fork)?)?;
    fork.workspace.client.finish_pending()?;
    fork.workspace.client.flush_mappings();
    fork.history = fork.workspace.rechecked_snapshot(true)?;
    let mut upto = fork.history.last_instant()?;
    if !options.dry_run {
        upto = note(&fork.workspace, fork.id, ForkEvent::Read)?;
        fork.history = fork.workspace.snapshot()?;
    }
    let (usual, id) = (options.on_conflict, fork.id);
    let (files, merge) = prepare(
        workspace,
        (&fork, upto),
        options,
        &Choices { usual, chosen },
    )?;
    Ok(PreparedMerge {
        files,
        fork: id,
        merge,
    })
}

impl PreparedMerge {
    /// Also returns whether newer work was in the way.
    pub fn commit(
        self,
        workspace: &Workspace,
        progress: Progress<'_>,
    ) -> Result<(RestoreReport, bool)> {
        let (report, is_outdated) = commit_merged(workspace, self.files, progress)?;
        let is_done = !is_blocked(&report) && !report.rolled_back && report.unrestored.is_empty();
        if let Some(merge) = self.merge.filter(|_| is_done) {
            let step = report.step.map(|step| step.0);
            note(
                workspace,
                self.fork,
                ForkEvent::Merged(ForkMerge { step, ..merge }),
            )?;
        }
        Ok((report, is_outdated))
    }
}

/// Also returns whether another try may do better.
fn try_merge(
    workspace: &Workspace,
    options: &MergeOptions,
    (is_first, progress): (bool, Progress<'_>),
) -> Result<(RestoreReport, bool)> {
    let prepared = plan(workspace, options, Chosen::new())?;
    let found = conflicts(prepared.files.preview());
    let is_busy = is_busy(prepared.files.preview());
    // To settle a conflict that way would replace the save that stopped the try before.
    let would_replace = !is_first && options.on_conflict == OnConflict::Theirs && !found.is_empty();
    if options.dry_run || would_replace {
        let mut report = prepared.files.into_preview();
        report.rolled_back = would_replace;
        return Ok((report, is_busy));
    }
    let (report, is_outdated) = prepared.commit(workspace, progress)?;
    let may_do_better = (is_busy || is_outdated) && report.completion() != Completion::Done;
    Ok((report, may_do_better))
}

pub fn merge(
    workspace: &Workspace,
    options: &MergeOptions,
    progress: Progress<'_>,
) -> Result<RestoreReport> {
    let (mut tries, mut is_untouched) = (0, true);
    loop {
        let tried = try_merge(workspace, options, (is_untouched, progress));
        workspace.client.release();
        let (report, may_do_better) = tried?;
        tries += 1;
        is_untouched &= report.unrestored.is_empty();
        if !may_do_better || tries == MOST_TRIES {
            return Ok(report);
        }
    }
}
