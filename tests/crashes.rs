//! Killing the daemon loses nothing, wherever it is. `REWINDFS_KILLS` is the number of kills under
//! load, and `REWINDFS_FIRST_SEED` chooses others.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use crate::common::random::Chaos;
use crate::common::{self, Ran, Workspace, assert_same, eventually, now, scale, snapshot};
use crate::fault_injection::{Mark, Shim, in_role, kill_daemon, kill_worker, mark, noise};
use nix::sys::signal::{Signal, kill};
use parking_lot::RwLock;

const KILLS_PER_WORKSPACE: u64 = 10;

fn pause(dice: &mut fastrand::Rng, most_millis: u64) {
    thread::sleep(Duration::from_micros(dice.u64(..most_millis * 1000)));
}

/// A store to a mapping of a dead mount would end this process with SIGBUS.
fn step_without_mapping(lane: &mut Chaos) -> Option<i32> {
    while lane.dice.clone().u8(..44) == 17 {
        lane.dice.u8(..);
    }
    lane.step()
}

/// Runs the lanes in parallel, marks an instant among their changes, and a little later calls `strike`.
/// Also returns what led up to each later change that found the mount broken.
fn under_load(
    bare: &Path,
    lanes: &mut [Chaos],
    dice: &mut fastrand::Rng,
    strike: fn(),
) -> (Mark, Vec<String>) {
    let (still, stop) = (RwLock::new(()), AtomicBool::new(false));
    thread::scope(|scope| {
        let work = |lane: &mut Chaos| {
            let mut errors = Vec::new();
            while !stop.load(SeqCst) {
                let _moving = still.read();
                let from = lane.trace.len();
                let is_broken =
                    matches!(step_without_mapping(lane), Some(libc::EIO | libc::ENOTCONN));
                // A file that is open but has no name dies with the worker.
                if is_broken
                    && !lane.trace[from..]
                        .iter()
                        .any(|line| line.contains("(open file"))
                {
                    errors.push(lane.trace[from.saturating_sub(12)..].join("\n"));
                }
            }
            // The change in flight fails if it is an exchange, or if the kernel was just copying its bytes.
            errors.into_iter().skip(1)
        };
        let threads: Vec<_> = lanes
            .iter_mut()
            .map(|lane| scope.spawn(move || work(lane)))
            .collect();
        pause(dice, 10);
        let passed = still.write();
        let marked = (now(), snapshot(bare));
        drop(passed);
        pause(dice, 20);
        strike();
        stop.store(true, SeqCst);
        (
            marked,
            threads
                .into_iter()
                .flat_map(|thread| thread.join().unwrap())
                .collect(),
        )
    })
}

fn kills_under_load(whole_daemon: bool) {
    let first = scale("REWINDFS_FIRST_SEED", 0);
    for seed in first..first + scale("REWINDFS_KILLS", 40).div_ceil(2 * KILLS_PER_WORKSPACE) {
        (if seed % 2 == 0 {
            common::run
        } else {
            common::run_as_user
        })(move |w: &mut Workspace| {
            eprintln!("seed {seed}");
            // Marks are taken from the real files, which outlast the mount.
            let dir = File::open(&w.dir).unwrap();
            let bare = PathBuf::from(format!("/proc/thread-self/fd/{}/.", dir.as_raw_fd()));
            let (mut dice, mut marks) = (
                fastrand::Rng::with_seed(seed),
                vec![w.start("mkdir 0 1 2", &[])],
            );
            let mut lanes =
                [0, 1, 2].map(|lane| Chaos::new(&w.path(lane.to_string()), 3 * seed + lane));
            for _ in 0..KILLS_PER_WORKSPACE {
                let (passed, errors) = under_load(
                    &bare,
                    &mut lanes,
                    &mut dice,
                    if whole_daemon {
                        kill_daemon
                    } else {
                        kill_worker
                    },
                );
                marks.push(passed);
                if whole_daemon {
                    lanes.iter_mut().for_each(Chaos::close_files);
                    w.mount(&[]);
                } else {
                    assert!(errors.is_empty(), "{}", errors[0]);
                }
            }
            marks.push((now(), snapshot(&bare)));
            dice.shuffle(&mut marks);
            for (when, tree) in &marks {
                w.ctl(&["rewind", when]);
                assert_same(&snapshot(&bare), tree, &format!("after rewind {when}"));
                assert_same(
                    &w.tree(),
                    tree,
                    &format!("through the mount, after rewind {when}"),
                );
            }
            w.ctl(&["verify"]);
        });
    }
}

#[test]
fn a_worker_killed_under_load_loses_no_instant() {
    kills_under_load(false);
}

#[test]
fn a_daemon_killed_under_load_loses_no_instant() {
    kills_under_load(true);
}

/// Changes of each kind that the store keeps in its own way: inline, held, and names only.
fn edit(w: &Workspace, round: u64) {
    w.write("small", noise(round, 3000));
    w.write("new", noise(round + 1000, 70_000));
    fs::rename(w.path("new"), w.path("large")).unwrap();
    w.write(&format!("file-{}", round % 3), round.to_string());
}

/// Kills at the first change to the store that `act` makes, then at a later one, and so on to
/// past the last. `REWINDFS_STRIDE=1` leaves none out.
fn kills_in_turn(act: fn(&Workspace, &dyn Fn()), recover: fn(&Workspace)) {
    common::run(move |w| {
        let (shim, mut dice) = (
            Shim::load(w),
            fastrand::Rng::with_seed(scale("REWINDFS_FIRST_SEED", 0)),
        );
        let start = w.start("echo first > small", &[]);
        let (mut nth, mut kills, mut misses) = (1, 0, 0);
        loop {
            eprintln!("call {nth}");
            let before = mark(w);
            edit(w, nth);
            let after = mark(w);
            act(w, &|| shim.kill_at(nth));
            let struck = shim.disarm();
            recover(w);
            assert_same(&w.tree(), &after.1, "after the kill");
            w.assert_rewinds(&before.0, &before.1);
            // The indexer also runs by itself, and may have done the work before the shim was armed.
            misses = if struck { 0 } else { misses + 1 };
            match misses {
                0 => (),
                3.. => break,
                _ => continue,
            }
            (nth, kills) = (
                nth + dice.u64(1..=scale("REWINDFS_STRIDE", 2 + nth / 3)),
                kills + 1,
            );
        }
        assert!(kills >= 5, "only {kills} kills");
        w.assert_rewinds(&start.0, &start.1);
        w.ctl(&["verify"]);
    });
}

#[test]
fn a_kill_during_indexing_loses_nothing() {
    let index = |w: &Workspace, arm: &dyn Fn()| {
        arm();
        w.ctl(&["log"]);
    };
    kills_in_turn(index, |_| ());
}

#[test]
fn a_kill_during_recovery_loses_nothing() {
    let recover = |w: &Workspace, arm: &dyn Fn()| {
        kill_daemon();
        arm();
        w.try_ctl(&["mount"]);
    };
    kills_in_turn(recover, |w| {
        kill_daemon();
        w.mount(&[]);
    });
}

#[test]
fn a_kill_during_gc_loses_nothing() {
    let collect = |w: &Workspace, arm: &dyn Fn()| {
        w.ctl(&["log"]);
        arm();
        w.ctl(&["gc"]);
    };
    kills_in_turn(collect, |_| ());
}

fn spawn_ctl(w: &Workspace, args: &[&str]) -> Child {
    let mut command = w.command("overlayctl");
    command
        .current_dir(&w.home)
        .arg("-C")
        .arg(&w.dir)
        .args(args)
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    command.spawn().unwrap()
}

fn outcome(child: Child) -> Ran {
    child.wait_with_output().unwrap().into()
}

/// Two trees that differ by edits, moves, links and whole directories. The second is in place.
fn two_trees(w: &Workspace) -> [Mark; 2] {
    let setup =
        "mkdir kept gone moved; for n in $(seq 12); do for d in kept gone moved; do seq $n 900 > $d/$n; done; done
        seq 400000 > large; ln kept/1 link";
    let first = w.start(setup, &[]);
    w.sh("rm -r gone link; mv moved there; mkdir new; for n in $(seq 12); do echo edit >> kept/$n; echo $n > new/$n; done
        mv kept/2 swap; mv kept/3 kept/2; mv swap kept/3; echo edit | dd of=large bs=1 seek=9000 conv=notrunc");
    [first, mark(w)]
}

/// Rewinds to and fro, and has `strike` interrupt each time, once the goal is on disk.
fn interrupted_rewinds(strike: fn(&Workspace, &mut Child)) {
    common::run(move |w| {
        let (trees, mut dice) = (
            two_trees(w),
            fastrand::Rng::with_seed(scale("REWINDFS_FIRST_SEED", 0)),
        );
        let (goal, mut interrupted) = (w.store().join("rewind"), 0);
        for (when, tree) in trees.iter().cycle().take(200) {
            let before = mark(w);
            let mut rewind = spawn_ctl(w, &["rewind", when]);
            while !goal.exists() && rewind.try_wait().unwrap().is_none() {
                thread::sleep(Duration::from_micros(200));
            }
            pause(&mut dice, 40);
            interrupted += u64::from(goal.exists());
            strike(w, &mut rewind);
            eprintln!("{:?}", outcome(rewind));
            eventually("the rewind is finished", || !goal.exists());
            assert_same(&w.tree(), tree, "after the interrupted rewind");
            if interrupted == scale("REWINDFS_KILLS", 40) / 6 {
                w.assert_rewinds(&before.0, &before.1);
                w.ctl(&["verify"]);
                return;
            }
        }
        panic!("only {interrupted} rewinds were interrupted");
    });
}

#[test]
fn a_rewind_whose_command_is_killed_is_finished() {
    interrupted_rewinds(|_, rewind| rewind.kill().unwrap());
}

#[test]
fn a_rewind_whose_worker_is_killed_is_finished() {
    interrupted_rewinds(|_, _| kill_worker());
}

#[test]
fn a_rewind_whose_daemon_is_killed_is_finished_by_the_next_mount() {
    interrupted_rewinds(|w, _| {
        kill_daemon();
        w.mount(&[]);
    });
}

#[test]
fn a_rewind_that_meets_an_unmount_ends_first() {
    interrupted_rewinds(|w, _| {
        w.ctl(&["unmount", "--force"]);
        w.mount(&[]);
    });
}

#[test]
fn a_rewind_killed_with_nothing_mounted_ends_wholly_before_or_wholly_after() {
    common::run(|w| {
        let (shim, trees, mut dice) = (Shim::load(w), two_trees(w), fastrand::Rng::with_seed(0));
        let mut nth = 1;
        loop {
            let before = w.tree();
            let (when, tree) = &trees[usize::from(before == trees[0].1)];
            w.unmount();
            shim.kill_at(nth);
            w.try_ctl(&["rewind", when]);
            let struck = shim.disarm();
            w.mount(&[]);
            if w.tree() != before || !struck {
                assert_same(&w.tree(), tree, &format!("after a kill at call {nth}"));
            }
            if !struck {
                break;
            }
            nth += dice.u64(1..=scale("REWINDFS_STRIDE", 60));
        }
        trees
            .iter()
            .for_each(|(when, tree)| w.assert_rewinds(when, tree));
    });
}

#[test]
fn a_shell_with_an_open_file_outlives_a_killed_worker_and_a_restart() {
    common::run_as_both(|w| {
        let start = w.start("mkdir -p deep/er", &[]);
        let script = "cd deep/er; exec 3>log; while read -r line; do echo $line >&3; echo $line > last; cat last; done";
        let mut shell = w
            .command("bash")
            .args(["-ec", script])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let (mut input, mut output) = (
            shell.stdin.take().unwrap(),
            BufReader::new(shell.stdout.take().unwrap()).lines(),
        );
        let mut marks = vec![start];
        for (line, role, signal) in [
            ("one", "worker", Signal::SIGKILL),
            ("two", "background", Signal::SIGHUP),
        ]
        .repeat(2)
        {
            writeln!(input, "{line}").unwrap();
            assert_eq!(output.next().unwrap().unwrap(), line);
            marks.push(mark(w));
            let old = w.worker();
            kill(in_role(role)[0], signal).unwrap();
            eventually("another worker serves", || w.worker() != old);
        }
        writeln!(input, "end").unwrap();
        drop(input);
        assert!(shell.wait().unwrap().success());
        assert_eq!(w.read("deep/er/log"), "one\ntwo\none\ntwo\nend\n");
        marks
            .iter()
            .rev()
            .for_each(|(when, tree)| w.assert_rewinds(when, tree));
    });
}

#[test]
fn no_caller_is_left_hanging_when_no_worker_can_be_kept_alive() {
    common::run_as_both(|w| {
        let (when, tree) = w.start("echo old > file", &[]);
        w.write("file", "new");
        let (format, mut open) = (
            w.store().join("format"),
            File::options().append(true).open(w.path("file")).unwrap(),
        );
        let sound = fs::read(&format).unwrap();
        fs::write(&format, "no worker accepts this").unwrap();
        let worker = in_role("worker");
        kill_worker();
        eventually("the worker ends", || {
            !in_role("worker").contains(&worker[0])
        });
        open.write_all(b"unsaved").unwrap_err();
        eventually("the directory is uncovered", || !w.is_mounted());
        assert_eq!(w.read("file"), "new");

        fs::write(format, sound).unwrap();
        w.mount(&[]);
        w.assert_rewinds(&when, &tree);
    });
}

#[test]
fn rewinds_that_race_with_each_other_take_turns() {
    common::run(|w| {
        let trees = two_trees(w);
        for _ in 0..3 {
            let rewinds = [0, 1, 0, 1].map(|which| spawn_ctl(w, &["rewind", &trees[which].0]));
            rewinds
                .into_iter()
                .for_each(|rewind| _ = outcome(rewind).exits(0));
            assert!(
                trees.iter().any(|(_, tree)| *tree == w.tree()),
                "the trees were mixed"
            );
        }
    });
}

#[test]
fn a_rewind_that_starts_during_an_unmount_happens_wholly_or_not_at_all() {
    common::run(|w| {
        let (trees, mut dice) = (two_trees(w), fastrand::Rng::with_seed(0));
        for _ in 0..10 {
            let before = w.tree();
            let (when, tree) = &trees[usize::from(before == trees[0].1)];
            let unmount = spawn_ctl(w, &["unmount", "--force"]);
            pause(&mut dice, 15);
            let rewind = w.try_ctl(&["rewind", when]);
            eprintln!("{rewind:?} {:?}", outcome(unmount));
            if w.is_mounted() {
                w.unmount();
            }
            w.mount(&[]);
            assert_same(
                &w.tree(),
                if rewind.code == 0 || w.tree() != before {
                    tree
                } else {
                    &before
                },
                "after the race",
            );
        }
        trees
            .iter()
            .for_each(|(when, tree)| w.assert_rewinds(when, tree));
    });
}

#[test]
fn rewinds_that_race_with_writers_corrupt_no_history() {
    common::run(|w| {
        let mut marks = vec![w.start("mkdir 0 1", &[])];
        let mut lanes = [0, 1].map(|lane| Chaos::new(&w.path(lane.to_string()), lane));
        for round in 0..4 {
            let (stop, when) = (&AtomicBool::new(false), &marks[round / 2].0);
            let rewind = thread::scope(|scope| {
                for lane in &mut lanes {
                    scope.spawn(move || {
                        for _ in (0..400).take_while(|_| !stop.load(SeqCst)) {
                            step_without_mapping(lane);
                        }
                    });
                }
                thread::sleep(Duration::from_millis(30));
                let rewind = w.try_ctl(&["rewind", when]);
                stop.store(true, SeqCst);
                rewind
            });
            assert!([0, 3].contains(&rewind.code), "{rewind:?}");
            // A writer may have taken both the old and the new name of something that was on its way.
            let has_strays = fs::remove_dir_all(w.path(".rewindfs-moving")).is_ok();
            assert!(!has_strays || rewind.code == 3, "{rewind:?}");
            marks.push(mark(w));
        }
        marks
            .iter()
            .for_each(|(when, tree)| w.assert_rewinds(when, tree));
        w.ctl(&["verify"]);
    });
}
