//! `rewind`, `restore`, `undo` and `redo`, and what they share with `revert`: show the plan, ask, commit, report.

use super::terminal::{finish_despite_signals, with_progress};
use super::{Cli, EarlierArg, confirm_or_cancel, own_command};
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

/// What `--markers`, `--ours` and `--theirs` ask for. At most one is given.
pub fn on_conflict(markers: bool, ours: bool, theirs: bool) -> api::OnConflict {
    match () {
        () if markers => api::OnConflict::Markers,
        () if ours => api::OnConflict::Ours,
        () if theirs => api::OnConflict::Theirs,
        () => api::OnConflict::Stop,
    }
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
        let [verb, _] = restore::verbs(prepared.preview());
        confirm_or_cancel(&format!("{verb}?"), "changed")?;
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
    #[command(flatten)]
    flags: Flags,
    #[command(flatten)]
    options: RewindOptions,
    #[command(flatten)]
    earlier: EarlierArg,
}

pub fn rewind(cli: &Cli, args: RewindArgs) -> Result<Completion> {
    let (mut options, flags) = (args.options, args.flags);
    let workspace = cli.history(args.earlier, Some(&options.when))?;
    options.command = own_command();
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
    #[command(flatten)]
    options: RestoreOptions,
    #[command(flatten)]
    flags: Flags,
    #[command(flatten)]
    earlier: EarlierArg,
}

pub fn restore(cli: &Cli, mut args: RestoreArgs) -> Result<Completion> {
    let workspace = cli.history(args.earlier, args.options.from.as_deref())?;
    args.options.command = own_command();
    let prepared = api::prepare_restore(&workspace, &args.options)?;
    Ok(confirm_and_commit(cli, &workspace, prepared, args.flags)?.completion())
}

#[derive(Debug, clap::Args)]
pub struct UndoArgs {
    #[command(flatten)]
    flags: Flags,
    #[command(flatten)]
    options: UndoOptions,
}

pub fn undo(cli: &Cli, mut args: UndoArgs, is_redo: bool) -> Result<Completion> {
    let workspace = cli.workspace()?;
    (args.options.is_redo, args.options.command) = (is_redo, own_command());
    if let Some(fork) = api::fork_to_bring_back(&workspace, &args.options)? {
        if args.flags.dry_run {
            return cli.show(&fork);
        } else if !args.flags.yes && cli.can_ask() {
            cli.show(&fork)?;
            confirm_or_cancel("Undo?", "changed")?;
        }
        finish_despite_signals();
        return cli.show(&api::bring_back_fork(&workspace, fork)?);
    }
    let prepared = api::prepare_undo(&workspace, &args.options)?;
    Ok(confirm_and_commit(cli, &workspace, prepared, args.flags)?.completion())
}
