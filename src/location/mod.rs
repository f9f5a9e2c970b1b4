//! Finds a workspace and its store, mounted or not, moved or deleted.

mod place;
pub mod state;
mod worktrees;

pub use place::*;
pub use state::state_dir;
pub use worktrees::{Joining, MOST_REPOSITORIES, shared_git_of};
