//! Commands that meet a daemon of another build.

use std::process::Stdio;
use std::time::Duration;

use crate::common::agent::{event, tool_call};
use crate::common::{REPO, Workspace, eventually, run, run_as_user};

impl Workspace {
    /// Installs another build. This one goes to `new/`, and the other stays at hand in `old/`.
    fn install_old(&self) {
        self.sh(&format!(
            "cd {}; mkdir old; mv bin new; mkdir bin
            for name in overlayctl overlayd; do
                LC_ALL=C sed 's/rewindfs-build-./rewindfs-build-X/' new/$name > old/$name
            done
            chmod +x old/*; ln old/* bin",
            self.scratch.display()
        ));
    }

    /// As a package does it: the running programs lose their names.
    fn upgrade(&self) {
        let scratch = self.scratch.display();
        self.sh(&format!("cd {scratch}; rm bin/*; cp new/* bin"));
    }

    fn overlayctl_in(&self, dir: &str) -> String {
        format!("{}/{dir}/overlayctl", self.scratch.display())
    }
}

#[test]
fn commands_at_once_replace_the_worker_once_and_the_old_build_does_not_take_it_back() {
    run_as_user(|w| {
        w.install_old();
        let (start, tree) = w.start(REPO, &[]);
        let old = w.worker();
        w.sh("rm -r src");
        w.upgrade();
        let seen =
            w.sh("for n in 1 2 3 4; do overlayctl --json status | grep daemon_pid & done; wait");
        let new = w.worker();
        assert_ne!(new, old);
        assert_eq!(seen.matches(&format!(" {new},")).count(), 4, "{seen}");

        w.try_sh(&format!("{} log", w.overlayctl_in("old")))
            .exits(1)
            .says("another build")
            .says("/bin/overlayd");
        assert_eq!(w.worker(), new);
        w.assert_rewinds(&start, &tree);
    });
}

#[test]
fn an_agents_command_replaces_the_worker_and_stays_an_agents() {
    run_as_user(|w| {
        w.install_old();
        w.start(REPO, &[]);
        let (old, scratch) = (w.worker(), w.scratch.display());
        let script = format!(
            "rm {scratch}/bin/*; cp {scratch}/new/* {scratch}/bin
            overlayctl checkpoint made && overlayctl reload --restart; exit 7"
        );
        w.agent(&[], &script).exits(7).says("may not restart");
        assert_ne!(w.worker(), old);
        w.ctl(&["rewind", "made", "--dry-run"]);
    });
}

#[test]
fn a_restore_in_progress_keeps_its_worker() {
    run(|w| {
        w.install_old();
        w.start(REPO, &[]);
        let old = w.worker();
        let restore = std::fs::File::open(w.store().join("rewind.lock")).unwrap();
        restore.lock().unwrap();
        w.upgrade();
        let mut log = w.command("overlayctl");
        // On a terminal it would wait in a pager.
        let mut log = log.arg("log").stdout(Stdio::null()).spawn().unwrap();
        eventually("the command waits for its turn", || {
            let locks = std::fs::read_to_string("/proc/locks").unwrap();
            (locks.lines())
                .any(|line| line.contains("->") && line.contains(&format!(" {} ", log.id())))
        });
        std::thread::sleep(Duration::from_millis(200));
        w.sh(&format!("{} status", w.overlayctl_in("old")));
        assert_eq!(nix::sys::signal::kill(old, None), Ok(()));
        drop(restore);
        assert!(log.wait().unwrap().success());
        assert_ne!(w.worker(), old);
    });
}

#[test]
fn a_daemon_that_runs_from_elsewhere_is_left_alone_and_can_be_unmounted() {
    run(|w| {
        w.install_old();
        w.start(REPO, &[]);
        let (old, new) = (w.worker(), w.overlayctl_in("new"));
        w.try_sh(&format!("{new} log"))
            .exits(1)
            .says("overlayctl unmount");
        let hooks = event(
            "one",
            "UserPromptSubmit",
            serde_json::json!({ "prompt": "go" }),
        ) + &tool_call("one", "rm draft.md");
        let said = w.sh(&hooks.replace("overlayctl hook", &format!("{new} hook")));
        assert_eq!(said.matches("another build").count(), 2, "{said}");
        assert_eq!(said.matches("systemMessage").count(), 2, "{said}");
        assert_eq!(w.worker(), old);
        w.sh(&format!("{new} unmount"));
        assert!(!w.is_mounted());
    });
}

#[test]
fn the_owner_of_a_home_has_roots_worker_replaced() {
    run(|w| {
        w.install_old();
        w.start_home("", "");
        let worker = || w.owner_json("status")["daemon_pid"].clone();
        let old = worker();
        w.upgrade();
        let said = w.owner(&tool_call("one", "true"));
        assert!(said.contains("reload --restart"), "{said}");
        assert_ne!(worker(), old);
        assert!(!w.owner("overlayctl log --all").contains("restart"));
    });
}
