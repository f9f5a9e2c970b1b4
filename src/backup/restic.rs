//! Runs the restic program. The password reaches it through a pipe, and the keys in its environment.

use std::ffi::OsStr;
use std::io::{self, Read, Seek, Write};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::{BackupError, Destination};
use crate::error::{Context, Result};
use crate::sys::{self, Timestamp};

const TAG: &str = "rewindfs";
const LOOK_EVERY: Duration = Duration::from_millis(20);
/// restic waits for ever on a connection that has gone quiet.
const USUAL_PATIENCE: Duration = Duration::from_secs(300);
/// Fewer bytes than this are restic's own idling.
const LEAST_PROGRESS: u64 = 64 << 10;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Snapshot {
    pub id: String,
    pub time: Timestamp,
    /// The path of the workspace, made safe for a tag.
    pub workspace: String,
    /// Tells apart the stores that have backed one path up.
    pub history: String,
    /// The machine that made it. Only a listing has that.
    pub host: String,
    pub files: u64,
}

impl Snapshot {
    pub fn name_of_workspace(path: &std::path::Path) -> String {
        sys::escape(path).replace(',', "\\x2c")
    }

    pub(super) fn tags(&self) -> String {
        let (workspace, history) = (&self.workspace, &self.history);
        let (files, at) = (self.files, self.time.0);
        format!("{TAG},workspace={workspace},history={history},files={files},at={at}")
    }
}

pub struct Restic<'a> {
    target: &'a Destination,
    /// How long it may go without reading or writing anything.
    pub patience: Duration,
    /// Called again and again while it runs. It is interrupted if this returns false.
    pub goes_on: &'a dyn Fn() -> bool,
}

impl<'a> Restic<'a> {
    pub fn new(target: &'a Destination) -> Self {
        Self {
            target,
            patience: USUAL_PATIENCE,
            goes_on: &|| true,
        }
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
    pub(super) fn stream<T: Send>(
        &self,
        mut command: Command,
        read: impl FnOnce(&mut dyn Read) -> io::Result<T> + Send,
    ) -> Result<T> {
        const DOING: &str = "cannot run restic";
        let mut errors = sys::stream::memory_file("errors").context(DOING)?;
        let spawned = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(errors.try_clone().context(DOING)?)
            .spawn();
        let mut child = sys::found(spawned)
            .context(DOING)?
            .ok_or(BackupError::NoRestic)?;
        // If it has ended already, its message says why.
        _ = child
            .stdin
            .take()
            .map(|mut input| input.write_all(&self.target.password));
        let (mut output, place) = (child.stdout.take(), (&self.target.place).into());
        let (status, value, has_stalled) = std::thread::scope(|scope| {
            let reader = scope.spawn(move || output.as_mut().map(|output| read(output)));
            let (mut progress, mut interrupted) = ((Instant::now(), 0), None::<Instant>);
            let status = loop {
                if let Some(ended) = child.try_wait().transpose() {
                    break ended;
                }
                let moved = sys::process::bytes_moved(child.id());
                if moved > progress.1 + LEAST_PROGRESS {
                    progress = (Instant::now(), moved);
                }
                match interrupted {
                    Some(at) if at.elapsed() > Duration::from_secs(5) => _ = child.kill(),
                    None if !(self.goes_on)() || progress.0.elapsed() > self.patience => {
                        // It takes its lock out of the repository then.
                        _ = sys::signal::send(child.id(), sys::signal::Signal::SIGINT);
                        interrupted = Some(Instant::now());
                    }
                    _ => {}
                }
                std::thread::sleep(LOOK_EVERY);
            };
            (status, reader.join().ok().flatten(), interrupted.is_some())
        });
        let status = status.context(DOING)?;
        if let Some(value) = value.filter(|_| status.success() && !has_stalled) {
            return value.context("cannot read restic's output");
        }
        let mut text = Vec::new();
        _ = errors
            .rewind()
            .and_then(|()| errors.take(1 << 20).read_to_end(&mut text));
        let text = String::from_utf8_lossy(&text);
        let cause = text
            .lines()
            .find(|line| line.contains("Fatal"))
            .or(text.lines().rfind(|line| !line.trim().is_empty()));
        let cause = cause.map(|line| line.trim().trim_start_matches("Fatal: "));
        let failure = match status.code() {
            // Before 0.17, only its words tell.
            code if code == Some(12) || text.contains("wrong password") => {
                BackupError::WrongPassword { place }
            }
            Some(3) => BackupError::Incomplete {
                cause: text.lines().next().unwrap_or_default().into(),
            },
            _ if has_stalled => BackupError::Stalled { place },
            _ => BackupError::Restic {
                place,
                cause: cause.map_or(status.to_string(), str::to_owned).into(),
            },
        };
        Err(failure.into())
    }

    pub(super) fn output(&self, command: Command) -> Result<Vec<u8>> {
        self.stream(command, |output| {
            let mut bytes = Vec::new();
            output.read_to_end(&mut bytes).map(|_| bytes)
        })
    }

    pub(super) fn run(&self, words: &[impl AsRef<OsStr>]) -> Result<Vec<u8>> {
        self.output(self.command(words))
    }

    /// Makes the repository, unless it is there. Returns whether it had to.
    pub fn open_or_create(&self) -> Result<bool> {
        match self.run(&["cat", "config", "--no-lock"]) {
            Err(err) if matches!(err.cause(), Some(BackupError::Restic { .. })) => {
                self.run(&["init"]).map(|_| true)
            }
            opened => opened.map(|_| false),
        }
    }

    /// Those that RewindFS has made, oldest first.
    pub fn snapshots(&self) -> Result<Vec<Snapshot>> {
        #[derive(Deserialize)]
        struct Listed {
            id: String,
            tags: Vec<String>,
            #[serde(default)]
            hostname: String,
        }
        let json = self.run(&["snapshots", "--json", "--no-lock", "--tag", TAG])?;
        let listed: Option<Vec<Listed>> =
            serde_json::from_slice(&json).context("cannot read restic's output")?;
        let snapshot = |Listed { id, tags, hostname }| {
            let tag = |name: &str| {
                tags.iter()
                    .find_map(|tag| tag.strip_prefix(name)?.strip_prefix('='))
            };
            let time = Timestamp(tag("at")?.parse().ok()?);
            let files = tag("files")?.parse().ok()?;
            Some(Snapshot {
                id,
                time,
                workspace: tag("workspace")?.into(),
                history: tag("history")?.into(),
                host: hostname,
                files,
            })
        };
        let mut snapshots: Vec<Snapshot> =
            listed.into_iter().flatten().filter_map(snapshot).collect();
        snapshots.sort_by_key(|snapshot| snapshot.time);
        Ok(snapshots)
    }
}
