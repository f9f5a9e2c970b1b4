//! Several workspaces, machines or stores in one repository.

use super::backups::{add, recover, restic};
use crate::common::{Workspace, eventually, run, run_as_user};

const FORMAT_2: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/tests/fixtures/backup-format-2"
);

fn first_version(w: &Workspace, dir: &std::path::Path) -> String {
    w.sh(&format!("cd {dir:?}; overlayctl show start .env"))
}

#[test]
fn two_workspaces_in_one_target_keep_their_own_history() {
    run_as_user(|w| {
        let mut target = String::new();
        for name in ["a", "b"] {
            w.dir = w.home.join(name);
            std::fs::create_dir(&w.dir).unwrap();
            w.start(&format!("echo SECRET={name} > .env"), &[]);
            w.sh("echo changed > .env");
            target = add(w);
            w.ctl(&["backup", "run"]);
        }
        recover(w, &target, &[]).1.exits(2).says("--workspace");
        for name in ["a", "b"] {
            let (dir, ran) = recover(w, &target, &["--workspace", name]);
            ran.exits(0);
            assert_eq!(first_version(w, &dir), format!("SECRET={name}\n"));
        }
    });
}

/// The fixture has `/srv/a`, and `/srv/b`, for whose first `.env` restic took the other's.
#[test]
fn a_backup_of_format_2_recovers_and_says_what_it_has_wrong() {
    run(|w| {
        let (dir, ran) = recover(w, FORMAT_2, &["--workspace", "a"]);
        ran.exits(0);
        assert_eq!(first_version(w, &dir), "SECRET=a\n");
        let (dir, ran) = recover(w, FORMAT_2, &["--workspace", "b"]);
        ran.exits(3).says("An earlier version").says(".env");
        assert_eq!(w.sh(&format!("cat {dir:?}/.env")), "changed\n");
    });
}

#[test]
fn a_backup_of_format_3_recovers() {
    run(|w| {
        let (dir, ran) = recover(w, &FORMAT_2.replace("format-2", "format-3"), &[]);
        ran.exits(0);
        assert_eq!(first_version(w, &dir), "SECRET=a\n");
        assert_eq!(w.sh(&format!("cat {dir:?}/.env")), "changed\n");
    });
}

#[test]
fn a_snapshot_of_format_2_is_not_current_and_is_made_again() {
    run_as_user(|w| {
        w.start("echo a > a", &[]);
        add(w);
        w.sh("overlayctl backup run; overlayctl unmount");
        let latest = || w.json(&["status"])["backups"][0].clone();
        let old = latest();
        assert_eq!(old["current"], true);
        w.sh(&format!(
            r#"sed -i 's/,"missing":0//' {:?}"#,
            w.store().join("backups")
        ));
        assert_eq!(latest()["current"], false);
        w.mount(&[]);
        eventually("it is made again", || latest()["current"] == true);
        assert_ne!(latest()["snapshot"], old["snapshot"]);
    });
}

#[test]
fn recover_does_not_choose_between_two_machines() {
    run(|w| {
        nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWUTS).unwrap();
        let mut target = String::new();
        for host in ["laptop", "desktop"] {
            w.sh(&format!("hostname {host}"));
            w.start(&format!("echo {host} > where"), &[]);
            target = add(w);
            w.sh(r#"overlayctl backup run; overlayctl unmount; overlayctl forget --yes "$PWD""#);
        }
        let (dir, ran) = recover(w, &target, &[]);
        ran.exits(2)
            .says("laptop (last on")
            .says("desktop")
            .says("--host");
        assert!(!dir.exists());
        recover(w, &target, &["--host", "phone"])
            .1
            .exits(2)
            .says("laptop");
        for host in ["laptop", "desktop"] {
            let (dir, ran) = recover(w, &target, &["--host", host]);
            ran.exits(0).says(host);
            assert_eq!(w.sh(&format!("cat {dir:?}/where")), format!("{host}\n"));
        }
    });
}

#[test]
fn snapshots_from_before_a_target_was_added_again_expire() {
    run_as_user(|w| {
        w.start("echo a > a", &[]);
        let target = add(w);
        w.sh("overlayctl backup run; overlayctl backup run");
        w.ctl(&["backup", "remove", &target]);
        w.unmount();
        add(w);
        w.sh(&format!(
            r#"sed -i 's/"expired_at":[0-9]*/"expired_at":0/' {:?}"#,
            w.store().join("backups")
        ));
        w.ctl(&["backup", "run"]);
        // The hour may have turned.
        assert!(restic(w, "list snapshots").lines().count() <= 2);
        recover(w, &target, &[]).1.exits(0);
    });
}
