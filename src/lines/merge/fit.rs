//! Whether later work that is right beside a change can do without what the change takes away.
//!
//! A line that was added at the end of a function needs the function, and a decorator needs what it
//! stands above. Taking those out from under them would give a text that nobody wrote.

use std::ops::Range;

use crate::lines::nesting::Nesting;
use crate::lines::text::{Lines, depth, filled, is_blank, is_unended, is_word_byte};

fn starts_with_any(line: &[u8], starts: &[&str]) -> bool {
    let line = line.trim_ascii_start();
    starts
        .iter()
        .any(|start| line.starts_with(start.as_bytes()))
}

fn first_word(line: &[u8]) -> &[u8] {
    let mut words = line.trim_ascii_start().split(|&byte| !is_word_byte(byte));
    words.next().unwrap_or_default()
}

fn last_byte(line: &[u8]) -> Option<u8> {
    line.trim_ascii_end().last().copied()
}

/// A comment, an attribute or a decorator, which is about the line below.
pub fn annotates(line: &[u8]) -> bool {
    starts_with_any(line, &["@", "#", "//", "/*", "*/", "-- ", "<!--"])
        && !starts_with_any(line, &["#include", "#define", "#import", "#!", "@import"])
}

/// Whether it goes on with the statement above, at the same depth.
pub fn continues(line: &[u8]) -> bool {
    const WORDS: [&[u8]; 9] = [
        b"else", b"elif", b"elsif", b"catch", b"except", b"finally", b"rescue", b"then", b"do",
    ];
    WORDS.contains(&first_word(line))
        || line.trim_ascii() == b"{"
        || is_underline(line)
        || starts_with_any(line, &["?", "&&", "||", "| "])
        || matches!(line.trim_ascii_start(), [b'.', next, ..] if is_word_byte(*next) && depth(line) > 0)
}

fn is_underline(line: &[u8]) -> bool {
    let line = line.trim_ascii_end();
    line.len() >= 3 && b"=-~^".contains(&line[0]) && line.iter().all(|&byte| byte == line[0])
}

/// A heading or a table's name, to which all below belongs.
fn starts_section(line: &[u8]) -> bool {
    let is_table = line.starts_with(b"[") && last_byte(line) == Some(b']');
    is_table || line.starts_with(b"##") || is_underline(line)
}

/// Whether `rest` belongs to the same kind of thing after `new` as after `old`.
fn keeps_place(old: &[u8], new: &[u8], rest: &[u8]) -> bool {
    let Some(below) = filled(rest).next() else {
        return true;
    };
    let limit = depth(below) + usize::from(continues(below));
    let [was, is] = [old, new].map(|text| filled(text).rfind(|line| depth(line) < limit));
    let has_parent = match (was, is) {
        (Some(was), Some(is)) => {
            let ends_alike = last_byte(was) == last_byte(is) && !continues(below);
            depth(was) == depth(is) && (first_word(was) == first_word(is) || ends_alike)
        }
        (None, None) => true,
        // One more link of a chain.
        _ => filled(old).chain(filled(new)).all(|line| {
            depth(line) > depth(below) || (depth(line) == depth(below) && continues(line))
        }),
    };
    let [was, is] = [old, new].map(|text| filled(text).any(starts_section));
    let mut next = filled(rest).take(2);
    has_parent && (was == is || starts_section(below) || next.nth(1).is_some_and(is_underline))
}

/// Whether `before` makes sense with `old` gone from between it and `rest`.
fn stands_alone(before: &[u8], old: &[u8], rest: &[u8], is_later: bool) -> bool {
    let (Some(above), Some(first)) = (filled(before).next_back(), filled(old).next()) else {
        return true;
    };
    let below = filled(rest).next();
    let is_emptied =
        depth(above) < depth(first) && below.is_none_or(|it| depth(it) <= depth(above));
    if !is_later {
        return !(is_emptied && last_byte(above) == Some(b':'));
    }
    let is_right_above = before.trim_ascii_end().len() + 2 >= before.len()
        && !before.ends_with(b"\n\n")
        && !is_blank(old.split(|&byte| byte == b'\n').next().unwrap_or_default());
    let is_orphan = is_right_above && annotates(above) && !filled(old).all(annotates);
    let is_label = |line| last_byte(line) == Some(b':') && first_word(line) == b"case";
    let falls_through = is_label(above) && is_label(first);
    !(is_emptied || is_orphan || falls_through)
}

/// Whether the line above `lines` would lead on to nothing, were they to give way to `new`.
pub fn leaves_loose_end(ours: &Lines<'_>, lines: Range<usize>, new: &[u8]) -> bool {
    let end = |text| filled(text).next_back().and_then(last_byte);
    let (above, own) = (end(ours.get(0..lines.start)), end(ours.get(lines)));
    is_blank(new) && matches!(above, Some(b',' | b'\\')) && own.is_some() && own != above
}

/// Whether `new` can take the place of some `lines`. `is_later` says whether later work has changed
/// what is above them, and what is below.
pub fn fits(ours: &Lines<'_>, lines: Range<usize>, new: &[u8], is_later: [bool; 2]) -> bool {
    let (before, old) = (ours.get(0..lines.start), ours.get(lines.clone()));
    let rest = ours.get(lines.end..ours.len());
    if (is_unended(before) && !new.is_empty()) || (is_unended(new) && !rest.is_empty()) {
        return false;
    }
    // A line that is indented further would come under whatever has been put above it.
    let [was, is] = [old, new].map(|text| filled(text).next().map(depth));
    let above = filled(before).next_back().map(depth);
    if is_later[0] && was.is_some() && is > was && above > was {
        return false;
    }
    is_later == [false; 2]
        || (Nesting::of(old) == Nesting::of(new)
            && keeps_place(old, new, rest)
            && (!is_blank(new) || stands_alone(before, old, rest, is_later[0])))
}
