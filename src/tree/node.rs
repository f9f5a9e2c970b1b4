//! What a tree has at a path.

use std::sync::{Arc, OnceLock};

use crate::store::{Entry, Instant, PathId, Seq};
use crate::sys::xattr::Xattrs;
use crate::sys::{self, Meta, RelPath, Timestamp};

/// The instant of the live files.
pub const NOW: Instant = Instant {
    seq: Seq::END,
    time: Timestamp::MAX,
};

/// An inode at a path, as it was at an instant.
#[derive(Debug, Clone)]
pub struct Node {
    pub path: RelPath,
    pub at: Instant,
    pub meta: Meta,
    /// A directory that was deleted unseen, and is known only from records below it.
    pub is_implied: bool,
    /// A live file that is in no tree. Its path starts at `/`.
    pub is_beyond: bool,
    pub later: Later,
}

/// What a `Meta` does not hold.
#[derive(Debug, Default, Clone, PartialEq)]
pub struct Extras {
    pub xattrs: Xattrs,
    pub link: Option<Vec<u8>>,
}

/// What the records say of a node since its instant. It is empty in a tree that has no records.
#[derive(Debug, Default, Clone)]
pub struct Later {
    /// The inode's first record.
    pub first: Option<Arc<Entry>>,
    /// Where it is now, if no record mentions the name.
    pub seen_at: Option<RelPath>,
    pub changed_beneath: bool,
    /// Whether the reader of those records could read it.
    pub is_open: OnceLock<bool>,
    pub trail: OnceLock<Arc<Trail>>,
}

/// The paths that a directory has had, in order.
#[derive(Debug)]
pub struct Trail {
    pub stays: Vec<Stay>,
}

/// A time during which a directory had one path.
#[derive(Debug)]
pub struct Stay {
    pub path: RelPath,
    /// `None` if nothing was ever recorded at or below that path.
    pub id: Option<PathId>,
    pub after: Seq,
    pub before: Seq,
}

impl Trail {
    /// Where the directory is now, unless it was removed.
    pub fn home(&self) -> Option<&RelPath> {
        self.stays
            .last()
            .filter(|stay| stay.before == Seq::END)
            .map(|stay| &stay.path)
    }
}

impl Node {
    pub fn new(path: RelPath, at: Instant, meta: Meta) -> Self {
        Self {
            path,
            at,
            meta,
            is_implied: false,
            is_beyond: false,
            later: Later::default(),
        }
    }

    pub fn live(path: RelPath, meta: Meta) -> Self {
        Self::new(path, NOW, meta)
    }

    pub fn beyond(path: RelPath, meta: Meta) -> Self {
        Self {
            is_beyond: true,
            ..Self::new(path, Instant::default(), meta)
        }
    }

    /// A directory of which only the path is known.
    pub fn implied(path: RelPath, at: Instant) -> Self {
        let meta = Meta {
            mode: sys::S_IFDIR | 0o755,
            uid: sys::uid(),
            gid: sys::gid(),
            mtime: at.time.0.into(),
            ..Meta::default()
        };
        Self {
            is_implied: true,
            ..Self::new(path, at, meta)
        }
    }

    /// The two, the earlier first.
    pub fn in_order<'a>(one: &'a Self, other: &'a Self) -> [&'a Self; 2] {
        if one.at <= other.at {
            [one, other]
        } else {
            [other, one]
        }
    }

    pub fn is_dir(&self) -> bool {
        self.meta.is_dir()
    }

    pub fn is_file(&self) -> bool {
        self.meta.is_file()
    }

    /// Mode, owner and group.
    pub fn permissions(&self) -> (u32, u32, u32) {
        (self.meta.mode, self.meta.uid, self.meta.gid)
    }

    /// Whether nothing has been recorded of the inode since.
    pub fn is_unchanged(&self) -> bool {
        self.later.first.is_none()
    }

    /// The position of the inode's first record since.
    pub fn next_record(&self) -> Option<Seq> {
        self.later.first.as_ref().map(|entry| entry.seq)
    }
}
