//! What changes without passing the mount is found, shown, and restored on request.

use std::io::Write;
use std::process::Stdio;

use super::{ODDITIES, random_command};
use crate::common::agent::each;
use crate::common::{self, REPO, assert_same, now, run_as_both, run_as_user};

const WRECK: &str = "rm -rf .git .env src/inner link big-too; echo x > draft.md; dd if=/dev/zero of=big bs=4k count=1 seek=9 conv=notrunc status=none
    mkdir -p new/deep; echo y > new/deep/born; ln new/deep/born born-too; mv src/c.txt moved.txt; sed -i s/d/D/ src/d.txt
    rm empty; mkdir empty; mv cache stash; chmod 700 src; setfattr -x user.note src; ln sparse sparse-too";

#[test]
fn damage_while_unmounted_is_a_step_of_its_own_that_only_unseen_takes_back() {
    run_as_both(|w| {
        let (start, before) = w.start(&format!("{REPO}{ODDITIES}"), &[]);
        w.unmount();
        w.sh(WRECK);
        w.mount(&[]);
        let (latest, wreck) = (now(), w.tree());
        w.await_baseline();

        let (log, status) = (w.json(&["log"]), w.json(&["status"]));
        assert_eq!(
            (each(&log, "actor"), each(&log, "kind")),
            (vec!["unknown"], vec!["unseen"])
        );
        assert_eq!(log[0]["time"], status["gaps"][0]["from"]);
        let step = log[0]["id"].as_str().unwrap();
        w.ctl(&["diff", step]).says("-draft\n+x");
        assert_eq!(w.ctl(&["show", &start, ".env"]).out, "TOKEN=1\n");
        assert!(each(&w.json(&["log", "--deleted"]), "path").contains(&"src/inner/i.txt"));

        w.try_ctl(&["undo"]).exits(1);
        w.try_ctl(&["rewind", step]).exits(3).says("--unseen");
        assert_eq!(w.read("draft.md") + &w.read("new/deep/born"), "x\ny\n");
        w.ctl(&["rewind", &start, "--unseen"]);
        assert_same(&w.tree(), &before, "after rewind --unseen");
        w.assert_rewinds(&latest, &wreck);
        w.ctl(&["undo"]);
        assert_same(&w.tree(), &before, "after the undo");
        w.ctl(&["gc"]);
        w.ctl(&["verify"]);
    });
}

#[test]
fn undo_leaves_what_was_changed_after_its_step_while_unmounted() {
    run_as_user(|w| {
        w.start("seq 3 | tee edited deleted > plain", &[]);
        w.sh("sh -c 'sed -i s/2/step/ edited plain; rm deleted; mkdir d; echo step > d/new; :'");
        w.unmount();
        w.sh("sleep 0.02; echo mine | tee -a edited deleted d/new");
        w.mount(&[]);
        let report = w.try_ctl(&["undo"]).exits(3);
        report.says("edited: ").says("deleted: ").says("d/new: ");
        let all = w.sh("cat edited deleted d/new plain | xargs");
        assert_eq!(all, "1 step 3 mine mine step mine 1 2 3\n");
    });
}

#[test]
fn restore_and_revert_reach_it_with_nothing_mounted() {
    run_as_user(|w| {
        w.start(REPO, &[]);
        w.sh("echo mine >> src/a.txt");
        w.unmount();
        w.sh("rm -r .env src/inner; sed -i 1d src/a.txt");
        w.ctl(&["restore", "--yes", ".env", "src/inner"]);
        assert_eq!(
            w.read(".env") + &w.read("src/inner/i.txt"),
            "TOKEN=1\ninner\n"
        );
        let step = w.json(&["log", "--actor", "unknown"])[0]["id"].clone();
        w.ctl(&["revert", step.as_str().unwrap(), "--", "src/a.txt"]);
        assert_eq!(w.sh("sed -n '1p;$p' src/a.txt"), "a1\nmine\n");
        w.mount(&[]);
        w.await_baseline();
        assert_eq!(
            each(&w.json(&["log"]), "kind"),
            ["revert", "rewind", "unseen", "command"]
        );
    });
}

#[test]
fn changes_from_beneath_are_found_while_captured_ones_go_on() {
    run_as_user(|w| {
        w.sh(&format!("{REPO}{ODDITIES}"));
        let mut beneath = w
            .command("bash")
            .args(["-ec", &format!("read; {WRECK}")])
            .stdin(Stdio::piped())
            .spawn()
            .unwrap();
        w.mount(&[]);
        w.await_baseline();
        w.sh("echo first >> src/b.txt");
        let (start, before) = (now(), w.tree());
        beneath.stdin.take().unwrap().write_all(b"\n").unwrap();
        assert!(beneath.wait().unwrap().success());
        common::eventually("it shows through", || {
            w.path("sparse-too").exists() && !w.path(".env").exists()
        });
        w.sh("echo second >> src/b.txt; echo more >> draft.md; rm moved.txt");
        w.ctl(&["rewind", &start, "--unseen"]);
        assert_same(&w.tree(), &before, "after rewind --unseen");
    });
}

#[test]
fn a_loss_in_an_unwatched_directory_outlives_a_rename_above_it() {
    run_as_user(|w| {
        w.sh("mkdir -p top/a/b; echo only > top/a/b/file");
        let mut beneath = w
            .command("bash")
            .args(["-ec", "read; rm top/a/b/file; read"])
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        w.mount(&[]);
        w.await_baseline();
        let (start, mut input) = (now(), beneath.stdin.take().unwrap());
        input.write_all(b"\n").unwrap();
        let bare = format!("/proc/{}/cwd/top/a/b/file", beneath.id());
        common::eventually("it is gone", || !std::path::Path::new(&bare).exists());
        w.sh("mv top moved");
        w.await_baseline();
        drop(input);
        beneath.wait().unwrap();
        w.ctl(&["rewind", &start, "--unseen"]);
        assert_eq!(w.read("top/a/b/file"), "only\n");
    });
}

#[test]
fn what_the_baseline_never_had_is_listed_and_not_passed_over() {
    run_as_user(|w| {
        let (start, _) = w.start("mkdir -p node_modules/x; echo 1 > node_modules/x/i.js; head -c 9M /dev/urandom > huge; echo kept > small", &["--quota", "8M"]);
        w.unmount();
        w.sh("rm -r node_modules huge small");
        w.mount(&["--quota", "8M"]);
        let report: serde_json::Value = serde_json::from_str(
            &w.try_ctl(&["--json", "rewind", &start, "--unseen"])
                .exits(3)
                .out,
        )
        .unwrap();
        assert_eq!(
            each(&report["unrestored"], "path"),
            ["huge", "node_modules"]
        );
        assert_eq!(w.read("small"), "kept\n");
    });
}

#[test]
fn a_time_inside_a_gap_has_the_version_of_that_time() {
    run_as_user(|w| {
        w.start("echo one > f; echo one > g", &[]);
        w.unmount();
        w.sh("echo two > f; sleep 0.05");
        let between = now();
        w.sh("sleep 0.05; echo two > g");
        w.mount(&[]);
        w.await_baseline();
        assert_eq!(
            ["f", "g"].map(|file| w.ctl(&["show", &between, file]).out),
            ["two\n", "one\n"]
        );
    });
}

#[test]
fn a_large_file_that_the_baseline_was_behind_on_is_not_lost() {
    run_as_user(|w| {
        let (start, before) = w.start("head -c 4M /dev/urandom > db", &[]);
        w.await_baseline();
        w.sh("echo row | dd of=db bs=1 seek=100000 conv=notrunc");
        w.kill_daemon();
        w.ctl(&["unmount"]);
        w.sh("rm db");
        w.mount(&[]);
        w.ctl(&["rewind", &start, "--unseen"]);
        assert_same(&w.tree(), &before, "after rewind --unseen");
    });
}

#[test]
fn a_mode_that_changed_again_in_a_gap_comes_back_or_is_named() {
    run_as_user(|w| {
        w.start("mkdir dir", &[]);
        w.await_baseline();
        w.sh("chmod 700 dir");
        let (between, wanted) = (now(), w.tree());
        w.kill_daemon();
        w.ctl(&["unmount"]);
        w.sh("sleep 0.02; chmod 777 dir");
        w.mount(&[]);
        let ran = w.try_ctl(&["rewind", &between, "--unseen"]);
        if ran.code == 0 {
            assert_same(&w.tree(), &wanted, "after rewind --unseen");
        } else {
            ran.exits(3).says("dir");
        }
    });
}

#[test]
fn a_directory_that_took_the_place_of_another_in_a_gap_is_told_from_it() {
    run_as_user(|w| {
        let (start, before) = w.start(
            "mkdir -m 700 early; sleep 0.02; mkdir -m 750 one two remade; sleep 0.02; mkdir -m 711 late",
            &[],
        );
        w.sh("chmod 755 remade");
        w.unmount();
        w.sh("mv -T early one; mv -T late two; mkdir new; echo x > new/f; mv -T new remade");
        w.mount(&[]);
        w.sh("echo x > remade/later");
        w.ctl(&["rewind", &start, "--unseen"]);
        assert_same(&w.tree(), &before, "after rewind --unseen");
    });
}

/// Random changes, through the mount and past it, with a kill or an unmount between the two.
#[test]
fn every_instant_comes_back_across_random_gaps() {
    let first = common::scale("REWINDFS_FIRST_SEED", 0);
    for seed in first..first + common::scale("REWINDFS_SEEDS", 1) {
        run_as_user(move |w| {
            let (mut random, mut instants) = (
                fastrand::Rng::with_seed(seed),
                vec![w.start("mkdir a b; echo 1 > a/a", &[])],
            );
            let mut script = |count| {
                let lines = (0..count).map(|_| random_command(&mut random) + "\n");
                format!("RANDOM={seed}\n{}", lines.collect::<String>())
            };
            for round in 0..4 {
                w.sh(&script(25));
                instants.push((now(), w.tree()));
                if round % 2 == 0 {
                    w.await_baseline();
                    w.kill_daemon();
                }
                w.unmount();
                w.sh(&format!("sleep 0.02; {}", script(20)));
                w.mount(&[]);
                instants.push((now(), w.tree()));
            }
            for (number, (when, wanted)) in instants
                .iter()
                .enumerate()
                .rev()
                .chain(instants.iter().enumerate())
            {
                let ran = w.try_ctl(&["rewind", when, "--unseen"]);
                let told = format!("seed {seed}, instant {number}: {ran:?}");
                assert_eq!(ran.code, 0, "{told}");
                assert_same(&w.tree(), wanted, &told);
            }
            w.ctl(&["verify"]);
        });
    }
}
