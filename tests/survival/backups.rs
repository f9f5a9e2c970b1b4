//! Backups into a directory, and what comes back from them.

use std::path::PathBuf;

use super::ODDITIES;
use crate::common::{
    self, REPO, Ran, Workspace, assert_same, now, run_as_both, run_as_user, snapshot,
};

/// The SHA-256 of the key in `fixtures/empty-repository`.
const KEY_ID: &str = "0c4561578295f76020163931837efaa32fdf84e00e8e44a638df81db78afe065";

pub fn write_password(w: &Workspace) -> String {
    let file = w.scratch.join("password");
    std::fs::write(&file, "\u{feff}correct horse\r\n").unwrap();
    file.to_str().unwrap().into()
}

/// Makes the repository `target` beside the home, unless it is there. Its password is "correct horse".
/// The key that restic would make takes half a second to open each time, so this one has a weak one.
pub fn make_repository(w: &Workspace) -> String {
    let target = w.scratch.join("target");
    if !target.join("config").exists() {
        for dir in ["data", "index", "keys", "locks", "snapshots"] {
            std::fs::create_dir_all(target.join(dir)).unwrap();
        }
        std::fs::write(
            target.join("config"),
            include_bytes!("../fixtures/empty-repository/config"),
        )
        .unwrap();
        let key = include_bytes!("../fixtures/empty-repository/key");
        std::fs::write(target.join("keys").join(KEY_ID), key).unwrap();
    }
    target.to_str().unwrap().to_owned()
}

pub fn add(w: &Workspace) -> String {
    let target = make_repository(w);
    w.ctl(&[
        "backup",
        "add",
        &target,
        "--password-file",
        &write_password(w),
    ]);
    target
}

pub fn restic(w: &Workspace, words: &str) -> String {
    w.sh(&format!(
        "cd ~/..; RESTIC_PASSWORD='correct horse' restic --no-cache -r target {words}"
    ))
}

/// Into a new directory, which it returns.
pub fn recover(w: &Workspace, target: &str, flags: &[&str]) -> (PathBuf, Ran) {
    let dir = w.home.join(format!("recovered{}", now()));
    let ran = w.try_ctl(
        &[
            &[
                "recover",
                target,
                dir.to_str().unwrap(),
                "--password-file",
                &write_password(w),
            ],
            flags,
        ]
        .concat(),
    );
    (dir, ran)
}

#[test]
fn another_machine_gets_the_files_and_a_history_that_goes_on_working() {
    run_as_both(|w| {
        let (start, first) = w.start(&format!("{REPO}{ODDITIES}"), &[]);
        let target = add(w);
        w.turn(
            "one",
            "tidy up",
            &[
                "sed -i 1d src/a.txt; rm -r cache",
                "mv src lib; echo x | dd of=big bs=1 seek=1M conv=notrunc",
            ],
        );
        let (middle, second) = (now(), w.tree());
        w.sh("echo mine >> lib/a.txt; echo SECRET_MARKER > .env");
        let last = w.tree();
        assert_eq!(w.json(&["backup", "run"])[0]["current"], true);
        let log = w.json(&["log"]);
        w.unmount();
        w.try_sh(&format!(
            "grep -r 'SECRET_MARKER\\|horse' {target} {:?}",
            w.store().join("daemon.log")
        ))
        .exits(1);
        restic(w, "check --read-data");
        // To the nanosecond, or `latest` could be the first of two that were made in one second.
        let listed: serde_json::Value =
            serde_json::from_str(&restic(w, "snapshots --json")).unwrap();
        for snapshot in listed.as_array().unwrap() {
            let time: jiff::Timestamp = snapshot["time"].as_str().unwrap().parse().unwrap();
            let tag = format!("at={}", time.as_nanosecond());
            assert!(
                snapshot["tags"].as_array().unwrap().contains(&tag.into()),
                "{snapshot}"
            );
        }
        restic(w, "restore latest --target plain");
        assert_eq!(w.sh("cat ~/../plain/files/.env"), "SECRET_MARKER\n");

        let (earlier, ran) = recover(w, &target, &["--at", &middle]);
        ran.exits(0);
        assert_same(&snapshot(&earlier), &second, "as of the middle");
        let (dir, ran) = recover(w, &target, &[]);
        ran.exits(0);
        w.dir = dir;
        assert_same(&w.tree(), &last, "after recover");
        w.ctl(&["verify"]);
        w.mount(&[]);
        assert_eq!(w.json(&["log"]), log);
        w.ctl(&["undo", "--yes"]);
        w.ctl(&["redo"]);
        w.ctl(&["revert", &w.ids("tidy up").0]);
        assert_eq!(w.sh("sed -n '1p;$p' src/a.txt"), "a1\nmine\n");
        w.assert_rewinds(&start, &first);
        w.assert_rewinds(&middle, &second);
    });
}

#[test]
fn a_small_edit_sends_little_and_reads_no_file_again_also_after_gc() {
    run_as_user(|w| {
        w.start("for d in $(seq 30); do mkdir $d; head -c 800k /dev/urandom | split -b 20k - $d/; done; head -c 9M /dev/urandom > old", &[]);
        let target = add(w);
        w.sh("rm -r old 1 2");
        w.ctl(&["backup", "run"]);
        let number = |script: &str| w.sh(script).trim().parse::<u64>().unwrap();
        let measure = || {
            [format!("du -sb {target} | cut -f1"), "awk '/^wchar/ {print $2}' /proc/$(pgrep -x overlay-backup --ns $$ --nslist mnt)/task/*/io | paste -sd+ | xargs -I@ bash -c 'echo $((@))'".into()].map(|script| number(&script))
        };
        for command in ["true", "overlayctl gc"] {
            let before = measure();
            w.sh(&format!(
                "{command}; echo line >> 7/aa; overlayctl backup run"
            ));
            let after = measure();
            assert!(
                after[0] - before[0] < 300_000 && after[1] - before[1] < 3_000_000,
                "{before:?} {after:?}"
            );
        }
    });
}

/// Each snapshot that is made while the Python program `writer` runs must be as history has that instant.
fn assert_exact_under(w: &Workspace, writer: &str, snapshots: usize) {
    let mut writer = w.command("python3").args(["-c", writer]).spawn().unwrap();
    common::eventually("it writes", || w.path("count").exists());
    let target = add(w);
    let mut times = Vec::new();
    for _ in 0..snapshots {
        let made = w.json(&["backup", "run"]);
        times.push(made[0]["time"].clone());
    }
    writer.kill().and_then(|()| writer.wait()).unwrap();
    for time in times.iter().map(|time| time.as_str().unwrap()) {
        let ((recovered, ran), exported) =
            (recover(w, &target, &["--at", time]), w.home.join(now()));
        ran.exits(0);
        w.ctl(&["export", time, exported.to_str().unwrap()]);
        assert_same(&snapshot(&recovered), &snapshot(&exported), time);
    }
}

/// A writer keeps one number in three places, in a large file and in two that it renames.
#[test]
fn a_snapshot_is_one_instant_while_programs_write() {
    run_as_user(|w| {
        w.start("head -c 24M /dev/urandom > db; mkdir d0; for f in $(seq 200); do echo $f > d0/$f; done", &[]);
        let pause = 0.003 * f64::from(common::slowness());
        let writer = format!(
            "import os, itertools, time
db = os.open('db', os.O_RDWR)
for n in itertools.count(1):
    for at in (0, 23 << 20):
        os.pwrite(db, b'%9d' % n, at)
    with open('new', 'w') as new: new.write(str(n))
    os.rename('new', 'count')
    if n % 20 == 0: os.rename(f'd{{n - 20}}', f'd{{n}}')
    # Each move makes the rest of a snapshot dearer, so a slow machine would never catch up.
    time.sleep({pause})"
        );
        assert_exact_under(w, &writer, 2);
    });
}

/// One tree keeps getting a new name, and two others keep taking each other's.
#[test]
fn a_snapshot_is_one_instant_while_directories_move() {
    run_as_user(|w| {
        w.start(
            "for d in d0 d0/sub d0/sub/deep a b; do mkdir $d; setfattr -n user.was -v $d $d
                for f in $(seq 20); do echo $d $f > $d/$f; done; done",
            &[],
        );
        let writer = "import os, itertools, time
open('count', 'w').close()
for n in itertools.count(1):
    os.rename(f'd{n - 1}', f'd{n}')
    os.rename(f'd{n}/sub/{n}', f'd{n}/sub/{n + 20}')
    with open(f'd{n}/1', 'a') as log: print(n, file=log)
    for old, new in ('ac', 'ba', 'cb'): os.rename(old, new)
    # Each move makes the rest of a snapshot dearer, so a slow machine would never catch up.
    time.sleep(0.005 + n / 20000)";
        assert_exact_under(w, writer, 4);
    });
}

#[test]
fn the_daemon_keeps_it_current_and_only_the_user_changes_targets() {
    run_as_user(|w| {
        w.start(REPO, &[]);
        let target = add(w);
        let backup = || w.json(&["status"])["backups"][0].clone();
        common::eventually("the first backup", || backup()["current"] == true);
        w.sh("echo a > a");
        assert!(backup()["behind_seconds"].as_u64().unwrap() > 0);
        w.turn("one", "work", &["echo b > b"]);
        common::eventually("the end of the prompt brings one", || {
            backup()["current"] == true
        });
        w.configure("backup_every = '1s'");
        w.sh("overlayctl reload; echo c > c");
        common::eventually("the interval brings one", || backup()["current"] == true);

        for words in [
            format!("remove {target}"),
            "run --forget-older --yes".into(),
            format!("add {target}2 --password-file <(echo x)"),
        ] {
            w.agent(&[], &format!("overlayctl backup {words}"))
                .exits(1)
                .says("bot");
        }
        w.sh(
            "for n in 1 2; do echo $n > n; overlayctl backup run & overlayctl drill; wait $!; done",
        );
        assert!(w.json(&["drill"])["backups"][0]["files"].as_u64().unwrap() > 0);
        w.unmount();
        w.sh("echo d > d");
        w.ctl(&["backup", "run"]);
        assert_eq!(restic(w, "dump latest /files/d"), "d\n");
        w.sh(&format!("chmod -R u+w {target}; rm -r {target}/keys/*"));
        w.try_ctl(&["drill"]).exits(3).says("From the backup");
        w.ctl(&["backup", "remove", &target]);
        assert_eq!(w.json(&["backup", "list"]), serde_json::json!([]));
    });
}

#[test]
fn in_a_covered_home_restic_runs_as_whoever_added_the_target() {
    common::run(|w| {
        w.start_home("mkdir ~/bin", "");
        let (password, target) = (write_password(w), make_repository(w));
        let add = format!("overlayctl backup add {target} --password-file {password}");
        w.sh(&format!(
            "{add}; overlayctl backup run; chown -R nobody {target}"
        ));
        w.owner(&format!(
            r#"printf '#!/bin/sh\nid -u >> {target}/ran\nexec %s "$@"\n' $(command -v restic) > ~/bin/restic; chmod +x ~/bin/restic
            PATH=~/bin:$PATH {add}; echo new > new; overlayctl backup run"#
        ));
        assert_eq!(w.sh(&format!("sort -u {target}/ran")), w.owner("id -u"));
        let dump = format!(
            "restic --no-cache -r {target} -p {password} dump latest \"/files/$(realpath --relative-to ~ new)\""
        );
        assert_eq!(w.owner(&dump), "new\n");
    });
}

#[test]
fn mistakes_are_named_and_leave_nothing_behind() {
    run_as_user(|w| {
        w.start(
            "mkdir node_modules; for f in $(seq 9); do echo $f > $f; done",
            &[],
        );
        w.try_ctl(&["backup", "run"]).exits(1).says("backup add");
        let target = add(w);
        for (words, code, cause) in [
            (
                format!("{target} --password-file <(echo wrong)"),
                1,
                "password does not open",
            ),
            (
                format!("{target} --password-file /dev/null"),
                1,
                "no password",
            ),
            (format!("{target} --password-file /dev/zero"), 1, "too long"),
            (
                format!("{target} --password-file missing"),
                1,
                "No such file",
            ),
            (
                format!("{target} --password-file 1"),
                2,
                "history would save",
            ),
            (
                "inside --password-file <(echo x)".into(),
                2,
                "lost with them",
            ),
            (
                "s3:http://key:secret@127.0.0.1:1/b --password-file <(echo x)".into(),
                2,
                "AWS_ACCESS_KEY_ID",
            ),
            (
                "ftp://127.0.0.1/b --password-file <(echo x)".into(),
                2,
                "neither a directory",
            ),
            (
                "/proc/none --password-file <(echo x)".into(),
                1,
                "restic failed",
            ),
        ] {
            w.try_sh(&format!("overlayctl backup add {words}"))
                .exits(code)
                .says(cause);
        }
        w.try_sh(
            "o=$(command -v overlayctl); PATH=/none $o backup add ~/b --password-file <(echo x)",
        )
        .exits(1)
        .says("install restic");
        w.sh("overlayctl backup run; rm [1-8]; overlayctl backup run");
        recover(w, &target, &[])
            .1
            .exits(0)
            .says("node_modules")
            .says("twice as many files");
        let (dir, ran) = recover(w, &target, &["--workspace", "/another"]);
        ran.exits(2).says("my work-tree");
        assert!(!dir.exists());
        w.try_ctl(&[
            "recover",
            &target,
            ".",
            "--password-file",
            &write_password(w),
        ])
        .exits(1)
        .says("empty");
    });
}
