//! What history knows from the baseline, and what the baseline needs to know from history.

use std::ops::ControlFlow;

use super::{History, Node};
use crate::error::Result;
use crate::store::baseline::Item;
use crate::store::baseline::Table;
use crate::store::baseline::is_intact;
use crate::store::{Change, Op, Seq};
use crate::sys::Meta;
use crate::tree::Stay;

impl History {
    /// From here on, what changed without passing the mount is in doubt, whatever the baseline had of it.
    pub fn hiding_unseen(mut self) -> Self {
        self.index.hides_unseen = true;
        (self.trails, self.blind, self.undone) = Default::default();
        self
    }

    /// Whether a recheck between two positions has compared a directory's names with the baseline
    /// as it was at `after` or before. All that came or went in between then has its records.
    pub(super) fn was_rechecked(&self, dir: &Meta, after: Seq, before: Seq) -> Result<bool> {
        let mut was_rechecked = false;
        self.index.of_inode(dir.ino, after, |entry| {
            was_rechecked = entry.seq < before
                && entry.change().is_some_and(|change| {
                    change.op != Op::Born
                        && change.meta.same_inode(dir)
                        && change.unseen.is_some_and(|since| since <= after)
                });
            Ok(if was_rechecked || entry.seq >= before {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            })
        })?;
        Ok(was_rechecked)
    }

    /// The same for a directory that another has replaced unseen.
    pub(super) fn was_successor_rechecked(&self, stay: &Stay, after: Seq) -> Result<bool> {
        self.has_comparison(stay, after, Seq::END, |change| {
            change.unseen.is_some_and(|since| since <= after)
        })
    }

    /// Whether a recheck has compared the directory at a stay's path, whichever inode that was by then,
    /// and left a record that `counts`.
    fn has_comparison(
        &self,
        stay: &Stay,
        mut after: Seq,
        before: Seq,
        counts: impl Fn(&Change) -> bool,
    ) -> Result<bool> {
        let Some(id) = stay.id else { return Ok(false) };
        while let Some(entry) = self
            .index
            .first_at_path(id, after, before.min(stay.before))?
        {
            if entry
                .change()
                .is_some_and(|change| change.op == Op::Attr && counts(change))
            {
                return Ok(true);
            }
            after = entry.seq;
        }
        Ok(false)
    }

    /// Whether a recheck after `dir.at` and before `before` has accounted for the directory's `mtime`.
    pub(super) fn accounts_for_mtime(
        &self,
        dir: &Node,
        mtime: crate::sys::Timestamp,
        before: Seq,
    ) -> Result<bool> {
        let covers = |change: &Change| {
            change.unseen.is_some() && change.meta.ctime < mtime && mtime <= change.ctime_after
        };
        for stay in &self.trail_of(dir)?.stays {
            if self.has_comparison(stay, stay.after, before, covers)? {
                return Ok(true);
            }
        }
        let mut accounts = false;
        self.index.of_inode(dir.meta.ino, dir.at.seq, |entry| {
            accounts |= entry.seq < before && entry.change().is_some_and(covers);
            Ok(if accounts || entry.seq >= before {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            })
        })?;
        Ok(accounts)
    }

    /// The paths whose copies in the baseline are damaged, of all or of a sample.
    pub fn damaged_copies(&self, is_full: bool) -> Result<Vec<crate::sys::RelPath>> {
        const SAMPLE: (u32, u64) = (200, 256 << 20);
        let Some(table) = Table::snapshot(&self.layout)? else {
            return Ok(Vec::new());
        };
        // A newer index than this snapshot's, which lacks the blobs of the latest items.
        let (newer, mut damaged, mut bytes) =
            (Self::open(&self.layout, None, self.synced)?, Vec::new(), 0);
        let mut check = |path, item: Item| {
            bytes += item.meta.size;
            if (is_full || bytes <= SAMPLE.1)
                && !newer
                    .blobs
                    .with_reader(|reader| Ok(is_intact(&item, &newer.index, reader)))?
            {
                damaged.push(path);
            }
            Ok(true)
        };
        if is_full {
            table.scan(check)?;
        } else {
            table
                .sample(SAMPLE.0)?
                .into_iter()
                .try_for_each(|(path, row)| check(path, row.item).map(drop))?;
        }
        Ok(damaged)
    }
}
