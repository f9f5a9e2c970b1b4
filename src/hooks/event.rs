//! The hook events of four agents, read into one shape.

use std::path::PathBuf;

use serde_json::Value;

use crate::api::{Product, Tool};

#[derive(Debug, Clone, PartialEq)]
pub enum HookEventKind {
    Prompt(String),
    BeforeTool(Tool),
    AfterTool(Tool),
    /// The agent has finished its turn.
    Stop,
    Other,
}

#[derive(Debug, Clone, PartialEq)]
pub struct HookEvent {
    pub product: Product,
    /// As the agent spells it.
    pub name: String,
    pub conversation: String,
    pub cwd: Option<PathBuf>,
    pub kind: HookEventKind,
}

pub fn parse(product: Product, bytes: &[u8]) -> Option<HookEvent> {
    let payload: Value =
        serde_json::from_slice(bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(bytes)).ok()?;
    let text = |keys: &[&str]| {
        keys.iter()
            .find_map(|key| payload.get(key)?.as_str().filter(|text| !text.is_empty()))
            .map(str::to_owned)
    };
    let (name, conversation) = (
        text(&["hook_event_name"])?,
        text(&["conversation_id", "session_id"]).unwrap_or_default(),
    );
    let tool = || {
        let (name, input) = (
            text(&["tool_name"]).unwrap_or_default(),
            payload["tool_input"].clone(),
        );
        // Gemini CLI gives a call no id, but repeats its input afterwards.
        let id = text(&["tool_use_id"]).unwrap_or_else(|| {
            blake3::hash(format!("{conversation}{name}{input}").as_bytes())
                .to_hex()
                .to_string()
        });
        Tool { id, name, input }
    };
    let kind = match &*name {
        "PreToolUse" | "BeforeTool" | "preToolUse" => HookEventKind::BeforeTool(tool()),
        "PostToolUse" | "PostToolUseFailure" | "AfterTool" | "postToolUse"
        | "postToolUseFailure" => HookEventKind::AfterTool(tool()),
        "UserPromptSubmit" | "BeforeAgent" | "beforeSubmitPrompt" => {
            HookEventKind::Prompt(text(&["prompt"]).unwrap_or_default())
        }
        "Stop" | "AfterAgent" | "stop" => HookEventKind::Stop,
        _ => HookEventKind::Other,
    };
    // Cursor also runs the hooks that were installed for Claude Code.
    let product = if payload.get("cursor_version").is_some() {
        Product::Cursor
    } else {
        product
    };
    let cwd = text(&["cwd"])
        .or_else(|| payload["workspace_roots"][0].as_str().map(str::to_owned))
        .map(PathBuf::from);
    Some(HookEvent {
        product,
        name,
        conversation,
        cwd,
        kind,
    })
}
