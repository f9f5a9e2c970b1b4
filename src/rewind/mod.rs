//! Puts paths back as they were: plan, apply, verify.
//!
//! A goal says what paths should be, never how to get there. Planning again is therefore both the
//! verification, which must find nothing left to do, and the way to finish after a crash.

mod apply;
pub mod calls;
pub mod export;
mod files;
mod goal;
pub mod merge;
pub mod outside;
mod plan;
mod planner;
pub mod rejection;
pub mod revert;
pub mod review;
mod stage;
mod surface;
pub mod undo;

use std::collections::BTreeMap;

pub use goal::{Goal, Target, Times, Want};
pub use plan::{Plan, Verb};
pub use planner::{Round, plan};
pub use surface::{Captured, Direct, Surface};

use crate::error::Result;
use crate::history::{Doubt, History};
use crate::store::Layout;
use crate::sys::RelPath;

/// Another writer gets this many chances to stop before its path is given up.
const ROUNDS: usize = 5;

/// Where a goal is carried out.
pub struct Site<'a> {
    /// History, with everything up to this moment in it.
    pub history: &'a dyn Fn() -> Result<History>,
    pub surface: &'a mut dyn Surface,
    /// The store, if new directories can be built there and moved into the tree.
    pub stage: Option<&'a Layout>,
    /// Hears how many of how many actions are done.
    pub progress: &'a dyn Fn(usize, usize),
}

#[derive(Debug, Default)]
pub struct Outcome {
    pub changed: BTreeMap<RelPath, Verb>,
    /// What is not as the goal wants it, and why.
    pub left: BTreeMap<RelPath, Doubt>,
    pub skipped: Vec<RelPath>,
}

/// `first` is the plan, if it has just been made.
pub fn carry_out(goal: &Goal, site: Site<'_>, mut first: Option<(History, Plan)>) -> Result<Outcome> {
    let mut applier = apply::Applier::new(site.surface, site.stage, site.progress)?;
    let mut outcome = Outcome::default();
    let mut round = Round::first(goal);
    let mut rounds = 0;
    let plan = loop {
        round.lifted = applier.lifted.keys().copied().collect();
        let (history, plan) = match first.take() {
            Some(made) => made,
            None => (site.history)().and_then(|history| plan(&history, goal, &round).map(|plan| (history, plan)))?,
        };
        if applier.unlock(&plan) {
            continue;
        }
        let waits = plan.left.values().any(|doubt| *doubt == Doubt::Changing);
        let has_work = plan.actions.iter().any(|action| applier.may_try(action.path()));
        if !(has_work || waits) || rounds == ROUNDS {
            break plan;
        }
        applier.apply(&history, &plan)?;
        round.built.extend(applier.built.drain());
        // The last plan must come across every mode that is still to be set.
        plan.finally.iter().for_each(|(path, _)| _ = round.built.remove(path));
        for (path, verb) in plan.summary {
            outcome.changed.entry(path).or_insert(verb);
        }
        (round.is_first, round.times, rounds) = (false, plan.times, rounds + 1);
    };
    applier.finish(&plan)?;
    outcome.changed.extend(
        plan.finally
            .iter()
            .map(|(path, _)| (path.clone(), outcome.changed.get(path).cloned().unwrap_or(Verb::Attributes)))
            .collect::<Vec<_>>(),
    );
    outcome.left = applier.unfinished(&plan);
    outcome.left.extend(plan.left);
    // A directory with a doubt of its own may still have been restored.
    outcome
        .changed
        .retain(|path, _| !matches!(outcome.left.get(path), Some(Doubt::Failed(_) | Doubt::Lost(_) | Doubt::Changing)));
    outcome.skipped = plan.skipped;
    Ok(outcome)
}
