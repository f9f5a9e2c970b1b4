//! `diff`, `blame`, `show`, `export`, `bisect` and `checkpoint`.

use std::path::PathBuf;

use super::terminal::{paged, with_progress};
use super::{Cli, EarlierArg, print_json};
use crate::api::{
    self, BisectOptions, BlameOptions, Breadth, Compared, Completion, Detail, DiffOptions, Report,
    WhiteSpace,
};
use crate::error::Result;
use crate::render::progress;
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
    /// Leave out changes of white space, line breaks and blank lines included
    #[arg(long, short = 'w')]
    ignore_all_space: bool,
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
        white_space: if args.ignore_all_space {
            WhiteSpace::Ignored
        } else {
            WhiteSpace::Shown
        },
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

/// Show which prompt or step wrote each line of a file
#[derive(Debug, clap::Args)]
#[command(
    after_help = "Lines are followed through renames, moves between files, commits, stashes, rebases and formatters.\n\
    `-` marks a line that is older than history, and `?` one of which history cannot say."
)]
pub struct BlameArgs {
    file: PathBuf,
    /// Only these lines: 10,20 or 10,+5 or 10
    #[arg(short = 'L', value_name = "FROM,TO")]
    lines: Option<String>,
    /// The file as it was then: a time, an age, a checkpoint or an id (p7: just before it, p7+: just after it)
    #[arg(long, value_name = "WHEN")]
    at: Option<String>,
    #[command(flatten)]
    earlier: EarlierArg,
}

pub fn blame(cli: &Cli, args: BlameArgs) -> Result<Completion> {
    let workspace = cli.history(args.earlier, args.at.as_deref())?;
    let (path, lines, at) = (args.file, args.lines, args.at);
    let report = api::blame(&workspace, &BlameOptions { path, lines, at })?;
    if cli.json {
        return cli.show(&report);
    }
    paged(|out| {
        report.render(out);
        out.flush()
    })?;
    report.remark(&mut Out::stderr());
    Ok(report.completion())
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
        progress::end();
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
