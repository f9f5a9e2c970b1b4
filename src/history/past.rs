//! A directory as it was at an instant, in the role of a live tree. An earlier history of that
//! directory can then be read as if nothing had changed since.

use std::ffi::OsString;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use super::{DoubtOrError, Extras, History, LiveFile, LiveTree, Node, OrDoubt, Recipe};
use crate::error::Result;
use crate::store::{Instant, Layout};
use crate::sys::{self, Ino, Kind, Meta, RelPath, Timestamp};

struct PastTree {
    history: Arc<History>,
    top: RelPath,
    at: Instant,
}

impl History {
    /// The history in the store that the directory `top` had before this history began.
    pub fn preceded_by(self, store: &Layout, top: &RelPath) -> Result<Self> {
        let tree = PastTree {
            top: top.clone(),
            at: self.base.start,
            history: Arc::new(self),
        };
        Self::over(store, Some(Box::new(tree)), Timestamp::now())
    }
}

struct PastFile {
    history: Arc<History>,
    recipe: Recipe,
    meta: Meta,
}

/// What is in doubt counts as unreadable, which concerns only that path.
fn as_io<T>(result: OrDoubt<T>) -> io::Result<T> {
    result.map_err(|err| match err {
        DoubtOrError::Doubt(_) => sys::errno(libc::EACCES),
        DoubtOrError::Error(err) => io::Error::other(err.to_string()),
    })
}

impl PastTree {
    fn node(&self, path: &RelPath) -> io::Result<Node> {
        as_io(self.history.node(&self.top.join(path.as_path()), self.at))?
            .ok_or_else(|| sys::errno(libc::ENOENT))
    }
}

impl LiveTree for PastTree {
    fn meta(&mut self, path: &RelPath) -> io::Result<Option<Meta>> {
        let Some(node) = sys::found(self.node(path))? else {
            return Ok(None);
        };
        let mut meta = Meta {
            ino: if path.is_root() {
                Ino::ROOT
            } else {
                node.meta.ino
            },
            ..node.meta
        };
        // Later changes to a directory's entries have moved its times, and left no record of its own.
        if meta.is_dir() && meta.ctime > self.at.time {
            meta.mtime = as_io(self.history.mtime_of_dir(&node).map_err(Into::into))?;
            meta.ctime = Timestamp::saturating(meta.mtime);
        }
        Ok(Some(meta))
    }

    fn list(&mut self, dir: &RelPath) -> io::Result<Vec<OsString>> {
        let dir = Some(self.node(dir)?)
            .filter(|node| node.meta.is_dir())
            .ok_or_else(|| sys::errno(libc::ENOTDIR))?;
        let names = as_io(self.history.candidates(&dir))?.into_iter();
        Ok(names
            .filter(|name| !matches!(self.history.child(&dir, name), Ok(None)))
            .collect())
    }

    fn extras(&mut self, path: &RelPath, _: Kind) -> io::Result<Extras> {
        as_io(self.history.extras_of(&self.node(path)?))
    }

    fn open(&mut self, path: &RelPath) -> io::Result<Box<dyn LiveFile>> {
        let node = self.node(path)?;
        Ok(Box::new(PastFile {
            history: self.history.clone(),
            recipe: as_io(self.history.recipe(&node, None))?,
            meta: node.meta,
        }))
    }

    fn scan(&mut self, each: &mut dyn FnMut(&RelPath, &Meta) -> bool) -> io::Result<()> {
        let mut dirs = vec![RelPath::root()];
        while let Some(dir) = dirs.pop() {
            for path in self
                .list(&dir)
                .unwrap_or_default()
                .iter()
                .map(|name| dir.join(name))
            {
                let Ok(Some(meta)) = self.meta(&path) else {
                    continue;
                };
                if !each(&path, &meta) {
                    return Ok(());
                }
                dirs.extend(meta.is_dir().then_some(path));
            }
        }
        Ok(())
    }
}

impl LiveFile for PastFile {
    fn read_up_to(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let len = self
            .recipe
            .size
            .saturating_sub(offset)
            .min(buffer.len() as u64) as usize;
        as_io(
            self.history
                .contents(&self.recipe)
                .read(offset, &mut buffer[..len]),
        )
        .map(|()| len)
    }

    fn data_extents(&self, range: Range<u64>) -> io::Result<Vec<Range<u64>>> {
        as_io(self.history.contents(&self.recipe).data(range))
    }

    fn size_and_ctime(&self) -> io::Result<(u64, Timestamp)> {
        Ok((self.meta.size, self.meta.ctime))
    }
}
