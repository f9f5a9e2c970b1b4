//! The daemon's part in a restore: its step, its intent on disk, and what it saves outside the mount.

use super::error::RequestError;
use super::{Peer, Service, WRITING, identify};
use crate::error::{Context, Result};
use crate::history::History;
use crate::protocol::{Begun, Job, Reply, RestoreIntent};
use crate::recorder::{Caller, Capture, Edit};
use crate::rewind::ForeignRestore;
use crate::store::{Body, Class, Event, Instant, Need, Outside, Reversal, Review, StepKind, USER};
use crate::sys::{self, RelPath, Timestamp};
use crate::tree::{Doubt, Split};

impl Service {
    pub(super) fn begin_restore(&self, peer: Peer, job: Job, seen: Instant) -> Result<Reply> {
        let (store, actors) = (self.store(), &self.recorder.actors);
        let agent = actors.agent_of(peer.pid);
        if agent.is_some() && self.config.lock().1.agents.may_rewind != Some(true) {
            let session = actors.session_of(peer.pid).context(WRITING)?;
            let is_own = |index: &crate::store::Index| {
                job.reverts.iter().try_fold(true, |own, &id| {
                    Ok(own
                        && index.step(id)?.is_some_and(|span| {
                            session.is_some() && span.step.session_id() == session
                        }))
                })
            };
            // Taking back a revert of its own, whose check has failed, is a revert too.
            let is_roll_back = matches!(job.kind, StepKind::Undo { of, .. } if job.reverts == [of]);
            // A merge, or the removal of a fork, is no more than the agent could do file by file.
            let is_ordinary = matches!(job.kind, StepKind::Merge | StepKind::RemoveFork);
            if job.kind != StepKind::Revert && !is_roll_back && !is_ordinary {
                self.authorize(peer, "rewind, undo or redo")?;
            } else if !store.read(is_own)? {
                self.authorize(peer, "revert the steps of others, or of its other sessions")?;
            }
        }
        if !self.is_mounted {
            self.begin_capture()?;
        }
        let actor = agent.as_ref().map_or(USER, |agent| &agent.name);
        let step = actors.begin_rewind(peer.pid, actor, &job.command, job.kind.clone());
        let step = step.context(WRITING)?;
        let taken_back = Review::TakenBack(Reversal {
            by: Some(step),
            ..job.reversal.clone()
        });
        let events = [Event::Review(taken_back.into())];
        store.note(&events).context(WRITING)?;
        store.sync().context(WRITING)?;
        self.apply_as(RestoreIntent {
            job,
            step,
            applier: identify(peer)?,
            user: (peer.uid, peer.gid),
            by_agent: agent.is_some(),
            seen: Some(seen),
        })
    }

    /// An agent's word on what has been taken back counts only if it comes with a restore.
    pub(super) fn review(&self, peer: Peer, review: Review) -> Result<()> {
        let (store, actors) = (self.store(), &self.recorder.actors);
        if actors.agent_of(peer.pid).is_none() {
            store
                .note(&[Event::Review(review.into())])
                .context(WRITING)?;
            store.sync().context(WRITING)?;
        }
        Ok(())
    }

    pub(super) fn resume_restore(&self, peer: Peer) -> Result<Reply> {
        let Some(pending) = RestoreIntent::load(&self.store().layout) else {
            return self.end_rewind().map(|()| Reply::Rewind(None));
        };
        // A goal can ask for any bytes with any owner and mode.
        if peer.uid == 0 && pending.user.0 != 0 {
            let uid = pending.user.0;
            return Err(RequestError::AnothersRestore { uid }.into());
        }
        if !self.is_mounted {
            self.begin_capture()?;
        }
        self.apply_as(RestoreIntent {
            applier: identify(peer)?,
            ..pending
        })
    }

    fn apply_as(&self, pending: RestoreIntent) -> Result<Reply> {
        let store = self.store();
        store
            .with_reserve(|| pending.save(&store.layout))
            .context("cannot record the rewind in the store")?;
        store.pin(true);
        self.recorder.actors.set_rewinder(Some(pending.rewinder()));
        self.recorder.restore.switch(true);
        // Staged directories would get past the guards.
        Ok(Reply::Rewind(Some(Box::new(Begun {
            step: pending.step,
            may_stage: !pending.by_agent && self.recorder.coverage.store_is_near,
            job: pending.job,
        }))))
    }

    fn check_restorer(&self, peer: Peer) -> Result<()> {
        if !self.recorder.actors.is_rewinder(peer.pid) {
            return Err(RequestError::NotRestoring.into());
        }
        Ok(())
    }

    pub(super) fn stage_patch(
        &self,
        peer: Peer,
        path: &RelPath,
        edits: Option<Vec<Edit>>,
    ) -> Result<()> {
        self.check_restorer(peer)?;
        let ino = self
            .locator()
            .resolve(path)
            .context("cannot find the file")?;
        self.recorder.restore.stage(ino, edits);
        Ok(())
    }

    pub(super) fn restore_foreign(
        &self,
        peer: Peer,
        restore: &ForeignRestore,
        unseen: bool,
    ) -> Result<Reply> {
        self.check_restorer(peer)?;
        let (recorder, store, synced) = (&*self.recorder, self.store(), Timestamp::now());
        let Some(owner) = store.owner.as_ref().filter(|owner| owner.uid == peer.uid) else {
            return Ok(Reply::NotRestored(Some(Doubt::Private.to_string())));
        };
        store.drain()?;
        let mut history = History::open(&store.layout, Some(&recorder.tree), synced)?;
        if !unseen {
            history = history.hiding_unseen();
        }
        let caller = Caller {
            pid: peer.pid,
            ..Caller::own()
        };
        let at = self.locator();
        let done = restore.carry_out(&history, Capture { at, caller }, owner);
        self.overlay
            .iter()
            .for_each(|overlay| overlay.files.stale.flush());
        Ok(match done.split()? {
            Ok(()) => Reply::Done,
            Err(Doubt::Changing) => Reply::NotRestored(None),
            Err(doubt) => Reply::NotRestored(Some(doubt.to_string())),
        })
    }

    pub(super) fn end_rewind(&self) -> Result<()> {
        let was_pending = RestoreIntent::exists(&self.store().layout);
        RestoreIntent::clear(&self.store().layout)?;
        self.recorder.restore.switch(false);
        self.recorder.actors.set_rewinder(None);
        self.store().pin(false);
        if was_pending && !self.is_mounted {
            self.end_capture(Timestamp::now())?;
            self.finish_baseline();
        }
        Ok(())
    }

    pub(super) fn save_outside(
        &self,
        call: Option<&str>,
        paths: Vec<Outside>,
    ) -> std::io::Result<()> {
        let store = self.store();
        let step = match call {
            Some(id) => self.recorder.actors.step_of_call(id)?,
            None => self.recorder.actors.rewind_step(),
        };
        let step = step.ok_or_else(|| std::io::Error::other("the tool call is over"))?;
        for outside in paths {
            let bytes = match outside.saved.as_ref().map(|saved| &saved.body) {
                Some(Body::Inline(extents)) => {
                    extents.iter().map(|extent| extent.bytes.len() as u64).sum()
                }
                Some(_) => return Err(sys::errno(sys::EINVAL)),
                None => 0,
            };
            store.admit(Need {
                bytes,
                class: Class::Source,
                is_removal: false,
                is_rewind: call.is_none(),
            })?;
            store.note(&[Event::Outside(Outside { step, ..outside }.into())])?;
        }
        if store.is_strict() {
            store.sync()
        } else {
            Ok(())
        }
    }
}
