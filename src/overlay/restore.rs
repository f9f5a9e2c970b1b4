//! Keeps a restore from destroying a change that it has not seen.
//!
//! A restore plans on a snapshot of history. From that snapshot on, every inode that somebody else
//! changes is noted here under the inode's lock, and the restore's own changes to it are refused.
//! The other writer never waits: the kernel holds the file's lock for it, and the restore would
//! need that lock to go on.
//!
//! A patch is several writes. So that no other write can fall between them, the restore stages
//! them, and its one `ftruncate` makes them all while the kernel holds that same lock.

use std::ffi::{OsStr, OsString};
use std::io;
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::Mutex;
use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};

use super::actors::Attribution;
use super::{Overlay, Stale};
use crate::sys::xattr::{self, Xattrs};
use crate::sys::{self, Access, Alter, BLOCK, Dir, Ino};

/// The error that a restore gets for an inode that has changed since its snapshot.
pub const OUTDATED: i32 = libc::ECANCELED;

/// One part of a patch.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Edit {
    Write {
        offset: u64,
        #[serde(with = "serde_bytes")]
        bytes: Vec<u8>,
    },
    Hole(Range<u64>),
}

impl Edit {
    /// Makes the edit in a file of `size` bytes. Where the disk has no holes, it writes zeros.
    pub fn apply(
        &self,
        size: u64,
        mut alter: impl FnMut(Alter<'_>) -> io::Result<u64>,
    ) -> io::Result<()> {
        let hole = match self {
            Self::Write { offset, bytes } => return write_all(*offset, bytes, alter),
            Self::Hole(hole) if hole.is_empty() => return Ok(()),
            Self::Hole(hole) => hole,
        };
        let end = if hole.end == size {
            size.next_multiple_of(BLOCK)
        } else {
            hole.end
        };
        match alter(Alter::punch(hole.start..end)) {
            Err(err) if err.raw_os_error() == Some(libc::EOPNOTSUPP) => {
                let zeros = vec![0; 1 << 20];
                let part = |at: u64| &zeros[..zeros.len().min((hole.end - at) as usize)];
                hole.clone()
                    .step_by(zeros.len())
                    .try_for_each(|at| write_all(at, part(at), &mut alter))
            }
            punched => punched.map(drop),
        }
    }
}

pub fn write_all(
    mut offset: u64,
    mut data: &[u8],
    mut alter: impl FnMut(Alter<'_>) -> io::Result<u64>,
) -> io::Result<()> {
    while !data.is_empty() {
        let written = Some(alter(Alter::Write { offset, data })?)
            .filter(|&len| len > 0)
            .ok_or_else(|| sys::errno(libc::ENOSPC))?;
        (offset, data) = (offset + written, &data[written as usize..]);
    }
    Ok(())
}

#[derive(Debug, Default)]
pub struct RestoreGuard {
    is_on: AtomicBool,
    state: Mutex<GuardState>,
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
        (state.reserved, state.staged) = (
            edits.is_none().then_some(ino),
            edits.map(|edits| (ino, edits)),
        );
    }

    pub(super) fn take_staged(&self, who: &Attribution, ino: Ino) -> Vec<Edit> {
        let staged = who.is_rewind.then(|| {
            self.state
                .lock()
                .staged
                .take_if(|(staged, _)| *staged == ino)
        });
        staged.flatten().map_or(Vec::new(), |(_, edits)| edits)
    }

    /// Call after the change's record is in the journal, and before the inode's lock is let go.
    pub(super) fn note(&self, who: Option<&Attribution>, ino: Ino) {
        if self.is_on.load(SeqCst) && !who.is_some_and(|who| who.is_rewind) {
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
        self.note(Some(who), ino);
    }
}

impl Overlay {
    pub fn names_in(&self, dir: Ino) -> io::Result<Vec<OsString>> {
        Dir::of(&self.dir(dir)?).list()
    }

    pub fn xattrs(&self, ino: Ino) -> io::Result<Xattrs> {
        xattr::all(self.handle(ino, Access::Path)?.as_fd())
    }

    /// Call after the daemon has changed a name by itself, which the kernel knows nothing of.
    pub fn note_own_change(&self, dir: Ino, name: &OsStr) {
        self.beneath.invalidate(Stale::Entry(dir, name.to_owned()));
        self.beneath.invalidate(Stale::Inode(dir));
    }

    /// Returns once the kernel has been told of such changes. No request handler may call it.
    pub fn await_invalidations(&self) {
        let (barrier, passed) = crossbeam_channel::bounded(0);
        self.beneath.invalidate(Stale::Barrier(barrier));
        _ = passed.recv_timeout(Duration::from_secs(10));
    }

    /// Fails if `who` is a restore and may not change or remove `ino`. The caller holds the inode's lock.
    pub(super) fn check_seen(&self, who: &Attribution, ino: Ino) -> io::Result<()> {
        if !who.is_rewind || !self.restore.is_on.load(SeqCst) {
            return Ok(());
        }
        let mut state = self.restore.state.lock();
        state.reserved.take_if(|reserved| *reserved != ino);
        // In a directory that somebody has moved, a path leads to another file than was planned.
        let has_moved = !state.moved_dirs.is_empty()
            && self
                .inodes
                .lock()
                .ancestors(ino)
                .any(|dir| state.moved_dirs.contains(&dir));
        if !state.has_snapshot || state.newer.contains(&ino) || has_moved {
            Err(sys::errno(OUTDATED))
        } else {
            Ok(())
        }
    }

    /// The same for a change to an inode, by anybody. Returns false if it is to be left out.
    pub(super) fn check_seen_for(
        &self,
        who: &Attribution,
        ino: Ino,
        change: &Alter<'_>,
        is_writeback: bool,
    ) -> io::Result<bool> {
        if !self.restore.is_on.load(SeqCst) {
            return Ok(true);
        }
        let is_data = change.destroys().is_some();
        if !who.is_rewind
            && is_data
            && !is_writeback
            && self.restore.state.lock().reserved == Some(ino)
        {
            return Err(sys::errno(libc::EBUSY));
        }
        let seen = self.check_seen(who, ino);
        let mut state = self.restore.state.lock();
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
