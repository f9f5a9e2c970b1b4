//! The paths that have records between two positions in history.

use std::collections::BTreeMap;

use crate::error::Result;
use crate::history::History;
use crate::store::baseline::Table;
use crate::store::{Change, Op, Seq, Store};
use crate::sys::RelPath;

/// What the records since the last position say of a path.
#[derive(Debug, Default, Clone, Copy)]
pub struct PathChanges {
    /// A directory came or went there.
    pub is_deep: bool,
    /// The last record left something there, and the item has not gone into history since.
    pub is_guarded: bool,
}

#[derive(Default)]
pub struct ChangedPaths(pub BTreeMap<RelPath, PathChanges>);

impl ChangedPaths {
    fn add(&mut self, change: &Change, table: Option<&Table>) -> Result<()> {
        if !change.concerns_baseline()
            || (matches!(change.op, Op::Blind(_)) && change.unseen.is_none())
        {
            return Ok(());
        }
        let mark = self.0.entry(change.path.clone()).or_default();
        mark.is_deep |= change.meta.is_dir() && change.op.changes_name();
        mark.is_guarded = !change.op.is_departure() && change.unseen.is_none();
        if let Some(table) = table {
            for (path, _) in table.of_inode(change.meta.ino)? {
                self.0.entry(path).or_insert(PathChanges {
                    is_deep: false,
                    is_guarded: true,
                });
            }
        }
        Ok(())
    }

    pub fn between(store: &Store, history: &History, after: Seq, upto: Seq) -> Result<Self> {
        let mut marks = Self::default();
        history.index.scan(after, upto, |entry| {
            entry.change().map_or(Ok(()), |change| {
                // Most records need no look at the items.
                if change.meta.has_other_names() || matches!(change.op, Op::Linked { .. }) {
                    store.with_baseline(|table| marks.add(change, Some(table)))
                } else {
                    marks.add(change, None)
                }
            })
        })?;
        Ok(marks)
    }

    /// Something new is there, of which history will have no record.
    pub fn add_new(&mut self, path: RelPath) {
        self.0.entry(path).or_default().is_deep = true;
    }

    pub fn is_below_deep(&self, path: &RelPath) -> bool {
        path.ancestors()
            .skip(1)
            .any(|above| self.0.get(&above).is_some_and(|mark| mark.is_deep))
    }
}
