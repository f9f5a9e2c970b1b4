//! A text as the tokens that a formatter leaves alone, and the gaps between them, which it changes.
//!
//! A gap holds white space, commas, semicolons, and parentheses around a whole expression.
//! A string on one line is one token, whichever quotes it has.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::align::{self, Edit, Map};
use super::blocks;
use super::scan::{Token, scan, unmatched_brackets};
use super::text::is_blank;

/// With more pairs of tokens than this in one changed place, they are lined up the quick way.
const MOST_PAIRS: usize = 1 << 22;

/// Whether the parentheses at `open` and `close` hold a whole expression, and so change nothing.
fn only_wrap(text: &[u8], all: &[Token], [open, close]: [usize; 2], has_comma: bool) -> bool {
    const KEYWORDS: [&[u8]; 7] = [
        b"return", b"import", b"assert", b"yield", b"in", b"with", b"async",
    ];
    let Some(before) = open.checked_sub(1).map(|at| all[at]) else {
        return false;
    };
    let follows = |signs: &[u8]| text[..before.end].ends_with(signs);
    let after = all.get(close + 1);
    let rest = after.map_or(&b""[..], |after| &text[after.start..]);
    if rest.starts_with(b"=>") && close == open + 2 && !before.is_word {
        return true;
    }
    let begins = match before.sign {
        b'(' | b'[' | b',' | b':' => !has_comma,
        b'=' => !has_comma && ![b"==", b"!=", b"<=", b">="].iter().any(|it| follows(*it)),
        b'>' => !has_comma && follows(b"=>"),
        _ => KEYWORDS.contains(&&text[before.start..before.end]),
    };
    let ends = after.is_none_or(|after| {
        let starts_anew =
            after.line > all[close].line && (after.is_word || b"#@".contains(&after.sign));
        after.closes() || b",;:".contains(&after.sign) || starts_anew
    });
    begins && ends && close > open + 1
}

pub struct Tokens<'a> {
    pub text: &'a [u8],
    pub list: Vec<Token>,
}

impl<'a> Tokens<'a> {
    pub fn of(text: &'a [u8]) -> Self {
        let (mut list, mut open) = (scan(text), Vec::<(usize, bool)>::new());
        let mut is_gap = vec![false; list.len()];
        for (at, token) in list.iter().enumerate() {
            is_gap[at] = matches!(token.sign, b',' | b';');
            if token.opens() {
                open.push((at, false));
            } else if let (b',', Some((_, has_comma))) = (token.sign, open.last_mut()) {
                *has_comma = true;
            } else if token.closes()
                && let Some((from, has_comma)) = open.pop()
                && (list[from].sign, token.sign) == (b'(', b')')
                && only_wrap(text, &list, [from, at], has_comma)
            {
                (is_gap[from], is_gap[at]) = (true, true);
            }
        }
        let mut is_gap = is_gap.into_iter();
        list.retain(|_| is_gap.next() == Some(false));
        Self { text, list }
    }

    pub fn len(&self) -> usize {
        self.list.len()
    }

    /// Where the gap before a token is. The last one is after all tokens.
    pub fn gap_span(&self, at: usize) -> Range<usize> {
        let start = self.before(at).map_or(0, |token| token.end);
        start..self.list.get(at).map_or(self.text.len(), |it| it.start)
    }

    pub fn gap(&self, at: usize) -> &'a [u8] {
        &self.text[self.gap_span(at)]
    }

    pub fn before(&self, at: usize) -> Option<&Token> {
        self.list.get(at.checked_sub(1)?)
    }

    /// Some tokens, at least one, with the gaps between them.
    pub fn get(&self, tokens: Range<usize>) -> &'a [u8] {
        &self.text[self.list[tokens.start].start..self.list[tokens.end - 1].end]
    }

    pub fn on_lines(&self, lines: Range<usize>) -> Range<usize> {
        let first_on = |line| self.list.partition_point(|token| token.line < line);
        first_on(lines.start)..first_on(lines.end)
    }

    /// Whether a line, or the text, begins or ends in the gap before a token.
    pub fn breaks_at(&self, at: usize) -> bool {
        at == 0 || at == self.len() || self.list[at - 1].line < self.list[at].line
    }

    /// Whether a formatter could have turned the gap before a token into that of another text.
    /// Within a line, only a comma before a closing bracket is a matter of style.
    pub fn has_gap_like(&self, at: usize, (other, other_at): (&Self, usize)) -> bool {
        let commas = |gap: &[u8]| gap.iter().filter(|&&byte| byte == b',').count();
        let [own, others] = [self.gap(at), other.gap(other_at)].map(commas);
        let is_last = self.list.get(at).is_none_or(Token::closes)
            || (self.breaks_at(at) && other.breaks_at(other_at));
        own == others || (is_last && own + others == 1)
    }
}

/// Whether a formatter could have made one text out of the other.
pub fn differ_only_in_layout(one: &[u8], other: &[u8]) -> bool {
    let (one, other) = (Tokens::of(one), Tokens::of(other));
    keys(&one.list) == keys(&other.list)
        && (0..=one.len()).all(|at| one.has_gap_like(at, (&other, at)))
}

pub fn keys(tokens: &[Token]) -> Vec<u64> {
    tokens.iter().map(|token| token.key).collect()
}

/// The tokens of each line from the first token's to the last one's.
fn by_line(tokens: &[Token]) -> Vec<Range<usize>> {
    let (mut lines, mut at) = (Vec::new(), 0);
    for line in tokens.chunk_by(|one, next| one.line == next.line) {
        let is_after_blank = at > 0 && tokens[at - 1].line + 1 < line[0].line;
        lines.extend(is_after_blank.then_some(at..at));
        lines.push(at..at + line.len());
        at += line.len();
    }
    lines
}

/// The places where whole lines differ, in tokens. Lines that could match by chance are in them.
/// Also the blocks that have moved.
fn changed_lines(texts: [&[u8]; 2], sides: [&[Token]; 2], keys: &[Vec<u64>; 2]) -> [Vec<Edit>; 2] {
    let lines = sides.map(by_line);
    let line_keys =
        [0, 1].map(|side| Vec::from_iter(lines[side].iter().map(|it| &keys[side][it.clone()])));
    let tokens = |side: usize, range: Range<usize>| {
        let start = |line: usize| {
            lines[side]
                .get(line)
                .map_or(sides[side].len(), |it| it.start)
        };
        start(range.start)..start(range.end)
    };
    let text = |side: usize, range: Range<usize>| {
        let own = &sides[side][tokens(side, range)];
        let (Some(first), Some(last)) = (own.first(), own.last()) else {
            return &b""[..];
        };
        let start = memchr::memrchr(b'\n', &texts[side][..first.start]).map_or(0, |at| at + 1);
        &texts[side][start..last.end]
    };
    let both = [&line_keys[0][..], &line_keys[1][..]];
    let (mut edits, moved) = blocks::diff(both, |side, at| text(side, at..at + 1));
    align::slide_lines(&mut edits, both, text);
    let mut counts = FxHashMap::<_, usize>::default();
    (line_keys.iter().flatten()).for_each(|line| *counts.entry(*line).or_default() += 1);
    let is_anchor = |line: usize| {
        counts[line_keys[0][line]] == 2
            && sides[0][lines[0][line].clone()].iter().any(|it| it.is_word)
    };
    let mut joined = Vec::new();
    for edit in edits {
        align::push(&mut joined, edit, |mut it| {
            it.len() < 4 && !it.any(is_anchor)
        });
    }
    let in_tokens = |Edit { old, new }| Edit {
        old: tokens(0, old),
        new: tokens(1, new),
    };
    [joined, moved].map(|all| all.into_iter().map(in_tokens).collect())
}

/// Matches the longest common run, and then those on either side of it. Unlike the shortest diff,
/// that never scatters one statement's tokens over another that is like it.
fn match_runs(keys: &[Vec<u64>; 2], whole: Edit, map: &mut Map) {
    let mut places = FxHashMap::<_, Vec<usize>>::default();
    (whole.new.clone()).for_each(|at| places.entry(keys[1][at]).or_default().push(at));
    let mut todo = vec![whole];
    while let Some(Edit { old, new }) = todo.pop() {
        let mut best = (0, 0, 0);
        for from in old.clone() {
            let all = places.get(&keys[0][from]).map_or(&[][..], Vec::as_slice);
            let inside = all[all.partition_point(|&to| to < new.start)..].iter();
            for &to in inside.take_while(|&&to| to < new.end) {
                if from == old.start || to == new.start || keys[0][from - 1] != keys[1][to - 1] {
                    let rests = keys[0][from..old.end].iter().zip(&keys[1][to..new.end]);
                    let len = rests.take_while(|(a, b)| a == b).count();
                    best = if len > best.0 { (len, from, to) } else { best };
                }
            }
        }
        let (len @ 1.., from, to) = best else {
            continue;
        };
        (0..len).for_each(|at| map[from + at] = Some(to + at));
        let sides = [
            (old.start..from, new.start..to),
            (from + len..old.end, to + len..new.end),
        ];
        todo.extend(sides.map(|(old, new)| Edit { old, new }));
    }
}

/// For each token, whether at least half of its line has a match, and a word if it has words.
fn is_on_kept_line(tokens: &[Token], map: &Map) -> Vec<bool> {
    let mut verdicts = Vec::new();
    for line in by_line(tokens) {
        let kept = line.clone().filter(|&at| map[at].is_some());
        let is_word = |at: usize| tokens[at].is_word;
        let has_word = kept.clone().any(is_word) || !line.clone().any(is_word);
        verdicts.resize(line.end, has_word && 2 * kept.count() >= line.len());
    }
    verdicts
}

/// Which tokens of `old` are which of `new`. What two unlike lines share by chance is no match.
pub fn align(texts: [&[u8]; 2], old: &[Token], new: &[Token]) -> Map {
    let keys = [keys(old), keys(new)];
    if keys[0] == keys[1] {
        return (0..old.len()).map(Some).collect();
    }
    let [edits, moved] = changed_lines(texts, [old, new], &keys);
    let mut map = align::map_of(&edits, old.len());
    for edit in edits {
        if edit.old.len() * edit.new.len() <= MOST_PAIRS {
            match_runs(&keys, edit, &mut map);
            continue;
        }
        let inner = align::diff(&keys[0][edit.old.clone()], &keys[1][edit.new.clone()]);
        for (from, to) in align::pairs(&align::map_of(&inner, edit.old.len())) {
            map[edit.old.start + from] = Some(edit.new.start + to);
        }
    }
    let back = align::inverse(&map, new.len());
    let (old_is_kept, new_is_kept) = (is_on_kept_line(old, &map), is_on_kept_line(new, &back));
    for (from, to) in map.iter_mut().enumerate() {
        to.take_if(|to| !old_is_kept[from] && !new_is_kept[*to]);
        to.take_if(|to| (moved.iter()).any(|it| it.old.contains(&from) != it.new.contains(to)));
    }
    let mut edits = align::edits_of(&map, new.len());
    align::slide(&mut edits, [&keys[0], &keys[1]], |side, range| {
        let (text, tokens) = (texts[side], [old, new][side]);
        let tightness = |at: usize| match (at.checked_sub(1), tokens.get(at)) {
            (Some(last), Some(next)) if tokens[last].line == next.line => {
                let is_edge = tokens[last].opens() || next.closes();
                1 + u8::from(!is_edge && is_blank(&text[tokens[last].end..next.start]))
            }
            _ => 0,
        };
        let edges = tightness(range.start) + tightness(range.end);
        (
            unmatched_brackets(&tokens[range]).iter().sum::<usize>(),
            edges,
        )
    });
    align::map_of(&edits, old.len())
}
