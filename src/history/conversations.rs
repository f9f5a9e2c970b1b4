//! Where prompts lie in their conversations, the runs that they had, and which sessions are retries.

use std::collections::HashMap;

use super::{HistoryError, Steps};
use crate::error::Result;
use crate::store::{Conversation, EntryKind, Event, PromptId, Run, Seq, SessionId, Turn};
use crate::sys::process::RunTag;

impl Steps<'_> {
    fn conversations(self, kind: EntryKind, after: Seq) -> Result<Vec<(Seq, Conversation)>> {
        let entries = self.index.of_kind(kind, after)?.into_iter();
        let found = entries.filter_map(|entry| match entry.event {
            Event::Conversation(it) => Some((entry.seq, *it)),
            _ => None,
        });
        Ok(found.collect())
    }

    /// Oldest first.
    pub fn turns(self, after: Seq) -> Result<Vec<Turn>> {
        let all = self.conversations(EntryKind::Turn, after)?.into_iter();
        let turns = all.filter_map(|(_, it)| match it {
            Conversation::Turn(turn) => Some(turn),
            Conversation::Retried { .. } => None,
        });
        Ok(turns.collect())
    }

    /// For each session that goes on from the turns before a prompt, that prompt.
    pub fn retried_from(self) -> Result<HashMap<SessionId, PromptId>> {
        let (mut origins, mut first) = (HashMap::new(), Seq::END);
        for (seq, record) in self.conversations(EntryKind::Retried, Seq(0))? {
            if let Conversation::Retried { id, from } = record {
                origins.insert(id, from);
                first = first.min(seq);
            }
        }
        let turns = self.turns(first)?.into_iter();
        let origin = |turn: Turn| Some((turn.session, *origins.get(&turn.conversation)?));
        Ok(turns.filter_map(origin).collect())
    }

    /// The `overlayctl run` that a prompt was typed under, or else the next that its session had.
    pub fn run_of(self, id: PromptId) -> Result<Option<Run>> {
        let (prompt, mut turns) = (self.prompt(id)?, self.turns(Seq(0))?.into_iter());
        let is_own = |turn: &Turn| turn.session == prompt.session && turn.prompt >= id;
        let Some(mark) = turns.find_map(|turn| turn.run.filter(|_| is_own(&turn))) else {
            return Ok(None);
        };
        let run = self.run(mark)?.ok_or(HistoryError::RunForgotten { id })?;
        Ok(Some(run))
    }

    pub fn run(self, mark: RunTag) -> Result<Option<Run>> {
        let mut entries = self
            .index
            .of_kind(EntryKind::Run, Seq(0))?
            .into_iter()
            .rev();
        Ok(entries.find_map(|entry| match entry.event {
            Event::Run(run) if run.mark == mark => Some(run),
            _ => None,
        }))
    }
}
