//! Adds the hooks to an agent's settings, or takes them out, and leaves the rest as it is.

use std::path::PathBuf;

use jsonc_parser::ParseOptions;
use jsonc_parser::cst::{CstArray, CstInputValue, CstNode, CstObject, CstRootNode};
use serde_json::{Value, json};

use super::Product;
use super::error::AgentError;
use crate::error::Result;
use crate::policy::{Settings, edit};
use crate::sys;

/// Longer than the hook ever takes with the usual judge.
const TIMEOUT_SECONDS: u64 = 60;

/// Hooks that are installed and removed together.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum HookSet {
    Usual,
    /// Claude Code's, by which its worktrees are forks.
    Worktrees,
}

fn to_input(value: Value) -> CstInputValue {
    match value {
        Value::Null => CstInputValue::Null,
        Value::Bool(value) => value.into(),
        Value::Number(number) => CstInputValue::Number(number.to_string()),
        Value::String(text) => text.into(),
        Value::Array(items) => CstInputValue::Array(items.into_iter().map(to_input).collect()),
        Value::Object(fields) => CstInputValue::Object(
            fields
                .into_iter()
                .map(|(key, value)| (key, to_input(value)))
                .collect(),
        ),
    }
}

/// Removes the items for which `goes` holds. Returns whether that has emptied the list.
fn empties(list: Option<CstArray>, goes: impl Fn(&CstNode) -> bool) -> bool {
    let Some(list) = list.filter(|list| !list.elements().is_empty()) else {
        return false;
    };
    list.elements()
        .into_iter()
        .filter(goes)
        .for_each(CstNode::remove);
    list.elements().is_empty()
}

/// An agent takes the last value of such a key, and an edit would go to the first.
fn repeated_key(object: &CstObject) -> Option<String> {
    let mut seen = std::collections::HashSet::new();
    let keys = object
        .properties()
        .into_iter()
        .filter_map(|property| property.name()?.decoded_value().ok());
    keys.filter(|key| key == "hooks" || object.array_value(key).is_some())
        .find(|key| !seen.insert(key.clone()))
}

impl Product {
    /// Whether the agent's settings keep every hook from running.
    pub fn has_hooks_switched_off(self) -> bool {
        let text = Settings::read(&self.settings_file()).unwrap_or_default();
        let settings = CstRootNode::parse(&text, &ParseOptions::default())
            .ok()
            .and_then(|root| root.to_serde_value());
        settings.is_some_and(|settings| settings["disableAllHooks"] == true)
    }
    pub fn settings_file(self) -> PathBuf {
        match self {
            Self::Claude => sys::xdg_dir("CLAUDE_CONFIG_DIR", ".claude").join("settings.json"),
            Self::Codex => sys::xdg_dir("CODEX_HOME", ".codex").join("hooks.json"),
            Self::Gemini => sys::xdg_dir("GEMINI_CLI_HOME", "").join(".gemini/settings.json"),
            Self::Cursor => sys::home().join(".cursor/hooks.json"),
        }
    }

    fn events(self) -> &'static [&'static str] {
        match self {
            Self::Claude => &[
                "UserPromptSubmit",
                "PreToolUse",
                "PostToolUse",
                "PostToolUseFailure",
                "Stop",
                "SubagentStop",
            ],
            Self::Codex => &[
                "UserPromptSubmit",
                "PreToolUse",
                "PostToolUse",
                "Stop",
                "SubagentStop",
            ],
            Self::Gemini => &["BeforeAgent", "BeforeTool", "AfterTool", "AfterAgent"],
            Self::Cursor => &[
                "beforeSubmitPrompt",
                "preToolUse",
                "postToolUse",
                "postToolUseFailure",
                "stop",
            ],
        }
    }

    fn entry(self, event: &str, command: &str) -> Value {
        // A large tree takes its time.
        let seconds = TIMEOUT_SECONDS * if event.starts_with("Worktree") { 10 } else { 1 };
        let timeout = seconds * if self == Self::Gemini { 1000 } else { 1 };
        let hooks = json!([{ "type": "command", "command": command, "timeout": timeout }]);
        match self {
            Self::Cursor => json!({ "command": command, "timeout": timeout }),
            _ if event.contains("Tool") => json!({ "matcher": "*", "hooks": hooks }),
            _ => json!({ "hooks": hooks }),
        }
    }

    /// What follows the program in a hook's command.
    fn words(self, set: HookSet) -> String {
        let flag = if set == HookSet::Worktrees {
            " --worktrees"
        } else {
            ""
        };
        format!(" hook {}{flag}", self.name())
    }

    fn is_ours(self, set: HookSet, hook: &CstNode) -> bool {
        let hook = hook.to_serde_value().unwrap_or_default();
        let program = hook["command"]
            .as_str()
            .and_then(|command| command.strip_suffix(&self.words(set)));
        program.is_some_and(|program| program.trim_end_matches('\'').ends_with("overlayctl"))
    }

    /// Takes this program's hooks out, with the groups and events that only they were in.
    fn strip(self, set: HookSet, events: &CstObject) {
        let is_only_ours = |entry: &CstNode| {
            let hooks = entry.as_object().and_then(|it| it.array_value("hooks"));
            self.is_ours(set, entry) || empties(hooks, |hook| self.is_ours(set, hook))
        };
        for event in events.properties() {
            if empties(event.value().and_then(|it| it.as_array()), is_only_ours) {
                event.remove();
            }
        }
    }

    /// With `program`, which is quoted for a shell, installs the hooks; without, removes them.
    /// Comments and layout stay. Returns whether the file changed.
    pub fn set_hooks(self, set: HookSet, program: Option<&str>) -> Result<bool> {
        let file = self.settings_file();
        let wrong = |cause: String| AgentError::BadSettings {
            file: (&file).into(),
            cause,
        };
        // What JSON with comments allows, and no more: a mistake that the agent would refuse must show.
        let options = ParseOptions {
            allow_loose_object_property_names: false,
            allow_missing_commas: false,
            allow_single_quoted_strings: false,
            ..ParseOptions::default()
        };
        let root = CstRootNode::parse(&Settings::read(&file)?, &options)
            .map_err(|err| wrong(err.to_string()))?;
        let settings = root
            .object_value_or_create()
            .ok_or_else(|| wrong("it is not a JSON object".into()))?;
        let old = settings.to_serde_value().unwrap_or_default();
        if self == Self::Cursor && program.is_some() && settings.get("version").is_none() {
            settings.append("version", 1.into());
        }
        let events = settings
            .object_value_or_create("hooks")
            .ok_or_else(|| wrong("`hooks` is not an object".into()))?;
        if let Some(key) = repeated_key(&settings).or_else(|| repeated_key(&events)) {
            return Err(wrong(format!("the key {key:?} appears twice")).into());
        }
        self.strip(set, &events);
        if let Some(program) = program {
            let command = format!("{program}{}", self.words(set));
            let names = match set {
                HookSet::Usual => self.events(),
                HookSet::Worktrees => &["WorktreeCreate", "WorktreeRemove"],
            };
            for event in names {
                let entries = events
                    .array_value_or_create(event)
                    .ok_or_else(|| wrong(format!("`hooks.{event}` is not a list")))?;
                entries.append(to_input(self.entry(event, &command)));
            }
        }
        if events.properties().is_empty()
            && old["hooks"] != json!({})
            && (self != Self::Cursor || old["hooks"].is_null())
            && let Some(hooks) = settings.get("hooks")
        {
            hooks.remove();
        }
        if settings.to_serde_value() == Some(old) {
            Ok(false)
        } else {
            edit::write(&file, root.to_string()).map(|()| true)
        }
    }
}
