//! The use cases that put things back. Each is prepared, previewed, committed and reported.

mod by_name;
mod commit;
mod conflicts;
mod continuation;
mod earlier;
mod git_part;
mod merge;
mod merged_work;
mod options;
mod outside;
mod planned;
mod prepared;
mod report;
mod retry;
mod reversal;
mod revert;
mod rewind;
mod shown;
mod uncovered;
mod undelete;

pub use by_name::*;
pub use commit::*;
pub use conflicts::*;
pub use continuation::*;
pub(super) use merge::*;
pub use options::*;
pub(super) use outside::*;
pub use planned::*;
pub use prepared::*;
pub use report::*;
pub use retry::*;
pub use revert::*;
pub use rewind::*;
pub use shown::*;
