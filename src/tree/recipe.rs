//! Where each part of a file's bytes is to be found. A recipe is a value, so a plan can hold it.

use std::collections::BTreeMap;
use std::ops::Range;

use super::doubt::Doubt;
use super::node::Node;
use crate::store::{Body, HeldId, Loss, Piece, Saved};

/// Saved bytes in a store.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Blob {
    pub piece: Piece,
    pub loose: Option<HeldId>,
    /// Its loss is no damage.
    pub may_expire: bool,
}

impl Blob {
    fn of(piece: Piece, loose: Option<HeldId>, may_expire: bool) -> Self {
        Self {
            piece,
            loose,
            may_expire,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum RecipePart {
    Hole,
    /// With the offset in the file at which it starts.
    Blob(Blob, u64),
    Base,
    Literal,
}

#[derive(Debug, Clone, Default)]
pub struct Recipe {
    pub size: u64,
    /// In order, and covering the whole size.
    spans: Vec<(Range<u64>, RecipePart)>,
    /// The live file that supplies what no record does.
    pub base: Option<Box<Node>>,
    pub(super) literal: Vec<u8>,
}

impl Recipe {
    pub fn of_live(file: &Node) -> Self {
        RecipeBuilder::new(file.meta.size).finish(Some(file.clone()))
    }

    pub fn of_bytes(literal: Vec<u8>) -> Self {
        let size = literal.len() as u64;
        Self {
            size,
            spans: Vec::from_iter((size > 0).then_some((0..size, RecipePart::Literal))),
            base: None,
            literal,
        }
    }

    /// For a file that was saved whole.
    pub fn of_saved(size: u64, saved: Option<&Saved>) -> Result<Self, Doubt> {
        let mut draft = RecipeBuilder::new(size);
        saved.map(|saved| draft.lay(saved, false)).transpose()?;
        if draft.is_complete() {
            Ok(draft.finish(None))
        } else {
            Err(Doubt::Lost(Loss::Damaged))
        }
    }

    /// The pieces of `body` one after the other, without the holes. Any of them may be missing.
    pub fn of_pieces(body: &Body) -> Self {
        let (mut recipe, loose) = (Self::default(), body.loose_file());
        for &piece in body.pieces() {
            let (start, may_expire) = (recipe.size, true);
            recipe.size += u64::from(piece.len);
            let source = RecipePart::Blob(Blob::of(piece, loose, may_expire), start);
            recipe.spans.push((start..recipe.size, source));
        }
        recipe
    }

    pub fn is_literal(&self) -> bool {
        !self.literal.is_empty()
    }

    pub fn literal(&self) -> &[u8] {
        &self.literal
    }

    /// The ranges that the live file supplies, in order.
    pub fn in_base(&self) -> impl Iterator<Item = Range<u64>> {
        let spans = self.spans.iter().filter(|it| it.1 == RecipePart::Base);
        spans.map(|(span, _)| span.clone())
    }

    pub fn blobs(&self) -> impl Iterator<Item = &Blob> {
        self.spans.iter().filter_map(|(_, source)| match source {
            RecipePart::Blob(blob, _) => Some(blob),
            _ => None,
        })
    }

    pub(super) fn within(
        &self,
        range: Range<u64>,
    ) -> impl Iterator<Item = (Range<u64>, RecipePart)> {
        let first = (self.spans).partition_point(|(span, _)| span.end <= range.start);
        let clipped = move |span: &Range<u64>| span.start.max(range.start)..span.end.min(range.end);
        self.spans[first..]
            .iter()
            .take_while(move |(span, _)| span.start < range.end)
            .map(move |(span, source)| (clipped(span), *source))
    }
}

/// A recipe in the making. The first record to cover a byte has the version that is wanted.
pub struct RecipeBuilder {
    size: u64,
    /// The ranges that are still unknown, by start.
    open: BTreeMap<u64, u64>,
    spans: Vec<(Range<u64>, RecipePart)>,
}

impl RecipeBuilder {
    pub fn new(size: u64) -> Self {
        Self::of_ranges(size, std::slice::from_ref(&(0..size)))
    }

    /// `ranges` do not overlap.
    pub fn of_ranges(size: u64, ranges: &[Range<u64>]) -> Self {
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

    pub fn lay(&mut self, saved: &Saved, may_expire: bool) -> Result<(), Doubt> {
        let overlapping = self
            .open
            .range(..saved.range.end)
            .rev()
            .take_while(|(_, end)| **end > saved.range.start);
        for (start, end) in Vec::from_iter(overlapping.map(|(start, end)| (*start, *end))) {
            if let Body::Lost(loss) = saved.body {
                return Err(Doubt::Lost(loss));
            }
            let part = start.max(saved.range.start)..end.min(saved.range.end);
            self.open.remove(&start);
            let rests = [(start, part.start), (part.end, end)].into_iter();
            self.open.extend(rests.filter(|(start, end)| start < end));

            let (pieces, mut at) = (saved.body.pieces(), part.start);
            let first =
                pieces.partition_point(|piece| piece.offset + u64::from(piece.len) <= part.start);
            for &piece in pieces[first..]
                .iter()
                .take_while(|piece| piece.offset < part.end)
            {
                let covered =
                    piece.offset.max(at)..(piece.offset + u64::from(piece.len)).min(part.end);
                self.spans.push((at..covered.start, RecipePart::Hole));
                at = covered.end;
                let blob = Blob::of(piece, saved.body.loose_file(), may_expire);
                self.spans
                    .push((covered, RecipePart::Blob(blob, piece.offset)));
            }
            self.spans.push((at..part.end, RecipePart::Hole));
        }
        Ok(())
    }

    pub fn is_complete(&self) -> bool {
        self.open.is_empty()
    }

    /// `base` supplies what is still unknown.
    pub fn finish(mut self, base: Option<Node>) -> Recipe {
        for (start, end) in self.open {
            self.spans.push((start..end, RecipePart::Base));
        }
        self.spans.retain(|(span, _)| !span.is_empty());
        self.spans.sort_by_key(|(span, _)| span.start);
        Recipe {
            size: self.size,
            spans: self.spans,
            base: base.map(Box::new),
            literal: Vec::new(),
        }
    }
}
