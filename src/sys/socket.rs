//! Passing descriptors: over Unix sockets, and to child processes.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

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
