//! The two ways in which a plan reaches the tree. Both follow no symlink, and both are captured.

use std::fs::File;
use std::io;

use super::plan::ForeignRestore;
use crate::recorder::{Edit, PathCapture};
use crate::sys::{self, Access, Alter, Cursor, Meta, NewNode, RelPath, RootDir};
use crate::tree::{Doubt, OrDoubt};

pub trait WritableTree {
    fn meta(&mut self, path: &RelPath) -> io::Result<Option<Meta>>;
    fn make(&mut self, path: &RelPath, new: NewNode<'_>) -> io::Result<()>;
    fn remove(&mut self, path: &RelPath, is_dir: bool) -> io::Result<()>;
    /// Replaces what is at `to`.
    fn rename(&mut self, from: &RelPath, to: &RelPath) -> io::Result<()>;
    fn link(&mut self, from: &RelPath, to: &RelPath) -> io::Result<()>;
    /// Returns the bytes written.
    fn alter(&mut self, path: &RelPath, change: Alter<'_>) -> io::Result<u64>;
    /// Has the next truncation of `path` make `edits` too, in one step, or with `None`, keeps other
    /// writers out of it. Returns false if that cannot be done here.
    fn stage(&mut self, _path: &RelPath, _edits: Option<&[Edit]>) -> io::Result<bool> {
        Ok(false)
    }
    /// Has the daemon put back a path of another user's.
    fn delegate(&mut self, _request: &ForeignRestore) -> OrDoubt<()> {
        Err(Doubt::Private.into())
    }
    /// Drops what is cached of the file that was altered last.
    fn drop_cache(&mut self) {}
    /// Lets go of descriptors. A program cannot be run while it is open for writing.
    fn rest(&mut self) {}
}

/// Does what `WritableTree::stage` says.
pub type Stager<'a> = &'a dyn Fn(&RelPath, Option<&[Edit]>) -> io::Result<()>;

/// Does what `WritableTree::delegate` says.
pub type Delegate<'a> = &'a dyn Fn(&ForeignRestore) -> OrDoubt<()>;

/// Plain system calls: on the mount, where caches, open files and watchers all see them, or on an export.
pub struct Direct<'a> {
    cursor: Cursor,
    last: Option<(RelPath, File, Access)>,
    daemon: Option<(Stager<'a>, Delegate<'a>)>,
}

impl<'a> Direct<'a> {
    pub fn new(tree: &RootDir) -> Self {
        Self {
            cursor: tree.cursor(),
            last: None,
            daemon: None,
        }
    }

    pub fn with_daemon(tree: &RootDir, daemon: (Stager<'a>, Delegate<'a>)) -> Self {
        let mut direct = Self::new(tree);
        direct.daemon = Some(daemon);
        direct
    }
}

impl WritableTree for Direct<'_> {
    fn stage(&mut self, path: &RelPath, edits: Option<&[Edit]>) -> io::Result<bool> {
        self.daemon
            .map_or(Ok(false), |(stage, _)| stage(path, edits).map(|()| true))
    }

    fn delegate(&mut self, request: &ForeignRestore) -> OrDoubt<()> {
        self.rest();
        self.daemon.ok_or(Doubt::Private)?.1(request)
    }

    fn drop_cache(&mut self) {
        self.last
            .iter()
            .for_each(|(_, file, _)| sys::drop_cache(file));
    }
    fn meta(&mut self, path: &RelPath) -> io::Result<Option<Meta>> {
        self.cursor.meta(path)
    }

    fn make(&mut self, path: &RelPath, new: NewNode<'_>) -> io::Result<()> {
        let made = self.cursor.dir(&path.parent())?.make(path.name(), new)?;
        self.last = made.map(|file| (path.clone(), file, Access::ReadWrite));
        Ok(())
    }

    fn remove(&mut self, path: &RelPath, is_dir: bool) -> io::Result<()> {
        self.last = None;
        self.cursor.dir(&path.parent())?.remove(path.name(), is_dir)
    }

    fn rename(&mut self, from: &RelPath, to: &RelPath) -> io::Result<()> {
        let source = self.cursor.dir(&from.parent())?.0.try_clone_to_owned()?;
        let renamed =
            sys::Dir::of(&source).rename(from.name(), self.cursor.dir(&to.parent())?, to.name(), 0);
        self.rest();
        renamed
    }

    fn link(&mut self, from: &RelPath, to: &RelPath) -> io::Result<()> {
        let source = self.cursor.open(from, Access::Path)?;
        self.cursor.dir(&to.parent())?.link(to.name(), source)
    }

    fn alter(&mut self, path: &RelPath, change: Alter<'_>) -> io::Result<u64> {
        let access = change.access();
        let last = self.last.take();
        let open = match last.filter(|(open, _, has)| open == path && *has >= access) {
            Some(same) => same,
            None => (path.clone(), self.cursor.open(path, access)?, access),
        };
        change.apply(&self.last.insert(open).1)
    }

    fn rest(&mut self) {
        self.last = None;
        self.cursor.reset();
    }
}

/// With nothing mounted, the plan is handed to the recorder in this process.
impl WritableTree for PathCapture<'_> {
    fn meta(&mut self, path: &RelPath) -> io::Result<Option<Meta>> {
        self.0.at.recorder.tree.cursor().meta(path)
    }

    fn make(&mut self, path: &RelPath, new: NewNode<'_>) -> io::Result<()> {
        Self::make(self, path, new).map(drop)
    }

    fn remove(&mut self, path: &RelPath, is_dir: bool) -> io::Result<()> {
        Self::remove(self, path, is_dir)
    }

    fn rename(&mut self, from: &RelPath, to: &RelPath) -> io::Result<()> {
        Self::rename(self, from, to, 0)
    }

    fn link(&mut self, from: &RelPath, to: &RelPath) -> io::Result<()> {
        Self::link(self, from, to).map(drop)
    }

    fn alter(&mut self, path: &RelPath, change: Alter<'_>) -> io::Result<u64> {
        Self::alter(self, path, change)
    }
}
