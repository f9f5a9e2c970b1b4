//! Queues what the kernel must forget. Telling it can wait on a request, so no request handler may do that itself.

use std::collections::HashSet;
use std::ffi::OsString;
use std::ops::Range;
use std::sync::OnceLock;
use std::time::Duration;

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};
use parking_lot::Mutex;

use crate::sys::Ino;

/// Something that the kernel may have cached wrongly.
#[derive(Debug)]
pub enum Stale {
    Entry(Ino, OsString),
    Inode(Ino),
    Attributes(Ino),
    Pages(Ino, Range<u64>),
    /// It looks changed, but that may be a change in progress. Pass it to `check_suspect`.
    Suspect(Ino),
    /// The attributes of the files that are guarded.
    Guarded,
    Everything,
    /// The sender is dropped once all before it has been told.
    Barrier(#[expect(dead_code, reason = "only its drop matters")] Sender<()>),
    /// Nothing more is to be told. The sender is dropped once all before it has been.
    End(#[expect(dead_code, reason = "only its drop matters")] Sender<()>),
}

pub struct StaleQueue {
    sender: Sender<Stale>,
    untold: Mutex<Option<HashSet<Ino>>>,
    expire_attributes: OnceLock<Box<dyn Fn(Ino) + Send + Sync>>,
}

impl StaleQueue {
    pub(super) fn new() -> (Self, Receiver<Stale>) {
        let (sender, receiver) = crossbeam_channel::unbounded();
        let queue = Self {
            sender,
            untold: Mutex::default(),
            expire_attributes: OnceLock::new(),
        };
        (queue, receiver)
    }

    pub fn push(&self, stale: Stale) {
        let mut untold = self.untold.lock();
        if let (Some(untold), Stale::Inode(ino) | Stale::Pages(ino, _)) = (&mut *untold, &stale) {
            untold.insert(*ino);
        }
        if matches!(stale, Stale::End(_)) {
            *untold = Some(HashSet::new());
        }
        _ = self.sender.send(stale);
    }

    /// Returns once the kernel has been told all that is waiting. No request handler may call it.
    pub fn flush(&self) {
        let (barrier, passed) = crossbeam_channel::bounded(0);
        self.push(Stale::Barrier(barrier));
        _ = passed.recv_timeout(Duration::from_secs(10));
    }

    /// The same for the last time. Returns false if that outlasts `patience`.
    pub fn end(&self, patience: Duration) -> bool {
        let (end, ended) = crossbeam_channel::bounded(0);
        self.push(Stale::End(end));
        ended.recv_timeout(patience) != Err(RecvTimeoutError::Timeout)
    }

    pub(super) fn has_ended(&self) -> bool {
        self.untold.lock().is_some()
    }

    /// Whether the inode's pages were to be dropped after `end`.
    pub(super) fn is_untold(&self, ino: Ino) -> bool {
        let untold = self.untold.lock();
        untold.as_ref().is_some_and(|untold| untold.contains(&ino))
    }

    /// Says how `expire_attributes` reaches the kernel.
    pub fn set_attribute_expiry(&self, expire: impl Fn(Ino) + Send + Sync + 'static) {
        _ = self.expire_attributes.set(Box::new(expire));
    }

    /// Has the kernel ask for an inode's attributes at its next use, from the moment that this
    /// returns. That takes no page's lock, so a request handler may call it if it holds none of its own.
    pub(super) fn expire_attributes(&self, ino: Ino) {
        self.expire_attributes.get().inspect(|expire| expire(ino));
    }
}
