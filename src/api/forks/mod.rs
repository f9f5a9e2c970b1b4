//! The use cases of forks: making, listing, comparing, merging and removing them.

mod conversation;
mod find;
mod for_agent;
mod list;
mod make;
mod merge;
mod pending;
mod remove;

pub use for_agent::*;
pub use list::*;
pub use make::*;
pub use merge::*;
pub use pending::finish_abandoned_fork;
pub use remove::*;
