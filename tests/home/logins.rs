//! A real sshd, and a key in the covered home.

use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::common::{Workspace, eventually, processes, run, stretched};

const KEYS: &str = "mkdir -m 700 ~/.ssh; ssh-keygen -qt ed25519 -N '' -f ~/.ssh/id; cp ~/.ssh/id.pub ~/.ssh/authorized_keys; head -c 25M /dev/urandom > ~/film";

/// Starts sshd on the loopback of a new network.
fn start_sshd(w: &Workspace) {
    nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNET).unwrap();
    w.sh("cd ~/..; ip link set lo up; mount -t tmpfs -o mode=755 run /run; mkdir /run/sshd
        ssh-keygen -qt ed25519 -N '' -f host; install -m 600 ~/.ssh/id key
        /usr/sbin/sshd -f /dev/null -h $PWD/host -E $PWD/sshd.log -o ListenAddress=127.0.0.1 -o UsePAM=no");
}

/// Logs in, and overwrites a file as a shell's start-up does.
fn logs_in(w: &Workspace) -> bool {
    let mut ssh = w.command("timeout");
    let limit = stretched(Duration::from_secs(40)).as_secs();
    ssh.current_dir(&w.scratch).arg(limit.to_string());
    ssh.args("ssh -F /dev/null -i key -o BatchMode=yes -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null nobody@127.0.0.1".split(' '));
    ssh.arg("date > .last-login; date > film")
        .output()
        .unwrap()
        .status
        .success()
}

fn signal_daemon(signal: Signal) {
    let daemons = processes()
        .into_iter()
        .filter(|(_, name)| name == "overlayd" || name == "exe");
    daemons.for_each(|(pid, _)| _ = kill(Pid::from_raw(pid), signal));
}

fn logs_in_after(trouble: fn(&Workspace)) {
    run(move |w| {
        w.start_home(KEYS, "--quota 20M");
        start_sshd(w);
        trouble(w);
        eventually("a login works", || logs_in(w));
    });
}

#[test]
fn with_a_quota_that_is_too_small_for_the_change() {
    logs_in_after(|w| {
        assert!(logs_in(w));
        assert_eq!(
            w.owner("overlayctl show start ~/film | wc -c"),
            "26214400\n"
        );
    });
}

#[test]
fn with_a_disk_at_its_floor() {
    logs_in_after(|w| {
        w.configure("min_free = '500T'\n");
        w.owner("overlayctl reload");
        assert!(logs_in(w));
        w.as_owner("overlayctl status").says("passed unsaved");
    });
}

#[test]
fn with_a_killed_daemon() {
    logs_in_after(|_| signal_daemon(Signal::SIGKILL));
}

#[test]
fn with_a_stopped_daemon() {
    logs_in_after(|_| signal_daemon(Signal::SIGSTOP));
}

#[test]
fn with_an_erased_store() {
    logs_in_after(|w| _ = w.sh("cd ~/..; chattr -Rf -ia store || :; rm -rf store"));
}

#[test]
fn with_a_store_so_damaged_that_no_daemon_starts() {
    logs_in_after(|w| {
        w.sh("cd ~/..; echo rubbish > store/format");
        signal_daemon(Signal::SIGKILL);
        eventually("the start fails", || {
            w.try_mount_home("").err.contains("format")
        });
    });
}

#[test]
fn a_mount_that_would_shut_sshd_out_is_refused() {
    run(|w| {
        w.furnish_home(KEYS);
        w.as_owner("cd /; overlayctl mount ~")
            .exits(1)
            .says("init --home");
        w.as_owner("cd /; overlayctl mount ~/.ssh")
            .exits(1)
            .says("sshd");
        w.as_owner("cd /; overlayctl mount --home ~")
            .exits(1)
            .says("root");
    });
}
