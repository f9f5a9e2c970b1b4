//! Which lines one change wrote, and which it only laid out anew.

use std::ops::Range;

use super::align::{self, Edit};
use super::blocks::line_edits;
use super::text::{Lines, has_word, is_blank};
use super::tokens::{self, Tokens};

/// So many bytes of the unchanged text on either side are looked at too, to see whole blocks.
const MARGIN: usize = 300;
/// Texts are compared this many bytes at a time.
const BLOCK: usize = 128;

/// A place where two versions differ, in lines.
#[derive(Debug)]
pub struct Rewrite {
    pub old: Range<usize>,
    pub new: Range<usize>,
    /// Where those are in the old text, and in the new one.
    pub bytes: [Range<usize>; 2],
    /// For each new line, the old lines whose words it has, unless it was written here.
    pub sources: Vec<Option<Range<usize>>>,
}

/// The length of what two texts begin with, or end with, to within a block.
fn shared_len<'a>(blocks: impl Iterator<Item = (&'a [u8], &'a [u8])>) -> usize {
    let same = blocks.take_while(|(one, other)| one == other);
    same.map(|(one, _)| one.len()).sum()
}

/// How far two texts that differ at their start go until they are the same again for long. The ends
/// are the starts of lines, well inside that stretch. `None` if that is not near.
fn rejoin(old: &[u8], new: &[u8]) -> Option<[usize; 2]> {
    const NEAR: usize = 8 << 10;
    let near = [old, new].map(|text| &text[..text.len().min(2 * NEAR)]);
    let distances = std::iter::successors(Some(2 * MARGIN + 2 * BLOCK), |it| Some(2 * it));
    distances.take_while(|&it| it <= NEAR).find_map(|distance| {
        let end = distance + memchr::memchr(b'\n', near[0].get(distance..)?)? + 1;
        let probe = old.get(end - MARGIN..end + MARGIN)?;
        let finder = memchr::memmem::Finder::new(probe);
        // Among repeated lines, it could be another place that looks the same.
        let [own, found] = near.map(|text| {
            let text = &text[..text.len().min(3 * end)];
            finder
                .find(text)
                .filter(|&at| finder.find(&text[at + 1..]).is_none())
        });
        own.and(found).map(|found| [end, found + MARGIN])
    })
}

/// What is the same is only compared, so the cost follows the size of the changes.
pub fn rewrites(old: &[u8], new: &[u8]) -> Vec<Rewrite> {
    let (mut all, mut bytes, mut lines) = (Vec::new(), [0; 2], [0; 2]);
    let count = |text: &[u8]| memchr::memchr_iter(b'\n', text).count();
    while bytes != [old.len(), new.len()] {
        let (old, new) = (&old[bytes[0]..], &new[bytes[1]..]);
        let head = shared_len(old.chunks(BLOCK).zip(new.chunks(BLOCK))).saturating_sub(MARGIN);
        let head = memchr::memrchr(b'\n', &old[..head]).map_or(0, |at| at + 1);
        let skipped = count(&old[..head]);
        (bytes, lines) = (bytes.map(|at| at + head), lines.map(|at| at + skipped));
        let (old, new) = (&old[head..], &new[head..]);
        let Some(ends) = rejoin(old, new) else {
            let tail =
                shared_len(old.rchunks(BLOCK).zip(new.rchunks(BLOCK))).saturating_sub(MARGIN);
            let tail =
                memchr::memchr(b'\n', &old[old.len() - tail..]).map_or(0, |at| tail - at - 1);
            all.extend(rewrites_in(
                [old, new].map(|text| &text[..text.len() - tail]),
                bytes,
                lines,
            ));
            break;
        };
        let parts = [&old[..ends[0]], &new[..ends[1]]];
        all.extend(rewrites_in(parts, bytes, lines));
        bytes = [0, 1].map(|side| bytes[side] + ends[side]);
        lines = [0, 1].map(|side| lines[side] + count(parts[side]));
    }
    all
}

/// `parts` begin at these `bytes` and `lines` of the two texts.
fn rewrites_in(parts: [&[u8]; 2], bytes: [usize; 2], lines: [usize; 2]) -> Vec<Rewrite> {
    let [old, new] = parts.map(Lines::of);
    // A formatter's new brackets and blank lines match old ones by chance.
    let (mut edits, (single, blocks)) = (Vec::new(), line_edits(&old, &new));
    for edit in single {
        align::push(&mut edits, edit, |between| !has_word(old.get(between)));
    }
    let rewrite = |edit: Edit| {
        let shift = |lines: Range<usize>, by: usize| lines.start + by..lines.end + by;
        let mut sources = sources(old.get(edit.old.clone()), new.get(edit.new.clone()));
        // A block that has moved is not the one like it whose place it has taken.
        for (at, source) in edit.new.clone().zip(&mut sources) {
            source.take_if(|source| {
                let from = edit.old.start + source.start;
                (blocks.iter()).any(|it| it.new.contains(&at) != it.old.contains(&from))
            });
        }
        let shifted = |own: Option<_>| Some(shift(own?, lines[0] + edit.old.start));
        Rewrite {
            sources: sources.into_iter().map(shifted).collect(),
            bytes: [
                shift(old.span(edit.old.clone()), bytes[0]),
                shift(new.span(edit.new.clone()), bytes[1]),
            ],
            old: shift(edit.old, lines[0]),
            new: shift(edit.new, lines[1]),
        }
    };
    edits.into_iter().map(rewrite).collect()
}

fn sources(old: &[u8], new: &[u8]) -> Vec<Option<Range<usize>>> {
    let (old_lines, new_lines) = (Lines::of(old), Lines::of(new));
    let mut sources = vec![None; new_lines.len()];
    if old.is_empty() || new.is_empty() {
        return sources;
    }
    let (from, to) = (Tokens::of(old), Tokens::of(new));
    let map = tokens::align([old, new], &from.list, &to.list);
    let back = align::inverse(&map, to.len());
    for (line, source) in sources.iter_mut().enumerate() {
        let own = to.on_lines(line..line + 1);
        let [run] = &align::runs(&back, own.clone())[..] else {
            continue;
        };
        let lines = from.list[run.new.start].line..from.list[run.new.end - 1].line + 1;
        let is_alike = |by| to.has_gap_like(own.start + by, (&from, run.new.start + by));
        // Taking a word out of a line is writing it too.
        let lost_none = from.on_lines(lines.clone()).all(|at| map[at].is_some());
        *source = (run.old == own && lost_none && (1..own.len()).all(is_alike)).then_some(lines);
    }
    // Lines without a token go with those that are like them, or else with a neighbour that was laid out anew.
    let [old_bare, new_bare] =
        [&old_lines, &new_lines].map(|it| it.all().into_iter().map(<[u8]>::trim_ascii));
    let edits = align::diff(&Vec::from_iter(new_bare), &Vec::from_iter(old_bare));
    let same = align::map_of(&edits, new_lines.len());
    let is_layout = !map.is_empty() && map.iter().chain(&back).all(Option::is_some);
    for line in (0..sources.len()).filter(|&line| to.on_lines(line..line + 1).is_empty()) {
        let follows = line > 0 && (is_layout || !is_blank(new_lines.line(line)));
        let neighbour = follows.then(|| sources[line - 1].clone()).flatten();
        sources[line] = same[line].map(|at| at..at + 1).or(neighbour);
    }
    sources
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rewrites_of_a_long_text_are_its_new_lines_and_no_others() {
        let mut dice = fastrand::Rng::with_seed(3);
        let mut lines = Vec::from_iter((0..600).map(|at| format!("old line {at}\n")));
        for round in 0..100 {
            let old = lines.concat().into_bytes();
            for edit in 0..dice.usize(..6) {
                let at = dice.usize(..=lines.len());
                let [removed, added] = [(); 2].map(|()| [0, 1, 2, 80][dice.usize(..4)]);
                let new = (0..added).map(|line| format!("new_{round}_{edit}_{line}\n"));
                lines.splice(at..lines.len().min(at + removed), new);
            }
            let (new, mut patched) = (lines.concat().into_bytes(), old.clone());
            for Rewrite {
                new: own,
                bytes: [from, to],
                ..
            } in rewrites(&old, &new).into_iter().rev()
            {
                assert_eq!(lines[own.clone()].concat().as_bytes(), &new[to.clone()]);
                assert!(
                    lines[own]
                        .iter()
                        .all(|it| it.starts_with(&format!("new_{round}_")))
                );
                patched.splice(from, new[to].iter().copied());
            }
            assert!(patched == new);
        }
    }
}
