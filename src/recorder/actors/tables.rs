//! The open steps, tool calls and runs: where one step ends and the next begins, and what is recorded of each.

use std::collections::HashMap;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::lineage::{Lineage, ProcessRole, shortened};
use super::sessions::{SessionKey, Sessions};
use crate::policy::guard::Agent;
use crate::store::{Event, InSession, Seq, SessionId, Step, StepId, Store};
use crate::sys::clock::{self, SECOND};
use crate::sys::process::{self, ProcessId, RunTag};
use crate::sys::{RelPath, Timestamp};

/// A command that changes nothing for this long starts a new step.
pub const IDLE: i64 = 2 * SECOND;
/// The hook that ends a tool call may never come.
pub const LONGEST_CALL: i64 = 1800 * SECOND;
/// `/proc` gives start times in hundredths of a second.
const TICK: i64 = SECOND / 100;
const NOBODY: ProcessId = ProcessId { pid: 0, started: 0 };

/// A tool call that an agent's hook has announced.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ToolCall {
    pub agent: String,
    pub conversation: String,
    pub id: String,
    pub command: String,
}

pub struct OpenCall {
    pub call: ToolCall,
    pub host: ProcessId,
    pub agent: Arc<Agent>,
    pub session: SessionId,
    pub run: Option<RunTag>,
    pub began: i64,
    pub step: Option<(StepId, Timestamp)>,
    /// The step under which it has saved paths outside the mount.
    pub saved_in: Option<StepId>,
}

#[derive(Clone)]
pub struct Writer {
    pub lineage: Arc<Lineage>,
    pub checked: i64,
    /// The entry that describes the process, once it has changed something.
    pub described: Option<Seq>,
}

pub struct OpenStep {
    pub step: Step,
    pub began: Timestamp,
    pub last_change: i64,
    /// The leader had not yet called exec, so its command line was still its parent's.
    pub provisional: bool,
}

#[derive(Default)]
pub struct ActorTables {
    pub writers: FxHashMap<u32, Writer>,
    pub steps: FxHashMap<ProcessId, OpenStep>,
    pub last_step: StepId,
    /// Steps up to this one are over.
    pub closed: StepId,
    pub runs: HashMap<RunTag, Arc<Agent>>,
    pub launchers: HashMap<ProcessId, Arc<Agent>>,
    pub calls: Vec<OpenCall>,
    pub sessions: Sessions,
    /// The workspace, as processes' working directories spell it.
    pub root: PathBuf,
    pub rewinder: Option<(ProcessId, StepId)>,
    pub last_rewind: StepId,
}

impl ActorTables {
    pub fn agent(&self, lineage: &Lineage) -> Option<Arc<Agent>> {
        let launched = || {
            lineage.chain[1..]
                .iter()
                .find_map(|it| self.launchers.get(&it.stat.id))
        };
        let run = lineage.mark.and_then(|mark| self.runs.get(&mark));
        let known = || Some(Arc::new(Agent::new(lineage.known_agent()?.0, None)));
        run.or_else(launched).cloned().or_else(known)
    }

    /// The open tool call that the process works for. When calls overlap, its command decides.
    pub fn call(&self, lineage: &Lineage, now: i64) -> Option<usize> {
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

    pub fn run_of(&self, lineage: &Lineage) -> Option<RunTag> {
        lineage.mark.filter(|mark| self.runs.contains_key(mark))
    }

    /// The open call that a process with an agent's rights works for. Somebody who tries a hook by
    /// hand must not lose their shell's rights by it.
    pub fn binding_call(&self, lineage: &Lineage) -> Option<&OpenCall> {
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
    pub fn session(&mut self, store: &Store, lineage: &Lineage) -> io::Result<Option<SessionId>> {
        if let Some(open) = self.binding_call(lineage) {
            return Ok(Some(open.session));
        }
        let process = || lineage.known_agent().map(|(_, id)| SessionKey::Process(id));
        let Some(own) = self.run_of(lineage).map(SessionKey::Run).or_else(process) else {
            return Ok(None);
        };
        match self.conversation_of(lineage) {
            None => self.sessions.bind(store, &own, None).map(Some),
            known => Ok(known),
        }
    }

    pub fn conversation_of(&self, lineage: &Lineage) -> Option<SessionId> {
        let is_launcher = |id| self.launchers.contains_key(&id);
        self.sessions.conversation_of(lineage, is_launcher)
    }

    pub fn turn_to(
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
        let now = (clock::uptime() / TICK) as u64;
        self.sessions.turn_to(store, conversation, (host, own), now)
    }

    pub fn directory_of(&self, pid: u32) -> Option<RelPath> {
        RelPath::below(&self.root, &process::directory(pid)?)
    }

    /// A step of the agent whose process is `host`. It has no number yet.
    pub fn draft_in(
        &self,
        (id, run): (SessionId, Option<RunTag>),
        host: u32,
        actor: &str,
        command: &str,
    ) -> Step {
        let prompt = self.sessions.latest_prompt(id);
        Step {
            prompt: prompt
                .map(|prompt| prompt.text.clone())
                .filter(|text| !text.is_empty()),
            session: Some(InSession {
                id,
                prompt: prompt.map(|prompt| prompt.id),
                run,
            }),
            directory: self.directory_of(host),
            ..Step::new(StepId(0), actor, &shortened(command))
        }
    }

    /// The same for any process.
    pub fn draft_for(
        &mut self,
        store: &Store,
        lineage: Option<&Lineage>,
        actor: &str,
        command: &str,
    ) -> io::Result<Step> {
        let session = lineage.map_or(Ok(None), |lineage| self.session(store, lineage))?;
        let Some((lineage, session)) = lineage.zip(session) else {
            return Ok(Step::new(StepId(0), actor, &shortened(command)));
        };
        let launched = || {
            let pair = lineage
                .chain
                .windows(2)
                .find(|pair| self.launchers.contains_key(&pair[1].stat.id));
            pair.map_or(lineage.process().stat.id, |pair| pair[0].stat.id)
        };
        let host = lineage.known_agent().map_or_else(launched, |(_, id)| id);
        Ok(self.draft_in((session, self.run_of(lineage)), host.pid, actor, command))
    }

    pub fn begin_step(&mut self, store: &Store, draft: Step) -> io::Result<Step> {
        let step = Step {
            id: StepId(self.last_step.0 + 1),
            ..draft
        };
        store.note(&[Event::Step(step.clone())])?;
        self.last_step = step.id;
        Ok(step)
    }

    pub fn call_step(&mut self, store: &Store, at: usize) -> io::Result<(StepId, Timestamp)> {
        let open = &self.calls[at];
        if let Some(step) = open.step.filter(|(id, _)| *id > self.closed) {
            return Ok(step);
        }
        let draft = self.draft_in(
            (open.session, open.run),
            open.host.pid,
            &open.agent.name,
            &open.call.command,
        );
        let step = (self.begin_step(store, draft)?.id, Timestamp::now());
        Ok(*self.calls[at].step.insert(step))
    }

    pub fn command_step(
        &mut self,
        store: &Store,
        lineage: Option<&Lineage>,
        actor: &str,
        now: i64,
    ) -> io::Result<(StepId, Timestamp)> {
        let leader = lineage.map(|lineage| lineage.leader(|id| self.launchers.contains_key(&id)));
        let (key, command) = leader.map_or(
            (NOBODY, "(a shared mapping, or a process out of sight)"),
            |leader| (leader.stat.id, &leader.command),
        );
        let provisional = leader.is_some_and(|leader| leader.stat.forked);
        // What a shell or an agent writes itself, before and after a command, is two steps.
        let gives_commands = leader.is_some_and(|leader| leader.role.gives_commands());
        let first_open = StepId(self.closed.0 + 1);
        let oldest = if gives_commands {
            self.last_step.max(first_open)
        } else {
            first_open
        };
        if let Some(open) = self
            .steps
            .get_mut(&key)
            .filter(|open| open.step.id >= oldest && now - open.last_change < IDLE)
        {
            if open.provisional && !provisional {
                command.clone_into(&mut open.step.command);
                store.note(&[Event::Step(open.step.clone())])?;
            }
            (open.last_change, open.provisional) = (now, provisional);
            return Ok((open.step.id, open.began));
        }
        if self.steps.len() >= 256 {
            self.steps.retain(|_, step| now - step.last_change < IDLE);
        }
        let draft = self.draft_for(store, lineage, actor, command)?;
        let step = self.begin_step(store, draft)?;
        let (id, began) = (step.id, Timestamp::now());
        let open = OpenStep {
            step,
            began,
            last_change: now,
            provisional,
        };
        self.steps.insert(key, open);
        Ok((id, began))
    }
}
