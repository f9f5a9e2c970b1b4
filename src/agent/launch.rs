//! Runs an agent so that its terminal, its signals and its exit are as if it had been run directly.

use std::io;
use std::process::{Command, ExitStatus};

use super::confine::Confinement;
use super::error::{AgentError, CannotStart};
use crate::error::{Error, Result};
use crate::sys::process::{self, RunTag};
use crate::sys::signal::{self, SigSet, Signal};
use crate::sys::{self, open_call, open_relay};

const RELAYED: [Signal; 6] = [
    Signal::SIGHUP,
    Signal::SIGINT,
    Signal::SIGQUIT,
    Signal::SIGTERM,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
];

pub fn run(
    mut command: Command,
    mark: RunTag,
    confinement: Option<&Confinement>,
) -> Result<ExitStatus> {
    let lost = |err: io::Error| AgentError::CannotWatch {
        cause: sys::describe(&err),
    };
    mark.wear().map_err(|err| AgentError::CannotMark {
        cause: err.to_string(),
    })?;
    let watched: SigSet = RELAYED.into_iter().chain([Signal::SIGCHLD]).collect();
    let signals = signal::Queue::of(&watched).map_err(lost)?;
    // Only an ancestor may then tell the daemon what a process opens, so orphans must stay descendants.
    if open_call::only_ancestors_may_trace() {
        process::adopt_orphans();
    }
    open_relay::serve(mark).map_err(lost)?;
    process::unblock_signals_in(&mut command);
    // Landlock binds a thread and what it starts, so this process stays free to report afterwards.
    let spawn = || {
        confinement.map_or(Ok(()), Confinement::restrict_thread)?;
        command
            .spawn()
            .map_err(|err| Error::from(CannotStart::new(command.get_program(), &err)))
    };
    let child = std::thread::scope(|scope| scope.spawn(spawn).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
    loop {
        // Orphans that this process has adopted end here too.
        while let Some((pid, status)) = process::reap().map_err(lost)? {
            if pid == child.id() {
                return Ok(status);
            }
        }
        // What the terminal sends has reached the whole process group already.
        if let Some((signal, is_from_terminal)) = signals.take()
            && RELAYED.contains(&signal)
            && (!is_from_terminal || signal == Signal::SIGHUP)
        {
            _ = signal::send(child.id(), signal);
        }
    }
}
