//! The inodes that the kernel knows from an earlier worker. Each enters the table when it is first
//! needed, by the names that were left for it, so no program waits for all of them.
//!
//! Meanwhile one thread has the kernel drop what it has cached of the files, watches the directories
//! again, and looks for what changed in them while no worker served.

use std::ffi::OsStr;
use std::fs::File;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::FxHashSet;

use super::files::KernelInodes;
use super::name_file::Listed;
use super::stale::Stale;
use crate::recorder::{Inodes, Name};
use crate::sys::clock::{FILE_CLOCK_LAG, SECOND};
use crate::sys::{self, Dir, Ino, Meta, RelPath, Timestamp};

/// The kernel is told of this many files at a time, so that nothing urgent waits behind all of them.
const BATCH: usize = 512;
/// Other requests may have been recorded for this long between a change and its reply.
const LONGEST_REPLY: i64 = 2 * SECOND;
/// Renames from beneath can leave a loop.
const MOST_DEPTH: usize = 1 << 16;

#[derive(Clone, Copy)]
pub struct Inherited<'a>(pub &'a KernelInodes);

impl Inherited<'_> {
    /// Call for each inode of a request, with no lock held.
    pub fn recall(self, ino: Ino) {
        if self.0.has_inherited.load(Relaxed) {
            self.recall_with(ino, true);
        }
    }

    /// The same, if the kernel may still be using attributes or a symlink that an earlier worker gave it.
    /// With `None`, for all such inodes.
    pub(super) fn recall_cached(self, only: Option<Ino>) {
        let undropped = self.0.undropped.lock();
        let due = match only {
            Some(ino) => Vec::from_iter((!undropped.is_empty()).then_some(ino)),
            None => undropped.clone(),
        };
        drop(undropped);
        due.into_iter().for_each(|ino| self.recall_with(ino, false));
    }

    fn is_awaited(self, ino: Ino) -> bool {
        self.0.table.lock().is_awaited(ino)
    }

    fn names(self, ino: Ino) -> Vec<Name> {
        self.0.table.lock().awaited_names(ino)
    }

    /// With `may_search`, an inode that has moved since is looked for in the whole tree, once.
    fn recall_with(self, ino: Ino, may_search: bool) {
        let names = self.names(ino);
        if names.is_empty() {
            return;
        }
        let mut is_lost = true;
        // The latest goes last, to be the first in the table.
        for name in names.iter().rev() {
            let (mut way, mut at) = (Vec::new(), name.parent);
            while let Some(above) = self.names(at).pop().filter(|_| way.len() < MOST_DEPTH) {
                let dir = std::mem::replace(&mut at, above.parent);
                way.push((dir, above));
            }
            for (dir, name) in way.iter().rev() {
                if self.has_left(*dir, name) && may_search {
                    self.search(*dir);
                }
            }
            is_lost &= self.has_left(ino, name);
        }
        if may_search {
            if is_lost {
                self.search(ino);
            }
            self.0.table.lock().drop_awaited_names(ino);
        }
    }

    /// Enters the inode if it still has this name. Returns true only if it is sure not to.
    fn has_left(self, ino: Ino, Name { parent, name }: &Name) -> bool {
        let Ok(dir) = self.0.dir(*parent) else {
            return false;
        };
        match sys::found(self.0.recorder.tree.numbering.at(&dir, name)) {
            Ok(Some(meta)) if meta.ino == ino => self.0.look(*parent, &dir, name, 0).is_err(),
            Ok(other) => {
                self.outdate_entry(*parent, name, other.as_ref());
                true
            }
            Err(_) => false,
        }
    }

    fn search(self, ino: Ino) {
        // Most often it was being renamed when the last worker died.
        for Name { parent, .. } in self.names(ino) {
            if let Ok(dir) = self.0.dir(parent) {
                self.check_entries(parent, &dir, Timestamp::MAX);
            }
        }
        if self.is_awaited(ino) {
            _ = self.0.locator().find_names_in(ino, &[RelPath::root()]);
            self.0.table.lock().stop_awaiting(ino);
        }
    }

    /// A directory that the kernel has under this name keeps it, as in `Unseen::is_known_directory`.
    fn outdate_entry(self, parent: Ino, name: &OsStr, now: Option<&Meta>) {
        let is_kept = |meta: &Meta| {
            let names = self.0.table.lock().name_file.names(meta.ino);
            meta.is_dir() && names.iter().any(|known| known.is(parent, name))
        };
        if !now.is_some_and(is_kept) {
            self.0.stale.push(Stale::Entry(parent, name.to_owned()));
        }
    }

    /// Finds the inodes that have moved into the directory, and the names that are newer than `since`.
    /// The kernel may remember that there is no such name.
    fn check_entries(self, ino: Ino, dir: &File, since: Timestamp) {
        for name in Dir::of(dir).list().unwrap_or_default() {
            let Ok(meta) = self.0.recorder.tree.numbering.at(dir, &name) else {
                continue;
            };
            let former = self.names(meta.ino);
            let has_moved = !former.is_empty() && !former.iter().any(|it| it.is(ino, &name));
            if has_moved || meta.ctime > since {
                self.outdate_entry(ino, &name, Some(&meta));
            }
            if has_moved {
                self.recall_with(meta.ino, false);
                _ = self.0.look(ino, dir, &name, 0);
            }
        }
    }

    /// Watches a directory, and if it has changed after `since`, tells the kernel and returns true.
    /// `None` if it is not where it was.
    fn check_dir(self, ino: Ino, since: Timestamp) -> Option<bool> {
        self.recall_with(ino, false);
        let dir = self.0.dir(ino).ok()?;
        let has_changed = self.0.recorder.ctime_of(&dir) > since;
        if has_changed {
            self.0.stale.push(Stale::Inode(ino));
            self.check_entries(ino, &dir, since);
        }
        Some(has_changed)
    }

    /// The last worker may have noted a directory's new name, of which the kernel never heard. That was the
    /// last change to its parent, since the request held the parent's lock.
    fn outdate_last_arrival(self, parent: Ino) {
        let Ok(dir) = self.0.dir(parent) else { return };
        let changed = self.0.recorder.ctime_of(&dir);
        for name in Dir::of(&dir).list().unwrap_or_default() {
            let meta = self.0.recorder.tree.numbering.at(&dir, &name);
            if meta.is_ok_and(|it| it.is_dir() && (it.ctime.0 - changed.0).abs() <= FILE_CLOCK_LAG)
            {
                self.0.stale.push(Stale::Entry(parent, name));
            }
        }
    }

    /// Brings the kernel's caches in line with the disk, while requests are served.
    ///
    /// With `has_failures`, the kernel takes the last worker's last requests to have failed, although they
    /// may have been carried out.
    pub fn catch_up(self, listed: &[Listed], has_failures: bool) {
        let Some(since) = self.0.table.lock().name_file.unchecked_since() else {
            return;
        };
        let since = since.plus(-LONGEST_REPLY * i64::from(has_failures));
        let kept = self.drop_files();
        let dirs = listed.iter().filter(|it| it.is_dir).map(|it| it.ino);
        let mut due = Vec::from_iter([Ino::ROOT].into_iter().chain(dirs));
        let mut changed = FxHashSet::default();
        // One that has moved is found in its new parent, which may come after it.
        for _ in 0..2 {
            due.retain(|&dir| {
                let has_changed = self.check_dir(dir, since);
                changed.extend((has_changed == Some(true)).then_some(dir));
                has_changed.is_none()
            });
        }
        let children = listed.iter().filter(|it| changed.contains(&it.parent));
        for ino in children.map(|it| it.ino).chain(kept) {
            self.recall_with(ino, false);
        }
        for &dir in changed.iter().filter(|_| has_failures) {
            self.outdate_last_arrival(dir);
        }
        self.0.stale.flush();
        if !self.0.stale.has_ended() {
            self.0.table.lock().name_file.set_unchecked_since(None);
        }
    }

    /// Returns the files that keep their pages.
    fn drop_files(self) -> FxHashSet<Ino> {
        let (files, stale) = (self.0, &self.0.stale);
        let kept = files.table.lock().with_kept_pages();
        loop {
            let undropped = files.undropped.lock();
            let rest = undropped.len().saturating_sub(BATCH);
            let batch = undropped[rest..].to_vec();
            drop(undropped);
            for &ino in &batch {
                // A write that a death cut short has failed, yet its bytes are in the kernel's cache.
                stale.push(match kept.contains(&ino) {
                    true => Stale::Attributes(ino),
                    false => Stale::Inode(ino),
                });
            }
            stale.flush();
            files.undropped.lock().truncate(rest);
            if rest == 0 {
                *files.undropped.lock() = Vec::new();
                return kept;
            }
        }
    }
}
