//! The times in which changes are not saved: while a process is beneath the mount, and while a
//! home's store cannot take the owner's changes.

use std::collections::HashSet;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use parking_lot::Mutex;

use crate::recorder::place::Place;
use crate::store::{Blind, Change, Event, Gap, GapCause, Store};
use crate::sys::clock::FILE_CLOCK_LAG;
use crate::sys::{self, RelPath, Timestamp};

/// Beyond this many paths, only the gap says that they passed unsaved.
const MOST_MARKED: usize = 100_000;

pub struct OpenGaps {
    store: Arc<Store>,
    /// The end of time if no process can reach the bare directory.
    exposed_since: AtomicI64,
    /// The time in which changes have passed unsaved, and the paths that have been marked in it.
    unsaved: Mutex<(Option<Gap>, HashSet<RelPath>)>,
}

impl OpenGaps {
    pub(super) fn new(store: Arc<Store>) -> Self {
        Self {
            store,
            exposed_since: Timestamp::MAX.0.into(),
            unsaved: Mutex::default(),
        }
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
    pub fn was_exposed_at(&self, ctime: Timestamp) -> bool {
        ctime.0 > self.exposed_since.load(Relaxed)
    }

    /// Lets a change at `place` go without capture, unless that is in a repository.
    pub fn pass_unsaved(&self, place: &mut Place<'_>) -> io::Result<()> {
        if place.is_in_repository {
            return Err(sys::errno(sys::ENOSPC));
        }
        let (_, marked) = &mut *self.unsaved.lock();
        if marked.len() < MOST_MARKED && marked.insert(place.path.clone()) {
            let blind = Change::blind(Blind::Beneath, place.path.clone());
            _ = self.store.note(&[blind.into()]);
        }
        place.treatment = None;
        Ok(())
    }

    /// Call when such a change, which began at `from`, has been made.
    pub fn passed_unsaved(&self, from: Timestamp) {
        let (to, cause) = (Timestamp::now(), GapCause::Full);
        self.unsaved
            .lock()
            .0
            .get_or_insert(Gap { from, to, cause })
            .to = to;
        self.store.report_trouble(
            "the disk was full or the store was failing, so a change outside any repository passed unsaved"
                .into(),
        );
    }

    /// Writes the gap of the changes that have passed unsaved. Call it before history is read.
    pub fn record_unsaved(&self) {
        let (gap, marked) = &mut *self.unsaved.lock();
        if gap.is_some_and(|gap| self.store.note(&[Event::Gap(gap)]).is_ok()) {
            (*gap, *marked) = Default::default();
        }
    }
}
