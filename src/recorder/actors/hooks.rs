//! What agents' hooks tell of prompts, tool calls and subagents.

use std::io;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Actors;
use super::calls::{Call, OpenCall, ToolCall};
use super::errands::Errand;
use super::jobs::may_be_tagged;
use super::lineage::{Lineage, Process, ProcessRole, plain_words, shortened};
use super::sessions::SessionKey;
use super::tables::{ActorTables, LONGEST_CALL};
use crate::agent::Product;
use crate::policy::guard::Agent;
use crate::store::{Cause, EntryKind, Event, Seq, Step, StepId, Store, Uncovered, UncoveredBy};
use crate::sys::RelPath;
use crate::sys::clock::{self, SECOND};

/// What came of a tool call.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
pub enum CallOutcome {
    #[default]
    Done,
    Failed,
    /// It has left the subagent or the background task with this id.
    Started(String),
}

/// What an agent's harness says of the work that it has going. None of it is a prompt.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum TaskNews {
    SubagentBegins(String),
    SubagentEnds(String),
    /// The agent is told how a task has fared, which that call began, and may go on from there.
    Notice {
        task: Option<String>,
        call: Option<String>,
        turn: String,
    },
}

impl ActorTables {
    /// Call whenever the open calls of `host` have changed.
    fn retag(&mut self, store: &Store, host: &Process) {
        let calls = self.calls.iter().map(|open| &open.call);
        let own = calls
            .filter(|call| call.host == host.stat.id && !call.is_visit)
            .cloned();
        if may_be_tagged(host) {
            self.jobs.tag(store, host.stat.id, own.collect());
        }
    }

    /// Ends those calls of `host` that `is_meant`, and returns them.
    pub(super) fn end_calls(
        &mut self,
        store: &Store,
        host: &Process,
        is_meant: impl Fn(&ToolCall) -> bool,
    ) -> Vec<OpenCall> {
        let is_meant =
            |open: &mut OpenCall| open.call.host == host.stat.id && is_meant(&open.call.tool);
        let ended: Vec<OpenCall> = self.calls.extract_if(.., is_meant).collect();
        for step in ended.iter().filter_map(|open| open.saved_in) {
            // Without it, a revert only cannot tell that an outside file has changed since.
            _ = store.note(&[Event::CallEnded { step }]);
        }
        // Also if none has ended: the worker that tagged the host may be gone.
        if ended.is_empty() || ended.iter().any(|open| !open.call.is_visit) {
            self.retag(store, host);
        }
        ended
    }

    /// What a new call of `host` is for.
    fn cause_of(
        &mut self,
        store: &Store,
        tool: &ToolCall,
        (host, lineage): (&Process, &Lineage),
    ) -> io::Result<Cause> {
        let (conversation, host) = (&tool.conversation, host.stat.id);
        let is_known = self
            .sessions
            .find(&SessionKey::Conversation(conversation))
            .is_some();
        let of_parent = match !is_known && tool.agent == Product::Cursor.name() {
            true => self.tasks.of_conversation(store, conversation, host)?,
            false => None,
        };
        let current = match of_parent {
            Some(cause) => cause,
            None => {
                let session = self.turn_to(store, conversation, host, lineage)?;
                self.sessions.current(session)
            }
        };
        self.tasks.begin_call(store, (tool, host), current)
    }

    /// Ends the calls of a subagent, or with `None`, those of the agent itself. They were refused or cut short.
    fn end_turn(
        &mut self,
        store: &Store,
        host: &Process,
        (conversation, subagent): (&str, Option<&str>),
    ) {
        let is_meant = |call: &ToolCall| {
            call.conversation == conversation && call.subagent.as_deref() == subagent
        };
        for open in self.end_calls(store, host, is_meant) {
            self.tasks.settle(&open.call.tool.id);
        }
        let session = self.sessions.find(&SessionKey::Conversation(conversation));
        if let Some(session) = session.filter(|_| subagent.is_none()) {
            self.tasks.end_turn(session);
        }
    }
}

impl Actors {
    /// The agent process on whose behalf the hook `pid` runs, and what it is to the daemon.
    pub(super) fn host_of(&self, pid: u32) -> Option<(Arc<Process>, Lineage)> {
        let lineage = self.process_tree.trace(pid)?;
        // Agents start a hook through a shell that does nothing else.
        let only_wraps = |process: &Process| {
            process.role == ProcessRole::Script
                && process.command.contains(" hook ")
                && !process.command.contains(';')
        };
        let parent = lineage.chain[1..].iter().find(|it| !only_wraps(it));
        let agent = (lineage.chain.iter()).find(|it| matches!(it.role, ProcessRole::Agent(_)));
        Some((agent.or(parent)?.clone(), lineage))
    }

    /// Ends the conversation's calls and steps, but not its subagents'. Returns where its last prompt
    /// was, if something has been taken back since.
    pub fn prompt(&self, hook: u32, conversation: &str, text: &str) -> io::Result<Option<Seq>> {
        let Some((host, lineage)) = self.host_of(hook) else {
            return Ok(None);
        };
        let state = &mut *self.state.lock();
        state.end_turn(&self.store, &host, (conversation, None));
        let session = state.turn_to(&self.store, conversation, host.stat.id, &lineage)?;
        state.end_steps_of(session);
        let sessions = &mut state.sessions;
        let last = sessions.latest_prompt(session);
        let last = last.and_then(|it| (it.last_step < state.last_rewind).then_some(it.seq));
        sessions.begin_prompt(&self.store, session, text, state.last_step)?;
        Ok(last)
    }

    pub fn hear(&self, hook: u32, conversation: &str, news: TaskNews) -> io::Result<()> {
        let Some((host, lineage)) = self.host_of(hook) else {
            return Ok(());
        };
        let (state, store) = (&mut *self.state.lock(), &self.store);
        let session = state.turn_to(store, conversation, host.stat.id, &lineage)?;
        match news {
            TaskNews::SubagentBegins(id) => {
                let current = state.sessions.current(session);
                state.tasks.of_subagent(store, &id, current)?;
            }
            TaskNews::SubagentEnds(id) => state.end_turn(store, &host, (conversation, Some(&id))),
            TaskNews::Notice { task, call, turn } => {
                let of_call = call.and_then(|call| state.tasks.settle(&call));
                let cause = (task.and_then(|task| state.tasks.find(session, &task)))
                    .or(of_call.filter(|cause| cause.session == session));
                // In the middle of a turn, the agent goes on with what it was asked.
                if !state.tasks.is_within(session, &turn) {
                    state.end_steps_of(session);
                    state.sessions.go_back_to(store, session, cause)?;
                }
            }
        }
        Ok(())
    }

    /// Returns false if the call is already open: Cursor also runs Claude Code's hooks. Unless the call
    /// `is_watched`, nobody will hear of its end.
    pub fn begin_call(
        &self,
        hook: u32,
        (mut tool, errand): (ToolCall, Option<Errand>),
        is_watched: bool,
    ) -> io::Result<bool> {
        let Some((host, lineage)) = self.host_of(hook) else {
            return Ok(false);
        };
        tool.command = shortened(&tool.command);
        let (state, store, began) = (&mut *self.state.lock(), &self.store, clock::uptime());
        // An id that is made from a call's input comes again when the call is repeated.
        let life = |call: &Call| match call.tool.id == tool.id {
            true => 2 * SECOND,
            false => LONGEST_CALL,
        };
        (state.calls).retain(|open| began - open.call.began < life(&open.call));
        if state.calls.iter().any(|open| open.call.tool.id == tool.id) {
            return Ok(false);
        }
        let agent = state.agent_by_ancestry(&lineage);
        let cause = match &errand {
            Some(it) => (state.sessions).take_in(store, (it.session, it.prompt), &it.words),
            None => state.cause_of(store, &tool, (&host, &lineage))?,
        };
        let call = Arc::new(Call {
            host: host.stat.id,
            agent: agent.unwrap_or_else(|| Arc::new(Agent::new(&tool.agent, None))),
            cause,
            is_visit: errand.is_some_and(|errand| errand.is_visit),
            run: state.run_of(&lineage),
            began,
            words: plain_words(&tool.command),
            tool,
        });
        state.calls.push(OpenCall {
            call: call.clone(),
            step: None,
            saved_in: None,
        });
        if call.is_visit {
            state.jobs.share(store, call);
        } else if is_watched {
            state.retag(store, &host);
        }
        Ok(true)
    }

    pub fn end_call(&self, hook: u32, id: &str, outcome: CallOutcome) -> io::Result<()> {
        let Some((host, _)) = self.host_of(hook) else {
            return Ok(());
        };
        let (state, store) = (&mut *self.state.lock(), &self.store);
        state.end_calls(store, &host, |call| call.id == id);
        match outcome {
            CallOutcome::Done => {}
            CallOutcome::Failed => _ = state.tasks.settle(id),
            CallOutcome::Started(task) => state.tasks.started(store, id, &task)?,
        }
        Ok(())
    }

    pub fn end_turn(&self, hook: u32, conversation: &str) {
        if let Some((host, _)) = self.host_of(hook) {
            (self.state.lock()).end_turn(&self.store, &host, (conversation, None));
        }
    }

    /// Call after a purge, or a job that goes on would bring the words back that it has erased.
    pub fn forget_purged(&self) -> crate::error::Result<()> {
        let prompts = (self.store).read(|index| index.of_kind(EntryKind::Prompt, Seq(0)))?;
        let state = &mut *self.state.lock();
        state.jobs.forget_calls();
        state.sessions.forget_words();
        for entry in prompts {
            state.sessions.learn_words(&entry.event);
        }
        Ok(())
    }

    /// Marks the step of a call. One that its hook could not open gets a step for the mark alone.
    pub fn note_not_saved(
        &self,
        call: &ToolCall,
        what: Vec<String>,
        paths: Vec<RelPath>,
    ) -> io::Result<()> {
        let step = match self.step_of_call(&call.id)? {
            Some(step) => step,
            None => {
                let state = &mut *self.state.lock();
                let key = SessionKey::Conversation(&call.conversation);
                let draft = match state.sessions.find(&key) {
                    Some(id) => state.draft_in(
                        (state.sessions.current(id), None),
                        0,
                        &call.agent,
                        &call.command,
                    ),
                    None => Step::new(StepId(0), &call.agent, &shortened(&call.command)),
                };
                state.begin_step(&self.store, draft)?.id
            }
        };
        let (by, is_agents) = (UncoveredBy::OtherMount, true);
        let irreversible = what
            .into_iter()
            .map(|what| Event::Irreversible { step, what });
        let uncovered = paths.into_iter().map(|path| Uncovered {
            step,
            path,
            by,
            is_agents,
        });
        let events = Vec::from_iter(irreversible.chain(uncovered.map(Event::Uncovered)));
        self.store.note(&events).map(drop)
    }

    /// The step under which the open call `id` saves outside paths. It begins now if it has not yet.
    pub fn step_of_call(&self, id: &str) -> io::Result<Option<StepId>> {
        let mut state = self.state.lock();
        let Some(at) = state.calls.iter().rposition(|open| open.call.tool.id == id) else {
            return Ok(None);
        };
        state.calls[at].saved_in = Some(state.call_step(&self.store, at)?.0);
        Ok(state.calls[at].saved_in)
    }
}
