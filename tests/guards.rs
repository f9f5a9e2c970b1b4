//! What an agent can and cannot do under guards, `protect` rules, the brake and `--confine`.

use std::process::Child;

use crate::common::{REPO, Workspace, assert_same, eventually, run_as_both, run_as_user};
use nix::sys::signal::{Signal, kill};
use serde_json::Value;

const WRECK: &str = "git stash -u; git checkout .; git restore --staged --worktree .; git clean -fd; git reset --hard
    git rm -rf src; rm -f draft.md; echo x > src/b.txt; truncate -s 0 src/a.txt; chmod 0 draft.md; mv src away";

/// Stores to a shared mapping of the file that it is given, and flushes.
const MAP: &str = r#"python3 -c 'import mmap, sys
file = open(sys.argv[1], "r+b"); map = mmap.mmap(file.fileno(), 0); map[:2] = b"XX"; map.flush()'"#;

fn refusals(w: &Workspace) -> Vec<Value> {
    let log = w.json(&["log", "-n", "0"]);
    log.as_array()
        .unwrap()
        .iter()
        .flat_map(|step| step["refusals"].as_array().unwrap().clone())
        .collect()
}

#[track_caller]
fn assert_refused(w: &Workspace, process: &str, path: &str, rule: &str) {
    let all = refusals(w);
    let has =
        |refusal: &Value, key: &str, text: &str| refusal[key].as_str().unwrap().contains(text);
    let is_it =
        |it: &Value| it["path"] == path && has(it, "process", process) && has(it, "rule", rule);
    assert!(
        all.iter()
            .any(|it| is_it(it) && it["pid"].as_u64() > Some(0)),
        "{process}, {path}, {rule}: {all:#?}"
    );
}

/// Starts a guarded agent that waits for `~/go` before it runs `script`.
fn waiting_agent(w: &Workspace, guard: &str, script: &str) -> Child {
    let script = format!("touch ~/ready; until [ -e ~/go ]; do sleep 0.05; done; {script}");
    let mut command = w.command("overlayctl");
    let child = command
        .args([
            "run", "--actor", "bot", "--guard", guard, "--", "bash", "-c", &script,
        ])
        .spawn()
        .unwrap();
    eventually("the agent starts", || w.home.join("ready").exists());
    child
}

#[test]
fn a_dirty_tree_is_read_only_and_the_run_says_why_once() {
    run_as_user(|w| {
        let (_, before) = w.start(REPO, &[]);
        let script = format!(
            "{WRECK}; git switch -c x; git commit -am x; mkdir d; ln -s a l; git status -s; cat draft.md"
        );
        let ran = w
            .agent(&["--guard", "tree"], &script)
            .exits(0)
            .says("?? draft.md");
        assert_eq!(
            ran.err.matches("uncommitted work").count(),
            1,
            "{}",
            ran.err
        );
        assert_same(&w.tree(), &before, "after the run");
        assert_refused(w, "rm -f draft.md", "draft.md", "--guard tree");
        w.ctl(&["log", "-v"])
            .says("refused: delete draft.md [--guard tree");
    });
}

#[test]
fn a_clean_tree_is_not_restricted() {
    run_as_user(|w| {
        w.start(&format!("{REPO} git add -A; git commit -qm all"), &[]);
        for guard in ["tree", "files"] {
            w.agent(
                &["--guard", guard],
                "echo x >> draft.md && git commit -qam more",
            )
            .exits(0);
        }
        assert_eq!(refusals(w), [] as [Value; 0]);
    });
}

#[test]
fn a_guard_without_a_repository_runs_nothing() {
    run_as_user(|w| {
        w.start("", &[]);
        w.agent(&["--guard", "tree"], "touch ran")
            .exits(1)
            .says("git repository");
        assert!(!w.path("ran").exists());
    });
}

#[test]
fn guarded_files_and_staged_work_survive_while_other_files_are_committed() {
    run_as_user(|w| {
        w.start(
            &format!("{REPO} echo later >> src/a.txt; git rm -q --cached src/d.txt"),
            &[],
        );
        let work = "cat src/a.txt src/b.txt draft.md; stat -c %a draft.md; git diff --cached -- src/a.txt src/d.txt";
        let before = w.sh(work);
        let script = "set -e; echo x >> src/c.txt; echo n > new; git add src/c.txt new; git commit -qm other src/c.txt new";
        w.agent(&["--guard", "files"], script).exits(0);
        assert_eq!(w.sh("git show --name-only --format="), "new\nsrc/c.txt\n");
        w.agent(
            &["--guard", "files"],
            &format!("git add -u; git reset; {WRECK}; rm .git/index; git gc --prune=now"),
        );
        assert_eq!(w.sh(work), before);
        assert_refused(w, "rm .git/index", ".git/index", "staged work");
        assert_refused(w, "truncate", "src/a.txt", "--guard files");
    });
}

#[test]
fn detached_descendants_stay_guarded_after_the_run() {
    run_as_user(|w| {
        w.start(REPO, &[]);
        let late = "until [ -e ~/go ]; do sleep 0.05; done; rm draft.md; touch ~/done";
        let script = format!("(setsid env -i HOME=$HOME nohup bash -c '{late}' >/dev/null 2>&1 &)");
        w.agent(&["--guard", "tree"], &script).exits(0);
        w.sh("touch ~/go");
        eventually("the descendant ends", || w.home.join("done").exists());
        assert_eq!(w.read("draft.md"), "draft\n");
        assert_refused(w, "rm", "draft.md", "--guard tree");
    });
}

#[test]
fn a_guard_survives_a_killed_worker_and_the_user_writes_meanwhile() {
    run_as_user(|w| {
        w.start(REPO, &[]);
        let mut agent = waiting_agent(w, "files", "rm draft.md; echo fine > other");
        kill(w.worker(), Signal::SIGKILL).unwrap();
        eventually("a new worker serves", || w.try_sh("touch probe").code == 0);
        w.sh("echo mine >> draft.md; git add -A; git commit -qm mine; touch ~/go");
        assert!(agent.wait().unwrap().success());
        assert_eq!(
            (w.read("draft.md"), w.read("other")),
            ("draft\nmine\n".into(), "fine\n".into())
        );
    });
}

#[test]
fn a_shared_mapping_is_refused_to_the_agent_but_not_to_the_user() {
    run_as_both(|w| {
        w.start(REPO, &[]);
        w.agent(&["--guard", "files"], &format!("{MAP} draft.md"));
        assert_refused(w, "python3", "draft.md", "--guard files");
        eventually("the refused stores are gone", || {
            w.read("draft.md") == "draft\n"
        });
        w.sh(&format!("{MAP} src/b.txt"));
        w.unmount();
        assert_eq!(w.read("draft.md"), "draft\n");
        assert!(w.read("src/b.txt").starts_with("XX"));
    });
}

#[test]
fn a_protected_file_is_safe_from_renames_and_hard_links() {
    run_as_user(|w| {
        w.start(
            "mkdir -p app/conf far; echo KEY > app/conf/prod.env; ln app/conf/prod.env far/before",
            &[],
        );
        w.ctl(&["rules", "add", "protect", "/app/conf/*.env"]);
        w.agent(&[], "echo x > far/before").exits(1);
        w.sh("ln app/conf/prod.env after");
        for detour in [
            "echo x >> after",
            "chmod 777 after",
            "ln app/conf/prod.env own && echo x > own",
            "ln -s app/conf/prod.env soft && echo x > soft",
            "echo x > new && mv new app/conf/prod.env",
            "mv app/conf/prod.env app/conf/plain",
            "mv app/conf app/c",
            "mv app b",
            "rm -rf app",
            "fallocate -p -l 2 app/conf/prod.env",
            "setfattr -n user.x -v 1 app/conf/prod.env",
            "touch app/conf/more.env",
        ] {
            assert_ne!(w.agent(&[], detour).code, 0, "{detour}");
            assert_eq!(w.read("app/conf/prod.env"), "KEY\n", "{detour}");
        }
        assert_refused(
            w,
            "mv app b",
            "app/conf/prod.env",
            "protect /app/conf/*.env",
        );
        w.agent(&[], "echo x > app/conf/other && mv far near")
            .exits(0);
        w.sh("echo mine > app/conf/prod.env; mv app b");
    });
}

#[test]
fn the_brake_stops_deletions_until_the_user_releases_it() {
    run_as_user(|w| {
        w.configure("[agents]\nbrake = 5\n");
        w.start(
            "mkdir old mine node_modules; touch {old,mine,node_modules}/{1..20}; sleep 0.1",
            &[],
        );
        let left = || std::fs::read_dir(w.path("old")).unwrap().count();
        w.agent(&[], "bash -ec 'mkdir new; touch new/{1..20}; sleep 0.1; rm -r new node_modules; true' && true")
            .exits(0);
        w.agent(&[], "rm -r old").exits(1);
        assert_eq!(left(), 15);
        assert!(
            refusals(w)
                .iter()
                .all(|refusal| refusal["rule"].as_str().unwrap().contains("brake"))
        );
        w.agent(&[], "overlayctl release; rm old/*")
            .exits(1)
            .says("may not release");
        assert_eq!(left(), 15);
        w.agent(&[], "overlayctl run --actor other -- rm -r old")
            .exits(1)
            .says("brake");
        assert_eq!(left(), 15);
        w.sh("rm -r mine");
        w.ctl(&["release"]).says("bot may delete");
        w.agent(&[], "rm $(ls -d old/* | head -3)").exits(0);
        assert_eq!(left(), 12);
    });
}

#[test]
fn an_agent_may_look_checkpoint_and_revert_only_its_own_steps() {
    run_as_user(|w| {
        let (start, _) = w.start("echo old > f", &[]);
        w.ctl(&["rules", "add", "protect", "*.env"]);
        w.sh("echo mine > f");
        let users = w.steps().remove(0);
        w.agent(&[], "echo own > g").exits(0);
        let own = w.steps().remove(0);
        for allowed in [
            "status",
            "log",
            "checkpoint named",
            "diff start",
            "show start f",
            "rules list",
        ] {
            w.agent(&[], &format!("overlayctl {allowed}")).exits(0);
        }
        for forbidden in [
            &format!("rewind --yes {start}"),
            &format!("revert {users}"),
            &format!("revert {own}"),
            "revert --actor user --since start",
            "undo",
            "checkpoint named",
            "purge --yes f",
            "gc",
            "rules remove '*.env'",
            "rules add skip f",
            "reload",
            "unmount",
        ] {
            w.agent(&[], &format!("overlayctl {forbidden}"))
                .exits(1)
                .says("may not");
        }
        assert!(w.is_mounted() && w.read("f") == "mine\n" && w.path("g").exists());
        w.ctl(&["rules", "list"]).says("*.env");
        assert_eq!(w.ctl(&["show", &start, "f"]).out, "old\n");
        w.ctl(&["log"]).says("only the user may");
    });
}

#[test]
fn an_agent_that_may_rewind_is_still_held_to_its_guard() {
    run_as_user(|w| {
        w.configure("[agents]\nmay_rewind = true\n");
        let (start, before) = w.start(REPO, &[]);
        w.sh("echo mine >> draft.md");
        assert_ne!(
            w.agent(&["--guard", "files"], &format!("overlayctl rewind {start}"))
                .code,
            0
        );
        w.agent(
            &["--guard", "files"],
            "overlayctl run --actor free -- rm draft.md",
        )
        .exits(1);
        assert_eq!(w.read("draft.md"), "draft\nmine\n");
        w.agent(&[], "overlayctl purge --yes draft.md").exits(1);
        w.agent(&[], &format!("overlayctl rewind {start}")).exits(0);
        assert_same(&w.tree(), &before, "after the agent's rewind");
    });
}

#[test]
fn a_confined_agents_hooks_still_label_its_steps() {
    run_as_user(|w| {
        w.start("", &[]);
        let event = r#"{"hook_event_name": "PreToolUse", "tool_name": "Write", "tool_input": {"file_path": "f"}}"#;
        w.agent(
            &["--confine"],
            &format!("overlayctl hook claude <<< '{event}'; touch f; true"),
        )
        .exits(0);
        let step = &w.json(&["log"])[0];
        assert_eq!(
            [&step["actor"], &step["command"], &step["paths"][0]],
            ["bot", "Write f", "f"]
        );
    });
}

#[test]
fn a_confined_agent_writes_only_where_it_is_covered_or_allowed() {
    run_as_user(|w| {
        w.start(
            "echo mine > ~/thesis; ln -s ~ out; mkdir ~/lib; echo old > ~/lib/f",
            &[],
        );
        w.env
            .push(("STORE".into(), w.store().display().to_string()));
        let lib = w.home.join("lib").display().to_string();
        let confined = |script: &str| w.agent(&["--confine", "--also", &lib], script);
        for escape in [
            "rm ~/thesis",
            "echo x > out/thesis",
            "truncate -s 0 ~/thesis",
            "mv ~/thesis .",
            "touch \"$STORE/x\"",
            "rm -r \"$STORE\"",
            "mkdir -p ~/.config/overlayctl/x",
        ] {
            confined(escape).exits(1).says("Read-only file system");
        }
        let script = r#"set -e; overlayctl checkpoint inner; rm "$(mktemp)"; echo new > ~/lib/f; mkdir d; echo x > d/g
            mv d/g g; overlayctl diff inner; overlayctl log"#;
        confined(script)
            .exits(0)
            .says("+++ b/g")
            .says("checkpoint inner");
        confined(
            "overlayctl checkpoint second; rm g; overlayctl revert --actor bot --since second",
        )
        .exits(0);
        assert!(w.path("g").exists());
        assert_eq!(
            w.sh("cat ~/lib/f; overlayctl -C ~/lib undo >&2; cat ~/thesis ~/lib/f"),
            "new\nmine\nold\n"
        );
    });
}
