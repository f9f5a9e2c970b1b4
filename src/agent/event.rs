//! The hook events of four agents, read into one shape.

use std::path::PathBuf;

use serde_json::Value;

use super::Product;

#[derive(Debug, Clone, PartialEq)]
pub enum Happening {
    Prompt(String),
    BeforeTool(Tool),
    AfterTool(Tool),
    /// The agent has finished its turn.
    Stop,
    Other,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Tool {
    pub id: String,
    pub name: String,
    pub input: Value,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Event {
    pub product: Product,
    /// As the agent spells it.
    pub name: String,
    pub conversation: String,
    pub cwd: Option<PathBuf>,
    pub happening: Happening,
}

impl Tool {
    /// The script of a shell tool.
    pub fn script(&self) -> Option<String> {
        match self
            .input
            .get("command")
            .or(self.input.get("cmd"))
            .filter(|_| self.name != "apply_patch" && !self.name.to_lowercase().starts_with("mcp"))?
        {
            Value::String(script) => Some(script.clone()),
            Value::Array(words) => Some(
                words
                    .iter()
                    .filter_map(Value::as_str)
                    .map(|word| format!("'{}'", word.replace('\'', r"'\''")))
                    .collect::<Vec<_>>()
                    .join(" "),
            ),
            _ => None,
        }
    }

    /// The directory that a shell tool is told to run in.
    pub fn directory(&self) -> Option<&str> {
        ["workdir", "working_directory", "dir_path", "directory", "cwd"]
            .iter()
            .find_map(|key| self.input[key].as_str())
            .filter(|dir| !dir.is_empty())
    }

    /// The values of the input that name files, including those in a patch.
    pub fn files(&self) -> Vec<String> {
        let named = self.input.as_object().into_iter().flatten().filter(|(key, _)| {
            ["path", "file", "source", "destination"].iter().any(|word| key.to_lowercase().contains(word))
        });
        let mut files: Vec<String> = named
            .filter_map(|(_, value)| value.as_str().filter(|text| !text.contains('\n')).map(str::to_owned))
            .collect();
        let texts = self
            .input
            .as_object()
            .into_iter()
            .flatten()
            .map(|(_, value)| value)
            .chain([&self.input])
            .filter_map(Value::as_str);
        files.extend(texts.filter(|_| self.name == "apply_patch").flat_map(patched_files));
        files
    }

    /// What the log calls the step.
    pub fn label(&self) -> String {
        self.script()
            .unwrap_or_else(|| [self.name.clone()].into_iter().chain(self.files()).collect::<Vec<_>>().join(" "))
    }
}

/// The files of a patch in the format of Codex's `apply_patch`.
pub fn patched_files(patch: &str) -> impl Iterator<Item = String> {
    let file = |line: &str| {
        ["*** Add File: ", "*** Update File: ", "*** Delete File: ", "*** Move to: "]
            .iter()
            .find_map(|head| line.strip_prefix(head))
            .map(|path| path.trim().to_owned())
    };
    patch.lines().filter_map(file)
}

pub fn parse(product: Product, bytes: &[u8]) -> Option<Event> {
    let payload: Value = serde_json::from_slice(bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(bytes)).ok()?;
    let text = |keys: &[&str]| {
        keys.iter().find_map(|key| payload.get(key)?.as_str().filter(|text| !text.is_empty())).map(str::to_owned)
    };
    let (name, conversation) =
        (text(&["hook_event_name"])?, text(&["conversation_id", "session_id"]).unwrap_or_default());
    let tool = || {
        let (name, input) = (text(&["tool_name"]).unwrap_or_default(), payload["tool_input"].clone());
        // Gemini CLI gives a call no id, but repeats its input afterwards.
        let id = text(&["tool_use_id"])
            .unwrap_or_else(|| blake3::hash(format!("{conversation}{name}{input}").as_bytes()).to_hex().to_string());
        Tool { id, name, input }
    };
    let happening = match &*name {
        "PreToolUse" | "BeforeTool" | "preToolUse" => Happening::BeforeTool(tool()),
        "PostToolUse" | "PostToolUseFailure" | "AfterTool" | "postToolUse" | "postToolUseFailure" => {
            Happening::AfterTool(tool())
        }
        "UserPromptSubmit" | "BeforeAgent" | "beforeSubmitPrompt" => {
            Happening::Prompt(text(&["prompt"]).unwrap_or_default())
        }
        "Stop" | "AfterAgent" | "stop" => Happening::Stop,
        _ => Happening::Other,
    };
    // Cursor also runs the hooks that were installed for Claude Code.
    let product = if payload.get("cursor_version").is_some() { Product::Cursor } else { product };
    let cwd = text(&["cwd"]).or_else(|| payload["workspace_roots"][0].as_str().map(str::to_owned)).map(PathBuf::from);
    Some(Event { product, name, conversation, cwd, happening })
}
