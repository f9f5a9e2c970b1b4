//! Stores of every released format open whole. `tests/fixtures` has one of each, which must never change.

use crate::common;
use crate::common::Workspace;
use crate::fault_injection::{Shim, kill_daemon};

const NEWEST: u32 = 5;

fn fixture(format: u32) -> String {
    format!(
        "{}/tests/fixtures/format-{format}",
        env!("CARGO_MANIFEST_DIR")
    )
}

/// For a new format, raise `NEWEST` and run `scripts/test formats:: -- --ignored`.
#[test]
#[ignore = "writes into the checkout"]
fn write_the_fixture() {
    common::run(|w| {
        // In 2020, so that it lies in the past on any machine.
        Shim::load(w).set_clock_back(
            std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() as i64 - 1_600_000_000,
        );
        w.start(
            "mkdir dir; seq 300 > dir/numbers; echo first > note; ln -s note link; chmod 640 note",
            &[],
        );
        let store = w.store();
        w.sh("overlayctl checkpoint one; echo second > note; mv dir moved; rm -r moved link; overlayctl log");
        w.sh("overlayctl checkpoint two; rm note");
        kill_daemon();
        w.command("bash")
            .current_dir(store)
            .args([
                "-ec",
                r#"mkdir -p "$0"; cp -r format ledger-1 packs journal "$0""#,
                &fixture(NEWEST),
            ])
            .status()
            .unwrap();
    });
}

/// Copies the fixture to where the shim watches, and returns the flag that names it.
fn install(w: &Workspace, format: u32) -> String {
    w.sh(&format!(
        "rm -rf ~/.local/old; mkdir -p ~/.local; cp -r '{}' ~/.local/old",
        fixture(format)
    ));
    format!("--store={}/.local/old", w.home.display())
}

#[track_caller]
fn assert_whole(w: &Workspace) {
    w.ctl(&["verify"]);
    assert_eq!(
        w.ctl(&["show", "two", "note"]).out,
        "second\n",
        "this version is in the journal"
    );
    // The directory is not the one that the store covered, and a rewind says so.
    w.try_ctl(&["rewind", "one"])
        .exits(3)
        .says("History cannot restore 1 path");
    assert_eq!(
        w.sh("cat link; stat -c %a note; seq 300 | cmp - dir/numbers; ls"),
        "first\n640\ndir\nlink\nnote\n"
    );
    assert_eq!(
        w.sh("cat ~/.local/old/format"),
        format!("rewindfs store format {NEWEST}\n")
    );
}

#[test]
fn a_store_of_each_format_is_read() {
    for format in 1..=NEWEST {
        common::run(move |w| {
            w.mount(&[&install(w, format)]);
            assert_whole(w);
        });
    }
}

#[test]
fn old_and_new_entries_live_together_and_outlast_a_rewrite() {
    common::run(|w| {
        w.configure("[retention]\nhistory = '100 years'\nthin_after = '100 years'\n");
        w.mount(&[&install(w, 1)]);
        w.sh("echo new > added; overlayctl checkpoint three; rm added");
        w.ctl(&["gc"]);
        assert_eq!(w.ctl(&["show", "three", "added"]).out, "new\n");
        assert_whole(w);
    });
}

#[test]
fn an_upgrade_survives_a_kill_at_any_call() {
    common::run(|w| {
        let shim = Shim::load(w);
        // The format file is replaced in the first few calls. The rest index the old journal.
        let stride = common::scale("REWINDFS_STRIDE", 37) as usize;
        for call in (1..10).chain((10..).step_by(stride)) {
            let store = install(w, 1);
            shim.kill_at(call);
            w.try_ctl(&["mount", &store]);
            let was_killed = shim.disarm();
            kill_daemon();
            w.mount(&[&store]);
            assert_whole(w);
            w.unmount();
            w.sh("rm -r ./*");
            if !was_killed {
                return assert!(call > 5, "the shim saw too few calls");
            }
        }
    });
}
