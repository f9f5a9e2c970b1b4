//! Reads blobs back, and checks them against their hashes.

use std::fs::File;
use std::io;
use std::path::PathBuf;

use super::{BlobLocation, MAX_BLOB, PackKind, RAW, SALT, ZSTD};
use crate::error::{Context, Result};
use crate::store::layout::Layout;
use crate::store::{BlobId, HeldId, Index, Piece, frame};
use crate::sys::{self, read_up_to};

/// Why saved bytes cannot be given back.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BlobFault {
    Missing,
    Corrupt,
    /// Only root may read them.
    Private,
}

pub struct BlobReader {
    layout: Layout,
    pub(super) file: Option<(PathBuf, File)>,
    decompressor: zstd::bulk::Decompressor<'static>,
    reads_retired: bool,
}

impl BlobReader {
    pub fn new(layout: &Layout) -> Result<Self> {
        Ok(Self {
            layout: layout.clone(),
            file: None,
            decompressor: zstd::bulk::Decompressor::new().context("cannot start zstd")?,
            reads_retired: false,
        })
    }

    /// A reader for a snapshot, which may name files that have been retired since.
    pub fn with_lease(layout: &Layout, _: &crate::store::Lease) -> Result<Self> {
        Ok(Self {
            reads_retired: true,
            ..Self::new(layout)?
        })
    }

    fn bytes(
        &mut self,
        path: PathBuf,
        offset: u64,
        len: u32,
    ) -> std::result::Result<Vec<u8>, BlobFault> {
        let (_, file) = match self.file.take().filter(|(open, _)| *open == path) {
            Some(open) => self.file.insert(open),
            None => {
                let opened = match File::open(&path) {
                    Err(err) if err.kind() == io::ErrorKind::NotFound && self.reads_retired => {
                        File::open(self.layout.retired_path(&path))
                    }
                    opened => opened,
                };
                let file = sys::found(opened)
                    .map_err(|err| {
                        if sys::is_denied(&err) {
                            BlobFault::Private
                        } else {
                            BlobFault::Corrupt
                        }
                    })?
                    .ok_or(BlobFault::Missing)?;
                self.file.insert((path, file))
            }
        };
        let mut bytes = vec![0; (len as usize).min(2 * MAX_BLOB)];
        read_up_to(file, &mut bytes, offset).map_err(|_| BlobFault::Corrupt)?;
        Ok(bytes)
    }

    /// The payload of the frame at `place`, still compressed.
    pub(in crate::store) fn payload(
        &mut self,
        place: BlobLocation,
    ) -> std::result::Result<Vec<u8>, BlobFault> {
        let mut bytes = self.bytes(place.pack.path(&self.layout), place.offset, place.size)?;
        frame::payload(&bytes, place.offset).ok_or(BlobFault::Corrupt)?;
        bytes.drain(..frame::HEADER);
        Ok(bytes)
    }

    fn unpack(&mut self, place: BlobLocation, len: u32) -> std::result::Result<Vec<u8>, BlobFault> {
        match self.payload(place)?.get(32..) {
            Some([RAW, data @ ..]) => Ok(data.to_vec()),
            Some([ZSTD, data @ ..]) => self
                .decompressor
                .decompress(data, (len as usize).min(MAX_BLOB) + SALT)
                .map_err(|_| BlobFault::Corrupt),
            _ => Err(BlobFault::Corrupt),
        }
    }

    pub fn has(&self, index: &Index, piece: &Piece, loose: Option<HeldId>) -> Result<bool> {
        loose.map_or_else(
            || Ok(index.place(&piece.blob)?.is_some()),
            |id| Ok(self.layout.held_file(id).exists()),
        )
    }

    /// The bytes of `piece`, from the packs or from the held file `loose`. They match its hash.
    pub fn read(
        &mut self,
        index: &Index,
        piece: &Piece,
        loose: Option<HeldId>,
    ) -> Result<std::result::Result<Vec<u8>, BlobFault>> {
        let mut salt = 0;
        let bytes = match loose {
            Some(id) => self.bytes(self.layout.held_file(id), piece.offset, piece.len),
            None => index
                .place(&piece.blob)?
                .ok_or(BlobFault::Missing)
                .and_then(|place| {
                    salt = SALT * usize::from(place.pack.kind() == PackKind::Private);
                    self.unpack(place, piece.len)
                }),
        };
        Ok(bytes.and_then(|mut bytes| {
            if BlobId::of(&bytes) == piece.blob && bytes.len() >= salt {
                bytes.drain(..salt);
                Ok(bytes)
            } else {
                Err(BlobFault::Corrupt)
            }
        }))
    }
}
