//! `log`, in all its forms.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use super::terminal::paged;
use super::{BreadthArgs, Cli, EarlierArg, print_json};
use crate::api::{self, Completion, Grouping, LogOptions, Report, WorkName};
use crate::error::{Context, Result};
use crate::render::log::LogPrinter;
use crate::render::{Out, Render, count};

/// List the steps, prompts, sessions or deleted files, newest first
#[derive(Debug, clap::Args)]
#[command(group = clap::ArgGroup::new("form").args(["prompts", "sessions", "deleted", "follow", "patch"]))]
pub struct LogArgs {
    /// Only what changed at or below these, under any name that they have had. Globs and ':!PATH' work
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// List the prompts, each with its net change
    #[arg(long)]
    prompts: bool,
    /// List the agents' sessions, each with its net change
    #[arg(long)]
    sessions: bool,
    /// List the files that are gone
    #[arg(long)]
    deleted: bool,
    /// Show each step's patch
    #[arg(short, long)]
    patch: bool,
    /// Only changes that alter how often TEXT occurs in a file
    #[arg(short = 'S', value_name = "TEXT", allow_hyphen_values = true, conflicts_with_all = ["deleted", "follow"])]
    search: Option<OsString>,
    /// Let -p, -S and --deleted look into trees that tools can make again, such as node_modules
    #[arg(long)]
    regenerable: bool,
    /// Only the steps of this prompt or session
    #[arg(long, value_name = "ID")]
    of: Option<WorkName>,
    /// Only the steps of this agent, or of `user`
    #[arg(long, value_name = "NAME")]
    actor: Option<String>,
    /// Only steps that ended after this
    #[arg(long, value_name = "WHEN")]
    since: Option<String>,
    /// Only steps that began before this
    #[arg(long, value_name = "WHEN")]
    until: Option<String>,
    /// At most this many, or with 0 all [default: 50, or all with --since, --of, -S or --deleted]
    #[arg(short = 'n', long, value_name = "COUNT")]
    limit: Option<usize>,
    /// List every path, with nothing folded, and the processes of each step
    #[arg(short, long)]
    verbose: bool,
    /// Print the latest steps oldest first, then each new one as it happens
    #[arg(short, long, conflicts_with_all = ["until", "earlier"])]
    follow: bool,
    #[command(flatten)]
    breadth: BreadthArgs,
    #[command(flatten)]
    earlier: EarlierArg,
}

fn show_paged(cli: &Cli, report: &(impl Report + Render)) -> Result<Completion> {
    if cli.json {
        return cli.show(report);
    }
    paged(|out| {
        report.render(out);
        Ok(())
    })?;
    report.remark(&mut Out::stderr());
    Ok(report.completion())
}

pub fn run(cli: &Cli, args: LogArgs) -> Result<Completion> {
    let (workspace, verbose) = (cli.history(args.earlier.earlier, None)?, args.verbose);
    let options = LogOptions {
        patience: None,
        paths: args.paths,
        actor: args.actor,
        work: args.of,
        search: args.search.map(OsString::into_vec),
        with_patches: args.patch,
        includes_regenerable: args.regenerable,
        hides_refreshes: false,
        breadth: args.breadth.into(),
        since: args.since,
        until: args.until,
        limit: args.limit,
        is_brief: !cli.json && !verbose,
    };
    let mut timeline = LogPrinter::new(verbose, args.follow || options.search.is_some());
    if args.deleted {
        return show_paged(cli, &api::deleted(&workspace, &options)?);
    }
    if args.follow {
        let mut out = Out::stdout();
        // The list has no end, so JSON has a line for each step.
        api::follow(&workspace, &options, |step| {
            if cli.json {
                out.line(serde_json::to_string(&step).context("cannot encode a step")?);
            } else {
                timeline.push(&mut out, crate::api::LogItem::Step(step.into()));
            }
            out.flush()
        })?;
    }
    let (log, mut err) = (api::log(&workspace, &options)?, Out::stderr());
    err.unmatched(&log.unmatched);
    if args.prompts || args.sessions {
        show_paged(
            cli,
            &log.groups(if args.prompts {
                Grouping::Prompts
            } else {
                Grouping::Sessions
            })?,
        )?;
    } else if cli.json {
        print_json(&log.steps()?)?;
    } else {
        paged(|out| {
            log.for_each(|item| {
                timeline.push(out, item);
                if options.search.is_some() {
                    out.flush()
                } else {
                    out.check()
                }
            })?;
            timeline.flush(out);
            Ok(())
        })?;
    }
    if let [first, ..] = &log.unread()[..] {
        err.warn(format_args!(
            "{} could not be read, such as one of {}: {}",
            count(log.unread().len(), "version"),
            first.path,
            first.reason
        ));
    }
    Ok(log.completion())
}
