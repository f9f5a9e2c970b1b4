//! `gc`, `purge`, `verify` and `drill`.

use std::path::PathBuf;

use super::terminal::with_progress;
use super::{Cli, CliError, confirm_or_cancel};
use crate::api::{self, Completion, DrillOptions};
use crate::error::Result;
use crate::sys::escape;

/// Apply retention and the quota now, and drop the history of skipped paths
#[derive(Debug, clap::Args)]
pub struct GcArgs {
    /// Also drop all history before this, for good. With `now`, all of it
    #[arg(long, value_name = "WHEN")]
    before: Option<String>,
    /// Say what would be dropped, and drop nothing
    #[arg(long, short = 'n')]
    dry_run: bool,
    /// Do not ask first
    #[arg(long, short)]
    yes: bool,
}

pub fn gc(cli: &Cli, args: GcArgs) -> Result<Completion> {
    let workspace = cli.workspace()?;
    let before = args
        .before
        .map(|when| api::gc_cutoff(&workspace, &when))
        .transpose()?;
    if args.dry_run {
        return cli.show(&api::preview_gc(&workspace, before)?);
    }
    if let Some(time) = before.filter(|_| !args.yes && cli.can_ask()) {
        let question = format!("Drop all history before {time}? This cannot be undone.");
        confirm_or_cancel(&question, "dropped")?;
    }
    cli.show(&api::gc(&workspace, before)?)
}

/// Erase every saved version of some paths, such as a leaked secret
#[derive(Debug, clap::Args)]
#[command(
    after_help = "The files in the workspace are not touched. Change or delete them first, or the secret is saved again when you do."
)]
pub struct PurgeArgs {
    /// Files or directories, in the workspace or saved from outside it
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Also replace all snapshots of each backup that has it by a new one
    #[arg(long)]
    from_backups: bool,
    /// Do not ask first
    #[arg(long, short)]
    yes: bool,
}

pub fn purge(cli: &Cli, args: PurgeArgs) -> Result<Completion> {
    let workspace = cli.workspace()?;
    let prepared = api::prepare_purge(&workspace, &args.paths)?;
    let names = api::joined(args.paths.iter().map(escape), ", ");
    let question = format!("Erase all saved versions of {names}?");
    make_sure(cli, args.yes, "a purge", &question)?;
    let mut report = api::purge(&workspace, prepared)?;
    let question = format!(
        "The backups at {} still have it. Replace all their snapshots of this workspace by a new one?",
        api::joined(&report.backups, ", ")
    );
    let asks = !args.yes && cli.can_ask();
    if !report.backups.is_empty()
        && (args.from_backups || (asks && super::terminal::confirm(&question)?))
    {
        api::purge_backups(&workspace, &mut report);
    }
    cli.show(&report)
}

/// Asks before something that cannot be undone.
pub fn make_sure(cli: &Cli, yes: bool, what: &'static str, question: &str) -> Result<()> {
    match () {
        () if yes => Ok(()),
        () if !cli.can_ask() => Err(CliError::CannotAsk { what }.into()),
        () => confirm_or_cancel(&format!("{question} This cannot be undone."), "erased"),
    }
}

/// Delete the whole history of a workspace that is not mounted. Its files stay
#[derive(Debug, clap::Args)]
pub struct ForgetArgs {
    /// The workspace, as `overlayctl list` shows it
    dir: PathBuf,
    /// Do not ask first
    #[arg(long, short)]
    yes: bool,
}

pub fn forget(cli: &Cli, args: &ForgetArgs) -> Result<Completion> {
    let prepared = api::prepare_forget(&api::locate(&cli.dir, &args.dir)?)?;
    let workspace = &prepared.report.workspace;
    let size = api::show_size(prepared.report.store_bytes);
    let question = format!("Delete all {size} of the history of {workspace}?");
    make_sure(cli, args.yes, "forgetting a history", &question)?;
    cli.show(&prepared.commit()?)
}

/// Check every record and every saved byte in the store
#[derive(Debug, clap::Args)]
pub struct VerifyArgs {
    /// Rebuild a damaged index from the ledger, or a damaged ledger from the index
    #[arg(long)]
    repair: bool,
}

pub fn verify(cli: &Cli, args: VerifyArgs) -> Result<Completion> {
    cli.show(&api::verify(&cli.workspace()?, args.repair)?)
}

pub fn drill(cli: &Cli, options: &DrillOptions) -> Result<Completion> {
    cli.show(&with_progress(|progress| {
        api::drill(&cli.workspace()?, options, progress)
    })?)
}
