//! The locks that a change takes, in this order: the gate, its inodes, the topology.
//! `sys::lock_order` has their place among the other locks.
//!
//! There is one lock for each inode, so that a slow capture holds up only the users of that file.

use std::io;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, RwLock, RwLockReadGuard};

use crate::sys::lock_order::{Rank, Ranked, RankedGuard, Ranking};
use crate::sys::{self, Ino};

#[derive(Debug)]
pub struct Locks {
    /// Read-locked by every change, and write-locked for good when capture ends. It says whether changes are refused.
    pub gate: Ranked<RwLock<bool>>,
    held: Mutex<Vec<Ino>>,
    released: Condvar,
    /// Write-locked while a directory moves.
    pub topology: Ranked<RwLock<()>>,
    pub(super) dir_moves: AtomicU64,
}

/// Proof that the holder may change these inodes.
#[derive(Debug)]
pub struct Locked<'a> {
    locks: &'a Locks,
    inodes: [Ino; 2],
    _ranking: Ranking,
}

impl Locks {
    pub(super) fn new() -> Self {
        Self {
            gate: Ranked::new(Rank::Gate, RwLock::default()),
            held: Mutex::default(),
            released: Condvar::new(),
            topology: Ranked::new(Rank::Topology, RwLock::default()),
            dir_moves: 0.into(),
        }
    }

    /// Waits for the changes in progress. Later ones fail with EROFS, or pass again.
    pub fn set_read_only(&self, is_read_only: bool) {
        *self.gate.write() = is_read_only;
    }

    /// Waits for the changes in progress. Later ones wait for ever, so the process must end.
    pub fn close_gate(&self) {
        std::mem::forget(self.gate.write().inner);
    }

    pub(super) fn pass_gate(&self) -> io::Result<RankedGuard<RwLockReadGuard<'_, bool>>> {
        Some(self.gate.read())
            .filter(|is_read_only| !**is_read_only)
            .ok_or_else(|| sys::errno(sys::EROFS))
    }

    pub fn lock(&self, ino: Ino) -> Locked<'_> {
        self.lock_both(ino, ino)
    }

    /// Takes both at once, so no order is needed to avoid a deadlock.
    pub fn lock_both(&self, first: Ino, second: Ino) -> Locked<'_> {
        let (inodes, _ranking) = ([first, second], Rank::Inode.enter());
        let mut held = self.held.lock();
        self.released.wait_while(&mut held, |held| {
            held.iter().any(|ino| inodes.contains(ino))
        });
        held.extend(inodes);
        Locked {
            locks: self,
            inodes,
            _ranking,
        }
    }

    /// For a caller that holds other locks already, and so may not wait for ever.
    pub fn lock_within(&self, ino: Ino, patience: Duration) -> Option<Locked<'_>> {
        let mut held = self.held.lock();
        self.released
            .wait_while_for(&mut held, |held| held.contains(&ino), patience);
        (!held.contains(&ino)).then(|| {
            held.push(ino);
            Locked {
                locks: self,
                inodes: [ino; 2],
                _ranking: Rank::Inode.enter_unchecked(),
            }
        })
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        self.locks
            .held
            .lock()
            .retain(|ino| !self.inodes.contains(ino));
        self.locks.released.notify_all();
    }
}
