//! The commands that read history, and `checkpoint`.

use std::ffi::OsString;
use std::path::PathBuf;

use super::terminal::{paged, with_progress};
use super::{Cli, print_json};
use crate::api::{BisectOptions, Compared, Completion, Detail, DiffOptions, LogOptions};
use crate::error::{Context, Result};
use crate::render::{self, Out, Render, note_start};

/// List the steps, newest first
#[derive(Debug, clap::Args)]
pub struct LogArgs {
    /// Only steps that changed something at or below these, under any name that they have had
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Only the steps of this agent, or of `user`
    #[arg(long, value_name = "NAME")]
    actor: Option<String>,
    /// Only steps that ended after this
    #[arg(long, value_name = "WHEN")]
    since: Option<String>,
    /// Only steps that began before this
    #[arg(long, value_name = "WHEN")]
    until: Option<String>,
    /// At most this many steps, or with 0 all [default: 50, or all with --since]
    #[arg(short = 'n', long, value_name = "COUNT")]
    limit: Option<usize>,
    /// List every path, with nothing folded, and the processes of each step
    #[arg(short, long)]
    verbose: bool,
    /// Print the latest steps oldest first, then each new one as it happens
    #[arg(short, long, conflicts_with = "until")]
    follow: bool,
}

pub fn log(cli: &Cli, args: LogArgs) -> Result<Completion> {
    let LogArgs {
        paths,
        actor,
        since,
        until,
        limit,
        verbose,
        follow,
    } = args;
    let (workspace, options) = (
        cli.workspace()?,
        LogOptions {
            paths,
            actor,
            since,
            until,
            limit,
            is_brief: !cli.json && !verbose,
        },
    );
    if follow {
        let mut out = Out::stdout();
        // The list has no end, so JSON has a line for each step.
        workspace.follow(&options, |step| {
            if cli.json {
                out.line(serde_json::to_string(&step).context("cannot encode a step")?);
            } else {
                render::log::step(&mut out, &step, verbose);
            }
            out.flush()
        })?;
    } else if cli.json {
        print_json(&workspace.log(&options)?.steps()?)?;
    } else {
        let log = workspace.log(&options)?;
        paged(|out| {
            log.for_each(|item| {
                render::log::item(out, &item, verbose);
                out.check()
            })
        })?;
    }
    Ok(Completion::Done)
}

/// Show what changed between two instants, or in one step
#[derive(Debug, clap::Args)]
#[command(
    after_help = "One step by itself (s42) shows what that step did. Any other single WHEN is compared with now.\n\
    The output is a patch that `git apply` and `git apply -R` take in the workspace's root. What a patch cannot\n\
    carry, such as a binary file or the inside of .git, is summed up in lines that start with #."
)]
pub struct DiffArgs {
    /// A time, an age, a checkpoint, a step or `start`
    when: String,
    /// The other instant [default: now]
    #[arg(value_name = "WHEN")]
    to: Option<String>,
    /// Only changes at or below these
    #[arg(last = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Count the changed lines of each file
    #[arg(long, conflicts_with = "name_status")]
    stat: bool,
    /// List the paths, each after A, D, M or R
    #[arg(long)]
    name_status: bool,
}

pub fn diff(cli: &Cli, args: DiffArgs) -> Result<Completion> {
    let options = DiffOptions {
        from: args.when,
        to: args.to,
        paths: args.paths,
        includes_git: cli.json,
        ..DiffOptions::default()
    };
    let (diff, mut err) = (cli.workspace()?.diff(&options)?, Out::stderr());
    let detail = match () {
        () if args.name_status => Detail::Names,
        () if args.stat => Detail::Counts,
        () => Detail::Patches,
    };
    note_start(&mut err, diff.cut_short_at);
    for path in &diff.unknown {
        err.warn(format_args!(
            "{path} does not exist and has no history; check the spelling"
        ));
    }
    if cli.json {
        print_json(&diff.report(detail)?)?;
        return Ok(diff.completion());
    }
    if let (Compared::Instants { from, to }, true) = (&diff.compared, err.is_terminal) {
        err.line(format_args!(
            "From {from} to {}",
            to.map_or("now".into(), |to| to.to_string())
        ));
    }
    paged(|out| render::diff::diff(out, &diff, detail)).map(|()| diff.completion())
}

/// Print a file as it was at a time
#[derive(Debug, clap::Args)]
pub struct ShowArgs {
    /// A time, an age, a checkpoint, a step or `start`
    when: String,
    /// A file, or a symlink to print its target
    path: PathBuf,
}

pub fn show(cli: &Cli, args: ShowArgs) -> Result<Completion> {
    let version = cli.workspace()?.show(&args.when, &args.path)?;
    note_start(&mut Out::stderr(), version.cut_short_at);
    if cli.json {
        print_json(&version.report()?)
    } else {
        version.write_to(&mut std::io::stdout().lock())
    }
    .map(|()| Completion::Done)
}

/// Write the whole tree as it was at a time into a new directory
#[derive(Debug, clap::Args)]
pub struct ExportArgs {
    /// A time, an age, a checkpoint, a step or `start`
    when: String,
    /// A directory outside the workspace that does not exist, or is empty
    dir: PathBuf,
}

pub fn export(cli: &Cli, args: ExportArgs) -> Result<Completion> {
    cli.show(&with_progress(|progress| {
        cli.workspace()?.export(&args.when, &args.dir, progress)
    })?)
}

/// Find the step that broke a command. It runs on copies, so the workspace is left alone
#[derive(Debug, clap::Args)]
pub struct BisectArgs {
    /// An instant at which the command still passed
    #[arg(long, value_name = "WHEN")]
    since: String,
    /// An instant at which it fails
    #[arg(long, value_name = "WHEN", default_value = "now")]
    until: String,
    /// Make the copies here [default: in $TMPDIR, or else /var/tmp]
    #[arg(long, value_name = "DIR")]
    scratch: Option<PathBuf>,
    /// It exits 0 if the tree is good, 125 if it cannot tell, and otherwise if it is bad
    #[arg(last = true, required = true, value_name = "CMD")]
    command: Vec<OsString>,
}

pub fn bisect(
    cli: &Cli,
    BisectArgs {
        since,
        until,
        scratch,
        command,
    }: BisectArgs,
) -> Result<Completion> {
    cli.show(&cli.workspace()?.bisect(
        &BisectOptions {
            since,
            until,
            scratch,
            command,
        },
        |trial| trial.render(&mut Out::stderr()),
    )?)
}

/// Name this instant, to rewind to it later
#[derive(Debug, clap::Args)]
pub struct CheckpointArgs {
    /// A name that has been used before moves to this instant [default: a numbered one]
    name: Option<String>,
}

pub fn checkpoint(cli: &Cli, args: CheckpointArgs) -> Result<Completion> {
    cli.show(&cli.workspace()?.checkpoint(args.name)?)
}
