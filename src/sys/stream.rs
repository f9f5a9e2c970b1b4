//! Pipes, the terminal and the standard streams.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::termios::{LocalFlags, SetArg, Termios, tcgetattr, tcsetattr};
use nix::unistd;
pub use nix::unistd::{dup2_stderr as redirect_stderr, dup2_stdout as redirect_stdout, read};

/// Returns whether a read would now return at once. Without `patience`, it waits until then.
pub fn wait_readable(fd: impl AsFd, patience: Option<Duration>) -> io::Result<bool> {
    let timeout = patience.map_or(PollTimeout::NONE, |time| {
        time.try_into().unwrap_or(PollTimeout::MAX)
    });
    Ok(poll(&mut [PollFd::new(fd.as_fd(), PollFlags::POLLIN)], timeout)? > 0)
}

/// Whether the other end is still there.
pub fn is_connected(fd: impl AsFd) -> bool {
    let mut asked = [PollFd::new(fd.as_fd(), PollFlags::empty())];
    poll(&mut asked, PollTimeout::ZERO) == Ok(0)
}

/// Whether another process reads what is written to it.
pub fn is_pipe(fd: impl AsFd) -> bool {
    unistd::lseek(fd.as_fd(), 0, unistd::Whence::SeekCur).is_err() && !fd.as_fd().is_terminal()
}

/// Whether this process is the job that has the terminal.
pub fn is_in_foreground(terminal: impl AsFd) -> bool {
    // It has no jobs if it is not this process's own terminal.
    unistd::tcgetpgrp(terminal).map_or(true, |group| group == unistd::getpgrp())
}

pub fn grow_pipe(pipe: impl AsFd, bytes: i32) {
    _ = nix::fcntl::fcntl(pipe, nix::fcntl::FcntlArg::F_SETPIPE_SZ(bytes));
}

/// A file that is on no disk. The name is only for `/proc`.
pub fn memory_file(name: &str) -> io::Result<File> {
    Ok(memfd_create(name, MFdFlags::MFD_CLOEXEC)?.into())
}

/// The modes of the terminal on standard input.
pub struct TerminalModes(Termios);

impl TerminalModes {
    pub fn save() -> Option<Self> {
        tcgetattr(io::stdin()).ok().map(Self)
    }

    /// Keeps what is typed off the screen, until `restore`.
    pub fn hide_input(&self) {
        let mut modes = self.0.clone();
        modes.local_flags = (modes.local_flags - LocalFlags::ECHO) | LocalFlags::ECHONL;
        _ = tcsetattr(io::stdin(), SetArg::TCSANOW, &modes);
    }

    /// Does nothing while this process is in the background.
    pub fn restore(&self) {
        if unistd::tcgetpgrp(io::stdin()) == Ok(unistd::getpgrp()) {
            _ = tcsetattr(io::stdin(), SetArg::TCSANOW, &self.0);
        }
    }
}
