//! A plain copy of the tree, read with no help from the product.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::rc::Rc;
use std::time::SystemTime;

use crate::sys::{self, xattr};

/// All that a rewind must give back at one name.
#[derive(Default, Clone, PartialEq, Eq)]
pub struct Version {
    pub mode: u32,
    /// Of a symlink, its target.
    pub bytes: Vec<u8>,
    pub xattrs: xattr::Xattrs,
    /// The parts that are not holes.
    pub data: Vec<Range<u64>>,
}

/// The birth time tells apart the files that get the same number.
pub type Inode = (u64, Option<SystemTime>);

#[derive(Clone)]
pub struct Node {
    pub inode: Inode,
    pub version: Rc<Version>,
    ctime: (i64, i64),
}

#[derive(Default)]
pub struct Snapshot(pub BTreeMap<String, Node>);

pub fn within(path: &str, top: &str) -> bool {
    let rest = path.strip_prefix(top);
    top.is_empty() || rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

/// Whether either path lies in the other.
pub fn overlap(one: &str, other: &str) -> bool {
    within(one, other) || within(other, one)
}

pub fn join(dir: &str, name: &str) -> String {
    match (dir, name) {
        ("", path) | (path, "" | ".") => path.to_owned(),
        _ => format!("{dir}/{name}"),
    }
}

pub fn parent(path: &str) -> &str {
    path.rsplit_once('/').map_or("", |(dir, _)| dir)
}

/// The directories above a path, nearest first, without the root.
pub fn ancestors(path: &str) -> impl Iterator<Item = &str> {
    path.rmatch_indices('/').map(|(at, _)| &path[..at])
}

pub fn in_git(path: &str) -> bool {
    path.split('/').any(|name| name == ".git")
}

impl Version {
    fn read(path: &Path, meta: &Metadata) -> io::Result<Self> {
        let mut version = Self {
            mode: meta.mode(),
            ..Self::default()
        };
        if meta.is_symlink() {
            version.bytes = fs::read_link(path)?.into_os_string().into_vec();
            return Ok(version);
        }
        let mut file = File::open(path)?;
        version.xattrs = xattr::all(file.as_fd())?;
        if meta.is_file() {
            file.read_to_end(&mut version.bytes)?;
            version.data = sys::data_extents(&file, 0..meta.len())?;
        }
        Ok(version)
    }

    pub fn is_dir(&self) -> bool {
        sys::Kind::of(self.mode) == sys::Kind::Dir
    }

    pub fn is_file(&self) -> bool {
        sys::Kind::of(self.mode) == sys::Kind::File
    }

    /// `None` unless it is a text file.
    pub fn text(&self) -> Option<&str> {
        let is_text = self.is_file() && !self.bytes.contains(&0);
        std::str::from_utf8(is_text.then_some(&self.bytes)?).ok()
    }
}

impl std::fmt::Debug for Version {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let start = String::from_utf8_lossy(&self.bytes[..self.bytes.len().min(72)]);
        let (mode, len, data, xattrs) = (self.mode, self.bytes.len(), &self.data, &self.xattrs);
        write!(
            f,
            "{mode:o}, {len} bytes in {data:?}, {xattrs:?}, {:?}",
            start.replace(['\n', '\0'], " ")
        )
    }
}

impl Snapshot {
    /// What has the same ctime as in `last` is not read again, so let the clock move in between.
    pub fn read(root: &Path, last: &Self) -> io::Result<Self> {
        let (mut nodes, mut dirs) = (BTreeMap::new(), vec![String::new()]);
        while let Some(dir) = dirs.pop() {
            for entry in fs::read_dir(root.join(&dir))? {
                let entry = entry?;
                let (path, meta) = (
                    join(&dir, &entry.file_name().to_string_lossy()),
                    entry.metadata()?,
                );
                let inode = (meta.ino(), meta.created().ok());
                let ctime = (meta.ctime(), meta.ctime_nsec());
                let version = match last.0.get(&path) {
                    Some(old) if (old.inode, old.ctime) == (inode, ctime) => old.version.clone(),
                    _ => Version::read(&entry.path(), &meta)?.into(),
                };
                dirs.extend(meta.is_dir().then(|| path.clone()));
                nodes.insert(
                    path,
                    Node {
                        inode,
                        version,
                        ctime,
                    },
                );
            }
        }
        Ok(Self(nodes))
    }

    pub fn paths(&self) -> impl Iterator<Item = &str> + Clone {
        self.0.keys().map(String::as_str)
    }

    pub fn at(&self, path: &str) -> Option<&Rc<Version>> {
        self.0.get(path).map(|node| &node.version)
    }

    pub fn inode(&self, path: &str) -> Option<Inode> {
        self.0.get(path).map(|node| node.inode)
    }

    pub fn has(&self, path: &str) -> bool {
        self.0.contains_key(path)
    }

    pub fn is_dir(&self, path: &str) -> bool {
        path.is_empty() || self.at(path).is_some_and(|it| it.is_dir())
    }

    /// Whether the path has the name of a log, or its file has one besides.
    pub fn is_log(&self, path: &str) -> bool {
        let others = self
            .inode(path)
            .into_iter()
            .flat_map(|it| self.names_of(it));
        path.ends_with(".log") || Vec::from_iter(others).iter().any(|it| it.ends_with(".log"))
    }

    pub fn is_file(&self, path: &str) -> bool {
        self.at(path).is_some_and(|it| it.is_file())
    }

    pub fn text(&self, path: &str) -> Option<&str> {
        self.at(path)?.text()
    }

    pub fn lines(&self, path: &str) -> impl Iterator<Item = &str> {
        self.text(path).unwrap_or_default().lines()
    }

    pub fn names_of(&self, inode: Inode) -> impl Iterator<Item = &str> {
        let named = self.0.iter().filter(move |(_, node)| node.inode == inode);
        named.map(|(path, _)| path.as_str())
    }

    /// The paths that have another version in `other`, or are in only one of the two.
    pub fn differences<'a>(&'a self, other: &'a Self) -> BTreeSet<&'a str> {
        let paths = self.paths().chain(other.paths());
        paths
            .filter(|path| self.at(path) != other.at(path))
            .collect()
    }

    /// The directories whose ctime has moved, if only by a change to no effect.
    pub fn stirred_dirs<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = &'a str> {
        let ctime = |tree: &Self, path: &str| tree.0.get(path).map(|node| node.ctime);
        let dirs = self.paths().filter(|path| self.is_dir(path));
        dirs.filter(move |path| ctime(self, path) != ctime(other, path))
    }

    /// The `differences`, and the paths whose inode was changed or replaced to no effect. A directory does not
    /// count for a change to its entries.
    pub fn touched<'a>(&'a self, other: &'a Self) -> BTreeSet<&'a str> {
        let stamp = |node: &Node| (node.inode, (!node.version.is_dir()).then_some(node.ctime));
        let differs = |path: &&str| self.0.get(*path).map(stamp) != other.0.get(*path).map(stamp);
        let mut paths = self.differences(other);
        paths.extend(self.paths().filter(differs));
        paths
    }
}
