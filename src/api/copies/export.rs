//! Writes the tree of an instant into another directory, to keep or to rehearse a restore.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Serialize;

use crate::api::report::{
    Completion, PathName, Progress, Report, Time, Unrestored, UseError, names,
};
use crate::api::workspace::{Workspace, locate};
use crate::backup::DrillResult;
use crate::changes::{self, Difference};
use crate::error::{Context, Result};
use crate::fork::detach_worktrees;
use crate::history::{History, Selection};
use crate::policy::units::show_size;
use crate::protocol::{Drill, Reply, Request};
use crate::rewind::Goal;
use crate::rewind::export::{Exported, export as write_out};
use crate::store::{Instant, Loss};
use crate::sys::{self, Dir, RelPath, Timestamp, escape};
use crate::tree::Doubt;

const USUAL_DRILL_AGE: Duration = Duration::from_secs(86_400);

#[derive(Debug, Serialize)]
pub struct ExportReport {
    pub time: Time,
    pub directory: PathName,
    pub files: u64,
    pub bytes: u64,
    pub unrestored: Vec<Unrestored>,
    pub skipped: Vec<PathName>,
    /// Linked worktrees whose repository is not in the copy. They are there without their `.git`.
    pub detached: Vec<PathName>,
    /// An age reached further back than history, and `time` is its start.
    #[serde(skip)]
    pub is_cut_short: bool,
}

impl Report for ExportReport {
    fn completion(&self) -> Completion {
        Completion::whole_if(self.unrestored.is_empty())
    }
}

#[derive(Debug, clap::Args)]
pub struct DrillOptions {
    /// The instant to restore [default: a day ago, or the start of history if that is later]
    when: Option<String>,
    /// Restore the whole tree, not only what differs from now
    #[arg(long)]
    full: bool,
    /// Make the scratch directory here [default: in $TMPDIR, or else /var/tmp]
    #[arg(long, value_name = "DIR")]
    scratch: Option<PathBuf>,
}

#[derive(Debug, Serialize)]
pub struct DrillSummary {
    pub ran: Time,
    pub restored: Time,
    pub ok: bool,
    pub files: u64,
    pub bytes: u64,
    pub seconds: f64,
    pub failures: u64,
}

impl From<&Drill> for DrillSummary {
    fn from(drill: &Drill) -> Self {
        Self {
            ran: Time(drill.ran),
            restored: Time(drill.restored),
            ok: drill.failures == 0,
            files: drill.files,
            bytes: drill.bytes,
            seconds: drill.seconds,
            failures: drill.failures,
        }
    }
}

#[derive(Debug, Serialize)]
pub struct DrillReport {
    #[serde(flatten)]
    pub summary: DrillSummary,
    pub unrestored: Vec<Unrestored>,
    /// Paths that history is known not to have, and that were not tried.
    pub not_in_history: usize,
    pub backups: Vec<BackupDrill>,
    #[serde(skip)]
    pub workspace: PathName,
}

/// What was restored from the latest snapshot in a target.
#[derive(Debug, Serialize)]
pub struct BackupDrill {
    pub target: PathName,
    #[serde(flatten)]
    pub result: DrillResult,
    pub error: Option<String>,
}

impl Report for DrillReport {
    fn completion(&self) -> Completion {
        Completion::whole_if(self.summary.ok)
    }
}

/// A private directory that is deleted afterwards, whatever the modes inside.
pub(in crate::api) struct Scratch(tempfile::TempDir);

impl Scratch {
    /// One level down, because a restored root brings its own mode.
    pub fn path(&self) -> PathBuf {
        self.0.path().join("tree")
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        _ = sys::remove_tree(&self.path());
    }
}

fn usual_drill_instant(history: &History) -> Result<Instant> {
    let day_ago = Timestamp::now().minus(USUAL_DRILL_AGE);
    // Inside thinned history, only the end of a stretch can be restored.
    let mut stretches = history.base.thinned.iter();
    let thinned = stretches.find(|(from, to)| from.time < day_ago && day_ago < to.time);
    Ok(thinned
        .map(|(_, to)| *to)
        .or(history.index.instant_at(day_ago)?)
        .map_or(history.base.start, |at| at.max(history.base.start)))
}

/// `dir` must lie outside `top`, which is about to be read.
fn locate_outside(workspace: &Workspace, dir: &Path, top: &RelPath) -> Result<PathBuf> {
    let dir = locate(&workspace.acting().dir, dir)?;
    match workspace.location().relative(&dir) {
        Some(inside) if inside.within(top) => {
            Err(UseError::InsideWorkspace { dir: dir.into() }.into())
        }
        _ => Ok(dir),
    }
}

/// In `parent`, or else `$TMPDIR`, or else `/var/tmp`, which unlike `/tmp` is seldom in memory.
pub(in crate::api) fn scratch(workspace: &Workspace, parent: Option<&Path>) -> Result<Scratch> {
    let usual = std::env::var_os("TMPDIR").map_or_else(|| "/var/tmp".into(), PathBuf::from);
    let parent = &locate_outside(workspace, parent.unwrap_or(&usual), &RelPath::root())?;
    let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
    let outer = tempfile::Builder::new()
        .prefix("rewindfs-")
        .permissions(private)
        .tempdir_in(parent);
    outer
        .and_then(|outer| std::fs::create_dir(outer.path().join("tree")).map(|()| Scratch(outer)))
        .context(format_args!(
            "cannot create a directory in {}",
            escape(parent)
        ))
}

/// Exports, and if files change while they are being read, does so again.
pub(in crate::api) fn write_tree(
    workspace: &Workspace,
    mut history: History,
    (top, at): (&RelPath, Instant),
    dir: &Path,
    progress: Progress<'_>,
) -> Result<Exported> {
    let mut tries = 0;
    loop {
        let goal = Goal::rewind(std::slice::from_ref(top), at);
        let mut exported = write_out(&history, goal, top, dir, progress)?;
        let seen = history.latest()?.seq;
        history = workspace.snapshot()?;
        exported.doubt_overtaken(&history, seen, (top, at))?;
        let mut doubts = exported.outcome.left.values();
        if tries == 2 || !doubts.any(|doubt| *doubt == Doubt::Changing) {
            return Ok(exported);
        }
        sys::remove_tree(dir)
            .and_then(|()| std::fs::create_dir(dir))
            .context(format_args!("cannot clear {}", escape(dir)))?;
        (history, tries) = (workspace.snapshot()?, tries + 1);
        history.instants().check_has(at)?;
    }
}

/// `dir` must not exist, or be empty.
pub fn export(
    workspace: &Workspace,
    when: &str,
    dir: &Path,
    all: bool,
    progress: Progress<'_>,
) -> Result<ExportReport> {
    if let Some((home, _)) = workspace.home_of_instant(when, Path::new("."))? {
        return export(&home, when, &workspace.dir.join(dir), all, progress);
    }
    workspace.client.flush_mappings();
    let history = workspace.rechecked_snapshot(true)?;
    let resolved = workspace.resolve_for(&history, when, &[])?;
    let scope = workspace.scope(&history, &[resolved.at], all)?;
    let dir = locate_outside(workspace, dir, scope.top())?;
    let top = history
        .renames()
        .directory_origin(scope.top(), resolved.at.seq)?;
    if dir.exists() && !std::fs::read_dir(&dir).is_ok_and(|mut entries| entries.next().is_none()) {
        return Err(UseError::NotEmpty { dir: dir.into() }.into());
    }
    std::fs::create_dir_all(&dir).context(format_args!("cannot create {}", escape(&dir)))?;
    let exported = write_tree(workspace, history, (&top, resolved.at), &dir, progress)?;
    let detached = detach_worktrees(&workspace.place_of(&top), &dir, &exported.dot_gits())?;
    Ok(ExportReport {
        detached: names(&detached),
        time: Time(resolved.at.time),
        directory: PathName(dir),
        files: exported.files,
        bytes: exported.bytes,
        unrestored: Unrestored::list(&exported.outcome.left, PathName::from),
        skipped: names(&exported.outcome.skipped),
        is_cut_short: resolved.is_cut_short,
    })
}

/// Rehearses a restore in a scratch directory, and records how it went.
pub fn drill(
    workspace: &Workspace,
    options: &DrillOptions,
    progress: Progress<'_>,
) -> Result<DrillReport> {
    let (began, history) = (std::time::Instant::now(), workspace.snapshot()?);
    let at = options.when.as_deref().map_or_else(
        || usual_drill_instant(&history),
        |when| history.instants().resolve(when),
    )?;
    let changes = changes::between(&history, at, History::NOW, &Selection::default())?;
    let differing = changes
        .iter()
        .filter(|change| !change.is_dir())
        .filter_map(|change| change.before.as_ref());
    let needed: u64 = differing
        .clone()
        .map(|node| node.meta.size.min(node.meta.blocks * 512))
        .sum();
    let unknown = changes.iter().filter(
        |change| matches!(&change.difference, Difference::Unknown(doubt) if !matches!(doubt, Doubt::Entries(_))),
    );
    let paths: Vec<RelPath> = if options.full {
        vec![RelPath::root()]
    } else {
        differing
            .map(|node| node.path.clone())
            .chain(unknown.map(|change| change.path.clone()))
            .collect()
    };

    let scratch = scratch(workspace, options.scratch.as_deref())?;
    let dir = scratch.path();
    let space = Dir::open_path(&dir).and_then(sys::space);
    if space.context("cannot use the scratch directory")?.free / 2 < needed {
        let (dir, size) = (dir.into(), show_size(needed));
        return Err(UseError::NoRoomForDrill { dir, size }.into());
    }
    let goal = Goal::rewind(&paths, at);
    let exported = write_out(&history, goal, &RelPath::root(), &dir, progress)?;
    let mut left = exported.outcome.left;
    // History is known to be blind in gaps and after expiry. A drill fails where it should have delivered.
    let is_failure = |doubt: &Doubt| matches!(doubt, Doubt::Failed(_) | Doubt::Lost(Loss::Damaged));
    let blind = left.extract_if(.., |_, doubt| !is_failure(doubt)).count();
    for path in history.damaged_copies(options.full)? {
        let why = "its copy in the baseline is damaged; run `overlayctl verify --repair`";
        left.insert(path, Doubt::Failed(why.into()));
    }
    drop(history);
    let backups = drill_backups(workspace)?;
    let failed_backups = backups.iter().filter(|backup| backup.error.is_some());
    let drill = Drill {
        ran: Timestamp::now(),
        restored: at.time,
        files: exported.files,
        bytes: exported.bytes,
        seconds: began.elapsed().as_secs_f64(),
        failures: (left.len() + failed_backups.count()) as u64,
    };
    workspace.client.call(Request::Drilled(drill.clone()))?;
    Ok(DrillReport {
        summary: (&drill).into(),
        unrestored: Unrestored::list(&left, PathName::from),
        not_in_history: blind,
        backups,
        workspace: workspace.place().into(),
    })
}

fn drill_backups(workspace: &Workspace) -> Result<Vec<BackupDrill>> {
    let mut backups = Vec::new();
    if let Reply::BackupsDrilled(all) = workspace.client.call(Request::DrillBackups)? {
        for (place, tried) in all {
            backups.push(BackupDrill {
                target: PathName(place.into()),
                result: tried.clone().unwrap_or_default(),
                error: tried.err(),
            });
        }
    }
    Ok(backups)
}
