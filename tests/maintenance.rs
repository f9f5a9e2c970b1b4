//! Dropping history takes only what was asked for, and gets in nobody's way.

use std::io::Read;
use std::process::Stdio;

use crate::common::{Ran, run_as_user};

#[test]
fn a_retention_that_could_be_minutes_or_months_is_refused() {
    run_as_user(|w| {
        for age in ["6M", "6m", "6ms", "1y6m", "1 year 6m"] {
            w.configure(&format!("retention.history = \"{age}\""));
            w.try_ctl(&["mount"]).exits(1).says("6mo");
        }
        for age in ["6mo", "6 months", "1 year"] {
            w.configure(&format!("retention.history = \"{age}\""));
            w.mount(&[]);
            w.unmount();
        }
    });
}

#[test]
fn gc_keeps_the_checkpoint_that_it_stops_at() {
    run_as_user(|w| {
        w.start("echo one > f", &[]);
        w.sh("echo two > f; overlayctl checkpoint mark; echo three > f");
        w.ctl(&["gc", "--before", "mark"]);
        w.ctl(&["rewind", "mark"]);
        assert_eq!(w.read("f"), "two\n");
    });
}

#[test]
fn a_reader_keeps_its_history_while_gc_drops_it() {
    run_as_user(|w| {
        w.start(
            "for name in $(seq 40); do seq $name 9000 | sed s/^/$name-/ > f$name; done",
            &[],
        );
        w.sh("rm f*");
        let whole = w.ctl(&["diff", "start"]).out;
        let mut command = w.command("overlayctl");
        let mut diff = command
            .args(["diff", "start"])
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        // It has begun, and waits at the full pipe.
        let mut first = [0];
        diff.stdout
            .as_mut()
            .unwrap()
            .read_exact(&mut first)
            .unwrap();
        w.ctl(&["gc", "--before", "now"]);
        assert!(Ran::from(diff.wait_with_output().unwrap()).exits(0).out == whole[1..]);
    });
}

#[test]
fn churn_in_a_cache_never_fails_a_save_or_drops_source_history() {
    run_as_user(|w| {
        w.start("echo old > f; mkdir node_modules", &["--quota", "4M"]);
        w.sh("echo new > f; cd node_modules; for round in $(seq 6); do seq -f \"$RANDOM-%0240g\" 1200 > ~/names; xargs touch < ~/names; xargs rm < ~/names; echo $round > ../f; done");
        w.ctl(&["rewind", "start", "f"]);
        assert_eq!(w.read("f"), "old\n");
    });
}

#[test]
fn status_gives_one_command_that_frees_a_store_full_of_ignored_output() {
    run_as_user(|w| {
        w.start(
            "git init -q; echo build/ > .gitignore; echo old > f; mkdir build",
            &["--quota", "8M"],
        );
        w.sh("echo new > f");
        w.try_sh("for _ in $(seq 40); do head -c 1M /dev/urandom > build/out; done")
            .says("No space left");
        let status = w.json(&["status"]);
        w.sh(status["make_room"].as_str().unwrap());
        w.sh("head -c 1M /dev/urandom > build/out; rm -r build; echo newer > f");
        w.ctl(&["rewind", "start", "f"]);
        assert_eq!(w.read("f"), "old\n");
    });
}
