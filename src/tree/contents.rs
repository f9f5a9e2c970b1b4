//! Reads and compares the bytes that a recipe describes.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use super::doubt::{Doubt, OrDoubt};
use super::node::Node;
use super::recipe::{Blob, Recipe, RecipePart};
use crate::store::{BlobId, Loss};

/// How much is read at a time.
const WINDOW: u64 = 1 << 20;

/// What recipes are read from. By default it has nothing.
pub trait Storage {
    /// Bytes that match their hash.
    fn blob(&self, _blob: &Blob) -> OrDoubt<Arc<Vec<u8>>> {
        Err(Doubt::Lost(Loss::Damaged).into())
    }

    /// Reads of it fail once the file is no longer the version that `base` describes.
    fn open(&self, _base: &Node) -> OrDoubt<Box<dyn OpenFile + '_>> {
        Err(Doubt::Changing.into())
    }
}

pub trait OpenFile {
    fn read(&mut self, offset: u64, buffer: &mut [u8]) -> OrDoubt<()>;
    /// The parts of `range` that are not holes.
    fn data(&mut self, range: Range<u64>) -> OrDoubt<Vec<Range<u64>>>;
}

/// The base and the blob that were last read.
struct Opened<'a> {
    storage: &'a dyn Storage,
    base: Option<Box<dyn OpenFile + 'a>>,
    blob: Option<(BlobId, Arc<Vec<u8>>)>,
}

impl<'a> Opened<'a> {
    fn base(&mut self, recipe: &Recipe) -> OrDoubt<&mut Box<dyn OpenFile + 'a>> {
        let file = match self.base.take() {
            Some(open) => open,
            None => self
                .storage
                .open(recipe.base.as_ref().ok_or(Doubt::Changing)?)?,
        };
        Ok(self.base.insert(file))
    }

    fn blob(&mut self, blob: &Blob) -> OrDoubt<&[u8]> {
        let found = match self.blob.take().filter(|(id, _)| *id == blob.piece.blob) {
            Some(same) => same,
            None => (blob.piece.blob, self.storage.blob(blob)?),
        };
        Ok(&self.blob.insert(found).1)
    }
}

/// Reads a recipe. Saved bytes have been checked against their hash, and live ones against the ctime.
pub struct Contents<'a> {
    recipe: Cow<'a, Recipe>,
    opened: Opened<'a>,
}

impl OpenFile for Contents<'_> {
    fn read(&mut self, offset: u64, buffer: &mut [u8]) -> OrDoubt<()> {
        Contents::read(self, offset, buffer)
    }

    fn data(&mut self, range: Range<u64>) -> OrDoubt<Vec<Range<u64>>> {
        Contents::data(self, range)
    }
}

impl<'a> Contents<'a> {
    pub fn new(storage: &'a dyn Storage, recipe: &'a Recipe) -> Self {
        Self::of(storage, Cow::Borrowed(recipe))
    }

    pub fn of(storage: &'a dyn Storage, recipe: Cow<'a, Recipe>) -> Self {
        let opened = Opened {
            storage,
            base: None,
            blob: None,
        };
        Self { recipe, opened }
    }

    /// Reads `base` for what the recipe does not have.
    pub fn over(mut self, base: impl OpenFile + 'a) -> Self {
        self.opened.base = Some(Box::new(base));
        self
    }

    /// Fills `buffer` from `offset` on, which must lie within the size. Holes read as zeros.
    pub fn read(&mut self, offset: u64, buffer: &mut [u8]) -> OrDoubt<()> {
        let Self { recipe, opened } = self;
        for (span, source) in recipe.within(offset..offset + buffer.len() as u64) {
            let part = &mut buffer[(span.start - offset) as usize..(span.end - offset) as usize];
            match source {
                RecipePart::Hole => part.fill(0),
                RecipePart::Literal => {
                    part.copy_from_slice(&recipe.literal[span.start as usize..span.end as usize])
                }
                RecipePart::Base => opened.base(recipe)?.read(span.start, part)?,
                RecipePart::Blob(blob, start) => {
                    let skip = (span.start - start) as usize;
                    let bytes = opened.blob(&blob)?.get(skip..skip + part.len());
                    part.copy_from_slice(bytes.ok_or(Doubt::Lost(Loss::Damaged))?);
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
                RecipePart::Hole => {}
                RecipePart::Base => {
                    let extents = self.opened.base(&self.recipe)?.data(span)?;
                    extents
                        .into_iter()
                        .for_each(|extent| join(&mut data, extent));
                }
                RecipePart::Blob(..) | RecipePart::Literal => join(&mut data, span),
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

    /// Whether `other` has all of these bytes, in the same places. It may be longer.
    pub fn is_start_of(&mut self, other: &mut Contents<'_>) -> OrDoubt<bool> {
        Ok(self.differences(other, false, 1)?.is_empty())
    }

    /// The ranges of this version in which `other` has other bytes or none, or with `holes`, other
    /// holes. Stops after `most` ranges. What the two share by construction is not read.
    pub fn differences(
        &mut self,
        other: &mut Contents<'_>,
        holes: bool,
        most: usize,
    ) -> OrDoubt<Vec<Range<u64>>> {
        let (mine, theirs) = (&*self.recipe, &*other.recipe);
        let bases = mine.base.as_ref().zip(theirs.base.as_ref());
        let same_base = bases.is_some_and(|(a, b)| a.meta.same_inode(&b.meta) && a.at == b.at);
        let shared = mine.size.min(theirs.size);
        let mut unsure = Vec::new();
        for (span, source) in mine.within(0..shared) {
            let differs = |(_, their_source): &(Range<u64>, RecipePart)| {
                *their_source != source
                    || source == RecipePart::Literal
                    || (source == RecipePart::Base && !same_base)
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
        join(&mut found, shared..self.recipe.size);
        Ok(found)
    }
}

fn windows(range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    range
        .clone()
        .step_by(WINDOW as usize)
        .map(move |start| start..(start + WINDOW).min(range.end))
}

/// In order, and joined where they touch.
pub fn joined(mut ranges: Vec<Range<u64>>) -> Vec<Range<u64>> {
    ranges.sort_by_key(|range| range.start);
    let mut all = Vec::new();
    ranges.into_iter().for_each(|range| join(&mut all, range));
    all
}

/// Adds a range that starts after all the others do.
fn join(ranges: &mut Vec<Range<u64>>, next: Range<u64>) {
    match ranges.last_mut() {
        _ if next.is_empty() => {}
        Some(last) if last.end >= next.start => last.end = last.end.max(next.end),
        _ => ranges.push(next),
    }
}
