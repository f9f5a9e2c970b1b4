//! The bytes of a file at an instant: saved ranges laid over a later whole version or the live file.

mod reader;

use std::collections::BTreeMap;
use std::ops::{ControlFlow, Range};

use super::{Doubt, History, Live, Node, OrDoubt};
use crate::store::{Body, Change, HeldId, Loss, Op, Piece, Saved, Seq};
use crate::sys::{Meta, Timestamp};

pub use reader::{Contents, join};

#[derive(Debug, Clone, Copy, PartialEq)]
enum Source {
    Hole,
    Blob {
        piece: Piece,
        loose: Option<HeldId>,
        may_expire: bool,
    },
    Live,
}

/// Where each part of a version comes from.
#[derive(Debug, Clone, Default)]
pub struct Recipe {
    pub size: u64,
    /// In order, and covering the whole size.
    spans: Vec<(Range<u64>, Source)>,
    /// The live file that supplies what no record does.
    pub base: Option<Live>,
    /// Its blobs and its base are those of `History::earlier`.
    pub is_earlier: bool,
}

impl Recipe {
    pub fn of_live(live: &Live) -> Self {
        let size = live.meta.size;
        Self {
            size,
            spans: (size > 0)
                .then_some((0..size, Source::Live))
                .into_iter()
                .collect(),
            base: Some(live.clone()),
            is_earlier: false,
        }
    }

    /// For a whole file that was saved outside the mount.
    pub fn of_saved(size: u64, saved: Option<&Saved>) -> OrDoubt<Self> {
        let mut draft = RecipeBuilder::new(size);
        saved.map(|saved| draft.lay(saved, false)).transpose()?;
        if draft.open.is_empty() {
            Ok(draft.finish(None))
        } else {
            Err(Doubt::Lost(Loss::Damaged).into())
        }
    }

    fn within(&self, range: Range<u64>) -> impl Iterator<Item = (Range<u64>, Source)> {
        let first = self
            .spans
            .partition_point(|(span, _)| span.end <= range.start);
        let spans = self.spans[first..]
            .iter()
            .take_while(move |(span, _)| span.start < range.end);
        spans.map(move |(span, source)| {
            (
                span.start.max(range.start)..span.end.min(range.end),
                *source,
            )
        })
    }
}

/// A recipe in the making. The first record to cover a byte has the version that is wanted.
struct RecipeBuilder {
    size: u64,
    /// The ranges that are still unknown, by start.
    open: BTreeMap<u64, u64>,
    spans: Vec<(Range<u64>, Source)>,
}

impl RecipeBuilder {
    fn new(size: u64) -> Self {
        Self::of_ranges(size, std::slice::from_ref(&(0..size)))
    }

    /// `ranges` do not overlap.
    fn of_ranges(size: u64, ranges: &[Range<u64>]) -> Self {
        let open = ranges
            .iter()
            .map(|range| (range.start, range.end.min(size)))
            .filter(|(start, end)| start < end);
        Self {
            size,
            open: open.collect(),
            spans: Vec::new(),
        }
    }

    fn lay(&mut self, saved: &Saved, may_expire: bool) -> Result<(), Doubt> {
        let overlapping = self
            .open
            .range(..saved.range.end)
            .rev()
            .take_while(|(_, end)| **end > saved.range.start);
        for (start, end) in overlapping
            .map(|(start, end)| (*start, *end))
            .collect::<Vec<_>>()
        {
            if let Body::Lost(loss) = saved.body {
                return Err(Doubt::Lost(loss));
            }
            let part = start.max(saved.range.start)..end.min(saved.range.end);
            self.open.remove(&start);
            self.open.extend(
                [(start, part.start), (part.end, end)]
                    .into_iter()
                    .filter(|(start, end)| start < end),
            );

            let (pieces, mut at) = (saved.body.pieces(), part.start);
            let first =
                pieces.partition_point(|piece| piece.offset + u64::from(piece.len) <= part.start);
            for &piece in pieces[first..]
                .iter()
                .take_while(|piece| piece.offset < part.end)
            {
                let covered =
                    piece.offset.max(at)..(piece.offset + u64::from(piece.len)).min(part.end);
                self.spans.push((at..covered.start, Source::Hole));
                at = covered.end;
                self.spans.push((
                    covered,
                    Source::Blob {
                        piece,
                        loose: saved.body.loose_file(),
                        may_expire,
                    },
                ));
            }
            self.spans.push((at..part.end, Source::Hole));
        }
        Ok(())
    }

    fn finish(mut self, base: Option<Live>) -> Recipe {
        self.spans.extend(
            self.open
                .into_iter()
                .map(|(start, end)| (start..end, Source::Live)),
        );
        self.spans.retain(|(span, _)| !span.is_empty());
        self.spans.sort_by_key(|(span, _)| span.start);
        Recipe {
            size: self.size,
            spans: self.spans,
            base,
            is_earlier: false,
        }
    }
}

impl History {
    /// `likely` is where the file may still live.
    pub fn recipe(&self, node: &Node, likely: Option<&Live>) -> OrDoubt<Recipe> {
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
            if failure.is_some() || draft.open.is_empty() {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        })?;
        match failure {
            None if is_reached || draft.open.is_empty() => Ok(draft.finish(None)),
            failure => Err(failure.unwrap_or(Doubt::Changing).into()),
        }
    }

    fn complete(
        &self,
        mut draft: RecipeBuilder,
        node: &Node,
        likely: Option<&Live>,
        most_records: usize,
    ) -> OrDoubt<Option<Recipe>> {
        if !draft.open.is_empty() {
            self.check_open(node)?;
        }
        let (mut ctime, mut edited, mut failure) = (node.meta.ctime, false, None);
        // A saved range only means something against the version that it was cut from. Before any
        // range, a ctime that moved alone does no harm: a link was made or dropped elsewhere.
        let joins = |next: &Meta, ctime: Timestamp, edited: bool| {
            next.ctime == ctime
                || (!edited && (next.size, next.mtime) == (node.meta.size, node.meta.mtime))
        };
        let is_empty = draft.open.is_empty();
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
            Ok(draft.open.is_empty())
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
        let base = if draft.open.is_empty() {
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
        for (_, source) in &recipe.spans {
            // Regenerable bytes expire without their records, and a plan should say so beforehand.
            if let Source::Blob {
                piece,
                loose,
                may_expire: true,
            } = source
                && !self.has_blob(piece, *loose)?
            {
                return Err(Doubt::Lost(Loss::Expired).into());
            }
        }
        Ok(Some(recipe))
    }
}
