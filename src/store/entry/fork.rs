//! What history says of forks: where each came from, and how much of it has been merged.

use minicbor::{Decode, Encode};
use serde::{Deserialize, Serialize};

use super::{Instant, StepId};
use crate::sys::{RelPath, Timestamp};

/// A random number, which is the same in the store of a fork and in that of its origin.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, Encode, Decode)]
#[cbor(transparent)]
pub struct ForkId(pub u64);

#[derive(Debug, Clone, PartialEq, Encode, Decode)]
#[cbor(flat)]
pub enum ForkEvent {
    /// In the origin's store: the directory `top`, as it was at `at`, has been forked.
    #[n(0)]
    Forked {
        #[n(0)]
        top: RelPath,
        #[n(1)]
        at: Instant,
        /// The fork, relative to `/`.
        #[n(2)]
        to: RelPath,
    },
    /// In the fork's store. Its first base is its tree at this entry.
    #[n(1)]
    Began(#[n(0)] ForkStart),
    /// In the fork's store: a merge takes the tree of this instant, which thinning therefore keeps.
    #[n(2)]
    Read,
    /// In the store that it was merged into.
    #[n(3)]
    Merged(#[n(0)] ForkMerge),
    /// In the origin's store: a fork with a mount of its own has been put aside, where `undo` finds it.
    #[n(4)]
    Removed {
        /// Relative to `/`, both.
        #[n(0)]
        from: RelPath,
        #[n(1)]
        kept: RelPath,
    },
    /// That has been undone.
    #[n(5)]
    Returned,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, Encode, Decode)]
pub struct ForkStart {
    #[n(0)]
    pub top: RelPath,
    /// Relative to `/`.
    #[n(1)]
    pub origin: RelPath,
    /// The instant of the origin, and what the user called it.
    #[n(2)]
    pub time: Timestamp,
    #[n(3)]
    pub when: String,
    #[n(4)]
    pub branch: Option<String>,
    /// The commit that the branch started at.
    #[n(5)]
    pub commit: Option<String>,
}

/// The changes of a fork between two instants of its own history have been brought into `into`.
#[derive(Debug, Clone, PartialEq, Encode, Decode)]
pub struct ForkMerge {
    #[n(0)]
    pub into: RelPath,
    /// Relative to `/`.
    #[n(1)]
    pub fork: RelPath,
    #[n(2)]
    pub from: Instant,
    #[n(3)]
    pub upto: Instant,
    /// `None` if it found nothing to do: the checkout had all of those changes, or kept its own.
    #[n(4)]
    pub step: Option<StepId>,
}
