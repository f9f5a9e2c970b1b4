//! `gc`, `purge`, `verify` and `drill`.

use std::path::PathBuf;

use super::terminal::{confirm, with_progress};
use super::{Cli, CliError};
use crate::api::{self, Completion, DrillOptions};
use crate::error::Result;
use crate::sys::escape;

/// Apply retention and the quota now, and drop the history of skipped paths
#[derive(Debug, clap::Args)]
pub struct GcArgs {
    /// Also drop all history before this, for good. With `now`, all of it
    #[arg(long, value_name = "WHEN")]
    before: Option<String>,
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
    if let Some(time) = before.filter(|_| !args.yes && cli.can_ask())
        && !confirm(&format!(
            "Drop all history before {time}? This cannot be undone."
        ))?
    {
        return Err(CliError::Cancelled {
            nothing_was: "dropped",
        }
        .into());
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
    /// Do not ask first
    #[arg(long, short)]
    yes: bool,
}

pub fn purge(cli: &Cli, args: PurgeArgs) -> Result<Completion> {
    let workspace = cli.workspace()?;
    let prepared = api::prepare_purge(&workspace, &args.paths)?;
    let names = args.paths.iter().map(escape).collect::<Vec<_>>().join(", ");
    let question = format!("Erase all saved versions of {names}?");
    make_sure(cli, args.yes, "a purge", &question)?;
    cli.show(&api::purge(&workspace, prepared)?)
}

/// Asks before something that cannot be undone.
pub fn make_sure(cli: &Cli, yes: bool, what: &'static str, question: &str) -> Result<()> {
    match () {
        () if yes => Ok(()),
        () if !cli.can_ask() => Err(CliError::CannotAsk { what }.into()),
        () if confirm(&format!("{question} This cannot be undone."))? => Ok(()),
        () => Err(CliError::Cancelled {
            nothing_was: "erased",
        }
        .into()),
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

/// Rehearse a restore in a scratch directory, and check it against the recorded hashes
#[derive(Debug, clap::Args)]
pub struct DrillArgs {
    /// The instant to restore [default: a day ago, or the start of history if that is later]
    when: Option<String>,
    /// Restore the whole tree, not only what differs from now
    #[arg(long)]
    full: bool,
    /// Make the scratch directory here [default: in $TMPDIR, or else /var/tmp]
    #[arg(long, value_name = "DIR")]
    scratch: Option<PathBuf>,
}

pub fn drill(cli: &Cli, args: DrillArgs) -> Result<Completion> {
    let options = DrillOptions {
        when: args.when,
        is_full: args.full,
        scratch: args.scratch,
    };
    cli.show(&with_progress(|progress| {
        api::drill(&cli.workspace()?, &options, progress)
    })?)
}
