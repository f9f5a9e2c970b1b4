//! `overlayctl`: arguments and terminal output. Each subcommand has a file.

mod checkpoint;
mod context;
mod doctor;
mod drill;
mod export;
mod gc;
mod list;
mod log;
mod mount;
mod output;
mod purge;
mod reload;
mod restore;
mod rewind;
mod rules;
mod service;
mod shell;
mod show;
mod status;
mod undo;
mod unmount;
mod verify;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use context::Context;

use crate::error::Result;

/// Rewind a working directory to any instant, whatever changed it.
#[derive(Debug, Parser)]
#[command(
    name = "overlayctl",
    version,
    after_help = "Exit codes: 0 done, 1 failed, 2 usage, 3 incomplete (what is left is listed)."
)]
struct Arguments {
    /// Act as if started in DIR
    #[arg(short = 'C', value_name = "DIR", global = true)]
    directory: Option<PathBuf>,
    /// Print one JSON document
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    Mount(mount::Args),
    Unmount(unmount::Args),
    Status(status::Args),
    Checkpoint(checkpoint::Args),
    Rewind(rewind::Args),
    /// Take back the latest step; again for the one before
    Undo(undo::Args),
    /// Put back what the last undo took
    Redo(undo::Args),
    Log(log::Args),
    Show(show::Args),
    Export(export::Args),
    Verify(verify::Args),
    Drill(drill::Args),
    /// Check the machine and the mounts, and say how to fix what is wrong
    Doctor,
    Gc(gc::Args),
    Purge(purge::Args),
    Rules(rules::Args),
    Reload(reload::Args),
    /// List the workspaces that have history, also moved and deleted ones
    List,
    Service(service::Args),
    PromptHook(shell::HookArgs),
    #[command(hide = true)]
    Manuals(shell::ManualArgs),
}

/// How a command that did not fail ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Exit {
    Done,
    /// There were conflicts, or paths that history cannot restore. They have been listed.
    Incomplete,
    Code(u8),
}

impl Exit {
    fn complete_if(complete: bool) -> Self {
        if complete { Self::Done } else { Self::Incomplete }
    }
}

fn dispatch(context: &Context, command: Command) -> Result<Exit> {
    match command {
        Command::Mount(args) => mount::run(context, args),
        Command::Unmount(args) => unmount::run(context, args),
        Command::Status(_) => status::run(context),
        Command::Checkpoint(args) => checkpoint::run(context, args),
        Command::Rewind(args) => rewind::run(context, args),
        Command::Undo(args) => undo::run(context, args, undo::Direction::Back),
        Command::Redo(args) => undo::run(context, args, undo::Direction::Forward),
        Command::Log(args) => log::run(context, args),
        Command::Show(args) => show::run(context, args),
        Command::Export(args) => export::run(context, args),
        Command::Drill(args) => drill::run(context, args),
        Command::Doctor => doctor::run(context),
        Command::Gc(args) => gc::run(context, args),
        Command::Purge(args) => purge::run(context, args),
        Command::Rules(args) => rules::run(context, args),
        Command::Reload(args) => reload::run(context, args),
        Command::List => list::run(context),
        Command::Service(args) => service::run(context, args),
        Command::PromptHook(args) => Ok(shell::prompt_hook(&args)),
        Command::Manuals(args) => shell::manuals(&args),
        Command::Verify(args) => verify::run(context, args),
    }
}

pub fn main() -> ExitCode {
    let arguments = Arguments::parse();
    crate::sys::process::die_on_broken_pipe();
    match Context::new(arguments.directory, arguments.json).and_then(|context| dispatch(&context, arguments.command)) {
        Ok(Exit::Done) => ExitCode::SUCCESS,
        Ok(Exit::Incomplete) => 3.into(),
        Ok(Exit::Code(code)) => code.into(),
        Err(err) => {
            let refusal = err.into_refusal();
            output::error(&refusal, arguments.json);
            if refusal.usage { 2.into() } else { ExitCode::FAILURE }
        }
    }
}
