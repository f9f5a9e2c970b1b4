//! `diff`, `show`, `export`, `bisect` and `checkpoint`.

use std::path::PathBuf;

use super::terminal::{paged, with_progress};
use super::{Cli, EarlierArg, print_json};
use crate::api::{self, BisectOptions, Breadth, Compared, Completion, Detail, DiffOptions};
use crate::error::Result;
use crate::render::{self, Out, Render, note_start};

/// Show what changed between two instants, or in one step, prompt or session
#[derive(Debug, clap::Args)]
#[command(
    after_help = "An id by itself (s42, p7, a3) shows what that step, prompt or session did. Any other single WHEN is compared with now.\n\
    The output is a patch that `git apply` and `git apply -R` take in the workspace's root. What a patch cannot\n\
    carry, such as a binary file or the inside of .git, is summed up in lines that start with #."
)]
pub struct DiffArgs {
    /// A time, an age, a checkpoint, an id (s42: just before it, s42+: just after it), `start`, or a fork's directory
    when: String,
    /// The other instant [default: now]
    #[arg(value_name = "WHEN")]
    to: Option<String>,
    /// Only changes at or below these. Globs and ':!PATH' work
    #[arg(last = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Count the changed lines of each file
    #[arg(long, conflicts_with = "name_status")]
    stat: bool,
    /// List the paths, each after A, D, M or R
    #[arg(long)]
    name_status: bool,
    #[command(flatten)]
    breadth: Breadth,
    #[command(flatten)]
    earlier: EarlierArg,
}

pub fn diff(cli: &Cli, args: DiffArgs) -> Result<Completion> {
    let options = DiffOptions {
        from: args.when,
        to: args.to,
        paths: args.paths,
        includes_git: cli.json,
        folds_regenerable: !cli.json && Out::stdout().is_terminal,
        breadth: args.breadth,
        ..DiffOptions::default()
    };
    let workspace = cli.history(args.earlier, Some(&options.from));
    let diff = workspace.and_then(|workspace| api::diff(&workspace, &options));
    let (diff, mut err) = (
        diff.or_else(|err| api::diff_of_fork(&cli.dir, &options, err))?,
        Out::stderr(),
    );
    let detail = match () {
        () if args.name_status => Detail::Names,
        () if args.stat => Detail::Counts,
        () => Detail::Patches,
    };
    note_start(&mut err, diff.cut_short_at);
    err.unmatched(&diff.unmatched);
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
    /// A time, an age, a checkpoint, an id (s42: just before it, s42+: just after it) or `start`
    when: String,
    /// A file, or a symlink to print its target
    path: PathBuf,
    #[command(flatten)]
    earlier: EarlierArg,
}

pub fn show(cli: &Cli, args: ShowArgs) -> Result<Completion> {
    let workspace = cli.history(args.earlier, Some(&args.when))?;
    let version = api::show(&workspace, &args.when, &args.path)?;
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
    /// A time, an age, a checkpoint, an id (s42: just before it, s42+: just after it) or `start`
    when: String,
    /// A directory outside the workspace that does not exist, or is empty
    dir: PathBuf,
    /// With `scope = "repository"`: write the whole workspace
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    earlier: EarlierArg,
}

pub fn export(cli: &Cli, args: ExportArgs) -> Result<Completion> {
    let workspace = cli.history(args.earlier, Some(&args.when))?;
    cli.show(&with_progress(|progress| {
        api::export(&workspace, &args.when, &args.dir, args.all, progress)
    })?)
}

pub fn bisect(cli: &Cli, options: &BisectOptions) -> Result<Completion> {
    let tell = |trial: &api::Trial| trial.render(&mut Out::stderr());
    cli.show(&api::bisect(&cli.workspace()?, options, tell)?)
}

/// Name this instant, to rewind to it later
#[derive(Debug, clap::Args)]
pub struct CheckpointArgs {
    /// A name that has been used before moves to this instant [default: a numbered one]
    name: Option<String>,
    /// List the checkpoints instead, newest first
    #[arg(long, conflicts_with = "name")]
    list: bool,
}

pub fn checkpoint(cli: &Cli, args: CheckpointArgs) -> Result<Completion> {
    if args.list {
        cli.show(&api::checkpoints(&cli.workspace()?)?)
    } else {
        cli.show(&api::checkpoint(&cli.workspace()?, args.name)?)
    }
}
