//! The work that arrives after a restore was planned. The restore leaves it alone, and says so.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap, HashSet};

use super::undo::is_incidental;
use super::{Attempt, Plan};
use crate::error::Result;
use crate::history::{History, Node};
use crate::store::StepKind;
use crate::sys::{Ino, RelPath};

/// What a plan must not touch.
#[derive(Debug, Default, Clone)]
pub struct Newer {
    /// Files, and directories that came or went. Each says whether it is real work rather than a cache or a log.
    paths: HashMap<RelPath, bool>,
    files: HashSet<Ino>,
    /// Whether anybody has changed anything at all.
    pub is_any: bool,
}

impl Newer {
    /// What other steps have done since `attempt` was planned. A cache or a growing log that is still
    /// `owed` is not spared, or a dev server would keep every rewind from being whole. Nor does one
    /// rewind spare another, which would mix two trees.
    pub fn since(
        history: &History,
        attempt: &Attempt<'_>,
        outstanding: &Outstanding,
    ) -> Result<Self> {
        let (mut newer, mut steps, mut rewinds) = (Self::default(), HashMap::new(), HashMap::new());
        history
            .index
            .of_other_steps(attempt.seen.seq, attempt.step, |entry| {
                let Some(change) = entry.change() else {
                    return Ok(());
                };
                newer.is_any = true;
                if *attempt.kind == StepKind::Rewind {
                    let is_rewind = match rewinds.entry(change.by.step) {
                        Entry::Occupied(known) => *known.get(),
                        Entry::Vacant(new) => *new.insert(
                            history
                                .index
                                .step(change.by.step)?
                                .is_some_and(|span| span.step.kind == StepKind::Rewind),
                        ),
                    };
                    if is_rewind {
                        return Ok(());
                    }
                }
                let is_work = match steps.get(&change.by.step) {
                    _ if change.class.is_regenerable() => false,
                    Some(&known) => known,
                    None => *steps
                        .entry(change.by.step)
                        .or_insert(!is_incidental(history, change.by.step)?),
                };
                if change.is_death() {
                    newer.files.remove(&change.meta.ino);
                }
                if (is_work || !outstanding.covers(&change.path))
                    && (!change.meta.is_dir() || change.op.changes_name())
                {
                    *newer.paths.entry(change.path.clone()).or_default() |= is_work;
                    newer.files.extend(
                        (!change.meta.is_dir() && !change.is_death()).then_some(change.meta.ino),
                    );
                }
                Ok(())
            })?;
        Ok(newer)
    }

    pub fn has_path(&self, path: &RelPath) -> bool {
        !self.paths.is_empty()
            && path
                .ancestors()
                .any(|above| self.paths.contains_key(&above))
    }

    pub fn has(&self, live: &Node) -> bool {
        self.files.contains(&live.meta.ino) || self.has_path(&live.path)
    }

    /// Whether what was spared at `path` is worth naming.
    pub fn is_work(&self, path: &RelPath) -> bool {
        path.ancestors()
            .find_map(|above| self.paths.get(&above))
            .is_none_or(|is_work| *is_work)
    }
}

/// The paths of the plan that was shown which have not been restored yet.
#[derive(Debug, Default)]
pub struct Outstanding(BTreeSet<RelPath>);

impl Outstanding {
    pub fn of(plan: &Plan) -> Self {
        Self(plan.paths().chain(plan.left.keys()).cloned().collect())
    }

    /// Call after `plan` has been applied.
    pub fn settle(&mut self, plan: &Plan, failed: &HashSet<RelPath>) {
        for path in plan
            .paths()
            .filter(|path| !path.ancestors().any(|above| failed.contains(&above)))
        {
            self.0.remove(path);
        }
    }

    fn covers(&self, path: &RelPath) -> bool {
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
