//! The bytes of a file at an instant: saved ranges laid over a later whole version or the live file.
//!
//! Two versions of one file are compared by the records between them, so that the cost follows what
//! was written and not how much history the file has.

use std::ops::Range;

use super::History;
use crate::error::Result;
use crate::store::{Change, Loss, Op, Seq};
use crate::sys::clock::FILE_CLOCK_LAG;
use crate::sys::{Meta, Timestamp};
use crate::tree::{Doubt, Mismatch, Node, OrDoubt, Recipe, RecipeBuilder, joined, mismatch_by};

impl History {
    /// `likely` is where the file may still live.
    pub fn recipe(&self, node: &Node, likely: Option<&Node>) -> OrDoubt<Recipe> {
        let recipe = self.complete(RecipeBuilder::new(node.meta.size), node, likely, usize::MAX)?;
        Ok(recipe.unwrap_or_default())
    }

    /// A recipe whose base is a copy of the file, made after `node.at` and before this snapshot,
    /// while the file may have been written. `ctime` is the file's after the copying.
    pub fn recipe_over_copy(&self, node: &Node, ctime: Option<Timestamp>) -> OrDoubt<Recipe> {
        let (mut draft, mut last, mut failure) =
            (RecipeBuilder::new(node.meta.size), node.meta.ctime, None);
        let mut is_reached = ctime == Some(last);
        self.follow(node, |_, change| {
            let laid = match &change.saved {
                _ if change.meta.ctime != last => Err(Doubt::Unseen),
                Some(saved) => draft.lay(saved, false),
                None => Ok(()),
            };
            (last, failure) = (change.ctime_after, laid.err());
            is_reached |= ctime == Some(last);
            failure.is_none() && !draft.is_complete()
        })?;
        match failure {
            None if is_reached || draft.is_complete() => Ok(draft.finish(None)),
            failure => Err(failure.unwrap_or(Doubt::Changing).into()),
        }
    }

    /// `None` if that would take more than `most_records` later records.
    fn complete(
        &self,
        mut draft: RecipeBuilder,
        node: &Node,
        likely: Option<&Node>,
        most_records: usize,
    ) -> OrDoubt<Option<Recipe>> {
        if draft.is_complete() {
            return Ok(Some(draft.finish(None)));
        }
        self.check_open(node)?;
        let (mut ctime, mut edited, mut laid, mut records) = (node.meta.ctime, false, Ok(()), 0);
        // A saved range only means something against the version that it was cut from. Before any
        // range, a ctime that moved alone does no harm: a link was made or dropped elsewhere.
        let joins = |next: &Meta, ctime: Timestamp, edited: bool| {
            next.ctime == ctime
                || (!edited && (next.size, next.mtime) == (node.meta.size, node.meta.mtime))
        };
        let mut lay = |draft: &mut RecipeBuilder, change: &Change| {
            // The baseline may have been behind. Its version still serves if it is no older than this one.
            let is_on_the_way =
                change.unseen.is_some() && (node.meta.ctime..=ctime).contains(&change.meta.ctime);
            if !joins(&change.meta, ctime, edited) && !is_on_the_way {
                return Err(Doubt::Unseen);
            }
            (ctime, edited) = (change.ctime_after, edited || change.op == Op::Data);
            let saved = change.saved.as_ref();
            saved.map_or(Ok(()), |it| draft.lay(it, change.class.is_regenerable()))
        };
        self.follow(node, |_, change| {
            laid = lay(&mut draft, change);
            records += usize::from(!draft.is_complete());
            laid.is_ok() && !draft.is_complete() && records <= most_records
        })?;
        laid?;
        if records > most_records {
            return Ok(None);
        }
        let mut base = None;
        if !draft.is_complete() {
            let live = base
                .insert(self.home(node, likely)?.ok_or(Doubt::Unseen)?)
                .meta;
            match joins(&live, ctime, edited) {
                true => {}
                false if live.ctime > self.synced => return Err(Doubt::Changing.into()),
                false => {
                    let doubt = self.changed_unseen(&live, node.at, Seq::END)?;
                    // File times lag, so a write from just after this snapshot can seem to be from before it.
                    let may_be_later = live.ctime.plus(FILE_CLOCK_LAG) > self.synced;
                    let otherwise = if may_be_later {
                        Doubt::Changing
                    } else {
                        Doubt::Unseen
                    };
                    return Err(doubt.unwrap_or(otherwise).into());
                }
            }
        }
        let recipe = draft.finish(base);
        // Regenerable bytes expire without their records, and a plan should say so beforehand.
        for blob in recipe.blobs().filter(|blob| blob.may_expire) {
            if !self.blobs.has(&self.index, &blob.piece, blob.loose)? {
                return Err(Doubt::Lost(Loss::Expired).into());
            }
        }
        Ok(Some(recipe))
    }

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
        between.written = joined(ranges);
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
