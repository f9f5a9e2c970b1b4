//! The HEAD, index and branches of a worktree that has a mount of its own. They lie in the workspace
//! of its repository, so their part of a restore is planned on that one's history.
//!
//! The two histories share nothing but the clock. Git's steps there go with the steps here that they overlap.

use std::ops::RangeInclusive;

use super::options::{RevertOptions, RewindOptions};
use super::outside::OutsideRestore;
use super::prepared::{GitPart, Prepared, job, prepare, settled_history};
use super::report::Purpose;
use crate::api::mounts::served;
use crate::api::report::{PathName, Unrestored};
use crate::api::workspace::{Scope, View, Workspace};
use crate::changes;
use crate::error::Result;
use crate::history::{Checkout, History, Selection};
use crate::location::{Location, absolute};
use crate::protocol::Job;
use crate::rewind::Goal;
use crate::rewind::rejection::Rejection;
use crate::rewind::revert::{GitChoice, revert};
use crate::store::{EntryKind, Event, Instant, Reversal, StepKind, StepSpan};
use crate::sys::{RelPath, Timestamp};

const CHANGED_SINCE: &str = "git has changed the worktree's HEAD, index or branch since";
const TOO_YOUNG: &str = "the history of the repository does not reach back that far";

type During = RangeInclusive<Timestamp>;

fn overlap(one: &During, other: &During) -> bool {
    one.start() < other.end() && other.start() < one.end()
}

/// When each step ran. A tool call lasts beyond its last change.
fn durations(history: &History, spans: &[StepSpan]) -> Result<Vec<During>> {
    let first = spans.iter().map(|span| span.first).min();
    let calls = first.map(|first| history.index.of_kind(EntryKind::Outside, first));
    let mut ends = std::collections::HashMap::new();
    for entry in calls.transpose()?.unwrap_or_default() {
        if let Event::CallEnded { step } = entry.event {
            ends.entry(step).or_insert(entry.time);
        }
    }
    let during = |span: &StepSpan| {
        let (began, ended) = history.steps().bounds(span)?;
        let end = ends.get(&span.step.id);
        Ok(began.time..=end.map_or(ended.time, |end| ended.time.max(*end)))
    };
    spans.iter().map(during).collect()
}

/// The workspace that has the worktree's git directory.
struct Keeper {
    workspace: Workspace,
    history: History,
    /// The worktree's part of the git directory.
    private: RelPath,
    checkout: Checkout,
    /// Where the restore reaches back to, if this history does.
    since: Option<Instant>,
}

impl Keeper {
    /// `None` unless `worktree` is one, and its repository is being recorded.
    fn of(worktree: &Workspace, own: &History, since: Timestamp) -> Result<Option<Self>> {
        let Some(link) = worktree.location().layout.project_link() else {
            return Ok(None);
        };
        let location = Location::mounted_at(&link.repository);
        let Some(client) = location
            .filter(|it| it.layout != worktree.location().layout)
            .and_then(served)
        else {
            return Ok(None);
        };
        let pointers = own.repositories().pointers(&RelPath::root().join(".git"))?;
        let private = pointers.last().map(|it| absolute(it)).transpose()?;
        let Some(private) = private.and_then(|it| client.workspace.relative(&it)) else {
            return Ok(None);
        };
        let workspace = Workspace::with(client, link.repository);
        let history = settled_history(&workspace)?;
        let since = history.instants().resolve(&since.exact()).ok();
        let checkout =
            (history.repositories()).linked(&private, since.unwrap_or(history.base.start))?;
        Ok(checkout.map(|checkout| Self {
            workspace,
            history,
            private,
            checkout,
            since,
        }))
    }

    fn own(&self) -> Selection {
        Selection::named(self.checkout.own.clone())
    }

    /// Those that changed more of it than the times in the index, oldest first.
    fn steps(&self) -> Result<Vec<(StepSpan, During)>> {
        let (history, own, mut steps) = (&self.history, self.own(), Vec::new());
        for span in history
            .steps()
            .within(&own, self.since.unwrap_or(history.base.start).seq)
        {
            let span = span?;
            let changes = changes::of_step(history, &span, &own)?;
            if changes
                .iter()
                .any(|change| !change.refreshes_index(history))
            {
                let (began, ended) = history.steps().bounds(&span)?;
                steps.push((span, began.time..=ended.time));
            }
        }
        steps.sort_by_key(|(span, _)| span.first);
        Ok(steps)
    }

    fn has_changed_after(&self, span: &StepSpan) -> Result<bool> {
        let (history, ended) = (&self.history, self.history.steps().bounds(span)?.1);
        let changes = changes::between(history, ended, History::NOW, &self.own())?;
        Ok(changes
            .iter()
            .any(|change| !change.refreshes_index(history)))
    }

    /// Where a step began, but not before what `history` had just before `at`: the step may be a whole script.
    fn start_of(&self, span: &StepSpan, history: &History, at: Instant) -> Result<Instant> {
        let began = self.history.steps().bounds(span)?.0;
        let earlier = history
            .index
            .entry_up_to(at.seq)?
            .filter(|it| it.time > began.time && it.change().is_some());
        let earlier = earlier.and_then(|it| self.history.instants().resolve(&it.time.exact()).ok());
        Ok(earlier.unwrap_or(began))
    }

    /// What hooks have saved of these paths is not needed then.
    fn take_over(&self, worktree: &Workspace, prepared: &mut Prepared) -> Result<()> {
        let whole = |path| RelPath::from_root(&self.workspace.place_of(path));
        (prepared.outside).forget(&Vec::from_iter(self.checkout.own.iter().filter_map(whole)));
        let outside = prepared.outside.preview(&worktree.client)?;
        prepared.report.set_outside(&outside);
        Ok(())
    }

    fn leave(&self, why: &str, prepared: &mut Prepared) {
        let path = PathName(self.workspace.place_of(&self.private));
        prepared.report.uncovered.push(Unrestored::new(path, why));
    }

    fn add(&self, job: Job, prepared: &mut Prepared) -> Result<()> {
        let scope = Scope::outside(self.workspace.place());
        let view = View::new(&self.workspace, &self.history, &scope);
        // It takes back no prompt's work in that workspace.
        let job = Job {
            reversal: Reversal::default(),
            ..job
        };
        let purpose = Purpose::Restore { scope: Vec::new() };
        let part = prepare(view, job, OutsideRestore::default(), purpose)?;
        prepared.add_git_part(GitPart {
            location: self.workspace.location().clone(),
            prepared: part,
        });
        Ok(())
    }

    fn rewind(&self, at: Instant, prepared: &mut Prepared) -> Result<()> {
        let mut goal = Goal::partial(Vec::new());
        for doubt in goal.keep_to(&self.history, &self.checkout, at)?.values() {
            self.leave(&doubt.to_string(), prepared);
        }
        self.add(
            job(goal, StepKind::Rewind, &prepared.job.command, false),
            prepared,
        )
    }
}

/// For a rewind of the whole worktree to `at`.
pub(super) fn add_to_rewind(
    View {
        workspace, history, ..
    }: View<'_>,
    (at, options): (Instant, &RewindOptions),
    prepared: &mut Prepared,
) -> Result<()> {
    let Some(keeper) = Keeper::of(workspace, history, at.time)? else {
        return Ok(());
    };
    let Some(mut since) = keeper.since else {
        if !options.outside && !options.keep_git {
            keeper.leave(TOO_YOUNG, prepared);
        }
        return Ok(());
    };
    keeper.take_over(workspace, prepared)?;
    // Git takes its locks before it changes the first file, which is where a step begins here.
    if history.instants().work_named(&options.when)?.is_some()
        && let Some((span, _)) = keeper
            .steps()?
            .iter()
            .find(|(_, during)| during.contains(&at.time))
    {
        since = keeper.start_of(span, history, at)?;
    }
    if options.keep_git {
        Ok(())
    } else {
        keeper.rewind(since, prepared)
    }
}

/// For an undo or a redo that takes `step` back.
pub(super) fn add_to_undo(
    View {
        workspace, history, ..
    }: View<'_>,
    step: &StepSpan,
    prepared: &mut Prepared,
) -> Result<()> {
    let began = history.steps().bounds(step)?.0;
    let Some(keeper) = Keeper::of(workspace, history, began.time)? else {
        return Ok(());
    };
    let mut steps = keeper.steps()?;
    if step.step.kind != StepKind::Command {
        // A restore has saved these files as outside ones, and then changed them in one step.
        let private = RelPath::from_root(&keeper.workspace.place_of(&keeper.private));
        if let Some((span, _)) = steps.first()
            && private.is_some_and(|private| prepared.outside.reaches(&private))
            && keeper.has_changed_after(span)?
        {
            keeper.take_over(workspace, prepared)?;
            keeper.leave(CHANGED_SINCE, prepared);
        }
        return Ok(());
    }
    let own = durations(history, std::slice::from_ref(step))?;
    steps.retain(|(_, during)| overlap(during, &own[0]));
    let Some(((first, _), (last, _))) = steps.first().zip(steps.last()) else {
        return Ok(());
    };
    keeper.take_over(workspace, prepared)?;
    if keeper.has_changed_after(last)? {
        keeper.leave(CHANGED_SINCE, prepared);
        return Ok(());
    }
    keeper.rewind(keeper.start_of(first, history, began)?, prepared)
}

/// For a revert of these whole steps. As in one workspace, what git has built on since stays.
pub(super) fn add_to_revert(
    View {
        workspace, history, ..
    }: View<'_>,
    (spans, options): (&[StepSpan], &RevertOptions),
    prepared: &mut Prepared,
) -> Result<()> {
    let mut commands = spans.to_vec();
    commands.retain(|span| span.step.kind == StepKind::Command);
    let Some(first) = commands.iter().min_by_key(|span| span.first) else {
        return Ok(());
    };
    let began = history.steps().bounds(first)?.0;
    let Some(keeper) = Keeper::of(workspace, history, began.time)? else {
        return Ok(());
    };
    let (own, mut steps) = (durations(history, &commands)?, keeper.steps()?);
    steps.retain(|(_, during)| own.iter().any(|own| overlap(own, during)));
    if steps.is_empty() {
        return Ok(());
    }
    // One step there may have done git's part of other prompts too.
    let since = history
        .instants()
        .resolve_since(&steps[0].1.start().exact())
        .unwrap_or(began);
    let mut others = history
        .steps()
        .since(since.seq)
        .collect::<Result<Vec<_>>>()?;
    others.retain(|other| {
        other.step.session.is_some() && spans.iter().all(|it| it.step.id != other.step.id)
    });
    let others = durations(history, &others)?;
    let is_shared = others
        .iter()
        .any(|other| steps.iter().any(|(_, it)| overlap(it, other)));
    let choice = if options.keep_git || is_shared {
        GitChoice::Keep
    } else {
        GitChoice::KeepIfChanged
    };
    let steps = Vec::from_iter(steps.into_iter().map(|(span, _)| span));
    let (reverts, git) = (
        Vec::from_iter(steps.iter().map(|it| it.step.id)),
        keeper.private.parent().parent(),
    );
    let mut rejections = Rejection::joined(&keeper.history, &steps)?;
    for rejection in &mut rejections {
        rejection
            .changes
            .retain(|(change, _)| change.path.within(&git));
    }
    let reverted = revert(
        &keeper.history,
        rejections,
        &reverts,
        options.on_conflict,
        choice,
    )?;
    keeper.take_over(workspace, prepared)?;
    if let Purpose::Revert {
        kept_commits,
        pushed,
        ..
    } = &mut prepared.report.purpose
    {
        kept_commits.extend(reverted.kept_commits.into_iter().map(Into::into));
        *pushed |= reverted.is_pushed;
    }
    if let Some(conflict) = reverted.conflicts.first() {
        keeper.leave(&conflict.reason, prepared);
        return Ok(());
    }
    for (path, reason) in reverted.left_in_git {
        let path = PathName(keeper.workspace.place_of(&path));
        (prepared.report.uncovered).push(Unrestored::new(path, reason));
    }
    let job = job(reverted.goal, StepKind::Revert, &options.command, true);
    keeper.add(Job { reverts, ..job }, prepared)
}
