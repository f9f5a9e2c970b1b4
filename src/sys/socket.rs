//! Passing descriptors: over Unix sockets, and to child processes.

use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;

use nix::errno::Errno;
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};

/// Sends one byte with descriptors attached.
pub fn send_fds(socket: &UnixStream, byte: u8, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
    let raw: Vec<RawFd> = fds.iter().map(AsRawFd::as_raw_fd).collect();
    let rights = [ControlMessage::ScmRights(&raw)];
    let attached = if raw.is_empty() { &[][..] } else { &rights };
    sendmsg::<()>(socket.as_raw_fd(), &[IoSlice::new(&[byte])], attached, MsgFlags::MSG_NOSIGNAL, None)?;
    Ok(())
}

/// Receives what `send_fds`, or `fusermount3`, sent.
pub fn receive_fds(socket: &UnixStream) -> io::Result<Vec<OwnedFd>> {
    receive_byte_and_fds(socket).map(|(_, fds)| fds)
}

pub fn receive_byte_and_fds(socket: &UnixStream) -> io::Result<(u8, Vec<OwnedFd>)> {
    let mut space = nix::cmsg_space!([RawFd; 8]);
    let mut byte = [0];
    let mut data = [IoSliceMut::new(&mut byte)];
    loop {
        let message = match recvmsg::<()>(socket.as_raw_fd(), &mut data, Some(&mut space), MsgFlags::MSG_CMSG_CLOEXEC) {
            Err(Errno::EINTR) => continue,
            message => message?,
        };
        if message.bytes == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let raw = message
            .cmsgs()?
            .flat_map(|part| if let ControlMessageOwned::ScmRights(fds) = part { fds } else { Vec::new() });
        // SAFETY: the kernel has just installed these descriptors, and nothing else owns them.
        let fds = raw.map(|fd| unsafe { OwnedFd::from_raw_fd(fd) }).collect();
        return Ok((byte[0], fds));
    }
}

/// Makes the descriptor `target` lead to what `source` is open on.
pub fn redirect(target: BorrowedFd<'_>, source: BorrowedFd<'_>) -> io::Result<()> {
    // SAFETY: `target` stays open throughout, so its owner is left with a valid descriptor.
    super::check(unsafe { libc::dup3(source.as_raw_fd(), target.as_raw_fd(), libc::O_CLOEXEC) }).map(drop)
}
