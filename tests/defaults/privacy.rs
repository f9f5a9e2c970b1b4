//! History shows nobody what they could not have read.

use crate::common::{Workspace, assert_same, now, run};

/// Root's and another user's files in the owner's repository. Only `open` and `shared` are the owner's to read.
const FOREIGN: &str = r"
    umask 077; echo SECRET-1 | tee key edited moved denied > linked; ln linked twin
    seq 300000 | sed s/^/SECRET-/ > large; chmod 644 denied; setfacl -m u:65534:- denied
    umask 022; mkdir -m 700 vault; mkdir vault/deep; echo SECRET-2 | tee vault/deep/hush > vault/hush
    ln -s SECRET-3 vault/link; chown -hR 7:7 vault; echo plain > open
    echo plain > shared; chmod 600 shared; setfacl -m u:65534:r shared";

fn start(w: &Workspace) -> String {
    w.furnish_home("");
    w.sh(FOREIGN);
    w.try_mount_home("").exits(0);
    now()
}

fn wreck(w: &Workspace) {
    w.owner("rm -f key large denied open shared twin; mv moved elsewhere");
    // A command line is no secret: every user can read it in `/proc`.
    let script = w.script("echo SECRET-4 >> edited; echo SECRET-5 > vault/hush; rm -r vault/deep vault/link; touch vault/new");
    w.sh(&format!("bash {script}"));
}

#[test]
fn no_command_and_no_file_of_the_store_shows_what_the_owner_could_not_read() {
    run(|w| {
        let start = start(w);
        w.owner("overlayctl status > /dev/null");
        wreck(w);
        w.await_baseline();
        for name in ["key", "large", "edited", "denied", "moved", "vault/hush"] {
            let shown = w.as_owner(&format!("overlayctl show {start} {name}"));
            assert_eq!(shown.exits(1).says("another user's").out, "");
        }
        for name in ["open", "shared"] {
            assert_eq!(
                w.owner(&format!("overlayctl show {start} {name}")),
                "plain\n"
            );
        }
        w.as_owner("overlayctl status").says("vault");
        w.as_owner("overlayctl log").says("R moved -> elsewhere\n");
        let export = format!("export {start} ~/copy");
        for words in [&format!("diff {start}"), "log -p", "log -S ECRET", &export] {
            let ran = w.as_owner(&format!("overlayctl {words} 2>&1")).exits(3);
            assert!(
                !ran.out.contains("SECRET") && !ran.out.contains("hush"),
                "{words}: {}",
                ran.out
            );
        }
        assert_eq!(
            w.owner("cd ~/copy; cat open; ls -d key edited vault 2>&- || :"),
            "plain\n"
        );
        let script = "grep -rlas SECRET- ~/copy ~/../store | grep -v '/index-\\|/ledger-' || :";
        assert_eq!(w.owner(script), "");
    });
}

#[test]
fn the_owners_rewind_brings_other_users_files_back_as_they_were() {
    run(|w| {
        let start = start(w);
        let before = w.tree();
        wreck(w);
        let wrecked = w.tree();
        w.owner(&format!("overlayctl rewind {start}"));
        assert_same(&w.tree(), &before, "after the owner's rewind");
        w.owner("overlayctl undo");
        assert_eq!(w.sh("cat vault/hush; ls vault"), "SECRET-5\nhush\nnew\n");
        assert_eq!(w.tree().len(), wrecked.len());
        w.owner("mv vault aside");
        w.owner(&format!("overlayctl rewind {start}"));
        assert_same(&w.tree(), &before, "after the directory was renamed");
        w.sh("rm -r vault");
        w.owner(&format!("overlayctl rewind {start}"));
        assert_same(&w.tree(), &before, "after the directory was deleted");
        for way in [
            "undo",
            "restore key",
            "revert $(overlayctl log | grep -om1 's[0-9]\\+')",
        ] {
            w.owner("rm -f key");
            w.owner(&format!("overlayctl {way}"));
            assert_same(&w.tree(), &before, way);
        }
        wreck(w);
        w.ctl(&["rewind", &start]);
        assert_same(&w.tree(), &before, "after root's rewind");
    });
}

#[test]
fn a_restore_puts_no_file_of_another_users_where_the_owner_can_read_it() {
    run(|w| {
        w.furnish_home("");
        w.sh(&format!(
            "{FOREIGN}; echo SECRET > group; chmod 640 group; touch setuid; chmod 4755 setuid"
        ));
        w.try_mount_home("").exits(0);
        let start = now();
        w.owner("mv vault aside; mkdir vault; rm -f group setuid; setfacl -dm u:65534:rwx .");
        w.as_owner(&format!("overlayctl rewind {start} vault/hush"))
            .exits(3);
        w.owner("overlayctl restore group");
        w.as_owner("overlayctl restore setuid")
            .exits(3)
            .says("only root");
        assert_eq!(w.sh("cat group; ls vault"), "SECRET\n");
        assert_eq!(w.owner("grep -rls SECRET . || :"), "");
    });
}

#[test]
fn a_version_without_a_mark_is_judged_by_its_recorded_owner_and_mode() {
    run(|w| {
        // While the home is root's, nothing is marked, as in a store of an earlier release.
        w.furnish_home("");
        w.sh(&format!("{FOREIGN}; chown 0 ~"));
        w.try_mount_home("").exits(0);
        let start = now();
        w.sh("rm -r key open vault; cd ~/..; overlayctl unmount ~; chown 65534 ~");
        w.try_mount_home("").exits(0);
        for name in ["key", "vault/hush"] {
            let shown = w.as_owner(&format!("overlayctl show {start} {name}"));
            assert_eq!(shown.exits(1).says("another user's").out, "");
        }
        assert_eq!(w.owner(&format!("overlayctl show {start} open")), "plain\n");
        assert!(!w.owner("overlayctl log --deleted").contains("hush"));
        assert_backup_is_clean(w, || ());
    });
}

#[test]
fn a_backup_leaves_out_what_the_owner_could_not_read() {
    run(|w| {
        start(w);
        assert_backup_is_clean(w, || wreck(w));
    });
}

/// Looks through the snapshots from before and after `change`.
fn assert_backup_is_clean(w: &Workspace, change: impl Fn()) {
    w.sh("cd ~/..; echo horse > password; install -d -o 65534 target out");
    w.owner("overlayctl backup add ~/../target --password-file ~/../password");
    change();
    let ran = w.as_owner("overlayctl backup run");
    assert!([0, 3].contains(&ran.code), "{ran:?}");
    let found = w.owner(
        "cd ~/..; for id in target/snapshots/*; do
             restic -q --no-cache -p password -r target restore ${id##*/} --target out >&2 || :
         done
         grep -rla SECRET- out || :; find out -name hush; cat out/files/*/draft.md",
    );
    assert_eq!(found, "draft\n");
}

#[test]
fn the_first_baseline_copies_no_private_file_that_is_replaced_or_opened_up_meanwhile() {
    run(|w| {
        start(w);
        w.owner("echo mine > new; mv -f new key");
        w.sh("echo plain > edited; chmod 644 edited");
        w.await_baseline();
        let script = "grep -rlas SECRET- ~/../store/packs ~/../store/held || :";
        assert_eq!(w.owner(script), "");
    });
}
