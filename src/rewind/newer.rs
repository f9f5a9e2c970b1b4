//! The work that arrives after a restore was planned. The restore leaves it alone, and says so.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap, HashSet};

use super::plan::{Plan, Versions};
use super::undo::appended_if_incidental;
use crate::error::Result;
use crate::history::History;
use crate::policy::may_be_log;
use crate::store::{Change, Instant, Op, StepId, StepKind};
use crate::sys::{Ino, RelPath};
use crate::tree::Node;

/// Changes, by name and by inode.
#[derive(Debug, Default, Clone)]
struct Changed {
    /// Files, and directories that came or went.
    paths: HashSet<RelPath>,
    files: HashSet<Ino>,
}

impl Changed {
    fn add(&mut self, change: &Change) {
        if !change.meta.is_dir() || change.op.changes_name() {
            self.paths.insert(change.path.clone());
        }
        if !change.meta.is_dir() && !change.is_death() {
            self.files.insert(change.meta.ino);
        }
    }

    fn has_path(&self, path: &RelPath) -> bool {
        !self.paths.is_empty() && path.ancestors().any(|above| self.paths.contains(&above))
    }
}

/// What has been done since a plan was made.
#[derive(Debug, Default, Clone)]
pub struct Newer {
    /// What a plan must not touch.
    spared: Changed,
    /// The part of that which is more than noise.
    work: Changed,
    /// The rest: noise, and what another rewind did.
    excused: Changed,
    /// Directories with new attributes. What is in them is not spared for that.
    altered: HashSet<Ino>,
    /// Whether anybody has changed anything at all.
    pub is_any: bool,
}

/// Tells noise from work, and looks at each step once.
#[derive(Default)]
struct Authors {
    is_rewind: HashMap<StepId, bool>,
    appended: HashMap<StepId, Option<Vec<RelPath>>>,
}

impl Authors {
    fn is_rewind(&mut self, history: &History, step: StepId) -> Result<bool> {
        if let Some(&known) = self.is_rewind.get(&step) {
            return Ok(known);
        }
        let is_rewind =
            matches!(history.index.step(step)?, Some(it) if it.step.kind == StepKind::Rewind);
        Ok(*self.is_rewind.entry(step).or_insert(is_rewind))
    }

    fn is_work(&mut self, history: &History, change: &Change) -> Result<bool> {
        if change.class.is_regenerable() {
            return Ok(false);
        }
        let appended = match self.appended.entry(change.by.step) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(appended_if_incidental(history, change.by.step)?),
        };
        Ok(appended
            .as_ref()
            .is_none_or(|files| files.contains(&change.path) && !may_be_log(&change.path)))
    }
}

impl Newer {
    /// What steps other than the restore's `own` have done since `seen`. Noise, which is a cache, a
    /// growing log or a refreshed git index, is not spared where it is `outstanding`, or a dev server
    /// would keep every rewind from being whole. Nor does one rewind spare another, which would mix two trees.
    pub fn since(
        history: &History,
        seen: Instant,
        own: Option<(StepId, &StepKind)>,
        outstanding: &Outstanding,
    ) -> Result<Self> {
        let (mut newer, mut authors) = (Self::default(), Authors::default());
        let is_rewinding = own.is_some_and(|(_, kind)| *kind == StepKind::Rewind);
        let own_step = own.map(|(step, _)| step).unwrap_or_default();
        history.index.of_other_steps(seen.seq, own_step, |entry| {
            let Some(change) = entry.change() else {
                return Ok(());
            };
            newer.is_any = true;
            let is_rewind = is_rewinding && authors.is_rewind(history, change.by.step)?;
            let is_work = !is_rewind && authors.is_work(history, change)?;
            if is_work && change.meta.is_dir() && change.op == Op::Attr && change.unseen.is_none() {
                newer.altered.insert(change.meta.ino);
            }
            if change.is_death() {
                newer.spared.files.remove(&change.meta.ino);
            }
            if is_work || !(is_rewind || outstanding.covers(&change.path)) {
                newer.spared.add(change);
            }
            match is_work {
                true => newer.work.add(change),
                false => newer.excused.add(change),
            }
            Ok(())
        })?;
        Ok(newer)
    }

    /// Counts what is at `paths` as newer work.
    pub fn spare(&mut self, paths: impl IntoIterator<Item = RelPath>) {
        for path in paths {
            self.spared.paths.insert(path.clone());
            self.work.paths.insert(path);
        }
    }

    /// The paths at which `planned` replaces more than noise that is not among the `shown` versions.
    pub fn unshown(&self, planned: &Versions, shown: &Versions) -> Vec<RelPath> {
        let is_excused = |path, live: &[Node]| {
            let files = &self.excused.files;
            self.excused.has_path(path) || live.iter().any(|it| files.contains(&it.meta.ino))
        };
        planned
            .beyond(shown)
            .filter(|&(path, live)| self.work.has_path(path) || !is_excused(path, live))
            .map(|(path, _)| path.clone())
            .collect()
    }

    pub fn has_path(&self, path: &RelPath) -> bool {
        self.spared.has_path(path)
    }

    pub fn has(&self, live: &Node) -> bool {
        self.spared.files.contains(&live.meta.ino) || self.has_path(&live.path)
    }

    pub fn has_attributes_of(&self, dir: &Node) -> bool {
        self.altered.contains(&dir.meta.ino)
    }

    /// Whether `path` has changed, but only as a cache or a log does.
    pub fn is_noise(&self, path: &RelPath) -> bool {
        self.excused.has_path(path) && !self.work.has_path(path)
    }

    /// Whether what was spared at `path` is worth naming.
    pub fn is_work(&self, path: &RelPath) -> bool {
        self.work.has_path(path) || !self.has_path(path)
    }
}

/// The paths of the plan that was shown which have not been restored yet.
#[derive(Debug, Default, Clone)]
pub struct Outstanding(BTreeSet<RelPath>);

impl Outstanding {
    pub fn of(plan: &Plan) -> Self {
        Self(plan.paths().chain(plan.left.keys()).cloned().collect())
    }

    /// Call after `plan` has been applied.
    pub fn settle(&mut self, plan: &Plan, failed: &HashSet<RelPath>) {
        // A directory may have been restored without some of what was in it.
        let undone = plan.spared.iter().filter(|path| self.covers(path));
        let undone = Vec::from_iter(undone.cloned());
        for path in plan.paths() {
            if !path.ancestors().any(|above| failed.contains(&above)) {
                self.0.remove(path);
            }
        }
        self.0.extend(undone);
    }

    pub fn covers(&self, path: &RelPath) -> bool {
        path.ancestors().any(|above| self.0.contains(&above))
    }

    /// Whether sparing `path` leaves something undone.
    pub fn is_blocked_by(&self, path: &RelPath) -> bool {
        let mut later = self
            .0
            .range(path.clone()..)
            .take_while(|next| next.as_bytes().starts_with(path.as_bytes()));
        self.covers(path) || later.any(|next| next.within(path))
    }
}
