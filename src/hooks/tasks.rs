//! Finds the ids of subagents and background tasks in what an agent's harness writes.

use std::io::BufRead;

use super::json::Scanner;
use crate::api::TaskNews;

/// The fields of a tool's response that name what it has left running.
const TASK_IDS: [&str; 4] = ["agentId", "agent_id", "backgroundTaskId", "taskId"];
const LONGEST_ID: usize = 256;

/// The tags around what a harness sends to the model in the place of a prompt.
const NOTICE_TAGS: [&str; 5] = [
    "codex_internal_context",
    "hook_prompt",
    "subagent_notification",
    "task-notification",
    "teammate-message",
];

/// Reads a tool's response, and sets `task` if that names one.
pub fn read_started(scanner: &mut Scanner<impl BufRead>, task: &mut Option<String>) -> Option<()> {
    let mut field = |key: &str, id: String| {
        if TASK_IDS.contains(&key) && !id.is_empty() {
            *task = Some(id);
        }
    };
    if scanner.peek()? != b'"' {
        return scanner.fields(|scanner, key| scanner.string(LONGEST_ID).map(|id| field(&key, id)));
    }
    // Codex gives its JSON as a string.
    let start = scanner.string(4 * LONGEST_ID)?;
    Scanner(start.as_bytes())
        .fields(|scanner, key| scanner.string(LONGEST_ID).map(|id| field(&key, id)));
    Some(())
}

/// `None` if a person has typed these words.
pub fn notice(words: &str, turn: &str) -> Option<TaskNews> {
    let (tag, _) = words
        .trim_start()
        .strip_prefix('<')?
        .split_once(['>', ' '])?;
    let between = |start: &str, end: char| {
        let (id, _) = words.split_once(start)?.1.split_once(end)?;
        Some(id.trim().to_owned())
    };
    NOTICE_TAGS.contains(&tag).then(|| TaskNews::Notice {
        task: between("<task-id>", '<').or_else(|| between(r#""agent_path":""#, '"')),
        call: between("<tool-use-id>", '<'),
        turn: turn.into(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_notice_names_its_task_and_a_question_about_one_is_a_prompt() {
        let ids = |words| match notice(words, "")? {
            TaskNews::Notice { task, call, .. } => {
                Some([task, call].map(Option::unwrap_or_default))
            }
            _ => None,
        };
        let claude = "<task-notification>\n<task-id>b1</task-id>\n<tool-use-id>t2</tool-use-id>\n";
        assert_eq!(ids(claude).unwrap(), ["b1", "t2"]);
        let codex = "<subagent_notification>\n{\"agent_path\":\"01a\",\"status\":{}}";
        assert_eq!(ids(codex).unwrap(), ["01a", ""]);
        for typed in [
            "what is a <task-notification>?",
            "<div> is misaligned",
            "<",
            "",
        ] {
            assert_eq!(ids(typed), None, "{typed}");
        }
    }

    #[test]
    fn a_response_names_the_task_that_it_has_started() {
        for (response, id) in [
            (
                r#"{"isAsync":true,"content":[{"agentId":"no"}],"agentId":"a1"}"#,
                Some("a1"),
            ),
            (r#"{"stdout":"","backgroundTaskId":"b8"}"#, Some("b8")),
            (
                r#""{\"agent_id\":\"01a\",\"nickname\":\"M\"}""#,
                Some("01a"),
            ),
            (r#""{ not JSON""#, None),
            (r#"{"agentId":null}"#, None),
            ("[1]", None),
        ] {
            let mut task = None;
            let end = read_started(&mut Scanner(response.as_bytes()), &mut task);
            assert_eq!((end, task.as_deref()), (Some(()), id), "{response}");
        }
    }
}
