//! Puts paths back as they were: plan, apply, verify.
//!
//! A goal says what paths should be, never how to get there. Planning again is therefore both the
//! verification, which must find nothing left to do, and the way to finish after a crash.

mod apply;
mod builds;
pub mod calls;
pub mod commits;
mod executor;
pub mod export;
mod foreign;
mod goal;
pub mod merge;
mod newer;
pub mod outside;
mod plan;
mod planner;
mod recorded;
pub mod rejection;
pub mod revert;
pub mod review;
mod source;
mod spare;
mod stage;
#[cfg(test)]
mod tests;
pub mod undo;
mod versions;
mod writer;

pub use foreign::ForeignRestore;
pub use goal::{EarlierStore, Goal, Target, Times, Want};
pub use plan::{Plan, RestoreOutcome, Verb};
pub use planner::Round;
pub use recorded::plan;
pub use spare::Doubts;
pub use writer::{Direct, WritableTree};

use self::newer::{Newer, Outstanding};
use crate::error::Result;
use crate::history::{Doubt, History};
use crate::store::{EntryKind, Instant, Layout, StepId, StepKind};

/// Another writer gets this many chances to stop before its path is given up.
const ROUNDS: usize = 5;

/// Where a goal is carried out.
pub struct RestoreContext<'a> {
    /// History, with everything up to this moment in it.
    pub history: &'a dyn Fn() -> Result<History>,
    pub writer: &'a mut dyn WritableTree,
    /// The store, if new directories can be built there and moved into the tree.
    pub stage: Option<&'a Layout>,
    /// Hears how many of how many actions are done.
    pub progress: &'a dyn Fn(usize, usize),
}

/// The step that carries out a goal.
pub struct Attempt<'a> {
    pub goal: &'a Goal,
    pub step: StepId,
    pub kind: &'a StepKind,
    /// The instant that it was planned at. What others do afterwards stays.
    pub seen: Instant,
}

impl Attempt<'_> {
    /// Whether a plan that was made at `seen` still holds.
    fn is_current(&self, history: &History, plan: &Plan, newer: &Newer) -> Result<bool> {
        let was_blind = history
            .gaps
            .iter()
            .any(|gap| gap.to > self.seen.time && !gap.cause.is_partial())
            || !history
                .index
                .of_kind(EntryKind::Blind, self.seen.seq)?
                .is_empty();
        Ok(!newer.is_any && !was_blind && plan.is_fresh())
    }
}

/// `shown` is the plan that was made at `attempt.seen`. There is none after a crash. Only a rewind
/// goes ahead where newer work is in the way of some of that plan.
pub fn carry_out(
    attempt: &Attempt<'_>,
    context: RestoreContext<'_>,
    mut shown: Option<Plan>,
) -> Result<RestoreOutcome> {
    let mut applier = apply::Applier::new(context.writer, context.stage, context.progress)?;
    let (goal, mut outcome) = (attempt.goal, RestoreOutcome::default());
    let mut round = Round::first(goal, attempt.kind);
    let mut outstanding = match &shown {
        Some(shown) => Outstanding::of(shown),
        None => Outstanding::of(&plan(&(context.history)()?, goal, &round)?),
    };
    let stops_if_outdated = shown.is_some() && *attempt.kind != StepKind::Rewind;
    round.seen = Some(attempt.seen);
    let mut rounds = 0;
    let plan = loop {
        let history = (context.history)()?;
        goal.targets
            .iter()
            .try_for_each(|target| history.check_has(target.want.at()))?;
        round.lifted = applier.executor.lifted.keys().copied().collect();
        round.newer = Newer::since(&history, attempt, &outstanding)?;
        round.ignores_labels = applier.executor.cannot_label;
        let plan = match shown.take() {
            Some(shown) if attempt.is_current(&history, &shown, &round.newer)? => shown,
            _ => plan(&history, goal, &round)?,
        };
        if rounds == 0
            && stops_if_outdated
            && plan
                .spared
                .iter()
                .any(|path| outstanding.is_blocked_by(path))
        {
            let left = plan
                .spared
                .into_iter()
                .filter(|path| outstanding.is_blocked_by(path))
                .map(|path| (path, Doubt::Newer));
            applier.finish(&Plan::new(goal.times))?;
            return Ok(RestoreOutcome {
                left: left.collect(),
                ..outcome
            });
        }
        if applier.unlock(&plan) {
            continue;
        }
        let waits = plan.left.values().any(|doubt| *doubt == Doubt::Changing);
        let has_work = plan
            .actions
            .iter()
            .any(|action| applier.may_try(action.path()));
        if !(has_work || waits) || rounds == ROUNDS {
            break plan;
        }
        applier.apply(history.source(), &plan)?;
        outstanding.settle(&plan, &applier.failed_last);
        round.built.extend(applier.built.drain());
        round.delegated.extend(applier.executor.delegated.drain(..));
        // The last plan must come across every mode that is still to be set.
        plan.finally
            .iter()
            .for_each(|(path, _)| _ = round.built.remove(path));
        for (path, verb) in plan.summary {
            outcome.changed.entry(path).or_insert(verb);
        }
        (round.is_first, round.times, rounds) = (false, plan.times, rounds + 1);
    };
    applier.finish(&plan)?;
    outcome.changed.extend(
        plan.finally
            .iter()
            .map(|(path, _)| {
                (
                    path.clone(),
                    outcome
                        .changed
                        .get(path)
                        .cloned()
                        .unwrap_or(Verb::Attributes),
                )
            })
            .collect::<Vec<_>>(),
    );
    outcome.left = applier.unfinished(&plan);
    outcome.left.extend(plan.left);
    for path in plan.spared {
        if outstanding.is_blocked_by(&path) {
            outcome.left.insert(path, Doubt::Newer);
        } else if round.newer.is_work(&path) {
            outcome.spared.push(path);
        }
    }
    outcome.unlabelled = plan.unlabelled;
    // A directory with a doubt of its own may still have been restored, and so may a file whose owner cannot be set.
    outcome.changed.retain(|path, verb| {
        let lacks_only_attributes =
            *verb != Verb::Attributes && plan.summary.get(path) == Some(&Verb::Attributes);
        lacks_only_attributes
            || !matches!(
                outcome.left.get(path),
                Some(Doubt::Failed(_) | Doubt::Lost(_) | Doubt::Changing | Doubt::Newer)
            )
    });
    outcome.skipped = plan.skipped;
    Ok(outcome)
}
