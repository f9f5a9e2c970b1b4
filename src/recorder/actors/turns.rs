//! Records where a prompt lies in its conversation.

use std::io;

use super::Actors;
use super::sessions::SessionKey;
use crate::store::{Conversation, Event, Turn};

impl Actors {
    /// `None` unless the conversation has had a prompt.
    fn completed(&self, hook: u32, turn: Turn) -> Option<Turn> {
        let (host, lineage) = self.host_of(hook)?;
        let state = self.state.lock();
        let session = (state.sessions).find(&SessionKey::Conversation(&turn.conversation))?;
        Some(Turn {
            prompt: state.sessions.latest_prompt(session)?.id,
            session,
            run: state.run_of(&lineage),
            host: (
                host.stat.id.pid,
                host.stat.id.started,
                crate::sys::boot_id(),
            ),
            ..turn
        })
    }

    /// `pid` is the process that tells of it.
    pub fn note_conversation(&self, pid: u32, record: Conversation) -> io::Result<()> {
        let record = match record {
            Conversation::Turn(turn) => self.completed(pid, turn).map(Conversation::Turn),
            retried => Some(retried),
        };
        let note = |record: Conversation| self.store.note(&[Event::Conversation(record.into())]);
        record.map(note).transpose().map(drop)
    }
}
