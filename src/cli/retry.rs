//! `retry`: show the plan, ask, take back files and conversation, and start the agent again.

use std::os::unix::process::CommandExt;

use super::terminal::{finish_despite_signals, with_progress};
use super::{Cli, confirm_or_cancel, own_command, restore};
use crate::api::{self, Completion, Report, RetryOptions, WorkName};
use crate::error::{Context, Result};
use crate::render::{Out, Render, retry};

/// Go back to before a prompt, with the files and the conversation, to say it better
#[derive(Debug, clap::Args)]
#[command(
    after_help = "It takes back the prompt and its session's later ones, and keeps all other work. The original conversation \
    stays as it is, and `overlayctl undo` puts the files back.\n\nAll or nothing: on a conflict nothing changes, and the exit code is 3."
)]
pub struct RetryArgs {
    /// A prompt (p6), as `overlayctl log --prompts --empty` lists them
    prompt: WorkName,
    /// Then start the agent on the new conversation, under the guards that the session had
    #[arg(long, conflicts_with = "dry_run")]
    run: bool,
    /// Where there is a conflict, keep what is there now
    #[arg(long, group = "side")]
    ours: bool,
    /// Where there is a conflict, take what was there before the prompt
    #[arg(long, group = "side")]
    theirs: bool,
    /// Leave .git alone, so that commits and the index stay
    #[arg(long)]
    keep_git: bool,
    /// Also put back what those prompts changed outside the mount, or the repository
    #[arg(long)]
    outside: bool,
    #[command(flatten)]
    flags: restore::Flags,
}

pub fn run(cli: &Cli, args: &RetryArgs) -> Result<Completion> {
    let options = RetryOptions {
        prompt: args.prompt,
        on_conflict: restore::on_conflict(false, args.ours, args.theirs),
        keep_git: args.keep_git,
        outside: args.outside,
        chosen: Default::default(),
        will_run: args.run,
        command: own_command(),
    };
    let workspace = cli.workspace()?;
    let prepared = api::prepare_retry(&workspace, &options)?;
    let (preview, mut err) = (prepared.preview(), Out::stderr());
    retry::warn_if_running(&mut err, preview);
    if args.flags.dry_run {
        return cli.show(preview);
    }
    let asks = !args.flags.yes && cli.can_ask() && !preview.is_blocked();
    if asks {
        workspace.pause();
        preview.render(&mut Out::stdout());
        confirm_or_cancel("Retry?", "changed")?;
    }
    finish_despite_signals();
    let report = with_progress(|progress| prepared.commit(&workspace, progress))?;
    if asks {
        retry::retry(&mut Out::stdout(), &report, true);
        report.remark(&mut err);
    } else {
        cli.show(&report)?;
    }
    match report.command() {
        Some(mut command) if args.run => {
            if cli.json {
                command.stdout(std::io::stderr());
            }
            workspace.pause();
            crate::render::progress::end();
            Err(command.exec()).context("cannot start the agent")
        }
        _ => Ok(report.completion()),
    }
}
