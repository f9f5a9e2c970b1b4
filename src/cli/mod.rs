//! `overlayctl`: arguments and terminal output. Each subcommand has a file.

mod agents;
mod bisect;
mod checkpoint;
mod context;
mod diff;
mod doctor;
mod drill;
mod export;
mod gc;
mod list;
mod log;
mod mount;
mod output;
mod outside;
mod purge;
mod release;
mod reload;
mod restore;
mod revert;
mod review;
mod rewind;
mod rules;
mod run;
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
    Diff(diff::Args),
    Show(show::Args),
    Revert(revert::Args),
    Review(review::Args),
    Bisect(bisect::Args),
    Run(run::Args),
    /// Let agents that the brake has stopped delete files again
    Release,
    Setup(agents::SetupArgs),
    Hook(agents::HookArgs),
    /// Serve checkpoint, log, diff and revert to an agent over MCP, on standard input and output
    Mcp,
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
        Command::Diff(args) => diff::run(context, args),
        Command::Revert(args) => revert::run(context, args),
        Command::Review(args) => review::run(context, args),
        Command::Bisect(args) => bisect::run(context, args),
        Command::Run(args) => run::run(context, args),
        Command::Release => release::run(context),
        Command::Setup(args) => agents::setup(context, &args),
        Command::Hook(args) => crate::agent::hook::run(args.agent, &context.dir),
        Command::Mcp => crate::agent::mcp::serve(context.dir.clone()).map(|()| Exit::Done),
        Command::Verify(args) => verify::run(context, args),
    }
}

pub fn main() -> ExitCode {
    let arguments = match Arguments::try_parse() {
        Ok(Arguments { command: Command::Hook(args), directory, .. }) => {
            crate::agent::hook::run(args.agent, &directory.unwrap_or_default())
        }
        Ok(arguments) => arguments,
        // To an agent, exit code 2 from a hook means "block this tool call".
        Err(err) if std::env::args_os().skip(1).take(4).any(|word| word == "hook") => {
            return err.print().map_or(ExitCode::SUCCESS, |()| ExitCode::SUCCESS);
        }
        Err(err) => {
            if err.use_stderr() && std::env::args_os().take_while(|word| word != "--").any(|word| word == "--json") {
                let text = err.render().to_string();
                let cause = text.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ");
                let cause = cause.split_whitespace().collect::<Vec<_>>().join(" ");
                output::json_error(&cause, "--help lists the arguments");
            }
            err.exit()
        }
    };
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
