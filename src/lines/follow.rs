//! Follows the lines and the tokens of a text through its later versions.
//!
//! Two versions that are far apart can be lined up in several ways. From one version to the next
//! there is seldom more than one.

use std::cell::OnceCell;
use std::ops::Range;

use rustc_hash::FxHashMap;

use super::align::{self, Edit, Map};
use super::blocks::line_edits;
use super::moves::{LineKey, MOVE_WEIGHT, shared_runs};
use super::nesting::has_same_shape;
use super::text::{Lines, has_word, is_blank, likeness};
use super::tokens::{self, Tokens};

/// Lines that are at least this alike may be one line, changed.
pub const ALIKE: f64 = 0.5;
/// With more pairs of lines than this in one changed place, none is compared with another.
const MOST_PAIRS: usize = 10_000;

/// What has become of each line of `base` in `ours`.
pub struct Followed<'a> {
    pub base: Lines<'a>,
    pub ours: Lines<'a>,
    /// Where it is, unchanged.
    pub same: Map,
    /// Where it is, changed or not.
    pub heirs: Map,
    /// The versions on the way from `base`, with `ours` and without detours, each with its number among all.
    pub route: Vec<(usize, &'a [u8])>,
    tokens: OnceCell<FollowedTokens<'a>>,
}

pub struct FollowedTokens<'a> {
    pub base: Tokens<'a>,
    pub ours: Tokens<'a>,
    pub map: Map,
    /// From `ours` to `base`.
    pub back: Map,
}

/// Leaves out each stretch that ends with a text as it began: a stash, an undo, a look at another branch.
fn route<'a>(base: &'a [u8], between: &[&'a [u8]], ours: &'a [u8]) -> Vec<(usize, &'a [u8])> {
    let all = || between.iter().copied().chain([ours]).enumerate();
    let last: FxHashMap<_, _> = all().map(|(at, text)| (text, at)).collect();
    let (mut route, mut next) = (Vec::new(), last.get(base).map_or(0, |at| at + 1));
    for (at, text) in all() {
        if at >= next && (!text.is_empty() || at == between.len()) {
            route.push((at, text));
            next = last[text] + 1;
        }
    }
    route
}

/// Adds to `map` the lines that one change has moved.
fn add_moves(old: &Lines<'_>, new: &Lines<'_>, edits: &[Edit], map: &mut Map) {
    let mut lists = [vec![None; old.len()], vec![None; new.len()]];
    for edit in edits {
        (edit.old.clone()).for_each(|at| lists[0][at] = Some(LineKey::of(old.line(at))));
        (edit.new.clone()).for_each(|at| lists[1][at] = Some(LineKey::of(new.line(at))));
    }
    for (from, to) in align::pairs(map) {
        (lists[0][from], lists[1][to]) = (None, None);
    }
    let is_once = |side: usize, key| lists[side].iter().filter(|it| **it == key).count() == 1;
    let runs = shared_runs([&lists[0], &lists[1]], |run| {
        let is_evident = (run.len > 1 && run.weight >= MOVE_WEIGHT) || run.is_whole[1];
        let mut keys = lists[0][run.starts[0]..][..run.len].iter();
        is_evident
            && keys.any(|&key| {
                key.is_some_and(|it| it.weight > 0) && is_once(0, key) && is_once(1, key)
            })
    });
    for run in runs {
        for (from, to) in (0..run.len).map(|by| (run.starts[0] + by, run.starts[1] + by)) {
            if old.line(from) == new.line(to)
                && map[from].is_none()
                && lists[1][to].take().is_some()
            {
                map[from] = Some(to);
            }
        }
    }
}

/// Which of some `old` lines became which of the `new` ones that took their place, in order.
pub fn pair(old: &[&[u8]], new: &[&[u8]]) -> Map {
    let mut map = vec![None; old.len()];
    if old.len() * new.len() > MOST_PAIRS {
        return map;
    }
    // The best total likeness of the lines from each two places on.
    let mut best = vec![vec![0.0_f64; new.len() + 1]; old.len() + 1];
    for (from, to) in (0..old.len())
        .rev()
        .flat_map(|from| (0..new.len()).rev().map(move |to| (from, to)))
    {
        let own =
            Some(likeness(old[from], new[to])).filter(|&it| it >= ALIKE && has_word(old[from]));
        let paired = own.map_or(0.0, |own| own + best[from + 1][to + 1]);
        best[from][to] = paired.max(best[from + 1][to]).max(best[from][to + 1]);
    }
    let (mut from, mut to) = (0, 0);
    while from < old.len() && to < new.len() {
        if best[from][to] == best[from][to + 1] {
            to += 1;
        } else if best[from][to] == best[from + 1][to] {
            from += 1;
        } else {
            (map[from], from, to) = (Some(to), from + 1, to + 1);
        }
    }
    // Between those, a line became the next one that could stand in for it.
    for Edit {
        old: rest,
        new: mut free,
    } in align::edits_of(&map, new.len())
    {
        let is_one_for_one = rest.len() == free.len();
        for from in rest {
            let fits = |&to: &usize| {
                is_one_for_one
                    || (is_blank(old[from]) == is_blank(new[to])
                        && has_same_shape(old[from], new[to]))
            };
            map[from] = free.clone().find(fits).inspect(|to| free.start = to + 1);
        }
    }
    map
}

/// What one change made of each line: where it is unchanged, and where it is at all.
/// Only the lines that are `wanted` are sure to be looked for once they have changed.
pub fn step(old: &Lines<'_>, new: &Lines<'_>, wanted: impl Fn(usize) -> bool) -> [Map; 2] {
    let (edits, blocks) = line_edits(old, new);
    let mut same = align::map_of(&edits, old.len());
    for block in &blocks {
        let [from, to] = [old.get(block.old.clone()), new.get(block.new.clone())].map(Lines::of);
        let inner = align::map_of(&line_edits(&from, &to).0, from.len());
        for (from, to) in align::pairs(&inner) {
            same[block.old.start + from] = Some(block.new.start + to);
        }
    }
    add_moves(old, new, &edits, &mut same);
    let (mut heirs, mut back) = (same.clone(), align::inverse(&same, new.len()));
    let places = blocks.into_iter().chain(edits);
    for edit in places.filter(|it| it.old.clone().any(&wanted)) {
        let from = Vec::from_iter(edit.old.filter(|&at| heirs[at].is_none()));
        let to = Vec::from_iter(edit.new.filter(|&at| back[at].is_none()));
        let texts = [(old, &from), (new, &to)]
            .map(|(lines, all)| Vec::from_iter(all.iter().map(|&at| lines.line(at))));
        for (one, other) in align::pairs(&pair(&texts[0], &texts[1])) {
            (heirs[from[one]], back[to[other]]) = (Some(to[other]), Some(from[one]));
        }
    }
    [same, heirs]
}

fn advance(map: &mut Map, step: &Map) {
    map.iter_mut()
        .for_each(|place| *place = place.and_then(|at| step[at]));
}

/// Finds again what was gone for a while, by a `direct` comparison of the two ends. A match that
/// has neither a word nor a matched neighbour may be by chance, and is decided anew too.
fn fill(map: &mut Map, direct: &Map, new_len: usize, is_word: impl Fn(usize) -> bool) {
    for run in align::runs(map, 0..map.len()) {
        if !run.old.clone().any(&is_word) {
            map[run.old].fill(None);
        }
    }
    let back = align::inverse(map, new_len);
    let mut from = 0;
    while from < map.len() {
        let end = (from..map.len())
            .find(|&at| map[at].is_some())
            .unwrap_or(map.len());
        let room = align::end_of_previous(map, from).zip(align::start_of_next(map, end, new_len));
        for at in from..end {
            let has_room = |to: &usize| room.is_some_and(|(start, end)| (start..end).contains(to));
            map[at] = direct[at].filter(|to| back[*to].is_none() && has_room(to));
        }
        from = end + 1;
    }
}

impl<'a> Followed<'a> {
    /// `between` are the versions after `base` and before `ours`, oldest first. They only tell which
    /// line is which, so any may be left out. `focus` has the lines of `base` whose heirs matter.
    pub fn new(
        base: &'a [u8],
        between: &[&'a [u8]],
        ours: &'a [u8],
        focus: &[Range<usize>],
    ) -> Self {
        let route = route(base, between, ours);
        let (mut last, base) = (Lines::of(base), Lines::of(base));
        let mut same = Map::from_iter((0..base.len()).map(Some));
        let mut heirs = same.clone();
        for (_, text) in &route {
            let (next, mut is_wanted) = (Lines::of(text), vec![false; last.len()]);
            let near = |it: &Range<usize>| it.start.saturating_sub(1)..base.len().min(it.end + 1);
            (focus.iter().flat_map(near).filter_map(|at| heirs[at]))
                .for_each(|at| is_wanted[at] = true);
            let [kept, inherited] = step(&last, &next, |at| is_wanted[at]);
            advance(&mut same, &kept);
            advance(&mut heirs, &inherited);
            last = next;
        }
        let ours = last;
        if route.len() > 1 {
            let direct = align::map_of(&line_edits(&base, &ours).0, base.len());
            fill(&mut same, &direct, ours.len(), |at| has_word(base.line(at)));
        }
        let back = align::inverse(&same, ours.len());
        for (at, heir) in heirs.iter_mut().enumerate() {
            *heir = same[at].or(heir.filter(|&it| back[it].is_none()));
            same[at] = heir.filter(|&it| base.line(at) == ours.line(it));
        }
        Self {
            base,
            ours,
            same,
            heirs,
            route,
            tokens: OnceCell::new(),
        }
    }

    /// The same for tokens, which takes longer and is seldom needed.
    pub fn tokens(&self) -> &FollowedTokens<'a> {
        let step = |old: &Tokens<'_>, new: &Tokens<'_>| {
            tokens::align([old.text, new.text], &old.list, &new.list)
        };
        self.tokens.get_or_init(|| {
            let (base, mut ours) = (Tokens::of(self.base.text), Tokens::of(self.base.text));
            let mut map = Map::from_iter((0..base.len()).map(Some));
            for next in self.route.iter().map(|(_, text)| Tokens::of(text)) {
                advance(&mut map, &step(&ours, &next));
                ours = next;
            }
            if self.route.len() > 1 {
                fill(&mut map, &step(&base, &ours), ours.len(), |at| {
                    base.list[at].is_word
                });
            }
            // A line that has moved is not the one like it that took its place.
            for (from, to) in map.iter_mut().enumerate() {
                let (token, place) = (base.list[from], self.same[base.list[from].line]);
                let is_evident = |_: &usize| has_word(self.base.line(token.line));
                to.take_if(|to| {
                    place
                        .filter(is_evident)
                        .is_some_and(|line| line != ours.list[*to].line)
                });
            }
            let back = align::inverse(&map, ours.len());
            FollowedTokens {
                base,
                ours,
                map,
                back,
            }
        })
    }
}
