use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use serde_json::{Value, json};

use super::output::{self, Colour, Pager, count, json_rel, paint};
use super::{Context, Exit};
use crate::daemon::Session;
use crate::error::Result;
use crate::history::summary::{Filter, Summary};
use crate::history::{Difference, History, Ignores, PathChange};
use crate::store::{Seq, StepKind};
use crate::sys::{RelPath, Timestamp, escape};

const USUAL_STEPS: usize = 50;
const PATHS_SHOWN: usize = 8;
/// A listing for people does not work out more of one step's changes than this.
const CHANGES_COUNTED: usize = 2000;

/// List the steps, newest first
#[derive(Debug, clap::Args)]
pub struct Args {
    /// Only steps that changed something at or below these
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

pub fn run(context: &Context, args: Args) -> Result<Exit> {
    let session = context.session()?;
    let history = session.history()?;
    session.release();
    let since = args.since.as_deref().map(|when| history.resolve_since(when)).transpose()?;
    let until = args.until.as_deref().map(|when| history.resolve(when)).transpose()?;
    let filter = Filter {
        paths: context.paths_or_all(&session, &args.paths)?,
        actor: args.actor.clone(),
        since: since.map_or(Seq(0), |at| at.seq),
        until: until.map_or(Seq::END, |at| at.seq),
        most_changes: if context.json || args.verbose { usize::MAX } else { CHANGES_COUNTED },
    };
    let usual = if args.since.is_some() {
        0
    } else if args.follow {
        10
    } else {
        USUAL_STEPS
    };
    let limit = Some(args.limit.unwrap_or(usual)).filter(|&limit| limit > 0).unwrap_or(usize::MAX);
    if args.follow {
        return follow(context, &session, history, filter, limit, args.verbose);
    }
    let summaries = history.summaries(&filter);
    if context.json {
        output::json(&summaries.take(limit).map(|summary| Ok(to_json(&summary?))).collect::<Result<Value>>()?);
        return Ok(Exit::Done);
    }
    let (mut pager, ignores) = (Pager::start(), Ignores::new(&history, History::NOW));
    let mut checkpoints = history.index.checkpoints(filter.since.max(history.base.start.seq))?;
    checkpoints.retain(|(_, at)| at.seq <= filter.until && filter.actor.is_none() && args.paths.is_empty());
    let mut checkpoints_after = |pager: &mut Pager, seq: Seq| {
        let later = checkpoints.split_off(checkpoints.partition_point(|(_, at)| at.seq <= seq));
        later.iter().rev().try_for_each(|(name, at)| {
            pager.line(paint(Colour::Cyan, format_args!("{:6} {}  checkpoint {}", "--", clock(at.time), escape(name))))
        })
    };
    let (mut shown, mut oldest) = (0, Seq::END);
    for summary in summaries.take(limit) {
        let summary = summary?;
        checkpoints_after(&mut pager, summary.span.last)?;
        lines(&summary, &ignores, args.verbose).iter().try_for_each(|line| pager.line(line))?;
        (shown, oldest) = (shown + 1, summary.span.last);
    }
    // Working out the next step only to see that it exists could cost more than all that was shown.
    if shown == limit && history.index.step_ending_before(oldest)?.is_some_and(|older| older.last > filter.since) {
        pager.line(paint(Colour::Dim, "… older steps follow; -n 0 lists them all"))?;
    } else {
        checkpoints_after(&mut pager, Seq(0))?;
        if shown == 0 {
            pager.line(format_args!("No such steps since history began, at {}.", history.base.start.time))?;
        }
    }
    pager.finish().map(|()| Exit::Done)
}

/// With `--json`, prints a line for each step, since the list has no end.
fn follow(
    context: &Context,
    session: &Session,
    mut history: History,
    mut filter: Filter,
    mut limit: usize,
    verbose: bool,
) -> Result<Exit> {
    /// A step is printed once it has been quiet this long, and again if it then goes on.
    const QUIET: Duration = Duration::from_millis(700);
    loop {
        let (settled, ignores) = (Timestamp::now().minus(QUIET), Ignores::new(&history, History::NOW));
        let mut latest = history.summaries(&filter).take(limit).collect::<Result<Vec<_>>>()?;
        while let Some(summary) = latest.pop().filter(|summary| summary.ended <= settled || !latest.is_empty()) {
            println!(
                "{}",
                if context.json {
                    to_json(&summary).to_string()
                } else {
                    lines(&summary, &ignores, verbose).join("\n")
                }
            );
            filter.since = summary.span.last;
        }
        drop(ignores);
        // An open snapshot would keep the index's log from being folded in.
        drop(history);
        std::thread::sleep(QUIET / 2);
        (history, limit) = (session.history()?, usize::MAX);
        session.release();
    }
}

pub fn clock(time: Timestamp) -> String {
    time.zoned().strftime("%Y-%m-%d %H:%M:%S").to_string()
}

/// The letter of `git diff --name-status`.
pub fn letter(change: &PathChange) -> (char, Colour) {
    match change.difference {
        Difference::Added => ('A', Colour::Green),
        Difference::Deleted => ('D', Colour::Red),
        Difference::Modified | Difference::Attributes => ('M', Colour::Yellow),
        Difference::Renamed { .. } => ('R', Colour::Cyan),
        Difference::Unknown(_) => ('?', Colour::Dim),
    }
}

pub fn change_name(change: &PathChange) -> String {
    let slash = if change.is_dir() && !change.path.is_root() { "/" } else { "" };
    let remark = match &change.difference {
        Difference::Attributes => " (attributes)".into(),
        Difference::Renamed { modified: true } => " (modified)".into(),
        Difference::Unknown(doubt) => format!(" ({doubt})"),
        _ => String::new(),
    };
    change.paths().map(|path| format!("{path}{slash}")).collect::<Vec<_>>().join(" -> ") + &remark
}

pub fn change_json(change: &PathChange) -> Value {
    let kind = match change.difference {
        Difference::Added => "added",
        Difference::Deleted => "deleted",
        Difference::Modified => "modified",
        Difference::Attributes => "attributes",
        Difference::Renamed { .. } => "renamed",
        Difference::Unknown(_) => "unknown",
    };
    json!({ "path": json_rel(&change.path), "change": kind, "from": change.paths().next().filter(|old| **old != change.path).map(json_rel) })
}

pub fn to_json(summary: &Summary) -> Value {
    let (step, changes) = (&summary.span.step, summary.leaves());
    let (kind, of) = match step.kind {
        StepKind::Command => ("command", None),
        StepKind::Rewind => ("rewind", None),
        StepKind::Revert => ("revert", None),
        StepKind::Undo { of, .. } => ("undo", Some(of)),
        StepKind::Redo { of, .. } => ("redo", Some(of)),
    };
    json!({
        "id": step.id.to_string(),
        "time": summary.began.exact(),
        "end": summary.ended.exact(),
        "actor": step.actor,
        "command": step.command,
        "kind": kind,
        "target": of.map(|of| of.to_string()),
        "prompt": step.prompt,
        "paths": changes.iter().flat_map(|change| change.paths()).collect::<std::collections::BTreeSet<_>>().into_iter().map(json_rel).collect::<Value>(),
        "changes": changes.iter().map(|change| change_json(change)).collect::<Value>(),
        "processes": summary.processes.iter().map(|(pid, command)| json!({ "pid": pid, "command": command })).collect::<Value>(),
        "refusals": summary.refusals.iter().map(|refusal| json!({ "path": json_rel(&refusal.path), "action": refusal.action, "rule": refusal.rule, "pid": refusal.process.0, "process": refusal.process.1 })).collect::<Value>(),
        "outside": summary.outside.iter().map(|path| format!("/{}", json_rel(path))).collect::<Value>(),
        "irreversible": summary.irreversible,
    })
}

/// A step's changes for a person: what is inside `.git` or ignored is one line for each such tree.
pub fn folded(changes: &[&PathChange], ignores: &Ignores<'_>, verbose: bool) -> Vec<String> {
    let (mut lines, mut noise) = (Vec::new(), BTreeMap::<RelPath, Vec<&PathChange>>::new());
    let line = |change: &PathChange| format!("{} {}", paint(letter(change).1, letter(change).0), change_name(change));
    for change in changes {
        let is_noise =
            |path: &RelPath| path.name() == ".git" || ignores.covers(path, *path != change.path || change.is_dir());
        match change.path.ancestors().filter(|path| !verbose && is_noise(path)).last() {
            Some(top) => noise.entry(top).or_default().push(change),
            None => lines.push(line(change)),
        }
    }
    for (top, changes) in noise {
        let deleted = changes.iter().filter(|change| change.difference == Difference::Deleted).count();
        let deleted = if deleted > 0 { format!(", {deleted} deleted") } else { String::new() };
        lines.push(if let [only] = changes[..] {
            line(only)
        } else {
            paint(Colour::Dim, format_args!("· {top}/ ({}{deleted})", count(changes.len(), "path")))
        });
    }
    lines
}

pub fn lines(summary: &Summary, ignores: &Ignores<'_>, verbose: bool) -> Vec<String> {
    let step = &summary.span.step;
    let target = if let StepKind::Undo { of, .. } | StepKind::Redo { of, .. } = step.kind {
        format!(" ({of})")
    } else {
        String::new()
    };
    let command = escape(&step.command);
    let command = command
        .char_indices()
        .nth(if verbose { usize::MAX } else { 110 })
        .map_or(command.clone(), |(at, _)| format!("{}…", &command[..at]));
    let head = format!(
        "{} {}  {}  {command}{target}",
        paint(Colour::Yellow, format_args!("{:6}", step.id)),
        clock(summary.began),
        paint(Colour::Bold, escape(&step.actor))
    );
    let most = if verbose { usize::MAX } else { PATHS_SHOWN };
    let cut = |mut lines: Vec<String>| {
        let more = lines.len().saturating_sub(most);
        lines.truncate(most);
        lines.extend((more > 0).then(|| paint(Colour::Dim, format_args!("… and {more} more; --verbose lists them"))));
        lines
    };
    let mut body: Vec<String> =
        step.prompt.iter().filter(|_| verbose).map(|prompt| format!("prompt: {}", escape(prompt))).collect();
    body.extend(
        summary
            .processes
            .iter()
            .filter(|_| verbose)
            .map(|(pid, command)| paint(Colour::Dim, format_args!("pid {pid}: {}", escape(command)))),
    );
    body.extend(cut(folded(&summary.leaves(), ignores, verbose)));
    body.extend(summary.is_partial.then(|| paint(Colour::Dim, "… and more that were not counted")));
    body.extend(cut(summary
        .outside
        .iter()
        .map(|path| format!("{} /{path}", paint(Colour::Cyan, "saved outside the mount:")))
        .collect()));
    let refusal = |refusal: &crate::history::summary::Refusal| {
        let what = if refusal.path.is_root() && refusal.action.contains(' ') {
            escape(&refusal.action)
        } else {
            format!("{} {}", escape(&refusal.action), refusal.path)
        };
        format!(
            "{} {what} [{}] by pid {}: {:.60}",
            paint(Colour::Red, "refused:"),
            escape(&refusal.rule),
            refusal.process.0,
            escape(&refusal.process.1)
        )
    };
    body.extend(cut(summary.refusals.iter().map(refusal).collect()));
    body.extend(
        summary.irreversible.iter().map(|what| format!("{} {}", paint(Colour::Red, "cannot be undone:"), escape(what))),
    );
    std::iter::once(head).chain(body.into_iter().map(|line| format!("       {line}"))).collect()
}
