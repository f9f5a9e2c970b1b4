//! Keeps of a tool's input what can name a file, up to a fixed size.

use std::io::BufRead;

use serde_json::Value;

use super::json::Scanner;
use crate::api::{PATCH_HEADER, Tool};

/// Linux takes no longer path.
pub const LONGEST_PATH: usize = 4096;
/// For all scripts and patches of one input.
const MOST_SCRIPT_BYTES: usize = 3 << 20;
/// How much is kept of the end of a longer script, and of the headers of a longer patch.
const ENDING_BYTES: usize = 64 << 10;
const MOST_FIELDS: usize = 64;

/// The start and the end of a script, as the commands around a long here-document, and the lines
/// between them that name the files of a patch.
#[derive(Default)]
struct Excerpt {
    start: Vec<u8>,
    room: usize,
    headers: Vec<u8>,
    has_lost_header: bool,
    end: Vec<u8>,
    is_cut: bool,
}

impl Excerpt {
    fn push(&mut self, part: &[u8]) {
        if self.end.is_empty() && part.len() <= self.room {
            self.room -= part.len();
            return self.start.extend(part);
        }
        if self.end.is_empty() {
            // A header must not be torn in two.
            let line = memchr::memrchr(b'\n', &self.start)
                .filter(|at| self.start.len() - at < 2 * LONGEST_PATH);
            self.end = self.start.split_off(line.unwrap_or(self.start.len()));
        }
        self.end.extend(part);
        if self.end.len() > 2 * ENDING_BYTES {
            self.is_cut = true;
            let going = self.end.len() - ENDING_BYTES;
            for at in memchr::memmem::find_iter(&self.end, &format!("\n{PATCH_HEADER}"))
                .take_while(|at| *at < going)
            {
                let line = self.end[at + 1..].split(|byte| *byte == b'\n').next();
                self.has_lost_header |= self.headers.len() > ENDING_BYTES;
                if !self.has_lost_header {
                    self.headers.push(b'\n');
                    self.headers.extend(line.unwrap_or_default());
                }
            }
            self.end.drain(..going);
        }
    }

    fn text(mut self) -> String {
        if self.is_cut {
            // This stands for an unknown part, so that half a path is never taken for a whole one.
            let gap = "\u{fffd}".as_bytes();
            self.start.extend(gap);
            if !self.headers.is_empty() {
                self.start.extend(self.headers.iter().chain(b"\n"));
            }
            self.start.extend(gap);
        }
        self.start.extend(self.end);
        String::from_utf8_lossy(&self.start).into_owned()
    }
}

#[derive(Default)]
pub struct Input {
    pub value: Value,
    script_bytes: usize,
    is_script_cut: bool,
    /// A field or a header that names a file was left out.
    has_lost_name: bool,
}

impl Input {
    /// What has been read stays if the input ends early.
    pub fn read(&mut self, scanner: &mut Scanner<impl BufRead>) -> Option<()> {
        if scanner.peek()? == b'"' {
            self.value = self.script(scanner)?.into();
            return Some(());
        }
        self.value = serde_json::Map::new().into();
        scanner.fields(|scanner, key| {
            let count = self.value.as_object().map_or(0, serde_json::Map::len);
            let is_wanted = Tool::holds_script(&key) || Tool::holds_path(&key);
            // Other fields only tell calls apart that have no id.
            if count >= MOST_FIELDS * if is_wanted { 16 } else { 1 } {
                self.has_lost_name |= is_wanted;
                return scanner.skip_value();
            }
            self.value[key.as_str()] = match scanner.peek()? {
                b'"' if Tool::holds_script(&key) => self.script(scanner)?.into(),
                b'[' if Tool::holds_script(&key) => self.words(scanner)?.into(),
                b'"' => Some(scanner.string(LONGEST_PATH)?)
                    .filter(|text| text.len() < LONGEST_PATH)
                    .into(),
                _ => return scanner.skip_value(),
            };
            Some(())
        })
    }

    fn script(&mut self, scanner: &mut Scanner<impl BufRead>) -> Option<String> {
        let mut excerpt = Excerpt {
            room: MOST_SCRIPT_BYTES.saturating_sub(self.script_bytes),
            ..Excerpt::default()
        };
        let end = scanner.string_in_parts(|part| {
            excerpt.push(part);
            true
        });
        // The caller finds out for itself that the input has ended.
        excerpt.is_cut |= end.is_none();
        self.is_script_cut |= excerpt.is_cut;
        self.has_lost_name |= excerpt.has_lost_header;
        let text = excerpt.text();
        self.script_bytes += text.len() + size_of::<Value>();
        Some(text)
    }

    fn words(&mut self, scanner: &mut Scanner<impl BufRead>) -> Option<Vec<String>> {
        let mut words = Vec::new();
        scanner.items(|scanner| {
            self.is_script_cut |= self.script_bytes > MOST_SCRIPT_BYTES;
            if scanner.peek()? != b'"' || self.script_bytes > MOST_SCRIPT_BYTES {
                return scanner.skip_value();
            }
            self.script(scanner).map(|word| words.push(word))
        });
        Some(words)
    }

    /// `is_whole` says that the event was read to its end.
    pub fn into_tool(self, id: String, name: String, is_whole: bool) -> Tool {
        let mut tool = Tool {
            id,
            name,
            input: self.value,
            subagent: None,
            turn: String::new(),
            is_cut: self.has_lost_name || !is_whole,
        };
        tool.is_cut |= self.is_script_cut && tool.script().is_some();
        tool
    }
}
