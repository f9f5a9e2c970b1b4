//! Capture with nothing mounted. No program holds an inode open, so each is found by its path.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::caller::Caller;
use super::capture::Capture;
use super::inodes::{Handle, Inodes, KnownInode, Name, NameTable};
use super::locator::Locator;
use super::locks::Locked;
use super::state::Recorder;
use crate::store::HeldId;
use crate::sys::lock_order::{Rank, Ranked};
use crate::sys::{self, Access, Alter, Dir, Ino, Meta, NewNode, RelPath};

const OPEN_DIRS: usize = 64;

/// The changes of `Capture`, by path. They follow no symlink.
pub struct PathCapture<'a>(pub Capture<'a>);

impl PathCapture<'_> {
    fn name<'a>(&self, path: &'a RelPath) -> io::Result<(Ino, &'a OsStr)> {
        Ok((self.0.at.resolve(&path.parent())?, path.name()))
    }

    pub fn make(&self, path: &RelPath, new: NewNode<'_>) -> io::Result<Meta> {
        self.0.make(self.name(path)?.0, path.name(), new)
    }

    pub fn remove(&self, path: &RelPath, is_dir: bool) -> io::Result<()> {
        self.0.remove(self.name(path)?.0, path.name(), is_dir)
    }

    pub fn rename(&self, from: &RelPath, to: &RelPath, flags: u32) -> io::Result<()> {
        let (from, to) = (self.name(from)?, self.name(to)?);
        self.0.rename(from, to, flags).map(drop)
    }

    pub fn link(&self, from: &RelPath, to: &RelPath) -> io::Result<Meta> {
        let source = self.0.at.resolve(from)?;
        self.0.link(source, self.name(to)?.0, to.name())
    }

    /// Returns the bytes written.
    pub fn alter(&self, path: &RelPath, change: Alter<'_>) -> io::Result<u64> {
        Ok(self.0.alter(self.0.at.resolve(path)?, change)?.0)
    }
}

type Seen = FxHashMap<Ino, KnownInode>;

impl NameTable for Seen {
    fn find(&self, ino: Ino) -> Option<&KnownInode> {
        self.get(&ino)
    }

    fn known(&mut self, ino: Ino) -> io::Result<&mut KnownInode> {
        self.get_mut(&ino).ok_or_else(|| sys::errno(sys::ESTALE))
    }

    fn add_name(&mut self, meta: &Meta, parent: Ino, name: &OsStr) {
        let node = self.entry(meta.ino).or_default();
        if !node.is(meta) {
            *node = KnownInode::of(meta);
        }
        let is_other = |known: &Name| meta.has_other_names() && !known.is(parent, name);
        node.names.retain(is_other);
        node.names.insert(0, Name::new(parent, name));
    }

    fn remove_name(&mut self, ino: Ino, parent: Ino, name: &OsStr) {
        if let Some(node) = self.get_mut(&ino) {
            node.names.retain(|known| !known.is(parent, name));
        }
    }
}

pub struct PathInodes {
    recorder: Arc<Recorder>,
    seen: Ranked<Mutex<Seen>>,
    dirs: Mutex<FxHashMap<Ino, Arc<File>>>,
}

impl PathInodes {
    pub fn new(recorder: Arc<Recorder>) -> Self {
        let root = Seen::from_iter([(Ino::ROOT, KnownInode::root())]);
        Self {
            recorder,
            seen: Ranked::new(Rank::InodeTable, Mutex::new(root)),
            dirs: Mutex::default(),
        }
    }

    pub fn locator(&self) -> Locator<'_> {
        Locator {
            recorder: &self.recorder,
            inodes: self,
        }
    }

    pub fn capture(&self, caller: Caller) -> PathCapture<'_> {
        let at = self.locator();
        PathCapture(Capture { at, caller })
    }

    /// Opens the inode by its latest name, if that still leads to it.
    fn find(&self, ino: Ino) -> io::Result<Arc<File>> {
        let stale = || sys::errno(sys::ESTALE);
        let name = self.seen.lock().known(ino)?.names.first().cloned();
        let Name { parent, name } = name.ok_or_else(stale)?;
        let dir = self.dirs.lock().get(&parent).cloned();
        let file = match dir {
            Some(dir) => Dir::of(&dir).open(&*name, Access::Path)?,
            None => {
                let path = self.seen.lock().path_in(parent, &name)?;
                self.recorder.tree.cursor().open(&path, Access::Path)?
            }
        };
        let is_it = self.recorder.meta(&file)?.ino == ino;
        is_it.then(|| file.into()).ok_or_else(stale)
    }
}

impl Inodes for PathInodes {
    fn table(&self) -> &Ranked<Mutex<dyn NameTable>> {
        &self.seen
    }

    fn look(&self, parent: Ino, dir: &File, name: &OsStr, _: u64) -> io::Result<Meta> {
        let meta = self.recorder.tree.numbering.at(dir, name)?;
        self.linked(&meta, parent, name);
        Ok(meta)
    }

    fn dir(&self, ino: Ino) -> io::Result<Arc<File>> {
        if ino == Ino::ROOT {
            return Ok(self.recorder.tree.root().clone());
        }
        if let Some(dir) = self.dirs.lock().get(&ino) {
            return Ok(dir.clone());
        }
        if !self.seen.lock().known(ino)?.is_dir {
            return Err(sys::errno(sys::ENOTDIR));
        }
        let (dir, mut dirs) = (self.find(ino)?, self.dirs.lock());
        if dirs.len() >= OPEN_DIRS {
            dirs.clear();
        }
        dirs.insert(ino, dir.clone());
        Ok(dir)
    }

    fn open(&self, locked: &Locked<'_>, ino: Ino, access: Access) -> io::Result<Handle> {
        let is_dir = self.seen.lock().known(ino)?.is_dir;
        let mut file = match is_dir {
            true => self.dir(ino)?,
            false => self.find(ino)?,
        };
        if access > Access::Path {
            let (recorder, reopen) = (&self.recorder, || sys::reopen(&file, access));
            file = Arc::new(recorder.with_owner_access(self, locked, &file, reopen)?);
            sys::keep_atime(&file);
        }
        Ok(Handle { file, access })
    }

    fn born(&self, meta: &Meta, name: Option<(Ino, &OsStr)>, _: Option<File>) {
        self.seen.lock().insert(meta.ino, KnownInode::of(meta));
        name.inspect(|(parent, name)| self.linked(meta, *parent, name));
    }

    fn linked(&self, meta: &Meta, parent: Ino, name: &OsStr) {
        self.seen.lock().add_name(meta, parent, name);
    }

    fn unlinked(&self, ino: Ino, (parent, name): (Ino, &OsStr), _: Handle, _: Option<HeldId>) {
        self.dirs.lock().remove(&ino);
        let mut seen = self.seen.lock();
        seen.remove_name(ino, parent, name);
        if seen.find(ino).is_some_and(|node| node.names.is_empty()) {
            seen.remove(&ino);
        }
    }
}
