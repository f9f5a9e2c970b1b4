//! Adds, lists, runs and removes backups.

use std::path::Path;
use std::time::Duration;

use serde::Serialize;

use crate::api::report::{Completion, PathName, Report, Time, Unrestored, names};
use crate::api::workspace::{Workspace, locate};
pub use crate::backup::Password;
use crate::backup::{self, BackupError, BackupScope, BackupState, Destination, Manifest, Restic};
use crate::error::Result;
use crate::protocol::Request;
use crate::sys::{self, RelPath, Timestamp};

#[derive(Debug, Clone, Serialize)]
pub struct BackupReport {
    pub target: PathName,
    /// The latest one's id, the instant that it has, and how many files.
    pub snapshot: Option<String>,
    pub time: Option<Time>,
    pub files: Option<u64>,
    /// The age of the oldest change that it lacks. 0 if there is none.
    pub behind_seconds: u64,
    /// It is whole, has every change, and is in the target.
    pub current: bool,
    pub incomplete: bool,
    pub missing: Vec<Unrestored>,
    /// Whether a snapshot still has something that was purged.
    pub has_purged: bool,
    pub running: bool,
    /// Why the last snapshot, check or drill failed.
    pub error: Option<String>,
}

fn with_reasons(missing: &[(RelPath, String)]) -> Vec<Unrestored> {
    let one = |(path, reason): &(RelPath, String)| Unrestored::new(path.into(), reason);
    missing.iter().map(one).collect()
}

/// A quick look at a target that is a directory. A user who may not look, or a disk that hangs, proves nothing.
fn is_missing_from_directory(place: &Path, id: &str) -> bool {
    let (listing, id) = (place.join("snapshots"), id.to_owned());
    let (answer, answered) = crossbeam_channel::bounded(1);
    let look = move || match std::fs::read_dir(listing) {
        Ok(files) => !files
            .flatten()
            .any(|it| it.file_name().to_string_lossy().starts_with(&id)),
        Err(err) => err.kind() == std::io::ErrorKind::NotFound,
    };
    place.is_absolute()
        && sys::thread::spawn_without_signals(move || _ = answer.send(look())).is_ok()
        && answered.recv_timeout(Duration::from_secs(1)) == Ok(true)
}

impl From<BackupState> for BackupReport {
    fn from(state: BackupState) -> Self {
        let age = |since: Timestamp| (Timestamp::now().0 - since.0).max(1) as u64;
        let last = state.last.as_ref();
        let is_gone = || {
            !state.is_running
                && last.is_some_and(|it| is_missing_from_directory(state.place.as_ref(), &it.id))
        };
        let gone = || {
            is_gone().then(|| "the latest snapshot is not there; is the disk plugged in?".into())
        };
        let (error, incomplete) = (
            state.failure.or_else(gone),
            last.is_some_and(|it| it.is_incomplete()),
        );
        Self {
            snapshot: last.map(|last| last.id.clone()),
            time: last.map(|last| Time(last.time)),
            files: last.map(|last| last.files),
            target: PathName(state.place.into()),
            behind_seconds: (state.behind_since.map_or(0, age)).div_ceil(sys::clock::SECOND as u64),
            current: state.behind_since.is_none() && !incomplete && error.is_none(),
            incomplete,
            missing: with_reasons(&state.missing),
            has_purged: state.has_purged,
            running: state.is_running,
            error,
        }
    }
}

impl BackupReport {
    pub fn warnings(&self) -> impl Iterator<Item = String> + use<> {
        let target = &self.target;
        let failed =
            (self.error.as_ref()).map(|it| format!("the backup to {target} has failed: {it}"));
        let lacks = self.missing.first().map(|it| {
            format!("the backup to {target} is incomplete: it lacks {it}. `overlayctl backup list` names all such paths")
        });
        let purged = self.has_purged.then(|| {
            format!("the backup to {target} still has what was purged; `overlayctl backup run --forget-older` removes it")
        });
        [failed, lacks, purged].into_iter().flatten()
    }
}

impl Report for Vec<BackupReport> {}

/// All targets, after a snapshot in one or in each.
#[derive(Debug, Serialize)]
#[serde(transparent)]
pub struct BackupRun {
    pub targets: Vec<BackupReport>,
    #[serde(skip)]
    only: Option<PathName>,
}

impl Report for BackupRun {
    fn completion(&self) -> Completion {
        let is_meant =
            |it: &&BackupReport| self.only.as_ref().is_none_or(|only| *only == it.target);
        let mut meant = self.targets.iter().filter(is_meant);
        Completion::whole_if(meant.all(|it| !it.incomplete && it.error.is_none()))
    }
}

#[derive(Debug, Serialize)]
pub struct AddedBackup {
    pub target: PathName,
    /// The repository is new.
    pub created: bool,
    /// What a snapshot would have now, and would leave out.
    pub files: u64,
    pub bytes: u64,
    pub history_bytes: u64,
    pub regenerable: Vec<PathName>,
    pub skipped: Vec<PathName>,
    pub missing: Vec<Unrestored>,
    #[serde(skip)]
    pub is_mounted: bool,
    /// The password's file, if it would be lost with the home.
    #[serde(skip)]
    pub password_in_home: Option<PathName>,
}

impl Report for AddedBackup {}

#[derive(Debug, Serialize)]
pub struct RemovedBackup {
    pub target: PathName,
}

impl Report for RemovedBackup {}

/// Refuses what can be refused before a password is asked for.
pub fn check_backup_target(workspace: &Workspace, typed: &Path) -> Result<()> {
    workspace.client.authorize("add a backup target")?;
    let (location, place) = (
        workspace.location(),
        Destination::place_of(&workspace.dir, typed)?,
    );
    let dir = Path::new(&place);
    if location.relative(dir).is_some() || dir.starts_with(&location.layout.dir) {
        return Err(BackupError::TargetInside { place: dir.into() }.into());
    }
    workspace.client.release();
    Ok(())
}

pub fn add_backup(workspace: &Workspace, typed: &Path, password: &Password) -> Result<AddedBackup> {
    check_backup_target(workspace, typed)?;
    let (client, layout) = (&workspace.client, &workspace.location().layout);
    let target = Destination::new(Destination::place_of(&workspace.dir, typed)?, password)?;
    let (rules, mut password_in_home) = (workspace.settings()?.path_rules()?, None);
    if let Password::File(file) = password
        && let Some(path) = workspace
            .location()
            .relative(&locate(&workspace.dir, file)?)
        && file.is_file()
    {
        // In a home there is no other place. In a project it could be committed.
        if layout.is_home() {
            password_in_home = Some(file.into());
        } else if rules.treatment(&path, false, None).0.is_some() {
            return Err(BackupError::PasswordInside { file: file.into() }.into());
        }
    }
    let created = crate::wait::during("restic", || Restic::new(&target).open_or_create())?;
    let history = client.history()?;
    let (at, history_bytes) = (history.last_instant()?, backup::saved_size(&history)?);
    drop(history);
    let scope = BackupScope::new(&backup::patterns(&rules), layout)?;
    let take = || Manifest::take(client.tree(), &scope, at, &|| client.history());
    let manifest = crate::wait::during("the files to be counted", take)?;
    let summary = manifest.summary();
    let added = AddedBackup {
        target: PathName(target.place.clone().into()),
        created,
        files: summary.files,
        bytes: summary.bytes,
        history_bytes,
        regenerable: names(&summary.regenerable),
        skipped: names(&manifest.skipped),
        missing: with_reasons(&summary.missing),
        is_mounted: client.is_served(),
        password_in_home,
    };
    let is_new = created;
    client
        .call(Request::AddBackup { target, is_new })
        .map(|_| added)
}

/// The repository stays as it is.
pub fn remove_backup(workspace: &Workspace, typed: &Path) -> Result<RemovedBackup> {
    let place = Destination::place_of(&workspace.dir, typed)?;
    let target = PathName(place.clone().into());
    workspace.client.call(Request::RemoveBackup { place })?;
    Ok(RemovedBackup { target })
}

pub(in crate::api) fn backups(workspace: &Workspace) -> Result<Vec<BackupReport>> {
    let (_, states) = workspace.client.copies()?;
    Ok(states.into_iter().map(Into::into).collect())
}

/// Asks each target first.
pub fn list_backups(workspace: &Workspace) -> Result<Vec<BackupReport>> {
    workspace.client.flush_mappings();
    workspace.client.call(Request::CheckBackups)?;
    backups(workspace)
}

/// With `forgets_older`, the new snapshot is the only one that stays.
pub fn run_backup(
    workspace: &Workspace,
    typed: Option<&Path>,
    forgets_older: bool,
) -> Result<BackupRun> {
    let place = typed.map(|typed| Destination::place_of(&workspace.dir, typed));
    let place = place.transpose()?;
    let only = place.clone().map(|place| PathName(place.into()));
    workspace.client.flush_mappings();
    workspace.client.call(Request::RunBackup {
        place,
        forgets_older,
    })?;
    backups(workspace).map(|targets| BackupRun { targets, only })
}

/// Makes a snapshot in each target that is behind. It tries each, and returns the first failure.
pub fn catch_up_backups(workspace: &Workspace) -> Result<BackupRun> {
    let behind = list_backups(workspace)?
        .into_iter()
        .filter(|it| it.behind_seconds > 0);
    let runs = behind.map(|it| run_backup(workspace, Some(&it.target.0), false).map(drop));
    runs.reduce(Result::and).transpose()?;
    let (targets, only) = (backups(workspace)?, None);
    Ok(BackupRun { targets, only })
}
