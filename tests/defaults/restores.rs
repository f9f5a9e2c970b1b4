//! A restore reaches no further than its plan, and misleads no build.

use crate::common::{REPO, Workspace, now, run, run_as_user};
use crate::fault_injection::Shim;

/// Runs each line as a step. A file time has a grain of some milliseconds.
fn play(w: &Workspace, steps: &str) {
    for step in steps.lines() {
        w.sh(&format!("sleep 0.02; {step}"));
    }
}

#[test]
fn no_restore_reaches_another_repository_or_the_outside_through_a_hard_link() {
    run_as_user(|w| {
        let cases = [
            ("rm n", "restore n"),
            ("rm n", "revert $step"),
            ("rm n", "rewind $before"),
            ("echo x >> n", "rewind $before n"),
            ("echo x >> n", "rewind $before"),
            ("chmod 600 n", "undo"),
            ("sed -n w\\ n /dev/null", "undo"),
            ("mv n m; echo x >> m", "undo"),
        ];
        let all = (0..cases.len()).map(|n| n.to_string()).collect::<Vec<_>>();
        w.start(
            &format!(
                "git init -q other; for n in {}; do git init -q $n; echo old > $n/n; ln $n/n other/$n; done
                 echo old > far; ln far ../far",
                all.join(" ")
            ),
            &[],
        );
        for (n, (change, restore)) in cases.into_iter().enumerate() {
            let before = now();
            w.sh(&format!("cd {n}; {change}"));
            let step = &w.steps()[0];
            if change == "rm n" {
                w.sh(&format!("echo a day of work >> other/{n}"));
            }
            let look = format!("cat other/{n}; stat -c '%a %y' other/{n}");
            let other = w.sh(&look);
            w.sh(&format!(
                "cd {n}; before={before} step={step}; overlayctl {restore}"
            ));
            assert_eq!(w.sh(&look), other, "after {change} and {restore}");
            assert_eq!(w.sh(&format!("cat {n}/n; stat -c %a {n}/n")), "old\n644\n");
        }
        let before = now();
        w.sh("echo new > far");
        w.ctl(&["rewind", &before]);
        assert_eq!(w.sh("cat far ../far"), "old\nnew\n");
    });
}

#[test]
fn the_names_that_a_restore_covers_stay_linked_and_an_excluded_one_stays_as_it_is() {
    run_as_user(|w| {
        w.start(
            "mkdir -p d/deep; echo old > d/a; ln d/a d/deep/b; ln d/a c",
            &[],
        );
        let all = "cat d/a d/deep/b c | xargs; stat -c %h d/a d/deep/b c | xargs";
        for restore in ["undo", "rewind start", "revert $step"] {
            w.sh("echo new > d/a");
            w.sh(&format!("step={}; overlayctl {restore}", w.steps()[0]));
            assert_eq!(w.sh(all), "old old old\n3 3 3\n", "after {restore}");
        }
        w.sh("echo new > d/a");
        w.ctl(&["rewind", "-n", "start", ":!c"]).says("d/deep/b");
        w.ctl(&["rewind", "start", ":!c"]);
        assert_eq!(w.sh(all), "old old new\n2 2 1\n");
        w.ctl(&["rewind", "start"]);
        assert_eq!(w.sh(all), "old old old\n3 3 3\n");
    });
}

#[test]
fn a_revert_takes_its_line_out_of_a_link_that_was_saved_over() {
    run_as_user(|w| {
        w.start("seq 5 > a; ln a b", &[]);
        w.sh("echo 6 >> a");
        let step = w.steps().remove(0);
        w.sh("sed -i s/3/kept/ b");
        w.ctl(&["revert", &step]);
        assert_eq!(w.sh("cat a b | xargs"), "1 2 3 4 5 1 2 kept 4 5\n");
    });
}

#[test]
fn no_restore_writes_into_a_file_system_that_lies_over_the_mount() {
    run(|w| {
        w.start("mkdir d quiet; echo 1 | tee d/f > g", &[]);
        w.sh("echo 2 | tee d/f > g; mkdir new");
        w.sh("for dir in d new quiet; do mount -t tmpfs t $dir; echo precious > $dir/f; done");
        // No step touched `quiet`, but it now has a file that was not there at the start.
        for (words, covers_quiet) in [("rewind start", true), ("rewind start d/f", false)] {
            let ran = w.try_sh(&format!("overlayctl {words}")).exits(3);
            let ran = ran.says("another file system is mounted there");
            assert_eq!(ran.out.contains("quiet"), covers_quiet, "{ran:?}");
        }
        assert_eq!(w.sh("cat d/f new/f g | xargs"), "precious precious 1\n");
    });
}

#[test]
fn a_clock_that_was_behind_puts_no_earlier_deletion_in_doubt() {
    run_as_user(|w| {
        let shim = Shim::load(w);
        w.start("echo thesis > old", &[]);
        w.sh("rm old");
        for seconds_behind in [2000 * 86_400, 0] {
            w.unmount();
            shim.set_clock_back(seconds_behind);
            w.mount(&[]);
        }
        w.ctl(&["restore", "old"]);
        assert_eq!(w.read("old"), "thesis\n");
    });
}

/// `app` is built from `gen` and `.env`, and `gen` from `main`.
const RULES: &str = r"app: gen .env\n\tcat gen .env > app\ngen: main\n\tcp main gen\n";

/// Each is some steps, of which the last is a restore. `$start` is the instant before them.
const RESTORES: &[&str] = &[
    "rm app\necho v2 > main\noverlayctl restore app",
    "echo v2 > main\nrm app\noverlayctl undo",
    "rm gen app\necho v2 > main\noverlayctl restore gen app",
    "echo v2 > main\nbuild\noverlayctl rewind $start app gen",
    "echo v2 > main\nbuild\noverlayctl rewind $start main",
    "echo v2 > main\nbuild\noverlayctl rewind $start main app",
    "echo v2 > main\nbuild\noverlayctl undo",
    "echo B > .env\necho v2 > main\nbuild\noverlayctl rewind $start .env",
    "echo B > .env\nbuild\noverlayctl rewind $start .env\nbuild\noverlayctl undo\noverlayctl undo",
    "echo v2 > main\nbuild\nrm app gen main\noverlayctl rewind $start app gen\noverlayctl restore main",
    "echo v2 > main\necho v3 > main; overlayctl checkpoint v$n\necho v4 > main\nbuild\noverlayctl rewind v$n main",
    "echo edited > gen\nbuild\noverlayctl rewind $start gen",
    "echo v2 > main\nbuild\noverlayctl rewind $start\nbuild\noverlayctl undo",
    "echo v2 > main; overlayctl checkpoint stale$n\nbuild\noverlayctl rewind stale$n .",
];

/// Plays every restore in a project of its own. `setup` writes the script `build`.
fn assert_builds_are_right(w: &Workspace, setup: &str) {
    let projects = format!(
        "for n in $(seq 0 {}); do mkdir $n; (cd $n; echo v1 > main; echo A > .env; {setup}; sleep 0.02; sh build.sh); done",
        RESTORES.len() - 1
    );
    w.start(&projects, &[]);
    let mut stale = Vec::new();
    for (n, steps) in RESTORES.iter().enumerate() {
        let prefix = format!("cd {n}; n={n} start={}; build() {{ sh build.sh; }};", now());
        let steps: Vec<_> = steps
            .lines()
            .map(|step| format!("{prefix} {step}"))
            .collect();
        play(w, &steps.join("\n"));
        let check = format!("cd {n}; sh build.sh; cat main .env | cmp - app");
        stale.extend((w.try_sh(&check).code != 0).then_some(RESTORES[n]));
    }
    assert!(stale.is_empty(), "a stale output was kept after {stale:#?}");
}

#[test]
fn make_is_right_after_any_restore_without_git() {
    run(|w| {
        let setup = format!("printf '{RULES}' > Makefile; echo make -s > build.sh");
        assert_builds_are_right(w, &setup);
    });
}

#[test]
fn a_build_script_is_right_after_any_restore_of_ignored_inputs_and_outputs() {
    run(|w| {
        let setup = format!(
            "git init -q; printf '{RULES}' > rules; echo make -sf rules > build.sh
             printf 'app\\ngen\\n.env\\n' > .gitignore; git add -A"
        );
        assert_builds_are_right(w, &setup);
    });
}

#[test]
fn a_build_script_is_right_after_any_restore_with_nothing_to_tell_outputs_by() {
    run(|w| {
        let setup = format!("printf '{RULES}' > rules; echo make -sf rules > build.sh");
        assert_builds_are_right(w, &setup);
    });
}

#[test]
fn an_output_beyond_the_mount_is_rebuilt_after_an_ignored_input_is_restored() {
    run(|w| {
        w.start(
            r"git init -q; printf '.env\nsecrets\n' > .gitignore; echo A | tee .env secrets > main.c; git add -A
              printf '../app: .env secrets main.c\n\tcat $^ > $@\n' > Makefile; make -s",
            &[],
        );
        for restore in ["rewind start", "rewind start .env", "rewind start secrets"] {
            play(
                w,
                &format!("echo B | tee .env secrets > main.c\nmake -s\noverlayctl {restore}"),
            );
            w.sh("make -s; cat .env secrets main.c | cmp - ../app");
        }
    });
}

#[test]
fn a_directory_that_is_a_target_and_a_program_of_a_built_in_rule_stay_stale() {
    run(|w| {
        w.start(
            r"git init -q; echo v1 > package.json; echo 'int main() { return 1; }' > app.c
              printf 'check: app node_modules\nnode_modules: package.json\n\tmkdir -p $@; cp $< $@; touch $@\n' > Makefile
              make -s; git add -A",
            &[],
        );
        play(
            w,
            "rm -r app node_modules\nsed -i s/1/0/ app.c package.json",
        );
        play(w, "overlayctl restore app node_modules");
        assert_eq!(
            w.sh("make -s; ./app; cat node_modules/package.json"),
            "v0\n"
        );
    });
}

#[test]
fn a_committed_output_stays_stale_however_its_rule_is_written() {
    run(|w| {
        let makefiles = [
            r"echo include rules.mk > Makefile; printf 'gen.h: spec\n\tcp $< $@\n' > rules.mk",
            r"printf '$(shell echo gen).h: spec\n\tcp $< $@\n' > Makefile",
        ];
        let setup = makefiles.iter().enumerate().map(|(n, makefile)| {
            format!("git init -q {n}; (cd {n}; {makefile}; echo v1 > spec; make -s; git add -A);")
        });
        w.start(&setup.collect::<String>(), &[]);
        for n in 0..makefiles.len() {
            play(
                w,
                &format!("rm {n}/gen.h\necho v2 > {n}/spec\ncd {n}; overlayctl restore gen.h"),
            );
            assert_eq!(w.sh(&format!("cd {n}; make -s; cat gen.h")), "v2\n");
        }
    });
}

#[test]
fn what_a_rule_reads_is_an_input_whatever_lies_beside_it() {
    run(|w| {
        w.start(
            r"echo v1 | tee a.js > a.ts; printf 'out: a.js\n\tcp $< $@\n' > Makefile; make -s",
            &[],
        );
        play(
            w,
            "echo v2 | tee a.js > a.ts\nmake -s\noverlayctl restore --from start a.js",
        );
        assert_eq!(w.sh("make -s; cat out"), "v1\n");
    });
}

#[test]
fn a_regenerable_tree_comes_back_neither_too_fresh_nor_too_old() {
    run(|w| {
        w.start(
            r"git init -q; mkdir node_modules target; echo v1 | tee main.c > node_modules/lib.js
              echo 'Signature: 8a477f597d28d172789f06886806bc55' > target/CACHEDIR.TAG
              printf 'target/app: main.c node_modules/lib.js\n\tcat $^ > $@\n' > rules; make -sf rules",
            &[],
        );
        let build = "make -sf rules; cat target/app | xargs";
        play(
            w,
            "rm -r target\necho v2 > main.c\noverlayctl restore target",
        );
        assert_eq!(w.sh(build), "v2 v1\n");
        play(w, "echo bad > node_modules/lib.js\nmake -sf rules");
        play(w, "overlayctl rewind start node_modules");
        assert_eq!(w.sh(build), "v2 v1\n");
    });
}

#[test]
fn a_preview_from_earlier_history_writes_nothing_and_the_restore_only_its_paths() {
    run_as_user(|w| {
        let code = w.dir.clone();
        w.sh("mkdir app");
        w.dir = code.join("app");
        let (start, _) = w.start(REPO, &[]);
        w.sh("rm .env; echo x > src/a.txt");
        w.unmount();
        w.dir = code;
        w.mount(&[]);
        let times = "find . -printf '%p %T@ %C@\n'";
        let before = w.sh(times);
        for preview in ["restore --earlier -n .env", &format!("rewind -n {start}")] {
            assert!(
                w.sh(&format!("cd app; overlayctl {preview}"))
                    .contains(".env")
            );
        }
        assert_eq!(w.sh(times), before);
        assert_eq!(w.steps(), [""; 0]);
        w.sh("cd app; overlayctl restore --earlier .env");
        assert_eq!(w.read("app/.env"), "TOKEN=1\n");
        assert_eq!(w.steps().len(), 1);
        assert_eq!(w.json(&["log", "--deleted"]), serde_json::json!([]));
    });
}

#[test]
fn a_shredded_file_comes_back_as_it_was_before() {
    run_as_user(|w| {
        w.start("echo precious > secret; touch empty", &[]);
        w.sh("shred -u secret; rm empty");
        w.ctl(&["restore", "secret", "empty"]);
        assert_eq!([w.read("secret"), w.read("empty")], ["precious\n", ""]);
    });
}
