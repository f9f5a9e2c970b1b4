//! Looks at a merged text as a whole, for what no side has and no language allows.

use rustc_hash::FxHashMap;

use super::context::Sides;
use super::fit::continues;
use crate::lines::moves::LineKey;
use crate::lines::text::{Lines, depth, is_blank, is_word_byte};

/// Each line that is not blank, after the one before it, and where it starts in the text.
fn neighbours<'a>(lines: &Lines<'a>) -> Vec<([&'a [u8]; 2], usize)> {
    let filled = Vec::from_iter((0..lines.len()).filter(|&at| !is_blank(lines.line(at))));
    let pair = |it: &[usize]| {
        let start = lines.span(it[1]..it[1] + 1).start;
        ([lines.line(it[0]), lines.line(it[1])], start)
    };
    filled.windows(2).map(pair).collect()
}

fn is_indented([above, line]: [&[u8]; 2]) -> bool {
    depth(line) > depth(above)
}

fn has_trailing_comma([above, line]: [&[u8]; 2]) -> bool {
    above.trim_ascii_end().ends_with(b",")
        && matches!(line.trim_ascii_start().first(), Some(b'}' | b']'))
}

/// Where a line of `merged` starts that is indented under one which opens nothing, or that closes a
/// list after a comma where only strings are names, as in JSON.
pub fn first_flaw(sides: &Sides<'_>, merged: &[u8]) -> Option<usize> {
    let (mut opens, mut allows_comma) = (FxHashMap::<_, bool>::default(), false);
    for lines in [&sides.followed.base, &sides.followed.ours, &sides.theirs] {
        for (pair, _) in neighbours(lines) {
            *opens.entry(LineKey::of(pair[0])).or_default() |= is_indented(pair);
            allows_comma |= has_trailing_comma(pair);
        }
    }
    let is_data = matches!(merged.trim_ascii_start().first(), Some(b'{' | b'['));
    let is_flaw = |pair @ [above, line]: [&[u8]; 2]| {
        let last = above.trim_ascii_end().last();
        let is_complete = last.is_some_and(|&it| is_word_byte(it) || b")]\"';".contains(&it));
        let is_stray = is_indented(pair)
            && is_complete
            && !continues(line)
            && opens.get(&LineKey::of(above)) == Some(&false);
        is_stray || (is_data && !allows_comma && has_trailing_comma(pair))
    };
    let mut all = neighbours(&Lines::of(merged)).into_iter();
    all.find(|(pair, _)| is_flaw(*pair)).map(|(_, start)| start)
}
