//! Failing writes, full disks, power loss and a clock that steps back. `REWINDFS_STRIDE` makes the
//! tests that fail every call in turn leave some out.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;

use crate::common::{self, Tree, Workspace, assert_same, eventually, scale};
use crate::fault_injection;
use crate::fault_injection::{Disk, Mark, Shim, files, kill_daemon, mark, noise};
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};

fn overwrite(w: &Workspace, name: &str, offset: u64, bytes: &[u8]) -> io::Result<()> {
    File::options()
        .write(true)
        .open(w.path(name))?
        .write_all_at(bytes, offset)
}

/// Asserts that a change fails as one that cannot be saved, if it does, and then changes nothing.
#[track_caller]
fn all_or_nothing(w: &Workspace, change: impl FnOnce() -> io::Result<()>) -> bool {
    let before = w.tree();
    let Err(err) = change() else { return true };
    assert!(
        matches!(err.raw_os_error(), Some(libc::ENOSPC | libc::EIO)),
        "{err}"
    );
    for file in files(&w.dir, "") {
        posix_fadvise(
            File::open(file).unwrap(),
            0,
            0,
            PosixFadviseAdvice::POSIX_FADV_DONTNEED,
        )
        .unwrap();
    }
    assert_same(&w.tree(), &before, "on disk after a change that failed");
    false
}

fn service_resumes(w: &Workspace) {
    eventually("changes are taken again", || {
        fs::write(w.path("probe"), "probe").is_ok()
    });
}

/// Fails the first call that `act` makes in the store, then the second, and so on to past the last.
fn failures_in_turn(flags: &'static [&str], errno: i32, act: fn(&Workspace, u64, &dyn Fn())) {
    common::run(move |w| {
        let shim = Shim::load(w);
        w.write("large", noise(0, 1_100_000));
        let start = w.start(
            "echo first > small; seq 20000 > medium; echo other > other",
            flags,
        );
        let (worker, mut failures, mut misses) = (w.worker(), 0, 0);
        // Each of the first calls, and then a sample.
        let next = |nth: &u64| Some(nth + scale("REWINDFS_STRIDE", 1 + nth / 8));
        for nth in std::iter::successors(Some(1), next) {
            eprintln!("call {nth}");
            let before = mark(w);
            act(w, nth, &|| shim.fail_at(nth, errno));
            let struck = shim.disarm();
            service_resumes(w);
            w.assert_rewinds(&before.0, &before.1);
            failures += u32::from(struck);
            // The indexer also runs by itself, and may have done the work before the shim was armed.
            misses = if struck { 0 } else { misses + 1 };
            if misses == 3 {
                break;
            }
        }
        assert!(failures >= 3, "only {failures} failures");
        assert_eq!(w.worker(), worker, "the worker was replaced");
        w.assert_rewinds(&start.0, &start.1);
        w.ctl(&["verify"]);
    });
}

fn capture(w: &Workspace, seed: u64, arm: &dyn Fn()) {
    w.ctl(&["log"]);
    arm();
    all_or_nothing(w, || overwrite(w, "small", 0, &noise(seed, 100)));
    all_or_nothing(w, || {
        File::options()
            .write(true)
            .open(w.path("large"))?
            .set_len(10)
    });
    all_or_nothing(w, || fs::rename(w.path("other"), w.path("medium")));
    all_or_nothing(w, || File::open(w.path("small"))?.sync_all());
    all_or_nothing(w, || fs::remove_file(w.path("small")));
    all_or_nothing(w, || fs::create_dir(w.path("dir")));
}

fn edit(w: &Workspace, seed: u64) {
    w.write("small", noise(seed, 100));
    w.write("small", "again");
    fs::remove_file(w.path("medium")).unwrap();
}

#[test]
fn a_change_whose_saving_fails_at_any_call_fails_whole() {
    failures_in_turn(&[], libc::EIO, capture);
    failures_in_turn(&["--durability=strict"], libc::ENOSPC, capture);
}

#[test]
fn a_refused_write_does_not_show_through_the_mount() {
    common::run(|w| {
        let shim = Shim::load(w);
        w.start("echo old > note", &[]);
        // A call of the daemon's own may come first, and take the fault.
        eventually("a write is refused", || {
            service_resumes(w);
            w.write("note", "old\n");
            w.ctl(&["log"]);
            assert_eq!(w.read("note"), "old\n");
            shim.fail_at(1, libc::EIO);
            let written = overwrite(w, "note", 0, b"new");
            shim.disarm() && written.is_err()
        });
        eventually("the old bytes show", || w.read("note") == "old\n");
    });
}

#[test]
fn indexing_that_fails_at_any_call_loses_nothing() {
    failures_in_turn(&[], libc::EIO, |w, seed, arm| {
        edit(w, seed);
        arm();
        w.try_ctl(&["log"]);
    });
}

#[test]
fn gc_that_fails_at_any_call_loses_nothing() {
    common::run(|w| {
        let shim = Shim::load(w);
        let start = w.start("echo first > small; seq 20000 > medium", &[]);
        edit(w, 0);
        let (end, entries) = (mark(w), w.json(&["verify"])["entries"].clone());
        for nth in (1..).step_by(scale("REWINDFS_STRIDE", 1) as usize) {
            shim.fail_at(nth, libc::EIO);
            let gc = w.try_ctl(&["gc"]);
            let struck = shim.disarm();
            assert_eq!(
                w.json(&["verify"])["entries"],
                entries,
                "after a failure of call {nth}: {gc:?}"
            );
            if !struck {
                gc.exits(0);
                break;
            }
        }
        [start, end]
            .iter()
            .for_each(|(when, tree)| w.assert_rewinds(when, tree));
    });
}

/// A workspace with some history, and files of each size that the store treats in its own way.
fn start_on_disk(w: &Workspace, flags: &[&str]) -> Mark {
    for (seed, (name, len)) in [("small", 3000), ("medium", 200_000), ("large", 6 << 20)]
        .into_iter()
        .enumerate()
    {
        w.write(name, noise(seed as u64, len));
    }
    w.start("echo old > note; echo old > spare", flags)
}

/// Overwrites until the store has no room left for what that destroys.
fn overwrite_until_refused(w: &Workspace) {
    let refused =
        (10..200).any(|seed| !all_or_nothing(w, || overwrite(w, "medium", 0, &noise(seed, 4096))));
    assert!(refused, "every change was taken");
}

#[test]
fn with_the_stores_disk_full_changes_fail_and_reads_go_on_until_there_is_room() {
    common::run(|w| {
        let disk = Disk::new(w, "disk");
        let start = start_on_disk(w, &[&disk.store_flag()]);
        w.write("note", "new");
        disk.fill();
        overwrite_until_refused(w);
        assert!(
            !all_or_nothing(w, || fs::remove_file(w.path("large"))),
            "there was nowhere to save it"
        );
        assert_eq!(w.read("note"), "new");
        w.ctl(&["status"]).says("disk is nearly full");
        let full = mark(w);

        disk.free();
        eventually("changes are taken again", || {
            overwrite(w, "large", 0, &noise(9, 500_000)).is_ok()
        });
        [full, start]
            .iter()
            .for_each(|(when, tree)| w.assert_rewinds(when, tree));
        w.ctl(&["verify"]);
    });
}

#[test]
fn with_the_workspaces_disk_full_rm_frees_space_and_every_instant_comes_back() {
    common::run(|w| {
        let disk = Disk::new(w, "disk");
        disk.hold_workspace(w);
        let start = start_on_disk(w, &[]);
        disk.fill();
        assert_eq!(
            fs::write(w.path("small"), noise(5, 1 << 20))
                .unwrap_err()
                .raw_os_error(),
            Some(libc::ENOSPC)
        );
        assert_eq!(w.read("note"), "old\n");
        let full = mark(w);
        fs::remove_file(w.path("large")).unwrap();
        eventually("the space is free", || {
            fs::write(w.path("new"), noise(6, 3 << 20)).is_ok()
        });

        // A rewind that does not fit says so, and leaves no half of a file.
        disk.fill();
        w.try_ctl(&["rewind", &start.0])
            .exits(3)
            .says("large: No space left");
        assert!(!w.path("large").exists());
        disk.free();
        [full, start]
            .iter()
            .for_each(|(when, tree)| w.assert_rewinds(when, tree));
    });
}

fn one_full_disk(meanwhile: fn(&Workspace, &Disk)) {
    common::run(move |w| {
        let disk = Disk::new(w, "disk");
        disk.hold_workspace(w);
        start_on_disk(w, &[&disk.store_flag()]);
        w.write("note", "new");
        disk.fill();
        overwrite_until_refused(w);
        disk.fill();
        meanwhile(w, &disk);
        assert_eq!(w.read("note"), "new");
        w.ctl(&["status"]).says("gc --before");

        fs::remove_file(w.path("large")).unwrap();
        w.ctl(&["gc", "--before", "now"]);
        let freed = mark(w);
        eventually("changes are taken again", || {
            fs::write(w.path("medium"), noise(7, 1 << 20)).is_ok()
        });
        w.assert_rewinds(&freed.0, &freed.1);
        w.ctl(&["verify"]);
    });
}

#[test]
fn on_one_full_disk_rm_and_gc_make_room() {
    one_full_disk(|_, _| ());
}

#[test]
fn on_one_full_disk_a_killed_daemon_can_be_mounted_again() {
    one_full_disk(|w, _| {
        kill_daemon();
        w.mount(&[]);
    });
}

#[test]
fn on_one_full_disk_rm_and_gc_make_room_after_the_indexer_has_tried() {
    one_full_disk(|w, disk| {
        w.try_ctl(&["log"]);
        disk.fill();
    });
}

#[test]
fn on_one_full_disk_rm_frees_space_after_an_unmount() {
    one_full_disk(|w, disk| {
        w.unmount();
        disk.fill();
        w.mount(&[]);
    });
}

/// Changes that each take one call, with the instant before each.
fn destroy(w: &Workspace, seed: u64, mut between: impl FnMut()) -> Vec<Mark> {
    let changes: [&dyn Fn() -> io::Result<()>; 6] = [
        &|| overwrite(w, "small", 10, &noise(seed + 10, 500)),
        &|| overwrite(w, "large", 1 << 20, &noise(seed + 11, 4096)),
        &|| fs::remove_file(w.path("medium")),
        &|| fs::rename(w.path("spare"), w.path("note")),
        &|| overwrite(w, "large", 2 << 20, &noise(seed + 12, 4096)),
        &|| {
            File::options()
                .write(true)
                .open(w.path("large"))?
                .set_len(3 << 20)
        },
    ];
    let mut marks = vec![mark(w)];
    for change in &changes[..1 + seed as usize % changes.len()] {
        change().unwrap();
        between();
        marks.push(mark(w));
    }
    marks
}

/// A rewind may leave paths out, if it says so. Whatever is in the tree is a version that existed.
fn assert_honest(w: &Workspace, (when, wanted): &Mark, marks: &[Mark]) {
    let (before, rewind) = (w.tree(), w.try_ctl(&["--json", "rewind", when]));
    if rewind.code == 0 {
        return assert_same(&w.tree(), wanted, "after a rewind that reported success");
    }
    let rewind = rewind.exits(3);
    for (path, item) in w.tree() {
        let has = |tree: &Tree| tree.get(&path) == Some(&item);
        assert!(
            has(&before) || marks.iter().any(|(_, tree)| has(tree)),
            "{path:?} never was {item:?}: {rewind:?}"
        );
        assert!(
            has(wanted) || rewind.out.contains(&format!("\"{}\"", path.display())),
            "{path:?} is not listed: {rewind:?}"
        );
    }
}

/// Runs `test` with the store on a disk that loses power. The workspace is on that disk too, or on
/// one that had already written everything, which is the worst that the store can meet.
fn with_power_loss(
    durability: &'static str,
    test: fn(&Workspace, &Disk, u64) -> Vec<Mark>,
    check: fn(&Workspace, &[Mark]),
) {
    for (seed, shared) in [(1, false), (5, false), (2, true), (5, true)] {
        common::run(move |w| {
            eprintln!("seed {seed}, one disk: {shared}");
            let disk = Disk::new(w, "disk");
            if shared {
                disk.hold_workspace(w);
            }
            start_on_disk(w, &[&disk.store_flag(), "--durability", durability]);
            disk.sync();
            let marks = test(w, &disk, seed);
            disk.lose_power(w);
            w.mount(&[]);
            check(w, &marks);
            w.ctl(&["verify"]);
        });
    }
}

#[test]
fn strict_durability_loses_nothing_with_the_power() {
    with_power_loss(
        "strict",
        |w, _, seed| destroy(w, seed, || ()),
        |w, marks| w.assert_rewinds(&marks[0].0, &marks[0].1),
    );
}

#[test]
fn what_a_program_has_synced_can_be_taken_back_after_power_loss() {
    let synced = |w: &Workspace, _: &Disk, seed| {
        destroy(w, seed, || {
            ["small", "large", "."]
                .iter()
                .for_each(|name| File::open(w.path(name)).unwrap().sync_all().unwrap())
        })
    };
    with_power_loss("default", synced, |w, marks| {
        marks
            .iter()
            .for_each(|(when, tree)| w.assert_rewinds(when, tree))
    });
}

#[test]
fn a_new_file_written_with_o_dsync_outlasts_power_loss() {
    common::run(|w| {
        let disk = Disk::new(w, "disk");
        disk.hold_workspace(w);
        start_on_disk(w, &[&disk.store_flag()]);
        w.sh("echo text | dd of=new oflag=dsync status=none");
        disk.lose_power(w);
        assert_eq!(w.read("new"), "text\n");
    });
}

#[test]
fn the_journal_is_synced_without_being_asked() {
    let wait = |w: &Workspace, _: &Disk, seed| {
        let marks = destroy(w, seed, || ());
        // Several times the promised second, and less than the five after which ext4 commits.
        std::thread::sleep(std::time::Duration::from_secs(3));
        marks
    };
    with_power_loss("default", wait, |w, marks| {
        w.assert_rewinds(&marks[0].0, &marks[0].1)
    });
}

#[test]
fn power_loss_never_yields_a_version_that_did_not_exist() {
    let half_synced = |w: &Workspace, disk: &Disk, seed| {
        let mut first = true;
        destroy(w, seed, || {
            if std::mem::take(&mut first) {
                disk.sync()
            }
        })
    };
    with_power_loss("default", half_synced, |w, marks| {
        assert_honest(w, &marks[0], marks)
    });
}

#[test]
fn a_journal_torn_anywhere_opens_and_yields_no_version_that_did_not_exist() {
    for seed in 0..scale("REWINDFS_SEEDS", 8) {
        common::run(move |w| {
            eprintln!("seed {seed}");
            start_on_disk(w, &[]);
            let (store, mut dice) = (w.store(), fastrand::Rng::with_seed(seed));
            let marks = destroy(w, 5, || ());
            kill_daemon();
            for segment in files(&store.join("journal"), "") {
                let file = File::options().write(true).open(segment).unwrap();
                let cut = dice.u64(..=file.metadata().unwrap().len());
                // A disk may keep the length and lose the blocks, or keep later blocks and lose this one.
                if seed % 2 == 0 {
                    file.set_len(cut)
                } else {
                    file.write_all_at(&[0; 512], cut)
                }
                .unwrap();
            }
            w.mount(&[]);
            assert_honest(w, &marks[dice.usize(..3)], &marks);
        });
    }
}

#[test]
fn a_journal_that_ends_after_any_record_yields_no_version_that_did_not_exist() {
    for kept in 1.. {
        let (done, is_whole) = std::sync::mpsc::channel();
        common::run(move |w| {
            eprintln!("{kept} records");
            w.write("large", noise(0, 1_100_000));
            w.start("", &[]);
            let (store, mut marks) = (w.store(), vec![mark(w)]);
            for block in 1..3 {
                overwrite(w, "large", block << 12, &noise(block, 100)).unwrap();
                marks.push(mark(w));
            }
            kill_daemon();
            for segment in files(&store.join("journal"), "") {
                let bytes = fs::read(&segment).unwrap();
                let end = (0..bytes.len())
                    .filter(|&at| bytes[at..].starts_with(b"RwF1"))
                    .nth(kept);
                fs::write(segment, &bytes[..end.unwrap_or(bytes.len())]).unwrap();
                done.send(end.is_none()).unwrap();
            }
            fault_injection::reboot(w);
            w.mount(&[]);
            assert_honest(w, &marks[0], &marks);
        });
        if is_whole.try_iter().all(|whole| whole) {
            break;
        }
    }
}

#[test]
fn a_torn_tail_of_the_ledger_or_a_pack_costs_nothing() {
    common::run(|w| {
        start_on_disk(w, &[]);
        let (marks, store) = (destroy(w, 5, || ()), w.store());
        kill_daemon();
        for path in [files(&store, "ledger-"), files(&store.join("packs"), "")].concat() {
            let mut bytes = fs::read(&path).unwrap();
            bytes.extend_from_within(..30);
            fs::write(path, bytes).unwrap();
        }
        w.mount(&[]);
        marks
            .iter()
            .for_each(|(when, tree)| w.assert_rewinds(when, tree));
        w.ctl(&["verify"]);
    });
}

#[test]
fn a_clock_that_steps_back_does_no_harm() {
    for (seconds, while_mounted) in [
        (600, true),
        (600, false),
        (3 * 86_400, true),
        (3 * 86_400, false),
    ] {
        common::run(move |w| {
            eprintln!("back by {seconds} s, mounted: {while_mounted}");
            let (shim, mut checkpoints) = (Shim::load(w), Vec::new());
            start_on_disk(w, &[]);
            for round in 0..4 {
                if round == 2 {
                    (!while_mounted).then(|| w.unmount());
                    shim.set_clock_back(seconds);
                    (!while_mounted).then(|| w.mount(&[]));
                }
                w.ctl(&["checkpoint", &format!("mark{round}")]);
                checkpoints.push((format!("mark{round}"), w.tree()));
                overwrite(w, "large", 1000 * round, &noise(round + 10, 5000)).unwrap();
                w.sh(&format!(
                    "echo {round} >> note; echo {round} > new{round}; rm -f small"
                ));
            }
            let (latest, tree) = (w.sh("date +@%s.%N"), w.tree());
            [2, 0, 3, 1]
                .into_iter()
                .for_each(|at| w.assert_rewinds(&checkpoints[at].0, &checkpoints[at].1));
            w.assert_rewinds(latest.trim(), &tree);
            w.ctl(&["gc"]);
            w.assert_rewinds(&checkpoints[0].0, &checkpoints[0].1);
            w.ctl(&["verify"]);
        });
    }
}

#[test]
fn work_done_unmounted_after_the_clock_stepped_back_is_not_taken_for_old() {
    common::run(|w| {
        let shim = Shim::load(w);
        w.start("echo old > note; echo old > other", &[]);
        w.ctl(&["checkpoint", "before"]);
        w.write("other", "new");
        w.unmount();
        shim.set_clock_back(600);
        w.sh("echo unseen > note; echo unseen > fresh");
        w.mount(&[]);
        w.try_ctl(&["rewind", "before"])
            .exits(3)
            .says("note: changed")
            .says("fresh: changed");
        assert_eq!(
            [w.read("note"), w.read("fresh"), w.read("other")],
            ["unseen\n", "unseen\n", "old\n"]
        );
    });
}
