//! One look through the live directories, while programs go on changing them.
//!
//! What it sees is kept by the inode of each directory, so it stays good when that moves. A name that
//! has no record from the time of the look has been as it was seen throughout.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStringExt;
use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::scope::{BackupScope, PathScope};
use crate::policy::{CACHE_TAG, has_cache_tag};
use crate::sys::xattr::Xattrs;
use crate::sys::{self, Access, BLOCK, Dir, Ino, Kind, Meta, RelPath, RootDir, Timestamp, xattr};
use crate::tree::Extras;

/// A name that is replaced while it is looked at is looked at again.
const MOST_TRIES: usize = 5;

/// What few paths have.
#[derive(Debug, Default, Clone, PartialEq)]
pub struct Details {
    pub extras: Extras,
    pub holes: Vec<Range<u64>>,
    /// Why it cannot be read.
    pub fault: Option<String>,
}

#[derive(Debug, Clone)]
pub struct Sighting {
    pub name: OsString,
    pub meta: Meta,
    pub details: Option<Box<Details>>,
}

pub struct SeenDir {
    pub is_tagged: bool,
    /// Its own. If it was moving, no listing may have met it.
    pub xattrs: Xattrs,
    /// In order. There are none in a cache.
    pub names: Result<Vec<Sighting>, String>,
}

pub struct LiveScan<'a> {
    tree: &'a RootDir,
    scope: &'a BackupScope,
    pub dirs: FxHashMap<Ino, SeenDir>,
    /// Whoever takes a directory out of `dirs` leaves it here.
    visited: FxHashMap<Ino, Meta>,
}

/// A directory that is still to be looked at.
struct Queued {
    parent: Rc<File>,
    meta: Meta,
    path: RelPath,
    tagged: Option<u32>,
}

impl Details {
    pub fn boxed(self) -> Option<Box<Self>> {
        (self != Self::default()).then(|| self.into())
    }
}

impl Sighting {
    fn faulty(name: OsString, meta: Meta, fault: String) -> Self {
        let details = Details {
            fault: Some(fault),
            ..Details::default()
        };
        let details = details.boxed();
        Self {
            name,
            meta,
            details,
        }
    }

    pub fn fault(&self) -> Option<&String> {
        self.details.as_ref()?.fault.as_ref()
    }
}

fn fault_of(err: &io::Error) -> String {
    if sys::is_denied(err) {
        "no permission to read it".into()
    } else {
        format!("it cannot be read: {}", sys::describe(err))
    }
}

/// The parts of a file of `size` bytes that lie between `data`.
pub fn between(data: &[Range<u64>], size: u64) -> Vec<Range<u64>> {
    let starts = [0].into_iter().chain(data.iter().map(|it| it.end));
    let ends = data.iter().map(|it| it.start).chain([size]);
    let ranges = starts.zip(ends).map(|(start, end)| start..end);
    ranges.filter(|range| !range.is_empty()).collect()
}

impl<'a> LiveScan<'a> {
    pub fn new(tree: &'a RootDir, scope: &'a BackupScope) -> Self {
        Self {
            tree,
            scope,
            dirs: FxHashMap::default(),
            visited: FxHashMap::default(),
        }
    }

    /// Looks at the directory that is now at `home`, if it is the inode `meta`, and at all below it.
    /// The rules see it at `path`.
    pub fn look(&mut self, home: &RelPath, meta: &Meta, path: &RelPath, tagged: Option<u32>) {
        let mut queue = Vec::new();
        let top = match self.tree.cursor().open(&home.parent(), Access::Path) {
            Ok(root) if home.is_root() => Some(root),
            Ok(parent) => find(self.tree, &parent, home.name(), meta),
            Err(_) => None,
        };
        if let Some(top) = top {
            self.visit(top, meta, path, tagged, &mut queue);
        }
        while let Some(next) = queue.pop() {
            let seen = self.visited.get(&next.meta.ino);
            if seen.is_none_or(|seen| !seen.same_inode(&next.meta))
                && let Some(dir) = find(self.tree, &next.parent, next.path.name(), &next.meta)
            {
                self.visit(dir, &next.meta, &next.path, next.tagged, &mut queue);
            }
        }
    }

    fn visit(
        &mut self,
        dir: File,
        meta: &Meta,
        path: &RelPath,
        tagged: Option<u32>,
        queue: &mut Vec<Queued>,
    ) {
        let (dir, mounts) = (Rc::new(dir), self.scope.mounts_in(path));
        let listed = Dir::of(&*dir).list().map_err(|err| fault_of(&err));
        let is_tagged = !path.is_root()
            && listed.iter().flatten().any(|name| name == CACHE_TAG)
            && has_cache_tag(Dir::of(&*dir));
        let tagged = tagged.or(is_tagged.then_some(path.names().count() as u32));
        let enters = self.scope.enters(path, tagged);
        let names = listed.map(|names| {
            let sight = |name: OsString| {
                if mounts.contains(&&*name) {
                    let fault = "another file system is mounted there".into();
                    return Some(Sighting::faulty(name, unknown_dir(), fault));
                }
                self.sight(Dir::of(&*dir), name, MOST_TRIES)
            };
            Vec::from_iter(names.into_iter().filter(|_| enters).filter_map(sight))
        });
        let subdirs = names.iter().flatten().filter(|it| it.meta.is_dir());
        for seen in subdirs.filter(|it| it.fault().is_none()) {
            let path = path.join(&seen.name);
            if self.scope.enters(&path, tagged) {
                queue.push(Queued {
                    parent: dir.clone(),
                    meta: seen.meta,
                    path,
                    tagged,
                });
            }
        }
        self.visited.insert(meta.ino, *meta);
        let xattrs = xattr::all(dir.as_fd()).unwrap_or_default();
        self.dirs.insert(
            meta.ino,
            SeenDir {
                is_tagged,
                xattrs,
                names,
            },
        );
    }

    /// `None` if the name has gone.
    fn sight(&self, dir: Dir<'_>, name: OsString, tries: usize) -> Option<Sighting> {
        let meta = match sys::found(self.tree.numbering.at(dir.0, &name)) {
            Ok(meta) => meta?,
            Err(err) => return Some(Sighting::faulty(name, unknown_dir(), fault_of(&err))),
        };
        Some(match sys::found(details(self.tree, dir, &name, &meta)) {
            Ok(Some(None)) if tries > 1 => return self.sight(dir, name, tries - 1),
            Ok(Some(None)) => Sighting::faulty(name, meta, "it keeps being replaced".into()),
            Ok(details) => Sighting {
                details: details??.boxed(),
                name,
                meta,
            },
            Err(err) => Sighting::faulty(name, meta, fault_of(&err)),
        })
    }
}

/// Opens the inode in `parent` that was called `name`. A directory may have been renamed since.
pub fn find(tree: &RootDir, parent: &File, name: &OsStr, meta: &Meta) -> Option<File> {
    // The other bits tell disks apart, and a listing does not have them.
    const OWN_BITS: u64 = (1 << 48) - 1;
    let open = |name: &OsStr| {
        let access = if meta.is_dir() {
            Access::Path
        } else {
            Access::Read
        };
        let file = Dir::of(parent).open(name, access).ok()?;
        tree.numbering
            .of(&file)
            .ok()?
            .same_inode(meta)
            .then_some(file)
    };
    // Many files of one directory can be gone, and each would cost a listing.
    open(name).or_else(|| {
        meta.is_dir().then_some(())?;
        let (listing, mut found) = (sys::reopen(parent, Access::Read).ok()?, None);
        _ = Dir::of(&listing).read(0, 32 << 10, |entry| {
            if (entry.inode ^ meta.ino.0) & OWN_BITS == 0 && entry.name != "." && entry.name != ".."
            {
                found = open(entry.name);
            }
            Ok(found.is_none())
        });
        found
    })
}

/// The ctime of some path that belongs into a snapshot, `counts`, and has changed since `time`.
pub fn change_after(
    tree: &RootDir,
    scope: &BackupScope,
    time: Timestamp,
    counts: impl Fn(&Meta) -> bool,
) -> Option<Timestamp> {
    let (mut cursor, mut dirs) = (tree.cursor(), vec![RelPath::root()]);
    let root = tree.numbering.of(tree).ok()?;
    if root.ctime > time && counts(&root) {
        return Some(root.ctime);
    }
    while let Some(dir) = dirs.pop() {
        let (mut names, mounts) = (cursor.list(&dir).unwrap_or_default(), scope.mounts_in(&dir));
        names.retain(|name| !mounts.contains(&&**name));
        for path in names.iter().map(|name| dir.join(name)) {
            let Ok(Some(meta)) = cursor.meta(&path) else {
                continue;
            };
            let is_cache = meta.is_dir() && cursor.dir(&path).is_ok_and(has_cache_tag);
            if !is_cache
                && meta.ctime > time
                && counts(&meta)
                && scope.of(&path, meta.is_dir(), None) == PathScope::Included
            {
                return Some(meta.ctime);
            }
            dirs.extend((!is_cache && meta.is_dir() && scope.enters(&path, None)).then_some(path));
        }
    }
    None
}

/// For a name that cannot even be looked at.
fn unknown_dir() -> Meta {
    Meta {
        mode: sys::S_IFDIR,
        ..Meta::default()
    }
}

/// `None` if another inode has taken the name.
fn details(tree: &RootDir, dir: Dir<'_>, name: &OsStr, meta: &Meta) -> io::Result<Option<Details>> {
    let is_opened = meta.is_file() || meta.is_dir();
    let file = dir.open(
        name,
        if is_opened {
            Access::Read
        } else {
            Access::Path
        },
    )?;
    if !tree.numbering.of(&file)?.same_inode(meta) {
        return Ok(None);
    }
    let link = (meta.kind() == Kind::Symlink).then(|| Dir::of(&file).read_link(""));
    let holes = (meta.is_file() && meta.size > 0 && (meta.size > BLOCK || meta.blocks == 0))
        .then(|| sys::data_extents(&file, 0..meta.size).map(|data| between(&data, meta.size)));
    Ok(Some(Details {
        extras: Extras {
            xattrs: xattr::all(file.as_fd())?,
            link: link.transpose()?.map(OsStringExt::into_vec),
        },
        holes: holes.transpose()?.unwrap_or_default(),
        fault: None,
    }))
}
