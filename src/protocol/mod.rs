//! What commands, the worker and the supervisor say to each other, and leave for each other in the store.
//!
//! Only `handshake` passes between builds. Requests and replies may change freely.

mod config;
pub mod handshake;
pub mod intent;

use std::collections::BTreeSet;
use std::ffi::OsString;

use serde::{Deserialize, Serialize};

pub use config::{Config, store_policy};
pub use handshake::{Opening, connect, listen};
pub use intent::{Job, RestoreIntent};

use crate::backup::{BackupState, Destination, DrillResult};
use crate::baseline::{BaselineState, CatchUp};
use crate::recorder::{CallOutcome, DraftAction, Edit, Errand, TaskNews, ToolCall};
use crate::rewind::ForeignRestore;
use crate::store::{
    ForkEvent, ForkId, Instant, Outside, Purged, Review, Run, SessionId, StepId, Verdict,
    in_message,
};
use crate::sys::{RelPath, Timestamp};

/// How the name starts that the daemon makes up for a checkpoint.
pub const UNNAMED_CHECKPOINT: &str = "checkpoint-";

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    Ping,
    /// Index all that has happened.
    Sync,
    Info,
    Checkpoint {
        name: Option<String>,
    },
    /// Fails for an agent. `action` is what it would be refused.
    Authorize {
        action: String,
    },
    Reload(Config),
    /// Take over the rewind that was interrupted, if there is one.
    ResumeRewind,
    EndRewind,
    Collect {
        before: Option<Timestamp>,
    },
    /// What `Collect` would do.
    Forecast {
        before: Option<Timestamp>,
    },
    Review(#[serde(with = "in_message")] Review),
    /// For a turn, the daemon fills in what it knows: the conversation's latest prompt and its agent's process.
    Conversation(#[serde(with = "in_message")] crate::store::Conversation),
    Purge {
        paths: Vec<RelPath>,
        outside: Vec<RelPath>,
    },
    Verify {
        repair: bool,
    },
    Drilled(Drill),
    BeginRun(#[serde(with = "in_message")] Run),
    ReleaseBrake,
    /// An agent got a new prompt, which ends its tool calls.
    Prompt {
        conversation: String,
        prompt: String,
    },
    Agent(AgentNews),
    /// Record paths outside the mount, for a tool call or else for the rewind in progress. Their bytes are inline.
    SaveOutside {
        call: Option<String>,
        #[serde(with = "in_message")]
        paths: Vec<Outside>,
    },
    /// Begin a restore. The job may destroy nothing that is newer than its process's last `Sync`.
    /// `seen` is the instant that it was planned at.
    BeginRestore {
        job: Job,
        seen: Instant,
    },
    /// Have the next truncation of `path` by the restore make these edits too, all in one step. With
    /// `None`, the restore makes them itself, and others may not write to the file meanwhile.
    StagePatch {
        path: RelPath,
        edits: Option<Vec<Edit>>,
    },
    /// The session that the asking process belongs to.
    OwnSession,
    /// Save these paths of the workspace for a tool call whose changes will not pass the mount.
    SaveAtRisk {
        call: String,
        paths: Vec<RelPath>,
    },
    /// Bring the baseline this far, or give up after `patience`.
    CatchUp {
        goal: CatchUp,
        patience: Option<std::time::Duration>,
    },
    /// The state of the baseline and of the backups.
    Copies,
    AddBackup {
        target: Destination,
        /// The repository has just been made.
        is_new: bool,
    },
    RemoveBackup {
        place: OsString,
    },
    /// Make a snapshot in one target, or in all.
    RunBackup {
        place: Option<OsString>,
        forgets_older: bool,
    },
    /// Ask each target whether it has its latest snapshot.
    CheckBackups,
    DrillBackups,
    /// Mark in the log that a hook gave up on this call. The hook may be gone by the time this is read.
    NotSaved {
        call: ToolCall,
        /// What no restore can take back, in words.
        what: Vec<String>,
        /// What it may destroy on other mounts, from `/`.
        paths: Vec<RelPath>,
    },
    /// Cover this worktree, which lies outside the mount, or all such. Returns once that has been tried.
    CoverWorktrees {
        only: Option<OsString>,
    },
    /// Do something to the draft of the fork that is to be at this path.
    Draft {
        fork: RelPath,
        action: DraftAction,
    },
    NoteFork {
        id: ForkId,
        #[serde(with = "in_message")]
        event: ForkEvent,
    },
    /// Have a root daemon put back a path of another user's. `unseen` is the job's field of that name.
    RestoreForeign {
        restore: ForeignRestore,
        unseen: bool,
    },
}

/// What a hook tells of an agent's turn.
#[derive(Debug, Serialize, Deserialize)]
pub enum AgentNews {
    BeginCall(ToolCall),
    /// Asks what a call is for, to tell another checkout of the project.
    ErrandOf(ToolCall),
    BeginErrand(ToolCall, Errand),
    /// A call, or with no id the turn, has ended in another checkout.
    Leave {
        conversation: String,
        id: Option<String>,
    },
    EndCall {
        id: String,
        outcome: CallOutcome,
    },
    Task {
        conversation: String,
        news: TaskNews,
    },
    /// The conversation's calls are over, but not those of its subagents.
    EndTurn {
        conversation: String,
    },
}

impl Request {
    /// What it asks for, in words, if an agent is refused that.
    pub fn only_for_the_user(&self) -> Option<&str> {
        Some(match self {
            Self::Authorize { action } => action,
            Self::Reload(_) => "change rules or settings",
            Self::ReleaseBrake => "release the brake",
            Self::AddBackup { .. } => "add a backup target",
            Self::RemoveBackup { .. } => "remove a backup target",
            Self::RunBackup { forgets_older, .. } if *forgets_older => "forget backups",
            Self::Collect { .. } => "drop history",
            Self::Purge { .. } => "purge history",
            Self::Review(Review::Accepted { .. }) => "accept prompts",
            Self::Verify { repair: true } => "repair the store",
            _ => return None,
        })
    }

    pub fn only_looks(&self) -> bool {
        matches!(
            self,
            Self::Ping
                | Self::Sync
                | Self::Info
                | Self::Copies
                | Self::CatchUp { .. }
                | Self::Authorize { .. }
        )
    }

    /// Whether it may be sent again if a worker died before it answered.
    pub fn is_repeatable(&self) -> bool {
        !matches!(
            self,
            Self::BeginRestore { .. } | Self::Checkpoint { .. } | Self::SaveOutside { .. }
        )
    }
}

/// A process that is inside a directory, or can write to it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ProcessInside {
    pub pid: u32,
    pub name: String,
    /// It has a file open for writing.
    pub writing: bool,
}

impl std::fmt::Display for ProcessInside {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "pid {} {}", self.pid, crate::sys::escape(&self.name))?;
        if self.writing {
            f.write_str(", with a file open for writing")?;
        }
        Ok(())
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Done,
    Synced(Timestamp),
    Info(Box<Info>),
    Checkpoint {
        name: String,
        at: Instant,
        /// What the name meant until now.
        was: Option<Timestamp>,
    },
    At(Instant),
    Rewind(Option<Box<Begun>>),
    /// With the removed backup targets that may still have it.
    Purged(Purged, Vec<OsString>),
    Verdict(Verdict),
    Forecast(crate::store::Forecast),
    Released(BTreeSet<String>),
    /// False for a tool call that has been announced before.
    IsNew(bool),
    Errand(Option<Errand>),
    /// The position of the conversation's last prompt, if something has been taken back since.
    RewoundSince(Option<crate::store::Seq>),
    Session(Option<SessionId>),
    Unsaved(Vec<RelPath>),
    Copies(Box<BaselineState>, Vec<BackupState>),
    BackupsDrilled(Vec<(OsString, Result<DrillResult, String>)>),
    /// Why a path was not restored. `None` if it changed meanwhile.
    NotRestored(Option<String>),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Begun {
    pub step: StepId,
    pub job: Job,
    /// Whether directories may be built in the store.
    pub may_stage: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Info {
    pub pid: u32,
    pub version: String,
    pub store_bytes: u64,
    pub quota: u64,
    /// How far the disk's free space is above the floor.
    pub above_floor: i64,
    pub strict: bool,
    pub watches: bool,
    pub trouble: Option<(Timestamp, String)>,
    pub bypassing: Vec<ProcessInside>,
    pub braked: BTreeSet<String>,
    /// The agent that the asking process belongs to.
    pub agent: Option<String>,
    pub config: Config,
    pub hits: Vec<RuleHits>,
    pub drill: Option<Drill>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RuleHits {
    pub action: crate::policy::Action,
    pub pattern: String,
    pub count: u64,
    pub last: Timestamp,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Drill {
    pub ran: Timestamp,
    pub restored: Timestamp,
    pub files: u64,
    pub bytes: u64,
    pub seconds: f64,
    pub failures: u64,
}

#[cfg(test)]
mod tests {
    use std::io::{self, Read};

    use super::*;
    use crate::rewind::Goal;
    use crate::wire;

    #[test]
    fn fuzzed_requests_never_panic_and_never_name_a_path_outside() {
        let path = RelPath::root().join("src").join("a.b");
        let job = Job {
            goal: Goal::rewind(std::slice::from_ref(&path), Instant::default()),
            command: "rewind".into(),
            kind: crate::store::StepKind::Rewind,
            unseen: false,
            reverts: vec![StepId(3)],
            reversal: Default::default(),
        };
        let samples = [
            Request::BeginRestore {
                job,
                seen: Instant::default(),
            },
            Request::Purge {
                paths: vec![path],
                outside: Vec::new(),
            },
            Request::Checkpoint {
                name: Some("x".into()),
            },
        ];
        let (mut dice, mut accepted) = (fastrand::Rng::with_seed(4), 0);
        for round in 0..crate::fuzz::rounds(60_000) {
            let mut bytes = Vec::new();
            Opening::Request(&samples[round % samples.len()])
                .send(&mut bytes)
                .unwrap();
            // The name of the build is left whole, or hardly a request would be read.
            let (name, request) = bytes[5..].split_at(2 + handshake::build().len());
            let body = [name, &crate::fuzz::mutate(&mut dice, request)].concat();
            let framed = if round % 4 == 0 {
                crate::fuzz::mutate(&mut dice, &bytes)
            } else {
                [
                    &[wire::FRAMING][..],
                    &(body.len() as u32).to_le_bytes(),
                    &body,
                ]
                .concat()
            };
            if let Ok(Some(Opening::Request(Request::Purge { paths, .. }))) =
                Opening::receive(&framed[..])
            {
                accepted += 1;
                assert!(
                    paths
                        .iter()
                        .all(|path| RelPath::from_path(path.as_path()).as_ref() == Some(path)),
                    "{paths:?}"
                );
            }
        }
        assert!(accepted > 0);
    }

    #[test]
    fn an_overlong_message_is_refused_before_it_is_read() {
        let err =
            wire::receive::<Request>([wire::FRAMING, 0xff, 0xff, 0xff, 0xff].chain(io::repeat(0)))
                .unwrap_err();
        assert_eq!(err.to_string(), "the message is too long");
    }
}
