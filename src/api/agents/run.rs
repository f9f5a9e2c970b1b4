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
use crate::api::mounts::{MountReport, describe_mount, mount};
use crate::api::query::{NetChanges, Reporter, set_checkpoint};
use crate::api::report::{Completion, PathName, Report, UseError, WorkName, names};
use crate::api::workspace::{ElsewhereReport, Workspace, locate};
use crate::changes::summary::{NetSummary, Summary};
use crate::client::Client;
use crate::error::{Error, Result};
use crate::history::History;
use crate::host::MountOptions;
use crate::host::preflight;
use crate::location::Location;
use crate::protocol::Request;
use crate::store::{self, Instant, Step, StepId, StepSpan, USER, WorkId};
use crate::sys::process::RunTag;

pub use crate::agent::confine::exec_in_namespace as exec_confined;
pub use crate::agent::error::CannotStart;
pub use crate::sys::signal::die_by;

#[derive(Debug, Default)]
pub struct RunOptions {
    /// The default is the command's name.
    pub actor: Option<String>,
    pub guard: Option<GuardKind>,
    pub confine: bool,
    /// More directories to cover.
    pub also: Vec<PathBuf>,
    pub command: Vec<OsString>,
    /// Send the command's standard output to standard error.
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
        Completion::Child(
            self.exit_code
                .or(self.signal.map(|signal| 128 + signal))
                .unwrap_or(1) as u8,
        )
    }
}

/// Mounts the workspace that holds `dir`, else its repository, else `dir` itself. Says whether it had to.
fn cover(dir: &Path) -> Result<(Workspace, bool)> {
    let known = Location::find(dir).ok();
    if let Some(client) = known
        .clone()
        .and_then(|location| Client::open(location).ok())
        .filter(Client::is_served)
    {
        return Ok((Workspace::with(client, dir.to_owned()), false));
    }
    known
        .iter()
        .try_for_each(|location| preflight::clear_dead_mount(location.place()).map(drop))?;
    preflight::check_directory(dir)?;
    let repository = || {
        dir.ancestors()
            .find(|above| above.join(".git").exists() && *above != crate::sys::home())
            .unwrap_or(dir)
            .to_owned()
    };
    mount(
        dir,
        MountOptions {
            dir: Some(known.map_or_else(repository, |location| location.root)),
            ..MountOptions::default()
        },
    )?;
    Ok((Workspace::open(dir)?, true))
}

/// Mounts if need be, sets up the guards, and sets a checkpoint.
pub fn prepare_run(dir: &Path, options: &RunOptions) -> Result<PreparedRun> {
    let actor = options.actor()?;
    let dirs = [".".into()]
        .iter()
        .chain(&options.also)
        .map(|also| locate(dir, also))
        .collect::<Result<Vec<_>>>()?;
    if let Some(handoff) = handoff::foresee(&options.command, &dirs[0]) {
        return Err(handoff.into());
    }
    let (mark, mut covered) = (RunTag::fresh(), Vec::<Covered>::new());
    for dir in &dirs {
        let (workspace, was_mounted_now) = cover(dir)?;
        if covered
            .iter()
            .any(|known| known.workspace.location().layout == workspace.location().layout)
        {
            continue;
        }
        let mount = describe_mount(&workspace)?;
        let guard = options
            .guard
            .map(|kind| uncommitted::guard(kind, workspace.location(), dir, covered.is_empty()))
            .transpose()?
            .flatten();
        let guarded = guard.as_ref().map(|(_, work)| Guarded {
            is_whole_tree: options.guard == Some(GuardKind::Tree),
            work: names(work),
        });
        workspace.client.call(Request::BeginRun(store::Run {
            mark,
            actor: actor.clone(),
            guard: guard.map(|(guard, _)| guard),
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

    let (first, locations) = (
        &covered[0].workspace,
        covered
            .iter()
            .map(|it| it.workspace.location())
            .collect::<Vec<_>>(),
    );
    let confine = || {
        confine::choose(
            &locations,
            &dirs
                .iter()
                .map(|dir| Workspace::open(dir)?.scope_directory())
                .collect::<Result<Vec<_>>>()?,
            &first.settings()?,
        )
    };
    let confinement = options.confine.then(confine).transpose()?;
    let inside = first.place().join(
        first
            .location()
            .relative(&dirs[0])
            .unwrap_or_default()
            .as_path(),
    );
    let mut command = confinement
        .as_ref()
        .and_then(|it| it.wrap(&options.command))
        .unwrap_or_else(|| {
            let mut command = Command::new(&options.command[0]);
            command.args(&options.command[1..]);
            command
        });
    command
        .current_dir(&inside)
        .env("PWD", inside.components().as_path());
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
        let status = launch::run(self.command, self.mark, self.confinement.as_ref())?;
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
            let members: Vec<StepId> = history
                .steps()
                .of(id)?
                .iter()
                .map(|span| span.step.id)
                .collect();
            if members.iter().all(|member| own.contains(member)) {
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
    let is_own = |step: &Step| {
        step.session
            .is_some_and(|session| session.run == Some(mark))
    };
    let mut spans = history.steps().since(at.seq).collect::<Result<Vec<_>>>()?;
    spans.retain(|span| is_own(&span.step));
    spans.sort_by_key(|span| span.first);
    let filter = scope.filter();
    let steps = spans
        .iter()
        .map(|span| Summary::of(&history, span.clone(), &filter));
    let net = NetSummary::of(&history, &mut steps.collect::<Result<Vec<_>>>()?)?;
    Ok(RunChanges {
        workspace: PathName(
            workspace
                .place()
                .join(scope.top().as_path())
                .components()
                .collect(),
        ),
        checkpoint,
        ids: covering_ids(&history, &spans)?,
        net: Reporter::new(&history, &scope, true).net(&net.changes),
        elsewhere: scope.sum_up(&net.elsewhere),
        refusals: net.refusals,
        is_here: workspace.location().relative(dir).is_some(),
    })
}
