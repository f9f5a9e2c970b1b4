//! Starts serving a FUSE connection, new or inherited from a daemon that has died.

use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use crossbeam_channel::Receiver;
use fuser::{Config, INodeNo, Notifier, Session, SessionACL};
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socketpair};

use super::callbacks::Callbacks;
use super::crew::Crew;
use crate::overlay::{Overlay, Stale};
use crate::sys;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Start {
    /// The kernel's `INIT` is waiting.
    Fresh,
    /// Another daemon has answered it.
    Takeover,
}

/// Serves on new threads. `ended` is called when the kernel has dropped the connection.
pub fn serve(
    device: OwnedFd,
    start: Start,
    overlay: Arc<Overlay>,
    stale: Receiver<Stale>,
    ended: Arc<dyn Fn() + Send + Sync>,
) -> io::Result<()> {
    let crew = Crew::start(device.try_clone()?, overlay.clone())?;
    let mut config = Config::default();
    // The threads share one descriptor: requests read from a clone could not be sent again after a crash.
    config.n_threads = Some(crew.threads());
    let callbacks = Callbacks::new(overlay.clone(), crew, ended.clone());
    // The kernel keeps other users out unless the mount has `allow_other`.
    let session = match start {
        Start::Fresh => Session::from_fd(callbacks, device, SessionACL::All, config)?,
        Start::Takeover => {
            // fuser insists on a handshake, so it gets a made-up one, and the real device afterwards.
            let (kernel, stand_in) =
                socketpair(AddressFamily::Unix, SockType::SeqPacket, None, SockFlag::SOCK_CLOEXEC)?;
            nix::unistd::write(&kernel, &made_up_init())?;
            let session = Session::from_fd(callbacks, stand_in, SessionACL::All, config)?;
            sys::socket::redirect(session.as_fd(), device.as_fd())?;
            resend(device)?;
            session
        }
    };
    let notifier = session.notifier();
    std::thread::Builder::new()
        .name("invalidator".into())
        .spawn(move || stale.iter().for_each(|stale| invalidate(&notifier, &overlay, stale)))?;
    std::thread::Builder::new().name("session".into()).spawn(move || {
        if let Err(err) = session.run() {
            tracing::error!(%err, "the FUSE session failed");
        }
        ended();
    })?;
    Ok(())
}

/// A `fuse_in_header` and a `fuse_init_in` for protocol 7.40 that offers every capability.
fn made_up_init() -> Vec<u8> {
    const INIT: u32 = 26;
    let mut words = [0u32; 26];
    words[..3].copy_from_slice(&[104, INIT, 2]);
    words[10..15].copy_from_slice(&[7, 40, 1 << 17, u32::MAX >> 1, u32::MAX]);
    words.iter().flat_map(|word| word.to_ne_bytes()).collect()
}

/// Has the kernel queue again the requests that the dead daemon read and never answered. Their
/// callers cannot even be killed until then. Needs Linux 6.9.
fn resend(device: OwnedFd) -> io::Result<()> {
    const NOTIFY_RESEND: u32 = 7;
    let header: Vec<u8> = [16, NOTIFY_RESEND, 0, 0].iter().flat_map(|word: &u32| word.to_ne_bytes()).collect();
    std::fs::File::from(device).write_all(&header)
}

fn invalidate(notifier: &Notifier, overlay: &Overlay, stale: Stale) {
    // These fail when the kernel has already forgotten the inode, which is as good.
    _ = match stale {
        Stale::Entry(parent, name) => {
            notifier.expire_entry(INodeNo(parent.0), &name).or_else(|_| notifier.inval_entry(INodeNo(parent.0), &name))
        }
        Stale::Inode(ino) => notifier.inval_inode(INodeNo(ino.0), 0, 0),
        Stale::Attributes(ino) => notifier.inval_inode(INodeNo(ino.0), -1, 0),
        Stale::Suspect(ino) => overlay.check_suspect(ino),
        Stale::Everything => {
            overlay.everything().for_each(|stale| invalidate(notifier, overlay, stale));
            notifier.inc_epoch()
        }
    };
}
