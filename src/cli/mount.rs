//! `mount`, `unmount`, `service` and `reload`.

use std::os::unix::process::CommandExt;
use std::path::PathBuf;

use super::{Cli, confirm_or_cancel};
use crate::api::{self, Completion, MountOptions, MountReport};
use crate::error::{Context, Result};
use crate::render::Out;

/// Cover a directory, and save what every change to it destroys
#[derive(Debug, clap::Args)]
pub struct MountArgs {
    #[command(flatten)]
    options: MountOptions,
    /// Stay in the foreground, and log to the terminal
    #[arg(long)]
    foreground: bool,
}

pub fn mount(cli: &Cli, args: MountArgs) -> Result<Completion> {
    if args.foreground {
        crate::render::progress::end();
        if args.options.home {
            MountReport::warn_of_backups(&mut Out::stderr());
        }
        return Err(api::daemon_command(&cli.dir, args.options)?.exec())
            .context("cannot run overlayd");
    }
    cli.show(&api::mount(&cli.dir, args.options)?)
}

/// Flush and uncover a workspace. Its history stays
#[derive(Debug, clap::Args)]
pub struct UnmountArgs {
    /// The workspace [default: the one that holds the current directory]
    dir: Option<PathBuf>,
    /// Unmount although programs have files open for writing, or locked; their next write will fail
    #[arg(long)]
    force: bool,
    /// Do not ask first, although the mount covers more than this repository
    #[arg(long, short)]
    yes: bool,
}

pub fn unmount(cli: &Cli, args: UnmountArgs) -> Result<Completion> {
    let dir = api::locate(&cli.dir, &args.dir.unwrap_or_default())?;
    if !args.yes
        && cli.can_ask()
        && let Some(place) = api::wider_mount(&dir)
    {
        let dir = api::PathName::from(&dir);
        Out::stdout().caution(format_args!(
            "{dir} has no mount of its own. Afterwards, no change anywhere in {place} is saved."
        ));
        confirm_or_cancel(&format!("Uncover all of {place}?"), "unmounted")?;
    }
    cli.show(&api::unmount(&dir, args.force)?)
}

/// Have systemd keep a workspace mounted
#[derive(Debug, clap::Args)]
pub struct ServiceArgs {
    #[command(subcommand)]
    action: ServiceAction,
}

#[derive(Debug, clap::Subcommand)]
enum ServiceAction {
    /// Mount now and at every login, and rehearse a restore every week
    Enable {
        #[command(flatten)]
        options: MountOptions,
        /// Mount at boot instead, with a store under /var/lib that only root can change
        #[arg(long, conflicts_with = "store")]
        system: bool,
    },
    /// Unmount, and no longer mount by itself. History stays
    Disable {
        /// The workspace [default: the one that holds the current directory]
        dir: Option<PathBuf>,
    },
    /// List the workspaces that have a service
    List,
    /// Bring the units of the system services up to this release
    #[command(hide = true)]
    Refresh,
    /// List the backup jobs that leave this home out while it is covered
    #[command(hide = true)]
    BackupJobs { home: PathBuf },
}

pub fn service(cli: &Cli, args: ServiceArgs) -> Result<Completion> {
    match args.action {
        ServiceAction::Enable { options, system } => {
            cli.show(&api::enable_service(&cli.dir, options, system)?)
        }
        ServiceAction::Disable { dir } => {
            let dir = api::locate(&cli.dir, &dir.unwrap_or_default())?;
            cli.show(&api::disable_service(&dir)?)
        }
        ServiceAction::Refresh => cli.show(&api::refresh_services()?),
        ServiceAction::BackupJobs { home } => cli.show(&api::jobs_that_skip(&home)),
        ServiceAction::List => cli.show(&api::list_services()),
    }
}

/// Say whether the workspace is covered, and what its history holds
#[derive(Debug, clap::Args)]
pub struct StatusArgs {
    /// Only say whether a change made here would be recorded: exit 0 if so, and else 3
    #[arg(long)]
    check: bool,
}

pub fn status(cli: &Cli, args: &StatusArgs) -> Result<Completion> {
    if args.check {
        cli.show(&api::check_recording(&cli.dir))
    } else {
        cli.show(&api::status(&cli.workspace()?)?)
    }
}
