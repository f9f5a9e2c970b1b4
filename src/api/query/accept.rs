//! Marks prompts as seen.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::groups::{GroupReport, Grouping};
use super::log::{LogOptions, log};
use super::states::{PromptState, States};
use super::steps::StepReport;
use crate::api::report::{PathName, PromptRef, Report, UseError, WorkName};
use crate::api::workspace::Workspace;
use crate::error::Result;
use crate::protocol::Request;
use crate::store::{Review, Seq, StepSpan, WorkId};

#[derive(Debug, Serialize)]
pub struct AcceptReport {
    /// Oldest first.
    pub accepted: Vec<PromptRef>,
}

impl Report for AcceptReport {}

/// Another checkout of the project, with the prompts that worked there.
pub struct OtherCheckout {
    pub workspace: Workspace,
    pub place: PathName,
    pub is_gone: bool,
    pub prompts: Vec<GroupReport>,
}

impl OtherCheckout {
    /// Those steps of its prompts that `options` list, and how far its history went.
    pub fn steps(&self, options: &LogOptions) -> Result<(Vec<StepReport>, Seq)> {
        let first = self.prompts.iter().map(|prompt| prompt.time.0).min();
        let options = LogOptions {
            since: first.map(|time| time.plus(-1).exact()),
            limit: Some(0),
            ..options.clone()
        };
        let log = log(&self.workspace, &options)?;
        let mut steps = log.steps()?;
        steps.retain(|step| self.has(step));
        Ok((steps, log.seen()?))
    }

    pub fn has(&self, step: &StepReport) -> bool {
        self.prompts.iter().any(|it| Some(it.id) == step.prompt_id)
    }
}

/// The prompts that `options` list and that this checkout's commands would not show.
pub fn prompts_elsewhere(
    workspace: &Workspace,
    options: &LogOptions,
) -> Result<Vec<OtherCheckout>> {
    let (log, mut all) = (log(workspace, options)?, Vec::new());
    if options.work.is_some() || workspace.project(&log.history)?.others.is_empty() {
        return Ok(all);
    }
    let mut by_place = BTreeMap::<_, Vec<_>>::new();
    for group in log.project_groups(workspace, Grouping::Prompts)? {
        let is_covered = options.breadth.all && log.history.steps().of(group.id.0).is_ok();
        if !group.is_here && !is_covered {
            by_place
                .entry(group.worktree.clone())
                .or_default()
                .push(group);
        }
    }
    for (place, prompts) in by_place {
        let home = workspace.home_of(&log.history, prompts[0].id.0)?;
        all.extend(home.map(|workspace| OtherCheckout {
            is_gone: !place.0.is_dir(),
            workspace,
            place,
            prompts,
        }));
    }
    Ok(all)
}

/// As `accept`, in all checkouts of the project.
pub fn accept_in_project(
    workspace: &Workspace,
    names: &[WorkName],
    options: &LogOptions,
) -> Result<AcceptReport> {
    let (history, mut here, mut elsewhere) = (workspace.snapshot()?, Vec::new(), Vec::new());
    let unlimited = LogOptions {
        limit: Some(0),
        ..options.clone()
    };
    let others = names
        .is_empty()
        .then(|| prompts_elsewhere(workspace, &unlimited));
    for other in others.transpose()?.unwrap_or_default() {
        let new = other
            .prompts
            .iter()
            .filter(|it| it.state == Some(PromptState::New));
        let new = Vec::from_iter(new.map(|prompt| prompt.id));
        elsewhere.extend((!new.is_empty()).then_some((other.workspace, new)));
    }
    for name in names {
        match workspace.home_of(&history, name.0)? {
            Some(home) => elsewhere.push((home, vec![*name])),
            None => here.push(*name),
        }
    }
    let mut accepted = Vec::new();
    if names.is_empty() || !here.is_empty() {
        accepted = accept(workspace, &here, options, None)?.accepted;
    }
    for (home, names) in elsewhere {
        accepted.extend(accept(&home, &names, &LogOptions::default(), None)?.accepted);
    }
    accepted.sort_by_key(|prompt| prompt.id);
    accepted.dedup_by_key(|prompt| prompt.id);
    Ok(AcceptReport { accepted })
}

/// Accepts the prompts that `names` stand for, or with none, all that `options` list and that await it.
/// With `seen`, what they have done after that position stays new.
pub fn accept(
    workspace: &Workspace,
    names: &[WorkName],
    options: &LogOptions,
    seen: Option<Seq>,
) -> Result<AcceptReport> {
    let log = log(workspace, options)?;
    let history = &log.history;
    let seen = seen.unwrap_or(history.latest()?.seq);
    let (mut prompts, states) = (BTreeMap::new(), States::new(history, &log.scope)?);
    let by_prompt = |span: StepSpan| {
        let id = span.step.prompt_id().filter(|_| span.first <= seen);
        id.map(|id| (id, span))
    };
    let mut elsewhere = Vec::new();
    for name in names {
        if let WorkId::Step(_) | WorkId::Steps(..) = name.0 {
            return Err(UseError::NoPrompt { name: *name }.into());
        }
        if history.steps().of(name.0).is_err()
            && let Some(home) = workspace.home_of(history, name.0)?
        {
            elsewhere.extend(accept(&home, &[*name], &LogOptions::default(), None)?.accepted);
            continue;
        }
        prompts.extend(
            history
                .steps()
                .of(name.0)?
                .into_iter()
                .filter_map(by_prompt),
        );
    }
    for span in log
        .filter
        .candidates(history)?
        .take_while(|_| names.is_empty())
    {
        let span = span?;
        let is_open = span
            .step
            .prompt_id()
            .is_some_and(|id| !prompts.contains_key(&id));
        if is_open
            && states.awaits_review(&span, &BTreeSet::new())?
            && log.summary(span.clone(), None)?.is_some()
        {
            prompts.extend(by_prompt(span));
        }
    }
    let is_all = names.is_empty()
        && options.work.is_none()
        && options.actor.is_none()
        && options.since.is_none();
    workspace.client.call(Request::Review(Review::Accepted {
        prompts: prompts.keys().copied().collect(),
        seen,
        all_in: is_all.then(|| log.scope.top().clone()),
    }))?;
    workspace.client.release();
    let mut accepted = PromptRef::of_steps(&Vec::from_iter(prompts.into_values()));
    accepted.append(&mut elsewhere);
    Ok(AcceptReport { accepted })
}
