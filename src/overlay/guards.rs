//! What agents may not do: the path rules in force, and the state of the brake.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use parking_lot::{Mutex, RwLock, RwLockReadGuard};

use super::actors::Attribution;
use crate::policy::guard::{Agent, Objection};
use crate::policy::{Action, Rules};
use crate::store::StepId;
use crate::sys::{Ino, RelPath};

/// Stops an agent that deletes too much at once.
#[derive(Debug, Default)]
struct Brake {
    limit: Option<u64>,
    deleted: HashMap<StepId, u64>,
    /// The agents that may delete nothing until the user says so.
    stopped: BTreeSet<String>,
    /// Steps that the user has let go on.
    released: BTreeSet<StepId>,
}

impl Brake {
    fn release(&mut self) -> BTreeSet<String> {
        let limit = self.limit.unwrap_or(0);
        self.released.extend(
            self.deleted
                .drain()
                .filter(|(_, count)| *count >= limit)
                .map(|(step, _)| step),
        );
        std::mem::take(&mut self.stopped)
    }

    fn objection(&mut self, agent: &Agent, step: StepId) -> Option<Objection> {
        let limit = self.limit.filter(|_| !self.released.contains(&step))?;
        if self.deleted.len() > 1024 {
            self.deleted.retain(|known, _| known.0 + 256 > step.0);
        }
        let deleted = self.deleted.entry(step).or_default();
        if *deleted >= limit {
            self.stopped.insert(agent.name.clone());
        }
        *deleted += 1;
        self.stopped
            .contains(&agent.name)
            .then(|| Objection::new(format!("brake (more than {limit} deletions in one step)")))
    }
}

#[derive(Default)]
pub struct Guards {
    rules: RwLock<Arc<Rules>>,
    brake: Mutex<Brake>,
    /// The empty files and directories that a sandbox was allowed to make, and may remove again.
    mount_points: Mutex<BTreeSet<Ino>>,
}

impl Guards {
    pub fn configure(&self, rules: Arc<Rules>, brake_limit: Option<u64>) {
        self.brake.lock().limit = brake_limit;
        *self.rules.write() = rules;
    }

    pub fn rules(&self) -> RwLockReadGuard<'_, Arc<Rules>> {
        self.rules.read()
    }

    /// The agents that the brake has stopped.
    pub fn stopped(&self) -> BTreeSet<String> {
        self.brake.lock().stopped.clone()
    }

    /// Lets the stopped agents go on, and returns them.
    pub fn release(&self) -> BTreeSet<String> {
        self.brake.lock().release()
    }

    /// The agent behind a change, if a guard or a rule could apply to it.
    pub(super) fn restricted<'a>(&self, who: &'a Attribution) -> Option<&'a Agent> {
        who.agent
            .as_deref()
            .filter(|agent| agent.is_guarded() || self.rules().has(Action::Protect))
    }

    pub(super) fn objection(
        &self,
        who: &Attribution,
        path: &RelPath,
        is_dir: bool,
    ) -> Option<Objection> {
        self.restricted(who)
            .and_then(|agent| agent.objection(&self.rules(), path, is_dir, false))
    }

    /// Objects if that is one deletion too many.
    pub(super) fn count_deletion(&self, agent: &Agent, step: StepId) -> Option<Objection> {
        self.brake.lock().objection(agent, step)
    }

    pub(super) fn note_creation(&self, ino: Ino, is_mount_point: bool) {
        let mut mount_points = self.mount_points.lock();
        _ = if is_mount_point {
            mount_points.insert(ino)
        } else {
            mount_points.remove(&ino)
        };
    }

    pub(super) fn is_mount_point(&self, ino: Ino) -> bool {
        self.mount_points.lock().contains(&ino)
    }
}
