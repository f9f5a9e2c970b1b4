//! Places a hunk whose lines have been laid out anew, or changed in other words than its own.

use std::ops::Range;

use super::context::{Sides, Splice, spliced};
use super::fit::fits;
use super::gaps::{self, Gap, Surroundings};
use super::indentation::Indentation;
use crate::lines::align::{self, Edit, Map, end_of_previous, start_of_next};
use crate::lines::follow::FollowedTokens;
use crate::lines::nesting::Nesting;
use crate::lines::scan::{Token, scan, unmatched_brackets};
use crate::lines::text::{indent, is_word_byte, line_ending};
use crate::lines::tokens::{self, Tokens, keys};

struct WordMerge<'a, 'b> {
    sides: &'b Sides<'a>,
    base: &'b Tokens<'a>,
    ours: &'b Tokens<'a>,
    theirs: &'b Tokens<'a>,
    map: &'b Map,
    back: &'b Map,
    /// The hunk's edits, in tokens of the base and of theirs.
    edits: Vec<Edit>,
}

/// Whether a comment may begin in `text`, and so take in the rest of its line.
fn may_end_in_comment(text: &[u8]) -> bool {
    let last = text
        .rsplit(|&byte| byte == b'\n')
        .next()
        .unwrap_or_default();
    let signs = Vec::from_iter(scan(last).iter().map(|token| token.sign));
    signs.contains(&b'#') || signs.windows(2).any(|pair| pair == b"//" || pair == b"--")
}

/// Whether the token at `at` is written as one with that before it.
fn is_glued(tokens: &Tokens<'_>, at: usize) -> bool {
    let stands_apart = |token: &Token| token.opens() || token.closes() || token.sign == b'=';
    let both = tokens.before(at).zip(tokens.list.get(at));
    tokens.gap(at).is_empty()
        && both.is_some_and(|(one, next)| !stands_apart(one) && !stands_apart(next))
}

/// How many more brackets open than close.
fn balance(text: &[u8]) -> isize {
    let [closed, open] = unmatched_brackets(&scan(text));
    open as isize - closed as isize
}

impl WordMerge<'_, '_> {
    fn indentation(&self, tokens: Range<usize>) -> Indentation<'_> {
        Indentation::around(&self.sides.followed, tokens)
    }

    /// The gap of ours that was before a token of the base. The tokens on either side may have
    /// been replaced one for one, but nothing may have come or gone.
    fn gap_now(&self, at: usize) -> Option<usize> {
        const FURTHEST: usize = 8;
        let before =
            (0..=at.min(FURTHEST)).find_map(|by| Some(end_of_previous(self.map, at - by)? + by))?;
        let mut ahead = 0..=FURTHEST.min(self.base.len() - at);
        let after = ahead
            .find_map(|by| start_of_next(self.map, at + by, self.ours.len())?.checked_sub(by))?;
        (before == after && self.base.has_gap_like(at, (self.ours, after))).then_some(after)
    }

    /// Whether nothing has come, gone or changed on either side of a gap, which is now `now`.
    fn is_intact(&self, at: usize, now: usize) -> bool {
        end_of_previous(self.map, at) == Some(now)
            && start_of_next(self.map, at, self.ours.len()) == Some(now)
            && self.base.has_gap_like(at, (self.ours, now))
    }

    /// Whether a gap parts two lines or two items of a list, then and now.
    fn parts(&self, at: usize, now: usize) -> bool {
        let was = self.base.gap(at);
        let parts = |tokens: &Tokens<'_>, at: usize| {
            let gap = tokens.gap(at);
            tokens.breaks_at(at)
                || (gap.contains(&b',') && (gap.len() > 1 || gap == was))
                || tokens.before(at).is_some_and(Token::opens)
                || tokens.list[at].closes()
        };
        let is_item = self.ours.breaks_at(now) || self.ours.gap(now).contains(&b',');
        is_item && parts(self.base, at) && parts(self.ours, now)
    }

    /// Whether the tokens at `place` are still what they were, rather than a part of something new.
    fn is_distinct(&self, place: &Edit, wanted: &Range<usize>) -> bool {
        let Edit { old, new } = place;
        let edges = [(old.start, new.start), (old.end, new.end)];
        if !edges
            .iter()
            .all(|&(at, now)| self.is_intact(at, now) || self.parts(at, now))
        {
            return false;
        }
        // `1.2-rc` or `a.b/c` is one word to a reader.
        let is_glued = |at: usize, edge: usize, their_edge: usize| {
            is_glued(self.ours, at) || (at == edge && is_glued(self.theirs, their_edge))
        };
        let left = (1..=new.start)
            .rev()
            .take_while(|&at| is_glued(at, new.start, wanted.start));
        let left = left.map(|at| at - 1);
        let right = (new.end..self.ours.len()).take_while(|&at| is_glued(at, new.end, wanted.end));
        if left.chain(right).any(|at| self.back[at].is_none()) {
            return false;
        }
        // If the rest of the line has changed, another of its words must show that it is the same line.
        let Some(first) = self.base.list.get(old.start).or(self.base.list.last()) else {
            return true;
        };
        let mut rest = self
            .base
            .on_lines(first.line..first.line + 1)
            .filter(|&at| {
                self.base.list[at].is_word && !self.edits.iter().any(|edit| edit.old.contains(&at))
            });
        rest.clone().next().is_none() || rest.any(|at| self.map[at].is_some())
    }

    fn surroundings(&self, Edit { old, new }: &Edit) -> Surroundings {
        Surroundings {
            follows_opener: self.ours.before(new.start).is_none_or(Token::opens),
            precedes_closer: self.ours.list.get(new.end).is_none_or(Token::closes),
            is_later: [
                !self.is_intact(old.start, new.start),
                !self.is_intact(old.end, new.end),
            ],
        }
    }

    /// The tokens of theirs, indented as ours is, and in its quotes if it has changed those.
    fn restored(&self, tokens: Range<usize>, place: &Edit) -> Option<Vec<u8>> {
        let mut text = self
            .indentation(place.old.clone())
            .apply(self.theirs.get(tokens.clone()))?;
        if tokens.len() == 1 && place.old.len() == 1 {
            let [was, is] = [
                self.base.get(place.old.clone()),
                self.ours.get(place.new.clone()),
            ];
            if let [open @ (b'"' | b'\''), inner @ .., close] = &mut text[..]
                && (was[0], is[0] != was[0]) == (*open, true)
                // In a shell, and in other languages, the quotes say whether these are expanded.
                && !inner.iter().any(|byte| b"\"'\\$`{".contains(byte))
            {
                (*open, *close) = (is[0], is[0]);
            }
        }
        Some(text)
    }

    /// Changes the tokens at `place` and the gaps around them into the tokens `wanted` of theirs.
    fn splice(&self, place: &Edit, wanted: Range<usize>) -> Option<Splice> {
        let ends = |tokens: &Tokens<'_>, it: &Range<usize>| {
            [it.start, it.end].map(|at| tokens.gap_span(at))
        };
        let sides = [
            (self.base, &place.old),
            (self.ours, &place.new),
            (self.theirs, &wanted),
        ];
        let [base, ours, theirs] =
            sides.map(|(tokens, it)| ends(tokens, it).map(|span| Gap::of(&tokens.text[span])));
        let range =
            self.ours.gap_span(place.new.start).start..self.ours.gap_span(place.new.end).end;
        let (around, indentation) = (
            self.surroundings(place),
            self.indentation(place.old.clone()),
        );
        if wanted.is_empty() {
            let text = gaps::after_removal([base, ours], theirs[0], around, &indentation)?;
            if !text.contains(&b',') && self.is_half_of_tuple(&place.new) {
                return None;
            }
            return self.checked(range, vec![text], &theirs[..1], place);
        }
        let [left, right] = if place.old.is_empty() {
            let [mut left, right] =
                gaps::around_insertion([base[0], ours[0]], theirs, around, &indentation)?;
            // The last item of a list that has been given a line for each.
            if let Some(last) = self.ours.before(place.new.start)
                && (left == b", "
                    && around.precedes_closer
                    && ours[0].breaks()
                    && !base[0].breaks())
            {
                let level = indent(self.sides.followed.ours.line(last.line));
                left = [b",", line_ending(self.ours.text), level].concat();
            }
            [left, right]
        } else {
            let gap = |side: usize| match around.is_later[side] && base[side] != theirs[side] {
                true => None,
                false => gaps::merge([base[side], ours[side], theirs[side]], &indentation, false),
            };
            [gap(0)?, gap(1)?]
        };
        let parts = vec![left, self.restored(wanted, place)?, right];
        self.checked(range, parts, &theirs, place)
    }

    /// Joins a gap, or two with tokens between them, unless that would change what their neighbours mean.
    fn checked(
        &self,
        range: Range<usize>,
        parts: Vec<Vec<u8>>,
        theirs: &[Gap<'_>],
        place: &Edit,
    ) -> Option<Splice> {
        let (before, after) = (&self.ours.text[..range.start], &self.ours.text[range.end..]);
        let is_word = |byte: Option<&u8>| byte.is_some_and(|&byte| is_word_byte(byte));
        for (side, gap) in parts.iter().step_by(2).enumerate() {
            let left = if side == 0 { before } else { &parts[1] };
            let right = parts.get(2 * side + 1).map_or(after, Vec::as_slice);
            let joins_words = gap.is_empty() && is_word(left.last()) && is_word(right.first());
            let joins_lines = theirs[side].breaks() && !gap.contains(&b'\n') && !right.is_empty();
            if joins_words || (joins_lines && may_end_in_comment(left)) {
                return None;
            }
        }
        // Some languages let a line break only inside brackets, which a formatter may have dropped.
        let is_enclosed =
            |tokens: &Tokens<'_>, at: usize| tokens.list.get(at).is_some_and(|it| it.is_enclosed);
        let is_exposed =
            is_enclosed(self.base, place.old.start) && !is_enclosed(self.ours, place.new.start);
        let text = parts.concat();
        (!is_exposed || !text.trim_ascii_end().contains(&b'\n')).then_some(Splice { range, text })
    }

    /// Whether ours has made the same edit.
    fn is_done(&self, edit: &Edit) -> bool {
        let ends = end_of_previous(self.map, edit.old.start).zip(start_of_next(
            self.map,
            edit.old.end,
            self.ours.len(),
        ));
        let now = ends.and_then(|(start, end)| self.ours.list.get(start..end));
        let wanted = &self.theirs.list[edit.new.clone()];
        let is_whole_line =
            self.base.breaks_at(edit.old.start) && self.base.breaks_at(edit.old.end);
        // A line or an item that is gone from here may have moved, as when a list is sorted.
        let turns_up = |token: &Token| {
            let mut all = self.ours.list.iter().zip(self.back);
            all.any(|(other, from)| from.is_none() && other.key == token.key)
        };
        let words = self.base.list[edit.old.clone()].iter();
        let mut words = words.filter(|it| it.is_word);
        now.is_some_and(|now| keys(now) == keys(wanted))
            && !(wanted.is_empty() && (is_whole_line || words.any(turns_up)))
    }

    /// Whether these tokens are one of the two items of a tuple, which the other alone would not be.
    fn is_half_of_tuple(&self, tokens: &Range<usize>) -> bool {
        let (list, mut level) = (&self.ours.list, 0);
        let open = (0..tokens.start).rev().find(|&at| {
            level += i32::from(list[at].closes()) - i32::from(list[at].opens());
            level < 0
        });
        let Some(open) = open.filter(|&at| list[at].sign == b'(') else {
            return false;
        };
        let is_call = self.ours.before(open).is_none_or(|it| {
            let word = &self.ours.text[it.start..it.end];
            self.ours.gap(open).is_empty() && it.sign != b'=' && !it.opens()
                || (it.is_word && word != b"in" && word != b"return")
        });
        let (mut level, mut commas) = (0, Vec::new());
        let close = (open + 1..list.len()).find(|&at| {
            commas.extend((level == 0 && self.ours.gap(at).contains(&b',')).then_some(at));
            level += i32::from(list[at].opens()) - i32::from(list[at].closes());
            level < 0
        });
        close.is_some_and(|close| {
            let is_arrow =
                (self.ours.text[list[close].end..].trim_ascii_start()).starts_with(b"=>");
            let is_half = |at: usize| [open + 1..at, at..close].contains(tokens);
            !is_call && !is_arrow && matches!(commas[..], [at] if at < close && is_half(at))
        })
    }

    fn edit(&self, edit: &Edit) -> Option<Vec<Splice>> {
        if self.is_done(edit) {
            return Some(Vec::new());
        }
        let mut places = align::runs(self.map, edit.old.clone());
        if edit.old.is_empty() {
            let (old, now) = (edit.old.clone(), self.gap_now(edit.old.start)?);
            places.push(Edit { old, new: now..now });
        }
        let is_all_there = places.iter().map(|it| it.old.len()).sum::<usize>() == edit.old.len();
        let is_alike = |Edit { old, new }: &Edit| {
            (1..old.len()).all(|by| {
                self.base
                    .has_gap_like(old.start + by, (self.ours, new.start + by))
            })
        };
        let is_separable = |it: &Edit| {
            edit.new.is_empty() && Nesting::of(self.ours.get(it.new.clone())).unmatched() == 0
        };
        if !is_all_there || (places.len() > 1 && !places.iter().all(is_separable)) {
            return None;
        }
        let splice = |place: &Edit| {
            (is_alike(place) && self.is_distinct(place, &edit.new))
                .then(|| self.splice(place, edit.new.clone()))?
        };
        places.iter().map(splice).collect()
    }

    /// What the hunk changes between two tokens that stay, or in how the second is spelt.
    fn layout(&self, at: usize, their_at: usize, is_inner: bool) -> Option<Vec<Splice>> {
        let mut splices = Vec::new();
        let touches = |edit: &Edit| edit.old.start == at || edit.old.end == at;
        if !self.edits.iter().any(touches) && self.base.gap(at) != self.theirs.gap(their_at) {
            let now = self.gap_now(at)?;
            let all = [
                self.base.gap(at),
                self.ours.gap(now),
                self.theirs.gap(their_at),
            ]
            .map(Gap::of);
            let text = gaps::merge(all, &self.indentation(at..at), self.edits.is_empty())?;
            let place = Edit {
                old: at..at,
                new: now..now,
            };
            splices.push(self.checked(self.ours.gap_span(now), vec![text], &all[2..], &place)?);
        }
        if is_inner && let Some(now) = self.map[at] {
            let [was, wanted] = [
                self.base.get(at..at + 1),
                self.theirs.get(their_at..their_at + 1),
            ];
            let (token, text) = (self.ours.list[now], wanted.to_vec());
            let range = token.start..token.end;
            splices.extend((was != wanted).then_some(Splice { range, text }));
        }
        Some(splices)
    }

    /// Whether the lines that `splices` change, which are in order, still go with those around them.
    fn fit(&self, splices: &[Splice]) -> bool {
        let (ours, Some(first), Some(last)) =
            (&self.sides.followed.ours, splices.first(), splices.last())
        else {
            return true;
        };
        let lines = ours.around(first.range.start..last.range.end + 1);
        let lines = lines.start..lines.end.min(ours.len());
        let text = spliced(ours.text, ours.span(lines.clone()), splices);
        let (mut lines, mut text) = (lines, &text[..]);
        // Gaps reach into the lines on either side, which stay as they are but for a separator.
        let bare = |line: &[u8]| {
            Vec::from_iter(
                line.trim_ascii_end()
                    .iter()
                    .copied()
                    .filter(|it| !b",;".contains(it)),
            )
        };
        while let Some(own) = text.split_inclusive(|&byte| byte == b'\n').next()
            && !lines.is_empty()
            && bare(own) == bare(ours.line(lines.start))
        {
            (lines.start, text) = (lines.start + 1, &text[own.len()..]);
        }
        while let Some(own) = text.split_inclusive(|&byte| byte == b'\n').next_back()
            && !lines.is_empty()
            && own == ours.line(lines.end - 1)
        {
            (lines.end, text) = (lines.end - 1, &text[..text.len() - own.len()]);
        }
        let own = self.ours.on_lines(lines.clone());
        let is_later = [own.start, own.end].map(|now| {
            let was = start_of_next(self.back, now, self.base.len());
            was.is_none() || was != end_of_previous(self.back, now)
        });
        fits(ours, lines, text, is_later)
    }
}

pub fn place(sides: &Sides<'_>, hunk: &Edit) -> Option<Vec<Splice>> {
    let FollowedTokens {
        base,
        ours,
        map,
        back,
    } = sides.followed.tokens();
    let theirs = sides.their_tokens();
    let (old, new) = (
        base.on_lines(hunk.old.clone()),
        theirs.on_lines(hunk.new.clone()),
    );
    let inner = tokens::align(
        [base.text, theirs.text],
        &base.list[old.clone()],
        &theirs.list[new.clone()],
    );
    let shifted = |edit: Edit| Edit {
        old: old.start + edit.old.start..old.start + edit.old.end,
        new: new.start + edit.new.start..new.start + edit.new.end,
    };
    let edits = align::edits_of(&inner, new.len())
        .into_iter()
        .map(shifted)
        .collect();
    let merge = WordMerge {
        sides,
        base,
        ours,
        theirs,
        map,
        back,
        edits,
    };
    let mut splices = Vec::new();
    for edit in &merge.edits {
        splices.extend(merge.edit(edit)?);
    }
    for (at, their_at) in align::pairs(&inner).chain([(old.len(), new.len())]) {
        splices.extend(merge.layout(old.start + at, new.start + their_at, at < old.len())?);
    }
    splices.sort_by_key(|it| (it.range.start, it.range.end));
    let change = |it: &Splice| balance(&it.text) - balance(&ours.text[it.range.clone()]);
    let wanted = balance(sides.theirs.get(hunk.new.clone()))
        - balance(sides.followed.base.get(hunk.old.clone()));
    let is_sound = splices
        .windows(2)
        .all(|it| it[0].range.end <= it[1].range.start)
        && splices.iter().map(change).sum::<isize>() == wanted
        && merge.fit(&splices);
    is_sound.then_some(splices)
}
