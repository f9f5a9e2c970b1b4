//! The conversation of the turns before a prompt, for a retry or a fork.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use serde::Serialize;

use crate::agent::conversation::{ConversationError, EarlierTurns, NewConversation, Wanted};
use crate::api::report::{PathName, UseError};
use crate::api::workspace::Workspace;
use crate::error::Result;
use crate::history::History;
use crate::location::absolute;
use crate::protocol::Request;
use crate::store::{Conversation, PromptId, Seq, Turn};

/// A conversation that can be made. Nothing has been written yet.
pub(in crate::api) struct Continuation {
    pub turn: Turn,
    /// The prompt's words.
    pub text: String,
    /// All of its session, under each name that they are known by.
    pub transcripts: Vec<PathBuf>,
    earlier: EarlierTurns,
}

/// A conversation that has been made, and how to go on with it.
#[derive(Debug, Serialize, JsonSchema)]
pub struct Resumable {
    /// The words of the prompt that it ends before, if there is one.
    pub prompt: String,
    /// The command that resumes it. `None` unless it has been made.
    pub resume: Option<Vec<String>>,
    /// Where to run that.
    pub resume_in: PathName,
    #[serde(skip)]
    made: Option<(NewConversation, PromptId)>,
}

impl Continuation {
    pub fn before(workspace: &Workspace, history: &History, id: PromptId) -> Result<Self> {
        Self::find(workspace, history, id, false)
    }

    /// With that prompt's own turn.
    pub fn after(workspace: &Workspace, history: &History, id: PromptId) -> Result<Self> {
        let session = history.steps().prompt(id)?.session;
        let mut later = history.steps().prompts()?.into_iter();
        match later.find(|it| it.session == session && it.id > id) {
            Some(next) => Self::before(workspace, history, next.id),
            None => Self::find(workspace, history, id, true),
        }
    }

    fn find(workspace: &Workspace, history: &History, id: PromptId, is_kept: bool) -> Result<Self> {
        let prompt = history.steps().prompt(id)?;
        if workspace.location().settings_source().is_anothers() {
            return Err(UseError::ConversationAsRoot.into());
        }
        let mut turns = history.steps().turns(Seq(0))?;
        turns.retain(|turn| turn.session == prompt.session);
        let named = (turns.iter()).filter_map(|turn| Some(turn.transcript.as_ref()?.absolute()));
        let mut named = BTreeSet::from_iter(named);
        turns.retain(|turn| turn.prompt <= id);
        let turn = turns.pop().filter(|turn| turn.prompt == id);
        let turn = turn.ok_or(ConversationError::Unrecorded)?;
        let shares_id = |other: &Turn| other.prompt != id && other.id == turn.id;
        let earlier = EarlierTurns::find(&Wanted {
            is_mid_turn: turn.id.is_some() && turns.iter().any(shares_id),
            is_kept,
            text: &prompt.text,
            turn: &turn,
        })?;
        let text = (!is_kept).then(|| earlier.text.clone().unwrap_or(prompt.text));
        named.extend(earlier.moved_transcript().map(Into::into));
        let real = named
            .iter()
            .map(|file| absolute(file))
            .collect::<Result<Vec<_>>>()?;
        Ok(Self {
            transcripts: named.into_iter().chain(real).collect(),
            text: text.unwrap_or_default(),
            turn,
            earlier,
        })
    }

    /// Where its agent was started.
    pub fn directory(&self) -> PathBuf {
        self.turn.directory.absolute()
    }

    pub fn program(&self) -> &'static str {
        self.earlier.program()
    }

    /// What is known before it is made.
    pub fn preview(&self, dir: &Path) -> Resumable {
        Resumable {
            prompt: self.text.clone(),
            resume: None,
            resume_in: dir.into(),
            made: None,
        }
    }

    /// Makes the conversation, to be resumed in `dir`.
    pub fn write(&self, dir: &Path) -> Result<Resumable> {
        let made = self.earlier.write(dir)?;
        Ok(Resumable {
            resume: Some(made.command.clone()),
            made: Some((made, self.turn.prompt)),
            ..self.preview(dir)
        })
    }
}

impl Resumable {
    /// Removes the conversation again.
    pub(in crate::api) fn discard(&mut self) {
        self.resume = None;
        if let Some((made, _)) = self.made.take() {
            made.discard();
        }
    }

    /// Has the history of the workspace that it goes on in know where it came from.
    pub(in crate::api) fn record_in(&self, workspace: &Workspace) -> Result<()> {
        let Some((NewConversation { id: Some(id), .. }, from)) = &self.made else {
            return Ok(());
        };
        let (id, from) = (id.clone(), *from);
        let request = Request::Conversation(Conversation::Retried { id, from });
        let noted = workspace.client.call(request);
        workspace.client.release();
        noted.map(drop)
    }
}
