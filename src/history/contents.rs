//! The bytes of a file at an instant: saved ranges laid over a later whole version or the live file.

use std::collections::BTreeMap;
use std::ops::{ControlFlow, Range};

use super::{Doubt, DoubtOrError, History, Live, LiveFile, Node, OrDoubt};
use crate::store::{BlobFault, BlobId, Body, Change, HeldId, Loss, Op, Piece, Saved};
use crate::sys::{Meta, Timestamp};

/// How much is read at a time.
const WINDOW: u64 = 1 << 20;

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

    fn complete(
        &self,
        mut draft: RecipeBuilder,
        node: &Node,
        likely: Option<&Live>,
        most_records: usize,
    ) -> OrDoubt<Option<Recipe>> {
        let (mut ctime, mut edited, mut failure) = (node.meta.ctime, false, None);
        // A saved range only means something against the version that it was cut from. Before any
        // range, a ctime that moved alone does no harm: a link was made or dropped elsewhere.
        let joins = |next: &Meta, ctime: Timestamp, edited: bool| {
            next.ctime == ctime
                || (!edited && (next.size, next.mtime) == (node.meta.size, node.meta.mtime))
        };
        let is_empty = draft.open.is_empty();
        let mut lay = |change: &Change| {
            if !joins(&change.meta, ctime, edited) {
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
                self.changed_unseen(&base.meta, node.at)?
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

    pub fn contents<'a>(&'a self, recipe: &'a Recipe) -> Contents<'a> {
        Contents {
            history: self,
            recipe,
            file: None,
            blob: None,
        }
    }

    /// The whole of a file, or `None` if it is longer than `limit`.
    pub fn bytes(&self, node: &Node, limit: u64) -> OrDoubt<Option<Vec<u8>>> {
        if node.meta.size > limit {
            return Ok(None);
        }
        let recipe = self.recipe(node, None)?;
        let mut bytes = vec![0; recipe.size as usize];
        self.contents(&recipe).read(0, &mut bytes)?;
        Ok(Some(bytes))
    }
}

/// Reads a recipe. Saved bytes have been checked against their hash, and live ones against the ctime.
pub struct Contents<'a> {
    history: &'a History,
    recipe: &'a Recipe,
    file: Option<Box<dyn LiveFile>>,
    blob: Option<(BlobId, Vec<u8>)>,
}

impl Contents<'_> {
    fn with_base<T>(
        &mut self,
        read: impl FnOnce(&dyn LiveFile) -> std::io::Result<T>,
    ) -> OrDoubt<T> {
        let base = self.recipe.base.as_ref().ok_or(Doubt::Changing)?;
        let file = match &mut self.file {
            Some(file) => file,
            closed => closed.insert(
                self.history
                    .live(&base.path, |tree| tree.open(&base.path))?
                    .ok_or(Doubt::Changing)?,
            ),
        };
        let (value, now) = read(&**file)
            .and_then(|value| Ok((value, file.size_and_ctime()?)))
            .map_err(|err| DoubtOrError::reading(&base.path, err))?;
        if now == (base.meta.size, base.meta.ctime) {
            Ok(value)
        } else {
            Err(Doubt::Changing.into())
        }
    }

    fn blob(&mut self, piece: &Piece, loose: Option<HeldId>, may_expire: bool) -> OrDoubt<&[u8]> {
        let (_, bytes) = match self.blob.take().filter(|(id, _)| *id == piece.blob) {
            Some(same) => self.blob.insert(same),
            None => {
                let read = self.history.read_blob(piece, loose)?;
                if read.is_err() && !may_expire {
                    self.history.check_current()?;
                }
                let loss = |fault| {
                    Doubt::Lost(if may_expire && fault == BlobFault::Missing {
                        Loss::Expired
                    } else {
                        Loss::Damaged
                    })
                };
                self.blob.insert((piece.blob, read.map_err(loss)?))
            }
        };
        Ok(bytes)
    }

    /// Fills `buffer` from `offset` on, which must lie within the size. Holes read as zeros.
    pub fn read(&mut self, offset: u64, buffer: &mut [u8]) -> OrDoubt<()> {
        for (span, source) in self.recipe.within(offset..offset + buffer.len() as u64) {
            let part = &mut buffer[(span.start - offset) as usize..(span.end - offset) as usize];
            match source {
                Source::Hole => part.fill(0),
                Source::Live => _ = self.with_base(|file| file.read_up_to(part, span.start))?,
                Source::Blob {
                    piece,
                    loose,
                    may_expire,
                } => {
                    let skip = (span.start - piece.offset) as usize;
                    part.copy_from_slice(
                        self.blob(&piece, loose, may_expire)?
                            .get(skip..skip + part.len())
                            .ok_or(Doubt::Lost(Loss::Damaged))?,
                    );
                }
            }
        }
        Ok(())
    }

    /// The parts of `range` that are not holes.
    pub fn data(&mut self, range: Range<u64>) -> OrDoubt<Vec<Range<u64>>> {
        let mut data = Vec::new();
        for (span, source) in self.recipe.within(range) {
            match source {
                Source::Hole => {}
                Source::Live => self
                    .with_base(|file| file.data_extents(span))?
                    .into_iter()
                    .for_each(|extent| join(&mut data, extent)),
                Source::Blob { .. } => join(&mut data, span),
            }
        }
        Ok(data)
    }

    /// Calls `each` with the data of `range`, a window at a time.
    pub fn stream(
        &mut self,
        range: Range<u64>,
        mut each: impl FnMut(u64, &[u8]) -> OrDoubt<()>,
    ) -> OrDoubt<()> {
        let mut buffer = Vec::new();
        for window in self.data(range)?.into_iter().flat_map(windows) {
            buffer.resize((window.end - window.start) as usize, 0);
            self.read(window.start, &mut buffer)?;
            each(window.start, &buffer)?;
        }
        Ok(())
    }

    /// The ranges of this version in which `other` has other bytes or none, or with `holes`, other
    /// holes. Stops after `most` ranges. What the two share by construction is not read.
    pub fn differences(
        &mut self,
        other: &mut Contents<'_>,
        holes: bool,
        most: usize,
    ) -> OrDoubt<Vec<Range<u64>>> {
        let (mine, theirs) = (self.recipe, other.recipe);
        let same_base = mine
            .base
            .as_ref()
            .zip(theirs.base.as_ref())
            .is_some_and(|(a, b)| a.meta.same_inode(&b.meta));
        let shared = mine.size.min(theirs.size);
        let mut unsure = Vec::new();
        for (span, source) in mine.within(0..shared) {
            let differs = |(_, their_source): &(Range<u64>, Source)| {
                *their_source != source || (source == Source::Live && !same_base)
            };
            theirs
                .within(span)
                .filter(differs)
                .for_each(|(part, _)| join(&mut unsure, part));
        }
        let (mut found, mut a, mut b) = (Vec::new(), Vec::new(), Vec::new());
        for range in unsure {
            let (my_data, their_data) = (self.data(range.clone())?, other.data(range.clone())?);
            let mut edges: Vec<u64> = my_data
                .iter()
                .chain(&their_data)
                .flat_map(|extent| [extent.start, extent.end])
                .collect();
            edges.sort_unstable();
            edges.dedup();
            let has = |data: &[Range<u64>], at: u64| {
                data.get(data.partition_point(|extent| extent.end <= at))
                    .is_some_and(|extent| extent.start <= at)
            };
            for part in edges.windows(2).map(|pair| pair[0]..pair[1]) {
                match (has(&my_data, part.start), has(&their_data, part.start)) {
                    (false, false) => {}
                    (mine, theirs) if holes && mine != theirs => join(&mut found, part),
                    _ => {
                        for window in windows(part) {
                            a.resize((window.end - window.start) as usize, 0);
                            b.resize(a.len(), 0);
                            self.read(window.start, &mut a)?;
                            other.read(window.start, &mut b)?;
                            if a != b {
                                join(&mut found, window);
                            }
                            if found.len() >= most {
                                return Ok(found);
                            }
                        }
                    }
                }
            }
        }
        join(&mut found, shared..mine.size);
        Ok(found)
    }
}

fn windows(range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    range
        .clone()
        .step_by(WINDOW as usize)
        .map(move |start| start..(start + WINDOW).min(range.end))
}

/// Adds a range that starts after all the others do.
pub(super) fn join(ranges: &mut Vec<Range<u64>>, next: Range<u64>) {
    match ranges.last_mut() {
        _ if next.is_empty() => {}
        Some(last) if last.end >= next.start => last.end = last.end.max(next.end),
        _ => ranges.push(next),
    }
}
