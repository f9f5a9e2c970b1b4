//! The tree as it was at any instant, worked out from the index and the live files. It only reads.
//!
//! The rule throughout: a thing was at an instant as its first later record says, or if there is
//! none, as it is now. Invariant: where that may be untrue, the answer is a `Doubt`, not a guess.
//!
//! Several threads may share one `History`. A lock that is held while the index is asked is taken
//! after the index's own.

mod changes;
mod checkout;
mod contents;
mod deleted;
mod digest;
mod doubt;
mod error;
mod follow;
mod gaps;
mod git;
mod ignores;
mod inode;
mod links;
mod live;
mod net;
mod node;
mod origin;
mod past;
pub mod patch;
mod private;
mod regenerable;
mod rewritten;
mod search;
mod selection;
mod steps;
pub mod summary;
pub mod text;
mod trail;
mod undone;
mod unseen;
mod usage;
pub mod when;

use std::io;

use parking_lot::Mutex;

pub use changes::{Difference, PathChange};
pub use checkout::{Checkout, SharedGit};
pub use contents::{Contents, Recipe, join};
pub use deleted::Deletion;
pub use digest::Digest;
pub use doubt::{Doubt, DoubtOrError, OrDoubt, Split};
pub use error::HistoryError;
pub use ignores::Ignores;
pub use inode::Live;
pub use links::Links;
pub use live::{Extras, LiveFile, LiveTree};
pub use node::Node;
pub use origin::FormerNames;
pub use private::{ACL, is_open_to};
pub use regenerable::RegenerableTrees;
pub use search::Search;
pub use selection::{Pattern, Selection};
pub use steps::Reach;
pub use usage::Usage;

use crate::error::{Context, Result};
use crate::store::{
    Base, BlobFault, BlobReader, Gap, HeldId, Index, Instant, Layout, Lease, Owner, Piece, Seq,
    StoreError,
};
use crate::sys::{self, Meta, RelPath, Timestamp, Tree};

pub struct History {
    pub index: Index,
    pub base: Base,
    /// Oldest first. One that is still open ends at `Timestamp::MAX`.
    pub gaps: Vec<Gap>,
    /// Where the reader stands. Checkpoints that were set in other repositories are not theirs.
    pub vantage: RelPath,
    /// For a restore from a project's earlier store, that store's history.
    pub earlier: Option<Box<History>>,
    /// For a restore, the paths at which another file system lies over the mount.
    pub overmounted: Vec<RelPath>,
    /// Who is reading, if they may not see all that the store has.
    reader: Option<Owner>,
    layout: Layout,
    /// It changes when history is written again.
    pub generation: u64,
    lease: Lease,
    /// Everything up to this time is in the index.
    synced: Timestamp,
    /// `None` if the workspace has been deleted.
    live: Option<Mutex<Box<dyn LiveTree>>>,
    /// Those that no thread is using.
    blob_readers: Mutex<Vec<BlobReader>>,
    trails: trail::TrailCache,
    blind: gaps::GapCache,
    strays: inode::ScanCache,
    undone: undone::UndoneCache,
}

impl History {
    /// The present, which is read from the live tree alone.
    pub const NOW: Instant = Instant {
        seq: Seq::END,
        time: Timestamp::MAX,
    };

    pub fn open(layout: &Layout, tree: Option<&Tree>, synced: Timestamp) -> Result<Self> {
        Self::over(
            layout,
            tree.map(|tree| Box::new(tree.cursor()) as Box<dyn LiveTree>),
            synced,
        )
    }

    /// History as the store has it now. Everything up to `synced` must have been indexed.
    pub fn over(
        layout: &Layout,
        tree: Option<Box<dyn LiveTree>>,
        synced: Timestamp,
    ) -> Result<Self> {
        let lease = layout.lease();
        let generation = layout
            .generation()
            .context("cannot read the store")?
            .ok_or(StoreError::Empty)?;
        let index = Index::snapshot(&layout.index(generation))?;
        let base = index.base()?;
        Ok(Self {
            gaps: gaps::load(&index, &base)?,
            vantage: RelPath::root(),
            earlier: None,
            overmounted: Vec::new(),
            reader: private::reader_of(layout),
            live: tree.map(Mutex::new),
            blob_readers: Mutex::default(),
            layout: layout.clone(),
            generation,
            lease,
            trails: trail::TrailCache::default(),
            blind: gaps::GapCache::default(),
            strays: inode::ScanCache::default(),
            undone: undone::UndoneCache::default(),
            index,
            base,
            synced,
        })
    }

    /// The latest instant that this snapshot has all of.
    pub fn latest(&self) -> Result<Instant> {
        Ok(Instant {
            seq: self.index.progress()?.last.seq,
            time: self.synced,
        })
    }

    /// Fails if history has been written again since. Only a purge, or a full disk, takes bytes from a reader.
    fn check_current(&self) -> Result<()> {
        let is_current =
            self.layout.generation().context("cannot read the store")? == Some(self.generation);
        if is_current {
            Ok(())
        } else {
            Err(StoreError::Rewritten.into())
        }
    }

    fn has_blob(&self, piece: &Piece, loose: Option<HeldId>) -> Result<bool> {
        self.with_blob_reader(|reader| reader.has(&self.index, piece, loose))
    }

    pub fn read_blob(
        &self,
        piece: &Piece,
        loose: Option<HeldId>,
    ) -> Result<std::result::Result<Vec<u8>, BlobFault>> {
        self.with_blob_reader(|reader| reader.read(&self.index, piece, loose))
    }

    fn with_blob_reader<T>(&self, read: impl FnOnce(&mut BlobReader) -> Result<T>) -> Result<T> {
        let spare = self.blob_readers.lock().pop();
        let mut reader =
            spare.map_or_else(|| BlobReader::with_lease(&self.layout, &self.lease), Ok)?;
        let result = read(&mut reader);
        self.blob_readers.lock().push(reader);
        result
    }

    /// Asks the live tree about `path`. `None` if there is no such thing.
    fn live<T>(
        &self,
        path: &RelPath,
        ask: impl FnOnce(&mut dyn LiveTree) -> io::Result<T>,
    ) -> OrDoubt<Option<T>> {
        let Some(tree) = &self.live else {
            return Ok(None);
        };
        sys::found(ask(&mut **tree.lock())).map_err(|err| DoubtOrError::reading(path, err))
    }

    pub fn live_meta(&self, path: &RelPath) -> OrDoubt<Option<Meta>> {
        Ok(self.live(path, |tree| tree.meta(path))?.flatten())
    }

    pub fn live_names(&self, path: &RelPath) -> OrDoubt<Vec<std::ffi::OsString>> {
        Ok(self.live(path, |tree| tree.list(path))?.unwrap_or_default())
    }
}
