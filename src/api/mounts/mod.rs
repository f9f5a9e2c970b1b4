//! The use cases that cover and uncover a directory.

mod edge;
mod forget;
mod mount;
mod recording;
mod service;
mod worktrees;

pub use crate::protocol::ProcessInside;
pub use edge::*;
pub use forget::*;
pub use mount::*;
pub use recording::*;
pub use service::*;
pub use worktrees::*;
