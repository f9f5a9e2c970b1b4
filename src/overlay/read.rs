//! The operations that change nothing.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::AsFd;

use super::inodes::{generation, stamp};
use super::{Overlay, Stale};
use crate::sys::{self, Access, Dir, Ino, Meta, xattr};

/// Who asked about which file, when, and whether it was mapped.
pub type MappedCheck = ((u32, Ino), i64, bool);

/// An inode, as the kernel is told of it.
#[derive(Debug, Clone, Copy)]
pub struct Found {
    pub meta: Meta,
    pub generation: u32,
    /// Whether the daemon will hear if the name changes from beneath.
    pub watched: bool,
}

impl Found {
    /// The same for the inode. Through a link outside the tree, it can change without a sign.
    pub fn inode_watched(&self) -> bool {
        self.watched && !self.meta.has_other_names()
    }
}

impl Overlay {
    /// Looks `name` up on the disk and enters it into the table.
    pub(super) fn observe(
        &self,
        parent: Ino,
        dir: &File,
        name: &OsStr,
        lookups: u64,
    ) -> io::Result<Found> {
        let mut epoch = None;
        loop {
            let meta = self.tree.numbering.at(dir, name)?;
            let mut inodes = self.inodes.lock();
            // The kernel revalidates without locking the directory. A name that is news may
            // therefore have been renamed away since the `statx`, unless no name has changed.
            if epoch.is_none_or(|epoch| epoch != inodes.epoch)
                && inodes.get(meta.ino).is_ok()
                && !inodes.has_name(&meta, parent, name)
                && meta.ino != Ino::ROOT
            {
                epoch = Some(inodes.epoch);
                continue;
            }
            let was_known = inodes.get(meta.ino).is_ok();
            let replaced = inodes.enter(&meta, lookups);
            inodes.add_name(&meta, parent, name);
            self.note_sight(&mut inodes, parent, &meta, replaced || !was_known)?;
            let changed = meta.is_file() && inodes.get(meta.ino)?.stamp != stamp(&meta);
            let watched = self.may_cache(inodes.get(parent)?);
            drop(inodes);
            if replaced {
                drop(self.handles.lock().remove(meta.ino));
            }
            if changed {
                self.beneath.invalidate(Stale::Suspect(meta.ino));
            }
            return Ok(Found {
                meta,
                generation: generation(&meta),
                watched,
            });
        }
    }

    pub fn lookup(&self, parent: Ino, name: &OsStr) -> io::Result<Found> {
        self.observe(parent, &*self.dir(parent)?, name, 1)
    }

    pub fn is_watched(&self, dir: Ino) -> bool {
        self.inodes
            .lock()
            .get(dir)
            .is_ok_and(|node| self.may_cache(node))
    }

    /// Whether the kernel may cache a directory's entries for long. A home has more directories than
    /// can be watched, but is mounted before any process can get beneath it.
    pub(super) fn may_cache(&self, dir: &super::inodes::Inode) -> bool {
        dir.watched == Some(true) || (self.home.is_some() && !self.beneath.is_exposed())
    }

    pub fn forget(&self, ino: Ino, lookups: u64) {
        let mut inodes = self.inodes.lock();
        // Under the table's lock, because the number is free for a new inode once this closes.
        let closing = inodes
            .forget(ino, lookups)
            .then(|| self.handles.lock().remove(ino));
        drop(inodes);
        // Closing a deleted file is what frees its blocks, and the next request should not wait for that.
        if let Some(closing) = closing {
            self.handles.lock().close_later(&closing);
        }
    }

    pub fn getattr(&self, ino: Ino) -> io::Result<Found> {
        let meta = self.tree.numbering.of(self.handle(ino, Access::Path)?)?;
        self.describe(meta)
    }

    pub(super) fn describe(&self, mut meta: Meta) -> io::Result<Found> {
        let mut inodes = self.inodes.lock();
        let node = inodes.get(meta.ino)?;
        let (parent, changed) = (
            node.names.first().map(|name| name.parent),
            meta.is_file() && node.stamp != stamp(&meta),
        );
        let watched = self.may_cache(inodes.get(parent.unwrap_or(Ino::ROOT))?);
        drop(inodes);
        if changed {
            self.beneath.invalidate(Stale::Suspect(meta.ino));
        }
        if parent.is_none()
            && self
                .handles
                .lock()
                .orphans
                .get(&meta.ino)
                .is_some_and(|orphan| orphan.held.is_some())
        {
            meta.nlink = 0;
        }
        Ok(Found {
            meta,
            generation: generation(&meta),
            watched,
        })
    }

    pub fn read(&self, ino: Ino, offset: u64, buffer: &mut [u8]) -> io::Result<usize> {
        self.note_read(ino, offset..offset + buffer.len() as u64);
        sys::read_up_to(&*self.handle(ino, Access::Read)?, buffer, offset)
    }

    pub fn read_link(&self, ino: Ino) -> io::Result<OsString> {
        Dir::of(&self.handle(ino, Access::Path)?).read_link("")
    }

    /// Stores to a shared mapping reach the disk late, so a hole there may not be one any more.
    /// A copy would lose them. A file that is mapped is therefore reported as all data.
    pub fn seek(&self, pid: u32, ino: Ino, offset: u64, whence: i32) -> io::Result<u64> {
        let file = self.handle(ino, Access::Read)?;
        let (found, size) = (sys::seek(&file, offset, whence), file.metadata()?.len());
        let without_holes = if whence == libc::SEEK_DATA {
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

    /// Finding out reads every process's mappings, so one walk over a file asks only now and then.
    pub(super) fn is_mapped(&self, pid: u32, ino: Ino) -> bool {
        let now = sys::clock::uptime();
        let known = *self.last_mapped.lock();
        if let Some((.., mapped)) =
            known.filter(|(asker, at, _)| *asker == (pid, ino) && now - at < sys::clock::SECOND / 4)
        {
            return mapped;
        }
        let mounts = sys::mount::mounts().unwrap_or_default().into_iter();
        let mut own = mounts.filter(|mount| mount.store == self.store.layout.dir);
        let mapped = own
            .next()
            .is_some_and(|mount| sys::holders::shared_mappings(mount.device).contains_key(&ino.0));
        *self.last_mapped.lock() = Some(((pid, ino), sys::clock::uptime(), mapped));
        mapped
    }

    pub fn get_xattr(&self, ino: Ino, name: &OsStr, buffer: &mut [u8]) -> io::Result<usize> {
        xattr::get(self.handle(ino, Access::Path)?.as_fd(), name, buffer)
    }

    pub fn list_xattrs(&self, ino: Ino, buffer: &mut [u8]) -> io::Result<usize> {
        xattr::list(self.handle(ino, Access::Path)?.as_fd(), buffer)
    }

    pub fn statfs(&self, ino: Ino) -> io::Result<nix::sys::statvfs::Statvfs> {
        Ok(nix::sys::statvfs::fstatvfs(
            self.handle(ino, Access::Path)
                .unwrap_or_else(|_| self.tree.root().clone()),
        )?)
    }
}
