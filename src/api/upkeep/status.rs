//! Whether a workspace is covered, and what its history holds.

use std::time::Duration;

use serde::Serialize;

use super::rules::{is_near_quota, skippable_tree};
use crate::api::copies::{BackupReport, BaselineReport, DrillSummary};
use crate::api::mounts::{ProcessInside, edge_notes};
use crate::api::report::{PathName, Report, Time, joined};
use crate::api::workspace::Workspace;
use crate::error::Result;
use crate::history::{History, Ignores, Usage};
use crate::policy::Durability;
use crate::protocol::{Config, Info};
use crate::store::Gap;
pub use crate::store::GapCause;
use crate::sys::{RelPath, Timestamp, escape, quoted};

const MOST_GIVEN_BACK: usize = 1000;
/// After this long, the index as it is will do.
const INDEXING_PATIENCE: Duration = Duration::from_millis(500);

/// A time when changes could go unseen.
#[derive(Debug, Serialize)]
pub struct GapReport {
    pub from: Time,
    /// `None` while it lasts.
    pub to: Option<Time>,
    pub cause: GapCause,
}

#[derive(Debug, Serialize)]
pub struct UsageReport {
    pub path: PathName,
    pub bytes: u64,
}

#[derive(Debug, Serialize)]
pub struct StatusReport {
    pub workspace: PathName,
    pub mountpoint: Option<PathName>,
    pub mounted: bool,
    pub dead_mount: bool,
    pub daemon_pid: Option<u32>,
    pub store: PathName,
    pub store_bytes: u64,
    /// The part of `store_bytes` that does not count against the quota: the last day's deletions.
    pub deleted_bytes: u64,
    pub quota_bytes: Option<u64>,
    pub durability: Option<Durability>,
    pub history_start: Time,
    pub thinned_until: Option<Time>,
    pub gaps: Vec<GapReport>,
    pub bypassing: Vec<ProcessInside>,
    /// What takes the most room, if room is short.
    pub largest: Vec<UsageReport>,
    /// The latest deleted files whose space was given back, the largest first.
    pub given_back: Vec<UsageReport>,
    pub last_drill: Option<DrillSummary>,
    pub baseline: BaselineReport,
    pub backups: Vec<BackupReport>,
    pub warnings: Vec<String>,
    /// If the quota is nearly used up, a command that makes room and drops no history of source files.
    pub make_room: Option<String>,
}

impl Report for StatusReport {}

pub fn status(workspace: &Workspace) -> Result<StatusReport> {
    let (client, location) = (&workspace.client, workspace.location());
    let mounted = client.is_served();
    let info = match client.info() {
        Err(err) if mounted => return Err(err),
        info => info,
    };
    client.patience.set(mounted.then_some(INDEXING_PATIENCE));
    let history = client.history();
    client.patience.set(None);
    // The index may not be possible to bring up to date, which is when this matters most.
    let history = history.or_else(|err| {
        History::open(&location.layout, client.tree(), Timestamp::now()).map_err(|_| err)
    });
    let (history, info, mut warnings) = match (history, info) {
        (Err(_), Err(err)) | (Err(err), _) => return Err(err),
        (Ok(history), Ok(info)) => (history, Some(info), Vec::new()),
        (Ok(history), Err(err)) => (history, None, vec![err.into_message().to_string()]),
    };
    let info = info.as_ref();

    // One large change can be refused while the store is far from full.
    let is_short = |info: &&Info| is_near_quota(info) || location.layout.has_refused_for_quota();
    let is_tight = info.is_some_and(|info| is_short(&info) || info.above_floor < 0);
    let largest = if is_tight {
        history.usage(5)?
    } else {
        Vec::new()
    };
    let make_room = info
        .filter(is_short)
        .map(|info| way_to_make_room(&history, info, &largest))
        .transpose()?;
    if let Some(info) = info {
        warnings.extend(warnings_of(workspace, info, mounted, make_room.as_deref()));
    }
    let (baseline, backups) = client.copies().unwrap_or_default();
    let backups: Vec<BackupReport> = backups.into_iter().map(Into::into).collect();
    let trouble = baseline.trouble.iter();
    warnings.extend(trouble.map(|why| format!("the baseline is not being kept: {why}")));
    warnings.extend(backups.iter().flat_map(BackupReport::warnings));
    warnings.extend(warning_of_unsaved(&history));
    let gaps = history.gaps.iter().map(|gap| GapReport {
        from: Time(gap.from),
        to: (gap.to != Timestamp::MAX).then_some(Time(gap.to)),
        cause: gap.cause,
    });
    let store_bytes = location.layout.disk_use();
    Ok(StatusReport {
        given_back: given_back(&history)?,
        workspace: (&location.root).into(),
        mountpoint: location.mount.as_ref().map(|mount| (&mount.point).into()),
        mounted,
        dead_mount: !mounted && location.mount.is_some(),
        daemon_pid: info.filter(|_| mounted).map(|info| info.pid),
        store: (&location.layout.dir).into(),
        store_bytes,
        deleted_bytes: history.index.exempt_bytes()?.min(store_bytes),
        quota_bytes: info.map(|info| info.quota),
        durability: info.map(|info| match info.strict {
            true => Durability::Strict,
            false => Durability::Default,
        }),
        history_start: Time(history.base.start.time),
        thinned_until: history.base.thinned.last().map(|(_, end)| Time(end.time)),
        gaps: gaps.collect(),
        bypassing: info.map_or(Vec::new(), |info| info.bypassing.clone()),
        largest: largest.iter().map(|it| room(&it.path, it.bytes)).collect(),
        last_drill: info
            .and_then(|info| info.drill.as_ref())
            .map(DrillSummary::from),
        baseline: (&baseline).into(),
        backups,
        warnings,
        make_room,
    })
}

fn room(path: &RelPath, bytes: u64) -> UsageReport {
    let path = path.into();
    UsageReport { path, bytes }
}

fn given_back(history: &History) -> Result<Vec<UsageReport>> {
    let entries = history.index.given_back(MOST_GIVEN_BACK)?;
    let changes = entries.iter().filter_map(|entry| entry.change());
    let mut given_back = Vec::from_iter(changes.map(|it| room(&it.path, it.meta.size)));
    given_back.sort_by_key(|file| std::cmp::Reverse(file.bytes));
    Ok(given_back)
}

fn warning_of_unsaved(history: &History) -> Option<String> {
    let day_ago = Timestamp::now().minus(Duration::from_secs(86_400));
    let is_recent = |gap: &&Gap| gap.cause == GapCause::Full && gap.to > day_ago;
    let until = history.gaps.iter().rfind(is_recent)?.to;
    Some(format!(
        "until {until}, changes outside your repositories passed unsaved, because the disk was full or the store was failing"
    ))
}

/// Skipping an ignored tree if that frees a good part of the store, and else a larger quota.
fn way_to_make_room(history: &History, info: &Info, largest: &[Usage]) -> Result<String> {
    let rules = info.config.settings()?.path_rules()?;
    let ignores = Ignores::new(history, History::NOW);
    let is_large = |usage: &&Usage| usage.bytes >= info.store_bytes / 3;
    let skippable = largest
        .iter()
        .filter(is_large)
        .find_map(|usage| skippable_tree(usage, &rules, &ignores));
    Ok(match skippable {
        Some(pattern) => format!("overlayctl rules add skip {}", quoted(pattern)),
        None => format!(
            "overlayctl reload --quota {}M",
            (2 * info.quota.max(info.store_bytes)).div_ceil(1 << 20)
        ),
    })
}

fn warnings_of(
    workspace: &Workspace,
    info: &Info,
    mounted: bool,
    make_room: Option<&str>,
) -> Vec<String> {
    let mut warnings = Vec::from_iter(info.config.loss().map(String::from));
    if !info.bypassing.is_empty() {
        warnings.push(format!(
            "these bypass capture, because they are in the bare directory: {}. Restart them, or in a shell run: cd \"$PWD\"",
            joined(&info.bypassing, "; ")
        ));
    }
    if let Some(command) = make_room {
        let percent = info.store_bytes * 100 / info.quota.max(1);
        warnings.push(format!(
            "the store is at {percent}% of its quota, and changes fail with ENOSPC once the last day alone fills it. \
             To make room and keep the history of your source files, run: {command}"
        ));
    }
    if info.above_floor < 0 {
        warnings.push(
            "the store's disk is nearly full, so overwriting files fails with ENOSPC, and a deleted file keeps its space while history has it. \
             `overlayctl purge PATH` frees that of one path, `overlayctl gc --before WHEN` drops all older history, and `overlayctl rules suggest` finds what need not be saved"
                .into(),
        );
    }
    if let Some((time, what)) = &info.trouble {
        warnings.push(format!("at {time}, {what}"));
    }
    for agent in info.braked.iter().map(escape) {
        warnings.push(format!(
"the brake has stopped {agent} from deleting and overwriting; `overlayctl release` lets it go on"
));
    }
    if mounted && workspace.location().layout.is_home() {
        let notes = edge_notes(workspace.location()).into_iter();
        let disks = notes.filter(|note| note.topic == "inner disk");
        warnings.extend(disks.map(|note| format!("{}; {}", note.problem, note.fix)));
    }
    if mounted && !info.watches {
        warnings.push("changes from beneath the mount cannot be watched, so the kernel caches for one second only; `overlayctl doctor` says why".into());
    }
    match Config::of(workspace.location()) {
        Ok(config) if mounted && !config.same_files(&info.config) => warnings.push(
            "the settings have changed since the daemon read them; run `overlayctl reload`".into(),
        ),
        Ok(_) => {}
        Err(err) => warnings.push(err.to_string()),
    }
    warnings
}
