//! What the baseline is made from: the live tree, history, and its own items so far.

use std::ffi::OsString;
use std::sync::Arc;

use crate::error::{Context, Result};
use crate::history::History;
use crate::recorder::Recorder;
use crate::store::baseline::Row;
use crate::store::{Gap, Store};
use crate::sys::{RelPath, Timestamp};

pub struct BaselineInput {
    pub recorder: Arc<Recorder>,
    /// If not, the workspace has been deleted.
    pub has_tree: bool,
}

impl BaselineInput {
    pub fn store(&self) -> &Store {
        &self.recorder.store
    }

    pub fn history(&self) -> Result<History> {
        let (store, synced) = (self.store(), Timestamp::now());
        store.drain()?;

        let open = || {
            History::open(
                &store.layout,
                self.has_tree.then_some(&self.recorder.tree),
                synced,
            )
        };
        // A collection may have replaced the index just now.
        open().or_else(|_| open())
    }

    pub fn row(&self, path: &RelPath) -> Result<Option<Row>> {
        self.store().with_baseline(|table| table.get(path))
    }

    /// The sorted names in `dir` that have items.
    pub fn names(&self, dir: &RelPath) -> Result<Vec<OsString>> {
        self.store().with_baseline(|table| table.names(dir))
    }

    /// Has `paths` compared with their items at the next move.
    pub fn recheck(&self, paths: Vec<RelPath>, gap: Option<Gap>) -> Result<()> {
        let written = self.store().recheck(paths, gap);
        written.context("cannot write the journal")
    }
}
