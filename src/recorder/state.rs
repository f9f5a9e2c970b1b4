//! All that capture keeps for one workspace.

use std::fs::File;
use std::io;
use std::sync::Arc;

use parking_lot::Mutex;

use super::actors::Actors;
use super::caller::Caller;
use super::coverage::Coverage;
use super::draft::Drafts;
use super::guards::Guards;
use super::inodes::Inodes;
use super::locks::{Locked, Locks};
use super::protected_links;
use super::restore_guard::RestoreGuard;
use crate::error::Result;
use crate::policy::Rules;
use crate::store::{Author, Change, Class, Op, Outcome, Store};
use crate::sys::{self, Alter, Meta, RootDir, Timestamp};

pub struct Recorder {
    pub tree: RootDir,
    pub store: Arc<Store>,
    pub actors: Actors,
    pub coverage: Coverage,
    pub guards: Guards,
    pub restore: RestoreGuard,
    pub locks: Locks,
    pub drafts: Drafts,
    /// The process that makes the changes.
    pub(super) own: Caller,
}

impl Recorder {
    pub fn new(tree: RootDir, store: Arc<Store>) -> Result<Self> {
        Ok(Self {
            actors: Actors::load(store.clone())?,
            coverage: Coverage::load(store.clone(), tree.clone())?,
            guards: Guards::load(&store.layout),
            restore: RestoreGuard::new(),
            locks: Locks::new(),
            drafts: Drafts::default(),
            own: Caller::own(),
            tree,
            store,
        })
    }

    pub fn configure(&self, rules: Arc<Rules>, brake_limit: Option<u64>) {
        protected_links::follow_anchored(&self.tree, &self.store.layout, &rules);
        self.guards.configure(rules.clone(), brake_limit);
        self.coverage.configure(rules);
    }

    pub fn meta(&self, file: &File) -> io::Result<Meta> {
        self.tree.numbering.of(file)
    }

    pub fn ctime_of(&self, file: &File) -> Timestamp {
        self.meta(file).map(|meta| meta.ctime).unwrap_or_default()
    }

    pub fn may_chmod(&self, meta: &Meta) -> bool {
        [0, meta.uid].contains(&self.own.uid)
    }

    /// Fails while a process beneath the mount has the file locked.
    ///
    /// Locks and shared mappings do not cross the mount, so both sides could hold one lock at once. A
    /// SQLite reader would then take itself for the last user, and delete the other side's log.
    pub fn check_unlocked(&self, file: &File) -> io::Result<()> {
        /// A test takes a lock for an instant, which a second test would find.
        static TESTING: Mutex<()> = Mutex::new(());
        let alone = self.coverage.gaps.is_exposed().then(|| TESTING.lock());
        if alone.is_some() && sys::is_locked(file) {
            return Err(sys::errno(sys::EBUSY));
        }
        Ok(())
    }

    /// Runs `attempt`, if need be with the owner's read and write permission switched on.
    ///
    /// The kernel has checked the caller's rights, which can outlast the mode: a file created
    /// read-only is writable through the descriptor that made it, and anyone may unlink an
    /// unreadable file. A daemon that is not root has no other way to open it.
    pub fn with_owner_access<T>(
        &self,
        inodes: &dyn Inodes,
        locked: &Locked<'_>,
        file: &File,
        attempt: impl Fn() -> io::Result<T>,
    ) -> io::Result<T> {
        self.with_mode_bits(inodes, locked, file, sys::S_IRUSR | sys::S_IWUSR, attempt)
    }

    /// The same for any bits. The record lets recovery put the mode back.
    pub fn with_mode_bits<T>(
        &self,
        inodes: &dyn Inodes,
        _: &Locked<'_>,
        file: &File,
        bits: u32,
        attempt: impl Fn() -> io::Result<T>,
    ) -> io::Result<T> {
        let denied = match attempt() {
            Err(err) if sys::is_denied(&err) => err,
            done => return done,
        };
        let meta = self.meta(file)?;
        if meta.uid != self.own.uid {
            return Err(denied);
        }
        let _no_moves = self.locks.topology.read();
        let path = inodes.table().lock().path_of(meta.ino);
        let lifted = |path| Change::new(Op::Lifted, Author::default(), path, Class::Source, meta);
        let record = path.map(|path| self.store.begin(&[lifted(path).into()]));
        let record = record.transpose()?;
        let chmod = |perm| Alter::Chmod { perm }.apply(file);
        let done = chmod(meta.perm() | bits).and_then(|_| attempt());
        let restored = chmod(meta.perm());
        if let Some(seq) = record {
            let ctimes = vec![self.ctime_of(file)];
            self.store.finish(Outcome::new(seq, true, ctimes));
        }
        // A `stat` meanwhile may have left the lifted mode in the kernel's cache.
        inodes.outdate_attributes(meta.ino);
        restored.and(done)
    }
}
