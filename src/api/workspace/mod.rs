//! The workspace that a use case works on, and how what a user types is read in it.

mod earlier;
mod handle;
mod paths;
mod pathspec;
mod project;
mod scope;

pub use handle::*;
pub(super) use paths::*;
pub use pathspec::*;
pub(super) use project::*;
pub use scope::*;
