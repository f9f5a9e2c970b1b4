//! Runs an agent under cover, and says afterwards what it changed.

use std::collections::HashSet;
use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde::Serialize;

use super::{
    ChangeReport, Completion, GuardKind, MountOptions, MountReport, PathName, Report, UseError,
    Workspace, locate, names,
};
use crate::agent::confine::{self, Confinement};
use crate::agent::{launch, uncommitted};
use crate::client::Client;
use crate::daemon::preflight;
use crate::error::Result;
use crate::history::summary::{Filter, leaves};
use crate::history::{History, Ignores};
use crate::location::Location;
use crate::protocol::Request;
use crate::store::{self, Instant, USER};
use crate::sys::RelPath;
use crate::sys::process::Mark;

pub use crate::agent::confine::exec_in_namespace as exec_confined;
pub use crate::agent::error::CannotStart;
pub use crate::agent::launch::die_by;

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
    mark: Mark,
    command: Command,
    dir: PathBuf,
}

#[derive(Debug, Serialize)]
pub struct RunChanges {
    pub workspace: PathName,
    /// It names the instant before the run.
    pub checkpoint: String,
    pub changes: Vec<ChangeReport>,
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
        return Ok((
            Workspace {
                client,
                dir: dir.to_owned(),
            },
            false,
        ));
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
    super::mount(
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
    let program = Path::new(&options.command[0])
        .file_name()
        .unwrap_or_default()
        .to_string_lossy();
    let actor = options
        .actor
        .clone()
        .unwrap_or_else(|| program.into_owned());
    if actor.is_empty() || actor == USER || actor.len() > 64 || actor.contains(char::is_control) {
        return Err(UseError::BadActor { name: actor.into() }.into());
    }
    let dirs = [".".into()]
        .iter()
        .chain(&options.also)
        .map(|also| locate(dir, also))
        .collect::<Result<Vec<_>>>()?;
    let (mark, mut covered) = (Mark::fresh(), Vec::<Covered>::new());
    for dir in &dirs {
        let (workspace, was_mounted_now) = cover(dir)?;
        if covered
            .iter()
            .any(|known| known.workspace.location().layout == workspace.location().layout)
        {
            continue;
        }
        let mount = workspace.describe_mount()?;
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
        let (checkpoint, at) = workspace.set_checkpoint(None)?;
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
    let confinement = options
        .confine
        .then(|| confine::choose(&locations, &first.client.info()?.config.settings()?))
        .transpose()?;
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
    pub fn run(self) -> Result<RunReport> {
        let status = launch::run(self.command, self.mark, self.confinement.as_ref())?;
        let (mut workspaces, mut failures) = (Vec::new(), Vec::new());
        for covered in &self.covered {
            match covered.changes(&self.actor, &self.dir) {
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
        })
    }
}

impl Covered {
    fn changes(&self, actor: &str, dir: &Path) -> Result<RunChanges> {
        let history = self.workspace.snapshot()?;
        let filter = Filter {
            actor: Some(actor.into()),
            since: self.at.seq,
            most_changes: 5000,
            ..Filter::default()
        };
        let steps = history.summaries(&filter).collect::<Result<Vec<_>>>()?;
        let own: HashSet<&RelPath> = steps
            .iter()
            .flat_map(|step| &step.changes)
            .flat_map(|change| change.paths())
            .collect();
        let mut changes = if steps.is_empty() {
            Vec::new()
        } else {
            history.changes(self.at, History::NOW, &[RelPath::root()])?
        };
        let is_partial = steps.iter().any(|step| step.is_partial);
        changes.retain(|change| is_partial || change.paths().any(|path| own.contains(path)));
        let ignores = Ignores::new(&history, History::NOW);
        Ok(RunChanges {
            workspace: self.workspace.place().into(),
            checkpoint: self.checkpoint.clone(),
            changes: leaves(&changes)
                .into_iter()
                .map(|change| ChangeReport::new(change, Some(&ignores)))
                .collect(),
            refusals: steps.iter().map(|step| step.refusals.len()).sum(),
            is_here: self.workspace.location().relative(dir).is_some(),
        })
    }
}
