//! The rewind in progress. Its goal is on disk before its first change, and whoever applies it
//! holds a lock, so a goal with a free lock is one that must be finished.

use std::fs::File;

use serde::{Deserialize, Serialize};

use super::protocol;
use crate::error::{Context, Result};
use crate::rewind::Goal;
use crate::store::layout::{remove_if_present, sync_dir};
use crate::store::{Layout, StepId, StepKind};
use crate::sys::process::ProcessId;

const FILE: &str = "rewind";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Job {
    pub goal: Goal,
    pub command: String,
    pub kind: StepKind,
    /// The steps that a revert takes back.
    pub reverts: Vec<StepId>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Pending {
    pub job: Job,
    pub step: StepId,
    pub applier: ProcessId,
    /// Whose rights it is applied with.
    pub user: (u32, u32),
    pub by_agent: bool,
}

impl Pending {
    pub fn exists(layout: &Layout) -> bool {
        layout.file(FILE).exists()
    }

    pub fn load(layout: &Layout) -> Option<Self> {
        protocol::receive(File::open(layout.file(FILE)).ok()?).ok()
    }

    pub fn save(&self, layout: &Layout) -> std::io::Result<()> {
        let mut bytes = Vec::new();
        protocol::send(&mut bytes, self).and_then(|()| layout.publish(FILE, &bytes))
    }

    pub fn clear(layout: &Layout) -> Result<()> {
        remove_if_present(&layout.file(FILE)).and_then(|()| sync_dir(&layout.dir)).context("cannot write to the store")
    }
}

/// Waits until no other rewind is being applied.
pub fn lock(layout: &Layout) -> Result<File> {
    layout
        .lock_file("rewind.lock")
        .and_then(|file| file.lock().map(|()| file))
        .context("cannot lock the store for a rewind")
}
