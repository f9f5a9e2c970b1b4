//! Where one step ends and the next begins.

use std::io;

use super::lineage::{Lineage, TICK};
use super::tables::{ActorTables, IDLE, LingeringJob, OpenStep};
use crate::policy::{is_surely_log, may_be_log};
use crate::store::{Event, SessionId, Step, StepId, Store};
use crate::sys::clock::SECOND;
use crate::sys::process::ProcessId;
use crate::sys::{RelPath, Timestamp};

const NOBODY: ProcessId = ProcessId { pid: 0, started: 0 };
/// A program's appends to a log are one step, unless it pauses for this long.
const IDLE_LOG: i64 = 3600 * SECOND;
/// Beyond so many open steps, those that are over are let go.
const MOST_OPEN: usize = 256;

/// What a change is made to. It is asked only where that decides the step.
pub trait Target {
    fn path(&self) -> Option<RelPath>;
    /// For a write at the end of a file: its offset, and the step that changed the file last.
    fn appends_at(&self) -> Option<(u64, StepId)>;
}

/// A command that changes something outside any tool call.
struct Command<'a> {
    leader: ProcessId,
    words: &'a str,
    is_provisional: bool,
    is_job: bool,
    /// It has been running for a while, and is nobody's shell.
    runs_on: bool,
    /// It goes on with no step before this one.
    oldest: StepId,
}

impl ActorTables {
    fn number(&mut self, store: &Store, draft: Step) -> io::Result<Step> {
        let step = Step {
            id: StepId(self.last_step.0 + 1),
            ..draft
        };
        store.note(&[Event::Step(step.clone())])?;
        self.last_step = step.id;
        Ok(step)
    }

    pub fn begin_step(&mut self, store: &Store, draft: Step) -> io::Result<Step> {
        let step = self.number(store, draft)?;
        self.last_foreground = step.id;
        Ok(step)
    }

    pub fn end_steps_of(&mut self, session: SessionId) {
        (self.steps).retain(|_, open| open.step.session_id() != Some(session));
    }

    pub fn call_step(&mut self, store: &Store, at: usize) -> io::Result<(StepId, Timestamp)> {
        let open = &self.calls[at];
        if let Some(step) = open.step.filter(|(id, _)| *id > self.closed) {
            return Ok(step);
        }
        let call = &open.call;
        let (actor, command) = (&call.agent.name, &call.tool.command);
        let draft = self.draft_in((call.cause, call.run), call.host.pid, actor, command);
        let step = (self.begin_step(store, draft)?.id, Timestamp::now());
        Ok(*self.calls[at].step.insert(step))
    }

    pub fn job_step(
        &mut self,
        store: &Store,
        job: &LingeringJob,
        target: &dyn Target,
        now: i64,
    ) -> io::Result<(StepId, Timestamp)> {
        let (leader, call) = (&job.leader, job.call.as_ref());
        let command = Command {
            leader: leader.stat.id,
            words: call.map_or(&leader.command, |call| &call.tool.command),
            is_provisional: call.is_none() && leader.stat.forked,
            is_job: true,
            runs_on: true,
            // Or taking the step back would take along what others did to its files meanwhile.
            oldest: self.last_foreground,
        };
        let draft = |tables: &mut Self| {
            let (pid, actor) = (command.leader.pid, &job.agent.name);
            let host = call.and_then(|call| call.host.living()).map(|it| it.id.pid);
            Ok(tables.draft_in(
                (job.cause, job.run),
                host.unwrap_or(pid),
                actor,
                command.words,
            ))
        };
        self.step_of(store, &command, (target, now), draft)
    }

    pub fn command_step(
        &mut self,
        store: &Store,
        lineage: Option<&Lineage>,
        actor: &str,
        target: &dyn Target,
        now: i64,
    ) -> io::Result<(StepId, Timestamp)> {
        let leader = lineage.map(|lineage| lineage.leader(|id| self.launchers.contains_key(&id)));
        let (key, words) = leader.map_or(
            (NOBODY, "(a shared mapping, or a process out of sight)"),
            |leader| (leader.stat.id, &leader.command),
        );
        // What a shell or an agent writes itself, before and after a command, is two steps.
        let gives_commands = leader.is_some_and(|leader| leader.role.gives_commands());
        let command = Command {
            leader: key,
            words,
            is_provisional: leader.is_some_and(|leader| leader.stat.forked),
            is_job: false,
            runs_on: leader.is_some() && !gives_commands && now - key.started as i64 * TICK > IDLE,
            oldest: if gives_commands {
                self.last_step
            } else {
                StepId(0)
            },
        };
        let draft = |tables: &mut Self| tables.draft_for(store, lineage, actor, words);
        self.step_of(store, &command, (target, now), draft)
    }

    /// The log whose step is to get this change, and whether its open one does. `own` is the command's other step.
    fn log_for(
        &self,
        command: &Command<'_>,
        own: Option<StepId>,
        (target, now): (&dyn Target, i64),
    ) -> Option<(RelPath, bool)> {
        if !command.runs_on {
            return None;
        }
        let (offset, changed_by) = target.appends_at()?;
        let key = (command.leader, target.path().filter(may_be_log)?);
        let goes_on = self.logs.get(&key).is_some_and(|open| {
            open.step.id == changed_by
                && changed_by > self.closed
                && now - open.last_change < IDLE_LOG
        });
        // Filling a file that it has just made is no logging. Any two of these tell that from it.
        let is_sure = is_surely_log(&key.1);
        let signs = [own != Some(changed_by), offset > 0, is_sure];
        let is_logging = signs.into_iter().filter(|holds| *holds).count() >= 2;
        // A command's other output is more likely a result, and stays with the rest of its work.
        let may_begin = is_sure || command.is_job || own.is_none();
        (goes_on || (may_begin && is_logging)).then_some((key.1, goes_on))
    }

    fn step_of(
        &mut self,
        store: &Store,
        command: &Command<'_>,
        (target, now): (&dyn Target, i64),
        draft: impl FnOnce(&mut Self) -> io::Result<Step>,
    ) -> io::Result<(StepId, Timestamp)> {
        let (leader, provisional) = (command.leader, command.is_provisional);
        let own = self.steps.get(&leader).filter(|open| {
            open.step.id >= command.oldest
                && open.step.id > self.closed
                && now - open.last_change < IDLE
        });
        let own = own.map(|open| open.step.id);
        let log = self.log_for(command, own, (target, now));
        let open = match &log {
            Some((path, true)) => self.logs.get_mut(&(leader, path.clone())),
            Some((_, false)) => None,
            None => own.and_then(|_| self.steps.get_mut(&leader)),
        };
        if let Some(open) = open {
            if open.provisional && !provisional {
                command.words.clone_into(&mut open.step.command);
                store.note(&[Event::Step(open.step.clone())])?;
            }
            (open.last_change, open.provisional) = (now, provisional);
            return Ok((open.step.id, open.began));
        }
        if self.steps.len() >= MOST_OPEN {
            self.steps.retain(|_, step| now - step.last_change < IDLE);
        }
        if self.logs.len() >= MOST_OPEN {
            self.logs.clear();
        }
        let log = log.map(|(path, _)| path);
        let draft = Step {
            log: log.clone(),
            ..draft(self)?
        };
        let step = match command.is_job || log.is_some() {
            true => self.number(store, draft)?,
            false => self.begin_step(store, draft)?,
        };
        let (id, began) = (step.id, Timestamp::now());
        let open = OpenStep {
            step,
            began,
            last_change: now,
            provisional,
        };
        match log {
            Some(path) => self.logs.insert((leader, path), open),
            None => self.steps.insert(leader, open),
        };
        Ok((id, began))
    }
}
