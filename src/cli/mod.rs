//! `overlayctl`: parses a command, calls the API and shows its report.

mod agents;
mod backup;
mod fork;
mod help;
mod history;
mod init;
mod log;
mod maintenance;
mod mount;
mod restore;
mod retry;
mod revert;
mod rules;
mod shell;
mod terminal;
mod ui;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::{FromArgMatches, Parser, Subcommand};
use serde::Serialize;

use crate::api::{self, CannotStart, Completion, Report, Workspace};
use crate::error::{Context, Error, Result, causes};
use crate::render::{Out, RED, Render, progress};

causes! {
    enum CliError {
        Cancelled { nothing_was: &'static str } => "cancelled; nothing was {nothing_was}", "";
        CannotAsk { what: &'static str } => "{what} cannot be undone, and there is no terminal to ask on", "add --yes", usage;
        NobodyToAsk => "this changes your settings, and there is no terminal to ask on", "add --yes", usage;
        PatchWithJson => "--patch asks questions, which --json cannot carry", "leave out one of them", usage;
        NoPassword => "there is no terminal to ask for the password on", "add --password-file FILE", usage;
        NoTerminal => "review needs a terminal", "scripts can use `log --json`, `diff`, `revert` and `review --accept`", usage;
    }
}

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
    Log(log::LogArgs),
    Diff(history::DiffArgs),
    /// Take back the latest step; again for the one before
    Undo(restore::UndoArgs),
    Revert(revert::RevertArgs),
    Retry(retry::RetryArgs),
    Rewind(restore::RewindArgs),
    Restore(restore::RestoreArgs),
    Checkpoint(history::CheckpointArgs),
    Status(mount::StatusArgs),
    Fork(fork::ForkArgs),
    Merge(fork::MergeArgs),
    Ui(ui::UiArgs),
    Review(revert::ReviewArgs),
    Blame(history::BlameArgs),
    Show(history::ShowArgs),
    Export(history::ExportArgs),
    /// Find the step that broke a command. It runs on copies, so the workspace is left alone
    Bisect(api::BisectOptions),
    /// Put back what the last undo took
    Redo(restore::UndoArgs),
    Init(init::InitArgs),
    Mount(mount::MountArgs),
    Unmount(mount::UnmountArgs),
    Service(mount::ServiceArgs),
    /// List the workspaces that have history, also moved and deleted ones
    List,
    PromptHook(shell::PromptHookArgs),
    /// Run an agent under cover: mount if need be, set a checkpoint, and say afterwards what it changed
    Run(api::RunOptions),
    Setup(agents::SetupArgs),
    /// Let agents that the brake has stopped delete and overwrite files again
    Release,
    /// Serve checkpoint, log, diff, blame, revert, fork and merge to an agent over MCP, on standard input and output
    Mcp,
    Hook(agents::HookArgs),
    Backup(backup::BackupArgs),
    Recover(backup::RecoverArgs),
    Rules(rules::RulesArgs),
    /// Have the daemon take up changed settings
    Reload(api::ReloadOptions),
    Gc(maintenance::GcArgs),
    Purge(maintenance::PurgeArgs),
    Forget(maintenance::ForgetArgs),
    /// Check the machine and the mounts, and say how to fix what is wrong
    Doctor,
    Verify(maintenance::VerifyArgs),
    /// Rehearse a restore in a scratch directory, and check it against the recorded hashes
    Drill(api::DrillOptions),
    #[command(hide = true)]
    Manuals(shell::ManualArgs),
    #[command(hide = true)]
    Confined(agents::ConfinedArgs),
}

impl Command {
    /// Not those that serve until they are ended, or that leave the terminal to other programs.
    fn shows_progress(&self) -> bool {
        !matches!(
            self,
            Self::Ui(_)
                | Self::Mcp
                | Self::Service(_)
                | Self::PromptHook(_)
                | Self::Hook(_)
                | Self::Confined(_)
        )
    }
}

#[derive(Debug, Clone, Copy, clap::Args)]
struct EarlierArg {
    /// Use the history that this directory had before a larger mount took it over
    #[arg(long)]
    earlier: bool,
}

/// Where a command runs, and how it answers.
struct Cli {
    dir: PathBuf,
    json: bool,
}

impl Cli {
    fn workspace(&self) -> Result<Workspace> {
        Workspace::open(&self.dir)
    }

    /// With `--earlier`, the history from before this mount. So it is for a `when` that only that has.
    fn history(&self, from: EarlierArg, when: Option<&str>) -> Result<Workspace> {
        match (self.workspace()?, when) {
            (workspace, _) if from.earlier => workspace.earlier(),
            (workspace, Some(when)) => workspace.at(when),
            (workspace, None) => Ok(workspace),
        }
    }

    fn can_ask(&self) -> bool {
        !self.json && terminal::can_ask()
    }

    fn show(&self, report: &(impl Report + Render)) -> Result<Completion> {
        if self.json {
            print_json(report)?;
        } else {
            let mut out = Out::stdout();
            report.render(&mut out);
            out.flush()?;
        }
        report.remark(&mut Out::stderr());
        Ok(report.completion())
    }
}

fn print_json(document: &impl Serialize) -> Result<()> {
    let mut out = Out::stdout();
    out.line(serde_json::to_string_pretty(document).context("cannot encode the report")?);
    out.flush()
}

/// What `--json` prints for a failure.
fn print_failure(error: &str, hint: &str) {
    _ = print_json(&serde_json::json!({ "error": error, "hint": hint }));
}

/// Asks, and fails unless the answer is yes.
fn confirm_or_cancel(question: &str, nothing_was: &'static str) -> Result<()> {
    if !terminal::confirm(question)? {
        return Err(CliError::Cancelled { nothing_was }.into());
    }
    Ok(())
}

/// The command line as it was typed, for the log.
fn own_command() -> String {
    let words = std::env::args_os().skip(1).map(crate::sys::quoted);
    format!("overlayctl {}", api::joined(words, " "))
}

fn dispatch(cli: &Cli, command: Command) -> Result<Completion> {
    match command {
        Command::Log(args) => log::run(cli, args),
        Command::Restore(args) => restore::restore(cli, args),
        Command::Forget(args) => maintenance::forget(cli, &args),
        Command::Diff(args) => history::diff(cli, args),
        Command::Undo(args) => restore::undo(cli, args, false),
        Command::Redo(args) => restore::undo(cli, args, true),
        Command::Revert(args) => revert::run(cli, args),
        Command::Retry(args) => retry::run(cli, &args),
        Command::Fork(args) => fork::fork(cli, args),
        Command::Merge(args) => fork::merge(cli, args),
        Command::Rewind(args) => restore::rewind(cli, args),
        Command::Checkpoint(args) => history::checkpoint(cli, args),
        Command::Status(args) => mount::status(cli, &args),
        Command::Ui(args) => ui::run(cli, &args),
        Command::Review(args) => revert::review(cli, args),
        Command::Blame(args) => history::blame(cli, args),
        Command::Show(args) => history::show(cli, args),
        Command::Export(args) => history::export(cli, args),
        Command::Bisect(args) => history::bisect(cli, &args),
        Command::Init(args) => init::run(cli, args),
        Command::Mount(args) => mount::mount(cli, args),
        Command::Unmount(args) => mount::unmount(cli, args),
        Command::Service(args) => mount::service(cli, args),
        Command::List => cli.show(&api::list()),
        Command::PromptHook(args) => Ok(shell::prompt_hook(&args)),
        Command::Run(args) => agents::run(cli, args),
        Command::Setup(args) => agents::setup(cli, &args),
        Command::Release => cli.show(&api::release_brake(&cli.workspace()?)?),
        Command::Mcp => crate::mcp::serve(cli.dir.clone()).map(|()| Completion::Done),
        Command::Hook(args) => agents::hook(cli, &args),
        Command::Backup(args) => backup::backup(cli, args),
        Command::Recover(args) => backup::recover(cli, args),
        Command::Rules(args) => rules::run(cli, args),
        Command::Reload(args) => cli.show(&api::reload(&cli.workspace()?, &args)?),
        Command::Gc(args) => maintenance::gc(cli, args),
        Command::Purge(args) => maintenance::purge(cli, args),
        Command::Doctor => cli.show(&api::doctor(&cli.dir)),
        Command::Verify(args) => maintenance::verify(cli, args),
        Command::Drill(args) => maintenance::drill(cli, &args),
        Command::Manuals(args) => shell::manuals(&args),
        Command::Confined(args) => agents::confined(&args),
    }
}

/// The word in a command line that names the command, even if the rest is wrong.
fn command_word(mut words: impl Iterator<Item = OsString>) -> Option<OsString> {
    loop {
        match words.next()? {
            word if word == "-C" => _ = words.next(),
            word if word.as_encoded_bytes().starts_with(b"-") => {}
            word => return Some(word),
        }
    }
}

fn usage_error(err: &clap::Error) -> ExitCode {
    _ = err.print();
    // To an agent, exit code 2 from a hook means "block this tool call".
    if command_word(std::env::args_os().skip(1)).is_some_and(|word| word == "hook") {
        return ExitCode::SUCCESS;
    }
    if err.use_stderr()
        && std::env::args_os()
            .take_while(|word| word != "--")
            .any(|word| word == "--json")
    {
        let text = err.render().to_string();
        let cause = text.split("\n\n").next().unwrap_or_default();
        let words = cause.trim_start_matches("error: ").split_whitespace();
        print_failure(&api::joined(words, " "), "--help lists the arguments");
    }
    (err.exit_code() as u8).into()
}

fn fail(err: Error, as_json: bool) -> ExitCode {
    let shell_code = err.cause::<CannotStart>().map(CannotStart::exit_code);
    let (failure, mut out) = (err.into_message(), Out::stderr());
    let label = out.paint(RED, "error:");
    out.line(format_args!("{label} {}", failure.cause));
    if !failure.hint.is_empty() {
        out.line(format_args!("hint: {}", failure.hint));
    }
    if as_json {
        print_failure(&failure.cause, &failure.hint);
    }
    shell_code
        .unwrap_or(if failure.usage { 2 } else { 1 })
        .into()
}

pub fn main() -> ExitCode {
    let parsed = help::command().try_get_matches();
    let arguments = match parsed.and_then(|it| Arguments::from_arg_matches(&it)) {
        Ok(arguments) => arguments,
        Err(err) => return usage_error(&err),
    };
    let (directory, json) = (arguments.directory.unwrap_or_default(), arguments.json);
    if arguments.command.shows_progress() {
        progress::begin();
    }
    let dir = match arguments.command {
        // A hook must not fail, not even over its directory, and a namespace takes a process with one thread.
        Command::Hook(_) | Command::Confined(_) => Ok(directory),
        _ => {
            crate::sys::process::die_on_broken_pipe();
            _ = crate::sys::thread::spawn_without_signals(|| {
                crate::wait::report_with(terminal::tell_of_wait)
            });
            api::locate(Path::new("."), &directory)
        }
    };
    let done = dir.and_then(|dir| dispatch(&Cli { dir, json }, arguments.command));
    progress::end();
    done.map_or_else(
        |err| fail(err, json),
        |completion| completion.exit_code().into(),
    )
}
