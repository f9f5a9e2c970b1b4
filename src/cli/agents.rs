//! `run`, `setup` and `hook`.

use std::ffi::OsString;
use std::path::PathBuf;

use super::{Cli, print_json};
use crate::api::{self, Completion, Product, Report, RunOptions};
use crate::error::Result;
use crate::render::{Out, Render};

/// All that `run` says goes to standard error, so that the command's own output stays as it is.
pub fn run(cli: &Cli, mut options: RunOptions) -> Result<Completion> {
    options.diverts_output = cli.json;
    let prepared = api::prepare_run(&cli.dir, &options)?;
    let mut err = Out::stderr();
    prepared.render(&mut err);
    let mut report = prepared.run(|refusal| {
        let why = refusal.into_message();
        Out::stderr().warn(format_args!("an agent was ended: {why}"));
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
    /// Make or remove the worktree that the event asks for
    #[arg(long)]
    worktrees: bool,
}

pub fn hook(cli: &Cli, args: &HookArgs) -> Result<Completion> {
    if args.worker {
        crate::hooks::run_worker()
    } else if args.worktrees {
        let (made, mut out) = (api::answer_worktree_event(std::io::stdin())?, Out::stdout());
        made.inspect(|dir| out.bytes(&[dir.as_os_str().as_encoded_bytes(), b"\n"].concat()));
        return out.flush().map(|()| Completion::Done);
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
    /// Also have Claude Code make its worktrees with `overlayctl fork`. With --remove, end only that
    #[arg(long)]
    worktrees: bool,
}

pub fn setup(cli: &Cli, args: &SetupArgs) -> Result<Completion> {
    cli.show(&api::set_up_hooks(
        args.agent,
        !args.remove,
        args.worktrees,
    )?)
}
