//! Has a worktree covered that lies outside the mount of its repository.

use std::path::Path;
use std::time::Duration;

use super::mount::served;
use crate::error::{Context, Result};
use crate::host::{self, MountOptions};
use crate::location::{Joining, Location, absolute, repositories_above};
use crate::protocol::{Config, Request};
use crate::sys::Timestamp;

/// Half of a hook's time. It can save without the mount.
const HOOK_PATIENCE: Duration = Duration::from_secs(1);

/// Has the project's daemon start the mount, which then descends from no agent and outlasts its sandbox.
fn ask_to_cover(joining: &Joining, patience: Option<Duration>) -> Result<()> {
    joining.enrol()?;
    let store = joining.project.layout.project_store();
    let keeper = Location::all()
        .into_iter()
        .find(|it| it.layout.dir == store);
    if let Some(client) = keeper.and_then(served) {
        client.patience.set(patience);
        let only = Some(joining.top.clone().into());
        _ = client.call(Request::CoverWorktrees { only });
    }
    Ok(())
}

/// Covers the new checkout `dir` as a part of the project of `origin`, which is the top of the
/// checkout that it was made from. Returns once changes to it are recorded.
pub fn cover_worktree(dir: &Path, origin: &Path, is_new_fork: bool) -> Result<()> {
    let top = absolute(dir)?;
    if Location::mounted_at(&top).is_some() {
        return Ok(());
    }
    let joining = match Joining::of_worktree(&top) {
        Some(joining) => joining,
        None => {
            let project = Location::find(origin)?;
            let known = project.layout.project_link().map(|link| link.repository);
            let repository = crate::location::shared_git_of(&top).or(known);
            Joining {
                top: top.clone(),
                repository: repository.map_or_else(|| absolute(origin), Ok)?,
                project,
            }
        }
    };
    if is_new_fork {
        joining.enrol()?;
        let made = Timestamp::now();
        crate::sys::clock::wait_for_file_clock(made);
        let marked = Location::with_root(&top, &[]).map_or(Ok(()), |it| it.layout.set_forked(made));
        marked.context("cannot write to the store")?;
    }
    ask_to_cover(&joining, None)?;
    // This also says why, if the daemon could not.
    match Location::mounted_at(&top) {
        Some(_) => Ok(()),
        None => host::start(&MountOptions::of(top)),
    }
}

/// For a hook: covers the worktree that holds `dir`, unless that has been covered before. Whether
/// or not that works, it has a store afterwards.
pub(in crate::api) fn cover_if_new_worktree(dir: &Path) -> Option<()> {
    let dir = absolute(dir).ok()?;
    let top = Location::mounted_at(&dir)
        .is_none()
        .then(|| repositories_above(&dir).next())??;
    let joining = Joining::of_worktree(top)?;
    let settings = Config::last_used(&joining.project.layout).settings().ok()?;
    let is_known = Location::with_root(top, &[]).is_some_and(|it| it.is_still_there());
    let is_due = !is_known && settings.worktrees != Some(false);
    is_due.then(|| ask_to_cover(&joining, Some(HOOK_PATIENCE)).ok())?
}
