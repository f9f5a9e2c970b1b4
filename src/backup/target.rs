//! One backup target: what the store keeps of it, and the helper process that talks to it.

use std::ffi::OsString;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::AtomicBool;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::orders::{FromHelper, HelperReply, Order, ToHelper};
use super::scope::Patterns;
use super::snapshots::Snapshot;
use super::{BackupError, Destination};
use crate::error::{Context, Error, Result};
use crate::store::{Seq, Store};
use crate::sys::thread::User;
use crate::sys::{self, RelPath, RootDir, Timestamp};
use crate::wire;

/// Makes the command line of a helper process.
pub type Launcher = fn() -> Command;

/// What the store's file has of a target.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TargetRecord {
    pub target: Destination,
    /// Whoever added it. The helper has their rights.
    pub user: (u32, u32),
    #[serde(default)]
    pub session_groups: Vec<u32>,
    pub history: String,
    /// The latest snapshot, and the position in history that it has reached.
    pub last: Option<(Snapshot, Seq)>,
    pub expired_at: Timestamp,
    #[serde(default)]
    pub findings: Findings,
}

/// What is known of the latest snapshot and of the target.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct Findings {
    /// The rules that the snapshot was made under, and the paths that it lacks.
    pub rules: Patterns,
    pub missing: Vec<(RelPath, String)>,
    /// The time of a later change that has no record.
    pub unseen_change: Option<Timestamp>,
    /// Why the last snapshot or check failed.
    pub failure: Option<String>,
    /// What the last drill found. No later snapshot mends that, since restic would use the damaged data again.
    pub damage: Option<String>,
    /// Whether a snapshot may have something that has been purged.
    pub has_purged: bool,
    /// The ids of the snapshots that are whole. restic also saves one when a file fails, with the same tags.
    pub whole: Vec<String>,
}

pub struct BackupTarget {
    pub record: Mutex<TargetRecord>,
    /// Held for a whole task.
    pub helper: Mutex<Option<HelperProcess>>,
    pub is_wanted: AtomicBool,
    pub is_removed: AtomicBool,
}

pub struct HelperProcess {
    child: Child,
    socket: UnixStream,
    user: User,
}

impl TargetRecord {
    pub fn user(&self) -> User {
        User {
            session_groups: self.session_groups.clone(),
            ..self.user.into()
        }
    }
}

impl BackupTarget {
    pub fn of(record: TargetRecord) -> Self {
        Self {
            record: record.into(),
            helper: None.into(),
            is_wanted: false.into(),
            is_removed: false.into(),
        }
    }

    pub fn latest(&self) -> Option<Snapshot> {
        Some(self.record.lock().last.clone()?.0)
    }

    pub fn place(&self) -> OsString {
        self.record.lock().target.place.clone()
    }
}

impl HelperProcess {
    /// Without `tree`, the workspace has been deleted.
    pub fn start(
        launcher: Launcher,
        record: &TargetRecord,
        tree: Option<&RootDir>,
    ) -> Result<Self> {
        let (mut command, user) = (launcher(), record.user());
        if sys::is_root() && user.uid != 0 {
            user.run(&mut command);
            let variables = record.target.environment.iter().cloned();
            let variables = variables.filter(|(name, _)| !name.starts_with("AWS_"));
            command.env_clear().envs(variables);
        }
        let mut start = || {
            let (socket, theirs) = UnixStream::pair()?;
            sys::socket::send_fds(&socket, 0, tree.map(AsFd::as_fd).as_slice())?;
            command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null());
            let child = command.current_dir("/").spawn()?;
            std::io::Result::Ok(Self {
                child,
                socket,
                user: user.clone(),
            })
        };
        start().context("cannot start the process that makes backups")
    }

    /// Adding the target again may have changed whose settings and program it is given.
    pub fn serves(&mut self, record: &TargetRecord) -> bool {
        self.user == record.user() && matches!(self.child.try_wait(), Ok(None))
    }

    pub fn order(&mut self, order: Order, store: &Store) -> Result<HelperReply> {
        let mut message = ToHelper::Order(order.into());
        loop {
            match wire::send(&self.socket, &message).and_then(|()| wire::receive(&self.socket)) {
                Ok(FromHelper::Done(answer)) => return answer.map_err(Error::Refused),
                Ok(FromHelper::Sync) => {
                    let synced = Timestamp::now();
                    let drained = store.drain().map_err(Error::into_message);
                    message = ToHelper::Synced(drained.map(|()| synced));
                }
                Err(_) => {
                    _ = (self.child.kill(), self.child.wait());
                    return Err(BackupError::HelperEnded.into());
                }
            }
        }
    }
}

impl Drop for HelperProcess {
    fn drop(&mut self) {
        _ = (
            self.socket.shutdown(std::net::Shutdown::Both),
            self.child.wait(),
        );
    }
}
