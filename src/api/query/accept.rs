//! Marks prompts as seen.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::log::{LogOptions, log};
use super::states::States;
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
