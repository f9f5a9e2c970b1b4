//! Picks a few strings out of JSON of any size and depth, in constant memory.
//!
//! `serde_json` holds every string that it reads, and skips at a tenth of the speed at which an agent
//! can send a file's contents. What is skipped here is not checked.

use std::io::BufRead;

/// Each method gives `None` if the input ends, fails or is not JSON.
pub struct Scanner<R>(pub R);

impl<R: BufRead> Scanner<R> {
    fn buffer(&mut self) -> Option<&[u8]> {
        self.0.fill_buf().ok().filter(|bytes| !bytes.is_empty())
    }

    fn byte(&mut self) -> Option<u8> {
        let byte = self.buffer()?[0];
        self.0.consume(1);
        Some(byte)
    }

    /// Passes over the bytes for which `is_passed` holds, and looks at the next.
    fn pass(&mut self, mut is_passed: impl FnMut(u8) -> bool) -> Option<u8> {
        loop {
            let bytes = self.buffer()?;
            let at = bytes.iter().position(|&byte| !is_passed(byte));
            let (next, length) = (at.map(|at| bytes[at]), bytes.len());
            self.0.consume(at.unwrap_or(length));
            if next.is_some() {
                return next;
            }
        }
    }

    /// The first byte of what comes next. A byte order mark counts as white space.
    pub fn peek(&mut self) -> Option<u8> {
        self.pass(|byte| b" \t\r\n\xef\xbb\xbf".contains(&byte))
    }

    fn expect(&mut self, byte: u8) -> Option<()> {
        (self.peek()? == byte).then(|| self.0.consume(1))
    }

    /// Skips to the end of the string that has been begun.
    fn skip_rest_of_string(&mut self) -> Option<()> {
        // Whether an odd number of backslashes has just gone by.
        let mut is_escaped = false;
        loop {
            let bytes = self.buffer()?;
            let quote = memchr::memchr(b'"', bytes);
            let before = &bytes[..quote.unwrap_or(bytes.len())];
            let backslashes = before.iter().rev().take_while(|it| **it == b'\\').count();
            is_escaped = (backslashes % 2 == 1) != (is_escaped && backslashes == before.len());
            let length = before.len();
            self.0.consume(length + usize::from(quote.is_some()));
            if quote.is_some() && !std::mem::take(&mut is_escaped) {
                return Some(());
            }
        }
    }

    pub fn skip_value(&mut self) -> Option<()> {
        if !b"\"[{".contains(&self.peek()?) {
            return self.pass(|byte| !b",]}".contains(&byte)).map(drop);
        }
        let mut depth = 0u64;
        loop {
            let stop = self.pass(|byte| {
                match byte {
                    b'[' | b'{' => depth += 1,
                    b']' | b'}' => depth -= 1,
                    _ => {}
                }
                byte != b'"' && depth > 0
            })?;
            self.0.consume(1);
            if stop == b'"' {
                self.skip_rest_of_string()?;
            }
            if depth == 0 {
                return Some(());
            }
        }
    }

    fn code_unit(&mut self) -> Option<u16> {
        (0..4).try_fold(0, |unit, _| {
            Some(unit << 4 | char::from(self.byte()?).to_digit(16)? as u16)
        })
    }

    /// Gives a string's bytes to `keep`, part by part, until that returns false.
    pub fn string_in_parts(&mut self, mut keep: impl FnMut(&[u8]) -> bool) -> Option<()> {
        self.expect(b'"')?;
        let mut high_half = None;
        loop {
            let bytes = self.buffer()?;
            let length = memchr::memchr2(b'"', b'\\', bytes).unwrap_or(bytes.len());
            let wants_more = if length > 0 {
                let wants_more = keep(&bytes[..length]);
                self.0.consume(length);
                wants_more
            } else if self.byte()? == b'"' {
                return Some(());
            } else {
                let escaped = match self.byte()? {
                    b'b' => '\x08',
                    b'f' => '\x0c',
                    b'n' => '\n',
                    b'r' => '\r',
                    b't' => '\t',
                    b'u' => match self.code_unit()? {
                        unit @ 0xd800..0xdc00 => {
                            high_half = Some(unit);
                            continue;
                        }
                        // JavaScript writes half a pair where it has cut a text short.
                        unit => char::decode_utf16(high_half.take().into_iter().chain([unit]))
                            .last()?
                            .unwrap_or(char::REPLACEMENT_CHARACTER),
                    },
                    other => other.into(),
                };
                keep(escaped.encode_utf8(&mut [0; 4]).as_bytes())
            };
            if !wants_more {
                return self.skip_rest_of_string();
            }
        }
    }

    /// The first `most` bytes of a string. Any other value counts as an empty one.
    pub fn string(&mut self, most: usize) -> Option<String> {
        let mut kept = Vec::new();
        if self.peek()? != b'"' {
            self.skip_value()?;
        } else {
            self.string_in_parts(|part| {
                kept.extend(&part[..part.len().min(most - kept.len())]);
                kept.len() < most
            })?;
        }
        Some(String::from_utf8_lossy(&kept).into_owned())
    }

    fn members(
        &mut self,
        [opens, closes]: [u8; 2],
        mut member: impl FnMut(&mut Self) -> Option<()>,
    ) -> Option<()> {
        if self.peek()? != opens {
            return self.skip_value();
        }
        self.0.consume(1);
        while self.peek()? != closes {
            member(self)?;
            if self.peek()? != closes {
                self.expect(b',')?;
            }
        }
        self.expect(closes)
    }

    /// `item` must read or skip one value. What is not an array is skipped.
    pub fn items(&mut self, item: impl FnMut(&mut Self) -> Option<()>) -> Option<()> {
        self.members(*b"[]", item)
    }

    /// `field` is given each key, and must read or skip its value. What is not an object is skipped.
    pub fn fields(&mut self, mut field: impl FnMut(&mut Self, String) -> Option<()>) -> Option<()> {
        const LONGEST_KEY: usize = 256;
        self.members(*b"{}", |scanner| {
            let key = scanner.string(LONGEST_KEY)?;
            scanner.expect(b':')?;
            field(scanner, key)
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn strings_are_read_and_values_skipped_wherever_the_buffer_ends() {
        let mut random = fastrand::Rng::with_seed(1);
        let parts = ["\\", "\"", "\n", "\u{1}", "é", "😀", "]", "{", "a", ","];
        for _ in 0..500 {
            let mut text = || -> String {
                (0..random.usize(..9))
                    .map(|_| parts[random.usize(..parts.len())])
                    .collect()
            };
            let (wanted, other) = (text(), text());
            let whole = json!({ "a": other, "b": [[other, 1.5], { &other: null }], "c": true, "d": wanted });
            let whole = whole.to_string().replace('😀', r"\ud83d\ude00");
            let input = std::io::BufReader::with_capacity(random.usize(1..9), whole.as_bytes());
            let mut found = None;
            let end = Scanner(input).fields(|scanner, key| match &*key {
                "a" => scanner.string(1).map(drop),
                "d" => scanner.string(100).map(|text| found = Some(text)),
                _ => scanner.skip_value(),
            });
            assert_eq!((end, found), (Some(()), Some(wanted)), "{whole}");
        }
    }
}
