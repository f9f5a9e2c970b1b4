//! Makes a new conversation of the turns before a prompt, in each agent's own way.
//!
//! Invariant: the original transcript is only read.

mod claude;
mod codex;
mod error;
mod gemini;
mod transcript;

use std::path::{Path, PathBuf};

pub use error::ConversationError;
pub use transcript::{Wanted, end_of};

use crate::error::Result;

enum Way {
    Claude(claude::Earlier),
    Codex(codex::Earlier),
    Gemini(gemini::Earlier),
}

/// The turns before a prompt. Finding them has changed nothing.
pub struct EarlierTurns {
    /// All of the prompt's words, if the transcript has them.
    pub text: Option<String>,
    way: Way,
}

/// A conversation that its agent can go on with.
#[derive(Debug)]
pub struct NewConversation {
    /// `None` if the agent gives it one only as it starts.
    pub id: Option<String>,
    pub command: Vec<String>,
    made: Made,
}

#[derive(Debug)]
enum Made {
    Nothing,
    File(PathBuf),
    CodexThread(String),
}

impl EarlierTurns {
    pub fn find(wanted: &Wanted<'_>) -> Result<Self> {
        let (text, way) = match &*wanted.turn.agent {
            "claude" => claude::find(wanted).map(|(text, it)| (text, Way::Claude(it))),
            "codex" => codex::find(wanted).map(|(text, it)| (text, Way::Codex(it))),
            "gemini" => gemini::find(wanted).map(|(text, it)| (text, Way::Gemini(it))),
            agent => {
                let agent = agent.into();
                Err(ConversationError::NoWay { agent }.into())
            }
        }?;
        Ok(Self { text, way })
    }

    /// Where the transcript was found, for an agent that may have moved it since the prompt.
    pub fn moved_transcript(&self) -> Option<&Path> {
        match &self.way {
            Way::Claude(earlier) => Some(&earlier.transcript.path),
            Way::Codex(_) | Way::Gemini(_) => None,
        }
    }

    /// The agent's program.
    pub fn program(&self) -> &'static str {
        match self.way {
            Way::Claude(_) => "claude",
            Way::Codex(_) => "codex",
            Way::Gemini(_) => "gemini",
        }
    }

    /// Copies them into a conversation that is resumed in `dir`.
    pub fn write(&self, dir: &Path) -> Result<NewConversation> {
        let named = |id: String, file: Option<PathBuf>| {
            // Neither agent resumes a conversation without turns, but both begin one with a given id.
            let flag = file.as_ref().map_or("--session-id", |_| "--resume");
            let words = vec![flag.to_owned(), id.clone()];
            (Some(id), words, file.map_or(Made::Nothing, Made::File))
        };
        let (id, words, made) = match &self.way {
            Way::Claude(earlier) => earlier.write(dir).map(|(id, file)| named(id, file))?,
            Way::Gemini(earlier) => earlier.write(dir).map(|(id, file)| named(id, file))?,
            Way::Codex(earlier) => match earlier.fork(dir)? {
                Some(id) => {
                    let words = vec!["resume".into(), id.clone()];
                    (Some(id.clone()), words, Made::CodexThread(id))
                }
                None => (None, Vec::new(), Made::Nothing),
            },
        };
        let command = [vec![self.program().into()], words].concat();
        Ok(NewConversation { id, command, made })
    }
}

impl NewConversation {
    /// Removes it again, as far as that can be done. One that stays does no harm.
    pub fn discard(self) {
        match self.made {
            Made::Nothing => {}
            Made::File(path) => _ = std::fs::remove_file(path),
            Made::CodexThread(id) => _ = codex::delete(&id),
        }
    }
}
