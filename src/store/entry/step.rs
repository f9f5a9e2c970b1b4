//! Steps, agents' runs, and what hooks save outside the mount.

use minicbor::{Decode, Encode};
use serde::{Deserialize, Serialize};

use super::{Saved, StepId};
use crate::store::{PromptId, SessionId};
use crate::sys::Timestamp;
use crate::sys::process::RunTag;
use crate::sys::xattr::Xattrs;
use crate::sys::{Meta, RelPath};

#[derive(Debug, Clone, PartialEq, Encode, Decode)]
pub struct Step {
    #[n(0)]
    pub id: StepId,
    #[n(1)]
    pub actor: String,
    #[n(2)]
    pub command: String,
    #[n(3)]
    pub kind: StepKind,
    /// The prompt that an agent was working on.
    #[n(4)]
    pub prompt: Option<String>,
    /// `None` for the user's steps, and for all steps of format 1.
    #[n(5)]
    pub session: Option<InSession>,
    /// Where the agent, or whoever asked for a restore, was working.
    #[n(6)]
    pub directory: Option<RelPath>,
    /// The step is only what a program that runs on, such as a server, has appended to this log.
    #[n(7)]
    pub log: Option<RelPath>,
}

impl Step {
    /// A command of no session.
    pub fn new(id: StepId, actor: &str, command: &str) -> Self {
        Self {
            id,
            actor: actor.into(),
            command: command.into(),
            kind: StepKind::Command,
            prompt: None,
            session: None,
            directory: None,
            log: None,
        }
    }

    pub fn session_id(&self) -> Option<SessionId> {
        self.session.map(|session| session.id)
    }

    pub fn prompt_id(&self) -> Option<PromptId> {
        self.session?.prompt
    }
}

/// A step with changes from before the start of history.
#[derive(Debug, Clone, Copy, PartialEq, Encode, Decode)]
pub struct ExpiredStep {
    #[n(0)]
    pub id: StepId,
    #[n(1)]
    pub session: Option<InSession>,
    /// That of the last such change.
    #[n(2)]
    pub time: Timestamp,
}

/// A step's place in an agent's work.
#[derive(Debug, Clone, Copy, PartialEq, Encode, Decode)]
pub struct InSession {
    #[n(0)]
    pub id: SessionId,
    #[n(1)]
    pub prompt: Option<PromptId>,
    /// The `overlayctl run` that it was made under. A session can outlast one, and one can hold several.
    #[n(2)]
    pub run: Option<RunTag>,
}

/// The prompt that some work is for. There is none before a session's first, or without hooks.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Encode, Decode)]
pub struct Cause {
    #[n(0)]
    pub session: SessionId,
    #[n(1)]
    pub prompt: Option<PromptId>,
}

/// Work that can go on after its session's next prompt.
#[derive(Debug, Clone, PartialEq, Encode, Decode)]
#[cbor(flat)]
pub enum Caused {
    /// The processes with a `JobTag` of this family. The agent's process `host` has started them, no
    /// earlier than `since` hundredths of a second after boot.
    #[n(0)]
    Jobs {
        #[n(0)]
        family: u64,
        #[n(1)]
        actor: String,
        #[n(2)]
        host: u32,
        #[n(3)]
        since: u64,
    },
    /// A subagent or a background task, by the agent's own id for it.
    #[n(1)]
    Task(#[n(0)] String),
    /// What the agent itself does until its next prompt.
    #[n(2)]
    Turn,
}

/// The actor of every process that belongs to no agent.
pub const USER: &str = "user";
/// The actor of a step that nobody saw.
pub const UNKNOWN: &str = "unknown";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, Encode, Decode)]
#[cbor(flat)]
pub enum StepKind {
    #[n(0)]
    Command,
    #[n(1)]
    Rewind,
    #[n(2)]
    Revert,
    #[n(3)]
    Undo {
        #[n(0)]
        of: StepId,
        #[n(1)]
        scope: RelPath,
    },
    #[n(4)]
    Redo {
        #[n(0)]
        of: StepId,
        #[n(1)]
        scope: RelPath,
    },
    /// What changed between two times without passing the mount.
    #[n(5)]
    Unseen {
        #[n(0)]
        from: Timestamp,
        #[n(1)]
        to: Timestamp,
    },
    /// It brought in the changes of a fork.
    #[n(6)]
    Merge,
    #[n(7)]
    RemoveFork,
}

#[derive(Debug, Clone, PartialEq, Encode, Decode)]
pub struct Run {
    #[n(0)]
    pub mark: RunTag,
    #[n(1)]
    pub actor: String,
    #[n(2)]
    pub guard: Option<Guard>,
    #[cbor(n(3), default)]
    pub is_confined: bool,
    /// All that it covered, from `/`.
    #[cbor(n(4), default)]
    pub directories: Vec<RelPath>,
}

/// Uncommitted work that an agent must leave alone.
#[derive(Debug, Clone, PartialEq, Encode, Decode)]
#[cbor(flat)]
pub enum Guard {
    /// Everything below these directories.
    #[n(0)]
    Tree(#[n(0)] Vec<RelPath>),
    /// These paths, and what is staged in these git indexes.
    #[n(1)]
    Files {
        #[n(0)]
        paths: Vec<RelPath>,
        #[n(1)]
        staged: Vec<Staged>,
    },
}

/// A path that is staged in the git index at `index`, with its object id, or none if as deleted.
#[derive(Debug, Clone, PartialEq, Encode, Decode)]
pub struct Staged {
    #[n(0)]
    pub index: RelPath,
    #[cbor(n(1), with = "minicbor::bytes")]
    pub name: Vec<u8>,
    #[cbor(n(2), with = "minicbor::bytes")]
    pub object: Option<Vec<u8>>,
}

#[derive(Debug, Clone, PartialEq, Encode, Decode)]
pub struct Outside {
    #[n(0)]
    pub step: StepId,
    /// Relative to `/`.
    #[n(1)]
    pub path: RelPath,
    /// `None` if nothing was there.
    #[n(2)]
    pub meta: Option<Meta>,
    #[n(3)]
    pub xattrs: Xattrs,
    #[cbor(n(4), with = "minicbor::bytes")]
    pub link: Option<Vec<u8>>,
    #[n(5)]
    pub saved: Option<Saved>,
    /// For a directory, every name in it, saved or not.
    #[n(6)]
    pub names: Option<Vec<Vec<u8>>>,
}

impl Outside {
    /// A file that was too large to save, or unreadable. Only its attributes are here.
    pub fn lacks_bytes(&self) -> bool {
        self.meta
            .is_some_and(|meta| meta.is_file() && meta.size > 0)
            && self.saved.is_none()
    }
}

/// A step has destroyed something at or below `path`, or was about to, where nothing is saved.
#[derive(Debug, Clone, PartialEq, Encode, Decode)]
pub struct Uncovered {
    #[n(0)]
    pub step: StepId,
    #[n(1)]
    pub path: RelPath,
    #[n(2)]
    pub by: UncoveredBy,
    #[n(3)]
    pub is_agents: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Encode, Decode)]
#[cbor(index_only)]
pub enum UncoveredBy {
    #[n(0)]
    SkipRule,
    /// Another file system inside the workspace, or another workspace. The path is relative to `/`.
    #[n(1)]
    OtherMount,
}
