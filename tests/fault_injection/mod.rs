//! Ways to make the machine misbehave: a preloaded shim, small disks, and kills.
#![allow(dead_code, unsafe_code)]

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::common::{Tree, Workspace, eventually, now, processes};

/// An instant, and the tree that a rewind to it must give.
pub type Mark = (String, Tree);

pub fn mark(w: &Workspace) -> Mark {
    (now(), w.tree())
}

/// Bytes that do not compress, and are the same for the same seed.
pub fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// The files in `dir` whose names start with `prefix`, in order.
pub fn files(dir: &Path, prefix: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir).unwrap().flatten();
    let mut paths: Vec<PathBuf> = entries
        .filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix))
        .map(|entry| entry.path())
        .collect();
    paths.sort();
    paths
}

/// This test's daemon processes with the given role. Unlike `status`, it does not wake the indexer.
pub fn in_role(role: &str) -> Vec<Pid> {
    let has_role = |pid: &i32| {
        fs::read_to_string(format!("/proc/{pid}/cmdline"))
            .is_ok_and(|line| line.contains(&format!("--role\0{role}")))
    };
    processes()
        .into_iter()
        .map(|(pid, _)| pid)
        .filter(has_role)
        .map(Pid::from_raw)
        .collect()
}

pub fn kill_worker() {
    in_role("worker")
        .into_iter()
        .for_each(|pid| _ = kill(pid, Signal::SIGKILL));
}

/// Kills the supervisor and all that it has started, and returns once they are gone.
pub fn kill_daemon() {
    eventually("the daemon ends", || {
        let daemons = ["background", "worker", "finish"].map(in_role).concat();
        daemons
            .iter()
            .for_each(|&pid| _ = kill(pid, Signal::SIGKILL));
        daemons.is_empty()
    });
}

/// Gives the test's mount namespace a new boot id.
pub fn reboot(w: &Workspace) {
    w.sh("cd /proc/sys/kernel/random; cat uuid > ~/boot_id; mount --bind ~/boot_id boot_id");
}

enum Knob {
    Countdown,
    Error,
    SteppedAt,
    SteppedBy,
}

/// Steers `shim.c` in every command that the workspace runs from now on.
pub struct Shim(File);

impl Shim {
    pub fn load(w: &mut Workspace) -> Self {
        // This keeps root's stores in the home, where the shim looks for them.
        w.sh("chmod g+w ~/..");
        let [source, library, knobs] =
            ["shim.c", "shim.so", "knobs"].map(|name| w.scratch.join(name));
        fs::write(&source, include_str!("shim.c")).unwrap();
        assert!(
            w.command("cc")
                .args(["-shared", "-fPIC", "-o"])
                .args([&library, &source])
                .arg("-ldl")
                .status()
                .unwrap()
                .success()
        );
        fs::write(&knobs, [0; 32]).unwrap();
        let variables = [
            ("LD_PRELOAD", &library),
            ("SHIM_KNOBS", &knobs),
            ("SHIM_STORE", &w.home.join(".local")),
        ];
        w.env
            .extend(variables.map(|(name, path)| (name.into(), path.to_str().unwrap().into())));
        Self(File::options().read(true).write(true).open(knobs).unwrap())
    }

    fn set(&self, knob: Knob, value: i64) {
        self.0
            .write_all_at(&value.to_ne_bytes(), 8 * knob as u64)
            .unwrap();
    }

    /// Fails the `nth` write, sync, rename or unlink in the store from now on.
    pub fn fail_at(&self, nth: u64, errno: i32) {
        self.set(Knob::Error, errno.into());
        self.set(Knob::Countdown, nth as i64);
    }

    /// Kills the process that makes that call.
    pub fn kill_at(&self, nth: u64) {
        self.fail_at(nth, 0);
    }

    /// Returns whether the chosen call came.
    pub fn disarm(&self) -> bool {
        let mut left = [0; 8];
        self.0.read_exact_at(&mut left, 0).unwrap();
        self.set(Knob::Countdown, 0);
        i64::from_ne_bytes(left) <= 0
    }

    pub fn set_clock_back(&self, seconds: i64) {
        self.set(Knob::SteppedBy, seconds);
        self.set(
            Knob::SteppedAt,
            std::time::UNIX_EPOCH.elapsed().unwrap().as_nanos() as i64,
        );
        // The clock of files lags by up to a tick.
        std::thread::sleep(std::time::Duration::from_millis(20));
    }
}

/// A small ext4 disk in a file.
pub struct Disk {
    pub root: PathBuf,
}

impl Disk {
    pub fn new(w: &Workspace, name: &str) -> Self {
        let disk = Self {
            root: w.scratch.join(name),
        };
        disk.sh(w, r#"mkdir "$0"; truncate -s 64M "$0.img"; mkfs.ext4 -q -m 0 -b 4096 -I 256 "$0.img"; mount -o loop "$0.img" "$0""#);
        disk
    }

    fn sh(&self, w: &Workspace, script: &str) {
        assert!(
            w.command("bash")
                .current_dir("/")
                .args(["-ec", script])
                .arg(&self.root)
                .status()
                .unwrap()
                .success()
        );
    }

    /// Moves the workspace, which is still empty, to this disk.
    pub fn hold_workspace(&self, w: &mut Workspace) {
        w.dir = self.root.join("work");
        fs::create_dir(&w.dir).unwrap();
    }

    pub fn store_flag(&self) -> String {
        format!("--store={}/store", self.root.display())
    }

    pub fn sync(&self) {
        nix::unistd::syncfs(File::open(&self.root).unwrap()).unwrap();
    }

    /// Takes every free block.
    pub fn fill(&self) {
        let filler = File::options()
            .append(true)
            .create(true)
            .open(self.root.join("filler"))
            .unwrap();
        for len in [1 << 20, 4096, 4096] {
            self.sync();
            let grow = || {
                nix::fcntl::posix_fallocate(&filler, filler.metadata().unwrap().len() as i64, len)
            };
            while grow().is_ok() {}
        }
    }

    pub fn free(&self) {
        fs::remove_file(self.root.join("filler")).unwrap();
        self.sync();
    }

    /// Drops all that the disk was not told to keep, along with the daemon, and starts it again.
    pub fn lose_power(&self, w: &Workspace) {
        const SHUTDOWN: u32 = 0x8004_587d;
        const WITHOUT_FLUSHING: u32 = 2;
        let root = File::open(&self.root).unwrap();
        assert_ne!(
            root.metadata().unwrap().dev(),
            w.scratch.metadata().unwrap().dev(),
            "not the test's own disk"
        );
        // SAFETY: the call reads one `u32`.
        let stopped = unsafe { libc::ioctl(root.as_raw_fd(), SHUTDOWN as _, &WITHOUT_FLUSHING) };
        assert_eq!(stopped, 0);
        drop(root);
        kill_daemon();
        _ = nix::mount::umount2(&w.dir, nix::mount::MntFlags::MNT_DETACH);
        eventually("the disk is let go", || {
            nix::mount::umount(&self.root).is_ok()
        });
        self.sh(w, r#"mount -o loop "$0.img" "$0""#);
        reboot(w);
    }
}
