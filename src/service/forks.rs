//! The daemon's part in forks: their drafts, and their records.

use super::{Peer, RequestError, Service, WRITING};
use crate::error::{Context, Result};
use crate::protocol::Reply;
use crate::recorder::DraftAction;
use crate::store::{Event, ForkEvent, ForkId};
use crate::sys::{self, RelPath};

impl Service {
    pub(super) fn draft(&self, peer: Peer, fork: &RelPath, action: DraftAction) -> Result<()> {
        let recorder = &self.recorder;
        if let Some(agent) = recorder.actors.agent_of(peer.pid)
            && let Some(objection) = agent.objection(&recorder.coverage.rules(), fork, true, false)
        {
            let (agent, rule) = ((&agent.name).into(), objection.rule.into());
            let path = self.root.join(fork.as_path()).into();
            return Err(RequestError::Guarded { agent, rule, path }.into());
        }
        let change = || recorder.drafts.change(&recorder.tree, fork, action);
        let changed = if peer.uid == sys::uid() || peer.uid == 0 {
            change()
        } else {
            sys::thread::as_user((peer.uid, peer.gid), change).flatten()
        };
        match changed {
            // A fork that was killed has left it.
            Err(err) if err.raw_os_error() == Some(sys::EEXIST) => Ok(()),
            changed => changed.context(format_args!("cannot make {fork}")),
        }
    }

    /// No step goes on across the record, so each lies wholly before or after a fork's base.
    pub(super) fn note_fork(&self, id: ForkId, event: ForkEvent) -> Result<Reply> {
        self.record_unseen()?;
        self.recorder.actors.close_steps();
        let store = self.store();
        let noted = store.note(&[Event::Fork(id, event.into())]);
        let at = noted.and_then(|at| store.sync().map(|()| at));
        at.map(Reply::At).context(WRITING)
    }
}
