//! What agents may not do: the path rules in force, and the state of the brake.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use parking_lot::{Mutex, RwLock, RwLockReadGuard};

use super::actors::Attribution;
use crate::policy::guard::{Agent, Objection, database_logged_in};
use crate::policy::{Action, Rule, Rules};
use crate::store::{Layout, StepId};
use crate::sys::{Ino, RelPath};

/// The store's file that names the agents which the brake has stopped.
const STOPPED: &str = "brake";

/// Stops an agent that deletes or overwrites too much at once.
#[derive(Debug, Default)]
struct Brake {
    limit: Option<u64>,
    lost: HashMap<StepId, HashSet<Ino>>,
    /// The agents that may destroy nothing until the user says so.
    stopped: BTreeSet<String>,
    /// Steps that the user has let go on.
    released: BTreeSet<StepId>,
}

impl Brake {
    fn release(&mut self) -> BTreeSet<String> {
        let limit = self.limit.unwrap_or(0);
        for (step, files) in self.lost.drain() {
            self.released
                .extend((files.len() as u64 >= limit).then_some(step));
        }
        std::mem::take(&mut self.stopped)
    }

    /// A file that is half written is better finished, so one that has been counted always passes.
    fn would_object(&self, agent: &Agent, step: StepId, file: Ino) -> bool {
        let Some(limit) = self.limit.filter(|_| !self.released.contains(&step)) else {
            return false;
        };
        let lost = self.lost.get(&step);
        !lost.is_some_and(|lost| lost.contains(&file))
            && (self.stopped.contains(&agent.name) || lost.map_or(0, HashSet::len) as u64 >= limit)
    }

    /// Counts the file, unless it is one too many.
    fn objection(&mut self, agent: &Agent, step: StepId, file: Ino) -> Option<Objection> {
        let limit = self.limit?;
        if self.lost.len() > 1024 {
            self.lost.retain(|known, _| known.0 + 256 > step.0);
        }
        let is_refused = self.would_object(agent, step, file);
        if !self.released.contains(&step) {
            let lost = self.lost.entry(step).or_default();
            lost.extend((!is_refused).then_some(file));
        }
        is_refused.then(|| {
            self.stopped.insert(agent.name.clone());
            Objection::new(format!(
                "brake (more than {limit} files deleted or overwritten in one step)"
            ))
        })
    }
}

pub struct Guards {
    layout: Layout,
    rules: RwLock<Arc<Rules>>,
    brake: Mutex<Brake>,
    /// The empty files and directories that a sandbox was allowed to make, and may remove again.
    mount_points: Mutex<BTreeSet<Ino>>,
}

impl Guards {
    pub fn load(layout: &Layout) -> Self {
        let bytes = std::fs::read(layout.file(STOPPED)).unwrap_or_default();
        let brake = Brake {
            stopped: serde_json::from_slice(&bytes).unwrap_or_default(),
            ..Brake::default()
        };
        Self {
            layout: layout.clone(),
            rules: RwLock::default(),
            brake: brake.into(),
            mount_points: Mutex::default(),
        }
    }

    /// Runs `change`, and has the next daemon know whom it stopped or let go.
    fn with_brake<T>(&self, change: impl FnOnce(&mut Brake) -> T) -> T {
        let mut brake = self.brake.lock();
        let (before, changed) = (brake.stopped.len(), change(&mut brake));
        if brake.stopped.len() != before {
            let bytes = serde_json::to_vec(&brake.stopped).unwrap_or_default();
            if let Err(err) = self.layout.publish(STOPPED, &bytes) {
                tracing::error!(%err, "cannot record the brake");
            }
        }
        changed
    }

    pub fn has_brake(&self) -> bool {
        self.brake.lock().limit.is_some()
    }

    /// Whether the brake holds some agent.
    pub fn is_braking(&self) -> bool {
        let brake = self.brake.lock();
        brake.limit.is_some() && !brake.stopped.is_empty()
    }

    /// Whether it holds some agent, or would at one more file.
    pub fn is_near_brake(&self) -> bool {
        let brake = self.brake.lock();
        brake.limit.is_some_and(|limit| {
            let most_lost = brake.lost.values().map(HashSet::len).max().unwrap_or(0);
            !brake.stopped.is_empty() || most_lost as u64 >= limit
        })
    }

    pub fn has_stopped(&self, who: &Attribution) -> bool {
        let is_stopped = |agent: &Arc<Agent>| self.brake.lock().stopped.contains(&agent.name);
        who.agent.as_ref().is_some_and(is_stopped)
    }

    pub fn is_one_too_many(&self, agent: &Agent, step: StepId, file: Ino) -> bool {
        self.brake.lock().would_object(agent, step, file)
    }

    pub fn has_protected(&self) -> bool {
        self.rules().has(Action::Protect)
    }

    pub fn protects(&self, path: &RelPath, is_dir: bool) -> bool {
        let is_protected =
            |path: &RelPath| self.rules().find(Action::Protect, path, is_dir).is_some();
        is_protected(path)
            || (!is_dir && database_logged_in(path).as_ref().is_some_and(is_protected))
    }

    /// Whether what is in a directory may be protected, or not, only because the directory is at `dir`.
    pub fn protects_by_position(&self, dir: &RelPath) -> bool {
        let rules = self.rules();
        let is_positional = |rule: &Rule| {
            rule.action == Action::Protect && rule.pattern.trim_end_matches('/').contains('/')
        };
        rules.all.iter().any(is_positional) && rules.may_match_within(Action::Protect, dir)
    }

    pub(super) fn configure(&self, rules: Arc<Rules>, brake_limit: Option<u64>) {
        self.brake.lock().limit = brake_limit;
        *self.rules.write() = rules;
    }

    pub(super) fn rules(&self) -> RwLockReadGuard<'_, Arc<Rules>> {
        self.rules.read()
    }

    /// The agents that the brake has stopped.
    pub fn stopped(&self) -> BTreeSet<String> {
        self.brake.lock().stopped.clone()
    }

    /// Lets the stopped agents go on, and returns them.
    pub fn release(&self) -> BTreeSet<String> {
        self.with_brake(Brake::release)
    }

    /// The agent behind a change, if a guard or a rule could apply to it.
    pub fn restricted<'a>(&self, who: &'a Attribution) -> Option<&'a Agent> {
        who.agent
            .as_deref()
            .filter(|agent| agent.is_guarded() || self.has_protected())
    }

    pub fn objection(&self, who: &Attribution, path: &RelPath, is_dir: bool) -> Option<Objection> {
        self.restricted(who)
            .and_then(|agent| agent.objection(&self.rules(), path, is_dir, false))
    }

    /// Objects if that is one file too many.
    pub fn count_loss(&self, agent: &Agent, step: StepId, file: Ino) -> Option<Objection> {
        self.with_brake(|brake| brake.objection(agent, step, file))
    }

    pub fn note_creation(&self, ino: Ino, is_mount_point: bool) {
        let mut mount_points = self.mount_points.lock();
        _ = if is_mount_point {
            mount_points.insert(ino)
        } else {
            mount_points.remove(&ino)
        };
    }

    pub fn is_mount_point(&self, ino: Ino) -> bool {
        self.mount_points.lock().contains(&ino)
    }
}
