//! What some lines leave open: brackets, long strings and comments, and blocks.

use super::scan::{scan, unmatched_brackets};
use super::text::depth;

/// Lines with the default can be taken out of a text, or put into one, and the rest still pairs up.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct Nesting {
    brackets: [usize; 2],
    /// Whether a long string, a fence or a comment opens or closes.
    quotes: [bool; 4],
}

impl Nesting {
    pub fn of(text: &[u8]) -> Self {
        let count = |mark: &[u8]| memchr::memmem::find_iter(text, mark).count();
        let is_odd = |mark: &[u8]| count(mark) % 2 == 1;
        let tokens = scan(text);
        let signs = |signs: [u8; 2]| {
            let pairs = tokens.windows(2).filter(|it| it[0].end == it[1].start);
            pairs.filter(|it| [it[0].sign, it[1].sign] == signs).count()
        };
        let in_comment = signs(*b"/*") != signs(*b"*/");
        Self {
            brackets: unmatched_brackets(&tokens),
            quotes: [is_odd(b"\"\"\""), is_odd(b"'''"), is_odd(b"`"), in_comment],
        }
    }

    pub fn unmatched(self) -> usize {
        self.brackets.iter().sum::<usize>() + self.quotes.iter().filter(|&&it| it).count()
    }
}

/// Whether one line could stand in for another without changing what the lines around belong to.
pub fn has_same_shape(one: &[u8], other: &[u8]) -> bool {
    let shape = |line: &[u8]| {
        let last = line.trim_ascii_end().last().copied();
        let leads_on = last.filter(|last| b",:\\".contains(last));
        (
            depth(line),
            Nesting::of(line),
            leads_on,
            line.ends_with(b"\r\n"),
        )
    };
    shape(one) == shape(other)
}
