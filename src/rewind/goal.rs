//! What a rewind is to bring about. The store keeps it until it has been carried out.

use serde::{Deserialize, Serialize};

use crate::store::Instant;
use crate::sys::RelPath;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Goal {
    pub targets: Vec<Target>,
    /// Leave every `.git` alone.
    pub keep_git: bool,
    pub times: Times,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Target {
    pub path: RelPath,
    pub want: Want,
    /// Whether a directory's contents are meant too.
    pub deep: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Want {
    /// What was at `from` at that instant.
    As { from: RelPath, at: Instant },
    /// A regular file with these bytes and this mode, otherwise as the one at `from` was.
    Edited {
        from: RelPath,
        at: Instant,
        perm: u32,
        #[serde(with = "serde_bytes")]
        bytes: Vec<u8>,
    },
    /// Nothing. It counts as having been so since that instant.
    Nothing { at: Instant },
}

impl Want {
    pub fn at(&self) -> Instant {
        let (Self::As { at, .. } | Self::Edited { at, .. } | Self::Nothing { at }) = self;
        *at
    }
}

/// Which mtime a restored file gets. A build must never keep a stale output.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Times {
    /// Everything is restored, outputs included. Ignored files get their old time and the others
    /// a fresh one, so a build at worst does needless work.
    Complete,
    /// Outputs may be left from later sources, so all that is restored must look newer.
    Fresh,
    Preserve,
}

impl Target {
    pub fn as_it_was(path: RelPath, at: Instant, deep: bool) -> Self {
        Self {
            want: Want::As {
                from: path.clone(),
                at,
            },
            path,
            deep,
        }
    }
}

impl Goal {
    pub fn partial(targets: Vec<Target>) -> Self {
        Self {
            targets,
            keep_git: false,
            times: Times::Fresh,
        }
    }

    /// `paths`, with all below them, as they were at `at`.
    pub fn rewind(paths: &[RelPath], at: Instant) -> Self {
        let outermost = RelPath::outermost(paths);
        Self::partial(
            outermost
                .into_iter()
                .map(|path| Target::as_it_was(path, at, true))
                .collect(),
        )
    }
}
