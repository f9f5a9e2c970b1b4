//! Everything about a tree that a rewind promises to restore.

use std::collections::{BTreeMap, HashMap};
use std::ffi::CString;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use nix::unistd::{Whence, lseek};

#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct Item {
    pub mode: String,
    pub owner: (u32, u32),
    pub size: u64,
    pub hash: String,
    /// The parts that are not holes.
    pub extents: Vec<(u64, u64)>,
    pub target: Option<PathBuf>,
    /// The link count, and the first path of the same inode.
    pub links: Option<(u64, PathBuf)>,
    pub xattrs: BTreeMap<String, Vec<u8>>,
}

pub type Tree = BTreeMap<PathBuf, Item>;

fn xattrs(path: &Path) -> BTreeMap<String, Vec<u8>> {
    let path = CString::new(path.as_os_str().as_bytes()).unwrap();
    let filled = |fill: &dyn Fn(&mut [u8]) -> isize| {
        let mut buffer = vec![0; 4096];
        let len = fill(&mut buffer);
        buffer[..len.max(0) as usize].to_vec()
    };
    // SAFETY: the path is NUL-terminated and the length is the buffer's.
    let names = filled(&|buffer| unsafe {
        libc::llistxattr(path.as_ptr(), buffer.as_mut_ptr().cast(), buffer.len())
    });
    let value = |name: &[u8]| {
        let name = CString::new(name).unwrap();
        // SAFETY: as above.
        filled(&|buffer| unsafe {
            libc::lgetxattr(
                path.as_ptr(),
                name.as_ptr(),
                buffer.as_mut_ptr().cast(),
                buffer.len(),
            )
        })
    };
    names
        .split(|&byte| byte == 0)
        .filter(|name| !name.is_empty())
        .map(|name| (String::from_utf8_lossy(name).into(), value(name)))
        .collect()
}

fn read_contents(file: &File, item: &mut Item) {
    let (mut hasher, mut at) = (blake3::Hasher::new(), 0);
    while let Ok(start) = lseek(file, at, Whence::SeekData) {
        at = lseek(file, start, Whence::SeekHole).unwrap();
        let mut bytes = vec![0; (at - start) as usize];
        file.read_exact_at(&mut bytes, start as u64).unwrap();
        hasher.update(&bytes);
        item.extents.push((start as u64, at as u64));
    }
    item.hash = hasher.finalize().to_hex()[..12].into();
}

/// What the user may not read is left out.
pub fn snapshot(root: &Path) -> Tree {
    let (mut tree, mut first_names) = (Tree::new(), HashMap::new());
    let mut queue = vec![PathBuf::new()];
    while let Some(name) = queue.pop() {
        let path = if name.as_os_str().is_empty() {
            root.to_owned()
        } else {
            root.join(&name)
        };
        let Ok(meta) = fs::symlink_metadata(&path) else {
            continue;
        };
        let mut item = Item {
            mode: format!("{:o}", meta.mode()),
            owner: (meta.uid(), meta.gid()),
            target: fs::read_link(&path).ok(),
            xattrs: xattrs(&path),
            ..Item::default()
        };
        if meta.is_dir() {
            let mut names: Vec<PathBuf> = fs::read_dir(&path)
                .into_iter()
                .flatten()
                .flatten()
                .map(|entry| name.join(entry.file_name()))
                .collect();
            names.sort();
            queue.extend(names);
        } else {
            item.size = meta.len() + meta.rdev();
            item.links = Some((
                meta.nlink(),
                first_names
                    .entry((meta.dev(), meta.ino()))
                    .or_insert(name.clone())
                    .clone(),
            ));
        }
        if let Some(file) = meta.is_file().then(|| File::open(&path).ok()).flatten() {
            read_contents(&file, &mut item);
        }
        tree.insert(name, item);
    }
    tree
}

#[track_caller]
pub fn assert_same(got: &Tree, wanted: &Tree, when: &str) {
    let paths: std::collections::BTreeSet<&PathBuf> = got
        .keys()
        .chain(wanted.keys())
        .filter(|path| got.get(*path) != wanted.get(*path))
        .collect();
    let lines: Vec<String> = paths
        .iter()
        .take(6)
        .map(|path| {
            format!(
                "{path:?}\n     got {:?}\n  wanted {:?}",
                got.get(*path),
                wanted.get(*path)
            )
        })
        .collect();
    assert!(
        paths.is_empty(),
        "{when}, {} paths differ:\n{}",
        paths.len(),
        lines.join("\n")
    );
}
