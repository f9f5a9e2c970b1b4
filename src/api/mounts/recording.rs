//! Whether what a process does in a workspace is being recorded, and if not, why.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::Serialize;

use crate::api::report::{Completion, Report};
use crate::api::workspace::Workspace;
use crate::location::{Location, state_dir};
use crate::policy::{Action, edit};
use crate::protocol::Request;
use crate::sys::{escape, process, quoted};

/// The agents' conversations that have been told are listed in this file of the state directory.
const TOLD: &str = "told";
const LONGEST_TOLD: u64 = 64 << 10;

/// Why changes are not being recorded.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NotRecording {
    Unmounted,
    DeadMount,
    Beneath,
}

#[derive(Debug, Serialize)]
pub struct RecordingReport {
    pub recording: bool,
    pub reason: Option<String>,
    pub hint: Option<String>,
}

impl Report for RecordingReport {
    fn completion(&self) -> Completion {
        Completion::whole_if(self.recording)
    }
}

/// Whether a change by this process in `dir` would be recorded. It is quick enough for a shell's prompt.
pub fn check_recording(dir: &Path) -> RecordingReport {
    let obstacle = match Workspace::open(dir).and_then(|workspace| obstacle(&workspace)) {
        Ok(obstacle) => obstacle,
        Err(err) => Some(err.into_message()).map(|failure| (failure.cause, failure.hint)),
    };
    let (reason, hint) = obstacle.unzip();
    RecordingReport {
        recording: reason.is_none(),
        reason,
        hint,
    }
}

/// Whether the working directory of a process is in the bare directory under the mount.
fn is_beneath(workspace: &Workspace, pid: u32) -> bool {
    let Location { root, mount, .. } = workspace.location();
    let Some(mount) = mount else { return false };
    let is_on_own_disk = |meta: Metadata| mount.point != *root || meta.dev() == mount.device;
    let is_below = |dir: PathBuf| dir.starts_with(root) && dir.metadata().is_ok_and(is_on_own_disk);
    process::directory(pid).is_some_and(is_below)
        && std::fs::metadata(format!("/proc/{pid}/cwd")).is_ok_and(|it| it.dev() != mount.device)
}

/// `pids` are the processes whose changes are meant.
pub(in crate::api) fn lapse(workspace: &Workspace, pids: &[u32]) -> Option<NotRecording> {
    match &workspace.location().mount {
        None => Some(NotRecording::Unmounted),
        Some(mount) if !workspace.client.is_served() && mount.is_dead() => {
            Some(NotRecording::DeadMount)
        }
        Some(_) => pids
            .iter()
            .any(|&pid| is_beneath(workspace, pid))
            .then_some(NotRecording::Beneath),
    }
}

/// The cause and the cure.
pub(in crate::api) fn explain_lapse(
    workspace: &Workspace,
    lapse: NotRecording,
) -> (String, String) {
    let root = escape(&workspace.location().root);
    let word = quoted(&workspace.location().root);
    let reenter = if workspace.place() == workspace.location().root {
        "cd \"$PWD\"".into()
    } else {
        format!("cd {}", quoted(workspace.place()))
    };
    let remount = format!("run `overlayctl mount {word}`, then `{reenter}`");
    match lapse {
        NotRecording::Unmounted => (format!("{root} is not mounted"), remount),
        NotRecording::DeadMount => (format!("the daemon for {root} has died"), remount),
        NotRecording::Beneath => (
            format!("this process is in the bare directory {root}, where changes bypass the mount"),
            format!("run `{reenter}`"),
        ),
    }
}

fn obstacle(workspace: &Workspace) -> crate::error::Result<Option<(String, String)>> {
    let is_here = std::env::current_dir().is_ok_and(|dir| dir == workspace.dir);
    if let Some(lapse) = lapse(workspace, is_here.then(std::process::id).as_slice()) {
        return Ok(Some(explain_lapse(workspace, lapse)));
    }
    workspace.client.call(Request::Ping)?;
    let found = |cause: &str, cure: &str| Ok(Some((cause.into(), cure.into())));
    let rules = workspace.settings()?.path_rules()?;
    if let Some(rule) = rules.find(Action::Skip, &workspace.here(), true) {
        let pattern = escape(&rule.pattern);
        let cause = format!("the rule `skip {pattern}` covers this directory");
        return found(&cause, "`overlayctl rules remove` takes it away");
    }
    let device = workspace.dir.metadata().map(|meta| meta.dev());
    if let (Some(mount), Ok(device)) = (&workspace.location().mount, device)
        && workspace.dir.starts_with(&mount.point)
        && device != mount.device
    {
        let cause = "this directory is on a file system of its own, which lies over the mount";
        return found(cause, "`overlayctl doctor` says how to cover it");
    }
    if workspace.location().layout.has_refused_for_quota() {
        let cure = "`overlayctl status` says how to make room";
        return found("the store is full", cure);
    }
    Ok(None)
}

/// Whether this conversation has yet to hear of the lapse. From now on it counts as told.
pub(in crate::api) fn is_news(
    workspace: &Workspace,
    conversation: &str,
    lapse: NotRecording,
) -> bool {
    let layout = &workspace.location().layout;
    let served = layout.last_served();
    let key =
        blake3::hash(format!("{conversation} {lapse:?} {layout:?} {served:?}").as_bytes()).to_hex();
    let (file, key) = (state_dir().join(TOLD), &key[..16]);
    let told = std::fs::read_to_string(&file).unwrap_or_default();
    let is_news = !told.lines().any(|line| line == key);
    if is_news {
        _ = (told.len() as u64 > LONGEST_TOLD).then(|| std::fs::remove_file(&file));
        _ = edit::append(&file, &format!("{key}\n"));
    }
    is_news
}

/// Whether a mount holds `dir`.
pub fn is_covered(dir: &Path) -> bool {
    Location::mounted_at(dir).is_some()
}
