//! No command exits 0 unless it did what it was asked.

use crate::common::{self, run, run_as_user};

#[test]
fn a_wrong_command_line_exits_2_unless_it_is_a_hooks() {
    run_as_user(|w| {
        w.start("", &[]);
        for args in [
            &["rewind", "hook", "--wrong"][..],
            &["log", "--wrong", "hook"],
            &["hooks"],
            &["checkpoint", "10m"],
            &["revert"],
            &["rewind", "10 fortnights ago or so"],
            &["reload", "--quota", "lots"],
            &["rules", "add", "sometimes", "x"],
        ] {
            let ran = w.try_ctl(args);
            assert!(
                ran.code == 2 || (args[0] == "rewind" && ran.code == 1),
                "{args:?}: {ran:?}"
            );
        }
        w.try_ctl(&["hook", "claude", "--wrong"]).exits(0);
    });
}

#[test]
fn whatever_needs_missing_bytes_says_so() {
    run_as_user(|w| {
        w.start("seq 5000 > f", &[]);
        w.sh("echo other > f");
        let (step, store) = (w.steps().remove(0), w.store());
        w.unmount();
        crate::fault_injection::files(&store.join("packs"), "")
            .iter()
            .for_each(|pack| std::fs::write(pack, "").unwrap());
        for args in [
            &["diff", "start"][..],
            &["diff", "start", "--stat"],
            &["--json", "diff", "start"],
            &["diff", &step],
            &["show", "start", "f"],
            &["export", "start", "../copy"],
            &["drill", "start"],
            &["verify"],
            &["revert", &step],
            &["undo"],
            &["rewind", "start"],
        ] {
            let ran = w.try_ctl(args);
            assert!([1, 3].contains(&ran.code), "{args:?}: {ran:?}");
        }
        assert_eq!(w.read("f"), "other\n");
    });
}

#[test]
fn an_agents_revert_is_rolled_back_when_its_check_fails() {
    run_as_user(|w| {
        w.start("echo old > f", &[]);
        w.agent(&[], "echo new > f; overlayctl revert a1 --check false")
            .exits(1)
            .says("has been undone");
        assert_eq!(w.read("f"), "new\n");
    });
}

#[test]
fn naming_what_is_not_there_fails() {
    run_as_user(|w| {
        w.start("", &[]);
        for args in [
            &["purge", "nothing", "--yes"][..],
            &["show", "now", "nothing"],
            &["rewind", "start", "nothing"],
            &["undo"],
            &["redo"],
            &["diff", "s99"],
        ] {
            w.try_ctl(args).exits(1);
        }
        w.ctl(&["diff", "start", "--", "nothing"])
            .says("check the spelling");
    });
}

#[test]
fn an_age_from_before_history_means_the_start_for_commands_that_only_look() {
    run(|w| {
        w.start("echo old > f", &[]);
        w.sh("echo new > f");
        w.ctl(&["diff", "10m"]).says("+new").says("start");
        assert_eq!(w.ctl(&["show", "10m", "f"]).says("start").out, "old\n");
        w.ctl(&["export", "10m", "../copy"]).says("start");
        w.try_ctl(&["rewind", "10m"]).exits(1).says("start");
        let terminal = common::terminal::Terminal::open(w);
        terminal.start("overlayctl rewind 10m");
        terminal.shows("History does not reach that far back");
        terminal.shows("[y/N]");
        terminal.press(&["y", "Enter"]);
        terminal.shows("exit=0");
        assert_eq!(w.read("f"), "old\n");
    });
}

#[test]
fn a_label_that_cannot_be_set_is_only_a_note() {
    run(|w| {
        w.sh("echo text > f; setfattr -n security.selinux -v user_u:object_r:etc_t:s0 f");
        crate::fault_injection::Shim::load(w);
        w.mount(&[]);
        w.sh("rm f");
        w.ctl(&["rewind", "start"]).says("SELinux label of f");
        assert_eq!(w.read("f"), "text\n");
    });
}
