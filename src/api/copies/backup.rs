//! The baseline's state, backups, and recovering from one.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Serialize;

use crate::api::report::{Completion, PathName, Progress, Report, Time, UseError, names};
use crate::api::restore::{RestoreReport, RewindOptions, commit, prepare_rewind};
use crate::api::workspace::{Workspace, locate};
use crate::backup::{self, BackupError, BackupState, Destination, Restic, Snapshot};
use crate::baseline::BaselineState;
use crate::error::{Context, Result};
use crate::history::when::{When, parse};
use crate::host::preflight;
use crate::location::{Location, state};
use crate::protocol::Request;
use crate::store::baseline::Omitted;
use crate::sys::{self, Timestamp, escape, quoted};

/// Somebody is waiting to hear whether the place can be reached.
const FIRST_CONTACT: Duration = Duration::from_secs(45);

#[derive(Debug, Serialize)]
pub struct LeftOutReport {
    pub path: PathName,
    pub bytes: u64,
    pub reason: Omitted,
}

#[derive(Debug, Serialize)]
pub struct BaselineReport {
    pub enabled: bool,
    /// It has every file that it has room for, as it is now.
    pub complete: bool,
    pub files: u64,
    pub bytes: u64,
    pub files_left_out: u64,
    pub bytes_left_out: u64,
    /// The largest of those.
    pub left_out: Vec<LeftOutReport>,
}

impl From<&BaselineState> for BaselineReport {
    fn from(state: &BaselineState) -> Self {
        let left_out = state
            .largest_left_out
            .iter()
            .map(|(path, bytes, reason)| LeftOutReport {
                path: path.into(),
                bytes: *bytes,
                reason: *reason,
            });
        Self {
            enabled: state.is_on,
            complete: state.is_complete,
            files: state.copied.0,
            bytes: state.copied.1,
            files_left_out: state.left_out.0,
            bytes_left_out: state.left_out.1,
            left_out: left_out.collect(),
        }
    }
}

#[derive(Debug, Clone, Serialize)]
pub struct BackupReport {
    pub target: PathName,
    /// The latest one's id, the instant that it has, and how many files.
    pub snapshot: Option<String>,
    pub time: Option<Time>,
    pub files: Option<u64>,
    /// The age of the oldest change that it lacks. 0 if there is none.
    pub behind_seconds: u64,
    pub current: bool,
    pub running: bool,
    /// Why the last attempt failed.
    pub error: Option<String>,
}

impl From<BackupState> for BackupReport {
    fn from(state: BackupState) -> Self {
        let age = |since: Timestamp| (Timestamp::now().0 - since.0).max(1) as u64;
        Self {
            target: PathName(state.place.into()),
            time: state.last.as_ref().map(|last| Time(last.time)),
            files: state.last.as_ref().map(|last| last.files),
            snapshot: state.last.map(|last| last.id),
            behind_seconds: (state.behind_since.map_or(0, age)).div_ceil(sys::clock::SECOND as u64),
            current: state.behind_since.is_none(),
            running: state.is_running,
            error: state.failure,
        }
    }
}

impl Report for Vec<BackupReport> {}

#[derive(Debug, Serialize)]
pub struct AddedBackup {
    pub target: PathName,
    /// The repository is new.
    pub created: bool,
    #[serde(skip)]
    pub is_mounted: bool,
}

impl Report for AddedBackup {}

#[derive(Debug, Serialize)]
pub struct RemovedBackup {
    pub target: PathName,
}

impl Report for RemovedBackup {}

pub fn add_backup(
    workspace: &Workspace,
    typed: &Path,
    password_file: &Path,
) -> Result<AddedBackup> {
    workspace.client.authorize("add a backup target")?;
    let (location, password_file) = (workspace.location(), workspace.dir.join(password_file));
    let target = Destination::new(
        Destination::place_of(&workspace.dir, typed)?,
        &password_file,
    )?;
    if let Some(dir) = target
        .directory()
        .filter(|dir| location.relative(dir).is_some() || dir.starts_with(&location.layout.dir))
    {
        return Err(BackupError::TargetInside { place: dir.into() }.into());
    }
    let inside = location
        .relative(&locate(&workspace.dir, &password_file)?)
        .filter(|_| password_file.is_file());
    let rules = workspace.settings()?.path_rules()?;
    if inside.is_some_and(|path| rules.treatment(&path, false, None).0.is_some()) {
        return Err(BackupError::PasswordInside {
            file: password_file.into(),
        }
        .into());
    }
    let mut restic = Restic::new(&target);
    restic.patience = FIRST_CONTACT;
    let created = crate::wait::during("restic", || restic.open_or_create())?;
    let added = AddedBackup {
        target: PathName(target.place.clone().into()),
        created,
        is_mounted: workspace.client.is_served(),
    };
    workspace
        .client
        .call(Request::AddBackup(target))
        .map(|_| added)
}

/// The repository stays as it is.
pub fn remove_backup(workspace: &Workspace, typed: &Path) -> Result<RemovedBackup> {
    let place = Destination::place_of(&workspace.dir, typed)?;
    workspace.client.call(Request::RemoveBackup {
        place: place.clone(),
    })?;
    Ok(RemovedBackup {
        target: PathName(place.into()),
    })
}

pub fn backups(workspace: &Workspace) -> Result<Vec<BackupReport>> {
    let (_, states) = workspace.client.copies()?;
    Ok(states.into_iter().map(Into::into).collect())
}

/// With `forgets_older`, the new snapshot is the only one that stays.
pub fn run_backup(
    workspace: &Workspace,
    typed: Option<&Path>,
    forgets_older: bool,
) -> Result<Vec<BackupReport>> {
    let place = typed
        .map(|typed| Destination::place_of(&workspace.dir, typed))
        .transpose()?;
    workspace.client.flush_mappings();
    workspace.client.call(Request::RunBackup {
        place,
        forgets_older,
    })?;
    backups(workspace)
}

#[derive(Debug, Default)]
pub struct RecoverOptions {
    pub target: PathBuf,
    pub dir: PathBuf,
    pub password_file: PathBuf,
    pub at: Option<String>,
    /// The path that it had on the old machine.
    pub workspace: Option<PathBuf>,
    /// What the log is to call the step that goes back to `at`.
    pub command: String,
}

#[derive(Debug, Serialize)]
pub struct RecoverReport {
    pub workspace: String,
    pub directory: PathName,
    pub snapshot: String,
    pub time: Time,
    pub files: u64,
    pub bytes: u64,
    /// What the workspace had, and no backup has: trees that tools make again, and anything else.
    pub regenerable: Vec<PathName>,
    pub missing: Vec<PathName>,
    /// The rewind from the snapshot's instant to the one that was asked for.
    pub rewind: Option<RestoreReport>,
    /// An earlier snapshot that had far more files.
    pub fuller: Option<Time>,
}

impl Report for RecoverReport {
    fn completion(&self) -> Completion {
        Completion::whole_if(
            self.missing.is_empty()
                && self
                    .rewind
                    .as_ref()
                    .is_none_or(|rewind| rewind.completion() == Completion::Done),
        )
    }
}

fn snapshots_of(
    restic: &Restic<'_>,
    place: &std::ffi::OsStr,
    workspace: Option<&Path>,
) -> Result<Vec<Snapshot>> {
    let mut snapshots = crate::wait::during("restic", || restic.snapshots())?;
    let known: std::collections::BTreeSet<String> = snapshots
        .iter()
        .map(|snapshot| snapshot.workspace.clone())
        .collect();
    let wanted =
        workspace.map(|path| Snapshot::name_of_workspace(&path.components().collect::<PathBuf>()));
    snapshots.retain(|snapshot| {
        wanted
            .as_ref()
            .is_none_or(|wanted| Path::new(&snapshot.workspace).ends_with(wanted))
    });
    let is_one = snapshots
        .first()
        .is_some_and(|first| snapshots.iter().all(|it| it.workspace == first.workspace));
    if known.is_empty() {
        let place = place.into();
        return Err(BackupError::NoSnapshots { place }.into());
    } else if !is_one {
        let list = known.iter().map(escape).collect::<Vec<_>>().join(", ");
        return Err(BackupError::WhichWorkspace { list }.into());
    }
    Ok(snapshots)
}

/// Makes a new workspace, with its history, from a backup.
pub fn recover(
    here: &Path,
    options: &RecoverOptions,
    progress: Progress<'_>,
) -> Result<RecoverReport> {
    let dir = locate(here, &options.dir)?;
    let target = Destination::new(
        Destination::place_of(here, &options.target)?,
        &here.join(&options.password_file),
    )?;
    let (layout, was_there) = (Location::usual_store(&dir), dir.exists());
    if was_there && !std::fs::read_dir(&dir).is_ok_and(|mut entries| entries.next().is_none()) {
        return Err(UseError::NotEmpty { dir: dir.into() }.into());
    } else if Location::mounted_at(&dir).is_some() {
        return Err(BackupError::Covered { dir: dir.into() }.into());
    } else if layout.exists() {
        return Err(BackupError::HasHistory {
            quoted: quoted(&dir),
            dir: dir.into(),
        }
        .into());
    }
    let restic = Restic::new(&target);
    let snapshots = snapshots_of(&restic, &target.place, options.workspace.as_deref())?;
    // Each has history up to its instant. The first one after a time is the likeliest to still have that time.
    let now = Timestamp::now().zoned();
    let time = match options.at.as_deref().map(|at| parse(at, &now)) {
        Some(Ok(When::Time { time, .. } | When::Age(time))) => Some(time),
        _ => None,
    };
    let later = time.and_then(|time| snapshots.iter().find(|snapshot| snapshot.time >= time));
    let snapshot = later
        .or(snapshots.last())
        .ok_or_else(|| BackupError::NoSnapshots {
            place: (&target.place).into(),
        })?;
    std::fs::create_dir_all(&dir).context(format_args!("cannot create {}", escape(&dir)))?;
    let recovered = layout
        .create()
        .and_then(|()| preflight::lock_store(&layout))
        .and_then(|_lock| {
            crate::wait::during("restic", || {
                backup::recover(&restic, snapshot, &dir, &layout)
            })
        });
    let recovered = recovered.inspect_err(|_| {
        _ = sys::remove_tree(&layout.dir);
        if sys::remove_tree(&dir).is_ok() && was_there {
            _ = std::fs::create_dir(&dir);
        }
    })?;
    state::shelter(&crate::location::absolute(&layout.dir)?);
    let rewind = options
        .at
        .clone()
        .filter(|_| time.is_none_or(|time| time < snapshot.time))
        .map(|when| {
            let workspace = Workspace::open(&dir)?;
            let prepared = prepare_rewind(
                &workspace,
                &RewindOptions {
                    when,
                    all: true,
                    unseen: true,
                    preserve_times: true,
                    command: options.command.clone(),
                    ..RewindOptions::default()
                },
            )?;
            commit(&workspace, prepared, progress)
        });
    let rewind = rewind
        .transpose()
        .map_err(|err| UseError::RecoveredButNotRewound {
            dir: (&dir).into(),
            time: Time(snapshot.time),
            cause: err.to_string(),
        })?;
    let fuller = snapshots.iter().rfind(|other| {
        other.time < snapshot.time && other.files > 2 * snapshot.files && options.at.is_none()
    });
    Ok(RecoverReport {
        workspace: snapshot.workspace.clone(),
        directory: PathName(dir),
        snapshot: snapshot.id.clone(),
        time: Time(snapshot.time),
        files: recovered.files,
        bytes: recovered.bytes,
        regenerable: names(&recovered.regenerable),
        missing: names(&recovered.missing),
        rewind,
        fuller: fuller.map(|other| Time(other.time)),
    })
}
