//! Shows the contents of a snapshot to restic, as a read-only file system.
//!
//! The mount is detached as soon as it is made, so nothing else sees it, and nothing is left behind
//! if this process dies. It stays for all snapshots: restic records its device number with each file.
//! A file that restic knows already costs no request of its own, unless the tree has xattrs.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use fuser::{
    Config, Errno, FileHandle, Filesystem, Generation, INodeNo, InitFlags, KernelConfig, LockOwner,
    Notifier, OpenFlags, ReplyAttr, ReplyData, ReplyDirectoryPlus, ReplyEmpty, ReplyEntry,
    ReplyOpen, ReplyXattr, Request, Session, SessionACL,
};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::contents::{FILES, HISTORY, SnapshotTree};
use crate::error::{Context, Result};
use crate::fuse::attr;
use crate::history::History;
use crate::sys::{self, Dir, Ino, Meta};
use crate::tree::Extras;

/// The kernel is told when the contents are replaced.
const TTL: Duration = Duration::from_secs(365 * 86_400);

pub type SharedRefresh = Arc<dyn Fn() -> Result<History> + Send + Sync>;

pub struct SnapshotView {
    served: Arc<Mutex<Option<Served>>>,
    /// The only way in. Closing it unmounts.
    root: OwnedFd,
    notifier: Notifier,
    /// Without them, the kernel stops asking for good.
    pub has_xattrs: bool,
    generation: u64,
}

/// A tree, and what the kernel knows of it.
struct Served {
    tree: SnapshotTree,
    refresh: SharedRefresh,
    known: FxHashMap<u64, usize>,
    generation: Generation,
}

struct ViewCallbacks {
    served: Arc<Mutex<Option<Served>>>,
    has_xattrs: bool,
}

impl SnapshotView {
    pub fn mount(has_xattrs: bool) -> Result<Self> {
        const DOING: &str = "cannot mount the view that restic reads";
        let point = tempfile::Builder::new()
            .prefix("rewindfs-backup-")
            .tempdir_in("/tmp")
            .context(DOING)?;
        let device = sys::mount::mount_view(point.path()).context(DOING)?;
        let served = Arc::<Mutex<Option<Served>>>::default();
        let callbacks = ViewCallbacks {
            served: served.clone(),
            has_xattrs,
        };
        let view = Session::from_fd(callbacks, device, SessionACL::All, Config::default())
            .and_then(|session| {
                let notifier = session.notifier();
                std::thread::Builder::new().spawn(move || session.run())?;
                Ok(Self {
                    served,
                    root: Dir::open_path(point.path())?,
                    notifier,
                    has_xattrs,
                    generation: 0,
                })
            });
        sys::mount::detach(point.path()).and(view).context(DOING)
    }

    pub fn path(&self) -> PathBuf {
        sys::fd_path(self.root.as_fd())
    }

    pub fn show(&mut self, tree: SnapshotTree, refresh: SharedRefresh) {
        self.clear_cache();
        self.generation += 1;
        *self.served.lock() = Some(Served {
            known: FxHashMap::from_iter([(Ino::ROOT.0, tree.top)]),
            generation: Generation(self.generation),
            tree,
            refresh,
        });
    }

    pub fn take(&self) -> Option<SnapshotTree> {
        Some(self.served.lock().take()?.tree)
    }

    /// Has the kernel drop all its inodes and pages.
    pub fn clear_cache(&self) {
        for name in [FILES, HISTORY] {
            _ = self.notifier.inval_entry(INodeNo::ROOT, name.as_ref());
        }
    }

    pub fn release_history(&self) {
        if let Some(served) = self.served.try_lock().as_mut().and_then(|it| it.as_mut()) {
            served.tree.release_history();
        }
    }
}

impl Served {
    /// Tells of an item that is in the snapshot.
    fn introduce(&mut self, index: usize) -> Option<Meta> {
        let meta = self.tree.has(index).then(|| self.tree.shown(index))?;
        self.known.insert(meta.ino.0, index);
        Some(meta)
    }
}

impl ViewCallbacks {
    fn ask<T>(&self, ino: INodeNo, ask: impl FnOnce(&mut Served, usize) -> T) -> Option<T> {
        let mut served = self.served.lock();
        let served = served.as_mut()?;
        let index = *served.known.get(&ino.0)?;
        Some(ask(served, index))
    }

    fn extras(&self, ino: INodeNo) -> Extras {
        let extras = self.ask(ino, |served, index| {
            served.tree.manifest.items[index].extras().cloned()
        });
        extras.flatten().unwrap_or_default()
    }

    fn reply_xattr(&self, reply: ReplyXattr, size: u32, bytes: Option<Vec<u8>>) {
        match bytes {
            _ if !self.has_xattrs => reply.error(Errno::ENOSYS),
            Some(bytes) if size == 0 => reply.size(bytes.len() as u32),
            Some(bytes) if bytes.len() > size as usize => reply.error(Errno::ERANGE),
            Some(bytes) => reply.data(&bytes),
            None => reply.error(Errno::ENODATA),
        }
    }
}

impl Filesystem for ViewCallbacks {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        let added = config.add_capabilities(InitFlags::FUSE_DO_READDIRPLUS);
        added.map_err(|_| io::ErrorKind::Unsupported.into())
    }

    fn lookup(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let found = self.ask(parent, |served, dir| {
            let child = served.tree.manifest.child(dir, name)?;
            Some((served.introduce(child)?, served.generation))
        });
        match found.flatten() {
            Some((meta, generation)) => reply.entry(&TTL, &attr(&meta), generation),
            None => reply.error(Errno::ENOENT),
        }
    }

    fn getattr(&self, _: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        let root = (ino == INodeNo::ROOT).then_some(Meta {
            ino: Ino::ROOT,
            mode: sys::S_IFDIR | 0o700,
            nlink: 1,
            ..Meta::default()
        });
        match root.or_else(|| self.ask(ino, |served, index| served.tree.shown(index))) {
            Some(meta) => reply.attr(&TTL, &attr(&meta)),
            None => reply.error(Errno::ENOENT),
        }
    }

    fn readlink(&self, _: &Request, ino: INodeNo, reply: ReplyData) {
        match self.extras(ino).link {
            Some(target) => reply.data(&target),
            None => reply.error(Errno::EINVAL),
        }
    }

    /// This answer has the kernel do without the request from now on, as it does for the next two.
    fn open(&self, _: &Request, _: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        reply.error(Errno::ENOSYS);
    }

    fn opendir(&self, _: &Request, _: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        reply.error(Errno::ENOSYS);
    }

    fn flush(&self, _: &Request, _: INodeNo, _: FileHandle, _: LockOwner, reply: ReplyEmpty) {
        reply.error(Errno::ENOSYS);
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
        let bytes = self.ask(ino, |Served { tree, refresh, .. }, index| {
            tree.read(index, offset, size.into(), &**refresh)
        });
        match bytes.flatten() {
            Some(bytes) => reply.data(&bytes),
            None => reply.error(Errno::EIO),
        }
    }

    fn readdirplus(
        &self,
        _: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        mut reply: ReplyDirectoryPlus,
    ) {
        let listed = self.ask(ino, |served, dir| {
            for (next, index) in (1..).zip(served.tree.children(dir)).skip(offset as usize) {
                let Some(meta) = served.introduce(index) else {
                    continue;
                };
                let (ino, name) = (INodeNo(meta.ino.0), &served.tree.manifest.items[index].name);
                if reply.add(ino, next, name, &TTL, &attr(&meta), served.generation) {
                    break;
                }
            }
        });
        match listed {
            Some(()) => reply.ok(),
            None => reply.error(Errno::ENOENT),
        }
    }

    fn getxattr(&self, _: &Request, ino: INodeNo, name: &OsStr, size: u32, reply: ReplyXattr) {
        self.reply_xattr(reply, size, self.extras(ino).xattrs.remove(name.as_bytes()));
    }

    fn listxattr(&self, _: &Request, ino: INodeNo, size: u32, reply: ReplyXattr) {
        let names = self.extras(ino).xattrs.into_keys();
        let names = names.flat_map(|name| name.into_iter().chain([0]));
        self.reply_xattr(reply, size, Some(names.collect()));
    }
}
