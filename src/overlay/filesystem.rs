//! The operations of the mount, each as one call.
//!
//! Every write goes through the kernel's page cache. Bypassing it is faster, but a program that reads a
//! growing file can then get zeros: the file's size grows while the reader still holds its old last page.

use std::ffi::{OsStr, OsString};
use std::io;
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use crossbeam_channel::Receiver;
use parking_lot::Mutex;

use super::ahead::EarlyGuard;
use super::files::{Found, KernelInodes};
use super::page_cache::PageCache;
use super::stale::Stale;
use crate::recorder::{Caller, Capture, Inodes, Recorder};
use crate::sys::clock::{SECOND, seconds_up, uptime};
use crate::sys::{self, Access, Alter, Dir, Ino, NewNode, RelPath, xattr};

/// A file that is written from start to end stays in the mount's cache only this far. The disk's own
/// cache has all of it, and two copies of a large file would push other files out of memory.
const CACHED_BYTES: u64 = 16 << 20;
/// The rest is dropped in pieces of this size.
const PIECE_BYTES: u64 = 4 << 20;
/// For this many seconds after an `fsync` another is expected, and the journal is flushed as it grows.
/// At other times that would be a waste: the indexer often deletes it before it is due for a sync.
const FLUSH_FOR: u32 = 2;

/// Who asked about which file, when, and whether it was mapped.
type MappedCheck = ((u32, Ino), i64, bool);

pub struct Overlay {
    pub files: KernelInodes,
    last_mapped: Mutex<Option<MappedCheck>>,
    /// In `seconds_up`.
    flush_until: AtomicU32,
}

impl Overlay {
    /// The receiver hears what the kernel must forget.
    pub fn new(recorder: Arc<Recorder>) -> (Self, Receiver<Stale>) {
        let (files, receiver) = KernelInodes::new(recorder);
        let overlay = Self {
            files,
            last_mapped: Mutex::default(),
            flush_until: 0.into(),
        };
        (overlay, receiver)
    }

    pub fn recorder(&self) -> &Recorder {
        &self.files.recorder
    }

    pub fn guard(&self) -> EarlyGuard<'_> {
        EarlyGuard(&self.files)
    }

    pub fn pages(&self) -> PageCache<'_> {
        PageCache(&self.files)
    }

    /// `KernelInodes::describe` makes a reply of what it returns.
    pub fn capture(&self, caller: &Caller) -> Capture<'_> {
        let (at, caller) = (self.files.locator(), *caller);
        Capture { at, caller }
    }

    /// Returns whether a worktree is being removed, and the workspace has just been emptied. Removing
    /// the directory itself comes next, which fails while that is a mount point.
    pub fn remove(
        &self,
        caller: &Caller,
        parent: Ino,
        name: &OsStr,
        is_dir: bool,
    ) -> io::Result<bool> {
        self.capture(caller).remove(parent, name, is_dir)?;
        let Recorder { actors, tree, .. } = self.recorder();
        Ok(parent == Ino::ROOT
            && (actors.removes_worktree(caller.pid) || self.may_be_removed_by(caller.pid))
            && (tree.cursor().list(&RelPath::root())).is_ok_and(|names| names.is_empty()))
    }

    /// A mount that nobody asked for must not be in the way of `rm -r`. Whoever empties it from inside stays.
    fn may_be_removed_by(&self, pid: u32) -> bool {
        let layout = &self.recorder().store.layout;
        layout.project_link().is_some_and(|link| link.follows)
            && (layout.identity().zip(sys::process::directory(pid)))
                .is_some_and(|(own, dir)| !dir.starts_with(own.path))
    }

    /// A worktree's part of a git directory, if `name` was its lock. `git worktree add` removes that last.
    pub fn unlocked_worktree(&self, parent: Ino, name: &OsStr) -> Option<RelPath> {
        let paths = (name == "locked").then(|| self.files.locator().paths_of(parent))?;
        (paths.into_iter()).find(|dir| dir.parent().name() == "worktrees")
    }

    pub fn rename(
        &self,
        caller: &Caller,
        from: (Ino, &OsStr),
        to: (Ino, &OsStr),
        flags: u32,
    ) -> io::Result<()> {
        let capture = self.capture(caller);
        for (meta, from, to) in capture.rename(from, to, flags & !sys::RENAME_WHITEOUT)? {
            self.guard().uncache_moved(&meta, &from, &to);
        }
        // overlayfs needs this of its upper layer. The kernel keeps the directory locked until both are done.
        if flags & sys::RENAME_WHITEOUT != 0 {
            let (mode, rdev) = (sys::S_IFCHR, 0);
            let whiteout = capture.make(from.0, from.1, NewNode::Special { mode, rdev })?;
            // The kernel is not told of the new inode.
            self.files.unpin(whiteout.ino, 1);
        }
        Ok(())
    }

    /// A program's writes go through `write`.
    pub fn alter(&self, caller: &Caller, ino: Ino, change: Alter<'_>) -> io::Result<Found> {
        self.files
            .describe(self.capture(caller).alter(ino, change)?.1)
    }

    /// Returns the bytes written.
    pub fn write(&self, caller: &Caller, ino: Ino, offset: u64, data: &[u8]) -> io::Result<u64> {
        let (len, after) = self
            .capture(caller)
            .alter(ino, Alter::Write { offset, data })?;
        let end = offset + data.len() as u64;
        if offset + len < end && caller.is_writeback {
            // Nobody would hear of a short write of mapped pages.
            return Err(sys::errno(sys::ENOSPC));
        }
        let is_append = offset + len == end && end == after.size && !caller.is_writeback;
        let piece_end = end / PIECE_BYTES * PIECE_BYTES;
        if is_append && piece_end > offset.max(CACHED_BYTES) {
            (self.files.stale).push(Stale::Pages(ino, piece_end - PIECE_BYTES..piece_end));
        }
        Ok(len)
    }

    /// Copies `len` bytes between two files, each given with its offset. Returns how many it copied.
    pub fn copy(
        &self,
        caller: &Caller,
        (from, from_offset): (Ino, u64),
        (to, offset): (Ino, u64),
        len: u64,
    ) -> io::Result<u64> {
        let from = &*self.files.handle(from, Access::Read)?;
        // Only what will really be overwritten is worth saving, and the reply has 32 bits.
        let left = from.metadata()?.len().saturating_sub(from_offset);
        let len = len.min(left).min(1 << 30);
        if len == 0 {
            return Ok(0);
        }
        let copy = Alter::Copy {
            from,
            from_offset,
            offset,
            len,
        };
        Ok(self.capture(caller).alter(to, copy)?.0)
    }

    /// Changes the mode as a write by an ordinary user does.
    /// Returns false where the daemon may not. The disk then does it when it writes.
    pub fn drop_privileges(&self, caller: &Caller, ino: Ino) -> io::Result<bool> {
        let meta = self.files.getattr(ino)?.meta;
        if let Some(perm) = caller.perm_after_write(&meta) {
            if !self.recorder().may_chmod(&meta) {
                return Ok(false);
            }
            self.alter(caller, ino, Alter::Chmod { perm })?;
            self.files.outdate_attributes(ino);
        }
        Ok(true)
    }

    /// The journal goes first: a change must never be more durable than what it destroyed. But a failing
    /// store must not keep the owner of a home from saving files.
    pub fn fsync(&self, ino: Ino, data_only: bool) -> io::Result<()> {
        self.flush_until.store(seconds_up() + FLUSH_FOR, Relaxed);
        let synced = self.recorder().store.sync();
        if !self.recorder().coverage.is_home {
            synced?;
        }
        let file = self.files.handle(ino, Access::Read)?;
        if data_only {
            file.sync_data()
        } else {
            file.sync_all()
        }
    }

    /// Whether to call `Journal::flush`.
    pub fn wants_flush(&self) -> bool {
        seconds_up() < self.flush_until.load(Relaxed)
            && self.recorder().store.journal.has_unflushed()
    }

    pub fn read(&self, ino: Ino, offset: u64, buffer: &mut [u8]) -> io::Result<usize> {
        self.pages()
            .note_read(ino, offset..offset + buffer.len() as u64);
        sys::read_up_to(&*self.files.handle(ino, Access::Read)?, buffer, offset)
    }

    pub fn read_link(&self, ino: Ino) -> io::Result<OsString> {
        if self.files.locator().protect_target(ino) {
            self.guard().uncache_guarded();
        }
        Dir::of(&self.files.handle(ino, Access::Path)?).read_link("")
    }

    /// Stores to a shared mapping reach the disk late, so a hole there may not be one any more.
    /// A copy would lose them. A file that is mapped is therefore reported as all data.
    pub fn seek(&self, pid: u32, ino: Ino, offset: u64, whence: i32) -> io::Result<u64> {
        let file = self.files.handle(ino, Access::Read)?;
        let (found, size) = (sys::seek(&file, offset, whence), file.metadata()?.len());
        let without_holes = if whence == sys::SEEK_DATA {
            offset
        } else {
            size
        };
        let reports_hole = offset < size && found.as_ref().ok() != Some(&without_holes);
        if reports_hole && self.is_mapped(pid, ino) {
            Ok(without_holes)
        } else {
            found
        }
    }

    /// The bytes that a failed write has replaced in the cache, if some program has the file mapped.
    /// That program's stores would carry the failed bytes to the disk. Otherwise none.
    pub fn mapped_contents(&self, pid: u32, ino: Ino, bytes: &Range<u64>) -> Vec<u8> {
        if !self.is_mapped(pid, ino) {
            return Vec::new();
        }
        let mut contents = vec![0; (bytes.end - bytes.start) as usize];
        let file = self.files.handle(ino, Access::Read);
        let read = file.and_then(|file| sys::read_up_to(&file, &mut contents, bytes.start));
        contents.truncate(read.unwrap_or(0));
        contents
    }

    /// Finding out reads every process's mappings, so one walk over a file asks only now and then.
    fn is_mapped(&self, pid: u32, ino: Ino) -> bool {
        if let Some((asker, at, mapped)) = *self.last_mapped.lock()
            && asker == (pid, ino)
            && uptime() - at < SECOND / 4
        {
            return mapped;
        }
        let mut mounts = sys::mount::mounts().unwrap_or_default().into_iter();
        let own = mounts.find(|mount| mount.store == self.recorder().store.layout.dir);
        let mapped = own
            .is_some_and(|mount| sys::holders::shared_mappings(mount.device).contains_key(&ino.0));
        *self.last_mapped.lock() = Some(((pid, ino), uptime(), mapped));
        mapped
    }

    pub fn get_xattr(&self, ino: Ino, name: &OsStr, buffer: &mut [u8]) -> io::Result<usize> {
        xattr::get(self.files.handle(ino, Access::Path)?.as_fd(), name, buffer)
    }

    pub fn list_xattrs(&self, ino: Ino, buffer: &mut [u8]) -> io::Result<usize> {
        xattr::list(self.files.handle(ino, Access::Path)?.as_fd(), buffer)
    }

    pub fn statfs(&self, ino: Ino) -> io::Result<sys::Statvfs> {
        let file = self.files.handle(ino, Access::Path);
        let file = file.unwrap_or_else(|_| self.recorder().tree.root().clone());
        Ok(sys::fstatvfs(file)?)
    }
}
