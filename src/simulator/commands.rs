//! Every call that the simulator makes to `api`. Answers are read from their JSON, as a script would.

use std::cell::Cell;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::scenario::Settle;
use crate::api::{self, Report, Workspace};
use crate::error::Result;
use crate::sys::process::RunTag;

/// A restore, as it would be typed.
#[derive(Debug, Clone)]
pub enum Typed {
    Rewind {
        when: String,
        path: Option<PathBuf>,
        unseen: bool,
    },
    Restore {
        from: Option<String>,
        path: PathBuf,
    },
    Revert {
        id: String,
        path: Option<PathBuf>,
        settle: Settle,
    },
    RevertHunk {
        id: String,
        path: PathBuf,
        hunk: api::HunkId,
    },
    Undo {
        is_redo: bool,
    },
    /// `earlier` has the words of that agent's prompts before this one.
    Retry {
        id: String,
        settle: Settle,
        agent: usize,
        earlier: Vec<String>,
    },
}

#[derive(Deserialize)]
pub struct PathDone {
    pub path: String,
    pub action: String,
    pub from: Option<String>,
}

#[derive(Debug, Deserialize)]
pub struct PathLeft {
    pub path: String,
    /// A log that stays has none.
    #[serde(default)]
    pub reason: String,
}

#[derive(Debug, Deserialize)]
pub struct Commit {
    pub id: String,
}

/// The preview or the report of a restore.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Restored {
    pub exit_code: u8,
    pub step: Option<String>,
    pub changes: Vec<PathDone>,
    pub unrestored: Vec<PathLeft>,
    pub conflicts: Vec<PathLeft>,
    pub uncovered: Vec<PathLeft>,
    pub newer_work: Vec<String>,
    pub rolled_back: bool,
    pub lost_commits: Vec<Commit>,
    pub kept_commits: Vec<Commit>,
    pub target: Option<String>,
    pub appended: Vec<String>,
    pub resume: Option<Vec<String>>,
    pub kept_logs: Vec<String>,
    pub logs: Vec<PathLeft>,
}

#[derive(Debug, Deserialize)]
pub struct Change {
    pub path: String,
    pub change: String,
    pub from: Option<String>,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Deserialize)]
pub struct Counts {
    pub added: usize,
    pub modified: usize,
    pub deleted: usize,
}

/// A step or a prompt in the page's lanes.
#[derive(Debug, Deserialize)]
pub struct Block {
    pub id: Option<String>,
    pub paths: usize,
    pub deleted: usize,
}

/// A step, a prompt or a session in the log, or the summary of a run.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Logged {
    pub id: String,
    pub actor: String,
    pub command: String,
    pub kind: String,
    pub prompt: Option<String>,
    pub prompt_id: Option<String>,
    pub session: Option<String>,
    pub counts: Counts,
    /// All paths and the deleted ones, as the log's text counts them: without the inside of a `.git` that stays.
    pub shown: (usize, usize),
    pub changes: Vec<Change>,
}

/// The lines that a hunk adds and removes.
#[derive(Debug, Default)]
pub struct HunkLines {
    pub added: Vec<String>,
    pub removed: Vec<String>,
}

/// A restore that waits for the user's word.
pub struct Previewed {
    pub preview: Restored,
    workspace: Workspace,
    prepared: Planned,
}

enum Planned {
    Files(Box<api::Prepared>),
    Retry(Box<api::PreparedRetry>),
}

struct Killed;

impl fmt::Debug for PathDone {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let from = self
            .from
            .as_ref()
            .map_or(String::new(), |from| format!("{from} to "));
        write!(f, "{} {from}{}", self.action, self.path)
    }
}

impl fmt::Display for Restored {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "exit {} {:?}", self.exit_code, self.changes)?;
        for left in self
            .unrestored
            .iter()
            .chain(&self.conflicts)
            .chain(&self.uncovered)
        {
            write!(f, ", left {} ({})", left.path, left.reason)?;
        }
        self.target
            .iter()
            .try_for_each(|step| write!(f, ", target {step}"))?;
        self.newer_work
            .iter()
            .try_for_each(|path| write!(f, ", newer {path}"))
    }
}

pub fn read<T: DeserializeOwned>(report: &impl Serialize) -> T {
    let json = serde_json::to_value(report).and_then(serde_json::from_value);
    json.expect("a report has the fields that docs/json.md lists")
}

pub fn restored(report: &impl Report) -> Restored {
    Restored {
        exit_code: report.completion().exit_code(),
        ..read(report)
    }
}

impl From<Settle> for api::OnConflict {
    fn from(settle: Settle) -> Self {
        match settle {
            Settle::Stop => api::OnConflict::Stop,
            Settle::Ours => api::OnConflict::Ours,
            Settle::Theirs => api::OnConflict::Theirs,
            Settle::Markers => api::OnConflict::Markers,
        }
    }
}

fn everywhere() -> api::Breadth {
    api::Breadth {
        all: true,
        outside: false,
    }
}

fn diff_of(workspace: &Workspace, when: &str, paths: Vec<PathBuf>) -> Result<api::Diff> {
    let options = api::DiffOptions {
        from: when.into(),
        paths,
        includes_git: true,
        breadth: everywhere(),
        ..Default::default()
    };
    api::diff(workspace, &options)
}

fn revert_of(id: &str, command: &str) -> api::RevertOptions {
    let id = id.parse().expect("the log gave this id");
    api::RevertOptions::new(api::StepChoice::Named(vec![id]), command.into())
}

fn prepare(workspace: &Workspace, typed: &Typed, command: &str) -> Result<Planned> {
    let prepared = match typed.clone() {
        Typed::Retry { id, settle, .. } => {
            let options = api::RetryOptions {
                prompt: id.parse().expect("the log gave this id"),
                on_conflict: settle.into(),
                keep_git: false,
                outside: false,
                chosen: Default::default(),
                will_run: false,
                command: command.into(),
            };
            return api::prepare_retry(workspace, &options).map(|it| Planned::Retry(it.into()));
        }
        Typed::Rewind { when, path, unseen } => {
            let (paths, command) = (Vec::from_iter(path), command.into());
            let options = api::RewindOptions {
                when,
                paths,
                unseen,
                command,
                ..Default::default()
            };
            api::prepare_rewind(workspace, &options)
        }
        Typed::Restore { from, path } => {
            let (paths, command) = (vec![path], command.into());
            api::prepare_restore(
                workspace,
                &api::RestoreOptions {
                    paths,
                    from,
                    command,
                },
            )
        }
        Typed::Revert { id, path, settle } => {
            let mut options = revert_of(&id, command);
            options.paths.extend(path);
            options.on_conflict = settle.into();
            api::prepare_revert(workspace, &options)
        }
        Typed::RevertHunk { id, path, hunk } => {
            let (mut options, diff) = (
                revert_of(&id, command),
                diff_of(workspace, &id, vec![path])?,
            );
            options.part = diff
                .entries()
                .next()
                .map(|file| file.part(Some([hunk].into())));
            // If the diff no longer has the file, nothing is picked.
            options.picks = options.part.is_none().then(Vec::new);
            options.breadth = everywhere();
            api::prepare_revert(workspace, &options)
        }
        Typed::Undo { is_redo } => {
            let command = command.into();
            api::prepare_undo(
                workspace,
                &api::UndoOptions {
                    is_redo,
                    command,
                    ..Default::default()
                },
            )
        }
    };
    prepared.map(|prepared| Planned::Files(prepared.into()))
}

/// `command` is what the log is to call the step.
pub fn preview(dir: &Path, typed: &Typed, command: &str) -> Result<Previewed> {
    let workspace = Workspace::open(dir)?;
    let prepared = prepare(&workspace, typed, command)?;
    workspace.pause();
    Ok(Previewed {
        preview: match &prepared {
            Planned::Files(prepared) => restored(prepared.preview()),
            Planned::Retry(prepared) => restored(prepared.preview()),
        },
        workspace,
        prepared,
    })
}

impl Previewed {
    pub fn commit(self) -> Result<Restored> {
        self.commit_with(&|_, _| ())
    }

    fn commit_with(self, progress: api::Progress<'_>) -> Result<Restored> {
        Ok(match self.prepared {
            Planned::Files(prepared) => {
                restored(&api::commit(&self.workspace, *prepared, progress)?)
            }
            Planned::Retry(prepared) => restored(&prepared.commit(&self.workspace, progress)?),
        })
    }

    /// Dies when it is about to make the action of this number. `None` if it got that far.
    pub fn commit_until(self, action: usize) -> Result<Option<Restored>> {
        let left = Cell::new(action);
        let count_down = |_, _| match left.get().checked_sub(1) {
            Some(fewer) => left.set(fewer),
            None => resume_unwind(Box::new(Killed)),
        };
        let commit = || self.commit_with(&count_down);
        match catch_unwind(AssertUnwindSafe(commit)) {
            Ok(report) => report.map(Some),
            Err(cause) if cause.is::<Killed>() => Ok(None),
            Err(panic) => resume_unwind(panic),
        }
    }

    /// What the page keeps from the preview for the request that confirms it.
    pub fn shown(&self) -> Option<api::Shown> {
        match &self.prepared {
            Planned::Files(prepared) => Some(api::Shown::of(prepared)),
            Planned::Retry(_) => None,
        }
    }

    /// Confirms as the page does. `None` if it shows a new preview instead.
    pub fn commit_if_as(mut self, shown: &api::Shown) -> Result<Option<Restored>> {
        let Planned::Files(prepared) = &mut self.prepared else {
            return Ok(None);
        };
        let is_stale = shown.is_outdated(&self.workspace, prepared)?;
        (!is_stale && prepared.has_work())
            .then(|| self.commit())
            .transpose()
    }
}

pub fn finish_interrupted_restore(dir: &Path) -> Result<()> {
    api::finish_interrupted_restore(dir)
}

/// The hunk of this number in a file of a diff. `None` unless the diff has that file once, as an edit.
pub fn hunk(
    dir: &Path,
    id: &str,
    path: &Path,
    number: usize,
) -> Result<Option<(api::HunkId, HunkLines)>> {
    let diff = diff_of(&Workspace::open(dir)?, id, vec![path.into()])?;
    let files: Vec<_> = diff.entries().collect();
    let Some(file) = files
        .first()
        .filter(|file| files.len() == 1 && file.is_edit())
    else {
        return Ok(None);
    };
    Ok(file.patch()?.hunks().nth(number).map(|hunk| {
        let with = |wanted| {
            let lines = hunk.lines().filter(|(sign, _)| *sign == wanted);
            lines
                .map(|(_, line)| String::from_utf8_lossy(line).trim_end().to_owned())
                .collect()
        };
        (
            hunk.id(),
            HunkLines {
                added: with(b'+'),
                removed: with(b'-'),
            },
        )
    }))
}

/// What a step, prompt or session did, or what has changed since any other WHEN.
pub fn diff(dir: &Path, when: &str) -> Result<Vec<Change>> {
    let diff = diff_of(&Workspace::open(dir)?, when, Vec::new())?;
    Ok(read(&diff.report(api::Detail::Names)?.changes))
}

/// What has changed at or below `path` since a time.
pub fn diff_at(dir: &Path, when: &str, path: &str) -> Result<Vec<Change>> {
    let diff = diff_of(&Workspace::open(dir)?, when, vec![dir.join(path)])?;
    Ok(read(&diff.report(api::Detail::Names)?.changes))
}

fn log(dir: &Path) -> Result<api::Log> {
    let options = api::LogOptions {
        limit: Some(0),
        breadth: everywhere(),
        ..Default::default()
    };
    api::log(&Workspace::open(dir)?, &options)
}

#[derive(Debug, Deserialize)]
pub struct Blamed {
    pub text: String,
    pub step: Option<String>,
    pub prompt: Option<String>,
}

pub fn blame(dir: &Path, path: &str) -> Result<Vec<Blamed>> {
    let options = api::BlameOptions {
        path: path.into(),
        ..Default::default()
    };
    let report = serde_json::json!(api::blame(&Workspace::open(dir)?, &options)?);
    Ok(serde_json::from_value(report).expect("the JSON is as documented"))
}

pub fn steps(dir: &Path) -> Result<Vec<Logged>> {
    let steps = log(dir)?.steps()?;
    Ok(steps.iter().map(|it| logged(it, &it.net)).collect())
}

/// `None` if history no longer has it.
pub fn step(dir: &Path, id: &str) -> Result<Option<Logged>> {
    let options = api::LogOptions {
        work: id.parse().ok(),
        breadth: everywhere(),
        ..Default::default()
    };
    let steps = api::log(&Workspace::open(dir)?, &options)?.steps();
    Ok(steps.ok().and_then(|steps| steps.first().map(read)))
}

pub fn prompts(dir: &Path) -> Result<Vec<Logged>> {
    let prompts = log(dir)?.groups(api::Grouping::Prompts)?;
    Ok(prompts.iter().map(|it| logged(it, &it.net)).collect())
}

fn logged(report: &impl serde::Serialize, net: &api::NetChanges) -> Logged {
    let own = net.own_counts;
    Logged {
        shown: (own.total(), own.deleted),
        ..read(report)
    }
}

pub fn blocks(dir: &Path) -> Result<Vec<Block>> {
    let mut cache = api::TimelineCache::default();
    api::update_timeline(
        &Workspace::open(dir)?,
        &mut cache,
        Duration::from_secs(3600),
    )?;
    let lanes = cache.timeline(0.0, f64::MAX, 0.0, &[&cache]).lanes;
    Ok(lanes
        .iter()
        .flat_map(|lane| &lane.blocks)
        .map(read)
        .collect())
}

/// Of a run that began with history.
pub fn run_summary(dir: &Path, tag: RunTag) -> Result<Logged> {
    let start = (String::new(), Default::default());
    Ok(read(&api::changes_of_run(
        &Workspace::open(dir)?,
        start,
        tag,
        dir,
    )?))
}

pub fn gc(dir: &Path, before: Option<api::Time>) -> Result<()> {
    api::gc(&Workspace::open(dir)?, before).map(drop)
}

/// The problems that `verify` finds in the store.
pub fn verify(dir: &Path) -> Result<Vec<String>> {
    let problems = api::verify(&Workspace::open(dir)?, false)?.problems;
    Ok(problems.into_iter().map(|it| it.problem).collect())
}
