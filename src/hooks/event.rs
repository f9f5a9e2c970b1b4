//! The hook events of four agents, read into one shape.

use std::collections::HashMap;
use std::io::BufRead;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::input::{Input, LONGEST_PATH};
use super::json::Scanner;
use super::tasks;
use crate::api::{CallOutcome, Product, TaskNews, Tool, TurnPlace};

/// The fields that are kept. The log has only the start of a prompt, so that is enough of it.
const TEXTS: &[&str] = &[
    "agent_id",
    "conversation_id",
    "cursor_version",
    "cwd",
    "hook_event_name",
    "prompt",
    "prompt_id",
    "session_id",
    "tool_name",
    "tool_use_id",
    "transcript_path",
    "turn_id",
];

#[derive(Debug, Serialize, Deserialize)]
pub enum HookEventKind {
    /// Only what a person has typed.
    Prompt(String),
    Task(TaskNews),
    BeforeTool(Tool),
    /// The id of the call.
    AfterTool(String, CallOutcome),
    /// The agent has finished its turn.
    Stop,
}

impl HookEventKind {
    /// Whether the agent is about to do something, so that the user should hear if that goes unrecorded.
    pub fn begins_work(&self) -> bool {
        matches!(self, Self::BeforeTool(_) | Self::Prompt(_))
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct HookEvent {
    pub product: Product,
    /// As the agent spells it.
    pub name: String,
    pub conversation: String,
    pub cwd: Option<PathBuf>,
    pub place: TurnPlace,
    pub kind: HookEventKind,
}

/// Reads no further than the end of the event. If the input ends first, what came until then counts.
pub fn read(product: Product, bytes: impl BufRead) -> Option<HookEvent> {
    let (mut texts, mut input, mut has_run) = (HashMap::new(), None::<Input>, false);
    let mut task = None;
    let end = Scanner(bytes).fields(|scanner, key| match &*key {
        "tool_input" => input.insert(Input::default()).read(scanner),
        "workspace_roots" => scanner.items(|scanner| {
            let root = scanner.string(LONGEST_PATH)?;
            texts.entry(key.clone()).or_insert(root);
            Some(())
        }),
        _ if TEXTS.contains(&&*key) => scanner
            .string(LONGEST_PATH)
            .map(|text| _ = texts.insert(key, text)),
        "tool_response" | "tool_output" => {
            has_run = true;
            tasks::read_started(scanner, &mut task)
        }
        _ => scanner.skip_value(),
    });
    let text = |keys: &[&str]| {
        keys.iter()
            .find_map(|key| texts.get(*key).filter(|text| !text.is_empty()))
            .cloned()
    };
    // The name may have been still to come.
    let may_be_call = end.is_none() && input.is_some() && !has_run;
    let name = text(&["hook_event_name"]).or(may_be_call.then(|| "PreToolUse".into()))?;
    let conversation = text(&["conversation_id", "session_id"]).unwrap_or_default();
    let (subagent, turn) = (
        text(&["agent_id"]),
        text(&["prompt_id"]).unwrap_or_default(),
    );
    let tool = || {
        let name = text(&["tool_name"]).unwrap_or_default();
        let input = input.unwrap_or_default();
        // Gemini CLI gives a call no id, but repeats its input afterwards.
        let id = text(&["tool_use_id"]).unwrap_or_else(|| {
            blake3::hash(format!("{conversation}{name}{}", input.value).as_bytes())
                .to_hex()
                .to_string()
        });
        Tool {
            subagent: subagent.clone(),
            turn: turn.clone(),
            ..input.into_tool(id, name, end.is_some())
        }
    };
    let kind = match &*name {
        "PreToolUse" | "BeforeTool" | "preToolUse" => HookEventKind::BeforeTool(tool()),
        "PostToolUse" | "AfterTool" | "postToolUse" => HookEventKind::AfterTool(
            tool().id,
            task.map_or(CallOutcome::Done, CallOutcome::Started),
        ),
        "PostToolUseFailure" | "postToolUseFailure" => {
            HookEventKind::AfterTool(tool().id, CallOutcome::Failed)
        }
        // Codex gives a subagent its task as if it were a prompt.
        "UserPromptSubmit" | "SubagentStart" if subagent.is_some() => {
            HookEventKind::Task(TaskNews::SubagentBegins(subagent?))
        }
        "Stop" | "SubagentStop" if subagent.is_some() => {
            HookEventKind::Task(TaskNews::SubagentEnds(subagent?))
        }
        "UserPromptSubmit" | "BeforeAgent" | "beforeSubmitPrompt" => {
            let words = text(&["prompt"]).unwrap_or_default();
            tasks::notice(&words, &turn).map_or(HookEventKind::Prompt(words), HookEventKind::Task)
        }
        "Stop" | "AfterAgent" | "stop" => HookEventKind::Stop,
        _ => return None,
    };
    Some(HookEvent {
        // Cursor also runs the hooks that were installed for Claude Code.
        product: if texts.contains_key("cursor_version") {
            Product::Cursor
        } else {
            product
        },
        cwd: text(&["cwd", "workspace_roots"]).map(PathBuf::from),
        place: TurnPlace {
            transcript: text(&["transcript_path"]).map(PathBuf::from),
            id: text(&["prompt_id", "turn_id"]),
        },
        name,
        conversation,
        kind,
    })
}
