//! A text as lines, and what can be said of one line.

use std::ops::Range;

/// A text of up to 4 GiB, by lines. Only a line feed ends a line, as in git.
pub struct Lines<'a> {
    pub text: &'a [u8],
    /// Where each line starts, and where the last one ends.
    starts: Vec<u32>,
}

impl<'a> Lines<'a> {
    pub fn of(text: &'a [u8]) -> Self {
        let mut starts = vec![0];
        starts.extend(memchr::memchr_iter(b'\n', text).map(|at| at as u32 + 1));
        starts.extend(is_unended(text).then_some(text.len() as u32));
        Self { text, starts }
    }

    pub fn len(&self) -> usize {
        self.starts.len() - 1
    }

    /// Where some lines are in the text.
    pub fn span(&self, lines: Range<usize>) -> Range<usize> {
        self.starts[lines.start] as usize..self.starts[lines.end] as usize
    }

    pub fn get(&self, lines: Range<usize>) -> &'a [u8] {
        &self.text[self.span(lines)]
    }

    pub fn line(&self, number: usize) -> &'a [u8] {
        self.get(number..number + 1)
    }

    pub fn all(&self) -> Vec<&'a [u8]> {
        Vec::from_iter((0..self.len()).map(|number| self.line(number)))
    }

    /// The whole lines that some bytes lie in.
    pub(super) fn around(&self, bytes: Range<usize>) -> Range<usize> {
        let first = self.starts[..self.len()].partition_point(|&at| at as usize <= bytes.start);
        let end = self.starts.partition_point(|&at| (at as usize) < bytes.end);
        first.saturating_sub(1)..end.max(first)
    }
}

/// Whether the last line has no line feed.
pub fn is_unended(text: &[u8]) -> bool {
    text.last().is_some_and(|&last| last != b'\n')
}

/// The lines that are not blank.
pub fn filled(text: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    let lines = text.split(|&byte| byte == b'\n');
    lines.filter(|line| !is_blank(line))
}

pub fn is_blank(text: &[u8]) -> bool {
    text.trim_ascii_start().is_empty()
}

pub fn is_word_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'_' || byte >= 0x80
}

pub fn has_word(text: &[u8]) -> bool {
    text.iter().copied().any(is_word_byte)
}

/// How many of its bytes are in words. A line of few could be anybody's.
pub fn weight(text: &[u8]) -> usize {
    text.iter().filter(|&&byte| is_word_byte(byte)).count()
}

pub fn indent(line: &[u8]) -> &[u8] {
    let is_indent = |byte: &&u8| matches!(byte, b' ' | b'\t');
    &line[..line.iter().take_while(is_indent).count()]
}

/// The indentation, in columns.
pub fn depth(line: &[u8]) -> usize {
    let columns = |&byte: &u8| if byte == b'\t' { 8 } else { 1 };
    indent(line).iter().map(columns).sum()
}

/// How its lines end.
pub fn line_ending(text: &[u8]) -> &'static [u8] {
    match memchr::memchr(b'\n', text) {
        Some(at) if text[..at].ends_with(b"\r") => b"\r\n",
        _ => b"\n",
    }
}

/// From 0 for two lines with no pair of letters in common to 1 for the same, white space aside.
pub fn likeness(one: &[u8], other: &[u8]) -> f64 {
    let [one, other] = [one, other].map(String::from_utf8_lossy);
    strsim::sorensen_dice(&one, &other)
}
