//! How a message is framed, and where the control socket is.
//!
//! A message is the byte 1, a 32-bit length and a `postcard` value. This never changes: after an
//! upgrade, a supervisor of any earlier release goes on using it.

use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::store::Layout;
use crate::store::layout::SOCKET;
use crate::sys::{self, Dir};

pub(super) const FRAMING: u8 = 1;
const LONGEST_MESSAGE: usize = 128 << 20;

pub fn send(mut out: impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut bytes =
        postcard::to_extend(message, vec![FRAMING, 0, 0, 0, 0]).map_err(io::Error::other)?;
    let len = u32::try_from(bytes.len() - 5)
        .ok()
        .filter(|&len| len as usize <= LONGEST_MESSAGE)
        .ok_or_else(|| sys::errno(sys::EMSGSIZE))?;
    bytes[1..5].copy_from_slice(&len.to_le_bytes());
    out.write_all(&bytes).and_then(|()| out.flush())
}

/// Memory grows with what arrives, not with what the length claims.
pub fn receive<T: DeserializeOwned>(mut input: impl Read) -> io::Result<T> {
    let invalid = |what: &str| io::Error::new(io::ErrorKind::InvalidData, what);
    let mut head = [0; 5];
    input.read_exact(&mut head)?;
    let [version, len @ ..] = head;
    let len = u32::from_le_bytes(len) as usize;
    if version != FRAMING {
        return Err(invalid("this is not a RewindFS message"));
    }
    let mut body = Vec::new();
    if len > LONGEST_MESSAGE || input.take(len as u64).read_to_end(&mut body)? < len {
        return Err(if len > LONGEST_MESSAGE {
            invalid("the message is too long")
        } else {
            io::ErrorKind::UnexpectedEof.into()
        });
    }
    postcard::from_bytes(&body).map_err(|_| invalid("the message is malformed"))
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
