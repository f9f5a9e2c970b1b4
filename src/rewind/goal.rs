//! What a rewind is to bring about. The store keeps it until it has been carried out.

use std::collections::HashMap;
use std::ffi::OsString;

use serde::{Deserialize, Serialize};

use crate::store::Instant;
use crate::sys::xattr::Xattrs;
use crate::sys::{Meta, RelPath};
use crate::tree::{NOW, Node};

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
    /// What was at `from` at the instant `then` of an earlier history. This one starts at `at`. A
    /// goal that has one such target has no others.
    Earlier {
        store: EarlierStore,
        from: RelPath,
        then: Instant,
        at: Instant,
    },
    /// Something that this history has never had. It counts as having been so since that instant.
    Given { given: Box<Given>, at: Instant },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Given {
    pub meta: Meta,
    pub xattrs: Xattrs,
    pub link: Option<Vec<u8>>,
    pub bytes: GivenBytes,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum GivenBytes {
    Here(#[serde(with = "serde_bytes")] Vec<u8>),
    /// Those of the file at this path from `/`, for as long as it has the size and the ctime of `meta`.
    In(RelPath),
    /// Only the attributes change.
    AsTheyAre,
    /// It is one more name of the file at this path. A target for that path comes earlier in the goal.
    SharedWith(RelPath),
}

impl Given {
    /// A directory, or a file without bytes.
    pub fn empty(meta: Meta, xattrs: Xattrs) -> Self {
        Self {
            meta,
            xattrs,
            link: None,
            bytes: GivenBytes::Here(Vec::new()),
        }
    }
}

/// The store that a project had before a larger mount took it over.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct EarlierStore {
    pub dir: OsString,
    /// Where the project was when that happened.
    pub top: RelPath,
}

impl Want {
    /// That version of a regular file, with other bytes.
    pub fn edited(file: &Node, bytes: Vec<u8>) -> Self {
        Self::Edited {
            from: file.path.clone(),
            at: file.at,
            perm: file.meta.perm(),
            bytes,
        }
    }

    /// The path and the instant at which its source has the version.
    pub fn origin(&self) -> Option<(&RelPath, Instant)> {
        match self {
            Self::As { from, at }
            | Self::Edited { from, at, .. }
            | Self::Earlier { from, then: at, .. } => Some((from, *at)),
            Self::Nothing { .. } | Self::Given { .. } => None,
        }
    }

    pub fn at(&self) -> Instant {
        let (Self::As { at, .. }
        | Self::Edited { at, .. }
        | Self::Nothing { at }
        | Self::Given { at, .. }
        | Self::Earlier { at, .. }) = self;
        *at
    }
}

/// How the mtimes of restored files are chosen.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Times {
    /// As `Fresh`, but everything is restored, so git's own files get their old time.
    Complete,
    /// So that no build keeps a stale output.
    #[default]
    Fresh,
    /// Everything gets its old time.
    Preserve,
}

impl Target {
    /// Whether it says what is to be at `path`.
    pub fn covers(&self, path: &RelPath) -> bool {
        self.path == *path || (self.deep && path.within(&self.path))
    }

    /// `path`, with all below it, as `from` was at `at`.
    pub fn deep(path: RelPath, from: RelPath, at: Instant) -> Self {
        let (want, deep) = (Want::As { from, at }, true);
        Self { path, want, deep }
    }

    pub fn as_it_was(path: RelPath, at: Instant, deep: bool) -> Self {
        Self {
            deep,
            ..Self::deep(path.clone(), path, at)
        }
    }
}

/// The paths of a goal's targets, and whether each is deep.
pub struct TargetPaths<'a>(HashMap<&'a RelPath, bool>);

impl TargetPaths<'_> {
    pub fn has(&self, path: &RelPath) -> bool {
        self.0.contains_key(path)
    }

    /// Whether `path` is, or lies in, a deep target.
    pub fn has_all_of(&self, path: &RelPath) -> bool {
        let mut above = path.ancestors().chain([RelPath::root()]);
        above.any(|above| self.0.get(&above) == Some(&true))
    }
}

impl Goal {
    pub fn paths(&self) -> TargetPaths<'_> {
        TargetPaths(self.targets.iter().map(|it| (&it.path, it.deep)).collect())
    }

    /// The earliest instant that a target wants.
    pub fn earliest(&self) -> Instant {
        let instants = self.targets.iter().map(|target| target.want.at());
        instants.min().unwrap_or(NOW)
    }

    /// The store that it wants its versions from, if not the workspace's own.
    pub fn earlier_store(&self) -> Option<&EarlierStore> {
        match &self.targets.first()?.want {
            Want::Earlier { store, .. } => Some(store),
            _ => None,
        }
    }

    pub fn partial(targets: Vec<Target>) -> Self {
        Self {
            targets,
            keep_git: false,
            times: Times::Fresh,
        }
    }

    /// `paths`, with all below them, as they were at `at`.
    pub fn rewind(paths: &[RelPath], at: Instant) -> Self {
        let target = |path| Target::as_it_was(path, at, true);
        Self::partial(RelPath::outermost(paths).into_iter().map(target).collect())
    }
}
