//! Capture: whose change it is, what it destroys, and its record. It needs no mount.
//!
//! Invariant: a change reaches the real files only after its record is in the journal, and the
//! path in a record is the path at the record's place in history.
//!
//! `Recorder` is the state of one workspace. `Capture` makes each change as check, save, change. It
//! finds names and descriptors through `Inodes`, which a mount provides, and without one `PathInodes`.

mod actors;
mod alter;
mod at_risk;
mod by_path;
mod caller;
mod capture;
mod coverage;
mod create;
mod draft;
mod guards;
mod inodes;
mod locator;
mod locks;
mod operation;
mod patch;
pub mod permit;
mod place;
mod protected_links;
mod remove;
mod rename;
mod restore_guard;
mod state;

pub use actors::{CallOutcome, Errand, TaskNews, ToolCall};
pub use at_risk::save_at_risk;
pub use by_path::{PathCapture, PathInodes};
pub use caller::{Caller, OWN_UMASK};
pub use capture::Capture;
pub use draft::DraftAction;
pub use inodes::{Handle, Inodes, KnownInode, Name, NameTable, generation, stamp};
pub use locator::Locator;
pub use locks::Locked;
pub use operation::{Operation, Subject};
pub use patch::{Edit, write_all};
pub use place::{Place, best_kept};
pub use restore_guard::OUTDATED;
pub use state::Recorder;
