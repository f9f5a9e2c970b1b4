//! What the user has still to look at, in a workspace and in the other checkouts of its project.

use std::collections::HashMap;
use std::path::PathBuf;

use super::changes::NetChanges;
use super::log::{Log, LogOptions, log};
use super::places::WorkPlace;
use super::states::{PromptState, States};
use super::steps::StepReport;
use crate::api::report::{PathName, Time, Unrestored, WorkName};
use crate::api::workspace::Workspace;
use crate::changes::summary::NetSummary;
use crate::error::Result;
use crate::store::{PromptId, Seq, StepSpan, WorkId};
use crate::sys::RelPath;

const MOST_PROMPTS: usize = 50;
const MOST_STEPS: usize = 10;
/// Steps of no prompt are looked for among this many of the latest.
const STEPS_SEARCHED: usize = 1000;
/// No more steps than this are worked out, so that long prompts do not hold the list up.
const STEPS_OUTLINED: usize = 400;

#[derive(Debug)]
pub struct NewPrompt {
    pub id: WorkName,
    pub session: Option<WorkName>,
    pub actor: String,
    pub text: Option<String>,
    pub end: Time,
    pub state: PromptState,
    pub step_count: usize,
    /// `None` for a long one.
    pub net: Option<NetChanges>,
    pub place: WorkPlace,
    /// The workspace that has its history, and how far that went.
    pub workspace: PathBuf,
    pub seen: Seq,
}

#[derive(Debug, Default)]
pub struct News {
    /// The one that worked last comes first.
    pub prompts: Vec<NewPrompt>,
    pub has_more_prompts: bool,
    /// The workspace's latest steps that belong to no prompt.
    pub steps: Vec<StepReport>,
    /// Each workspace that was read, and how far its history went.
    pub seen: Vec<(PathBuf, Seq)>,
    /// Those that could not be.
    pub unread: Vec<Unrestored>,
    /// Nothing has been recorded in any.
    pub is_blank: bool,
}

impl Log {
    /// `None` if it has done nothing of note. `spans` are oldest first, and count against `budget`.
    fn new_prompt(
        &self,
        workspace: &Workspace,
        (id, state): (PromptId, PromptState),
        spans: &[StepSpan],
        budget: &mut usize,
    ) -> Result<Option<NewPrompt>> {
        let left = budget.checked_sub(spans.len());
        let summaries =
            (spans.iter()).filter_map(|span| self.summary(span.clone(), None).transpose());
        let mut summaries =
            (summaries.take(left.map_or(1, |_| usize::MAX))).collect::<Result<Vec<_>>>()?;
        *budget = left.unwrap_or(*budget);
        if summaries.is_empty() {
            return Ok(None);
        }
        let net = left.map(|_| NetSummary::of(&self.history, &mut summaries));
        let first = &spans[0].step;
        Ok(Some(NewPrompt {
            id: id.into(),
            session: first.session_id().map(Into::into),
            actor: first.actor.clone(),
            text: first.prompt.clone(),
            end: self.times_of(spans)?.1,
            state,
            step_count: spans.len(),
            net: net
                .transpose()?
                .map(|net| self.reporter().net(&net.changes)),
            place: WorkPlace::of(workspace, &self.history, &spans[0])?,
            workspace: workspace.place().into(),
            seen: self.seen()?,
        }))
    }

    fn add_new_prompts(&self, workspace: &Workspace, news: &mut News) -> Result<()> {
        let (history, mut budget, mut found) = (&self.history, STEPS_OUTLINED, 0);
        let states = States::new(history, &self.scope)?;
        let ends = HashMap::<_, _>::from_iter(history.index.step_ends(history.base.start.seq)?);
        news.is_blank &= ends.is_empty();
        for id in history.steps().prompts()?.iter().rev().map(|it| it.id) {
            let steps = history.index.steps_of_prompt(id)?;
            let last = steps.iter().filter_map(|step| ends.get(step)).max();
            if last.is_none_or(|last| states.was_accepted_after(id, *last)) {
                continue;
            }
            let mut spans = history.steps().all_of(WorkId::Prompt(id))?;
            spans.sort_by_key(|span| span.first);
            if spans.is_empty() || !states.awaits_review(&spans[0], &Default::default())? {
                continue;
            }
            if let Some(prompt) =
                self.new_prompt(workspace, (id, states.of(id)?), &spans, &mut budget)?
            {
                news.prompts.push(prompt);
                found += 1;
            }
            if found > MOST_PROMPTS {
                break;
            }
        }
        news.seen.push((workspace.place().into(), self.seen()?));
        Ok(())
    }

    fn new_steps(&self) -> Result<Vec<StepReport>> {
        let (states, reporter) = (States::new(&self.history, &self.scope)?, self.reporter());
        let mut steps = Vec::new();
        for span in self.filter.candidates(&self.history)?.take(STEPS_SEARCHED) {
            let span = span?;
            if span.step.prompt_id().is_some() {
                continue;
            }
            if steps.len() == MOST_STEPS || !states.awaits_review(&span, &Default::default())? {
                break;
            }
            if let Some(summary) = self.summary(span, None)?.filter(|it| !states.has_seen(it)) {
                steps.push(StepReport::new(&summary, &self.filter.paths, &reporter)?);
            }
        }
        Ok(steps)
    }
}

/// `options` say how steps are told.
pub fn news(workspace: &Workspace, options: &LogOptions) -> Result<News> {
    let own = log(workspace, options)?;
    let mut news = News {
        is_blank: true,
        steps: own.new_steps()?,
        ..News::default()
    };
    own.add_new_prompts(workspace, &mut news)?;
    for (place, other) in workspace.other_stores() {
        let read = other.and_then(|other| log(&other, options)?.add_new_prompts(&other, &mut news));
        (news.unread).extend(read.err().map(|err| Unrestored::new(PathName(place), err)));
    }
    let taken_out = own.taken_out_of(&RelPath::root())?;
    for prompt in &mut news.prompts {
        prompt.state = taken_out.get(&prompt.id).copied().unwrap_or(prompt.state);
    }
    news.prompts
        .retain(|prompt| prompt.state != PromptState::Reverted);
    news.prompts
        .sort_by_key(|prompt| std::cmp::Reverse(prompt.end));
    news.has_more_prompts = news.prompts.len() > MOST_PROMPTS;
    news.prompts.truncate(MOST_PROMPTS);
    Ok(news)
}
