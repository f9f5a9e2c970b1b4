//! The state of each prompt, and where each session was retried from.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};

use schemars::JsonSchema;
use serde::Serialize;

use crate::api::report::WorkName;
use crate::api::workspace::Scope;
use crate::changes::PathChange;
use crate::changes::summary::Summary;
use crate::error::Result;
use crate::history::History;
use crate::rewind::fate::{Fate, Fates};
use crate::store::{PromptId, Seq, SessionId, StepSpan, WorkId};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum PromptState {
    New,
    Accepted,
    Reverted,
    PartlyReverted,
}

impl PromptState {
    pub fn words(self) -> &'static str {
        match self {
            Self::New => "new",
            Self::Accepted => "accepted",
            Self::Reverted => "reverted",
            Self::PartlyReverted => "partly reverted",
        }
    }

    /// Whether some or all of its work has been taken back.
    pub fn is_taken_back(self) -> bool {
        matches!(self, Self::Reverted | Self::PartlyReverted)
    }
}

/// Works out each prompt's state once.
pub(super) struct States<'a> {
    history: &'a History,
    fates: Fates<'a>,
    /// Steps of no prompt have been seen up to here.
    seen: Seq,
    origins: HashMap<SessionId, PromptId>,
    /// With whether it has been accepted.
    known: RefCell<HashMap<PromptId, (PromptState, bool)>>,
}

impl<'a> States<'a> {
    pub fn new(history: &'a History, scope: &Scope) -> Result<Self> {
        let fates = Fates::load(history, &scope.unlisted)?;
        Ok(Self {
            history,
            seen: fates.seen_in(scope.top()),
            fates,
            origins: history.steps().retried_from()?,
            known: RefCell::default(),
        })
    }

    fn judge(&self, id: PromptId) -> Result<(PromptState, bool)> {
        if let Some(known) = self.known.borrow().get(&id) {
            return Ok(*known);
        }
        let mut spans = self.history.steps().all_of(WorkId::Prompt(id))?;
        spans.sort_by_key(|span| span.first);
        let is_accepted = self.fates.is_accepted(id, &spans)?;
        let state = match self.fates.of(&spans)? {
            Fate::Gone => PromptState::Reverted,
            Fate::PartlyGone => PromptState::PartlyReverted,
            Fate::Stands if is_accepted => PromptState::Accepted,
            Fate::Stands => PromptState::New,
        };
        self.known.borrow_mut().insert(id, (state, is_accepted));
        Ok((state, is_accepted))
    }

    pub fn of(&self, id: PromptId) -> Result<PromptState> {
        Ok(self.judge(id)?.0)
    }

    /// `None` while all of its work stands.
    pub fn of_step(&self, span: &StepSpan) -> Result<Option<PromptState>> {
        Ok(match self.fates.of(std::slice::from_ref(span))? {
            Fate::Gone => Some(PromptState::Reverted),
            Fate::PartlyGone => Some(PromptState::PartlyReverted),
            Fate::Stands => None,
        })
    }

    pub fn retried_from(&self, session: SessionId) -> Option<WorkName> {
        self.origins.get(&session).copied().map(Into::into)
    }

    /// Whether it was accepted once history had reached `seq`. That needs none of its steps.
    pub fn was_accepted_after(&self, id: PromptId, seq: Seq) -> bool {
        self.fates.accepted_at(id).is_some_and(|seen| seen >= seq)
    }

    /// Whether all has been accepted, since that step, wherever it changed something.
    pub fn has_seen(&self, step: &Summary) -> bool {
        let is_seen = |change: &PathChange| self.fates.seen_in(&change.path) >= step.span.last;
        !step.changes.is_empty() && step.changes.iter().all(is_seen)
    }

    /// Whether the user has still to look at a step. The prompts in `kept` count as if so.
    pub fn awaits_review(&self, span: &StepSpan, kept: &BTreeSet<WorkName>) -> Result<bool> {
        let Some(id) = span.step.prompt_id() else {
            return Ok(span.last > self.seen);
        };
        let (state, is_accepted) = self.judge(id)?;
        Ok(kept.contains(&id.into()) || (!is_accepted && state != PromptState::Reverted))
    }
}
