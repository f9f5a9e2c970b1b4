//! One connection to a daemon's control socket, which carries one question.

use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use super::error::ClientError;
use crate::error::{Context, Error, Result};
use crate::protocol::handshake::SAME_BUILD;
use crate::protocol::{self, Opening, Reply, Request};
use crate::store::Layout;
use crate::sys::socket::{Peer, receive_byte_and_fds};
use crate::sys::{self, process, stream};
use crate::wire::{self, Answer};

const SILENT: &str = "the daemon did not answer";
/// A question that only looks is given up once the daemon has been stopped for this long.
const STOPPED_PATIENCE: Duration = Duration::from_secs(5);

pub struct ControlSocket {
    stream: UnixStream,
    patience: Option<Duration>,
}

pub enum Response {
    /// With the real directory.
    Answered(Answer<Reply>, Option<OwnedFd>),
    /// The worker has not read the request.
    OtherBuild,
}

/// Whether the worker has ended. It takes its connections along, but the socket stays, and the next one answers.
pub fn has_ended(err: &io::Error) -> bool {
    use ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    matches!(err.kind(), UnexpectedEof | ConnectionReset | BrokenPipe)
}

impl ControlSocket {
    /// `None` if no daemon listens. Whoever sets a `patience` counts on one.
    pub fn open(layout: &Layout, patience: Option<Duration>) -> Result<Option<Self>> {
        let is_absent = |kind| matches!(kind, ErrorKind::NotFound | ErrorKind::ConnectionRefused);
        let stream = match protocol::connect(layout) {
            Err(err) if is_absent(err.kind()) && patience.is_none() => return Ok(None),
            // File modes give EACCES. This comes from a seccomp filter.
            Err(err) if err.raw_os_error() == Some(sys::EPERM) => {
                return Err(ClientError::Sandboxed.into());
            }
            stream => stream.context("cannot reach the daemon's socket")?,
        };
        stream.set_read_timeout(patience).context(SILENT)?;
        stream.set_write_timeout(patience).context(SILENT)?;
        Ok(Some(Self { stream, patience }))
    }

    /// The socket is the supervisor's. 0 if that process is out of sight.
    pub fn supervisor(&self) -> u32 {
        Peer::of(&self.stream).map_or(0, |peer| peer.pid)
    }

    /// Leaves a request with the daemon, which reads it when it goes on if it is stalled. Returns
    /// false if the worker has refused it within the patience.
    pub fn leave(&self, request: &Request) -> bool {
        Opening::Request(request).send(&self.stream).is_ok()
            && !receive_byte_and_fds(&self.stream).is_ok_and(|(byte, _)| byte != SAME_BUILD)
    }

    pub fn ask(&self, request: &Request) -> Result<Response> {
        (Opening::Request(request).send(&self.stream)).context(SILENT)?;
        if self.patience.is_none() && request.only_looks() {
            self.await_answer()?;
        }
        let (byte, mut fds) = receive_byte_and_fds(&self.stream).context(SILENT)?;
        if byte != SAME_BUILD {
            return Ok(Response::OtherBuild);
        }
        let answer = wire::receive(&self.stream).context(SILENT)?;
        Ok(Response::Answered(answer, fds.pop()))
    }

    /// Asks a worker of any build to unmount or to restart, and returns once it has ended.
    pub fn end(&self, opening: Opening<()>) -> Result<()> {
        // If it has ended already, the read says so.
        _ = opening.send(&self.stream);
        self.await_end()
    }

    pub fn await_end(&self) -> Result<()> {
        let refusal = receive_byte_and_fds(&self.stream)
            .and_then(|_| wire::receive::<Answer<()>>(&self.stream));
        match refusal {
            Err(err) if has_ended(&err) => Ok(()),
            refusal => refusal.context(SILENT)?.map_err(Error::Refused),
        }
    }

    /// Returns once an answer has come, or fails if the worker has been stopped, as by a debugger or SIGSTOP.
    fn await_answer(&self) -> Result<()> {
        let began = Instant::now();
        while !stream::wait_readable(&self.stream, Some(Duration::from_secs(1))).unwrap_or(true) {
            if began.elapsed() >= STOPPED_PATIENCE
                && let Some(worker) = stopped_daemons().find(|it| it.parent == self.supervisor())
            {
                return Err(ClientError::DaemonStopped { pid: worker.id.pid }.into());
            }
        }
        Ok(())
    }
}

pub fn stopped_daemons() -> impl Iterator<Item = process::Stat> {
    process::all()
        .filter_map(process::stat)
        .filter(|stat| stat.name == "overlayd" && stat.is_stopped())
}
