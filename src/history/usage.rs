//! Which paths the saved bytes belong to.

use std::collections::{HashMap, HashSet};

use super::History;
use crate::error::Result;
use crate::store::{Body, Class, Seq};
use crate::sys::RelPath;

/// What a record costs in ledger and index.
const RECORD_BYTES: u64 = 200;

#[derive(Debug, Clone, Default)]
pub struct Usage {
    pub path: RelPath,
    pub is_dir: bool,
    /// Before compression. Bytes that are shared count for the path that saved them first.
    pub bytes: u64,
    pub changes: u64,
    pub is_regenerable: bool,
}

impl History {
    /// The paths that take the most room, none inside another. This reads all of history.
    pub fn usage(&self, most: usize) -> Result<Vec<Usage>> {
        let mut sums: HashMap<RelPath, Usage> = HashMap::new();
        let mut seen = HashSet::new();
        self.index.scan(Seq(0), Seq::END, |entry| {
            let Some(change) = entry.change() else {
                return Ok(());
            };
            let (mut bytes, loose) = (RECORD_BYTES, entry.event.body().and_then(Body::loose_file));
            for piece in entry.event.pieces() {
                let is_new = seen.insert(piece.blob.0.first_chunk::<8>().copied());
                let is_there =
                    !change.class.is_regenerable() || self.blobs.has(&self.index, piece, loose)?;
                bytes += u64::from(piece.len) * u64::from(is_new && is_there);
            }
            let depth = match change.class {
                Class::Regenerable { depth } => depth as usize,
                _ => usize::MAX,
            };
            let git = change.path.names().position(|name| name == ".git");
            let in_git = git.map_or(usize::MAX, |at| at + 1);
            let mut path = RelPath::root();
            for (at, name) in change.path.names().take(depth.min(in_git)).enumerate() {
                path.push(name);
                let usage = sums.entry(path.clone()).or_insert_with(|| Usage {
                    path: path.clone(),
                    ..Usage::default()
                });
                (usage.bytes, usage.changes) = (usage.bytes + bytes, usage.changes + 1);
                usage.is_dir |= path != change.path || change.meta.is_dir();
                usage.is_regenerable |= at + 1 == depth;
            }
            Ok(())
        })?;
        // A directory gives way to a child that makes up most of it.
        let dominated = HashSet::<_>::from_iter(sums.values().filter_map(|usage| {
            let parent = sums.get(&usage.path.parent())?;
            (usage.bytes * 2 > parent.bytes).then(|| parent.path.clone())
        }));
        let mut shown = Vec::from_iter(sums.into_values());
        shown.retain(|Usage { path, .. }| {
            !dominated.contains(path) && path.above().all(|above| dominated.contains(&above))
        });
        shown.sort_by(|a, b| (b.bytes, &a.path).cmp(&(a.bytes, &b.path)));
        shown.truncate(most);
        Ok(shown)
    }
}
