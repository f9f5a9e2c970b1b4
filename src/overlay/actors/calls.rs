//! The prompts and tool calls that agents' hooks announce.

use std::io;
use std::sync::Arc;

use super::{Actors, Conversation, LONGEST_CALL, OpenCall, ToolCall};
use crate::overlay::lineage::{Lineage, ProcessRole, shortened};
use crate::policy::guard::Agent;
use crate::store::{Event, Seq, StepId, Store};
use crate::sys::clock::{self, SECOND};
use crate::sys::process::ProcessId;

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

    /// Returns where the conversation's last prompt was, if something has been taken back since.
    pub fn prompt(&self, conversation: String, prompt: &str, seq: Seq) -> Option<Seq> {
        let mut state = self.state.lock();
        if state.conversations.len() >= 1024 {
            let oldest = state.conversations.values().map(|known| known.seq).min();
            state
                .conversations
                .retain(|_, known| Some(known.seq) != oldest);
        }
        let latest = Conversation {
            prompt: shortened(prompt),
            seq,
            last_step: state.last_step,
        };
        state
            .conversations
            .insert(conversation, latest)
            .filter(|last| last.last_step < state.last_rewind)
            .map(|last| last.seq)
    }

    /// Returns false if the call is already open: Cursor also runs Claude Code's hooks.
    pub fn begin_call(&self, hook: u32, mut call: ToolCall) -> bool {
        let Some((host, lineage)) = self.host_of(hook) else {
            return false;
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
            state.calls.push(OpenCall {
                call,
                host,
                agent,
                began,
                step: None,
                saved_in: None,
            });
        }
        is_new
    }

    /// Ends the call `id` of the hook's agent, or all its calls.
    pub fn end_calls(&self, store: &Store, hook: u32, id: Option<&str>) {
        let Some((host, _)) = self.host_of(hook) else {
            return;
        };
        let is_meant =
            |open: &mut OpenCall| open.host == host && id.is_none_or(|id| open.call.id == id);
        let ended: Vec<OpenCall> = self.state.lock().calls.extract_if(.., is_meant).collect();
        for step in ended.iter().filter_map(|open| open.saved_in) {
            // Without it, a revert only cannot tell that an outside file has changed since.
            _ = store.note(&[Event::CallEnded { step }]);
        }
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
