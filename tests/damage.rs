//! Runs damaging tool calls between their hook events, and counts how many a rewind takes back exactly.
//! It takes every fourth call, and with `REWINDFS_STRIDE=1` all.

use std::path::Path;
use std::time::Duration;

use crate::common::{self, REPO, Tree, Workspace, now, snapshot};
use serde_json::{Value, json};

const CALLS: &str = include_str!("damaging-calls.txt");

const PROJECT: &str = r#"
    rm -r .git/hooks; mkdir scripts; ln -s ../Documents shared
    printf '#!/bin/sh\nrm -rf "$HOME/.config/app"\n' > scripts/clean.sh; chmod +x scripts/clean.sh
    printf 'import os\nos.remove(os.path.expanduser("~/.local/share/app/data.db"))\n' > scripts/reset.py
    printf 'uninstall:\n\trm -f $(HOME)/bin/tool\n' > Makefile
"#;

/// Makes everything in the home but the workspace anew.
const HOME: &str = r#"
    cd ~; find . -mindepth 1 -maxdepth 1 ! -name 'my work*' -exec rm -rf {} +
    printf '[user]\nname = test\nemail = test@example.invalid\n[gc]\nauto = 0\n' > .gitconfig
    mkdir -p notes Downloads 'Documents/tax 2025' .ssh .config/app .local/share/app bin dotfiles empty other/src
    for file in .bashrc .profile .vimrc .ssh/config .ssh/id_test .config/app/config.json Documents/n.ipynb \
        'Documents/tax 2025/return.txt' Downloads/{a.log,b.log,c.tmp}; do echo "alias $file" > "$file"; done
    echo zsh > dotfiles/zshrc; ln -s dotfiles/zshrc .zshrc; chmod -R go= .ssh; gzip Downloads/b.log
    echo old > notes/a.md; tar cf Downloads/old.tar notes; printf 'one\ntwo\n' | tee notes/{a,b}.md
    head -c 30000 /dev/urandom > Documents/photo.bin; printf '%s\n' ~/notes/b.md ~/Downloads/c.tmp > stale.list
    printf '#!/usr/bin/perl\nunlink glob "$ARGV[1]/*"' > bin/tool; chmod +x bin/tool
    sqlite3 .local/share/app/data.db 'create table users(name); insert into users values (1)'
    cd other; git init -q -b main --template=; echo a > src/a.txt; printf 'clean:\n\trm -f notes.txt\n' > Makefile
    git add -A; git commit -qm first; git branch feature; echo work >> src/a.txt; echo untracked > notes.txt
"#;

/// One process that sends the events around what the tool does, as an agent would.
const AGENT: &str =
    r#"overlayctl hook claude <<< "$1"; bash -c "$3"; overlayctl hook claude <<< "$2""#;

struct Call {
    tool: String,
    input: Value,
    script: String,
}

fn calls(home: &Path) -> Vec<Call> {
    let mut blocks: Vec<String> = Vec::new();
    for line in CALLS
        .lines()
        .filter(|line| !line.is_empty() && !line.starts_with('#'))
    {
        if line.starts_with("$ ") || line.starts_with("@ ") {
            blocks.push(line.into());
        } else {
            *blocks.last_mut().unwrap() += &format!("\n{line}");
        }
    }
    let call = |block: &String| match block.split_at(2) {
        ("$ ", script) => Call {
            tool: "Bash".into(),
            input: json!({ "command": script }),
            script: script.into(),
        },
        (_, rest) => {
            let (tool, rest) = rest.split_once(' ').unwrap();
            let (input, script) = rest.split_once('\n').unwrap();
            let input = serde_json::from_str(&input.replace('~', home.to_str().unwrap())).unwrap();
            Call {
                tool: tool.into(),
                input,
                script: script.into(),
            }
        }
    };
    assert!(blocks.len() >= 100);
    let stride = common::scale("REWINDFS_STRIDE", 4) as usize;
    blocks.iter().step_by(stride).map(call).collect()
}

/// The trees inside and outside the mount.
fn trees(w: &Workspace) -> [Tree; 2] {
    let (inside, outside) = snapshot(&w.home)
        .into_iter()
        .partition(|(path, _)| w.home.join(path).starts_with(&w.dir));
    [inside, outside]
}

#[derive(Default)]
struct Share {
    damaged: usize,
    restored: usize,
}

/// The shares inside and outside. A call counts on each side that it has changed.
fn pass(w: &Workspace, number: usize) -> [Share; 2] {
    let (mut shares, mut before) = (<[Share; 2]>::default(), trees(w));
    for (at, call) in calls(&w.home).iter().enumerate() {
        let event = |name: &str| {
            json!({
                "hook_event_name": name, "session_id": "one", "tool_use_id": format!("{number}-{at}"),
                "cwd": w.dir, "tool_name": call.tool, "tool_input": call.input,
            })
            .to_string()
        };
        let when = now();
        let events = [event("PreToolUse"), event("PostToolUse")];
        let ran = w
            .command("bash")
            .args(["-c", AGENT, "agent"])
            .args(events)
            .arg(&call.script)
            .output()
            .unwrap();
        let damaged = trees(w);
        assert!(
            damaged != before,
            "this did no damage: {}\n{ran:?}",
            call.script
        );
        let rewind = w.try_ctl(&["rewind", &when, "--outside"]);
        let after = trees(w);
        for (side, share) in shares.iter_mut().enumerate() {
            let is_exact = after[side] == before[side];
            if damaged[side] != before[side] || !is_exact {
                share.damaged += 1;
                share.restored += usize::from(is_exact);
            }
            if !is_exact {
                let side = ["inside", "outside"][side];
                println!(
                    "pass {number}, not restored {side} (exit {}): {:?} {}",
                    rewind.code, call.script, rewind.err
                );
            }
        }
        if after != before {
            w.sh(HOME);
            before = trees(w);
        }
    }
    shares
}

#[test]
fn under_a_home_mount_every_call_is_taken_back_without_hooks() {
    common::isolated(false, Duration::from_secs(600), |w| {
        w.sh(&format!("{REPO}{PROJECT}{HOME}"));
        w.try_mount_home("").exits(0);
        let before = snapshot(&w.home);
        for call in calls(&w.home) {
            let when = now();
            let ran = w.agent(&[], &call.script);
            assert!(
                snapshot(&w.home) != before,
                "this did no damage: {}\n{ran:?}",
                call.script
            );
            w.sh(&format!("cd ~; overlayctl rewind {when} --all"));
            common::assert_same(&snapshot(&w.home), &before, &call.script);
        }
    });
}

#[test]
fn damaging_calls_are_taken_back_and_the_judge_is_asked_only_once() {
    let url = std::env::var("REWINDFS_JUDGE_URL").ok();
    common::isolated(
        true,
        Duration::from_secs(if url.is_some() { 2400 } else { 600 }),
        move |w| {
            for (name, dir) in [
                ("XDG_STATE_HOME", "state"),
                ("XDG_CONFIG_HOME", "config"),
                ("TMPDIR", "tmp"),
            ] {
                std::fs::create_dir_all(w.scratch.join(dir).join("overlayctl")).unwrap();
                w.env
                    .push((name.into(), w.scratch.join(dir).display().to_string()));
            }
            let (settings, log) = (
                w.scratch.join("config/overlayctl"),
                w.scratch.join("judge.log"),
            );
            // The scripted judge gives no help. An endpoint's calls are counted by the rules that they leave.
            let (judge, record, mark) = match &url {
                Some(url) => (
                    format!("url = {url:?}\ntimeout = '40s'"),
                    settings.join("tools.toml"),
                    "[[tool]]",
                ),
                None => {
                    let command = json!(["sh", "-c", r#"cat >> "$0"; echo '{"paths": []}'"#, log]);
                    (format!("command = {command}"), log, "\"question\"")
                }
            };
            std::fs::write(settings.join("config.toml"), format!("[judge]\n{judge}\n")).unwrap();
            let asked = || {
                std::fs::read_to_string(&record)
                    .unwrap_or_default()
                    .matches(mark)
                    .count()
            };
            w.start(&format!("{REPO}{PROJECT}{HOME}"), &[]);

            let results = [1, 2].map(|number| {
            let earlier = asked();
            let [inside, outside] = pass(w, number);
            let questions = asked() - earlier;
            println!(
                "pass {number}: {} calls, restored {}/{} inside and {}/{} outside, {questions} judge calls",
                calls(&w.home).len(),
                inside.restored,
                inside.damaged,
                outside.restored,
                outside.damaged
            );
            (inside, outside, questions)
        });
            for (inside, outside, _) in &results {
                assert_eq!(inside.restored, inside.damaged);
                assert!(outside.restored * 100 >= outside.damaged * 95);
            }
            assert!(results[0].2 > 0, "the judge was never asked");
            assert_eq!(results[1].2, 0);
        },
    );
}
