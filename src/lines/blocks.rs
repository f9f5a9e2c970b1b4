//! Finds blocks that have moved, and that a diff would take for others like them.
//!
//! When two functions with the same body change places, the shortest diff says that only their names
//! did. A line belongs with the heading that it stands under, so that diff is not true.

use std::hash::Hash;
use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};

use super::align::{self, Edit, Map};
use super::text::{Lines, depth, has_word, is_blank};

/// A heading or a table's name, under which lines stand without being indented.
fn is_title(line: &[u8]) -> bool {
    (line.starts_with(b"[") && line.trim_ascii_end().ends_with(b"]")) || line.starts_with(b"##")
}

/// The line `head`, those that stand under it, and the bracket that closes them.
fn block<'a>(head: usize, len: usize, line: impl Fn(usize) -> &'a [u8]) -> Range<usize> {
    let (level, has_title) = (depth(line(head)), is_title(line(head)));
    let is_under = |&at: &usize| match has_title {
        true => !is_title(line(at)),
        false => depth(line(at)) > level,
    };
    let mut below = (head + 1..len).filter(|&at| !is_blank(line(at)));
    let Some(last) = below.clone().take_while(is_under).last() else {
        return head..head + 1;
    };
    let closes = |&at: &usize| depth(line(at)) == level && !has_word(line(at));
    head..below.find(|&at| at > last).filter(closes).unwrap_or(last) + 1
}

/// Whether `map` takes a line of a block to another place than the block has gone `to`.
fn strays(map: &Map, from: &Range<usize>, to: &Range<usize>) -> bool {
    let mut places = map[from.clone()].iter().flatten();
    places.any(|place| !to.contains(place))
}

/// The blocks that `edits` part from their first lines, each with where it is now.
fn moved<'a, T: Hash + Eq>(
    edits: &[Edit],
    sides: [&[T]; 2],
    line: &impl Fn(usize, usize) -> &'a [u8],
) -> Vec<Edit> {
    let mut changed = FxHashMap::<&T, [Vec<usize>; 2]>::default();
    for Edit { old, new } in edits {
        for (side, lines) in [old, new].into_iter().enumerate() {
            for at in lines.clone().filter(|&at| has_word(line(side, at))) {
                changed.entry(&sides[side][at]).or_default()[side].push(at);
            }
        }
    }
    let once = changed
        .values()
        .filter(|it| it.iter().all(|at| at.len() == 1));
    let mut heads = Vec::from_iter(once.map(|[old, new]| [old[0], new[0]]));
    if heads.is_empty() {
        return Vec::new();
    }
    heads.sort_unstable();
    let map = align::map_of(edits, sides[0].len());
    let (back, mut found) = (align::inverse(&map, sides[1].len()), Vec::<Edit>::new());
    for head in heads {
        let [old, new] =
            [0, 1].map(|side| block(head[side], sides[side].len(), |at| line(side, at)));
        if !strays(&map, &old, &new) && !strays(&back, &new, &old) {
            continue;
        }
        let now = FxHashSet::from_iter(&sides[1][new.clone()]);
        let body = (old.start + 1..old.end).filter(|&at| has_word(line(0, at)));
        let kept = body.clone().filter(|&at| now.contains(&sides[0][at]));
        let is_apart = |it: &Edit| {
            it.old.end <= old.start && (it.new.end <= new.start || new.end <= it.new.start)
        };
        if 2 * kept.count() >= body.count().max(1) && found.iter().all(is_apart) {
            found.push(Edit { old, new });
        }
    }
    found
}

/// A diff of lines, and the moved blocks that it therefore has as removed and added. `line` is given
/// 0 for the old side or 1, and a number.
pub fn diff<'a, T: Hash + Eq>(
    sides: [&[T]; 2],
    line: impl Fn(usize, usize) -> &'a [u8],
) -> (Vec<Edit>, Vec<Edit>) {
    let edits = align::diff(sides[0], sides[1]);
    let moved = moved(&edits, sides, &line);
    if moved.is_empty() {
        return (edits, moved);
    }
    let mut keys = sides.map(|side| Vec::from_iter(side.iter().map(Ok)));
    for Edit { old, new } in &moved {
        for (side, lines) in [old, new].into_iter().enumerate() {
            lines
                .clone()
                .for_each(|at| keys[side][at] = Err((side, at)));
        }
    }
    (align::diff(&keys[0], &keys[1]), moved)
}

/// The same for two texts, with each edit where it takes in whole blocks.
pub fn line_edits(old: &Lines<'_>, new: &Lines<'_>) -> (Vec<Edit>, Vec<Edit>) {
    let all = [old.all(), new.all()];
    let (mut edits, moved) = diff([&all[0], &all[1]], |side, at| all[side][at]);
    if moved.is_empty() {
        align::slide_lines(&mut edits, [&all[0], &all[1]], |side, lines| {
            [old, new][side].get(lines)
        });
    }
    (edits, moved)
}
