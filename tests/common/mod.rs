//! A scratch workspace behind a real mount, in a mount namespace of its own and under a time limit.
#![allow(dead_code, unsafe_code)]

pub mod agent;
pub mod differential;
pub mod home;
pub mod model;
pub mod random;
pub mod terminal;
mod tree;

use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::{Duration, Instant, SystemTime};

use nix::mount::{MntFlags, MsFlags};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
#[allow(unused_imports)]
pub use tree::{Item, Tree, assert_same, snapshot};

pub const NOBODY: u32 = 65534;
const LIMIT: Duration = Duration::from_secs(240);

/// A repository with committed, staged, modified, untracked and ignored work.
pub const REPO: &str = r"
    git init -q -b main; mkdir -p src/inner cache
    for name in a b c d; do seq 40 | sed s/^/$name/ > src/$name.txt; done; echo inner > src/inner/i.txt
    printf '.env\ncache/\n' > .gitignore; git add -A; git commit -qm first
    echo staged >> src/a.txt; git add src/a.txt; echo modified >> src/b.txt
    echo draft > draft.md; echo TOKEN=1 > .env; head -c 200000 /dev/urandom > cache/data.bin
";

pub struct Workspace {
    pub scratch: PathBuf,
    pub home: PathBuf,
    /// The workspace. Its name has a space, a dash and a comma in it.
    pub dir: PathBuf,
    /// Added to the environment of every command.
    pub env: Vec<(String, String)>,
}

/// Runs a test as root.
pub fn run(test: impl FnOnce(&mut Workspace) + Send + 'static) {
    isolated(false, LIMIT, test);
}

/// Runs a test as an ordinary user, who mounts through `fusermount3`.
pub fn run_as_user(test: impl FnOnce(&mut Workspace) + Send + 'static) {
    isolated(true, LIMIT, test);
}

pub fn run_as_both(test: impl FnOnce(&mut Workspace) + Clone + Send + 'static) {
    run(test.clone());
    run_as_user(test);
}

/// A number from the environment, with which a long run scales a test up.
pub fn scale(variable: &str, usual: u64) -> u64 {
    std::env::var(variable).map_or(usual, |number| number.parse().expect(variable))
}

/// A time limit, made longer for an emulated machine.
pub fn stretched(limit: Duration) -> Duration {
    limit * slowness()
}

/// How many times slower than usual this machine is said to be.
pub fn slowness() -> u32 {
    scale("REWINDFS_PATIENCE", 1) as u32
}

pub fn isolated(
    as_user: bool,
    limit: Duration,
    test: impl FnOnce(&mut Workspace) + Send + 'static,
) {
    assert!(
        nix::unistd::geteuid().is_root(),
        "these tests mount, so they need root: run scripts/test"
    );
    let name = std::thread::current().name().unwrap_or("test").to_owned();
    // Namespaces and credentials belong to threads. One thread keeps watch as root; another runs the test.
    let watch = move || {
        nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNS)
            .expect("cannot make a mount namespace");
        nix::mount::mount(
            None::<&str>,
            "/",
            None::<&str>,
            MsFlags::MS_REC | MsFlags::MS_PRIVATE,
            None::<&str>,
        )
        .unwrap();
        // Not in /tmp or /var/tmp, which `run --confine` leaves writable.
        let scratch = tempfile::Builder::new()
            .prefix("rewindfs-test-")
            .tempdir_in("/srv")
            .unwrap()
            .keep();
        prepare(&scratch, as_user);
        let (done, waiting) = channel::<()>();
        let place = scratch.clone();
        let body = std::thread::Builder::new().name(name).spawn(move || {
            let _done = done;
            if as_user {
                become_nobody();
            }
            test(&mut Workspace::new(place));
        });
        let timed_out = waiting.recv_timeout(stretched(limit)) == Err(RecvTimeoutError::Timeout);
        end_processes();
        let result = body.unwrap().join();
        if result.is_err() {
            _ = Command::new("sh")
                .arg("-c")
                .arg(r#"exec 3>&2; find "$0"/home/.local "$0"/overlayctl-home "$0"/store -name daemon.log -exec tail -n 20 {} + 2>&- >&3"#)
                .arg(&scratch)
                .status();
        }
        clean_up(&scratch);
        assert!(!timed_out, "no end after {limit:?}");
        result
    };
    if let Err(panic) = std::thread::spawn(watch).join().and_then(|result| result) {
        std::panic::resume_unwind(panic);
    }
}

fn prepare(scratch: &Path, as_user: bool) {
    fs::set_permissions(scratch, fs::Permissions::from_mode(0o755)).unwrap();
    // The checkout may be out of another user's reach.
    fs::create_dir(scratch.join("bin")).unwrap();
    let built = Path::new(env!("CARGO_BIN_EXE_overlayctl")).with_file_name("");
    let programs = std::env::var_os("REWINDFS_PROGRAMS").map_or(built, PathBuf::from);
    for name in ["overlayctl", "overlayd"] {
        let (program, copy) = (programs.join(name), scratch.join("bin").join(name));
        if fs::hard_link(&program, &copy).is_err() {
            assert!(
                Command::new("cp")
                    .arg(program)
                    .arg(copy)
                    .status()
                    .unwrap()
                    .success()
            );
        }
    }
    if let Some(restic) = std::env::var_os("REWINDFS_RESTIC") {
        let copy = scratch.join("bin/restic");
        fs::hard_link(&restic, &copy)
            .or_else(|_| fs::copy(restic, copy).map(drop))
            .unwrap();
    }
    // As distributions ship it: open to all. Only this namespace sees the change.
    let (dev, rdev) = (
        scratch.join("dev"),
        fs::metadata("/dev/fuse")
            .expect("this machine has no FUSE")
            .rdev(),
    );
    fs::create_dir(&dev).unwrap();
    nix::mount::mount(
        Some("dev"),
        &dev,
        Some("tmpfs"),
        MsFlags::empty(),
        None::<&str>,
    )
    .unwrap();
    nix::sys::stat::mknod(
        &dev.join("fuse"),
        nix::sys::stat::SFlag::S_IFCHR,
        nix::sys::stat::Mode::empty(),
        rdev,
    )
    .unwrap();
    fs::set_permissions(dev.join("fuse"), fs::Permissions::from_mode(0o666)).unwrap();
    nix::mount::mount(
        Some(&dev.join("fuse")),
        "/dev/fuse",
        None::<&str>,
        MsFlags::MS_BIND,
        None::<&str>,
    )
    .unwrap();
    if as_user {
        std::os::unix::fs::chown(scratch, Some(NOBODY), Some(NOBODY)).unwrap();
    }
}

/// The raw calls change this thread only, where libc's would change them all.
fn become_nobody() {
    // SAFETY: no pointer is read, since the list of groups is empty.
    let results = unsafe {
        [
            libc::syscall(libc::SYS_setgroups, 0, 0),
            libc::syscall(libc::SYS_setresgid, NOBODY, NOBODY, NOBODY),
            libc::syscall(libc::SYS_setresuid, NOBODY, NOBODY, NOBODY),
        ]
    };
    assert_eq!(results, [0; 3]);
}

/// The processes in this thread's mount namespace, all of which its test has started.
pub fn processes() -> Vec<(i32, String)> {
    let own = fs::read_link("/proc/thread-self/ns/mnt").unwrap();
    let pids = fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .filter_map(|entry| entry.file_name().to_str()?.parse::<i32>().ok());
    let ours = pids.filter(|&pid| {
        pid as u32 != std::process::id()
            && fs::read_link(format!("/proc/{pid}/ns/mnt")).is_ok_and(|namespace| namespace == own)
    });
    ours.filter_map(|pid| {
        Some((
            pid,
            fs::read_to_string(format!("/proc/{pid}/comm"))
                .ok()?
                .trim()
                .to_owned(),
        ))
    })
    .collect()
}

/// Whether all of its threads are done. It may not have been reaped yet.
fn has_ended(pid: i32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/status")).map_or(true, |status| {
        status.contains("State:\tZ") && status.contains("Threads:\t1\n")
    })
}

fn end_processes() {
    for _ in 0..200 {
        if processes()
            .into_iter()
            .map(|(pid, _)| kill(Pid::from_raw(pid), Signal::SIGKILL))
            .fold(0, |count, _| count + 1)
            == 0
        {
            return;
        }
        std::thread::sleep(Duration::from_millis(10));
    }
}

fn mount_points() -> Vec<(PathBuf, String)> {
    let table = fs::read_to_string("/proc/thread-self/mounts").unwrap();
    table
        .lines()
        .map(|line| line.split(' ').collect::<Vec<_>>())
        .map(|fields| (fields[1].replace(r"\040", " ").into(), fields[2].to_owned()))
        .collect()
}

fn clean_up(scratch: &Path) {
    for (point, _) in mount_points()
        .iter()
        .rev()
        .filter(|(point, _)| point.starts_with(scratch))
    {
        _ = nix::mount::umount2(point, MntFlags::MNT_DETACH);
    }
    _ = Command::new("rm")
        .args(["-rf", "--one-file-system"])
        .arg(scratch)
        .status();
}

/// This instant, as a WHEN.
pub fn now() -> String {
    let since = SystemTime::UNIX_EPOCH.elapsed().unwrap();
    format!("@{}.{:09}", since.as_secs(), since.subsec_nanos())
}

/// Waits for something that happens in the background.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(
            began.elapsed() < stretched(Duration::from_secs(40)),
            "this never came about: {what}"
        );
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Stops a process. Its other threads go on until the one that gets the signal has left the kernel.
pub fn freeze(process: Pid) {
    kill(process, Signal::SIGSTOP).unwrap();
    eventually("every thread has stopped", || {
        let threads = fs::read_dir(format!("/proc/{process}/task")).unwrap();
        threads
            .filter_map(|thread| fs::read_to_string(thread.ok()?.path().join("status")).ok())
            .all(|status| status.contains("State:\tT"))
    });
}

/// What a command did.
#[derive(Debug)]
pub struct Ran {
    pub code: i32,
    pub out: String,
    pub err: String,
}

impl From<Output> for Ran {
    fn from(output: Output) -> Self {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Self {
            code: output.status.code().unwrap_or(-1),
            out: text(&output.stdout),
            err: text(&output.stderr),
        }
    }
}

impl Ran {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(
            self.code, code,
            "stdout:\n{}\nstderr:\n{}",
            self.out, self.err
        );
        self
    }

    /// Asserts that standard output or standard error has this in it.
    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(
            self.out.contains(text) || self.err.contains(text),
            "{text:?} is missing from stdout:\n{}\nstderr:\n{}",
            self.out,
            self.err
        );
        self
    }
}

impl Workspace {
    fn new(scratch: PathBuf) -> Self {
        let home = scratch.join("home");
        let dir = home.join("my work-tree,1");
        fs::create_dir_all(&dir).unwrap();
        fs::write(
            home.join(".gitconfig"),
            "[user]\nname = test\nemail = test@example.invalid\n[gc]\nauto = 0\n",
        )
        .unwrap();
        Self {
            scratch,
            home,
            dir,
            env: Vec::new(),
        }
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.dir.join(name)
    }

    #[track_caller]
    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    #[track_caller]
    pub fn write(&self, name: &str, text: impl AsRef<[u8]>) {
        fs::write(self.path(name), text).unwrap();
    }

    /// Writes the settings that apply to all workspaces.
    pub fn configure(&self, toml: &str) {
        fs::create_dir_all(self.home.join(".config/overlayctl")).unwrap();
        fs::write(self.home.join(".config/overlayctl/config.toml"), toml).unwrap();
    }

    /// A command in the workspace, with a clean environment.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let path = format!(
            "{}/bin:/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin",
            self.scratch.display()
        );
        // To search another PATH than its own, `Command` forks, which is slow in so large a process.
        let own = self.env.iter().rfind(|(name, _)| name == "PATH");
        let (program, dirs) = (program.as_ref(), own.map_or(&path, |(_, dirs)| dirs));
        let mut files = std::env::split_paths(dirs).map(|dir| dir.join(program));
        let found = files.find(|file| file.is_file());
        let mut command = Command::new(found.as_deref().map_or(program, Path::as_os_str));
        command
            .arg0(program)
            .env_clear()
            .env("PATH", path)
            .env("HOME", &self.home)
            .env("LANG", "C.UTF-8")
            .env("TZ", "Europe/Berlin")
            // What a hook saves must not depend on how slow this machine is.
            .env("OVERLAYCTL_HOOK_SECONDS", "20")
            .envs(self.env.clone());
        command.current_dir(&self.dir).stdin(Stdio::null());
        command
    }

    pub fn try_sh(&self, script: &str) -> Ran {
        self.command("bash")
            .args(["-ec", script])
            .output()
            .unwrap()
            .into()
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.try_sh(script).exits(0).out
    }

    /// Runs `overlayctl` for the workspace, from outside it, so that this works on a dead mount too.
    pub fn try_ctl(&self, args: &[&str]) -> Ran {
        self.command("overlayctl")
            .current_dir(&self.home)
            .arg("-C")
            .arg(&self.dir)
            .args(args)
            .output()
            .unwrap()
            .into()
    }

    #[track_caller]
    pub fn ctl(&self, args: &[&str]) -> Ran {
        self.try_ctl(args).exits(0)
    }

    #[track_caller]
    pub fn json(&self, args: &[&str]) -> Value {
        serde_json::from_str(&self.ctl(&[&["--json"], args].concat()).out).unwrap()
    }

    /// Runs a script as the agent `bot`, in one step. Each child of an agent is a step.
    #[track_caller]
    pub fn agent_step(&self, script: &str) {
        let child = r#"bash -ec "$0"; exit"#;
        self.ctl(&["run", "--actor", "bot", "--", "bash", "-c", child, script]);
    }

    /// Runs a script as the agent `bot`.
    pub fn agent(&self, flags: &[&str], script: &str) -> Ran {
        self.try_ctl(
            &[
                &["run", "--actor", "bot"],
                flags,
                &["--", "bash", "-c", script],
            ]
            .concat(),
        )
    }

    pub fn is_mounted(&self) -> bool {
        mount_points().contains(&(self.dir.clone(), "fuse.rewindfs".into()))
    }

    #[track_caller]
    pub fn mount(&self, flags: &[&str]) {
        self.ctl(&[&["mount"], flags].concat());
        assert!(self.is_mounted());
    }

    #[track_caller]
    pub fn unmount(&self) {
        self.ctl(&["unmount"]);
        assert!(!self.is_mounted());
    }

    /// Prepares the bare directory and mounts it. Returns that instant and its tree.
    #[track_caller]
    pub fn start(&self, setup: &str, flags: &[&str]) -> (String, Tree) {
        self.sh(setup);
        let bare = self.tree();
        self.mount(flags);
        (now(), bare)
    }

    /// The same with a daemon that has descriptors for only about 50 files at a time.
    #[track_caller]
    pub fn start_crowded(&self, setup: &str) -> (String, Tree) {
        self.sh(setup);
        let bare = self.tree();
        self.sh("ulimit -n 256; overlayctl mount");
        (now(), bare)
    }

    pub fn tree(&self) -> Tree {
        snapshot(&self.dir)
    }

    #[track_caller]
    pub fn assert_rewinds(&self, when: &str, wanted: &Tree) {
        self.ctl(&["rewind", when]);
        assert_same(&self.tree(), wanted, &format!("after rewind {when}"));
    }

    pub fn store(&self) -> PathBuf {
        self.json(&["status"])["store"].as_str().unwrap().into()
    }

    /// The process that serves. Its supervisor replaces it if it dies.
    pub fn worker(&self) -> Pid {
        Pid::from_raw(self.json(&["status"])["daemon_pid"].as_i64().unwrap() as i32)
    }

    /// Kills supervisor and worker at once, which leaves a dead mount.
    pub fn kill_daemon(&self) {
        let mut killed = Vec::new();
        // The second pass is for a worker that the supervisor started during the first.
        for _ in 0..2 {
            let mut daemons = processes();
            daemons.retain(|(_, name)| name == "overlayd" || name == "exe");
            // Sorted by pid, the supervisor comes first.
            daemons.sort_unstable();
            for (pid, _) in daemons {
                _ = kill(Pid::from_raw(pid), Signal::SIGKILL);
                killed.push(pid);
            }
        }
        // A dying process closes its files one by one, so its socket can outlast the mount.
        eventually("the daemon ends", || killed.iter().copied().all(has_ended));
        eventually("the mount dies", || {
            nix::sys::statfs::statfs(&self.dir).is_err() || !self.is_mounted()
        });
    }

    /// Returns once the baseline has every file.
    pub fn await_baseline(&self) {
        eventually("the baseline is complete", || {
            self.json(&["status"])["baseline"]["complete"] == true
        });
    }

    /// The ids of the steps in the log, newest first.
    pub fn steps(&self) -> Vec<String> {
        self.json(&["log"])
            .as_array()
            .unwrap()
            .iter()
            .map(|step| step["id"].as_str().unwrap().to_owned())
            .collect()
    }
}
