//! What is kept when the quota or the disk is full, and for how long.

use std::fs;

use serde_json::json;

use crate::common::agent::each;
use crate::common::{Workspace, eventually, now, run, run_as_user};
use crate::fault_injection::{Disk, Shim, kill_daemon};

const DAY: i64 = 86_400;
const VIDEOS: &str =
    "mkdir ~/Videos; for n in 1 2 3 4; do head -c 6M /dev/urandom > ~/Videos/$n; done";

/// Mounts with the clock some days ahead, runs `script` and `gc`, and unmounts.
fn use_on_day(w: &Workspace, shim: &Shim, day: i64, flags: &[&str], script: &str) {
    shim.set_clock_back(-day * DAY);
    w.mount(flags);
    w.sh(&format!("{script}; overlayctl gc"));
    w.unmount();
}

/// A covered home that shares a small disk with its store.
fn home_on_disk(w: &mut Workspace, setup: &str) -> Disk {
    let disk = Disk::new(w, "disk");
    w.sh(&format!("cp -a ~ {}", disk.root.display()));
    w.dir = disk.root.join("home").join(w.dir.file_name().unwrap());
    (w.home, w.scratch) = (disk.root.join("home"), disk.root.clone());
    fs::create_dir(w.scratch.join("bin")).unwrap();
    let path = format!(
        "{}/bin:{}",
        w.scratch.parent().unwrap().display(),
        std::env::var("PATH").unwrap()
    );
    w.env.push(("PATH".into(), path));
    w.start_home(setup, "");
    disk
}

#[test]
fn deletions_beyond_the_quota_are_kept_and_crowd_out_nothing() {
    run(|w| {
        let small = "mkdir ~/.mail; head -c 12M /dev/urandom | split -b 30K -a 3 - ~/.mail/";
        let start = w.start_home(
            &format!("{VIDEOS}; {small}; cp ~/Videos/1 film"),
            "--quota 16M",
        );
        w.await_baseline();
        let (sums, baseline) = ("cat ~/Videos/* ~/.mail/* film | cksum", || {
            w.json(&["status"])["baseline"]["files"].clone()
        });
        let (before, copied) = (w.owner(sums), baseline());
        w.owner(
            "rm -r ~/Videos ~/.mail; overlayctl gc; head -c 1M /dev/urandom > .env; echo 2 > .env",
        );
        w.await_baseline();
        assert!(copied.as_u64() > Some(0) && baseline() == copied);
        w.owner("overlayctl run -- rm film");
        let status = w.owner_json("status");
        assert_eq!(
            (&status["warnings"], &status["given_back"]),
            (&json!([]), &json!([]))
        );
        assert!(status["deleted_bytes"].as_u64() > Some(24 << 20));
        w.owner(&format!("overlayctl rewind {start} --all"));
        assert_eq!(w.owner(sums), before);
    });
}

#[test]
fn past_its_first_day_a_large_deletion_goes_before_older_history() {
    run_as_user(|w| {
        let (shim, quota) = (Shim::load(w), ["--quota", "8M"]);
        w.sh("echo thesis > old; for n in 1 2 3; do head -c 4M /dev/urandom > film$n; done");
        use_on_day(w, &shim, 0, &quota, "rm old");
        use_on_day(w, &shim, 1, &quota, "rm film*");
        assert_eq!(w.json(&["status"])["given_back"], json!([]));
        for day in [2, 3] {
            use_on_day(w, &shim, day, &quota, "date > note");
        }
        let status = w.json(&["status"]);
        assert!(status["store_bytes"].as_u64() < Some(8 << 20));
        assert_eq!(each(&status["given_back"], "path").len(), 2, "{status}");
        w.try_ctl(&["restore", "old", "film1", "film2", "film3"])
            .exits(3)
            .says("given back");
        assert_eq!(w.read("old"), "thesis\n");
        w.ctl(&["verify"]);
    });
}

#[test]
fn a_deleted_machine_comes_back_and_one_that_ran_is_named() {
    run(|w| {
        for dir in ["VirtualBox VMs", ".local/share/gnome-boxes/images"] {
            w.sh(&format!(
                "mkdir -p ~/'{dir}'; head -c 3M /dev/urandom > ~/'{dir}'/disk"
            ));
        }
        let start = w.start_home("", "--quota 4M");
        let (sums, before) = (
            "cksum ~/Virt*/disk ~/.local/share/gnome-boxes/*/disk",
            now(),
        );
        w.owner("dd if=/dev/urandom of=\"$(echo ~/Virt*)\"/disk bs=4K count=500 conv=notrunc");
        let (ran, wanted) = (now(), w.owner(sums));
        w.owner("rm -r ~/.local/share/gnome-boxes; overlayctl run -- rm -r ~/Virt*");
        w.owner(&format!("overlayctl rewind {ran} --all"));
        assert_eq!(w.owner(sums), wanted);
        for when in [before, start] {
            w.as_owner(&format!("overlayctl rewind {when} --all"))
                .exits(3)
                .says("virtual machine's disk");
        }
        assert_eq!(w.owner(sums), wanted);
        w.owner("overlayctl verify");
    });
}

#[test]
fn what_an_agent_deletes_in_a_cache_outlasts_the_caches_history() {
    run(|w| {
        w.configure("[retention]\nregenerable = '0s'\n");
        let setup =
            "mkdir -p ~/.cache/{models,browser}; head -c 6M /dev/urandom > ~/.cache/models/mine";
        w.start_home(setup, "--quota 4M");
        let before = w.owner("cksum ~/.cache/models/mine");
        let prompt = w.owner_turn("free some room", &["rm -r ~/.cache/models"]);
        w.owner("for n in 1 2 3; do head -c 2M /dev/urandom > ~/.cache/browser/page; done; overlayctl gc");
        w.owner(&format!("overlayctl revert {prompt} --outside"));
        assert_eq!(w.owner("cksum ~/.cache/models/mine"), before);
    });
}

#[test]
fn a_full_quota_neither_locks_the_owner_out_nor_loses_what_they_overwrite() {
    run(|w| {
        let start = w.start_home(
            "head -c 12M /dev/urandom | tee ~/film ~/other > big; echo one > ~/.bashrc",
            "--quota 8M",
        );
        let before = w.owner("cksum ~/film ~/other big ~/.bashrc");
        for refused in ["overlayctl run -- sh -c ': > ~/other'", ": > big"] {
            w.as_owner(refused).says("No space left");
        }
        w.owner("echo gone > ~/film; echo two > ~/.bashrc; mkdir ~/new; echo 2 > .env");
        assert_eq!(w.owner_json("status")["gaps"], json!([]));
        w.owner(&format!("overlayctl rewind {start} --all"));
        assert_eq!(w.owner("cksum ~/film ~/other big ~/.bashrc"), before);
    });
}

#[test]
fn only_days_in_use_count_towards_expiry() {
    run_as_user(|w| {
        let shim = Shim::load(w);
        w.configure("[retention]\nhistory = '5d'\n");
        w.sh("echo thesis > old");
        use_on_day(w, &shim, 0, &[], "rm old");
        // A holiday, a clock that is years ahead, and one that is years behind.
        for day in [40, 1100, -2000] {
            use_on_day(w, &shim, day, &[], "date +%N > note");
        }
        use_on_day(w, &shim, 41, &[], "true");
        assert_eq!(each(&w.json(&["log", "--deleted"]), "path"), ["old"]);
        for day in [42, 50, 60] {
            use_on_day(w, &shim, day, &[], "date +%N > note");
        }
        assert_eq!(w.json(&["log", "--deleted"]), json!([]));
    });
}

#[test]
fn regenerable_churn_fails_no_change_however_many_programs_make_it() {
    run_as_user(|w| {
        w.start("echo 0 > f; mkdir node_modules", &["--quota", "4M"]);
        w.sh(r#"churn() { for _ in 1 2 3; do seq -f "node_modules/$1-%0150g" 900 | xargs touch; rm node_modules/$1-*; done; }
            for name in a b c; do churn $name & jobs+=($!); done
            for n in $(seq 30); do echo $n > f; sleep 0.05; done
            for job in ${jobs[@]}; do wait $job; done"#);
        w.ctl(&["rewind", "start", "f"]);
        assert_eq!(w.read("f"), "0\n");
    });
}

#[test]
fn on_a_full_disk_the_users_large_deletions_give_their_space_back_and_the_rest_stays() {
    run(|w| {
        let disk = home_on_disk(w, &format!("{VIDEOS}; echo letter > ~/letter"));
        w.owner("rm draft.md ~/Videos/1; overlayctl run -- rm ~/Videos/2; overlayctl log");
        w.as_owner("cat /dev/urandom > ~/download")
            .says("No space left");
        assert_eq!(
            each(&w.owner_json("status")["given_back"], "path"),
            ["Videos/1"]
        );
        disk.fill();
        w.owner(
            "echo passes >> ~/.bashrc || :; rm ~/letter ~/download; head -c 8M /dev/zero > ~/next",
        );
        w.as_owner("overlayctl status")
            .says("gave their space back")
            .says("download");
        w.owner("overlayctl restore draft.md ~/letter ~/Videos/2");
        w.as_owner("overlayctl restore ~/Videos/1")
            .exits(3)
            .says("given back");
        w.owner("overlayctl verify");
    });
}

#[test]
fn a_disk_that_is_filled_from_elsewhere_gets_the_space_back_too() {
    run(|w| {
        let disk = home_on_disk(w, VIDEOS);
        w.owner("rm -r ~/Videos; overlayctl log");
        disk.fill();
        let given_back = || w.owner_json("status")["given_back"].clone();
        eventually("space is given back", || given_back() != json!([]));
        // The packs go just after the index has stopped naming them.
        let fits = || fs::write(disk.root.join("other"), vec![1; 1 << 20]).is_ok();
        eventually("another file fits", fits);
        // Space comes back by whole packs, so several files may go, but not all four.
        assert!(each(&given_back(), "path").len() <= 3, "{}", given_back());
    });
}

#[test]
fn commands_that_read_or_free_work_with_no_free_block() {
    run(|w| {
        let disk = Disk::new(w, "disk");
        disk.hold_workspace(w);
        let setup =
            "echo old > note; for name in film song; do head -c 12M /dev/urandom > $name; done";
        let (start, _) = w.start(setup, &[&disk.store_flag()]);
        let full = |words: &[&str]| {
            disk.fill();
            w.ctl(words)
        };
        let read = || {
            for words in [
                "log",
                "status",
                "log --deleted",
                "diff start",
                "verify",
                "rewind start --dry-run",
                "list",
            ] {
                disk.fill();
                let ran = w.try_sh(&format!("overlayctl {words}"));
                assert!(
                    [0, 3].contains(&ran.code) && !ran.out.is_empty(),
                    "{words}: {ran:?}"
                );
            }
            assert_eq!(full(&["show", &start, "note"]).out, "old\n");
        };
        w.sh(
            "rm song; overlayctl log; echo new > note; for n in $(seq 300); do echo $n > $n; done",
        );
        disk.fill();
        w.sh("rm film");
        read();
        kill_daemon();
        disk.fill();
        w.mount(&[]);
        disk.fill();
        w.unmount();
        read();
        full(&["purge", "--yes", "film"]);
        w.sh("head -c 8M /dev/zero > next");
        assert_eq!(w.ctl(&["show", &start, "note"]).out, "old\n");
        disk.fill();
        w.mount(&[]);
        full(&["gc", "--before", "now"]);
        w.sh("head -c 8M /dev/zero > last");
    });
}

#[test]
fn files_that_are_made_and_deleted_never_take_the_last_of_the_disk() {
    run(|w| {
        let disk = Disk::new(w, "disk");
        disk.hold_workspace(w);
        w.configure("min_free = '16M'\n");
        w.start("", &[&disk.store_flag(), "--quota", "8M"]);
        w.try_sh("for _ in $(seq 40); do head -c 2M /dev/urandom > scratch; rm scratch; done")
            .says("No space left");
        w.ctl(&["log"]);
        let free = nix::sys::statvfs::statvfs(&disk.root)
            .unwrap()
            .blocks_available()
            * 4096;
        assert!(free > 12 << 20, "{free}");
    });
}

#[test]
fn twins_and_preallocated_files_give_their_space_back_too() {
    run(|w| {
        let setup = "head -c 8M /dev/urandom | tee ~/film > ~/twin; fallocate -l 24M ~/torrent";
        home_on_disk(w, setup);
        w.owner("rm draft.md; rm ~/film ~/torrent; overlayctl log; overlayctl checkpoint; rm ~/twin; overlayctl log");
        w.owner("head -c 44M /dev/zero > ~/next");
        assert_eq!(
            each(&w.owner_json("status")["given_back"], "path"),
            ["twin", "film"]
        );
        w.owner("overlayctl restore draft.md");
    });
}

#[test]
fn a_deletion_that_the_stores_own_disk_cannot_take_fails_and_loses_nothing() {
    run(|w| {
        let disk = Disk::new(w, "disk");
        w.furnish_home("head -c 70M /dev/zero > ~/film; head -c 9M /dev/urandom > ~/song");
        w.sh(&format!(
            "cd /; overlayctl mount --home ~ --quota 4M {}",
            disk.store_flag()
        ));
        w.as_owner("rm ~/film").says("No space left");
        w.as_owner("overlayctl status").says("was not deleted");
        w.owner("fallocate -l 100M ~/large; rm ~/song; overlayctl restore ~/song; test -s ~/film");
    });
}

#[test]
fn a_small_file_outlasts_the_large_ones_that_were_deleted_with_it() {
    run(|w| {
        let setup =
            "mkdir ~/Docs; head -c 1500K /dev/urandom > ~/Docs/scan; echo thesis > ~/Docs/text";
        let disk = home_on_disk(w, setup);
        w.owner("rm -r ~/Docs; overlayctl log");
        disk.fill();
        let given_back = || w.owner_json("status")["given_back"].clone();
        eventually("space is given back", || given_back() != json!([]));
        disk.free();
        assert_eq!(
            w.owner("overlayctl restore ~/Docs/text > /dev/null; cat ~/Docs/text"),
            "thesis\n"
        );
    });
}

#[test]
fn the_users_own_library_is_no_cache() {
    run(|w| {
        w.start_home(
            "mkdir -p ~/.local/lib/mine; head -c 9M /dev/urandom > ~/.local/lib/mine/big",
            "--quota 8M",
        );
        let sum = w.owner("cksum ~/.local/lib/mine/big; rm ~/.local/lib/mine/big");
        assert_eq!(
            w.owner(
                "overlayctl restore ~/.local/lib/mine/big > /dev/null; cksum ~/.local/lib/mine/big"
            ),
            sum
        );
    });
}
