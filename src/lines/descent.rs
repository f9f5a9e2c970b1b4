//! Which lines one change wrote, and which it only laid out anew.

use std::ops::Range;

use super::align::{self, Edit};
use super::text::{Lines, has_word, is_blank};
use super::tokens::{self, Tokens};

/// So many bytes of the unchanged text on either side are looked at too, to see whole blocks.
const MARGIN: usize = 300;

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

/// The cost follows the distance from the first difference to the last.
pub fn rewrites(old: &[u8], new: &[u8]) -> Vec<Rewrite> {
    const BLOCK: usize = 128;
    let head = shared_len(old.chunks(BLOCK).zip(new.chunks(BLOCK))).saturating_sub(MARGIN);
    let head = memchr::memrchr(b'\n', &old[..head]).map_or(0, |at| at + 1);
    let skipped = memchr::memchr_iter(b'\n', &old[..head]).count();
    let (old, new) = (&old[head..], &new[head..]);
    let tail = shared_len(old.rchunks(BLOCK).zip(new.rchunks(BLOCK))).saturating_sub(MARGIN);
    let tail = memchr::memchr(b'\n', &old[old.len() - tail..]).map_or(0, |at| tail - at - 1);
    let [old, new] = [old, new].map(|text| Lines::of(&text[..text.len() - tail]));
    // A formatter's new brackets and blank lines match old ones by chance.
    let mut edits = Vec::new();
    for edit in align::line_edits(&old, &new) {
        align::push(&mut edits, edit, |between| !has_word(old.get(between)));
    }
    let rewrite = |edit: Edit| {
        let shift = |lines: Range<usize>, by: usize| lines.start + by..lines.end + by;
        let sources = sources(old.get(edit.old.clone()), new.get(edit.new.clone()));
        let shifted = |lines: Option<_>| Some(shift(lines?, skipped + edit.old.start));
        Rewrite {
            sources: sources.into_iter().map(shifted).collect(),
            bytes: [old.span(edit.old.clone()), new.span(edit.new.clone())]
                .map(|it| shift(it, head)),
            old: shift(edit.old, skipped),
            new: shift(edit.new, skipped),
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
