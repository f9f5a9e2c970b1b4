//! Descriptors for inodes. The mount gets no `open` or `release`, so they hang on inodes in a
//! bounded cache and are opened again by name when needed.

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::RwLockReadGuard;
use rustc_hash::FxHashMap;

use super::inodes::generation;
use super::locks::Locked;
use super::{Overlay, Stale};
use crate::store::{Author, Change, Class, HeldId, Op, Outcome};
use crate::sys::{self, Access, Alter, Dir, Ino};

/// How long to wait for the lock of a directory that is in the way.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Debug, Clone)]
pub struct Handle {
    pub file: Arc<File>,
    pub access: Access,
}

/// An inode without a name. Only its descriptor leads to it, so that stays until the kernel forgets it.
#[derive(Debug)]
pub struct Orphan {
    pub handle: Handle,
    /// The inode itself lies in the store, and must be swapped for a copy before it changes.
    pub held: Option<HeldId>,
}

/// Two generations: when the young one is full the old one is closed, which approximates LRU.
#[derive(Debug, Default)]
pub struct Handles {
    young: FxHashMap<Ino, Handle>,
    old: FxHashMap<Ino, Handle>,
    pub orphans: FxHashMap<Ino, Orphan>,
    /// Of inodes that the kernel has forgotten. They wait for `close_forgotten`.
    forgotten: Vec<Arc<File>>,
    descriptor_limit: usize,
}

/// Descriptors to close once no lock is held: closing the last one of a file can take long.
type Closing = FxHashMap<Ino, Handle>;

impl Handles {
    pub fn new(descriptor_limit: u64) -> Self {
        Self {
            descriptor_limit: descriptor_limit.try_into().unwrap_or(usize::MAX),
            ..Self::default()
        }
    }

    /// Orphans cannot be closed, so the cache makes way for them.
    fn per_generation(&self) -> usize {
        (self.descriptor_limit.saturating_sub(self.orphans.len()) / 5).clamp(8, 512)
    }

    fn get(&mut self, ino: Ino) -> Option<Handle> {
        if let Some(handle) = self
            .orphans
            .get(&ino)
            .map(|orphan| &orphan.handle)
            .or(self.young.get(&ino))
        {
            return Some(handle.clone());
        }
        let handle = self.old.remove(&ino)?;
        self.young.insert(ino, handle.clone());
        Some(handle)
    }

    #[must_use]
    pub fn put(&mut self, ino: Ino, handle: Handle) -> Closing {
        if let Some(orphan) = self.orphans.get_mut(&ino) {
            orphan.handle = handle;
            return Closing::default();
        }
        self.young.insert(ino, handle);
        if self.young.len() < self.per_generation() {
            Closing::default()
        } else {
            self.age()
        }
    }

    #[must_use]
    pub fn age(&mut self) -> Closing {
        std::mem::replace(&mut self.old, std::mem::take(&mut self.young))
    }

    /// Keeps them open, unless too many are waiting.
    pub fn close_later(&mut self, handles: &[Option<Handle>]) {
        if self.forgotten.len() < self.per_generation() / 2 {
            let files = handles.iter().flatten().map(|handle| handle.file.clone());
            self.forgotten.extend(files);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.young.is_empty() && self.old.is_empty()
    }

    #[must_use]
    pub fn remove(&mut self, ino: Ino) -> [Option<Handle>; 3] {
        [
            self.young.remove(&ino),
            self.old.remove(&ino),
            self.orphans.remove(&ino).map(|orphan| orphan.handle),
        ]
    }
}

impl Overlay {
    pub(super) fn cached(&self, ino: Ino) -> Option<Handle> {
        self.handles.lock().get(ino)
    }

    pub(super) fn cache(&self, ino: Ino, file: File, access: Access) -> Handle {
        if access == Access::ReadWrite {
            // Saving the old bytes is no read of the program's.
            sys::keep_atime(&file);
        }
        let handle = Handle {
            file: Arc::new(file),
            access,
        };
        let closing = self.handles.lock().put(ino, handle.clone());
        drop(closing);
        handle
    }

    /// Whether to call `close_forgotten`. It does not wait for a thread that may be starving.
    pub fn has_forgotten(&self) -> bool {
        self.handles
            .try_lock()
            .is_some_and(|handles| !handles.forgotten.is_empty())
    }

    pub fn close_forgotten(&self) {
        let closing = std::mem::take(&mut self.handles.lock().forgotten);
        drop(closing);
    }

    /// Closes the descriptors that have not been used since the last call. Returns whether any remain.
    pub fn close_unused(&self) -> bool {
        self.close_forgotten();
        let closing = self.handles.lock().age();
        drop(closing);
        !self.handles.lock().is_empty()
    }

    /// Opens a directory, and has it watched before anything in it can be cached.
    pub(super) fn dir(&self, ino: Ino) -> io::Result<Arc<File>> {
        let known = |ino| {
            if ino == Ino::ROOT {
                Some(self.tree.root().clone())
            } else {
                self.cached(ino).map(|handle| handle.file)
            }
        };
        if let Some(dir) = known(ino) {
            return Ok(dir);
        }
        let mut no_moves = self.locks.topology.read();
        let (mut way, mut at) = (Vec::new(), ino);
        let mut dir = loop {
            if let Some(dir) = known(at) {
                break dir;
            }
            let mut inodes = self.inodes.lock();
            let node = inodes.get(at)?;
            let name = node
                .names
                .first()
                .filter(|_| node.is_dir && way.len() < 1 << 16)
                .cloned()
                .ok_or_else(|| sys::errno(libc::ESTALE))?;
            way.push((at, node.generation, name.name));
            at = name.parent;
        };
        for (ino, generation, name) in way.into_iter().rev() {
            let open = || Dir::of(&dir).subdir(&*name);
            let opened = match open() {
                Err(err) if sys::is_denied(&err) => {
                    RwLockReadGuard::unlocked(&mut no_moves, || self.passing(at, &dir, open))
                }
                opened => opened,
            };
            let opened = self.checked(opened, ino, generation)?;
            self.watch(ino, &opened);
            (at, dir) = (ino, self.cache(ino, opened, Access::Path).file);
        }
        Ok(dir)
    }

    /// Runs `open` on a name in `dir`, even if that may no longer be searched: open files and
    /// working directories stay usable whatever happens to the modes above them.
    fn passing(
        &self,
        ino: Ino,
        dir: &File,
        open: impl Fn() -> io::Result<File>,
    ) -> io::Result<File> {
        let is_shut = || {
            self.tree
                .numbering
                .of(dir)
                .is_ok_and(|meta| meta.mode & libc::S_IXUSR == 0)
        };
        match open() {
            Err(err) if sys::is_denied(&err) => match self.locks.lock_within(ino, PATIENCE) {
                Some(locked) if is_shut() => self.lifting(&locked, dir, libc::S_IXUSR, open),
                _ => open(),
            },
            opened => opened,
        }
    }

    /// A name can lead elsewhere after a change from beneath. ESTALE has the kernel look it up again.
    fn checked(&self, opened: io::Result<File>, ino: Ino, expected: u32) -> io::Result<File> {
        let is_it = |file: &File| {
            self.tree
                .numbering
                .of(file)
                .is_ok_and(|meta| meta.ino == ino && generation(&meta) == expected)
        };
        sys::found(opened)?
            .filter(is_it)
            .ok_or_else(|| sys::errno(libc::ESTALE))
    }

    /// A descriptor with at least `access`, for a caller that holds no lock.
    pub(super) fn handle(&self, ino: Ino, access: Access) -> io::Result<Arc<File>> {
        match self.cached(ino).filter(|handle| handle.access >= access) {
            Some(handle) => Ok(handle.file),
            None => Ok(self.open(&self.locks.lock(ino), ino, access)?.file),
        }
    }

    pub(super) fn open(&self, locked: &Locked<'_>, ino: Ino, access: Access) -> io::Result<Handle> {
        let weaker = match self.cached(ino) {
            Some(handle) if handle.access >= access => return Ok(handle),
            Some(handle) => handle.file,
            None if self.inodes.lock().get(ino)?.is_dir => self.dir(ino)?,
            None => match self.open_by_name(ino, access) {
                Err(err) if sys::is_denied(&err) && access > Access::Path => {
                    Arc::new(self.open_by_name(ino, Access::Path)?)
                }
                opened => return Ok(self.cache(ino, opened?, access)),
            },
        };
        if access == Access::Path {
            return Ok(Handle {
                file: weaker,
                access,
            });
        }
        Ok(self.cache(
            ino,
            self.with_owner_access(locked, &weaker, || sys::reopen(&weaker, access))?,
            access,
        ))
    }

    fn open_by_name(&self, ino: Ino, access: Access) -> io::Result<File> {
        for search in [false, true] {
            if search {
                self.find_other_names(ino)?;
            }
            let (names, generation) = self
                .inodes
                .lock()
                .get(ino)
                .map(|node| (node.names.clone(), node.generation))?;
            for name in names {
                let open_in = |dir: &File| {
                    self.passing(name.parent, dir, || Dir::of(&dir).open(&*name.name, access))
                };
                match self
                    .dir(name.parent)
                    .and_then(|dir| self.checked(open_in(&dir), ino, generation))
                {
                    Err(err) if err.raw_os_error() == Some(libc::ESTALE) => {}
                    opened => return opened,
                }
            }
        }
        Err(sys::errno(libc::ESTALE))
    }

    /// Runs `attempt`, if need be with the owner's read and write permission switched on.
    ///
    /// The kernel has checked the caller's rights, which can outlast the mode: a file created
    /// read-only is writable through the descriptor that made it, and anyone may unlink an
    /// unreadable file. A daemon that is not root has no other way to open it.
    pub(super) fn with_owner_access<T>(
        &self,
        locked: &Locked<'_>,
        file: &File,
        attempt: impl Fn() -> io::Result<T>,
    ) -> io::Result<T> {
        self.lifting(locked, file, libc::S_IRUSR | libc::S_IWUSR, attempt)
    }

    fn lifting<T>(
        &self,
        _: &Locked<'_>,
        file: &File,
        bits: u32,
        attempt: impl Fn() -> io::Result<T>,
    ) -> io::Result<T> {
        let denied = match attempt() {
            Err(err) if sys::is_denied(&err) => err,
            done => return done,
        };
        let meta = self.tree.numbering.of(file)?;
        if meta.uid != self.owner.0 {
            return Err(denied);
        }
        let _no_moves = self.locks.topology.read();
        let record = self
            .path_of(meta.ino)
            .map(|path| {
                self.store.begin(&[Change::new(
                    Op::Lifted,
                    Author::default(),
                    path,
                    Class::Source,
                    meta,
                )
                .into()])
            })
            .transpose()?;
        let done = Alter::Chmod {
            perm: meta.perm() | bits,
        }
        .apply(file)
        .and_then(|_| attempt());
        let restored = Alter::Chmod { perm: meta.perm() }.apply(file);
        if let Some(seq) = record {
            self.store
                .finish(Outcome::new(seq, true, vec![self.ctime_of(file)]));
        }
        // A `stat` meanwhile may have left the lifted mode in the kernel's cache.
        self.beneath.invalidate(Stale::Attributes(meta.ino));
        restored.and(done)
    }
}
