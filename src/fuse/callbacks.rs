//! Translates each FUSE request into a call on the overlay, and its result into a reply.
//!
//! `open`, `opendir`, `flush` and the locks answer ENOSYS. The kernel then handles them
//! alone from there on, which saves most round trips of a warm read. `EarlyGuard::needs_open` is the exception.

use std::ffi::OsStr;
use std::io;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use fuser::{
    BsdFileFlags, CopyFileRangeFlags, Errno, FileHandle, Filesystem, FopenFlags, Forget,
    Generation, INodeNo, InitFlags, KernelConfig, LockOwner, OpenFlags, Owner, RenameFlags,
    ReplyAttr, ReplyCreate, ReplyData, ReplyDirectoryPlus, ReplyEmpty, ReplyEntry, ReplyLseek,
    ReplyOpen, ReplyStatfs, ReplyWrite, ReplyXattr, Request, TimeOrNow, WriteFlags,
};
use parking_lot::RwLock;

use super::attr::{attr, attr_ttl, errno, set_time, ttl};
use super::pool::{RequestGuard, ThreadPool};
use super::reply::{FuseReply, reply_xattr, with_buffer};
use super::urgent::{Repair, UrgentQueue};
use crate::overlay::ahead::CAPABILITIES;
use crate::overlay::{self, Found, Inherited, Overlay, Stale};
use crate::recorder::{Caller, Inodes, OWN_UMASK};
use crate::sys::{self, Alter, Ino, Kind, Meta, NewNode, SetTime};

const MAX_WRITE: u32 = 1 << 20;
/// The kernel sets this bit in the id of a request that a dead daemon may already have carried out.
const RESENT: u64 = 1 << 63;
/// For `UrgentQueue::repair`, of pages that the writer cannot have locked.
const PATIENT: u32 = 5000;
/// The same for a page that it may have locked. Whoever else has will let go in an instant.
const BRIEF: u32 = 20;
/// The same after a failure. A page that stays locked is being read afresh, or will be.
const HASTY: u32 = 3;

/// Whom to tell of what happens to the mount.
#[derive(Clone)]
pub struct MountEvents {
    /// The kernel has dropped the connection.
    pub ended: Arc<dyn Fn() + Send + Sync>,
    /// The mount's own directory is about to be removed. It must be uncovered before this returns.
    pub vacated: Arc<dyn Fn() + Send + Sync>,
    /// Git has finished the linked worktree that has this part of a git directory. It waits for this to return.
    pub added_worktree: Arc<dyn Fn(&sys::RelPath) + Send + Sync>,
}

pub struct Callbacks {
    pub overlay: Arc<Overlay>,
    pub pool: Arc<ThreadPool>,
    pub urgent: UrgentQueue,
    /// Shared by each `read` until it has been answered.
    pub reading: RwLock<()>,
    pub events: MountEvents,
    /// The kernel is too old to do without `open` and `opendir`.
    pub needs_open: bool,
}

fn caller(req: &Request) -> Caller {
    Caller {
        pid: req.pid(),
        uid: req.uid().unwrap_or(u32::MAX),
        gid: req.gid().unwrap_or(u32::MAX),
        ..Caller::default()
    }
}

fn creator(req: &Request, owner: Owner, umask: u32) -> Caller {
    Caller {
        uid: owner.uid,
        gid: owner.gid,
        umask,
        ..caller(req)
    }
}

fn perm(mode: u32) -> u32 {
    mode & 0o7777
}

fn is_resent(req: &Request) -> bool {
    req.request_id().0 & RESENT != 0
}

/// A request that has been carried out before fails with `code`. Its answer is then `repeat`.
fn or_repeat<T>(
    req: &Request,
    result: io::Result<T>,
    code: i32,
    repeat: impl FnOnce() -> io::Result<T>,
) -> io::Result<T> {
    match result {
        Err(err) if is_resent(req) && err.raw_os_error() == Some(code) => repeat(),
        result => result,
    }
}

impl Callbacks {
    /// The inode that a request names. Call it once the request has begun, since this can take long.
    fn node(&self, id: INodeNo) -> Ino {
        Inherited(&self.overlay.files).recall(Ino(id.0));
        Ino(id.0)
    }

    fn begin_request(&self, req: &Request) -> RequestGuard<'_> {
        self.pool.first_request.note(req.request_id().0);
        self.unordered_request(req)
    }

    /// For a `forget`, which gets its id when it is read, ahead of requests that have waited longer.
    fn unordered_request(&self, req: &Request) -> RequestGuard<'_> {
        ThreadPool::on_exit(&self.events.ended);
        self.pool.begin(req.pid())
    }

    fn answer<T>(
        &self,
        req: &Request,
        reply: impl FuseReply<T>,
        serve: impl FnOnce() -> io::Result<T>,
    ) {
        let _request = self.begin_request(req);
        reply.send(&self.overlay, serve());
    }

    fn make(
        &self,
        req: &Request,
        (owner, umask): (Owner, u32),
        parent: INodeNo,
        name: &OsStr,
        new: NewNode<'_>,
    ) -> io::Result<Found> {
        let (overlay, parent) = (&self.overlay, self.node(parent));
        let made = overlay
            .capture(&creator(req, owner, umask))
            .make(parent, name, new);
        self.named(req, made, parent, name)
    }

    /// The answer to a request for a new name.
    fn named(
        &self,
        req: &Request,
        made: io::Result<Meta>,
        dir: Ino,
        name: &OsStr,
    ) -> io::Result<Found> {
        let files = &self.overlay.files;
        let found = made.and_then(|meta| files.describe(meta));
        or_repeat(req, found, sys::EEXIST, || files.lookup(dir, name))
    }

    fn remove(&self, req: &Request, parent: INodeNo, name: &OsStr, is_dir: bool) -> io::Result<()> {
        let removed = self
            .overlay
            .remove(&caller(req), self.node(parent), name, is_dir);
        if or_repeat(req, removed, sys::ENOENT, || Ok(false))? {
            sys::cores::at_full_priority(&*self.events.vacated);
        }
        if let Some(private) = self.overlay.unlocked_worktree(self.node(parent), name) {
            self.pool.hand_over();
            (self.events.added_worktree)(&private);
        }
        Ok(())
    }

    fn alter(&self, req: &Request, ino: INodeNo, change: Alter<'_>) -> io::Result<Found> {
        self.overlay.alter(&caller(req), self.node(ino), change)
    }

    /// `overlay/page_cache.rs` says why a write may have to wait for this.
    fn drop_outdated(&self, ino: Ino, written: Range<u64>) {
        let Some(outdated) = self.overlay.pages().take_outdated(ino, &written) else {
            return;
        };
        // A page stays locked until its reader is answered.
        self.pool.hand_over();
        drop(self.reading.write());
        let repair = Repair {
            ino,
            bytes: outdated,
            contents: Vec::new(),
        };
        if self.urgent.repair(repair, BRIEF) {
            // This drop came between two writes, so the next one need not mind it.
            self.overlay.pages().take_outdated(ino, &written);
        }
    }

    /// The kernel puts a write into its cache before it asks, and may keep it there if it fails.
    fn drop_failed(&self, pid: u32, ino: Ino, failed: Range<u64>) {
        self.pool.hand_over();
        let page = sys::page_size();
        // The writer can have no other page locked than the last, and that only if it does not fill it.
        let last = (failed.end / page * page).max(failed.start);
        let parts = [(failed.start..last, PATIENT), (last..failed.end, HASTY)];
        for (bytes, looks) in parts.into_iter().filter(|(bytes, _)| !bytes.is_empty()) {
            let repair = Repair {
                ino,
                contents: self.overlay.mapped_contents(pid, ino, &bytes),
                bytes: bytes.clone(),
            };
            if !self.urgent.repair(repair, looks) {
                self.overlay.files.stale.push(Stale::Pages(ino, bytes));
            }
        }
    }

    fn forget_inode(&self, ino: INodeNo, lookups: u64) {
        self.overlay.files.unpin(Ino(ino.0), lookups);
        if !self.pool.scheduling.closer {
            self.overlay.files.close_forgotten();
        }
    }
}

impl Filesystem for Callbacks {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        // Not `ATOMIC_O_TRUNC`: without `open`, the truncation would be lost. Not `WRITEBACK_CACHE`:
        // it would move writes in time.
        let wanted = InitFlags::FUSE_DO_READDIRPLUS
            | InitFlags::FUSE_PARALLEL_DIROPS
            | InitFlags::FUSE_CACHE_SYMLINKS
            | InitFlags::FUSE_POSIX_ACL
            | InitFlags::FUSE_DONT_MASK
            | InitFlags::FUSE_HANDLE_KILLPRIV_V2
            | InitFlags::FUSE_ASYNC_DIO;
        _ = config.add_capabilities(wanted & config.capabilities());
        _ = config.set_max_write(MAX_WRITE);
        _ = config.set_max_background(64);
        self.needs_open = !config
            .capabilities()
            .contains(InitFlags::FUSE_NO_OPEN_SUPPORT | InitFlags::FUSE_NO_OPENDIR_SUPPORT);
        Ok(())
    }

    fn lookup(&self, req: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        self.answer(req, reply, || {
            match self.overlay.files.lookup(self.node(parent), name) {
                // Inode 0 has the kernel remember that there is no such name.
                Err(err) if err.raw_os_error() == Some(sys::ENOENT) => Ok(Found {
                    meta: Meta::default(),
                    generation: 0,
                    watched: self.overlay.files.is_watched(self.node(parent)),
                }),
                found => found,
            }
        });
    }

    fn forget(&self, req: &Request, ino: INodeNo, lookups: u64) {
        let _request = self.unordered_request(req);
        self.forget_inode(ino, lookups);
    }

    fn batch_forget(&self, req: &Request, nodes: &[Forget]) {
        let _request = self.unordered_request(req);
        nodes
            .iter()
            .for_each(|node| self.forget_inode(node.ino(), node.nlookup()));
    }

    fn getattr(&self, req: &Request, ino: INodeNo, open: Option<FileHandle>, reply: ReplyAttr) {
        self.answer(req, reply, || {
            let found = self.overlay.files.getattr(self.node(ino))?;
            if open.is_none() {
                self.overlay
                    .guard()
                    .permit_getattr(&caller(req), &found.meta)?;
            }
            Ok(found)
        });
    }

    fn statx(
        &self,
        req: &Request,
        ino: INodeNo,
        _: Option<FileHandle>,
        _: u32,
        _: fuser::StatxMask,
        reply: fuser::ReplyStatx,
    ) {
        self.answer(req, reply, || self.overlay.files.getattr(self.node(ino)));
    }

    fn setattr(
        &self,
        req: &Request,
        ino: INodeNo,
        mode: Option<u32>,
        uid: Option<u32>,
        gid: Option<u32>,
        size: Option<u64>,
        atime: Option<TimeOrNow>,
        mtime: Option<TimeOrNow>,
        _: Option<SystemTime>,
        _: Option<FileHandle>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<BsdFileFlags>,
        kill_suid_gid: bool,
        reply: ReplyAttr,
    ) {
        let (atime, mtime) = (set_time(atime), set_time(mtime));
        // Truncating sets the mtime by itself.
        let sets_times = atime != SetTime::Keep
            || (mtime != SetTime::Keep && (size.is_none() || mtime != SetTime::Now));
        let mut changes = [
            (uid.is_some() || gid.is_some()).then_some(Alter::Chown { uid, gid }),
            mode.map(|mode| Alter::Chmod { perm: perm(mode) }),
            size.map(|size| Alter::Truncate { size }),
            sets_times.then_some(Alter::Times { atime, mtime }),
        ];
        // An empty request is `chown(-1, -1)`, or the kernel's way to have setuid cleared before a write.
        let is_empty = changes.iter().all(Option::is_none);
        self.answer(req, reply, || {
            let dropped = (is_empty || kill_suid_gid)
                && self.overlay.drop_privileges(&caller(req), self.node(ino))?;
            changes[0] = changes[0].or((is_empty && dropped).then_some(Alter::Chown { uid, gid }));
            let mut changes = changes.into_iter().flatten();
            let last =
                changes.try_fold(None, |_, change| self.alter(req, ino, change).map(Some))?;
            last.map_or_else(|| self.overlay.files.getattr(self.node(ino)), Ok)
        });
    }

    fn readlink(&self, req: &Request, ino: INodeNo, reply: ReplyData) {
        let _request = self.begin_request(req);
        match self.overlay.read_link(self.node(ino)) {
            Ok(target) => reply.data(target.as_bytes()),
            Err(err) => reply.error(errno(&err)),
        }
    }

    fn mknod(
        &self,
        req: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        umask: u32,
        rdev: u32,
        owner: Owner,
        reply: ReplyEntry,
    ) {
        let (perm, rdev) = (perm(mode), rdev.into());
        let new = match Kind::of(mode) {
            Kind::File => NewNode::File { perm },
            _ => NewNode::Special { mode, rdev },
        };
        self.answer(req, reply, || {
            self.make(req, (owner, umask), parent, name, new)
        });
    }

    fn mkdir(
        &self,
        req: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        umask: u32,
        owner: Owner,
        reply: ReplyEntry,
    ) {
        let new = NewNode::Dir { perm: perm(mode) };
        self.answer(req, reply, || {
            self.make(req, (owner, umask), parent, name, new)
        });
    }

    fn symlink(
        &self,
        req: &Request,
        parent: INodeNo,
        name: &OsStr,
        target: &Path,
        owner: Owner,
        reply: ReplyEntry,
    ) {
        let target = target.as_os_str();
        let (creator, new) = ((owner, OWN_UMASK), NewNode::Symlink { target });
        self.answer(req, reply, || self.make(req, creator, parent, name, new));
    }

    fn create(
        &self,
        req: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        umask: u32,
        flags: i32,
        _: bool,
        owner: Owner,
        reply: ReplyCreate,
    ) {
        let new = NewNode::File { perm: perm(mode) };
        self.answer(req, reply, || {
            match self.make(req, (owner, umask), parent, name, new) {
                // The name has appeared from beneath. This error has the kernel look it up and open that file.
                Err(err)
                    if err.kind() == io::ErrorKind::AlreadyExists && flags & sys::O_EXCL == 0 =>
                {
                    Err(sys::errno(sys::ESTALE))
                }
                made => made,
            }
        });
    }

    fn tmpfile(
        &self,
        req: &Request,
        parent: INodeNo,
        mode: u32,
        umask: u32,
        _: i32,
        _: bool,
        owner: Owner,
        reply: ReplyCreate,
    ) {
        let capture = self.overlay.capture(&creator(req, owner, umask));
        self.answer(req, reply, || {
            let made = capture.tmpfile(self.node(parent), perm(mode))?;
            self.overlay.files.describe(made)
        });
    }

    fn unlink(&self, req: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.answer(req, reply, || self.remove(req, parent, name, false));
    }

    fn rmdir(&self, req: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.answer(req, reply, || self.remove(req, parent, name, true));
    }

    fn rename(
        &self,
        req: &Request,
        parent: INodeNo,
        name: &OsStr,
        new_parent: INodeNo,
        new_name: &OsStr,
        flags: RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        self.answer(req, reply, || {
            let (from, to) = ((self.node(parent), name), (self.node(new_parent), new_name));
            if flags.bits() == sys::RENAME_EXCHANGE && is_resent(req) {
                // Doing it twice would undo it, and the disk cannot say whether it was done.
                for (dir, name) in [from, to] {
                    self.overlay.files.outdate_name(dir, name);
                }
                return Err(sys::errno(sys::EIO));
            }
            let renamed = self.overlay.rename(&caller(req), from, to, flags.bits());
            or_repeat(req, renamed, sys::ENOENT, || {
                // The last worker may not have got to noting the new name.
                _ = self.overlay.files.locator().look(to.0, to.1, 0);
                Ok(())
            })
        });
    }

    fn link(&self, req: &Request, ino: INodeNo, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        self.answer(req, reply, || {
            let (capture, parent) = (self.overlay.capture(&caller(req)), self.node(parent));
            self.named(
                req,
                capture.link(self.node(ino), parent, name),
                parent,
                name,
            )
        });
    }

    fn open(&self, req: &Request, ino: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        let (_request, guard) = (self.begin_request(req), self.overlay.guard());
        if !self.needs_open && !guard.needs_open() {
            return reply.error(Errno::ENOSYS);
        }
        let permitted = guard.permit_open(&caller(req), self.node(ino), flags.0);
        reply.send(&self.overlay, permitted);
    }

    fn opendir(&self, _: &Request, _: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        if self.needs_open {
            reply.opened(FileHandle(0), FopenFlags::FOPEN_KEEP_CACHE)
        } else {
            reply.error(Errno::ENOSYS)
        }
    }

    /// Some kernels send this for a file that was created, even though `open` is refused.
    fn release(
        &self,
        req: &Request,
        _: INodeNo,
        _: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        self.answer(req, reply, || Ok(()));
    }

    fn read(
        &self,
        req: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let _request = self.begin_request(req);
        let _reading = self.reading.read();
        with_buffer(size, |buffer| {
            let read = self.overlay.read(self.node(ino), offset, buffer);
            reply.send(&self.overlay, read.map(|len| &buffer[..len]));
        });
    }

    fn write(
        &self,
        req: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        data: &[u8],
        how: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let _request = self.begin_request(req);
        let caller = Caller {
            is_writeback: how.contains(WriteFlags::FUSE_WRITE_CACHE),
            drops_privileges: how.contains(WriteFlags::FUSE_WRITE_KILL_SUIDGID),
            ..caller(req)
        };
        let (ino, end) = (self.node(ino), offset + data.len() as u64);
        let written = self.overlay.write(&caller, ino, offset, data);
        let reached = offset + written.as_ref().unwrap_or(&0);
        if !caller.is_writeback {
            self.drop_outdated(ino, offset..reached);
        }
        if reached < end && caller.is_writeback {
            let stale = &self.overlay.files.stale;
            stale.push(Stale::Pages(ino, offset..end));
        } else if reached < end {
            self.drop_failed(caller.pid, ino, reached..end);
        }
        reply.send(&self.overlay, written);
    }

    fn fsync(
        &self,
        req: &Request,
        ino: INodeNo,
        _: FileHandle,
        data_only: bool,
        reply: ReplyEmpty,
    ) {
        self.answer(req, reply, || {
            self.pool.hand_over();
            self.overlay.fsync(self.node(ino), data_only)
        });
    }

    fn fsyncdir(
        &self,
        req: &Request,
        ino: INodeNo,
        handle: FileHandle,
        data_only: bool,
        reply: ReplyEmpty,
    ) {
        self.fsync(req, ino, handle, data_only, reply);
    }

    fn readdirplus(
        &self,
        req: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        mut reply: ReplyDirectoryPlus,
    ) {
        const ENTRY_BYTES: usize = 160;
        let _request = self.begin_request(req);
        let mut any = false;
        let room = reply.remaining_capacity() / ENTRY_BYTES;
        let listed = overlay::list(&self.overlay.files, self.node(ino), offset, room, |entry| {
            let (found, mut meta) = (&entry.found, entry.found.meta);
            if !entry.is_examined {
                // fuser cannot send a name without attributes. Given an impossible size, the kernel
                // lists the name, drops the attributes and takes back its lookup with a `forget`.
                meta.size = u64::MAX;
            }
            let full = reply.add_with_ttls(
                INodeNo(meta.ino.0),
                entry.next,
                entry.name,
                attr_ttl(&self.overlay, found),
                ttl(found.watched),
                &attr(&meta),
                Generation(found.generation.into()),
            );
            any |= !full;
            !full
        });
        // A directory that has been removed lists as empty.
        match sys::found(listed) {
            // Entries that were added count as looked up, so they must go out. The error will recur.
            Err(err) if !any => reply.error(errno(&err)),
            _ => reply.ok(),
        }
    }

    fn statfs(&self, req: &Request, ino: INodeNo, reply: ReplyStatfs) {
        let _request = self.begin_request(req);
        match self.overlay.statfs(self.node(ino)) {
            Ok(disk) => reply.statfs(
                disk.blocks(),
                disk.blocks_free(),
                disk.blocks_available(),
                disk.files(),
                disk.files_free(),
                disk.block_size() as u32,
                disk.name_max() as u32,
                disk.fragment_size() as u32,
            ),
            Err(err) => reply.error(errno(&err)),
        }
    }

    fn setxattr(
        &self,
        req: &Request,
        ino: INodeNo,
        name: &OsStr,
        value: &[u8],
        flags: i32,
        _: u32,
        reply: ReplyEmpty,
    ) {
        self.answer(req, reply, || {
            let meta = self
                .alter(req, ino, Alter::SetXattr { name, value, flags })?
                .meta;
            // An ACL sets the mode, and like chmod clears setgid for a caller outside the file's group.
            if name == "system.posix_acl_access"
                && meta.mode & sys::S_ISGID != 0
                && !caller(req).may_keep_setgid(meta.gid)
            {
                let perm = meta.perm() & !sys::S_ISGID;
                self.alter(req, ino, Alter::Chmod { perm })?;
            }
            Ok(())
        });
    }

    fn getxattr(&self, req: &Request, ino: INodeNo, name: &OsStr, size: u32, reply: ReplyXattr) {
        let _request = self.begin_request(req);
        reply_xattr(reply, size, |buffer| {
            // The kernel asks only for the length. `overlay/ahead.rs` says why it may be made up.
            let is_before_write = name == CAPABILITIES && size == 0;
            let guard = self.overlay.guard();
            if is_before_write && guard.would_refuse_write(&caller(req), self.node(ino))? {
                return Ok(1);
            }
            self.overlay.get_xattr(self.node(ino), name, buffer)
        });
    }

    fn listxattr(&self, req: &Request, ino: INodeNo, size: u32, reply: ReplyXattr) {
        let _request = self.begin_request(req);
        reply_xattr(reply, size, |buffer| {
            self.overlay.list_xattrs(self.node(ino), buffer)
        });
    }

    fn removexattr(&self, req: &Request, ino: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.answer(req, reply, || {
            if name == CAPABILITIES {
                self.overlay
                    .guard()
                    .permit_write(&caller(req), self.node(ino))?;
            }
            self.alter(req, ino, Alter::RemoveXattr { name }).map(drop)
        });
    }

    fn fallocate(
        &self,
        req: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        len: u64,
        mode: i32,
        reply: ReplyEmpty,
    ) {
        // Collapsing or inserting a range would shift bytes in a way that no record describes.
        let known =
            sys::FALLOC_FL_KEEP_SIZE | sys::FALLOC_FL_PUNCH_HOLE | sys::FALLOC_FL_ZERO_RANGE;
        let change = Alter::Allocate { offset, len, mode };
        self.answer(req, reply, || match mode & !known {
            0 => self.alter(req, ino, change).map(drop),
            _ => Err(sys::errno(sys::EOPNOTSUPP)),
        });
    }

    fn lseek(
        &self,
        req: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: i64,
        whence: i32,
        reply: ReplyLseek,
    ) {
        let seek = || {
            self.overlay
                .seek(req.pid(), self.node(ino), offset as u64, whence)
        };
        self.answer(req, reply, seek);
    }

    fn ioctl(
        &self,
        req: &Request,
        _: INodeNo,
        _: FileHandle,
        _: fuser::IoctlFlags,
        _: u32,
        _: &[u8],
        _: u32,
        reply: fuser::ReplyIoctl,
    ) {
        let _request = self.begin_request(req);
        reply.error(Errno::from_i32(sys::ENOTTY));
    }

    fn copy_file_range(
        &self,
        req: &Request,
        from: INodeNo,
        _: FileHandle,
        from_offset: u64,
        to: INodeNo,
        _: FileHandle,
        offset: u64,
        len: u64,
        _: CopyFileRangeFlags,
        reply: ReplyWrite,
    ) {
        self.answer(req, reply, || {
            let (from, to) = ((self.node(from), from_offset), (self.node(to), offset));
            self.overlay.copy(&caller(req), from, to, len)
        });
    }
}
