//! `rewind`, `undo`, `redo`, `checkpoint`, `show` and `mount`, as a person uses them.

use std::time::SystemTime;

use crate::common::{REPO, Workspace, assert_same, eventually, now, run, run_as_both};
use serde_json::{Value, json};

fn mtime(ws: &Workspace, name: &str) -> SystemTime {
    ws.path(name).metadata().unwrap().modified().unwrap()
}

/// An ignored output, built from a source. Both are old.
const PROJECT: &str = r"
    git init -q; echo out > .gitignore; printf 'out: in\n\tcp in out\n' > Makefile
    echo one > in; make -s; touch -d 2001-01-01 Makefile in; touch -d 2002-01-01 out
";

#[test]
fn a_wrecked_checkout_comes_back_and_so_does_the_wreck() {
    run_as_both(|ws| {
        let (start, before) = ws.start(REPO, &[]);
        let status = ws.sh("git --no-optional-locks status --porcelain --ignored");
        ws.sh("sed -i s/1/x/ src/*.txt; git stash -q; git clean -qfdx; find . -mindepth 1 -delete; echo x > junk");
        let wreck = ws.tree();
        ws.ctl(&["rewind", &start])
            .says("Rewound")
            .says("overlayctl undo");
        assert_same(&ws.tree(), &before, "after the rewind");
        assert_eq!(
            ws.sh("git fsck --no-dangling; git status --porcelain --ignored"),
            status
        );
        ws.ctl(&["undo"]).says("Passed over");
        assert_same(&ws.tree(), &wreck, "after the undo");
        ws.unmount();
        ws.assert_rewinds(&start, &before);
    });
}

#[test]
fn inside_a_repository_only_that_one_goes_back() {
    run(|ws| {
        ws.start("for r in one two; do git init -q $r; mkdir $r/sub; echo old > $r/f; done; echo old > f", &[]);
        let contents = || ws.sh("cat one/f two/f f | xargs");
        ws.sh("echo new | tee one/f two/f f; rm -rf one/.git");
        ws.try_sh("cd one/sub; overlayctl rewind start")
            .exits(0)
            .says("Rewound the repository one to");
        assert_eq!(contents(), "old new new\n");
        assert!(ws.path("one/.git/HEAD").exists());
        ws.try_sh("cd two; overlayctl undo")
            .exits(0)
            .says("the repository two");
        assert_eq!(contents(), "old old new\n");
        ws.sh("cd one; overlayctl rewind start --all");
        assert_eq!(contents(), "old old old\n");
    });
}

#[test]
fn named_paths_go_back_and_nothing_else() {
    run(|ws| {
        ws.start(REPO, &[]);
        ws.sh("rm -r src/inner draft.md; echo new | tee src/a.txt src/added");
        ws.sh("cd src; overlayctl rewind start inner/i.txt ../draft.md added");
        assert_eq!(
            ws.sh("cat src/inner/i.txt draft.md src/a.txt; test ! -e src/added"),
            "inner\ndraft\nnew\n"
        );
        let before = ws.tree();
        ws.try_ctl(&["rewind", "start", "src/a.txt", "typo"])
            .exits(1)
            .says("typo did not exist")
            .says("hint:");
        ws.try_ctl(&["rewind", "start", ".."])
            .exits(1)
            .says("outside the workspace");
        assert_same(&ws.tree(), &before, "after refused rewinds");
    });
}

#[test]
fn a_dry_run_lists_what_the_rewind_then_does() {
    run(|ws| {
        ws.start("echo 1 | tee gone edited moved mode", &[]);
        ws.sh("rm gone; echo 2 > edited; mv moved there; chmod 600 mode; touch added");
        let (before, steps) = (ws.tree(), ws.steps());
        ws.ctl(&["rewind", "start", "--dry-run"])
            .says("remove     added")
            .says("move       there -> moved");
        let plan = ws.json(&["rewind", "start", "--dry-run"]);
        assert_same(&ws.tree(), &before, "after a dry run");
        assert_eq!((ws.steps(), &plan["step"]), (steps, &Value::Null));
        let actions: Vec<&Value> = plan["changes"]
            .as_array()
            .unwrap()
            .iter()
            .map(|change| &change["action"])
            .collect();
        assert_eq!(
            actions,
            ["remove", "modify", "create", "attributes", "move"]
        );
        let done = ws.json(&["rewind", "start"]);
        assert_eq!(
            (&done["changes"], &done["step"]),
            (&plan["changes"], &json!(ws.steps()[0]))
        );
        ws.ctl(&["rewind", "start"])
            .says("no path in the workspace changes");
    });
}

#[test]
fn the_plan_names_lost_commits_and_keep_git_keeps_them() {
    run(|ws| {
        let (start, _) = ws.start(REPO, &[]);
        ws.sh("echo work > src/c.txt; git commit -qam 'Precious work'");
        ws.ctl(&["rewind", &start, "--dry-run"])
            .says("1 commit out")
            .says("Precious work")
            .says("--keep-git");
        assert_eq!(
            ws.json(&["rewind", &start, "-n"])["lost_commits"][0]["id"],
            ws.sh("git rev-parse HEAD").trim()
        );
        assert_eq!(
            ws.json(&["rewind", &start, "--keep-git"])["lost_commits"],
            json!([])
        );
        assert_eq!(
            ws.sh("git log --format=%s; head -n1 src/c.txt"),
            "Precious work\nfirst\nc1\n"
        );
    });
}

#[test]
fn the_plan_names_a_lock_file_that_comes_back() {
    run(|ws| {
        ws.start(REPO, &[]);
        ws.sh("touch .git/index.lock Cargo.lock");
        let locked = now();
        ws.sh("rm .git/index.lock Cargo.lock");
        assert_eq!(
            ws.json(&["rewind", &locked, "-n"])["lock_files"],
            json!([".git/index.lock"])
        );
        ws.ctl(&["rewind", &locked])
            .says(".git/index.lock comes back");
    });
}

#[test]
fn the_plan_names_the_work_of_another_actor() {
    run(|ws| {
        ws.mount(&[]);
        ws.agent(&[], "touch theirs").exits(0);
        ws.sh("touch mine");
        ws.ctl(&["rewind", "start", "-n"])
            .says("bot (1 step), user (1 step)")
            .says("revert --actor");
        assert_eq!(
            ws.json(&["rewind", "start", "mine", "-n"])["actors"],
            json!(["user"])
        );
        assert!(
            !ws.ctl(&["rewind", "start", "mine", "-n"])
                .out
                .contains("the work of")
        );
    });
}

#[test]
fn a_complete_rewind_leaves_ignored_outputs_older_than_their_sources() {
    run_as_both(|ws| {
        ws.start(PROJECT, &[]);
        let built = mtime(ws, "out");
        ws.sh("echo two > in; echo >> Makefile; make -s");
        let rebuilt = mtime(ws, "out");
        ws.ctl(&["rewind", "start"]);
        assert_eq!(mtime(ws, "out"), built);
        assert!(mtime(ws, "in") > rebuilt);
        assert_eq!(ws.sh("make -s; cat out"), "one\n");
    });
}

#[test]
fn make_keeps_no_stale_output_however_a_change_is_taken_back() {
    for way in [
        "overlayctl rewind start in",
        "overlayctl rewind start",
        "overlayctl revert $edit",
        "overlayctl undo; overlayctl undo",
        "overlayctl rewind start; make -s; overlayctl undo",
        "overlayctl rewind $build",
    ] {
        run(move |ws| {
            ws.start(PROJECT, &[]);
            ws.sh("echo two > in");
            ws.sh("make -s");
            let steps = ws.steps();
            let ran = ws.try_sh(&format!(
                "build={} edit={}; {way}; make -s; cmp in out",
                steps[0], steps[1]
            ));
            assert_eq!(ran.code, 0, "after `{way}`: {ran:?}");
        });
    }
}

#[test]
fn fresh_times_keep_their_old_order_and_preserve_times_restores_them() {
    run(|ws| {
        ws.start(
            "touch -d 2003-01-01 a; touch -d 2001-01-01 b; touch -d 2002-01-01 c",
            &[],
        );
        let times = || ["b", "c", "a"].map(|name| mtime(ws, name));
        let old = times();
        ws.sh("rm a b; echo x > c");
        ws.ctl(&["rewind", "start"]);
        assert!(
            old[2] < times()[0] && times().is_sorted_by(|early, late| early < late),
            "{:?}",
            times()
        );
        ws.ctl(&["rewind", "start", "--preserve-times"]);
        assert_eq!(times(), old);
    });
}

#[test]
fn undo_walks_back_through_the_steps_and_redo_forward() {
    run_as_both(|ws| {
        let mut trees = vec![ws.start("echo 0 > f", &[]).1];
        for script in [
            "echo 1 > f",
            "mkdir d; mv f d/g",
            "rm -r d",
            "overlayctl rewind start",
        ] {
            ws.sh(script);
            trees.push(ws.tree());
        }
        for _ in 0..2 {
            for tree in trees.iter().rev().skip(1) {
                ws.ctl(&["undo"]);
                assert_same(&ws.tree(), tree, "after an undo");
            }
            ws.try_ctl(&["undo"]).exits(1).says("no step to undo");
            for tree in &trees[1..] {
                ws.ctl(&["redo"]);
                assert_same(&ws.tree(), tree, "after a redo");
            }
            ws.try_ctl(&["redo"]).exits(1).says("no undo to take back");
        }
        ws.ctl(&["undo"]);
        ws.sh("touch new");
        ws.try_ctl(&["redo"]).exits(1).says("has changed since");
    });
}

#[test]
fn undo_passes_over_git_status_and_caches_but_no_deletion_or_git_add() {
    run(|ws| {
        ws.start(REPO, &[]);
        let undo = || ws.json(&["undo"])["target"].as_str().unwrap().to_owned();
        ws.sh("rm draft.md; touch -d 2001-01-01 src/c.txt");
        ws.sh("git status");
        ws.sh("mkdir __pycache__; touch __pycache__/a.pyc");
        let (steps, undone) = (ws.steps(), ws.json(&["undo"]));
        assert_eq!(
            (&undone["target"], &undone["passed_over"]),
            (&json!(steps[2]), &json!(steps[..2]))
        );
        assert!(ws.path("draft.md").exists() && ws.path("__pycache__/a.pyc").exists());
        ws.sh("git status");
        ws.ctl(&["redo"]);
        assert!(!ws.path("draft.md").exists());

        for script in [
            "rm -r __pycache__",
            "git add src/b.txt",
            "git reset -q src/a.txt",
        ] {
            ws.sh(script);
            assert_eq!(ws.steps()[0].clone(), undo(), "{script}");
        }
        assert_eq!(
            ws.sh("git diff --cached --name-only; ls __pycache__"),
            "src/a.txt\na.pyc\n"
        );
    });
}

#[test]
fn checkpoints_name_instants_and_show_prints_them() {
    run(|ws| {
        ws.start(
            r"printf 'a\xff' > binary; ln -s target link; mkdir d; echo 0 > f",
            &[],
        );
        ws.ctl(&["checkpoint", "before lunch"])
            .says("overlayctl rewind 'before lunch'");
        ws.sh("echo 1 > f; rm binary link");
        let numbered = ws.json(&["checkpoint"]);
        ws.sh("echo 2 > f");
        for when in [&numbered["name"], &numbered["time"], &json!(ws.steps()[0])] {
            assert_eq!(
                ws.ctl(&["show", when.as_str().unwrap(), "f"]).out,
                "1\n",
                "{when}"
            );
        }
        assert_eq!(ws.json(&["show", "before lunch", "binary"])["hex"], "61ff");
        assert_eq!(ws.ctl(&["show", "start", "link"]).out, "target");
        ws.try_ctl(&["show", "start", "d"])
            .exits(1)
            .says("not a file");
        ws.try_ctl(&["show", "now", "binary"])
            .exits(1)
            .says("did not exist");
        ws.ctl(&["log"]).says("checkpoint before lunch");
        for name in ["10m", "s1", "start", "14:03", ""] {
            let refused = ws.try_ctl(&["checkpoint", name]).says("hint:");
            assert_ne!(refused.code, 0, "{name}");
        }
        ws.ctl(&["rewind", "before lunch"]);
        assert_eq!(ws.read("f"), "0\n");
        let name = numbered["name"].as_str().unwrap();
        ws.ctl(&["checkpoint", name]).says(&format!(
            "has moved here from {}",
            numbered["time"].as_str().unwrap()
        ));
        assert_eq!(ws.ctl(&["show", name, "f"]).out, "0\n");
    });
}

#[test]
fn the_output_of_date_names_an_instant() {
    run(|ws| {
        ws.start("echo old > f", &[]);
        let spellings =
            ws.sh("date; date -u; date -R; date -Ins; date +%s; date +%T; date '+%F %T'; sleep 1");
        ws.sh("echo new > f");
        spellings
            .lines()
            .for_each(|when| assert_eq!(ws.ctl(&["show", when, "f"]).out, "old\n", "{when}"));
    });
}

#[test]
fn a_bad_time_gets_its_cause_and_the_next_step_and_changes_nothing() {
    run(|ws| {
        ws.mount(&[]);
        ws.sh("touch f");
        for (when, code, cause) in [
            ("2001-01-01 10:00", 1, "before history"),
            ("3 days ago", 1, "before history"),
            ("2200-01-01 10:00", 1, "in the future"),
            ("s99", 1, "no step s99"),
            ("teatime", 2, "neither a time nor a checkpoint"),
            ("25:61", 2, "no such date or time"),
            ("10", 2, "ambiguous"),
            ("yesterday", 2, "whole day"),
            ("", 2, "a time has"),
        ] {
            ws.try_ctl(&["rewind", when])
                .exits(code)
                .says(cause)
                .says("hint: ");
            let document: Value =
                serde_json::from_str(&ws.try_ctl(&["--json", "rewind", when]).out).unwrap();
            assert!(
                document["error"].as_str().unwrap().contains(cause),
                "{document}"
            );
        }
        assert!(ws.path("f").exists() && ws.steps().len() == 1);
    });
}

#[test]
fn a_bad_mount_gets_its_cause_and_the_next_step_and_changes_nothing() {
    run_as_both(|ws| {
        ws.sh("mkdir sub; touch file");
        let before = ws.tree();
        let refused =
            |args: &[&str], cause| _ = ws.try_ctl(args).exits(1).says(cause).says("hint: ");
        refused(&["rewind", "start"], "not in a workspace");
        refused(&["mount", "absent"], "there is no directory");
        refused(&["mount", "file"], "not a directory");
        refused(&["mount", "--store", "sub/store"], "inside one another");
        assert!(!ws.is_mounted());
        ws.mount(&[]);
        refused(&["mount"], "already mounted");
        refused(&["mount", "sub"], "already covered");
        assert_same(&ws.tree(), &before, "after refused mounts");
    });
}

#[test]
fn a_machine_without_fuse_is_told_how_to_get_it() {
    run(|ws| {
        let ran =
            ws.try_sh("unshare --mount sh -c 'mount -t tmpfs none /dev; mknod /dev/null c 1 3; overlayctl mount .'");
        ran.exits(1)
            .says("FUSE is not available")
            .says("modprobe fuse");
        ws.try_ctl(&["status"]).exits(1).says("not in a workspace");
    });
}

#[test]
fn a_shell_that_mounts_its_own_directory_is_told_that_it_is_not_protected() {
    run_as_both(|ws| {
        let script = r#"
            overlayctl mount . > ~/said 2>&1; touch ~/mounted; until [ -e ~/go ]; do (cd /; exec sleep 0.05); done
            cd "$PWD"; echo 1 > f; touch ~/cured; read -r"#;
        let mut shell = ws
            .command("bash")
            .args(["-c", script])
            .stdin(std::process::Stdio::piped())
            .spawn()
            .unwrap();
        eventually("it mounts", || ws.home.join("mounted").exists());
        ws.try_sh("cat ~/said")
            .says("THIS SHELL IS NOT PROTECTED")
            .says(r#"cd "$PWD""#);
        let listed = || {
            ws.json(&["status"])["bypassing"]
                .as_array()
                .unwrap()
                .iter()
                .any(|it| it["pid"] == shell.id())
        };
        assert!(listed());
        ws.try_ctl(&["status"])
            .says(&format!("pid {} bash", shell.id()));
        ws.sh("touch ~/go");
        eventually("it enters the mount", || ws.home.join("cured").exists());
        assert!(!listed());
        assert_eq!(ws.json(&["log"])[0]["paths"], json!(["f"]));
        shell.wait().unwrap();
    });
}

#[test]
fn a_hard_link_is_joined_to_its_twin_in_a_directory_that_is_shut() {
    run_as_both(|w| {
        let (before, _) = w.start(
            "mkdir shut; echo text > shut/a; ln shut/a b; chmod 0 shut",
            &[],
        );
        w.sh("rm b");
        w.ctl(&["rewind", &before]);
        assert_eq!(
            w.sh("stat -c '%h' b; stat -c %a shut; chmod 700 shut"),
            "2\n0\n"
        );
    });
}
