//! The order of the daemon's locks. A debug build panics when a thread waits for one out of order.

use std::cell::RefCell;
use std::ops::{Deref, DerefMut};
use std::time::Instant;

use parking_lot::{Mutex, MutexGuard, RwLock, RwLockReadGuard, RwLockWriteGuard};

/// A thread may wait for a lock only if it holds none of the same rank or a later one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rank {
    BaselineTurn,
    LastLook,
    Gate,
    Inode,
    Maintenance,
    Archive,
    Topology,
    RestoreGuard,
    Actors,
    InodeTable,
    Handles,
    JournalSync,
    Journal,
}

thread_local!(static HELD: RefCell<Vec<Rank>> = const { RefCell::new(Vec::new()) });

/// Counts a lock as held by this thread, until it is dropped.
#[derive(Debug)]
pub struct Ranking(Rank);

impl Rank {
    /// Call before waiting for the lock.
    #[track_caller]
    pub fn enter(self) -> Ranking {
        if cfg!(debug_build) {
            let latest = HELD.with_borrow(|held| held.iter().copied().max());
            assert!(latest < Some(self), "{self:?} is locked after {latest:?}");
        }
        self.enter_unchecked()
    }

    /// For a lock that the thread does not wait for without end.
    pub fn enter_unchecked(self) -> Ranking {
        if cfg!(debug_build) {
            HELD.with_borrow_mut(|held| held.push(self));
        }
        Ranking(self)
    }
}

impl Drop for Ranking {
    fn drop(&mut self) {
        if cfg!(debug_build) {
            HELD.with_borrow_mut(|held| {
                let at = held.iter().position(|rank| *rank == self.0);
                at.map(|at| held.swap_remove(at))
            });
        }
    }
}

/// A `Mutex` or an `RwLock` with its rank.
#[derive(Debug)]
pub struct Ranked<L: ?Sized> {
    rank: Rank,
    /// For taking it without waiting.
    pub unranked: L,
}

pub struct RankedGuard<G> {
    _ranking: Ranking,
    pub inner: G,
}

impl<L: ?Sized> Ranked<L> {
    pub fn new(rank: Rank, unranked: L) -> Self
    where
        L: Sized,
    {
        Self { rank, unranked }
    }

    #[track_caller]
    fn take<'a, G>(&'a self, take: fn(&'a L) -> G) -> RankedGuard<G> {
        RankedGuard {
            _ranking: self.rank.enter(),
            inner: take(&self.unranked),
        }
    }
}

impl<T: ?Sized> Ranked<Mutex<T>> {
    #[track_caller]
    pub fn lock(&self) -> RankedGuard<MutexGuard<'_, T>> {
        self.take(Mutex::lock)
    }

    pub fn lock_until(&self, deadline: Instant) -> Option<RankedGuard<MutexGuard<'_, T>>> {
        Some(RankedGuard {
            inner: self.unranked.try_lock_until(deadline)?,
            _ranking: self.rank.enter_unchecked(),
        })
    }
}

impl<T> Ranked<RwLock<T>> {
    #[track_caller]
    pub fn read(&self) -> RankedGuard<RwLockReadGuard<'_, T>> {
        self.take(RwLock::read)
    }

    #[track_caller]
    pub fn write(&self) -> RankedGuard<RwLockWriteGuard<'_, T>> {
        self.take(RwLock::write)
    }
}

impl<G: Deref> Deref for RankedGuard<G> {
    type Target = G::Target;

    fn deref(&self) -> &G::Target {
        &self.inner
    }
}

impl<G: DerefMut> DerefMut for RankedGuard<G> {
    fn deref_mut(&mut self) -> &mut G::Target {
        &mut self.inner
    }
}

#[cfg(all(test, debug_build))]
mod tests {
    use super::*;

    #[test]
    #[should_panic(expected = "Inode is locked after Some(Topology)")]
    fn a_lock_that_is_taken_out_of_order_panics() {
        let [inode, topology] =
            [Rank::Inode, Rank::Topology].map(|rank| Ranked::new(rank, Mutex::new(())));
        drop((inode.lock(), topology.lock()));
        let _moving = topology.lock();
        drop(inode.lock());
    }
}
