//! A call of one of an agent's tools, and what its input names.

use std::path::{Path, PathBuf};

use serde_json::Value;

/// How the lines of a patch start that name its files.
pub const PATCH_HEADER: &str = "*** ";

#[derive(Debug, Clone, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Tool {
    pub id: String,
    pub name: String,
    pub input: Value,
    /// The subagent that calls it.
    pub subagent: Option<String>,
    /// The agent's own name for the turn, or nothing.
    pub turn: String,
    /// A part of the input that may name files was too long to keep.
    pub is_cut: bool,
}

/// How a call does its work. That tells its changes from those of the calls that overlap it.
#[derive(Debug, Clone, PartialEq, serde::Serialize, serde::Deserialize)]
pub enum CallKind {
    Shell,
    /// The agent writes these files itself.
    Edit(Vec<PathBuf>),
    /// An MCP server does it.
    Server,
    StartsAgent,
    /// It runs a script that starts subagents for as long as it lasts.
    StartsAgents,
    /// It gives more work to the subagent with this id.
    TellsAgent(String),
    Other,
}

/// The files of a longer patch are not told apart.
const MOST_EDITED: usize = 64;
/// Parts of the names of the tools that only look at the files which they name.
const READERS: [&str; 6] = ["read", "grep", "glob", "list", "search", "view"];

const DIRECTORY_KEYS: [&str; 5] = [
    "workdir",
    "working_directory",
    "dir_path",
    "directory",
    "cwd",
];

fn names_a_file(key: &str) -> bool {
    let key = key.to_lowercase();
    ["path", "file", "source", "destination"]
        .iter()
        .any(|word| key.contains(word))
}

impl Tool {
    /// Whether a field of the input can hold a script or a patch.
    pub fn holds_script(key: &str) -> bool {
        ["command", "cmd", "input", "patch"].contains(&key)
    }

    /// Whether a field of the input can hold a path.
    pub fn holds_path(key: &str) -> bool {
        DIRECTORY_KEYS.contains(&key) || names_a_file(key)
    }

    /// The script of a shell tool.
    pub fn script(&self) -> Option<String> {
        if self.name == "apply_patch" || self.name.to_lowercase().starts_with("mcp") {
            return None;
        }
        match self.input.get("command").or(self.input.get("cmd"))? {
            Value::String(script) => Some(script.clone()),
            Value::Array(words) => {
                let quoted = |word| shlex::try_quote(Value::as_str(word)?).ok();
                Some(Vec::from_iter(words.iter().filter_map(quoted)).join(" "))
            }
            _ => None,
        }
    }

    /// The directory that a shell tool is told to run in.
    pub fn directory(&self) -> Option<&str> {
        DIRECTORY_KEYS
            .iter()
            .find_map(|key| self.input[key].as_str())
            .filter(|dir| !dir.is_empty())
    }

    /// The values of the input that name files, including those in a patch.
    pub fn files(&self) -> Vec<String> {
        let fields = || self.input.as_object().into_iter().flatten();
        let named =
            fields().filter_map(|(key, value)| value.as_str().filter(|_| names_a_file(key)));
        let mut files = Vec::from_iter(named.filter(|it| !it.contains('\n')).map(str::to_owned));
        if self.name == "apply_patch" {
            let values = fields().map(|(_, value)| value).chain([&self.input]);
            files.extend(values.filter_map(Value::as_str).flat_map(patched_files));
        }
        files
    }

    /// `cwd` is where the agent works.
    pub fn kind(&self, cwd: &Path) -> CallKind {
        let name = self.name.to_lowercase();
        // Codex may put the name of a group in front.
        let is = |names: &[&str]| names.iter().any(|it| name.ends_with(it));
        let addressee = |keys: &[&str]| {
            let id = keys.iter().find_map(|key| self.input[key].as_str());
            id.map(|id| CallKind::TellsAgent(id.into()))
        };
        let files = self.files().into_iter().take(MOST_EDITED);
        let files = Vec::from_iter(files.map(|file| cwd.join(file)));
        match &*name {
            _ if name.starts_with("mcp") => CallKind::Server,
            _ if self.script().is_some() => CallKind::Shell,
            "agent" | "task" => addressee(&["resume"]).unwrap_or(CallKind::StartsAgent),
            "workflow" => CallKind::StartsAgents,
            _ if is(&["spawn_agent"]) => CallKind::StartsAgent,
            _ if is(&["sendmessage", "send_input", "followup_task"]) => {
                addressee(&["to", "target", "id"]).unwrap_or(CallKind::Other)
            }
            _ if files.is_empty() || READERS.iter().any(|it| name.contains(it)) => CallKind::Other,
            _ => CallKind::Edit(files),
        }
    }

    /// What the log calls the step.
    pub fn label(&self) -> String {
        let name_and_files = || [vec![self.name.clone()], self.files()].concat().join(" ");
        self.script().unwrap_or_else(name_and_files)
    }
}

/// The files of a patch in the format of Codex's `apply_patch`.
pub fn patched_files(patch: &str) -> impl Iterator<Item = String> {
    let file = |line: &str| {
        [
            "*** Add File: ",
            "*** Update File: ",
            "*** Delete File: ",
            "*** Move to: ",
        ]
        .iter()
        .find_map(|head| line.strip_prefix(head))
        .map(|path| path.trim().to_owned())
    };
    patch.lines().filter_map(file)
}
