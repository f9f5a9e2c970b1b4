//! Cuts ranges of a version into pieces.

use std::fs::File;
use std::ops::Range;

use crate::error::{Context, Result};
use crate::store::{Piece, Store};
use crate::sys::{self, Meta};
use crate::tree::{Contents, Doubt, OrDoubt};

/// This much is cut into blobs at a time, under the archive's lock. It is twice the longest blob.
const WINDOW: u64 = 2 << 20;
pub const READING: &str = "cannot read a file for the baseline";

/// About how much of the disk these ranges of a file take.
pub fn bytes_in(meta: &Meta, ranges: &[Range<u64>]) -> i64 {
    let bytes: u64 = ranges.iter().map(|range| range.end - range.start).sum();
    bytes.min(meta.blocks * 512) as i64
}

/// Where the bytes of a version come from.
pub enum CopySource<'a> {
    File(&'a File),
    /// A file that stays in the store, so that its bytes are only hashed.
    Held(&'a File),
    History(Contents<'a>),
}

impl CopySource<'_> {
    fn data(&mut self, range: Range<u64>) -> OrDoubt<Vec<Range<u64>>> {
        match self {
            Self::File(file) | Self::Held(file) => {
                Ok(sys::data_extents(file, range).context(READING)?)
            }
            Self::History(contents) => contents.data(range),
        }
    }

    fn read(&mut self, offset: u64, buffer: &mut [u8]) -> OrDoubt<()> {
        match self {
            Self::File(file) | Self::Held(file) => {
                let read = sys::read_up_to(file, buffer, offset).context(READING)?;
                (read == buffer.len())
                    .then_some(())
                    .ok_or(Doubt::Changing.into())
            }
            Self::History(contents) => contents.read(offset, buffer),
        }
    }

    /// The pieces of `range` of a file of `size` bytes. `progress` hears of the bytes of each window.
    pub fn cut(
        &mut self,
        store: &Store,
        range: Range<u64>,
        size: u64,
        mut progress: impl FnMut(u64) -> Result<()>,
    ) -> OrDoubt<Vec<Piece>> {
        let (mut pieces, pack) = (Vec::new(), !matches!(self, Self::Held(_)));
        for extent in self.data(range)? {
            let (mut at, mut buffer) = (extent.start, Vec::new());
            while at < extent.end {
                let kept = buffer.len();
                buffer.resize(WINDOW.min(extent.end - at) as usize, 0);
                self.read(at + kept as u64, &mut buffer[kept..])?;
                let is_last = at + buffer.len() as u64 == extent.end;
                let used = store.cut(&buffer, (at, size), (is_last, pack), &mut pieces)?;
                buffer.drain(..used);
                at += used as u64;
                progress(used as u64)?;
            }
        }
        Ok(pieces)
    }
}
