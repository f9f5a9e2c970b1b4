//! One mount over a whole home.

mod boundary;
mod init;
mod logins;
mod programs;

use crate::common::{assert_same, eventually, now, run, snapshot};
use nix::sys::signal::{Signal, kill};

const DOCUMENTS: &str = "mkdir ~/Documents ~/.claude; for n in 1 2 3; do echo $n > ~/Documents/$n; done; echo asked > ~/.claude/history.jsonl";

#[test]
fn what_an_agent_did_elsewhere_is_shown_and_goes_back_with_outside() {
    run(|w| {
        w.start_home(DOCUMENTS, "");
        let script =
            "rm -r ~/$(echo stnemucoD | rev) draft.md; echo answered >> ~/.claude/history.jsonl";
        let prompt = w.owner_turn("tidy up", &[script]);
        w.as_owner("overlayctl log --prompts")
            .says("deleted ~/Documents")
            .says("3 files");
        w.as_owner(&format!("overlayctl revert {prompt}"))
            .says("--outside");
        assert_eq!(
            w.owner("cat draft.md; ls ~ | grep -c Documents || :"),
            "draft\n0\n"
        );
        w.owner(&format!("overlayctl revert {prompt} --outside"));
        assert_eq!(
            w.owner("cat ~/Documents/* ~/.claude/*"),
            "1\n2\n3\nasked\nanswered\n"
        );
    });
}

#[test]
fn a_wiped_home_comes_back_with_its_settings_which_stay_in_force_meanwhile() {
    run(|w| {
        w.configure("[rules]\nprotect = ['/.ssh/']\n");
        let start = w.start_home(DOCUMENTS, "");
        let before = snapshot(&w.home);
        w.as_owner("rm -rf ~ ~/../store").exits(1);
        assert_eq!(w.owner("ls -A"), "");
        kill(
            nix::unistd::Pid::from_raw(
                w.owner_json("status")["daemon_pid"].as_i64().unwrap() as i32
            ),
            Signal::SIGKILL,
        )
        .unwrap();
        eventually("a new worker serves", || {
            w.as_owner("touch new; rm new").code == 0
        });
        w.as_owner("overlayctl run -- mkdir .ssh")
            .says("not permitted");
        w.as_owner(&format!("overlayctl rewind {start}"))
            .exits(1)
            .says("--all");
        w.owner(&format!("overlayctl rewind {start} --all"));
        assert_same(&snapshot(&w.home), &before, "after the rewind");
    });
}

#[test]
fn a_disk_at_its_floor_lets_only_the_user_pass_and_only_outside_repositories() {
    run(|w| {
        w.configure("min_free = '500T'\n");
        let start = w.start_home(
            "head -c 25M /dev/urandom | tee ~/film ~/other > big; echo one > ~/.bashrc",
            "",
        );
        w.as_owner("overlayctl run -- dd if=/dev/zero of=$HOME/other bs=25M count=1 conv=notrunc")
            .says("No space left");
        w.as_owner("dd if=/dev/zero of=big bs=25M count=1 conv=notrunc; echo x > big")
            .says("No space left");
        w.owner("echo gone > ~/film; echo two >> ~/.bashrc");
        w.as_owner("overlayctl status").says("passed unsaved");
        w.as_owner(&format!("overlayctl rewind {start} --all"))
            .exits(3)
            .says("film");
        assert_eq!(w.owner("cat ~/film"), "gone\n");
    });
}

#[test]
fn a_busy_program_neither_fills_the_store_nor_shows_in_a_repository() {
    run(|w| {
        let start = w.start_home("mkdir -p ~/.config/browser ~/.cache", "--quota 30M");
        w.owner("rm draft.md; for n in $(seq 120); do head -c 500K /dev/urandom | tee ~/.cache/x > ~/.config/browser/state; done; echo 1 > .env");
        assert_eq!(
            w.owner("overlayctl log").matches("browser/state").count(),
            0
        );
        assert_eq!(w.owner_json("status")["gaps"], serde_json::json!([]));
        w.owner(&format!("overlayctl rewind {start}"));
        assert_eq!(w.owner("cat draft.md .env"), "draft\nTOKEN=1\n");
    });
}

#[test]
fn the_brake_counts_overwrites_across_the_home_and_outlives_its_worker() {
    run(|w| {
        w.configure("[agents]\nbrake = 2\n");
        w.start_home(DOCUMENTS, "");
        let agent =
            |script: &str| w.as_owner(&format!("overlayctl run --actor bot -- sh -ec '{script}'"));
        agent("cd ~/Documents; : > 1; echo x > 2; echo x > 3").says("not permitted");
        w.owner("overlayctl reload --restart");
        agent("rm draft.md").says("not permitted");
        assert_eq!(w.owner("cat ~/Documents/3 draft.md"), "3\ndraft\n");
        w.owner("overlayctl release");
        agent("rm draft.md").exits(0);
    });
}

#[test]
fn shipped_rules_are_listed_and_container_storage_is_bound_from_beneath() {
    run(|w| {
        w.configure("[rules]\nskip = ['!/.cache/']\n");
        w.start_home(
            "mkdir -p ~/.local/share/containers ~/.cache; echo 1 > ~/.cache/kept",
            "",
        );
        w.as_owner("overlayctl rules list")
            .says("/.cargo/registry/")
            .says("bypass");
        eventually("it is bound", || {
            w.owner("stat -fc %T ~/.local/share/containers") != w.owner("stat -fc %T ~")
        });
        let start = now();
        w.owner("touch ~/.local/share/containers/layer; rm ~/.cache/kept");
        w.owner(&format!(
            "overlayctl rewind {start} --all; cat ~/.cache/kept ~/.local/share/containers/layer"
        ));
        w.sh("cd /; overlayctl unmount ~");
        assert!(!w.sh("cat /proc/mounts").contains(w.home.to_str().unwrap()));
    });
}
