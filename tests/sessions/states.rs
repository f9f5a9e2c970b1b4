//! What has become of each prompt, ranges of them, and what plans say of them.

use crate::common::agent::each;
use crate::common::terminal::Terminal;
use crate::common::{Workspace, run};

/// The first letters of the prompts' states, oldest first.
fn states(ws: &Workspace) -> String {
    let prompts = ws.json(&["log", "--prompts"]);
    let mut states = Vec::from_iter(
        each(&prompts, "id")
            .into_iter()
            .zip(each(&prompts, "state")),
    );
    states.sort();
    states.iter().map(|(_, state)| &state[..1]).collect()
}

#[test]
fn a_prompts_state_follows_every_kind_of_restore() {
    run(|ws| {
        ws.start("seq 30 > f; echo old > gone", &[]);
        ws.turn("one", "first", &["sed -i s/^3$/three/ f", "echo a > a"]);
        ws.turn("one", "second", &["rm gone"]);
        ws.turn("one", "third", &["sed -i s/^20$/twenty/ f; echo b > b"]);
        ws.ctl(&["checkpoint", "end"]);
        for (command, wanted) in [
            ("review --accept p2", "nan"),
            ("undo", "nar"),
            ("undo", "nrr"),
            ("undo", "prr"),
            ("redo", "nrr"),
            ("redo", "nar"),
            ("redo", "nan"),
            ("revert p1 -- f", "pan"),
            ("revert p1 -- a", "ran"),
            ("revert p1", "ran"),
            ("undo", "pan"),
            ("redo", "ran"),
            ("rewind end", "nan"),
            ("rewind p2", "nrr"),
            ("undo", "nan"),
            ("rewind p3 b", "nap"),
            ("restore gone", "nrp"),
            ("rewind end", "nan"),
            ("revert p3 --check false || true", "nan"),
            ("revert p3 --dry-run", "nan"),
            ("review --accept", "aaa"),
            ("revert p2..", "arr"),
            ("gc", "arr"),
            ("verify --repair", "arr"),
        ] {
            ws.sh(&format!("overlayctl {command}"));
            assert_eq!(states(ws), wanted, "after {command}");
        }
        ws.ctl(&["log"]).says("prompt: third [reverted]");
        ws.sh("mv f g");
        ws.ctl(&["revert", "p1", "--", "g"]);
        assert_eq!(states(ws), "prr");
        ws.ctl(&["revert", &ws.steps()[0]]);
        assert_eq!(states(ws), "arr");
        ws.sh("sed -i s/three/mine/ g");
        ws.try_ctl(&["revert", "p1"]).exits(3);
        assert_eq!(states(ws), "arr");
        ws.ctl(&["revert", "p1", "--ours"]);
        assert_eq!(states(ws), "prr");
    });
}

#[test]
fn a_range_keeps_to_its_session_and_plans_name_prompts() {
    run(|ws| {
        ws.start("git init -q; seq 30 > f; git add f; git commit -qm f", &[]);
        ws.turn("one", "first", &["sed -i s/^3$/three/ f"]);
        ws.turn("one", "only talk", &[]);
        ws.turn("two", "other", &["echo > other"]);
        ws.turn("one", "fourth", &["echo > d; git add d; git commit -qm d"]);
        ws.turn("one", "fifth", &["echo > e"]);
        let names = |range| ws.ctl(&["diff", range, "--name-status"]).out;
        assert_eq!(names("p5.."), "A\te\n");
        assert!(names("p2..p4").starts_with("A\td\n#"));
        assert!(names("s1..").starts_with("A\td\nA\te\nM\tf\n#"));
        let listed = ws.json(&["log", "--prompts", "--of", "p1..p4"]);
        assert_eq!(each(&listed, "id"), ["p4", "p1"]);
        ws.try_ctl(&["revert", "p4..p1"])
            .exits(2)
            .says("ends before");
        ws.try_ctl(&["revert", "p4..p9"])
            .exits(1)
            .says("no prompt p9");
        ws.try_ctl(&["review", "--accept", "s1"]).exits(2);
        ws.try_ctl(&["run", "--actor", "bot", "overlayctl", "review", "--accept"])
            .exits(1);

        let plan = ws.ctl(&["rewind", "p2", "--dry-run"]).out;
        assert!(
            plan.contains(": 3 removed\n  restore    .git/\n  remove     d\n"),
            "{plan}"
        );
        assert!(
            plan.contains("3 prompts:\n  p3 \"other\"\n  p4 \"fourth\"\n"),
            "{plan}"
        );
        ws.ctl(&["bisect", "a1", "--", "test", "!", "-e", "d"])
            .says("To take back all of p4 \"fourth\": overlayctl revert p4");

        ws.sh("sed -i s/^20$/x/ f");
        let cancelled = ws.steps().remove(0);
        ws.sh("sed -i s/^10$/stays/ f");
        let stays = ws.steps().remove(0);
        ws.ctl(&["revert", &cancelled]);
        ws.sh("git stash -q");
        ws.sh("git stash pop -q");
        let report = ws.json(&["revert", "p1", "--dry-run"]);
        assert_eq!(report["overlaps"], serde_json::json!([stays]));

        let (steps, preview) = (ws.steps(), ws.json(&["gc", "-n", "--before", "p5"]));
        assert_eq!((&preview["dropped_steps"], ws.steps()), (&3.into(), steps));
        let done = ws.json(&["gc", "--before", "p5"]);
        assert_eq!(preview["history_start"], done["history_start"]);
    });
}

#[test]
fn review_opens_on_what_is_new_and_undo_and_unmount_ask() {
    run(|ws| {
        ws.start("git init -q app; seq 30 > f", &[]);
        ws.turn("one", "seen before", &["echo > a"]);
        ws.ctl(&["review", "--accept"]).says("p1 \"seen before\"");
        ws.turn("one", "two hunks", &["sed -i -e 2s/.*/x/ -e 25s/.*/y/ f"]);
        ws.turn("one", "latest", &["echo > b"]);
        let terminal = Terminal::open(ws);
        terminal.start("overlayctl review");
        assert!(!terminal.shows("two hunks").contains("seen before"));
        terminal.press(&["a"]);
        terminal.shows("[accepted] latest");
        terminal.press(&["l", "l"]);
        terminal.reject("hunk 1 of f in p2");
        terminal.shows("[partly reverted]");
        terminal.press(&["j"]);
        terminal.reject("hunk 2 of f in p2");
        terminal.shows("[reverted]");
        terminal.press(&["n"]);
        terminal.shows("[accepted] seen before");
        terminal.press(&["q"]);
        terminal.shows("exit=0");

        ws.turn("two", "newest edit", &["echo > c"]);
        terminal.start("overlayctl undo");
        assert!(
            terminal
                .shows("Undo? [y/N]")
                .contains("p4 \"newest edit\" by claude")
        );
        terminal.press(&["Enter"]);
        terminal.shows("exit=1");
        terminal.start("overlayctl -C app unmount");
        terminal.shows("Uncover all of");
        terminal.press(&["Enter"]);
        terminal.shows("exit=1");
        ws.sh("test -e c; overlayctl status --check");
    });
}
