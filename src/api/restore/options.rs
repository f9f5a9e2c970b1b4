//! What a rewind, undo, restore or revert is asked to do.

use crate::api::query::DiffPart;
use crate::api::report::{PathName, StepName, WorkName};
use crate::api::workspace::Breadth;
use crate::history::text::HunkId;
use crate::rewind::choices::{Choices, Chosen};
use crate::rewind::merge::OnConflict;
use crate::store::Seq;
use std::collections::BTreeSet;
use std::path::PathBuf;

#[derive(Debug, Default, Clone, clap::Args)]
pub struct RewindOptions {
    /// The instant to go back to
    pub when: String,
    /// Only these. Globs and ':!PATH' work [default: the repository that holds the current directory, or else the whole workspace]
    #[arg(value_name = "PATH")]
    pub paths: Vec<PathBuf>,
    /// Cover the whole workspace, even from inside one of its repositories
    #[arg(long, conflicts_with = "paths")]
    pub all: bool,
    /// Leave .git alone, so that commits and the index stay
    #[arg(long)]
    pub keep_git: bool,
    /// Give every restored path its old mtime. A build may then keep stale outputs
    #[arg(long)]
    pub preserve_times: bool,
    /// Also restore what changed without passing the mount, as while nothing was mounted
    #[arg(long)]
    pub unseen: bool,
    /// Also put back what agents have changed since then outside the mount, or the repository
    #[arg(long, conflicts_with = "paths")]
    pub outside: bool,
    /// Refuse a path that was not there then, rather than remove it.
    #[arg(skip)]
    pub must_have_existed: bool,
    /// What the log is to call the step.
    #[arg(skip)]
    pub command: String,
}

#[derive(Debug, Default, Clone, clap::Args)]
pub struct UndoOptions {
    /// Cover the whole workspace, even from inside one of its repositories
    #[arg(long)]
    pub all: bool,
    /// Also put back what the step changed outside the mount, or the repository
    #[arg(long)]
    pub outside: bool,
    #[arg(skip)]
    pub is_redo: bool,
    /// What the log is to call the step.
    #[arg(skip)]
    pub command: String,
}

#[derive(Debug, Default, Clone, clap::Args)]
pub struct RestoreOptions {
    /// Files, directories or globs
    #[arg(required = true, value_name = "PATH")]
    pub paths: Vec<PathBuf>,
    /// Bring back the version of this instant, also of a file that still exists
    #[arg(long, value_name = "WHEN")]
    pub from: Option<String>,
    /// What the log is to call the step.
    #[arg(skip)]
    pub command: String,
}

#[derive(Debug, Clone)]
pub enum StepChoice {
    /// Steps, prompts and sessions.
    Named(Vec<WorkName>),
    /// Every step of an agent, or of `user`, that began after `since`.
    Actor { actor: String, since: String },
}

impl StepChoice {
    pub(super) fn names(&self) -> &[WorkName] {
        match self {
            Self::Named(names) => names,
            Self::Actor { .. } => &[],
        }
    }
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
    /// In place of that, for single conflicts.
    pub chosen: Chosen,
    pub keep_git: bool,
    pub breadth: Breadth,
    /// What the log is to call the step.
    pub command: String,
    /// Files that stay as they are, whatever the steps did to them, inside the mount or outside.
    pub(super) spared: Vec<PathBuf>,
    /// It takes back a revert, and so counts as an undo.
    pub(super) is_roll_back: bool,
    /// Where history was at an earlier try, which a busy file has spoilt.
    pub(super) busy_since: Option<Seq>,
}

impl RevertOptions {
    pub(super) fn choices(&self) -> Choices {
        Choices {
            usual: self.on_conflict,
            chosen: self.chosen.clone(),
        }
    }

    pub fn new(steps: StepChoice, command: String) -> Self {
        Self {
            steps,
            paths: Vec::new(),
            picks: None,
            part: None,
            seen: None,
            on_conflict: OnConflict::Stop,
            chosen: Chosen::new(),
            keep_git: false,
            breadth: Breadth::default(),
            command,
            spared: Vec::new(),
            is_roll_back: false,
            busy_since: None,
        }
    }
}
