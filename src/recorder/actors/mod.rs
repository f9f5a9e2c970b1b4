//! Gives each change its process, its actor, its prompt and its step.

mod calls;
mod errands;
mod hooks;
mod jobs;
mod lineage;
mod live_runs;
mod sessions;
mod steps;
mod tables;
mod tasks;
mod turns;

use std::io;
use std::sync::Arc;

use lineage::{Lineage, Process, ProcessRole, ProcessTree};
use live_runs::LiveRuns;
use parking_lot::Mutex;
use tables::{ActorTables, IDLE, Work, Writer};

use crate::error::Context;
use crate::policy::guard::Agent;
use crate::store::{
    Author, Class, EntryKind, Event, Need, Run, Seq, SessionId, Step, StepId, StepKind, Store, USER,
};
use crate::sys::Timestamp;
use crate::sys::clock::{self, SECOND, seconds_up};
use crate::sys::lock_order::{Rank, Ranked};
use crate::sys::process::{self, ProcessId};

pub use calls::ToolCall;
pub use errands::Errand;
pub use hooks::{CallOutcome, TaskNews};
pub use steps::Target;

/// A thread id is taken to mean the same program for this long.
const TRUSTED: i64 = SECOND / 10;
/// Pages written back this many seconds after a change to their file belong to its step.
const WRITEBACK_WITHIN: u32 = 40;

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

pub struct Actors {
    store: Arc<Store>,
    process_tree: ProcessTree,
    state: Ranked<Mutex<ActorTables>>,
    pub live_runs: LiveRuns,
}

impl Actors {
    pub fn load(store: Arc<Store>) -> crate::error::Result<Self> {
        let last_step = store.read(|index| index.progress())?.last_step;
        let root = store.layout.identity().map(|it| it.path);
        let mut state = ActorTables {
            last_step,
            closed: last_step,
            last_rewind: last_step,
            root: root.unwrap_or_default(),
            ..ActorTables::default()
        };
        let live_runs = LiveRuns::default();
        for kind in [
            EntryKind::Run,
            EntryKind::Session,
            EntryKind::Prompt,
            EntryKind::Origin,
        ] {
            for entry in store.read(|index| index.of_kind(kind, Seq(0)))? {
                if let Event::Run(run) = &entry.event {
                    let agent = Arc::new(Agent::new(&run.actor, run.guard.as_ref()));
                    live_runs.add(run.mark, &agent, None);
                    state.runs.insert(run.mark, agent);
                }
                state.jobs.learn(&entry.event);
                state.tasks.learn(&entry.event);
                state.sessions.learn(entry.event, entry.seq, StepId(0));
            }
        }
        state.sessions.claim_numbers(&store);
        Ok(Self {
            store,
            live_runs,
            process_tree: ProcessTree::new().context("cannot start a thread")?,
            state: Ranked::new(Rank::Actors, Mutex::new(state)),
        })
    }

    fn lineage(&self, thread: u32, now: i64) -> Option<Arc<Lineage>> {
        let known = self.state.lock().writers.get(&thread).cloned();
        if let Some(Writer {
            lineage, checked, ..
        }) = known
        {
            let own = lineage.process();
            // A shell opens a redirection between fork and exec.
            if now - checked < TRUSTED && !(own.stat.forked && own.role == ProcessRole::Script) {
                return Some(lineage);
            }
            if process::process_of(thread).is_some_and(|stat| own.is(&stat)) {
                if let Some(writer) = self.state.lock().writers.get_mut(&thread) {
                    writer.checked = now;
                }
                return Some(lineage);
            }
        }
        let lineage = Arc::new(self.process_tree.trace(thread)?);
        let writers = &mut self.state.lock().writers;
        if writers.len() >= 512 {
            writers.retain(|_, writer| now - writer.checked < IDLE);
        }
        let writer = Writer {
            lineage: lineage.clone(),
            checked: now,
            described: None,
        };
        writers.insert(thread, writer);
        Some(lineage)
    }

    pub(super) fn identify(&self, thread: u32, target: &dyn Target) -> io::Result<Attribution> {
        let now = clock::uptime();
        let lineage = (thread != 0).then(|| self.lineage(thread, now)).flatten();
        let (state, store) = (&mut *self.state.lock(), &self.store);
        let (lineage, mut who) = (lineage.as_deref(), Attribution::default());
        let process = lineage.map(Lineage::process);
        who.agent = lineage.and_then(|lineage| state.agent(lineage));
        who.is_sandbox = process.is_some_and(Process::is_sandbox);
        let work = lineage.and_then(|lineage| state.work(lineage, now, || target.path()));
        (who.author.step, who.step_began) = match (state.rewinder, work) {
            (Some((id, step)), _) if process.is_some_and(|process| process.stat.id == id) => {
                who.is_rewind = true;
                (step, Timestamp::default())
            }
            (_, Some(Work::Call(at))) => {
                who.agent = who
                    .agent
                    .or_else(|| Some(state.calls[at].call.agent.clone()));
                state.call_step(store, at)?
            }
            (_, Some(Work::Job(job))) => {
                who.agent = who.agent.or_else(|| Some(job.agent.clone()));
                state.job_step(store, &job, target, now)?
            }
            (_, None) => {
                let actor = who.agent.as_ref().map_or(USER, |agent| &agent.name);
                state.command_step(store, lineage, actor, target, now)?
            }
        };
        if let Some(writer) = state.writers.get_mut(&thread) {
            if writer.described.is_none() {
                let process = writer.lineage.process();
                let (pid, command) = (process.stat.id.pid, process.command.clone());
                writer.described = Some(store.note(&[Event::Process { pid, command }])?.seq);
            }
            who.author.process = writer.described.unwrap_or_default();
        }
        Ok(who)
    }

    /// Writeback has no process. A linker that fills a file it has just made is the usual cause, so
    /// it goes to the `step` that last changed the file, at `changed_at`, if that is still open.
    pub(super) fn identify_writeback(
        &self,
        step: StepId,
        changed_at: u32,
        target: &dyn Target,
    ) -> io::Result<Attribution> {
        if step <= self.state.lock().closed || seconds_up() > changed_at + WRITEBACK_WITHIN {
            return self.identify(0, target);
        }
        let mut who = Attribution::default();
        who.author.step = step;
        Ok(who)
    }

    /// The agent that a process belongs to, if any.
    pub fn agent_of(&self, pid: u32) -> Option<Arc<Agent>> {
        let lineage = self.process_tree.trace(pid)?;
        let state = self.state.lock();
        state
            .agent(&lineage)
            .or_else(|| Some(state.binding_call(&lineage)?.agent.clone()))
    }

    /// The session that a process belongs to, if it is an agent's.
    pub fn session_of(&self, pid: u32) -> io::Result<Option<SessionId>> {
        self.process_tree.trace(pid).map_or(Ok(None), |lineage| {
            let mut state = self.state.lock();
            // Between its tool calls, only its hooks show that a program of an unknown name is an agent.
            let conversation = state.conversation_of(&lineage);
            let cause = state.cause(&self.store, &lineage)?;
            Ok(cause.map(|cause| cause.session).or(conversation))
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

    /// Whether a change by this thread would be an agent's. Unlike `identify`, it begins no step.
    pub fn is_agent(&self, thread: u32) -> bool {
        let now = clock::uptime();
        self.lineage(thread, now).is_some_and(|lineage| {
            let state = self.state.lock();
            state.agent(&lineage).is_some() || state.work(&lineage, now, || None).is_some()
        })
    }

    #[cfg(test)]
    pub fn last_step(&self) -> StepId {
        self.state.lock().last_step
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
        pid: u32,
        actor: &str,
        command: &str,
        kind: StepKind,
    ) -> io::Result<StepId> {
        let lineage = self.process_tree.trace(pid);
        let state = &mut *self.state.lock();
        let step = state.draft_for(&self.store, lineage.as_ref(), actor, command)?;
        let step = Step {
            kind,
            directory: state.directory_of(pid),
            ..step
        };
        state.begin_step(&self.store, step).map(|step| step.id)
    }

    /// Has all that `applier` does count as `step`, until this is called with `None`.
    pub fn set_rewinder(&self, rewinder: Option<(ProcessId, StepId)>) {
        self.close_steps();
        let mut state = self.state.lock();
        state.last_rewind = rewinder.map_or(state.last_rewind, |(_, step)| step);
        state.rewinder = rewinder;
    }

    pub fn is_rewinder(&self, pid: u32) -> bool {
        matches!(self.state.lock().rewinder, Some((applier, _)) if applier.pid == pid)
    }

    pub fn rewind_step(&self) -> Option<StepId> {
        self.state.lock().rewinder.map(|(_, step)| step)
    }

    pub fn begin_run(&self, launcher: ProcessId, run: Run) -> io::Result<crate::store::Instant> {
        let agent = Arc::new(Agent::new(&run.actor, run.guard.as_ref()));
        let mark = run.mark;
        let at = self.store.note(&[Event::Run(run)])?;
        self.live_runs.add(mark, &agent, Some(launcher));
        let mut state = self.state.lock();
        state.launchers.retain(|id, _| id.stat().is_some());
        state.launchers.insert(launcher, agent.clone());
        state.runs.insert(mark, agent);
        state.writers.clear();
        Ok(at)
    }
}
