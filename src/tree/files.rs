//! The files on the disk, as they are now.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsFd;

use parking_lot::Mutex;

use super::Tree;
use super::contents::{OpenFile, Storage};
use super::doubt::{Doubt, DoubtOrError, OrDoubt};
use super::node::{Extras, Node};
use super::recipe::Recipe;
use crate::error::Context;
use crate::policy::is_draft_name;
use crate::sys::{self, Access, Cursor, RelPath, RootDir, xattr};

/// By default there are none, not even a root.
#[derive(Default)]
pub struct LiveFiles(Option<Mutex<Cursor>>);

impl LiveFiles {
    pub fn new(root: &RootDir) -> Self {
        Self(Some(Mutex::new(root.cursor())))
    }

    /// `None` if there is no such thing at `path`.
    fn ask<T>(
        &self,
        path: &RelPath,
        ask: impl FnOnce(&mut Cursor) -> io::Result<T>,
    ) -> OrDoubt<Option<T>> {
        let Some(cursor) = &self.0 else {
            return Ok(None);
        };
        sys::found(ask(&mut cursor.lock())).map_err(|err| DoubtOrError::reading(path, err))
    }
}

impl Tree for LiveFiles {
    fn node(&self, path: &RelPath) -> OrDoubt<Option<Node>> {
        let meta = self.ask(path, |cursor| cursor.meta(path))?.flatten();
        Ok(meta.map(|meta| Node::live(path.clone(), meta)))
    }

    fn names(&self, dir: &Node) -> OrDoubt<super::Names> {
        let names = self.ask(&dir.path, |cursor| cursor.list(&dir.path))?;
        let names = names.into_iter().flatten();
        Ok(names.filter(|name| !is_draft_name(name)).collect())
    }

    fn extras(&self, node: &Node) -> OrDoubt<Extras> {
        let extras = self.ask(&node.path, |cursor| {
            let file = cursor.open(&node.path, Access::Path)?;
            let link = sys::link_target(&file, &node.meta)?;
            let xattrs = xattr::all(file.as_fd())?;
            Ok(Extras { xattrs, link })
        })?;
        Ok(extras.ok_or(Doubt::Changing)?)
    }

    fn recipe(&self, file: &Node) -> OrDoubt<Recipe> {
        Ok(Recipe::of_live(file))
    }

    fn storage(&self) -> &dyn Storage {
        self
    }
}

impl Storage for LiveFiles {
    fn open(&self, base: &Node) -> OrDoubt<Box<dyn OpenFile + '_>> {
        let open = |cursor: &mut Cursor| cursor.open(&base.path, Access::Read);
        let file = if base.is_beyond {
            let root = RootDir::open("/".as_ref()).context("cannot open /")?;
            Self::new(&root).ask(&base.path, open)?
        } else {
            self.ask(&base.path, open)?
        };
        Ok(Box::new(OnDisk {
            file: file.ok_or(Doubt::Changing)?,
            version: Some(base.clone()),
        }))
    }
}

pub struct OnDisk {
    pub file: File,
    /// What it must still be after each read, unless it is a copy that nobody else has.
    pub version: Option<Node>,
}

impl OnDisk {
    fn checked<T>(&self, read: io::Result<T>) -> OrDoubt<T> {
        let Some(Node { path, meta, .. }) = &self.version else {
            return Ok(read.context("cannot read a copy of a file")?);
        };
        let (value, now) = read
            .and_then(|value| Ok((value, sys::size_and_ctime(&self.file)?)))
            .map_err(|err| DoubtOrError::reading(path, err))?;
        if now != (meta.size, meta.ctime) {
            return Err(Doubt::Changing.into());
        }
        Ok(value)
    }
}

impl OpenFile for OnDisk {
    fn read(&mut self, offset: u64, buffer: &mut [u8]) -> OrDoubt<()> {
        self.checked(sys::read_up_to(&self.file, buffer, offset).map(drop))
    }

    fn data(&mut self, range: Range<u64>) -> OrDoubt<Vec<Range<u64>>> {
        self.checked(sys::data_extents(&self.file, range))
    }
}
