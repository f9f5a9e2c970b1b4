//! Forks: an instant as a checkout that works at once, and that cannot reach its origin.

mod merge;

use std::path::Path;

use serde_json::{Value, json};

use crate::common::agent::each;
use crate::common::{
    REPO, Tree, Workspace, assert_same, eventually, now, run, run_as_user, snapshot,
};

/// A tree without its `.git`.
fn files(dir: &Path) -> Tree {
    let mut tree = snapshot(dir);
    tree.retain(|path, _| !path.iter().any(|name| name == ".git"));
    tree
}

fn json_of(text: &str) -> Value {
    serde_json::from_str(text).unwrap()
}

const MTIMES: &str = r"find . -name .git -prune -o -mindepth 1 -printf '%p %T@\n' | sort";

#[test]
fn a_fork_has_every_file_and_the_index_of_its_instant_and_its_removal_is_undone() {
    run_as_user(|w| {
        let odd = r#"echo node_modules >> .gitignore; mkdir -p node_modules/a shut; echo 1 > node_modules/a/i.js
            ln node_modules/a/i.js twin; ln -s src/a.txt link; mkfifo pipe; echo x > shut/f; chmod 400 shut/f; chmod 500 shut
            truncate -s 3M holes; echo end >> holes; python3 -c 'import os; os.setxattr("draft.md", "user.a", b"1")'"#;
        w.start(&format!("{REPO}{odd}"), &[]);
        let (then, tree, times, status) =
            (now(), files(&w.dir), w.sh(MTIMES), w.sh("git status -s"));
        w.sh("rm pipe; git add -A; git commit -qm later; rm -r .env node_modules; mv src lib; echo x | dd of=holes conv=notrunc");
        let report = w.json(&["fork", &then, "../second try"]);
        assert_eq!(report["branch"], "second-try");
        let (fork, there) = (w.home.join("second try"), "cd '../second try';");
        assert_same(&files(&fork), &tree, "in the fork");
        assert_eq!(w.sh(&format!("{there} {MTIMES}")), times);
        assert_eq!(w.sh(&format!("{there} git status -s")), status);

        let copied =
            || json_of(&w.sh("overlayctl -C '../second try' --json status"))["baseline"].clone();
        eventually("the baseline is complete", || copied()["complete"] == true);
        assert_eq!(copied()["bytes"], 0, "no byte is stored twice");

        let origin = files(&w.dir);
        w.sh(&format!(
            "{there} overlayctl status --check; echo x >> twin; git commit -qam tried"
        ));
        assert_same(&files(&w.dir), &origin, "in the origin");
        assert_eq!(
            w.sh("git fsck --no-dangling 2>&1; git log --format=%s -1"),
            "later\n"
        );
        let listed = w.json(&["fork", "--list"]);
        assert_eq!(
            listed[0]["counts"],
            json!({ "added": 0, "modified": 1, "deleted": 0 })
        );
        assert_eq!(
            w.sh("overlayctl diff --name-status '../second try'"),
            "M\ttwin\n"
        );

        for (words, code, said) in [
            ("now '../second try'", 1, "not an empty directory"),
            ("now ../b --branch second-try", 1, "already a branch"),
            ("now ../b --branch a..b", 2, "cannot name a branch"),
            ("now .git/b", 1, "a part of what it is a fork of"),
            ("--remove src", 1, "is not a fork"),
        ] {
            w.try_sh(&format!("overlayctl fork {words}"))
                .exits(code)
                .says(said);
        }
        let tried = files(&fork);
        w.ctl(&["fork", "--remove", "../second try"])
            .says("second-try stays");
        assert!(!fork.exists());
        assert_eq!(
            (
                w.sh("git worktree list | wc -l"),
                w.json(&["fork", "--list"])
            ),
            ("1\n".into(), json!([]))
        );
        w.ctl(&["undo"]);
        assert_same(&files(&fork), &tried, "after the undo");
        assert_eq!(
            w.sh(&format!(
                "{there} overlayctl status --check >&2; git log --format=%s -1"
            )),
            "tried\n"
        );
        assert_eq!(
            w.json(&["fork", "--list"])[0]["counts"],
            listed[0]["counts"]
        );
        // The next undo reaches the work before, and leaves the fork whole.
        w.ctl(&["undo"]);
        w.sh("test -d src; git -C '../second try' status");
    });
}

#[test]
fn nothing_in_a_fork_leads_back_to_its_origin() {
    run_as_user(|w| {
        let setup = r#"git init -q ../sub; git -C ../sub commit -q --allow-empty -m one
            git -c protocol.file.allow=always submodule -q add ../sub sub; git commit -qm sub
            git worktree add -q trees/other; ln -s "$PWD/src" absolute; ln -s "../${PWD##*/}/.env" around
            python3 -m venv --without-pip .venv; echo "$PWD/src" > "$(echo .venv/lib/*/site-packages)/own.pth"
            printf '#!%s/.venv/bin/python\nimport sys; print(sys.prefix, sys.path[-1])\n' "$PWD" > .venv/bin/tool; chmod +x .venv/bin/tool"#;
        w.start(&format!("{REPO}{setup}"), &[]);
        let origin = w.tree();
        w.ctl(&["export", "now", "../copy"]);
        let copied = w.sh("cd ../copy; git worktree list --porcelain | grep ^worktree; git -C trees/other rev-parse --git-dir");
        assert_eq!(copied.matches("/copy").count(), 3, "{copied}");
        assert_same(&w.tree(), &origin, "after the export");

        w.ctl(&["fork", "now", "../it's new"])
            .says(".venv/bin/tool");
        let seen = w.sh(r#"cd "../it's new"; test ! -e trees/other; realpath absolute around; .venv/bin/tool; . .venv/bin/activate
            command -v python; git -C sub rev-parse --show-toplevel; git -C sub commit -q --allow-empty -m two"#);
        let wanted = "@/src\n@/.env\n@/.venv @/src\n@/.venv/bin/python\n@/sub\n";
        assert_eq!(
            seen.replace(&format!("{}/it's new", w.home.display()), "@"),
            wanted
        );
        assert_eq!(w.sh("git -C sub log --format=%s"), "one\n");
        w.ctl(&["export", "now", "../second copy"]);
        assert_eq!(w.sh("git -C '../second copy' worktree list | wc -l"), "2\n");
    });
}

#[test]
fn a_fork_gets_a_commit_that_a_rewind_has_removed_and_an_expired_tree_as_it_is_now() {
    run_as_user(|w| {
        let start = w
            .start(
                &format!("{REPO} mkdir node_modules; echo old > node_modules/i.js"),
                &[],
            )
            .0;
        w.sh("echo gone > f; git add f; git commit -qm gone");
        let then = now();
        w.ctl(&["rewind", &start]);
        w.sh("echo new > node_modules/i.js");
        w.configure("retention.regenerable = '0s'");
        w.ctl(&["reload"]);
        w.ctl(&["gc"]);
        let report = w.json(&["fork", &then, "../try"]);
        assert_eq!(report["from_present"], json!(["node_modules"]));
        let seen =
            w.sh("cd ../try; git fsck --no-dangling 2>&1; git show HEAD:f; cat node_modules/i.js");
        assert_eq!(seen, "gone\nnew\n");
        // A fork of a fork finds git's files in the history of the first checkout.
        let then = now();
        w.sh(&format!(
            "cd ../try; git commit -q --allow-empty -m after; overlayctl fork {then} ../again"
        ));
        assert_eq!(w.sh("git -C ../again log -1 --format=%s"), "gone\n");
        assert_eq!(
            each(&w.json(&["fork", "--list"]), "branch"),
            ["try", "again"]
        );
        w.sh("overlayctl fork now ../1/same & overlayctl fork now ../2/same; wait $!");
        w.turn_in("../try", "one", "write", &["echo 1 > written"]);
        w.ctl(&["fork", "p1+", "../third"]);
        assert_eq!(
            w.sh("cat ../third/written; git branch --list 'same*' | wc -l"),
            "1\n2\n"
        );
    });
}

#[test]
fn a_fork_that_lacks_room_or_is_killed_leaves_nothing() {
    run(|w| {
        let many = "mkdir many; (cd many; seq 6000 | xargs touch); head -c 3M /dev/urandom > big";
        w.start(&format!("{REPO}{many}"), &[]);
        w.sh("mkdir ../small ../roomy; mount -t tmpfs -o size=2M small ../small");
        w.try_ctl(&["fork", "now", "../small/deep/try"])
            .exits(1)
            .says("to spare");
        let traces = || {
            w.sh("ls -A ../small ../roomy; git branch --format='%(refname)'; git worktree list | wc -l")
        };
        let before = "../roomy:\n\n../small:\nrefs/heads/main\n1\n";
        assert_eq!(traces(), before);
        w.sh("overlayctl fork now ../roomy/try & until compgen -G '../roomy/.rewindfs-*/many'; do kill -0 $!; done; kill -9 $!");
        eventually("the draft is gone", || traces() == before);
    });
}

#[test]
fn under_a_home_the_owner_forks_with_one_record_and_agents_keep_to_their_guards() {
    run(|w| {
        w.start_home(
            "mkdir node_modules; (cd node_modules; seq 300 | xargs touch)",
            "",
        );
        w.owner("overlayctl fork now ~/try; cd ~/try; overlayctl status --check; echo new > made");
        let log = w.owner_json("log --all");
        assert!(each(&log, "actor").iter().all(|it| *it == "user"), "{log}");
        let guarded = |script: &str| {
            w.as_owner(&format!(
                "overlayctl run --actor bot --guard tree -- bash -c '{script}'"
            ))
        };
        let before = files(&w.dir);
        guarded("overlayctl fork now inner")
            .exits(1)
            .says("may not write");
        guarded("overlayctl merge ~/try").exits(3);
        assert_same(&files(&w.dir), &before, "after the guarded agent");
        guarded("overlayctl fork now ~/own && git -C ~/own commit -am own")
            .exits(0)
            .says("[own ");

        let tried = files(&w.home.join("try"));
        w.owner("overlayctl fork --remove ~/try; test ! -e ~/try; test $(git worktree list | wc -l) = 1; overlayctl undo");
        assert_same(&files(&w.home.join("try")), &tried, "after the undo");
        w.owner("mv ~/try ~/moved; git worktree repair ~/moved; overlayctl merge ~/moved");
        assert_eq!(w.read("made"), "new\n");
    });
}

fn worktree_event(w: &Workspace, event: Value) -> String {
    let settings = json_of(&w.sh("cat ~/.claude/settings.json"));
    let hook = &settings["hooks"][event["hook_event_name"].as_str().unwrap()][0]["hooks"][0];
    w.sh(&format!(
        "{} <<'E'\n{event}\nE",
        hook["command"].as_str().unwrap()
    ))
}

#[test]
fn claude_code_gets_forks_for_worktrees_if_the_user_asks_and_an_agent_forks_over_mcp() {
    run_as_user(|w| {
        w.sh(REPO);
        let settings = || w.sh("cat ~/.claude/settings.json");
        w.ctl(&["setup", "claude"]);
        assert!(!settings().contains("Worktree"));
        w.ctl(&["setup", "claude", "--worktrees"]);
        w.try_ctl(&["setup", "codex", "--worktrees"]).exits(2);
        let create = |name| {
            worktree_event(
                w,
                json!({ "hook_event_name": "WorktreeCreate", "cwd": w.dir, "name": name }),
            )
        };
        let plain = create("plain");
        assert!(Path::new(plain.trim_end()).join("src/a.txt").exists());
        w.mount(&[]);
        let dir = w.path(".claude/worktrees/feature");
        assert_eq!(
            [create("feature"), create("feature")],
            [(); 2].map(|()| format!("{}\n", dir.display()))
        );
        assert_eq!(w.read(".claude/worktrees/feature/.env"), "TOKEN=1\n");
        worktree_event(
            w,
            json!({ "hook_event_name": "WorktreeRemove", "worktree_path": dir }),
        );
        assert!(!dir.exists());
        w.ctl(&["undo"]);
        w.sh("git -C .claude/worktrees/feature status; test -e .claude/worktrees/feature/.env");
        w.ctl(&["setup", "claude", "--remove"]);
        assert!(!settings().contains("overlayctl"));

        let client = json!({ "protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": { "name": "t", "version": "1" } });
        let call = |name: &str, arguments: Value| {
            let requests = [
                json!({ "jsonrpc": "2.0", "id": 1, "method": "initialize", "params": client }),
                json!({ "jsonrpc": "2.0", "method": "notifications/initialized" }),
                json!({ "jsonrpc": "2.0", "id": 2, "method": "tools/call", "params": { "name": name, "arguments": arguments } }),
            ];
            let input = requests.map(|it| it.to_string()).join("\n");
            let script = format!(
                "coproc overlayctl mcp; cat >&${{COPROC[1]}} <<'E'\n{input}\nE\ngrep -m1 '\"id\":2' <&${{COPROC[0]}}"
            );
            json_of(&w.agent(&[], &script).exits(0).out)["result"].clone()
        };
        assert_eq!(
            call("fork", json!({ "dir": "../bots" }))["structuredContent"]["branch"],
            "bots"
        );
        w.sh("cd ../bots; overlayctl status --check; echo more >> draft.md");
        assert!(
            call("diff", json!({ "from": "../bots" }))
                .to_string()
                .contains("+more")
        );
        assert_eq!(call("merge", json!({ "dir": "../bots" }))["isError"], false);
        assert_eq!(w.read("draft.md"), "draft\nmore\n");
    });
}

#[test]
fn a_removed_fork_keeps_its_history_and_comes_back_without_its_origin() {
    run_as_user(|w| {
        let inner = r#"git init -q inner; git -C inner config core.worktree "$PWD/inner""#;
        w.start(&format!("{REPO}{inner}"), &[]);
        w.ctl(&["fork", "now", "../try #1"]);
        let top = w.sh("git -C '../try #1/inner' rev-parse --show-toplevel");
        assert!(top.ends_with("/try #1/inner\n"), "{top}");

        w.turn_in(
            "../try #1",
            "one",
            "edit",
            &["sed -i s/^a30$/tried/ src/a.txt"],
        );
        w.sh("cd '../try #1'; overlayctl fork now ../again; echo work > ../again/work");
        w.ctl(&["merge", "../try #1"]);
        w.ctl(&["fork", "--remove", "../try #1"]);
        w.ctl(&["revert", "p1"]);
        assert_eq!(w.sh("git diff src/a.txt | grep tried || true"), "");

        w.ctl(&["fork", "--remove", "../again"]);
        w.ctl(&["undo"]);
        assert_eq!(
            w.sh("cd ../again; cat work; git branch --show-current"),
            "work\nagain\n"
        );
    });
}

#[test]
fn a_git_directory_behind_a_symlink_is_not_shared() {
    run_as_user(|w| {
        let setup = r#"mv .git ../own.git; ln -s ../own.git .git; git init -q ../far; git -C ../far commit -q --allow-empty -m one
            mkdir linked by-way parts; ln -s ../../far/.git linked/.git; ln -s ../far way; echo 'gitdir: ../way/.git' > by-way/.git
            cp -a ../far/.git parts; rm -r parts/.git/refs; ln -s ~/far/.git/refs parts/.git"#;
        w.start(&format!("{REPO}{setup}"), &[]);
        let report = w.json(&["fork", "now", "../try"]);
        assert_eq!(
            report["detached"],
            json!(["by-way/.git", "linked/.git", "parts/.git/refs"])
        );
        w.sh("for d in . linked by-way parts; do git -C ../try/$d commit -q --allow-empty -m tried; done");
        assert_eq!(
            w.sh("git log --format=%s; git -C ../far log --format=%s"),
            "first\none\n"
        );
    });
}

#[test]
fn a_full_quota_keeps_no_fork_from_going_or_coming_back() {
    run_as_user(|w| {
        w.start(REPO, &["--quota", "16M"]);
        w.ctl(&["fork", "now", "../try"]);
        w.sh("head -c 12M /dev/urandom > big; echo > big; overlayctl reload --quota 8M");
        w.try_sh("echo > new").exits(1).says("No space left");
        w.sh("overlayctl fork --remove ../try; overlayctl undo");
        assert_eq!(w.sh("git -C ../try branch --show-current"), "try\n");
    });
}
