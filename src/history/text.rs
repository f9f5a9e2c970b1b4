//! A change to a file as lines: its hunks, and the file with some of them taken back.

use std::ops::Range;
use std::time::{Duration, Instant};

use similar::{Algorithm, DiffTag};

use super::History;
use crate::lines::{Lines, is_blank, is_unended};
pub use crate::tree::LONGEST_TEXT;
use crate::tree::{Node, OrDoubt, Tree};

/// With more lines than this, in both versions, from the first difference to the last, all of
/// those count as replaced. That keeps the memory of a diff within bounds.
pub const MOST_COMPARED_LINES: usize = 1 << 20;
const CONTEXT: usize = 3;
/// After this long, a diff settles for one that is correct but not the shortest.
const PATIENCE: Duration = Duration::from_secs(1);

/// Whether changes of white space alone, line breaks included, are in a patch.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum WhiteSpace {
    #[default]
    Shown,
    Ignored,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Hunk {
    /// Line numbers, from 0.
    pub old: Range<usize>,
    pub new: Range<usize>,
    /// The lines with their endings, one after another.
    text: Vec<u8>,
    /// For each line, ` `, `-` or `+`, and where it ends in `text`.
    ends: Vec<(u8, u32)>,
}

/// Names a hunk by its lines and by their place in the old version, which later edits do not move.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct HunkId(pub u64);

impl Hunk {
    pub fn id(&self) -> HunkId {
        let mut hasher = blake3::Hasher::new();
        hasher.update(&self.old.start.to_le_bytes());
        for (sign, line) in self.lines() {
            hasher.update(&[sign]).update(line);
        }
        let hash = *hasher.finalize().as_bytes();
        HunkId(u64::from_le_bytes(std::array::from_fn(|at| hash[at])))
    }

    pub fn header(&self) -> String {
        let side = |lines: &Range<usize>| {
            let first = lines.start + usize::from(!lines.is_empty());
            format!("{first},{}", lines.len())
        };
        format!("@@ -{} +{} @@", side(&self.old), side(&self.new))
    }

    pub fn count(&self, sign: u8) -> usize {
        self.ends.iter().filter(|(own, _)| *own == sign).count()
    }

    /// Each line with its ending, after its sign.
    pub fn lines(&self) -> impl ExactSizeIterator<Item = (u8, &[u8])> {
        let mut start = 0;
        self.ends.iter().map(move |&(sign, end)| {
            let start = std::mem::replace(&mut start, end as usize);
            (sign, &self.text[start..end as usize])
        })
    }

    fn push(&mut self, sign: u8, lines: &Lines<'_>, range: Range<usize>) {
        for number in range {
            self.text.extend(lines.get(number..number + 1));
            self.ends.push((sign, self.text.len() as u32));
        }
    }
}

/// The ranges of lines that were removed and added in each place where the two differ.
fn edits(old: &Lines<'_>, new: &Lines<'_>) -> Vec<(Range<usize>, Range<usize>)> {
    let same =
        |in_old: usize, in_new: usize| old.get(in_old..in_old + 1) == new.get(in_new..in_new + 1);
    let shorter = old.len().min(new.len());
    let (mut head, mut tail) = (0, 0);
    if old.len() + new.len() > MOST_COMPARED_LINES {
        head = (0..shorter).take_while(|&at| same(at, at)).count();
        tail = (1..=shorter - head)
            .take_while(|&back| same(old.len() - back, new.len() - back))
            .count();
    }
    let middles = (head..old.len() - tail, head..new.len() - tail);
    if middles.0.len() + middles.1.len() > MOST_COMPARED_LINES {
        return vec![middles];
    }
    let (old, new): (Vec<_>, Vec<_>) = (
        middles.0.map(|at| old.get(at..at + 1)).collect(),
        middles.1.map(|at| new.get(at..at + 1)).collect(),
    );
    let deadline = Some(Instant::now() + PATIENCE);
    let ops = similar::capture_diff_slices_deadline(Algorithm::Myers, &old, &new, deadline);
    // Positions are counted here, from the lengths alone, so that they always add up.
    let mut at = (head, head);
    let edits = ops.iter().filter_map(|op| {
        let edit = (
            at.0..at.0 + op.old_range().len(),
            at.1..at.1 + op.new_range().len(),
        );
        at = (edit.0.end, edit.1.end);
        (op.tag() != DiffTag::Equal).then_some(edit)
    });
    edits.collect()
}

pub fn hunks(old: &[u8], new: &[u8]) -> Vec<Hunk> {
    let (old, new, mut hunks) = (Lines::of(old), Lines::of(new), Vec::<Hunk>::new());
    for (removed, added) in edits(&old, &new) {
        if hunks
            .last()
            .is_none_or(|last| removed.start - last.old.end > 2 * CONTEXT)
        {
            let lead = removed.start.min(CONTEXT);
            hunks.push(Hunk {
                old: removed.start - lead..removed.start - lead,
                new: added.start - lead..added.start - lead,
                text: Vec::new(),
                ends: Vec::new(),
            });
        }
        let Some(hunk) = hunks.last_mut() else {
            continue;
        };
        hunk.push(b' ', &old, hunk.old.end..removed.start);
        (hunk.old.end, hunk.new.end) = (removed.end, added.end);
        hunk.push(b'-', &old, removed);
        hunk.push(b'+', &new, added);
    }
    for hunk in &mut hunks {
        let trail = (old.len() - hunk.old.end).min(CONTEXT);
        hunk.push(b' ', &old, hunk.old.end..hunk.old.end + trail);
        (hunk.old.end, hunk.new.end) = (hunk.old.end + trail, hunk.new.end + trail);
    }
    hunks
}

/// `old` with those changes made that lead to `new` and are only of white space.
fn with_white_space_of(old: &[u8], new: &[u8]) -> Vec<u8> {
    let bare =
        |text: &[u8]| Vec::from_iter(text.iter().copied().filter(|it| !it.is_ascii_whitespace()));
    let (old, new) = (Lines::of(old), Lines::of(new));
    // The filled lines, without their white space, are compared in their place.
    let [(old_filled, old_bare), (new_filled, new_bare)] = [&old, &new].map(|lines| {
        let filled = Vec::from_iter((0..lines.len()).filter(|&at| !is_blank(lines.line(at))));
        let text = Vec::from_iter(
            filled
                .iter()
                .flat_map(|&at| [bare(lines.line(at)), vec![b'\n']].concat()),
        );
        (filled, text)
    });
    let mut changes = Vec::<(Range<usize>, Range<usize>)>::new();
    for (removed, added) in edits(&Lines::of(&old_bare), &Lines::of(&new_bare)) {
        match changes
            .last_mut()
            .filter(|last| last.0.end == removed.start)
        {
            Some(last) => (last.0.end, last.1.end) = (removed.end, added.end),
            None => changes.push((removed, added)),
        }
    }
    // With the blank lines on either side.
    let widen = |filled: &[usize], own: Range<usize>, len: usize| {
        own.start.checked_sub(1).map_or(0, |at| filled[at] + 1)
            ..filled.get(own.end).copied().unwrap_or(len)
    };
    let (mut text, mut at) = (Vec::new(), 0);
    for (removed, added) in changes {
        let (removed, added) = (
            widen(&old_filled, removed, old.len()),
            widen(&new_filled, added, new.len()),
        );
        if bare(old.get(removed.clone())) != bare(new.get(added.clone())) {
            text.extend(new.get(at..added.start));
            text.extend(is_unended(&text).then_some(b'\n'));
            text.extend(old.get(removed));
            at = added.end;
        }
    }
    text.extend(new.get(at..new.len()));
    text
}

/// `new` with `rejected`, which are some of its hunks in order, taken back.
pub fn without<'a>(new: &[u8], rejected: impl Iterator<Item = &'a Hunk>) -> Vec<u8> {
    let (new, mut text, mut at) = (Lines::of(new), Vec::new(), 0);
    for hunk in rejected {
        text.extend(new.get(at..hunk.new.start));
        let old = hunk.lines().filter(|(sign, _)| *sign != b'+');
        text.extend(old.flat_map(|(_, line)| line));
        at = hunk.new.end;
    }
    text.extend(new.get(at..new.len()));
    text
}

impl History {
    /// A file's text or a symlink's target, which is empty for no node. `None` for anything else,
    /// and for what is binary or too long.
    pub fn text(&self, node: Option<&Node>) -> OrDoubt<Option<Vec<u8>>> {
        node.map_or(Ok(Some(Vec::new())), |node| self.at(node.at).text(node))
    }

    /// `None` unless both sides are text.
    pub fn hunks(&self, before: Option<&Node>, after: Option<&Node>) -> OrDoubt<Option<Vec<Hunk>>> {
        self.hunks_with(before, after, WhiteSpace::Shown)
    }

    pub fn hunks_with(
        &self,
        before: Option<&Node>,
        after: Option<&Node>,
        white_space: WhiteSpace,
    ) -> OrDoubt<Option<Vec<Hunk>>> {
        let mut nodes = before.into_iter().chain(after);
        if nodes.any(|node| node.meta.size > LONGEST_TEXT) {
            return Ok(None);
        }
        let texts = self.text(before)?.zip(self.text(after)?);
        Ok(texts.map(|(old, new)| match white_space {
            WhiteSpace::Ignored if before.zip(after).is_some_and(|(it, _)| it.is_file()) => {
                hunks(&with_white_space_of(&old, &new), &new)
            }
            _ => hunks(&old, &new),
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_text_of_very_many_lines_gets_a_true_patch() {
        let old = b"a\n".repeat(MOST_COMPARED_LINES);
        let one_edit = [&old[..1000], b"b\n", &old[1002..]].concat();
        assert_eq!(
            hunks(&old, &one_edit)
                .iter()
                .map(|hunk| (hunk.count(b'-'), hunk.count(b'+')))
                .collect::<Vec<_>>(),
            [(1, 1)]
        );
        let all_new = b"b\n".repeat(MOST_COMPARED_LINES);
        assert!(without(&all_new, hunks(&old, &all_new).iter()) == old);
    }

    #[test]
    fn taking_back_every_hunk_gives_the_old_text_and_none_the_new() {
        let mut dice = fastrand::Rng::with_seed(5);
        for _ in 0..2000 {
            let mut text = |len| {
                (0..dice.usize(..len))
                    .flat_map(|_| [*dice.choice(b"abcdefgh").unwrap(), b'\n'])
                    .collect::<Vec<u8>>()
            };
            let old = text(60);
            let new = crate::fuzz::mutate(&mut dice, &old);
            let hunks = hunks(&old, &new);
            assert_eq!(without(&new, hunks.iter()), old);
            assert_eq!(without(&new, [].iter()), new);
            assert!(
                hunks
                    .iter()
                    .all(|hunk| hunk.count(b' ') + hunk.count(b'-') == hunk.old.len()
                        && hunk.count(b' ') + hunk.count(b'+') == hunk.new.len())
            );
        }
    }
}
