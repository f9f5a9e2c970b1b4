//! Cuts a snapshot into parts that are fetched one by one, so that an interruption costs only one of them.

use std::collections::{BTreeMap, HashMap};

use crate::backup::history_files::{SavedInode, Share};
use crate::sys::RelPath;

const LEAST_PART: u64 = 64 << 20;
/// restic is started for each, and reads the repository's whole index.
const MOST_PARTS: u64 = 100;
/// restic matches each pattern against each path.
pub const MOST_PATTERNS: usize = 500;

/// Each with its size. Together they have the whole tree, even if `inodes` is empty.
pub fn parts(inodes: &[SavedInode]) -> Vec<(Vec<RelPath>, u64)> {
    let (root, mut sizes) = (RelPath::root(), HashMap::<RelPath, u64>::new());
    let mut children = BTreeMap::<RelPath, Vec<&RelPath>>::new();
    // Each directory after all that is in it.
    for inode in inodes.iter().rev().filter(|it| !it.path.is_root()) {
        if matches!(inode.share, Share::Whole | Share::Part) {
            let own = sizes.entry(inode.path.clone()).or_default();
            *own += inode.meta.size * u64::from(inode.meta.is_file());
            let size = *own;
            *sizes.entry(inode.path.parent()).or_default() += size;
            children
                .entry(inode.path.parent())
                .or_default()
                .push(&inode.path);
        }
    }
    let size_of = |path: &RelPath| sizes.get(path).copied().unwrap_or_default();
    let usual = LEAST_PART.max(size_of(&root) / MOST_PARTS);
    let (mut parts, mut open) = (Vec::<(Vec<RelPath>, u64)>::new(), vec![&root]);
    while let Some(path) = open.pop() {
        let size = size_of(path);
        match (children.get(path), parts.last_mut()) {
            // Many small files would make too many parts.
            (Some(inner), _)
                if size > 2 * usual && inner.len() / MOST_PATTERNS <= (size / usual) as usize =>
            {
                open.extend(inner)
            }
            (_, Some((paths, sum))) if *sum < usual && paths.len() < MOST_PATTERNS => {
                paths.push(path.clone());
                *sum += size;
            }
            _ => parts.push((vec![path.clone()], size)),
        }
    }
    parts
}
