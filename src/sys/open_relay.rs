//! Lets `overlayctl run` tell the daemon which call a process of the run is waiting in.
//!
//! Under Yama only an ancestor may look. The socket is named after the run's mark, so any worker
//! of any mount finds it. A question is a thread id, and an answer is the flags of an `open`.

use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Duration;

use nix::sys::socket::{AddressFamily, SockFlag, SockType, UnixAddr, connect, socket};

use super::open_call::{Call, is_worth_a_look};
use super::process::{self, RunTag};
use super::socket::Peer;

const PATIENCE: Duration = Duration::from_secs(5);
/// The answer for any call but an `open`.
const OTHER: i64 = i64::MIN;

fn socket_name(mark: RunTag) -> String {
    format!("rewindfs-run-{mark}")
}

/// Returns the process at the other end, which must be this user's or root's.
fn check_peer(stream: &UnixStream) -> io::Result<u32> {
    let peer = Peer::of(stream)?;
    if ![0, super::uid()].contains(&peer.uid) {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    stream.set_read_timeout(Some(PATIENCE))?;
    Ok(peer.pid)
}

/// Answers on a thread of its own until this process ends.
pub fn serve(mark: RunTag) -> io::Result<()> {
    let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(socket_name(mark))?)?;
    let serve = move || {
        for stream in listener.incoming().flatten() {
            _ = answer(stream, mark);
        }
    };
    std::thread::Builder::new().spawn(serve).map(drop)
}

fn answer(mut stream: UnixStream, mark: RunTag) -> io::Result<()> {
    check_peer(&stream)?;
    let mut thread = [0; 4];
    stream.read_exact(&mut thread)?;
    let thread = u32::from_ne_bytes(thread);
    if RunTag::of(thread) != Some(mark) {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    let answer = match Call::of(thread)? {
        Call::Open { flags } => flags.into(),
        Call::Other => OTHER,
    };
    stream.write_all(&answer.to_ne_bytes())
}

/// The call that a thread waits in, by a look of this process or else of the run that started it.
pub fn call_of(thread: u32) -> Option<Call> {
    let own_look = is_worth_a_look(thread).then(|| Call::of(thread).ok());
    own_look
        .flatten()
        .or_else(|| ask(RunTag::of(thread)?, thread).ok())
}

fn ask(mark: RunTag, thread: u32) -> io::Result<Call> {
    // A run that is suspended accepts nothing, and its queue fills up.
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let socket = socket(AddressFamily::Unix, SockType::Stream, flags, None)?;
    let address = UnixAddr::new_abstract(socket_name(mark).as_bytes())?;
    connect(socket.as_raw_fd(), &address)?;
    let mut stream = UnixStream::from(socket);
    stream.set_nonblocking(false)?;
    if process::stat(check_peer(&stream)?).is_some_and(|run| run.state == 'T') {
        return Err(io::ErrorKind::WouldBlock.into());
    }
    stream.write_all(&thread.to_ne_bytes())?;
    let mut answer = [0; 8];
    stream.read_exact(&mut answer)?;
    Ok(i32::try_from(i64::from_ne_bytes(answer)).map_or(Call::Other, |flags| Call::Open { flags }))
}
