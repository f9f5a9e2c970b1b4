use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::json;

use super::output::{self, count, quoted};
use super::{Context, Exit, checkpoint, log, mount};
use crate::agent::uncommitted::{self, GuardKind};
use crate::agent::{confine, launch};
use crate::daemon::protocol::Request;
use crate::daemon::{MountOptions, Session, Workspace, preflight};
use crate::error::{Error, Result};
use crate::history::summary::{Filter, leaves};
use crate::history::{History, Ignores};
use crate::store::{Instant, Run, USER};
use crate::sys::process::Mark;
use crate::sys::{RelPath, escape};

const CHANGES_SHOWN: usize = 15;

/// Run an agent under cover: mount if need be, set a checkpoint, and say afterwards what it changed
#[derive(Debug, clap::Args)]
pub struct Args {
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
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

struct Covered {
    session: Session,
    checkpoint: String,
    at: Instant,
}

/// Mounts the workspace that holds `dir`, else its repository, else `dir` itself.
fn cover(dir: &Path) -> Result<Session> {
    let known = Workspace::find(dir).ok();
    if let Some(session) = known.clone().and_then(|workspace| Session::open(workspace).ok()).filter(Session::is_served)
    {
        return Ok(session);
    }
    known.iter().try_for_each(|workspace| preflight::clear_dead_mount(workspace.place()).map(drop))?;
    preflight::check_directory(dir)?;
    let repository = || {
        dir.ancestors()
            .find(|above| above.join(".git").exists() && *above != crate::sys::home())
            .unwrap_or(dir)
            .to_owned()
    };
    let session = mount::start(&MountOptions {
        dir: Some(known.map_or_else(repository, |workspace| workspace.root)),
        ..MountOptions::default()
    })?;
    eprintln!("overlayctl: mounted {}; it stays mounted afterwards.", escape(session.workspace.place()));
    Ok(session)
}

pub fn run(context: &Context, args: Args) -> Result<Exit> {
    let program = Path::new(&args.command[0]).file_name().unwrap_or_default().to_string_lossy();
    let actor = args.actor.clone().unwrap_or_else(|| program.into_owned());
    if actor.is_empty() || actor == USER || actor.len() > 64 || actor.contains(char::is_control) {
        return Err(Error::usage(
            format!("\"{}\" cannot name an agent", escape(&actor)),
            "choose another with --actor",
        ));
    }
    let dirs = std::iter::once(Ok(context.dir.clone()))
        .chain(args.also.iter().map(|dir| context.locate(dir)))
        .collect::<Result<Vec<_>>>()?;
    let (mark, mut covered) = (Mark::fresh(), Vec::<Covered>::new());
    for dir in &dirs {
        let session = cover(dir)?;
        if covered.iter().any(|known| known.session.workspace.layout == session.workspace.layout) {
            continue;
        }
        mount::warn_of_bystanders(&session.workspace, &session.info()?.bystanders);
        let guard = args
            .guard
            .map(|kind| uncommitted::guard(kind, &session.workspace, dir, covered.is_empty()))
            .transpose()?
            .flatten();
        if let Some((_, work)) = &guard {
            let names: Vec<String> = work.iter().take(5).map(ToString::to_string).collect();
            let effect = if args.guard == Some(GuardKind::Tree) {
                "the repository is read-only for this run, because it has"
            } else {
                "this run may not change"
            };
            eprintln!(
                "overlayctl: {effect} uncommitted work in {}: {}{}",
                count(work.len(), "path"),
                names.join(", "),
                if work.len() > 5 { ", …" } else { "" }
            );
        }
        session.call(Request::BeginRun(Run { mark, actor: actor.clone(), guard: guard.map(|(guard, _)| guard) }))?;
        let (checkpoint, at) = checkpoint::set(&session, None)?;
        covered.push(Covered { session, checkpoint, at });
    }

    let workspaces: Vec<&Workspace> = covered.iter().map(|covered| &covered.session.workspace).collect();
    let writable = args
        .confine
        .then(|| confine::writable(&workspaces, &covered[0].session.info()?.config.settings()?))
        .transpose()?;
    let inside = workspaces[0].place().join(workspaces[0].relative(&context.dir).unwrap_or_default().as_path());
    let mut command = Command::new(&args.command[0]);
    command.args(&args.command[1..]).current_dir(&inside).env("PWD", inside.components().as_path());
    if context.json {
        command.stdout(std::io::stderr());
    }
    let status = match launch::run(command, mark, writable.as_deref()) {
        Err(err @ Error::Io { .. }) => {
            // The codes that a shell gives.
            let code = if err.errno() == Some(libc::ENOENT) { 127 } else { 126 };
            output::error(&err.into_refusal(), context.json);
            return Ok(Exit::Code(code));
        }
        status => status?,
    };

    let reports = covered
        .iter()
        .filter_map(|covered| {
            report(context, covered, &actor)
                .inspect_err(|err| output::warn(format_args!("cannot tell what changed: {err}")))
                .ok()
        })
        .collect::<Vec<_>>();
    if context.json {
        output::json(
            &json!({ "actor": actor, "exit_code": status.code(), "signal": status.signal(), "workspaces": reports }),
        );
    }
    status.signal().inspect(|&signal| launch::die_by(signal));
    Ok(Exit::Code(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8))
}

/// Says on standard error what changed, so that the command's own output stays as it is.
fn report(context: &Context, covered: &Covered, actor: &str) -> Result<serde_json::Value> {
    let Covered { session, checkpoint, at } = covered;
    let history = session.history()?;
    let filter = Filter { actor: Some(actor.into()), since: at.seq, most_changes: 5000, ..Filter::default() };
    let steps = history.summaries(&filter).collect::<Result<Vec<_>>>()?;
    let own: std::collections::HashSet<&RelPath> =
        steps.iter().flat_map(|step| &step.changes).flat_map(|change| change.paths()).collect();
    let mut changes =
        if steps.is_empty() { Vec::new() } else { history.changes(*at, History::NOW, &[RelPath::root()])? };
    let is_partial = steps.iter().any(|step| step.is_partial);
    changes.retain(|change| is_partial || change.paths().any(|path| own.contains(path)));
    let (changes, refused) = (leaves(&changes), steps.iter().map(|step| step.refusals.len()).sum::<usize>());
    if !context.json {
        let place = session.workspace.place();
        let flag = if session.workspace.relative(&context.dir).is_some() {
            String::new()
        } else {
            format!(" -C {}", quoted(place))
        };
        eprintln!(
            "overlayctl: {} changed {} in {}.",
            escape(actor),
            if changes.is_empty() { "nothing".into() } else { count(changes.len(), "path") },
            escape(place)
        );
        let lines = log::folded(&changes, &Ignores::new(&history, History::NOW), false);
        let plain = |line: &String| {
            if std::io::IsTerminal::is_terminal(&std::io::stderr()) { line.clone() } else { output::unpainted(line) }
        };
        lines.iter().take(CHANGES_SHOWN).for_each(|line| eprintln!("  {}", plain(line)));
        if lines.len() > CHANGES_SHOWN {
            eprintln!("  … and {} more", lines.len() - CHANGES_SHOWN);
        }
        if refused > 0 {
            eprintln!("Guards refused {}; `overlayctl{flag} log` lists them.", count(refused, "change"));
        }
        if !changes.is_empty() {
            eprintln!(
                "To see it:        overlayctl{flag} diff {checkpoint}\nTo take it back:  overlayctl{flag} revert --actor {} --since {checkpoint}",
                quoted(actor)
            );
        }
    }
    let changes: Vec<_> = changes.into_iter().map(log::change_json).collect();
    Ok(
        json!({ "workspace": output::json_path(session.workspace.place()), "checkpoint": checkpoint, "changes": changes, "refusals": refused }),
    )
}
