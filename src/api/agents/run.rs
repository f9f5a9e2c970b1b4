//! Runs an agent under cover, and says afterwards what it changed.

use std::collections::HashSet;
use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde::Serialize;

use crate::agent::confine::{self, Confinement};
use crate::agent::uncommitted::GuardKind;
use crate::agent::watch::Watch;
use crate::agent::{handoff, launch, uncommitted};
use crate::api::mounts::{MountReport, describe_mount, mount, project_of, served};
use crate::api::query::{NetChanges, Reporter, set_checkpoint};
use crate::api::report::{Completion, PathName, Report, UseError, WorkName, names};
use crate::api::workspace::{ElsewhereReport, Workspace, locate};
use crate::changes::summary::{NetSummary, Summary};
use crate::error::{Error, Result};
use crate::history::History;
use crate::host::MountOptions;
use crate::host::preflight;
use crate::location::Location;
use crate::protocol::Request;
use crate::store::{self, Instant, StepId, StepSpan, USER, WorkId};
use crate::sys::RelPath;
use crate::sys::process::RunTag;

pub use crate::agent::confine::exec_in_namespace as exec_confined;
pub use crate::agent::error::CannotStart;
pub use crate::sys::signal::die_by;

#[derive(Debug, clap::Args)]
pub struct RunOptions {
    /// The name under which its steps are logged [default: the command's]
    #[arg(long, value_name = "NAME")]
    actor: Option<String>,
    /// Keep it away from uncommitted work
    #[arg(long, value_enum)]
    guard: Option<GuardKind>,
    /// Make everything read-only to it but the covered directories, temporary files, caches and its own state
    #[arg(long)]
    confine: bool,
    /// Cover this directory too
    #[arg(long, value_name = "DIR")]
    also: Vec<PathBuf>,
    /// Give it the guards, the confinement and the directories of the run that this prompt was typed under
    #[arg(long, value_name = "PROMPT", conflicts_with_all = ["actor", "guard", "confine", "also"])]
    like: Option<WorkName>,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
    /// Send the command's standard output to standard error.
    #[arg(skip)]
    pub diverts_output: bool,
}

impl RunOptions {
    fn actor(&self) -> Result<String> {
        let program = Path::new(&self.command[0]).file_name().unwrap_or_default();
        let actor = self.actor.clone().unwrap_or(program.display().to_string());
        if actor.is_empty() || actor == USER || actor.len() > 64 || actor.contains(char::is_control)
        {
            return Err(UseError::BadActor { name: actor.into() }.into());
        }
        Ok(actor)
    }
}

/// The uncommitted work that a guard protects.
pub struct Guarded {
    pub is_whole_tree: bool,
    pub work: Vec<PathName>,
}

/// One workspace of a run.
pub struct Covered {
    pub mount: MountReport,
    pub was_mounted_now: bool,
    pub guarded: Option<Guarded>,
    workspace: Workspace,
    checkpoint: String,
    at: Instant,
}

/// A run that is ready to start.
pub struct PreparedRun {
    pub covered: Vec<Covered>,
    pub confinement: Option<Confinement>,
    actor: String,
    mark: RunTag,
    command: Command,
    dir: PathBuf,
}

#[derive(Debug, Serialize)]
pub struct RunChanges {
    pub workspace: PathName,
    /// It names the instant before the run.
    pub checkpoint: String,
    /// The sessions, prompts and steps that make up the run and nothing else.
    pub ids: Vec<WorkName>,
    #[serde(flatten)]
    pub net: NetChanges,
    pub elsewhere: Vec<ElsewhereReport>,
    pub refusals: usize,
    /// It is the workspace that the run was started in.
    #[serde(skip)]
    pub is_here: bool,
}

#[derive(Debug, Serialize)]
pub struct RunReport {
    pub actor: String,
    pub exit_code: Option<i32>,
    pub signal: Option<i32>,
    pub workspaces: Vec<RunChanges>,
    /// Why the changes of some workspace are not known.
    #[serde(skip)]
    pub failures: Vec<String>,
    /// Why an agent was ended before it could hand its commands to a server.
    #[serde(skip)]
    pub refusal: Option<Error>,
}

impl Report for RunReport {
    fn completion(&self) -> Completion {
        let code = self.exit_code.or(self.signal.map(|signal| 128 + signal));
        Completion::Child(code.unwrap_or(1) as u8)
    }
}

/// Mounts the workspace that holds `dir`, else its repository, else `dir` itself. Says whether it had to.
fn cover(dir: &Path) -> Result<(Workspace, bool)> {
    let known = Location::find(dir).ok();
    if let Some(location) = &known {
        if let Some(client) = served(location.clone()) {
            return Ok((Workspace::with(client, dir.to_owned()), false));
        }
        preflight::clear_dead_mount(location.place())?;
    }
    preflight::check_directory(dir)?;
    let root = known.map_or_else(|| project_of(dir, &crate::sys::home()), |it| it.root);
    mount(dir, MountOptions::of(root))?;
    Ok((Workspace::open(dir)?, true))
}

fn run_of(dir: &Path, name: WorkName) -> Result<Option<store::Run>> {
    let WorkId::Prompt(id) = name.0 else {
        return Err(UseError::NoPrompt { name }.into());
    };
    Workspace::open(dir)?.snapshot()?.steps().run_of(id)
}

/// Mounts if need be, sets up the guards, and sets a checkpoint.
pub fn prepare_run(dir: &Path, options: &RunOptions) -> Result<PreparedRun> {
    let earlier = options
        .like
        .map(|name| run_of(dir, name))
        .transpose()?
        .flatten();
    let actor = (earlier.as_ref()).map_or_else(|| options.actor(), |it| Ok(it.actor.clone()))?;
    let is_confined = options.confine || earlier.as_ref().is_some_and(|it| it.is_confined);
    let inherited = earlier
        .iter()
        .flat_map(|it| &it.directories)
        .map(RelPath::absolute);
    let inherited = Vec::from_iter(inherited.filter(|other| other != dir && other.is_dir()));
    let dirs = [".".into()]
        .iter()
        .chain(&options.also)
        .chain(&inherited)
        .map(|also| locate(dir, also))
        .collect::<Result<Vec<_>>>()?;
    if let Some(handoff) = handoff::foresee(&options.command, &dirs[0]) {
        return Err(handoff.into());
    }
    let (mark, mut covered) = (RunTag::fresh(), Vec::<Covered>::new());
    for dir in &dirs {
        let (workspace, was_mounted_now) = cover(dir)?;
        let (location, mut others) = (workspace.location(), covered.iter());
        if others.any(|other| other.workspace.location().layout == location.layout) {
            continue;
        }
        let mount = describe_mount(&workspace)?;
        let guard = match options.guard {
            Some(kind) => uncommitted::guard(kind, location, dir, covered.is_empty())?,
            None => None,
        };
        let guarded = guard.as_ref().map(|(_, work)| Guarded {
            is_whole_tree: options.guard == Some(GuardKind::Tree),
            work: names(work),
        });
        workspace.client.call(Request::BeginRun(store::Run {
            mark,
            actor: actor.clone(),
            // Asking git again would take the agent's own earlier work for the user's.
            guard: match &earlier {
                Some(run) => (workspace.snapshot()?.steps().run(run.mark)?).and_then(|it| it.guard),
                None => guard.map(|(guard, _)| guard),
            },
            is_confined,
            directories: dirs
                .iter()
                .filter_map(|dir| RelPath::from_root(dir))
                .collect(),
        }))?;
        let (checkpoint, at) = set_checkpoint(&workspace, None)?;
        covered.push(Covered {
            mount,
            was_mounted_now,
            guarded,
            workspace,
            checkpoint: checkpoint.name,
            at,
        });
    }

    let first = &covered[0].workspace;
    let confine = || {
        let locations = Vec::from_iter(covered.iter().map(|it| it.workspace.location()));
        let top = |dir: &PathBuf| Workspace::open(dir)?.scope_directory();
        let tops = dirs.iter().map(top).collect::<Result<Vec<_>>>()?;
        confine::choose(&locations, &tops, &first.settings()?)
    };
    let confinement = is_confined.then(confine).transpose()?;
    let here = first.location().relative(&dirs[0]).unwrap_or_default();
    let inside = first.place_of(&here);
    let mut command = confine::command(&options.command, confinement.as_ref());
    command.current_dir(&inside).env("PWD", &inside);
    handoff::switch_servers_off(&mut command);
    if options.diverts_output {
        command.stdout(std::io::stderr());
    }
    Ok(PreparedRun {
        covered,
        confinement,
        actor,
        mark,
        command,
        dir: dirs[0].clone(),
    })
}

impl PreparedRun {
    /// Runs the command to its end, with its terminal and its signals as if it had been run directly.
    /// `tell` hears of a refusal that the command outlives.
    pub fn run(self, tell: fn(Error)) -> Result<RunReport> {
        let watch = Watch::begin(self.mark, tell)?;
        let launch = || launch::run(self.command, self.mark, self.confinement.as_ref());
        let status = crate::progress::hidden(launch)?;
        let refusal = watch.end().map(Error::from);
        let (mut workspaces, mut failures) = (Vec::new(), Vec::new());
        for covered in &self.covered {
            let start = (covered.checkpoint.clone(), covered.at);
            match changes_of_run(&covered.workspace, start, self.mark, &self.dir) {
                Ok(changes) => workspaces.push(changes),
                Err(err) => failures.push(err.to_string()),
            }
        }
        Ok(RunReport {
            actor: self.actor,
            exit_code: status.code(),
            signal: status.signal(),
            workspaces,
            failures,
            refusal,
        })
    }
}

/// The fewest ids that name exactly these steps. A session may have been resumed from an earlier run.
fn covering_ids(history: &History, spans: &[StepSpan]) -> Result<Vec<WorkName>> {
    let own: HashSet<StepId> = spans.iter().map(|span| span.step.id).collect();
    let (mut ids, mut tried, mut covered) = (Vec::new(), HashSet::new(), HashSet::new());
    for step in spans.iter().map(|span| &span.step) {
        let widest_first = [
            step.session_id().map(WorkId::Session),
            step.prompt_id().map(WorkId::Prompt),
            Some(WorkId::Step(step.id)),
        ];
        for id in widest_first.into_iter().flatten() {
            if covered.contains(&step.id) || !tried.insert(id) {
                continue;
            }
            let spans = history.steps().of(id)?;
            let members = spans.iter().map(|span| span.step.id);
            if members.clone().all(|member| own.contains(&member)) {
                covered.extend(members);
                ids.push(WorkName(id));
            }
        }
    }
    Ok(ids)
}

/// What a run has changed since the instant `at`, which `checkpoint` names. It was started in `dir`.
pub fn changes_of_run(
    workspace: &Workspace,
    (checkpoint, at): (String, Instant),
    mark: RunTag,
    dir: &Path,
) -> Result<RunChanges> {
    let history = workspace.snapshot()?;
    let scope = workspace.scope(&history, &[at], false)?;
    let mut spans = history.steps().since(at.seq).collect::<Result<Vec<_>>>()?;
    spans.retain(|span| span.step.session.is_some_and(|it| it.run == Some(mark)));
    let logs = crate::history::Logs::new(&history);
    spans.retain(|span| !logs.is_output(span));
    spans.sort_by_key(|span| span.first);
    let filter = scope.filter();
    let steps = spans
        .iter()
        .map(|span| Summary::of(&history, span.clone(), &filter));
    let net = NetSummary::of(&history, &mut steps.collect::<Result<Vec<_>>>()?)?;
    Ok(RunChanges {
        workspace: PathName(workspace.place_of(scope.top())),
        checkpoint,
        ids: covering_ids(&history, &spans)?,
        net: Reporter::new(&history, &scope, true).net(&net.changes),
        elsewhere: scope.sum_up(&net.elsewhere),
        refusals: net.refusals,
        is_here: workspace.location().relative(dir).is_some(),
    })
}
