//! Works out which lines of ours are in the way of hunks that cannot be placed, and no others.

use std::collections::BTreeSet;
use std::ops::Range;

use super::context::Sides;
use super::fit::annotates;
use super::indentation::Indentation;
use crate::lines::align::{self, Edit};
use crate::lines::descent::rewrites;
use crate::lines::follow::{Followed, pair};
use crate::lines::nesting::Nesting;
use crate::lines::text::{Lines, depth, filled, is_blank};

/// Lines of ours, and those of theirs that would take their place.
pub struct Clash {
    pub base: Range<usize>,
    pub ours: Range<usize>,
    pub theirs: Range<usize>,
    /// None of ours came from these lines of the base, so theirs can go in beside them.
    pub keeps_ours: bool,
}

/// A place that both sides have changed.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct Overlap {
    /// The first line of ours, from 1.
    pub line: usize,
    pub ours: Vec<u8>,
    pub theirs: Vec<u8>,
    /// The lines of ours that are later work, and that taking theirs drops.
    pub dropped: Vec<u8>,
    /// The versions that changed it, by their place in `between`. One more stands for ours.
    pub changed_in: BTreeSet<usize>,
    /// Ours has, or lies between, the markers of an earlier merge.
    pub has_markers: bool,
}

/// Which lines of ours came from which of the base, both ways. A formatter splits and joins them.
struct Kinship {
    heirs: Vec<BTreeSet<usize>>,
    forebears: Vec<BTreeSet<usize>>,
}

impl Kinship {
    fn of(sides: &Sides<'_>) -> Self {
        let (followed, tokens) = (&sides.followed, sides.followed.tokens());
        let mut kin = Self {
            heirs: vec![BTreeSet::new(); followed.base.len()],
            forebears: vec![BTreeSet::new(); followed.ours.len()],
        };
        align::pairs(&followed.same).for_each(|(from, to)| kin.link(from, to));
        // Tokens that were replaced in the middle of a line are on that line too.
        let edits = align::edits_of(&tokens.map, tokens.ours.len()).into_iter();
        let replaced = edits.filter(|it| !it.old.is_empty() && !it.new.is_empty());
        let ends = replaced.flat_map(|Edit { old, new }| {
            let first = (!tokens.ours.breaks_at(new.start)).then_some((old.start, new.start));
            let last = (!tokens.ours.breaks_at(new.end)).then_some((old.end - 1, new.end - 1));
            first.into_iter().chain(last)
        });
        for (from, to) in align::pairs(&tokens.map).chain(ends) {
            let (from, to) = (tokens.base.list[from].line, tokens.ours.list[to].line);
            if followed.same[from].is_none() && sides.ancestors[to].is_none() {
                kin.link(from, to);
            }
        }
        for (from, to) in align::pairs(&followed.heirs) {
            if kin.heirs[from].is_empty() && kin.forebears[to].is_empty() {
                kin.link(from, to);
            }
        }
        kin
    }

    fn link(&mut self, from: usize, to: usize) {
        self.heirs[from].insert(to);
        self.forebears[to].insert(from);
    }

    fn heirs_of(&self, lines: Range<usize>) -> BTreeSet<usize> {
        self.heirs[lines].iter().flatten().copied().collect()
    }

    /// `lines` and those that have been joined with them.
    fn widen(&self, mut lines: Range<usize>) -> Range<usize> {
        loop {
            let heirs = self.heirs_of(lines.clone());
            let all = heirs.iter().flat_map(|&heir| &self.forebears[heir]);
            let wider = all.fold(lines.clone(), |it, &at| {
                it.start.min(at)..it.end.max(at + 1)
            });
            if wider == lines {
                return lines;
            }
            lines = wider;
        }
    }

    fn is_new(&self, line: usize) -> bool {
        self.forebears.get(line).is_some_and(BTreeSet::is_empty)
    }
}

/// The lines of ours that go with the heirs `own`: the pieces of a line that was split, and, if nothing
/// takes the place of the heirs, the new lines that cannot do without them.
fn with_dependants(
    sides: &Sides<'_>,
    kin: &Kinship,
    own: &BTreeSet<usize>,
    is_removal: bool,
) -> BTreeSet<usize> {
    let ours = &sides.followed.ours;
    let filled_own = own.iter().filter(|&&at| !is_blank(ours.line(at)));
    let level = filled_own
        .map(|&at| depth(ours.line(at)))
        .min()
        .unwrap_or(usize::MAX);
    let (mut all, mut so_far) = (own.clone(), Vec::new());
    for &at in own {
        so_far.extend(ours.line(at));
        let new = at + 1..(at + 1..).find(|&it| !kin.is_new(it)).unwrap_or(at + 1);
        let (text, is_inside) = (ours.get(new.clone()), own.contains(&new.end));
        if new.is_empty() {
            continue;
        }
        let is_split = is_inside && !kin.forebears[at].is_disjoint(&kin.forebears[new.end]);
        let is_enclosed = is_removal && is_inside && Nesting::of(&so_far).unmatched() > 0;
        if is_split
            || is_enclosed
            || (is_inside && (is_blank(text) || Nesting::of(text).unmatched() > 0))
        {
            all.extend(new);
        } else if is_removal {
            let is_deeper = |&it: &usize| is_blank(ours.line(it)) || depth(ours.line(it)) > level;
            let end = new
                .clone()
                .take_while(is_deeper)
                .filter(|&it| !is_blank(ours.line(it)))
                .last();
            all.extend(end.into_iter().flat_map(|end| new.start..=end));
        }
    }
    let first = own
        .first()
        .filter(|&&at| is_removal && !is_blank(ours.line(at)));
    let above = (0..first.copied().unwrap_or(0)).rev();
    all.extend(above.take_while(|&at| kin.is_new(at) && annotates(ours.line(at))));
    all
}

/// The clashes of one `region` of the base and of theirs.
fn split(sides: &Sides<'_>, kin: &Kinship, region: Edit) -> Vec<Clash> {
    let Followed { base, ours, .. } = &sides.followed;
    let own = kin.heirs_of(region.old.clone());
    if own.is_empty() {
        let start = kin.heirs[..region.old.start]
            .iter()
            .rev()
            .find_map(BTreeSet::last);
        let start = start.map_or(0, |line| line + 1);
        let end = (start..).find(|&at| !kin.is_new(at)).unwrap_or(start);
        return vec![Clash {
            base: region.old,
            ours: start..end,
            theirs: region.new,
            keeps_ours: true,
        }];
    }
    let is_removal = filled(sides.theirs.get(region.new.clone()))
        .next()
        .is_none();
    let all = Vec::from_iter(with_dependants(sides, kin, &own, is_removal));
    let texts = [(base, &region.old), (&sides.theirs, &region.new)];
    let [old, new] =
        texts.map(|(text, lines)| Vec::from_iter(lines.clone().map(|at| text.line(at))));
    let (paired, mut clashes) = (pair(&old, &new), Vec::<Clash>::new());
    // Later work between two runs stays, so the lines of theirs are shared out around it.
    for run in all.chunk_by(|one, next| one + 1 == *next) {
        let mut start = region.new.start;
        if let Some(last) = clashes.last_mut() {
            let from = run.iter().find_map(|&at| kin.forebears[at].first());
            let rest = &paired[from.map_or(paired.len(), |from| from - region.old.start)..];
            let cut = rest.iter().flatten().next().map(|at| region.new.start + at);
            start = cut.unwrap_or(region.new.end).max(last.theirs.start);
            last.theirs.end = start;
        }
        clashes.push(Clash {
            base: region.old.clone(),
            ours: run[0]..ours.len().min(run[run.len() - 1] + 1),
            theirs: start..region.new.end,
            keeps_ours: false,
        });
    }
    // A blank line that later work has parted from the rest is in nobody's way.
    let is_spacing = |it: &Clash| it.theirs.is_empty() && is_blank(ours.get(it.ours.clone()));
    if !clashes.iter().all(is_spacing) {
        clashes.retain(|it| !is_spacing(it));
    }
    clashes
}

/// `hunks` are in order. The clashes are in the order of ours, and do not overlap there.
pub fn clashes(sides: &Sides<'_>, hunks: &[Edit]) -> Vec<Clash> {
    if hunks.is_empty() {
        return Vec::new();
    }
    let (kin, mut regions) = (Kinship::of(sides), Vec::<Edit>::new());
    for hunk in hunks {
        // What comes back between two lines that are one by now is about both.
        let at = hunk.old.start;
        let is_joined = hunk.old.is_empty()
            && (1..kin.heirs.len()).contains(&at)
            && !kin.heirs[at - 1].is_disjoint(&kin.heirs[at]);
        let old = kin.widen(if is_joined {
            at - 1..at + 1
        } else {
            hunk.old.clone()
        });
        let start = (old.start < hunk.old.start)
            .then(|| sides.in_theirs[old.start])
            .flatten();
        let end = (old.end > hunk.old.end)
            .then(|| sides.in_theirs[old.end - 1])
            .flatten();
        let new = start.unwrap_or(hunk.new.start)..end.map_or(hunk.new.end, |last| last + 1);
        let mut region = Edit { old, new };
        while let Some(last) = regions.pop_if(|last| region.old.start < last.old.end) {
            let both = |a: Range<usize>, b: Range<usize>| a.start.min(b.start)..a.end.max(b.end);
            (region.old, region.new) = (both(last.old, region.old), both(last.new, region.new));
        }
        regions.push(region);
    }
    let mut clashes = Vec::from_iter(regions.into_iter().flat_map(|it| split(sides, &kin, it)));
    clashes.sort_by_key(|it| (it.ours.start, !it.keeps_ours));
    let mut end = 0;
    for at in 0..clashes.len() {
        let next = clashes.get(at + 1).map_or(usize::MAX, |it| it.ours.start);
        let clash = &mut clashes[at];
        let last = if clash.keeps_ours {
            clash.ours.end.min(next)
        } else {
            clash.ours.end
        };
        clash.ours = clash.ours.start.max(end)..last.max(end);
        end = clash.ours.end;
    }
    clashes
}

/// For each line of ours, the version that last wrote it. Also, for each line of the base, the one
/// that first changed or removed it. A new layout does not count.
fn writers(followed: &Followed<'_>) -> [Vec<Option<usize>>; 2] {
    let mut lines = Vec::from_iter((0..followed.base.len()).map(|at| (None, at..at + 1)));
    let (mut last, mut removers) = (followed.base.text, vec![None; lines.len()]);
    for &(version, text) in &followed.route {
        for rewrite in rewrites(last, text).into_iter().rev() {
            let inherit = |source: &Option<Range<usize>>| {
                let old = source
                    .as_ref()
                    .map(|source| lines[source.clone()].iter().cloned());
                let both = old.and_then(|old| {
                    old.reduce(|a, b| {
                        (a.0.max(b.0), a.1.start.min(b.1.start)..a.1.end.max(b.1.end))
                    })
                });
                both.unwrap_or((Some(version), 0..0))
            };
            let new = Vec::from_iter(rewrite.sources.iter().map(inherit));
            let kept = BTreeSet::from_iter(rewrite.sources.into_iter().flatten().flatten());
            for gone in rewrite.old.clone().filter(|at| !kept.contains(at)) {
                removers[lines[gone].1.clone()]
                    .iter_mut()
                    .for_each(|it| _ = it.get_or_insert(version));
            }
            lines.splice(rewrite.old, new);
        }
        last = text;
    }
    [
        lines.into_iter().map(|(writer, _)| writer).collect(),
        removers,
    ]
}

pub const FIRST_MARKER: &str = "<<<<<<< now";

fn has_markers(ours: &Lines<'_>, lines: &Range<usize>) -> bool {
    let opens = |&at: &usize| ours.line(at).starts_with(FIRST_MARKER.as_bytes());
    let closes = |at: usize| ours.line(at).starts_with(b">>>>>>> ");
    (0..lines.end)
        .rfind(opens)
        .is_some_and(|open| !(open..lines.start).any(closes))
}

/// The lines of theirs, indented and ended as those that they go among.
fn in_present_layout(sides: &Sides<'_>, clash: &Clash) -> Vec<u8> {
    let Followed {
        base, ours, heirs, ..
    } = &sides.followed;
    let old = Vec::from_iter(clash.base.clone().filter(|&at| !is_blank(base.line(at))));
    let first = (clash.ours.clone()).find(|&at| !clash.keeps_ours && !is_blank(ours.line(at)));
    let line = old
        .iter()
        .find(|&&at| first.is_some() && heirs[at] == first)
        .or(old.first());
    let layout = Indentation::of_conflict(
        &sides.followed,
        line.map_or(clash.base.start, |it| *it),
        line.and(first),
    );
    layout.apply_to_lines(sides.theirs.get(clash.theirs.clone()))
}

pub fn describe(sides: &Sides<'_>, clashes: &[Clash]) -> Vec<Overlap> {
    if clashes.is_empty() {
        return Vec::new();
    }
    let Followed {
        ours, same, route, ..
    } = &sides.followed;
    let [writers, removers] = writers(&sides.followed);
    let changed_in = |clash: &Clash, margin: usize| {
        let near = |lines: &Range<usize>, len: usize| {
            lines.start.saturating_sub(margin)..len.min(lines.end + margin)
        };
        let later = near(&clash.ours, ours.len()).filter(|&at| sides.ancestors[at].is_none());
        let gone = near(&clash.base, same.len()).filter(|&at| same[at].is_none());
        let all = later
            .map(|at| writers[at])
            .chain(gone.map(|at| removers[at]));
        Some(BTreeSet::from_iter(all.flatten())).filter(|all| !all.is_empty())
    };
    let describe = |clash: &Clash| {
        let is_lost = |&at: &usize| !clash.keeps_ours && sides.ancestors[at].is_none();
        let lost = clash.ours.clone().filter(is_lost);
        Overlap {
            line: clash.ours.start + 1,
            has_markers: has_markers(ours, &clash.ours),
            ours: ours.get(clash.ours.clone()).to_vec(),
            theirs: in_present_layout(sides, clash),
            dropped: lost.flat_map(|at| ours.line(at)).copied().collect(),
            changed_in: ([0, 1, 3]
                .into_iter()
                .find_map(|margin| changed_in(clash, margin)))
            .unwrap_or_else(|| route.iter().map(|(version, _)| *version).collect()),
        }
    };
    clashes.iter().map(describe).collect()
}
