//! `gc`, `purge` and `verify`.

use std::path::PathBuf;

use serde::Serialize;

use crate::api::copies::{backups, run_backup};
use crate::api::report::{Completion, PathName, Report, Time, UseError, names};
use crate::api::workspace::Workspace;
use crate::client::ClientError;
use crate::error::{Error, Result};
use crate::history::History;
use crate::history::when::{When, parse};
use crate::host::preflight;
use crate::protocol::{Reply, Request};
pub use crate::store::Part;
use crate::store::{self, EntryKind, Event, Seq};
use crate::sys::{RelPath, Timestamp};

#[derive(Debug, Serialize)]
pub struct GcReport {
    pub store_bytes_before: u64,
    pub store_bytes: u64,
    pub history_start: Time,
    #[serde(skip)]
    pub settings_loss: Option<&'static str>,
}

impl Report for GcReport {}

/// What `gc` would do. It has the fields of `GcReport`.
#[derive(Debug, Serialize)]
pub struct GcPreview {
    pub dry_run: bool,
    pub store_bytes_before: u64,
    /// An estimate.
    pub store_bytes: u64,
    pub history_start: Time,
    pub dropped_steps: u64,
    /// How much more would go after that, to fit the quota.
    pub over_quota_bytes: u64,
}

impl Report for GcPreview {}

/// The paths of a purge that this process may ask for.
#[derive(Debug)]
pub struct PreparedPurge {
    typed: Vec<PathName>,
    inside: Vec<RelPath>,
    outside: Vec<RelPath>,
}

#[derive(Debug, Serialize)]
pub struct PurgeReport {
    pub versions: u64,
    /// Other paths whose history has some of the same bytes, which therefore remain.
    pub copies: Vec<PathName>,
    pub still_in_workspace: Vec<PathName>,
    /// The targets whose snapshots were made before, and still have what was erased.
    pub backups: Vec<PathName>,
    /// The same for targets that have been removed.
    pub removed_backups: Vec<PathName>,
    /// Why `backups` could not be replaced.
    pub backup_errors: Vec<String>,
    #[serde(skip)]
    pub paths: Vec<PathName>,
}

impl Report for PurgeReport {
    fn completion(&self) -> Completion {
        Completion::whole_if(
            self.copies.is_empty() && self.backups.is_empty() && self.removed_backups.is_empty(),
        )
    }
}

#[derive(Debug, Serialize)]
pub struct ProblemReport {
    pub part: Part,
    pub path: Option<PathName>,
    pub time: Option<Time>,
    pub problem: String,
}

#[derive(Debug, Serialize)]
pub struct VerifyReport {
    pub ok: bool,
    pub entries: u64,
    pub blobs: u64,
    pub problems: Vec<ProblemReport>,
    /// How many more problems there are.
    pub unlisted: u64,
    pub repaired: bool,
    /// The ledger or the index is damaged, and can be rebuilt from the other.
    #[serde(skip)]
    pub is_repairable: bool,
    #[serde(skip)]
    pub tried_repair: bool,
}

impl VerifyReport {
    pub fn has_losses(&self) -> bool {
        self.problems
            .iter()
            .any(|problem| matches!(problem.part, Part::Blob | Part::Journal))
    }
}

impl Report for VerifyReport {
    fn completion(&self) -> Completion {
        Completion::whole_if(self.ok)
    }
}

/// The time up to which `gc` would drop history, given a WHEN.
pub fn gc_cutoff(workspace: &Workspace, when: &str) -> Result<Time> {
    // A plain time needs no index, which on a full disk may not be possible to bring up to date.
    Ok(Time(match parse(when, &Timestamp::now().zoned()) {
        Ok(When::Now) => Timestamp::now(),
        Ok(When::Time { time, .. } | When::Age(time)) if time <= Timestamp::now() => time,
        _ => workspace.snapshot()?.instants().resolve(when)?.time,
    }))
}

/// Applies retention and the quota, drops the history of skipped paths, and all history up to `before`.
pub fn gc(workspace: &Workspace, before: Option<Time>) -> Result<GcReport> {
    let (layout, before) = (&workspace.location().layout, before.map(|time| time.0));
    let store_bytes_before = layout.disk_use();
    workspace.client.discard_up_to.set(before);
    workspace.client.call(Request::Collect { before })?;
    let history = History::open(layout, None, Timestamp::now())?;
    crate::api::forks::expire_removed_forks(&history)?;
    let start = history.base.start;
    drop(history);
    let settings_loss = workspace.client.info()?.config.loss();
    workspace.client.release();
    Ok(GcReport {
        settings_loss,
        store_bytes_before,
        store_bytes: layout.disk_use(),
        history_start: Time(start.time),
    })
}

pub fn preview_gc(workspace: &Workspace, before: Option<Time>) -> Result<GcPreview> {
    let before = before.map(|time| time.0);
    let Reply::Forecast(forecast) = workspace.client.call(Request::Forecast { before })? else {
        return Err(ClientError::Unexpected.into());
    };
    workspace.client.release();
    let store_bytes_before = workspace.location().layout.disk_use();
    Ok(GcPreview {
        dry_run: true,
        store_bytes_before,
        store_bytes: store_bytes_before.saturating_sub(forecast.bytes),
        history_start: Time(forecast.start),
        dropped_steps: forecast.steps,
        over_quota_bytes: forecast.over_quota,
    })
}

/// `paths` are in the workspace, or were saved from outside it.
pub fn prepare_purge(workspace: &Workspace, paths: &[PathBuf]) -> Result<PreparedPurge> {
    workspace.client.authorize("purge history")?;
    let history = workspace.snapshot()?;
    let mut prepared = PreparedPurge {
        typed: paths.iter().map(PathName::from).collect(),
        inside: Vec::new(),
        outside: Vec::new(),
    };
    for typed in paths {
        let absolute = workspace.locate_name(typed)?;
        let is_known = if let Ok(inside) = workspace.path(typed) {
            let is_known = history.renames().has_records_of(&inside)?;
            prepared.inside.push(inside);
            is_known
        } else {
            let outside = RelPath::from_root(&absolute).unwrap_or_default();
            let is_below = |event: &Event| matches!(event, Event::Outside(saved) if saved.path.within(&outside));
            let saved = history.index.of_kind(EntryKind::Outside, Seq(0))?;
            let is_known = saved.iter().any(|entry| is_below(&entry.event));
            prepared.outside.push(outside);
            is_known
        };
        // A typing mistake must not pass for a secret that is gone.
        if !is_known && absolute.symlink_metadata().is_err() {
            return Err(UseError::NothingToPurge { path: typed.into() }.into());
        }
    }
    Ok(prepared)
}

pub fn purge(workspace: &Workspace, prepared: PreparedPurge) -> Result<PurgeReport> {
    let (paths, outside) = (prepared.inside.clone(), prepared.outside);
    let Reply::Purged(purged, removed) =
        workspace.client.call(Request::Purge { paths, outside })?
    else {
        return Err(ClientError::Unexpected.into());
    };
    let history = workspace.snapshot()?;
    let is_there = |path: &&RelPath| matches!(history.live_meta(path), Ok(Some(_)));
    Ok(PurgeReport {
        versions: purged.versions,
        copies: names(&purged.copies),
        still_in_workspace: names(prepared.inside.iter().filter(is_there)),
        backups: (backups(workspace)?.into_iter())
            .filter_map(|backup| backup.has_purged.then_some(backup.target))
            .collect(),
        removed_backups: (removed.into_iter().map(|place| PathName(place.into()))).collect(),
        backup_errors: Vec::new(),
        paths: prepared.typed,
    })
}

/// Replaces all snapshots of the targets that still have what was purged by a new one.
pub fn purge_backups(workspace: &Workspace, report: &mut PurgeReport) {
    report.backups.retain(|target| {
        let failure = run_backup(workspace, Some(&target.0), true)
            .err()
            .map(Error::into_message);
        let said = failure
            .iter()
            .map(|it| format!("{}; {}", it.cause, it.hint));
        report.backup_errors.extend(said);
        failure.is_some()
    });
}

/// With `repair`, rebuilds a damaged index from the ledger, or a damaged ledger from the index.
pub fn verify(workspace: &Workspace, repair: bool) -> Result<VerifyReport> {
    let (client, layout) = (&workspace.client, &workspace.location().layout);
    let reply = match client.call(Request::Verify { repair }) {
        // The index may be too damaged for the store to open.
        Err(err) if repair && store::is_damage(&err) && !client.is_served() => {
            client.release();
            preflight::lock_store(layout).and_then(|_lock| store::remove_index(layout))?;
            client.call(Request::Verify { repair })
        }
        reply => reply,
    };
    let Reply::Verdict(verdict) = reply? else {
        return Err(ClientError::Unexpected.into());
    };
    let is_repairable = verdict.index_damaged
        || verdict.ledger_damaged
        || verdict.problems.iter().any(|it| it.part == Part::Baseline);
    let problems = verdict.problems.into_iter().map(|problem| ProblemReport {
        part: problem.part,
        path: problem.path.as_ref().map(PathName::from),
        time: problem.time.map(Time),
        problem: problem.what,
    });
    let report = VerifyReport {
        ok: false,
        entries: verdict.entries,
        blobs: verdict.blobs,
        problems: problems.collect(),
        unlisted: verdict.unlisted,
        repaired: repair && is_repairable,
        is_repairable,
        tried_repair: repair,
    };
    Ok(VerifyReport {
        ok: report.problems.is_empty() || (repair && !report.has_losses()),
        ..report
    })
}
