//! Starts serving a FUSE connection, new or inherited from a daemon that has died.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::Receiver;
use fuser::{Config, Session, SessionACL};

use super::callbacks::{Callbacks, MountEvents};
use super::invalidator::Invalidator;
use super::pool::ThreadPool;
use super::teller::Teller;
use super::urgent::UrgentQueue;
use super::{takeover, watchdog};
use crate::overlay::{Overlay, Stale, handover};
use crate::{sys, wait};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ConnectionKind {
    /// The kernel's `INIT` is waiting.
    Fresh,
    /// Another daemon has answered it.
    Takeover,
}

/// How long a worker that is ending, or taking over, waits for the kernel.
const PATIENCE: Duration = Duration::from_secs(10);

/// A connection that is being served.
pub struct Connection {
    pool: Arc<ThreadPool>,
    overlay: Arc<Overlay>,
    /// The device, if the last worker may have left requests that the kernel cannot send again.
    unanswered: Option<File>,
}

/// Both need requests to come. `probe` starts something that makes them until it is dropped.
impl Connection {
    /// Answers the requests that have been read and reads no more, so that the next worker misses none.
    pub fn pause<T>(&self, probe: impl FnOnce() -> T) {
        let is_told = self.overlay.files.stale.end(PATIENCE);
        self.pool.retire();
        let _probing = probe();
        if wait::until(PATIENCE, || self.pool.has_retired()) && is_told {
            handover::hand_over_cache(&self.overlay.files);
        }
    }

    /// Whether requests that a dead worker had taken end with an error.
    pub fn fails_lost_requests(&self) -> bool {
        self.unanswered.is_some()
    }

    pub fn fail_lost_requests<T>(&self, probe: impl FnOnce() -> T) {
        let Some(device) = &self.unanswered else {
            return;
        };
        let probing = probe();
        if wait::until(PATIENCE, || self.pool.first_request.has_come()) {
            drop(probing);
            self.pool.first_request.fail_all_before(device);
        }
    }
}

/// Serves on new threads.
pub fn serve(
    device: OwnedFd,
    start: ConnectionKind,
    overlay: Arc<Overlay>,
    stale: Receiver<Stale>,
    events: MountEvents,
) -> io::Result<Connection> {
    let mut unanswered = None;
    let store = overlay.recorder().store.clone();
    let pool = Arc::new(ThreadPool::new(device.try_clone()?, store));
    let watchdog = watchdog::start(pool.clone(), overlay.clone())?;
    _ = pool.watchdog.set(watchdog);
    let mut config = Config::default();
    // The threads share one descriptor: requests read from a clone could not be sent again after a crash.
    config.n_threads = Some(pool.threads);
    let (urgent, jobs) = UrgentQueue::new();
    let callbacks = Callbacks {
        overlay: overlay.clone(),
        pool: pool.clone(),
        urgent: urgent.clone(),
        events: events.clone(),
        reading: Default::default(),
        needs_open: false,
    };
    // The kernel keeps other users out unless the mount has `allow_other`.
    let session = match start {
        ConnectionKind::Fresh => Session::from_fd(callbacks, device, SessionACL::All, config)?,
        ConnectionKind::Takeover => {
            // fuser insists on a handshake, so it gets a made-up one, and the real device afterwards.
            let (mut kernel, stand_in) = sys::socket::packet_pair()?;
            io::Write::write_all(&mut kernel, &takeover::made_up_init())?;
            let session = Session::from_fd(callbacks, stand_in, SessionACL::All, config)?;
            sys::socket::redirect(session.as_fd(), device.as_fd())?;
            unanswered =
                Some(File::from(device)).filter(|device| takeover::resend(device).is_err());
            session
        }
    };
    let invalidator = Invalidator {
        teller: Teller::start(session.notifier(), session.as_fd())?,
        notifier: session.notifier(),
        overlay: overlay.clone(),
    };
    invalidator.start(stale, (urgent, jobs))?;
    sys::thread::spawn("session", move || {
        if let Err(err) = session.run() {
            tracing::error!(%err, "the FUSE session failed");
        }
        (events.ended)();
    })?;
    Ok(Connection {
        pool,
        overlay,
        unanswered,
    })
}
