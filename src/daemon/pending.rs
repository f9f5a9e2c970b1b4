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

/// Waits for a rewind that is being applied to end, but not long for one that only waits at its prompt.
pub fn await_end(layout: &Layout) -> Option<File> {
    let (file, began) = (layout.lock_file("rewind.lock").ok()?, std::time::Instant::now());
    while file.try_lock().is_err() && (Pending::exists(layout) || began.elapsed().as_secs() < 5) {
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    Some(file)
}
