//! The bytes of a file at an instant: saved ranges laid over a later whole version or the live file.

use super::History;
use crate::store::{Change, Loss, Op, Seq};
use crate::sys::{Meta, Timestamp};
use crate::tree::{Doubt, Node, OrDoubt, Recipe, RecipeBuilder};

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
    pub(super) fn complete(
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
                    return Err(doubt.unwrap_or(Doubt::Unseen).into());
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
}
