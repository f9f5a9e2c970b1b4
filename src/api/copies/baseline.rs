//! The baseline's state.

use serde::Serialize;

use crate::api::report::PathName;
use crate::baseline::BaselineState;
use crate::store::baseline::Omitted;

#[derive(Debug, Serialize)]
pub struct LeftOutReport {
    pub path: PathName,
    pub bytes: u64,
    pub reason: Omitted,
}

#[derive(Debug, Serialize)]
pub struct BaselineReport {
    pub enabled: bool,
    /// It has every file that it has room for, as it is now.
    pub complete: bool,
    pub files: u64,
    pub bytes: u64,
    pub files_left_out: u64,
    pub bytes_left_out: u64,
    /// The largest of those.
    pub left_out: Vec<LeftOutReport>,
}

impl From<&BaselineState> for BaselineReport {
    fn from(state: &BaselineState) -> Self {
        let left_out = state
            .largest_left_out
            .iter()
            .map(|(path, bytes, reason)| LeftOutReport {
                path: path.into(),
                bytes: *bytes,
                reason: *reason,
            });
        Self {
            enabled: state.is_on,
            complete: state.is_complete,
            files: state.copied.0,
            bytes: state.copied.1,
            files_left_out: state.left_out.0,
            bytes_left_out: state.left_out.1,
            left_out: left_out.collect(),
        }
    }
}
