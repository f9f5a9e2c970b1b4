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
    /// It lay outside the mount, and was saved before the step. Only a revert of that brings it back.
    #[serde(skip)]
    pub is_outside: bool,
    #[serde(skip)]
    pub is_regenerable: bool,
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

/// Those that hooks saved outside the mount. A word matches a file's name, or the end of its path.
fn deleted_outside(
    history: &History,
    typed: &[Spec],
    selection: &Selection,
) -> Result<Vec<Deletion>> {
    let words = named(typed).map(|spec| glob(&Path::new("**").join(&spec.typed)));
    let words = Vec::from_iter(words.filter_map(Result::ok));
    let mut files = history.deleted().outside()?;
    files.retain(|gone| {
        let is_named = words.iter().any(|word| word.is_match(gone.path.as_path()));
        let is_noise =
            gone.path.in_git_dir() || (selection.skips_regenerable && gone.is_regenerable);
        !is_noise && (is_named || named(typed).next().is_none())
    });
    Ok(files)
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
    let inside = deleted_files(&history, &selection)?.into_iter();
    let mut all = Vec::from_iter(inside.map(|gone| (gone, false)));
    if options.breadth.outside {
        let outside = deleted_outside(&history, &typed, &selection)?;
        all.extend(outside.into_iter().map(|gone| (gone, true)));
        all.sort_by_key(|(gone, _)| std::cmp::Reverse(gone.step));
    }
    if let Some(id) = filter.work {
        let members = history.steps().all_of(id)?;
        all.retain(|(gone, _)| members.iter().any(|span| span.step.id == gone.step));
    }
    all.retain(|(gone, _)| (filter.since..filter.until).contains(&gone.before.seq));
    for of_step in all.chunk_by(|(one, _), (other, _)| one.step == other.step) {
        let span = history.index.step(of_step[0].0.step)?;
        let Some(StepSpan { step, .. }) = span.filter(|span| filter.admits(span)) else {
            continue;
        };
        for (gone, is_outside) in of_step {
            let outside = is_outside.then(|| PathName::outside(&gone.path));
            files.push(DeletedFile {
                path: outside.clone().unwrap_or_else(|| scope.name(&gone.path)),
                time: Time(gone.before.time.plus(1)),
                step: StepName(step.id),
                actor: step.actor.clone(),
                command: step.command.clone(),
                session: step.session_id().map(Into::into),
                prompt_id: step.prompt_id().map(Into::into),
                typed: outside.unwrap_or_else(|| workspace.as_typed(&gone.path)),
                is_outside: *is_outside,
                is_regenerable: gone.is_regenerable,
            });
        }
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
