//! The store's copies of the settings are damaged.

use nix::sys::signal::{Signal, kill};

use super::admin;
use crate::common::{REPO, Workspace, eventually, run, run_as_user};

const PROTECT: &str = "[rules]\nprotect = ['.env']\n";
const DAMAGE: [&str; 4] = ["truncate -s 20", "truncate -s 0", "rm", "sed -i s/env/enw/"];

fn damage(w: &Workspace, how: &str, names: &str) {
    admin(w, &format!("cd '{}'; {how} {names}", w.store().display()));
}

#[test]
fn a_new_worker_has_the_settings_of_the_last_reload() {
    run_as_user(|w| {
        w.start(REPO, &["--quota", "77M"]);
        w.configure(PROTECT);
        w.ctl(&["reload"]);
        // An edit that was never taken up must not come into force this way.
        w.configure("");
        for how in DAMAGE {
            let worker = w.worker();
            damage(w, how, "settings spare-settings");
            kill(worker, Signal::SIGKILL).unwrap();
            eventually("a new worker serves", || w.worker() != worker);
            w.agent(&[], "rm .env").says("not permitted");
            assert_eq!(w.json(&["status"])["quota_bytes"], 77 << 20, "{how}");
        }
    });
}

#[test]
fn gc_keeps_to_the_true_quota_or_drops_nothing_and_says_so() {
    for how in DAMAGE {
        run_as_user(move |w| {
            w.configure(&format!("quota = '4M'\n{PROTECT}"));
            let (start, _) = w.start(
                "mkdir node_modules; head -c 6M /dev/urandom > node_modules/big",
                &["--quota", "77M"],
            );
            w.sh("echo small > node_modules/big");
            w.unmount();
            for (names, is_lost) in [("settings", false), ("spare-settings", true)] {
                damage(w, how, names);
                let said = w.ctl(&["gc"]).err;
                assert_eq!(
                    said.contains("no history is dropped"),
                    is_lost,
                    "{how}: {said}"
                );
                assert_eq!(
                    w.sh(&format!("overlayctl show {start} node_modules/big | wc -c")),
                    "6291456\n"
                );
            }
            w.ctl(&["status"]).says("no history is dropped");
            w.ctl(&["reload"]);
            assert!(!w.ctl(&["gc"]).err.contains("no history is dropped"));
        });
    }
}

#[test]
fn a_service_whose_settings_are_broken_too_drops_nothing_and_says_so() {
    run_as_user(|w| {
        w.configure(PROTECT);
        w.start(REPO, &[]);
        w.unmount();
        w.configure("qouta = 1");
        let store =
            w.sh("echo ~/.local/state/overlayctl/$(head -n1 ~/.local/state/overlayctl/names)");
        w.env.push((
            "NOTIFY_SOCKET".into(),
            w.scratch.join("none").to_str().unwrap().into(),
        ));
        admin(w, &format!("cd {store}: > settings"));
        w.mount(&[]);
        w.agent(&[], "rm .env").says("not permitted");
        w.unmount();
        admin(w, &format!("cd {store}rm settings spare-settings"));
        w.mount(&[]);
        w.ctl(&["status"]).says("no history is dropped");
    });
}

#[test]
fn a_home_that_was_wiped_keeps_its_limits_for_gc() {
    run(|w| {
        w.configure("quota = '77M'\n");
        w.start_home("", "");
        admin(w, "rm -r ~/.config; overlayctl unmount ~");
        assert!(admin(w, "overlayctl -C ~ --json status").contains(&(77 << 20).to_string()));
        admin(w, ": > store/settings; : > store/spare-settings");
        w.try_mount_home("").exits(0);
        w.as_owner("overlayctl status")
            .says("no history is dropped");
    });
}

#[test]
fn the_true_settings_hold_although_no_copy_can_be_written() {
    run(|w| {
        admin(w, "mkdir disk; mount -t tmpfs -o size=64M disk disk");
        let store = w.scratch.join("disk/store");
        let flags = ["--store", store.to_str().unwrap()];
        w.start(REPO, &flags);
        w.unmount();
        w.configure(PROTECT);
        admin(
            w,
            "rm disk/store/*settings; cat /dev/zero > disk/filler || :",
        );
        w.mount(&flags);
        w.ctl(&["reload", "--restart"]);
        admin(w, "rm disk/filler");
        w.agent(&[], "rm .env").says("not permitted");
    });
}
