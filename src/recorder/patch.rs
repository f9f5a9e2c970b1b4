//! The parts of a patch, as a restore sends them ahead.

use std::io;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::sys::{self, Alter, BLOCK};

/// One part of a patch.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Edit {
    Write {
        offset: u64,
        #[serde(with = "serde_bytes")]
        bytes: Vec<u8>,
    },
    Hole(Range<u64>),
}

impl Edit {
    /// Makes the edit in a file of `size` bytes. Where the disk has no holes, it writes zeros.
    pub fn apply(
        &self,
        size: u64,
        mut alter: impl FnMut(Alter<'_>) -> io::Result<u64>,
    ) -> io::Result<()> {
        let hole = match self {
            Self::Write { offset, bytes } => return write_all(*offset, bytes, alter),
            Self::Hole(hole) if hole.is_empty() => return Ok(()),
            Self::Hole(hole) => hole,
        };
        let end = if hole.end == size {
            size.next_multiple_of(BLOCK)
        } else {
            hole.end
        };
        match alter(Alter::punch(hole.start..end)) {
            Err(err) if err.raw_os_error() == Some(sys::EOPNOTSUPP) => {
                let zeros = vec![0; 1 << 20];
                let part = |at: u64| &zeros[..zeros.len().min((hole.end - at) as usize)];
                hole.clone()
                    .step_by(zeros.len())
                    .try_for_each(|at| write_all(at, part(at), &mut alter))
            }
            punched => punched.map(drop),
        }
    }
}

pub fn write_all(
    mut offset: u64,
    mut data: &[u8],
    mut alter: impl FnMut(Alter<'_>) -> io::Result<u64>,
) -> io::Result<()> {
    while !data.is_empty() {
        let written = Some(alter(Alter::Write { offset, data })?)
            .filter(|&len| len > 0)
            .ok_or_else(|| sys::errno(sys::ENOSPC))?;
        (offset, data) = (offset + written, &data[written as usize..]);
    }
    Ok(())
}
