//! Keeps the baseline: follows history into it, and turns what changed unseen into records.
//!
//! Invariant: an item is never replaced or dropped over a change that has no record. Such a change
//! is first found by a recheck, which moves the item's copy into history.

mod changed;
mod copy;
mod cut;
mod error;
mod flatten;
mod follow;
mod input;
mod pace;
mod pass;
mod recheck;
mod reuse;
mod share;
mod writer;

pub use error::BaselineError;
pub use writer::{BaselineState, BaselineWriter, CatchUp, Turn};
