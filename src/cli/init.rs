//! `init`.

use std::path::PathBuf;

use super::terminal::confirm;
use super::{Cli, CliError, confirm_or_cancel};
use crate::api::{self, Completion, InitOptions, InitStep};
use crate::error::Result;
use crate::render::Out;

/// Set everything up: the service, the hooks of your agents, and the shell hook
#[derive(Debug, clap::Args)]
#[command(
    after_help = "It shows its plan and asks, and is safe to run again, as after an upgrade or a new agent."
)]
pub struct InitArgs {
    /// The project to cover [default: the repository that holds the current directory]
    dir: Option<PathBuf>,
    /// Cover your whole home, which is the best choice on a dev box. It uses sudo
    #[arg(long, conflicts_with = "dir")]
    home: bool,
    /// With --home: do not protect keys and cloud credentials from agents
    #[arg(long, requires = "home")]
    no_protect: bool,
    /// With --home: go on although a backup job would leave the covered home out
    #[arg(long, requires = "home")]
    ignore_backup_jobs: bool,
    /// Take it all out again, or with DIR or --home, that cover. History stays
    #[arg(long)]
    remove: bool,
    #[command(flatten)]
    flags: super::restore::Flags,
}

pub fn run(cli: &Cli, args: InitArgs) -> Result<Completion> {
    let (dir, home, remove, flags) = (args.dir, args.home, args.remove, args.flags);
    let mut plan = api::plan_init(&cli.dir, &InitOptions { dir, home, remove })?;
    let asks = !flags.yes && !flags.dry_run && cli.can_ask();
    if args.no_protect
        || (home
            && !remove
            && asks
            && !confirm("Keep agents from changing or deleting your keys and cloud credentials?")?)
    {
        plan.steps
            .retain(|step| !matches!(step, InitStep::ProtectKeys { .. }));
    }
    if flags.dry_run || plan.steps.is_empty() {
        return cli.show(&plan);
    }
    if !cli.json {
        plan.render_plan(&mut Out::stdout());
    }
    if asks {
        confirm_or_cancel("Go ahead?", "changed")?;
    } else if !flags.yes {
        return Err(CliError::NobodyToAsk.into());
    }
    if !args.ignore_backup_jobs
        && let Err(err) = plan.check_backup_jobs()
    {
        if !asks || plan.backup_jobs.is_empty() {
            return Err(err);
        }
        Out::stderr().warn(&err);
        if !confirm("Cover the home all the same?")? {
            return Err(err);
        }
    }
    cli.show(&plan.apply()?)
}
