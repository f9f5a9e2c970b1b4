//! Carries out a goal in rounds: plan, apply, and plan again until nothing is left to do.

use super::apply::Applier;
use super::goal::Goal;
use super::newer::{Newer, Outstanding};
use super::plan::{Plan, RestoreOutcome, Verb};
use super::planner::Round;
use super::recorded::plan;
use super::writer::WritableTree;
use crate::error::Result;
use crate::history::History;
use crate::store::{Instant, Layout, StepId, StepKind};
use crate::sys::RelPath;
use crate::tree::Doubt;

/// Another writer gets this many chances to stop before its path is given up.
const ROUNDS: usize = 5;

/// The step that carries out a goal.
pub struct Attempt<'a> {
    pub goal: &'a Goal,
    pub step: StepId,
    pub kind: &'a StepKind,
    /// The instant that it was planned at. What others do afterwards stays.
    pub seen: Instant,
    /// History, with everything up to this moment in it.
    pub history: &'a dyn Fn() -> Result<History>,
    /// The store, if new directories can be built there and moved into the tree.
    pub stage: Option<&'a Layout>,
    /// Hears how many of how many actions are done.
    pub progress: &'a dyn Fn(usize, usize),
}

struct Restore<'a> {
    attempt: &'a Attempt<'a>,
    round: Round,
    outstanding: Outstanding,
    /// Where a version was found that the shown plan did not hold.
    unshown: Vec<RelPath>,
    /// As the shown plan has them.
    other_names: Vec<(RelPath, RelPath)>,
    outcome: RestoreOutcome,
}

impl Restore<'_> {
    /// With `shown`, the plan replaces no version that that one does not.
    fn plan(&mut self, history: &History, shown: Option<Plan>) -> Result<Plan> {
        let Attempt { goal, seen, .. } = *self.attempt;
        let own = (self.attempt.step, self.attempt.kind);
        for target in &goal.targets {
            history.instants().check_has(target.want.at())?;
        }
        self.round.newer = Newer::since(history, seen, Some(own), &self.outstanding)?;
        self.round.newer.spare(self.unshown.iter().cloned());
        let Some(shown) = shown else {
            return plan(history, goal, &self.round);
        };
        if !self.round.newer.is_any && shown.is_fresh() && shown.replaces.are_in(history.files()) {
            return Ok(shown);
        }
        let anew = plan(history, goal, &self.round)?;
        self.unshown = self.round.newer.unshown(&anew.replaces, &shown.replaces);
        if self.unshown.is_empty() {
            return Ok(anew);
        }
        self.round.newer.spare(self.unshown.iter().cloned());
        plan(history, goal, &self.round)
    }

    /// The paths at which newer work is in the way of the shown plan.
    fn blocked(&self, plan: &Plan) -> impl Iterator<Item = (RelPath, Doubt)> {
        let spared = plan.spared.iter();
        let blocked = spared.filter(|path| self.outstanding.is_blocked_by(path));
        blocked.map(|path| (path.clone(), Doubt::Newer))
    }

    fn note_applied(&mut self, plan: Plan, applier: &mut Applier<'_>) {
        let round = &mut self.round;
        self.outstanding.settle(&plan, &applier.failed_last);
        round.built.extend(applier.built.drain());
        round.delegated.extend(applier.executor.delegated.drain(..));
        // The last plan must come across every mode that is still to be set.
        for (path, _) in &plan.finally {
            round.built.remove(path);
        }
        // To change a directory's entries wipes out the ctime by which it was doubted. The root's also
        // moves with the workspace, and a deletion there still shows in its mtime.
        let is_lasting = |(path, doubt): &(RelPath, Doubt)| {
            matches!(doubt, Doubt::Entries(_)) && !path.is_root()
        };
        (self.outcome.left).extend(plan.left.into_iter().filter(is_lasting));
        for (path, verb) in plan.summary {
            if verb == Verb::Remove && applier.failed_last.contains(&path) {
                continue;
            }
            let changed = self.outcome.changed.entry(path.clone());
            // A move that has failed gives way to what a later round does in its place.
            let has_failed = !applier.placed.contains(&path);
            let listed = changed.or_insert(verb.clone());
            if has_failed && matches!(listed, Verb::Move { .. }) {
                *listed = verb;
            }
        }
        (round.is_first, round.times) = (false, plan.times);
    }

    /// `last` is the plan that was not applied any more.
    fn conclude(mut self, last: Plan, applier: &Applier<'_>) -> RestoreOutcome {
        let mut left = std::mem::take(&mut self.outcome.left);
        left.extend(applier.unfinished(&last));
        left.extend(last.left.clone().into_iter().chain(self.blocked(&last)));
        let changed = &mut self.outcome.changed;
        // No later plan need come across a name that has no records of its own.
        for (name, path) in self.other_names {
            if let Some(doubt) = left
                .get(&path)
                .filter(|_| !changed.contains_key(&name))
                .cloned()
            {
                left.entry(name).or_insert(doubt);
            }
        }
        for (path, _) in last.finally {
            changed.entry(path).or_insert(Verb::Attributes);
        }
        // A directory with a doubt of its own may still have been restored, and so may a file whose owner cannot be set.
        changed.retain(|path, verb| {
            if matches!(verb, Verb::Move { .. }) {
                return applier.placed.contains(path);
            }
            let lacks_only_attributes =
                *verb != Verb::Attributes && last.summary.get(path) == Some(&Verb::Attributes);
            let has_failed = match left.get(path) {
                Some(Doubt::Failed(_) | Doubt::Lost(_) | Doubt::Changing | Doubt::Newer) => true,
                doubt => doubt.is_some() && applier.failed_last.contains(path),
            };
            lacks_only_attributes || !has_failed
        });
        let mut spared = last.spared;
        spared
            .retain(|path| !self.outstanding.is_blocked_by(path) && self.round.newer.is_work(path));
        RestoreOutcome {
            left,
            spared,
            skipped: last.skipped,
            unlabelled: last.unlabelled,
            ..self.outcome
        }
    }
}

/// `shown` is the plan that was made at `attempt.seen`. There is none after a crash. Only a rewind
/// goes ahead where newer work is in the way of some of that plan.
pub fn carry_out(
    attempt: &Attempt<'_>,
    writer: &mut dyn WritableTree,
    mut shown: Option<Plan>,
) -> Result<RestoreOutcome> {
    let mut applier = Applier::new(writer, attempt.stage, attempt.progress)?;
    let mut round = Round::first(attempt.goal, attempt.kind);
    let outstanding = match &shown {
        Some(shown) => Outstanding::of(shown),
        None => Outstanding::of(&plan(&(attempt.history)()?, attempt.goal, &round)?),
    };
    let stops_if_outdated = shown.is_some() && *attempt.kind != StepKind::Rewind;
    round.seen = Some(attempt.seen);
    let mut restore = Restore {
        attempt,
        round,
        outstanding,
        unshown: Vec::new(),
        other_names: shown.iter().flat_map(|it| it.other_names.clone()).collect(),
        outcome: RestoreOutcome::default(),
    };
    let mut rounds = 0;
    loop {
        let history = (attempt.history)()?;
        restore.round.lifted = applier.executor.lifted.keys().copied().collect();
        restore.round.ignores_labels = applier.executor.cannot_label;
        let plan = restore.plan(&history, shown.take())?;
        if rounds == 0 && stops_if_outdated && restore.blocked(&plan).next().is_some() {
            applier.finish(&Plan::new(plan.times))?;
            restore.outcome.left = restore.blocked(&plan).collect();
            return Ok(restore.outcome);
        }
        if applier.unlock(&plan) {
            continue;
        }
        let waits = plan.left.values().any(|doubt| *doubt == Doubt::Changing);
        let has_work = plan.actions.iter().any(|it| applier.may_try(&it.path));
        if !(has_work || waits) || rounds == ROUNDS {
            applier.finish(&plan)?;
            return Ok(restore.conclude(plan, &applier));
        }
        applier.apply(history.source(), &plan)?;
        restore.note_applied(plan, &mut applier);
        rounds += 1;
    }
}
