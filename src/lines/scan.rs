//! Cuts a text into words, strings and signs.

use std::hash::Hasher;

use rustc_hash::FxHasher;

use super::text::is_word_byte;

#[derive(Debug, Clone, Copy)]
pub struct Token {
    pub start: usize,
    pub end: usize,
    pub line: usize,
    /// Equal for tokens that mean the same.
    pub key: u64,
    /// A name, a number or a string.
    pub is_word: bool,
    /// The byte, for any other.
    pub sign: u8,
    /// Whether brackets of any kind are open around it.
    pub is_enclosed: bool,
}

impl Token {
    pub fn opens(&self) -> bool {
        matches!(self.sign, b'(' | b'[' | b'{')
    }

    pub fn closes(&self) -> bool {
        matches!(self.sign, b')' | b']' | b'}')
    }
}

/// The length of the string that `rest` starts with. An apostrophe or a lifetime starts none.
pub fn string_len(before: &[u8], rest: &[u8]) -> Option<usize> {
    let word = before.iter().rev().take_while(|&&it| is_word_byte(it));
    let prefix = &before[before.len() - word.count()..];
    if prefix.len() > 2 || !prefix.iter().all(|it| b"bfruBFRU".contains(it)) {
        return None;
    }
    let mut at = 1;
    while *rest.get(at).filter(|&&it| it != b'\n')? != rest[0] {
        at += 1 + usize::from(rest[at] == b'\\' && rest.get(at + 1) != Some(&b'\n'));
    }
    let runs_on = rest.get(at + 1).is_some_and(|&it| is_word_byte(it));
    (rest[0] == b'"' || !runs_on).then_some(at + 1)
}

/// The length of the word that `rest` starts with. `1.2.3` is one.
fn word_len(rest: &[u8]) -> usize {
    let is_point = |at: usize| {
        rest[0].is_ascii_digit()
            && rest[at] == b'.'
            && rest.get(at + 1).is_some_and(u8::is_ascii_digit)
    };
    let inside = |&at: &usize| is_word_byte(rest[at]) || is_point(at);
    (0..rest.len()).take_while(inside).count()
}

fn key_of(token: &[u8]) -> u64 {
    let mut hasher = FxHasher::default();
    match token {
        [b'"' | b'\'', inner @ .., _] => {
            hasher.write_u8(1);
            let quotes = |at: usize| matches!(inner[at..], [b'\\', b'"' | b'\'', ..]);
            let kept = (0..inner.len()).filter(|&at| !quotes(at));
            hasher.write(&Vec::from_iter(kept.map(|at| inner[at])));
        }
        _ => hasher.write(token),
    }
    hasher.finish()
}

pub fn scan(text: &[u8]) -> Vec<Token> {
    let (mut tokens, mut start, mut line, mut open) = (Vec::new(), 0, 0, 0_usize);
    while let Some(&byte) = text.get(start) {
        if byte.is_ascii_whitespace() {
            (start, line) = (start + 1, line + usize::from(byte == b'\n'));
            continue;
        }
        let word = match byte {
            b'"' | b'\'' => string_len(&text[..start], &text[start..]),
            _ => Some(word_len(&text[start..])).filter(|&len| len > 0),
        };
        let end = start + word.unwrap_or(1);
        let token = Token {
            start,
            end,
            line,
            key: key_of(&text[start..end]),
            is_word: word.is_some(),
            sign: if word.is_some() { 0 } else { byte },
            is_enclosed: open > 0,
        };
        open = (open + usize::from(token.opens())).saturating_sub(token.closes().into());
        tokens.push(token);
        start = end;
    }
    tokens
}

/// How many brackets close that were not opened, and how many stay open.
pub fn unmatched_brackets(tokens: &[Token]) -> [usize; 2] {
    tokens
        .iter()
        .fold([0, 0], |[closed, open], token| match open {
            _ if token.opens() => [closed, open + 1],
            0 if token.closes() => [closed + 1, 0],
            _ if token.closes() => [closed, open - 1],
            _ => [closed, open],
        })
}
