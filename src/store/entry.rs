//! What history is made of. These types are the store format, and `codec` says how they may grow.

use std::fmt;
use std::ops::Range;

use minicbor::{Decode, Encode};
use serde::{Deserialize, Serialize};

use crate::sys::process::Mark;
use crate::sys::xattr::Xattrs;
use crate::sys::{Ino, Meta, RelPath, Timestamp};

/// A position in history. Order comes from here, never from the clock.
#[derive(
    Debug,
    Default,
    Clone,
    Copy,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    Encode,
    Decode,
)]
#[cbor(transparent)]
pub struct Seq(pub u64);

impl Seq {
    pub const END: Self = Self(i64::MAX as u64);

    pub fn previous(self) -> Self {
        Self(self.0.saturating_sub(1))
    }

    pub fn plus(self, count: usize) -> Self {
        Self(self.0 + count as u64)
    }
}

/// The moment just after entry `seq`.
#[derive(
    Debug,
    Default,
    Clone,
    Copy,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    Encode,
    Decode,
)]
pub struct Instant {
    #[n(0)]
    pub seq: Seq,
    #[n(1)]
    pub time: Timestamp,
}

#[derive(
    Debug,
    Default,
    Clone,
    Copy,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    Encode,
    Decode,
)]
#[cbor(transparent)]
pub struct StepId(pub u64);

impl StepId {
    pub fn parse(text: &str) -> Option<Self> {
        let digits = text
            .strip_prefix('s')
            .filter(|digits| digits.bytes().all(|byte| byte.is_ascii_digit()))?;
        digits.parse().ok().map(Self)
    }
}

impl fmt::Display for StepId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("s{}", self.0))
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, Encode, Decode)]
pub struct Entry {
    #[n(0)]
    pub seq: Seq,
    #[n(1)]
    pub time: Timestamp,
    #[cbor(n(2), with = "super::codec::event")]
    pub event: Event,
}

impl Entry {
    pub fn change(&self) -> Option<&Change> {
        if let Event::Change(change) = &self.event {
            Some(change)
        } else {
            None
        }
    }

    pub fn instant(&self) -> Instant {
        Instant {
            seq: self.seq,
            time: self.time,
        }
    }

    pub fn just_before(&self) -> Instant {
        Instant {
            seq: self.seq.previous(),
            time: self.time.plus(-1),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, Encode, Decode)]
#[cbor(flat)]
pub enum Event {
    #[n(0)]
    Change(#[n(0)] Box<Change>),
    /// Describes a step. A later description of the same step replaces it.
    #[n(1)]
    Step(#[n(0)] Step),
    /// Changes point at the entry that describes their process.
    #[n(2)]
    Process {
        #[n(0)]
        pid: u32,
        #[n(1)]
        command: String,
    },
    #[n(3)]
    Checkpoint {
        #[n(0)]
        name: String,
    },
    /// Capture began.
    #[n(4)]
    Opened,
    /// Capture ended. Whatever changed after `at` was not seen.
    #[n(5)]
    Closed {
        #[n(0)]
        at: Timestamp,
        #[n(1)]
        crashed: bool,
    },
    /// A blind time that is over.
    #[n(6)]
    Gap(#[n(0)] Gap),
    /// From `since` on, processes were inside the bare directory. A `Gap` follows when they have left.
    #[n(7)]
    Exposed {
        #[n(0)]
        since: Timestamp,
    },
    /// The wall clock was set back. Since the entry before, it may have shown any time from `to` on.
    #[n(8)]
    ClockStep {
        #[n(0)]
        to: Timestamp,
    },
    /// The `skip` rules in force from here on.
    #[n(9)]
    Skips {
        #[n(0)]
        patterns: Vec<String>,
    },
    /// An agent was started with `overlayctl run`.
    #[n(10)]
    Run(#[n(0)] Run),
    /// A guard refused a change.
    #[n(11)]
    Refused {
        #[n(0)]
        by: Author,
        #[n(1)]
        path: RelPath,
        #[n(2)]
        action: String,
        #[n(3)]
        rule: String,
    },
    /// A path outside the mount, as it was before a tool call.
    #[n(12)]
    Outside(#[n(0)] Box<Outside>),
    /// A step did something that no file backup can take back.
    #[n(13)]
    Irreversible {
        #[n(0)]
        step: StepId,
        #[n(1)]
        what: String,
    },
    /// A tool call that saved paths outside the mount is over. Later changes there are not its own.
    #[n(14)]
    CallEnded {
        #[n(0)]
        step: StepId,
    },
    /// A kind from a later release, as it was stored. It is kept, and otherwise ignored.
    #[n(255)]
    Unknown(#[n(0)] Vec<u8>),
}

impl Event {
    /// The numbers of the kinds that this release knows are below this.
    pub(super) const KINDS: u32 = 15;
    /// The step that this event is a part of.
    pub fn step(&self) -> Option<StepId> {
        match self {
            Self::Change(change) if !matches!(change.op, Op::Blind(_) | Op::Lifted) => {
                Some(change.by.step)
            }
            Self::Refused { by, .. } => Some(by.step),
            Self::Outside(outside) => Some(outside.step),
            Self::Irreversible { step, .. } => Some(*step),
            _ => None,
        }
    }

    pub fn saved(&self) -> Option<&Saved> {
        match self {
            Self::Change(change) => change.saved.as_ref(),
            Self::Outside(outside) => outside.saved.as_ref(),
            _ => None,
        }
    }

    pub fn saved_mut(&mut self) -> Option<&mut Saved> {
        match self {
            Self::Change(change) => change.saved.as_mut(),
            Self::Outside(outside) => outside.saved.as_mut(),
            _ => None,
        }
    }
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, Encode, Decode)]
pub struct Author {
    #[n(0)]
    pub step: StepId,
    #[n(1)]
    pub process: Seq,
}

/// How to take back what one operation did to one name or inode.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, Encode, Decode)]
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
    /// Present when the change may destroy them.
    #[n(7)]
    pub xattrs: Option<Xattrs>,
    /// The target of a removed symlink.
    #[cbor(n(8), with = "minicbor::bytes")]
    pub link: Option<Vec<u8>>,
    #[n(9)]
    pub saved: Option<Saved>,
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
        }
    }

    pub fn blind(cause: Blind, path: RelPath) -> Self {
        Self::new(
            Op::Blind(cause),
            Author::default(),
            path,
            Class::Source,
            Meta::default(),
        )
    }

    /// Whether the inode lost its last name here, so that its number is free again.
    pub fn is_death(&self) -> bool {
        self.op == Op::Removed && !self.meta.has_other_names()
    }

    pub fn saves_whole_file(&self) -> bool {
        self.saved
            .as_ref()
            .is_some_and(|saved| saved.range.start == 0 && saved.range.end >= self.meta.size)
    }
}

impl From<Change> for Event {
    fn from(change: Change) -> Self {
        Self::Change(Box::new(change))
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, Encode, Decode)]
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

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, Encode, Decode)]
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
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Encode, Decode,
)]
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
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, Encode, Decode)]
pub struct Saved {
    #[n(0)]
    pub range: Range<u64>,
    #[n(1)]
    pub body: Body,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, Encode, Decode)]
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
        if let Self::Loose { id, .. } = self {
            Some(*id)
        } else {
            None
        }
    }
    pub fn pieces(&self) -> &[Piece] {
        if let Self::Packed(pieces) | Self::Loose { pieces, .. } = self {
            pieces
        } else {
            &[]
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, Encode, Decode)]
pub struct Extent {
    #[n(0)]
    pub offset: u64,
    #[serde(with = "serde_bytes")]
    #[cbor(n(1), with = "minicbor::bytes")]
    pub bytes: Vec<u8>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, Encode, Decode)]
pub struct Piece {
    #[n(0)]
    pub offset: u64,
    #[n(1)]
    pub len: u32,
    #[n(2)]
    pub blob: BlobId,
}

/// The BLAKE3 hash of a blob's bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, Encode, Decode)]
#[cbor(transparent)]
pub struct BlobId(#[cbor(with = "minicbor::bytes")] pub [u8; 32]);

impl BlobId {
    pub fn of(bytes: &[u8]) -> Self {
        Self(blake3::hash(bytes).into())
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, Encode, Decode)]
#[cbor(transparent)]
pub struct HeldId(pub u64);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, Encode, Decode)]
#[cbor(flat)]
pub enum Loss {
    #[n(0)]
    Expired,
    #[n(1)]
    Purged,
    #[n(2)]
    Damaged,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, Encode, Decode)]
pub struct Gap {
    #[n(0)]
    pub from: Timestamp,
    #[n(1)]
    pub to: Timestamp,
    #[n(2)]
    pub cause: GapCause,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, Encode, Decode)]
#[serde(rename_all = "lowercase")]
#[cbor(flat)]
pub enum GapCause {
    #[n(0)]
    Unmounted,
    #[n(1)]
    Crash,
    /// Records of this time failed their checksum.
    #[n(2)]
    Damage,
    /// Capture went on, but a process could write beneath the mount unnoticed.
    #[n(3)]
    Beneath,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, Encode, Decode)]
pub struct Step {
    #[n(0)]
    pub id: StepId,
    #[n(1)]
    pub actor: String,
    #[n(2)]
    pub command: String,
    #[n(3)]
    pub kind: StepKind,
    /// The prompt that an agent was working on.
    #[n(4)]
    pub prompt: Option<String>,
}

/// The actor of every process that belongs to no agent.
pub const USER: &str = "user";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, Encode, Decode)]
#[cbor(flat)]
pub enum StepKind {
    #[n(0)]
    Command,
    #[n(1)]
    Rewind,
    #[n(2)]
    Revert,
    #[n(3)]
    Undo {
        #[n(0)]
        of: StepId,
        #[n(1)]
        scope: RelPath,
    },
    #[n(4)]
    Redo {
        #[n(0)]
        of: StepId,
        #[n(1)]
        scope: RelPath,
    },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, Encode, Decode)]
pub struct Run {
    #[n(0)]
    pub mark: Mark,
    #[n(1)]
    pub actor: String,
    #[n(2)]
    pub guard: Option<Guard>,
}

/// Uncommitted work that an agent must leave alone.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, Encode, Decode)]
#[cbor(flat)]
pub enum Guard {
    /// Everything below these directories.
    #[n(0)]
    Tree(#[n(0)] Vec<RelPath>),
    /// These paths, and what is staged in these git indexes.
    #[n(1)]
    Files {
        #[n(0)]
        paths: Vec<RelPath>,
        #[n(1)]
        staged: Vec<Staged>,
    },
}

/// A path that is staged in the git index at `index`, with its object id, or none if as deleted.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, Encode, Decode)]
pub struct Staged {
    #[n(0)]
    pub index: RelPath,
    #[cbor(n(1), with = "minicbor::bytes")]
    pub name: Vec<u8>,
    #[cbor(n(2), with = "minicbor::bytes")]
    pub object: Option<Vec<u8>>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, Encode, Decode)]
pub struct Outside {
    #[n(0)]
    pub step: StepId,
    /// Relative to `/`.
    #[n(1)]
    pub path: RelPath,
    /// `None` if nothing was there.
    #[n(2)]
    pub meta: Option<Meta>,
    #[n(3)]
    pub xattrs: Xattrs,
    #[cbor(n(4), with = "minicbor::bytes")]
    pub link: Option<Vec<u8>>,
    #[n(5)]
    pub saved: Option<Saved>,
    /// For a directory, every name in it, saved or not.
    #[n(6)]
    pub names: Option<Vec<Vec<u8>>>,
}

impl Outside {
    /// A file that was too large to save, or unreadable. Only its attributes are here.
    pub fn lacks_bytes(&self) -> bool {
        self.meta
            .is_some_and(|meta| meta.is_file() && meta.size > 0)
            && self.saved.is_none()
    }
}

/// What holds for a ledger as a whole. A ledger starts with one, and a later one replaces it.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize, Encode, Decode)]
pub struct Base {
    /// The earliest instant that can be restored.
    #[n(0)]
    pub start: Instant,
    /// `keep` paths can be restored from here on, which may be earlier.
    #[n(1)]
    pub keep_start: Instant,
    /// Between the two instants of each pair, history has no others.
    #[n(2)]
    pub thinned: Vec<(Instant, Instant)>,
    /// Inodes that were adopted before the ledger's first entry.
    #[n(3)]
    pub adopted: Vec<Ino>,
    /// Numbers that dropped entries have used up.
    #[n(4)]
    pub last_seq: Seq,
    #[n(5)]
    pub last_step: StepId,
}
