//! Reads and compares the bytes that a recipe describes.

use std::ops::Range;

use super::{Recipe, Source};
use crate::error::Context;
use crate::history::{Doubt, DoubtOrError, History, LiveFile, Node, OrDoubt};
use crate::store::{BlobFault, BlobId, HeldId, Loss, Piece};

/// How much is read at a time.
const WINDOW: u64 = 1 << 20;

impl History {
    pub fn contents<'a>(&'a self, recipe: &'a Recipe) -> Contents<'a> {
        let earlier = self.earlier.as_deref().filter(|_| recipe.is_earlier);
        Contents {
            history: earlier.unwrap_or(self),
            recipe,
            file: None,
            blob: None,
        }
    }

    /// For a recipe from `recipe_over_copy`.
    pub fn contents_over<'a>(&'a self, recipe: &'a Recipe, copy: std::fs::File) -> Contents<'a> {
        Contents {
            file: Some(Box::new(copy)),
            ..self.contents(recipe)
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
        let Some(base) = &self.recipe.base else {
            let copy = self.file.as_deref().ok_or(Doubt::Changing)?;
            return Ok(read(copy).context("cannot read a copy of a file")?);
        };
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
                if read == Err(BlobFault::Private) {
                    return Err(Doubt::Private.into());
                }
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
            .is_some_and(|(a, b)| {
                a.meta.same_inode(&b.meta) && mine.is_earlier == theirs.is_earlier
            });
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
pub fn join(ranges: &mut Vec<Range<u64>>, next: Range<u64>) {
    match ranges.last_mut() {
        _ if next.is_empty() => {}
        Some(last) if last.end >= next.start => last.end = last.end.max(next.end),
        _ => ranges.push(next),
    }
}
