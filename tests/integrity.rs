//! Damage to the store is found and named, and what history did not see is never misreported.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use crate::common::{self, Workspace, assert_same, eventually, scale, snapshot};
use crate::fault_injection::{Mark, files, kill_daemon, mark, noise};
use serde_json::Value;

fn flip(path: &Path, at: impl FnOnce(&[u8]) -> usize) {
    let mut bytes = fs::read(path).unwrap();
    let at = at(&bytes);
    bytes[at] ^= 0x10;
    fs::write(path, bytes).unwrap();
}

/// Flips a bit in each copy of `needle` in these files.
fn flip_in(paths: &[PathBuf], needle: &[u8]) {
    let mut flipped = 0;
    for path in paths {
        while let Some(at) = fs::read(path)
            .unwrap()
            .windows(needle.len())
            .position(|window| window == needle)
        {
            flip(path, |_| at + needle.len() / 2);
            flipped += 1;
        }
    }
    assert!(flipped > 0, "the bytes are not in {paths:?}");
}

fn precious() -> Vec<u8> {
    noise(1, 5000)
}

/// Overwrites `precious` between two other changes. Returns the instant before, and the store.
fn history(w: &Workspace) -> (Mark, PathBuf) {
    w.write("precious", precious());
    let start = w.start("echo early > early; echo late > late", &[]);
    let store = w.store();
    ["early", "precious", "late"]
        .iter()
        .for_each(|name| w.write(name, "overwritten"));
    (start, store)
}

/// The problems that `verify` reports in `part`.
#[track_caller]
fn problems(w: &Workspace, part: &str) -> Vec<Value> {
    let report: Value =
        serde_json::from_str(&w.try_ctl(&["--json", "verify"]).exits(3).out).unwrap();
    let found: Vec<Value> = report["problems"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|problem| problem["part"] == part)
        .cloned()
        .collect();
    assert!(!found.is_empty(), "{report}");
    found
}

#[track_caller]
fn assert_names(problems: &[Value], path: &str) {
    assert!(
        problems
            .iter()
            .any(|problem| problem["path"] == path && problem["time"].is_string()),
        "{problems:?}"
    );
}

#[track_caller]
fn assert_restores_all_but_precious(w: &Workspace, when: &str) {
    w.try_ctl(&["rewind", when]).exits(3).says("precious: ");
    assert_eq!(
        [w.read("early"), w.read("precious"), w.read("late")],
        ["early\n", "overwritten", "late\n"]
    );
}

#[test]
fn a_flipped_bit_in_a_blob_is_named_and_never_restored() {
    common::run_as_both(|w| {
        let ((when, _), store) = history(w);
        w.ctl(&["verify"]);
        flip_in(&files(&store.join("packs"), ""), &precious()[..32]);
        assert_names(&problems(w, "blob"), "precious");
        assert_eq!(w.try_ctl(&["show", &when, "precious"]).exits(1).out, "");
        assert_restores_all_but_precious(w, &when);
    });
}

#[test]
fn a_flipped_bit_late_in_a_large_file_leaves_no_part_of_it_restored() {
    common::run(|w| {
        let bytes = noise(2, 10 << 20);
        ["deleted", "truncated"]
            .iter()
            .for_each(|name| w.write(name, &bytes));
        let (when, _) = w.start("", &[]);
        w.sh("rm deleted; echo short > truncated");
        // It waits until all is packed.
        w.ctl(&["verify"]);
        flip_in(
            &files(&w.store().join("packs"), ""),
            &bytes[9 << 20..][..16],
        );
        w.try_ctl(&["rewind", &when])
            .exits(3)
            .says("deleted: ")
            .says("truncated: ");
        assert_eq!(w.sh("ls -A; cat truncated"), "truncated\nshort\n");
    });
}

#[test]
fn bytes_saved_again_after_their_blob_was_damaged_come_back() {
    common::run(|w| {
        let ((when, tree), store) = history(w);
        w.unmount();
        flip_in(&files(&store.join("packs"), ""), &precious()[..32]);
        w.mount(&[]);
        w.write("copy", precious());
        let copied = mark(w);
        w.sh("rm copy");
        w.assert_rewinds(&copied.0, &copied.1);
        w.assert_rewinds(&when, &tree);
    });
}

#[test]
fn a_flipped_bit_in_the_journal_is_named_and_never_restored() {
    common::run(|w| {
        let ((when, _), store) = history(w);
        kill_daemon();
        flip_in(&files(&store.join("journal"), ""), &precious()[..32]);
        w.mount(&[]);
        assert!(problems(w, "journal")[0]["time"].is_string());
        assert!(
            w.json(&["status"])["gaps"]
                .as_array()
                .unwrap()
                .iter()
                .any(|gap| gap["cause"] == "damage")
        );
        assert_restores_all_but_precious(w, &when);
    });
}

#[test]
fn a_flipped_bit_in_the_ledger_is_named_and_repaired_from_the_index() {
    common::run(|w| {
        let ((when, tree), store) = history(w);
        w.ctl(&["log"]);
        flip(&files(&store, "ledger-")[0], |bytes| bytes.len() - 20);
        assert_names(&problems(w, "ledger"), "late");
        w.ctl(&["verify", "--repair"]);
        w.unmount();
        files(&store, "index-")
            .iter()
            .for_each(|path| fs::remove_file(path).unwrap());
        w.ctl(&["verify"]);
        w.assert_rewinds(&when, &tree);
    });
}

#[test]
fn a_flipped_bit_in_the_index_is_named_and_repaired_from_the_ledger() {
    for mounted in [false, true] {
        common::run(move |w| {
            let ((when, tree), store) = history(w);
            w.unmount();
            // SQLite drops a damaged page of its write-ahead log, and the ledger then has it again.
            w.ctl(&["verify"]);
            assert_eq!(files(&store, "index-").len(), 1);
            flip_in(&files(&store, "index-"), b"precious");
            mounted.then(|| w.mount(&[]));
            assert_names(&problems(w, "index"), "precious");
            w.ctl(&["verify", "--repair"]);
            w.ctl(&["verify"]);
            w.assert_rewinds(&when, &tree);
        });
    }
}

/// Either the bit does not matter, or `verify` finds it and `--repair` mends it.
#[test]
fn no_flipped_bit_in_the_index_or_the_ledger_is_beyond_repair() {
    common::run(|w| {
        let ((when, _), store) = history(w);
        w.unmount();
        let (sound, mut dice) = (
            w.home.join("sound"),
            fastrand::Rng::with_seed(scale("REWINDFS_FIRST_SEED", 0)),
        );
        let copy = |from: &Path, to: &Path| {
            w.sh(&format!(
                "rm -rf '{1}'; cp -a '{0}' '{1}'",
                from.display(),
                to.display()
            ))
        };
        copy(&store, &sound);
        let plan = w.json(&["rewind", "--dry-run", &when]);
        for round in 0..scale("REWINDFS_SEEDS", 16) {
            copy(&sound, &store);
            let path = files(&store, if round % 4 == 0 { "ledger-" } else { "index-" }).remove(0);
            flip(&path, |bytes| {
                let used: Vec<usize> = (0..bytes.len()).filter(|&at| bytes[at] != 0).collect();
                let at = used[dice.usize(..used.len())];
                eprintln!("byte {at} of {:?}", path.file_name().unwrap());
                at
            });
            if w.try_ctl(&["verify"]).code != 0 {
                w.ctl(&["verify", "--repair"]);
                w.ctl(&["verify"]);
            }
            assert_eq!(w.json(&["rewind", "--dry-run", &when]), plan);
            assert_eq!(w.ctl(&["show", &when, "late"]).out, "late\n");
        }
    });
}

#[test]
fn a_lost_index_or_ledger_is_rebuilt_mounted_or_not() {
    for (lost, mounted) in [
        ("index-", true),
        ("index-", false),
        ("ledger-", true),
        ("ledger-", false),
    ] {
        common::run(move |w| {
            eprintln!("{lost}, mounted: {mounted}");
            let (start, store) = history(w);
            let (steps, end) = (w.steps(), mark(w));
            (!mounted).then(|| w.unmount());
            files(&store, lost)
                .iter()
                .for_each(|path| fs::remove_file(path).unwrap());
            assert_eq!(w.steps(), steps);
            [start, end]
                .iter()
                .for_each(|(when, tree)| w.assert_rewinds(when, tree));
            w.ctl(&["verify"]);
        });
    }
}

#[test]
fn a_store_erased_under_a_live_mount_stops_changes_until_a_new_history_starts() {
    common::run_as_both(|w| {
        let ((when, _), store) = history(w);
        let tree = w.tree();
        eventually("the store is erased", || fs::remove_dir_all(&store).is_ok());
        for change in ["echo unsaved > early", "rm late", "mv early late"] {
            w.try_sh(change).exits(1).says("Input/output error");
        }
        w.try_ctl(&["status"]).exits(1).says("has been erased");
        w.try_ctl(&["rewind", &when])
            .exits(1)
            .says("has been erased");
        assert_same(&w.tree(), &tree, "with no store");

        w.mount(&[]);
        w.try_ctl(&["rewind", &when])
            .exits(1)
            .says("before history");
        w.sh("rm late");
        w.assert_rewinds("start", &tree);
    });
}

#[test]
fn a_part_of_the_store_erased_under_a_live_mount_lets_no_later_change_pass_unsaved() {
    for part in [
        "journal",
        "held",
        "packs",
        "journal/*",
        "packs/*",
        "ledger-* index-*",
    ] {
        common::run(move |w| {
            eprintln!("{part}");
            w.write("large", noise(3, 2 << 20));
            let ((when, start), store) = history(w);
            w.sh(&format!("cd '{}'; rm -rf {part}", store.display()));
            let erased = mark(w);
            w.try_sh("set +e; echo later > early; : > large; rm late");
            // The daemon holds these two directories open, and takes no change that needs a lost one.
            if ["journal", "held"].contains(&part) {
                w.unmount();
                w.mount(&[]);
            }
            eventually("indexing goes on", || w.try_ctl(&["log"]).code == 0);
            w.sh("echo latest > early; : > large");
            let rewind = w.try_ctl(&["rewind", &erased.0]);
            if part.starts_with("ledger") {
                rewind.exits(1).says("before history");
                return;
            }
            assert_same(&w.tree(), &erased.1, &format!("after {rewind:?}"));
            if w.try_ctl(&["rewind", &when]).code != 3 {
                assert_same(&w.tree(), &start, "after a rewind that reported success");
            }
        });
    }
}

#[test]
fn a_store_of_a_newer_format_is_refused_untouched() {
    common::run(|w| {
        let ((when, _), store) = history(w);
        w.unmount();
        fs::write(store.join("format"), "rewindfs store format 99\n").unwrap();
        let (before, tree) = (snapshot(&store), w.tree());
        for command in [
            &["mount"][..],
            &["status"],
            &["rewind", &when],
            &["verify", "--repair"],
            &["gc"],
        ] {
            w.try_ctl(command).exits(1).says("has format 99");
        }
        assert_same(&snapshot(&store), &before, "in the store");
        assert_same(&w.tree(), &tree, "in the workspace");
    });
}

const UNSEEN: &str = "echo unseen >> edited; echo unseen > dir/fresh; rm dir/deleted
    echo unseen | dd of=large bs=1 seek=500000 conv=notrunc status=none";

fn start_with_seen_changes(w: &Workspace) -> String {
    let (when, _) =
        w.start("mkdir dir; for name in edited seen dir/deleted; do echo old > $name; done; seq 300000 > large", &[]);
    w.sh("echo new > seen; echo seen | dd of=large conv=notrunc status=none; cat edited dir/* large > /dev/null");
    when
}

fn assert_unseen_work_is_listed_and_kept(w: &Workspace, when: &str) {
    let mut wanted = w.tree();
    let rewind = w.try_ctl(&["rewind", when]).exits(3);
    rewind
        .says("edited: changed")
        .says("large: changed")
        .says("dir/fresh: changed")
        .says("dir");
    assert_eq!(w.read("seen"), "old\n");
    wanted.insert("seen".into(), w.tree()[Path::new("seen")].clone());
    assert_same(&w.tree(), &wanted, "after the rewind");
}

#[test]
fn changes_made_while_unmounted_are_listed_and_left_alone() {
    common::run_as_both(|w| {
        let when = start_with_seen_changes(w);
        w.unmount();
        w.sh(UNSEEN);
        w.mount(&[]);
        assert_eq!(w.json(&["status"])["gaps"][0]["cause"], "unmounted");
        assert_unseen_work_is_listed_and_kept(w, &when);
    });
}

#[test]
fn changes_made_while_the_daemon_was_dead_are_listed_and_left_alone() {
    common::run(|w| {
        let when = start_with_seen_changes(w);
        w.ctl(&["log"]);
        kill_daemon();
        w.ctl(&["unmount"]);
        w.sh(UNSEEN);
        w.mount(&[]);
        assert_eq!(w.json(&["status"])["gaps"][0]["cause"], "crash");
        assert_unseen_work_is_listed_and_kept(w, &when);
    });
}

#[test]
fn changes_from_beneath_the_mount_show_through_it_and_are_listed_and_left_alone() {
    common::run(|w| {
        let bare = File::open(&w.dir).unwrap();
        let when = start_with_seen_changes(w);
        w.sh(&format!(
            "cd /proc/{}/fd/{}; {UNSEEN}",
            std::process::id(),
            bare.as_raw_fd()
        ));
        eventually("the changes show", || {
            w.sh("cat edited; ls dir; grep -c unseen large || :") == "old\nunseen\nfresh\n1\n"
        });
        assert_unseen_work_is_listed_and_kept(w, &when);
    });
}

#[test]
fn unseen_work_that_a_rewind_replaces_is_saved_first() {
    common::run(|w| {
        let (when, _) = w.start("echo old > note", &[]);
        w.sh("echo seen > note; echo seen > fresh");
        w.unmount();
        w.sh("echo unseen > note; echo unseen > fresh");
        w.mount(&[]);
        let unseen = mark(w);
        assert!([0, 3].contains(&w.try_ctl(&["rewind", &when]).code));
        assert_eq!(w.read("note"), "old\n");
        w.assert_rewinds(&unseen.0, &unseen.1);
    });
}

#[test]
fn a_gap_in_which_nothing_changed_costs_nothing() {
    common::run(|w| {
        let ((when, tree), _) = history(w);
        w.unmount();
        w.mount(&[]);
        w.assert_rewinds(&when, &tree);
    });
}
