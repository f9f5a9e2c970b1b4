//! Passing descriptors: over Unix sockets, and to child processes.

use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;

use nix::errno::Errno;
use nix::libc;
use nix::sys::socket::{self, ControlMessage, ControlMessageOwned, MsgFlags};

/// The kernel takes no more descriptors in one message.
pub const MOST_FDS: usize = 253;

/// Sends one byte with up to `MOST_FDS` descriptors attached.
pub fn send_fds(socket: &UnixStream, byte: u8, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
    let fds: Vec<RawFd> = fds.iter().map(AsRawFd::as_raw_fd).collect();
    let attached = (!fds.is_empty()).then_some(ControlMessage::ScmRights(&fds));
    let bytes = [IoSlice::new(std::slice::from_ref(&byte))];
    let flags = MsgFlags::MSG_NOSIGNAL;
    socket::sendmsg::<()>(socket.as_raw_fd(), &bytes, attached.as_slice(), flags, None)?;
    Ok(())
}

/// Receives what `send_fds`, or `fusermount3`, sent.
pub fn receive_fds(socket: &UnixStream) -> io::Result<Vec<OwnedFd>> {
    receive_byte_and_fds(socket).map(|(_, fds)| fds)
}

pub fn receive_byte_and_fds(socket: &UnixStream) -> io::Result<(u8, Vec<OwnedFd>)> {
    let (mut space, mut byte, mut fds) = (nix::cmsg_space!([RawFd; MOST_FDS]), [0], Vec::new());
    loop {
        let (mut bytes, flags) = ([IoSliceMut::new(&mut byte)], MsgFlags::MSG_CMSG_CLOEXEC);
        let message =
            match socket::recvmsg::<()>(socket.as_raw_fd(), &mut bytes, Some(&mut space), flags) {
                Err(Errno::EINTR) => continue,
                message => message?,
            };
        if message.bytes == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        for part in message.cmsgs()? {
            if let ControlMessageOwned::ScmRights(raw) = part {
                // SAFETY: the kernel has just made these descriptors, and nothing else owns them.
                fds.extend(
                    raw.into_iter()
                        .map(|fd| unsafe { OwnedFd::from_raw_fd(fd) }),
                );
            }
        }
        return Ok((byte[0], fds));
    }
}

/// Makes the descriptor `target` lead to what `source` is open on.
pub fn redirect(target: BorrowedFd<'_>, source: BorrowedFd<'_>) -> io::Result<()> {
    // SAFETY: `target` stays open throughout, so its owner is left with a valid descriptor.
    super::check(unsafe { libc::dup3(source.as_raw_fd(), target.as_raw_fd(), libc::O_CLOEXEC) })
        .map(drop)
}

/// The process on the other end of a socket.
#[derive(Debug, Clone, Copy)]
pub struct Peer {
    /// 0 if it is in a namespace that this process cannot see.
    pub pid: u32,
    pub uid: u32,
    pub gid: u32,
}

impl Peer {
    pub fn of(stream: &UnixStream) -> io::Result<Self> {
        let peer = socket::getsockopt(stream, socket::sockopt::PeerCredentials)?;
        Ok(Self {
            pid: peer.pid() as u32,
            uid: peer.uid(),
            gid: peer.gid(),
        })
    }
}

/// Two connected sockets, on which each read returns one write.
pub fn packet_pair() -> io::Result<(std::fs::File, OwnedFd)> {
    let (family, kind) = (socket::AddressFamily::Unix, socket::SockType::SeqPacket);
    let (one, other) = socket::socketpair(family, kind, None, socket::SockFlag::SOCK_CLOEXEC)?;
    Ok((one.into(), other))
}
