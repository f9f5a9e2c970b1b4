//! `retry`, with stand-ins for the agents. `scripts/test-agents` has the real ones.

use std::path::PathBuf;

use serde_json::{Value, json};

use crate::common::agent::{each, event, tool_call};
use crate::common::terminal::Terminal;
use crate::common::{Workspace, now, run};

/// A conversation of Claude Code, which writes a prompt down after its hooks have run.
pub struct Chat<'a> {
    ws: &'a Workspace,
    id: String,
    pub transcript: PathBuf,
    /// The line that the next one follows.
    leaf: Value,
}

impl<'a> Chat<'a> {
    pub fn new(ws: &'a Workspace, id: &str) -> Self {
        let folder = ws.home.join(".claude/projects/project");
        std::fs::create_dir_all(&folder).unwrap();
        Self {
            ws,
            id: id.into(),
            transcript: folder.join(format!("{id}.jsonl")),
            leaf: Value::Null,
        }
    }

    /// The shell that appends a line.
    fn write(&mut self, kind: &str, text: &str) -> String {
        let parent = std::mem::replace(&mut self.leaf, format!("{}{kind}", now()).into());
        let line = json!({ "type": kind, "uuid": self.leaf, "parentUuid": parent, "sessionId": self.id, "message": { "content": text } });
        format!(
            "cat >> '{}' <<'LINE'\n{line}\nLINE\n",
            self.transcript.display()
        )
    }

    fn script(&mut self, prompt: &str, commands: &[&str]) -> String {
        let fields = json!({ "prompt": prompt, "transcript_path": self.transcript });
        let mut script = event(&self.id, "UserPromptSubmit", fields) + &self.write("user", prompt);
        script.extend(commands.iter().map(|command| tool_call(&self.id, command)));
        script + &self.write("assistant", "done")
    }

    pub fn prompt(&mut self, prompt: &str, commands: &[&str]) {
        let script = self.ws.script(&self.script(prompt, commands));
        self.ws.sh(&format!("bash '{script}'"));
    }
}

/// What the user said in the conversation that a report's command resumes.
pub fn said(ws: &Workspace, report: &Value) -> Vec<String> {
    assert_eq!(report["resume"][1], "--resume", "{report}");
    let id = report["resume"][2].as_str().unwrap();
    let text = ws.sh(&format!("cat ~/.claude/projects/*/{id}.jsonl"));
    let lines = Vec::from_iter(
        text.lines()
            .map(|it| serde_json::from_str::<Value>(it).unwrap()),
    );
    assert!(lines.iter().all(|line| line["sessionId"] == id));
    let typed = lines.iter().filter(|line| line["type"] == "user");
    typed
        .map(|line| line["message"]["content"].as_str().unwrap().into())
        .collect()
}

#[test]
fn a_retry_takes_back_files_and_conversation_from_any_prompt() {
    run(|ws| {
        ws.start("seq 9 > f", &[]);
        let (mut chat, long) = (Chat::new(ws, "one"), "say it all\n".repeat(500));
        chat.prompt("go on", &["echo 1 > one"]);
        chat.prompt("go on", &[]);
        let fork_point = chat.leaf.clone();
        chat.prompt("left behind", &[]);
        chat.leaf = fork_point;
        chat.prompt(&long, &["sed -i s/2/two/ f"]);
        Chat::new(ws, "other").prompt("other", &["echo > other"]);
        ws.sh("sed -i s/8/mine/ f");
        chat.prompt("go on", &["rm one"]);
        let (original, tree) = (std::fs::read(&chat.transcript).unwrap(), || {
            ws.sh("ls; grep '[a-z]' f")
        });
        let listed = ws.json(&["log", "--prompts", "--empty", "--of", "a1"]);
        assert_eq!(each(&listed, "id"), ["p6", "p4", "p3", "p2", "p1"]);

        assert_eq!(
            ws.json(&["retry", "p4", "--dry-run"])["resume"],
            Value::Null
        );
        let report = ws.json(&["retry", "p4"]);
        assert_eq!(
            (report["prompt"].as_str(), &*tree()),
            (Some(&*long), "f\none\nother\nmine\n")
        );
        assert_eq!(said(ws, &report), ["go on", "go on"]);
        ws.ctl(&["undo"]);
        assert_eq!(tree(), "f\nother\ntwo\nmine\n");

        let report = ws.json(&["retry", "p2"]);
        assert_eq!(said(ws, &report), ["go on"]);
        let mut second = Chat::new(ws, report["resume"][2].as_str().unwrap());
        second.prompt("better", &["echo > better"]);
        ws.ctl(&["gc"]);
        ws.ctl(&["log"]).says("prompt: better (retried from p2)");
        assert_eq!(ws.json(&["log", "--sessions"])[0]["retried_from"], "p2");

        // The later prompts are gone already, so what was done to their lines since is in no one's way.
        ws.sh("sed -i s/2/changed/ f");
        ws.ctl(&["retry", "p1"])
            .says("  go on\nTo go on with it: claude --session-id ");
        assert_eq!(tree(), "better\nf\nother\nchanged\nmine\n");
        assert_eq!(ws.json(&["retry", "p2"])["step"], Value::Null);
        ws.ctl(&["gc", "--before", "p4"]);
        assert_eq!(said(ws, &ws.json(&["retry", "p4"])), ["go on", "go on"]);
        assert_eq!(std::fs::read(&chat.transcript).unwrap(), original);
    });
}

#[test]
fn a_retry_that_cannot_do_both_does_neither() {
    run(|ws| {
        ws.start("", &[]);
        let mut chat = Chat::new(ws, "one");
        chat.prompt("one", &["echo 1 > f"]);
        chat.prompt("two", &["echo 2 > f; echo > g"]);
        ws.turn("unheard", "three", &["echo > h"]);
        ws.sh(&event(
            "four",
            "beforeSubmitPrompt",
            json!({ "prompt": "four", "cursor_version": "1" }),
        ));
        let state = || ws.sh("ls . ~/.claude/projects/*; cat f");
        let refuses = |prompt: &str, code, why: &str| {
            let before = state();
            let done = ws.try_ctl(&["retry", prompt]).exits(code).says(why);
            done.says(&format!(
                "`overlayctl revert {prompt}..` takes back the files alone"
            ));
            assert_eq!(state(), before);
        };
        refuses("p3", 1, "no hook has said where");
        refuses("p4", 1, "cursor has no way");
        ws.sh("echo mine > f");
        refuses("p2", 3, "1 conflict");
        ws.sh("echo 2 > f; cd ~/.claude/projects/project; cp one.jsonl ~; sed -i 's/two/else/;1d' one.jsonl");
        refuses("p2", 1, "no longer has that prompt");
        std::fs::write(&chat.transcript, "no transcript\n").unwrap();
        refuses("p2", 1, "in no format");
        std::fs::remove_file(&chat.transcript).unwrap();
        refuses("p2", 1, "is gone");
        ws.try_ctl(&["retry", "s1"]).exits(2);
        ws.try_ctl(&["retry", "p9"]).exits(1).says("no prompt p9");

        // The daemon refuses only once the conversation has been written.
        ws.sh("mv ~/one.jsonl ~/.claude/projects/project");
        let before = state();
        ws.try_ctl(&["run", "--actor", "bot", "overlayctl", "retry", "p2"])
            .exits(1);
        assert_eq!(state(), before);
    });
}

#[test]
fn a_retry_warns_of_its_agent_and_runs_the_next_under_the_same_guards() {
    run(|ws| {
        ws.start("git init -q; echo mine > draft; mkdir ~/bin", &[]);
        let mut chat = Chat::new(ws, "one");
        let turns = chat.script("one", &["echo 1 > own"]) + &chat.script("two", &["echo > bad"]);
        let script = ws.script(
            &(turns + "touch /tmp/ready$1; while test -e /tmp/ready$1; do sleep 0.1; done"),
        );
        let tag = now().replace(|it: char| !it.is_ascii_digit(), "");
        ws.sh(&format!(
            "overlayctl run --actor claude --guard files --confine bash '{script}' {tag} > /dev/null 2>&1 &
            until test -e /tmp/ready{tag}; do sleep 0.05; done
            printf '#!/bin/sh\\necho \"$1\" >> own; rm draft; touch ~/escaped; exit 7' > ~/bin/claude; chmod +x ~/bin/claude"
        ));
        let terminal = Terminal::open(ws);
        terminal.start("overlayctl retry p2");
        let screen = terminal.shows("Retry? [y/N]");
        assert!(screen.find("still running").unwrap() < screen.find("remove     bad").unwrap());
        terminal.press(&["Enter"]);
        terminal.shows("exit=1");
        ws.sh(&format!("test -e bad; rm /tmp/ready{tag}"));

        terminal.start("PATH=~/bin:$PATH overlayctl retry p2 --run --yes");
        assert!(
            terminal
                .shows("exit=7")
                .contains("overlayctl run --like p2 -- claude --resume")
        );
        assert_eq!(
            ws.sh("ls; cat own; test ! -e ~/escaped"),
            "draft\nown\n1\n--resume\n"
        );
    });
}

#[test]
fn a_fork_brings_the_conversation_of_before_or_after_its_prompt() {
    run(|ws| {
        ws.start("", &[]);
        let mut chat = Chat::new(ws, "one");
        chat.prompt("one", &["echo 1 > f"]);
        chat.prompt("two", &[]);
        ws.turn("unheard", "three", &["echo 3 > f"]);
        let fork = |when: &str| {
            let dir = ws.home.join(format!("{when}-{}", now()));
            ws.try_ctl(&["--json", "fork", when, dir.to_str().unwrap()])
        };
        for (when, next, wanted) in [("p2", "two", &["one"][..]), ("p2+", "", &["one", "two"])] {
            let report: Value = serde_json::from_str(&fork(when).exits(0).out).unwrap();
            assert_eq!(said(ws, &report), wanted);
            assert_eq!(
                (&report["resume_in"], &report["prompt"]),
                (&report["directory"], &next.into())
            );
        }
        fork("p3").exits(0).says("not the conversation: no hook");
        std::fs::remove_file(&chat.transcript).unwrap();
        fork("p2").exits(3).says("is gone");
    });
}

#[test]
fn a_worktrees_prompt_is_accepted_from_anywhere_and_retried_where_its_work_is() {
    run(|ws| {
        ws.start("git init -q; git commit -q --allow-empty -m first", &[]);
        ws.sh("git worktree add -q ../side; until overlayctl -C ../side status --check; do sleep 0.1; done");
        let mut chat = Chat::new(ws, "one");
        let turns = chat.script("one", &["echo 1 > f"]) + &chat.script("talk", &[]);
        let script = ws
            .script(&(turns + &chat.script("two", &["echo 2 > g; git add .; git commit -qm two"])));
        ws.sh(&format!("cd ../side; bash '{script}'"));
        let states = || each(&ws.json(&["log", "--prompts", "--empty"]), "state").join(" ");
        ws.ctl(&["review", "--accept", "p1"]);
        assert_eq!(states(), "new new accepted");
        ws.ctl(&["review", "--accept"]).says("p3 \"two\"");
        ws.try_ctl(&["retry", "p3"]).exits(1).says("side retry p3");

        ws.sh("git merge -q side; git worktree remove ../side");
        let report = ws.json(&["retry", "p3"]);
        assert_eq!(said(ws, &report), ["one", "talk"]);
        assert_eq!(
            (ws.sh("ls"), &report["resume_in"]),
            ("f\n".into(), &json!(ws.sh("pwd").trim()))
        );
        assert_eq!(states(), "reverted new accepted");
    });
}

#[test]
fn a_retry_never_changes_the_transcript_and_takes_a_commit_back_again_after_an_undo() {
    run(|ws| {
        ws.start(
            "git init -q; git commit -q --allow-empty -m first; echo mine > ~/notes; mkdir .chats",
            &[],
        );
        for (id, prompt) in [("outside", "p2"), ("inside", "p4")] {
            let mut chat = Chat::new(ws, id);
            if id == "inside" {
                chat.transcript = ws.path(".chats/inside.jsonl");
            }
            chat.prompt("one", &[]);
            let edit = format!(
                "echo >> {}; echo more >> ~/notes",
                chat.transcript.display()
            );
            chat.prompt("two", &[&edit, "echo 1 > f; git add f; git commit -qm two"]);
            let original = std::fs::read(&chat.transcript).unwrap();
            for again in [false, true] {
                if again {
                    ws.ctl(&["undo"]);
                }
                ws.ctl(&["retry", prompt, "--outside", "--theirs"]);
                assert_eq!(
                    ws.sh("git log --format=%s; ls; cat ~/notes"),
                    "first\nmine\n"
                );
                assert_eq!(std::fs::read(&chat.transcript).unwrap(), original, "{id}");
            }
        }
    });
}
