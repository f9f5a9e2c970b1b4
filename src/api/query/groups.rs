//! Prompts and sessions, each with its net change.

use std::collections::{BTreeSet, HashMap, HashSet};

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
    /// The prompt before which its session's conversation was taken from another.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retried_from: Option<WorkName>,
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
        let spans = crate::progress::steps(history.steps().of(id)?);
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
            retried_from: states.retried_from(session),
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
        if self.options.includes_empty {
            let listed: HashSet<_> = groups.iter().map(|group| group.id).collect();
            let empty = self.empty_prompts(&reporter, &states)?.into_iter();
            groups.extend(empty.filter(|group| !listed.contains(&group.id)));
            groups.sort_by_key(|group| std::cmp::Reverse(group.end));
            groups.truncate(self.limit);
        }
        Ok(groups)
    }

    /// The prompts that pass the filter and have changed nothing, newest first.
    fn empty_prompts(
        &self,
        reporter: &Reporter<'_>,
        states: &States<'_>,
    ) -> Result<Vec<GroupReport>> {
        let (steps, filter, mut groups) = (self.history.steps(), &self.filter, Vec::new());
        let prompts = steps.prompts()?;
        let session_of = |id| prompts.iter().find(|it| it.id == id).map(|it| it.session);
        let turns = steps.turns(filter.since)?.into_iter();
        let turns: HashMap<_, _> = turns.map(|turn| (turn.prompt, turn)).collect();
        for prompt in prompts.iter().rev() {
            let (id, session) = (prompt.id, prompt.session);
            let Some(turn) = turns.get(&id).filter(|_| groups.len() < self.limit) else {
                continue;
            };
            let dir = turn.directory.absolute();
            let is_meant = prompt.at.seq <= filter.until
                && self.scope.has_directory(&dir)
                && filter
                    .actor
                    .as_ref()
                    .is_none_or(|actor| *actor == turn.agent)
                && filter.work.is_none_or(|work| match work {
                    WorkId::Session(own) => own == session,
                    WorkId::Prompts(from, to) => {
                        session_of(from) == Some(session) && (from..=to.unwrap_or(id)).contains(&id)
                    }
                    other => other == WorkId::Prompt(id),
                });
            let spans = steps.all_of(WorkId::Prompt(id))?.into_iter();
            let mut effects = spans.filter_map(|span| self.summary(span, None).transpose());
            if !is_meant || effects.next().transpose()?.is_some() {
                continue;
            }
            groups.push(GroupReport {
                id: id.into(),
                actor: turn.agent.clone(),
                time: Time(prompt.at.time),
                end: Time(prompt.at.time),
                text: Some(prompt.text.clone()).filter(|text| !text.is_empty()),
                state: Some(states.of(id)?),
                session: session.into(),
                retried_from: states.retried_from(session),
                prompts: [id.into()].into(),
                steps: Vec::new(),
                net: reporter.net(&[]),
                elsewhere: Vec::new(),
                outside: BTreeSet::new(),
                refusals: 0,
                worktree: PathName::default(),
                is_here: true,
                irreversible: Default::default(),
                command: String::new(),
            });
        }
        Ok(groups)
    }
}
