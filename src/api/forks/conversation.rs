//! Brings a prompt's conversation into a fork.

use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use serde::Serialize;

use crate::agent::conversation::ConversationError;
use crate::api::restore::{Continuation, Resumable};
use crate::api::workspace::Workspace;
use crate::error::Result;
use crate::history::History;

/// What a fork of a prompt has of its conversation.
#[derive(Debug, Default, Serialize, JsonSchema)]
pub struct ForkedConversation {
    #[serde(flatten)]
    pub made: Option<Resumable>,
    /// Why the fork has only the files.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub no_conversation: Option<String>,
    /// There was one that its agent could have gone on with.
    #[serde(skip)]
    pub is_lost: bool,
}

/// The conversation at the instant of a fork, or why it cannot be had.
pub(super) struct ConversationAt(Option<Result<Continuation>>);

impl ConversationAt {
    /// Only an instant that is named by a prompt has one.
    pub fn of(workspace: &Workspace, history: &History, when: &str) -> Result<Self> {
        let prompt = history.instants().prompt_at(when)?;
        Ok(Self(prompt.map(|(id, is_after)| match is_after {
            true => Continuation::after(workspace, history, id),
            false => Continuation::before(workspace, history, id),
        })))
    }

    /// `fork` has been made of the checkout `origin`. It stands whatever becomes of this.
    pub fn bring(self, origin: &Path, fork: &Path) -> ForkedConversation {
        let write = |continuation: Continuation| {
            let started_in = continuation.directory();
            let inside = started_in.strip_prefix(origin).map(|it| fork.join(it));
            let dir = inside.ok().filter(|dir| dir.is_dir());
            let dir = PathBuf::from_iter(dir.as_deref().unwrap_or(fork).components());
            let mut made = continuation.write(&dir)?;
            let recorded = Workspace::open(fork).and_then(|it| made.record_in(&it));
            recorded.inspect_err(|_| made.discard()).map(|()| made)
        };
        match self.0.map(|found| found.and_then(write)).transpose() {
            Ok(made) => ForkedConversation {
                made,
                ..ForkedConversation::default()
            },
            Err(err) => ForkedConversation {
                made: None,
                no_conversation: Some(err.to_string()),
                is_lost: !matches!(
                    err.cause(),
                    Some(ConversationError::Unrecorded | ConversationError::NoWay { .. })
                ),
            },
        }
    }
}
