//! `run`, `setup` and `hook`.

use std::ffi::OsString;
use std::path::PathBuf;

use super::{Cli, print_json};
use crate::api::{self, Completion, GuardKind, Product, Report, RunOptions};
use crate::error::{ErrorMessage, Result};
use crate::render::{Out, Render};

/// Run an agent under cover: mount if need be, set a checkpoint, and say afterwards what it changed
#[derive(Debug, clap::Args)]
pub struct RunArgs {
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

/// All that `run` says goes to standard error, so that the command's own output stays as it is.
pub fn run(cli: &Cli, args: RunArgs) -> Result<Completion> {
    let options = RunOptions {
        actor: args.actor,
        guard: args.guard,
        confine: args.confine,
        also: args.also,
        command: args.command,
        diverts_output: cli.json,
    };
    let prepared = api::prepare_run(&cli.dir, &options)?;
    let mut err = Out::stderr();
    prepared.render(&mut err);
    let mut report = prepared.run(|refusal| {
        let ErrorMessage { cause, hint, .. } = refusal.into_message();
        Out::stderr().warn(format_args!("an agent was ended: {cause}; {hint}"));
    })?;
    report.remark(&mut err);
    if let Some(refusal) = report.refusal.take() {
        report.render(&mut err);
        return Err(refusal);
    }
    if cli.json {
        print_json(&report)?;
    } else {
        report.render(&mut err);
    }
    report.signal.inspect(|&signal| api::die_by(signal));
    Ok(report.completion())
}

/// Become a command that can write only to some paths. `run --confine` starts this
#[derive(Debug, clap::Args)]
pub struct ConfinedArgs {
    writable: Vec<PathBuf>,
    #[arg(last = true)]
    command: Vec<OsString>,
}

pub fn confined(args: &ConfinedArgs) -> Result<Completion> {
    api::exec_confined(&args.writable, &args.command).map(|()| Completion::Done)
}

/// Receive one of an agent's hook events on standard input. `setup` installs this
#[derive(Debug, clap::Args)]
pub struct HookArgs {
    agent: Product,
    /// Do the work of the hook that has started this
    #[arg(long, hide = true)]
    worker: bool,
}

pub fn hook(cli: &Cli, args: &HookArgs) -> ! {
    if args.worker {
        crate::hooks::run_worker()
    }
    crate::hooks::run(args.agent, &cli.dir)
}

/// Install an agent's hooks, which label its steps and save files outside the mount
#[derive(Debug, clap::Args)]
pub struct SetupArgs {
    agent: Product,
    /// Take the hooks out again
    #[arg(long)]
    remove: bool,
}

pub fn setup(cli: &Cli, args: &SetupArgs) -> Result<Completion> {
    cli.show(&api::set_up_hooks(args.agent, !args.remove)?)
}
