//! What a rewind, undo, restore or revert is asked to do.

use crate::api::query::DiffPart;
use crate::api::report::{PathName, StepName, WorkName};
use crate::api::workspace::Breadth;
use crate::history::text::HunkId;
use crate::rewind::merge::OnConflict;
use crate::store::Seq;
use std::collections::BTreeSet;
use std::path::PathBuf;

#[derive(Debug, Default, Clone)]
pub struct RewindOptions {
    pub when: String,
    /// The default is the repository that holds the directory, or else the whole workspace.
    pub paths: Vec<PathBuf>,
    pub all: bool,
    pub keep_git: bool,
    pub preserve_times: bool,
    pub outside: bool,
    /// Also restore, from the baseline, what changed without passing the mount.
    pub unseen: bool,
    /// Refuse a path that was not there then, rather than remove it.
    pub must_have_existed: bool,
    /// What the log is to call the step.
    pub command: String,
}

#[derive(Debug, Default, Clone)]
pub struct UndoOptions {
    pub is_redo: bool,
    pub all: bool,
    pub outside: bool,
    /// What the log is to call the step.
    pub command: String,
}

#[derive(Debug, Default, Clone)]
pub struct RestoreOptions {
    pub paths: Vec<PathBuf>,
    /// Bring back the version of this instant, whether or not the path was deleted.
    pub from: Option<String>,
    /// What the log is to call the step.
    pub command: String,
}

#[derive(Debug, Clone)]
pub enum StepChoice {
    /// Steps, prompts and sessions.
    Named(Vec<WorkName>),
    /// Every step of an agent, or of `user`, that began after `since`.
    Actor { actor: String, since: String },
}

/// One file of a step. With hunks, only those.
#[derive(Debug, Clone)]
pub struct Pick {
    pub step: StepName,
    pub path: PathName,
    pub hunks: Option<BTreeSet<HunkId>>,
}

#[derive(Debug, Clone)]
pub struct RevertOptions {
    pub steps: StepChoice,
    /// Only what the steps did at or below these.
    pub paths: Vec<PathBuf>,
    /// Only these parts of the steps.
    pub picks: Option<Vec<Pick>>,
    /// Only this part of the steps' net change.
    pub part: Option<DiffPart>,
    /// How far history went when the steps were shown. Later ones stay, and one that has gone on is refused.
    pub seen: Option<Seq>,
    pub on_conflict: OnConflict,
    pub keep_git: bool,
    pub breadth: Breadth,
    /// What the log is to call the step.
    pub command: String,
    /// It takes back a revert, and so counts as an undo.
    pub(super) is_roll_back: bool,
}

impl RevertOptions {
    pub fn new(steps: StepChoice, command: String) -> Self {
        Self {
            steps,
            paths: Vec::new(),
            picks: None,
            part: None,
            seen: None,
            on_conflict: OnConflict::Stop,
            keep_git: false,
            breadth: Breadth::default(),
            command,
            is_roll_back: false,
        }
    }
}
