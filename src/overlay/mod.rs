//! The file system itself: each operation as check, capture, change.
//!
//! Invariant: a change reaches the real files only after its record is in the journal, and the
//! path in a record is the path at the record's place in history.
//!
//! Locks are taken in this order: `gate`, inode locks, `topology`, then the tables.

mod actors;
mod alter;
mod beneath;
mod create;
mod foreign_locks;
mod guards;
mod handles;
mod lineage;
mod listing;
mod locks;
mod nodes;
mod place;
mod read;
mod remove;
mod rename;
mod restore;

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64};

use crossbeam_channel::{Receiver, Sender};
use parking_lot::{Mutex, RwLock};

pub use actors::ToolCall;
pub use beneath::Stale;
pub use read::Found;
pub use restore::{Edit, OUTDATED, write_all};

use crate::error::{Context, Result};
use crate::policy::Rules;
use crate::store::{EntryKind, Event, Seq, Store};
use crate::sys::{self, Ino, Timestamp, Tree};

/// The umask for the daemon's own files. The store's directory is what keeps them private.
pub const OWN_UMASK: u32 = 0o022;

/// The process behind a request.
#[derive(Debug, Clone, Copy)]
pub struct Caller {
    /// A thread id, or 0 if the daemon cannot see the process.
    pub pid: u32,
    pub uid: u32,
    pub gid: u32,
    pub umask: u32,
    /// The kernel is writing back pages of a shared mapping.
    pub is_writeback: bool,
}

impl Caller {
    pub fn own() -> Self {
        Self {
            pid: std::process::id(),
            uid: nix::unistd::geteuid().as_raw(),
            gid: nix::unistd::getegid().as_raw(),
            umask: 0,
            is_writeback: false,
        }
    }

    /// Whether the caller is root or in the group, as it takes to leave setgid on a file of that group.
    pub fn may_keep_setgid(&self, gid: u32) -> bool {
        self.uid == 0 || self.gid == gid || sys::process::groups(self.pid).contains(&gid)
    }
}

pub struct Overlay {
    pub tree: Tree,
    pub store: Arc<Store>,
    pub actors: actors::Actors,
    pub rules: RwLock<Arc<Rules>>,
    pub brake: Mutex<guards::Brake>,
    /// The daemon's user and group.
    owner: (u32, u32),
    /// Whether a file can move from the tree into the store without a copy.
    pub store_is_near: bool,
    pub restore: restore::RestoreGuard,
    is_exposed: AtomicBool,
    /// Read-locked by every change, and write-locked for good when capture ends. It says whether changes are refused.
    gate: RwLock<bool>,
    locks: locks::InodeLocks,
    /// Write-locked while a directory moves.
    topology: RwLock<()>,
    dir_moves: AtomicU64,
    nodes: Mutex<nodes::Nodes>,
    handles: Mutex<handles::Handles>,
    watches: Option<beneath::Watches>,
    forgotten: Mutex<Vec<Arc<File>>>,
    stale: Sender<Stale>,
    last_mapped: Mutex<Option<read::MappedCheck>>,
}

impl Overlay {
    /// With `watch`, changes from beneath are noticed. The receiver hears what the kernel must forget.
    pub fn new(tree: Tree, store: Arc<Store>, watch: bool) -> Result<(Self, Receiver<Stale>)> {
        let (adopted, progress, runs) =
            store.read(|index| Ok((index.adopted()?, index.progress()?, index.of_kind(EntryKind::Run, Seq(0))?)))?;
        let runs =
            runs.into_iter().filter_map(|entry| if let Event::Run(run) = entry.event { Some(run) } else { None });
        let unwatched = |err: &std::io::Error| tracing::warn!(%err, "cannot watch for changes from beneath; the kernel will cache for one second only");
        let (stale, receiver) = crossbeam_channel::unbounded();
        let own = Caller::own();
        let overlay = Self {
            actors: actors::Actors::new(progress.last_step, runs).context("cannot start a thread")?,
            rules: RwLock::default(),
            brake: Mutex::default(),
            owner: (own.uid, own.gid),
            store_is_near: sys::can_rename_between(&tree, &store.held.dir),
            restore: restore::RestoreGuard::default(),
            is_exposed: AtomicBool::new(false),
            gate: RwLock::default(),
            locks: locks::InodeLocks::default(),
            topology: RwLock::default(),
            dir_moves: AtomicU64::new(0),
            nodes: Mutex::new(nodes::Nodes::new(adopted)),
            handles: Mutex::new(handles::Handles::new(sys::process::raise_descriptor_limit())),
            watches: watch.then(|| beneath::Watches::new().inspect_err(unwatched).ok()).flatten(),
            stale,
            forgotten: Mutex::default(),
            last_mapped: Mutex::default(),
            tree,
            store,
        };
        overlay.watch(Ino::ROOT, overlay.tree.root());
        Ok((overlay, receiver))
    }

    /// Waits for the changes in progress. Later ones fail with EROFS, or pass again.
    pub fn set_read_only(&self, is_read_only: bool) {
        *self.gate.write() = is_read_only;
    }

    fn pass_gate(&self) -> std::io::Result<parking_lot::RwLockReadGuard<'_, bool>> {
        Some(self.gate.read()).filter(|is_read_only| !**is_read_only).ok_or_else(|| sys::errno(libc::EROFS))
    }

    /// Waits for the changes in progress. Later ones wait for ever, so the process must end.
    pub fn close(&self) {
        std::mem::forget(self.gate.write());
    }

    fn ctime_of(&self, file: &File) -> Timestamp {
        self.tree.numbering.of(file).map(|meta| meta.ctime).unwrap_or_default()
    }
}
