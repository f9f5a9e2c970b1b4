//! `log`, in all its forms.

use super::terminal::paged;
use super::{Cli, EarlierArg, print_json};
use crate::api::{self, Breadth, Completion, Grouping, LogOptions, Report};
use crate::error::{Context, Result};
use crate::render::log::LogPrinter;
use crate::render::{Out, Render, count};

/// List the steps, prompts, sessions or deleted files, newest first
#[derive(Debug, clap::Args)]
#[command(group = clap::ArgGroup::new("form").args(["prompts", "sessions", "deleted", "follow", "patch"]))]
pub struct LogArgs {
    /// List the prompts, each with its net change
    #[arg(long)]
    prompts: bool,
    /// List the agents' sessions, each with its net change
    #[arg(long)]
    sessions: bool,
    /// List the files that are gone
    #[arg(long)]
    deleted: bool,
    #[command(flatten)]
    options: LogOptions,
    /// List every path, with nothing folded, and the processes of each step
    #[arg(short, long)]
    verbose: bool,
    /// Print the latest steps oldest first, then each new one as it happens
    #[arg(short, long, conflicts_with_all = ["until", "earlier"])]
    follow: bool,
    #[command(flatten)]
    breadth: Breadth,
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
    let (workspace, verbose) = (cli.history(args.earlier, None)?, args.verbose);
    let workspace = workspace.of_work(args.options.work.filter(|_| !args.breadth.all))?;
    let options = LogOptions {
        breadth: args.breadth,
        is_brief: !cli.json && !verbose,
        ..args.options
    };
    let mut timeline = LogPrinter::new(verbose, args.follow || options.search.is_some());
    if args.deleted {
        return show_paged(cli, &api::deleted(&workspace, &options)?);
    }
    if args.follow {
        crate::render::progress::end();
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
        let grouping = match args.prompts {
            true => Grouping::Prompts,
            false => Grouping::Sessions,
        };
        show_paged(cli, &log.project_groups(&workspace, grouping)?)?;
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
    if let unread @ [first, ..] = &log.unread()[..] {
        let versions = count(unread.len(), "version");
        err.warn(format_args!(
            "{versions} could not be read, such as one of {first}"
        ));
    }
    Ok(log.completion())
}
