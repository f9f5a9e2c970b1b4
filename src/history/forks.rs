//! Finds the forks that a history knows of.

use super::History;
use crate::error::Result;
use crate::store::{EntryKind, Event, ForkEvent, ForkId, Instant, Seq};
use crate::sys::RelPath;

/// A `ForkEvent`, with its place in history.
#[derive(Debug, Clone)]
pub struct ForkRecord {
    pub id: ForkId,
    pub at: Instant,
    pub event: ForkEvent,
}

impl History {
    /// Oldest first. They outlast the rest of history, since the forks do.
    pub fn forks(&self) -> Result<Vec<ForkRecord>> {
        let entries = self.index.of_kind(EntryKind::Fork, Seq(0))?.into_iter();
        let records = entries.filter_map(|entry| match (entry.instant(), entry.event) {
            (at, Event::Fork(id, event)) => Some(ForkRecord {
                id,
                at,
                event: *event,
            }),
            _ => None,
        });
        Ok(records.collect())
    }

    /// What the directory that was at `dir` just after `seq` is called now, or was when it was deleted.
    /// One that is made again in its place, as by `undo`, counts as the same.
    pub fn last_name_of(&self, dir: &RelPath, mut seq: Seq) -> Result<RelPath> {
        let mut path = dir.clone();
        while seq != Seq::END
            && let Some(last) = self.trail(&path, seq)?.stays.pop()
        {
            (path, seq) = (last.path, last.before);
        }
        Ok(path)
    }
}
