//! Runs the restic program. The password reaches it through a pipe, and the keys in its environment.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStringExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use serde::Deserialize;

use super::complaints::{self, Complaints};
use super::snapshots::{Snapshot, TAG};
use super::{BackupError, Destination};
use crate::error::{Context, Result};
use crate::sys::{self, RelPath};

const LOOK_EVERY: Duration = Duration::from_millis(20);
/// restic waits for ever on a connection that has gone quiet.
const USUAL_PATIENCE: Duration = Duration::from_secs(300);
/// Somebody is waiting to hear whether the place can be reached.
const FIRST_CONTACT: Duration = Duration::from_secs(45);
/// Fewer bytes than this are restic's own idling.
const LEAST_PROGRESS: u64 = 64 << 10;
const RUNNING: &str = "cannot run restic";
const READING: &str = "cannot read restic's output";

#[derive(Clone, Copy)]
pub struct Restic<'a> {
    target: &'a Destination,
    /// Whether it may try a server again, and go for minutes without reading or writing anything.
    is_patient: bool,
    /// Is told again and again how many bytes it has written. It is interrupted if this returns false.
    pub goes_on: &'a dyn Fn(u64) -> bool,
}

/// How a run of restic ended.
pub struct Ended<T> {
    /// `None` if it was interrupted.
    pub code: Option<i32>,
    pub output: io::Result<T>,
    pub errors: Vec<u8>,
}

/// Where snapshots are restored from. Paths are from the top of a snapshot.
pub trait Repository {
    /// Restores all at and below `paths`. Returns those that are damaged, whose files have wrong bytes.
    /// `None` if damage made it stop early, so that no file can be trusted.
    fn restore(
        &self,
        snapshot: &Snapshot,
        paths: &[RelPath],
        dir: &Path,
    ) -> Result<Option<Vec<RelPath>>>;

    /// What is in a directory, as far as that can be read.
    fn children(&self, snapshot: &Snapshot, dir: &RelPath) -> Vec<RelPath>;
}

pub fn read_all(output: &mut dyn Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    output.read_to_end(&mut bytes).map(|_| bytes)
}

/// From `start` on, without moving the position that restic writes at.
fn contents(file: &File, start: u64) -> Vec<u8> {
    let size = file.metadata().map_or(0, |meta| meta.len());
    let mut bytes = vec![0; size.saturating_sub(start) as usize];
    _ = sys::read_up_to(file, &mut bytes, start);
    bytes
}

impl<'a> Restic<'a> {
    pub fn new(target: &'a Destination) -> Self {
        Self {
            target,
            is_patient: true,
            goes_on: &|_| true,
        }
    }

    pub fn impatient(self) -> Self {
        let is_patient = false;
        Self { is_patient, ..self }
    }

    pub(super) fn command(&self, words: &[impl AsRef<OsStr>]) -> Command {
        let mut command = Command::new(&self.target.restic);
        command
            .env_clear()
            .envs(self.target.environment.iter().cloned())
            .current_dir("/")
            .args(words);
        command
            .env("RESTIC_REPOSITORY", &self.target.place)
            .env("RESTIC_PASSWORD_FILE", "/dev/stdin");
        command.env("TZ", "UTC");
        sys::process::unblock_signals_in(&mut command);
        sys::process::end_with_this_thread(&mut command);
        command
    }

    /// Gives `read` its output.
    pub(super) fn execute<T: Send>(
        &self,
        mut command: Command,
        read: impl FnOnce(&mut dyn Read) -> io::Result<T> + Send,
    ) -> Result<Ended<T>> {
        let errors = sys::stream::memory_file("errors").context(RUNNING)?;
        let spawned = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(errors.try_clone().context(RUNNING)?)
            .spawn();
        let spawned = sys::found(spawned).context(RUNNING)?;
        let mut child = spawned.ok_or(BackupError::NoRestic)?;
        // If it has ended already, its message says why.
        _ = (child.stdin.take()).map(|mut input| input.write_all(&self.target.password));
        let mut output = child.stdout.take().ok_or(BackupError::NoRestic)?;
        std::thread::scope(|scope| {
            let reader = scope.spawn(move || read(&mut output));
            let status = self.watch(&mut child, &errors).context(RUNNING)?;
            Ok(Ended {
                code: status.map(|status| status.code().unwrap_or(-1)),
                output: reader.join().unwrap_or(Err(io::ErrorKind::Other.into())),
                errors: contents(&errors, 0),
            })
        })
    }

    /// Waits for its end. `None` if it had to be interrupted.
    fn watch(&self, child: &mut Child, errors: &File) -> io::Result<Option<ExitStatus>> {
        let patience = if self.is_patient {
            USUAL_PATIENCE
        } else {
            FIRST_CONTACT
        };
        let (mut progress, mut interrupted, mut heard) = ((Instant::now(), 0), None::<Instant>, 0);
        loop {
            if let Some(status) = child.try_wait()? {
                return Ok(Some(status).filter(|it| interrupted.is_none() || it.success()));
            }
            let [read, written] = sys::process::bytes_moved(child.id());
            if read + written > progress.1 + LEAST_PROGRESS {
                progress = (Instant::now(), read + written);
            }
            let news = contents(errors, heard);
            heard += news.len() as u64;
            let news = Complaints::new(&news);
            let gives_up = news.is_hopeless()
                || (news.has_retried() && !self.is_patient)
                || progress.0.elapsed() > patience;
            match interrupted {
                Some(at) if at.elapsed() > Duration::from_secs(5) => _ = child.kill(),
                None if gives_up || !(self.goes_on)(written) => {
                    // It takes its lock out of the repository then.
                    _ = sys::signal::send(child.id(), sys::signal::Signal::SIGINT);
                    interrupted = Some(Instant::now());
                }
                _ => {}
            }
            std::thread::sleep(LOOK_EVERY);
        }
    }

    pub(super) fn failure<T>(&self, ended: &Ended<T>) -> BackupError {
        Complaints::new(&ended.errors).explain(&self.target.place, ended.code)
    }

    /// As `execute`, for a run that must succeed.
    pub(super) fn stream<T: Send>(
        &self,
        command: Command,
        read: impl FnOnce(&mut dyn Read) -> io::Result<T> + Send,
    ) -> Result<T> {
        match self.execute(command, read)? {
            Ended {
                code: Some(0),
                output,
                ..
            } => output.context(READING),
            failed => Err(self.failure(&failed).into()),
        }
    }

    pub(super) fn run(&self, words: &[impl AsRef<OsStr>]) -> Result<Vec<u8>> {
        self.stream(self.command(words), read_all)
    }

    fn open(&self) -> Result<()> {
        self.impatient()
            .run(&["cat", "config", "--no-lock"])
            .map(drop)
    }

    /// Makes the repository, unless it is there. Returns whether it had to.
    pub fn open_or_create(&self) -> Result<bool> {
        use BackupError::{NoBucket, NoRepository};
        match self.open() {
            Err(err) if matches!(err.cause(), Some(NoBucket { .. } | NoRepository { .. })) => {
                self.impatient().run(&["init"]).map(|_| true)
            }
            opened => opened.map(|()| false),
        }
    }

    /// Those that RewindFS has made, oldest first.
    pub fn snapshots(&self) -> Result<Vec<Snapshot>> {
        #[derive(Deserialize)]
        struct ListedSnapshot {
            id: String,
            tags: Vec<String>,
            #[serde(default)]
            hostname: String,
        }
        let json = self.run(&["snapshots", "--json", "--no-lock", "--tag", TAG])?;
        let listed: Option<Vec<ListedSnapshot>> = serde_json::from_slice(&json).context(READING)?;
        let listed = listed.into_iter().flatten();
        let snapshots = listed.filter_map(|it| Snapshot::from_tags(it.id, it.hostname, &it.tags));
        let mut snapshots = Vec::from_iter(snapshots);
        snapshots.sort_by_key(|snapshot| (snapshot.time, snapshot.missing));
        Ok(snapshots)
    }

    pub(super) fn forget<'s>(
        &self,
        snapshots: impl IntoIterator<Item = &'s Snapshot>,
    ) -> Result<()> {
        let ids = Vec::from_iter(snapshots.into_iter().map(|snapshot| &*snapshot.id));
        let mut runs = ids.chunks(1000);
        runs.try_for_each(|some| self.run(&[&["forget"], some].concat()).map(drop))
    }
}

/// A pattern that matches only this path.
fn pattern(path: &RelPath) -> OsString {
    let bytes = path.as_bytes().iter().flat_map(|&byte| {
        let escape = b"\\*?[".contains(&byte).then_some(b'\\');
        escape.into_iter().chain([byte])
    });
    OsString::from_vec([b'/'].into_iter().chain(bytes).collect())
}

impl Repository for Restic<'_> {
    fn restore(
        &self,
        snapshot: &Snapshot,
        paths: &[RelPath],
        dir: &Path,
    ) -> Result<Option<Vec<RelPath>>> {
        let mut command = self.command(&["restore", &snapshot.id, "--no-lock", "--target"]);
        command.arg(dir);
        for path in paths {
            command.arg("--include").arg(pattern(path));
        }
        let ended = self.execute(command, |output| io::copy(output, &mut io::sink()))?;
        let damaged = complaints::unrestored(&ended.errors, dir);
        let damaged = damaged.context("cannot write the recovered files")?;
        let says = |words: &str| memchr::memmem::find(&ended.errors, words.as_bytes()).is_some();
        // A target that has gone away meanwhile is not a damaged one.
        match (ended.code, self.failure(&ended)) {
            (Some(0), _) => Ok(Some(damaged)),
            (Some(1), failure) if says("received, cleaning up") => Err(failure.into()),
            // It counts its errors once it has tried every file.
            (Some(1), _) if says("Fatal: There were ") => self.open().map(|()| Some(damaged)),
            (Some(1), BackupError::Restic { .. }) => self.open().map(|()| None),
            (_, failure) => Err(failure.into()),
        }
    }

    fn children(&self, snapshot: &Snapshot, dir: &RelPath) -> Vec<RelPath> {
        let mut command = self.command(&["ls", "--json", "--no-lock", &snapshot.id]);
        command.arg(dir.absolute());
        let listing = self
            .execute(command, read_all)
            .ok()
            .and_then(|it| it.output.ok());
        let path = |line: &[u8]| {
            let node = serde_json::from_slice::<serde_json::Value>(line).ok()?;
            RelPath::from_root(node["path"].as_str()?.as_ref()).filter(|it| it.parent() == *dir)
        };
        let lines = listing
            .iter()
            .flat_map(|it| it.split(|&byte| byte == b'\n'));
        lines.filter_map(path).collect()
    }
}
