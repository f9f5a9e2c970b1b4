//! Where one step ends and the next begins, and what is recorded of each.

use std::io;

use super::{ActorTables, IDLE, NOBODY, OpenStep};
use crate::overlay::lineage::{Lineage, ProcessRole, shortened};
use crate::store::{Event, InSession, SessionId, Step, StepId, Store};
use crate::sys::process::{self, Mark};
use crate::sys::{RelPath, Timestamp};

impl ActorTables {
    pub(super) fn directory_of(&self, pid: u32) -> Option<RelPath> {
        RelPath::from_path(process::directory(pid)?.strip_prefix(&self.root).ok()?)
    }

    /// A step of the agent whose process is `host`. It has no number yet.
    pub(super) fn draft_in(
        &self,
        (id, run): (SessionId, Option<Mark>),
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
    pub(super) fn draft_for(
        &mut self,
        store: &Store,
        lineage: Option<&Lineage>,
        actor: &str,
        command: &str,
    ) -> io::Result<Step> {
        let session = lineage
            .map(|lineage| self.session(store, lineage))
            .transpose()?
            .flatten();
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

    pub(super) fn begin_step(&mut self, store: &Store, draft: Step) -> io::Result<Step> {
        let step = Step {
            id: StepId(self.last_step.0 + 1),
            ..draft
        };
        store.note(&[Event::Step(step.clone())])?;
        self.last_step = step.id;
        Ok(step)
    }

    pub(super) fn call_step(
        &mut self,
        store: &Store,
        at: usize,
    ) -> io::Result<(StepId, Timestamp)> {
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

    pub(super) fn command_step(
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
        let gives_commands = leader.is_some_and(|leader| {
            matches!(
                leader.role,
                ProcessRole::Agent(_) | ProcessRole::InteractiveShell
            )
        });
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
        self.steps.insert(
            key,
            OpenStep {
                step,
                began,
                last_change: now,
                provisional,
            },
        );
        Ok((id, began))
    }
}
