//! Finds the history that a `skip` rule has made useless: that of paths which no rewind touches.

use std::collections::HashSet;

use super::policy::PathTest;
use super::{Change, Index, Op, Seq};
use crate::error::Result;
use crate::sys::{Ino, RelPath, Timestamp};

/// What was moved or linked into a skipped tree, or out of it, has history elsewhere too. Its
/// records in the tree may hold the only copy of its bytes, so they stay.
pub struct Skipped<'a> {
    is_skipped: PathTest<'a>,
    shared_files: HashSet<(Ino, Timestamp)>,
    shared_trees: HashSet<RelPath>,
}

impl<'a> Skipped<'a> {
    pub fn find(index: &Index, is_skipped: PathTest<'a>) -> Result<Self> {
        let mut found = Self {
            is_skipped,
            shared_files: HashSet::new(),
            shared_trees: HashSet::new(),
        };
        index.scan_changes(Seq(0), |_, change| {
            let (meta, inode) = (&change.meta, (change.meta.ino, change.meta.btime));
            if let Op::MovedOut { to, .. } = &change.op {
                let ends = [&change.path, to].map(|path| found.tree_of(path, meta.is_dir()));
                match () {
                    () if ends[0] == ends[1] => {}
                    () if meta.is_dir() => found.shared_trees.extend(ends.into_iter().flatten()),
                    () => _ = found.shared_files.insert(inode),
                }
            }
            if meta.has_other_names() || matches!(change.op, Op::Linked { .. }) {
                found.shared_files.insert(inode);
            }
        })?;
        Ok(found)
    }

    /// The outermost skipped path at or above `path`.
    fn tree_of(&self, path: &RelPath, is_dir: bool) -> Option<RelPath> {
        path.ancestors()
            .take_while(|above| (self.is_skipped)(above, is_dir || above != path))
            .last()
    }

    /// The skipped tree or file that this record can expire with.
    pub fn expires(&self, change: &Change) -> Option<RelPath> {
        let meta = &change.meta;
        self.tree_of(&change.path, meta.is_dir()).filter(|tree| {
            !(self.shared_trees.contains(tree)
                || self.shared_files.contains(&(meta.ino, meta.btime))
                || (*tree == change.path && meta.is_dir()))
        })
    }
}
