//! Lines up two sequences, and says where they differ.

use std::hash::Hash;
use std::ops::Range;
use std::time::{Duration, Instant};

use similar::{Algorithm, DiffTag};

use super::nesting::Nesting;
use super::text::{depth, is_blank};

/// After this long, more counts as replaced than was. That can only add conflicts.
const PATIENCE: Duration = Duration::from_secs(5);
/// An edit is tried at no more places than this on either side.
const FURTHEST_SLIDE: usize = 100;

/// What was in `old` gave way to what is in `new`. Either may be empty.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Edit {
    pub old: Range<usize>,
    pub new: Range<usize>,
}

/// For each item of one sequence, its place in another.
pub type Map = Vec<Option<usize>>;

/// In order, and with something unchanged between any two.
pub fn diff<T: Hash + Eq>(old: &[T], new: &[T]) -> Vec<Edit> {
    let head = old.iter().zip(new).take_while(|(a, b)| a == b).count();
    let rests = old[head..].iter().rev().zip(new[head..].iter().rev());
    let tail = rests.take_while(|(a, b)| a == b).count();
    let (old, new) = (&old[head..old.len() - tail], &new[head..new.len() - tail]);
    let deadline = Some(Instant::now() + PATIENCE);
    let (mut edits, mut at) = (Vec::new(), (head, head));
    for op in similar::capture_diff_slices_deadline(Algorithm::Patience, old, new, deadline) {
        let old = at.0..at.0 + op.old_range().len();
        let new = at.1..at.1 + op.new_range().len();
        at = (old.end, new.end);
        if op.tag() != DiffTag::Equal {
            push(&mut edits, Edit { old, new }, |between| between.is_empty());
        }
    }
    edits
}

/// Adds an edit, as a part of the last one if the old items between the two `join` them.
pub fn push(edits: &mut Vec<Edit>, edit: Edit, join: impl FnOnce(Range<usize>) -> bool) {
    match edits.last_mut() {
        Some(last) if join(last.old.end..edit.old.start) => {
            (last.old.end, last.new.end) = (edit.old.end, edit.new.end)
        }
        _ => edits.push(edit),
    }
}

/// A plain insertion or deletion among repeated items could be at several places. This moves each
/// to the one of least `cost`, which is given 0 for the old sequence or 1, and the items.
pub fn slide<T: Eq, C: Ord>(
    edits: &mut [Edit],
    sides: [&[T]; 2],
    cost: impl Fn(usize, Range<usize>) -> C,
) {
    for at in 0..edits.len() {
        let Edit { old, new } = edits[at].clone();
        let (side, own) = match (old.is_empty(), new.is_empty()) {
            (true, _) => (1, new.clone()),
            (_, true) => (0, old.clone()),
            _ => continue,
        };
        let floor = at.checked_sub(1).map_or(0, |last| edits[last].old.end + 1);
        let ceiling = (edits.get(at + 1)).map_or(sides[0].len(), |next| next.old.start - 1);
        let repeats = |from: usize| sides[side][from] == sides[side][from + own.len()];
        let room = [old.start - floor, ceiling - old.end].map(|it| it.min(FURTHEST_SLIDE));
        let up = (1..=room[0]).take_while(|by| repeats(own.start - by));
        let down = (0..room[1]).take_while(|by| repeats(own.start + by));
        let (up, down) = (up.count(), down.count());
        let moved = |range: &Range<usize>, by: usize| range.start - up + by..range.end - up + by;
        let places = (0..=up + down).rev().filter(|_| up + down > 0);
        if let Some(by) = places.min_by_key(|&by| cost(side, moved(&own, by))) {
            let (old, new) = (moved(&old, by), moved(&new, by));
            edits[at] = Edit { old, new };
        }
    }
}

/// `slide` for lines, towards whole blocks. `text` gives some lines of a side.
pub fn slide_lines<'a, T: Eq>(
    edits: &mut [Edit],
    sides: [&[T]; 2],
    text: impl Fn(usize, Range<usize>) -> &'a [u8],
) {
    slide(edits, sides, |side, lines| {
        let line = |at: usize| text(side, at..at + 1);
        let mut rest = (lines.end..sides[side].len()).map(line);
        let first = lines.clone().map(line).find(|line| !is_blank(line));
        let next = rest.find(|line| !is_blank(line));
        let is_break = |at: usize| {
            at == 0 || at == sides[side].len() || is_blank(line(at - 1)) || is_blank(line(at))
        };
        (
            Nesting::of(text(side, lines.clone())).unmatched(),
            first.map_or(0, depth) + next.map_or(0, depth),
            u8::from(!is_break(lines.start)) + u8::from(!is_break(lines.end)),
            is_blank(line(lines.start)),
        )
    });
}

pub fn map_of(edits: &[Edit], old_len: usize) -> Map {
    let (mut map, mut next) = (Map::with_capacity(old_len), 0);
    for edit in edits {
        map.extend((next..edit.new.start).map(Some));
        map.resize(edit.old.end, None);
        next = edit.new.end;
    }
    map.extend((next..).take(old_len - map.len()).map(Some));
    map
}

/// The reverse of `map_of`, for a map that keeps the order.
pub fn edits_of(map: &Map, new_len: usize) -> Vec<Edit> {
    let (mut edits, mut at) = (Vec::new(), (0, 0));
    for (old, new) in pairs(map).chain([(map.len(), new_len)]) {
        if (old, new) != at {
            let (old, new) = (at.0..old, at.1..new);
            edits.push(Edit { old, new });
        }
        at = (old + 1, new + 1);
    }
    edits
}

pub fn pairs(map: &Map) -> impl Iterator<Item = (usize, usize)> {
    let all = map.iter().enumerate();
    all.filter_map(|(old, new)| Some((old, (*new)?)))
}

pub fn inverse(map: &Map, new_len: usize) -> Map {
    let mut back = vec![None; new_len];
    pairs(map).for_each(|(old, new)| back[new] = Some(old));
    back
}

/// Where the item before `at` has gone to end. The start of a sequence stays its start.
pub fn end_of_previous(map: &Map, at: usize) -> Option<usize> {
    match at {
        0 => Some(0),
        _ => map[at - 1].map(|place| place + 1),
    }
}

/// Where the item at `at` has gone. The end of a sequence stays its end.
pub fn start_of_next(map: &Map, at: usize, new_len: usize) -> Option<usize> {
    map.get(at).copied().unwrap_or(Some(new_len))
}

/// The stretches of `range` that are still in one piece, each with where it is now.
pub fn runs(map: &Map, range: Range<usize>) -> Vec<Edit> {
    let mut runs = Vec::<Edit>::new();
    for (old, new) in range.filter_map(|old| Some((old, map[old]?))) {
        match runs.last_mut() {
            Some(run) if (run.old.end, run.new.end) == (old, new) => {
                (run.old.end, run.new.end) = (old + 1, new + 1)
            }
            _ => runs.push(Edit {
                old: old..old + 1,
                new: new..new + 1,
            }),
        }
    }
    runs
}
