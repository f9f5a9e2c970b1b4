//! Makes a workspace, with its history, from a backup.

use std::cell::Cell;
use std::path::{Path, PathBuf};

use serde::Serialize;

use crate::api::report::{
    Completion, PathName, Progress, Report, Time, Unrestored, UseError, joined, names,
};
use crate::api::restore::{RestoreReport, RewindOptions, commit, prepare_rewind};
use crate::api::workspace::{Workspace, locate};
use crate::backup::{
    self, BackupError, Destination, Password, Recovery, RecoveryProgress, Restic, Series, Snapshot,
};
use crate::error::{Error, Result};
use crate::history::when::{When, parse};
use crate::location::{Location, absolute, state};
use crate::store::Layout;
use crate::sys::{self, Timestamp, escape, quoted};

#[derive(Debug, Default, clap::Args)]
pub struct RecoverOptions {
    pub target: PathBuf,
    /// A new or empty directory. A home's may have files already
    pub dir: PathBuf,
    /// The instant to get the files as of [default: the latest that was backed up]
    #[arg(long, value_name = "WHEN")]
    pub at: Option<String>,
    /// Its path on the old machine, or the end of that, if the target has several
    #[arg(long, value_name = "PATH")]
    pub workspace: Option<PathBuf>,
    /// The old machine's name, if several have backed up that path
    #[arg(long, value_name = "NAME")]
    pub host: Option<String>,
    /// What the log is to call the step that goes back to `at`.
    #[arg(skip)]
    pub command: String,
}

/// A path that came from an earlier snapshot, and may be an earlier version.
#[derive(Debug, Serialize)]
pub struct OlderPath {
    pub path: PathName,
    pub time: Time,
}

#[derive(Debug, Serialize)]
pub struct RecoverReport {
    pub workspace: String,
    pub host: String,
    pub directory: PathName,
    pub snapshot: String,
    pub time: Time,
    pub files: u64,
    pub bytes: u64,
    /// What the workspace had, and no backup has: trees that tools make again, and anything else.
    pub regenerable: Vec<PathName>,
    pub missing: Vec<PathName>,
    /// The same as `missing`, with the reasons.
    pub unrestored: Vec<Unrestored>,
    pub older: Vec<OlderPath>,
    /// What else the backup cannot give.
    pub losses: Vec<String>,
    /// The paths of which an earlier version is damaged.
    pub damaged_versions: Vec<PathName>,
    /// The directory with the files that were in the way.
    pub replaced: Option<PathName>,
    /// The rewind from the snapshot's instant to the one that was asked for.
    pub rewind: Option<RestoreReport>,
    /// An earlier snapshot that had far more files.
    pub fuller: Option<Time>,
    /// The command that has the directory covered again.
    pub cover: String,
}

impl Report for RecoverReport {
    fn completion(&self) -> Completion {
        let is_rewound = self
            .rewind
            .iter()
            .all(|it| it.completion() == Completion::Done);
        let is_exact = self.missing.is_empty() && self.older.is_empty();
        Completion::whole_if(
            is_rewound && is_exact && self.losses.is_empty() && self.damaged_versions.is_empty(),
        )
    }
}

fn latest(series: &Series) -> &Snapshot {
    &series[series.len() - 1]
}

/// The snapshots of the one workspace and machine that are meant.
fn choose_series(all: Vec<Snapshot>, options: &RecoverOptions) -> Result<Series> {
    let mut all = backup::into_series(all);
    let workspaces =
        std::collections::BTreeSet::from_iter(all.iter().map(|it| escape(&latest(it).workspace)));
    if let Some(path) = &options.workspace {
        let wanted = Snapshot::name_of_workspace(&path.components().collect::<PathBuf>());
        all.retain(|series| {
            series
                .iter()
                .any(|it| Path::new(&it.workspace).ends_with(&wanted))
        });
    }
    // Machines of one name are told apart by a part of their history's id.
    let label = |series: &Series| match &latest(series).host {
        host if all.iter().filter(|it| latest(it).host == *host).count() == 1 => host.clone(),
        host => format!("{host}/{:.6}", latest(series).history),
    };
    let is_named = |series: &&Series| {
        let host = options.host.as_ref();
        host.is_none_or(|host| {
            *host == label(series) || series.iter().any(|it| it.host.eq_ignore_ascii_case(host))
        })
    };
    let named = Vec::from_iter(all.iter().filter(is_named));
    let are_apart = named
        .windows(2)
        .any(|it| latest(it[0]).workspace != latest(it[1]).workspace);
    match named[..] {
        [one] => Ok(one.clone()),
        _ if all.is_empty() || are_apart => Err(BackupError::WhichWorkspace {
            list: joined(workspaces, ", "),
        }
        .into()),
        _ => {
            let described =
                |it| format!("{} (last on {})", escape(label(it)), Time(latest(it).time));
            let list = joined(all.iter().map(described), ", ");
            Err(BackupError::WhichHost { list }.into())
        }
    }
}

fn is_own_home(dir: &Path) -> bool {
    absolute(&sys::home()).is_ok_and(|home| home == dir)
}

fn check_directory(dir: &Path, layout: &Layout, is_nearly_done: bool) -> Result<()> {
    if Location::mounted_at(dir).is_some() {
        Err(BackupError::Covered { dir: dir.into() }.into())
    } else if layout.exists() && !is_nearly_done {
        Err(BackupError::HasHistory {
            quoted: quoted(dir),
            dir: dir.into(),
        }
        .into())
    } else {
        Ok(())
    }
}

/// The position of the snapshot that is meant, and whether it is later than the instant that is.
fn choose_snapshot(
    series: &Series,
    at: Option<&str>,
    begun: Option<&RecoveryProgress>,
) -> Option<(usize, bool)> {
    let time = match at.map(|at| parse(at, &Timestamp::now().zoned())) {
        Some(Ok(When::Time { time, .. } | When::Age(time))) => Some(time),
        _ => None,
    };
    // Each has history up to its instant. The first one after a time is the likeliest to still have that time.
    let later = |is_whole: bool| {
        let counts = |it: &Snapshot| Some(it.time) >= time && (!is_whole || it.missing == Some(0));
        time.and_then(|_| series.iter().position(counts))
    };
    let chosen = match begun {
        Some(begun) if begun.at.as_deref() != at => return None,
        Some(begun) => series.iter().position(|it| it.id == begun.snapshot)?,
        None => later(true).or(later(false)).unwrap_or(series.len() - 1),
    };
    Some((
        chosen,
        at.is_some() && time.is_none_or(|time| time < series[chosen].time),
    ))
}

/// `on_bytes` hears how many of how many bytes have been fetched.
pub fn recover(
    here: &Path,
    options: &RecoverOptions,
    password: &Password,
    on_bytes: &dyn Fn(u64, u64),
    progress: Progress<'_>,
) -> Result<RecoverReport> {
    let dir = locate(here, &options.dir)?;
    let target = Destination::new(Destination::place_of(here, &options.target)?, password)?;
    let layout = Location::usual_store(&dir);
    let begun = RecoveryProgress::load(&backup::work_dir(&layout)).filter(|_| dir.exists());
    let has_files = begun.is_none()
        && dir.exists()
        && !std::fs::read_dir(&dir).is_ok_and(|mut it| it.next().is_none());
    let not_empty = || Error::from(UseError::NotEmpty { dir: (&dir).into() });
    let is_nearly_done = begun.as_ref().is_some_and(|it| it.result.is_some());
    check_directory(&dir, &layout, is_nearly_done).map_err(|err| {
        if has_files && !is_own_home(&dir) {
            not_empty()
        } else {
            err
        }
    })?;
    let mut restic = Restic::new(&target);
    let all = crate::wait::during("restic", || restic.impatient().snapshots())?;
    if all.is_empty() {
        return Err(BackupError::NoSnapshots {
            place: (&target.place).into(),
        }
        .into());
    }
    let series = choose_series(all, options)?;
    let chosen = choose_snapshot(&series, options.at.as_deref(), begun.as_ref());
    let (chosen, is_later) =
        chosen.ok_or_else(|| BackupError::OtherRecovery { dir: (&dir).into() })?;
    let snapshot = &series[chosen];
    // Format 2 does not say.
    let was_in_homes = Path::new(&snapshot.workspace).parent() == Some("/home".as_ref());
    let is_home = snapshot.is_home || (snapshot.has_old_format() && was_in_homes);
    if has_files && !(is_home && dir.is_dir()) {
        return Err(not_empty());
    }
    let part = Cell::new([0; 3]);
    let goes_on = |written: u64| {
        let [done, size, all] = part.get();
        on_bytes(done + written.min(size), all);
        true
    };
    restic.goes_on = &goes_on;
    let recovery = Recovery {
        repository: &restic,
        series: &series,
        chosen,
        dir: &dir,
        layout: &layout,
        is_home,
        on_part: &|sizes| part.set(sizes),
    };
    let begun = begun.unwrap_or_else(|| RecoveryProgress::new(snapshot, options.at.clone()));
    let recovered = recovery.run(begun).map_err(|err| {
        let message = err.into_message();
        let hint = if message.hint.is_empty() {
            message.hint
        } else {
            message.hint + "; then "
        };
        BackupError::Interrupted {
            cause: message.cause,
            hint,
        }
    })?;
    state::shelter(&absolute(&layout.dir)?);
    let rewind = is_later
        .then(|| rewind_to(&dir, options, progress))
        .transpose();
    _ = sys::remove_tree(&backup::work_dir(&layout));
    let rewind = rewind.map_err(|err| UseError::RecoveredButNotRewound {
        dir: (&dir).into(),
        time: Time(snapshot.time),
        cause: err.to_string(),
    })?;
    let is_fuller = |it: &&Snapshot| it.files > 2 * snapshot.files && options.at.is_none();
    let fuller = series[..chosen]
        .iter()
        .rfind(is_fuller)
        .map(|it| Time(it.time));
    Ok(RecoverReport {
        rewind,
        fuller,
        ..report(snapshot, dir, is_home, recovered)
    })
}

fn rewind_to(
    dir: &Path,
    options: &RecoverOptions,
    progress: Progress<'_>,
) -> Result<RestoreReport> {
    let workspace = Workspace::open(dir)?;
    let options = RewindOptions {
        when: options.at.clone().unwrap_or_default(),
        all: true,
        unseen: true,
        preserve_times: true,
        command: options.command.clone(),
        ..RewindOptions::default()
    };
    commit(&workspace, prepare_rewind(&workspace, &options)?, progress)
}

fn report(
    snapshot: &Snapshot,
    dir: PathBuf,
    is_home: bool,
    recovered: backup::Recovered,
) -> RecoverReport {
    let mut losses = Vec::from_iter(match recovered.history_until {
        None => Some("its history is damaged, so there is none here".into()),
        Some(time) if time < snapshot.time => {
            Some(format!("its history is damaged after {}", Time(time)))
        }
        Some(_) => None,
    });
    let said = [
        (
            recovered.has_lost_entries,
            "a part of its history is damaged; `overlayctl status` shows that as a gap",
        ),
        (
            recovered.is_partial,
            "an earlier release made it, which left out the files outside repositories",
        ),
    ];
    losses.extend(said.into_iter().filter(|it| it.0).map(|it| it.1.to_owned()));
    losses.extend(recovered.keys_fault.map(|cause| {
        format!("this machine's .ssh/authorized_keys was replaced, and its keys could not be added ({cause}); add them before you log out")
    }));
    let older = recovered.older.iter().map(|(path, time)| OlderPath {
        path: path.into(),
        time: Time(*time),
    });
    let unrestored = recovered
        .missing
        .iter()
        .map(|(path, why)| Unrestored::new(path.into(), why));
    RecoverReport {
        workspace: snapshot.workspace.clone(),
        host: snapshot.host.clone(),
        snapshot: snapshot.id.clone(),
        time: Time(snapshot.time),
        files: recovered.files,
        bytes: recovered.bytes,
        regenerable: names(&recovered.regenerable),
        missing: names(recovered.missing.keys()),
        unrestored: unrestored.collect(),
        older: older.collect(),
        losses,
        damaged_versions: names(&recovered.damaged_versions),
        replaced: recovered.replaced.map(|name| PathName(dir.join(name))),
        rewind: None,
        fuller: None,
        cover: match () {
            () if is_own_home(&dir) => "overlayctl init --home".into(),
            () if is_home => format!(
                "overlayctl init --home, as the user whose home {} is",
                quoted(&dir)
            ),
            () => format!("overlayctl init {}", quoted(&dir)),
        },
        directory: PathName(dir),
    }
}
