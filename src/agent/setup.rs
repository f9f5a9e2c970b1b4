//! Adds the hooks to an agent's settings, or takes them out, and leaves the rest as it is.

use std::path::PathBuf;

use serde_json::{Map, Value, json};

use super::Product;
use crate::error::{Error, Result};
use crate::policy::{Settings, edit};
use crate::sys::{self, escape};

/// Longer than the hook ever takes with the usual judge.
const TIMEOUT_SECONDS: u64 = 60;

impl Product {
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
            Self::Claude => &["UserPromptSubmit", "PreToolUse", "PostToolUse", "PostToolUseFailure", "Stop"],
            Self::Codex => &["UserPromptSubmit", "PreToolUse", "PostToolUse", "Stop"],
            Self::Gemini => &["BeforeAgent", "BeforeTool", "AfterTool", "AfterAgent"],
            Self::Cursor => &["beforeSubmitPrompt", "preToolUse", "postToolUse", "postToolUseFailure", "stop"],
        }
    }

    fn entry(self, event: &str, command: &str) -> Value {
        let timeout = TIMEOUT_SECONDS * if self == Self::Gemini { 1000 } else { 1 };
        let hooks = json!([{ "type": "command", "command": command, "timeout": timeout }]);
        match self {
            Self::Cursor => json!({ "command": command, "timeout": timeout }),
            _ if event.contains("Tool") => json!({ "matcher": "*", "hooks": hooks }),
            _ => json!({ "hooks": hooks }),
        }
    }

    fn is_ours(self, hook: &Value) -> bool {
        let program =
            hook["command"].as_str().and_then(|command| command.strip_suffix(&format!(" hook {}", self.name())));
        program.is_some_and(|program| program.trim_end_matches('\'').ends_with("overlayctl"))
    }

    /// Takes this program's hooks out, with the groups and events that only they were in.
    fn strip(self, events: &mut Map<String, Value>) {
        events.retain(|_, entries| {
            let Some(entries) = entries.as_array_mut().filter(|entries| !entries.is_empty()) else { return true };
            entries.retain_mut(|entry| {
                match entry.get_mut("hooks").and_then(Value::as_array_mut).filter(|hooks| !hooks.is_empty()) {
                    Some(hooks) => {
                        hooks.retain(|hook| !self.is_ours(hook));
                        !hooks.is_empty()
                    }
                    None => !self.is_ours(entry),
                }
            });
            !entries.is_empty()
        });
    }

    /// With `program`, which is quoted for a shell, installs the hooks; without, removes them.
    /// Returns whether the file changed.
    pub fn set_hooks(self, program: Option<&str>) -> Result<bool> {
        let file = self.settings_file();
        let wrong = |cause: String| {
            Error::refused(
                format!("{}: {cause}", escape(&file)),
                "it was not changed; make it plain JSON, without comments, or add the hooks by hand as docs/agents.md shows",
            )
        };
        let text = Settings::read(&file)?;
        let old: Value = if text.trim().is_empty() {
            json!({})
        } else {
            serde_json::from_str(&text).map_err(|err| wrong(err.to_string()))?
        };
        let mut new = old.clone();
        let settings = new.as_object_mut().ok_or_else(|| wrong("it is not a JSON object".into()))?;
        if self == Self::Cursor && program.is_some() {
            settings.entry("version").or_insert(json!(1));
        }
        let events = settings
            .entry("hooks")
            .or_insert(json!({}))
            .as_object_mut()
            .ok_or_else(|| wrong("`hooks` is not an object".into()))?;
        self.strip(events);
        for (event, program) in self.events().iter().filter_map(|event| Some((event, program?))) {
            let entries = events
                .entry(*event)
                .or_insert(json!([]))
                .as_array_mut()
                .ok_or_else(|| wrong(format!("`hooks.{event}` is not a list")))?;
            entries.push(self.entry(event, &format!("{program} hook {}", self.name())));
        }
        if events.is_empty() && old["hooks"] != json!({}) && (self != Self::Cursor || old["hooks"].is_null()) {
            settings.shift_remove("hooks");
        }
        if new == old { Ok(false) } else { edit::write(&file, &format!("{new:#}\n")).map(|()| true) }
    }
}
