//! The two checkouts of a merge, and the instants at which they were last in step.

use crate::error::Result;
use crate::fork::relocate::Relocation;
use crate::history::History;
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
    pub(super) fn their_top_at(&self, at: Instant) -> Result<RelPath> {
        (self.theirs.renames()).directory_origin(self.their_top, at.seq)
    }
}
