//! Finds deleted files, and brings them back.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use serde::Serialize;

use super::outside::OutsideRestore;
use super::pathspec::{Spec, glob};
use super::scope::Scope;
use super::{
    LogOptions, PathName, Prepared, Purpose, Report, RewindOptions, StepName, Time, Unmatched,
    UseError, WorkName, Workspace,
};
use crate::baseline::CatchUp;
use crate::error::Result;
use crate::history::{Deletion, History, Selection, Split};
use crate::protocol::Job;
use crate::rewind::{Goal, Target, Want};
use crate::store::{Seq, StepKind};
use crate::sys::{RelPath, quoted};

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

#[derive(Debug, Default, Clone)]
pub struct RestoreOptions {
    pub paths: Vec<PathBuf>,
    /// Bring back the version of this instant, whether or not the path was deleted.
    pub from: Option<String>,
    /// What the log is to call the step.
    pub command: String,
}

fn deleted_files(history: &History, selection: &Selection) -> Result<Vec<Deletion>> {
    let mut files = history.deletions(selection)?;
    files.retain(|gone| !gone.is_dir && !gone.was_temporary);
    Ok(files)
}

/// A directory as it was before the step that removed it began on it. `None` if it was empty by then.
fn whole_directory(history: &History, gone: &Deletion) -> Result<Option<Want>> {
    let reach = history.reach(&history.step(gone.step)?, std::slice::from_ref(&gone.from))?;
    let at = reach
        .iter()
        .map(|reach| reach.before)
        .min()
        .unwrap_or(gone.before);
    let Some(dir) = history
        .node(&gone.from, at)
        .or_refuse(&gone.from)?
        .filter(|node| node.meta.is_dir())
    else {
        return Ok(None);
    };
    let has_entries = history
        .candidates(&dir)
        .or_refuse(&gone.from)?
        .iter()
        .any(|name| !matches!(history.child(&dir, name), Ok(None)));
    Ok(has_entries.then(|| Want::As {
        from: gone.from.clone(),
        at,
    }))
}

fn last_version(path: RelPath, gone: &Deletion) -> Target {
    Target {
        path,
        want: Want::As {
            from: gone.from.clone(),
            at: gone.before,
        },
        deep: true,
    }
}

impl Workspace {
    fn select_deleted(
        &self,
        history: &History,
        scope: &Scope,
        specs: &[Spec],
        includes_regenerable: bool,
    ) -> Result<Selection> {
        let (names_regenerable, names_git) = Self::names_noise(history, specs);
        Ok(Selection {
            skips_regenerable: !names_regenerable && !includes_regenerable,
            skips_git: !names_git,
            ..self.select(history, scope, specs)?
        })
    }

    /// The files that are gone, newest first. A word without a slash also matches a file's name at any depth.
    pub fn deleted(&self, options: &LogOptions) -> Result<DeletedReport> {
        let history = self.rechecked_snapshot(false)?;
        let (scope, typed) = (
            self.scope(&history, &[], options.breadth.all)?,
            self.specs(&history, &options.paths)?,
        );
        let mut specs = typed.clone();
        for spec in specs.iter_mut().filter(|spec| {
            !spec.is_exclusion && spec.typed.file_name() == Some(spec.typed.as_os_str())
        }) {
            if spec.glob.is_some() && !spec.typed.as_os_str().as_encoded_bytes().starts_with(b"*") {
                spec.glob = Some(glob(&Path::new("**").join(&spec.typed))?);
            } else if spec.glob.is_none() && !history.has_records_of(&spec.path)? {
                (spec.path, spec.glob) = (
                    self.here(),
                    Some(glob(
                        &Path::new("**").join(globset::escape(&spec.typed.to_string_lossy())),
                    )?),
                );
            }
        }
        let selection =
            self.select_deleted(&history, &scope, &specs, options.includes_regenerable)?;
        let since = options
            .since
            .as_deref()
            .map(|when| history.resolve_since(when))
            .transpose()?
            .map_or(Seq(0), |at| at.seq);
        let until = options
            .until
            .as_deref()
            .map(|when| history.resolve(when))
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
                    typed: self.as_typed(&gone.path),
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
            .map(|spec| self.near_miss(&history, &scope, spec))
            .collect::<Result<_>>()?;
        Ok(DeletedReport {
            files,
            unmatched,
            has_earlier: self.earlier_store(&history)?.is_some(),
        })
    }

    /// What brings back the deleted things that one word names.
    fn targets_for(
        &self,
        history: &History,
        scope: &Scope,
        spec: &Spec,
        exclusions: &[Spec],
    ) -> Result<Vec<Target>> {
        let (path, is_path) = (&spec.path, spec.glob.is_none());
        let live = history.live_meta(path).or_refuse(path)?;
        if is_path && live.is_some_and(|meta| !meta.is_dir()) {
            return Err(UseError::StillThere {
                path: scope.name(path),
                quoted: quoted(&spec.typed),
            }
            .into());
        }
        let selection = self.select_deleted(
            history,
            scope,
            &[std::slice::from_ref(spec), exclusions].concat(),
            false,
        )?;
        let own = if is_path && live.is_none() {
            history.deletion_of(path)?
        } else {
            None
        };
        if let Some(gone) = &own {
            if !gone.is_dir {
                return Ok(vec![last_version(path.clone(), gone)]);
            }
            if let Some(want) = whole_directory(history, gone)? {
                return Ok(vec![Target {
                    path: path.clone(),
                    want,
                    deep: true,
                }]);
            }
        }
        let mut targets: Vec<Target> = deleted_files(history, &selection)?
            .iter()
            .map(|gone| last_version(gone.path.clone(), gone))
            .collect();
        targets.extend(
            own.filter(|_| targets.is_empty())
                .map(|gone| last_version(path.clone(), &gone)),
        );
        if targets.is_empty() {
            let miss = self.near_miss(history, scope, spec)?;
            let hint = if miss.near.is_empty() {
                "`overlayctl log --deleted` lists the deleted files".into()
            } else {
                miss.hint()
            };
            return Err(UseError::NotDeleted {
                path: miss.typed,
                hint,
            }
            .into());
        }
        Ok(targets)
    }

    /// The targets that bring back the last version of what the words name.
    pub(super) fn undeletion(
        &self,
        history: &History,
        scope: &Scope,
        typed: &[PathBuf],
    ) -> Result<Goal> {
        let (exclusions, named): (Vec<_>, Vec<_>) = self
            .specs(history, typed)?
            .into_iter()
            .partition(|spec| spec.is_exclusion);
        let mut targets = Vec::new();
        for spec in &named {
            targets.extend(self.targets_for(history, scope, spec, &exclusions)?);
        }
        targets.sort_by(|one, other| one.path.as_path().cmp(other.path.as_path()));
        targets.dedup_by(|later, earlier| later.path.within(&earlier.path));
        for Target { path, .. } in &targets {
            let is_no_directory =
                |dir: &RelPath| matches!(history.live_meta(dir), Ok(Some(meta)) if !meta.is_dir());
            if let Some(obstacle) = path.ancestors().skip(1).find(is_no_directory) {
                return Err(UseError::InTheWay {
                    path: scope.name(path),
                    obstacle: scope.name(&obstacle),
                }
                .into());
            }
        }
        let mut goal = Goal::partial(targets);
        let earliest = goal
            .targets
            .iter()
            .map(|target| target.want.at())
            .min()
            .unwrap_or(History::NOW);
        goal.spare(
            history,
            &self.excluded_paths(history, &goal, &exclusions, earliest)?,
        )?;
        Ok(goal)
    }

    pub fn prepare_restore(&self, options: &RestoreOptions) -> Result<Prepared> {
        let RestoreOptions {
            paths,
            from,
            command,
        } = options.clone();
        if let Some(when) = from {
            return self.prepare_rewind(&RewindOptions {
                when,
                paths,
                command,
                must_have_existed: true,
                unseen: true,
                ..RewindOptions::default()
            });
        }
        if let Some(successor) = &self.successor {
            return self.restore_from_earlier(successor, options);
        }
        self.client.catch_up(CatchUp::RecheckedIfBlind, None)?;
        let history = self.settled_history()?;
        let scope = self.scope(&history, &[], false)?;
        let goal = self.undeletion(&history, &scope, &paths)?;
        let purpose = Purpose::Restore {
            scope: scope.names(goal.targets.iter().map(|target| &target.path)),
        };
        let job = Job {
            goal,
            command,
            kind: StepKind::Rewind,
            reverts: Vec::new(),
            unseen: true,
        };
        let mut prepared =
            self.prepare(&history, scope, job, OutsideRestore::default(), purpose)?;
        prepared.needs_confirmation = prepared.job.goal.targets.len() > paths.len();
        Ok(prepared)
    }
}
