//! Takes back steps, files or hunks from the middle of history. It is all or nothing.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use serde::Serialize;

use super::conflicts::ConflictReport;
use super::git_part;
use super::merged_work::MergedWork;
use super::options::{Pick, RevertOptions, StepChoice};
use super::outside::of_revert;
use super::prepared::{Prepared, job, prepare, settled_history};
use super::report::{KeptLog, Purpose};
use super::reversal;
use super::uncovered::Asked;
use crate::api::query::{ChangeReport, DiffPart};
use crate::api::report::{
    Completion, PathName, PromptRef, Report, StepName, StepRef, Time, Unrestored, UseError,
    WorkName, joined,
};
use crate::api::workspace::{Scope, Spec, View, Workspace, named};
use crate::changes::patch::Rendered;
use crate::changes::{self, PathChange};
use crate::error::Result;
use crate::history::{History, Logs, RegenerableTrees, Selection};
use crate::protocol::Job;
use crate::rewind::cancelled::drop_cancelled;
use crate::rewind::fate::Fates;
use crate::rewind::logs::{KeptLogs, Obstacles};
use crate::rewind::merge::{ConflictChoice, OnConflict};
use crate::rewind::rejection::{Rejection, narrow};
use crate::rewind::revert::{Conflict, GitChoice, Revert, revert};
use crate::store::{Reversal, Seq, StepId, StepKind, StepSpan, WorkId};
use crate::sys::{RelPath, escape};
use crate::tree::Doubt;

/// How often a revert has been planned because its files keep being saved meanwhile.
pub(super) struct Tries {
    made: usize,
    began: Instant,
}

impl Tries {
    const FEWEST: usize = 3;
    const MOST: usize = 20;
    const PATIENCE: Duration = Duration::from_secs(5);

    pub(super) fn new() -> Self {
        Self {
            made: 0,
            began: Instant::now(),
        }
    }

    /// Counts one that has failed.
    pub(super) fn allow_another(&mut self) -> bool {
        self.made += 1;
        self.made < Self::FEWEST
            || (self.made < Self::MOST && self.began.elapsed() < Self::PATIENCE)
    }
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
        Completion::failed_if(self.failure.is_some())
    }
}

fn chosen_steps(history: &History, scope: &Scope, choice: &StepChoice) -> Result<Vec<StepSpan>> {
    let (actor, since) = match choice {
        StepChoice::Named(steps) => {
            let mut spans = steps
                .iter()
                .map(|name| history.steps().of(name.0))
                .collect::<Result<Vec<_>>>()?
                .concat();
            spans.sort_by_key(|span| span.step.id);
            spans.dedup_by_key(|span| span.step.id);
            return Ok(spans);
        }
        StepChoice::Actor { actor, since } => (actor, history.instants().resolve_since(since)?),
    };
    let mut steps = history
        .steps()
        .within(&scope.selection, since.seq)
        .filter(|span| !matches!(span, Ok(span) if span.first <= since.seq))
        .collect::<Result<Vec<_>>>()?;
    let others = BTreeSet::from_iter(steps.iter().map(|span| escape(&span.step.actor)));
    let logs = Logs::new(history);
    steps.retain(|span| span.step.actor == *actor && !logs.is_output(span));
    let (actor, since, others) = (actor.into(), Time(since.time), joined(others, ", "));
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

fn keep_changes(rejections: &mut [Rejection], stays: impl Fn(&PathChange) -> bool) {
    for rejection in rejections {
        rejection.changes.retain(|(change, _)| stays(change));
    }
}

/// The steps of a revert, and which of their changes are meant.
struct RevertSubject<'a> {
    history: &'a History,
    scope: Scope,
    spans: Vec<StepSpan>,
    specs: Vec<Spec>,
    selection: Selection,
    /// What they reached beyond the repository, if that is meant too.
    elsewhere: Option<Selection>,
    spared: Vec<RelPath>,
}

impl RevertSubject<'_> {
    /// Keeps what is meant. Returns a word that matches no change, if there is one.
    fn narrow(&self, rejections: &mut [Rejection]) -> Result<Option<&Spec>> {
        if self.elsewhere.is_none() {
            // Seen from inside, that the repository itself was moved is no change.
            let only_moves = |change: &PathChange| {
                change.paths().next().is_some_and(|old| {
                    *old != change.path && self.scope.name(old) == self.scope.name(&change.path)
                })
            };
            keep_changes(rejections, |change| !only_moves(change));
        }
        keep_changes(rejections, |change| {
            !change.paths().any(|path| self.spared.contains(path))
        });
        let mut paths = Vec::new();
        for spec in named(&self.specs) {
            if spec.glob.is_none() {
                paths.push(spec.path.clone());
                continue;
            }
            let pattern = spec.pattern(self.history)?;
            let changes = rejections.iter().flat_map(|rejection| &rejection.changes);
            let files = changes.filter(|(change, _)| !change.is_dir());
            let matches = files.flat_map(|(change, _)| change.paths()).filter(|path| {
                pattern.matches(path) && (spec.path.in_git_dir() || !path.in_git_dir())
            });
            let before = paths.len();
            paths.extend(matches.cloned());
            if paths.len() == before {
                return Ok(Some(spec));
            }
        }
        if !paths.is_empty()
            && let Some(stray) = narrow(self.history, rejections, &paths)?
        {
            return Ok(named(&self.specs).find(|spec| spec.path == stray));
        }
        let is_wanted_elsewhere = |change: &PathChange| {
            let mut trees = RegenerableTrees::new(self.history);
            self.elsewhere.iter().any(|rest| change.lies_in(rest))
                && change.regenerable_tree(&mut trees).is_none()
        };
        let is_meant = |change: &PathChange| match self.selection.is_named {
            true => !change.paths().all(|path| self.selection.excludes(path)),
            false => change.lies_in(&self.selection) || is_wanted_elsewhere(change),
        };
        keep_changes(rejections, is_meant);
        Ok(None)
    }

    fn each_step(&self) -> Result<Vec<Rejection>> {
        let mut all = self
            .spans
            .iter()
            .map(|span| Rejection::whole(self.history, span.clone()))
            .collect::<Result<Vec<_>>>()?;
        let Some(stray) = self.narrow(&mut all)? else {
            return Ok(all);
        };
        let (history, scope) = (self.history, &self.scope);
        let (mut path, mut near) = ((&stray.typed).into(), String::new());
        if stray.glob.is_none() {
            path = scope.name(&stray.path);
            if !history.renames().has_records_of(&stray.path)?
                && let Some(other) = history
                    .deleted()
                    .near_names(scope.top(), &stray.path)?
                    .first()
            {
                near = format!("did you mean {}? ", scope.name(other));
            }
        }
        Err(UseError::NotInSteps { path, near }.into())
    }
}

fn keep_picked(rejections: &mut [Rejection], scope: &Scope, picks: &[Pick]) {
    let picks: HashMap<_, _> = picks
        .iter()
        .map(|pick| ((pick.step.0, pick.path.clone()), &pick.hunks))
        .collect();
    for Rejection { span, changes } in rejections {
        changes.retain_mut(|(change, hunks)| {
            let picked = picks
                .get(&(span.step.id, scope.name(&change.path)))
                .filter(|_| !change.is_dir());
            picked.map(|picked| hunks.clone_from(picked)).is_some()
        });
    }
}

/// Drafts a revert without the logs that are in its way, unless those are what was asked for.
fn draft_around_logs(
    subject: &RevertSubject<'_>,
    options: &RevertOptions,
    mut rejections: Vec<Rejection>,
    draft: impl Fn(Vec<Rejection>) -> Result<Revert>,
) -> Result<(Revert, KeptLogs)> {
    let changes = || rejections.iter().flat_map(|it| &it.changes);
    let is_log = |(change, _): &(PathChange, _)| crate::policy::may_be_log(&change.path);
    let is_step = |name: &WorkName| matches!(name.0, WorkId::Step(_));
    let names_steps =
        matches!(&options.steps, StepChoice::Named(names) if names.iter().all(is_step));
    let is_asked_for = options.part.is_some()
        || options.picks.is_some()
        || subject.selection.is_named
        || (names_steps && (changes().all(is_log) || changes().count() == 1));
    if is_asked_for || (options.busy_since.is_none() && !changes().any(is_log)) {
        return Ok((draft(rejections)?, KeptLogs::new()));
    }
    let mut obstacles = Obstacles {
        conflicts: BTreeSet::new(),
        busy_since: options.busy_since,
    };
    let mut kept = obstacles.spare_logs(subject.history, &mut rejections)?;
    let first = draft(rejections.clone())?;
    let unsettled = (first.conflicts.iter()).filter(|it| {
        let settlement = it.settlement(&options.choices());
        settlement.has(OnConflict::Markers) || !settlement.is_complete()
    });
    obstacles.conflicts = unsettled.map(|it| it.path.clone()).collect();
    let more = obstacles.spare_logs(subject.history, &mut rejections)?;
    let best = if more.is_empty() {
        first
    } else {
        draft(rejections)?
    };
    kept.extend(more);
    Ok((best, kept))
}

fn draft(subject: &RevertSubject<'_>, options: &RevertOptions) -> Result<(Revert, KeptLogs)> {
    let (history, spans) = (subject.history, &subject.spans);
    // Whoever takes back a prompt need not know that it also changed git's files.
    let names_more = options
        .steps
        .names()
        .iter()
        .any(|name| !matches!(name.0, WorkId::Step(_) | WorkId::Steps(..)));
    let git = match () {
        () if options.keep_git => GitChoice::Keep,
        () if names_more => GitChoice::KeepIfChanged,
        () => GitChoice::TakeBack,
    };
    let ids: Vec<StepId> = spans.iter().map(|span| span.step.id).collect();
    let plain = |rejections| revert(history, rejections, &ids, options.choices(), git);
    let attempt = |rejections| draft_around_logs(subject, options, rejections, plain);
    if let Some(DiffPart { change, hunks }) = options.part.clone() {
        let until = change.after.as_ref().map_or(Seq::END, |after| after.at.seq);
        let begun = spans.iter().filter(|span| span.first <= until);
        let last = begun.max_by_key(|span| span.last).unwrap_or(&spans[0]);
        let first = spans.iter().map(|it| it.first).fold(last.first, Ord::min);
        let span = StepSpan {
            first,
            ..last.clone()
        };
        let changes = vec![(change.afresh(history)?, hunks)];
        return attempt(vec![Rejection { span, changes }]);
    }
    if let Some(picks) = &options.picks {
        let mut rejections = subject.each_step()?;
        keep_picked(&mut rejections, &subject.scope, picks);
        return attempt(rejections);
    }
    let mut joined = Rejection::joined(history, spans)?;
    // A path that the steps changed and changed back is not in their net change.
    if subject.narrow(&mut joined)?.is_some() {
        return attempt(subject.each_step()?);
    }
    let is_joined = joined.len() < spans.len();
    let best = attempt(joined)?;
    // A net change hides a rename whose old name was used again, which single steps show.
    if is_joined && !best.0.conflicts.is_empty() {
        let single = attempt(subject.each_step()?)?;
        return Ok(std::cmp::min_by_key(single, best, |it| {
            it.0.conflicts.len()
        }));
    }
    Ok(best)
}

/// What the revert takes back if nothing is in its way.
fn reversal_of(
    subject: &RevertSubject<'_>,
    merged: Option<&MergedWork>,
    options: &RevertOptions,
) -> Result<Reversal> {
    if let Some(merged) = merged {
        return Ok(merged.reversal(options));
    }
    let ids = subject.spans.iter().map(|span| span.step.id);
    let mut reversal = Reversal::of_steps(ids.collect(), [RelPath::root()]);
    let rejections = match (options.part.clone(), &options.picks) {
        (Some(DiffPart { change, hunks }), _) => vec![Rejection {
            span: subject.spans[0].clone(),
            changes: vec![(change, hunks)],
        }],
        (None, Some(picks)) => {
            let mut rejections = subject.each_step()?;
            keep_picked(&mut rejections, &subject.scope, picks);
            rejections
        }
        (None, None) if options.paths.is_empty() => return Ok(reversal),
        (None, None) => subject.each_step()?,
    };
    reversal::keep_to(subject.history, &mut reversal, rejections);
    Ok(reversal)
}

fn subject<'a>(
    workspace: &Workspace,
    history: &'a History,
    options: &RevertOptions,
) -> Result<RevertSubject<'a>> {
    let instants = options
        .steps
        .names()
        .iter()
        .map(|name| Ok(history.steps().bounds_of(name.0)?.0))
        .collect::<Result<Vec<_>>>()?;
    let scope = workspace.scope(history, &instants, options.breadth.all)?;
    let mut specs = workspace.specs(history, &options.paths)?;
    let mut spans = chosen_steps(history, &scope, &options.steps)?;
    if let Some(seen) = options.seen {
        spans.retain(|span| span.first <= seen);
        if spans
            .iter()
            .any(|span| span.last > seen && span.step.log.is_none())
        {
            return Err(UseError::WentOn.into());
        }
    }
    if let Some(first) = spans.iter().min_by_key(|span| span.first) {
        let since = history.steps().bounds(first)?.0;
        specs
            .iter_mut()
            .for_each(|spec| spec.follow_link(history, since));
    }
    let selection = View::new(workspace, history, &scope).select(&specs)?;
    let elsewhere = if options.breadth.outside {
        scope.reached_by(history, &spans)?
    } else {
        None
    };
    let spared = (options.spared.iter()).filter_map(|file| workspace.location().relative(file));
    Ok(RevertSubject {
        spared: spared.collect(),
        history,
        scope,
        spans,
        specs,
        selection,
        elsewhere,
    })
}
/// The files of each step that `picks` can name. The inside of `.git` is never among them.
pub fn revert_candidates(
    workspace: &Workspace,
    options: &RevertOptions,
) -> Result<Vec<(StepRef, Vec<Candidate>)>> {
    let history = workspace.snapshot()?;
    // Only steps of this checkout can be picked from.
    let picks = Some(Vec::new());
    MergedWork::find(
        workspace,
        &history,
        &RevertOptions {
            picks,
            ..options.clone()
        },
    )?;
    let subject = subject(workspace, &history, options)?;
    let of_step = |Rejection { span, changes }: &Rejection| {
        let changes = changes.iter().map(|(change, _)| change);
        let files = changes.filter(|change| !change.is_dir() && !change.path.in_git_dir());
        let candidates = files.map(|change| {
            Ok(Candidate {
                change: ChangeReport::new(change, &subject.scope),
                patch: Rendered::of(&history, &subject.scope.for_patch(change))?,
                is_edit: change.is_edit(),
            })
        });
        Ok((span.into(), candidates.collect::<Result<_>>()?))
    };
    subject.each_step()?.iter().map(of_step).collect()
}

pub fn prepare_revert(workspace: &Workspace, options: &RevertOptions) -> Result<Prepared> {
    plan_until_still(workspace, options, &mut Tries::new())
}

/// Plans again as long as a file changes while it is read.
pub(super) fn plan_until_still(
    workspace: &Workspace,
    options: &RevertOptions,
    tries: &mut Tries,
) -> Result<Prepared> {
    let mut options = options.clone();
    loop {
        let prepared = plan_revert(workspace, &options)?;
        let mut conflicts = prepared.report.purpose.conflicts().iter();
        if conflicts.all(|it| it.choice != ConflictChoice::Retry) || !tries.allow_another() {
            return Ok(prepared);
        }
        options.busy_since.get_or_insert(prepared.seen.seq);
    }
}

/// Work of another checkout has no steps in the subject.
fn subject_and_draft<'a>(
    workspace: &Workspace,
    history: &'a History,
    options: &RevertOptions,
) -> Result<(RevertSubject<'a>, (Revert, KeptLogs), Option<MergedWork>)> {
    if let Some(merged) = MergedWork::find(workspace, history, options)? {
        let steps = StepChoice::Named(Vec::new());
        let subject = subject(
            workspace,
            history,
            &RevertOptions {
                steps,
                ..options.clone()
            },
        )?;
        if let Some(revert) = merged.draft((workspace, history), &subject.selection, options)? {
            return Ok((subject, (revert, Default::default()), Some(merged)));
        }
    }
    let subject = subject(workspace, history, options)?;
    draft(&subject, options).map(|revert| (subject, revert, None))
}

/// The kind of step that taking back the steps from `first` makes.
fn step_kind(options: &RevertOptions, first: StepId) -> StepKind {
    if options.is_roll_back {
        StepKind::Undo {
            of: first,
            scope: RelPath::root(),
        }
    } else {
        StepKind::Revert
    }
}

fn plan_revert(workspace: &Workspace, options: &RevertOptions) -> Result<Prepared> {
    let history = settled_history(workspace)?;
    let (subject, (drafted, logs), merged) = subject_and_draft(workspace, &history, options)?;
    let (scope, spans) = (&subject.scope, &subject.spans);
    let named_steps = merged
        .as_ref()
        .map_or(spans.clone(), |it| it.spans(&history));
    let view = View::new(workspace, &history, scope);
    let own_ids = spans.iter().map(|span| span.step.id).collect();
    let reverts = merged.as_ref().map_or(own_ids, MergedWork::step_ids);
    let first = named_steps.first().map(|it| it.step.id).unwrap_or_default();
    let Revert {
        goal,
        mut conflicts,
        mut overlaps,
        kept_commits,
        is_pushed,
        left_in_git,
    } = drafted;
    let fates = Fates::load(&history, &scope.unlisted)?;
    let files = goal.targets.iter().map(|target| target.path.clone());
    let files = files.filter(|path| !path.in_git_dir()).collect();
    drop_cancelled(&history, &fates, &mut overlaps, files)?;
    let mut outside = of_revert(&history, spans, options)?;
    let changed_outside = outside.conflicts(&workspace.client)?;
    let choices = &options.choices();
    let is_by = |way| move |it: &&Conflict| it.settlement(choices).has(way);
    outside.keep(changed_outside.iter().filter(is_by(OnConflict::Ours)));
    let is_blocked = |all: &[Conflict]| !all.iter().all(|it| it.settlement(choices).is_complete());
    let purpose = |conflicts: &[Conflict]| {
        let report = |conflict: &Conflict| {
            let path = if conflict.is_outside {
                PathName(conflict.path.absolute())
            } else {
                scope.name(&conflict.path)
            };
            ConflictReport::new(path, conflict, conflict.settlement(choices))
        };
        Purpose::Revert {
            steps: named_steps.iter().map(StepRef::from).collect(),
            worktrees: merged.iter().flat_map(MergedWork::worktrees).collect(),
            conflicts: conflicts.iter().map(report).collect(),
            overlaps: overlaps.iter().map(StepRef::from).collect(),
            kept_commits: kept_commits.iter().cloned().map(Into::into).collect(),
            pushed: is_pushed,
            logs: (logs.iter())
                .map(|(path, step)| KeptLog {
                    path: scope.name(path),
                    destroyed_by: step.map(StepName),
                })
                .collect(),
            named: options.steps.names().to_vec(),
            is_blocked: is_blocked(conflicts),
            leaves_markers: conflicts.iter().any(|it| is_by(OnConflict::Markers)(&it)),
        }
    };
    let kind = step_kind(options, first);
    let job = Job {
        reverts,
        reversal: Reversal {
            keeps_git: options.keep_git || !kept_commits.is_empty(),
            ..reversal_of(&subject, merged.as_ref(), options)?
        },
        ..job(goal, kind, &options.command, true)
    };
    let mut prepared = prepare(view, job, outside, purpose(&[]))?;
    // Whatever the plan cannot do counts as a conflict.
    for (path, doubt) in &prepared.plan.left {
        if !matches!(doubt, Doubt::Unreadable(_)) {
            conflicts.push(Conflict::of_doubt(path.clone(), first, doubt));
        }
    }
    conflicts.extend(changed_outside);
    if let Some(merged) = merged
        .as_ref()
        .filter(|_| !prepared.has_work && conflicts.is_empty())
    {
        return Err(merged.not_here().into());
    }
    prepared.report.purpose = purpose(&conflicts);
    prepared.report.prompts = PromptRef::of_steps(&named_steps);
    let taken_back = &mut prepared.job.reversal;
    reversal::leave_out(taken_back, &conflicts, choices, &prepared.plan);
    if is_blocked(&conflicts) {
        prepared.job.reversal = Reversal::default();
        prepared.has_work = false;
        prepared.report.clear_changes();
        prepared.report.unrestored.clear();
    }
    add_what_lies_beyond(view, &subject, options, &mut prepared)?;
    for (path, reason) in left_in_git.into_iter().filter(|_| !is_blocked(&conflicts)) {
        (prepared.report.uncovered).push(Unrestored::new(scope.name(&path), reason));
        prepared.job.reversal.except.push(path);
    }
    prepared.revert = Some(options.clone());
    Ok(prepared)
}

/// Adds what the steps did beyond the repository, and beyond history.
fn add_what_lies_beyond(
    view: View<'_>,
    subject: &RevertSubject<'_>,
    options: &RevertOptions,
    prepared: &mut Prepared,
) -> Result<()> {
    let (history, scope, spans) = (subject.history, &subject.scope, &subject.spans);
    let is_whole = options.picks.is_none() && options.part.is_none();
    let leaves_rest = is_whole && !options.breadth.outside && !subject.selection.is_named;
    if let Some(rest) = scope.elsewhere.as_ref().filter(|_| leaves_rest) {
        let staying = changes::of_steps(history, spans, rest)?;
        prepared.report.elsewhere = scope.sum_up(&staying);
        (prepared.job.reversal.except).extend(reversal::paths_of(history, &staying));
    }
    if is_whole && !options.is_roll_back {
        let asked = Asked::of_steps(view, &subject.selection, spans)?;
        (asked.named_as(options.steps.names())).name_uncovered(&mut prepared.report)?;
    }
    let is_blocked = matches!(
        prepared.report.purpose,
        Purpose::Revert {
            is_blocked: true,
            ..
        }
    );
    if is_whole && !is_blocked && !subject.selection.is_named {
        git_part::add_to_revert(view, (spans, options), prepared)?;
    }
    Ok(())
}
