//! What the daemon and a helper process say to each other.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Destination;
use super::scope::Patterns;
use super::snapshots::Snapshot;
use crate::store::{Instant, Seq};
use crate::sys::{RelPath, Timestamp};
use crate::wire::Answer;

#[derive(Debug, Serialize, Deserialize)]
pub enum ToHelper {
    Order(Box<Order>),
    /// Everything up to this time is in the index.
    Synced(Answer<Timestamp>),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum FromHelper {
    /// Index all that has happened.
    Sync,
    Done(Answer<HelperReply>),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Order {
    pub target: Destination,
    pub store: std::ffi::OsString,
    /// The tag that this store's snapshots have.
    pub history: String,
    /// The ids of those that were reported as whole.
    pub whole: Vec<String>,
    pub rules: Patterns,
    pub task: HelperTask,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum HelperTask {
    Save {
        parent: Option<Snapshot>,
    },
    /// Whether the target has this snapshot.
    Check {
        latest: Snapshot,
    },
    Expire {
        thin_after: Duration,
        history: Duration,
    },
    /// All snapshots of the workspace but the latest, and every byte that only they had.
    ForgetOlder {
        latest: Snapshot,
    },
    /// It answers `Has(false)` if that snapshot is gone.
    Drill {
        latest: Snapshot,
        at: Instant,
        /// A sample could miss the damage that an earlier drill has found.
        reads_all: bool,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub enum HelperReply {
    Saved(NewSnapshot),
    Has(bool),
    /// The ids of the snapshots that have not expired.
    Left(Vec<String>),
    /// What was restored, or how the snapshot is not as it should be.
    Drilled(Result<DrillResult, String>),
    Done,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct NewSnapshot {
    pub snapshot: Snapshot,
    /// The position in history that it has reached.
    pub seq: Seq,
    pub missing: Vec<(RelPath, String)>,
}

/// What a drill has compared with a backup.
#[derive(Debug, Default, Clone, Copy, Serialize, Deserialize)]
pub struct DrillResult {
    /// The paths whose type and size were compared.
    pub listed: u64,
    /// The files whose bytes were compared, and how many of those are versions in history.
    pub files: u64,
    pub versions: u64,
    pub bytes: u64,
}
