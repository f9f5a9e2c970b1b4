//! A new worker takes up the inodes that the kernel knows, without a scan of the tree.

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::path::PathBuf;

use nix::sys::signal::{Signal, kill};

use crate::common::{self, Workspace, assert_same, eventually, now, snapshot};
use crate::fault_injection::{in_role, mark};

fn watched_directories(w: &Workspace) -> usize {
    let descriptors = fs::read_dir(format!("/proc/{}/fdinfo", w.worker())).unwrap();
    let texts = descriptors.filter_map(|it| fs::read_to_string(it.ok()?.path()).ok());
    texts.map(|it| it.matches("fanotify ino:").count()).sum()
}

fn append_to(w: &Workspace, name: &str) -> File {
    File::options().append(true).open(w.path(name)).unwrap()
}

fn through(file: &File) -> PathBuf {
    format!("/proc/thread-self/fd/{}", file.as_raw_fd()).into()
}

#[test]
fn a_new_worker_finds_what_programs_hold_and_leaves_the_rest_alone() {
    common::run(|w| {
        w.sh("mkdir -p a/b unused/{1..40}; echo 0 > a/b/file; echo 0 > one; ln one two");
        let before = w.tree();
        w.mount(&[]);
        let start = now();
        let (mut file, mut linked) = (append_to(w, "a/b/file"), append_to(w, "one"));
        let dir = File::open(w.path("a/b")).unwrap();
        w.sh("mv a/b a/c; mv a/c/file a/c/renamed; cat two");
        // Nothing is used between two workers, so the second passes on what it has never looked at.
        for signals in [[Signal::SIGKILL; 2], [Signal::SIGHUP, Signal::SIGKILL]] {
            for signal in signals {
                let old = w.worker();
                kill(old, signal).unwrap();
                eventually("another worker serves", || w.worker() != old);
            }
            w.sh("rm -f two");
            writeln!(file, "1").unwrap();
            writeln!(linked, "1").unwrap();
            fs::write(through(&dir).join("new"), "new").unwrap();
        }
        assert!((1..10).contains(&watched_directories(w)));
        assert_eq!(w.sh("cat a/c/renamed one a/c/new"), "0\n1\n1\n0\n1\n1\nnew");
        w.assert_rewinds(&start, &before);
    });
}

#[test]
fn what_changes_between_two_workers_shows_in_the_mount() {
    common::run_as_both(|w| {
        w.sh("mkdir -p d/sub e far/away; cd d; for f in edited gone moved hidden sub/f; do echo old > $f; done");
        let bare = File::open(&w.dir).unwrap();
        w.mount(&[]);
        w.sh("cat d/edited d/gone d/sub/f; ls d e; ! test -e d/new");
        let mut held = ["d/moved", "d/hidden", "d/sub/f"].map(|name| append_to(w, name));
        let (old, supervisor) = (w.worker(), in_role("background")[0]);
        kill(supervisor, Signal::SIGSTOP).unwrap();
        kill(old, Signal::SIGKILL).unwrap();
        let beneath = |name: &str| through(&bare).join(name);
        // File times lag behind the clock.
        std::thread::sleep(std::time::Duration::from_millis(30));
        fs::write(beneath("d/edited"), "NEW\n").unwrap();
        fs::write(beneath("d/new"), "new\n").unwrap();
        fs::remove_file(beneath("d/gone")).unwrap();
        for (from, to) in [("moved", "e"), ("sub", "e"), ("hidden", "far/away")] {
            fs::rename(beneath("d").join(from), beneath(to).join(from)).unwrap();
        }
        kill(supervisor, Signal::SIGCONT).unwrap();
        for file in &mut held {
            writeln!(file, "more").unwrap();
        }
        let gone = ["d/gone", "d/moved", "d/hidden", "d/sub"];
        eventually("the kernel has been told", || {
            gone.iter().all(|name| !w.path(name).exists())
                && w.path("d/new").exists()
                && w.read("d/edited") == "NEW\n"
        });
        assert_eq!(
            w.sh("cat e/moved e/sub/f far/away/hidden"),
            "old\nmore\n".repeat(3)
        );
        assert_same(&w.tree(), &snapshot(&beneath(".")), "through the mount");
        let (when, tree) = mark(w);
        w.sh("rm -r e; echo again > d/edited");
        w.assert_rewinds(&when, &tree);
    });
}

/// No request names the inode before one of its links is removed, so only that link is looked at.
#[test]
fn each_hard_link_stays_usable_when_the_others_go_between_two_deaths() {
    common::run_as_both(|w| {
        let setup = "mkdir a b; echo 0 > b/kept; for n in {1..12}; do ln b/kept a/$n; done";
        let (start, before) = w.start(setup, &[]);
        let mut kept = append_to(w, "b/kept");
        w.sh("stat a/*");
        let replace_worker = || {
            let old = w.worker();
            kill(old, Signal::SIGKILL).unwrap();
            eventually("another worker serves", || w.worker() != old);
        };
        replace_worker();
        (1..=12).for_each(|n| fs::remove_file(w.path(format!("a/{n}"))).unwrap());
        replace_worker();
        writeln!(kept, "1").unwrap();
        assert_eq!(w.read("b/kept"), "0\n1\n");
        w.assert_rewinds(&start, &before);
    });
}
