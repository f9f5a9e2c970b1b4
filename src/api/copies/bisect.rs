//! Finds the step that broke a command, by running it in copies of the tree.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use serde::Serialize;

use super::export::{scratch, write_tree};
use crate::api::query::{Reporter, StepReport};
use crate::api::report::{
    Completion, PathName, Report, StepName, StepRef, Time, Unrestored, UseError, WorkName,
};
use crate::api::workspace::Workspace;
use crate::changes;
use crate::changes::summary::{Filter, Summary};
use crate::error::{Context, Result};
use crate::store::{Instant, StepSpan};
use crate::sys::{RelPath, escape};

/// As for `git bisect run`.
const CANNOT_TEST: i32 = 125;

#[derive(Debug, clap::Args)]
pub struct BisectOptions {
    /// A prompt or a session, to search from just before it to just after it
    #[arg(value_name = "ID", conflicts_with_all = ["since", "until"])]
    work: Option<WorkName>,
    /// With `scope = "repository"`: copy and search the whole workspace
    #[arg(long)]
    all: bool,
    /// An instant at which the command still passed
    #[arg(long, value_name = "WHEN", required_unless_present = "work")]
    since: Option<String>,
    /// An instant at which it fails
    #[arg(long, value_name = "WHEN", default_value = "now")]
    until: String,
    /// Make the copies here [default: in $TMPDIR, or else /var/tmp]
    #[arg(long, value_name = "DIR")]
    scratch: Option<PathBuf>,
    /// It exits 0 if the tree is good, 125 if it cannot tell, and otherwise if it is bad
    #[arg(last = true, required = true, value_name = "CMD")]
    command: Vec<OsString>,
}

/// One run of the command.
#[derive(Debug)]
pub struct Trial {
    /// The step that the copy was made after. `None` for the start of the range.
    pub after: Option<StepRef>,
    pub time: Time,
    /// `None` if the command could not tell.
    pub passes: Option<bool>,
    /// What the copy lacked.
    pub lacks: Vec<Unrestored>,
}

#[derive(Debug, Serialize)]
pub struct BisectReport {
    /// The step that broke it, if it is certain.
    pub step: Option<StepName>,
    pub suspects: Vec<StepReport>,
    /// Whether every copy was whole. If not, the verdict may be wrong.
    pub copies_whole: bool,
}

impl Report for BisectReport {
    fn completion(&self) -> Completion {
        Completion::whole_if(self.step.is_some() && self.copies_whole)
    }
}

fn try_at(
    workspace: &Workspace,
    options: &BisectOptions,
    top: &RelPath,
    at: Instant,
    after: Option<&StepSpan>,
) -> Result<Trial> {
    let scratch = scratch(workspace, options.scratch.as_deref())?;
    let history = workspace.snapshot()?;
    history.instants().check_has(at)?;
    let top_then = history.renames().directory_origin(top, at.seq)?;
    let here = workspace
        .name_at(&history, &workspace.here(), at)?
        .rebased(&top_then, &RelPath::root())
        .unwrap_or_default();
    let copy = scratch.path();
    let exported = write_tree(workspace, history, (&top_then, at), &copy, &|_, _| ())?;
    let dir = copy.join(here.as_path());
    // A script of the workspace is run as it was then.
    let inside = workspace
        .location()
        .relative(options.command[0].as_ref())
        .and_then(|path| path.rebased(top, &RelPath::root()));
    let program = inside.map_or_else(
        || options.command[0].clone(),
        |inside| copy.join(inside.as_path()).into(),
    );
    let mut command = Command::new(&program);
    command
        .args(&options.command[1..])
        .current_dir(&dir)
        .env("PWD", &dir)
        .stdin(Stdio::null())
        .stdout(std::io::stderr());
    let passes = match crate::progress::hidden(|| command.status()) {
        Ok(status) => Some(status.success()).filter(|_| status.code() != Some(CANNOT_TEST)),
        Err(_) if !dir.exists() || program.as_encoded_bytes().contains(&b'/') => Some(false),
        Err(err) => return Err(err).context(format_args!("cannot run {}", escape(&program))),
    };
    Ok(Trial {
        after: after.map(StepRef::from),
        time: Time(at.time),
        passes,
        lacks: Unrestored::list(&exported.outcome.left, PathName::from),
    })
}

/// The command's own output goes to standard error.
pub fn bisect(
    workspace: &Workspace,
    options: &BisectOptions,
    mut on_trial: impl FnMut(&Trial),
) -> Result<BisectReport> {
    let history = workspace.snapshot()?;
    let since = options.since.as_deref().unwrap_or_default();
    let (since, until) = match options.work {
        Some(name) => history.steps().bounds_of(name.0)?,
        None => (
            history.instants().resolve_since(since)?,
            history.instants().resolve(&options.until)?,
        ),
    };
    let scope = workspace.scope(&history, &[since], options.all)?;
    let filter = Filter {
        since: since.seq,
        until: until.seq,
        paths: scope.selection.clone(),
        ..Filter::default()
    };
    let mut steps: Vec<(StepSpan, Instant)> = Vec::new();
    for span in filter.candidates(&history)? {
        let span = span?;
        if !changes::of_step(&history, &span, &filter.paths)?.is_empty() {
            steps.push((span.clone(), history.steps().bounds(&span)?.1.min(until)));
        }
    }
    steps.reverse();
    drop(history);

    let mut copies_whole = true;
    let mut passes = |at, after| {
        let trial = try_at(workspace, options, scope.top(), at, after)?;
        on_trial(&trial);
        copies_whole &= trial.lacks.is_empty();
        Result::Ok(trial.passes)
    };
    let time = Time(since.time);
    let (last, end) = steps
        .last()
        .ok_or(UseError::NothingToBisect { since: time })?;
    if passes(*end, Some(last))? != Some(false) {
        return Err(UseError::NeverFails.into());
    }
    if passes(since, None)? != Some(true) {
        return Err(UseError::NeverPasses { since: time }.into());
    }
    // The culprit is among `suspects`, and the tree after the last of them is bad.
    let (mut suspects, mut untestable) = (0..steps.len(), Vec::new());
    loop {
        let testable: Vec<usize> = (suspects.start..suspects.end - 1)
            .filter(|at| !untestable.contains(at))
            .collect();
        let Some(&middle) = testable.get(testable.len().saturating_sub(1) / 2) else {
            break;
        };
        match passes(steps[middle].1, Some(&steps[middle].0))? {
            Some(true) => suspects.start = middle + 1,
            Some(false) => suspects.end = middle + 1,
            None => untestable.push(middle),
        }
    }

    let history = workspace.snapshot()?;
    let (reporter, filter) = (Reporter::new(&history, &scope, true), scope.filter());
    let mut reports = Vec::new();
    for (span, _) in &steps[suspects] {
        let summary = Summary::of(&history, span.clone(), &filter)?;
        reports.push(StepReport::new(&summary, &filter.paths, &reporter)?);
    }
    Ok(BisectReport {
        step: (reports.len() == 1).then(|| reports[0].id),
        suspects: reports,
        copies_whole,
    })
}
