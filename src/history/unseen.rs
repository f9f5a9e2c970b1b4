//! What history knows from the baseline, and what the baseline needs to know from history.

use super::History;
use crate::error::Result;
use crate::store::baseline::{Item, Table, is_intact};
use crate::store::{BlobReader, Change, Entry, Instant, Op, Seq};
use crate::sys::{Meta, RelPath, Timestamp};
use crate::tree::{Node, Stay};

impl History {
    /// From here on, what changed without passing the mount is in doubt, whatever the baseline had of it.
    pub fn hiding_unseen(mut self) -> Self {
        self.index.hides_unseen = true;
        (self.trails, self.blind, self.undone) = Default::default();
        self
    }

    /// Whether `found` has the baseline's copy of an inode from before a captured change that `counts`,
    /// up to `at`. What that change left was then destroyed unseen, and nothing has it.
    pub(super) fn is_outdated(
        &self,
        found: &Change,
        at: Instant,
        counts: impl Fn(&Change) -> bool,
    ) -> Result<bool> {
        let Some(followed) = found
            .unseen
            .filter(|&seq| seq < at.seq && found.op != Op::Born)
        else {
            return Ok(false);
        };
        let (copy, mut is_past_copy) = (&found.meta, false);
        let verdict = self
            .index
            .find_change(copy.ino, followed, |entry, change| {
                if entry.seq > at.seq {
                    return Some(false);
                }
                (change.unseen.is_none() && change.meta.same_inode(copy)).then_some(())?;
                // The first holds even if the clock has been set back.
                is_past_copy |= change.meta.ctime == copy.ctime || change.ctime_after > copy.ctime;
                let is_other = is_past_copy && change.ctime_after != copy.ctime;
                ((is_other || change.op.is_departure()) && counts(change)).then_some(true)
            })?;
        Ok(verdict == Some(true))
    }

    /// If all that is known of `node` is such a copy, the position at which that was still right.
    pub fn outdated_since(&self, node: &Node) -> Result<Option<Seq>> {
        let first = node.later.first.as_deref().and_then(Entry::change);
        let Some(found) = first.filter(|it| !node.is_dir() || it.op == Op::Removed) else {
            return Ok(None);
        };
        let counts = |change: &Change| {
            change.alters() || (change.op.is_departure() && change.path == found.path)
        };
        let is_outdated = self.is_outdated(found, node.at, counts)?;
        Ok(found.unseen.filter(|_| is_outdated))
    }

    /// Whether a recheck has compared a directory's names with the baseline as it was at `after` or
    /// before. All that came or went in between then has its records.
    pub(super) fn was_rechecked(&self, dir: &Meta, after: Seq) -> Result<bool> {
        self.index
            .has_change(dir.ino, (after, Seq::END), |_, change| {
                change.op != Op::Born
                    && change.meta.same_inode(dir)
                    && change.unseen.is_some_and(|since| since <= after)
            })
    }

    /// The same for a directory that another has replaced unseen.
    pub(super) fn was_successor_rechecked(&self, stay: &Stay, after: Seq) -> Result<bool> {
        let counts = |_, change: &Change| {
            Ok(change.op == Op::Attr && change.unseen.is_some_and(|since| since <= after))
        };
        let found = self.index.find_at(stay.id, (after, stay.before), counts)?;
        Ok(found.is_some())
    }

    /// Whether a recheck after `dir.at` and before `before` has accounted for the directory's `mtime`,
    /// whichever inode was at its path by then.
    pub(super) fn accounts_for_mtime(
        &self,
        dir: &Node,
        mtime: Timestamp,
        before: Seq,
    ) -> Result<bool> {
        let covers = |change: &Change| {
            change.unseen.is_some() && change.meta.ctime < mtime && mtime <= change.ctime_after
        };
        for stay in &self.trail_of(dir)?.stays {
            let counts = |_, change: &Change| Ok(change.op == Op::Attr && covers(change));
            let during = (stay.after, before.min(stay.before));
            if self.index.find_at(stay.id, during, counts)?.is_some() {
                return Ok(true);
            }
        }
        (self.index).has_change(dir.meta.ino, (dir.at.seq, before), |_, it| covers(it))
    }

    /// The paths whose copies in the baseline are damaged, of all or of a sample.
    pub fn damaged_copies(&self, is_full: bool) -> Result<Vec<RelPath>> {
        const SAMPLE: (u32, u64) = (200, 256 << 20);
        let Some(table) = Table::snapshot(&self.layout)? else {
            return Ok(Vec::new());
        };
        // A newer index than this snapshot's, which lacks the blobs of the latest items.
        let (newer, mut damaged, mut bytes) =
            (Self::open(&self.layout, None, self.synced)?, Vec::new(), 0);
        let mut check = |path, item: Item| {
            bytes += item.meta.size;
            let check =
                |reader: &mut BlobReader| Ok(is_intact(&table, &item, &newer.index, reader));
            if (is_full || bytes <= SAMPLE.1) && !newer.blobs.with_reader(check)? {
                damaged.push(path);
            }
            Ok(true)
        };
        if is_full {
            table.scan(check)?;
        } else {
            for (path, row) in table.sample(SAMPLE.0)? {
                check(path, row.item)?;
            }
        }
        Ok(damaged)
    }
}
