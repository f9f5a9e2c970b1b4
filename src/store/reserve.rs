//! Room that is set aside, so that commands which read or free still work with no free block.

use std::fs::File;

use super::{Layout, Store};
use crate::sys::{self, Alter};

const FILE: &str = "reserve";
/// It is spent a part at a time, because whatever filled the disk may take what is left over.
const SLICE: u64 = 128 << 10;
const USUAL_BYTES: u64 = 1 << 20;
/// With less free space than `TIGHT`, it has room to index some segments of the journal.
const MOST_BYTES: u64 = 128 << 20;
const TIGHT: u64 = 8 << 30;

fn len(layout: &Layout) -> u64 {
    layout.file(FILE).metadata().map_or(0, |meta| meta.len())
}

/// Spends the reserve for one piece of work: twice as much each time that it was not enough.
pub struct Spender<'a> {
    layout: &'a Layout,
    keep: u64,
    pub spent: u64,
}

impl<'a> Spender<'a> {
    pub fn of_all(layout: &'a Layout) -> Self {
        Self {
            layout,
            keep: 0,
            spent: 0,
        }
    }

    /// Leaves what the records of some deletions need, and the commands that free.
    pub fn of_most(layout: &'a Layout) -> Self {
        Self {
            keep: USUAL_BYTES / 2,
            ..Self::of_all(layout)
        }
    }

    /// Tries `work` again for as long as the disk `is_full` and there is some left to spend.
    pub fn retry<T, E>(
        &mut self,
        is_full: fn(&E) -> bool,
        mut work: impl FnMut() -> Result<T, E>,
    ) -> Result<T, E> {
        loop {
            match work() {
                Err(err) if is_full(&err) && self.spend() => {}
                done => return done,
            }
        }
    }

    /// Returns whether there was any.
    pub fn spend(&mut self) -> bool {
        let had = len(self.layout);
        let part = had.saturating_sub(self.keep).min(self.spent.max(SLICE));
        self.spent += part;
        let file = File::options().write(true).open(self.layout.file(FILE));
        part > 0 && file.and_then(|file| file.set_len(had - part)).is_ok()
    }
}

impl Store {
    /// What the disk has free, and what the reserve lacks.
    pub(super) fn free_and_owed(&self) -> (u64, u64) {
        let Ok(space) = sys::space(&self.held.dir) else {
            return (0, 0);
        };
        let has = len(&self.layout);
        let wanted = if space.free + has < TIGHT {
            let most = (space.total / 40).clamp(4 * USUAL_BYTES, MOST_BYTES);
            // Forks come in numbers, and most never have much to index.
            let own = || self.layout.disk_use().saturating_sub(has).max(USUAL_BYTES);
            self.layout.forked().map_or(most, |_| most.min(own()))
        } else {
            USUAL_BYTES
        };
        let owed = wanted.min(self.limits().quota / 16).saturating_sub(has);
        (space.free, owed)
    }

    pub(super) fn refill_reserve(&self) {
        let (free, owed) = self.free_and_owed();
        let grow = Alter::Allocate {
            offset: len(&self.layout),
            len: owed.min(free),
            mode: 0,
        };
        if owed.min(free) > 0 {
            let file = self.layout.open_to_append(FILE);
            _ = file.and_then(|file| grow.apply(&file));
        }
    }
}
