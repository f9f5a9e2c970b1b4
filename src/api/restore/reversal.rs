//! What a revert records of the changes that it takes back, so that their prompts get their state.

use std::collections::HashSet;

use crate::changes::{PathChange, leaves};
use crate::history::{History, RegenerableTrees};
use crate::rewind::Plan;
use crate::rewind::choices::Choices;
use crate::rewind::merge::OnConflict;
use crate::rewind::rejection::Rejection;
use crate::rewind::revert::Conflict;
use crate::store::{Reversal, Seq};
use crate::sys::RelPath;

/// The paths of some changes, with one for all that lie in a regenerable tree.
pub(super) fn paths_of(history: &History, changes: &[PathChange]) -> Vec<RelPath> {
    let (mut trees, mut paths) = (RegenerableTrees::new(history), HashSet::new());
    for change in leaves(changes) {
        match change.regenerable_tree(&mut trees) {
            Some(tree) => _ = paths.insert(tree),
            None => paths.extend(change.paths().cloned()),
        }
    }
    RelPath::outermost(&paths)
}

/// Has it cover only these changes.
pub(super) fn keep_to(history: &History, reversal: &mut Reversal, rejections: Vec<Rejection>) {
    let mut changes = Vec::new();
    for (change, hunks) in rejections.into_iter().flat_map(|it| it.changes) {
        reversal.partly.extend(hunks.map(|_| change.path.clone()));
        changes.push(change);
    }
    let paths = paths_of(history, &changes).into_iter();
    reversal.paths = paths.map(|path| (path, Seq(0))).collect();
}

/// What is there now stays where a conflict is settled for it, or beside markers.
pub(super) fn leave_out(
    reversal: &mut Reversal,
    conflicts: &[Conflict],
    choices: &Choices,
    plan: &Plan,
) {
    let inside = conflicts.iter().filter(|conflict| !conflict.is_outside);
    for Conflict { path, .. } in
        inside.filter(|it| !it.settlement(choices).is_all(OnConflict::Theirs))
    {
        match plan.summary.contains_key(path) {
            true => reversal.partly.push(path.clone()),
            false => reversal.except.push(path.clone()),
        }
    }
}
