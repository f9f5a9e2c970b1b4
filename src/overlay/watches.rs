//! Watches the real directories beneath the mount.
//!
//! A change from beneath must come before a later captured one in history. That one would otherwise
//! pass for the first, and the baseline would drop its copy of what was there before both. No event tells
//! of the time before a directory was watched, so one that seems to have changed then gets a recheck.
//! None of this costs anything unless some process is beneath the mount.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::inodes::{BeforeWatch, Inode, SharedTable};
use crate::recorder::{NameTable, Place, Recorder, stamp};
use crate::store::Class;
use crate::sys::lock_order::{Rank, Ranked};
use crate::sys::watch::{Notice, WatchId, Watcher};
use crate::sys::{Ino, Meta, Timestamp};

/// Directories beyond this many are cached for a second only, which bounds the daemon's memory.
const MOST_WATCHES: usize = 100_000;

pub struct Watches {
    watcher: Watcher,
    dirs: Mutex<FxHashMap<WatchId, Ino>>,
    /// How often `dirs` was found full.
    turned_away: AtomicUsize,
    /// When events were last read. Held while they are dealt with.
    last_look: Ranked<Mutex<Timestamp>>,
}

impl Watches {
    /// `None` without fanotify.
    pub(super) fn new() -> Option<Self> {
        let warn = |err: &io::Error| {
            tracing::warn!(%err, "cannot watch for changes from beneath; the kernel will cache for one second only");
        };
        Some(Self {
            watcher: Watcher::new().inspect_err(warn).ok()?,
            dirs: Mutex::default(),
            turned_away: 0.into(),
            last_look: Ranked::new(Rank::LastLook, Timestamp::now().into()),
        })
    }

    /// Watches the directory, unless that has been tried.
    pub(super) fn add(&self, recorder: &Recorder, table: &SharedTable, ino: Ino, dir: &File) {
        if !table
            .lock()
            .get(ino)
            .is_ok_and(|node| node.watched.is_none())
        {
            return;
        }
        let mut dirs = self.dirs.lock();
        // A sweep visits every watch, so a full table gets one only now and then.
        let turned_away = || self.turned_away.fetch_add(1, Relaxed);
        if dirs.len() >= MOST_WATCHES && turned_away().is_multiple_of(MOST_WATCHES / 16) {
            let mut table = table.lock();
            dirs.retain(|_, ino| table.get(*ino).is_ok_and(|node| node.watched == Some(true)));
        }
        let added = (dirs.len() < MOST_WATCHES).then(|| self.watcher.add(dir.as_fd()));
        let id = added.and_then(Result::ok);
        dirs.extend(id.map(|id| (id, ino)));
        let is_exposed = id.is_some() && recorder.coverage.gaps.is_exposed();
        let meta = is_exposed.then(|| recorder.meta(dir));
        if let Ok(node) = table.lock().get(ino) {
            node.watched = Some(id.is_some());
            if let Some(Ok(meta)) = meta {
                if node.before_watch == BeforeWatch::Rechecked {
                    node.before_watch = BeforeWatch::Unknown;
                }
                if node.known.stamp != stamp(&meta) {
                    suspect(node);
                }
            }
        }
    }

    /// Becomes readable when there may be something for `Inodes::record_unseen`.
    pub fn events(&self) -> BorrowedFd<'_> {
        self.watcher.as_fd()
    }

    pub(super) fn directory(&self, id: WatchId) -> Option<Ino> {
        self.dirs.lock().get(&id).copied()
    }

    /// Gives `handle` the waiting events, if any, and the time of the look before. Callers take turns.
    pub(super) fn with_notices(
        &self,
        handle: impl FnOnce(Timestamp, HashSet<Notice>) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut last_look = self.last_look.lock();
        let (since, now) = (*last_look, Timestamp::now());
        let notices: HashSet<Notice> = self.watcher.drain()?.into_iter().collect();
        *last_look = now;
        if notices.is_empty() {
            Ok(())
        } else {
            handle(since, notices)
        }
    }
}

fn suspect(dir: &mut Inode) {
    if dir.before_watch == BeforeWatch::Unknown {
        dir.before_watch = BeforeWatch::Changed;
    }
}

/// Call when an inode that may have changed from beneath is seen. `is_new` says that the table lacked
/// it. `dir` is the inode itself if it is a directory, and else its parent.
pub fn note_sight(dir: &mut Inode, meta: &Meta, is_new: bool) {
    // The watch on its parent does not tell even of a directory's mode.
    if is_new || (meta.is_dir() && dir.watched.is_none() && dir.known.stamp != stamp(meta)) {
        suspect(dir);
    }
}

/// Call before recording a change at `place`, where `ino` is, if anything.
pub fn recheck_unwatched(
    recorder: &Recorder,
    table: &SharedTable,
    place: &Place<'_>,
    ino: Option<Ino>,
) -> io::Result<()> {
    if !recorder.coverage.gaps.is_exposed() || place.treatment < Some(Class::Source) {
        return Ok(());
    }
    let mut changed = Vec::from_iter(ino);
    changed.extend(table.lock().ancestors(place.parent));
    let is_changed = |node: &mut Inode| node.before_watch == BeforeWatch::Changed;
    changed.retain(|&ino| table.lock().get(ino).is_ok_and(is_changed));
    let Some(&outermost) = changed.last() else {
        return Ok(());
    };
    let _no_moves = recorder.locks.topology.read();
    let path = table.lock().path_of(outermost);
    let rechecked = recorder.store.recheck(path.into_iter().collect(), None);
    rechecked.map_err(|err| recorder.store.failure(err))?;
    for ino in changed {
        _ = (table.lock().get(ino)).map(|node| node.before_watch = BeforeWatch::Rechecked);
    }
    Ok(())
}
