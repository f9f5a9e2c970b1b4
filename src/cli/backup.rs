//! `backup` and `recover`.

use std::path::PathBuf;

use super::maintenance::make_sure;
use super::terminal::with_progress;
use super::{Cli, own_command};
use crate::api::{self, Completion, RecoverOptions};
use crate::error::Result;

const TARGETS: &str = "TARGET is a directory, or a bucket such as s3:https://HOST/BUCKET, whose keys are taken from \
    AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. It holds an ordinary restic repository.";

/// Keep an encrypted copy of the files and their history on another disk or in a bucket
#[derive(Debug, clap::Args)]
#[command(after_help = TARGETS)]
pub struct BackupArgs {
    #[command(subcommand)]
    command: BackupCommand,
}

#[derive(Debug, clap::Subcommand)]
enum BackupCommand {
    /// Have the daemon keep a target current. Adding it again takes new keys or a new password
    #[command(after_help = TARGETS)]
    Add {
        target: PathBuf,
        /// The file with the password that encrypts the backup
        #[arg(long, value_name = "FILE")]
        password_file: PathBuf,
    },
    /// Make a snapshot now
    Run {
        /// Only in this target [default: all]
        target: Option<PathBuf>,
        /// Then delete all earlier snapshots, as after a purge
        #[arg(long)]
        forget_older: bool,
        /// Do not ask first
        #[arg(long, short)]
        yes: bool,
    },
    /// List the targets, and how far behind each is
    List,
    /// Stop backing up to a target. What is there stays
    Remove { target: PathBuf },
}

pub fn backup(cli: &Cli, args: BackupArgs) -> Result<Completion> {
    let workspace = cli.workspace()?;
    match args.command {
        BackupCommand::Add {
            target,
            password_file,
        } => cli.show(&api::add_backup(&workspace, &target, &password_file)?),
        BackupCommand::Run {
            target,
            forget_older,
            yes,
        } => {
            let question = "Delete all earlier snapshots of this workspace?";
            make_sure(cli, yes || !forget_older, "forgetting backups", question)?;
            let report = api::run_backup(&workspace, target.as_deref(), forget_older)?;
            cli.show(&report)
        }
        BackupCommand::List => cli.show(&api::backups(&workspace)?),
        BackupCommand::Remove { target } => cli.show(&api::remove_backup(&workspace, &target)?),
    }
}

/// Get the files and their history back from a backup, as on a new machine
#[derive(Debug, clap::Args)]
#[command(after_help = TARGETS)]
pub struct RecoverArgs {
    target: PathBuf,
    /// A new or empty directory
    dir: PathBuf,
    /// The file with the backup's password
    #[arg(long, value_name = "FILE")]
    password_file: PathBuf,
    /// The instant to get the files as of [default: the latest that was backed up]
    #[arg(long, value_name = "WHEN")]
    at: Option<String>,
    /// Its path on the old machine, or the end of that, if the target has several
    #[arg(long, value_name = "PATH")]
    workspace: Option<PathBuf>,
}

pub fn recover(cli: &Cli, args: RecoverArgs) -> Result<Completion> {
    let options = RecoverOptions {
        target: args.target,
        dir: args.dir,
        password_file: args.password_file,
        at: args.at,
        workspace: args.workspace,
        command: own_command(),
    };
    cli.show(&with_progress(|progress| {
        api::recover(&cli.dir, &options, progress)
    })?)
}
