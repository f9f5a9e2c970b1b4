//! All that programs of different builds say to each other. None of it may ever change.
//!
//! **On the control socket**, a connection carries one `Opening` and one answer. A request comes with
//! the name of the command's build, and only a worker of that build reads it. Ahead of the answer
//! goes one byte, which says whether it did. If so, the descriptor of the real directory is attached.
//!
//! **A supervisor** outlives upgrades, and starts each worker as `overlayd --role worker`, with a
//! socket as its standard input. The worker gets the real directory, the store's lock and the control
//! socket, and then a `WorkerSetup`. It answers once the store is open, gets the FUSE connection, and
//! answers again once it serves.
//!
//! Its standard output is a file in memory with the settings in force, which it rewrites at a reload.
//! If that is empty, the store's copy holds. The FUSE connection is the last descriptor of its message.
//! Before it may come the two ends of a socket, through which workers pass descriptors on.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::store::Layout;
use crate::store::layout::SOCKET;
use crate::sys::signal::{SigSet, Signal};
use crate::sys::{self, Dir};
use crate::wire;

/// The name of this build. It stands in the programs' files as it is, where a command can search for it.
pub fn build() -> &'static str {
    std::hint::black_box(env!("REWINDFS_BUILD"))
}

/// The byte ahead of an answer. Any other stands for another build.
pub const SAME_BUILD: u8 = 0x80;
pub const OTHER_BUILD: u8 = 0x81;

/// What is asked on the control socket. `R` is a request, or a reference to one.
#[derive(Debug)]
pub enum Opening<R> {
    /// A supervisor's question whether its worker still answers.
    Ping,
    /// The worker answers these two by ending, unless it refuses.
    Unmount,
    Restart,
    Request(R),
}

impl<R> Opening<R> {
    const PING: u8 = 0;
    const UNMOUNT: u8 = 13;
    const RESTART: u8 = 14;
    const REQUEST: u8 = 127;

    pub fn send(&self, out: impl Write) -> io::Result<()>
    where
        R: Serialize,
    {
        match self {
            Self::Ping => wire::send(out, &Self::PING),
            Self::Unmount => wire::send(out, &Self::UNMOUNT),
            Self::Restart => wire::send(out, &Self::RESTART),
            Self::Request(request) => wire::send(out, &(Self::REQUEST, build(), request)),
        }
    }

    /// `None` for a request of another build.
    pub fn receive(input: impl Read) -> io::Result<Option<Self>>
    where
        R: DeserializeOwned,
    {
        let body = wire::receive_body(input)?;
        Ok(Some(match wire::decode(&body)? {
            Self::PING => Self::Ping,
            Self::UNMOUNT => Self::Unmount,
            Self::RESTART => Self::Restart,
            Self::REQUEST if wire::decode::<(u8, String)>(&body)?.1 == build() => {
                Self::Request(wire::decode::<(u8, String, R)>(&body)?.2)
            }
            _ => return Ok(None),
        }))
    }
}

/// A socket's path can have only 107 bytes, so it is reached through the open store.
fn with_socket_path<T>(
    layout: &Layout,
    act: impl FnOnce(PathBuf) -> io::Result<T>,
) -> io::Result<T> {
    let dir = Dir::open_path(&layout.dir)?;
    act(sys::fd_path(dir.as_fd()).join(SOCKET))
}

pub fn connect(layout: &Layout) -> io::Result<UnixStream> {
    with_socket_path(layout, UnixStream::connect)
}

/// The caller holds the store's lock. Who may connect is up to the store's directory.
pub fn listen(layout: &Layout) -> io::Result<UnixListener> {
    with_socket_path(layout, |path| {
        sys::found(std::fs::remove_file(&path))?;
        let listener = UnixListener::bind(&path)?;
        std::fs::set_permissions(&path, std::os::unix::fs::PermissionsExt::from_mode(0o666))
            .map(|()| listener)
    })
}

/// The exit code with which a worker asks to be replaced.
pub const RESTART: u8 = 75;

#[derive(Debug, Serialize, Deserialize)]
pub struct WorkerSetup {
    pub root: OsString,
    pub point: OsString,
    pub store: OsString,
    pub owner: u32,
    pub is_takeover: bool,
}

/// The signals that a supervisor passes on. SIGHUP asks for a new worker, and the others for an unmount.
pub fn signals() -> SigSet {
    [Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP]
        .into_iter()
        .collect()
}
