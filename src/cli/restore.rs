//! `rewind`, `restore`, `undo` and `redo`, and what they share with `revert`: show the plan, ask, commit, report.

use std::path::PathBuf;

use super::terminal::{confirm, finish_despite_signals, with_progress};
use super::{Cli, CliError, EarlierArg, own_command};
use crate::api::{
    self, Completion, Prepared, Report, RestoreOptions, RestoreReport, RewindOptions, UndoOptions,
    Workspace,
};
use crate::error::Result;
use crate::render::{Out, restore};

#[derive(Debug, Default, Clone, Copy, clap::Args)]
pub struct Flags {
    /// Show what would change, and change nothing
    #[arg(long, short = 'n')]
    pub dry_run: bool,
    /// Do not ask first
    #[arg(long, short)]
    pub yes: bool,
}

pub fn confirm_and_commit(
    cli: &Cli,
    workspace: &Workspace,
    prepared: Prepared,
    flags: Flags,
) -> Result<RestoreReport> {
    if flags.dry_run {
        let report = prepared.into_preview();
        return cli.show(&report).map(|_| report);
    }
    let asks = prepared.needs_confirmation() && !flags.yes && cli.can_ask();
    if asks {
        workspace.pause();
        restore::plan(&mut Out::stdout(), prepared.preview());
        if !confirm(&format!("{}?", restore::verbs(prepared.preview())[0]))? {
            return Err(CliError::Cancelled {
                nothing_was: "changed",
            }
            .into());
        }
    }
    finish_despite_signals();
    let report = with_progress(|progress| api::commit(workspace, prepared, progress))?;
    if asks {
        restore::result(&mut Out::stdout(), &report, true);
        crate::render::Render::remark(&report, &mut Out::stderr());
    } else {
        cli.show(&report)?;
    }
    Ok(report)
}

/// Put the tree, or some paths, back as they were
#[derive(Debug, clap::Args)]
#[command(
    after_help = "WHEN is a time (14:03, 2:03pm, \"2026-12-25 14:03\", \"yesterday 17:00\", RFC 3339, the output of date, \
    @SECONDS), an age (10m, \"2 hours ago\"), a checkpoint, start, or the id of a step, prompt or session \
                  (p7: just before it, p7+ or \"after p7\": just after it).\n\n\
    A rewind saves what it replaces, so `overlayctl undo` takes it back."
)]
pub struct RewindArgs {
    /// The instant to go back to
    when: String,
    /// Only these. Globs and ':!PATH' work [default: the repository that holds the current directory, or else the whole workspace]
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    #[command(flatten)]
    flags: Flags,
    /// Cover the whole workspace, even from inside one of its repositories
    #[arg(long, conflicts_with = "paths")]
    all: bool,
    /// Leave .git alone, so that commits and the index stay
    #[arg(long)]
    keep_git: bool,
    /// Give every restored path its old mtime. A build may then keep stale outputs
    #[arg(long)]
    preserve_times: bool,
    /// Also restore what changed without passing the mount, as while nothing was mounted
    #[arg(long)]
    unseen: bool,
    /// Also put back what agents have changed since then outside the mount, or the repository
    #[arg(long, conflicts_with = "paths")]
    outside: bool,
    #[command(flatten)]
    earlier: EarlierArg,
}

pub fn rewind(cli: &Cli, args: RewindArgs) -> Result<Completion> {
    let workspace = cli.history(args.earlier.earlier, Some(&args.when))?;
    let flags = args.flags;
    let mut options = RewindOptions {
        when: args.when,
        paths: args.paths,
        all: args.all,
        keep_git: args.keep_git,
        preserve_times: args.preserve_times,
        outside: args.outside,
        unseen: args.unseen,
        must_have_existed: false,
        command: own_command(),
    };
    // The question that follows the plan is the offer.
    if !flags.yes
        && cli.can_ask()
        && let Some(start) = api::rewind_falls_short(&workspace, &options)?
    {
        Out::stdout().line(format_args!(
            "History does not reach that far back. It starts at {start}, so this is the most that can be done:"
        ));
        options.when = "start".into();
    }
    let prepared = api::prepare_rewind(&workspace, &options)?;
    Ok(confirm_and_commit(cli, &workspace, prepared, flags)?.completion())
}

/// Bring back deleted files, each in its last version
#[derive(Debug, clap::Args)]
#[command(
    after_help = "`overlayctl log --deleted` lists them. A deleted directory comes back as it was just before it was deleted."
)]
pub struct RestoreArgs {
    /// Files, directories or globs
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Bring back the version of this instant, also of a file that still exists
    #[arg(long, value_name = "WHEN")]
    from: Option<String>,
    #[command(flatten)]
    flags: Flags,
    #[command(flatten)]
    earlier: EarlierArg,
}

pub fn restore(cli: &Cli, args: RestoreArgs) -> Result<Completion> {
    let workspace = cli.history(args.earlier.earlier, args.from.as_deref())?;
    let options = RestoreOptions {
        paths: args.paths,
        from: args.from,
        command: own_command(),
    };
    let prepared = api::prepare_restore(&workspace, &options)?;
    Ok(confirm_and_commit(cli, &workspace, prepared, args.flags)?.completion())
}

#[derive(Debug, clap::Args)]
pub struct UndoArgs {
    #[command(flatten)]
    flags: Flags,
    /// Cover the whole workspace, even from inside one of its repositories
    #[arg(long)]
    all: bool,
    /// Also put back what the step changed outside the mount, or the repository
    #[arg(long)]
    outside: bool,
}

pub fn undo(cli: &Cli, args: UndoArgs, is_redo: bool) -> Result<Completion> {
    let workspace = cli.workspace()?;
    let options = UndoOptions {
        is_redo,
        all: args.all,
        outside: args.outside,
        command: own_command(),
    };
    let prepared = api::prepare_undo(&workspace, &options)?;
    Ok(confirm_and_commit(cli, &workspace, prepared, args.flags)?.completion())
}
