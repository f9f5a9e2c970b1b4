//! Which prompt a subagent or a background task works for, and the turn in which the agent hears of its end.

use std::collections::{HashMap, VecDeque};
use std::io;

use super::calls::ToolCall;
use super::lineage::shortened;
use crate::agent::CallKind;
use crate::store::{Cause, Caused, Event, SessionId, Store};
use crate::sys::process::ProcessId;

/// So many calls are remembered after their end.
const REMEMBERED: usize = 4096;

struct PastCall {
    id: String,
    host: ProcessId,
    cause: Cause,
    /// How many more subagents that are not yet known it may have started.
    unclaimed: usize,
}

#[derive(Default)]
pub struct Tasks {
    /// By the agent's own ids of its subagents and tasks.
    by_id: HashMap<(SessionId, String), Cause>,
    calls: VecDeque<PastCall>,
    /// The turn that each session is in the middle of.
    turns: HashMap<SessionId, String>,
}

impl Tasks {
    /// Takes in an entry that has been written.
    pub fn learn(&mut self, event: &Event) {
        if let Event::Origin {
            of: Caused::Task(id),
            cause,
        } = event
        {
            self.by_id.insert((cause.session, id.clone()), *cause);
        }
    }

    pub fn find(&self, session: SessionId, task: &str) -> Option<Cause> {
        self.by_id.get(&(session, shortened(task))).copied()
    }

    fn bind(&mut self, store: &Store, task: &str, cause: Cause) -> io::Result<()> {
        if self.find(cause.session, task) == Some(cause) {
            return Ok(());
        }
        let of = Caused::Task(shortened(task));
        let event = Event::Origin { of, cause };
        self.learn(&event);
        store.note(&[event]).map(drop)
    }

    /// A subagent can get to work before the call that starts it has named it. It is then taken for that
    /// of the latest such call, or else for a part of the `current` turn.
    pub fn of_subagent(&mut self, store: &Store, id: &str, current: Cause) -> io::Result<Cause> {
        if let Some(known) = self.find(current.session, id) {
            return Ok(known);
        }
        let may_be_it =
            |it: &&mut PastCall| it.cause.session == current.session && it.unclaimed > 0;
        let cause = self
            .calls
            .iter_mut()
            .rfind(may_be_it)
            .map_or(current, |it| {
                it.unclaimed -= 1;
                it.cause
            });
        self.bind(store, id, cause).map(|()| cause)
    }

    /// Cursor's subagent has a conversation of its own, and its events name no parent. So one that nobody
    /// has prompted is taken for that of the latest call by which `host` has started a subagent.
    pub fn of_conversation(
        &mut self,
        store: &Store,
        id: &str,
        host: ProcessId,
    ) -> io::Result<Option<Cause>> {
        let short = shortened(id);
        if let Some((_, known)) = self.by_id.iter().find(|((_, task), _)| *task == short) {
            return Ok(Some(*known));
        }
        let may_be_it = |it: &&mut PastCall| it.host == host && it.unclaimed > 0;
        let Some(call) = self.calls.iter_mut().rfind(may_be_it) else {
            return Ok(None);
        };
        call.unclaimed -= 1;
        let cause = call.cause;
        self.bind(store, id, cause).map(|()| Some(cause))
    }

    /// Returns what a new call is for. `current` is what the agent itself works on.
    pub fn begin_call(
        &mut self,
        store: &Store,
        (call, host): (&ToolCall, ProcessId),
        current: Cause,
    ) -> io::Result<Cause> {
        let cause = if let Some(id) = &call.subagent {
            self.of_subagent(store, id, current)?
        } else {
            self.turns.insert(current.session, call.turn.clone());
            current
        };
        if let CallKind::TellsAgent(id) = &call.kind {
            self.bind(store, id, cause)?;
        }
        self.calls
            .drain(..self.calls.len().saturating_sub(REMEMBERED));
        self.calls.push_back(PastCall {
            id: shortened(&call.id),
            host,
            cause,
            unclaimed: match call.kind {
                CallKind::StartsAgent => 1,
                CallKind::StartsAgents => usize::MAX,
                _ => 0,
            },
        });
        Ok(cause)
    }

    /// Notes that a call has left this task running.
    pub fn started(&mut self, store: &Store, call: &str, task: &str) -> io::Result<()> {
        let Some(call) = self.calls.iter_mut().rfind(|it| it.id == call) else {
            return Ok(());
        };
        call.unclaimed = call.unclaimed.saturating_sub(1);
        let cause = call.cause;
        self.bind(store, task, cause)
    }

    /// Notes that nothing more will come of a call, and returns what it was for.
    pub fn settle(&mut self, call: &str) -> Option<Cause> {
        let call = self.calls.iter_mut().rfind(|it| it.id == call)?;
        call.unclaimed = 0;
        Some(call.cause)
    }

    pub fn end_turn(&mut self, session: SessionId) {
        self.turns.remove(&session);
    }

    /// Whether the session is in the middle of the turn with this name.
    pub fn is_within(&self, session: SessionId, turn: &str) -> bool {
        !turn.is_empty() && self.turns.get(&session).is_some_and(|it| it == turn)
    }
}
