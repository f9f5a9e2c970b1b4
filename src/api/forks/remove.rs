//! Removes a fork, in a way that `undo` takes back.
//!
//! One that lies in a larger mount is deleted there, like any directory. One with a mount of its own
//! would take its history with it, so it is put aside whole, and expires as that history would.

use std::path::{Path, PathBuf};

use serde::Serialize;

use super::find::{Fork, ForkError, checkout, git_dirs, note};
use super::pending::host_of;
use crate::api::mounts::{cover_worktree, unmount};
use crate::api::report::{Completion, PathName, Progress, Report, Unrestored, UseError};
use crate::api::restore::{Purpose, UndoOptions, job, prepare_undo, settled_history};
use crate::api::workspace::{Workspace, locate};
use crate::error::{Context, Result};
use crate::fork::put_aside::PutAside;
use crate::history::{ForkRecord, History};
use crate::location::Location;
use crate::policy::Rules;
use crate::rewind::{self, Goal, Plan, Round, Target, Want};
use crate::store::{ForkEvent, ForkId, Reversal, StepKind};
use crate::sys::{RelPath, Timestamp, escape};

/// A removed fork keeps its regenerable trees this long.
const REGENERABLE_FOR: std::time::Duration = std::time::Duration::from_secs(86_400);

#[derive(Debug, Serialize)]
pub struct RemovedFork {
    pub removed: PathName,
    /// It stays, with the fork's commits.
    pub branch: Option<String>,
    /// Where `undo` brings it back.
    pub origin: PathName,
    /// What could not be deleted.
    pub left: Vec<Unrestored>,
}

impl Report for RemovedFork {
    fn completion(&self) -> Completion {
        Completion::whole_if(self.left.is_empty())
    }
}

/// A fork that `undo` brings back.
#[derive(Debug, Serialize)]
pub struct ReturningFork {
    pub dry_run: bool,
    pub fork: PathName,
    #[serde(skip)]
    id: ForkId,
    #[serde(skip)]
    kept: PathBuf,
}

impl Report for ReturningFork {}

/// The forks that have been put aside, each with its old place and the present one.
fn put_aside(records: &[ForkRecord]) -> impl Iterator<Item = (&ForkRecord, PathBuf, PathBuf)> {
    records.iter().enumerate().filter_map(|(at, record)| {
        let has_returned =
            |later: &ForkRecord| later.id == record.id && later.event == ForkEvent::Returned;
        match &record.event {
            ForkEvent::Removed { from, kept } if !records[at..].iter().any(has_returned) => {
                Some((record, from.absolute(), kept.absolute()))
            }
            _ => None,
        }
    })
}

fn rules_of(fork: &Path) -> Result<Rules> {
    Workspace::open(fork)?.settings()?.path_rules()
}

/// Frees the room of removed forks: their regenerable trees after a day, and the rest with that part of history.
pub(in crate::api) fn expire_removed_forks(history: &History) -> Result<()> {
    for (record, dir, kept) in put_aside(&history.forks()?) {
        let Some(kept) = PutAside::found(&kept, record.id) else {
            continue;
        };
        if record.at.seq <= history.base.start.seq {
            kept.delete()?;
        } else if record.at.time < Timestamp::now().minus(REGENERABLE_FOR)
            && let Ok(rules) = rules_of(&dir)
        {
            kept.delete_regenerable(&rules)?;
        }
    }
    Ok(())
}

/// The history of the fork that is, or was, at `dir`, and its top there. `origin` is that of its origin.
pub(in crate::api) fn history_of_fork(
    origin: &History,
    id: ForkId,
    dir: &Path,
) -> Result<(History, RelPath)> {
    let workspace = Workspace::open(dir)?;
    let records = origin.forks()?;
    let mut removed = put_aside(&records).filter(|(record, ..)| record.id == id);
    let history = match removed.find_map(|(.., kept)| PutAside::found(&kept, id)) {
        Some(kept) => kept.history(workspace.location())?,
        None => workspace.snapshot()?,
    };
    Ok((history, workspace.here()))
}

/// Returns what stays.
fn delete(
    fork: &Fork,
    git_dir: Option<&Path>,
    command: &str,
    progress: Progress<'_>,
) -> Result<Vec<Unrestored>> {
    let workspace = &fork.workspace;
    let history = settled_history(workspace)?;
    let (at, git_dir) = (
        history.latest()?,
        git_dir.and_then(|it| workspace.location().relative(it)),
    );
    let nothing = |path| Target {
        path,
        want: Want::Nothing { at },
        deep: true,
    };
    let goal = Goal::partial(
        git_dir
            .into_iter()
            .chain([workspace.here()])
            .map(nothing)
            .collect(),
    );
    let mut job = job(goal, StepKind::RemoveFork, command, true);
    job.reversal = Reversal::default();
    let plan = rewind::plan(&history, &job.goal, &Round::first(&job.goal, &job.kind))?;
    let (_, outcome) = (workspace.client).restore(job, (at, plan), progress, &mut |_| Ok(()))?;
    workspace.client.release();
    let name = |path: &RelPath| PathName(workspace.place_of(path));
    let skipped = outcome.skipped.iter();
    let skipped = skipped.map(|path| {
        Unrestored::new(
            name(path),
            "a `skip` rule covers it, so it could not come back",
        )
    });
    Ok(Unrestored::list(&outcome.left, name)
        .into_iter()
        .chain(skipped)
        .collect())
}

/// The origin, which may have been moved since. Once that is gone, it is the checkout of `dir`, or the
/// repository's first one.
fn place_of_undo(fork: &Fork, dir: &Path) -> PathBuf {
    let seen_from = |dir: &Path| -> Result<[Option<PathBuf>; 3]> {
        let workspace = Workspace::open(dir)?;
        let history = workspace.snapshot()?;
        let origin = fork.origin_in(&history)?;
        let origin = origin.map(|(top, _)| workspace.place_of(&top));
        let here = workspace.place_of(&checkout(&workspace, &history, &[])?);
        Ok([origin, Some(fork.origin()), Some(here)])
    };
    let first = git_dirs(fork.dir()).and_then(|git| Some(git.common.parent()?.to_owned()));
    let seen = [Some(dir), first.as_deref()].into_iter().flatten();
    let mut places = seen.flat_map(seen_from).flatten().flatten();
    let found = places.find(|place| place.is_dir() && !place.starts_with(fork.dir()));
    found.unwrap_or(fork.origin())
}

/// `dir` is where the command was run, and `command` what the log is to call it.
pub fn remove_fork(
    dir: &Path,
    fork: &Path,
    command: &str,
    progress: Progress<'_>,
) -> Result<RemovedFork> {
    let fork = Fork::open(&locate(dir, fork)?)?;
    let origin = place_of_undo(&fork, dir);
    let git = git_dirs(fork.dir()).filter(|git| git.own != git.common);
    let git_dir = git.map(|git| git.own);
    let mut report = RemovedFork {
        removed: fork.dir().into(),
        branch: git_dir
            .clone()
            .and_then(|it| crate::fork::worktree::Git(it).branch()),
        origin: (&origin).into(),
        left: Vec::new(),
    };
    if !fork.workspace.here().is_root() {
        // A restore belongs to the checkout that it is run in, and `undo` looks for it there.
        if !origin.starts_with(fork.workspace.place())
            || std::env::set_current_dir(&origin).is_err()
        {
            report.origin = fork.workspace.place().into();
            _ = std::env::set_current_dir(fork.workspace.place());
        }
        report.left = delete(&fork, git_dir.as_deref(), command, progress)?;
        return Ok(report);
    }
    let (origin, location) = (Workspace::open(&origin)?, fork.workspace.location().clone());
    origin
        .client
        .authorize("remove a fork that has a mount of its own")?;
    origin.client.release();
    let (id, dir) = (fork.id, fork.dir().to_owned());
    drop(fork);
    if location.mount.is_some() {
        unmount(&dir, false)?;
    }
    let kept = PutAside::plan(&location.root, &location.layout.dir, id);
    let event = || ForkEvent::Removed {
        from: RelPath::from_root(&location.root).unwrap_or_default(),
        kept: RelPath::from_root(kept.place()).unwrap_or_default(),
    };
    // The first record is in case this process dies. `undo` needs one that comes after git's part has gone.
    let removed =
        note(&origin, id, event()).and_then(|_| kept.take(&location.root, git_dir.as_deref()));
    if removed.is_err() && location.mount.is_some() && location.root.exists() {
        _ = cover_worktree(&location.root, &report.origin.0, false);
    }
    removed?;
    note(&origin, id, event()).map(|_| report)
}

/// The fork that `undo` would bring back, if its removal is the latest thing that was done here.
pub fn fork_to_bring_back(
    workspace: &Workspace,
    options: &UndoOptions,
) -> Result<Option<ReturningFork>> {
    let history = workspace.snapshot()?;
    let (records, mut latest) = (history.forks()?, None);
    for (record, fork, kept) in put_aside(&records).filter(|_| !options.is_redo) {
        let within = checkout(workspace, &history, &[])?;
        // It belongs to its origin, unless that is gone or has another store.
        let mut is_here = true;
        for made in records.iter().filter(|it| it.id == record.id) {
            if let ForkEvent::Forked { top, at, .. } = &made.event {
                let origin = history.last_name_of(top, at.seq)?;
                is_here = options.all || origin.within(&within) || !history.is_live(&origin);
            }
        }
        if is_here && PutAside::found(&kept, record.id).is_some() {
            latest = Some((record, fork, kept));
        }
    }
    let Some((record, fork, kept)) = latest else {
        return Ok(None);
    };
    let is_latest = match prepare_undo(workspace, options)
        .as_ref()
        .map(|it| &it.preview().purpose)
    {
        Ok(Purpose::Undo { target, .. }) => history.steps().get(target.id.0)?.last < record.at.seq,
        Err(err) => matches!(err.cause(), Some(UseError::NothingToUndo { .. })),
        Ok(_) => false,
    };
    workspace.client.release();
    Ok(is_latest.then_some(ReturningFork {
        dry_run: true,
        fork: PathName(fork),
        id: record.id,
        kept,
    }))
}

/// Its git directory goes into the repository's mount. The quota may not refuse that, as for any restore.
fn give_back(kept: &PutAside, dir: &Path) -> Result<()> {
    let list = kept
        .git_place()
        .and_then(|place| Some(place.parent()?.to_owned()));
    let host = list.map(|list| host_of(&list)).transpose()?.flatten();
    let Some(host) = host else {
        return kept.give_back(dir);
    };
    // As a command's step, it is that worktree's own, and the repository's next `undo` passes over it.
    let job = job(
        Goal::partial(Vec::new()),
        StepKind::Command,
        "overlayctl undo",
        true,
    );
    let planned = (host.snapshot()?.latest()?, Plan::default());
    let done = (host.client).restore(job, planned, &|_, _| (), &mut |_| kept.give_back(dir));
    host.client.release();
    done.map(drop)
}

pub fn bring_back_fork(workspace: &Workspace, fork: ReturningFork) -> Result<ReturningFork> {
    let dir = &fork.fork.0;
    workspace.client.authorize("rewind, undo or redo")?;
    workspace.client.release();
    let taken = |dir: &Path| ForkError::PlaceTaken { dir: dir.into() };
    let kept =
        PutAside::found(&fork.kept, fork.id).ok_or(ForkError::NotAFork { dir: dir.into() })?;
    if let Some(place) = [Some(dir.clone()), kept.taken_git_place(fork.id)]
        .into_iter()
        .flatten()
        .find(|it| it.exists())
    {
        return Err(taken(&place).into());
    } else if dir.parent().and_then(Location::mounted_at).is_some() {
        let doing = format!(
            "cannot move {} into the mount above {}",
            escape(kept.tree()),
            escape(dir)
        );
        return Err(std::io::Error::from(std::io::ErrorKind::CrossesDevices)).context(doing);
    }
    give_back(&kept, dir)?;
    note(workspace, fork.id, ForkEvent::Returned)?;
    cover_worktree(dir, &workspace.dir, false)?;
    Ok(ReturningFork {
        dry_run: false,
        ..fork
    })
}
