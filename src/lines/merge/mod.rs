//! Applies the change from one text to another onto a third, which came from the first.
//!
//! Each hunk is placed by its lines if those are still there, and else by its words. Invariant: a
//! hunk is applied only where it is plain what is meant. Anything else is an overlap.

mod by_lines;
mod by_words;
mod context;
mod fit;
mod gaps;
mod indentation;
mod overlap;
mod soundness;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use super::align::Edit;
use super::blocks::line_edits;
use super::follow::Followed;
use super::text::{Lines, has_word, is_unended, line_ending};
use context::{Sides, Splice, spliced};
use overlap::Clash;
pub use overlap::Overlap;

/// What to do where later work and the change being taken back overlap.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum OnConflict {
    #[default]
    Stop,
    Markers,
    /// Keep what is there now.
    Ours,
    /// Take what was there before the step.
    Theirs,
}

#[derive(Debug, PartialEq, Eq)]
pub struct MergedText {
    pub text: Vec<u8>,
    pub overlaps: Vec<Overlap>,
}

/// Hunks that are placed together, and what they come to. `None` if they cannot be placed.
struct Placement {
    hunks: Vec<Edit>,
    splices: Option<Vec<Splice>>,
}

fn place(sides: &Sides<'_>, hunks: Vec<Edit>) -> Vec<Placement> {
    let mut placements = Vec::new();
    let base = &sides.followed.base;
    for group in hunks.chunk_by(|one, next| !has_word(base.get(one.old.end..next.old.start))) {
        let each = Vec::from_iter(group.iter().map(|hunk| Placement {
            hunks: vec![hunk.clone()],
            splices: by_lines::place(sides, hunk),
        }));
        let whole = Edit {
            old: group[0].old.start..group[group.len() - 1].old.end,
            new: group[0].new.start..group[group.len() - 1].new.end,
        };
        let has_failed = each.iter().any(|it| it.splices.is_none());
        match has_failed.then(|| by_words::place(sides, &whole)).flatten() {
            None => placements.extend(each),
            splices => placements.push(Placement {
                hunks: group.to_vec(),
                splices,
            }),
        }
    }
    placements
}

/// Which of the placements is nearest to a flaw in the text that they give together.
fn unsound(sides: &Sides<'_>, placements: &[Placement]) -> Option<usize> {
    let each = placements.iter().enumerate();
    let each =
        each.flat_map(|(at, it)| it.splices.iter().flatten().map(move |it| (it.clone(), at)));
    let mut all = Vec::from_iter(each);
    all.sort_by_key(|(it, _)| (it.range.start, it.range.end));
    let (splices, owners): (Vec<_>, Vec<_>) = all.into_iter().unzip();
    let ours = sides.followed.ours.text;
    let flaw = soundness::first_flaw(sides, &spliced(ours, 0..ours.len(), &splices))?;
    let (mut added, mut removed) = (0, 0);
    let distances = splices.iter().map(|Splice { range, text }| {
        let start = range.start + added - removed;
        (added, removed) = (added + text.len(), removed + range.len());
        flaw.abs_diff(flaw.clamp(start, start + text.len()))
    });
    distances.zip(owners).min().map(|(_, at)| at)
}

/// The overlaps. A hunk that was placed in one, or on top of another hunk, becomes a part of one.
fn settle(sides: &Sides<'_>, placements: &mut [Placement]) -> Vec<Clash> {
    loop {
        let failed = placements.iter().filter(|it| it.splices.is_none());
        let clashes = overlap::clashes(
            sides,
            &Vec::from_iter(failed.flat_map(|it| it.hunks.clone())),
        );
        let ours = &sides.followed.ours;
        let mut claims =
            Vec::from_iter(clashes.iter().map(|it| (ours.span(it.ours.clone()), None)));
        let mut losers = BTreeSet::new();
        for (at, placement) in placements.iter().enumerate() {
            let Some(splices) = &placement.splices else {
                continue;
            };
            claims.extend(splices.iter().map(|it| (it.range.clone(), Some(at))));
            let meets = |hunk: &Edit, clash: &Clash| {
                hunk.old.start < clash.base.end && clash.base.start < hunk.old.end
            };
            let is_inside = |hunk| clashes.iter().any(|clash| meets(hunk, clash));
            losers.extend(placement.hunks.iter().any(is_inside).then_some(at));
        }
        claims.sort_by_key(|(range, _)| (range.start, range.end));
        for pair in claims.windows(2).filter(|it| it[1].0.start < it[0].0.end) {
            losers.extend(pair.iter().filter_map(|(_, at)| *at));
        }
        if losers.is_empty() && clashes.is_empty() {
            losers.extend(unsound(sides, placements));
        }
        if losers.is_empty() {
            return clashes;
        }
        losers
            .into_iter()
            .for_each(|at| placements[at].splices = None);
    }
}

fn with_markers(overlap: &Overlap, before: &[u8], ending: &[u8], label: &str) -> Vec<u8> {
    let (mut text, last) = (Vec::new(), format!(">>>>>>> {label}"));
    let parts = [
        (before, overlap::FIRST_MARKER),
        (&overlap.ours, "======="),
        (&overlap.theirs, &last),
    ];
    for (at, (lines, marker)) in parts.into_iter().enumerate() {
        text.extend(if at > 0 { lines } else { &[] });
        text.extend(if is_unended(lines) { ending } else { &[] });
        text.extend([marker.as_bytes(), ending].concat());
    }
    text
}

/// Applies the change from `base` to `theirs` onto `ours`. `between` are versions on the way from
/// `base` to `ours`, oldest first, and may be none. `label` names theirs in markers.
pub fn merge_text(
    texts: [&[u8]; 3],
    between: &[&[u8]],
    on_conflict: OnConflict,
    label: &str,
) -> MergedText {
    merge_text_by(texts, between, &|_| on_conflict, label)
}

/// `before`, with as much of the change to `after` as the text `had` has.
pub fn with_part_in([before, after]: [&[u8]; 2], had: &[u8]) -> Vec<u8> {
    let without = merge_text([after, had, before], &[], OnConflict::Ours, "").text;
    merge_text([&without, before, had], &[], OnConflict::Ours, "").text
}

/// As `merge_text`, with a choice for each overlap.
pub fn merge_text_by(
    [base, ours, theirs]: [&[u8]; 3],
    between: &[&[u8]],
    choose: &dyn Fn(&Overlap) -> OnConflict,
    label: &str,
) -> MergedText {
    if base == ours || base == theirs || ours == theirs {
        let text = if base == ours { theirs } else { ours }.to_vec();
        let overlaps = Vec::new();
        return MergedText { text, overlaps };
    }
    let theirs = Lines::of(theirs);
    let hunks = line_edits(&Lines::of(base), &theirs).0;
    let focus = Vec::from_iter(hunks.iter().map(|hunk| hunk.old.clone()));
    let sides = Sides::new(Followed::new(base, between, ours, &focus), theirs, &hunks);
    let mut placements = place(&sides, hunks);
    let clashes = settle(&sides, &mut placements);
    let mut splices = Vec::from_iter(placements.into_iter().flat_map(|it| it.splices).flatten());
    let overlaps = overlap::describe(&sides, &clashes);
    for (clash, overlap) in clashes.iter().zip(&overlaps) {
        let range = sides.followed.ours.span(clash.ours.clone());
        let (before, ending) = (&ours[..range.start], line_ending(ours));
        let text = match choose(overlap) {
            OnConflict::Stop | OnConflict::Ours => continue,
            OnConflict::Markers => with_markers(overlap, before, ending, label),
            OnConflict::Theirs => {
                let kept: &[u8] = if clash.keeps_ours { &overlap.ours } else { &[] };
                let goes_on = !kept.is_empty() || range.end < ours.len();
                let ends = |is_needed| if is_needed { ending } else { &[] };
                let lead = ends(is_unended(before) && !overlap.theirs.is_empty());
                [
                    lead,
                    &overlap.theirs,
                    ends(goes_on && is_unended(&overlap.theirs)),
                    kept,
                ]
                .concat()
            }
        };
        splices.push(Splice { range, text });
    }
    splices.sort_by_key(|it| (it.range.start, it.range.end));
    let text = spliced(ours, 0..ours.len(), &splices);
    MergedText { text, overlaps }
}
