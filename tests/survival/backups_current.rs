//! "Current" is a fact about the target.

use super::backups::{add, restic};
use crate::common::terminal::Terminal;
use crate::common::{REPO, Workspace, eventually, run, run_as_user};

fn is_current(w: &Workspace) -> bool {
    w.json(&["status"])["backups"][0]["current"] == true
}

fn await_rest(w: &Workspace) {
    eventually("the backup is current", || {
        let backup = &w.json(&["status"])["backups"][0];
        backup["current"] == true && backup["running"] == false
    });
}

#[test]
fn a_replaced_disk_is_not_current_and_gets_a_snapshot_once_it_is_added_again() {
    run_as_user(|w| {
        w.start(REPO, &[]);
        let target = add(w);
        await_rest(w);
        w.sh(&format!("mv {target} {target}.old"));
        assert!(!is_current(w));
        w.try_ctl(&["drill"]).exits(3).says("has no repository");
        w.try_ctl(&["backup", "run"]).exits(1).says("plug it in");
        assert_eq!(w.json(&["backup", "list"])[0]["current"], false);
        w.sh(&format!(
            "overlayctl backup add {target} --password-file <(echo correct horse)"
        ));
        await_rest(w);
        assert_eq!(restic(w, "dump latest /files/draft.md"), "draft\n");
    });
}

#[test]
fn a_snapshot_that_somebody_has_forgotten_is_made_again() {
    run_as_user(|w| {
        w.start(REPO, &[]);
        add(w);
        for command in ["run", "list"] {
            await_rest(w);
            restic(w, "forget --prune $(ls target/snapshots)");
            assert!(!is_current(w));
            w.ctl(&["backup", command]);
        }
        await_rest(w);
        assert_eq!(restic(w, "dump latest /files/draft.md"), "draft\n");
    });
}

#[test]
fn an_unmount_makes_a_last_snapshot_or_says_that_it_could_not() {
    run_as_user(|w| {
        w.start(REPO, &[]);
        let target = add(w);
        await_rest(w);
        w.sh("echo last words > draft.md");
        w.unmount();
        assert_eq!(restic(w, "dump latest /files/draft.md"), "last words\n");
        assert!(is_current(w));
        w.sh("echo unmounted >> src/a.txt");
        assert!(!is_current(w));
        w.ctl(&["backup", "run", "--if-behind"]).says("current");

        w.mount(&[]);
        w.sh(&format!("mv {target} {target}.away; echo more > draft.md"));
        w.ctl(&["unmount"])
            .says("no last snapshot")
            .says("has no repository");
        w.ctl(&["status"]).says("no last snapshot");
        w.sh(&format!("mv {target}.away {target}"));
        w.mount(&[]);
        await_rest(w);
        assert_eq!(restic(w, "dump latest /files/draft.md"), "more\n");
    });
}

#[test]
fn a_drill_compares_the_listing_and_bytes_from_history_too() {
    run_as_user(|w| {
        w.start(
            &format!(
                "mkdir d; echo one > d/a; echo two > b; {}",
                super::ODDITIES.replace("src", "d")
            ),
            &[],
        );
        let target = add(w);
        w.sh("echo three > b; overlayctl backup run; mv d moved; rm big; echo four >> b");
        let drilled = &w.json(&["drill"])["backups"][0];
        assert_eq!(drilled["listed"], 14);
        assert_eq!(
            (&drilled["files"], &drilled["versions"]),
            (&5.into(), &1.into())
        );

        // The record names a snapshot that lacks files.
        w.unmount();
        w.sh("mkdir ~/../files");
        let tags = restic(
            w,
            "snapshots --json latest | python3 -c 'import json, sys; print(*json.load(sys.stdin)[0][\"tags\"], sep=\",\")'",
        );
        let made = restic(
            w,
            &format!("backup -q --json files --tag '{}' | tail -1", tags.trim()),
        );
        let made: serde_json::Value = serde_json::from_str(&made).unwrap();
        let own = w.json(&["backup", "list"])[0]["snapshot"].clone();
        w.sh(&format!(
            "sed -i 's/{own}/{}/' {:?}",
            made["snapshot_id"],
            w.store().join("backups")
        ));
        w.try_ctl(&["drill"]).exits(3).says("the snapshot lacks");
        assert!(!is_current(w));

        w.sh("overlayctl backup run || :; overlayctl drill");
        assert!(is_current(w));
        w.sh(&format!("f=$(ls -S {target}/data/*/* | head -1); chmod u+w $f; echo XXXX | dd of=$f bs=1 seek=9999 conv=notrunc"));
        w.try_ctl(&["drill"]).exits(3).says("damaged");
        w.try_ctl(&["backup", "run"]).exits(3).says("damaged");

        let add_after = |first: &str| {
            w.sh(&format!(
                "{first}; overlayctl backup add {target} --password-file <(echo correct horse)"
            ));
            w.try_ctl(&["backup", "run"])
        };
        add_after(":").exits(3).says("damaged");
        add_after(&format!("overlayctl backup remove {target}"))
            .exits(3)
            .says("damaged");
        add_after(&format!("mv {target} {target}.damaged")).exits(0);
    });
}

fn has_blob_of(w: &Workspace, line: &str) -> bool {
    let hash = w.sh(&format!("echo {line} | sha256sum | cut -c-64"));
    restic(w, "list blobs").contains(hash.trim())
}

#[test]
fn a_purge_is_done_only_when_no_backup_has_the_secret() {
    run(|w| {
        w.start(
            "echo SECRET_ONE > one; echo SECRET_TWO > two; echo SECRET_THREE > three; echo a > a",
            &[],
        );
        let target = add(w);
        await_rest(w);
        w.sh("sleep 0.02; echo SECRET_LATE > late; rm late one two three");
        w.ctl(&["purge", "--yes", "late"]);
        for _ in 0..2 {
            w.try_ctl(&["purge", "--yes", "one"])
                .exits(3)
                .says(&target)
                .says("--forget-older");
        }
        w.ctl(&["status"]).says("still has what was purged");
        w.ctl(&["backup", "run", "--forget-older", "--yes"]);
        assert_eq!(restic(w, "list snapshots").lines().count(), 1);
        assert!(!has_blob_of(w, "SECRET_ONE") && has_blob_of(w, "SECRET_TWO"));
        w.ctl(&["purge", "--yes", "--from-backups", "two"]);
        assert!(!has_blob_of(w, "SECRET_TWO"));

        let terminal = Terminal::open(w);
        terminal.start("overlayctl purge three");
        for question in ["Erase all", "Replace all"] {
            terminal.shows(question);
            terminal.press(&["y", "Enter"]);
        }
        terminal.shows("exit=0");
        assert!(!has_blob_of(w, "SECRET_THREE"));
    });
}

#[test]
fn a_purge_names_a_removed_target_that_has_the_secret() {
    run_as_user(|w| {
        w.start("echo SECRET > old", &[]);
        let target = add(w);
        await_rest(w);
        w.ctl(&["backup", "remove", &target]);
        w.sh("sleep 0.02; echo LATE > late; rm late old");
        w.ctl(&["purge", "--yes", "late"]);
        w.try_ctl(&["purge", "--yes", "--from-backups", "old"])
            .exits(3)
            .says(&target);
        w.sh(&format!(
            "overlayctl backup add {target} --password-file <(echo correct horse)"
        ));
        w.ctl(&["status"]).says("still has what was purged");
        w.ctl(&["backup", "run", "--forget-older", "--yes"]);
        assert!(!has_blob_of(w, "SECRET"));
        w.ctl(&["purge", "--yes", "--from-backups", "old"]);
    });
}

#[test]
fn a_write_through_a_link_from_outside_is_not_left_out() {
    run_as_user(|w| {
        w.start("echo one > linked; ln linked ~/other", &[]);
        add(w);
        await_rest(w);
        w.sh("sleep 0.02; echo two > ~/other");
        assert_eq!(w.json(&["backup", "list"])[0]["current"], false);
        w.ctl(&["backup", "run", "--if-behind"]);
        assert_eq!(restic(w, "dump latest /files/linked"), "two\n");
        w.sh("sleep 0.02; echo three > ~/other");
        w.unmount();
        assert_eq!(restic(w, "dump latest /files/linked"), "three\n");
    });
}

#[test]
fn a_lock_that_is_in_use_is_named_with_its_holder() {
    run_as_user(|w| {
        w.start("echo a > a", &[]);
        add(w);
        await_rest(w);
        let hold = "cd ~/..; RESTIC_PASSWORD='correct horse' exec restic --no-cache -r target backup --stdin";
        let mut holder = w.command("bash");
        let mut holder = holder
            .args(["-c", hold])
            .stdin(std::process::Stdio::piped())
            .spawn()
            .unwrap();
        eventually("it has its lock", || {
            !w.sh("ls ~/../target/locks").is_empty()
        });
        let ran = w
            .try_ctl(&["backup", "run", "--forget-older", "--yes"])
            .exits(1);
        assert!(
            !ran.says(&format!("in use by PID {}", holder.id()))
                .err
                .contains("stale")
        );
        holder.kill().and_then(|()| holder.wait()).unwrap();
        w.ctl(&["backup", "run", "--forget-older", "--yes"]);
    });
}
