//! Backups to a real S3 server on loopback, in trouble. `scripts/test-s3` gets the server and runs this.

use std::net::{TcpListener, TcpStream};
use std::process::{Child, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::backups::{recover, write_password};
use crate::common::{self, REPO, Tree, Workspace, assert_same, run, snapshot};

const SECRET: &str = "the-secret-key";

struct Bucket {
    address: String,
    server: Option<Child>,
}

impl Bucket {
    /// Mounts the workspace, and makes its first backup.
    fn with_backup(w: &mut Workspace) -> Self {
        let address = TcpListener::bind("127.0.0.1:0")
            .unwrap()
            .local_addr()
            .unwrap()
            .to_string();
        w.env.extend(
            [
                ("AWS_ACCESS_KEY_ID", "key"),
                ("AWS_SECRET_ACCESS_KEY", SECRET),
                ("AWS_DEFAULT_REGION", "here"),
            ]
            .map(|(name, value)| (name.into(), value.into())),
        );
        w.sh("cd ~/..; mkdir s3; mount -t tmpfs -o size=200m s3 s3; mkdir s3/bucket");
        let mut bucket = Self {
            address,
            server: None,
        };
        bucket.start(w);
        w.start(REPO, &[]);
        w.ctl(&[
            "backup",
            "add",
            &bucket.target(),
            "--password-file",
            &write_password(w),
        ]);
        w.ctl(&["backup", "run"]);
        bucket
    }

    fn target(&self) -> String {
        format!("s3:http://{}/bucket", self.address)
    }

    fn start(&mut self, w: &Workspace) {
        let mut server = w.command(std::env::var("REWINDFS_RCLONE").expect("run scripts/test-s3"));
        server.current_dir(&w.scratch).args([
            "serve",
            "s3",
            "s3",
            "--addr",
            &self.address,
            "--auth-key",
            &format!("key,{SECRET}"),
        ]);
        self.server = Some(server.stderr(Stdio::null()).spawn().unwrap());
        common::eventually("the server listens", || {
            TcpStream::connect(&self.address).is_ok()
        });
    }

    fn signal(&self, signal: Signal) {
        kill(
            Pid::from_raw(self.server.as_ref().unwrap().id() as i32),
            signal,
        )
        .unwrap();
    }

    #[track_caller]
    fn assert_has(&self, w: &Workspace, wanted: &Tree) {
        let (dir, ran) = recover(w, &self.target(), &[]);
        ran.exits(0);
        assert_same(&snapshot(&dir), wanted, "from the bucket");
    }
}

fn backup(w: &Workspace) -> serde_json::Value {
    w.json(&["status"])["backups"][0].clone()
}

fn await_restic(w: &Workspace) -> Pid {
    let restic = || {
        common::processes()
            .into_iter()
            .find(|(_, name)| name == "restic")
    };
    w.configure("backup_every = '1s'");
    w.ctl(&["reload"]);
    common::eventually("restic runs", || restic().is_some());
    Pid::from_raw(restic().unwrap().0)
}

#[test]
#[ignore = "needs an S3 server; run scripts/test-s3"]
fn a_server_that_hangs_or_is_down_holds_up_no_write_and_is_caught_up_with() {
    run(|w| {
        let mut bucket = Bucket::with_backup(w);
        w.try_sh(&format!(
            "overlayctl backup add {} --password-file <(echo wrong)",
            bucket.target()
        ))
        .exits(1)
        .says("password does not open");
        bucket.signal(Signal::SIGSTOP);
        w.sh("echo one > f");
        let restic = await_restic(w);
        assert!(
            !w.sh(&format!("cat /proc/{restic}/cmdline"))
                .contains(SECRET)
        );
        w.sh("echo two > f; rm draft.md; overlayctl undo; overlayctl gc");
        bucket.signal(Signal::SIGKILL);
        bucket.server.take().unwrap().wait().unwrap();
        w.sh("echo three > f");
        assert_eq!(backup(w)["current"], false);
        bucket.start(w);
        common::eventually("it catches up", || backup(w)["current"] == true);
        bucket.assert_has(w, &w.tree());
        assert!(
            !(w.ctl(&["status"]).out + &w.sh(&format!("cat {:?}", w.store().join("daemon.log"))))
                .contains(SECRET)
        );
    });
}

#[test]
#[ignore = "needs an S3 server; run scripts/test-s3"]
fn a_full_bucket_and_a_kill_in_mid_upload_leave_the_last_good_snapshot() {
    run(|w| {
        let (bucket, good) = (Bucket::with_backup(w), w.tree());
        let used = || {
            w.sh("df -m --output=used ~/../s3 | tail -1")
                .trim()
                .parse::<u64>()
                .unwrap()
        };
        w.sh("mount -o remount,size=24m ~/../s3; head -c 60M /dev/urandom > big");
        await_restic(w);
        common::eventually("the upload is under way", || used() > 4);
        assert_eq!(backup(w)["current"], false);
        w.kill_daemon();
        for (pid, _) in common::processes()
            .into_iter()
            .filter(|(_, name)| name == "overlay-backup")
        {
            _ = kill(Pid::from_raw(pid), Signal::SIGKILL);
        }
        w.sh("cd /; mount -o remount,size=25m ~/../s3");
        w.ctl(&["unmount"]);
        bucket.assert_has(w, &good);

        w.mount(&[]);
        await_restic(w);
        w.sh("mount -o remount,size=200m ~/../s3");
        common::eventually("it catches up", || backup(w)["current"] == true);
        bucket.assert_has(w, &w.tree());
        w.ctl(&["drill"]).says("From the backup");
    });
}

#[test]
#[ignore = "needs an S3 server; run scripts/test-s3"]
fn a_wrong_key_and_a_missing_bucket_get_their_true_causes() {
    run(|w| {
        let bucket = Bucket::with_backup(w);
        let (target, password) = (bucket.target(), write_password(w));
        // The distribution's restic, and the recent one.
        for path in ["$PATH", "/usr/bin:$PATH"] {
            for (keys, words, cause) in [
                (
                    "AWS_SECRET_ACCESS_KEY=wrong",
                    format!("backup add {target}"),
                    "refuses the keys",
                ),
                (
                    "AWS_ACCESS_KEY_ID=wrong",
                    format!("recover {target} ~/new"),
                    "refuses the keys",
                ),
                ("", format!("recover {target}-none ~/new"), "no such bucket"),
                (
                    "",
                    format!("recover {target}/none ~/new"),
                    "has no repository",
                ),
            ] {
                let script =
                    format!("PATH={path} {keys} overlayctl {words} --password-file {password}");
                assert!(!w.try_sh(&script).exits(1).says(cause).err.contains('{'));
            }
        }
    });
}
