//! Where a line came from.

use std::rc::Rc;

use crate::store::{Step, WorkId};
use crate::sys::Timestamp;

#[derive(Debug)]
pub struct Credit {
    pub step: Step,
    pub time: Timestamp,
    /// The checkout in whose history the step is. 0 is the file's own.
    pub checkout: usize,
}

impl Credit {
    /// What counts as one piece of work.
    pub fn work(&self) -> WorkId {
        (self.step.prompt_id()).map_or(WorkId::Step(self.step.id), WorkId::Prompt)
    }
}

#[derive(Debug, Default, Clone)]
pub enum Origin {
    /// It is older than history.
    #[default]
    Old,
    /// It came unseen, or in versions that history has lost.
    Unknown,
    Written(Rc<Credit>),
}

impl Origin {
    pub fn credit(&self) -> Option<&Rc<Credit>> {
        match self {
            Self::Written(credit) => Some(credit),
            _ => None,
        }
    }

    /// By both the clock and the order of steps, either of which can mislead.
    pub fn is_after(&self, other: &Self) -> bool {
        self.credit()
            .zip(other.credit())
            .is_some_and(|(own, other)| {
                own.checkout == other.checkout
                    && own.time > other.time
                    && own.step.id > other.step.id
            })
    }

    /// A line that was joined from several has the origin of the newest.
    pub fn join(&mut self, other: Self) {
        let rank = |origin: &Self| match origin {
            Self::Old => (0, None),
            Self::Written(credit) => (1, Some(credit.time)),
            Self::Unknown => (2, None),
        };
        if rank(&other) > rank(self) {
            *self = other;
        }
    }
}
