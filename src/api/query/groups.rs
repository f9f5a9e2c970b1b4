//! Prompts and sessions, each with its net change.

use std::collections::{BTreeSet, HashSet};

use schemars::JsonSchema;
use serde::Serialize;

use super::changes::{NetChanges, Reporter};
use super::log::Log;
use super::states::{PromptState, States};
use crate::api::report::{PathName, Report, StepName, Time, WorkName};
use crate::api::workspace::ElsewhereReport;
use crate::changes::summary::{NetSummary, Summary};
use crate::error::Result;
use crate::store::{Step, WorkId};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Grouping {
    Prompts,
    Sessions,
}

/// A prompt or a session.
#[derive(Debug, Clone, Serialize, JsonSchema)]
pub struct GroupReport {
    pub id: WorkName,
    pub actor: String,
    pub time: Time,
    pub end: Time,
    /// The prompt's words. For a session, those of its first prompt that changed something.
    pub text: Option<String>,
    /// Only of a prompt.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub state: Option<PromptState>,
    pub session: WorkName,
    /// The checkout that it worked in, which may be gone.
    pub worktree: PathName,
    /// That is the one that the command is run in.
    #[serde(skip)]
    pub is_here: bool,
    pub prompts: BTreeSet<WorkName>,
    /// Oldest first.
    pub steps: Vec<StepName>,
    #[serde(flatten)]
    pub net: NetChanges,
    pub elsewhere: Vec<ElsewhereReport>,
    /// What hooks saved outside the mount.
    pub outside: BTreeSet<PathName>,
    pub refusals: usize,
    /// Effects that no restore can take back.
    pub irreversible: BTreeSet<String>,
    /// The command of its first step.
    #[serde(skip)]
    pub command: String,
}

impl Report for Vec<GroupReport> {}

impl Grouping {
    fn of(self, step: &Step) -> Option<WorkId> {
        match self {
            Self::Prompts => step.prompt_id().map(WorkId::Prompt),
            Self::Sessions => step.session_id().map(WorkId::Session),
        }
    }
}

impl Log {
    /// `None` if nothing that it did passes the filter.
    fn group(
        &self,
        id: WorkId,
        reporter: &Reporter<'_>,
        states: &States<'_>,
    ) -> Result<Option<GroupReport>> {
        let (history, search) = (&self.history, self.search());
        let spans = history.steps().of(id)?.into_iter();
        let summaries = spans.filter_map(|span| self.summary(span, search.as_ref()).transpose());
        let mut summaries = summaries.collect::<Result<Vec<Summary>>>()?;
        let net = NetSummary::of(history, &mut summaries)?;
        let steps = || summaries.iter().map(|summary| &summary.span.step);
        let Some((first, session)) = summaries.first().zip(steps().find_map(Step::session_id))
        else {
            return Ok(None);
        };
        let ends = summaries.iter().map(|summary| summary.ended);
        let outside = summaries.iter().flat_map(|summary| &summary.notes.outside);
        Ok(Some(GroupReport {
            id: WorkName(id),
            actor: first.span.step.actor.clone(),
            time: Time(first.began),
            end: Time(ends.fold(first.ended, Ord::max)),
            text: steps().find_map(|step| step.prompt.clone()),
            state: match id {
                WorkId::Prompt(id) => Some(states.of(id)?),
                _ => None,
            },
            session: session.into(),
            worktree: PathName::default(),
            is_here: true,
            prompts: steps()
                .filter_map(Step::prompt_id)
                .map(Into::into)
                .collect(),
            steps: steps().map(|step| StepName(step.id)).collect(),
            net: reporter.net(&net.changes),
            elsewhere: self.scope.sum_up(&net.elsewhere),
            outside: outside.map(PathName::outside).collect(),
            refusals: net.refusals,
            irreversible: (summaries.iter())
                .flat_map(|summary| summary.notes.irreversible.iter().cloned())
                .collect(),
            command: first.span.step.command.clone(),
        }))
    }

    /// The prompts or sessions that have a step which passes the filter, the one that worked last first.
    pub fn groups(&self, grouping: Grouping) -> Result<Vec<GroupReport>> {
        let (reporter, mut seen, mut groups) = (self.reporter(), HashSet::new(), Vec::new());
        let states = States::new(&self.history, &self.scope)?;
        for span in self.filter.candidates(&self.history)? {
            if groups.len() == self.limit {
                break;
            }
            if let Some(id) = grouping.of(&span?.step).filter(|id| seen.insert(*id)) {
                groups.extend(self.group(id, &reporter, &states)?);
            }
        }
        Ok(groups)
    }
}
