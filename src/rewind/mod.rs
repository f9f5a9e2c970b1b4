//! Puts paths back as they were: plan, apply, verify.
//!
//! A goal says what paths should be, never how to get there. Planning again is therefore both the
//! verification, which must find nothing left to do, and the way to finish after a crash.

mod apply;
mod ask_git;
mod builds;
pub mod calls;
pub mod cancelled;
pub mod choices;
pub mod commits;
mod executor;
pub mod export;
pub mod fate;
mod foreign;
mod goal;
pub mod logs;
pub mod merge;
mod newer;
pub mod outside;
mod plan;
mod planner;
mod recorded;
pub mod rejection;
mod restore;
pub mod revert;
pub mod review;
mod source;
mod spare;
mod stage;
#[cfg(test)]
mod tests;
pub mod undo;
mod writer;

pub use goal::{EarlierStore, Given, GivenBytes, Goal, Target, Times, Want};
pub use newer::{Newer, Outstanding};
pub use plan::{ActionKind, ForeignRestore, Plan, RestoreOutcome, Stash, Verb, Versions, Wanted};
pub use planner::Round;
pub use recorded::plan;
pub use restore::{Attempt, carry_out};
pub use spare::Doubts;
pub use writer::{Direct, WritableTree};
