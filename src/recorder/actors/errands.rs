//! Tool calls whose prompt was typed in another checkout of the project, which has a daemon of its own.

use std::io;

use serde::{Deserialize, Serialize};

use super::Actors;
use super::calls::ToolCall;
use super::sessions::SessionKey;
use crate::store::{Cause, PromptId, SessionId};

/// What a call is for, as the daemon that has its prompt tells it. Ids hold across a project.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Errand {
    pub session: SessionId,
    pub prompt: PromptId,
    pub words: String,
    /// The call runs in another checkout, and only reaches into this one.
    pub is_visit: bool,
}

impl Actors {
    /// `None` unless the call has a prompt here.
    pub fn errand_of(&self, tool: &ToolCall) -> io::Result<Option<Errand>> {
        let state = &mut *self.state.lock();
        let open = state.calls.iter().rfind(|it| it.call.tool.id == tool.id);
        let session = (state.sessions).find(&SessionKey::Conversation(&tool.conversation));
        let current = session.map(|session| state.sessions.current(session));
        let cause = match (open, current, &tool.subagent) {
            (Some(open), ..) => Some(open.call.cause),
            (_, Some(current), Some(id)) => {
                Some(state.tasks.of_subagent(&self.store, id, current)?)
            }
            _ => current,
        };
        Ok(cause.and_then(|Cause { session, prompt }| {
            Some(Errand {
                session,
                prompt: prompt?,
                words: state.sessions.words_of(prompt?).unwrap_or_default(),
                is_visit: false,
            })
        }))
    }

    /// Ends a call, or with no `id` the agent's own, of whose end another checkout has been told.
    pub fn leave(&self, hook: u32, conversation: &str, id: Option<&str>) {
        let is_meant = |call: &ToolCall| match id {
            Some(id) => call.id == id,
            None => call.conversation == conversation && call.subagent.is_none(),
        };
        let is_open = (self.state.lock().calls.iter()).any(|open| is_meant(&open.call.tool));
        if let Some((host, _)) = is_open.then(|| self.host_of(hook)).flatten() {
            self.state.lock().end_calls(&self.store, &host, is_meant);
        }
    }
}
