//! Shows the contents of a snapshot to restic, as a read-only file system.
//!
//! The mount is detached as soon as it is made, so nothing else sees it, and nothing is left behind
//! if this process dies. It stays for all snapshots: restic records its device number with each file.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;
use std::time::Duration;

use fuser::{
    Config, Errno, FileHandle, Filesystem, Generation, INodeNo, LockOwner, OpenFlags, ReplyAttr,
    ReplyData, ReplyDirectory, ReplyEntry, ReplyXattr, Request, Session, SessionACL,
};
use parking_lot::Mutex;

use super::contents::SnapshotTree;
use crate::error::{Context, Result};
use crate::fuse::attr;
use crate::sys::{self, Dir, Ino, Meta, RelPath};
use crate::tree::{Extras, Node, OrDoubt, Recipe, Split, Tree};

/// How long the kernel caches. The contents must not be replaced sooner after their last use.
pub const TTL: Duration = Duration::from_millis(500);

#[derive(Clone, Default)]
pub struct SnapshotView(Arc<Mutex<Option<Served>>>);

/// A tree, and what the kernel knows of it.
struct Served {
    tree: SnapshotTree,
    paths: HashMap<Ino, RelPath>,
    /// The directories that are being listed.
    listings: HashMap<Ino, Vec<OsString>>,
    /// The file that was read last.
    open: Option<(Ino, Recipe)>,
}

impl Served {
    /// What has no copy is not there.
    fn look_up(&mut self, dir: &Node, name: &OsStr) -> Result<Option<Meta>> {
        let node = self.tree.child(dir, name).split()?.ok().flatten();
        Ok(node.map(|Node { path, meta, .. }| {
            self.paths.insert(meta.ino, path);
            meta
        }))
    }
}

impl SnapshotView {
    pub fn show(&self, tree: Option<SnapshotTree>) {
        *self.0.lock() = tree.map(|tree| Served {
            tree,
            paths: [(Ino::ROOT, RelPath::root())].into(),
            listings: HashMap::new(),
            open: None,
        });
    }

    pub fn release_history(&self) {
        self.0
            .lock()
            .iter()
            .for_each(|it| it.tree.release_history());
    }

    /// Returns the root, which is the only way in.
    pub fn mount(&self) -> Result<OwnedFd> {
        const DOING: &str = "cannot mount the view that restic reads";
        let point = tempfile::Builder::new()
            .prefix("rewindfs-backup-")
            .tempdir_in("/tmp")
            .context(DOING)?;
        let device = sys::mount::mount_view(point.path()).context(DOING)?;
        let root = Session::from_fd(self.clone(), device, SessionACL::All, Config::default())
            .and_then(|session| std::thread::Builder::new().spawn(move || session.run()))
            .and_then(|_| Dir::open_path(point.path()));
        sys::mount::detach(point.path()).and(root).context(DOING)
    }

    fn ask<T>(
        &self,
        ino: INodeNo,
        ask: impl FnOnce(&mut Served, Node) -> OrDoubt<Option<T>>,
    ) -> std::result::Result<T, Errno> {
        let mut served = self.0.lock();
        let served = served.as_mut().ok_or(Errno::ENOENT)?;
        let path = served.paths.get(&Ino(ino.0)).ok_or(Errno::ENOENT)?.clone();
        let node = served.tree.node(&path);
        let answer = node.and_then(|node| node.map_or(Ok(None), |node| ask(served, node)));
        let answer = answer.or_refuse(&path).map_err(|err| {
            tracing::error!(%err, "cannot read the store for a backup");
            Errno::EIO
        });
        answer?.ok_or(Errno::ENOENT)
    }

    fn extras(&self, ino: INodeNo) -> std::result::Result<Extras, Errno> {
        self.ask(ino, |served, node| served.tree.extras(&node).map(Some))
    }
}

fn reply_xattr(reply: ReplyXattr, size: u32, bytes: std::result::Result<Vec<u8>, Errno>) {
    match bytes {
        Ok(bytes) if size == 0 => reply.size(bytes.len() as u32),
        Ok(bytes) if bytes.len() > size as usize => reply.error(Errno::ERANGE),
        Ok(bytes) => reply.data(&bytes),
        Err(errno) => reply.error(errno),
    }
}

impl Filesystem for SnapshotView {
    fn lookup(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        match self.ask(parent, |served, dir| Ok(served.look_up(&dir, name)?)) {
            Ok(meta) => reply.entry(&TTL, &attr(&meta), Generation(0)),
            Err(errno) => reply.error(errno),
        }
    }

    fn getattr(&self, _: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        match self.ask(ino, |_, node| Ok(Some(node.meta))) {
            Ok(meta) => reply.attr(&TTL, &attr(&meta)),
            Err(_) if ino.0 == Ino::ROOT.0 => reply.attr(
                &TTL,
                &attr(&sys::Meta {
                    ino: Ino::ROOT,
                    mode: sys::S_IFDIR | 0o700,
                    nlink: 1,
                    ..Default::default()
                }),
            ),
            Err(errno) => reply.error(errno),
        }
    }

    fn readlink(&self, _: &Request, ino: INodeNo, reply: ReplyData) {
        match self.extras(ino).and_then(|it| it.link.ok_or(Errno::EINVAL)) {
            Ok(target) => reply.data(&target),
            Err(errno) => reply.error(errno),
        }
    }

    fn read(
        &self,
        _: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let read = |Served { tree, open, .. }: &mut Served, file: Node| {
            let known = open.take().filter(|(open, _)| *open == file.meta.ino);
            let recipe = known.map_or_else(|| tree.recipe(&file), |(_, recipe)| Ok(recipe))?;
            let mut buffer = vec![0; recipe.size.saturating_sub(offset).min(size.into()) as usize];
            if !buffer.is_empty() {
                tree.contents(&recipe).read(offset, &mut buffer)?;
            }
            *open = Some((file.meta.ino, recipe));
            Ok(Some(buffer))
        };
        match self.ask(ino, read) {
            Ok(bytes) => reply.data(&bytes),
            Err(errno) => reply.error(errno),
        }
    }

    fn readdir(
        &self,
        _: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        mut reply: ReplyDirectory,
    ) {
        let listed = self.ask(ino, |served, dir| {
            let known = served.listings.remove(&dir.meta.ino).filter(|_| offset > 0);
            let names = known.map_or_else(|| served.tree.names(&dir).map(Vec::from_iter), Ok)?;
            for (at, name) in names.iter().enumerate().skip(offset as usize) {
                if let Some(meta) = served.look_up(&dir, name)?
                    && reply.add(INodeNo(meta.ino.0), at as u64 + 1, attr(&meta).kind, name)
                {
                    served.listings.insert(dir.meta.ino, names);
                    break;
                }
            }
            Ok(Some(()))
        });
        match listed {
            Ok(()) => reply.ok(),
            Err(errno) => reply.error(errno),
        }
    }

    fn getxattr(&self, _: &Request, ino: INodeNo, name: &OsStr, size: u32, reply: ReplyXattr) {
        let value =
            |mut extras: Extras| extras.xattrs.remove(name.as_bytes()).ok_or(Errno::ENODATA);
        reply_xattr(reply, size, self.extras(ino).and_then(value));
    }

    fn listxattr(&self, _: &Request, ino: INodeNo, size: u32, reply: ReplyXattr) {
        let ended = |name: Vec<u8>| name.into_iter().chain([0]);
        let names = |extras: Extras| extras.xattrs.into_keys().flat_map(ended).collect();
        reply_xattr(reply, size, self.extras(ino).map(names));
    }
}
