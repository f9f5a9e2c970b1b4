//! Sessions that edit one file again and again, while history has an open gap.

use std::fs::{self, File};
use std::os::fd::AsRawFd;

use crate::common::agent::each;
use crate::common::{Workspace, run};

/// Each edit is a step of the session, and changes one line.
fn edit(w: &Workspace, prompt: &str, lines: impl Iterator<Item = u32>) {
    let commands = Vec::from_iter(lines.map(|line| format!("sed -i {line}s/^/agent_/ f")));
    w.turn(
        "one",
        prompt,
        &Vec::from_iter(commands.iter().map(|it| &**it)),
    );
}

#[test]
fn a_long_chain_of_edits_goes_back_as_one_and_spares_what_others_did() {
    run(|w| {
        w.sh("seq 100 > f");
        let (first, bare) = (w.read("f"), File::open(&w.dir).unwrap());
        let mut beneath = w.command("sleep").arg("600").spawn().unwrap();
        w.mount(&[]);
        edit(w, "first", (10..19).chain([10]));
        let session = w.ids("first").1;

        // Edit by edit, both of those to line 10 would conflict.
        w.sh("sed -i '10s/.*/mine/; 90s/.*/mine/' f");
        let refused = w.try_ctl(&["--json", "revert", &session]).exits(3);
        let report: serde_json::Value = serde_json::from_str(&refused.out).unwrap();
        assert_eq!(report["conflicts"].as_array().unwrap().len(), 1);
        w.sh("sed -i 10s/.*/agent_agent_10/ f");
        w.ctl(&["revert", &session, "--", "f"]);
        assert_eq!(w.read("f"), first.replace("\n90\n", "\nmine\n"));
        w.ctl(&["undo"]);

        // A change from beneath is no part of the chain around it.
        let unseen = w.read("f").replace("\n70\n", "\nunseen\n");
        fs::write(
            format!("/proc/thread-self/fd/{}/f", bare.as_raw_fd()),
            unseen,
        )
        .unwrap();
        edit(w, "second", 30..38);
        w.ctl(&["revert", &w.ids("second").0]);
        assert!(w.read("f").contains("\n37\n"));
        w.ctl(&["undo"]);
        w.try_ctl(&["revert", &session]);
        assert!(w.read("f").contains("\nunseen\n"));
        beneath.kill().unwrap();
        beneath.wait().unwrap();
    });
}

#[test]
fn steps_go_back_from_between_many_versions_that_stay() {
    run(|w| {
        // With this many, the oldest are no longer followed through every later version.
        const ROUNDS: usize = 50;
        w.start("seq 300 > f", &[]);
        // The first of every four steps moves all lines down, and stays.
        for round in 1..=ROUNDS {
            w.sh(&format!("sed -i 1iuser{round} f"));
            for line in 4 * round + 1..4 * round + 4 {
                w.sh(&format!("sed -i 's/^{line}$/changed {line}/' f"));
            }
        }
        let log = w.json(&["log", "-n", "0"]);
        let mut steps = each(&log, "id");
        assert_eq!(steps.len(), 4 * ROUNDS);
        steps.reverse();
        let rejected = steps.chunks(4).flat_map(|four| &four[1..]);
        w.ctl(&Vec::from_iter(
            ["revert"].into_iter().chain(rejected.copied()),
        ));
        assert_eq!(
            w.read("f"),
            w.sh(&format!("seq -f user%g {ROUNDS} -1 1; seq 300"))
        );
    });
}
