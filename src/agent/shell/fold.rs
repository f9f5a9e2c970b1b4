//! Keeps long lists of names away from the parser, which needs a kilobyte for each word.
//!
//! The middle of a list is replaced by one word. A list has no character that could end a command
//! or a quotation, so the script has the same shape as before, wherever the list stands.

use std::borrow::Cow;
use std::ops::Range;

/// So many words stay at each end of a list: the program, its options, and the target of `mv`.
const KEPT: usize = 16;
/// Of Unicode's private use area. A list's number stands between two of them.
const FENCE: char = '\u{e000}';

#[derive(Debug, Default)]
pub struct Lists(Vec<String>);

/// The length of the word that `text` starts with, if it can be a part of a list.
fn name_length(text: &str) -> Option<usize> {
    let mut quote = None;
    for (at, byte) in text.bytes().enumerate() {
        match byte {
            b' ' if quote.is_none() => return Some(at),
            b'\'' | b'"' if quote.is_none() => quote = Some(byte),
            b'\'' | b'"' if quote == Some(byte) => quote = None,
            _ if b"'\"\\`;&|<>(){}#\n\t".contains(&byte) => return None,
            _ => {}
        }
    }
    None
}

/// The words of a list.
pub fn words(mut list: &str) -> impl Iterator<Item = &str> {
    let all = std::iter::from_fn(move || {
        let word = &list[..name_length(list)?];
        list = &list[word.len() + 1..];
        Some(word)
    });
    all.filter(|word| !word.is_empty())
}

/// The middle of the list that `text` starts with, which is empty for a short one, and where the list ends.
fn middle(text: &str) -> (Range<usize>, usize) {
    let (mut ends, mut count, mut start, mut at) = ([0; KEPT], 0, 0, 0);
    while let Some(length) = name_length(&text[at..]) {
        at += length + 1;
        ends[count % KEPT] = at;
        count += 1;
        if count == KEPT {
            start = at;
        }
    }
    let end = if count > 4 * KEPT {
        ends[count % KEPT]
    } else {
        start
    };
    (start..end, at)
}

impl Lists {
    pub fn fold(&mut self, mut text: &str) -> String {
        let mut folded = String::new();
        while !text.is_empty() {
            let (middle, end) = middle(text);
            let next = text[end..]
                .find(' ')
                .map_or(text.len(), |blank| end + blank + 1);
            folded += &text[..middle.start];
            if !middle.is_empty() {
                folded += &format!("{FENCE}{}{FENCE} ", self.0.len());
                self.0.push(text[middle.clone()].to_owned());
            }
            folded += &text[middle.end..next];
            text = &text[next..];
        }
        folded
    }

    /// The list that this word stands for.
    pub fn get(&self, word: &str) -> Option<&String> {
        let number = word.strip_prefix(FENCE)?.strip_suffix(FENCE)?;
        self.0.get(number.parse::<usize>().ok()?)
    }

    /// For quoted text, in which a list was no list.
    pub fn unfold<'a>(&self, text: &'a str) -> Cow<'a, str> {
        if !text.contains(FENCE) {
            return text.into();
        }
        let parts = text.split(FENCE).enumerate().map(|(at, part)| {
            let list = part.parse::<usize>().ok().and_then(|at| self.0.get(at));
            list.filter(|_| at % 2 == 1)
                .map_or(part, |list| &list[..list.len() - 1])
        });
        parts.collect::<String>().into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folded_script_is_short_and_loses_nothing() {
        let names: String = (0..500).map(|n| format!("a{n} 'b {n}' ")).collect();
        let script = format!("cd x; rm {names}last && echo \"{names}\"\nls");
        let mut lists = Lists::default();
        let folded = lists.fold(&script);
        assert!(folded.len() < 600, "{folded}");
        assert_eq!(lists.unfold(&folded), script);
        let list = folded.split(' ').find_map(|word| lists.get(word)).unwrap();
        assert!(words(list).any(|word| word == "'b 250'"));
    }
}
