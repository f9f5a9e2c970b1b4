//! Gives each change its process, its actor and its step.

mod calls;

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::lineage::{Lineage, ProcessRole, ProcessTree, shortened};
use super::{Caller, Overlay};
use crate::policy::guard::Agent;
use crate::store::{Author, Class, Event, Need, Run, Seq, Step, StepId, StepKind, Store, USER};
use crate::sys::clock::seconds_up;
use crate::sys::clock::{self, SECOND};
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

/// An agent's latest prompt, and how far history had got by then.
struct Conversation {
    prompt: String,
    seq: Seq,
    last_step: StepId,
}

struct OpenCall {
    call: ToolCall,
    host: ProcessId,
    agent: Arc<Agent>,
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
    id: StepId,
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
    conversations: HashMap<String, Conversation>,
    rewinder: Option<(ProcessId, StepId)>,
    last_rewind: StepId,
}

pub struct Actors {
    process_tree: ProcessTree,
    state: Mutex<ActorTables>,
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

    fn begin_step(
        &mut self,
        store: &Store,
        actor: &str,
        command: &str,
        kind: StepKind,
        prompt: Option<String>,
    ) -> io::Result<StepId> {
        let id = StepId(self.last_step.0 + 1);
        store.note(&[Event::Step(Step {
            id,
            actor: actor.to_owned(),
            command: shortened(command),
            kind,
            prompt,
        })])?;
        self.last_step = id;
        Ok(id)
    }

    fn call_step(&mut self, store: &Store, at: usize) -> io::Result<(StepId, Timestamp)> {
        let OpenCall {
            call, agent, step, ..
        } = &self.calls[at];
        if let Some(step) = step.filter(|(id, _)| *id > self.closed) {
            return Ok(step);
        }
        let prompt = self
            .conversations
            .get(&call.conversation)
            .map(|conversation| conversation.prompt.clone());
        let (actor, call) = (agent.name.clone(), call.clone());
        let step = (
            self.begin_step(store, &actor, &call.command, StepKind::Command, prompt)?,
            Timestamp::now(),
        );
        Ok(*self.calls[at].step.insert(step))
    }

    fn command_step(
        &mut self,
        store: &Store,
        lineage: Option<&Lineage>,
        actor: &str,
        now: i64,
    ) -> io::Result<(StepId, Timestamp)> {
        let leader = lineage.map(|lineage| {
            lineage
                .leader(|id| self.launchers.contains_key(&id))
                .clone()
        });
        let (key, command) = leader.as_ref().map_or(
            (NOBODY, "(a shared mapping, or a process out of sight)"),
            |leader| (leader.stat.id, &leader.command),
        );
        let provisional = leader.as_ref().is_some_and(|leader| leader.stat.forked);
        // What a shell or an agent writes itself, before and after a command, is two steps.
        let gives_commands = leader.as_ref().is_some_and(|leader| {
            matches!(
                leader.role,
                ProcessRole::Agent(_) | ProcessRole::InteractiveShell
            )
        });
        let oldest = if gives_commands {
            self.last_step.max(StepId(self.closed.0 + 1))
        } else {
            StepId(self.closed.0 + 1)
        };
        if let Some(step) = self
            .steps
            .get_mut(&key)
            .filter(|step| step.id >= oldest && now - step.last_change < IDLE)
        {
            if step.provisional && !provisional {
                store.note(&[Event::Step(Step {
                    id: step.id,
                    actor: actor.to_owned(),
                    command: command.to_owned(),
                    kind: StepKind::Command,
                    prompt: None,
                })])?;
            }
            (step.last_change, step.provisional) = (now, provisional);
            return Ok((step.id, step.began));
        }
        if self.steps.len() >= 256 {
            self.steps.retain(|_, step| now - step.last_change < IDLE);
        }
        let (id, began) = (
            self.begin_step(store, actor, command, StepKind::Command, None)?,
            Timestamp::now(),
        );
        self.steps.insert(
            key,
            OpenStep {
                id,
                began,
                last_change: now,
                provisional,
            },
        );
        Ok((id, began))
    }
}

impl Actors {
    pub fn new(last_step: StepId, runs: impl Iterator<Item = Run>) -> io::Result<Self> {
        let runs = runs
            .map(|run| {
                (
                    run.mark,
                    Arc::new(Agent::new(&run.actor, run.guard.as_ref())),
                )
            })
            .collect();
        Ok(Self {
            process_tree: ProcessTree::new()?,
            state: Mutex::new(ActorTables {
                last_step,
                closed: last_step,
                runs,
                ..ActorTables::default()
            }),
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
        // Somebody who tries a hook by hand must not lose their shell's rights by it.
        let is_typed = |open: &&OpenCall| {
            lineage.chain.iter().any(|process| {
                process.stat.id == open.host && process.role == ProcessRole::InteractiveShell
            })
        };
        let call = state
            .call(&lineage, clock::uptime())
            .map(|at| &state.calls[at])
            .filter(|open| !is_typed(open));
        state
            .agent(&lineage)
            .or_else(|| call.map(|open| open.agent.clone()))
    }

    pub fn any_guarded(&self) -> bool {
        self.state
            .lock()
            .runs
            .values()
            .any(|agent| agent.is_guarded())
    }

    /// Ends every open step, so that none reaches across this instant.
    pub fn close_steps(&self) {
        let mut state = self.state.lock();
        state.closed = state.last_step;
        state.writers.clear();
    }

    pub fn begin_rewind(
        &self,
        store: &Store,
        actor: &str,
        command: &str,
        kind: StepKind,
    ) -> io::Result<StepId> {
        self.state
            .lock()
            .begin_step(store, actor, command, kind, None)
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
