//! The prompts and tool calls that agents' hooks announce.

use std::io;
use std::sync::Arc;

use super::sessions::SessionKey;
use super::{ActorTables, Actors, LONGEST_CALL, OpenCall, TICK, ToolCall};
use crate::overlay::lineage::{Lineage, ProcessRole, shortened};
use crate::policy::guard::Agent;
use crate::store::{Event, Seq, SessionId, Step, StepId, Store};
use crate::sys::clock::{self, SECOND};
use crate::sys::process::ProcessId;

impl ActorTables {
    fn turn_to(
        &mut self,
        store: &Store,
        conversation: &str,
        host: ProcessId,
        lineage: &Lineage,
    ) -> io::Result<SessionId> {
        // A run stands for the agent that it started, but not for one of several that a script has.
        let above = lineage
            .chain
            .iter()
            .skip_while(|process| process.stat.id != host)
            .skip(1);
        let mut others = above.filter(|process| !matches!(process.role, ProcessRole::Agent(_)));
        let is_launched = others
            .next()
            .is_some_and(|parent| self.launchers.contains_key(&parent.stat.id));
        let own = self
            .run_of(lineage)
            .filter(|_| is_launched)
            .map_or(SessionKey::Process(host), SessionKey::Run);
        self.sessions.turn_to(
            store,
            conversation,
            (host, own),
            (clock::uptime() / TICK) as u64,
        )
    }
}

impl Actors {
    /// The agent process on whose behalf the hook `pid` runs, and what it is to the daemon.
    pub(super) fn host_of(&self, pid: u32) -> Option<(ProcessId, Lineage)> {
        let lineage = self.process_tree.trace(pid)?;
        // Agents start a hook through a shell that does nothing else.
        let only_wraps = |process: &crate::overlay::lineage::Process| {
            process.role == ProcessRole::Script
                && process.command.contains(" hook ")
                && !process.command.contains(';')
        };
        let parent = || {
            lineage.chain[1..]
                .iter()
                .find(|process| !only_wraps(process))
                .map(|process| process.stat.id)
        };
        Some((
            lineage.known_agent().map(|(_, id)| id).or_else(parent)?,
            lineage,
        ))
    }

    /// Ends the conversation's calls and steps. Returns where its last prompt was, if something has
    /// been taken back since.
    pub fn prompt(
        &self,
        store: &Store,
        hook: u32,
        conversation: &str,
        text: &str,
    ) -> io::Result<Option<Seq>> {
        self.end_calls(store, hook, |call| call.conversation == conversation);
        let Some((host, lineage)) = self.host_of(hook) else {
            return Ok(None);
        };
        let state = &mut *self.state.lock();
        let session = state.turn_to(store, conversation, host, &lineage)?;
        state
            .steps
            .retain(|_, open| open.step.session_id() != Some(session));
        let last = state
            .sessions
            .latest_prompt(session)
            .filter(|last| last.last_step < state.last_rewind)
            .map(|last| last.seq);
        state
            .sessions
            .begin_prompt(store, session, text, state.last_step)
            .map(|()| last)
    }

    /// Returns false if the call is already open: Cursor also runs Claude Code's hooks.
    pub fn begin_call(&self, store: &Store, hook: u32, mut call: ToolCall) -> io::Result<bool> {
        let Some((host, lineage)) = self.host_of(hook) else {
            return Ok(false);
        };
        call.command = shortened(&call.command);
        let (mut state, began) = (self.state.lock(), clock::uptime());
        // An id that is made from a call's input comes again when the call is repeated.
        state.calls.retain(|open| {
            began - open.began
                < if open.call.id == call.id {
                    2 * SECOND
                } else {
                    LONGEST_CALL
                }
        });
        let is_new = !state.calls.iter().any(|open| open.call.id == call.id);
        if is_new {
            let agent = state
                .agent(&lineage)
                .unwrap_or_else(|| Arc::new(Agent::new(&call.agent, None)));
            let (session, run) = (
                state.turn_to(store, &call.conversation, host, &lineage)?,
                state.run_of(&lineage),
            );
            state.calls.push(OpenCall {
                call,
                host,
                agent,
                session,
                run,
                began,
                step: None,
                saved_in: None,
            });
        }
        Ok(is_new)
    }

    /// Ends those calls of the hook's agent that `is_meant`.
    pub fn end_calls(&self, store: &Store, hook: u32, is_meant: impl Fn(&ToolCall) -> bool) {
        let Some((host, _)) = self.host_of(hook) else {
            return;
        };
        let is_meant = |open: &mut OpenCall| open.host == host && is_meant(&open.call);
        let ended: Vec<OpenCall> = self.state.lock().calls.extract_if(.., is_meant).collect();
        for step in ended.iter().filter_map(|open| open.saved_in) {
            // Without it, a revert only cannot tell that an outside file has changed since.
            _ = store.note(&[Event::CallEnded { step }]);
        }
    }

    /// Marks the step of a call. One that its hook could not open gets a step for the mark alone.
    pub fn note_not_saved(&self, store: &Store, call: &ToolCall, what: String) -> io::Result<()> {
        let step = match self.step_of_call(store, &call.id)? {
            Some(step) => step,
            None => {
                let state = &mut *self.state.lock();
                let key = SessionKey::Conversation(&call.conversation);
                let draft = match state.sessions.find(&key) {
                    Some(id) => state.draft_in((id, None), 0, &call.agent, &call.command),
                    None => Step::new(StepId(0), &call.agent, &shortened(&call.command)),
                };
                state.begin_step(store, draft)?.id
            }
        };
        store.note(&[Event::Irreversible { step, what }]).map(drop)
    }

    /// The step under which the open call `id` saves outside paths. It begins now if it has not yet.
    pub fn step_of_call(&self, store: &Store, id: &str) -> io::Result<Option<StepId>> {
        let mut state = self.state.lock();
        let Some(at) = state.calls.iter().rposition(|open| open.call.id == id) else {
            return Ok(None);
        };
        state.calls[at].saved_in = Some(state.call_step(store, at)?.0);
        Ok(state.calls[at].saved_in)
    }
}
