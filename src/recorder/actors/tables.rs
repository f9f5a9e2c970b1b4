//! The open steps, tool calls and runs, and which of them a process belongs to.

use std::collections::HashMap;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::calls::{Call, OpenCall, choose};
use super::jobs::{Job, Jobs};
use super::lineage::{Lineage, Process, ProcessRole, TICK, shortened};
use super::sessions::{SessionKey, Sessions};
use super::tasks::Tasks;
use crate::agent::CallKind;
use crate::policy::guard::Agent;
use crate::store::{Cause, InSession, Seq, SessionId, Step, StepId, Store};
use crate::sys::clock::{self, SECOND};
use crate::sys::process::{self, ProcessId, RunTag};
use crate::sys::{RelPath, Timestamp};

/// A command that changes nothing for this long starts a new step.
pub const IDLE: i64 = 2 * SECOND;
/// The hook that ends a tool call may never come.
pub const LONGEST_CALL: i64 = 1800 * SECOND;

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

/// What a tool call has left running.
pub struct LingeringJob {
    pub leader: Arc<Process>,
    pub agent: Arc<Agent>,
    pub cause: Cause,
    pub run: Option<RunTag>,
    /// `None` if it has been forgotten.
    pub call: Option<Arc<Call>>,
}

pub enum Work {
    /// The position of an open call.
    Call(usize),
    Job(LingeringJob),
}

#[derive(Default)]
pub struct ActorTables {
    pub writers: FxHashMap<u32, Writer>,
    pub steps: FxHashMap<ProcessId, OpenStep>,
    /// The steps that hold a program's appends to a log, by its leader and that file.
    pub logs: FxHashMap<(ProcessId, RelPath), OpenStep>,
    pub last_step: StepId,
    /// The latest step that is neither a job's nor a log's.
    pub last_foreground: StepId,
    /// Steps up to this one are over.
    pub closed: StepId,
    pub runs: HashMap<RunTag, Arc<Agent>>,
    pub launchers: HashMap<ProcessId, Arc<Agent>>,
    pub calls: Vec<OpenCall>,
    pub sessions: Sessions,
    pub jobs: Jobs,
    pub tasks: Tasks,
    /// The workspace, as processes' working directories spell it.
    pub root: PathBuf,
    pub rewinder: Option<(ProcessId, StepId)>,
    pub last_rewind: StepId,
}

impl ActorTables {
    pub fn agent(&self, lineage: &Lineage) -> Option<Arc<Agent>> {
        let of_job = || Some(self.job(lineage)?.family.agent.clone());
        self.agent_by_ancestry(lineage).or_else(of_job)
    }

    fn job<'a>(&'a self, lineage: &'a Lineage) -> Option<Job<'a>> {
        self.jobs.of(lineage, |id| self.sessions.has_hooks(id))
    }

    /// By its run, or by the names of the programs above it.
    pub fn agent_by_ancestry(&self, lineage: &Lineage) -> Option<Arc<Agent>> {
        let launched = || {
            lineage.chain[1..]
                .iter()
                .find_map(|it| self.launchers.get(&it.stat.id))
        };
        let run = lineage.mark.and_then(|mark| self.runs.get(&mark));
        let known = || Some(Arc::new(Agent::new(lineage.known_agent()?.0, None)));
        run.or_else(launched).cloned().or_else(known)
    }

    /// The tool call that a process works for as it changes `path`, or the job that one has left.
    pub fn work(
        &self,
        lineage: &Lineage,
        now: i64,
        path: impl FnOnce() -> Option<RelPath>,
    ) -> Option<Work> {
        let path = || Some(self.root.join(path()?.as_path()));
        let is_open = |call: &Call| now - call.began < LONGEST_CALL;
        let position = |call: &Arc<Call>| {
            let is_it = |open: &OpenCall| Arc::ptr_eq(&open.call, call) && is_open(call);
            self.calls.iter().position(is_it).map(Work::Call)
        };
        if let Some(job) = self.job(lineage) {
            let call = choose(job.calls.iter(), job.processes, path);
            return call.and_then(position).or_else(|| {
                Some(Work::Job(LingeringJob {
                    leader: job.processes.last()?.clone(),
                    agent: call.map_or(&job.family.agent, |call| &call.agent).clone(),
                    cause: call.map_or(job.family.cause, |call| call.cause),
                    run: self.run_of(lineage),
                    call: call.cloned(),
                }))
            });
        }
        let own = lineage.process().stat.id;
        let serves = |call: &&Arc<Call>| {
            is_open(call)
                && lineage.descends_from(call.host)
                && (own == call.host || own.started as i64 >= call.began / TICK)
        };
        let calls = self.calls.iter().map(|open| &open.call).filter(serves);
        // Where one agent has started another, the inner one knows better.
        let is_host = |it: &Arc<Process>| calls.clone().any(|call| call.host == it.stat.id);
        let depth = calls
            .clone()
            .next()
            .and_then(|_| lineage.chain.iter().position(is_host))?;
        let calls = calls.filter(|call| call.host == lineage.chain[depth].stat.id);
        choose(calls, &lineage.chain[..depth], path).and_then(position)
    }

    pub fn run_of(&self, lineage: &Lineage) -> Option<RunTag> {
        lineage.mark.filter(|mark| self.runs.contains_key(mark))
    }

    /// The open call that a process with an agent's rights works for. Somebody who tries a hook by
    /// hand must not lose their shell's rights by it.
    pub fn binding_call(&self, lineage: &Lineage) -> Option<&Call> {
        let Work::Call(at) = self.work(lineage, clock::uptime(), || None)? else {
            return None;
        };
        let call = &*self.calls[at].call;
        let is_typed = lineage.chain.iter().any(|process| {
            process.stat.id == call.host && process.role == ProcessRole::InteractiveShell
        });
        (!is_typed).then_some(call)
    }

    /// What an agent's process works for. Its session begins now if it has not yet.
    pub fn cause(&mut self, store: &Store, lineage: &Lineage) -> io::Result<Option<Cause>> {
        if let Some(call) = self.binding_call(lineage) {
            return Ok(Some(call.cause));
        }
        if let Some(Work::Job(job)) = self.work(lineage, clock::uptime(), || None) {
            return Ok(Some(job.cause));
        }
        let process = || lineage.known_agent().map(|(_, id)| SessionKey::Process(id));
        let Some(own) = self.run_of(lineage).map(SessionKey::Run).or_else(process) else {
            return Ok(None);
        };
        let session = match self.conversation_of(lineage) {
            Some(known) => known,
            None => self.sessions.bind(store, &own, None)?,
        };
        // An MCP server is older than the calls that it serves, which may be a subagent's.
        let is_served =
            |call: &&Arc<Call>| call.cause.session == session && call.tool.kind == CallKind::Server;
        let served = self.calls.iter().map(|open| &open.call).rfind(is_served);
        Ok(Some(
            served.map_or(self.sessions.current(session), |call| call.cause),
        ))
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
        (cause, run): (Cause, Option<RunTag>),
        host: u32,
        actor: &str,
        command: &str,
    ) -> Step {
        Step {
            prompt: (cause.prompt).and_then(|id| self.sessions.words_of(id)),
            session: Some(InSession {
                id: cause.session,
                prompt: cause.prompt,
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
        let cause = lineage.map_or(Ok(None), |lineage| self.cause(store, lineage))?;
        let Some((lineage, cause)) = lineage.zip(cause) else {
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
        Ok(self.draft_in((cause, self.run_of(lineage)), host.pid, actor, command))
    }
}
