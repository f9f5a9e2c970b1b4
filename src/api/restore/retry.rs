//! Takes back a prompt and its session's later ones, in the files and in the conversation, or does neither.

use std::process::Command;

use serde::Serialize;

use super::commit::commit;
use super::continuation::{Continuation, Resumable};
use super::options::{RevertOptions, StepChoice};
use super::prepared::Prepared;
use super::report::{Purpose, RestoreReport};
use super::revert::prepare_revert;
use crate::api::query::ProcessReport;
use crate::api::report::{Completion, PathName, Progress, Report, UseError, WorkName};
use crate::api::workspace::{Scope, Workspace};
use crate::error::{Error, Result};
use crate::history::{History, HistoryError};
use crate::rewind::choices::Chosen;
use crate::rewind::fate::{Fate, Fates};
use crate::rewind::merge::OnConflict;
use crate::store::{PromptId, Seq, StepKind, StepSpan, Turn, WorkId};
use crate::sys::process::{self, ProcessId};
use crate::sys::quoted;

#[derive(Debug, Clone)]
pub struct RetryOptions {
    pub prompt: WorkName,
    pub on_conflict: OnConflict,
    /// In place of that, for single conflicts.
    pub chosen: Chosen,
    pub keep_git: bool,
    pub outside: bool,
    /// The agent is to be started afterwards, so that must be possible.
    pub will_run: bool,
    /// What the log is to call the step.
    pub command: String,
}

#[derive(Debug, Serialize)]
pub struct RetryReport {
    pub prompt_id: WorkName,
    #[serde(flatten)]
    pub conversation: Resumable,
    /// The session's agent, if it is still running.
    pub still_running: Option<ProcessReport>,
    /// Whether the session ran under guards, which `resume` by itself does not have.
    pub guarded: bool,
    #[serde(flatten)]
    pub files: RestoreReport,
    #[serde(skip)]
    pub session: WorkName,
    /// Whether `resume_in` is where the command was run.
    #[serde(skip)]
    pub resumes_here: bool,
    /// Whether the session was started by `overlayctl run`.
    #[serde(skip)]
    had_run: bool,
}

impl RetryReport {
    pub fn is_blocked(&self) -> bool {
        matches!(self.files.purpose, Purpose::Revert { is_blocked, .. } if is_blocked)
    }

    /// What starts the agent on the new conversation, under the guards that the session had.
    pub fn command(&self) -> Option<Command> {
        let (program, words) = self.conversation.resume.as_ref()?.split_first()?;
        let mut command = Command::new(program);
        if self.had_run {
            command = Command::new(crate::host::program("overlayctl"));
            command.args(["run", "--like", &self.prompt_id.to_string(), "--", program]);
        }
        let dir = &self.conversation.resume_in.0;
        command.args(words).current_dir(dir).env("PWD", dir);
        process::unblock_signals_in(&mut command);
        Some(command)
    }

    /// Whether it was to be done, and neither files nor conversation have gone back.
    pub fn has_failed(&self) -> bool {
        self.is_blocked() || (!self.files.dry_run && self.conversation.resume.is_none())
    }
}

impl Report for RetryReport {
    fn completion(&self) -> Completion {
        Completion::whole_if(!self.has_failed() && self.files.completion() == Completion::Done)
    }
}

/// A retry that has been planned, and has changed nothing yet.
pub struct PreparedRetry {
    report: RetryReport,
    pub files: Prepared,
    continuation: Continuation,
}

fn cannot_retry(prompt: WorkName, err: Error) -> Error {
    let cause = err.to_string();
    UseError::CannotRetry { prompt, cause }.into()
}

/// What of the range is still to be taken back.
fn standing(history: &History, scope: &Scope, from: PromptId) -> Result<Vec<WorkName>> {
    let range = WorkId::Prompts(from, None);
    let mut spans = history.steps().all_of(range)?;
    // If the agent has taken back work of its own, only the whole range undoes both.
    if spans.iter().any(|it| it.step.kind != StepKind::Command) {
        return Ok(vec![WorkName(range)]);
    }
    spans.sort_by_key(|span| (span.step.prompt_id(), span.first));
    let (fates, mut names) = (Fates::load(history, &scope.unlisted)?, Vec::new());
    let of_one = |one: &StepSpan, other: &StepSpan| one.step.prompt_id() == other.step.prompt_id();
    for steps in spans.chunk_by(of_one) {
        if fates.of(steps)? != Fate::Gone {
            names.extend(steps[0].step.prompt_id().map(WorkName::from));
        }
    }
    let is_all = !names.is_empty() && names.len() == spans.chunk_by(of_one).count();
    Ok(if is_all { vec![WorkName(range)] } else { names })
}

/// The agent that had the session's last prompt, unless it has ended.
fn still_running(turns: &[Turn], of: &Turn) -> Option<ProcessReport> {
    let last = turns.iter().rfind(|turn| turn.session == of.session)?;
    let (pid, started, boot) = last.host.clone();
    let stat = ProcessId { pid, started }.stat();
    let stat = stat.filter(|_| boot == crate::sys::boot_id())?;
    let words = process::arguments(pid).filter(|words| !words.is_empty())?;
    let command = words.first().cloned().unwrap_or(stat.name);
    Some(ProcessReport { pid, command })
}

fn worked_elsewhere(prompt: WorkName, dir: &std::path::Path) -> Error {
    let (dir, quoted) = (PathName::from(dir), quoted(dir));
    UseError::WorkedElsewhere {
        prompt,
        dir,
        quoted,
    }
    .into()
}

pub fn prepare_retry(workspace: &Workspace, options: &RetryOptions) -> Result<PreparedRetry> {
    let name = options.prompt;
    let (WorkId::Prompt(id) | WorkId::Prompts(id, None)) = name.0 else {
        return Err(UseError::NoPrompt { name }.into());
    };
    let (history, prompt_id) = (workspace.snapshot()?, WorkName::from(id));
    let project = workspace.project(&history)?;
    let work = project.elsewhere((workspace, &history), WorkId::Prompts(id, None))?;
    // Once that checkout is gone, its work is taken out of this one, where it was merged.
    let place = work.as_ref().map(|work| work.checkout.place());
    if let Some(place) = place.filter(|place| place.join(".git").exists()) {
        return Err(worked_elsewhere(prompt_id, &place));
    }
    let home = work.as_ref().and_then(|work| work.history.as_ref());
    let home = home.unwrap_or(&history);
    home.steps().prompt(id)?;
    let continuation = Continuation::before(workspace, home, id);
    let continuation = continuation.map_err(|err| cannot_retry(prompt_id, err))?;
    let (scope, turn) = (workspace.scope(&history, &[], false)?, &continuation.turn);
    let dir = Some(continuation.directory()).filter(|dir| dir.is_dir() && work.is_none());
    let dir = dir.unwrap_or_else(|| workspace.dir.clone());
    let still_running = still_running(&home.steps().turns(Seq(0))?, turn);
    let run = match home.steps().run_of(id) {
        Err(_) if !options.will_run => None,
        run => run?,
    };
    let is_guarded = run
        .as_ref()
        .is_some_and(|it| it.guard.is_some() || it.is_confined);
    if options.will_run && is_guarded && work.is_some() {
        return Err(HistoryError::RunForgotten { id }.into());
    }
    let program = continuation.program();
    if options.will_run && process::find_program(program).is_none() {
        return Err(UseError::NoAgentToRun { program }.into());
    }
    let steps = StepChoice::Named(match work {
        Some(_) => vec![WorkName(WorkId::Prompts(id, None))],
        None => standing(&history, &scope, id)?,
    });
    drop(history);
    let mut revert = RevertOptions::new(steps, options.command.clone());
    (revert.on_conflict, revert.keep_git) = (options.on_conflict, options.keep_git);
    (revert.breadth.outside, revert.chosen) = (options.outside, options.chosen.clone());
    revert.spared = continuation.transcripts.clone();
    let files = prepare_revert(workspace, &revert)?;
    let plan = files.preview();
    if !scope.has_directory(&dir) && plan.changes.is_empty() && !plan.elsewhere.is_empty() {
        return Err(worked_elsewhere(prompt_id, &dir));
    }
    let report = RetryReport {
        prompt_id,
        conversation: continuation.preview(&dir),
        still_running,
        guarded: is_guarded && work.is_none(),
        files: RestoreReport {
            dry_run: true,
            ..files.preview().clone()
        },
        session: turn.session.into(),
        resumes_here: dir == workspace.dir,
        had_run: run.is_some() && work.is_none(),
    };
    Ok(PreparedRetry {
        report,
        files,
        continuation,
    })
}

impl PreparedRetry {
    pub fn preview(&self) -> &RetryReport {
        &self.report
    }

    /// The conversation comes first: it is the easier to take back, and `undo` then finds the files.
    pub fn commit(self, workspace: &Workspace, progress: Progress<'_>) -> Result<RetryReport> {
        let mut report = self.report;
        if report.is_blocked() {
            report.files.dry_run = false;
            return Ok(report);
        }
        let written = self.continuation.write(&report.conversation.resume_in.0);
        report.conversation = written.map_err(|err| cannot_retry(report.prompt_id, err))?;
        let (had_work, recorded) = (
            self.files.has_work(),
            report.conversation.record_in(workspace),
        );
        let done = recorded.and_then(|()| commit(workspace, self.files, progress));
        report.files = done.inspect_err(|_| report.conversation.discard())?;
        let files = &report.files;
        let has_stopped =
            had_work && files.step.is_none() && files.completion() != Completion::Done;
        if report.is_blocked() || files.rolled_back || has_stopped {
            report.conversation.discard();
        }
        Ok(report)
    }
}
