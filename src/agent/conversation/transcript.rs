//! What the agents' transcripts have in common: a JSON object on each line, and new lines only at the end.

use std::fs::{DirBuilder, File};
use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, Write};
use std::ops::Range;
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::error::ConversationError;
use crate::error::{Context, Error, Result};
use crate::store::Turn;
use crate::sys::escape;

/// So much of a transcript's end tells whether it has only grown since.
const TAIL_BYTES: u64 = 4096;

/// The prompt before which a conversation is to end.
pub struct Wanted<'a> {
    pub turn: &'a Turn,
    /// As history has it: cut short with `…`, or empty after a purge.
    pub text: &'a str,
    /// It came while the agent worked on an earlier prompt, so that both have one id.
    pub is_mid_turn: bool,
    /// It is the last of its conversation, which is to end after it instead.
    pub is_kept: bool,
}

/// Something that was said, by either side.
#[derive(Debug, Default)]
pub struct Message {
    pub start: u64,
    /// If the user typed it: its pieces of text.
    pub typed: Vec<String>,
    /// The agent's id of the prompt that it is, or follows from.
    pub turn: Option<String>,
}

/// Where a prompt is among the messages.
#[derive(Debug, PartialEq, Eq)]
pub enum Position {
    Message(usize),
    /// It is there in other words or not at all, and all from this byte on came after it.
    Offset(u64),
}

impl Wanted<'_> {
    pub fn path(&self) -> Result<PathBuf> {
        let path = self.turn.transcript.as_ref().map(|path| path.absolute());
        Ok(path.ok_or(ConversationError::Unrecorded)?)
    }

    /// The prompt's whole text, if this is it.
    pub fn text_in<'m>(&self, message: &'m Message) -> Option<&'m String> {
        let start = self.text.strip_suffix('…').filter(|it| !it.is_empty());
        message.typed.iter().find(|text| {
            text.trim() == self.text.trim() || start.is_some_and(|start| text.starts_with(start))
        })
    }

    fn position(&self, messages: &[Message], has_only_grown: bool) -> Option<Position> {
        let id = self.turn.id.as_ref().filter(|_| !self.is_mid_turn);
        if let Some(at) = (messages.iter()).position(|it| id.is_some() && it.turn.as_ref() == id) {
            return Some(Position::Message(at));
        }
        let is_it = |at: &usize| !self.text.is_empty() && self.text_in(&messages[*at]).is_some();
        let (mut all, offset) = ((0..messages.len()).filter(is_it), self.turn.offset);
        if !has_only_grown {
            return all
                .next()
                .filter(|_| all.next().is_none())
                .map(Position::Message);
        }
        let later = messages.partition_point(|message| message.start < offset);
        let next = (later..messages.len()).find(|&at| !messages[at].typed.is_empty());
        // A transcript that was made after the hook may begin with the turns of another.
        if offset == 0 && !self.text.is_empty() {
            let is_only = next.is_some() && messages.iter().all(|it| it.turn.is_none());
            let fallback = is_only.then_some(Position::Offset(0));
            return all.next().map(Position::Message).or(fallback);
        }
        // An agent may write a prompt down before it runs its hooks, or after.
        let near = later.checked_sub(1).filter(is_it).or(next.filter(is_it));
        Some(near.map_or(Position::Offset(offset), Position::Message))
    }
}

fn checksum(file: &File, end: u64) -> io::Result<u32> {
    let mut tail = vec![0; end.min(TAIL_BYTES) as usize];
    let start = end - tail.len() as u64;
    file.read_exact_at(&mut tail, start)?;
    Ok(crc32fast::hash(&tail))
}

/// An agent names the path, and opening a pipe would never return.
fn open_regular(path: &Path) -> io::Result<File> {
    match path.metadata()?.is_file() {
        true => File::open(path),
        false => Err(io::ErrorKind::InvalidData.into()),
    }
}

/// A transcript's length, and the checksum of its last bytes. One that is not there yet is empty.
pub fn end_of(path: &Path) -> (u64, u32) {
    let end = open_regular(path).and_then(|file| {
        let length = file.metadata()?.len();
        Ok((length, checksum(&file, length)?))
    });
    end.unwrap_or_default()
}

/// JavaScript writes half of a surrogate pair as an escape, which is no valid text here.
fn without_lone_surrogates(line: &[u8]) -> Vec<u8> {
    let unit = |at: usize| {
        let digits = line.get(at..at + 6)?.strip_prefix(b"\\u")?;
        u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
    };
    let (mut clean, mut at) = (line.to_vec(), 0);
    while at < line.len() {
        at += match (unit(at), unit(at + 6)) {
            (Some(0xd800..0xdc00), Some(0xdc00..0xe000)) => 12,
            (Some(0xd800..0xe000), _) => {
                clean[at + 2..at + 6].copy_from_slice(b"fffd");
                6
            }
            _ => 1 + usize::from(line[at] == b'\\'),
        };
    }
    clean
}

fn parse(line: &[u8]) -> Option<Value> {
    let again = || serde_json::from_slice(&without_lone_surrogates(line)).ok();
    let value: Value = serde_json::from_slice(line).ok().or_else(again)?;
    value.is_object().then_some(value)
}

/// The pieces of text in a message's content, which is a string or a list of parts.
pub fn texts(content: &Value) -> Vec<String> {
    let parts = content.as_array().into_iter().flatten();
    let texts = parts.filter_map(|part| part["text"].as_str());
    content
        .as_str()
        .into_iter()
        .chain(texts)
        .map(Into::into)
        .collect()
}

/// A random UUID.
pub fn fresh_id() -> Result<String> {
    let mut bytes = [0; 16];
    let drawn = getrandom::fill(&mut bytes).map_err(io::Error::other);
    drawn.context("cannot draw a random number")?;
    (bytes[6], bytes[8]) = (bytes[6] & 0x0f | 0x40, bytes[8] & 0x3f | 0x80);
    let hex = format!("{:032x}", u128::from_be_bytes(bytes));
    Ok([0..8, 8..12, 12..16, 16..20, 20..32]
        .map(|part| &hex[part])
        .join("-"))
}

pub fn make_private_dir(dir: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(dir)
}

pub struct Transcript {
    pub path: PathBuf,
    file: File,
}

impl Transcript {
    pub fn open(path: PathBuf) -> Result<Self> {
        match open_regular(&path) {
            Ok(file) => Ok(Self { path, file }),
            Err(err) => Err(match (err.kind(), (&path).into()) {
                (io::ErrorKind::NotFound, path) => ConversationError::Missing { path }.into(),
                (io::ErrorKind::InvalidData, path) => {
                    ConversationError::UnknownFormat { path }.into()
                }
                (_, path) => return Err(err).context(format_args!("cannot read {path}")),
            }),
        }
    }

    pub fn unknown_format(&self) -> Error {
        let path = (&self.path).into();
        ConversationError::UnknownFormat { path }.into()
    }

    pub fn lacks_prompt(&self) -> Error {
        let path = (&self.path).into();
        ConversationError::NotInTranscript { path }.into()
    }

    /// Like the agents, it passes over a line that is no JSON.
    fn read(
        &self,
        end: u64,
        mut each: impl FnMut(Range<u64>, Value) -> io::Result<()>,
    ) -> io::Result<()> {
        (&self.file).rewind()?;
        let (mut lines, mut start) = (BufReader::new((&self.file).take(end)), 0);
        let mut line = Vec::new();
        while let length @ 1.. = lines.read_until(b'\n', &mut line)? as u64 {
            parse(&line).map_or(Ok(()), |value| each(start..start + length, value))?;
            start += length;
            line.clear();
        }
        Ok(())
    }

    /// Gives `each` every line, and where it is.
    pub fn scan(&self, mut each: impl FnMut(Range<u64>, Value)) -> Result<()> {
        let read = self.read(u64::MAX, |place, line| {
            each(place, line);
            Ok(())
        });
        read.context(format_args!("cannot read {}", escape(&self.path)))
    }

    /// `messages` are in the order of the file.
    pub fn locate(&self, wanted: &Wanted<'_>, messages: &[Message]) -> Result<Position> {
        let Turn { offset, tail, .. } = *wanted.turn;
        let has_only_grown = checksum(&self.file, offset).is_ok_and(|sum| sum == tail);
        let position = wanted.position(messages, has_only_grown);
        let position = position.map(|it| {
            if wanted.is_kept {
                Position::Offset(u64::MAX)
            } else {
                it
            }
        });
        position.ok_or_else(|| self.lacks_prompt())
    }

    /// Writes the lines before `end`, as `edit` gives them, to a new file that only its owner may read.
    /// That appears whole or not at all.
    pub fn copy(
        &self,
        end: u64,
        to: &Path,
        mut edit: impl FnMut(Value) -> Option<Value>,
    ) -> Result<()> {
        let mut write = || {
            let dir = to.parent().unwrap_or(to);
            make_private_dir(dir)?;
            let mut out = BufWriter::new(tempfile::NamedTempFile::new_in(dir)?);
            self.read(end, |_, line| {
                edit(line).map_or(Ok(()), |line| writeln!(out, "{line}"))
            })?;
            let draft = out.into_inner()?;
            draft.as_file().sync_all()?;
            draft.persist_noclobber(to)?;
            io::Result::Ok(())
        };
        write().context(format_args!("cannot write {}", escape(to)))
    }
}

#[cfg(test)]
mod tests {
    use super::Position::{Message as At, Offset};
    use super::*;

    /// Each word is a message, ten bytes after the last. `-` is an answer.
    fn position(said: &str, text: &str, offset: u64, has_only_grown: bool) -> Option<Position> {
        let message = |(at, word): (usize, &str)| Message {
            start: at as u64 * 10,
            typed: Vec::from_iter((word != "-").then(|| word.into())),
            turn: None,
        };
        let messages = Vec::from_iter(said.split(' ').enumerate().map(message));
        let turn = &Turn {
            offset,
            ..Turn::default()
        };
        let wanted = Wanted {
            turn,
            text,
            is_mid_turn: false,
            is_kept: false,
        };
        wanted.position(&messages, has_only_grown)
    }

    #[test]
    fn a_prompt_is_found_by_its_place_and_never_taken_for_another_with_its_words() {
        let thrice = "yes - yes - yes -";
        assert_eq!(position(thrice, "yes", 0, true), Some(At(0)));
        assert_eq!(position(thrice, "yes", 20, true), Some(At(2)));
        // It was written before the hook ran, or the last answer only afterwards.
        assert_eq!(position(thrice, "yes", 30, true), Some(At(2)));
        assert_eq!(position("a - b -", "b", 10, true), Some(At(2)));
        assert_eq!(
            position("a - expanded - /b", "/b", 20, true),
            Some(Offset(20))
        );
        assert_eq!(position("a - longer -", "long…", 20, true), Some(At(2)));
        assert_eq!(position(thrice, "", 20, true), Some(Offset(20)));
        assert_eq!(position("copied - b -", "b", 0, true), Some(At(2)));
        assert_eq!(position("a - b -", "b", 5, false), Some(At(2)));
        assert_eq!(position(thrice, "yes", 20, false), None);
    }

    #[test]
    fn half_a_surrogate_pair_does_not_lose_its_line() {
        let line = br#"{"a": "\ud83d\ude00 \ud83d \\ud83d \ude00"}"#;
        assert_eq!(parse(line).unwrap()["a"], "😀 \u{fffd} \\ud83d \u{fffd}");
    }
}
