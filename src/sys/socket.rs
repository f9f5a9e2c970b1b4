//! Passing descriptors: over Unix sockets, and to child processes.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use nix::sys::socket;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};

/// The kernel takes no more descriptors in one message.
pub const MOST_FDS: usize = 253;
const SPACE: usize = rustix::cmsg_space!(ScmRights(MOST_FDS));

/// Sends one byte with up to `MOST_FDS` descriptors attached.
pub fn send_fds(socket: &UnixStream, byte: u8, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); SPACE];
    let mut attached = SendAncillaryBuffer::new(&mut space);
    if !fds.is_empty() && !attached.push(SendAncillaryMessage::ScmRights(fds)) {
        return Err(super::errno(libc::EMSGSIZE));
    }
    sendmsg(
        socket,
        &[IoSlice::new(&[byte])],
        &mut attached,
        SendFlags::NOSIGNAL,
    )?;
    Ok(())
}

/// Receives what `send_fds`, or `fusermount3`, sent.
pub fn receive_fds(socket: &UnixStream) -> io::Result<Vec<OwnedFd>> {
    receive_byte_and_fds(socket).map(|(_, fds)| fds)
}

pub fn receive_byte_and_fds(socket: &UnixStream) -> io::Result<(u8, Vec<OwnedFd>)> {
    let (mut space, mut byte) = ([MaybeUninit::uninit(); SPACE], [0]);
    let mut attached = RecvAncillaryBuffer::new(&mut space);
    let receive = || {
        recvmsg(
            socket,
            &mut [IoSliceMut::new(&mut byte)],
            &mut attached,
            RecvFlags::CMSG_CLOEXEC,
        )
    };
    if rustix::io::retry_on_intr(receive)?.bytes == 0 {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    let rights = attached.drain().filter_map(|part| {
        if let RecvAncillaryMessage::ScmRights(fds) = part {
            Some(fds)
        } else {
            None
        }
    });
    Ok((byte[0], rights.flatten().collect()))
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
