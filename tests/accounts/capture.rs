//! What history never covered is named, and makes a restore exit 3.

use crate::common::{Workspace, eventually, now, run};
use serde_json::json;

/// The hook reads it, but it never runs.
const PRUNE: &str = "test -e never && podman system prune -f";

fn uncovered(w: &Workspace, args: &[&str]) -> Vec<String> {
    let ran = w.try_ctl(&[&["--json"], args].concat()).exits(3);
    let report: serde_json::Value = serde_json::from_str(&ran.out).unwrap();
    let paths = report["uncovered"].as_array().unwrap().iter();
    paths
        .map(|it| it["path"].as_str().unwrap().into())
        .collect()
}

#[test]
fn what_a_step_destroyed_in_a_skipped_path_is_named_by_every_restore() {
    run(|w| {
        w.configure("[rules]\nskip = ['cache/']\n");
        let (start, _) = w.start(
            "mkdir -p cache/tool; echo 1 | tee f cache/tool/index cache/db",
            &[],
        );
        w.turn("one", "clean", &["rm -r f cache/tool; echo 2 > cache/db"]);
        let (prompt, lost) = (w.ids("clean").0, ["cache/db", "cache/tool"]);
        assert_eq!(uncovered(w, &["undo", "--dry-run"]), lost);
        assert_eq!(uncovered(w, &["rewind", &start, "--dry-run"]), lost);
        w.ctl(&["rewind", &start, "f", "--dry-run"]);
        assert_eq!(
            uncovered(w, &["restore", "--from", &start, "cache/db"]),
            ["cache/db"]
        );
        assert_eq!(uncovered(w, &["revert", &prompt]), lost);
        assert_eq!(w.read("f"), "1\n");
    });
}

#[test]
fn a_directory_that_comes_back_without_its_skipped_part_is_not_done() {
    run(|w| {
        w.configure("[rules]\nskip = ['cache/']\n");
        w.start("mkdir -p app/cache; echo 1 | tee app/f app/cache/db", &[]);
        w.sh("rm -r app/cache app");
        let step = w.json(&["log"])[0]["id"].as_str().unwrap().to_owned();
        assert_eq!(uncovered(w, &["rewind", &step, "--dry-run"]), ["app/cache"]);
        assert_eq!(uncovered(w, &["restore", "app"]), ["app/cache"]);
        assert_eq!(w.read("app/f"), "1\n");
    });
}

#[test]
fn container_storage_that_was_pruned_is_named_by_a_rewind_of_the_home() {
    run(|w| {
        let storage = "~/.local/share/containers";
        let start = w.start_home(
            &format!("mkdir -p {storage}; touch {storage}/a {storage}/b"),
            "",
        );
        eventually("it is bound", || {
            w.owner(&format!("stat -fc %T {storage}")) != w.owner("stat -fc %T ~")
        });
        let rewind = format!("overlayctl rewind {start} --all");
        w.owner(&format!("rm draft.md {storage}/a; {rewind}"));
        let prune = &format!("{PRUNE}; rm ~/.local/share/$(echo sreniatnoc | rev)/b draft.md");
        w.owner_turn("prune", &[prune]);
        w.as_owner(&rewind)
            .exits(3)
            .says(".local/share/containers: ");
    });
}

#[test]
fn churn_in_a_skipped_path_fails_no_restore() {
    run(|w| {
        w.configure("[rules]\nskip = ['cache/']\n");
        let (start, _) = w.start("mkdir cache; echo 1 | tee f cache/a cache/b cache/log", &[]);
        let script = "rm f; echo 2 >> cache/log; echo 1 > cache/new; rm cache/new";
        w.turn("one", "work", &[script]);
        w.sh("echo 2 > cache/a; rm cache/b");
        assert_eq!(
            w.json(&["revert", &w.ids("work").0])["uncovered"],
            json!([])
        );
        assert_eq!(w.json(&["rewind", &start])["uncovered"], json!([]));
    });
}

#[test]
fn a_file_system_that_is_mounted_later_is_named_once_it_has_changed() {
    run(|w| {
        w.start("mkdir nas; echo 1 | tee f g", &[]);
        w.sh("mount -t tmpfs share nas; mkdir nas/deep; echo 1 | tee nas/u nas/deep/v; sleep 0.05");
        let start = now();
        w.ctl(&["rules", "explain", "nas/u"]).says("not captured");
        w.sh("rm f");
        w.ctl(&["rewind", &start]);
        w.turn("one", "foreseen", &["rm f nas/u"]);
        assert_eq!(uncovered(w, &["revert", &w.ids("foreseen").0]), ["nas/u"]);
        w.turn("one", "hidden", &["rm g $(echo v/peed/san | rev)"]);
        assert_eq!(uncovered(w, &["revert", &w.ids("hidden").0]), ["nas"]);
        assert_eq!(w.sh("cat f g; umount nas"), "1\n1\n");
    });
}

#[test]
fn what_a_hook_marked_makes_a_restore_with_outside_partial() {
    run(|w| {
        w.configure("[outside]\nlimit = '8K'\n");
        let (start, _) = w.start(
            "echo 1 > f; mkdir ~/many; cd ~/many; seq 9 | split -l1",
            &[],
        );
        w.turn("one", "prune", &[&format!("{PRUNE}; rm f")]);
        let prompt = w.ids("prune").0;
        w.ctl(&["revert", &prompt, "--dry-run"])
            .says("storage of containers");
        w.try_ctl(&["revert", &prompt, "--outside"])
            .exits(3)
            .says("storage of containers");
        w.turn("one", "wipe", &["rm -r ~/many"]);
        w.try_ctl(&["rewind", &start, "--outside"])
            .exits(3)
            .says("not saved in full");
    });
}

#[test]
fn a_second_repository_in_a_home_is_named_until_it_is_taken_back() {
    run(|w| {
        w.start_home("git init -q ~/other; echo 1 > ~/other/f", "");
        let prompt = w.owner_turn("both", &["rm draft.md; echo 2 > ~/other/f"]);
        let revert = format!("overlayctl revert {prompt}");
        w.as_owner(&revert)
            .exits(3)
            .says("other: it is another repository");
        w.owner(&format!("{revert} --outside"));
        assert_eq!(w.owner("cat draft.md ~/other/f"), "draft\n1\n");
    });
}

#[test]
fn a_second_workspace_that_the_session_changed_is_named() {
    run(|w| {
        w.start("echo 1 > f", &[]);
        w.sh("mkdir ~/other; echo 1 > ~/other/g; cd /; overlayctl mount ~/other");
        w.turn("one", "both", &["rm f ~/other/g"]);
        let other = w.home.join("other/g");
        let named = uncovered(w, &["revert", &w.ids("both").0]);
        assert_eq!(named, [other.to_str().unwrap()]);
        w.sh("cd /; overlayctl unmount ~/other");
    });
}

#[test]
fn an_agents_skills_and_memory_go_back_and_its_transcripts_stay() {
    run(|w| {
        let own = "CLAUDE.md skills/a/SKILL.md projects/p/memory/MEMORY.md";
        let state = "history.jsonl projects/p/1.jsonl todos/1.json";
        let make = "mkdir -p ~/.claude; cd ~/.claude; mkdir -p skills/a projects/p/memory todos";
        w.start_home(&format!("{make}; echo old | tee {own} {state}"), "");
        let script =
            format!("rm draft.md; cd ~/.claude; echo new | tee {own} {state}; rm -r skills");
        let prompt = w.owner_turn("tidy", &[&script]);
        w.owner(&format!("overlayctl revert {prompt} --outside"));
        assert_eq!(
            w.owner(&format!("cd ~/.claude; cat {own}")),
            "old\n".repeat(3)
        );
        assert_eq!(
            w.owner(&format!("cd ~/.claude; cat {state}")),
            "new\n".repeat(3)
        );
    });
}
