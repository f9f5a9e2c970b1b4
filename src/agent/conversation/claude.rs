//! Claude Code: a transcript is a tree of lines, of which the latest branch is the conversation.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::transcript::{Message, Position, Transcript, Wanted, fresh_id, texts};
use crate::error::Result;
use crate::location::paths_in;

/// The kinds of line that the tree is made of. The others are caches and titles, which may tell of later turns.
const IN_TREE: &[&str] = &["user", "assistant", "attachment", "system", "progress"];
/// A longer name of a project's folder is cut here, and gets a hash.
const LONGEST_NAME: usize = 200;

pub struct Earlier {
    pub transcript: Transcript,
    /// `None` if there are no turns.
    end: Option<u64>,
    directory: PathBuf,
}

fn is_in_tree(line: &Value) -> bool {
    line["uuid"].is_string()
        && line["isSidechain"] != true
        && IN_TREE.iter().any(|kind| line["type"] == *kind)
}

fn message(start: u64, line: &Value) -> Option<Message> {
    let is_own = line["type"] == "user" && line["isCompactSummary"] != true;
    let typed = match line["type"].as_str()? {
        // What is typed while the agent works.
        "attachment" if line["attachment"]["type"] == "queued_command" => {
            texts(&line["attachment"]["prompt"])
        }
        "user" if is_own && line["isMeta"] != true => texts(&line["message"]["content"]),
        "user" | "assistant" => Vec::new(),
        _ => return None,
    };
    let turn = line["promptId"].as_str().filter(|_| is_own).map(Into::into);
    Some(Message { start, typed, turn })
}

/// A transcript moves to another project's folder with its conversation.
fn whereabouts(path: PathBuf) -> PathBuf {
    let name = path.file_name().unwrap_or_default();
    let folders = projects_of(&path).filter(|_| !path.exists());
    let mut others = folders
        .into_iter()
        .flat_map(paths_in)
        .map(|it| it.join(name));
    others.find(|other| other.exists()).unwrap_or(path.clone())
}

fn projects_of(transcript: &Path) -> Option<&Path> {
    (transcript.ancestors().nth(2)).filter(|dir| dir.ends_with("projects"))
}

pub fn find(wanted: &Wanted<'_>) -> Result<(Option<String>, Earlier)> {
    let transcript = Transcript::open(whereabouts(wanted.path()?))?;
    // For each message, where the line that it follows ends.
    let (mut messages, mut follows, mut ends) = (Vec::new(), Vec::new(), HashMap::new());
    transcript.scan(|place, line| {
        if !is_in_tree(&line) {
            return;
        }
        if let Some(message) = message(place.start, &line) {
            follows.push(match line.get("parentUuid") {
                Some(Value::Null) => 0,
                parent => {
                    let end = parent.and_then(|parent| ends.get(parent.as_str()?));
                    end.copied().unwrap_or(place.start)
                }
            });
            messages.push(message);
        }
        let uuid = line["uuid"].as_str().unwrap_or_default().to_owned();
        ends.entry(uuid).or_insert(place.end);
    })?;
    if messages.is_empty() {
        return Err(transcript.unknown_format());
    }
    // Between a prompt and the line that it follows lie the branches that Claude Code's own rewind has left.
    let (text, end) = match transcript.locate(wanted, &messages)? {
        Position::Message(at) => {
            let whole = messages[at..].iter().find_map(|it| wanted.text_in(it));
            (whole.cloned(), follows[at])
        }
        Position::Offset(offset) => (None, offset),
    };
    let earlier = Earlier {
        end: (messages[0].start < end).then_some(end),
        directory: wanted.turn.directory.absolute(),
        transcript,
    };
    Ok((text, earlier))
}

/// The folder in which Claude Code looks for the conversations of a directory.
fn folder_name(dir: &Path) -> String {
    let units = Vec::from_iter(dir.to_string_lossy().encode_utf16());
    let letter = |unit: &u16| match u8::try_from(*unit) {
        Ok(byte) if byte.is_ascii_alphanumeric() => char::from(byte),
        _ => '-',
    };
    let name = String::from_iter(units.iter().take(LONGEST_NAME).map(letter));
    if units.len() <= LONGEST_NAME {
        return name;
    }
    let mix = |hash: i32, unit: &u16| hash.wrapping_mul(31).wrapping_add((*unit).into());
    let hash = units.iter().fold(0, mix).unsigned_abs();
    let rests = std::iter::successors(Some(hash), |rest| Some(rest / 36).filter(|it| *it > 0));
    let digits = Vec::from_iter(rests.filter_map(|rest| char::from_digit(rest % 36, 36)));
    format!("{name}-{}", String::from_iter(digits.into_iter().rev()))
}

impl Earlier {
    /// Returns the new conversation's id, and its file if it has turns.
    pub fn write(&self, dir: &Path) -> Result<(String, Option<PathBuf>)> {
        let (id, original) = (fresh_id()?, &self.transcript.path);
        let Some(end) = self.end else {
            return Ok((id, None));
        };
        let name = format!("{id}.jsonl");
        let path = match projects_of(original).filter(|_| dir != self.directory) {
            Some(projects) => projects.join(folder_name(dir)).join(name),
            None => original.with_file_name(name),
        };
        self.transcript.copy(end, &path, |mut line| {
            let stays = is_in_tree(&line) || line["type"] == "content-replacement";
            let cwd = line["cwd"].as_str().map(Path::new);
            if let Some(inside) = cwd.and_then(|cwd| cwd.strip_prefix(&self.directory).ok()) {
                let moved = PathBuf::from_iter(dir.join(inside).components());
                line["cwd"] = moved.to_string_lossy().into();
            }
            line["sessionId"] = id.as_str().into();
            // It names the conversation's plan file, which the original goes on with.
            line.as_object_mut()?.shift_remove("slug");
            stays.then_some(line)
        })?;
        Ok((id, Some(path)))
    }
}
