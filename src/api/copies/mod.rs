//! The use cases that put the tree somewhere else: exports, bisecting and backups.

mod backup;
mod bisect;
mod export;

pub use backup::*;
pub use bisect::*;
pub use export::*;
