//! What capture needs of whoever keeps track of inodes: their names, and descriptors.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use rustc_hash::FxHashSet;

use super::locks::Locked;
use super::place::{Place, Route};
use crate::store::{HeldId, StepId};
use crate::sys::lock_order::Ranked;
use crate::sys::{self, Access, Ino, Meta, RelPath};

/// Deeper than any real tree. Renames from beneath can leave a loop in a table.
const MOST_DEPTH: usize = 1 << 16;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Name {
    pub parent: Ino,
    pub name: Box<OsStr>,
}

impl Name {
    pub fn new(parent: Ino, name: &OsStr) -> Self {
        let name = name.into();
        Self { parent, name }
    }

    pub fn is(&self, parent: Ino, name: &OsStr) -> bool {
        self.parent == parent && *self.name == *name
    }
}

#[derive(Debug, Clone)]
pub struct Handle {
    pub file: Arc<File>,
    pub access: Access,
}

/// What capture remembers of an inode from one change to the next.
#[derive(Debug, Default)]
pub struct KnownInode {
    pub generation: u32,
    /// Those that have been looked up, the latest first.
    pub names: Vec<Name>,
    /// Its `stamp` when the daemon last looked at it or changed it.
    pub stamp: u64,
    /// Its size when the daemon first looked at it or last changed it.
    pub size: u64,
    /// The step that changed it last, and when, in seconds since boot.
    pub step: StepId,
    pub changed_at: u32,
    /// When all its bytes were last saved, in seconds since boot.
    pub saved_whole_at: Option<u32>,
    pub is_dir: bool,
    /// Whether the directory holds a cache tag. `None` until someone needs to know.
    pub tagged: Option<bool>,
    /// It has, or had, a `.git`. This is looked up along with the tag.
    pub has_git: bool,
    /// The tree has been searched for its other names.
    pub searched: bool,
}

impl KnownInode {
    pub fn root() -> Self {
        Self {
            is_dir: true,
            // A tag in the root is ignored, or one small file would make everything expire early.
            tagged: Some(false),
            ..Self::default()
        }
    }

    pub fn of(meta: &Meta) -> Self {
        Self {
            generation: generation(meta),
            stamp: stamp(meta),
            size: meta.size,
            is_dir: meta.is_dir(),
            ..Self::default()
        }
    }

    /// Whether `meta` is this inode, and not a later one with its number.
    pub fn is(&self, meta: &Meta) -> bool {
        self.generation == generation(meta)
    }

    /// Whether the file's contents are not as the daemon left them.
    pub fn has_changed(&self, meta: &Meta) -> bool {
        meta.is_file() && self.stamp != stamp(meta)
    }
}

/// Tells an inode from a later one with the same number.
pub fn generation(meta: &Meta) -> u32 {
    if meta.ino == Ino::ROOT {
        0
    } else {
        (meta.btime.0 ^ meta.btime.0 >> 32) as u32 ^ (meta.mode & sys::S_IFMT)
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

/// Inodes by number, with the names that lead to them.
pub trait NameTable: Send {
    fn find(&self, ino: Ino) -> Option<&KnownInode>;
    fn known(&mut self, ino: Ino) -> io::Result<&mut KnownInode>;
    fn add_name(&mut self, meta: &Meta, parent: Ino, name: &OsStr);
    fn remove_name(&mut self, ino: Ino, parent: Ino, name: &OsStr);

    /// The inode itself, and the directories above its first name.
    fn ancestors(&self, ino: Ino) -> Vec<Ino> {
        let parent = |ino: &Ino| Some(self.find(*ino)?.names.first()?.parent);
        let way_up = std::iter::successors(Some(ino), parent);
        way_up.take(MOST_DEPTH).collect()
    }

    /// The route to `name` in the directory `dir`, where the inode `ino` is or will be.
    fn route(
        &self,
        (dir, name, ino): (Ino, &OsStr, Option<Ino>),
        adopted: &FxHashSet<Ino>,
    ) -> io::Result<Route> {
        let (mut chain, mut at) = (Vec::with_capacity(8), dir);
        while at != Ino::ROOT {
            let node = self.find(at).filter(|_| chain.len() < MOST_DEPTH);
            let node = node.ok_or_else(|| sys::errno(sys::ESTALE))?;
            let own = node.names.first().ok_or_else(|| sys::errno(sys::ENOENT))?;
            chain.push((Some(at), &*own.name));
            at = own.parent;
        }
        let mut route = Route::default();
        for (depth, (ino, name)) in (1..).zip(chain.into_iter().rev().chain([(ino, name)])) {
            route.path.push(name);
            let Some(ino) = ino else { continue };
            if adopted.contains(&ino) {
                route.innermost_adopted = Some(depth);
            }
            let dir = self.find(ino).filter(|node| node.is_dir);
            route.is_in_repository |= dir.is_some_and(|node| node.has_git);
            match dir.map(|node| node.tagged) {
                Some(Some(true)) => _ = route.outermost_tag.get_or_insert(depth),
                Some(None) => route.unchecked.push(ino),
                _ => {}
            }
        }
        Ok(route)
    }

    fn path_in(&self, dir: Ino, name: &OsStr) -> io::Result<RelPath> {
        Ok(self.route((dir, name, None), &FxHashSet::default())?.path)
    }

    /// The path of its first name.
    fn path_of(&self, ino: Ino) -> Option<RelPath> {
        if ino == Ino::ROOT {
            return Some(RelPath::root());
        }
        let name = self.find(ino)?.names.first()?;
        self.path_in(name.parent, &name.name).ok()
    }
}

/// Finds and opens inodes for capture, and hears what became of them. An inode that is *pinned*
/// stays known until as many calls of `unpin`.
pub trait Inodes: Send + Sync {
    fn table(&self) -> &Ranked<Mutex<dyn NameTable>>;
    /// Looks `name` up on the disk, and enters it into the table with this many pins.
    fn look(&self, parent: Ino, dir: &File, name: &OsStr, pins: u64) -> io::Result<Meta>;
    fn dir(&self, ino: Ino) -> io::Result<Arc<File>>;
    /// A descriptor with at least `access`.
    fn open(&self, locked: &Locked<'_>, ino: Ino, access: Access) -> io::Result<Handle>;
    /// Enters a new inode, and pins it. Without a name, only `file` leads to it.
    fn born(&self, meta: &Meta, name: Option<(Ino, &OsStr)>, file: Option<File>);
    /// Enters a further name, and pins the inode.
    fn linked(&self, meta: &Meta, parent: Ino, name: &OsStr);
    /// The inode has lost a name. With `held`, the inode itself now lies in the store.
    fn unlinked(&self, ino: Ino, name: (Ino, &OsStr), handle: Handle, held: Option<HeldId>);

    // The rest matters only where programs keep inodes open, and a kernel caches them.

    fn unpin(&self, _ino: Ino, _pins: u64) {}
    /// Where in the store an inode without a name lies, if it does.
    fn held_as(&self, _ino: Ino) -> Option<HeldId> {
        None
    }
    /// Records what has been seen to change beneath the mount since the last call.
    fn record_unseen(&self) -> io::Result<()> {
        Ok(())
    }
    /// A change at `place`, where `ino` is if anything, is about to be recorded.
    fn before_change(&self, _place: &Place<'_>, _ino: Option<Ino>) -> io::Result<()> {
        Ok(())
    }
    /// The inode is about to change, though no name of it has been looked up for that.
    fn before_alter(&self, _meta: &Meta) {}
    // Each of these says that something has changed otherwise than the caller asked.
    fn outdate_contents(&self, _ino: Ino) {}
    fn outdate_attributes(&self, _ino: Ino) {}
    fn outdate_name(&self, _dir: Ino, _name: &OsStr) {}
    fn outdate_guards(&self) {}
}
