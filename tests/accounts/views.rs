//! All views of one change agree, and what they say is true.

use serde_json::{Value, json};

use crate::common::agent::each;
use crate::common::{NOBODY, REPO, Workspace, run, run_as_user};
use crate::web::Ui;

/// The blocks that the page draws, in the lanes of agents.
fn blocks(w: &Workspace) -> Vec<Value> {
    let all = Ui::of(w).timeline("width=1000000000");
    let lanes = all["workspaces"][0]["timeline"]["lanes"]
        .as_array()
        .unwrap();
    let agents = lanes.iter().filter(|lane| lane["session"].is_string());
    agents
        .flat_map(|lane| lane["blocks"].as_array().unwrap().clone())
        .collect()
}

#[test]
fn a_large_deletion_has_one_count_everywhere() {
    run_as_user(|w| {
        w.start(
            "git init -q; mkdir a b; seq 2600 | split -a4 -l1 - a/; seq 2600 | split -a4 -l1 - b/",
            &[],
        );
        let told = "5,202 paths, 5,202 deleted";
        w.agent(&[], "rm -r a b")
            .says("changed 5,202 paths")
            .says("D a/ (2,601 paths, 2,601 deleted)");
        for view in [
            &["log"][..],
            &["log", "--sessions"],
            &["diff", "a1", "--stat"],
        ] {
            w.ctl(view).says(told);
        }
        let counts = json!({ "added": 0, "modified": 0, "deleted": 5202 });
        assert_eq!(w.json(&["log"])[0]["counts"], counts);
        assert_eq!(w.json(&["diff", "a1", "--name-status"])["counts"], counts);
        w.ctl(&["revert", "a1", "--dry-run"]).says("5,202 created");
        assert_eq!(blocks(w)[0]["deleted"], 5202);
        let ui = Ui::of(w);
        assert!(ui.get("").contains("deleted 5,202 paths"));
        assert!(ui.get("work?id=a1").contains("5,202 paths changed"));
    });
}

#[test]
fn a_lane_shows_the_net_change_of_a_prompt_and_a_deleted_git_counts() {
    run_as_user(|w| {
        let fill = "mkdir gen; seq 60 | split -l1 - gen/";
        w.start(&format!("{REPO} {fill}"), &[]);
        let in_git: u64 = w.sh("find .git | wc -l").trim().parse().unwrap();
        w.turn("one", "regenerate", &["rm -r gen", fill]);
        w.turn("one", "start over", &["rm -rf .git"]);
        let effects: Vec<_> = (blocks(w).iter())
            .map(|it| {
                json!([
                    it["label"],
                    it["paths"],
                    it["deleted"],
                    it["is_large_deletion"]
                ])
            })
            .collect();
        assert_eq!(
            effects,
            [
                json!(["regenerate", 0, 0, false]),
                json!(["start over", in_git, in_git, true])
            ]
        );
        w.ctl(&["log", "--prompts"])
            .says(&format!("D .git/ ({in_git} paths, {in_git} deleted)"));
    });
}

#[test]
fn what_is_gone_comes_first() {
    run_as_user(|w| {
        w.start(REPO, &[]);
        w.turn("one", "tidy", &["touch a{1..9}", "rm src/d.txt .env"]);
        let listed = w
            .ctl(&["log", "--prompts"])
            .says("11 paths, 2 deleted in all")
            .out;
        let first: Vec<_> = listed.lines().skip(1).take(3).map(str::trim).collect();
        assert_eq!(first, ["D .env", "D src/d.txt", "A a1"]);
    });
}

#[test]
fn a_moved_folder_turns_no_change_into_a_deletion() {
    run_as_user(|w| {
        w.start("echo 0 > edited; echo 0 > renamed; echo 0 > deleted", &[]);
        w.sh("echo 1 >> edited; mv renamed new; rm deleted");
        w.unmount();
        let log = w.sh("mv \"$PWD\" ~/moved; dir=$PWD; cd ~; overlayctl --json -C \"$dir\" log");
        let changes = &serde_json::from_str::<Value>(&log).unwrap()[0]["changes"];
        assert_eq!(
            each(changes, "path"),
            ["deleted", "edited", "new", "renamed"]
        );
        assert_eq!(
            each(changes, "change"),
            ["deleted", "unknown", "unknown", "unknown"]
        );
    });
}

#[test]
fn a_new_directory_that_lost_a_file_unseen_is_not_told_as_empty() {
    run_as_user(|w| {
        w.configure("baseline = false");
        w.start("", &[]);
        w.sh("mkdir notes; echo mine > notes/draft");
        w.unmount();
        w.sh("sleep 0.1; rm notes/draft");
        w.mount(&[]);
        w.ctl(&["log"]).says("? notes");
    });
}

#[test]
fn a_link_leads_to_its_file_unless_it_has_changed_itself() {
    run_as_user(|w| {
        let setup =
            "mkdir dot; echo alias > dot/rc; echo other > other; ln -s dot/rc .rc; ln -s dot conf";
        let (start, _) = w.start(setup, &[]);
        w.agent_step(": > .rc");
        for name in [".rc", "conf/rc"] {
            assert_eq!(each(&w.json(&["log", name]), "actor"), ["bot"], "{name}");
        }
        w.ctl(&["restore", "--from", &start, ".rc"]);
        assert_eq!(w.sh("test -L .rc; cat .rc"), "alias\n");
        w.sh("rm dot/rc; overlayctl restore .rc; echo more >> .rc");
        w.ctl(&["revert", &w.steps()[0], "--", ".rc"]);
        assert_eq!(w.sh("test -L .rc; cat .rc"), "alias\n");

        w.sh("ln -sf other .rc; echo mine >> other");
        w.ctl(&["restore", "--from", &start, ".rc"]);
        assert_eq!(w.sh("readlink .rc; cat other"), "dot/rc\nother\nmine\n");
    });
}

#[test]
fn undo_takes_back_a_rewind_that_brought_a_worktree_back() {
    run_as_user(|w| {
        let (start, _) = w.start(&format!("{REPO} git worktree add -q wt"), &[]);
        w.sh("git worktree remove --force wt");
        for rewind in ["overlayctl", "dir=$PWD; cd ~; overlayctl -C \"$dir\""] {
            w.try_sh(&format!("{rewind} rewind {start}"))
                .says("To take it back: overlayctl undo");
            assert!(w.path("wt").exists());
            w.ctl(&["undo"]);
            assert!(!w.path("wt").exists());
        }
    });
}

#[test]
fn a_commit_that_another_branch_has_is_not_lost() {
    run_as_user(|w| {
        let (start, _) = w.start(&format!("{REPO} git worktree add -q wt"), &[]);
        w.sh("git -C wt commit -q --allow-empty -m merged; git branch kept wt; git -C wt commit -q --allow-empty -m own");
        let plan = w.sh(&format!(
            "cd wt; overlayctl --json rewind {start} --dry-run"
        ));
        let plan: Value = serde_json::from_str(&plan).unwrap();
        assert_eq!(each(&plan["lost_commits"], "subject"), ["own"]);
    });
}

#[test]
fn a_revert_that_changes_no_path_does_not_say_that_files_go_back() {
    run_as_user(|w| {
        w.start(REPO, &[]);
        w.turn("one", "commit", &["git commit -qm second"]);
        w.sh("git commit -qam third");
        let said = w
            .ctl(&["revert", &w.ids("commit").0])
            .says("no path in the workspace changes");
        assert!(!said.says("git revert").out.contains("go back"));
    });
}

#[test]
fn a_file_that_comes_back_with_another_group_is_a_change() {
    run(|w| {
        w.sh(&format!(
            "echo mine > f; chown -R {NOBODY}:{NOBODY} ~; chgrp 4242 f"
        ));
        w.owner("cd ~; overlayctl mount \"$W\"");
        let done = w
            .as_owner("rm f; overlayctl restore f")
            .exits(3)
            .says("1 created")
            .says("group");
        assert_eq!(w.owner("cat f"), "mine\n", "{}", done.out);
    });
}

#[test]
fn only_real_paths_are_said_to_be_saved_outside() {
    run_as_user(|w| {
        w.start("echo word > f; echo word > ~/notes", &[]);
        w.turn("one", "tidy", &["sed -i /word/d f ~/notes", "gzip ~/notes"]);
        let home = w.home.display();
        let saved = json!([format!("{home}/notes"), format!("{home}/notes.gz")]);
        assert_eq!(w.json(&["log", "--prompts"])[0]["outside"], saved);
    });
}

#[test]
fn the_probe_of_init_is_no_step() {
    run_as_user(|w| {
        w.start("echo old > f", &[]);
        w.agent_step("echo new > f");
        w.sh("overlayctl init --yes");
        assert_eq!(each(&w.json(&["log"]), "actor"), ["bot"]);
        assert_eq!(w.json(&["log", "--deleted"]), json!([]));
        w.ctl(&["undo"]);
        assert_eq!(w.sh("ls -A; cat f"), "f\nold\n");
    });
}

#[test]
fn a_short_name_gets_no_senseless_suggestion() {
    run_as_user(|w| {
        w.start("touch a b", &[]);
        w.sh("rm a");
        w.try_ctl(&["restore", "t"]).says("lists the deleted files");
    });
}
