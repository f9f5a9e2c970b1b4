//! What history is made of. These types are the store format, and `codec` says how they may grow.

mod change;
mod conversation;
mod fork;
mod id;
mod review;
mod step;
mod unknown;

use std::ops::Range;

use minicbor::{Decode, Encode};
use serde::{Deserialize, Serialize};

use crate::sys::{Ino, RelPath, Timestamp};

pub use change::{
    Author, Blind, BlobId, Body, Change, Class, Exemption, Extent, HeldId, Loss, Op, Piece, Saved,
    uncovered,
};
pub use conversation::{Conversation, Turn};
pub use fork::{ForkEvent, ForkId, ForkMerge, ForkStart};
pub use id::{PromptId, SessionId, StepId, WorkId};
pub use review::{Reversal, Review};
pub use step::{
    Cause, Caused, ExpiredStep, Guard, InSession, Outside, Run, Staged, Step, StepKind, UNKNOWN,
    USER, Uncovered, UncoveredBy,
};
pub use unknown::AnyEvent;

/// Takes the entries of the new generation, in order.
pub type Sink<'a> = &'a mut dyn FnMut(Entry) -> crate::error::Result<()>;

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
    /// This many numbers stay free before each `Recheck`.
    pub const ROOM: u64 = 100_000_000;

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

#[derive(Debug, Clone, PartialEq, Encode, Decode)]
pub struct Entry {
    #[n(0)]
    pub seq: Seq,
    #[n(1)]
    pub time: Timestamp,
    #[cbor(n(2), with = "unknown")]
    pub event: Event,
}

impl Entry {
    pub fn change(&self) -> Option<&Change> {
        self.event.change()
    }

    pub fn is_regenerable(&self) -> bool {
        self.change().is_some_and(|it| it.class.is_regenerable())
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

#[derive(Debug, Clone, PartialEq, Encode, Decode)]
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
        /// With `scope = "repository"`, the one that it was set in.
        #[n(1)]
        repository: Option<RelPath>,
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
    /// From here on, what `key` stands for belongs to this session: a conversation, a run or a process.
    #[n(15)]
    Session {
        #[n(0)]
        id: SessionId,
        #[n(1)]
        key: String,
    },
    /// The user gave an agent a prompt.
    #[n(16)]
    Prompt {
        #[n(0)]
        id: PromptId,
        #[n(1)]
        session: SessionId,
        #[n(2)]
        text: String,
    },
    /// These paths may have changed unseen, and are to be compared with the baseline as they are at
    /// this position. That is done later, and what it finds goes into the free numbers just before.
    #[n(17)]
    Recheck {
        #[n(0)]
        paths: Vec<RelPath>,
        #[n(1)]
        gap: Option<Gap>,
    },
    #[n(18)]
    Uncovered(#[n(0)] Uncovered),
    #[n(19)]
    Review(#[n(0)] Box<Review>),
    #[n(20)]
    Conversation(#[n(0)] Box<Conversation>),
    /// From here on, this work belongs to that prompt.
    #[n(21)]
    Origin {
        #[n(0)]
        of: Caused,
        #[n(1)]
        cause: Cause,
    },
    #[n(22)]
    Fork(#[n(0)] ForkId, #[n(1)] Box<ForkEvent>),
    /// A kind from a later release, as it was stored. It is kept, and otherwise ignored.
    #[n(255)]
    Unknown(#[n(0)] Vec<u8>),
}

impl Event {
    /// The numbers of the kinds that this release knows are below this.
    pub(super) const KINDS: u32 = 23;

    /// How many numbers stay free before it.
    pub(super) fn room(&self) -> usize {
        if matches!(self, Self::Recheck { .. }) {
            Seq::ROOM as usize
        } else {
            0
        }
    }
    /// The step that this event is a part of.
    pub fn step(&self) -> Option<StepId> {
        match self {
            // Only to join an inode's records up.
            Self::Change(change) if change.op == Op::Attr && change.by == Author::default() => None,
            Self::Change(change) if !matches!(change.op, Op::Blind(_) | Op::Lifted) => {
                Some(change.by.step)
            }
            Self::Refused { by, .. } => Some(by.step),
            Self::Outside(outside) => Some(outside.step),
            Self::Irreversible { step, .. } => Some(*step),
            // A program that only churns in skipped paths makes no step.
            Self::Uncovered(mark) => mark.is_agents.then_some(mark.step),
            _ => None,
        }
    }

    pub fn change(&self) -> Option<&Change> {
        match self {
            Self::Change(change) => Some(change),
            _ => None,
        }
    }

    pub fn body(&self) -> Option<&Body> {
        self.saved().map(|saved| &saved.body)
    }

    /// The blobs that it saved.
    pub fn pieces(&self) -> &[Piece] {
        self.body().map_or(&[], Body::pieces)
    }

    pub fn saved(&self) -> Option<&Saved> {
        match self {
            Self::Change(change) => change.saved.as_ref(),
            Self::Outside(outside) => outside.saved.as_ref(),
            _ => None,
        }
    }

    /// Lets go of the bytes that it saved.
    pub fn lose_bytes(&mut self, loss: Loss) {
        if let Self::Change(change) = self {
            change.stored = 0;
        }
        if let Some(saved) = self.saved_mut() {
            saved.body = Body::Lost(loss);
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

impl From<Change> for Event {
    fn from(change: Change) -> Self {
        Self::Change(Box::new(change))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Encode, Decode)]
pub struct Gap {
    #[n(0)]
    pub from: Timestamp,
    #[n(1)]
    pub to: Timestamp,
    #[n(2)]
    pub cause: GapCause,
}

impl Gap {
    pub fn new(times: Range<Timestamp>, cause: GapCause) -> Self {
        let (from, to) = (times.start, times.end);
        Self { from, to, cause }
    }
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
    /// Capture went on, but the store could not take some changes to a home, which passed unsaved.
    #[n(4)]
    Full,
}

impl GapCause {
    /// For the time after an `Event::Closed`.
    pub fn of_closing(crashed: bool) -> Self {
        match crashed {
            true => Self::Crash,
            false => Self::Unmounted,
        }
    }

    /// Whether most changes of that time have their records.
    pub fn is_partial(self) -> bool {
        matches!(self, Self::Beneath | Self::Full)
    }
}

/// What holds for a ledger as a whole. A ledger starts with one, and a later one replaces it.
#[derive(Debug, Default, Clone, PartialEq, Encode, Decode)]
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
    /// The days in use up to when the ledger was written, those of dropped entries too.
    #[cbor(n(6), default)]
    pub days: Vec<super::days::DayInUse>,
    /// Steps that have lost changes to the start. They tell of work of which only the later part is left.
    #[cbor(n(7), default)]
    pub expired: Vec<ExpiredStep>,
}

impl Base {
    pub fn starting_at(seq: Seq, time: Timestamp) -> Self {
        let start = Instant { seq, time };
        Self {
            start,
            keep_start: start,
            ..Self::default()
        }
    }
}
