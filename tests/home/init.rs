//! `init` for a project, on a machine without systemd. `tests/service.rs` has the rest.

use crate::common::{REPO, assert_same, run_as_user, snapshot};

#[test]
fn init_shows_its_plan_can_be_repeated_and_comes_out_whole() {
    run_as_user(|w| {
        w.sh(&format!("{REPO} mkdir ~/.claude; echo 'alias l=ls' > ~/.bashrc; echo '{{\"model\": \"x\"}}' > ~/.claude/settings.json"));
        let before = snapshot(&w.home);
        w.try_sh("cd src; overlayctl init --dry-run")
            .exits(0)
            .says(".bashrc")
            .says("settings.json");
        w.try_sh("overlayctl init").exits(2).says("--yes");
        assert_same(&snapshot(&w.home), &before, "after the plan");

        w.try_sh("cd src; overlayctl init --yes")
            .exits(0)
            .says("A deleted file came back")
            .says("Restart these agents");
        assert!(w.is_mounted());
        let set_up = w.sh("cat ~/.bashrc ~/.claude/settings.json");
        assert!(
            set_up.contains("prompt-hook bash") && set_up.contains("hook claude"),
            "{set_up}"
        );
        assert_eq!(w.json(&["init", "--yes"])["drill_passed"], true);
        assert_eq!(w.sh("cat ~/.bashrc ~/.claude/settings.json"), set_up);

        w.sh("cd /; overlayctl init --remove --yes");
        assert!(!w.is_mounted());
        assert_eq!(
            w.sh("cat ~/.bashrc; tr -d ' \n' < ~/.claude/settings.json"),
            "alias l=ls\n{\"model\":\"x\"}"
        );
        w.try_sh("overlayctl init --yes ~").exits(1).says("--home");
    });
}
