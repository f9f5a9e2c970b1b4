//! Every use case, once. A function takes a workspace and options, and returns a report or an error.
//!
//! Invariant: nothing here prints or asks. A report is what `--json` prints; its fields that are
//! skipped there are for the other renderers.

mod agents;
mod blame;
mod copies;
mod forks;
mod init;
mod mounts;
mod query;
mod report;
mod restore;
mod upkeep;
mod workspace;

pub use agents::*;
pub use blame::*;
pub use copies::*;
pub use forks::*;
pub use init::*;
pub use mounts::*;
pub use query::*;
pub use report::*;
pub use restore::*;
pub use upkeep::*;
pub use workspace::*;

pub use crate::agent::{Product, Tool};
pub use crate::changes::Counts;
pub use crate::changes::patch::{Omission, Rendered};
pub use crate::history::text::{Hunk, HunkId, WhiteSpace};
pub use crate::host::MountOptions;
pub use crate::policy::Action;
pub use crate::policy::units::show_size;
pub use crate::rewind::choices::{Choices, ConflictId, Settlement};
pub use crate::rewind::merge::{ConflictChoice, OnConflict};
pub use crate::store::Seq;
pub use crate::store::baseline::Omitted;
