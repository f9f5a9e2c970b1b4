//! Hooks, backups outside the mount, the judge and the MCP server.

mod judge;
mod limits;
mod setup;

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use crate::common::{self, Ran, Workspace, run_as_user};
use serde_json::{Value, json};

/// A line of shell that sends one event.
fn send(agent: &str, event: &Value) -> String {
    format!("overlayctl hook {agent} <<'EVENT'\n{event}\nEVENT\n")
}

fn tool_event(name: &str, id: &str, command: &str) -> String {
    let input = json!({ "command": command });
    send(
        "claude",
        &json!({ "hook_event_name": name, "session_id": "one", "tool_use_id": id, "tool_name": "Bash", "tool_input": input }),
    )
}

/// Plays an agent: one process that runs these lines.
#[track_caller]
fn play(w: &Workspace, lines: &[&str]) -> Ran {
    let file = w.scratch.join("play");
    fs::write(&file, lines.join("\n") + "\ntrue").unwrap();
    Ran::from(w.command("bash").arg("-e").arg(file).output().unwrap()).exits(0)
}

/// Runs `effect` in a tool call that claims to be `command`. Returns the newest step.
#[track_caller]
fn call_as(w: &Workspace, command: &str, effect: &str) -> Value {
    let id = common::now();
    let ran = play(
        w,
        &[
            &tool_event("PreToolUse", &id, command),
            &format!("({effect})"),
            &tool_event("PostToolUse", &id, command),
        ],
    );
    assert_eq!(ran.out, "");
    w.json(&["log"])[0].clone()
}

#[track_caller]
fn call(w: &Workspace, command: &str) -> Value {
    call_as(w, command, command)
}

fn saved(w: &Workspace, step: &Value) -> Vec<String> {
    let home = format!("{}/", w.home.display());
    step["outside"]
        .as_array()
        .unwrap()
        .iter()
        .map(|path| path.as_str().unwrap().replace(&home, ""))
        .collect()
}

#[test]
fn a_runner_is_as_harmful_as_what_it_runs() {
    run_as_user(|w| {
        w.start(
            r#"touch ~/a; echo '{"scripts": {"clean": "rm ~/a"}}' > package.json"#,
            &[],
        );
        for command in [
            "npx rimraf ~/a",
            "npx -y rm ~/a",
            "uv run rm ~/a",
            "uvx tool ~/a",
            "pnpm exec rm ~/a",
            "npm run clean",
            "yarn rimraf ~/a",
            "pnpm -C ~ exec rm a",
            "uv run --directory ~ rm a",
            "env --chdir=$HOME rm a",
            "uvx ruff format ~/a",
        ] {
            assert_eq!(
                saved(w, &call_as(w, command, "touch ~/a ran")),
                ["a"],
                "{command}"
            );
        }
    });
}

#[test]
fn a_variable_that_keeps_doubling_does_not_stop_the_hook() {
    run_as_user(|w| {
        w.start("touch ~/a", &[]);
        let command = format!("x=ab; {} rm ~/a $x", "x=$x$x; ".repeat(60));
        assert_eq!(saved(w, &call_as(w, &command, "rm ~/a")), ["a"]);
    });
}

#[test]
fn each_agents_events_become_labelled_steps_with_their_prompt() {
    run_as_user(|w| {
        w.start("", &[]);
        for (agent, conversation, [prompt, before, after], tool) in [
            (
                "claude",
                "session_id",
                ["UserPromptSubmit", "PreToolUse", "PostToolUseFailure"],
                "Bash",
            ),
            (
                "codex",
                "session_id",
                ["UserPromptSubmit", "PreToolUse", "PostToolUse"],
                "Bash",
            ),
            (
                "gemini",
                "session_id",
                ["BeforeAgent", "BeforeTool", "AfterTool"],
                "run_shell_command",
            ),
            (
                "cursor",
                "conversation_id",
                ["beforeSubmitPrompt", "preToolUse", "postToolUse"],
                "Shell",
            ),
        ] {
            let command = format!("touch {agent}-1; touch {agent}-2");
            let event = |name: &str| {
                let (input, wish) = (json!({ "command": command }), format!("please, {agent}"));
                let event = json!({
                    "hook_event_name": name, conversation: agent, "cwd": w.dir, "prompt": wish,
                    "tool_name": tool, "tool_input": input,
                });
                send(agent, &event)
            };
            let ran = play(
                w,
                &[&event(prompt), &event(before), &command, &event(after)],
            );
            assert!(agent == "cursor" || ran.out.is_empty(), "{ran:?}");
            let step = &w.json(&["log"])[0];
            assert_eq!(
                [&step["actor"], &step["command"], &step["prompt"]],
                [agent, &command, &format!("please, {agent}")]
            );
            assert_eq!(
                step["paths"],
                json!([format!("{agent}-1"), format!("{agent}-2")])
            );
        }
        w.sh("touch mine");
        assert_eq!(w.json(&["log"])[0]["actor"], "user");
    });
}

#[test]
fn overlapping_calls_keep_their_own_changes() {
    run_as_user(|w| {
        w.start("", &[]);
        let [first, second] = ["touch first; true", "touch second; true"];
        play(
            w,
            &[
                &tool_event("PreToolUse", "1", first),
                &tool_event("PreToolUse", "2", second),
                &format!("bash -c '{first}'; bash -c '{second}'"),
                &tool_event("PostToolUse", "2", second),
            ],
        );
        w.sh("touch mine");
        let log = w.json(&["log"]);
        let paths = |command: &str| {
            &log.as_array()
                .unwrap()
                .iter()
                .find(|step| step["command"] == command)
                .unwrap()["paths"]
        };
        assert_eq!(
            [paths(first), paths(second)],
            [&json!(["first"]), &json!(["second"])]
        );
        assert_eq!(
            log[0]["actor"], "user",
            "a call that never ended claims the user's change"
        );
    });
}

#[test]
fn the_next_prompt_is_told_once_what_a_rewind_changed() {
    run_as_user(|w| {
        w.start("echo old > f", &[]);
        let event = send(
            "claude",
            &json!({ "hook_event_name": "UserPromptSubmit", "session_id": "one", "prompt": "go" }),
        );
        assert_eq!(play(w, &[&event]).out, "");
        call(w, r"echo new > f; touch $'odd\nname'");
        w.ctl(&["undo"]);
        let answer: Value = serde_json::from_str(&play(w, &[&event]).out).unwrap();
        let notice = answer["hookSpecificOutput"]["additionalContext"]
            .as_str()
            .unwrap();
        assert!(
            notice.contains("\"f\"") && notice.contains("odd") && !notice.contains('\n'),
            "{notice}"
        );
        assert_eq!(play(w, &[&event]).out, "");
    });
}

#[test]
fn a_hook_neither_blocks_nor_approves_whatever_its_input_or_daemon() {
    run_as_user(|w| {
        let fine = tool_event("PreToolUse", "1", "rm ~/x");
        let is_silent = |line: &str| assert_eq!(play(w, &[line]).out, "", "{line:.200}");
        is_silent(&fine);
        w.start("", &[]);
        for source in [
            "true",
            "echo not json",
            "echo '[]'",
            "echo '{\"hook_event_name\": 7}'",
            "head -c 1M /dev/urandom",
        ] {
            ["claude", "codex", "gemini"]
                .iter()
                .for_each(|agent| is_silent(&format!("{source} | overlayctl hook {agent}")));
        }
        for arguments in ["", "nobody", "claude --what", "claude more"] {
            is_silent(&format!("overlayctl hook {arguments}"));
        }
        let (nested, braces) = ("$(".repeat(5000), "{a,b}".repeat(40));
        for (id, command) in [
            "echo 'open",
            &nested,
            &braces,
            "f() { f; f; }; f",
            "rm é\0 -é",
            "sudo",
            "",
        ]
        .iter()
        .enumerate()
        {
            is_silent(&tool_event("PreToolUse", &id.to_string(), command));
        }
        is_silent(&send(
            "claude",
            &json!({ "hook_event_name": "PreToolUse", "cwd": "/no/where", "tool_input": 7 }),
        ));
        let event = json!({ "hook_event_name": "PreToolUse", "cwd": w.dir });
        let from_home = |event: &Value| {
            Ran::from(
                w.command("bash")
                    .current_dir(&w.home)
                    .args(["-c", &send("claude", event)])
                    .output()
                    .unwrap(),
            )
        };
        w.kill_daemon();
        let answer: Value = serde_json::from_str(&from_home(&event).exits(0).out).unwrap();
        assert_eq!(
            Vec::from_iter(answer.as_object().unwrap().keys()),
            ["systemMessage"]
        );
    });
}

#[test]
fn trying_a_hook_by_hand_does_not_make_the_shell_an_agent() {
    run_as_user(|w| {
        w.start("", &[]);
        for name in ["typed", "script"] {
            fs::write(
                w.home.join(name),
                tool_event("PreToolUse", name, "ls") + "overlayctl gc; exit $?\n",
            )
            .unwrap();
        }
        w.sh("bash --norc -i < ~/typed");
        w.try_sh("bash ~/script")
            .exits(1)
            .says("belongs to the agent");
    });
}

#[test]
fn a_revert_reaches_outside_only_when_asked_and_can_be_undone() {
    run_as_user(|w| {
        w.start("mkdir ~/dotfiles; echo old > ~/dotfiles/rc; ln -s dotfiles/rc ~/.rc; ln -s ~ out; echo a > ~/a", &[]);
        let step = call(w, "echo new > out/.rc; echo made > ~/made");
        let (id, state) = (step["id"].as_str().unwrap(), || {
            w.sh("cat ~/.rc ~/made ~/a 2>/dev/null || true")
        });
        call(w, "echo later > ~/a");
        w.try_ctl(&["revert", id]).says("--outside");
        assert_eq!(state(), "new\nmade\nlater\n");
        w.ctl(&["revert", id, "--outside"]);
        assert_eq!(state(), "old\nlater\n");
        assert!(w.home.join(".rc").is_symlink());
        w.ctl(&["undo", "--outside"]);
        assert_eq!(state(), "new\nmade\nlater\n");
    });
}

#[test]
fn a_revert_does_not_replace_what_the_user_has_since_written_outside() {
    run_as_user(|w| {
        let (start, _) = w.start("echo old > ~/a; echo old > ~/b", &[]);
        let later = |script: &str| w.sh(&format!("sleep 0.03; {script}"));
        let state = || w.sh("cd ~; cat a b d/mine d/made 2>/dev/null || true");
        let step = call(
            w,
            "echo new > ~/a; echo new > ~/b; mkdir ~/d; echo made > ~/d/made",
        );
        let id = step["id"].as_str().unwrap();
        later("echo user >> ~/a; echo mine > ~/d/mine");
        w.try_ctl(&["revert", id, "--outside"])
            .exits(3)
            .says("/a: it lies outside")
            .says("/d/mine");
        assert_eq!(state(), "new\nuser\nnew\nmine\nmade\n");
        w.ctl(&["revert", id, "--outside", "--ours"]);
        assert_eq!(state(), "new\nuser\nold\nmine\n");

        // The user's line lies between two steps of the agent.
        call(w, "echo again >> ~/a");
        w.try_ctl(&[
            "revert",
            "--actor",
            "claude",
            "--since",
            &start,
            "--outside",
        ])
        .exits(3)
        .says("/a: it lies");
        w.ctl(&[
            "revert",
            "--actor",
            "claude",
            "--since",
            &start,
            "--outside",
            "--theirs",
        ]);
        assert_eq!(state(), "old\nold\n");
    });
}

#[test]
fn what_is_over_the_limit_or_irreversible_is_marked_in_the_log() {
    run_as_user(|w| {
        w.configure("[outside]\nlimit = '1M'\nnever = ['*.key']\n");
        let (start, _) = w.start(
            "mkdir ~/d; echo a > ~/d/small; echo k > ~/d/a.key; head -c 2M /dev/urandom > ~/d/big",
            &[],
        );
        let step = call(w, "rm ~/d/*");
        assert_eq!(saved(w, &step), ["d/small"]);
        w.ctl(&["log"]).says("big was not saved in full");
        w.try_ctl(&["rewind", &start, "--outside"])
            .exits(3)
            .says("d/big");
        w.try_ctl(&["revert", step["id"].as_str().unwrap(), "--outside"])
            .exits(3)
            .says("d/big");
        assert_eq!(w.sh("ls ~/d"), "small\n");
        for command in [
            "git push --force origin main",
            "git push origin +main",
            "psql -c 'drop table users'",
        ] {
            let step = call_as(w, command, "true");
            assert!(
                step["command"] == command && step["irreversible"][0].is_string(),
                "{command}: {step}"
            );
        }
        w.ctl(&["log"]).says("cannot be undone: git");
    });
}

#[test]
fn a_rewind_lists_what_a_saved_directory_has_lost_for_good() {
    run_as_user(|w| {
        w.configure("[outside]\nlimit = '1M'\n");
        let (start, _) = w.start(
            "mkdir ~/d; echo a > ~/d/small; head -c 2M /dev/urandom > ~/d/big",
            &[],
        );
        call(w, "rm -r ~/d");
        w.try_ctl(&["rewind", &start, "--outside"])
            .exits(3)
            .says("d/big")
            .says("not saved");
        assert_eq!(w.sh("ls ~/d"), "small\n");
    });
}

#[test]
fn a_call_that_only_reads_saves_nothing() {
    run_as_user(|w| {
        w.start(
            "echo a > ~/a; echo ~/a > list; echo 'print(open(\"~/a\").read())' > show.py",
            &[],
        );
        for command in [
            "cat ~/a | grep a",
            "wc -l < list",
            "ls $(cat list)",
            "python3 show.py",
            "cp ~/a .",
            "git push",
        ] {
            let step = call_as(w, command, "date +%N >> stamp");
            assert!(
                step["command"] == command
                    && saved(w, &step).is_empty()
                    && step["irreversible"] == json!([]),
                "{step}"
            );
        }
    });
}

#[test]
fn mcp_offers_checkpoint_log_diff_blame_and_revert_of_the_agents_own_steps() {
    run_as_user(|w| {
        w.start("", &[]);
        w.sh("echo mine > f");

        let mut command = w.command("overlayctl");
        command
            .args([
                "run",
                "--actor",
                "bot",
                "--",
                "sh",
                "-c",
                "echo own > g; exec overlayctl mcp",
            ])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let mut server = command.spawn().unwrap();
        common::eventually("the agent has made its step", || w.steps().len() == 2);
        let steps = w.steps();
        let (mut input, mut output) = (
            server.stdin.take().unwrap(),
            BufReader::new(server.stdout.take().unwrap()).lines(),
        );
        let mut ask = |method: &str, params: Value| {
            writeln!(
                input,
                "{}",
                json!({ "jsonrpc": "2.0", "id": common::now(), "method": method, "params": params })
            )
            .unwrap();
            let answer: Value = serde_json::from_str(&output.next().unwrap().unwrap()).unwrap();
            if method == "initialize" {
                writeln!(
                    input,
                    "{}",
                    json!({ "jsonrpc": "2.0", "method": "notifications/initialized" })
                )
                .unwrap();
            }
            answer.get("result").unwrap_or(&answer).clone()
        };
        let client = json!({ "name": "test", "version": "1" });
        ask(
            "initialize",
            json!({ "protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client }),
        );
        assert_eq!(
            ask("tools/list", json!({}))["tools"]
                .as_array()
                .unwrap()
                .len(),
            7
        );
        let dry_run = json!({ "steps": [steps[0]], "dry_run": true });
        for (name, arguments, fails, text) in [
            ("checkpoint", json!({ "name": "here" }), false, "here"),
            ("log", json!({ "actor": "bot" }), false, "A g"),
            ("diff", json!({ "from": steps[0] }), false, "+own"),
            ("blame", json!({ "path": "g", "from": 1 }), false, "bot"),
            ("revert", json!({ "steps": [steps[1]] }), true, "may not"),
            (
                "revert",
                json!({ "steps": ["--outside"] }),
                true,
                "not an id",
            ),
            ("revert", dry_run.clone(), false, "g"),
            (
                "revert",
                json!({ "steps": [steps[0]] }),
                true,
                "since the dry run",
            ),
            ("revert", dry_run, false, "g"),
            ("revert", json!({ "steps": [steps[0]] }), false, ""),
        ] {
            if text == "since the dry run" {
                w.sh("echo other > g");
                w.sh("echo own > g");
            }
            let result = ask(
                "tools/call",
                json!({ "name": name, "arguments": arguments }),
            );
            assert!(
                result["isError"] == fails
                    && result["content"][0]["text"]
                        .as_str()
                        .unwrap()
                        .contains(text),
                "{result}"
            );
        }
        assert_eq!(
            ask("tools/call", json!({ "name": "purge", "arguments": {} }))["error"]["code"],
            -32602
        );
        let log = ask(
            "tools/call",
            json!({ "name": "log", "arguments": { "actor": "user" } }),
        );
        // The two edits after the dry run come first.
        assert_eq!(log["structuredContent"]["steps"][2]["id"], steps[1]);
        drop(input);
        assert!(server.wait().unwrap().success());
        assert!(w.path("f").exists() && !w.path("g").exists());
    });
}
