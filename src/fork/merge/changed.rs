//! What has been done in a fork: its changes, without git's files and what tools can make again.

use std::collections::{BTreeSet, HashMap};

use super::sides::Sides;
use crate::changes::{self, Difference, PathChange};
use crate::error::Result;
use crate::fork::listing::is_worktree_pointer;
use crate::fork::relocate::is_generated;
use crate::history::{History, RegenerableTrees, Selection};
use crate::policy::{Action, Rules};
use crate::store::Instant;
use crate::sys::RelPath;
use crate::tree::Node;

/// `tracked` are the paths that git tracks in it, which count wherever they lie.
pub fn changed(
    history: &History,
    (top, tracked): (&RelPath, &[RelPath]),
    [base, upto]: [Instant; 2],
    rules: &Rules,
) -> Result<Vec<PathChange>> {
    let mut known = HashMap::new();
    let mut is_left_out = |path: &RelPath| {
        let mut dirs = path
            .ancestors()
            .take_while(|dir| dir != top && dir.within(top));
        dirs.any(|dir| {
            *known.entry(dir.clone()).or_insert_with(|| {
                let was_there = |path: &RelPath| matches!(history.node(path, base), Ok(Some(_)));
                let dot_git = history.file_at(&dir.join(".git"), upto).ok().flatten();
                is_generated(&dir, |path| history.is_live(path) || was_there(path))
                    || dot_git.is_some_and(|pointer| is_worktree_pointer(&pointer))
            })
        })
    };
    let of = |paths: Vec<RelPath>, skips_regenerable| {
        let selection = Selection {
            top: top.clone(),
            skips_regenerable,
            skips_git: true,
            ..Selection::of(paths)
        };
        changes::by_every_name(history, [base, upto], &selection)
    };
    let is_ruled_out = |path: &RelPath| {
        let rule = |path: &RelPath, is_dir| rules.find(Action::Regenerable, path, is_dir);
        rule(path, false).is_some() && rule(top, true).is_none()
    };
    let mut changes = Vec::new();
    for change in of(vec![top.clone()], true)? {
        let is_dir = change.is_dir();
        changes.extend(counted_part(change, |path| {
            let dir = if is_dir { path.clone() } else { path.parent() };
            !is_left_out(&dir) && !is_ruled_out(path)
        }));
    }
    let mut trees = RegenerableTrees::new(history);
    let tracked = tracked.iter().map(|path| top.join(path.as_path()));
    let hidden = Vec::from_iter(tracked.filter(|path| {
        let tree = trees.holding(&path.parent(), upto);
        tree.is_some_and(|tree| !top.within(&tree))
            || is_left_out(&path.parent())
            || is_ruled_out(path)
    }));
    if !hidden.is_empty() {
        changes.extend(of(hidden, false)?);
    }
    Ok(changes)
}

/// A move out of what is left out is an addition, since no merge has brought the file. A move into it is a deletion.
fn counted_part(
    change: PathChange,
    mut counts: impl FnMut(&RelPath) -> bool,
) -> Option<PathChange> {
    let new_counts = counts(&change.path);
    let old = change.paths().find(|path| **path != change.path);
    match (old.map_or(new_counts, counts), new_counts) {
        (true, true) => Some(change),
        (true, false) => change.before.map(PathChange::deleted),
        (false, true) => change.after.map(PathChange::added),
        (false, false) => None,
    }
}

/// The same for the paths that only the checkout skips. The plan leaves those alone, so no move may begin or end there.
pub(super) fn without_skipped_moves(sides: &Sides<'_>, changes: &[PathChange]) -> Vec<PathChange> {
    let is_skipped = |node: &Node, their_top: &RelPath| {
        let here = node.path.rebased(their_top, sides.top);
        here.is_some_and(|here| sides.skips(&here, node.is_dir()))
    };
    let (tops, mut all) = (sides.their_tops(), Vec::new());
    for change in changes {
        match (&change.difference, &change.before, &change.after) {
            (Difference::Renamed { .. }, Some(old), Some(new))
                if is_skipped(old, &tops[0]) || is_skipped(new, &tops[1]) =>
            {
                all.push(PathChange::deleted(old.clone()));
                all.push(PathChange::added(new.clone()));
            }
            _ => all.push(change.clone()),
        }
    }
    all
}

/// Has the changes of `files` count from a later base: `newer` are all the changes since that one.
/// A file that the fork has moved keeps the older base, by which it is found.
pub fn prefer_newer(
    changes: &mut Vec<PathChange>,
    newer: Vec<PathChange>,
    files: &BTreeSet<RelPath>,
) {
    let is_move = |change: &&PathChange| change.paths().any(|path| *path != change.path);
    let moves = changes.iter().chain(&newer).filter(is_move);
    let moved = BTreeSet::from_iter(moves.flat_map(PathChange::paths).cloned());
    let is_meant = |change: &PathChange| {
        !change.is_dir()
            && files.contains(&change.path)
            && !change.path.ancestors().any(|path| moved.contains(&path))
    };
    changes.retain(|change| !is_meant(change));
    changes.extend(newer.into_iter().filter(is_meant));
}
