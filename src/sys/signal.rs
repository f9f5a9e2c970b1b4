//! Sending signals, and taking them without a handler.

use std::io;

use nix::libc;
use nix::sys::resource::{Resource, setrlimit};
pub use nix::sys::signal::{SigSet, Signal};
use nix::sys::signal::{kill, raise};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;

pub fn send(pid: u32, signal: Signal) -> io::Result<()> {
    // To the kernel, 0 is the caller's whole process group.
    if pid == 0 {
        return Err(io::ErrorKind::NotFound.into());
    }
    Ok(kill(Pid::from_raw(pid as i32), signal)?)
}

/// Ends this process by a signal, without a core dump.
pub fn die_by(signal: i32) {
    if let Ok(signal) = Signal::try_from(signal) {
        _ = setrlimit(Resource::RLIMIT_CORE, 0, 0);
        // The runtime catches the first SIGSEGV or SIGBUS, to look for a stack overflow.
        _ = SigSet::from(signal)
            .thread_unblock()
            .and_then(|()| raise(signal))
            .and_then(|()| raise(signal));
    }
}

/// Signals that this thread has blocked, to read them in turn.
pub struct Queue(SignalFd);

impl Queue {
    pub fn of(signals: &SigSet) -> io::Result<Self> {
        signals.thread_block()?;
        Ok(Self(SignalFd::with_flags(signals, SfdFlags::SFD_CLOEXEC)?))
    }

    /// Waits for one, and says whether the kernel sent it, as it does for a terminal.
    pub fn take(&self) -> Option<(Signal, bool)> {
        let info = self.0.read_signal().ok()??;
        let signal = Signal::try_from(info.ssi_signo as i32).ok()?;
        Some((signal, info.ssi_code == libc::SI_KERNEL))
    }
}
