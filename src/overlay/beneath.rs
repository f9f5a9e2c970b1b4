//! Watches the real directory beneath the mount, and queues what the kernel must forget.

use std::collections::HashSet;
use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicI64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::inodes::InodeTable;
use crate::sys::clock::FILE_CLOCK_LAG;
use crate::sys::watch::{Notice, WatchId, Watcher};
use crate::sys::{Ino, Timestamp};

/// Directories beyond this many are cached for a second only, which bounds the daemon's memory.
const MOST_WATCHES: usize = 100_000;

/// Something that the kernel may have cached wrongly. Telling it can wait on a request, so no
/// request handler may do that itself.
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
    Barrier(#[expect(dead_code, reason = "only its drop matters")] crossbeam_channel::Sender<()>),
    /// Nothing more is to be told. The sender is dropped once all before it has been.
    End(#[expect(dead_code, reason = "only its drop matters")] crossbeam_channel::Sender<()>),
}

#[derive(Debug)]
struct Watches {
    watcher: Watcher,
    dirs: Mutex<FxHashMap<WatchId, Ino>>,
    /// How often `dirs` was found full.
    turned_away: AtomicUsize,
    /// When events were last read. Held while they are dealt with.
    last_look: Mutex<Timestamp>,
}

pub struct Beneath {
    /// `None` with nothing mounted, or without fanotify.
    watches: Option<Watches>,
    /// The end of time if no process can reach the bare directory.
    exposed_since: AtomicI64,
    stale: Sender<Stale>,
    untold: Mutex<Option<HashSet<Ino>>>,
    expire_attributes: OnceLock<Box<dyn Fn(Ino) + Send + Sync>>,
}

impl Beneath {
    /// The receiver hears what the kernel must forget.
    pub(super) fn new(watch: bool) -> (Self, Receiver<Stale>) {
        let warn = |err: &io::Error| {
            tracing::warn!(%err, "cannot watch for changes from beneath; the kernel will cache for one second only");
        };
        let watcher = watch
            .then(|| Watcher::new().inspect_err(warn).ok())
            .flatten();
        let watches = watcher.map(|watcher| Watches {
            watcher,
            dirs: Mutex::default(),
            turned_away: 0.into(),
            last_look: Timestamp::now().into(),
        });
        let (stale, receiver) = crossbeam_channel::unbounded();
        (
            Self {
                watches,
                exposed_since: Timestamp::MAX.0.into(),
                stale,
                untold: Mutex::default(),
                expire_attributes: OnceLock::new(),
            },
            receiver,
        )
    }

    /// Says since when some process can reach the bare directory, if any can.
    pub fn set_exposed(&self, since: Option<Timestamp>) {
        let since = since.map_or(Timestamp::MAX, |since| since.plus(-FILE_CLOCK_LAG));
        self.exposed_since.store(since.0, Relaxed);
    }

    pub fn is_exposed(&self) -> bool {
        self.exposed_since.load(Relaxed) != Timestamp::MAX.0
    }

    /// Whether a change with this ctime may have come from a process that is still beneath.
    pub(super) fn was_exposed_at(&self, ctime: Timestamp) -> bool {
        ctime.0 > self.exposed_since.load(Relaxed)
    }

    pub(super) fn invalidate(&self, stale: Stale) {
        let mut untold = self.untold.lock();
        if let (Some(untold), Stale::Inode(ino) | Stale::Pages(ino, _)) = (&mut *untold, &stale) {
            untold.insert(*ino);
        }
        if matches!(stale, Stale::End(_)) {
            *untold = Some(HashSet::new());
        }
        _ = self.stale.send(stale);
    }

    /// Whether the inode's pages were to be dropped after `end_invalidations`.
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

    /// Waits until the kernel has been told all that is waiting. Returns false if that outlasts `patience`.
    pub fn end_invalidations(&self, patience: Duration) -> bool {
        let (end, ended) = crossbeam_channel::bounded(0);
        self.invalidate(Stale::End(end));
        ended.recv_timeout(patience) != Err(RecvTimeoutError::Timeout)
    }

    /// Returns whether this call gave the directory a watch.
    pub(super) fn watch(&self, inodes: &Mutex<InodeTable>, ino: Ino, dir: &File) -> bool {
        let Some(watches) = &self.watches else {
            return false;
        };
        if !inodes
            .lock()
            .get(ino)
            .is_ok_and(|node| node.watched.is_none())
        {
            return false;
        }
        let mut dirs = watches.dirs.lock();
        // A sweep visits every watch, so a full table gets one only now and then.
        if dirs.len() >= MOST_WATCHES
            && watches
                .turned_away
                .fetch_add(1, Relaxed)
                .is_multiple_of(MOST_WATCHES / 16)
        {
            let mut inodes = inodes.lock();
            dirs.retain(|_, ino| {
                inodes
                    .get(*ino)
                    .is_ok_and(|node| node.watched == Some(true))
            });
        }
        let id = (dirs.len() < MOST_WATCHES)
            .then(|| watches.watcher.add(dir.as_fd()).ok())
            .flatten();
        dirs.extend(id.map(|id| (id, ino)));
        if let Ok(node) = inodes.lock().get(ino) {
            node.watched = Some(id.is_some());
        }
        id.is_some()
    }

    /// Becomes readable when there may be something for `Overlay::look_beneath`.
    pub fn events(&self) -> Option<BorrowedFd<'_>> {
        self.watches.as_ref().map(|watches| watches.watcher.as_fd())
    }

    pub(super) fn directory(&self, id: WatchId) -> Option<Ino> {
        self.watches.as_ref()?.dirs.lock().get(&id).copied()
    }

    /// Gives `handle` the waiting events, if any, and the time of the look before. Callers take turns.
    pub(super) fn with_notices(
        &self,
        handle: impl FnOnce(Timestamp, HashSet<Notice>) -> io::Result<()>,
    ) -> io::Result<()> {
        let Some(watches) = &self.watches else {
            return Ok(());
        };
        let mut last_look = watches.last_look.lock();
        let (since, now) = (*last_look, Timestamp::now());
        let notices: HashSet<Notice> = watches.watcher.drain()?.into_iter().collect();
        *last_look = now;
        if notices.is_empty() {
            Ok(())
        } else {
            handle(since, notices)
        }
    }
}
