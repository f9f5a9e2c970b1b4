//! Restores while other programs write, lock or hold the same files.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Stdio};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use crate::common::terminal::Terminal;
use crate::common::{Ran, Workspace, eventually, run, run_as_user};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

/// Starts Python, and returns once it has run `setup`. It ends when its input is closed.
fn hold(w: &Workspace, setup: &str) -> Child {
    let script = format!(
        "import fcntl, mmap, os, sqlite3, sys\nos.chdir('/')\n{setup}\nprint(flush=True)\nsys.stdin.read()"
    );
    let mut command = w.command("python3");
    command
        .args(["-c", &script])
        .arg(&w.dir)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped());
    let mut child = command.spawn().unwrap();
    assert_eq!(
        BufReader::new(child.stdout.take().unwrap())
            .lines()
            .next()
            .unwrap()
            .unwrap(),
        ""
    );
    child
}

fn release(mut child: Child) {
    drop(child.stdin.take());
    assert!(child.wait().unwrap().success());
}

#[test]
fn a_directory_with_a_locked_or_mapped_file_is_not_mounted() {
    for setup in [
        "db = sqlite3.connect(sys.argv[1] + '/db'); db.execute('pragma journal_mode=wal'); db.execute('create table t(x)')",
        "f = open(sys.argv[1] + '/f', 'r+'); fcntl.flock(f, fcntl.LOCK_EX)",
        "f = open(sys.argv[1] + '/f', 'r+'); fcntl.lockf(f, fcntl.LOCK_SH)",
        "f = open(sys.argv[1] + '/f', 'r+'); m = mmap.mmap(f.fileno(), 0)",
    ] {
        run_as_user(move |w| {
            w.write("f", "text");
            let holder = hold(w, setup);
            w.try_ctl(&["mount"])
                .exits(1)
                .says(&holder.id().to_string())
                .says("locks do not cross");
            assert!(!w.is_mounted());
            release(holder);
            w.mount(&[]);
        });
    }
}

#[test]
fn a_lock_taken_beneath_the_mount_keeps_the_mount_away_from_the_file() {
    run_as_user(|w| {
        w.sh("echo text > f; touch app.lock");
        let script = "read -r _; exec 3< f 4< app.lock; flock 3; flock 4; echo; read -r _ || true";
        let mut command = w.command("bash");
        let mut beneath = command
            .args(["-ec", script])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        w.mount(&[]);
        writeln!(beneath.stdin.as_ref().unwrap()).unwrap();
        BufReader::new(beneath.stdout.take().unwrap())
            .lines()
            .next();
        w.try_sh("echo more >> f").exits(1).says("busy");
        w.try_sh("rm f").exits(1).says("busy");
        eventually("the lock file is refused", || {
            w.try_sh("flock -n app.lock true").code != 0
        });
        release(beneath);
        w.sh("flock -n app.lock true; echo more >> f");
    });
}

#[test]
fn a_revert_never_overwrites_a_save() {
    run_as_user(|w| {
        w.start("seq 200 > f", &[]);
        let (is_over, began) = (AtomicBool::new(false), Mutex::new(Instant::now()));
        let (saves, reverts) = std::thread::scope(|scope| {
            let saver = scope.spawn(|| {
                let mut saves = 0;
                while !is_over.load(Ordering::Relaxed) {
                    let mut file = File::options().append(true).open(w.path("f")).unwrap();
                    file.write_all(format!("save {saves}\n").as_bytes())
                        .unwrap();
                    saves += 1;
                    // The pauses grow during a revert, so that one of its tries fits on any machine.
                    let pause = began.lock().unwrap().elapsed() / 3;
                    std::thread::sleep(pause.max(Duration::from_millis(5)));
                }
                saves
            });
            let reverts = scope.spawn(|| {
                for round in 0..10 {
                    // In place and of the same length, so that the edit itself loses no save.
                    let at = 27 + 9 * round;
                    let edit =
                        format!("printf X | dd of=f bs=1 seek={at} conv=notrunc status=none");
                    w.agent(&[], &edit).exits(0);
                    let steps = w.json(&["log", "--actor", "bot", "-n", "1"]);
                    *began.lock().unwrap() = Instant::now();
                    w.ctl(&["revert", steps[0]["id"].as_str().unwrap()]);
                }
            });
            let reverts = reverts.join();
            is_over.store(true, Ordering::Relaxed);
            (saver.join().unwrap(), reverts)
        });
        reverts.unwrap();
        assert!(saves > 10);
        let saves: String = (0..saves).map(|save| format!("save {save}\n")).collect();
        assert_eq!(w.read("f"), w.sh("seq 200") + &saves);
    });
}

#[test]
fn work_that_arrives_while_the_question_is_open_is_kept_and_named() {
    run(|w| {
        w.start("echo old > a; echo old > b", &[]);
        w.sh("echo new > a; echo new > b");
        let terminal = Terminal::open(w);
        terminal.start("overlayctl rewind start");
        terminal.shows("Rewind? [y/N]");
        w.sh("echo newer > b; echo newer > c");
        // The open question holds up no other command.
        w.sh("timeout 20 overlayctl checkpoint; timeout 20 overlayctl gc; timeout 20 overlayctl rewind start -n");
        terminal.press(&["y", "Enter"]);
        let screen = terminal.shows("exit=3");
        let (_, named) = screen
            .split_once("changed after the plan was made")
            .expect(&screen);
        assert!(
            screen.contains("b: it was changed after") && named.contains("  c"),
            "{screen}"
        );
        assert_eq!(w.sh("cat a b c"), "old\nnewer\nnewer\n");
    });
}

#[test]
fn undo_asks_before_it_takes_back_anyones_work_and_keeps_a_later_save() {
    run(|w| {
        w.start("echo old > f", &[]);
        w.sh("echo mine > f");
        let terminal = Terminal::open(w);
        terminal.start("overlayctl undo");
        terminal.shows("Undo? [y/N]");
        w.sh("echo later > f");
        terminal.press(&["y", "Enter"]);
        terminal.shows("exit=3");
        assert_eq!(w.read("f"), "later\n");
        w.agent(&[], "rm f").exits(0);
        terminal.start("overlayctl undo");
        assert!(terminal.shows("Undo? [y/N]").contains("by bot"));
        terminal.press(&["y", "Enter"]);
        terminal.shows("exit=0");
        assert_eq!(w.read("f"), "later\n");
    });
}

#[test]
fn undo_passes_over_a_server_that_appends_to_an_ignored_log() {
    run_as_user(|w| {
        w.start(
            "git init -q; echo '*.log' > .gitignore; echo one > dev.log; echo text > f",
            &[],
        );
        w.agent(&[], "rm f").exits(0);
        w.sh("echo two >> dev.log");
        w.ctl(&["undo"]).says("Passed over");
        assert_eq!(w.sh("cat f dev.log"), "text\none\ntwo\n");
        w.sh("echo other > dev.log");
        w.ctl(&["undo"]);
        assert_eq!(w.read("dev.log"), "one\ntwo\n");
    });
}

#[test]
fn undo_keeps_the_appends_that_it_passes_over_or_says_that_they_go() {
    for (steps, said, left) in [
        (
            &["rm f; echo own >> a.log"][..],
            "added to a.log stays",
            "one\nown\nlater\n",
        ),
        (
            &["rm a.log", "rm f", "echo new > a.log"],
            "added to a.log stays",
            "new\nlater\n",
        ),
        (
            &["rm f; echo rewritten > a.log"],
            "also takes back",
            "one\n",
        ),
    ] {
        run_as_user(move |w| {
            w.start(
                "git init -q; echo '*.log' > .gitignore; echo one > a.log; echo text > f",
                &[],
            );
            steps.iter().for_each(|step| _ = w.sh(step));
            w.sh("echo later >> a.log");
            w.ctl(&["undo"]).says(said);
            assert_eq!([w.read("f"), w.read("a.log")], ["text\n", left]);
        });
    }
}

/// Starts a rewind that has thousands of files to bring back, and returns once it is under way.
fn long_rewind(w: &Workspace) -> Child {
    w.start("mkdir d; cd d; seq 3000 | xargs touch", &[]);
    w.sh("rm d/*");
    let mut command = w.command("overlayctl");
    let child = command
        .args(["rewind", "start"])
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let goal = w.store().join("rewind");
    eventually("the rewind begins", || goal.exists());
    child
}

#[test]
fn an_interrupted_rewind_is_finished_before_the_command_ends() {
    run_as_user(|w| {
        let rewind = long_rewind(w);
        kill(Pid::from_raw(rewind.id() as i32), Signal::SIGINT).unwrap();
        Ran::from(rewind.wait_with_output().unwrap())
            .exits(0)
            .says("finishing first");
        assert_eq!(w.sh("ls d | wc -l"), "3000\n");
        assert!(!w.store().join("rewind").exists());
    });
}

#[test]
fn finishing_a_killed_rewind_spares_newer_work() {
    run_as_user(|w| {
        let mut rewind = long_rewind(w);
        kill(Pid::from_raw(rewind.id() as i32), Signal::SIGSTOP).unwrap();
        w.sh("echo newer > made-since");
        rewind.kill().unwrap();
        rewind.wait().unwrap();
        let goal = w.store().join("rewind");
        eventually("the daemon finishes it", || !goal.exists());
        assert_eq!(w.sh("ls d | wc -l; cat made-since"), "3000\nnewer\n");
    });
}

#[test]
fn a_rewind_names_programs_that_hold_a_restored_file() {
    run_as_user(|w| {
        w.start("echo old > open; echo old > mapped; echo old > read", &[]);
        w.sh("for name in *; do echo new > $name; done");
        let holder = hold(
            w,
            "os.chdir(sys.argv[1]); a = open('open', 'r+'); b = open('read')\nwith open('mapped', 'r+') as f: m = mmap.mmap(f.fileno(), 0)",
        );
        let report = w.json(&["rewind", "start"]);
        assert_eq!(report["held_open"][0]["pid"], holder.id());
        assert_eq!(
            report["held_open"][0]["paths"],
            serde_json::json!(["mapped", "open"])
        );
        release(holder);
    });
}

#[test]
fn a_container_that_bound_the_directory_first_is_named_and_its_changes_are_noticed() {
    run(|w| {
        w.sh("echo old > f; mkdir ~/inside");
        let script = r#"mount --bind "$0" ~/inside; cd /; echo; read -r _; echo new > ~/inside/f"#;
        let mut command = w.command("unshare");
        command
            .args(["--mount", "--propagation", "private", "bash", "-c", script])
            .arg(&w.dir);
        let mut container = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        BufReader::new(container.stdout.take().unwrap())
            .lines()
            .next();
        w.ctl(&["mount"])
            .says("NOT PROTECTED")
            .says(&container.id().to_string());
        w.ctl(&["checkpoint", "before"]);
        std::thread::sleep(Duration::from_millis(30));
        release(container);
        w.try_ctl(&["rewind", "before"]).exits(3).says("f");
    });
}

#[test]
fn unmounting_under_a_busy_writer_leaves_no_change_unsaved() {
    run_as_user(|w| {
        let (start, before) = w.start("echo old > f", &[]);
        let mut writer = w
            .command("bash")
            .args(["-c", "while echo more >> f; do :; done"])
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        eventually("it writes", || w.read("f").len() > 100);
        w.ctl(&["unmount", "--force"]);
        writer.wait().unwrap();
        w.assert_rewinds(&start, &before);
    });
}

#[test]
fn a_wait_for_a_stopped_daemon_says_so() {
    run_as_user(|w| {
        w.start("", &[]);
        let worker = w.worker();
        crate::common::freeze(worker);
        let mut status = w.command("overlayctl");
        let mut status = status
            .current_dir(&w.home)
            .arg("-C")
            .arg(&w.dir)
            .arg("status")
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(status.stderr.take().unwrap())
            .lines()
            .map(Result::unwrap);
        assert!(lines.any(|line| line.contains(&format!("kill -CONT {worker}"))));
        kill(worker, Signal::SIGCONT).unwrap();
        status.wait().unwrap();
    });
}
