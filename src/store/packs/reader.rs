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

type Bytes = std::result::Result<Vec<u8>, BlobFault>;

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

    fn bytes(&mut self, path: PathBuf, offset: u64, len: u32) -> Bytes {
        let (_, file) = match self.file.take().filter(|(open, _)| *open == path) {
            Some(open) => self.file.insert(open),
            None => {
                let opened = match File::open(&path) {
                    Err(err) if err.kind() == io::ErrorKind::NotFound && self.reads_retired => {
                        File::open(self.layout.retired_path(&path))
                    }
                    opened => opened,
                };
                match sys::found(opened) {
                    Ok(Some(file)) => self.file.insert((path, file)),
                    Ok(None) => return Err(BlobFault::Missing),
                    Err(err) if sys::is_denied(&err) => return Err(BlobFault::Private),
                    Err(_) => return Err(BlobFault::Corrupt),
                }
            }
        };
        let mut bytes = vec![0; (len as usize).min(2 * MAX_BLOB)];
        read_up_to(file, &mut bytes, offset).map_err(|_| BlobFault::Corrupt)?;
        Ok(bytes)
    }

    /// The payload of the frame at `place`, still compressed.
    pub(in crate::store) fn payload(&mut self, place: BlobLocation) -> Bytes {
        let mut bytes = self.bytes(place.pack.path(&self.layout), place.offset, place.size)?;
        frame::payload(&bytes, place.offset).ok_or(BlobFault::Corrupt)?;
        bytes.drain(..frame::HEADER);
        Ok(bytes)
    }

    fn unpack(&mut self, place: BlobLocation, len: u32) -> Bytes {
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
        Ok(match loose {
            Some(id) => self.layout.held_file(id).exists(),
            None => index.place(&piece.blob)?.is_some(),
        })
    }

    /// The bytes of `piece`, from the packs or from the held file `loose`. They match its hash.
    pub fn read(&mut self, index: &Index, piece: &Piece, loose: Option<HeldId>) -> Result<Bytes> {
        let (bytes, is_salted) = match loose {
            Some(id) => (
                self.bytes(self.layout.held_file(id), piece.offset, piece.len),
                false,
            ),
            None => match index.place(&piece.blob)? {
                Some(at) => (
                    self.unpack(at, piece.len),
                    at.pack.kind() == PackKind::Private,
                ),
                None => return Ok(Err(BlobFault::Missing)),
            },
        };
        let salt = SALT * usize::from(is_salted);
        Ok(bytes.and_then(|mut bytes| {
            if BlobId::of(&bytes) != piece.blob || bytes.len() < salt {
                return Err(BlobFault::Corrupt);
            }
            bytes.drain(..salt);
            Ok(bytes)
        }))
    }
}
