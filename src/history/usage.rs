//! Which paths the saved bytes belong to.

use std::collections::{HashMap, HashSet};

use super::History;
use crate::error::Result;
use crate::store::{Class, Seq};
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
            let mut bytes = RECORD_BYTES;
            for (piece, body) in change
                .saved
                .iter()
                .flat_map(|saved| saved.body.pieces().iter().map(|piece| (piece, &saved.body)))
            {
                let is_new = seen.insert(piece.blob.0.first_chunk::<8>().copied());
                let is_there = !change.class.is_regenerable() || self.has_blob(piece, body)?;
                bytes += if is_new && is_there {
                    piece.len.into()
                } else {
                    0
                };
            }
            let depth = if let Class::Regenerable { depth } = change.class {
                depth as usize
            } else {
                usize::MAX
            };
            let in_git = change
                .path
                .names()
                .position(|name| name == ".git")
                .map_or(usize::MAX, |at| at + 1);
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
        let dominated: HashSet<RelPath> = sums
            .values()
            .filter(|usage| {
                sums.get(&usage.path.parent())
                    .is_some_and(|parent| usage.bytes * 2 > parent.bytes)
            })
            .map(|usage| usage.path.parent())
            .collect();
        let mut shown: Vec<Usage> = sums
            .into_values()
            .filter(|usage| {
                !dominated.contains(&usage.path)
                    && usage
                        .path
                        .ancestors()
                        .skip(1)
                        .all(|above| dominated.contains(&above))
            })
            .collect();
        shown.sort_by(|a, b| (b.bytes, &a.path).cmp(&(a.bytes, &b.path)));
        shown.truncate(most);
        Ok(shown)
    }
}
