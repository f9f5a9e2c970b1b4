//! Takes back steps, files or hunks from the middle of history. It is all or nothing.

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Serialize;

use super::{
    ChangeReport, Completion, Cure, OnConflict, PathName, Prepared, Progress, Purpose, Rendered,
    Report, RestoreReport, StepName, StepRef, Time, UseError, Workspace, outside,
};
use crate::error::Result;
use crate::history::{Doubt, History};
use crate::protocol::Job;
use crate::rewind::rejection::{Rejection, narrow};
use crate::rewind::revert::{Conflict, Revert, revert};
use crate::store::{StepId, StepKind, StepSpan};
use crate::sys::{RelPath, escape};

/// A revert is planned this many times if its files keep being saved meanwhile.
const MOST_TRIES: usize = 20;

#[derive(Debug, Clone)]
pub enum StepChoice {
    Named(Vec<StepName>),
    /// Every step of an agent, or of `user`, that began after `since`.
    Actor {
        actor: String,
        since: String,
    },
}

/// One file of a step. With hunk numbers, only those hunks of it.
#[derive(Debug, Clone)]
pub struct Pick {
    pub step: StepName,
    pub path: PathName,
    pub hunks: Option<BTreeSet<usize>>,
}

#[derive(Debug, Clone)]
pub struct RevertOptions {
    pub steps: StepChoice,
    /// Only what the steps did at or below these.
    pub paths: Vec<PathBuf>,
    /// Only these parts of the steps.
    pub picks: Option<Vec<Pick>>,
    pub on_conflict: OnConflict,
    pub keep_git: bool,
    pub outside: bool,
    /// What the log is to call the step.
    pub command: String,
    /// It takes back a revert, and so counts as an undo.
    is_roll_back: bool,
}

impl RevertOptions {
    pub fn new(steps: StepChoice, command: String) -> Self {
        Self {
            steps,
            paths: Vec::new(),
            picks: None,
            on_conflict: OnConflict::Stop,
            keep_git: false,
            outside: false,
            command,
            is_roll_back: false,
        }
    }
}

#[derive(Debug, Clone, Serialize, JsonSchema)]
pub struct ConflictReport {
    pub path: PathName,
    /// The step in whose taking back it arose.
    pub step: StepName,
    pub reason: String,
    #[serde(skip)]
    pub cure: Cure,
}

/// A file that a step changed, to pick from.
#[derive(Debug)]
pub struct Candidate {
    pub change: ChangeReport,
    pub patch: Rendered,
    /// Whether its hunks can be taken back one by one.
    pub is_edit: bool,
}

#[derive(Debug, Serialize)]
pub struct CheckReport {
    /// How the command failed. The revert has then been undone.
    pub failure: Option<String>,
}

impl Report for CheckReport {
    fn completion(&self) -> Completion {
        if self.failure.is_some() {
            Completion::Failed
        } else {
            Completion::Done
        }
    }
}

fn chosen_steps(history: &History, choice: &StepChoice) -> Result<Vec<StepSpan>> {
    let (actor, since) = match choice {
        StepChoice::Named(steps) => {
            return steps
                .iter()
                .collect::<BTreeSet<_>>()
                .into_iter()
                .map(|id| history.step(id.0))
                .collect();
        }
        StepChoice::Actor { actor, since } => (actor, history.resolve_since(since)?),
    };
    let all = history
        .steps(since.seq)
        .filter(|span| !matches!(span, Ok(span) if span.first <= since.seq))
        .collect::<Result<Vec<_>>>()?;
    let others = Vec::from_iter(
        all.iter()
            .map(|span| escape(&span.step.actor))
            .collect::<BTreeSet<_>>(),
    )
    .join(", ");
    let steps: Vec<StepSpan> = all
        .into_iter()
        .filter(|span| span.step.actor == *actor)
        .collect();
    let (actor, since) = (actor.into(), Time(since.time));
    match () {
        () if !steps.is_empty() => Ok(steps),
        () if others.is_empty() => Err(UseError::NoStepsAtAll { actor, since }.into()),
        () => Err(UseError::NoStepsOfActor {
            actor,
            since,
            others,
        }
        .into()),
    }
}

/// Each step by itself, narrowed to `scope`.
fn each_step(history: &History, spans: &[StepSpan], scope: &[RelPath]) -> Result<Vec<Rejection>> {
    let mut all = spans
        .iter()
        .map(|span| Rejection::whole(history, span.clone()))
        .collect::<Result<Vec<_>>>()?;
    narrow(history, &mut all, scope)?.map_or(Ok(all), |stray| {
        Err(UseError::NotInSteps {
            path: (&stray).into(),
        }
        .into())
    })
}

fn keep_picked(rejections: &mut [Rejection], picks: &[Pick]) {
    let picks: HashMap<_, _> = picks
        .iter()
        .map(|pick| ((pick.step.0, pick.path.0.as_path()), &pick.hunks))
        .collect();
    for Rejection { span, changes } in rejections {
        changes.retain_mut(|(change, hunks)| {
            let picked = picks
                .get(&(span.step.id, change.path.as_path()))
                .filter(|_| !change.is_dir());
            picked.map(|picked| hunks.clone_from(picked)).is_some()
        });
    }
}

fn draft(
    history: &History,
    spans: &[StepSpan],
    scope: &[RelPath],
    options: &RevertOptions,
) -> Result<Revert> {
    let ids: Vec<StepId> = spans.iter().map(|span| span.step.id).collect();
    let attempt = |rejections| {
        revert(
            history,
            rejections,
            &ids,
            options.on_conflict,
            options.keep_git,
        )
    };
    if let Some(picks) = &options.picks {
        let mut rejections = each_step(history, spans, scope)?;
        keep_picked(&mut rejections, picks);
        return attempt(rejections);
    }
    let mut joined = Rejection::joined(history, spans)?;
    // A path that the steps changed and changed back is not in their net change.
    if narrow(history, &mut joined, scope)?.is_some() {
        return attempt(each_step(history, spans, scope)?);
    }
    let is_joined = joined.len() < spans.len();
    let best = attempt(joined)?;
    // A net change hides a rename whose old name was used again, which single steps show.
    if is_joined && !best.conflicts.is_empty() {
        return Ok(std::cmp::min_by_key(
            attempt(each_step(history, spans, scope)?)?,
            best,
            |revert| revert.conflicts.len(),
        ));
    }
    Ok(best)
}

impl Workspace {
    /// The files of each step that `picks` can name. The inside of `.git` is never among them.
    pub fn revert_candidates(
        &self,
        options: &RevertOptions,
    ) -> Result<Vec<(StepRef, Vec<Candidate>)>> {
        let (scope, history) = (self.paths_or_all(&options.paths)?, self.snapshot()?);
        let of_step = |Rejection { span, changes }: &Rejection| {
            let files = changes
                .iter()
                .map(|(change, _)| change)
                .filter(|change| !change.is_dir() && !change.path.in_git_dir());
            let candidates = files.map(|change| {
                Ok(Candidate {
                    change: ChangeReport::new(change, None),
                    patch: history.render(change)?,
                    is_edit: change.is_edit(),
                })
            });
            Ok((span.into(), candidates.collect::<Result<_>>()?))
        };
        each_step(&history, &chosen_steps(&history, &options.steps)?, &scope)?
            .iter()
            .map(of_step)
            .collect()
    }

    pub fn prepare_revert(&self, options: &RevertOptions) -> Result<Prepared> {
        let is_changing = |prepared: &Prepared| matches!(&prepared.report.purpose, Purpose::Revert { conflicts, .. } if conflicts.iter().any(|it| it.cure == Cure::Retry));
        for _ in 1..MOST_TRIES {
            if let Some(prepared) =
                Some(self.plan_revert(options)?).filter(|prepared| !is_changing(prepared))
            {
                return Ok(prepared);
            }
        }
        self.plan_revert(options)
    }

    fn plan_revert(&self, options: &RevertOptions) -> Result<Prepared> {
        let (scope, history) = (self.paths_or_all(&options.paths)?, self.settled_history()?);
        let spans = chosen_steps(&history, &options.steps)?;
        let reverts: Vec<StepId> = spans.iter().map(|span| span.step.id).collect();
        let first = reverts.first().copied().unwrap_or_default();
        let Revert {
            goal,
            mut conflicts,
            overlaps,
        } = draft(&history, &spans, &scope, options)?;

        let mut outside = outside::of_steps(&history, &spans, options.outside)?;
        let changed_outside = outside.conflicts(&self.client)?;
        if options.on_conflict == OnConflict::Ours {
            outside.keep(&changed_outside);
        }
        let purpose = |conflicts: &[Conflict]| {
            let report = |conflict: &Conflict| ConflictReport {
                path: if conflict.is_outside {
                    PathName(conflict.path.absolute())
                } else {
                    (&conflict.path).into()
                },
                step: StepName(conflict.step),
                reason: conflict.reason.clone(),
                cure: conflict.cure,
            };
            Purpose::Revert {
                steps: spans.iter().map(StepRef::from).collect(),
                conflicts: conflicts.iter().map(report).collect(),
                overlaps: overlaps.iter().map(StepRef::from).collect(),
                is_blocked: conflicts
                    .iter()
                    .any(|conflict| !conflict.is_settled_by(options.on_conflict)),
                leaves_markers: options.on_conflict == OnConflict::Markers && !conflicts.is_empty(),
            }
        };
        let kind = if options.is_roll_back {
            StepKind::Undo {
                of: first,
                scope: RelPath::root(),
            }
        } else {
            StepKind::Revert
        };
        let mut prepared = self.prepare(
            &history,
            Job {
                goal,
                command: options.command.clone(),
                kind,
                reverts,
            },
            outside,
            purpose(&[]),
        )?;
        // Whatever the plan cannot do counts as a conflict.
        let left = prepared
            .plan
            .left
            .iter()
            .filter(|(_, doubt)| !matches!(doubt, Doubt::Unreadable(_)));
        conflicts.extend(
            left.map(|(path, doubt)| Conflict::of_doubt(path.clone(), first, doubt))
                .chain(changed_outside),
        );
        prepared.report.purpose = purpose(&conflicts);
        if matches!(
            prepared.report.purpose,
            Purpose::Revert {
                is_blocked: true,
                ..
            }
        ) {
            prepared.has_work = false;
            prepared.report.clear_changes();
            prepared.report.unrestored.clear();
        }
        prepared.revert = Some(options.clone());
        Ok(prepared)
    }

    /// A save that lands between the plan and its write is merged, by planning again.
    pub(super) fn commit_revert(
        &self,
        mut prepared: Prepared,
        options: &RevertOptions,
        progress: Progress<'_>,
    ) -> Result<RestoreReport> {
        let mut tries = 0;
        loop {
            let (mut report, is_outdated) = self.apply(prepared, progress)?;
            // What a roll-back has not done yet, its next plan will.
            if let Some(step) = report
                .step
                .filter(|_| !report.unrestored.is_empty() && !options.is_roll_back)
            {
                self.roll_back(step, "it could not be completed")?;
                report.rolled_back = true;
            }
            tries += 1;
            if !is_outdated || tries == MOST_TRIES {
                return Ok(report);
            }
            prepared = self.prepare_revert(options)?;
        }
    }

    /// Undoes a revert, inside the mount and outside, and keeps what has been changed since.
    pub fn roll_back(&self, step: StepName, why: &str) -> Result<()> {
        if self.client.history()?.index.step(step.0)?.is_none() {
            return Ok(());
        }
        let command = format!("overlayctl revert ({why})");
        let options = RevertOptions {
            outside: true,
            is_roll_back: true,
            ..RevertOptions::new(StepChoice::Named(vec![step]), command)
        };
        let report = self.commit(self.prepare_revert(&options)?, &|_, _| ())?;
        let Purpose::Revert { conflicts, .. } = report.purpose else {
            return Ok(());
        };
        let left = report
            .unrestored
            .into_iter()
            .chain(report.outside.unrestored)
            .map(|left| (left.path, left.reason));
        match conflicts
            .into_iter()
            .map(|conflict| (conflict.path, conflict.reason))
            .chain(left)
            .next()
        {
            Some((path, reason)) => Err(UseError::CannotRollBack {
                step,
                why: why.into(),
                path,
                reason,
            }
            .into()),
            None => Ok(()),
        }
    }

    /// Runs a shell command, whose output goes to standard error, and undoes the revert `step` if it fails.
    pub fn check_revert(&self, step: StepName, script: &str) -> Result<CheckReport> {
        let mut command = std::process::Command::new("sh");
        crate::sys::process::unblock_signals_in(
            command
                .args(["-c", script])
                .current_dir(&self.dir)
                .stdout(std::io::stderr()),
        );
        let failure = match command.status() {
            Ok(status) if status.success() => return Ok(CheckReport { failure: None }),
            Ok(status) => status.to_string(),
            Err(err) => err.to_string(),
        };
        self.roll_back(step, "its check failed")
            .map(|()| CheckReport {
                failure: Some(failure),
            })
    }
}
