//! Marks prompts as seen.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::groups::Grouping;
use super::log::{LogOptions, log};
use super::states::{PromptState, States};
use crate::api::report::{PromptRef, Report, UseError, WorkName};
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

/// The new prompts of the project's other checkouts, of those that `options` list.
pub fn new_elsewhere(workspace: &Workspace, options: &LogOptions) -> Result<Vec<WorkName>> {
    let log = log(workspace, options)?;
    if workspace.project(&log.history)?.others.is_empty() {
        return Ok(Vec::new());
    }
    let mut names = Vec::new();
    for group in log.project_groups(workspace, Grouping::Prompts)? {
        if group.state == Some(PromptState::New)
            && workspace.home_of(&log.history, group.id.0)?.is_some()
        {
            names.push(group.id);
        }
    }
    Ok(names)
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
        .then(|| new_elsewhere(workspace, &unlimited));
    for name in names.iter().chain(&others.transpose()?.unwrap_or_default()) {
        match workspace.home_of(&history, name.0)? {
            Some(home) => elsewhere.push((home, *name)),
            None => here.push(*name),
        }
    }
    let mut accepted = Vec::new();
    if names.is_empty() || !here.is_empty() {
        accepted = accept(workspace, &here, options, None)?.accepted;
    }
    for (home, name) in elsewhere {
        accepted.extend(accept(&home, &[name], &LogOptions::default(), None)?.accepted);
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
