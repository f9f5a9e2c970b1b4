//! The two checkouts of a merge, and the instants at which they were last in step.

use crate::error::Result;
use crate::fork::relocate::Relocation;
use crate::history::History;
use crate::policy::{Action, Rules};
use crate::store::Instant;
use crate::sys::RelPath;

/// The fork as it was at `theirs` was in the checkout at `ours`.
#[derive(Debug, Clone, Copy)]
pub struct Base {
    pub theirs: Instant,
    pub ours: Instant,
}

pub struct Sides<'a> {
    /// The checkout that is merged into, and its present top.
    pub ours: &'a History,
    pub top: &'a RelPath,
    /// Those by which the plan will leave paths of the checkout alone.
    pub skip_rules: &'a [Rules],
    pub theirs: &'a History,
    pub their_top: &'a RelPath,
    /// Oldest first. There is at least one.
    pub bases: &'a [Base],
    /// The checkout is the one that the fork was made of, so its history has the first base too.
    pub is_origin: bool,
    /// How far the fork is taken.
    pub upto: Instant,
    /// From where programs find the fork to where they find the checkout.
    pub relocation: Relocation,
}

impl Sides<'_> {
    pub(super) fn skips(&self, live: &RelPath, is_dir: bool) -> bool {
        let mut sets = self.skip_rules.iter();
        sets.any(|rules| rules.find(Action::Skip, live, is_dir).is_some())
    }

    /// The fork's top at the last base, and at `upto`.
    pub(super) fn their_tops(&self) -> [RelPath; 2] {
        let base = self.bases.last().map_or(self.upto, |base| base.theirs);
        [base, self.upto].map(|at| self.their_top_at(at).unwrap_or(self.their_top.clone()))
    }

    pub(super) fn their_top_at(&self, at: Instant) -> Result<RelPath> {
        (self.theirs.renames()).directory_origin(self.their_top, at.seq)
    }
}
