//! The bytes of a file at an instant: saved ranges laid over a later whole version or the live file.

use std::ops::{ControlFlow, Range};

use super::History;
use crate::store::{Change, Loss, Op, Seq};
use crate::sys::{Meta, Timestamp};
use crate::tree::{Doubt, Node, OrDoubt, Recipe, RecipeBuilder};

impl History {
    /// `likely` is where the file may still live.
    pub fn recipe(&self, node: &Node, likely: Option<&Node>) -> OrDoubt<Recipe> {
        Ok(self
            .complete(RecipeBuilder::new(node.meta.size), node, likely, usize::MAX)?
            .unwrap_or_default())
    }

    /// A recipe for some ranges only. `None` if that would take more than `most_records` later records.
    pub(super) fn recipe_of(
        &self,
        node: &Node,
        ranges: &[Range<u64>],
        most_records: usize,
    ) -> OrDoubt<Option<Recipe>> {
        self.complete(
            RecipeBuilder::of_ranges(node.meta.size, ranges),
            node,
            None,
            most_records,
        )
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
            if failure.is_some() || draft.is_complete() {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        })?;
        match failure {
            None if is_reached || draft.is_complete() => Ok(draft.finish(None)),
            failure => Err(failure.unwrap_or(Doubt::Changing).into()),
        }
    }

    fn complete(
        &self,
        mut draft: RecipeBuilder,
        node: &Node,
        likely: Option<&Node>,
        most_records: usize,
    ) -> OrDoubt<Option<Recipe>> {
        if !draft.is_complete() {
            self.check_open(node)?;
        }
        let (mut ctime, mut edited, mut failure) = (node.meta.ctime, false, None);
        // A saved range only means something against the version that it was cut from. Before any
        // range, a ctime that moved alone does no harm: a link was made or dropped elsewhere.
        let joins = |next: &Meta, ctime: Timestamp, edited: bool| {
            next.ctime == ctime
                || (!edited && (next.size, next.mtime) == (node.meta.size, node.meta.mtime))
        };
        let is_empty = draft.is_complete();
        let mut lay = |change: &Change| {
            // The baseline may have been behind. Its version still serves if it is no older than this one.
            let is_on_the_way =
                change.unseen.is_some() && (node.meta.ctime..=ctime).contains(&change.meta.ctime);
            if !joins(&change.meta, ctime, edited) && !is_on_the_way {
                return Err(Doubt::Unseen);
            }
            (ctime, edited) = (change.ctime_after, edited || change.op == Op::Data);
            change
                .saved
                .as_ref()
                .map(|saved| draft.lay(saved, change.class.is_regenerable()))
                .transpose()?;
            Ok(draft.is_complete())
        };
        let mut records = 0;
        if !is_empty {
            self.follow(node, |_, change| match lay(change) {
                Ok(false) => {
                    records += 1;
                    if records > most_records {
                        ControlFlow::Break(())
                    } else {
                        ControlFlow::Continue(())
                    }
                }
                done => {
                    failure = done.err();
                    ControlFlow::Break(())
                }
            })?;
        }
        if let Some(doubt) = failure {
            return Err(doubt.into());
        }
        if records > most_records {
            return Ok(None);
        }
        let base = if draft.is_complete() {
            None
        } else {
            Some(self.home(node, likely)?.ok_or(Doubt::Unseen)?)
        };
        if let Some(base) = base
            .as_ref()
            .filter(|base| !joins(&base.meta, ctime, edited))
        {
            return Err(if base.meta.ctime > self.synced {
                Doubt::Changing
            } else {
                self.changed_unseen(&base.meta, node.at, Seq::END)?
                    .unwrap_or(Doubt::Unseen)
            }
            .into());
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
}
