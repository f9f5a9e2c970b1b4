//! What changed between two trees. Every list, count, colour and summary is a view of this.
//!
//! `changes` compares two trees. A step's changes are those of the paths that it reached, each
//! between the trees just before and after it, and a prompt's are the net of its steps'.
//! Invariant: a list of changes is whole. Only `sample` stops early, and nothing counts its answer.

pub mod blame;
mod change;
mod counts;
mod net;
pub mod patch;
mod recorded;
mod renames;
mod search;
pub mod summary;
mod walk;

pub use change::{Difference, PathChange};
pub use counts::{Counts, LARGE_DELETION, Told, is_large_deletion, leaves, told};
pub use net::net;
pub use recorded::{
    between, between_with_links, by_every_name, of_reach, of_step, of_steps, sample, since,
};
pub use search::Search;
