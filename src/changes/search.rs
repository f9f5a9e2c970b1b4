//! Finds the changes that alter how often a text occurs in a file.

use std::collections::HashMap;

use memchr::memmem::Finder;
use parking_lot::Mutex;

use super::change::{Difference, PathChange};
use crate::history::History;
use crate::store::Seq;
use crate::sys::{self, Ino, Timestamp};
use crate::tree::{Node, OrDoubt};

/// The counts of this many versions are kept. Each is needed twice: after one step and before the next.
const REMEMBERED: usize = 200_000;

/// With smaller files than this on average, threads would mostly wait for the index.
const LEAST_SHARED_BYTES: u64 = 8 << 10;
const MOST_THREADS: usize = 4;

type VersionKey = (Ino, Timestamp, Option<Seq>);

pub struct Search<'a> {
    history: &'a History,
    /// The text, and if it has several lines, the same with CRLF.
    spellings: Vec<Finder<'static>>,
    /// `None` if case counts.
    lowering: Option<Lowering>,
    counts: Mutex<HashMap<VersionKey, u64>>,
}

/// Turns a stream into lower case. Bytes that are not UTF-8 stay as they are.
#[derive(Clone)]
struct Lowering {
    /// No other letters matter.
    is_ascii: bool,
    /// The beginning of a character that the last window ended in.
    unfinished: Vec<u8>,
}

impl Lowering {
    fn next(&mut self, bytes: &[u8]) -> Vec<u8> {
        if self.is_ascii {
            return bytes.to_ascii_lowercase();
        }
        let joined = [&std::mem::take(&mut self.unfinished), bytes].concat();
        let mut lower = Vec::with_capacity(joined.len());
        for chunk in joined.utf8_chunks() {
            lower.append(&mut self.unfinished);
            let letters = chunk.valid().chars().flat_map(char::to_lowercase);
            lower.extend(String::from_iter(letters).bytes());
            self.unfinished.extend(chunk.invalid());
        }
        lower
    }
}

impl<'a> Search<'a> {
    /// `text` is bytes in the files' own encoding, and is not empty.
    pub fn new(history: &'a History, text: &[u8], ignores_case: bool) -> Self {
        let lowering = ignores_case.then(|| Lowering {
            is_ascii: text.is_ascii(),
            unfinished: Vec::new(),
        });
        let lowered = lowering
            .clone()
            .map(|mut it| [it.next(text), it.unfinished].concat());
        let text = lowered.as_deref().unwrap_or(text);
        let crlf = Vec::from_iter(text.split(|&byte| byte == b'\n')).join(&b"\r\n"[..]);
        let mut spellings = vec![Finder::new(text).into_owned()];
        if crlf != text && !text.starts_with(b"\n") {
            spellings.push(Finder::new(&crlf).into_owned());
        }
        Self {
            history,
            spellings,
            lowering,
            counts: Mutex::default(),
        }
    }

    /// Whether each of the changes matches. Several threads share the work.
    pub fn matches(&self, changes: &[PathChange]) -> Vec<OrDoubt<bool>> {
        let search =
            |some: &[PathChange]| Vec::from_iter(some.iter().map(|it| self.matches_one(it)));
        let nodes = changes.iter().filter_map(|change| change.nodes().next());
        if nodes.map(|node| node.meta.size).sum::<u64>()
            <= LEAST_SHARED_BYTES * changes.len() as u64
        {
            return search(changes);
        }
        let threads =
            std::thread::available_parallelism().map_or(1, |cores| cores.get().min(MOST_THREADS));
        let mut shares = changes.chunks(changes.len().div_ceil(threads));
        let own = shares.next().unwrap_or_default();
        std::thread::scope(|scope| {
            let others = Vec::from_iter(shares.map(|share| scope.spawn(move || search(share))));
            let mut found = search(own);
            found.extend(others.into_iter().flat_map(sys::thread::join));
            found
        })
    }

    fn matches_one(&self, change: &PathChange) -> OrDoubt<bool> {
        match &change.difference {
            Difference::Unknown(doubt) => Err(doubt.clone().into()),
            Difference::Attributes | Difference::Renamed { modified: false } => Ok(false),
            _ => Ok(self.count(change.before.as_ref())? != self.count(change.after.as_ref())?),
        }
    }

    fn count(&self, node: Option<&Node>) -> OrDoubt<u64> {
        let Some(node) = node.filter(|node| node.is_file()) else {
            return Ok(0);
        };
        let version = (node.meta.ino, node.meta.ctime, node.next_record());
        if let Some(count) = self.counts.lock().remove(&version) {
            return Ok(count);
        }
        let recipe = self.history.recipe(node, None)?;
        // For each spelling, the end of what has been read, in which a match may have begun.
        let (mut count, mut tails) = (0, vec![Vec::new(); self.spellings.len()]);
        let (mut read_to, mut lowering) = (0, self.lowering.clone());
        let mut add = |bytes: &[u8], follows: bool| {
            for (finder, tail) in self.spellings.iter().zip(&mut tails) {
                if !follows {
                    tail.clear();
                }
                count += count_across(finder, tail, bytes);
            }
        };
        self.history
            .contents(&recipe)
            .stream(0..recipe.size, |offset, bytes| {
                let lowered = lowering.as_mut().map(|it| it.next(bytes));
                add(lowered.as_deref().unwrap_or(bytes), offset == read_to);
                read_to = offset + bytes.len() as u64;
                Ok(())
            })?;
        lowering.inspect(|it| add(&it.unfinished, true));
        let mut counts = self.counts.lock();
        if counts.len() >= REMEMBERED {
            counts.clear();
        }
        counts.insert(version, count);
        Ok(count)
    }
}

/// Counts the matches in `tail` and `bytes` together, and leaves in `tail` what the next could start in.
fn count_across(finder: &Finder<'_>, tail: &mut Vec<u8>, bytes: &[u8]) -> u64 {
    let joined = if tail.is_empty() {
        std::borrow::Cow::Borrowed(bytes)
    } else {
        [tail, bytes].concat().into()
    };
    let len = finder.needle().len();
    let (count, end) = finder
        .find_iter(&joined)
        .fold((0, 0), |(count, _), at| (count + 1, at + len));
    *tail = joined[end.max(joined.len().saturating_sub(len - 1))..].to_vec();
    count
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lower_case_does_not_depend_on_where_the_windows_end() {
        let text = ["ÄRGER Ω€".as_bytes(), b"\xe9Z\xc3"].concat();
        for window in 1..6 {
            let mut lowering = Lowering {
                is_ascii: false,
                unfinished: Vec::new(),
            };
            let mut lower = Vec::from_iter(text.chunks(window).flat_map(|it| lowering.next(it)));
            lower.extend(lowering.unfinished);
            assert_eq!(lower, ["ärger ω€".as_bytes(), b"\xe9z\xc3"].concat());
        }
    }

    #[test]
    fn the_count_does_not_depend_on_where_the_windows_end() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut text = |len| {
            std::iter::repeat_with(|| random.u8(b'a'..=b'b'))
                .take(len)
                .collect::<Vec<u8>>()
        };
        for (needle, window) in (1..6).flat_map(|needle| (1..9).map(move |window| (needle, window)))
        {
            let (needle, file, mut tail) = (text(needle), text(300), Vec::new());
            let finder = Finder::new(&needle);
            let counted: u64 = file
                .chunks(window)
                .map(|bytes| count_across(&finder, &mut tail, bytes))
                .sum();
            assert_eq!(counted, finder.find_iter(&file).count() as u64);
        }
    }
}
