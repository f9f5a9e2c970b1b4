//! Subagents, jobs that outlive their tool call, and servers with their logs.

use serde_json::{Value, json};

use crate::common::agent::{each, event, tool_call, turn_script};
use crate::common::{Workspace, run_as_user};

/// A line of shell that waits until `~/name` is there.
fn until(name: &str) -> String {
    format!("until [ -e ~/{name} ]; do sleep 0.02; done")
}

fn prompt(words: &str) -> String {
    event("one", "UserPromptSubmit", json!({ "prompt": words }))
}

/// Each prompt's words with the paths that it changed, in the order of the words.
fn work(w: &Workspace) -> Vec<String> {
    let line = |it: &Value| {
        let paths = each(&it["changes"], "path").join(" ");
        format!("{}: {paths}", it["text"].as_str().unwrap_or("none"))
    };
    let prompts = w.json(&["log", "--prompts"]);
    let mut lines = Vec::from_iter(prompts.as_array().unwrap().iter().map(line));
    lines.sort();
    lines
}

#[test]
fn a_job_stays_with_its_prompt_however_it_detaches_and_across_a_restart() {
    run_as_user(|w| {
        w.configure("[rules]\nprotect = ['/safe']");
        w.start("echo keep > kept; touch safe", &[]);
        let job = |name: &str| {
            let (go, again) = (until("go"), until("again"));
            format!("{go}; touch {name}1 ~/{name}1; {again}; rm -f safe; touch {name}2 ~/{name}2")
        };
        let calls = [
            format!("({}) > /dev/null 2>&1 &", job("a")),
            format!(
                "nohup sh -c '{}; rm kept; touch ~/b3' > /dev/null 2>&1 &",
                job("b")
            ),
            format!(
                "env -i HOME=$HOME setsid -f sh -c '{}' > /dev/null 2>&1",
                job("c")
            ),
        ];
        let wait = ["a1", "b1", "c1"].map(until).join("; ");
        let script = [
            turn_script("one", "start", &calls.each_ref().map(String::as_str)),
            turn_script("one", "docs", &[&format!("touch ~/go; {wait}; touch docs")]),
            // Between its calls, the agent passes nothing on.
            "grep 'file locks' /proc/self/limits | grep -c 'unlimited *unlimited' > ~/limits\n"
                .into(),
        ];
        w.sh(&format!("bash {}", w.script(&script.concat())));
        w.ctl(&["reload", "--restart"]);
        let wait = ["a2", "b3", "c2"].map(until).join("; ");
        w.sh(&format!("touch ~/again; {wait}; touch mine"));
        assert_eq!(work(w), ["docs: docs", "start: a1 a2 b1 b2 c1 c2 kept"]);
        w.ctl(&["revert", &w.ids("start").0]);
        assert_eq!(w.sh("ls | xargs; cat ~/limits"), "docs kept mine safe\n1\n");
    });
}

#[test]
fn a_shell_that_a_call_has_started_and_others_type_into_is_no_job() {
    run_as_user(|w| {
        w.start("", &[]);
        w.sh("mkfifo ~/keys");
        w.turn(
            "one",
            "open",
            &["touch opened; setsid -f bash --norc -i <> ~/keys > /dev/null 2>&1"],
        );
        w.sh(&format!(
            "echo 'touch typed ~/done; exit' > ~/keys; {}",
            until("done")
        ));
        assert_eq!(work(w), ["open: opened"]);
        assert_eq!(w.json(&["log", "typed"])[0]["actor"], "user");
    });
}

#[test]
fn subagents_and_the_turns_after_their_notices_belong_to_the_prompt_that_started_them() {
    run_as_user(|w| {
        w.start("", &[]);
        let call = |name: &str, (id, subagent): (&str, Option<&str>), tool: &str, input: Value| {
            let response = json!({ "agentId": input["started"] });
            let fields = json!({ "tool_use_id": id, "agent_id": subagent, "prompt_id": "t2", "tool_name": tool,
                "tool_input": input, "tool_response": response });
            event("one", name, fields)
        };
        let whole = |who, tool, input: Value, script: &str| {
            call("PreToolUse", who, tool, input.clone())
                + script
                + "\n"
                + &call("PostToolUse", who, tool, input)
        };
        let bash = |who, script: &str| {
            let run = format!("bash -c '{script}; true'");
            whole(who, "Bash", json!({ "command": script }), &run)
        };
        let notice = |turn: &str, ids: &str| {
            let words = format!("<task-notification>\n{ids}\n</task-notification>");
            event(
                "one",
                "UserPromptSubmit",
                json!({ "prompt": words, "prompt_id": turn }),
            )
        };
        let stop = event("one", "Stop", json!({}));
        let (slow, file) = (
            json!({ "command": "touch \"slow\"" }),
            |name| json!({ "file_path": w.path(name) }),
        );
        let first = [
            prompt("feature"),
            whole(("1", None), "Agent", json!({ "started": "x" }), ""),
            whole(("2", None), "spawn_agent", json!({}), ""),
            call("PreToolUse", ("3", Some("x")), "Bash", slow.clone()),
            call("PreToolUse", ("4", Some("x")), "Write", file("written")),
            stop.clone(),
            prompt("typo"),
            // Codex's task for a subagent, which no response has named.
            event(
                "one",
                "UserPromptSubmit",
                json!({ "prompt": "a task", "agent_id": "y" }),
            ),
            bash(("5", Some("y")), "touch task"),
            // The subagent's calls go ahead only now, among those of the next prompt.
            call("PreToolUse", ("6", None), "Write", file("typo")),
            bash(("7", None), "touch fixed"),
            whole(
                ("8", None),
                "Bash",
                json!({ "command": "ls" }),
                "bash -c 'touch \"slow\"; true'",
            ),
            "echo > written; echo > typo\n".into(),
            event("one", "SubagentStop", json!({ "agent_id": "x" })),
            notice("t2", "<task-id>x</task-id>"),
            bash(("9", None), "touch within"),
            stop.clone(),
            notice("t3", "<tool-use-id>2</tool-use-id>"),
            bash(("10", None), "touch after"),
        ];
        w.sh(&format!("bash {}", w.script(&first.concat())));
        w.ctl(&["reload", "--restart"]);
        let second = [
            tool_call("one", "touch restarted"),
            prompt("more"),
            bash(("11", Some("y")), "touch again"),
            whole(("12", None), "SendMessage", json!({ "to": "x" }), ""),
            bash(("13", Some("x")), "touch told"),
        ];
        w.sh(&format!("bash {}", w.script(&second.concat())));
        let feature = "feature: after again restarted slow task written";
        assert_eq!(work(w), [feature, "more: told", "typo: fixed typo within"]);
        w.ctl(&["revert", &w.ids("typo").0]);
        assert_eq!(
            w.sh("ls | xargs"),
            "after again restarted slow task told written\n"
        );
    });
}

/// Logs until `~/stop` is there.
fn server(log: &str) -> String {
    format!("until [ -e ~/stop ]; do echo tick >> {log}; sleep 0.02; done")
}

#[test]
fn a_servers_log_is_no_part_of_a_prompt_and_fills_no_list() {
    run_as_user(|w| {
        w.start(
            "git init -q; echo '*.log' > .gitignore; echo old > dev.log",
            &[],
        );
        let start = format!(
            "echo 1 > config; ({}) > /dev/null 2>&1 & sleep 0.1",
            server("dev.log")
        );
        w.turn("one", "serve", &[&start]);
        w.turn("one", "docs", &["sleep 0.1; touch docs"]);
        w.ctl(&["checkpoint"]);
        w.sh("sleep 0.1");
        assert_eq!(work(w), ["docs: docs", "serve: config"]);
        assert_eq!(w.json(&["log"]).as_array().unwrap().len(), 2);
        assert_eq!(each(&w.json(&["log", "dev.log"]), "prompt"), ["serve"; 3]);
        let (serve, logged) = (w.ids("serve").0, w.read("dev.log"));
        assert!(!w.ctl(&["diff", &serve]).out.contains("tick"));
        let report = w.json(&["revert", &serve]);
        assert_eq!(
            report["logs"],
            json!([{ "path": "dev.log", "destroyed_by": null }])
        );
        assert_eq!(w.sh("touch ~/stop; ls | xargs"), "dev.log docs\n");
        assert!(w.read("dev.log").starts_with(&logged));
    });
}

#[test]
fn a_log_that_a_prompt_deleted_under_a_server_holds_nothing_up() {
    run_as_user(|w| {
        w.start("git init -q; echo logs > .gitignore; mkdir logs; echo old | tee logs/dev plain.log held.log a > b", &[]);
        let held = "until [ -e ~/stop ]; do echo tick; sleep 0.02; done >> held.log";
        for script in [server("logs/dev"), server("plain.log"), held.into()] {
            w.sh(&format!(
                "setsid -f sh -c '{script}' > /dev/null 2>&1; sleep 0.1"
            ));
        }
        w.turn("one", "clean", &["rm a b logs/dev plain.log held.log"]);
        w.sh("until [ -s logs/dev ] && [ -s plain.log ]; do sleep 0.02; done");
        let said = w.try_ctl(&["revert", &w.ids("clean").0]).exits(3).out;
        assert_eq!(
            w.sh("touch ~/stop; head -qn1 a b held.log logs/dev plain.log | xargs"),
            "old old old tick tick\n"
        );
        let hints = Vec::from_iter(
            said.split('`')
                .filter(|it| it.starts_with("overlayctl show")),
        );
        assert_eq!(hints.len(), 2, "{said}");
        for hint in hints {
            assert!(w.sh(hint).starts_with("old\ntick\n"), "{hint}");
        }
    });
}

#[test]
fn the_users_own_server_stays_out_of_the_log_and_out_of_the_way_of_undo() {
    run_as_user(|w| {
        w.start(
            "git init -q; echo '*.log' > .gitignore; echo old | tee dev.log > f",
            &[],
        );
        w.sh(&format!(
            "setsid -f sh -c '{}' > /dev/null 2>&1",
            server("dev.log")
        ));
        w.turn("one", "tidy", &["rm f"]);
        w.sh("until [ $(overlayctl log dev.log | grep -c '^s[0-9]') = 2 ]; do sleep 0.5; done");
        assert_eq!(each(&w.json(&["log"]), "command"), ["rm f"]);
        w.ctl(&["undo"]);
        assert_eq!(
            w.sh("touch ~/stop; head -qn2 f dev.log | xargs"),
            "old old tick\n"
        );
    });
}

#[test]
fn a_database_reset_that_changed_no_file_is_listed_with_its_prompt() {
    run_as_user(|w| {
        w.start("", &[]);
        w.turn("one", "earlier", &["touch f"]);
        w.turn(
            "one",
            "reset",
            &["false && npx prisma migrate reset --force"],
        );
        w.ctl(&["log", "--prompts"])
            .says("cannot be undone: prisma");
        w.ctl(&["revert", &w.ids("reset").0])
            .says("No restore can take this back")
            .says("prisma");
        w.ctl(&["undo"]).says("1 removed").says("prisma");
    });
}

#[test]
fn cursors_subagent_works_for_the_prompt_that_started_it() {
    run_as_user(|w| {
        w.start("true", &[]);
        let send = |conversation: &str, name: &str, mut fields: Value| {
            (fields["cursor_version"], fields["conversation_id"]) =
                ("3".into(), conversation.into());
            event(conversation, name, fields)
        };
        let call = |conversation: &str, tool: &str, command: &str| {
            let input = if tool == "Shell" { "command" } else { "prompt" };
            let call = json!({ "tool_use_id": command, "tool_name": tool, "tool_input": { input: command } });
            send(conversation, "preToolUse", call.clone())
                + command
                + "\n"
                + &send(conversation, "postToolUse", call)
        };
        let typed = |words: &str| send("parent", "beforeSubmitPrompt", json!({ "prompt": words }));
        let script = [
            typed("feature"),
            call("parent", "Task", "true"),
            send("parent", "stop", json!({})),
            typed("typo"),
            call("child", "Shell", "touch first"),
            call("parent", "Shell", "touch typo"),
            call("child", "Shell", "touch second"),
            call("stranger", "Shell", "touch other"),
        ];
        w.sh(&format!("bash {}", w.script(&script.concat())));
        assert_eq!(work(w), ["feature: first second", "typo: typo"]);
    });
}
