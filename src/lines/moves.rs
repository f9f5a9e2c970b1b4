//! Finds lines again that have gone to another place.

use std::hash::Hasher;

use rustc_hash::{FxHashMap, FxHasher};

use super::scan::string_len;
use super::text::{is_word_byte, weight};

/// Lines with this many letters and digits between them are not written twice by chance.
pub const MOVE_WEIGHT: usize = 20;
/// A line that is at more places than this starts no run.
const MOST_PLACES: usize = 64;

/// A line, whatever its quotes, the separator at its end, and the white space outside its strings.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct LineKey {
    hash: u64,
    /// How many letters and digits it has.
    pub weight: usize,
    pub is_blank: bool,
}

impl LineKey {
    pub fn of(line: &[u8]) -> Self {
        let (mut hasher, line) = (FxHasher::default(), line.trim_ascii());
        let bare = line.strip_suffix(b",").or(line.strip_suffix(b";"));
        let (bare, mut string_end, mut last) = (bare.unwrap_or(line), 0, b' ');
        for (at, &byte) in bare.iter().enumerate() {
            if at >= string_end && matches!(byte, b'"' | b'\'' | b'`') {
                string_end = at + string_len(&bare[..at], &bare[at..]).unwrap_or(0);
            }
            if byte.is_ascii_whitespace() && at >= string_end {
                continue;
            }
            if is_word_byte(last) && is_word_byte(byte) && bare[at - 1] != last {
                hasher.write_u8(b' ');
            }
            hasher.write_u8(if byte == b'\'' { b'"' } else { byte });
            last = byte;
        }
        Self {
            hash: hasher.finish(),
            weight: weight(line),
            is_blank: line.is_empty(),
        }
    }
}

/// Lines in a row that two lists both have.
#[derive(Debug, Clone, Copy)]
pub struct SharedRun {
    /// Where it starts in each.
    pub starts: [usize; 2],
    pub len: usize,
    pub weight: usize,
    /// For each list, whether there are only blank lines between the run and a `None` or the end, on both sides.
    pub is_whole: [bool; 2],
}

/// The runs that count, heaviest first. No line with a word is in two, and none reaches over a `None`.
pub fn shared_runs(
    lists: [&[Option<LineKey>]; 2],
    counts: impl Fn(&SharedRun) -> bool,
) -> Vec<SharedRun> {
    let mut places = FxHashMap::<_, Vec<usize>>::default();
    for (at, key) in lists[1].iter().enumerate() {
        key.inspect(|key| places.entry(*key).or_default().push(at));
    }
    let agree = |one: usize, other: usize| {
        let key = lists[0].get(one).copied().flatten();
        key.is_some() && key == lists[1].get(other).copied().flatten()
    };
    let mut found = Vec::new();
    for (one, key) in lists[0].iter().enumerate() {
        let others = key.and_then(|key| places.get(&key));
        let others = others.filter(|all| all.len() <= MOST_PLACES || one == 0);
        for &other in others.into_iter().flatten() {
            let back = (1..=one.min(other)).take_while(|by| agree(one - by, other - by));
            let is_common =
                |by: &usize| lists[0][one - by].is_some_and(|it| places[&it].len() > MOST_PLACES);
            let common = back.clone().take_while(is_common).count();
            if back.clone().nth(common).is_none() {
                let len = common + (0..).take_while(|by| agree(one + by, other + by)).count();
                found.push(([one - common, other - common], len));
            }
        }
    }
    let measure = |(starts, len): ([usize; 2], usize)| {
        let is_whole = [0, 1].map(|side| {
            let (before, rest) = lists[side].split_at(starts[side]);
            is_blank_to_end(before.iter().rev()) && is_blank_to_end(rest[len..].iter())
        });
        let keys = lists[0][starts[0]..][..len].iter().flatten();
        let weight = keys.map(|key| key.weight).sum();
        SharedRun {
            starts,
            len,
            weight,
            is_whole,
        }
    };
    let mut found = Vec::from_iter(found.into_iter().map(measure).filter(counts));
    found.sort_by_key(|run| std::cmp::Reverse((run.weight, run.len)));
    let mut is_taken = lists.map(|list| vec![false; list.len()]);
    found.retain(|run| {
        let is_free = |side: usize, at: usize| {
            !is_taken[side][at] || lists[side][at].is_some_and(|key| key.weight == 0)
        };
        let stays = [0, 1].map(|side| {
            (run.starts[side]..)
                .take(run.len)
                .all(|at| is_free(side, at))
        });
        for side in (0..2).filter(|_| stays == [true; 2]) {
            is_taken[side][run.starts[side]..][..run.len].fill(true);
        }
        stays == [true; 2]
    });
    found
}

fn is_blank_to_end<'a>(keys: impl Iterator<Item = &'a Option<LineKey>>) -> bool {
    keys.map_while(|key| *key).all(|key| key.is_blank)
}
