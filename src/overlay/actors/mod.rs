//! Gives each change its process, its actor and its step.

mod calls;
mod sessions;
mod steps;

use sessions::{SessionKey, Sessions};

use std::collections::HashMap;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::lineage::{Lineage, ProcessRole, ProcessTree};
use super::live_runs::LiveRuns;
use super::{Caller, Overlay};
use crate::error::Context;
use crate::policy::guard::Agent;
use crate::store::{
    Author, Class, EntryKind, Event, Need, Run, Seq, SessionId, Step, StepId, StepKind, Store, USER,
};
use crate::sys::clock::{self, SECOND, seconds_up};
use crate::sys::process::{self, Mark, ProcessId};
use crate::sys::{Ino, Timestamp};

/// A command that changes nothing for this long starts a new step.
const IDLE: i64 = 2 * SECOND;
/// A thread id is taken to mean the same program for this long.
const TRUSTED: i64 = SECOND / 10;
/// The hook that ends a tool call may never come.
const LONGEST_CALL: i64 = 1800 * SECOND;
/// Pages written back this many seconds after a change to their file belong to its step.
const WRITEBACK_WITHIN: u32 = 40;
/// `/proc` gives start times in hundredths of a second.
const TICK: i64 = SECOND / 100;
const NOBODY: ProcessId = ProcessId { pid: 0, started: 0 };

#[derive(Debug, Default, Clone)]
pub struct Attribution {
    pub author: Author,
    /// `None` for the user.
    pub agent: Option<Arc<Agent>>,
    pub is_rewind: bool,
    pub is_unsaved: bool,
    /// The process is bubblewrap, setting up a sandbox.
    pub is_sandbox: bool,
    pub step_began: Timestamp,
}

impl Attribution {
    pub fn need(&self, bytes: u64, class: Class) -> Need {
        Need {
            bytes,
            class,
            is_removal: false,
            is_rewind: self.is_rewind,
        }
    }
}

/// A tool call that an agent's hook has announced.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ToolCall {
    pub agent: String,
    pub conversation: String,
    pub id: String,
    pub command: String,
}

struct OpenCall {
    call: ToolCall,
    host: ProcessId,
    agent: Arc<Agent>,
    session: SessionId,
    run: Option<Mark>,
    began: i64,
    step: Option<(StepId, Timestamp)>,
    /// The step under which it has saved paths outside the mount.
    saved_in: Option<StepId>,
}

struct Writer {
    lineage: Arc<Lineage>,
    checked: i64,
    /// The entry that describes the process, once it has changed something.
    described: Option<Seq>,
}

struct OpenStep {
    step: Step,
    began: Timestamp,
    last_change: i64,
    /// The leader had not yet called exec, so its command line was still its parent's.
    provisional: bool,
}

#[derive(Default)]
struct ActorTables {
    writers: FxHashMap<u32, Writer>,
    steps: FxHashMap<ProcessId, OpenStep>,
    last_step: StepId,
    /// Steps up to this one are over.
    closed: StepId,
    runs: HashMap<Mark, Arc<Agent>>,
    launchers: HashMap<ProcessId, Arc<Agent>>,
    calls: Vec<OpenCall>,
    sessions: Sessions,
    /// The workspace, as processes' working directories spell it.
    root: PathBuf,
    rewinder: Option<(ProcessId, StepId)>,
    last_rewind: StepId,
}

pub struct Actors {
    process_tree: ProcessTree,
    state: Mutex<ActorTables>,
    pub(super) live_runs: LiveRuns,
}

impl ActorTables {
    fn agent(&self, lineage: &Lineage) -> Option<Arc<Agent>> {
        let launched = || {
            lineage.chain[1..]
                .iter()
                .find_map(|process| self.launchers.get(&process.stat.id))
        };
        let run = lineage
            .mark
            .and_then(|mark| self.runs.get(&mark))
            .or_else(launched)
            .cloned();
        run.or_else(|| {
            lineage
                .known_agent()
                .map(|(name, _)| Arc::new(Agent::new(name, None)))
        })
    }

    /// The open tool call that the process works for. When calls overlap, its command decides.
    fn call(&self, lineage: &Lineage, now: i64) -> Option<usize> {
        let own = lineage.process().stat.id;
        let serves = |open: &OpenCall| {
            now - open.began < LONGEST_CALL
                && lineage.descends_from(open.host)
                && (own == open.host || own.started as i64 >= open.began / TICK)
        };
        let runs_it = |open: &OpenCall| {
            lineage
                .chain
                .iter()
                .take_while(|process| process.stat.id != open.host)
                .any(|process| process.command.contains(&open.call.command))
        };
        self.calls
            .iter()
            .rposition(|open| serves(open) && runs_it(open))
            .or_else(|| self.calls.iter().rposition(serves))
    }

    fn run_of(&self, lineage: &Lineage) -> Option<Mark> {
        lineage.mark.filter(|mark| self.runs.contains_key(mark))
    }

    /// The open call that a process with an agent's rights works for. Somebody who tries a hook by
    /// hand must not lose their shell's rights by it.
    fn binding_call(&self, lineage: &Lineage) -> Option<&OpenCall> {
        let is_typed = |open: &&OpenCall| {
            lineage.chain.iter().any(|process| {
                process.stat.id == open.host && process.role == ProcessRole::InteractiveShell
            })
        };
        self.call(lineage, clock::uptime())
            .map(|at| &self.calls[at])
            .filter(|open| !is_typed(open))
    }

    /// The session of an agent's process. It begins now if it has not yet.
    fn session(&mut self, store: &Store, lineage: &Lineage) -> io::Result<Option<SessionId>> {
        if let Some(open) = self.binding_call(lineage) {
            return Ok(Some(open.session));
        }
        let process = || lineage.known_agent().map(|(_, id)| SessionKey::Process(id));
        let Some(own) = self.run_of(lineage).map(SessionKey::Run).or_else(process) else {
            return Ok(None);
        };
        let conversation = self
            .sessions
            .conversation_of(lineage, |id| self.launchers.contains_key(&id));
        conversation
            .map_or_else(|| self.sessions.bind(store, &own, None), Ok)
            .map(Some)
    }
}

impl Actors {
    pub fn load(store: &Store) -> crate::error::Result<Self> {
        let last_step = store.read(|index| index.progress())?.last_step;
        let root = store
            .layout
            .identity()
            .map(|identity| identity.path)
            .unwrap_or_default();
        let mut state = ActorTables {
            last_step,
            closed: last_step,
            last_rewind: last_step,
            root,
            ..ActorTables::default()
        };
        for kind in [EntryKind::Run, EntryKind::Session, EntryKind::Prompt] {
            for entry in store.read(|index| index.of_kind(kind, Seq(0)))? {
                match entry.event {
                    Event::Run(run) => {
                        _ = state.runs.insert(
                            run.mark,
                            Arc::new(Agent::new(&run.actor, run.guard.as_ref())),
                        )
                    }
                    _ => state.sessions.learn(entry, StepId(0)),
                }
            }
        }
        let live_runs = LiveRuns::default();
        for (mark, agent) in &state.runs {
            live_runs.add(*mark, agent, None);
        }
        Ok(Self {
            live_runs,
            process_tree: ProcessTree::new().context("cannot start a thread")?,
            state: Mutex::new(state),
        })
    }

    fn lineage(&self, thread: u32, now: i64) -> Option<Arc<Lineage>> {
        let known = self
            .state
            .lock()
            .writers
            .get(&thread)
            .map(|writer| (writer.lineage.clone(), writer.checked));
        if let Some((lineage, checked)) = known {
            let own = lineage.process();
            // A shell opens a redirection between fork and exec.
            if now - checked < TRUSTED && !(own.stat.forked && own.role == ProcessRole::Script) {
                return Some(lineage);
            }
            if process::process_of(thread).is_some_and(|stat| {
                (stat.id, &stat.name, stat.forked) == (own.stat.id, &own.stat.name, own.stat.forked)
            }) {
                self.state
                    .lock()
                    .writers
                    .entry(thread)
                    .and_modify(|writer| writer.checked = now);
                return Some(lineage);
            }
        }
        let lineage = Arc::new(self.process_tree.trace(thread)?);
        let mut state = self.state.lock();
        if state.writers.len() >= 512 {
            state
                .writers
                .retain(|_, writer| now - writer.checked < IDLE);
        }
        state.writers.insert(
            thread,
            Writer {
                lineage: lineage.clone(),
                checked: now,
                described: None,
            },
        );
        Some(lineage)
    }

    fn identify(&self, store: &Store, thread: u32) -> io::Result<Attribution> {
        let now = clock::uptime();
        let lineage = if thread == 0 {
            None
        } else {
            self.lineage(thread, now)
        };
        let state = &mut *self.state.lock();
        let mut who = Attribution {
            agent: lineage.as_ref().and_then(|lineage| state.agent(lineage)),
            ..Attribution::default()
        };
        let rewinding = state.rewinder.filter(|(id, _)| {
            lineage
                .as_ref()
                .is_some_and(|lineage| lineage.process().stat.id == *id)
        });
        (who.author.step, who.step_began) = match (
            rewinding,
            lineage
                .as_ref()
                .and_then(|lineage| state.call(lineage, now)),
        ) {
            (Some((_, step)), _) => (step, Timestamp::default()),
            (None, Some(at)) => {
                who.agent
                    .get_or_insert_with(|| state.calls[at].agent.clone());
                state.call_step(store, at)?
            }
            (None, None) => state.command_step(
                store,
                lineage.as_deref(),
                who.agent.as_ref().map_or(USER, |agent| &agent.name),
                now,
            )?,
        };
        who.is_rewind = rewinding.is_some();
        who.is_sandbox = lineage
            .as_ref()
            .is_some_and(|lineage| lineage.process().is_sandbox());
        if let Some(writer) = state.writers.get_mut(&thread) {
            let process = writer.lineage.process();
            let describe = || {
                store
                    .note(&[Event::Process {
                        pid: process.stat.id.pid,
                        command: process.command.clone(),
                    }])
                    .map(|at| at.seq)
            };
            who.author.process = *writer
                .described
                .insert(writer.described.map_or_else(describe, Ok)?);
        }
        Ok(who)
    }

    /// The agent that a process belongs to, if any.
    pub fn agent_of(&self, pid: u32) -> Option<Arc<Agent>> {
        let lineage = self.process_tree.trace(pid)?;
        let state = self.state.lock();
        state
            .agent(&lineage)
            .or_else(|| state.binding_call(&lineage).map(|open| open.agent.clone()))
    }

    /// The session that a process belongs to, if it is an agent's.
    pub fn session_of(&self, store: &Store, pid: u32) -> io::Result<Option<SessionId>> {
        self.process_tree.trace(pid).map_or(Ok(None), |lineage| {
            let mut state = self.state.lock();
            // Between its tool calls, only its hooks show that a program of an unknown name is an agent.
            let conversation = state
                .sessions
                .conversation_of(&lineage, |id| state.launchers.contains_key(&id));
            Ok(state.session(store, &lineage)?.or(conversation))
        })
    }

    /// Whether the request is a part of `git worktree remove`.
    pub fn removes_worktree(&self, thread: u32) -> bool {
        self.lineage(thread, clock::uptime())
            .is_some_and(|lineage| {
                let process = lineage.process();
                process.stat.name == "git" && process.command.contains(" worktree remove ")
            })
    }

    /// Whether a change by this thread would be an agent's. Unlike `Overlay::attribute`, it begins no step.
    pub(super) fn is_agent(&self, thread: u32) -> bool {
        let now = clock::uptime();
        self.lineage(thread, now).is_some_and(|lineage| {
            let state = self.state.lock();
            state.agent(&lineage).is_some() || state.call(&lineage, now).is_some()
        })
    }

    /// The number for a step that is written straight into the ledger.
    pub fn take_step_id(&self) -> StepId {
        let mut state = self.state.lock();
        state.last_step = StepId(state.last_step.0 + 1);
        state.last_step
    }

    /// Ends every open step, so that none reaches across this instant.
    pub fn close_steps(&self) {
        let mut state = self.state.lock();
        state.closed = state.last_step;
        state.writers.clear();
    }

    /// Begins the step of a restore that the process `pid` has asked for.
    pub fn begin_rewind(
        &self,
        store: &Store,
        pid: u32,
        actor: &str,
        command: &str,
        kind: StepKind,
    ) -> io::Result<StepId> {
        let lineage = self.process_tree.trace(pid);
        let state = &mut *self.state.lock();
        let step = state.draft_for(store, lineage.as_ref(), actor, command)?;
        let step = Step {
            kind,
            directory: state.directory_of(pid),
            ..step
        };
        state.begin_step(store, step).map(|step| step.id)
    }

    /// Has all that `applier` does count as `step`, until this is called with `None`.
    pub fn set_rewinder(&self, rewinder: Option<(ProcessId, StepId)>) {
        self.close_steps();
        let mut state = self.state.lock();
        state.last_rewind = rewinder.map_or(state.last_rewind, |(_, step)| step);
        state.rewinder = rewinder;
    }

    pub fn is_rewinder(&self, pid: u32) -> bool {
        self.state
            .lock()
            .rewinder
            .is_some_and(|(applier, _)| applier.pid == pid)
    }

    pub fn rewind_step(&self) -> Option<StepId> {
        self.state.lock().rewinder.map(|(_, step)| step)
    }

    pub fn begin_run(
        &self,
        store: &Store,
        launcher: ProcessId,
        run: Run,
    ) -> io::Result<crate::store::Instant> {
        let agent = Arc::new(Agent::new(&run.actor, run.guard.as_ref()));
        let mark = run.mark;
        let at = store.note(&[Event::Run(run)])?;
        self.live_runs.add(mark, &agent, Some(launcher));
        let mut state = self.state.lock();
        state
            .launchers
            .retain(|id, _| process::stat(id.pid).is_some_and(|stat| stat.id == *id));
        state.launchers.insert(launcher, agent.clone());
        state.runs.insert(mark, agent);
        state.writers.clear();
        Ok(at)
    }
}

impl Overlay {
    /// `ino` is the inode that is about to change, if it exists.
    pub(super) fn attribute(&self, caller: &Caller, ino: Option<Ino>) -> io::Result<Attribution> {
        if caller.is_unsaved {
            return Ok(Attribution {
                is_unsaved: true,
                ..Attribution::default()
            });
        }
        if let (true, Some(ino)) = (caller.is_writeback, ino) {
            // Writeback has no process. A linker that fills a file it has just made is the usual cause.
            let (step, at) = self
                .inodes
                .lock()
                .get(ino)
                .map(|node| (node.step, node.changed_at))?;
            if step > self.actors.state.lock().closed && seconds_up() <= at + WRITEBACK_WITHIN {
                return Ok(Attribution {
                    author: Author {
                        step,
                        process: Seq(0),
                    },
                    ..Attribution::default()
                });
            }
        }
        self.actors
            .identify(
                &self.store,
                if caller.is_writeback { 0 } else { caller.pid },
            )
            .map_err(|err| self.store.failure(err))
    }
}
