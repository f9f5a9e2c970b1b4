//! One lock for each inode, so that a slow capture holds up nobody but users of that file.

use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::sys::Ino;

#[derive(Debug, Default)]
pub struct InodeLocks {
    held: Mutex<Vec<Ino>>,
    released: Condvar,
}

/// Proof that the holder may change these inodes.
#[derive(Debug)]
pub struct Locked<'a> {
    locks: &'a InodeLocks,
    inodes: [Ino; 2],
}

impl InodeLocks {
    pub fn lock(&self, ino: Ino) -> Locked<'_> {
        self.lock_both(ino, ino)
    }

    /// Takes both at once, so no order is needed to avoid a deadlock.
    pub fn lock_both(&self, first: Ino, second: Ino) -> Locked<'_> {
        let inodes = [first, second];
        let mut held = self.held.lock();
        self.released.wait_while(&mut held, |held| held.iter().any(|ino| inodes.contains(ino)));
        held.extend(inodes);
        Locked { locks: self, inodes }
    }

    /// For a caller that holds other locks already, and so may not wait for ever.
    pub fn lock_within(&self, ino: Ino, patience: Duration) -> Option<Locked<'_>> {
        let mut held = self.held.lock();
        self.released.wait_while_for(&mut held, |held| held.contains(&ino), patience);
        (!held.contains(&ino)).then(|| {
            held.push(ino);
            Locked { locks: self, inodes: [ino; 2] }
        })
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        self.locks.held.lock().retain(|ino| !self.inodes.contains(ino));
        self.locks.released.notify_all();
    }
}
