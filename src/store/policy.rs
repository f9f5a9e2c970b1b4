//! What the settings tell a store: how much history to keep, and for how long.

use std::sync::Arc;
use std::time::Duration;

use super::days::DAY;
use crate::sys::RelPath;

/// This much of history never makes room, unless it is regenerable.
pub const PROTECTED: Duration = DAY;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Limits {
    pub quota: u64,
    /// The free space that saving must leave on the store's disk.
    pub floor: u64,
    pub regenerable_for: Duration,
    pub thin_after: Duration,
    pub retain_for: Duration,
    pub keep_for: Duration,
}

#[derive(Clone)]
pub struct Policy {
    pub limits: Limits,
    /// Sync before each change that destroys something.
    pub strict: bool,
    pub is_kept: SharedPathTest,
    /// `None` if there is no `skip` rule.
    pub is_skipped: Option<SharedPathTest>,
}

/// Whether a rule covers a path, given whether that is a directory.
pub type PathTest<'a> = &'a dyn Fn(&RelPath, bool) -> bool;
pub type SharedPathTest = Arc<dyn Fn(&RelPath, bool) -> bool + Send + Sync>;

/// How much may go to make room.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Eviction {
    /// The saved bytes of regenerable trees, which is quick.
    RegenerableBytes,
    /// Whatever it takes, short of the last day. The ledger is written again.
    OldHistory,
}
