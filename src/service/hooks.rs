//! What hooks tell of an agent's turn.

use super::{Peer, Service, WRITING};
use crate::error::{Context, Result};
use crate::protocol::{AgentNews, Reply};

impl Service {
    pub(super) fn follow_agent(&self, hook: Peer, news: AgentNews) -> Result<Reply> {
        let actors = &self.recorder.actors;
        let noted = match news {
            AgentNews::BeginCall(call) => {
                let begun = actors.begin_call(hook.pid, (call, None), self.is_mounted);
                return begun.map(Reply::IsNew).context(WRITING);
            }
            AgentNews::ErrandOf(call) => {
                return actors.errand_of(&call).map(Reply::Errand).context(WRITING);
            }
            AgentNews::BeginErrand(call, errand) => {
                let begun = actors.begin_call(hook.pid, (call, Some(errand)), self.is_mounted);
                return begun.map(Reply::IsNew).context(WRITING);
            }
            AgentNews::Leave { conversation, id } => {
                actors.leave(hook.pid, &conversation, id.as_deref());
                Ok(())
            }
            AgentNews::EndCall { id, outcome } => actors.end_call(hook.pid, &id, outcome),
            AgentNews::Task { conversation, news } => actors.hear(hook.pid, &conversation, news),
            AgentNews::EndTurn { conversation } => {
                actors.end_turn(hook.pid, &conversation);
                self.backups.hasten();
                Ok(())
            }
        };
        noted.map(|()| Reply::Done).context(WRITING)
    }
}
