//! Keeps a restore from destroying a change that it has not seen.
//!
//! A restore plans on a snapshot of history. From that snapshot on, every inode that somebody else
//! changes is noted here under the inode's lock, and the restore's own changes to it are refused.
//! The other writer never waits: the kernel holds the file's lock for it, and the restore would
//! need that lock to go on.
//!
//! A patch is several writes. So that no other write can fall between them, the restore stages
//! them, and its one `ftruncate` makes them all while the kernel holds that same lock.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use parking_lot::Mutex;
use rustc_hash::FxHashSet;

use super::actors::Attribution;
use super::inodes::Inodes;
use super::patch::Edit;
use crate::sys::lock_order::{Rank, Ranked};
use crate::sys::{self, Alter, Ino};

/// The error that a restore gets for an inode that has changed since its snapshot.
pub const OUTDATED: i32 = sys::ECANCELED;

pub struct RestoreGuard {
    is_on: AtomicBool,
    state: Ranked<Mutex<GuardState>>,
}

#[derive(Debug, Default)]
struct GuardState {
    /// Until the restore takes a snapshot from this worker, any inode may have changed.
    has_snapshot: bool,
    newer: FxHashSet<Ino>,
    moved_dirs: FxHashSet<Ino>,
    /// The file that the restore has changed the contents of last. Its attributes come next.
    patched: Option<Ino>,
    staged: Option<(Ino, Vec<Edit>)>,
    /// A file whose patch is too large to stage, so that others may not write to it.
    reserved: Option<Ino>,
}

impl RestoreGuard {
    pub(super) fn new() -> Self {
        Self {
            is_on: false.into(),
            state: Ranked::new(Rank::RestoreGuard, Mutex::default()),
        }
    }

    pub fn switch(&self, is_on: bool) {
        *self.state.lock() = GuardState::default();
        self.is_on.store(is_on, SeqCst);
    }

    /// Call before the restore's snapshot is brought up to date. Whatever was noted until now is in the journal.
    pub fn forget_newer(&self) {
        *self.state.lock() = GuardState {
            has_snapshot: true,
            ..GuardState::default()
        };
    }

    pub fn stage(&self, ino: Ino, edits: Option<Vec<Edit>>) {
        let mut state = self.state.lock();
        state.reserved = edits.is_none().then_some(ino);
        state.staged = edits.map(|edits| (ino, edits));
    }

    pub(super) fn take_staged(&self, who: &Attribution, ino: Ino) -> Vec<Edit> {
        let take = || self.state.lock().staged.take_if(|(it, _)| *it == ino);
        let staged = who.is_rewind.then(take);
        staged.flatten().map_or(Vec::new(), |(_, edits)| edits)
    }

    /// Call after the change's record is in the journal, and before the inode's lock is let go.
    pub(super) fn note(&self, who: &Attribution, ino: Ino) {
        if !who.is_rewind {
            self.note_unseen(ino);
        }
    }

    pub fn note_unseen(&self, ino: Ino) {
        if self.is_on.load(SeqCst) {
            self.state.lock().newer.insert(ino);
        }
    }

    pub(super) fn note_moved_dir(&self, who: &Attribution, ino: Ino) {
        if self.is_on.load(SeqCst) && !who.is_rewind {
            self.state.lock().moved_dirs.insert(ino);
        }
    }

    /// A new inode may have the number of one that is gone.
    pub(super) fn note_birth(&self, who: &Attribution, ino: Ino) {
        if who.is_rewind {
            self.state.lock().newer.remove(&ino);
        }
        self.note(who, ino);
    }

    /// Fails if `who` is a restore and may not change or remove `ino`. The caller holds the inode's lock.
    pub(super) fn check_seen(
        &self,
        inodes: &dyn Inodes,
        who: &Attribution,
        ino: Ino,
    ) -> io::Result<()> {
        if !who.is_rewind || !self.is_on.load(SeqCst) {
            return Ok(());
        }
        let mut state = self.state.lock();
        state.reserved.take_if(|reserved| *reserved != ino);
        // In a directory that somebody has moved, a path leads to another file than was planned.
        let has_moved = !state.moved_dirs.is_empty()
            && (inodes.table().lock().ancestors(ino).iter())
                .any(|dir| state.moved_dirs.contains(dir));
        if !state.has_snapshot || state.newer.contains(&ino) || has_moved {
            Err(sys::errno(OUTDATED))
        } else {
            Ok(())
        }
    }

    /// The same for a change to an inode, by anybody. Returns false if it is to be left out.
    pub(super) fn check_seen_for(
        &self,
        inodes: &dyn Inodes,
        who: &Attribution,
        ino: Ino,
        change: &Alter<'_>,
        is_writeback: bool,
    ) -> io::Result<bool> {
        if !self.is_on.load(SeqCst) {
            return Ok(true);
        }
        let is_data = change.destroys().is_some();
        if !who.is_rewind && is_data && !is_writeback && self.state.lock().reserved == Some(ino) {
            return Err(sys::errno(sys::EBUSY));
        }
        let seen = self.check_seen(inodes, who, ino);
        let mut state = self.state.lock();
        match seen {
            // Somebody has written on top of the patch. The file still gets its mode, but keeps their time.
            Err(_) if !is_data && state.patched == Some(ino) => {
                Ok(!matches!(change, Alter::Times { .. }))
            }
            Err(err) => Err(err),
            Ok(()) => {
                state.patched = (who.is_rewind && is_data).then_some(ino).or(state.patched);
                Ok(true)
            }
        }
    }
}
