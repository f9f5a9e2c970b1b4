//! The plan and the result of a rewind, undo, redo or revert.

use std::collections::BTreeSet;

use anstyle::Style;

use super::log::elsewhere_lines;
use super::{
    CYAN, DIM, GREEN, LISTED, Out, PLAIN, RED, Render, YELLOW, count, few, label, prompt_label,
};
use crate::api::{
    CheckReport, CommitReport, ConflictChoice, ConflictReport, KeptLog, MergeSummary, PathAction,
    PathName, Purpose, RestoreReport, RestoreScope, RestoredPath, StepRef, joined,
};
use crate::sys::escape;

fn word(action: PathAction) -> (&'static str, Style) {
    match action {
        PathAction::Create => ("create", GREEN),
        PathAction::Remove => ("remove", RED),
        PathAction::Modify => ("modify", YELLOW),
        PathAction::Move => ("move", CYAN),
        PathAction::Attributes => ("attributes", DIM),
    }
}

const NO_CHANGES: &str = "no path in the workspace changes";

pub fn tally(report: &RestoreReport) -> String {
    use PathAction::*;
    let kinds = [
        (Create, "created"),
        (Modify, "modified"),
        (Move, "moved"),
        (Remove, "removed"),
        (Attributes, "with other attributes"),
    ];
    if report.changes.is_empty() {
        return NO_CHANGES.into();
    }
    let parts = kinds.into_iter().filter_map(|(action, label)| {
        let number = report.count(action) as u64;
        (number > 0).then(|| format!("{} {label}", indicatif::HumanCount(number)))
    });
    match joined(parts, ", ") {
        parts if parts.is_empty() => "only git's own files".into(),
        parts => parts,
    }
}

/// All of a `.git` is one line.
fn lines(out: &Out<'_>, changes: &[RestoredPath]) -> Vec<String> {
    let (mut in_git, mut lines) = (BTreeSet::new(), Vec::new());
    let column = |style, word: &str| out.paint(style, format_args!("{word:10}"));
    for RestoredPath { path, action, from } in changes {
        if let Some(git) = path.git_dir() {
            in_git.insert(git);
            continue;
        }
        let (word, style) = word(*action);
        let from = from
            .as_ref()
            .map_or(String::new(), |it| format!("{it} -> "));
        lines.push(format!("{} {from}{path}", column(style, word)));
    }
    let folded = (in_git.iter()).map(|git| format!("{} {git}/", column(DIM, "restore")));
    folded.chain(lines).collect()
}

/// The verb, before and after.
pub fn verbs(report: &RestoreReport) -> [&'static str; 2] {
    match report.purpose {
        Purpose::Rewind { .. } => ["Rewind", "Rewound"],
        Purpose::Restore { .. } => ["Restore", "Restored"],
        Purpose::Undo { is_redo: false, .. } => ["Undo", "Undid"],
        Purpose::Undo { is_redo: true, .. } => ["Redo", "Redid"],
        Purpose::Revert { .. } => ["Revert", "Reverted"],
        Purpose::Merge(_) => ["Merge", "Merged"],
    }
}

/// The user need not be told of their own name.
fn with_actor(step: &StepRef) -> String {
    match &*step.actor {
        "user" => label(step),
        actor => format!("{} by {}", label(step), escape(actor)),
    }
}

fn object(report: &RestoreReport) -> String {
    let repository = |name| format!("the repository {name}");
    let paths = |scope: &[PathName]| match scope {
        [only] => only.to_string(),
        _ => count(scope.len(), "path"),
    };
    match &report.purpose {
        Purpose::Rewind {
            time,
            scope,
            extent,
        } => {
            let what = match extent {
                RestoreScope::Workspace(place) => place.to_string(),
                RestoreScope::Repository(now, None) => repository(now.to_string()),
                RestoreScope::Repository(now, Some(then)) => {
                    repository(format!("{now}, then called {then}"))
                }
                RestoreScope::Paths => paths(scope),
            };
            format!("{what} to {time}")
        }
        Purpose::Undo {
            target,
            extent: RestoreScope::Repository(now, _),
            ..
        } => {
            format!("{} in {}", with_actor(target), repository(now.to_string()))
        }
        Purpose::Undo { target, .. } => with_actor(target),
        Purpose::Restore { scope } => paths(scope),
        Purpose::Merge(merge) => super::short_path(&merge.fork.0),
        Purpose::Revert { steps, named, .. } => match (&named[..], &steps[..]) {
            ([name], _) if name.noun() == "prompt" && report.prompts.len() == 1 => {
                let prompt = prompt_label(&report.prompts[0]);
                format!("prompt {prompt} ({})", count(steps.len(), "step"))
            }
            ([name], _) if name.noun() != "step" => {
                format!("{} {name} ({})", name.noun(), count(steps.len(), "step"))
            }
            (_, [only]) => label(only),
            _ => count(steps.len(), "step"),
        },
    }
}

fn conflict_line(conflict: &ConflictReport) -> String {
    format!(
        "{}: {} (in taking back {})",
        conflict.path, conflict.reason, conflict.step
    )
}

fn blocked(out: &mut Out<'_>, conflicts: &[ConflictReport]) {
    super::conflict::list(out, conflicts, conflict_line, |out, conflict| {
        super::conflict::changed_since(out, conflict);
        super::conflict::both_sides(out, &conflict.lines, &format!("before {}", conflict.step));
    });
    let sides = "--ours keeps what is there now, and --theirs takes what was there before.";
    match conflicts.iter().map(|conflict| conflict.choice).min() {
        Some(ConflictChoice::SideOrMarkers) => out.line(format_args!(
            "--markers writes both versions of conflicting lines, {sides}"
        )),
        Some(ConflictChoice::Side) => out.line(sides),
        Some(ConflictChoice::Retry) => {
            out.line("Stop the program that writes there, and try again.")
        }
        _ => out.line("To take back only the other paths, name them after `--`."),
    }
}

fn list_commits(out: &mut Out<'_>, commits: &[CommitReport]) {
    let line = |it: &CommitReport| format!("{:.10} {}", escape(&it.id), escape(&it.subject));
    out.list_up_to(LISTED, commits.iter().map(line));
}

/// What becomes of the commits that a revert's steps made.
pub fn kept_commits_note(report: &RestoreReport) -> &'static str {
    let is_pushed = matches!(report.purpose, Purpose::Revert { pushed: true, .. });
    if is_pushed && report.changes.is_empty() {
        "What was pushed stays, here and on the remote. `git revert` takes it back:"
    } else if is_pushed {
        "What was pushed stays, here and on the remote. The files go back as uncommitted changes, for you to commit and push:"
    } else if report.changes.is_empty() {
        "What was committed stays in git's history, where later commits may build on it. `git revert` takes it back:"
    } else {
        "What was committed stays in git's history, where later commits may build on it. The files go back as uncommitted changes, for you to commit:"
    }
}

pub const KEPT_LOGS: &str =
    "Programs have gone on writing to these logs, so they stay as they are:";

pub fn kept_log_line(KeptLog { path, destroyed_by }: &KeptLog) -> String {
    let Some(step) = destroyed_by else {
        return path.to_string();
    };
    let typed = crate::sys::quoted(&path.0);
    format!("{path} (`overlayctl show {step} {typed}` prints what it held before)")
}

/// What only an undo or a revert has to say.
fn cautions_of_purpose(out: &mut Out<'_>, report: &RestoreReport) {
    match &report.purpose {
        Purpose::Rewind { .. } | Purpose::Restore { .. } => {
            let is_remotes = |it: &RestoredPath| {
                it.path.in_git_dir()
                    && it
                        .path
                        .0
                        .ancestors()
                        .any(|dir| dir.ends_with("refs/remotes"))
            };
            if report.changes.iter().any(is_remotes) {
                out.caution("Git's record of its remotes goes back too, and the remotes do not. `git fetch` brings it up to date.");
            }
        }
        Purpose::Merge(merge) => super::merge::cautions(out, merge),
        Purpose::Undo {
            passed_over,
            appended,
            also_taken_back,
            pushed_commits,
            ..
        } => {
            if !pushed_commits.is_empty() {
                out.caution("What was pushed stays on the remote, so the next pull brings it again. `overlayctl revert` takes it back as a change to commit:");
                list_commits(out, pushed_commits);
            }
            for step in passed_over.iter().map(label) {
                out.line(format_args!(
"Passed over {step}, which only fetched, pushed, refreshed git's index, wrote caches or appended to ignored files."
));
            }
            if !appended.is_empty() {
                let files = few(appended.iter());
                out.line(format_args!(
                    "What was added to {files} stays; `overlayctl revert STEP` takes it back."
                ));
            }
            if !also_taken_back.is_empty() {
                let steps = few(also_taken_back.iter().map(label));
                out.caution(format_args!(
                    "This also takes back what was appended by {steps}."
                ));
            }
        }
        Purpose::Revert {
            conflicts,
            overlaps,
            leaves_markers,
            kept_commits,
            worktrees,
            logs,
            ..
        } => {
            out.section(YELLOW, KEPT_LOGS, logs.iter().map(kept_log_line));
            if !worktrees.is_empty() {
                let places = few(worktrees.iter().map(|it| super::short_path(&it.0)));
                out.caution(format_args!(
                    "That work was done in {places} and merged here. Its commits stay, and only this checkout's files go back, as uncommitted changes for you to commit."
                ));
            }
            if !kept_commits.is_empty() {
                out.caution(kept_commits_note(report));
                list_commits(out, kept_commits);
            }
            let settled = if *leaves_markers {
                "Left conflict markers in"
            } else {
                "Settled a conflict in"
            };
            conflicts.iter().for_each(|conflict| {
                out.line(format_args!("{settled} {}", conflict_line(conflict)));
                super::conflict::changed_since(out, conflict);
                super::conflict::dropped(out, &conflict.lines);
            });
            if !overlaps.is_empty() {
                let steps = few(overlaps
                    .iter()
                    .map(|step| format!("{} by {}", label(step), escape(&step.actor))));
                out.caution(
                    format_args!("Later steps changed the same files, and may depend on what is taken back: {steps}"),
                );
            }
        }
    }
}

/// Unless the first line has named the one prompt.
fn prompts(out: &mut Out<'_>, report: &RestoreReport) {
    let is_named = match &report.purpose {
        Purpose::Undo { .. } => true,
        Purpose::Revert { steps, named, .. } => match &named[..] {
            [name] if name.noun() != "step" => name.noun() == "prompt",
            _ => steps.len() == 1,
        },
        _ => false,
    };
    if !report.changes.is_empty() && (!is_named || report.prompts.len() > 1) {
        let title = format!(
            "This takes back work of {}:",
            count(report.prompts.len(), "prompt")
        );
        out.section(PLAIN, &title, report.prompts.iter().map(prompt_label));
    }
}

fn cautions(out: &mut Out<'_>, report: &RestoreReport) {
    prompts(out, report);
    cautions_of_purpose(out, report);
    if !report.lost_commits.is_empty() {
        let commits = count(report.lost_commits.len(), "commit");
        out.caution(format_args!(
            "This takes {commits} out of the repository (--keep-git leaves .git alone):"
        ));
        list_commits(out, &report.lost_commits);
    }
    if !report.other_worktrees.is_empty() {
        let branches = few(report.other_worktrees.iter().map(escape));
        out.line(format_args!(
            "Other worktrees and their branches stay as they are (--all covers them): {branches}"
        ));
    }
    for lock in &report.lock_files {
        out.caution(
            format_args!("{lock} comes back, because git was at work then. Git will not go on until you delete it."),
        );
    }
    if report.actors.len() > 1 && matches!(report.purpose, Purpose::Rewind { .. }) {
        let one =
            |(actor, steps): (_, &usize)| format!("{} ({})", escape(actor), count(*steps, "step"));
        let actors = joined(report.actors.iter().map(one), ", ");
        out.caution(format_args!(
            "This takes back the work of several actors: {actors}."
        ));
        out.line("To take back only one's: overlayctl revert --actor NAME --since WHEN");
    }
    if report.sessions.len() > 1 && matches!(report.purpose, Purpose::Rewind { .. }) {
        let sessions = few(report.sessions.iter());
        out.caution(format_args!("This takes back the work of the sessions {sessions}. To take back only one: overlayctl revert {}", report.sessions[0]));
    }
}

/// All but the cautions, which are said only once.
fn consequences(out: &mut Out<'_>, report: &RestoreReport) {
    out.unrestored(&report.unrestored, &report.skipped);
    out.section(RED, "These are not taken back:", &report.uncovered);
    let title = "These were changed after the plan was made, and were left as they are:";
    out.section(YELLOW, title, &report.newer_work);
    let title = "These programs have restored files open for writing or mapped. Restart them, or they may write their old state back:";
    let holders = report.held_open.iter().map(|it| {
        let (name, paths) = (escape(&it.name), few(it.paths.iter()));
        format!("pid {} {name}: {paths}", it.pid)
    });
    out.section(YELLOW, title, holders);
    if !report.unlabelled.is_empty() {
        let paths = few(report.unlabelled.iter());
        out.line(format_args!(
            "The SELinux label of {paths} could not be set; `restorecon` gives the usual one."
        ));
    }
    let title = "What was done elsewhere stays; --outside takes it back:";
    out.section(PLAIN, title, elsewhere_lines(out, &report.elsewhere));
    let outside = &report.outside;
    let (title, style) = if outside.included {
        ("Outside the mount:", RED)
    } else {
        let title =
            "These also differ from what hooks saved outside the mount; --outside puts them back:";
        (title, YELLOW)
    };
    let line = |change: &RestoredPath| format!("{:10} {}", word(change.action).0, change.path);
    out.section(PLAIN, title, outside.changes.iter().map(line));
    let irreversible = outside.irreversible.iter().map(escape);
    out.section(style, "No restore can take this back:", irreversible);
    if outside.included {
        let title = "Cannot be restored outside the mount:";
        out.section(RED, title, &outside.unrestored);
    }
}

/// What would be done. A dry run lists every path but git's own.
pub fn plan(out: &mut Out<'_>, report: &RestoreReport) {
    let ([verb, _], object) = (verbs(report), object(report));
    out.line(format_args!("{verb} {object}: {}", tally(report)));
    out.list_up_to(
        if report.dry_run { usize::MAX } else { LISTED },
        lines(out, &report.changes),
    );
    cautions(out, report);
    consequences(out, report);
}

/// What was done. The cautions are left out if the plan has been shown.
pub fn result(out: &mut Out<'_>, report: &RestoreReport, was_shown: bool) {
    if let Purpose::Revert {
        conflicts,
        is_blocked: true,
        ..
    } = &report.purpose
    {
        return blocked(out, conflicts);
    }
    if let Purpose::Merge(
        merge @ MergeSummary {
            is_blocked: true, ..
        },
    ) = &report.purpose
    {
        return super::merge::blocked(out, merge);
    }
    let reaches_outside = report.outside.included && !report.outside.changes.is_empty();
    if report.dry_run && (!report.changes.is_empty() || reaches_outside) {
        return plan(out, report);
    }
    let ([verb, done], object) = (verbs(report), object(report));
    if report.rolled_back {
        out.line(format_args!("{verb} {object}: nothing stays changed."));
        return consequences(out, report);
    }
    match report.step.filter(|_| !report.changes.is_empty()) {
        Some(step) => out.line(format_args!(
            "{done} {object}: {}. This is step {step}.",
            tally(report)
        )),
        None => out.line(format_args!("{verb} {object}: {NO_CHANGES}.")),
    }
    if !was_shown {
        cautions(out, report);
    }
    consequences(out, report);
    if report.step.is_some()
        && (!report.changes.is_empty() || reaches_outside)
        && (report.purpose.goes_back_in_time() || matches!(report.purpose, Purpose::Merge(_)))
    {
        out.line("To take it back: overlayctl undo");
    }
}

impl Render for RestoreReport {
    fn render(&self, out: &mut Out<'_>) {
        result(out, self, false);
    }

    fn remark(&self, err: &mut Out<'_>) {
        if self.offers_unseen && self.has_unseen {
            err.line("hint: add --unseen to also restore, from the baseline, what changed without passing the mount");
        }
        if self.rolled_back {
            let what = verbs(self)[0].to_lowercase();
            err.warn(format_args!(
                "the {what} could not be completed, so it has been undone"
            ));
        }
    }
}

impl Render for CheckReport {
    fn render(&self, out: &mut Out<'_>) {
        self.failure.iter().for_each(|failure| {
            out.warn(format_args!(
                "the check failed ({failure}), so the revert has been undone"
            ))
        });
    }
}
