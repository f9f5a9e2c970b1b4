//! The file system itself: each operation as check, capture, change.
//!
//! Invariant: a change reaches the real files only after its record is in the journal, and the
//! path in a record is the path at the record's place in history.

mod actors;
mod ahead;
mod alter;
mod at_risk;
mod beneath;
mod create;
mod foreign_locks;
mod fsync;
mod guards;
mod handles;
mod handover;
mod home;
mod inodes;
mod lineage;
mod listing;
mod live_runs;
mod locks;
mod order;
mod orphans;
mod page_cache;
mod permit;
mod place;
mod read;
mod remove;
mod rename;
mod restore;
mod room;
mod unseen;
mod write;

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use crossbeam_channel::Receiver;
use parking_lot::Mutex;

pub use actors::ToolCall;
pub use ahead::CAPABILITIES;
pub use beneath::Stale;
pub use read::Found;
pub use restore::{Edit, OUTDATED, write_all};

use crate::error::Result;
use crate::store::Store;
use crate::sys::{self, Ino, Meta, Timestamp, Tree};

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
    /// A write by this caller clears setuid and setgid.
    pub drops_privileges: bool,
    /// The store has refused the change, and it is being tried again without capture.
    pub is_unsaved: bool,
}

impl Caller {
    pub fn own() -> Self {
        Self {
            pid: std::process::id(),
            uid: rustix::process::geteuid().as_raw(),
            gid: rustix::process::getegid().as_raw(),
            umask: 0,
            is_writeback: false,
            drops_privileges: false,
            is_unsaved: false,
        }
    }

    /// Whether the caller is root or in the group, as it takes to leave setgid on a file of that group.
    pub fn may_keep_setgid(&self, gid: u32) -> bool {
        self.uid == 0 || self.gid == gid || sys::process::groups(self.pid).contains(&gid)
    }

    /// A file's permissions without setuid, and without setgid where it means that. `None` if it has neither.
    fn perm_after_write(&self, meta: &Meta) -> Option<u32> {
        let loses_setgid = meta.mode & libc::S_ISGID != 0
            && (meta.mode & libc::S_IXGRP != 0 || !self.may_keep_setgid(meta.gid));
        let setgid = if loses_setgid { libc::S_ISGID } else { 0 };
        Some(meta.perm() & !(libc::S_ISUID | setgid))
            .filter(|&perm| perm != meta.perm() && meta.is_file())
    }
}

pub struct Overlay {
    pub tree: Tree,
    pub store: Arc<Store>,
    pub actors: actors::Actors,
    pub guards: guards::Guards,
    pub beneath: beneath::Beneath,
    pub restore: restore::RestoreGuard,
    pub locks: locks::Locks,
    home: Option<home::Home>,
    inodes: Mutex<inodes::InodeTable>,
    handles: Mutex<handles::Handles>,
    last_mapped: Mutex<Option<read::MappedCheck>>,
    /// In `seconds_up`.
    flush_until: AtomicU32,
    /// The daemon's user and group.
    owner: (u32, u32),
    /// Whether a file can move from the tree into the store without a copy.
    pub store_is_near: bool,
}

impl Overlay {
    /// With `watch`, changes from beneath are noticed. The receiver hears what the kernel must forget.
    pub fn new(tree: Tree, store: Arc<Store>, watch: bool) -> Result<(Self, Receiver<Stale>)> {
        let adopted = store.read(|index| index.adopted())?;
        let ((beneath, receiver), own) = (beneath::Beneath::new(watch), Caller::own());
        let overlay = Self {
            actors: actors::Actors::load(&store)?,
            owner: (own.uid, own.gid),
            store_is_near: sys::can_rename_between(&tree, &store.held.dir),
            restore: restore::RestoreGuard::default(),
            guards: guards::Guards::load(&store.layout),
            home: store.layout.is_home().then(home::Home::default),
            locks: locks::Locks::default(),
            beneath,
            inodes: Mutex::new(inodes::InodeTable::new(adopted)),
            handles: Mutex::new(handles::Handles::new(sys::process::raise_descriptor_limit())),
            last_mapped: Mutex::default(),
            flush_until: 0.into(),
            tree,
            store,
        };
        overlay.watch(Ino::ROOT, overlay.tree.root());
        Ok((overlay, receiver))
    }

    fn ctime_of(&self, file: &File) -> Timestamp {
        self.tree
            .numbering
            .of(file)
            .map(|meta| meta.ctime)
            .unwrap_or_default()
    }
}
