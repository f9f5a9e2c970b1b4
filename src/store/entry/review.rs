//! What has been decided about earlier work: that it was seen, or that it was taken back.

use minicbor::{Decode, Encode};

use super::{PromptId, Seq, StepId};
use crate::sys::RelPath;

#[derive(Debug, Clone, PartialEq, Encode, Decode)]
#[cbor(flat)]
pub enum Review {
    #[n(0)]
    Accepted {
        #[n(0)]
        prompts: Vec<PromptId>,
        /// How far history went when they were shown. What they do later is new again.
        #[n(1)]
        seen: Seq,
        /// If all was accepted, the directory that this was said of. Steps of no prompt are seen too.
        #[n(2)]
        all_in: Option<RelPath>,
    },
    #[n(1)]
    TakenBack(#[n(0)] Reversal),
}

/// Which changes a restore takes back.
#[derive(Debug, Default, Clone, PartialEq, Encode, Decode)]
pub struct Reversal {
    /// The restore's own step. A later record with the same one replaces this. `None` if there was
    /// nothing left to change.
    #[n(0)]
    pub by: Option<StepId>,
    /// The steps that a revert or an undo takes back. A rewind names none, and means all.
    #[n(1)]
    pub steps: Vec<StepId>,
    /// Only changes at or below these paths, each after its position.
    #[n(2)]
    pub paths: Vec<(RelPath, Seq)>,
    /// Changes at or below these stay.
    #[n(3)]
    pub except: Vec<RelPath>,
    /// Files of which some lines may stay.
    #[n(4)]
    pub partly: Vec<RelPath>,
    #[n(5)]
    pub keeps_git: bool,
    /// The prompts of other checkouts whose merged work it takes out of this one.
    #[n(6)]
    pub merged: Vec<PromptId>,
}

impl Reversal {
    /// All that some steps did at or below `paths`.
    pub fn of_steps(steps: Vec<StepId>, paths: impl IntoIterator<Item = RelPath>) -> Self {
        Self {
            steps,
            paths: paths.into_iter().map(|path| (path, Seq(0))).collect(),
            ..Self::default()
        }
    }
}
