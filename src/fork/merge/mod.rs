//! Works out what a checkout is to be once a fork's changes are in it.
//!
//! The base and one side are two instants of the fork's history. The other side is the checkout now,
//! where each file is found through the renames since. Only the finished draft becomes a goal, so a
//! conflict anywhere changes nothing.

mod bases;
mod changed;
mod displaced;
mod draft;
mod files;
mod links;
mod places;
mod sides;
mod targets;

pub use bases::{Bases, bases};
pub use changed::{changed, prefer_newer};
pub use draft::Conflict;
pub use sides::{Base, Sides};

use crate::changes::PathChange;
use crate::error::Result;
use crate::rewind::Goal;
use crate::rewind::choices::Choices;

pub struct Merge {
    pub goal: Goal,
    pub conflicts: Vec<Conflict>,
    /// Ignored logs that both sides have changed. They stay as they are.
    pub kept_logs: Vec<crate::sys::RelPath>,
    has_merged_lines: bool,
}

/// `changes` are the fork's since the last of its bases.
pub fn merge(sides: &Sides<'_>, changes: &[PathChange], choices: &Choices) -> Result<Merge> {
    let changes = &displaced::without_moves_to_copies(sides.theirs, changes, sides.upto.seq)?;
    let by_name = attempt(sides, changes, choices, false)?;
    if by_name.conflicts.is_empty() && !by_name.has_merged_lines {
        return Ok(by_name);
    }
    // The two sides may have meant different files by one name.
    let changes = displaced::with_hidden_renames(sides.theirs, changes, sides.upto.seq)?;
    let by_file = attempt(sides, &changes, choices, true)?;
    if by_file.conflicts.is_empty() {
        return Ok(by_file);
    }
    Ok(std::cmp::min_by_key(by_name, by_file, |it| {
        it.conflicts.len()
    }))
}

fn attempt(
    sides: &Sides<'_>,
    changes: &[PathChange],
    choices: &Choices,
    follows_displaced: bool,
) -> Result<Merge> {
    let changes = &changed::without_skipped_moves(sides, changes);
    let mut draft = draft::MergeDraft::new(sides, changes, choices.clone());
    draft.follows_displaced = follows_displaced;
    draft.take_in(changes)?;
    let targets = draft.targets()?;
    draft
        .conflicts
        .sort_by(|one, other| one.path.cmp(&other.path));
    Ok(Merge {
        goal: Goal::partial(targets),
        conflicts: draft.conflicts,
        kept_logs: draft.kept_logs,
        has_merged_lines: draft.has_merged_lines,
    })
}
