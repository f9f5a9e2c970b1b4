//! Finds and opens the inodes that the kernel names by number, and keeps the table in line with the disk.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use crossbeam_channel::Receiver;
use parking_lot::Mutex;

use super::handles::{Handles, Orphan};
use super::inodes::{Inode, InodeTable, SharedTable};
use super::stale::{Stale, StaleQueue};
use super::unseen::Unseen;
use super::watches::{self, Watches};
use crate::recorder::{Handle, Inodes, Locator, Locked, NameTable, Place, Recorder, generation};
use crate::store::HeldId;
use crate::sys::lock_order::{Rank, Ranked};
use crate::sys::{self, Access, Dir, Ino, Meta};

/// How long to wait for the lock of a directory that is in the way.
const PATIENCE: Duration = Duration::from_secs(2);

/// An inode, as the kernel is told of it.
#[derive(Debug, Clone, Copy)]
pub struct Found {
    pub meta: Meta,
    pub generation: u32,
    /// Whether the daemon will hear if the name changes from beneath.
    pub watched: bool,
}

impl Found {
    fn new(meta: Meta, watched: bool) -> Self {
        Self {
            generation: generation(&meta),
            meta,
            watched,
        }
    }

    /// The same for the inode. Through a link outside the tree, it can change without a sign.
    pub fn inode_watched(&self) -> bool {
        self.watched && !self.meta.has_other_names()
    }
}

pub struct KernelInodes {
    pub recorder: Arc<Recorder>,
    pub stale: StaleQueue,
    /// `None` without fanotify.
    pub watches: Option<Watches>,
    pub(super) table: SharedTable,
    pub(super) handles: Ranked<Mutex<Handles>>,
    /// Whether an earlier worker has left names.
    pub(super) has_inherited: AtomicBool,
    /// The files of that worker's which the kernel has yet to be told to drop.
    pub(super) undropped: Mutex<Vec<Ino>>,
}

impl KernelInodes {
    pub(super) fn new(recorder: Arc<Recorder>) -> (Self, Receiver<Stale>) {
        let (stale, receiver) = StaleQueue::new();
        let handles = Handles::new(sys::process::raise_descriptor_limit());
        let files = Self {
            recorder,
            stale,
            watches: Watches::new(),
            table: Ranked::new(Rank::InodeTable, Mutex::new(InodeTable::new())),
            handles: Ranked::new(Rank::Handles, Mutex::new(handles)),
            has_inherited: false.into(),
            undropped: Mutex::default(),
        };
        files.watch(Ino::ROOT, files.recorder.tree.root());
        (files, receiver)
    }

    pub fn locator(&self) -> Locator<'_> {
        Locator {
            recorder: &self.recorder,
            inodes: self,
        }
    }

    pub fn unseen(&self) -> Unseen<'_> {
        Unseen {
            at: self.locator(),
            table: &self.table,
            stale: &self.stale,
        }
    }

    fn watch(&self, ino: Ino, dir: &File) {
        if let Some(watches) = &self.watches {
            watches.add(&self.recorder, &self.table, ino, dir);
        }
    }

    pub fn is_watched(&self, dir: Ino) -> bool {
        (self.table.lock().get(dir)).is_ok_and(|node| self.may_cache(node))
    }

    /// Whether the kernel may cache a directory's entries for long. A home has more directories than
    /// can be watched, but is mounted before any process can get beneath it.
    fn may_cache(&self, dir: &Inode) -> bool {
        let coverage = &self.recorder.coverage;
        dir.watched == Some(true) || (coverage.is_home && !coverage.gaps.is_exposed())
    }

    /// Looks `name` up on the disk and enters it into the table.
    pub(super) fn observe(
        &self,
        parent: Ino,
        dir: &File,
        name: &OsStr,
        lookups: u64,
    ) -> io::Result<Found> {
        let mut epoch = None;
        loop {
            let meta = self.recorder.tree.numbering.at(dir, name)?;
            let mut table = self.table.lock();
            let was_known = table.find(meta.ino).is_some();
            // The kernel revalidates without locking the directory. A name that is news may
            // therefore have been renamed away since the `statx`, unless no name has changed.
            if epoch != Some(table.epoch)
                && was_known
                && !table.has_name(&meta, parent, name)
                && meta.ino != Ino::ROOT
            {
                epoch = Some(table.epoch);
                continue;
            }
            let replaced = table.enter(&meta, lookups);
            table.add_name(&meta, parent, name);
            if self.recorder.coverage.gaps.was_exposed_at(meta.ctime) {
                let dir = table.get(if meta.is_dir() { meta.ino } else { parent })?;
                watches::note_sight(dir, &meta, replaced || !was_known);
            }
            let changed = meta.is_file() && table.known(meta.ino)?.has_changed(&meta);
            let watched = self.may_cache(table.get(parent)?);
            let is_outdated = table.has_outdated_pages(&meta);
            drop(table);
            if is_outdated {
                self.stale.push(Stale::Inode(meta.ino));
            }
            if replaced {
                let _closing = self.handles.lock().remove(meta.ino);
            }
            if changed {
                self.stale.push(Stale::Suspect(meta.ino));
            }
            return Ok(Found::new(meta, watched));
        }
    }

    pub fn lookup(&self, parent: Ino, name: &OsStr) -> io::Result<Found> {
        self.observe(parent, &*self.dir(parent)?, name, 1)
    }

    pub fn getattr(&self, ino: Ino) -> io::Result<Found> {
        self.describe(self.recorder.meta(&*self.handle(ino, Access::Path)?)?)
    }

    pub fn describe(&self, mut meta: Meta) -> io::Result<Found> {
        let mut table = self.table.lock();
        let node = table.known(meta.ino)?;
        let parent = node.names.first().map(|name| name.parent);
        let changed = node.has_changed(&meta);
        let watched = self.may_cache(table.get(parent.unwrap_or(Ino::ROOT))?);
        drop(table);
        if changed {
            self.stale.push(Stale::Suspect(meta.ino));
        }
        if parent.is_none() && self.held_as(meta.ino).is_some() {
            meta.nlink = 0;
        }
        Ok(Found::new(meta, watched))
    }

    fn cached(&self, ino: Ino) -> Option<Handle> {
        self.handles.lock().get(ino)
    }

    fn cache(&self, ino: Ino, file: File, access: Access) -> Handle {
        if access == Access::ReadWrite {
            // Saving the old bytes is no read of the program's.
            sys::keep_atime(&file);
        }
        let file = Arc::new(file);
        let handle = Handle { file, access };
        let _closing = self.handles.lock().put(ino, handle.clone());
        handle
    }

    /// Whether to call `close_forgotten`. It does not wait for a thread that may be starving.
    pub fn has_forgotten(&self) -> bool {
        (self.handles.unranked.try_lock()).is_some_and(|handles| !handles.forgotten.is_empty())
    }

    pub fn close_forgotten(&self) {
        let _closing = std::mem::take(&mut self.handles.lock().forgotten);
    }

    /// Closes the descriptors that have not been used since the last call. Returns whether any remain.
    pub fn close_unused(&self) -> bool {
        self.close_forgotten();
        let _closing = self.handles.lock().age();
        !self.handles.lock().is_empty()
    }

    /// A descriptor with at least `access`, for a caller that holds no lock.
    pub(super) fn handle(&self, ino: Ino, access: Access) -> io::Result<Arc<File>> {
        match self.cached(ino).filter(|handle| handle.access >= access) {
            Some(handle) => Ok(handle.file),
            None => Ok(self.open(&self.recorder.locks.lock(ino), ino, access)?.file),
        }
    }

    /// Runs `open` on a name in `dir`, even if that may no longer be searched: open files and
    /// working directories stay usable whatever happens to the modes above them.
    fn passing(
        &self,
        ino: Ino,
        dir: &File,
        open: impl Fn() -> io::Result<File>,
    ) -> io::Result<File> {
        let recorder = &self.recorder;
        let is_shut = || matches!(recorder.meta(dir), Ok(meta) if meta.mode & sys::S_IXUSR == 0);
        match open() {
            Err(err) if sys::is_denied(&err) => match recorder.locks.lock_within(ino, PATIENCE) {
                Some(locked) if is_shut() => {
                    recorder.with_mode_bits(self, &locked, dir, sys::S_IXUSR, open)
                }
                _ => open(),
            },
            opened => opened,
        }
    }

    /// A name can lead elsewhere after a change from beneath. ESTALE has the kernel look it up again.
    fn checked(&self, opened: io::Result<File>, ino: Ino, expected: u32) -> io::Result<File> {
        let is_it = |meta: Meta| meta.ino == ino && generation(&meta) == expected;
        let file = sys::found(opened)?.filter(|file| self.recorder.meta(file).is_ok_and(is_it));
        file.ok_or_else(|| sys::errno(sys::ESTALE))
    }

    fn open_by_name(&self, ino: Ino, access: Access) -> io::Result<File> {
        for search in [false, true] {
            if search {
                self.locator().find_other_names(ino)?;
            }
            let (names, generation) =
                (self.locator()).known(ino, |node| (node.names.clone(), node.generation))?;
            for name in names {
                let opened = self.dir(name.parent).and_then(|dir| {
                    let open = || Dir::of(&dir).open(&*name.name, access);
                    self.checked(self.passing(name.parent, &dir, open), ino, generation)
                });
                match opened {
                    Err(err) if err.raw_os_error() == Some(sys::ESTALE) => {}
                    opened => return opened,
                }
            }
        }
        Err(sys::errno(sys::ESTALE))
    }
}

impl Inodes for KernelInodes {
    fn table(&self) -> &Ranked<Mutex<dyn NameTable>> {
        &self.table
    }

    fn look(&self, parent: Ino, dir: &File, name: &OsStr, pins: u64) -> io::Result<Meta> {
        Ok(self.observe(parent, dir, name, pins)?.meta)
    }

    /// The directory is watched before anything in it can be cached.
    fn dir(&self, ino: Ino) -> io::Result<Arc<File>> {
        let known = |ino| match ino {
            Ino::ROOT => Some(self.recorder.tree.root().clone()),
            _ => self.cached(ino).map(|handle| handle.file),
        };
        if let Some(dir) = known(ino) {
            return Ok(dir);
        }
        let mut no_moves = self.recorder.locks.topology.read();
        let (mut way, mut at) = (Vec::new(), ino);
        let mut dir = loop {
            if let Some(dir) = known(at) {
                break dir;
            }
            let mut table = self.table.lock();
            let node = table.known(at)?;
            let is_on_the_way = node.is_dir && way.len() < 1 << 16;
            let name = node.names.first().filter(|_| is_on_the_way);
            let name = name.cloned().ok_or_else(|| sys::errno(sys::ESTALE))?;
            way.push((at, node.generation, name.name));
            at = name.parent;
        };
        for (ino, generation, name) in way.into_iter().rev() {
            let open = || Dir::of(&dir).subdir(&*name);
            let opened = match open() {
                Err(err) if sys::is_denied(&err) => {
                    drop(no_moves);
                    let opened = self.passing(at, &dir, open);
                    no_moves = self.recorder.locks.topology.read();
                    opened
                }
                opened => opened,
            };
            let opened = self.checked(opened, ino, generation)?;
            self.watch(ino, &opened);
            (at, dir) = (ino, self.cache(ino, opened, Access::Path).file);
        }
        Ok(dir)
    }

    fn open(&self, locked: &Locked<'_>, ino: Ino, access: Access) -> io::Result<Handle> {
        let file = match self.cached(ino) {
            Some(handle) if handle.access >= access => return Ok(handle),
            Some(handle) => handle.file,
            None if self.locator().known(ino, |node| node.is_dir)? => self.dir(ino)?,
            None => match self.open_by_name(ino, access) {
                Err(err) if sys::is_denied(&err) && access > Access::Path => {
                    Arc::new(self.open_by_name(ino, Access::Path)?)
                }
                opened => return Ok(self.cache(ino, opened?, access)),
            },
        };
        if access == Access::Path {
            return Ok(Handle { file, access });
        }
        let (recorder, reopen) = (&self.recorder, || sys::reopen(&file, access));
        let reopened = recorder.with_owner_access(self, locked, &file, reopen)?;
        Ok(self.cache(ino, reopened, access))
    }

    fn born(&self, meta: &Meta, name: Option<(Ino, &OsStr)>, file: Option<File>) {
        let mut table = self.table.lock();
        table.stop_awaiting(meta.ino);
        table.enter(meta, 1);
        // The number may have belonged to an inode that was deleted from beneath.
        let _closing = self.handles.lock().remove(meta.ino);
        name.inspect(|(parent, name)| table.add_name(meta, *parent, name));
        drop(table);
        let handle = file.map(|file| self.cache(meta.ino, file, Access::ReadWrite));
        if let (None, Some(handle)) = (name, handle) {
            let orphan = Orphan { handle, held: None };
            self.handles.lock().orphans.insert(meta.ino, orphan);
        }
    }

    fn linked(&self, meta: &Meta, parent: Ino, name: &OsStr) {
        let mut table = self.table.lock();
        table.enter(meta, 1);
        table.add_name(meta, parent, name);
        drop(table);
        self.handles.lock().orphans.remove(&meta.ino);
    }

    fn unlinked(
        &self,
        ino: Ino,
        (parent, name): (Ino, &OsStr),
        handle: Handle,
        held: Option<HeldId>,
    ) {
        let mut table = self.table.lock();
        table.remove_name(ino, parent, name);
        if table.find(ino).is_some_and(|node| node.names.is_empty()) {
            let orphan = Orphan { handle, held };
            self.handles.lock().orphans.insert(ino, orphan);
        }
    }

    fn unpin(&self, ino: Ino, lookups: u64) {
        let mut table = self.table.lock();
        // Under the table's lock, because the number is free for a new inode once this closes.
        let closing = (table.forget(ino, lookups)).then(|| self.handles.lock().remove(ino));
        drop(table);
        // Closing a deleted file is what frees its blocks, and the next request should not wait for that.
        if let Some(closing) = closing {
            self.handles.lock().close_later(&closing);
        }
    }

    fn held_as(&self, ino: Ino) -> Option<HeldId> {
        self.handles.lock().orphans.get(&ino)?.held
    }

    fn record_unseen(&self) -> io::Result<()> {
        let Some(watches) = &self.watches else {
            return Ok(());
        };
        watches.with_notices(|since, notices| {
            let _open = self.recorder.locks.gate.read();
            // A cached descriptor may now lead out of the tree, or keep a deleted file alive.
            while self.close_unused() {}
            self.unseen().record(watches, since, notices)
        })
    }

    fn before_change(&self, place: &Place<'_>, ino: Option<Ino>) -> io::Result<()> {
        watches::recheck_unwatched(&self.recorder, &self.table, place, ino)
    }

    fn before_alter(&self, meta: &Meta) {
        if self.recorder.coverage.gaps.was_exposed_at(meta.ctime)
            && let Ok(node) = self.table.lock().get(meta.ino)
        {
            watches::note_sight(node, meta, false);
        }
    }

    fn outdate_contents(&self, ino: Ino) {
        self.stale.push(Stale::Inode(ino));
    }

    fn outdate_attributes(&self, ino: Ino) {
        self.stale.push(Stale::Attributes(ino));
    }

    fn outdate_name(&self, dir: Ino, name: &OsStr) {
        self.stale.push(Stale::Entry(dir, name.to_owned()));
        self.stale.push(Stale::Inode(dir));
    }

    fn outdate_guards(&self) {
        self.stale.push(Stale::Guarded);
    }
}
