//! Chooses the step that `undo` takes back, and the one that `redo` puts back.

use std::collections::HashMap;

use super::{Goal, Target};
use crate::error::Result;
use crate::history::{Difference, History, PathChange, Split};
use crate::policy::git_index;
use crate::store::{Seq, StepId, StepKind, StepSpan};
use crate::sys::RelPath;

const LONGEST_INDEX: u64 = 256 << 20;

/// A step to act on, and the later ones that were passed over to reach it.
#[derive(Debug)]
pub struct Choice {
    pub step: StepSpan,
    /// The step whose paths go back: the same, or for a redo, the undo.
    pub reversed: StepSpan,
    pub goal: Goal,
    pub passed: Vec<StepSpan>,
}

#[derive(Debug, PartialEq, Eq)]
enum Weight {
    Nothing,
    /// It only refreshed git's index or wrote caches.
    Incidental,
    Real,
}

/// Whether a change is to a git index, and leaves what is staged as it was.
pub fn refreshes_index(history: &History, change: &PathChange) -> Result<bool> {
    let Some((before, after)) = change
        .before
        .as_ref()
        .zip(change.after.as_ref())
        .filter(|_| change.path.in_git_dir() && change.path.name() == "index")
    else {
        return Ok(false);
    };
    let staged = |node| {
        Ok::<_, crate::error::Error>(
            history.bytes(node, LONGEST_INDEX).split()?.ok().flatten().and_then(|bytes| git_index::parse(&bytes)),
        )
    };
    Ok(staged(before)?.is_some_and(|before| staged(after).is_ok_and(|after| after == Some(before))))
}

fn weight(history: &History, span: &StepSpan, scope: &RelPath) -> Result<Weight> {
    // Most steps show what they are in their first few changes.
    const FEW: usize = 64;
    let (mut caches, mut restored_outside) = (std::collections::HashSet::new(), false);
    history.index.of_step(span, |entry| {
        restored_outside |=
            span.step.kind != StepKind::Command && matches!(entry.event, crate::store::Event::Outside(_));
        caches.extend(entry.change().filter(|change| change.class.is_regenerable()).map(|change| change.path.clone()));
        Ok(())
    })?;
    if restored_outside {
        return Ok(Weight::Real);
    }
    for limit in [FEW, usize::MAX] {
        let (changes, is_partial) = history.step_changes(span, std::slice::from_ref(scope), limit)?;
        for change in &changes {
            let writes_cache =
                change.difference != Difference::Deleted && change.paths().all(|path| caches.contains(path));
            if span.step.kind != StepKind::Command || !(writes_cache || refreshes_index(history, change)?) {
                return Ok(Weight::Real);
            }
        }
        if !is_partial {
            return Ok(if changes.is_empty() { Weight::Nothing } else { Weight::Incidental });
        }
    }
    Ok(Weight::Incidental)
}

/// The paths of a step, as they were before it.
pub fn before(history: &History, span: &StepSpan, scope: &RelPath) -> Result<Goal> {
    let reach = history.reach(span, std::slice::from_ref(scope))?;
    Ok(Goal::partial(reach.into_iter().map(|reach| Target::as_it_was(reach.path, reach.before, reach.deep)).collect()))
}

/// Tracks, while going back through the steps, which are undone at present.
#[derive(Default)]
struct Undone(HashMap<StepId, bool>);

impl Undone {
    /// Returns false for an ordinary step.
    fn note(&mut self, span: &StepSpan, here: &RelPath) -> bool {
        let (StepKind::Undo { of, scope } | StepKind::Redo { of, scope }) = &span.step.kind else { return false };
        if here.within(scope) {
            self.0.entry(*of).or_insert(matches!(span.step.kind, StepKind::Undo { .. }));
        }
        true
    }

    fn has(&self, id: StepId) -> bool {
        self.0.get(&id) == Some(&true)
    }
}

pub fn undo(history: &History, scope: &RelPath) -> Result<Option<Choice>> {
    let (mut undone, mut passed) = (Undone::default(), Vec::new());
    for span in history.steps(Seq(0)) {
        let span = span?;
        if undone.note(&span, scope) || undone.has(span.step.id) {
            continue;
        }
        match weight(history, &span, scope)? {
            Weight::Nothing => {}
            Weight::Incidental => passed.push(span),
            Weight::Real => {
                return Ok(Some(Choice {
                    goal: before(history, &span, scope)?,
                    step: span.clone(),
                    reversed: span,
                    passed,
                }));
            }
        }
    }
    Ok(None)
}

/// The latest undo that still holds, unless real work has been done since.
pub fn redo(history: &History, scope: &RelPath) -> Result<Option<Choice>> {
    let (mut undone, mut passed) = (Undone::default(), Vec::new());
    for span in history.steps(Seq(0)) {
        let span = span?;
        if let StepKind::Undo { of, .. } = span.step.kind
            && !undone.0.contains_key(&of)
            && weight(history, &span, scope)? == Weight::Real
        {
            return Ok(Some(Choice {
                goal: before(history, &span, scope)?,
                step: history.step(of)?,
                reversed: span,
                passed,
            }));
        }
        if undone.note(&span, scope) {
            continue;
        }
        match weight(history, &span, scope)? {
            Weight::Nothing => {}
            Weight::Incidental => passed.push(span),
            Weight::Real => break,
        }
    }
    Ok(None)
}
