//! Pairs each deletion with the addition that makes it a rename.

use std::collections::HashMap;

use super::change::{Difference, PathChange};
use crate::error::Result;
use crate::history::History;
use crate::tree::{Mismatch, Node, Split};

/// The positions of a deletion and an addition.
type Pair = (usize, usize);

/// The addition is of the same inode, or else of the same file, which a save has given another inode on the way.
pub fn pair(history: &History, mut changes: Vec<PathChange>) -> Result<Vec<PathChange>> {
    let mut is_paired = vec![false; changes.len()];
    for find in [same_inodes, same_files] {
        for (from, to) in find(history, &changes)? {
            let (Some(before), Some(after)) = (changes[from].before.take(), &changes[to].after)
            else {
                continue;
            };
            let mismatch = history.mismatch(&before, after).split()?;
            let modified = !matches!(mismatch, Ok(None | Some(Mismatch::Attributes)));
            changes[to].difference = Difference::Renamed { modified };
            (changes[to].before, is_paired[from]) = (Some(before), true);
        }
    }
    let mut is_paired = is_paired.into_iter();
    changes.retain(|_| is_paired.next() == Some(false));
    Ok(changes)
}

/// The nodes that were deleted, or added, each with the position of its change.
fn halves(changes: &[PathChange], wanted: Difference) -> impl Iterator<Item = (usize, &Node)> {
    let all = changes.iter().enumerate();
    let of_kind = all.filter(move |(_, change)| change.difference == wanted);
    of_kind.filter_map(|(at, change)| Some((at, change.nodes().next()?)))
}

fn same_inodes(history: &History, changes: &[PathChange]) -> Result<Vec<Pair>> {
    let inode = |node: &Node| (node.meta.ino, node.meta.btime);
    let mut deleted: HashMap<_, _> = halves(changes, Difference::Deleted)
        .map(|(at, node)| (inode(node), (at, node)))
        .collect();
    let mut pairs = Vec::new();
    for (to, after) in halves(changes, Difference::Added) {
        if let Some((from, before)) = deleted.remove(&inode(after))
            && before.meta.kind() == after.meta.kind()
            && !is_reused(history, Node::in_order(before, after))?
        {
            pairs.push((from, to));
        }
    }
    Ok(pairs)
}

fn same_files(history: &History, changes: &[PathChange]) -> Result<Vec<Pair>> {
    let files = |wanted| halves(changes, wanted).filter(|(_, node)| node.meta.is_file());
    let until = files(Difference::Added).map(|(_, node)| node.at.seq).max();
    let Some(until) = until.filter(|_| files(Difference::Deleted).next().is_some()) else {
        return Ok(Vec::new());
    };
    let (renames, mut arrivals, mut pairs) = (history.renames(), HashMap::new(), Vec::new());
    for (to, after) in files(Difference::Added) {
        arrivals.insert(renames.place_now(&after.path, after.at.seq)?, (to, after));
    }
    for (from, before) in files(Difference::Deleted).filter(|(_, node)| node.at.seq < until) {
        let place = renames.whereabouts_at(&before.path, before.at.seq, until)?;
        if let Some((to, after)) = arrivals.remove(&place)
            && before.path != after.path
        {
            pairs.push((from, to));
        }
    }
    Ok(pairs)
}

/// Whether the early node's inode had died by the time of the late one, which has its number.
fn is_reused(history: &History, [early, late]: [&Node; 2]) -> Result<bool> {
    let mut died = false;
    history.follow(early, |seq, change| {
        died = seq <= late.at.seq && change.is_death();
        seq < late.at.seq
    })?;
    Ok(died)
}
