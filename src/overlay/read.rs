//! The operations that change nothing.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::AsFd;

use super::nodes::{generation, stamp};
use super::{Overlay, Stale};
use crate::sys::{self, Access, Dir, Ino, Meta, xattr};

/// Beyond this many descriptors that wait to be closed, a request closes its own.
const MOST_FORGOTTEN: usize = 96;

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

/// One entry of a listing.
pub struct Listed<'a> {
    pub name: &'a OsStr,
    pub next: u64,
    pub found: Found,
    /// Whether `found` has more than a number and a type. It has not for `.` and `..`, in a
    /// directory that may be read but not searched, or where a dead mount covers the name.
    pub is_examined: bool,
}

impl Overlay {
    /// Looks `name` up on the disk and enters it into the table.
    pub(super) fn observe(&self, parent: Ino, dir: &File, name: &OsStr, lookups: u64) -> io::Result<Found> {
        let mut epoch = None;
        loop {
            let meta = self.tree.numbering.at(dir, name)?;
            let mut nodes = self.nodes.lock();
            // The kernel revalidates without locking the directory. A name that is news may
            // therefore have been renamed away since the `statx`, unless no name has changed.
            if epoch.is_none_or(|epoch| epoch != nodes.epoch)
                && nodes.get(meta.ino).is_ok()
                && !nodes.has_name(&meta, parent, name)
                && meta.ino != Ino::ROOT
            {
                epoch = Some(nodes.epoch);
                continue;
            }
            let replaced = nodes.enter(&meta, lookups);
            nodes.add_name(&meta, parent, name);
            let changed = meta.is_file() && nodes.get(meta.ino)?.stamp != stamp(&meta);
            let watched = nodes.get(parent)?.watched == Some(true);
            drop(nodes);
            if replaced {
                drop(self.handles.lock().remove(meta.ino));
            }
            if changed {
                _ = self.stale.try_send(Stale::Suspect(meta.ino));
            }
            return Ok(Found { meta, generation: generation(&meta), watched });
        }
    }

    pub fn lookup(&self, parent: Ino, name: &OsStr) -> io::Result<Found> {
        self.observe(parent, &*self.dir(parent)?, name, 1)
    }

    pub fn is_watched(&self, dir: Ino) -> bool {
        self.nodes.lock().get(dir).is_ok_and(|node| node.watched == Some(true))
    }

    pub fn forget(&self, ino: Ino, lookups: u64) {
        let mut nodes = self.nodes.lock();
        // Under the table's lock, because the number is free for a new inode once this closes.
        let closing = nodes.forget(ino, lookups).then(|| self.handles.lock().remove(ino));
        drop(nodes);
        // Closing a deleted file is what frees its blocks, and the next request should not wait for that.
        let mut forgotten = self.forgotten.lock();
        if forgotten.len() < MOST_FORGOTTEN {
            forgotten.extend(closing.into_iter().flatten().flatten().map(|handle| handle.file));
        }
    }

    /// Call often while requests come.
    pub fn close_forgotten(&self) {
        let closing = std::mem::take(&mut *self.forgotten.lock());
        drop(closing);
    }

    pub fn getattr(&self, ino: Ino) -> io::Result<Found> {
        let meta = self.tree.numbering.of(self.handle(ino, Access::Path)?)?;
        self.describe(meta)
    }

    pub(super) fn describe(&self, mut meta: Meta) -> io::Result<Found> {
        let mut nodes = self.nodes.lock();
        let node = nodes.get(meta.ino)?;
        let (parent, changed) =
            (node.names.first().map(|name| name.parent), meta.is_file() && node.stamp != stamp(&meta));
        let watched = nodes.get(parent.unwrap_or(Ino::ROOT))?.watched == Some(true);
        drop(nodes);
        if changed {
            _ = self.stale.try_send(Stale::Suspect(meta.ino));
        }
        if parent.is_none() && self.handles.lock().orphans.get(&meta.ino).is_some_and(|orphan| orphan.held.is_some()) {
            meta.nlink = 0;
        }
        Ok(Found { meta, generation: generation(&meta), watched })
    }

    /// Feeds entries from `offset` on to `add`, until it returns false for one that did not fit.
    /// The kernel counts each entry that fits as a lookup. `room` is about how many will.
    pub fn list(&self, ino: Ino, offset: u64, room: usize, mut add: impl FnMut(Listed<'_>) -> bool) -> io::Result<()> {
        // The lock also keeps two listings from moving each other's position.
        let locked = self.locks.lock(ino);
        let dir = self.open(&locked, ino, Access::Read)?.file;
        let parent = self.names_of(ino)?.first().map_or(ino, |name| name.parent);
        let listed = Dir::of(&dir).read(offset, room * 40, |entry| {
            let dot = match entry.name.as_encoded_bytes() {
                b"." => Some(ino),
                b".." => Some(parent),
                _ => None,
            };
            let outline =
                |ino, mode| Found { meta: Meta { ino, mode, ..Meta::default() }, generation: 0, watched: false };
            let (found, is_examined) = match dot {
                Some(ino) => (outline(ino, libc::S_IFDIR), false),
                None => match sys::found(self.observe(ino, &dir, entry.name, 1)) {
                    Ok(Some(found)) => (found, true),
                    Ok(None) => return Ok(true),
                    Err(_) => {
                        let unknown = self.tree.numbering.listed(&dir, entry.inode)?;
                        self.nodes.lock().enter_unknown(unknown);
                        (outline(unknown, entry.format), false)
                    }
                },
            };
            let fits = add(Listed { name: entry.name, next: entry.next, found, is_examined });
            if !fits && dot.is_none() {
                self.forget(found.meta.ino, 1);
            }
            Ok(fits)
        });
        // A directory that has been removed lists as empty.
        sys::found(listed).map(drop)
    }

    pub fn read(&self, ino: Ino, offset: u64, buffer: &mut [u8]) -> io::Result<usize> {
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
        let without_holes = if whence == libc::SEEK_DATA { offset } else { size };
        let reports_hole = offset < size && found.as_ref().ok() != Some(&without_holes);
        if reports_hole && self.is_mapped(pid, ino) { Ok(without_holes) } else { found }
    }

    /// Finding out reads every process's mappings, so one walk over a file asks only now and then.
    fn is_mapped(&self, pid: u32, ino: Ino) -> bool {
        let now = sys::clock::uptime();
        let known = *self.last_mapped.lock();
        if let Some((.., mapped)) =
            known.filter(|(asker, at, _)| *asker == (pid, ino) && now - at < sys::clock::SECOND / 4)
        {
            return mapped;
        }
        let mounts = sys::mount::mounts().unwrap_or_default().into_iter();
        let mut own = mounts.filter(|mount| mount.store == self.store.layout.dir);
        let mapped = own.next().is_some_and(|mount| sys::process::shared_mappings(mount.device).contains_key(&ino.0));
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
        Ok(nix::sys::statvfs::fstatvfs(self.handle(ino, Access::Path).unwrap_or_else(|_| self.tree.root().clone()))?)
    }

    /// The journal goes first: a change must never be more durable than what it destroyed.
    pub fn fsync(&self, ino: Ino, data_only: bool) -> io::Result<()> {
        self.store.sync()?;
        let file = self.handle(ino, Access::Read)?;
        if data_only { file.sync_data() } else { file.sync_all() }
    }
}
