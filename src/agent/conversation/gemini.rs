//! Gemini CLI: a transcript is a header, then messages and edits of them. Its start is the conversation as it was.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::transcript::{Message, Position, Transcript, Wanted, fresh_id, make_private_dir, texts};
use crate::error::{Context, Result};
use crate::location::paths_in;
use crate::sys::{Timestamp, escape};

/// The file by which a folder says whose it is.
const OWNER: &str = ".project_root";

pub struct Earlier {
    transcript: Transcript,
    /// `None` if there are no turns.
    end: Option<u64>,
    directory: PathBuf,
}

/// Gemini CLI resumes no conversation that has only its own greeting, or commands.
fn is_resumable(message: &Value) -> bool {
    let text = texts(&message["content"]).concat();
    let is_own = ["<session_context>", "<hook_context>", "/", "?"]
        .iter()
        .any(|start| text.trim_start().starts_with(start));
    message["type"] == "gemini" || (message["type"] == "user" && !is_own)
}

/// The ids of the messages, and whether each is resumable, as the lines so far leave them.
#[derive(Default)]
struct Replay(Vec<(Value, bool)>);

impl Replay {
    fn apply(&mut self, line: &Value) {
        let entry = |message: &Value| (message["id"].clone(), is_resumable(message));
        if let Some(id) = line.get("$rewindTo") {
            let kept = self.0.iter().position(|(own, _)| own == id);
            self.0.truncate(kept.unwrap_or(0));
        } else if let Some(messages) = line["$set"]["messages"].as_array() {
            self.0 = messages.iter().map(entry).collect();
        } else if line["id"].is_string() {
            self.0.push(entry(line));
        }
    }
}

pub fn find(wanted: &Wanted<'_>) -> Result<(Option<String>, Earlier)> {
    let transcript = Transcript::open(wanted.path()?)?;
    let (mut messages, mut has_header) = (Vec::new(), false);
    // Where each line ends, and whether there is something to resume after it.
    let (mut replay, mut states) = (Replay::default(), Vec::new());
    transcript.scan(|place, line| {
        has_header |= line["sessionId"].is_string() && line.get("messages").is_none();
        if line["id"].is_string() && (line["type"] == "user" || line["type"] == "gemini") {
            let mut typed = [texts(&line["displayContent"]), texts(&line["content"])].concat();
            typed.retain(|text| line["type"] == "user" && !text.starts_with("<session_context>"));
            let (start, turn) = (place.start, None);
            messages.push(Message { start, typed, turn });
        }
        replay.apply(&line);
        states.push((place.end, replay.0.iter().any(|(_, counts)| *counts)));
    })?;
    if !has_header {
        return Err(transcript.unknown_format());
    }
    let (text, end) = match transcript.locate(wanted, &messages)? {
        Position::Message(at) => (wanted.text_in(&messages[at]).cloned(), messages[at].start),
        Position::Offset(offset) => (None, offset),
    };
    let last = states.iter().rfind(|(line_end, _)| *line_end <= end);
    let earlier = Earlier {
        end: last.is_some_and(|(_, has_turns)| *has_turns).then_some(end),
        directory: wanted.turn.directory.absolute(),
        transcript,
    };
    Ok((text, earlier))
}

/// The folder of a directory among those in `all`. If it has none, it gets one, which Gemini CLI
/// will know by its owner file.
fn folder_of(all: &Path, dir: &Path, id: &str) -> io::Result<PathBuf> {
    let owner = |folder: &Path| std::fs::read_to_string(folder.join(OWNER)).ok();
    let is_own = |owner: String| Path::new(owner.trim()) == dir;
    let registry = std::fs::read(all.with_file_name("projects.json")).unwrap_or_default();
    let registry: Value = serde_json::from_slice(&registry).unwrap_or_default();
    let listed = registry["projects"][&*dir.to_string_lossy()].as_str();
    let listed = listed.filter(|name| Path::new(name).file_name() == Some(name.as_ref()));
    let listed = listed.map(|name| all.join(name));
    if let Some(folder) = (listed.filter(|folder| owner(folder).is_none_or(is_own)))
        .or_else(|| paths_in(all).find(|folder| owner(folder).is_some_and(is_own)))
    {
        return Ok(folder);
    }
    let name = dir.file_name().unwrap_or_default().to_string_lossy();
    let name = name
        .to_lowercase()
        .replace(|it: char| !it.is_ascii_alphanumeric(), "-");
    let folder = all.join(format!("{name:.100}-{id:.8}"));
    make_private_dir(&folder)?;
    let mut file = std::fs::File::create_new(folder.join(OWNER))?;
    file.write_all(dir.as_os_str().as_encoded_bytes())?;
    Ok(folder)
}

impl Earlier {
    /// Returns the new conversation's id, and its file if it has turns.
    pub fn write(&self, dir: &Path) -> Result<(String, Option<PathBuf>)> {
        let (id, original) = (fresh_id()?, &self.transcript.path);
        let Some(end) = self.end else {
            return Ok((id, None));
        };
        let now = Timestamp::now().zoned().timestamp();
        let name = format!("session-{}-{id:.8}.jsonl", now.strftime("%Y-%m-%dT%H-%M"));
        let path = match original.ancestors().nth(3) {
            _ if dir == self.directory => original.with_file_name(name),
            Some(all) if all.ends_with("tmp") => {
                let doing = format_args!("cannot make a folder in {}", escape(all));
                folder_of(all, dir, &id)
                    .context(doing)?
                    .join("chats")
                    .join(name)
            }
            _ => return Err(self.transcript.unknown_format()),
        };
        let now = format!("{now:.3}");
        self.transcript.copy(end, &path, |mut line| {
            let fields = match line.get("$set") {
                Some(_) => &mut line["$set"],
                None => &mut line,
            };
            // Gemini CLI lists and expires conversations by these times.
            for (name, value) in [
                ("sessionId", &id),
                ("startTime", &now),
                ("lastUpdated", &now),
            ] {
                if let Some(field) = fields.get_mut(name) {
                    *field = value.as_str().into();
                }
            }
            Some(line)
        })?;
        Ok((id, Some(path)))
    }
}
