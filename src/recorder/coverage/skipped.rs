//! Records where a step has destroyed something that a `skip` rule covers, so that a restore can name it.

use std::collections::{HashMap, HashSet};

use parking_lot::Mutex;

use crate::policy::{Action, Rules};
use crate::recorder::actors::Attribution;
use crate::store::{Event, StepId, Store, Uncovered, UncoveredBy};
use crate::sys::RelPath;

/// Beyond this many paths of one step, a record names a whole skipped tree.
const MOST_EXACT: usize = 20;
const MOST_STEPS: usize = 256;

/// The paths that have been recorded for each of the latest steps.
#[derive(Default)]
pub struct SkippedLosses(Mutex<HashMap<StepId, HashSet<RelPath>>>);

impl SkippedLosses {
    pub fn note(&self, store: &Store, rules: &Rules, who: &Attribution, path: &RelPath) {
        let mut steps = self.0.lock();
        if steps.len() > MOST_STEPS {
            steps.clear();
        }
        let noted = steps.entry(who.author.step).or_default();
        if path.ancestors().any(|above| noted.contains(&above)) {
            return;
        }
        let is_skipped = |above: &RelPath| rules.find(Action::Skip, above, true).is_some();
        let tree = || path.ancestors().take_while(is_skipped).last();
        let path = (noted.len() >= MOST_EXACT)
            .then(tree)
            .flatten()
            .unwrap_or_else(|| path.clone());
        noted.insert(path.clone());
        // No failure of the store may stop a change that is not saved anyway.
        _ = store.note(&[Event::Uncovered(Uncovered {
            step: who.author.step,
            path,
            by: UncoveredBy::SkipRule,
            is_agents: who.agent.is_some(),
        })]);
    }
}
