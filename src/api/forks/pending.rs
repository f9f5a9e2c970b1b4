//! A fork in the making, and the process that clears up if its maker is killed.

use std::ffi::OsString;
use std::io::{Read, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::find::note;
use crate::api::mounts::cover_worktree;
use crate::api::workspace::Workspace;
use crate::error::{Context, Result};
use crate::fork::Draft;
use crate::fork::worktree::Worktree;
use crate::location::Location;
use crate::store::{ForkEvent, ForkId, ForkStart, Instant};
use crate::sys::RelPath;
use crate::wire;

/// What the maker tells its watcher after the fork itself.
const PLACING: u8 = b'p';
const DONE: u8 = b'd';

/// All that it takes to finish a fork, or to take it away.
#[derive(Serialize, Deserialize)]
pub(super) struct PendingFork {
    pub id: ForkId,
    pub dir: OsString,
    /// The directory of the origin's workspace, and the instant.
    pub source: (RelPath, Instant),
    pub start: ForkStart,
    pub worktree: Option<Worktree>,
}

/// The workspace whose mount holds the place of a fork.
pub(super) fn host_of(dir: &Path) -> Result<Option<Workspace>> {
    let parent = dir.parent().unwrap_or(dir);
    #[cfg(test)]
    if crate::sys::simulated::with(|_| ()).is_some() {
        return Ok(Workspace::open(parent).ok());
    }
    let host = Location::mounted_at(parent).map(|_| Workspace::open(parent));
    host.transpose()
}

impl PendingFork {
    pub fn dir(&self) -> &Path {
        self.dir.as_ref()
    }

    pub fn draft<'a>(&self, host: Option<&'a Workspace>) -> Result<Draft<'a>> {
        let name = self.dir().file_name().unwrap_or_default();
        Draft::at(
            self.dir(),
            host.map(|host| (&host.client, host.here().join(name))),
        )
    }

    /// Covers the fork, which is in its place, and records it. It may be run twice.
    pub fn finish(&self) -> Result<()> {
        if host_of(self.dir())?.is_none() {
            cover_worktree(self.dir(), &self.start.origin.absolute(), true)?;
        }
        let (workspace, (top, at)) = (Workspace::open(self.dir())?, self.source.clone());
        let has = |workspace: &Workspace, is_it: fn(&ForkEvent) -> bool| -> Result<bool> {
            let records = workspace.snapshot()?.forks()?;
            Ok(records
                .iter()
                .any(|it| it.id == self.id && is_it(&it.event)))
        };
        if !has(&workspace, |event| matches!(event, ForkEvent::Began(_)))? {
            let (top, start) = (workspace.here(), self.start.clone());
            note(
                &workspace,
                self.id,
                ForkEvent::Began(ForkStart { top, ..start }),
            )?;
        }
        let origin = Workspace::open(&self.start.origin.absolute())?;
        if !has(&origin, |event| matches!(event, ForkEvent::Forked { .. }))? {
            let to = RelPath::from_root(self.dir()).unwrap_or_default();
            note(&origin, self.id, ForkEvent::Forked { top, at, to })?;
        }
        Ok(())
    }

    /// Takes away the draft, the branch and git's record.
    pub fn discard(&self) -> Result<()> {
        let unregistered = (self.worktree.iter()).try_for_each(|it| it.unregister(self.id));
        let host = host_of(self.dir())?;
        self.draft(host.as_ref())?.discard().and(unregistered)
    }
}

/// It waits for the end of its input, which comes however this process ends.
pub(super) struct Watcher(Option<Child>);

impl Watcher {
    pub fn start(pending: &PendingFork) -> Result<Self> {
        if cfg!(test) {
            return Ok(Self(None));
        }
        let mut command = Command::new("/proc/self/exe");
        command.arg0("overlayctl").args(["fork", "--watch"]);
        // Ctrl-C goes to a whole process group.
        command.process_group(0).current_dir("/");
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        let started = command.spawn().and_then(|mut child| {
            (child.stdin.iter_mut()).try_for_each(|input| wire::send(input, pending))?;
            Ok(Self(Some(child)))
        });
        started.context("cannot start the process that clears up after a fork")
    }

    fn tell(&mut self, word: u8) {
        if let Some(input) = self.0.as_mut().and_then(|child| child.stdin.as_mut()) {
            _ = input.write_all(&[word]);
        }
    }

    pub fn tell_of_placing(&mut self) {
        self.tell(PLACING);
    }

    /// Call when the fork is whole, or has been taken away.
    pub fn dismiss(mut self) {
        self.tell(DONE);
        _ = self.0.as_mut().map(Child::wait);
    }
}

/// The watcher's work: if the fork has its name it is finished, and else nothing of it stays.
pub fn finish_abandoned_fork(mut input: impl Read) -> Result<()> {
    let pending: PendingFork = wire::receive(&mut input).context("cannot read which fork it is")?;
    let mut words = Vec::new();
    _ = input.read_to_end(&mut words);
    if words.contains(&DONE) {
        return Ok(());
    }
    let host = host_of(pending.dir())?;
    if words.contains(&PLACING) && !pending.draft(host.as_ref())?.exists() {
        return pending.finish();
    }
    // The maker's lock on the draft, and a git that it has started, may outlast its pipe by a moment.
    _ = pending.discard();
    std::thread::sleep(Duration::from_millis(300));
    pending.discard()
}
