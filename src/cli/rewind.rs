use std::path::PathBuf;

use serde_json::json;

use super::output::{self, json_rel};
use super::restore::{Flags, Restore, own_command};
use super::{Context, Exit};
use crate::daemon::{Config, Job, Session};
use crate::error::{Error, Result};
use crate::history::History;
use crate::policy::Action;
use crate::rewind::{Goal, Times};
use crate::store::{Instant, StepKind};
use crate::sys::{RelPath, escape};

/// Put the tree, or some paths, back as they were
#[derive(Debug, clap::Args)]
#[command(
    after_help = "WHEN is a time (14:03, 2:03pm, \"2026-12-25 14:03\", \"yesterday 17:00\", RFC 3339, the output of date, \
    @SECONDS), an age (10m, \"2 hours ago\"), a checkpoint, a step (s42: just before it) or start.\n\n\
    A rewind saves what it replaces, so `overlayctl undo` takes it back."
)]
pub struct Args {
    /// The instant to go back to
    when: String,
    /// Only these [default: the repository that holds the current directory, or else the whole workspace]
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    #[command(flatten)]
    flags: Flags,
    /// Cover the whole workspace, even from inside one of its repositories
    #[arg(long, conflicts_with = "paths")]
    all: bool,
    /// Leave .git alone, so that commits and the index stay
    #[arg(long)]
    keep_git: bool,
    /// Give every restored path its old mtime. A build may then keep stale outputs
    #[arg(long)]
    preserve_times: bool,
    /// Also put back the paths that hooks have saved outside the mount since then
    #[arg(long, conflicts_with = "paths")]
    outside: bool,
}

/// Resolves WHEN. Paths under a `keep` rule reach further back than the rest.
pub fn resolve_for(session: &Session, history: &History, when: &str, paths: &[RelPath]) -> Result<Instant> {
    let rules = Config::last_used(&session.workspace.layout).settings()?.path_rules()?;
    let all_kept = !paths.is_empty() && paths.iter().all(|path| rules.find(Action::Keep, path, true).is_some());
    history.resolve_from(when, if all_kept { history.base.keep_start } else { history.base.start })
}

/// What a scope is called in a sentence.
pub fn scope_name(session: &Session, scope: &RelPath) -> String {
    if scope.is_root() {
        escape(session.workspace.place())
    } else {
        format!("the repository {scope} (--all covers the whole workspace)")
    }
}

pub fn run(context: &Context, args: Args) -> Result<Exit> {
    let session = context.session()?;
    let paths = context.paths(&session, &args.paths)?;
    let _turn = session.rewind_turn()?;
    session.flush_mappings();
    let history = session.history()?;
    let at = resolve_for(&session, &history, &args.when, &paths)?;
    let never_there = |path: &&RelPath| [at, History::NOW].iter().all(|&at| matches!(history.node(path, at), Ok(None)));
    if let Some(path) = paths.iter().find(never_there) {
        return Err(Error::refused(
            format!("{path} did not exist at {}, and does not now", at.time),
            format!("check the spelling; `overlayctl log {}` shows its history", output::quoted(path.as_path())),
        ));
    }

    let is_whole = paths.is_empty() || paths.iter().any(RelPath::is_root);
    let scope =
        if paths.is_empty() && !args.all { context.repository(&session, &history, &[at]) } else { RelPath::root() };
    let (what, paths) = match &paths[..] {
        _ if is_whole => (scope_name(&session, &scope), vec![scope]),
        [only] => (only.to_string(), paths),
        _ => (output::count(paths.len(), "path"), paths),
    };
    let times = if args.preserve_times {
        Times::Preserve
    } else if is_whole {
        Times::Complete
    } else {
        Times::Fresh
    };
    let goal = Goal { keep_git: args.keep_git, times, ..Goal::rewind(&paths, at) };
    let job = Job { goal, command: own_command(), kind: StepKind::Rewind, reverts: Vec::new() };
    let fields = json!({ "time": at.time.exact(), "scope": paths.iter().map(json_rel).collect::<Vec<_>>() });
    let object = format!("{what} to {}", at.time);
    let outside =
        if is_whole { super::outside::since(&history, at, args.outside)? } else { super::outside::Outside::default() };
    let restore = Restore {
        outside,
        context,
        session: &session,
        job,
        flags: args.flags,
        verb: ["Rewind", "Rewound"],
        object,
        fields,
        remarks: Vec::new(),
    };
    let (exit, step) = restore.run(history)?;
    if step.is_some() && !context.json {
        println!("To take it back: overlayctl undo");
    }
    Ok(exit)
}
