//! What a recheck covers, and what it finds.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;

use crate::store::{Gap, Instant};
use crate::sys::{Meta, RelPath, Timestamp};

/// One or more `Recheck` entries with no captured change to their paths in between.
#[derive(Debug, Default, Clone)]
pub struct Recheck {
    /// The last of them.
    pub at: Instant,
    pub gap: Option<Gap>,
    pub paths: BTreeSet<RelPath>,
    /// The directories above `paths`, each with the names that lead to them.
    pub routes: BTreeMap<RelPath, BTreeSet<OsString>>,
}

impl Recheck {
    pub fn add(&mut self, at: Instant, paths: Vec<RelPath>, gap: Option<Gap>) {
        self.at = at;
        self.gap = match (self.gap, gap) {
            (Some(first), Some(last)) => Some(Gap {
                from: first.from.min(last.from),
                ..last
            }),
            (first, last) => first.or(last),
        };
        for path in paths {
            for above in path.ancestors() {
                self.routes
                    .entry(above.parent())
                    .or_default()
                    .insert(above.name().to_owned());
            }
            self.paths.insert(path);
        }
    }

    pub fn covers(&self, path: &RelPath) -> bool {
        path.ancestors()
            .chain([RelPath::root()])
            .any(|above| self.paths.contains(&above))
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum UnseenKind {
    /// The item is gone.
    Gone,
    New(Meta),
    /// The item's inode is now like this.
    Changed(Meta),
    /// A directory's names have all been compared. It is now like this, unless it is the root and gone.
    Compared {
        now: Option<Meta>,
        has_other_attributes: bool,
    },
    /// It has changed, and the baseline has no copy.
    Lost,
}

#[derive(Debug, Clone)]
pub struct UnseenChange {
    pub path: RelPath,
    pub found: UnseenKind,
    /// It happened no later than this.
    pub time: Timestamp,
}

impl UnseenChange {
    pub fn is_only_evidence(&self) -> bool {
        matches!(
            self.found,
            UnseenKind::Compared {
                has_other_attributes: false,
                ..
            }
        )
    }
}
