//! The baseline's upkeep: what it reads, the room that it takes, and its care.

use nix::sys::signal::{Signal, kill};

use crate::common::agent::each;
use crate::common::{self, REPO, Workspace, assert_same, now, run, run_as_user};

/// A line of the worker's `/proc/PID/io`.
pub fn worker_counter(w: &Workspace, name: &str) -> u64 {
    let counters = std::fs::read_to_string(format!("/proc/{}/io", w.worker())).unwrap();
    let line = counters.lines().find(|it| it.starts_with(name)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse().unwrap()
}

/// Deletes everything from beneath, and has the baseline bring it back.
pub fn assert_has_all(w: &Workspace) {
    let (start, before) = (now(), w.tree());
    w.unmount();
    w.sh("find . -mindepth 1 -delete");
    w.mount(&[]);
    w.ctl(&["rewind", &start, "--unseen"]);
    assert_same(&w.tree(), &before, "from the baseline");
}

#[test]
fn it_reads_only_what_has_changed() {
    run(|w| {
        w.start("mkdir d; head -c 40M /dev/urandom > d/big", &[]);
        w.await_baseline();
        w.unmount();
        w.mount(&[]);
        w.await_baseline();
        w.sh("echo x | dd of=d/big bs=1 seek=20M conv=notrunc; echo tail >> d/big; mv d e");
        w.await_baseline();
        let read = worker_counter(w, "rchar");
        assert!(read < 8 << 20, "{read}");
        assert_has_all(w);
    });
}

#[test]
fn it_follows_a_change_by_itself_and_leaves_out_what_rules_say() {
    run_as_user(|w| {
        w.configure("[rules]\nskip = ['*.log']\nkeep = ['/node_modules/patched/']");
        w.start("mkdir -p node_modules/{x,patched} target; touch node_modules/{x,patched}/i.js target/o a.log f
            echo 'Signature: 8a477f597d28d172789f06886806bc55' > target/CACHEDIR.TAG", &[]);
        w.await_baseline();
        assert_eq!(w.json(&["status"])["baseline"]["files"], 2);
        let query = format!(
            "sqlite3 -readonly {:?} 'select count(*) from items where size = 4'",
            w.store().join("baseline")
        );
        w.sh("echo new > g");
        common::eventually("it follows", || w.try_sh(&query).out == "1\n");

        w.configure("");
        w.ctl(&["reload"]);
        w.await_baseline();
        assert_eq!(w.json(&["status"])["baseline"]["files"], 3);
        w.configure("baseline = false");
        w.ctl(&["reload"]);
        common::eventually("it is deleted", || !w.store().join("baseline").exists());
        w.try_ctl(&["rewind", "start", "--unseen"])
            .exits(1)
            .says("baseline = false");
    });
}

#[test]
fn it_gives_way_to_history_and_says_what_it_lacks() {
    run_as_user(|w| {
        let (start, _) = w.start(
            "for i in 1 2 3 4; do head -c 5M /dev/urandom > still$i; done; echo a > small",
            &["--quota", "32M"],
        );
        w.await_baseline();
        assert_eq!(w.json(&["status"])["baseline"]["files"], 5);
        w.sh("for i in $(seq 26); do head -c 1M /dev/urandom > busy; done");
        w.await_baseline();
        let status = w.json(&["status"]);
        assert!(
            each(&status["baseline"]["left_out"], "reason").contains(&"no_room"),
            "{status}"
        );
        w.ctl(&["status"]).says("no room in the quota");
        w.ctl(&["rewind", &start]);
        w.ctl(&["reload", "--quota", "200M"]);
        w.await_baseline();
        assert_eq!(w.json(&["status"])["baseline"]["files_left_out"], 0);
    });
}

#[test]
fn gc_keeps_it_purge_clears_it_and_verify_mends_it() {
    run_as_user(|w| {
        w.start(&format!("{REPO} head -c 64 /dev/urandom | base64 | tee ~/secret > key; openssl rand 300000 > data"), &[]);
        w.await_baseline();
        let store = w.store();
        let holds = |file: &str| {
            format!(
                "python3 -c 'import sys, glob; b = open(sys.argv[1], \"rb\").read()[20:44]; print(*[f for f in glob.glob(sys.argv[2] + \"/packs/*\") if b in open(f, \"rb\").read()])' {file} {store:?}"
            )
        };
        w.sh("openssl rand 100 | tee ~/secret > key");
        w.await_baseline();
        assert_ne!(w.sh(&holds("~/secret")), "\n");
        w.ctl(&["purge", "--yes", "key"]);
        w.await_baseline();
        assert_eq!(w.sh(&holds("~/secret")), "\n");
        w.sh("rm key");
        w.ctl(&["gc", "--before", "now"]);

        w.sh(&format!("pack=$({}); dd if=/dev/zero of=\"$pack\" bs=1 count=$(stat -c%s \"$pack\") conv=notrunc", holds("data")));
        w.try_ctl(&["verify"]).exits(3).says("baseline data");
        w.try_ctl(&["drill"]).exits(3).says("baseline");
        w.ctl(&["verify", "--repair"]);
        w.await_baseline();
        w.ctl(&["verify"]);
        assert_has_all(w);

        w.unmount();
        w.sh(&format!(
            "cd {store:?}; rm -f baseline-*; echo rubbish | dd of=baseline conv=notrunc"
        ));
        w.mount(&[]);
        w.await_baseline();
        assert_has_all(w);
    });
}

#[test]
fn it_reflinks_where_the_disk_can() {
    run(|w| {
        w.sh("cd ~/..; truncate -s 600M disk; mkfs.xfs -q disk; mkdir xfs; mount -o loop disk xfs; mkdir xfs/{work,state}");
        w.dir = w.scratch.join("xfs/work");
        w.env.push((
            "XDG_STATE_HOME".into(),
            w.scratch.join("xfs/state").display().to_string(),
        ));
        w.sh("head -c 100M /dev/urandom > big; sync");
        let used = |w: &Workspace| {
            w.sh("sync; df -m --output=used ../state | tail -1")
                .trim()
                .parse::<u64>()
                .unwrap()
        };
        let before = used(w);
        w.mount(&[]);
        w.await_baseline();
        w.sh("echo x | dd of=big bs=1 seek=50M conv=notrunc");
        w.await_baseline();
        assert_eq!(w.json(&["status"])["baseline"]["bytes"], 100 << 20);
        assert!(used(w) < before + 30, "{} after {before}", used(w));
        assert_has_all(w);
        w.ctl(&["gc"]);
        w.ctl(&["verify"]);
    });
}

#[test]
fn kills_at_any_point_of_its_work_lose_nothing() {
    run_as_user(|w| {
        let mut random = fastrand::Rng::with_seed(7);
        w.start("for d in $(seq 20); do mkdir $d; for f in $(seq 30); do seq $f $((d * 900)) > $d/$f; done; done; head -c 20M /dev/urandom > big", &[]);
        for round in 0..common::scale("REWINDFS_KILLS", 40) / 5 {
            let worker = w
                .sh("pgrep -n -x overlayd --ns $$ --nslist mnt")
                .trim()
                .parse()
                .unwrap();
            w.sh(&format!("echo {round} >> {}/1; mv big bigger; mv bigger big; overlayctl status >/dev/null 2>&1 &", round % 20 + 1));
            std::thread::sleep(std::time::Duration::from_millis(random.u64(..120)));
            kill(nix::unistd::Pid::from_raw(worker), Signal::SIGKILL).unwrap();
            if round % 4 == 3 {
                w.kill_daemon();
                w.mount(&[]);
            }
            common::eventually("the next worker serves", || {
                w.try_ctl(&["status", "--check"]).code == 0
            });
        }
        w.await_baseline();
        assert!(
            w.json(&["log", "--actor", "unknown"])
                .as_array()
                .unwrap()
                .is_empty()
        );

        // And while it turns a deletion into records.
        let (start, before) = (now(), w.tree());
        w.unmount();
        w.sh("rm -r *");
        for _ in 0..5 {
            w.mount(&[]);
            std::thread::sleep(std::time::Duration::from_millis(random.u64(..150)));
            w.kill_daemon();
        }
        w.mount(&[]);
        w.ctl(&["rewind", &start, "--unseen"]);
        assert_same(&w.tree(), &before, "after the kills");
        w.ctl(&["verify"]);
    });
}
