//! `backup` and `recover`.

use std::path::PathBuf;

use super::maintenance::make_sure;
use super::terminal::{ask_unseen, with_byte_progress, with_progress};
use super::{Cli, CliError, own_command};
use crate::api::{self, Completion, Password, RecoverOptions};
use crate::error::Result;
use crate::render::{BOLD, Out};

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
        /// The file with the password that encrypts the backup [default: ask]
        #[arg(long, value_name = "FILE")]
        password_file: Option<PathBuf>,
    },
    /// Make a snapshot now
    Run {
        /// Only in this target [default: all]
        target: Option<PathBuf>,
        /// Then delete all earlier snapshots, as after a purge
        #[arg(long)]
        forget_older: bool,
        /// Only in the targets that lack a change
        #[arg(long, conflicts_with_all = ["target", "forget_older"])]
        if_behind: bool,
        /// Do not ask first
        #[arg(long, short)]
        yes: bool,
    },
    /// Ask each target for its latest snapshot, and say how far behind that is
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
        } => {
            api::check_backup_target(&workspace, &target)?;
            let password = password(cli, password_file, ask_for_new_password)?;
            cli.show(&api::add_backup(&workspace, &target, &password)?)
        }
        BackupCommand::Run {
            if_behind: true, ..
        } => cli.show(&api::catch_up_backups(&workspace)?),
        BackupCommand::Run {
            target,
            forget_older,
            yes,
            ..
        } => {
            let question = "Delete all earlier snapshots of this workspace?";
            make_sure(cli, yes || !forget_older, "forgetting backups", question)?;
            let report = api::run_backup(&workspace, target.as_deref(), forget_older)?;
            cli.show(&report)
        }
        BackupCommand::List => cli.show(&api::list_backups(&workspace)?),
        BackupCommand::Remove { target } => cli.show(&api::remove_backup(&workspace, &target)?),
    }
}

/// Get the files and their history back from a backup, as on a new machine
#[derive(Debug, clap::Args)]
#[command(after_help = TARGETS)]
pub struct RecoverArgs {
    #[command(flatten)]
    options: RecoverOptions,
    /// The file with the backup's password [default: ask]
    #[arg(long, value_name = "FILE")]
    password_file: Option<PathBuf>,
}

pub fn recover(cli: &Cli, mut args: RecoverArgs) -> Result<Completion> {
    args.options.command = own_command();
    let password = password(cli, args.password_file, || {
        ask_unseen("The backup's password:")
    })?;
    let report = with_byte_progress(|on_bytes| {
        with_progress(|progress| {
            api::recover(&cli.dir, &args.options, &password, on_bytes, progress)
        })
    });
    cli.show(&report?)
}

fn password(
    cli: &Cli,
    file: Option<PathBuf>,
    ask: impl FnOnce() -> Result<Option<String>>,
) -> Result<Password> {
    match file {
        Some(file) => Ok(Password::File(cli.dir.join(file))),
        None if !cli.can_ask() => Err(CliError::NoPassword.into()),
        None => {
            let cancelled = CliError::Cancelled {
                nothing_was: "changed",
            };
            Ok(Password::Typed(
                ask()?.filter(|it| !it.is_empty()).ok_or(cancelled)?,
            ))
        }
    }
}

fn ask_for_new_password() -> Result<Option<String>> {
    let mut out = Out::stdout();
    loop {
        match ask_unseen("The backup's password, or Enter to have a new one made:")? {
            None => return Ok(None),
            Some(typed) if typed.is_empty() => {
                let made = Password::generate()?;
                out.line(format_args!(
                    "Write this password down now: {}",
                    out.paint(BOLD, &made)
                ));
                return Ok(Some(made));
            }
            typed if ask_unseen("The same again:")? == typed => return Ok(typed),
            _ => out.line("The two differ."),
        }
    }
}
