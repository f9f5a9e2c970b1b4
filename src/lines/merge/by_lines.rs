//! Places a hunk whose own lines are still there, whatever has happened beside them.

use std::ops::Range;

use super::context::{Sides, Splice};
use super::fit::{fits, leaves_loose_end};
use crate::lines::align::{Edit, end_of_previous, runs, start_of_next};
use crate::lines::follow::{ALIKE, Followed};
use crate::lines::moves::{LineKey, MOVE_WEIGHT};
use crate::lines::nesting::has_same_shape;
use crate::lines::text::{filled, has_word, is_blank, likeness, weight};

/// What is now between the lines that were on either side of `lines`, if both are unchanged.
fn between(followed: &Followed<'_>, lines: &Range<usize>) -> Option<Range<usize>> {
    let start = end_of_previous(&followed.same, lines.start)?;
    let end = start_of_next(&followed.same, lines.end, followed.ours.len())?;
    (start <= end).then_some(start..end)
}

/// Whether a line is still there to be known, changed or not. So are the two ends of the text.
fn is_recognisable(followed: &Followed<'_>, line: Option<usize>) -> bool {
    let Some(line) = line.filter(|&line| line < followed.base.len()) else {
        return true;
    };
    let is_alike = |heir| likeness(followed.base.line(line), followed.ours.line(heir)) >= ALIKE;
    followed.same[line].is_some() || followed.heirs[line].is_some_and(is_alike)
}

/// Where the lines are that were in one piece, if they still are. Which of several equal lines
/// without a word is which makes no difference.
fn whole(followed: &Followed<'_>, lines: Range<usize>) -> Option<Range<usize>> {
    let Followed {
        base, ours, same, ..
    } = followed;
    let mut words = lines.clone().filter(|&at| has_word(base.line(at)));
    let lead = words.next().unwrap_or(lines.start);
    let start = same[lead]?.checked_sub(lead - lines.start)?;
    let place = Some(start..start + lines.len()).filter(|it| it.end <= ours.len())?;
    let is_whole = words.all(|at| same[at] == Some(start + at - lines.start));
    (is_whole && ours.get(place.clone()) == base.get(lines)).then_some(place)
}

/// Where lines go back that were before line `at`. Nothing may have been added there, since the
/// order would be a guess.
fn point(followed: &Followed<'_>, at: usize) -> Option<usize> {
    let Followed {
        base,
        ours,
        same,
        heirs,
        ..
    } = followed;
    let place = end_of_previous(heirs, at)?;
    let neighbours = at.saturating_sub(1)..base.len().min(at + 1);
    let keeps_shape = |line: usize| {
        heirs[line].is_some_and(|heir| has_same_shape(base.line(line), ours.line(heir)))
    };
    let changed = Vec::from_iter(neighbours.clone().filter(|&line| same[line].is_none()));
    let is_known = match changed[..] {
        [line] if between(followed, &(line..line + 1)).is_some_and(|it| it.len() == 1) => true,
        _ => changed
            .iter()
            .all(|&line| is_recognisable(followed, Some(line))),
    };
    let is_one_place = start_of_next(heirs, at, ours.len()) == Some(place);
    (is_one_place && is_known && neighbours.into_iter().all(keeps_shape)).then_some(place)
}

/// Whether a line of `lines` that is gone from its place may only have moved.
fn turns_up_again(sides: &Sides<'_>, lines: Range<usize>) -> bool {
    let Followed {
        base, ours, same, ..
    } = &sides.followed;
    let gone = lines.filter(|&at| same[at].is_none() && has_word(base.line(at)));
    let gone = rustc_hash::FxHashSet::from_iter(gone.map(|at| LineKey::of(base.line(at))));
    let mut new = (0..ours.len()).filter(|&at| sides.ancestors[at].is_none());
    !gone.is_empty() && new.any(|at| gone.contains(&LineKey::of(ours.line(at))))
}

/// What is left of lines that are to go, if later work has only added others between them or
/// deleted some.
fn pieces(sides: &Sides<'_>, lines: Range<usize>) -> Option<Vec<Edit>> {
    let followed = &sides.followed;
    let pieces = runs(&followed.same, lines.clone());
    let starts = pieces.iter().map(|it| it.old.start).chain([lines.end]);
    let ends = [lines.start]
        .into_iter()
        .chain(pieces.iter().map(|it| it.old.end));
    for gone in ends.zip(starts).map(|(start, end)| start..end) {
        let is_spacing = is_blank(followed.base.get(gone.clone()));
        if !is_spacing && !between(followed, &gone)?.is_empty() {
            return None;
        }
    }
    let mut joined = Vec::<Edit>::new();
    for piece in pieces {
        match joined.last_mut() {
            Some(last) if piece.new.start < last.new.end => return None,
            Some(last) if is_blank(followed.ours.get(last.new.end..piece.new.start)) => {
                (last.old.end, last.new.end) = (piece.old.end, piece.new.end)
            }
            _ => joined.push(piece),
        }
    }
    Some(joined).filter(|_| !turns_up_again(sides, lines))
}

/// Whether the nearest filled line above, and the one below, is another than it was.
fn changed_sides(followed: &Followed<'_>, Edit { old, new }: &Edit) -> [bool; 2] {
    let [was, is] = [(&followed.base, old), (&followed.ours, new)].map(|(text, lines)| {
        let above = filled(text.get(0..lines.start)).next_back();
        [above, filled(text.get(lines.end..text.len())).next()]
    });
    [was[0] != is[0], was[1] != is[1]]
}

pub fn place(sides: &Sides<'_>, hunk: &Edit) -> Option<Vec<Splice>> {
    let (followed, old) = (&sides.followed, hunk.old.clone());
    let text = sides.theirs.get(hunk.new.clone());
    let found = (!old.is_empty())
        .then(|| whole(followed, old.clone()))
        .flatten();
    if found.is_none() && between(followed, &old).is_some_and(|now| followed.ours.get(now) == text)
    {
        let is_gone = old
            .clone()
            .all(|at| followed.same[at].is_none() || !has_word(followed.base.line(at)));
        if is_gone && !(text.is_empty() && turns_up_again(sides, old.clone())) {
            return Some(Vec::new());
        }
    }
    let places = match found {
        Some(new) => vec![Edit { old, new }],
        None if old.is_empty() => {
            let at = point(followed, old.start)?;
            vec![Edit { old, new: at..at }]
        }
        None if text.is_empty() => pieces(sides, old).filter(|all| !all.is_empty())?,
        None => return None,
    };
    let splice = |place: Edit| {
        let is_later = changed_sides(followed, &place);
        // A common line in the middle of what has been rewritten may be there by chance.
        let is_known = is_later != [true; 2]
            || weight(followed.ours.get(place.new.clone())) >= 2 * MOVE_WEIGHT
            || [place.old.start.checked_sub(1), Some(place.old.end)]
                .into_iter()
                .any(|line| is_recognisable(followed, line))
            || between(followed, &(place.old.start - 1..place.old.end + 1))
                .is_some_and(|it| it.len() == place.new.len() + 2);
        let is_loose = is_later[0] && leaves_loose_end(&followed.ours, place.new.clone(), text);
        (is_known && !is_loose && fits(&followed.ours, place.new.clone(), text, is_later)).then(
            || Splice {
                range: followed.ours.span(place.new),
                text: text.to_vec(),
            },
        )
    };
    places.into_iter().map(splice).collect()
}
