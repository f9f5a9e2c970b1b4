//! The inodes that the kernel knows, and the names that lead to them.
//!
//! Invariant: the parent of every name in the table is in the table. The `NameFile` has the same names,
//! and those of the inodes that are *awaited*: the kernel knows them from an earlier worker.

use std::borrow::Cow;
use std::ffi::OsStr;
use std::io;
use std::ops::Range;

use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHashSet};

use super::name_file::NameFile;
use crate::recorder::{KnownInode, Name, NameTable, stamp};
use crate::sys::lock_order::Ranked;
use crate::sys::{self, Ino, Meta};

#[derive(Debug, Default)]
pub struct Inode {
    pub known: KnownInode,
    lookups: u64,
    children: u32,
    pub dropped: Option<Box<Dropped>>,
    /// It had several names when it was last entered.
    pub is_linked: bool,
    /// Whether changes from beneath are reported. `None` until the directory is opened.
    pub watched: Option<bool>,
    pub before_watch: BeforeWatch,
    /// An earlier daemon may have told the kernel of it, so its count of lookups is too low.
    pub inherited: bool,
    /// It has entered by one of its hard links, and the `NameFile` has others that nobody has checked yet.
    has_awaited_names: bool,
}

/// What has happened to a file's cached pages since its last write. Each range may cover too much.
#[derive(Debug, Default)]
pub struct Dropped {
    pub drops_under_way: u32,
    pub bytes: Range<u64>,
    pub read_again: Range<u64>,
    pub reads: u32,
}

/// What is known of the time before a directory was watched, of which no event tells.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum BeforeWatch {
    #[default]
    Unknown,
    /// It, or a file in it, seems to have changed then.
    Changed,
    /// It has had its recheck. One is enough, which bounds the cost of a false alarm.
    Rechecked,
}

pub type SharedTable = Ranked<Mutex<InodeTable>>;

#[derive(Debug)]
pub struct InodeTable {
    /// Boxed, because while the map grows it has over three slots for each inode.
    inodes: FxHashMap<Ino, Box<Inode>>,
    /// Counts the changes to names.
    pub epoch: u64,
    pub name_file: NameFile,
    /// The files whose pages the last worker knew to be right, each with its `stamp` until that is compared.
    pub kept_pages: FxHashMap<Ino, Option<u64>>,
}

impl InodeTable {
    pub fn new() -> Self {
        let root = Inode {
            known: KnownInode::root(),
            inherited: true,
            before_watch: BeforeWatch::Rechecked,
            ..Inode::default()
        };
        Self {
            inodes: FxHashMap::from_iter([(Ino::ROOT, root.into())]),
            epoch: 0,
            name_file: NameFile::default(),
            kept_pages: FxHashMap::default(),
        }
    }

    pub fn get(&mut self, ino: Ino) -> io::Result<&mut Inode> {
        let node = self.inodes.get_mut(&ino).map(Box::as_mut);
        node.ok_or_else(|| sys::errno(sys::ESTALE))
    }

    pub fn all(&self) -> Vec<Ino> {
        self.inodes.keys().copied().collect()
    }

    pub fn iter(&self) -> impl Iterator<Item = (Ino, &KnownInode)> {
        self.inodes.iter().map(|(ino, node)| (*ino, &node.known))
    }

    pub fn has_name(&self, meta: &Meta, parent: Ino, name: &OsStr) -> bool {
        let node = self.find(meta.ino).filter(|node| node.is(meta));
        node.is_some_and(|node| node.names.iter().any(|known| known.is(parent, name)))
    }

    pub fn is_awaited(&self, ino: Ino) -> bool {
        self.find(ino).is_none_or(|node| node.names.is_empty()) && self.name_file.has(ino)
    }

    fn has_awaited_names(&self, ino: Ino) -> bool {
        self.is_awaited(ino) || (self.inodes.get(&ino)).is_some_and(|node| node.has_awaited_names)
    }

    /// All names in the `NameFile`, if any of them has yet to be checked.
    pub fn awaited_names(&self, ino: Ino) -> Vec<Name> {
        match self.has_awaited_names(ino) {
            true => self.name_file.names(ino),
            false => Vec::new(),
        }
    }

    pub fn stop_awaiting(&mut self, ino: Ino) {
        if self.is_awaited(ino) {
            self.name_file.remove(ino);
        }
    }

    /// Call once each of the inode's awaited names has been looked for.
    pub fn drop_awaited_names(&mut self, ino: Ino) {
        if let Some(node) = self.inodes.get_mut(&ino)
            && !node.known.names.is_empty()
            && std::mem::take(&mut node.has_awaited_names)
        {
            self.note_names(ino, None);
        }
    }

    pub fn with_kept_pages(&self) -> FxHashSet<Ino> {
        self.kept_pages.keys().copied().collect()
    }

    /// Whether the file has kept its pages, and at this first sight is not as the last worker left it.
    pub fn has_outdated_pages(&mut self, meta: &Meta) -> bool {
        let kept = self.kept_pages.get_mut(&meta.ino).and_then(Option::take);
        kept.is_some_and(|kept| kept != stamp(meta))
    }

    fn note_names(&mut self, ino: Ino, removed: Option<(Ino, &OsStr)>) {
        let Some(node) = self.inodes.get(&ino) else {
            return;
        };
        let mut names = Cow::from(&node.known.names);
        if node.has_awaited_names {
            let mut awaited = self.name_file.names(ino);
            let is_removed = |it: &Name| removed.is_some_and(|(parent, name)| it.is(parent, name));
            awaited.retain(|it| !names.contains(it) && !is_removed(it));
            names.to_mut().append(&mut awaited);
        }
        self.name_file.set(ino, node.known.is_dir, &names);
    }

    /// Makes sure that there is a node for `meta`. Returns true if it replaces another inode's.
    pub fn enter(&mut self, meta: &Meta, lookups: u64) -> bool {
        let has_awaited_names = meta.has_other_names() && self.has_awaited_names(meta.ino);
        let fresh = || Inode {
            known: KnownInode::of(meta),
            has_awaited_names,
            is_linked: meta.has_other_names(),
            ..Inode::default()
        };
        let node = self.inodes.entry(meta.ino).or_insert_with(|| {
            let inherited = self.name_file.has(meta.ino);
            Inode {
                inherited,
                ..fresh()
            }
            .into()
        });
        node.lookups += lookups;
        (node.is_linked, node.has_awaited_names) = (meta.has_other_names(), has_awaited_names);
        if node.known.is(meta) {
            return false;
        }
        // The kernel counts lookups by number, so the count carries over.
        let new = Inode {
            lookups: node.lookups,
            children: node.children,
            inherited: node.inherited,
            ..fresh()
        };
        for name in std::mem::replace(&mut **node, new).known.names {
            self.name_file.remove(meta.ino);
            self.release(name.parent, 1);
        }
        true
    }

    /// Counts a lookup of an inode that could not be examined. `enter` replaces the stand-in.
    pub fn enter_unknown(&mut self, ino: Ino) {
        let is_awaited = self.is_awaited(ino);
        let node = self.inodes.entry(ino).or_default();
        node.lookups += 1;
        node.inherited |= is_awaited;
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
            let names = &node.known.names;
            // A watched directory stays, so that its events can be given a path.
            let stays = (node.inherited || node.watched == Some(true)) && !names.is_empty();
            if node.lookups == 0 && node.children == 0 && !stays && ino != Ino::ROOT {
                later.extend(names.iter().map(|name| (name.parent, 1)));
                if !names.is_empty() {
                    self.name_file.remove(ino);
                }
                self.inodes.remove(&ino);
            }
        }
    }
}

impl NameTable for InodeTable {
    fn find(&self, ino: Ino) -> Option<&KnownInode> {
        self.inodes.get(&ino).map(|node| &node.known)
    }

    fn known(&mut self, ino: Ino) -> io::Result<&mut KnownInode> {
        self.get(ino).map(|node| &mut node.known)
    }

    fn add_name(&mut self, meta: &Meta, parent: Ino, name: &OsStr) {
        if meta.ino == Ino::ROOT || meta.ino == parent || self.has_name(meta, parent, name) {
            return;
        }
        let [Some(dir), Some(node)] = self.inodes.get_disjoint_mut([&parent, &meta.ino]) else {
            return;
        };
        dir.children += 1;
        let names = &mut node.known.names;
        let outdated = if meta.has_other_names() {
            Vec::new()
        } else {
            std::mem::take(names)
        };
        names.reserve_exact(1);
        names.insert(0, Name::new(parent, name));
        self.note_names(meta.ino, None);
        for name in outdated {
            self.release(name.parent, 1);
        }
    }

    fn remove_name(&mut self, ino: Ino, parent: Ino, name: &OsStr) {
        self.epoch += 1;
        if let Ok(node) = self.known(ino) {
            let removed = node.names.extract_if(.., |known| known.is(parent, name));
            let count = removed.count() as u32;
            if count > 0 {
                self.note_names(ino, Some((parent, name)));
            }
            self.release(parent, count);
        }
    }
}
