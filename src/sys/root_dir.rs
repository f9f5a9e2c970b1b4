//! A directory tree reached through a descriptor of its root, never by its path.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;

use nix::fcntl::OFlag;
use nix::sys::stat::Mode;

use super::{Access, Dir, Meta, Numbering, RelPath, found, is_denied, reopen};

#[derive(Debug, Clone)]
pub struct RootDir {
    root: Arc<File>,
    pub numbering: Numbering,
}

impl RootDir {
    pub fn new(root: OwnedFd) -> io::Result<Self> {
        Ok(Self {
            numbering: Numbering::rooted_at(root.as_fd())?,
            root: Arc::new(root.into()),
        })
    }

    pub fn open(path: &Path) -> io::Result<Self> {
        let flags = OFlag::O_PATH | OFlag::O_DIRECTORY | OFlag::O_CLOEXEC;
        Self::new(nix::fcntl::open(path, flags, Mode::empty())?)
    }

    pub fn root(&self) -> &Arc<File> {
        &self.root
    }

    pub fn cursor(&self) -> Cursor {
        Cursor {
            tree: self.clone(),
            trail: Vec::new(),
        }
    }

    /// Visits everything below `top`, nearest first, until `each` returns false.
    /// What cannot be read, or vanishes meanwhile, is passed over.
    pub fn scan(
        &self,
        top: &RelPath,
        mut each: impl FnMut(&RelPath, &Meta) -> bool,
    ) -> io::Result<()> {
        let mut cursor = self.cursor();
        let mut queue = std::collections::VecDeque::from([top.clone()]);
        while let Some(dir) = queue.pop_front() {
            let names = match found(cursor.list(&dir)) {
                Err(err) if is_denied(&err) => continue,
                names => names?.unwrap_or_default(),
            };
            for path in names.iter().map(|name| dir.join(name)) {
                let Ok(Some(meta)) = cursor.meta(&path) else {
                    continue;
                };
                if !each(&path, &meta) {
                    return Ok(());
                }
                if meta.is_dir() {
                    queue.push_back(path);
                }
            }
        }
        Ok(())
    }
}

/// Deletes a directory of one's own, with all in it, whatever the modes.
pub fn remove_tree(path: &Path) -> io::Result<()> {
    use std::os::unix::fs::PermissionsExt;
    if found(std::fs::remove_dir_all(path)).is_ok() {
        return Ok(());
    }
    let open_up = |dir: &Path| _ = std::fs::set_permissions(dir, PermissionsExt::from_mode(0o700));
    open_up(path);
    RootDir::open(path)?.scan(&RelPath::root(), |inner, meta| {
        if meta.is_dir() {
            open_up(&path.join(inner.as_path()));
        }
        true
    })?;
    std::fs::remove_dir_all(path)
}

impl AsFd for RootDir {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.root.as_fd()
    }
}

/// Resolves paths one name at a time, and keeps the last directories open for the next path.
#[derive(Debug)]
pub struct Cursor {
    tree: RootDir,
    /// The last directory resolved, from the top down. Deep trails keep only their end open.
    trail: Vec<(OsString, Option<File>)>,
}

const OPEN_DIRS: usize = 32;

impl Cursor {
    pub fn tree(&self) -> &RootDir {
        &self.tree
    }

    /// Call after a directory was moved or removed.
    pub fn reset(&mut self) {
        self.trail.clear();
    }

    fn innermost(&self) -> Dir<'_> {
        let last = self.trail.last().and_then(|(_, dir)| dir.as_ref());
        Dir::of(last.unwrap_or(&self.tree.root))
    }

    pub fn dir(&mut self, path: &RelPath) -> io::Result<Dir<'_>> {
        let shared = self
            .trail
            .iter()
            .zip(path.names())
            .take_while(|((known, _), name)| known == name)
            .count();
        self.trail.truncate(shared);
        if matches!(self.trail.last(), Some((_, None))) {
            self.trail.clear();
        }
        for name in path.names().skip(self.trail.len()) {
            let next = self.innermost().subdir(name)?;
            self.trail.push((name.to_owned(), Some(next)));
            if let Some(far) = self.trail.len().checked_sub(OPEN_DIRS + 1) {
                self.trail[far].1 = None;
            }
        }
        Ok(self.innermost())
    }

    pub fn meta(&mut self, path: &RelPath) -> io::Result<Option<Meta>> {
        let reached = self.dir(&path.parent()).map(drop);
        found(reached.and_then(|()| self.tree.numbering.at(self.innermost().0, path.name())))
    }

    pub fn open(&mut self, path: &RelPath, access: Access) -> io::Result<File> {
        if path.is_root() {
            reopen(&self.tree, access)
        } else {
            self.dir(&path.parent())?.open(path.name(), access)
        }
    }

    pub fn list(&mut self, path: &RelPath) -> io::Result<Vec<OsString>> {
        self.dir(path)?.list()
    }
}
