//! Forks: an instant as a checkout of its own, and the way back for what is done there.
//!
//! A fork is listed, then copied into a hidden draft, then cut loose from the old directory, and only
//! then given its name. Invariant: it shares no inode with its origin, and nothing leads back there.

mod copy;
mod detach;
mod draft;
mod listing;
pub mod merge;
mod moment;
mod nested;
pub mod put_aside;
mod relocate;
mod room;
pub mod worktree;

pub use copy::copy;
pub use detach::detach_worktrees;
pub use draft::Draft;
pub use listing::Listing;
pub use moment::Moment;
pub use nested::repoint_repositories;
pub use relocate::Relocation;
pub use room::check_room;
