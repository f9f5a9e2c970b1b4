//! The inodes that the kernel knows, and the names that lead to them.
//!
//! Invariant: the parent of every name in the table is in the table.

use std::ffi::OsStr;
use std::io;

use rustc_hash::{FxHashMap, FxHashSet};

use super::order::BeforeWatch;
use super::page_cache::Dropped;
use crate::store::StepId;
use crate::sys::{self, Ino, Meta, RelPath};

/// Deeper than any real tree. Renames from beneath can leave a loop in the table.
const MOST_DEPTH: usize = 1 << 16;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Name {
    pub parent: Ino,
    pub name: Box<OsStr>,
}

impl Name {
    fn is(&self, parent: Ino, name: &OsStr) -> bool {
        self.parent == parent && *self.name == *name
    }
}

#[derive(Debug, Default)]
pub struct Inode {
    lookups: u64,
    children: u32,
    pub generation: u32,
    pub names: Vec<Name>,
    /// Its `stamp` when the daemon last looked at it or changed it.
    pub stamp: u64,
    /// The step that changed it last, and when, in seconds since boot.
    pub step: StepId,
    pub changed_at: u32,
    /// When all its bytes were last saved, in seconds since boot.
    pub saved_whole_at: Option<u32>,
    pub dropped: Option<Box<Dropped>>,
    pub is_dir: bool,
    /// It had several names when it was last entered.
    pub is_linked: bool,
    /// Whether the directory holds a cache tag. `None` until someone needs to know.
    pub tagged: Option<bool>,
    /// It has, or had, a `.git`. This is looked up along with the tag.
    pub has_git: bool,
    /// Whether changes from beneath are reported. `None` until the directory is opened.
    pub watched: Option<bool>,
    pub before_watch: BeforeWatch,
    /// An earlier daemon may have told the kernel of it, so its count of lookups is too low.
    pub inherited: bool,
    /// The tree has been searched for its other names.
    pub searched: bool,
}

/// Tells the kernel an inode from a later one with the same number.
pub fn generation(meta: &Meta) -> u32 {
    if meta.ino == Ino::ROOT {
        0
    } else {
        (meta.btime.0 ^ meta.btime.0 >> 32) as u32 ^ (meta.mode & libc::S_IFMT)
    }
}

/// Changes when a file's contents do, or anything about a directory.
pub fn stamp(meta: &Meta) -> u64 {
    if meta.is_dir() {
        meta.ctime.0 as u64
    } else {
        (meta.mtime as u64).rotate_left(24) ^ meta.size
    }
}

/// What lies on the way from the root to an inode. Depths count names.
#[derive(Debug, Default)]
pub struct Route {
    pub path: RelPath,
    pub outermost_tag: Option<u32>,
    pub innermost_adopted: Option<u32>,
    pub is_in_repository: bool,
    /// Directories that have not been checked for a cache tag.
    pub unchecked: Vec<Ino>,
}

#[derive(Debug)]
pub struct InodeTable {
    /// Boxed, because while the map grows it has over three slots for each inode.
    inodes: FxHashMap<Ino, Box<Inode>>,
    /// Inodes that were moved to where less is kept. They, and all in them, are kept as before.
    pub adopted: FxHashSet<Ino>,
    /// Counts the changes to names.
    pub epoch: u64,
}

impl InodeTable {
    pub fn new(adopted: Vec<Ino>) -> Self {
        // A tag in the root is ignored, or one small file would make everything expire early.
        let root = Inode {
            is_dir: true,
            inherited: true,
            tagged: Some(false),
            before_watch: BeforeWatch::Rechecked,
            ..Inode::default()
        };
        Self {
            inodes: FxHashMap::from_iter([(Ino::ROOT, root.into())]),
            adopted: adopted.into_iter().collect(),
            epoch: 0,
        }
    }

    pub fn get(&mut self, ino: Ino) -> io::Result<&mut Inode> {
        self.inodes
            .get_mut(&ino)
            .map(Box::as_mut)
            .ok_or_else(|| sys::errno(libc::ESTALE))
    }

    pub fn all(&self) -> Vec<Ino> {
        self.inodes.keys().copied().collect()
    }

    /// The inode itself, and the directories above its first name.
    pub fn ancestors(&self, ino: Ino) -> impl Iterator<Item = Ino> {
        std::iter::successors(Some(ino), |ino| {
            Some(self.inodes.get(ino)?.names.first()?.parent)
        })
        .take(MOST_DEPTH)
    }

    pub fn has_name(&self, meta: &Meta, parent: Ino, name: &OsStr) -> bool {
        self.inodes.get(&meta.ino).is_some_and(|node| {
            node.generation == generation(meta)
                && node.names.iter().any(|known| known.is(parent, name))
        })
    }

    /// Makes sure that there is a node for `meta`. Returns true if it replaces another inode's.
    pub fn enter(&mut self, meta: &Meta, lookups: u64) -> bool {
        let fresh = || Inode {
            generation: generation(meta),
            stamp: stamp(meta),
            is_dir: meta.is_dir(),
            is_linked: meta.has_other_names(),
            ..Inode::default()
        };
        let node = &mut **self
            .inodes
            .entry(meta.ino)
            .or_insert_with(|| fresh().into());
        node.lookups += lookups;
        node.is_linked = meta.has_other_names();
        if node.generation == generation(meta) {
            return false;
        }
        // The kernel counts lookups by number, so the count carries over.
        let old = std::mem::replace(
            node,
            Inode {
                lookups: node.lookups,
                children: node.children,
                inherited: node.inherited,
                ..fresh()
            },
        );
        old.names
            .iter()
            .for_each(|name| self.release(name.parent, 1));
        true
    }

    /// Counts a lookup of an inode that could not be examined. `enter` replaces the stand-in.
    pub fn enter_unknown(&mut self, ino: Ino) {
        self.inodes.entry(ino).or_default().lookups += 1;
    }

    pub fn add_name(&mut self, meta: &Meta, parent: Ino, name: &OsStr) {
        if meta.ino == Ino::ROOT
            || self.has_name(meta, parent, name)
            || !self.inodes.contains_key(&meta.ino)
        {
            return;
        }
        let Some(dir) = self.inodes.get_mut(&parent) else {
            return;
        };
        dir.children += 1;
        let Some(node) = self.inodes.get_mut(&meta.ino) else {
            return;
        };
        let outdated = if meta.has_other_names() {
            Vec::new()
        } else {
            std::mem::take(&mut node.names)
        };
        node.names.reserve_exact(1);
        node.names.insert(
            0,
            Name {
                parent,
                name: name.into(),
            },
        );
        outdated
            .iter()
            .for_each(|name| self.release(name.parent, 1));
    }

    pub fn remove_name(&mut self, ino: Ino, parent: Ino, name: &OsStr) {
        self.epoch += 1;
        let Some(node) = self.inodes.get_mut(&ino) else {
            return;
        };
        let removed = node
            .names
            .extract_if(.., |known| known.is(parent, name))
            .count();
        self.release(parent, removed as u32);
    }

    /// Returns whether the node has left the table.
    pub fn forget(&mut self, ino: Ino, lookups: u64) -> bool {
        if let Some(node) = self.inodes.get_mut(&ino) {
            node.lookups = node.lookups.saturating_sub(lookups);
        }
        self.release(ino, 0);
        if self.inodes.capacity() > 4 * self.inodes.len() + 4096 {
            self.inodes.shrink_to(2 * self.inodes.len());
        }
        !self.inodes.contains_key(&ino)
    }

    /// Takes `children` off a node, and drops it and its parents if nothing needs them.
    fn release(&mut self, ino: Ino, children: u32) {
        let (mut next, mut later) = (Some((ino, children)), Vec::new());
        while let Some((ino, children)) = next.take().or_else(|| later.pop()) {
            let Some(node) = self.inodes.get_mut(&ino) else {
                continue;
            };
            node.children -= children;
            // A watched directory stays, so that its events can be given a path.
            let stays = (node.inherited || node.watched == Some(true)) && !node.names.is_empty();
            if node.lookups == 0 && node.children == 0 && !stays && ino != Ino::ROOT {
                later.extend(
                    self.inodes
                        .remove(&ino)
                        .into_iter()
                        .flat_map(|node| node.names)
                        .map(|name| (name.parent, 1)),
                );
            }
        }
    }

    /// The route to `name` in the directory `dir`, where the inode `ino` is or will be.
    pub fn route(&self, dir: Ino, name: &OsStr, ino: Option<Ino>) -> io::Result<Route> {
        let mut chain = Vec::with_capacity(8);
        let mut at = dir;
        while at != Ino::ROOT {
            let node = self
                .inodes
                .get(&at)
                .filter(|_| chain.len() < MOST_DEPTH)
                .ok_or_else(|| sys::errno(libc::ESTALE))?;
            let own = node.names.first().ok_or_else(|| sys::errno(libc::ENOENT))?;
            chain.push((Some(at), &*own.name));
            at = own.parent;
        }
        let mut route = Route::default();
        for (depth, (ino, name)) in (1..).zip(chain.into_iter().rev().chain([(ino, name)])) {
            route.path.push(name);
            let Some(ino) = ino else { continue };
            if self.adopted.contains(&ino) {
                route.innermost_adopted = Some(depth);
            }
            let dir = self.inodes.get(&ino).filter(|node| node.is_dir);
            route.is_in_repository |= dir.is_some_and(|node| node.has_git);
            match dir.map(|node| node.tagged) {
                Some(Some(true)) => _ = route.outermost_tag.get_or_insert(depth),
                Some(None) => route.unchecked.push(ino),
                _ => {}
            }
        }
        Ok(route)
    }
}
