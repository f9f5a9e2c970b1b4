//! What hooks do for an agent whose changes do not pass the mount.

use crate::common::agent::{each, turn_script};
use crate::common::{REPO, now, run_as_user};

const DAMAGE: [&str; 3] = ["rm .env", "echo x > draft.md", "rm -r src/inner"];
const STATE: &str = "cat .env draft.md src/inner/i.txt | xargs";

#[test]
fn an_unmounted_workspace_gets_a_warning_once_and_its_files_back() {
    run_as_user(|w| {
        w.try_ctl(&["status", "--check"])
            .exits(3)
            .says("not in a workspace");
        w.start(REPO, &[]);
        w.ctl(&["status", "--check"]);
        assert_eq!(w.turn("one", "look", &["true"]).out, "");
        w.unmount();
        w.try_ctl(&["status", "--check"])
            .exits(3)
            .says("overlayctl mount");
        let start = now();
        let said = w.turn("one", "tidy", &DAMAGE).out;
        let answer: serde_json::Value = serde_json::from_str(&said).expect(&said);
        assert!(
            answer["systemMessage"]
                .as_str()
                .unwrap()
                .contains("RewindFS is not recording")
        );
        assert_eq!(w.turn("one", "more", &["true"]).out, "");
        assert_ne!(w.turn("two", "other", &[]).out, "");
        assert_eq!(
            each(&w.json(&["log", "--deleted"]), "path"),
            ["src/inner/i.txt", ".env"]
        );
        assert_eq!(each(&w.json(&["log", "--prompts"]), "text"), ["tidy"]);
        // Nothing says what else went from those directories.
        w.try_ctl(&["rewind", &start]).exits(3);
        assert_eq!(w.sh(STATE), "TOKEN=1 draft inner\n");
    });
}

#[test]
fn an_agent_beneath_the_mount_gets_the_same() {
    run_as_user(|w| {
        w.sh(REPO);
        let agent = w.script(&turn_script("one", "tidy", &DAMAGE));
        let said = w.sh(&format!("overlayctl mount; overlayctl checkpoint before; overlayctl status --check || echo code $?; bash {agent}"));
        assert!(
            said.contains("code 3") && said.matches("RewindFS is not recording").count() == 1,
            "{said}"
        );
        w.try_ctl(&["rewind", "before"]);
        assert_eq!(w.sh(STATE), "TOKEN=1 draft inner\n");
    });
}

#[test]
fn the_limit_outside_is_spent_on_what_cannot_be_made_again() {
    run_as_user(|w| {
        w.configure("[outside]\nlimit = \"1M\"");
        w.start("mkdir -p ~/app/node_modules ~/app/src/a/b; cd ~/app; touch node_modules/{1..400}; head -c 900k /dev/urandom > node_modules/big; echo work > src/a/b/main.js", &[]);
        w.turn("one", "clean", &["rm -r ~/app"]);
        w.try_ctl(&["revert", &w.ids("clean").0, "--outside"])
            .exits(3)
            .says("node_modules");
        assert_eq!(w.sh("cat ~/app/src/a/b/main.js"), "work\n");
    });
}
