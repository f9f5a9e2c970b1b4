//! The use cases that put the tree somewhere else: exports, bisecting and backups.

mod backup;
mod baseline;
mod bisect;
mod export;
mod recover;

pub use backup::*;
pub use baseline::*;
pub use bisect::*;
pub use export::*;
pub use recover::*;
