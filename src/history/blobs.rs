//! Reads saved bytes for one snapshot of the index, from any number of threads.

use parking_lot::Mutex;

use crate::error::{Context, Error, Result};
use crate::store::{BlobFault, BlobReader, HeldId, Index, Layout, Lease, Loss, Piece, StoreError};
use crate::tree::{Blob, Doubt, OrDoubt};

pub struct Blobs {
    layout: Layout,
    generation: u64,
    lease: Lease,
    /// Those that no thread is using.
    readers: Mutex<Vec<BlobReader>>,
}

impl Blobs {
    pub fn new(layout: &Layout, generation: u64, lease: Lease) -> Self {
        Self {
            layout: layout.clone(),
            generation,
            lease,
            readers: Mutex::default(),
        }
    }

    pub fn with_reader<T>(&self, read: impl FnOnce(&mut BlobReader) -> Result<T>) -> Result<T> {
        let spare = self.readers.lock().pop();
        let mut reader =
            spare.map_or_else(|| BlobReader::with_lease(&self.layout, &self.lease), Ok)?;
        let result = read(&mut reader);
        self.readers.lock().push(reader);
        result
    }

    pub fn has(&self, index: &Index, piece: &Piece, loose: Option<HeldId>) -> Result<bool> {
        self.with_reader(|reader| reader.has(index, piece, loose))
    }

    pub fn read(&self, index: &Index, blob: &Blob) -> OrDoubt<Vec<u8>> {
        let generation = || self.layout.generation().context("cannot read the store");
        let doubt = match self.with_reader(|reader| reader.read(index, &blob.piece, blob.loose))? {
            Ok(bytes) => return Ok(bytes),
            Err(BlobFault::Private) => Doubt::Private,
            Err(BlobFault::Missing) if blob.may_expire => Doubt::Lost(Loss::Expired),
            // Only a purge, or a full disk, takes bytes from a reader.
            Err(_) if !blob.may_expire && generation()? != Some(self.generation) => {
                return Err(Error::from(StoreError::Rewritten).into());
            }
            Err(_) => Doubt::Lost(Loss::Damaged),
        };
        Err(doubt.into())
    }
}
