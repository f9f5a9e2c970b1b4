//! Finds deleted files.

use std::collections::HashMap;
use std::path::Path;

use schemars::JsonSchema;
use serde::Serialize;

use super::log::LogOptions;
use crate::api::report::{PathName, Report, StepName, Time, WorkName};
use crate::api::workspace::{Scope, Spec, Unmatched, Workspace, glob};
use crate::error::Result;
use crate::history::{Deletion, History, Selection};
use crate::store::Seq;

/// A file that is gone.
#[derive(Debug, Clone, Serialize, JsonSchema)]
pub struct DeletedFile {
    pub path: PathName,
    pub time: Time,
    pub step: StepName,
    pub actor: String,
    pub command: String,
    pub session: Option<WorkName>,
    pub prompt_id: Option<WorkName>,
    /// The path as it would be typed from here.
    #[serde(skip)]
    pub typed: PathName,
}

#[derive(Debug, Serialize)]
#[serde(transparent)]
pub struct DeletedReport {
    pub files: Vec<DeletedFile>,
    /// If no file was found, the words that were asked for.
    #[serde(skip)]
    pub unmatched: Vec<Unmatched>,
    /// The directory has a history from before this mount, which was not searched.
    #[serde(skip)]
    pub has_earlier: bool,
}

impl Report for DeletedReport {}

pub(in crate::api) fn deleted_files(
    history: &History,
    selection: &Selection,
) -> Result<Vec<Deletion>> {
    let mut files = history.deleted().within(selection)?;
    files.retain(|gone| !gone.is_dir && !gone.was_temporary);
    Ok(files)
}

pub(in crate::api) fn select_deleted(
    workspace: &Workspace,
    history: &History,
    scope: &Scope,
    specs: &[Spec],
    includes_regenerable: bool,
) -> Result<Selection> {
    let (names_regenerable, names_git) = Workspace::names_noise(history, specs);
    Ok(Selection {
        skips_regenerable: !names_regenerable && !includes_regenerable,
        skips_git: !names_git,
        ..workspace.select(history, scope, specs)?
    })
}

/// The files that are gone, newest first. A word without a slash also matches a file's name at any depth.
pub fn deleted(workspace: &Workspace, options: &LogOptions) -> Result<DeletedReport> {
    let history = workspace.rechecked_snapshot(false)?;
    let (scope, typed) = (
        workspace.scope(&history, &[], options.breadth.all)?,
        workspace.specs(&history, &options.paths)?,
    );
    let mut specs = typed.clone();
    for spec in specs
        .iter_mut()
        .filter(|spec| !spec.is_exclusion && spec.typed.file_name() == Some(spec.typed.as_os_str()))
    {
        if spec.glob.is_some() && !spec.typed.as_os_str().as_encoded_bytes().starts_with(b"*") {
            spec.glob = Some(glob(&Path::new("**").join(&spec.typed))?);
        } else if spec.glob.is_none() && !history.renames().has_records_of(&spec.path)? {
            (spec.path, spec.glob) = (
                workspace.here(),
                Some(glob(
                    &Path::new("**").join(globset::escape(&spec.typed.to_string_lossy())),
                )?),
            );
        }
    }
    let selection = select_deleted(
        workspace,
        &history,
        &scope,
        &specs,
        options.includes_regenerable,
    )?;
    let since = options
        .since
        .as_deref()
        .map(|when| history.instants().resolve_since(when))
        .transpose()?
        .map_or(Seq(0), |at| at.seq);
    let until = options
        .until
        .as_deref()
        .map(|when| history.instants().resolve(when))
        .transpose()?
        .map_or(Seq::END, |at| at.seq);
    let (mut steps, mut files) = (HashMap::new(), Vec::new());
    for gone in deleted_files(&history, &selection)?
        .into_iter()
        .filter(|gone| (since..until).contains(&gone.before.seq))
    {
        if !steps.contains_key(&gone.step) {
            steps.extend(
                history
                    .index
                    .step(gone.step)?
                    .map(|span| (gone.step, span.step)),
            );
        }
        let Some(step) = steps.get(&gone.step) else {
            continue;
        };
        let (session, prompt_id) = (
            step.session_id().map(WorkName::from),
            step.prompt_id().map(WorkName::from),
        );
        let is_in_work = options.work.is_none() || [session, prompt_id].contains(&options.work);
        if is_in_work
            && options
                .actor
                .as_ref()
                .is_none_or(|actor| *actor == step.actor)
        {
            files.push(DeletedFile {
                path: scope.name(&gone.path),
                time: Time(gone.before.time.plus(1)),
                step: StepName(step.id),
                actor: step.actor.clone(),
                command: step.command.clone(),
                session,
                prompt_id,
                typed: workspace.as_typed(&gone.path),
            });
        }
    }
    files.truncate(
        options
            .limit
            .filter(|&limit| limit > 0)
            .unwrap_or(usize::MAX),
    );
    let missed = typed
        .iter()
        .filter(|spec| files.is_empty() && !spec.is_exclusion);
    let unmatched = missed
        .map(|spec| workspace.near_miss(&history, &scope, spec))
        .collect::<Result<_>>()?;
    Ok(DeletedReport {
        files,
        unmatched,
        has_earlier: workspace.earlier_store(&history)?.is_some(),
    })
}
