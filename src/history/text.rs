//! A change to a file as lines: its hunks, and the file with some of them taken back.

use std::ops::Range;
use std::time::{Duration, Instant};

use similar::{Algorithm, DiffTag};

use super::{History, Look, Node};
use crate::sys::Kind;

/// A longer file is summarised, not compared line by line.
pub const LONGEST_TEXT: u64 = 8 << 20;
const CONTEXT: usize = 3;
/// After this long, a diff settles for one that is correct but not the shortest.
const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Hunk {
    /// Line numbers, from 0.
    pub old: Range<usize>,
    pub new: Range<usize>,
    /// Each line with its ending, after ` `, `-` or `+`.
    pub lines: Vec<(u8, Vec<u8>)>,
}

impl Hunk {
    pub fn header(&self) -> String {
        let side = |lines: &Range<usize>| format!("{},{}", lines.start + usize::from(!lines.is_empty()), lines.len());
        format!("@@ -{} +{} @@", side(&self.old), side(&self.new))
    }

    pub fn count(&self, sign: u8) -> usize {
        self.lines.iter().filter(|(own, _)| *own == sign).count()
    }
}

/// Only a line feed ends a line, as in git.
pub fn lines(text: &[u8]) -> Vec<&[u8]> {
    text.split_inclusive(|&byte| byte == b'\n').collect()
}

pub fn is_text(bytes: &[u8]) -> bool {
    !bytes.contains(&0)
}

pub fn hunks(old: &[u8], new: &[u8]) -> Vec<Hunk> {
    let (old, new) = (lines(old), lines(new));
    let ops = similar::capture_diff_slices_deadline(Algorithm::Myers, &old, &new, Some(Instant::now() + PATIENCE));
    // Positions are counted here, from the lengths alone, so that they always add up.
    let (mut hunks, mut at) = (Vec::<Hunk>::new(), (0, 0));
    let signed = |sign: u8, lines: &[&[u8]]| lines.iter().map(|line| (sign, line.to_vec())).collect::<Vec<_>>();
    for op in &ops {
        let (removed, added) = (at.0..at.0 + op.old_range().len(), at.1..at.1 + op.new_range().len());
        at = (removed.end, added.end);
        if op.tag() == DiffTag::Equal {
            continue;
        }
        if hunks.last().is_none_or(|last| removed.start - last.old.end > 2 * CONTEXT) {
            let lead = removed.start.min(CONTEXT);
            hunks.push(Hunk {
                old: removed.start - lead..removed.start - lead,
                new: added.start - lead..added.start - lead,
                lines: Vec::new(),
            });
        }
        let Some(hunk) = hunks.last_mut() else { continue };
        hunk.lines.extend(
            [signed(b' ', &old[hunk.old.end..removed.start]), signed(b'-', &old[removed]), signed(b'+', &new[added])]
                .concat(),
        );
        (hunk.old.end, hunk.new.end) = at;
    }
    for hunk in &mut hunks {
        let trail = (old.len() - hunk.old.end).min(CONTEXT);
        hunk.lines.extend(signed(b' ', &old[hunk.old.end..hunk.old.end + trail]));
        (hunk.old.end, hunk.new.end) = (hunk.old.end + trail, hunk.new.end + trail);
    }
    hunks
}

/// `new` with `rejected`, which are some of its hunks in order, taken back.
pub fn without<'a>(new: &[u8], rejected: impl Iterator<Item = &'a Hunk>) -> Vec<u8> {
    let (new, mut text, mut at) = (lines(new), Vec::new(), 0);
    for hunk in rejected {
        text.extend(new[at..hunk.new.start].concat());
        text.extend(hunk.lines.iter().filter(|(sign, _)| *sign != b'+').flat_map(|(_, line)| line));
        at = hunk.new.end;
    }
    text.extend(new[at..].concat());
    text
}

impl History {
    /// A file's text or a symlink's target, which is empty for no node. `None` for anything else,
    /// and for what is binary or too long.
    pub fn text(&self, node: Option<&Node>) -> Look<Option<Vec<u8>>> {
        Ok(match node {
            None => Some(Vec::new()),
            Some(node) if node.meta.is_file() => self.bytes(node, LONGEST_TEXT)?.filter(|bytes| is_text(bytes)),
            Some(node) if node.meta.kind() == Kind::Symlink => self.extras_of(node)?.link,
            Some(_) => None,
        })
    }

    /// `None` unless both sides are text.
    pub fn hunks(&self, before: Option<&Node>, after: Option<&Node>) -> Look<Option<Vec<Hunk>>> {
        if [before, after].into_iter().flatten().any(|node| node.meta.size > LONGEST_TEXT) {
            return Ok(None);
        }
        Ok(self.text(before)?.zip(self.text(after)?).map(|(old, new)| hunks(&old, &new)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn taking_back_every_hunk_gives_the_old_text_and_none_the_new() {
        let mut dice = fastrand::Rng::with_seed(5);
        for _ in 0..2000 {
            let mut text = |len| {
                (0..dice.usize(..len)).flat_map(|_| [*dice.choice(b"abcdefgh").unwrap(), b'\n']).collect::<Vec<u8>>()
            };
            let old = text(60);
            let new = crate::fuzz::mutate(&mut dice, &old);
            let hunks = hunks(&old, &new);
            assert_eq!(without(&new, hunks.iter()), old);
            assert_eq!(without(&new, [].iter()), new);
            assert!(hunks.iter().all(|hunk| hunk.count(b' ') + hunk.count(b'-') == hunk.old.len()
                && hunk.count(b' ') + hunk.count(b'+') == hunk.new.len()));
        }
    }
}
