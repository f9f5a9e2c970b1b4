//! The versions of one file, and how two of them differ.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use super::diff::Diff;
use super::show::{Version, show};
use crate::api::report::{PathName, StepName, Time, WorkName};
use crate::api::workspace::{Scope, Workspace};
use crate::changes::PathChange;
use crate::error::Result;
use crate::history::text::WhiteSpace;
use crate::history::{History, Lineage, LineageVersion};
use crate::store::{Instant, Seq};
use crate::sys::RelPath;
use crate::tree::{Node, Split};

/// What `show` needs to find a version. The path is from the workspace's root.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct VersionName {
    pub path: PathName,
    pub when: String,
}

/// The step that made a version.
#[derive(Debug)]
pub struct VersionAuthor {
    pub step: StepName,
    pub time: Time,
    pub actor: String,
    pub session: Option<WorkName>,
    /// Its prompt, or else its command.
    pub words: String,
}

#[derive(Debug)]
pub struct ListedVersion {
    pub name: VersionName,
    /// How many are newer.
    pub number: usize,
    /// `None` for how the file was before history has any change to it.
    pub author: Option<VersionAuthor>,
    pub renamed_from: Option<PathName>,
    pub is_deleted: bool,
    /// The file is like this now.
    pub is_current: bool,
    /// The step wrote what was there already.
    pub is_unchanged: bool,
}

#[derive(Debug, Default)]
pub struct VersionsOptions {
    pub path: PathBuf,
    /// Chooses the file, and its version. Otherwise that is the last one.
    pub at: Option<String>,
    /// How many newer ones are passed over. Otherwise the page with the chosen one is listed.
    pub first: Option<usize>,
    pub per_page: usize,
}

pub struct Versions {
    /// Newest first.
    pub listed: Vec<ListedVersion>,
    pub total: usize,
    /// The number of the chosen one, if the file was there then.
    pub chosen: Option<usize>,
    /// It stays the same version, whatever is changed later.
    pub name: VersionName,
    /// Its bytes, or why history cannot give them.
    pub version: Result<Version>,
    pub older: Option<VersionName>,
    pub newer: Option<VersionName>,
    /// The path for which `restore --from` gives the chosen version: the file's last name, if that does.
    pub restores_to: PathName,
    /// Another file that had one of its names before it did.
    pub namesake: Option<VersionName>,
}

/// `after s7` where that means this version, and otherwise its time.
fn name_of(history: &History, versions: &[LineageVersion], at: usize) -> Result<VersionName> {
    let (version, next) = (&versions[at], versions.get(at + 1).and_then(|it| it.step));
    let (edge, step) = match version.step {
        Some(step) => ("after", Some(step).filter(|&step| Some(step) != next)),
        None => ("before", next),
    };
    let when = match step.map_or(Ok(None), |step| history.index.step(step))? {
        Some(span)
            if span.first > history.base.start.seq && !history.index.is_interleaved(&span)? =>
        {
            format!("{edge} {}", StepName(span.step.id))
        }
        _ => version.at.time.exact(),
    };
    let path = (&version.path).into();
    Ok(VersionName { path, when })
}

fn is_alike(history: &History, sides: [(&RelPath, Instant); 2]) -> bool {
    match sides.map(|(path, at)| history.node(path, at)) {
        [Ok(Some(one)), Ok(Some(other))] => matches!(history.mismatch(&one, &other), Ok(None)),
        _ => false,
    }
}

fn listed(history: &History, versions: &[LineageVersion], at: usize) -> Result<ListedVersion> {
    let (version, number) = (&versions[at], versions.len() - 1 - at);
    let earlier = versions[..at].last().filter(|it| !it.is_deleted);
    let renamed_from = earlier.map(|it| &it.path).filter(|it| **it != version.path);
    let is_like = |at: Instant| {
        !version.is_deleted && is_alike(history, [(&version.path, version.at), (&version.path, at)])
    };
    let span = version.step.map_or(Ok(None), |id| history.index.step(id))?;
    Ok(ListedVersion {
        name: name_of(history, versions, at)?,
        number,
        author: span.map(|span| VersionAuthor {
            step: StepName(span.step.id),
            time: Time(version.at.time),
            session: span.step.session_id().map(Into::into),
            actor: span.step.actor,
            words: span.step.prompt.unwrap_or(span.step.command),
        }),
        renamed_from: renamed_from.map(Into::into),
        is_deleted: version.is_deleted,
        is_current: number == 0 && is_like(History::NOW),
        is_unchanged: renamed_from.is_none()
            && !version.is_deleted
            && earlier.is_some_and(|it| {
                is_alike(history, [(&it.path, it.at), (&version.path, version.at)])
            }),
    })
}

/// The last version of the file that has the name `path`, or had it last. For a deleted file, that is
/// what `restore` brings back.
fn last_of(
    history: &History,
    path: &RelPath,
    now: Instant,
    since: Seq,
) -> Result<(RelPath, Instant)> {
    if !matches!(history.live_meta(path), Ok(None)) {
        return Ok((path.clone(), now));
    }
    if let Some(gone) = history.deleted().of(path)? {
        return history.deleted().last_version(path, &gone);
    }
    let mut lineage = history.lineage(path, now, since)?;
    if let Some((path, at)) = lineage
        .namesake
        .take()
        .filter(|_| lineage.versions.is_empty())
    {
        lineage = history.lineage(&path, at, since)?;
    }
    Ok(match lineage.versions.iter().rfind(|it| !it.is_deleted) {
        Some(last) => (last.path.clone(), last.at),
        None => (path.clone(), now),
    })
}

pub fn versions(workspace: &Workspace, options: &VersionsOptions) -> Result<Versions> {
    let (history, asked) = (
        workspace.rechecked_snapshot(false)?,
        workspace.path(&options.path)?,
    );
    let resolve = |when| workspace.resolve_for(&history, when, std::slice::from_ref(&asked));
    let (since, when) = (resolve("start")?.at, options.at.as_deref());
    let at = resolve(when.unwrap_or("now"))?.at;
    let (path, at) = match when {
        Some(_) => (workspace.name_at(&history, &asked, at)?, at),
        None => last_of(&history, &asked, at, since.seq)?,
    };
    let Lineage {
        mut versions,
        namesake,
    } = history.lineage(&path, at, since.seq)?;
    let mut hidden = HashMap::new();
    versions.retain(|it| {
        let is_hidden = || history.is_hidden(&it.path, it.at);
        !*hidden.entry(it.path.clone()).or_insert_with(is_hidden)
    });
    let made = versions.iter().rposition(|it| it.at.seq <= at.seq);
    let (chosen, total) = (made.filter(|&at| !versions[at].is_deleted), versions.len());
    let lasting = history.instants().lasting_name(at, since)?;
    let name = VersionName {
        path: (&path).into(),
        when: match (lasting, chosen) {
            (Some(lasting), _) => lasting,
            (None, Some(chosen)) => name_of(&history, &versions, chosen)?.when,
            (None, None) => when.unwrap_or("now").into(),
        },
    };
    let version = match show(workspace, &name.when, &name.path.0) {
        Err(err) if versions.is_empty() && namesake.is_none() => return Err(err),
        version => version,
    };
    let (later, per_page) = (made.map_or(0, |made| made + 1), options.per_page.max(1));
    let is_there = |at: &usize| !versions[*at].is_deleted;
    let named = |at: Option<usize>| at.map(|at| name_of(&history, &versions, at)).transpose();
    let last_name = versions.last().map_or(&path, |last| &last.path);
    let is_same_file = workspace.name_at(&history, last_name, at)? == path;
    let first = options.first.unwrap_or(total - later.max(1).min(total));
    let first = first.min(total.saturating_sub(1)) / per_page * per_page;
    let page = (0..total).rev().skip(first).take(per_page);
    Ok(Versions {
        listed: page
            .map(|at| listed(&history, &versions, at))
            .collect::<Result<_>>()?,
        total,
        chosen: chosen.map(|at| total - 1 - at),
        older: named((0..made.unwrap_or(0)).rfind(is_there))?,
        newer: named((later..total).find(is_there))?,
        restores_to: (if is_same_file { last_name } else { &path }).into(),
        namesake: namesake.map(|(path, at)| VersionName {
            path: (&path).into(),
            when: at.time.exact(),
        }),
        name,
        version,
    })
}

/// The change from one version to another, whatever their paths. It has no entry if they are the same.
pub fn diff_of_versions(workspace: &Workspace, sides: [(&Path, &str); 2]) -> Result<Diff> {
    let history = workspace.rechecked_snapshot(false)?;
    let [before, after] = sides.map(|(path, when)| -> Result<(Instant, Option<Node>)> {
        let path = workspace.path(path)?;
        let at = workspace
            .resolve_for(&history, when, std::slice::from_ref(&path))?
            .at;
        Ok((at, history.node(&path, at).or_refuse(&path)?))
    });
    let ((from, before), (_, after)) = (before?, after?);
    let changes = Vec::from_iter(PathChange::between(&history, before, after)?);
    Ok(Diff::since(
        history,
        Scope::default(),
        from,
        changes,
        WhiteSpace::Shown,
    ))
}
