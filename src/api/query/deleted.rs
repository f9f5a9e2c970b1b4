//! Finds deleted files.

use std::path::Path;

use schemars::JsonSchema;
use serde::Serialize;

use super::log::LogOptions;
use crate::api::report::{PathName, Report, StepName, Time, WorkName};
use crate::api::workspace::{Spec, Unmatched, View, Workspace, glob, named};
use crate::error::Result;
use crate::history::{Deletion, History, Selection};
use crate::store::StepSpan;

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

impl View<'_> {
    pub fn select_deleted(self, specs: &[Spec], includes_regenerable: bool) -> Result<Selection> {
        let (names_regenerable, names_git) = self.names_noise(specs);
        Ok(Selection {
            skips_regenerable: !names_regenerable && !includes_regenerable,
            skips_git: !names_git,
            ..self.select(specs)?
        })
    }
}

/// A word without a slash also matches a file's name at any depth.
fn at_any_depth(workspace: &Workspace, history: &History, mut spec: Spec) -> Result<Spec> {
    spec.follow_link(history, History::NOW);
    if spec.is_exclusion || spec.typed.file_name() != Some(spec.typed.as_os_str()) {
        return Ok(spec);
    }
    if spec.glob.is_some() && !spec.typed.as_os_str().as_encoded_bytes().starts_with(b"*") {
        spec.glob = Some(glob(&Path::new("**").join(&spec.typed))?);
    } else if spec.glob.is_none() && !history.renames().has_records_of(&spec.path)? {
        let name = globset::escape(&spec.typed.to_string_lossy());
        (spec.path, spec.glob) = (workspace.here(), Some(glob(&Path::new("**").join(name))?));
    }
    Ok(spec)
}

/// The files that are gone, newest first.
pub fn deleted(workspace: &Workspace, options: &LogOptions) -> Result<DeletedReport> {
    let history = workspace.rechecked_snapshot(false)?;
    let scope = workspace.scope(&history, &[], options.breadth.all)?;
    let view = View::new(workspace, &history, &scope);
    let typed = workspace.specs(&history, &options.paths)?;
    let specs = typed
        .iter()
        .map(|spec| at_any_depth(workspace, &history, spec.clone()));
    let specs = specs.collect::<Result<Vec<_>>>()?;
    let selection = view.select_deleted(&specs, options.includes_regenerable)?;
    let (filter, mut files) = (options.filter(&history)?, Vec::new());
    let mut all = deleted_files(&history, &selection)?;
    if let Some(id) = filter.work {
        let members = history.steps().all_of(id)?;
        all.retain(|gone| members.iter().any(|span| span.step.id == gone.step));
    }
    all.retain(|gone| (filter.since..filter.until).contains(&gone.before.seq));
    for of_step in all.chunk_by(|one, other| one.step == other.step) {
        let span = history.index.step(of_step[0].step)?;
        let Some(StepSpan { step, .. }) = span.filter(|span| filter.admits(span)) else {
            continue;
        };
        files.extend(of_step.iter().map(|gone| DeletedFile {
            path: scope.name(&gone.path),
            time: Time(gone.before.time.plus(1)),
            step: StepName(step.id),
            actor: step.actor.clone(),
            command: step.command.clone(),
            session: step.session_id().map(Into::into),
            prompt_id: step.prompt_id().map(Into::into),
            typed: workspace.as_typed(&gone.path),
        }));
    }
    files.truncate(options.most(usize::MAX));
    let missed = named(&typed).filter(|_| files.is_empty());
    let unmatched = missed.map(|it| view.near_miss(it)).collect::<Result<_>>()?;
    Ok(DeletedReport {
        files,
        unmatched,
        has_earlier: workspace.earlier_store(&history)?.is_some(),
    })
}
