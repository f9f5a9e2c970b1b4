//! What history is made of. These types are the store format: they are written with
//! `postcard`, so variants may only be added at the end, and fields not at all.

use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::sys::process::Mark;
use crate::sys::xattr::Xattrs;
use crate::sys::{Ino, Meta, RelPath, Timestamp};

/// A position in history. Order comes from here, never from the clock.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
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
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Instant {
    pub seq: Seq,
    pub time: Timestamp,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct StepId(pub u64);

impl StepId {
    pub fn parse(text: &str) -> Option<Self> {
        let digits = text.strip_prefix('s').filter(|digits| digits.bytes().all(|byte| byte.is_ascii_digit()))?;
        digits.parse().ok().map(Self)
    }
}

impl fmt::Display for StepId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("s{}", self.0))
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub seq: Seq,
    pub time: Timestamp,
    pub event: Event,
}

impl Entry {
    pub fn change(&self) -> Option<&Change> {
        if let Event::Change(change) = &self.event { Some(change) } else { None }
    }

    pub fn instant(&self) -> Instant {
        Instant { seq: self.seq, time: self.time }
    }

    pub fn just_before(&self) -> Instant {
        Instant { seq: self.seq.previous(), time: self.time.plus(-1) }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Event {
    Change(Box<Change>),
    /// Describes a step. A later description of the same step replaces it.
    Step(Step),
    /// Changes point at the entry that describes their process.
    Process {
        pid: u32,
        command: String,
    },
    Checkpoint {
        name: String,
    },
    /// Capture began.
    Opened,
    /// Capture ended. Whatever changed after `at` was not seen.
    Closed {
        at: Timestamp,
        crashed: bool,
    },
    /// A blind time that is over.
    Gap(Gap),
    /// From `since` on, processes were inside the bare directory. A `Gap` follows when they have left.
    Exposed {
        since: Timestamp,
    },
    /// The wall clock was set back. Since the entry before, it may have shown any time from `to` on.
    ClockStep {
        to: Timestamp,
    },
    /// The `skip` rules in force from here on.
    Skips {
        patterns: Vec<String>,
    },
    /// An agent was started with `overlayctl run`.
    Run(Run),
    /// A guard refused a change.
    Refused {
        by: Author,
        path: RelPath,
        action: String,
        rule: String,
    },
    /// A path outside the mount, as it was before a tool call.
    Outside(Box<Outside>),
    /// A step did something that no file backup can take back.
    Irreversible {
        step: StepId,
        what: String,
    },
    /// A tool call that saved paths outside the mount is over. Later changes there are not its own.
    CallEnded {
        step: StepId,
    },
}

impl Event {
    /// The step that this event is a part of.
    pub fn step(&self) -> Option<StepId> {
        match self {
            Self::Change(change) if !matches!(change.op, Op::Blind(_) | Op::Lifted) => Some(change.by.step),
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

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Author {
    pub step: StepId,
    pub process: Seq,
}

/// How to take back what one operation did to one name or inode.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Change {
    pub op: Op,
    pub by: Author,
    /// The path at the time of the change.
    pub path: RelPath,
    pub class: Class,
    /// The inode before the change, or for `Born`, just after.
    pub meta: Meta,
    /// The inode's ctime afterwards. If its next record starts from another, it changed unseen.
    pub ctime_after: Timestamp,
    /// The mtime of the directory before a name in it changed.
    pub dir_mtime: Option<i128>,
    /// Present when the change may destroy them.
    pub xattrs: Option<Xattrs>,
    /// The target of a removed symlink.
    pub link: Option<Vec<u8>>,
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
        Self::new(Op::Blind(cause), Author::default(), path, Class::Source, Meta::default())
    }

    /// Whether the inode lost its last name here, so that its number is free again.
    pub fn is_death(&self) -> bool {
        self.op == Op::Removed && !self.meta.has_other_names()
    }

    pub fn saves_whole_file(&self) -> bool {
        self.saved.as_ref().is_some_and(|saved| saved.range.start == 0 && saved.range.end >= self.meta.size)
    }
}

impl From<Change> for Event {
    fn from(change: Change) -> Self {
        Self::Change(Box::new(change))
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Op {
    /// A new inode appeared under this name. A directory may appear with its contents.
    Born,
    /// An existing inode got this name. `adopted` is as for `MovedIn`.
    Linked {
        adopted: bool,
    },
    Removed,
    /// The matching `MovedIn` is `arrives` entries later.
    MovedOut {
        to: RelPath,
        arrives: u8,
    },
    /// `adopted` marks an inode that came from a better-kept place, and is still kept that well.
    MovedIn {
        from: RelPath,
        adopted: bool,
    },
    /// Contents or size changed.
    Data,
    /// Anything else about the inode changed.
    Attr,
    /// The daemon gave itself permission to open the file. Recovery puts the mode back.
    Lifted,
    /// The path changed in a way that history does not have.
    Blind(Blind),
}

impl Op {
    /// Whether the name was free just before.
    pub fn is_arrival(&self) -> bool {
        matches!(self, Self::Born | Self::Linked { .. } | Self::MovedIn { .. })
    }

    /// Whether the name was free just after.
    pub fn is_departure(&self) -> bool {
        matches!(self, Self::Removed | Self::MovedOut { .. })
    }

    pub fn changes_name(&self) -> bool {
        self.is_arrival() || self.is_departure()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Blind {
    /// A process beneath the mount changed it.
    Beneath,
    /// Its records, and those of all below it, have expired.
    Expired,
}

/// How long history is kept, shortest first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Class {
    /// Part of a tree that tools can make again. That tree's path has `depth` names.
    Regenerable {
        depth: u32,
    },
    Source,
    Keep,
}

impl Class {
    pub fn is_regenerable(self) -> bool {
        self < Self::Source
    }
}

/// The bytes that a file had in `range`. What the body does not cover was a hole.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Saved {
    pub range: Range<u64>,
    pub body: Body,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Body {
    /// In the journal record itself.
    Inline(Vec<Extent>),
    /// In a file under `held/`, at their own offsets. A copy not yet synced has a checksum.
    Held {
        id: HeldId,
        checksum: Option<u32>,
    },
    /// In packs.
    Packed(Vec<Piece>),
    /// Still under `held/`, because there was no room to pack them.
    Loose {
        id: HeldId,
        pieces: Vec<Piece>,
    },
    Lost(Loss),
}

impl Body {
    pub fn loose_file(&self) -> Option<HeldId> {
        if let Self::Loose { id, .. } = self { Some(*id) } else { None }
    }
    pub fn pieces(&self) -> &[Piece] {
        if let Self::Packed(pieces) | Self::Loose { pieces, .. } = self { pieces } else { &[] }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Extent {
    pub offset: u64,
    #[serde(with = "serde_bytes")]
    pub bytes: Vec<u8>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Piece {
    pub offset: u64,
    pub len: u32,
    pub blob: BlobId,
}

/// The BLAKE3 hash of a blob's bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct BlobId(pub [u8; 32]);

impl BlobId {
    pub fn of(bytes: &[u8]) -> Self {
        Self(blake3::hash(bytes).into())
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct HeldId(pub u64);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Loss {
    Expired,
    Purged,
    Damaged,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gap {
    pub from: Timestamp,
    pub to: Timestamp,
    pub cause: GapCause,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum GapCause {
    Unmounted,
    Crash,
    /// Records of this time failed their checksum.
    Damage,
    /// Capture went on, but a process could write beneath the mount unnoticed.
    Beneath,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Step {
    pub id: StepId,
    pub actor: String,
    pub command: String,
    pub kind: StepKind,
    /// The prompt that an agent was working on.
    pub prompt: Option<String>,
}

/// The actor of every process that belongs to no agent.
pub const USER: &str = "user";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum StepKind {
    Command,
    Rewind,
    Revert,
    Undo { of: StepId, scope: RelPath },
    Redo { of: StepId, scope: RelPath },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Run {
    pub mark: Mark,
    pub actor: String,
    pub guard: Option<Guard>,
}

/// Uncommitted work that an agent must leave alone.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Guard {
    /// Everything below these directories.
    Tree(Vec<RelPath>),
    /// These paths, and what is staged in these git indexes.
    Files { paths: Vec<RelPath>, staged: Vec<Staged> },
}

/// A path that is staged in the git index at `index`, with its object id, or none if as deleted.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Staged {
    pub index: RelPath,
    pub name: Vec<u8>,
    pub object: Option<Vec<u8>>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Outside {
    pub step: StepId,
    /// Relative to `/`.
    pub path: RelPath,
    /// `None` if nothing was there.
    pub meta: Option<Meta>,
    pub xattrs: Xattrs,
    pub link: Option<Vec<u8>>,
    pub saved: Option<Saved>,
    /// For a directory, every name in it, saved or not.
    pub names: Option<Vec<Vec<u8>>>,
}

impl Outside {
    /// A file that was too large to save, or unreadable. Only its attributes are here.
    pub fn lacks_bytes(&self) -> bool {
        self.meta.is_some_and(|meta| meta.is_file() && meta.size > 0) && self.saved.is_none()
    }
}

/// What holds for a ledger as a whole. A ledger starts with one, and a later one replaces it.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
pub struct Base {
    /// The earliest instant that can be restored.
    pub start: Instant,
    /// `keep` paths can be restored from here on, which may be earlier.
    pub keep_start: Instant,
    /// Between the two instants of each pair, history has no others.
    pub thinned: Vec<(Instant, Instant)>,
    /// Inodes that were adopted before the ledger's first entry.
    pub adopted: Vec<Ino>,
    /// Numbers that dropped entries have used up.
    pub last_seq: Seq,
    pub last_step: StepId,
}
