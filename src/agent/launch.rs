//! Runs an agent so that its terminal, its signals and its exit are as if it had been run directly.

use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus};

use nix::sys::signal::{SigSet, Signal, kill, raise};
use nix::sys::signalfd::SignalFd;
use nix::unistd::Pid;
use rustix::process::WaitOptions;

use super::confine::Confinement;
use super::error::{AgentError, CannotStart};
use crate::error::{Error, Result};
use crate::sys::process::Mark;
use crate::sys::{open_call, open_relay};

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
    mark: Mark,
    confinement: Option<&Confinement>,
) -> Result<ExitStatus> {
    let lost = |err: nix::Error| {
        Error::from(AgentError::CannotWatch {
            cause: err.to_string(),
        })
    };
    mark.wear().map_err(|err| AgentError::CannotMark {
        cause: err.to_string(),
    })?;
    let watched: SigSet = RELAYED.into_iter().chain([Signal::SIGCHLD]).collect();
    watched.thread_block().map_err(lost)?;
    let signals =
        SignalFd::with_flags(&watched, nix::sys::signalfd::SfdFlags::SFD_CLOEXEC).map_err(lost)?;
    // Only an ancestor may then tell the daemon what a process opens, so orphans must stay descendants.
    if open_call::only_ancestors_may_trace() {
        _ = nix::sys::prctl::set_child_subreaper(true);
    }
    open_relay::serve(mark).map_err(|err| AgentError::CannotWatch {
        cause: err.to_string(),
    })?;
    crate::sys::process::unblock_signals_in(&mut command);
    // Landlock binds a thread and what it starts, so this process stays free to report afterwards.
    let spawn = || {
        confinement.map_or(Ok(()), Confinement::restrict_thread)?;
        command
            .spawn()
            .map_err(|err| Error::from(CannotStart::new(command.get_program(), &err)))
    };
    let child = std::thread::scope(|scope| scope.spawn(spawn).join())
        .map_err(|_| lost(nix::Error::ECHILD))??;
    loop {
        // Orphans that this process has adopted end here too.
        while let Some((pid, status)) =
            rustix::process::wait(WaitOptions::NOHANG).map_err(|_| lost(nix::Error::ECHILD))?
        {
            if pid.as_raw_pid() as u32 == child.id() {
                return Ok(ExitStatus::from_raw(status.as_raw()));
            }
        }
        // What the terminal sends has reached the whole process group already.
        let Ok(Some(info)) = signals.read_signal() else {
            continue;
        };
        let signal = Signal::try_from(info.ssi_signo as i32)
            .ok()
            .filter(|signal| RELAYED.contains(signal));
        if info.ssi_code != libc::SI_KERNEL || signal == Some(Signal::SIGHUP) {
            _ = signal.map(|signal| kill(Pid::from_raw(child.id() as i32), signal));
        }
    }
}

/// Ends this process by the signal that ended the agent, so that a shell sees the same.
pub fn die_by(signal: i32) {
    if let Ok(signal) = Signal::try_from(signal) {
        _ = nix::sys::resource::setrlimit(nix::sys::resource::Resource::RLIMIT_CORE, 0, 0);
        // The runtime catches the first SIGSEGV or SIGBUS, to look for a stack overflow.
        _ = SigSet::from(signal)
            .thread_unblock()
            .and_then(|()| raise(signal))
            .and_then(|()| raise(signal));
    }
}
