//! Plays an agent with hooks: one process that is given a prompt and makes tool calls.

use serde_json::{Value, json};

use super::{Ran, Workspace, now};

/// A line of shell that sends one event of Claude Code.
pub fn event(session: &str, name: &str, mut fields: Value) -> String {
    (fields["hook_event_name"], fields["session_id"]) = (name.into(), session.into());
    format!("overlayctl hook claude <<'EVENT'\n{fields}\nEVENT\n")
}

/// The shell of one tool call. What the command prints goes to standard error.
pub fn tool_call(session: &str, command: &str) -> String {
    let call =
        json!({ "tool_use_id": now(), "tool_name": "Bash", "tool_input": { "command": command } });
    let run = format!("bash -c '{}' >&2\n", command.replace('\'', r"'\''"));
    event(session, "PreToolUse", call.clone()) + &run + &event(session, "PostToolUse", call)
}

/// The shell of one prompt and its tool calls.
pub fn turn_script(session: &str, prompt: &str, commands: &[&str]) -> String {
    let calls = commands.iter().map(|command| tool_call(session, command));
    event(session, "UserPromptSubmit", json!({ "prompt": prompt }))
        + &calls.collect::<String>()
        + &event(session, "Stop", json!({}))
}

impl Workspace {
    /// Writes a script into the scratch directory, and returns its path.
    pub fn script(&self, text: &str) -> String {
        let file = self.scratch.join(format!("script{}", now()));
        std::fs::write(&file, format!("{text}\ntrue\n")).unwrap();
        file.to_str().unwrap().into()
    }

    /// Plays one prompt in `dir`. Standard output has what the hooks answered.
    #[track_caller]
    pub fn turn_in(&self, dir: &str, session: &str, prompt: &str, commands: &[&str]) -> Ran {
        let script = self.script(&turn_script(session, prompt, commands));
        Ran::from(
            self.command("bash")
                .current_dir(self.path(dir))
                .arg(script)
                .output()
                .unwrap(),
        )
        .exits(0)
    }

    #[track_caller]
    pub fn turn(&self, session: &str, prompt: &str, commands: &[&str]) -> Ran {
        self.turn_in("", session, prompt, commands)
    }

    /// The id of the prompt with these words, and that of its session.
    #[track_caller]
    pub fn ids(&self, text: &str) -> (String, String) {
        let prompts = self.json(&["log", "--prompts", "--all"]);
        let prompt = prompts
            .as_array()
            .unwrap()
            .iter()
            .find(|prompt| prompt["text"] == text)
            .expect(text);
        (
            prompt["id"].as_str().unwrap().into(),
            prompt["session"].as_str().unwrap().into(),
        )
    }
}

/// One field of each item of a list.
pub fn each<'a>(list: &'a Value, field: &str) -> Vec<&'a str> {
    list.as_array()
        .unwrap()
        .iter()
        .map(|item| item[field].as_str().unwrap_or("none"))
        .collect()
}
