//! Whether what a process does in a workspace is being recorded, and if not, why.

use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde::Serialize;

use crate::api::report::{Completion, Report};
use crate::api::workspace::Workspace;
use crate::location::{Location, state_dir};
use crate::policy::Action;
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
    let is_bare = |device| {
        std::fs::metadata(format!("/proc/{pid}/cwd")).is_ok_and(|meta| meta.dev() != device)
    };
    let is_on_own_disk = |dir: &Path| {
        dir.metadata().is_ok_and(|meta| {
            mount
                .as_ref()
                .is_some_and(|mount| mount.point != *root || meta.dev() == mount.device)
        })
    };
    process::directory(pid).is_some_and(|dir| dir.starts_with(root) && is_on_own_disk(&dir))
        && mount.as_ref().is_some_and(|mount| is_bare(mount.device))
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
    match lapse {
        NotRecording::Unmounted => (
            format!("{root} is not mounted"),
            format!("run `overlayctl mount {word}`, then `{reenter}`"),
        ),
        NotRecording::DeadMount => (
            format!("the daemon for {root} has died"),
            format!("run `overlayctl mount {word}`, then `{reenter}`"),
        ),
        NotRecording::Beneath => (
            format!("this process is in the bare directory {root}, where changes bypass the mount"),
            format!("run `{reenter}`"),
        ),
    }
}

fn obstacle(workspace: &Workspace) -> crate::error::Result<Option<(String, String)>> {
    let is_here = std::env::current_dir().is_ok_and(|dir| dir == workspace.dir);
    if let Some(lapse) = lapse(
        workspace,
        Vec::from_iter(is_here.then(std::process::id)).as_slice(),
    ) {
        return Ok(Some(explain_lapse(workspace, lapse)));
    }
    workspace.client.call(Request::Ping)?;
    if let Some(rule) =
        workspace
            .settings()?
            .path_rules()?
            .find(Action::Skip, &workspace.here(), true)
    {
        return Ok(Some((
            format!(
                "the rule `skip {}` covers this directory",
                escape(&rule.pattern)
            ),
            "`overlayctl rules remove` takes it away".into(),
        )));
    }
    let device = workspace.dir.metadata().map(|meta| meta.dev());
    if let (Some(mount), Ok(device)) = (&workspace.location().mount, device)
        && workspace.dir.starts_with(&mount.point)
        && device != mount.device
    {
        return Ok(Some((
            "this directory is on a file system of its own, which lies over the mount".into(),
            "`overlayctl doctor` says how to cover it".into(),
        )));
    }
    let is_full = workspace.location().layout.has_refused_for_quota();
    Ok(is_full.then(|| {
        (
            "the store is full".into(),
            "`overlayctl status` says how to make room".into(),
        )
    }))
}

/// Whether this conversation has yet to hear of the lapse. From now on it counts as told.
pub(in crate::api) fn is_news(
    workspace: &Workspace,
    conversation: &str,
    lapse: NotRecording,
) -> bool {
    let layout = &workspace.location().layout;
    let key = blake3::hash(
        format!(
            "{conversation} {lapse:?} {layout:?} {:?}",
            layout.last_served()
        )
        .as_bytes(),
    )
    .to_hex();
    let (file, key) = (state_dir().join(TOLD), &key[..16]);
    let told = std::fs::read_to_string(&file).unwrap_or_default();
    let is_news = !told.lines().any(|line| line == key);
    if is_news {
        _ = (told.len() as u64 > LONGEST_TOLD).then(|| std::fs::remove_file(&file));
        _ = std::fs::create_dir_all(state_dir()).and_then(|()| {
            writeln!(
                std::fs::File::options()
                    .append(true)
                    .create(true)
                    .open(&file)?,
                "{key}"
            )
        });
    }
    is_news
}

/// Whether a mount holds `dir`.
pub fn is_covered(dir: &Path) -> bool {
    Location::mounted_at(dir).is_some()
}
