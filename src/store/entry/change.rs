//! A change to one name or inode, and the bytes that it saved.

use std::ops::Range;

use minicbor::{Decode, Encode};

use super::{Seq, StepId};
use crate::sys::xattr::Xattrs;
use crate::sys::{Meta, RelPath, Timestamp};

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Encode, Decode)]
pub struct Author {
    #[n(0)]
    pub step: StepId,
    #[n(1)]
    pub process: Seq,
}

/// How to take back what one operation did to one name or inode.
#[derive(Debug, Clone, PartialEq, Encode, Decode)]
pub struct Change {
    #[n(0)]
    pub op: Op,
    #[n(1)]
    pub by: Author,
    /// The path at the time of the change.
    #[n(2)]
    pub path: RelPath,
    #[n(3)]
    pub class: Class,
    /// The inode before the change, or for `Born`, just after.
    #[n(4)]
    pub meta: Meta,
    /// The inode's ctime afterwards. If its next record starts from another, it changed unseen.
    #[n(5)]
    pub ctime_after: Timestamp,
    /// The mtime of the directory before a name in it changed.
    #[n(6)]
    pub dir_mtime: Option<i128>,
    /// Present when the change may destroy them, and with a whole version of a file.
    #[n(7)]
    pub xattrs: Option<Xattrs>,
    /// The target of a removed symlink.
    #[cbor(n(8), with = "minicbor::bytes")]
    pub link: Option<Vec<u8>>,
    #[n(9)]
    pub saved: Option<Saved>,
    /// Set if the change did not pass the mount, and was found by comparing the tree with the
    /// baseline. That had followed history up to this position.
    #[n(10)]
    pub unseen: Option<Seq>,
    /// The workspace's owner could not have read the file, so only root can read what it saved.
    #[cbor(n(11), default)]
    pub is_private: bool,
    #[n(12)]
    pub exemption: Option<Exemption>,
    /// With an exemption, the bytes by which `saved` has made the store grow.
    #[cbor(n(13), default)]
    pub stored: u64,
    /// A marker of expired history has a step only to show where that began. The step destroyed nothing there.
    #[cbor(n(14), default)]
    pub only_begins_step: bool,
}

/// Why a change does not count against the quota for its first day.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Encode, Decode)]
#[cbor(index_only)]
pub enum Exemption {
    #[n(0)]
    Deletion,
    /// An agent's deletion in a regenerable tree. It outlasts the other history of that tree.
    #[n(1)]
    DeletionInCache,
    /// The user's own, in a home and outside any repository. It gives its space back to a full disk.
    #[n(2)]
    Yielding,
}

impl Change {
    pub fn new(op: Op, by: Author, path: RelPath, class: Class, meta: Meta) -> Self {
        Self {
            op,
            by,
            path,
            class,
            meta,
            ctime_after: meta.ctime,
            dir_mtime: None,
            xattrs: None,
            link: None,
            saved: None,
            unseen: None,
            is_private: false,
            exemption: None,
            stored: 0,
            only_begins_step: false,
        }
    }

    pub fn blind(cause: Blind, path: RelPath) -> Self {
        let (by, meta) = Default::default();
        Self::new(Op::Blind(cause), by, path, Class::Source, meta)
    }

    /// Whether the inode lost its last name here, so that its number is free again.
    pub fn is_death(&self) -> bool {
        self.op == Op::Removed && !self.meta.has_other_names()
    }

    /// Whether it may have changed more of the inode than its times and its names.
    pub fn alters(&self) -> bool {
        // Without xattrs, it is the record of new times or of one more link.
        let has_attributes = self.xattrs.is_some() || self.unseen.is_some();
        self.op == Op::Data || (self.op == Op::Attr && has_attributes)
    }

    /// A single file counts as regenerable only because it churns, and no tool makes it again.
    pub fn lies_in_regenerable_tree(&self) -> bool {
        matches!(self.class, Class::Regenerable { depth } if self.meta.is_dir() || (depth as usize) < self.path.names().count())
    }

    /// Of a regenerable tree, the baseline knows only that it is there.
    pub fn concerns_baseline(&self) -> bool {
        !matches!(self.class, Class::Regenerable { depth } if (depth as usize) < self.path.names().count())
    }

    pub fn has_lost(&self, loss: Loss) -> bool {
        self.saved
            .as_ref()
            .is_some_and(|saved| saved.body == Body::Lost(loss))
    }

    pub fn saves_whole_file(&self) -> bool {
        self.saved
            .as_ref()
            .is_some_and(|saved| saved.range.start == 0 && saved.range.end >= self.meta.size)
    }
}

#[derive(Debug, Clone, PartialEq, Encode, Decode)]
#[cbor(flat)]
pub enum Op {
    /// A new inode appeared under this name. A directory may appear with its contents.
    #[n(0)]
    Born,
    /// An existing inode got this name. `adopted` is as for `MovedIn`.
    #[n(1)]
    Linked {
        #[n(0)]
        adopted: bool,
    },
    #[n(2)]
    Removed,
    /// The matching `MovedIn` is `arrives` entries later.
    #[n(3)]
    MovedOut {
        #[n(0)]
        to: RelPath,
        #[n(1)]
        arrives: u8,
    },
    /// `adopted` marks an inode that came from a better-kept place, and is still kept that well.
    #[n(4)]
    MovedIn {
        #[n(0)]
        from: RelPath,
        #[n(1)]
        adopted: bool,
    },
    /// Contents or size changed.
    #[n(5)]
    Data,
    /// Anything else about the inode changed.
    #[n(6)]
    Attr,
    /// The daemon gave itself permission to open the file. Recovery puts the mode back.
    #[n(7)]
    Lifted,
    /// The path changed in a way that history does not have.
    #[n(8)]
    Blind(#[n(0)] Blind),
}

impl Op {
    /// Whether the name was free just before.
    pub fn is_arrival(&self) -> bool {
        matches!(
            self,
            Self::Born | Self::Linked { .. } | Self::MovedIn { .. }
        )
    }

    /// Whether the name was free just after.
    pub fn is_departure(&self) -> bool {
        matches!(self, Self::Removed | Self::MovedOut { .. })
    }

    pub fn changes_name(&self) -> bool {
        self.is_arrival() || self.is_departure()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Encode, Decode)]
#[cbor(flat)]
pub enum Blind {
    /// A process beneath the mount changed it.
    #[n(0)]
    Beneath,
    /// Its records, and those of all below it, have expired.
    #[n(1)]
    Expired,
}

/// How long history is kept, shortest first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
#[cbor(flat)]
pub enum Class {
    /// Part of a tree that tools can make again. That tree's path has `depth` names.
    #[n(0)]
    Regenerable {
        #[n(0)]
        depth: u32,
    },
    #[n(1)]
    Source,
    #[n(2)]
    Keep,
}

impl Class {
    pub fn is_regenerable(self) -> bool {
        self < Self::Source
    }
}

/// The bytes that a file had in `range`. What the body does not cover was a hole.
#[derive(Debug, Clone, PartialEq, Encode, Decode)]
pub struct Saved {
    #[n(0)]
    pub range: Range<u64>,
    #[n(1)]
    pub body: Body,
}

#[derive(Debug, Clone, PartialEq, Encode, Decode)]
#[cbor(flat)]
pub enum Body {
    /// In the journal record itself.
    #[n(0)]
    Inline(#[n(0)] Vec<Extent>),
    /// In a file under `held/`, at their own offsets. A copy not yet synced has a checksum.
    #[n(1)]
    Held {
        #[n(0)]
        id: HeldId,
        #[n(1)]
        checksum: Option<u32>,
    },
    /// In packs.
    #[n(2)]
    Packed(#[n(0)] Vec<Piece>),
    /// Still under `held/`, because there was no room to pack them.
    #[n(3)]
    Loose {
        #[n(0)]
        id: HeldId,
        #[n(1)]
        pieces: Vec<Piece>,
    },
    #[n(4)]
    Lost(#[n(0)] Loss),
}

impl Body {
    pub fn loose_file(&self) -> Option<HeldId> {
        match self {
            Self::Loose { id, .. } => Some(*id),
            _ => None,
        }
    }
    pub fn pieces(&self) -> &[Piece] {
        match self {
            Self::Packed(pieces) | Self::Loose { pieces, .. } => pieces,
            _ => &[],
        }
    }
}

#[derive(Debug, Clone, PartialEq, Encode, Decode)]
pub struct Extent {
    #[n(0)]
    pub offset: u64,
    #[cbor(n(1), with = "minicbor::bytes")]
    pub bytes: Vec<u8>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Encode, Decode)]
pub struct Piece {
    #[n(0)]
    pub offset: u64,
    #[n(1)]
    pub len: u32,
    #[n(2)]
    pub blob: BlobId,
}

/// The BLAKE3 hash of a blob's bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Encode, Decode)]
#[cbor(transparent)]
pub struct BlobId(#[cbor(with = "minicbor::bytes")] pub [u8; 32]);

impl BlobId {
    pub fn of(bytes: &[u8]) -> Self {
        Self(blake3::hash(bytes).into())
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Encode, Decode)]
#[cbor(transparent)]
pub struct HeldId(pub u64);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Encode, Decode)]
#[cbor(flat)]
pub enum Loss {
    #[n(0)]
    Expired,
    #[n(1)]
    Purged,
    #[n(2)]
    Damaged,
    #[n(3)]
    NoRoom,
    #[n(4)]
    DiskImage,
    #[n(5)]
    Private,
    #[n(6)]
    NotKept,
}

impl std::fmt::Display for Loss {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Expired => "its history has expired",
            Self::NotKept => "it was not saved, because the quota had no room for it",
            Self::Purged => "its history was purged",
            Self::Damaged => "its saved bytes are damaged or missing",
            Self::NoRoom => "its space was given back, because the disk or the quota was full",
            Self::DiskImage => "it is a virtual machine's disk, and writes to those are not saved",
            Self::Private => "only root may read it, so it was left out of the backup",
        })
    }
}

/// The parts of a file of `size` bytes that `pieces`, which are in order, do not cover.
pub fn uncovered(pieces: &[Piece], size: u64) -> Vec<Range<u64>> {
    let ends = pieces
        .iter()
        .map(|piece| piece.offset + u64::from(piece.len));
    let starts = pieces.iter().map(|piece| piece.offset).chain([size]);
    [0].into_iter()
        .chain(ends)
        .zip(starts)
        .map(|(end, start)| end..start)
        .filter(|range| !range.is_empty())
        .collect()
}
