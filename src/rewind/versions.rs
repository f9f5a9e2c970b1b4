//! The identity of each version that a plan replaces. A restore replaces no other.

use std::collections::BTreeMap;

use crate::sys::{Meta, RelPath};
use crate::tree::{Node, Tree};

/// For each path of a plan, the live inodes that lose bytes, attributes or their name there.
#[derive(Debug, Default, Clone)]
pub struct Versions(BTreeMap<RelPath, Vec<Node>>);

fn is_same_version(one: &Meta, other: &Meta) -> bool {
    // A name that comes or goes elsewhere moves the ctime alone, and a directory's entries have versions of their own.
    let same_bytes = (one.size, one.mtime) == (other.size, other.mtime)
        && (one.ctime == other.ctime || one.nlink != other.nlink);
    one.same_inode(other)
        && (one.mode, one.uid, one.gid) == (other.mode, other.uid, other.gid)
        && (one.is_dir() || same_bytes)
}

impl Versions {
    /// With `None`, nothing is at the path.
    pub(super) fn add(&mut self, path: &RelPath, live: Option<&Node>) {
        let versions = self.0.entry(path.clone()).or_default();
        versions.extend(live.cloned());
    }

    /// Whether each of them is still there.
    pub fn are_in(&self, files: &dyn Tree) -> bool {
        self.0.values().flatten().all(|then| matches!(files.node(&then.path), Ok(Some(now)) if is_same_version(&then.meta, &now.meta)))
    }

    /// The paths at which these replace something that the `shown` ones did not, with what that is.
    pub fn beyond<'a>(
        &'a self,
        shown: &'a Self,
    ) -> impl Iterator<Item = (&'a RelPath, &'a Vec<Node>)> {
        let has = |nodes: &[Node], now: &Node| {
            nodes
                .iter()
                .any(|then| is_same_version(&then.meta, &now.meta))
        };
        self.0.iter().filter(move |(path, versions)| {
            let shown = shown.0.get(path);
            !shown.is_some_and(|shown| versions.iter().all(|now| has(shown, now)))
        })
    }
}
