//! The tree as it was at any instant, worked out from the index and the live files. It only reads.
//!
//! The rule throughout: a thing was at an instant as its first later record says, or if there is
//! none, as it is now. Invariant: where that may be untrue, the answer is a `Doubt`, not a guess.
//!
//! Several threads may share one `History`. A lock that is held while the index is asked is taken
//! after the index's own.

mod blobs;
mod checkout;
mod conversations;
mod deleted;
mod error;
mod forks;
mod gaps;
mod ignores;
mod inode;
mod lineage;
mod links;
mod logs;
mod node;
mod past;
mod private;
mod prompts;
mod recipes;
mod records;
mod regenerable;
mod renames;
mod revisions;
mod selection;
mod steps;
pub mod text;
mod unseen;
mod usage;
pub mod when;
mod worktrees;

use std::sync::Arc;

use crate::error::{Context, Result};
use crate::store::{Base, Index, Instant, Layout, Owner, StoreError};
use crate::sys::{Meta, RelPath, RootDir, Timestamp};
use crate::tree::{
    self, Blob, Contents, LiveFiles, Names, Node, OpenFile, OrDoubt, Recipe, Split, Storage, Tree,
};

pub use checkout::{Checkout, SharedGit, read_index, stage_the_same};
pub use deleted::Deletion;
pub use error::HistoryError;
pub use forks::ForkRecord;
pub use ignores::Ignores;
pub use lineage::{Lineage, LineageVersion};
pub use links::Links;
pub use logs::Logs;
pub use private::{ACL, is_open_to};
pub use regenerable::RegenerableTrees;
pub use renames::FormerNames;
pub use revisions::{FileText, Revision};
pub use selection::{Pattern, Selection};
pub use steps::{Reach, outermost};
pub use usage::Usage;

const LONGEST_FILE: u64 = 64 << 20;

/// One snapshot of the index over the live files. Its own methods say what a path was at an instant,
/// and each other kind of question has a type that borrows it.
pub struct History {
    pub index: Index,
    pub base: Base,
    pub gaps: gaps::RecordedGaps,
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
    /// Everything up to this time is in the index.
    pub synced: Timestamp,
    /// What is there where no record says otherwise. It is empty if the workspace has been deleted.
    files: Box<dyn Tree + Send + Sync>,
    blobs: blobs::Blobs,
    trails: node::TrailCache,
    blind: gaps::BlindSpots,
    strays: inode::ScanCache,
    links: links::LinkCache,
    undone: renames::UndoneCache,
}

/// Follows names through renames, forward and back.
#[derive(Clone, Copy)]
pub struct Renames<'a> {
    history: &'a History,
    index: &'a Index,
}

/// The git repositories in the workspace, and their worktrees.
#[derive(Clone, Copy)]
pub struct Repositories<'a> {
    history: &'a History,
    index: &'a Index,
}

/// The steps, and the paths that each reached.
#[derive(Clone, Copy)]
pub struct Steps<'a> {
    history: &'a History,
    index: &'a Index,
}

/// Turns what a user says into an instant.
#[derive(Clone, Copy)]
pub struct Instants<'a> {
    history: &'a History,
    index: &'a Index,
}

/// What has been deleted, and is still gone.
#[derive(Clone, Copy)]
pub struct Deletions<'a> {
    history: &'a History,
    index: &'a Index,
}

impl History {
    /// The present, which is read from the live tree alone.
    pub const NOW: Instant = tree::NOW;

    pub fn open(layout: &Layout, root: Option<&RootDir>, synced: Timestamp) -> Result<Self> {
        let files = root.map(LiveFiles::new).unwrap_or_default();
        Self::over(layout, Box::new(files), synced)
    }

    /// History as the store has it now. Everything up to `synced` must have been indexed.
    pub fn over(
        layout: &Layout,
        files: Box<dyn Tree + Send + Sync>,
        synced: Timestamp,
    ) -> Result<Self> {
        let lease = layout.lease();
        let generation = layout.generation().context("cannot read the store")?;
        let generation = generation.ok_or(StoreError::Empty)?;
        let index = Index::snapshot(&layout.index(generation))?;
        let base = index.base()?;
        Ok(Self {
            gaps: gaps::RecordedGaps::load(&index, &base)?,
            vantage: RelPath::root(),
            earlier: None,
            overmounted: Vec::new(),
            reader: private::reader_of(layout),
            files,
            blobs: blobs::Blobs::new(layout, generation, lease),
            layout: layout.clone(),
            generation,
            trails: node::TrailCache::default(),
            blind: gaps::BlindSpots::default(),
            strays: inode::ScanCache::default(),
            links: links::LinkCache::default(),
            undone: renames::UndoneCache::default(),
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

    /// The same, for a copy of the tree. Changes went on while the journal was being indexed, and some are in the snapshot.
    pub fn last_instant(&self) -> Result<Instant> {
        let mut at = self.latest()?;
        if let Some(last) = self.index.entry_up_to(at.seq)? {
            at.time = at.time.max(last.time);
        }
        Ok(at)
    }

    /// The history that a restore takes its versions from.
    pub fn source(&self) -> &Self {
        self.earlier.as_deref().unwrap_or(self)
    }

    pub fn renames(&self) -> Renames<'_> {
        let (history, index) = (self, &self.index);
        Renames { history, index }
    }

    pub fn repositories(&self) -> Repositories<'_> {
        let (history, index) = (self, &self.index);
        Repositories { history, index }
    }

    pub fn steps(&self) -> Steps<'_> {
        let (history, index) = (self, &self.index);
        Steps { history, index }
    }

    pub fn instants(&self) -> Instants<'_> {
        let (history, index) = (self, &self.index);
        Instants { history, index }
    }

    pub fn deleted(&self) -> Deletions<'_> {
        let (history, index) = (self, &self.index);
        Deletions { history, index }
    }

    /// The live files.
    pub fn files(&self) -> &dyn Tree {
        &*self.files
    }

    pub fn live_meta(&self, path: &RelPath) -> OrDoubt<Option<Meta>> {
        Ok(self.files.node(path)?.map(|node| node.meta))
    }

    /// A small file's bytes at `at`. `None` if there was no file, or history cannot give it.
    pub fn file_at(&self, path: &RelPath, at: Instant) -> Result<Option<Vec<u8>>> {
        let bytes = self.node(path, at).and_then(|node| {
            node.filter(|node| node.is_file())
                .map_or(Ok(None), |node| self.at(node.at).bytes(&node, LONGEST_FILE))
        });
        Ok(bytes.split()?.ok().flatten())
    }

    pub fn live_names(&self, path: &RelPath) -> OrDoubt<Names> {
        self.files.names(&Node::live(path.clone(), Meta::default()))
    }

    /// Whether something is known to be at `path` now.
    pub fn is_live(&self, path: &RelPath) -> bool {
        matches!(self.live_meta(path), Ok(Some(_)))
    }

    pub fn contents<'a>(&'a self, recipe: &'a Recipe) -> Contents<'a> {
        Contents::new(self, recipe)
    }
}

impl Storage for History {
    fn blob(&self, blob: &Blob) -> OrDoubt<Arc<Vec<u8>>> {
        self.blobs.read(&self.index, blob).map(Arc::new)
    }

    fn open(&self, base: &Node) -> OrDoubt<Box<dyn OpenFile + '_>> {
        self.files.storage().open(base)
    }
}
