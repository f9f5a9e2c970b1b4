//! Finds the steps that cancel each other, as an edit and its undo do, or `git stash` and `git stash pop`.

use std::collections::{HashMap, HashSet};

use super::fate::{Fate, Fates};
use crate::changes::{self, PathChange};
use crate::error::Result;
use crate::history::{History, Selection};
use crate::store::{StepId, StepSpan};
use crate::sys::RelPath;

/// A file that goes back to a version is looked for among this many of its last ones.
const LOOKBACK: usize = 8;

fn ends_as_began(history: &History, first: &PathChange, last: &PathChange) -> bool {
    let is_known = !first.is_unknown() && !last.is_unknown();
    is_known
        && match (&first.before, &last.after) {
            (Some(old), Some(new)) => {
                old.path == new.path && matches!(history.mismatch(old, new), Ok(None))
            }
            (old, new) => old.is_none() && new.is_none(),
        }
}

/// Leaves those of `spans` whose changes to `paths` still show.
pub fn drop_cancelled(
    history: &History,
    fates: &Fates<'_>,
    spans: &mut Vec<StepSpan>,
    paths: Vec<RelPath>,
) -> Result<()> {
    if spans.len() < 2 {
        return Ok(());
    }
    let (selection, mut cancelled) = (Selection::named(paths), HashSet::new());
    let mut files = HashMap::<RelPath, Vec<(StepId, PathChange)>>::new();
    let mut in_order = Vec::from_iter(spans.iter());
    in_order.sort_by_key(|span| span.last);
    for span in &in_order {
        for change in changes::of_step(history, span, &selection)? {
            let earlier = change.paths().next().and_then(|old| files.remove(old));
            let (mut earlier, path) = (earlier.unwrap_or_default(), change.path.clone());
            let recent = earlier.len().saturating_sub(LOOKBACK)..earlier.len();
            match recent
                .rev()
                .find(|&at| ends_as_began(history, &earlier[at].1, &change))
            {
                Some(at) => {
                    cancelled.extend(earlier.drain(at..).map(|(step, _)| step));
                    cancelled.insert(span.step.id);
                }
                None => earlier.push((span.step.id, change)),
            }
            files.entry(path).or_default().extend(earlier);
        }
    }
    for (step, _) in files.values().flatten() {
        cancelled.remove(step);
    }
    // Other work may lie between a step and its revert.
    let mut gone = HashSet::new();
    for span in in_order {
        let id = span.step.id;
        let taken_back = fates.taken_back_by(id);
        if taken_back.is_some_and(|steps| steps.is_subset(&gone))
            || fates.of(std::slice::from_ref(span))? == Fate::Gone
        {
            gone.insert(id);
        }
    }
    spans.retain(|span| !cancelled.contains(&span.step.id) && !gone.contains(&span.step.id));
    Ok(())
}
