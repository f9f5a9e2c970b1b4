//! What someone should know before a plan is carried out.

use std::collections::{BTreeMap, BTreeSet};

use super::commits::{Commit, lost_commits};
use super::{Goal, Plan, Verb};
use crate::error::Result;
use crate::history::{History, Selection};
use crate::store::{Seq, SessionId, StepId, StepSpan};
use crate::sys::RelPath;

#[derive(Debug, Default)]
pub struct Cautions {
    /// Commits that the repository will no longer know of.
    pub commits: Vec<Commit>,
    /// Lock files that come back inside `.git`, and will stop git until they are deleted.
    pub locks: Vec<RelPath>,
    /// Whose steps are taken back.
    pub actors: BTreeMap<String, Vec<StepId>>,
    pub sessions: BTreeSet<SessionId>,
    /// Those of the steps that belong to a prompt.
    pub prompted: Vec<StepSpan>,
}

pub fn cautions(history: &History, goal: &Goal, plan: &Plan) -> Result<Cautions> {
    let mut cautions = Cautions::default();
    let Some(at) = goal.targets.iter().map(|target| target.want.at()).min() else {
        return Ok(cautions);
    };
    cautions.commits = lost_commits(history, goal, plan)?;
    for (path, verb) in plan.summary.iter().filter(|(path, _)| path.in_git_dir()) {
        if *verb == Verb::Create && path.as_bytes().ends_with(b".lock") {
            cautions.locks.push(path.clone());
        }
    }

    let is_index = |path: &RelPath| path.in_git_dir() && path.name() == "index";
    let planned = BTreeSet::from_iter(plan.paths().filter(|path| !is_index(path)));
    let paths = planned.iter().copied().cloned();
    let near = Selection::named(paths.reduce(|common, path| common.common_ancestor(&path)));
    let spans = history.steps().within(&near, at.seq);
    let mut spans = spans.collect::<Result<Vec<_>>>()?;
    let worker = |span: &StepSpan| (span.step.actor.clone(), span.step.session_id());
    // With one actor and no prompt there is nothing to point out, and no need to read its steps.
    let stands_out =
        |it: &StepSpan| worker(it) != worker(&spans[0]) || it.step.prompt_id().is_some();
    if spans.iter().any(stands_out) {
        spans = touching(history, spans, at.seq, |path| planned.contains(path))?;
    }
    let prompted = spans.iter().filter(|span| span.step.prompt_id().is_some());
    cautions.prompted = prompted.cloned().collect();
    for StepSpan { step, .. } in spans {
        cautions.sessions.extend(step.session_id());
        cautions.actors.entry(step.actor).or_default().push(step.id);
    }
    Ok(cautions)
}

/// Those of `spans` that changed a path after `since` for which `matters` holds.
pub fn touching(
    history: &History,
    spans: Vec<StepSpan>,
    since: Seq,
    matters: impl Fn(&RelPath) -> bool,
) -> Result<Vec<StepSpan>> {
    let mut found = Vec::new();
    for span in spans {
        let mut touches = false;
        history.index.of_step(&span, |entry| {
            touches = touches
                || (entry.seq > since
                    && entry.change().is_some_and(|change| matters(&change.path)));
            Ok(())
        })?;
        found.extend(touches.then_some(span));
    }
    Ok(found)
}
