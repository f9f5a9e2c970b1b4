//! Compares two versions of one file by the records between them, so that the cost follows what
//! was written and not how much history the file has.

use std::ops::Range;

use super::History;
use crate::error::Result;
use crate::store::Op;
use crate::tree::{Mismatch, Node, OrDoubt, RecipeBuilder, join, mismatch_by};

/// Telling whether a write put the same bytes back means finding the bytes that it left, which
/// takes every later record of the file. Beyond this many, the write counts as a change.
const MOST_LATER_RECORDS: usize = 64;

/// What the records between two versions of one file say.
#[derive(Default)]
struct Between {
    /// The only parts that can differ, in order.
    written: Vec<Range<u64>>,
    /// How many records there are.
    records: usize,
    may_change_xattrs: bool,
}

impl History {
    /// Whether a record shows that the contents of the node's inode have changed since.
    pub fn is_written_since(&self, node: &Node) -> Result<bool> {
        let mut is_written = false;
        self.follow(node, |_, change| {
            is_written = change.op == Op::Data;
            !is_written
        })?;
        Ok(is_written)
    }

    /// `None` unless the two are one file, all of whose changes between them were seen.
    fn between(&self, one: &Node, other: &Node) -> Result<Option<Between>> {
        if !one.meta.is_file() || !one.meta.same_inode(&other.meta) {
            return Ok(None);
        }
        let [early, late] = Node::in_order(one, other);
        let (mut ctime, mut is_whole, mut ranges) = (early.meta.ctime, true, Vec::new());
        let mut between = Between::default();
        let mut shortest = early.meta.size.min(late.meta.size);
        self.follow(early, |seq, change| {
            if seq > late.at.seq {
                return false;
            }
            is_whole &= change.meta.ctime == ctime && !change.is_death();
            (ctime, shortest) = (change.ctime_after, shortest.min(change.meta.size));
            let saved = change.saved.as_ref().filter(|_| change.op == Op::Data);
            ranges.extend(saved.map(|saved| saved.range.clone()));
            between.records += 1;
            between.may_change_xattrs |= change.xattrs.is_some();
            true
        })?;
        // Appends save nothing.
        ranges.push(shortest..u64::MAX);
        ranges.sort_by_key(|range| range.start);
        ranges
            .into_iter()
            .for_each(|range| join(&mut between.written, range));
        Ok((is_whole && ctime == late.meta.ctime).then_some(between))
    }

    /// `Tree::mismatch` for two nodes of this history.
    pub fn mismatch(&self, before: &Node, after: &Node) -> OrDoubt<Option<Mismatch>> {
        let (old, new) = (&before.meta, &after.meta);
        if old.same_inode(new)
            && (old.ctime, before.next_record()) == (new.ctime, after.next_record())
        {
            return Ok(None);
        }
        let between = (old.size == new.size).then(|| self.between(before, after));
        let between = between.transpose()?.flatten();
        let same_bytes = || self.keeps_bytes_given(before, after, between.as_ref());
        let extras = || match &between {
            Some(between) if !between.may_change_xattrs => Ok(Default::default()),
            _ => Ok([self.extras_of(before)?, self.extras_of(after)?]),
        };
        mismatch_by([before, after], same_bytes, extras)
    }

    /// Whether `after` has all the bytes of `before`, in the same places. It may be longer.
    pub fn keeps_bytes(&self, before: &Node, after: &Node) -> OrDoubt<bool> {
        self.keeps_bytes_given(before, after, self.between(before, after)?.as_ref())
    }

    fn keeps_bytes_given(
        &self,
        before: &Node,
        after: &Node,
        between: Option<&Between>,
    ) -> OrDoubt<bool> {
        let size = before.meta.size;
        let recipe = |node: &Node| match between {
            Some(between) => {
                let written = between.written.iter();
                let inside = Vec::from_iter(written.map(|it| it.start..it.end.min(size)));
                let draft = RecipeBuilder::of_ranges(node.meta.size, &inside);
                self.complete(draft, node, None, between.records + MOST_LATER_RECORDS)
            }
            None => self.recipe(node, None).map(Some),
        };
        let Some(new) = recipe(after)? else {
            return Ok(false);
        };
        let Some(old) = recipe(before)? else {
            return Ok(false);
        };
        self.contents(&old).is_start_of(&mut self.contents(&new))
    }
}
