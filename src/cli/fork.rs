//! `fork` and `merge`.

use std::path::PathBuf;

use super::terminal::{finish_despite_signals, with_progress};
use super::{Cli, own_command, restore};
use crate::api::{self, Completion, ForkOptions, MergeOptions};
use crate::error::Result;

/// Make an instant a new checkout, with its uncommitted and ignored files, to try again there
#[derive(Debug, clap::Args)]
#[command(
    override_usage = "overlayctl fork [--branch NAME] <WHEN> <DIR>\n       overlayctl fork --list\n       overlayctl fork --remove <DIR>",
    after_help = "In a repository it is a linked worktree on a new branch. `overlayctl diff DIR` shows what has been done there,\n\
                  and `overlayctl merge DIR` brings that back."
)]
pub struct ForkArgs {
    /// `now`, a time, an age, a checkpoint, or an id (p7: just before it, p7+: just after it)
    #[arg(required_unless_present = "other", conflicts_with = "other")]
    when: Option<String>,
    /// A directory that does not exist, or is empty
    #[arg(required_unless_present = "other")]
    dir: Option<PathBuf>,
    /// The new branch [default: named after DIR]
    #[arg(long, value_name = "NAME", conflicts_with = "other")]
    branch: Option<String>,
    /// List the forks, each with its base, its sessions and its change
    #[arg(long, group = "other")]
    list: bool,
    /// Remove this fork. Its branch stays, and `overlayctl undo` brings it back
    #[arg(long, value_name = "DIR", group = "other")]
    remove: Option<PathBuf>,
    /// Clear up after the fork that has started this, if it is killed
    #[arg(long, hide = true, group = "other")]
    watch: bool,
}

pub fn fork(cli: &Cli, args: ForkArgs) -> Result<Completion> {
    if args.watch {
        return api::finish_abandoned_fork(std::io::stdin()).map(|()| Completion::Done);
    } else if let Some(fork) = args.remove {
        finish_despite_signals();
        return cli.show(&with_progress(|progress| {
            api::remove_fork(&cli.dir, &fork, &own_command(), progress)
        })?);
    }
    let workspace = cli.workspace()?;
    let Some((when, dir)) = args.when.zip(args.dir) else {
        return cli.show(&api::list_forks(&workspace)?);
    };
    let branch = args.branch;
    let options = ForkOptions { when, dir, branch };
    cli.show(&with_progress(|progress| {
        api::fork(&workspace, &options, progress)
    })?)
}

/// Bring in what a fork has changed, committed or not, and keep what has been done here
#[derive(Debug, clap::Args)]
#[command(
    after_help = "All or nothing: on a conflict nothing changes, the conflicts are listed, and the exit code is 3.\n\
                  It changes files and makes no commit. `overlayctl undo` takes it back."
)]
pub struct MergeArgs {
    /// The fork
    dir: PathBuf,
    /// Where lines conflict, write both versions between markers
    #[arg(long, group = "side")]
    markers: bool,
    /// Where there is a conflict, keep what is here
    #[arg(long, group = "side")]
    ours: bool,
    /// Where there is a conflict, take the fork's
    #[arg(long, group = "side")]
    theirs: bool,
    #[command(flatten)]
    flags: restore::Flags,
}

pub fn merge(cli: &Cli, args: MergeArgs) -> Result<Completion> {
    let options = MergeOptions {
        fork: args.dir,
        on_conflict: restore::on_conflict(args.markers, args.ours, args.theirs),
        dry_run: args.flags.dry_run,
        command: own_command(),
    };
    let workspace = cli.workspace()?;
    finish_despite_signals();
    cli.show(&with_progress(|progress| {
        api::merge(&workspace, &options, progress)
    })?)
}
