//! Prompts, also those that changed no file, and the members of a range.

use super::error::no_such;
use super::{HistoryError, Steps};
use crate::error::Result;
use crate::store::{EntryKind, Event, Instant, PromptId, Seq, SessionId, StepId, StepSpan, WorkId};

/// Something that a person typed.
#[derive(Debug, Clone)]
pub struct Prompt {
    pub id: PromptId,
    pub session: SessionId,
    /// Its start, or nothing after a purge.
    pub text: String,
    pub at: Instant,
}

fn check_order<T: Ord>(range: WorkId, from: T, to: Option<T>) -> Result<()> {
    if to.is_some_and(|to| to < from) {
        return Err(HistoryError::Backwards { range }.into());
    }
    Ok(())
}

impl Steps<'_> {
    /// Oldest first. One from before history is among them if some of its work is not.
    pub fn prompts(self) -> Result<Vec<Prompt>> {
        let (start, mut prompts) = (self.history.base.start, Vec::new());
        for entry in self.index.of_kind(EntryKind::Prompt, Seq(0))? {
            let (
                at,
                Event::Prompt {
                    id,
                    session,
                    mut text,
                },
            ) = (entry.instant(), entry.event)
            else {
                continue;
            };
            if at.seq <= start.seq {
                let mut spans = self
                    .with_entries(self.index.steps_of_prompt(id)?)?
                    .into_iter();
                let Some(span) = spans.find(|span| span.last > start.seq) else {
                    continue;
                };
                text = span.step.prompt.unwrap_or_default();
            }
            let at = at.max(start);
            prompts.push(Prompt {
                id,
                session,
                text,
                at,
            });
        }
        Ok(prompts)
    }

    pub fn prompt(self, id: PromptId) -> Result<Prompt> {
        let found = self.prompts()?.into_iter().find(|prompt| prompt.id == id);
        found.ok_or_else(|| no_such(WorkId::Prompt(id)))
    }

    fn session_of(self, id: PromptId) -> Result<SessionId> {
        // Its steps may outlast its own record.
        for step in self.index.steps_of_prompt(id)? {
            if let Some(session) = self.index.step(step)?.and_then(|it| it.step.session_id()) {
                return Ok(session);
            }
        }
        Ok(self.prompt(id)?.session)
    }

    /// The steps of `p6..p9`, in no order.
    pub(super) fn of_prompts(self, from: PromptId, to: Option<PromptId>) -> Result<Vec<StepSpan>> {
        check_order(WorkId::Prompts(from, to), from, to)?;
        let session = self.session_of(from)?;
        to.map(|to| self.session_of(to)).transpose()?;
        let mut spans = self.with_entries(self.index.steps_of_session(session)?)?;
        let is_inside = |id| from <= id && to.is_none_or(|to| id <= to);
        spans.retain(|span| span.step.prompt_id().is_some_and(is_inside));
        Ok(spans)
    }

    /// The steps of `s4..s9`, in no order.
    pub(super) fn of_steps(self, from: StepId, to: Option<StepId>) -> Result<Vec<StepSpan>> {
        check_order(WorkId::Steps(from, to), from, to)?;
        let first = self.get(from)?.step;
        to.map(|to| self.get(to)).transpose()?;
        let last = to.unwrap_or(self.index.progress()?.last_step);
        let mut ids = match first.session_id() {
            Some(session) => self.index.steps_of_session(session)?,
            None => (from.0..=last.0).map(StepId).collect(),
        };
        ids.retain(|id| (from..=last).contains(id));
        let mut spans = self.with_entries(ids)?;
        spans.retain(|StepSpan { step, .. }| {
            step.session_id() == first.session_id()
                && (step.session.is_some() || step.actor == first.actor)
        });
        Ok(spans)
    }

    /// Those of some steps that have done something.
    pub(super) fn with_entries(self, ids: Vec<StepId>) -> Result<Vec<StepSpan>> {
        let spans = ids.into_iter().map(|id| self.index.step(id));
        spans.filter_map(Result::transpose).collect()
    }
}
