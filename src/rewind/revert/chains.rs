//! Joins a long chain of edits to one file into one change.
//!
//! To take back an edit, its lines are followed through every later version. Edit by edit, that would
//! cost the square of their number.

use std::collections::{HashMap, HashSet};

use crate::changes::{Difference, PathChange};
use crate::error::Result;
use crate::history::History;
use crate::rewind::rejection::Rejection;
use crate::sys::RelPath;

/// A shorter chain is taken back edit by edit, so that a conflict names the very step.
const LONG: usize = 8;

/// The positions of a rejection, and of a change in that.
type Position = (usize, usize);

fn is_plain_edit(change: &PathChange) -> bool {
    let is_in_place = matches!(
        change.difference,
        Difference::Modified | Difference::Attributes
    );
    is_in_place && change.is_edit() && !change.path.in_git_dir()
}

/// Whether the later edit began with the very version that the earlier one left. History has a doubt,
/// and no version, for a file that has changed unseen in between.
fn leads_to(earlier: &PathChange, later: &PathChange) -> bool {
    let Some((left, found)) = earlier.after.as_ref().zip(later.before.as_ref()) else {
        return false;
    };
    left.meta == found.meta && left.next_record() == found.next_record()
}

/// `rejections` are newest first. The joined change takes the place of the newest.
pub fn join_long_chains(history: &History, rejections: &mut [Rejection]) -> Result<()> {
    let change_at = |(rejection, change): Position| &rejections[rejection].changes[change].0;
    let (mut open, mut chains) = (HashMap::<&RelPath, Vec<Position>>::new(), Vec::new());
    for (outer, rejection) in rejections.iter().enumerate() {
        for (inner, (change, hunks)) in rejection.changes.iter().enumerate() {
            let is_link = hunks.is_none() && is_plain_edit(change);
            let chain = open.entry(&change.path).or_default();
            if (chain.last()).is_some_and(|&at| !is_link || !leads_to(change, change_at(at))) {
                chains.push(std::mem::take(chain));
            }
            chain.extend(is_link.then_some((outer, inner)));
        }
    }
    chains.extend(open.into_values());
    let (mut joined, mut dropped) = (Vec::new(), HashSet::<Position>::new());
    for chain in chains.into_iter().filter(|chain| chain.len() >= LONG) {
        let (newest, oldest) = (chain[0], chain[chain.len() - 1]);
        let (before, after) = (&change_at(oldest).before, &change_at(newest).after);
        match PathChange::between(history, before.clone(), after.clone())? {
            Some(whole) if whole.is_unknown() => {}
            Some(whole) => {
                dropped.extend(&chain[1..]);
                joined.push((newest, whole));
            }
            None => dropped.extend(&chain),
        }
    }
    for ((rejection, change), whole) in joined {
        rejections[rejection].changes[change].0 = whole;
    }
    for (outer, rejection) in rejections.iter_mut().enumerate() {
        let mut positions = (0..).map(|inner| (outer, inner));
        let is_dropped = |at: Position| dropped.contains(&at);
        (rejection.changes).retain(|_| !positions.next().is_some_and(is_dropped));
    }
    Ok(())
}
