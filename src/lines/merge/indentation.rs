//! Indents lines that come back as their neighbours are indented now.

use std::ops::Range;

use rustc_hash::FxHashMap;

use crate::lines::follow::{Followed, FollowedTokens};
use crate::lines::text::{filled, indent, is_blank, line_ending};

/// One level of indentation: its byte, and how many of those.
fn unit(text: &[u8]) -> Option<(u8, usize)> {
    let (mut counts, mut last) = (FxHashMap::<_, usize>::default(), 0);
    for own in filled(text)
        .filter(|it| !it.trim_ascii_start().starts_with(b"*"))
        .map(indent)
    {
        if own.len() > last {
            *counts
                .entry((own[own.len() - 1], own.len() - last))
                .or_default() += 1;
        }
        last = own.len();
    }
    let commonest = counts
        .into_iter()
        .max_by_key(|&((byte, len), count)| (count, usize::MAX - len, byte));
    commonest.map(|(unit, _)| unit)
}

/// Turns the indentation and the line endings of the base into those of ours, at one place.
pub struct Indentation<'a> {
    /// Of the nearest lines on either side that still begin as they did, nearest first: their
    /// indentation then and now.
    neighbours: [Vec<[&'a [u8]; 2]>; 2],
    units: Option<[(u8, usize); 2]>,
    endings: [&'static [u8]; 2],
    /// Somebody has settled a conflict, so where the neighbours disagree, the one below decides.
    is_chosen: bool,
}

impl<'a> Indentation<'a> {
    /// `tokens` are those of the base that are changed.
    pub fn around(followed: &Followed<'a>, tokens: Range<usize>) -> Self {
        const NEAREST: usize = 40;
        let FollowedTokens {
            base, ours, map, ..
        } = followed.tokens();
        let pair = |at: usize| {
            let now = map[at].filter(|&now| base.breaks_at(at) && ours.breaks_at(now))?;
            let lines = [
                followed.base.line(base.list[at].line),
                followed.ours.line(ours.list[now].line),
            ];
            Some(lines.map(indent))
        };
        let above = (0..tokens.start).rev().filter_map(pair).take(NEAREST);
        let below = (tokens.start..base.len()).filter_map(pair).take(NEAREST);
        let neighbours: [Vec<_>; 2] = [above.collect(), below.collect()];
        let is_same = neighbours.iter().flatten().all(|[was, is]| was == is);
        let units = || {
            Some([
                unit(base.text).or(unit(ours.text))?,
                unit(ours.text).or(unit(base.text))?,
            ])
        };
        Self {
            neighbours,
            units: (!is_same).then(units).flatten(),
            endings: [base.text, ours.text].map(line_ending),
            is_chosen: false,
        }
    }

    /// For lines that take the place of those at `line` of the base. `heir` is what that line is in ours.
    pub fn of_conflict(followed: &Followed<'a>, line: usize, heir: Option<usize>) -> Self {
        let tokens = &followed.tokens().base.list;
        let at = tokens.partition_point(|token| token.line < line);
        let mut own = Self::around(followed, at..at);
        // It may be the only line at its depth, and begin with the word that was changed.
        if let Some(heir) = heir
            && let Some((was, is)) = unit(followed.base.text).zip(unit(followed.ours.text))
            && was != is
        {
            let lines = [followed.base.line(line), followed.ours.line(heir)];
            own.neighbours[1].insert(0, lines.map(indent));
            own.units = Some([was, is]);
        }
        own.is_chosen = true;
        own
    }

    /// Whole lines, as they would be indented and end now.
    pub fn apply_to_lines(&self, lines: &[u8]) -> Vec<u8> {
        // The dot stands for the next line, which is not to be indented.
        let is_ended = lines.ends_with(b"\n");
        let text = [b"\n", lines, &b"."[..usize::from(is_ended)]].concat();
        let Some(mut text) = self.apply(&text).filter(|_| !lines.is_empty()) else {
            return lines.to_vec();
        };
        if is_ended {
            text.truncate(memchr::memrchr(b'\n', &text).map_or(0, |at| at + 1));
        }
        text.split_off(memchr::memchr(b'\n', &text).map_or(0, |at| at + 1))
    }

    /// `None` if the lines above would have it one way, and those below another.
    fn now(&self, old: &[u8]) -> Option<Vec<u8>> {
        let Some([(_, old_unit), (byte, new_unit)]) = self.units else {
            return Some(old.to_vec());
        };
        let [above, below] = self.neighbours.each_ref().map(|side| {
            let [was, is] = side.iter().find(|[was, _]| was.len() <= old.len())?;
            let deeper = old.len() - was.len();
            let levels = vec![byte; deeper / old_unit * new_unit];
            Some((
                [is, &levels[..], &vec![b' '; deeper % old_unit]].concat(),
                deeper,
            ))
        });
        match (above, below) {
            (Some(above), Some(below)) if above.0 == below.0 => Some(above.0),
            (None, None) if self.is_chosen => Some(old.to_vec()),
            (Some((_, above)), Some((own, below)))
                if self.is_chosen && (above == 0) == (below == 0) =>
            {
                Some(own)
            }
            // Only a line at the same depth is a sibling.
            (Some((_, 0)), Some((_, 0))) | (Some((_, 1..)), Some((_, 1..))) | (None, None) => None,
            (Some((own, 0)), _) | (_, Some((own, 0))) => Some(own),
            (Some((own, _)), None) | (None, Some((own, _))) => Some(own),
        }
    }

    /// `text` with each line after its first indented as it would be now.
    pub fn apply(&self, text: &[u8]) -> Option<Vec<u8>> {
        let (mut result, mut is_in_template) = (Vec::new(), false);
        // In a long string, whether that is a value. A formatter indents only documentation.
        let mut long_string = None;
        for (at, line) in text.split(|&byte| byte == b'\n').enumerate() {
            if at > 0 {
                if self.endings[0] == self.endings[1] {
                    result.push(b'\n');
                } else {
                    result.pop_if(|last| *last == b'\r');
                    result.extend(self.endings[1]);
                }
            }
            let is_last = line.as_ptr_range().end == text.as_ptr_range().end;
            // In a template, white space is content.
            let stays = at == 0
                || is_in_template
                || long_string == Some(true)
                || (is_blank(line) && !is_last);
            let own = if stays { &[][..] } else { indent(line) };
            if !stays {
                result.extend(self.now(own)?);
            }
            result.extend(&line[own.len()..]);
            is_in_template ^= memchr::memchr_iter(b'`', line).count() % 2 == 1;
            for quotes in [b"\"\"\"", b"'''"] {
                if memchr::memmem::find_iter(line, quotes).count() % 2 == 1 {
                    let is_value = !line.trim_ascii_start().starts_with(quotes);
                    long_string = long_string.xor(Some(is_value));
                }
            }
        }
        Some(result)
    }
}
