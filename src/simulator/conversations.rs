//! The agents' transcripts, as Claude Code writes them, and what a retry must make of one.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::commands::{Restored, Typed};
use super::fault::{Checked, promise};
use crate::agent::conversation::end_of;
use crate::error::Result;
use crate::location::paths_in;
use crate::store::Turn;
use crate::sys::RelPath;

/// They lie beside the workspace.
pub struct Transcripts(PathBuf);

/// The words of the prompts in a transcript.
fn prompts_in(path: &Path) -> Vec<String> {
    let text = std::fs::read_to_string(path).unwrap_or_default();
    let lines = text
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap());
    let typed = lines.filter(|line| line["type"] == "user");
    typed
        .map(|line| line["message"]["content"].as_str().unwrap().into())
        .collect()
}

impl Transcripts {
    pub fn beside(root: &Path) -> Self {
        Self(root.with_file_name("transcripts"))
    }

    fn of(&self, conversation: &str) -> PathBuf {
        self.0.join(format!("{conversation}.jsonl"))
    }

    /// Writes a prompt and its answer. Returns what the prompt's hook has seen just before.
    pub fn add(&self, agent: &str, conversation: &str, dir: &Path, text: &str) -> Turn {
        let path = self.of(conversation);
        let ((offset, tail), last) = (end_of(&path), prompts_in(&path).pop());
        std::fs::create_dir_all(&self.0).unwrap();
        let file = std::fs::File::options()
            .create(true)
            .append(true)
            .open(&path);
        let (mut file, parent) = (file.unwrap(), last.map(|last| format!("{last} done")));
        let answer = format!("{text} done");
        for (kind, text, parent) in [
            ("user", text, parent.as_deref()),
            ("assistant", &answer, Some(text)),
        ] {
            let message = json!({ "content": text });
            let line =
                json!({ "type": kind, "uuid": text, "parentUuid": parent, "message": message });
            writeln!(file, "{line}").unwrap();
        }
        Turn {
            agent: agent.into(),
            conversation: conversation.into(),
            directory: RelPath::from_root(dir).unwrap_or_default(),
            transcript: RelPath::from_root(&path),
            offset,
            tail,
            ..Turn::default()
        }
    }

    /// The words of a conversation's prompts, oldest first.
    pub fn prompts(&self, conversation: &str) -> Vec<String> {
        prompts_in(&self.of(conversation))
    }

    pub fn state(self) -> TranscriptsState {
        let with_end = |path: PathBuf| (path.clone(), end_of(&path));
        let files = paths_in(&self.0).map(with_end).collect();
        TranscriptsState { all: self, files }
    }
}

/// Each transcript at one moment, with its length and a checksum.
pub struct TranscriptsState {
    all: Transcripts,
    files: BTreeSet<(PathBuf, (u64, u32))>,
}

impl TranscriptsState {
    /// Looks at what a restore has done to them since, unless it was killed.
    pub fn check(self, typed: &Typed, committed: &Result<Option<Restored>>) -> Checked {
        let (Typed::Retry { earlier, .. }, Ok(Some(_)) | Err(_)) = (typed, committed) else {
            return Ok(());
        };
        let report = committed.as_ref().ok().and_then(Option::as_ref);
        let (before, after) = (self.files, self.all.state());
        promise!(
            before.is_subset(&after.files),
            "a retry changes no transcript",
            "{:?}",
            after.files
        );
        let new = after.files.difference(&before);
        let made = Vec::from_iter(new.map(|(path, _)| (path.clone(), prompts_in(path))));
        let resume = report.and_then(|report| report.resume.as_deref());
        let wanted = resume.filter(|_| !earlier.is_empty());
        let wanted = wanted.map(|words| (after.all.of(&words[2]), earlier.clone()));
        promise!(
            made == Vec::from_iter(wanted),
            "a retry that is done makes a conversation of the earlier turns, and no other makes one",
            "{resume:?} after {earlier:?}: {made:?}"
        );
        let is_done = |it: &Restored| it.exit_code == 0 || (it.step.is_some() && !it.rolled_back);
        promise!(
            resume.is_some() || !report.is_some_and(is_done),
            "a retry takes back the files only with the conversation",
            "{report:?}"
        );
        Ok(())
    }
}
