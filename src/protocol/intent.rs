//! The rewind in progress. Its goal is on disk before its first change, and whoever applies it
//! holds a lock, so a goal with a free lock is one that must be finished.

use std::fs::File;

use serde::{Deserialize, Serialize};

use crate::error::{Context, Result};
use crate::rewind::Goal;
use crate::store::layout::{remove_if_present, sync_dir};
use crate::store::{Instant, Layout, Reversal, StepId, StepKind, in_message};
use crate::sys::process::ProcessId;
use crate::wire;

const FILE: &str = "rewind";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Job {
    pub goal: Goal,
    pub command: String,
    pub kind: StepKind,
    /// The steps that a revert takes back.
    pub reverts: Vec<StepId>,
    /// Whether it also restores what changed without passing the mount.
    pub unseen: bool,
    /// What it takes back. That goes into history when it begins, and not into its intent.
    #[serde(with = "in_message")]
    pub reversal: Reversal,
}

#[derive(Debug)]
pub struct RestoreIntent {
    pub job: Job,
    pub step: StepId,
    pub applier: ProcessId,
    /// Whose rights it is applied with.
    pub user: (u32, u32),
    pub by_agent: bool,
    /// The instant that it was planned at. A store of format 1 does not have it.
    pub seen: Option<Instant>,
}

impl RestoreIntent {
    /// The process that applies it, and its step.
    pub fn rewinder(&self) -> (ProcessId, StepId) {
        (self.applier, self.step)
    }

    pub fn exists(layout: &Layout) -> bool {
        layout.file(FILE).exists()
    }

    pub fn load(layout: &Layout) -> Option<Self> {
        let file = File::open(layout.file(FILE)).ok()?;
        let (goal, command, kind, reverts, step, applier, user, by_agent) =
            wire::receive(&file).ok()?;
        let (seen, unseen) = wire::receive(&file).unwrap_or_default();
        let job = Job {
            goal,
            command,
            kind,
            reverts,
            unseen,
            reversal: Reversal::default(),
        };
        Some(Self {
            job,
            step,
            applier,
            user,
            by_agent,
            seen,
        })
    }

    /// The order of the fields is part of the store's format.
    pub fn save(&self, layout: &Layout) -> std::io::Result<()> {
        let (job, mut bytes) = (&self.job, Vec::new());
        let what = (&job.goal, &job.command, &job.kind, &job.reverts);
        let who = (self.step, self.applier, self.user, self.by_agent);
        wire::send(&mut bytes, &(what, who))?;
        wire::send(&mut bytes, &(self.seen, job.unseen))?;
        layout.publish(FILE, &bytes)
    }

    pub fn clear(layout: &Layout) -> Result<()> {
        remove_if_present(&layout.file(FILE))
            .and_then(|()| sync_dir(&layout.dir))
            .context("cannot write to the store")
    }
}

/// Waits until no other rewind is being applied.
pub fn lock(layout: &Layout) -> Result<File> {
    const DOING: &str = "cannot lock the store for a rewind";
    let file = layout.lock_file("rewind.lock").context(DOING)?;
    crate::wait::during("another rewind to end", || file.lock()).context(DOING)?;
    Ok(file)
}

/// Waits for a rewind that is being applied to end. Whoever holds the lock without a goal on disk is
/// not waited for long.
pub fn await_end(layout: &Layout) -> Option<File> {
    let file = layout.lock_file("rewind.lock").ok()?;
    let began = std::time::Instant::now();
    while file.try_lock().is_err()
        && (RestoreIntent::exists(layout) || began.elapsed().as_secs() < 5)
    {
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    Some(file)
}
