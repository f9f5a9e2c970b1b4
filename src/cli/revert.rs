//! `revert`, with its questions about hunks, and `review`.

use std::collections::BTreeSet;
use std::path::PathBuf;

use super::restore::{Flags, confirm_and_commit, on_conflict};
use super::terminal::ask;
use super::{Cli, CliError, own_command};
use crate::api::{
    self, Breadth, Candidate, Completion, LogOptions, Pick, Report, RevertOptions, StepChoice,
    StepRef, WorkName,
};
use crate::error::Result;
use crate::render::log::{change_name, letter};
use crate::render::{BOLD, Out, Render, YELLOW, label, patch};

/// Take back some steps, prompts or sessions, and keep the work that was done since
#[derive(Debug, clap::Args)]
#[command(
    after_help = "All or nothing: on a conflict nothing changes, the conflicts are listed, and the exit code is 3."
)]
pub struct RevertArgs {
    /// Steps (s42), prompts (p7), ranges (p6.., p6..p9) or sessions (a3), as `overlayctl log` lists them
    #[arg(
        value_name = "ID",
        required_unless_present = "actor",
        conflicts_with = "actor"
    )]
    steps: Vec<WorkName>,
    /// Every step of this agent, or of `user`
    #[arg(long, value_name = "NAME", requires = "since")]
    actor: Option<String>,
    /// With --actor: the steps that began after this
    #[arg(long, value_name = "WHEN", requires = "actor")]
    since: Option<String>,
    /// Only what the steps did at or below these. Globs and ':!PATH' work
    #[arg(last = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Ask about each hunk
    #[arg(long, short)]
    patch: bool,
    /// Where lines conflict, write both versions between markers
    #[arg(long, group = "side")]
    markers: bool,
    /// Where there is a conflict, keep what is there now
    #[arg(long, group = "side")]
    ours: bool,
    /// Where there is a conflict, take what was there before the step
    #[arg(long, group = "side")]
    theirs: bool,
    /// Leave .git alone, so that commits and the index stay
    #[arg(long)]
    keep_git: bool,
    /// Run this shell command afterwards, and undo the revert if it fails
    #[arg(long, value_name = "CMD")]
    check: Option<String>,
    /// Also put back what those steps changed outside the mount, or the repository
    #[arg(long)]
    outside: bool,
    /// With `scope = "repository"`: cover the whole workspace
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    flags: Flags,
}

pub fn run(cli: &Cli, args: RevertArgs) -> Result<Completion> {
    if args.patch && cli.json {
        return Err(CliError::PatchWithJson.into());
    }
    let steps = match args.actor.zip(args.since) {
        Some((actor, since)) => StepChoice::Actor { actor, since },
        None => StepChoice::Named(args.steps),
    };
    let (workspace, mut options) = (cli.workspace()?, RevertOptions::new(steps, own_command()));
    options.on_conflict = on_conflict(args.markers, args.ours, args.theirs);
    (options.paths, options.keep_git) = (args.paths, args.keep_git);
    (options.breadth.all, options.breadth.outside) = (args.all, args.outside);
    if args.patch {
        options.picks = Some(pick(api::revert_candidates(&workspace, &options)?)?);
    }
    let prepared = api::prepare_revert(&workspace, &options)?;
    let report = confirm_and_commit(cli, &workspace, prepared, args.flags)?;
    if let Some((step, script)) = report.step.filter(|_| !report.rolled_back).zip(args.check) {
        crate::render::progress::end();
        let check = api::check_revert(&workspace, step, &script)?;
        check.render(&mut Out::stderr());
        if check.failure.is_some() {
            return Ok(check.completion());
        }
    }
    Ok(report.completion())
}

/// The files and hunks that the user says yes to.
fn pick(steps: Vec<(StepRef, Vec<Candidate>)>) -> Result<Vec<Pick>> {
    let (mut picks, mut has_quit) = (Vec::new(), false);
    for (step, candidates) in steps {
        if has_quit {
            break;
        }
        Out::stdout().styled(YELLOW, label(&step));
        for candidate in candidates {
            if has_quit {
                return Ok(picks);
            }
            let parts = if candidate.is_edit {
                candidate.patch.hunks().count()
            } else {
                0
            };
            let chosen = pick_parts(&candidate, parts, &mut has_quit)?;
            if !chosen.is_empty() {
                let hunks = candidate.patch.hunks().enumerate();
                let hunks = hunks.filter(|(at, _)| chosen.contains(at));
                picks.push(Pick {
                    step: step.id,
                    path: candidate.change.path,
                    hunks: (parts > 0).then(|| hunks.map(|(_, hunk)| hunk.id()).collect()),
                });
            }
        }
    }
    Ok(picks)
}

/// With no `hunks`, the whole change is the one part.
fn pick_parts(
    Candidate { change, patch, .. }: &Candidate,
    hunks: usize,
    has_quit: &mut bool,
) -> Result<BTreeSet<usize>> {
    let (mut out, mut chosen, parts) = (Out::stdout(), BTreeSet::new(), hunks.max(1));
    out.styled(
        BOLD,
        format_args!("{} {}", letter(change).0, change_name(change)),
    );
    for number in 0..parts {
        match patch.hunks().nth(number).filter(|_| hunks > 0) {
            Some(hunk) => patch::hunk(&mut out, hunk),
            None => patch::readable_patch(&mut out, patch),
        }
        let question = format!(
            "Take this back ({}/{parts})? [y]es, [n]o, [a]ll of this file, [d]one with it, [q]uit:",
            number + 1
        );
        loop {
            match ask(&question)?.as_deref() {
                Some("y" | "yes") => break chosen.extend([number]),
                Some("n" | "no") => break,
                Some("a") => return Ok(chosen.into_iter().chain(number..parts).collect()),
                Some("d") => return Ok(chosen),
                Some("q") | None => {
                    *has_quit = true;
                    return Ok(chosen);
                }
                Some(_) => {}
            }
        }
    }
    Ok(chosen)
}

/// Browse what is new, accept prompts, and reject any of them, a step, a file or a hunk
#[derive(Debug, clap::Args)]
pub struct ReviewArgs {
    /// Only this prompt, range or session, new or not
    #[arg(value_name = "ID")]
    work: Option<WorkName>,
    /// Mark these prompts, ranges or sessions as seen, or with none all, and open nothing
    #[arg(long, value_name = "ID", num_args = 0..)]
    accept: Option<Vec<WorkName>>,
    #[command(flatten)]
    breadth: Breadth,
    /// Only the steps of this agent, or of `user`
    #[arg(long, value_name = "NAME")]
    actor: Option<String>,
    /// Only steps that ended after this
    #[arg(long, value_name = "WHEN")]
    since: Option<String>,
}

pub fn review(cli: &Cli, args: ReviewArgs) -> Result<Completion> {
    let options = LogOptions {
        work: args.work,
        breadth: args.breadth,
        actor: args.actor,
        since: args.since,
        ..LogOptions::default()
    };
    if let Some(mut names) = args.accept {
        names.extend(args.work);
        return cli.show(&api::accept_in_project(
            &cli.workspace()?,
            &names,
            &options,
        )?);
    }
    if !cli.can_ask() {
        return Err(CliError::NoTerminal.into());
    }
    crate::tui::review(&cli.workspace()?.of_work(args.work)?, options).map(|()| Completion::Done)
}
