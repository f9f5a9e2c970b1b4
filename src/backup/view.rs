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

use super::contents::Contents;
use crate::error::{Context, Result};
use crate::fuse::attr;
use crate::sys::xattr::Xattrs;
use crate::sys::{self, Dir, Ino};

/// How long the kernel caches. The contents must not be replaced sooner after their last use.
pub const TTL: Duration = Duration::from_millis(500);

#[derive(Clone, Default)]
pub struct View {
    pub contents: Arc<Mutex<Option<Contents>>>,
    /// The directories that are being listed.
    listings: Arc<Mutex<HashMap<Ino, Vec<OsString>>>>,
}

impl View {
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

    fn xattrs(&self, ino: INodeNo) -> std::result::Result<Xattrs, Errno> {
        let item = self.ask(|contents| contents.item(Ino(ino.0)).map(Some))?;
        Ok(item.map(|item| item.xattrs).unwrap_or_default())
    }

    fn ask<T>(
        &self,
        ask: impl FnOnce(&mut Contents) -> Result<Option<T>>,
    ) -> std::result::Result<T, Errno> {
        match self.contents.lock().as_mut().map(ask) {
            Some(Err(err)) => {
                tracing::error!(%err, "cannot read the store for a backup");
                Err(Errno::EIO)
            }
            found => found.and_then(Result::ok).flatten().ok_or(Errno::ENOENT),
        }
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

impl Filesystem for View {
    fn lookup(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        match self.ask(|contents| contents.lookup(Ino(parent.0), name)) {
            Ok(meta) => reply.entry(&TTL, &attr(&meta), Generation(0)),
            Err(errno) => reply.error(errno),
        }
    }

    fn getattr(&self, _: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        match self.ask(|contents| contents.meta(Ino(ino.0))) {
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
        match self.ask(|contents| Ok(contents.item(Ino(ino.0))?.and_then(|item| item.link))) {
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
        let read = |contents: &mut Contents| {
            let Some(meta) = contents.meta(Ino(ino.0))? else {
                return Ok(None);
            };
            let mut buffer = vec![0; meta.size.saturating_sub(offset).min(size.into()) as usize];
            contents
                .read(meta.ino, offset.min(meta.size), &mut buffer)
                .map(|()| Some(buffer))
        };
        match self.ask(read) {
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
        let dir = Ino(ino.0);
        let listed = self.ask(|contents| {
            let names = self
                .listings
                .lock()
                .remove(&dir)
                .filter(|_| offset > 0)
                .map_or_else(|| contents.names(dir), Ok)?;
            for (at, name) in names.iter().enumerate().skip(offset as usize) {
                if let Some(meta) = contents.lookup(dir, name)?
                    && reply.add(INodeNo(meta.ino.0), at as u64 + 1, attr(&meta).kind, name)
                {
                    self.listings.lock().insert(dir, names);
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
        let take = |mut all: Xattrs| all.remove(name.as_bytes()).ok_or(Errno::ENODATA);
        reply_xattr(reply, size, self.xattrs(ino).and_then(take));
    }

    fn listxattr(&self, _: &Request, ino: INodeNo, size: u32, reply: ReplyXattr) {
        let ended = |name: Vec<u8>| name.into_iter().chain([0]);
        let list = |all: Xattrs| all.into_keys().flat_map(ended).collect();
        reply_xattr(reply, size, self.xattrs(ino).map(list));
    }
}
