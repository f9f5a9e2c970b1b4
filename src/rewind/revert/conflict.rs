//! Later work that is in the way of a revert.

use crate::rewind::choices::{Choices, Settlement};
use crate::rewind::merge::{ConflictChoice, Overlap};
use crate::store::{Step, StepId};
use crate::sys::RelPath;
use crate::tree::Doubt;

#[derive(Debug, Clone)]
pub struct Conflict {
    pub path: RelPath,
    /// `path` is then relative to `/`.
    pub is_outside: bool,
    pub step: StepId,
    pub reason: String,
    pub choice: ConflictChoice,
    pub overlaps: Vec<Overlap>,
    /// The steps that are in the way.
    pub later: Vec<Step>,
}

impl Conflict {
    pub fn of_doubt(path: RelPath, step: StepId, doubt: &Doubt) -> Self {
        let choice = match doubt {
            Doubt::Changing => ConflictChoice::Retry,
            _ => ConflictChoice::Nothing,
        };
        Self::new(path, step, doubt.to_string(), choice)
    }

    pub fn new(path: RelPath, step: StepId, reason: String, choice: ConflictChoice) -> Self {
        Self {
            path,
            is_outside: false,
            step,
            reason,
            choice,
            overlaps: Vec::new(),
            later: Vec::new(),
        }
    }

    pub fn settlement(&self, choices: &Choices) -> Settlement {
        choices.settlement(&self.path, self.choice, &self.overlaps)
    }
}
