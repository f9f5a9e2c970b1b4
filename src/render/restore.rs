//! The plan and the result of a rewind, undo, redo or revert.

use std::collections::BTreeMap;

use anstyle::Style;

use super::{CYAN, DIM, GREEN, LISTED, Out, RED, Render, YELLOW, count, few, label};
use crate::api::{
    CheckReport, CommitReport, ConflictChoice, ConflictReport, PathAction, Purpose, RestoreReport,
    RestoreScope, RestoredPath,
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

pub fn tally(changes: &[RestoredPath]) -> String {
    use PathAction::*;
    let kinds = [
        (Create, "created"),
        (Modify, "modified"),
        (Move, "moved"),
        (Remove, "removed"),
        (Attributes, "with other attributes"),
    ];
    let counts = kinds.into_iter().map(|(action, label)| {
        (
            changes
                .iter()
                .filter(|change| change.action == action)
                .count() as u64,
            label,
        )
    });
    let parts: Vec<String> = counts
        .filter(|(number, _)| *number > 0)
        .map(|(number, label)| format!("{} {label}", indicatif::HumanCount(number)))
        .collect();
    if parts.is_empty() {
        "no path in the workspace changes".into()
    } else {
        parts.join(", ")
    }
}

/// With `fold`, all of a `.git` is one line.
fn lines(out: &Out<'_>, changes: &[RestoredPath], fold: bool) -> Vec<String> {
    let (mut in_git, mut lines) = (BTreeMap::<_, usize>::new(), Vec::new());
    for RestoredPath { path, action, from } in changes {
        if let Some(git) = path.git_dir().filter(|_| fold) {
            *in_git.entry(git).or_default() += 1;
            continue;
        }
        let ((word, style), from) = (
            word(*action),
            from.as_ref()
                .map_or(String::new(), |from| format!("{from} -> ")),
        );
        lines.push(format!(
            "{} {from}{path}",
            out.paint(style, format_args!("{word:10}"))
        ));
    }
    let folded = in_git.iter().map(|(git, number)| {
        format!(
            "{} {git}/ ({})",
            out.paint(DIM, format_args!("{:10}", "restore")),
            count(*number, "path")
        )
    });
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
    }
}

fn object(purpose: &Purpose) -> String {
    let repository = |name| format!("the repository {name} (--all covers the whole workspace)");
    match purpose {
        Purpose::Rewind {
            time,
            scope,
            extent,
        } => match (extent, &scope[..]) {
            (RestoreScope::Workspace(place), _) => format!("{place} to {time}"),
            (RestoreScope::Repository(now, None), _) => {
                format!("{} to {time}", repository(now.to_string()))
            }
            (RestoreScope::Repository(now, Some(then)), _) => {
                format!(
                    "{} to {time}",
                    repository(format!("{now}, then called {then}"))
                )
            }
            (RestoreScope::Paths, [only]) => format!("{only} to {time}"),
            (RestoreScope::Paths, _) => format!("{} to {time}", count(scope.len(), "path")),
        },
        Purpose::Undo {
            target,
            extent: RestoreScope::Repository(now, _),
            ..
        } => {
            format!("{} in {}", label(target), repository(now.to_string()))
        }
        Purpose::Undo { target, .. } => label(target),
        Purpose::Restore { scope } => {
            if let [only] = &scope[..] {
                only.to_string()
            } else {
                count(scope.len(), "path")
            }
        }
        Purpose::Revert { steps, named, .. } => match (&named[..], &steps[..]) {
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
    out.styled(
        RED,
        format_args!(
            "Nothing was changed, because of {}:",
            count(conflicts.len(), "conflict")
        ),
    );
    out.list(conflicts.iter().map(conflict_line));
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
    out.list_up_to(
        LISTED,
        commits
            .iter()
            .map(|commit| format!("{:.10} {}", escape(&commit.id), escape(&commit.subject))),
    );
}

/// What becomes of the commits that a revert's steps made.
pub fn kept_commits_note(report: &RestoreReport) -> &'static str {
    if report.changes.is_empty() {
        "What was committed stays in git's history, where later commits may build on it. `git revert` takes it back:"
    } else {
        "What was committed stays in git's history, where later commits may build on it. The files go back as uncommitted changes, for you to commit:"
    }
}

/// What only an undo or a revert has to say.
fn cautions_of_purpose(out: &mut Out<'_>, report: &RestoreReport) {
    match &report.purpose {
        Purpose::Rewind { .. } | Purpose::Restore { .. } => {}
        Purpose::Undo {
            passed_over,
            appended,
            also_taken_back,
            ..
        } => {
            for step in passed_over.iter().map(label) {
                let why =
                    "which only refreshed git's index, wrote caches or appended to ignored files";
                out.line(format_args!("Passed over {step}, {why}."));
            }
            if !appended.is_empty() {
                let files = few(appended.iter().map(ToString::to_string));
                out.line(format_args!(
                    "What was added to {files} stays; `overlayctl revert STEP` takes it back."
                ));
            }
            if !also_taken_back.is_empty() {
                let steps = few(also_taken_back.iter().map(label));
                out.styled(
                    YELLOW,
                    format_args!("This also takes back what was appended by {steps}."),
                );
            }
        }
        Purpose::Revert {
            conflicts,
            overlaps,
            leaves_markers,
            kept_commits,
            ..
        } => {
            if !kept_commits.is_empty() {
                out.styled(YELLOW, kept_commits_note(report));
                list_commits(out, kept_commits);
            }
            let settled = if *leaves_markers {
                "Left conflict markers in"
            } else {
                "Settled a conflict in"
            };
            conflicts.iter().for_each(|conflict| {
                out.line(format_args!("{settled} {}", conflict_line(conflict)))
            });
            if !overlaps.is_empty() {
                let steps = few(overlaps
                    .iter()
                    .map(|step| format!("{} by {}", label(step), escape(&step.actor))));
                out.styled(
                    YELLOW,
                    format_args!("Later steps changed the same files, and may depend on what is taken back: {steps}"),
                );
            }
        }
    }
}

fn cautions(out: &mut Out<'_>, report: &RestoreReport) {
    cautions_of_purpose(out, report);
    if !report.lost_commits.is_empty() {
        let commits = count(report.lost_commits.len(), "commit");
        out.styled(
            YELLOW,
            format_args!(
                "This takes {commits} out of the repository (--keep-git leaves .git alone):"
            ),
        );
        list_commits(out, &report.lost_commits);
    }
    if !report.other_worktrees.is_empty() {
        let branches = few(report.other_worktrees.iter().map(escape));
        out.line(format_args!(
            "Other worktrees and their branches stay as they are (--all covers them): {branches}"
        ));
    }
    for lock in &report.lock_files {
        out.styled(
            YELLOW,
            format_args!("{lock} comes back, because git was at work then. Git will not go on until you delete it."),
        );
    }
    if report.actors.len() > 1 && matches!(report.purpose, Purpose::Rewind { .. }) {
        let actors: Vec<String> = report
            .actors
            .iter()
            .map(|(actor, steps)| format!("{} ({})", escape(actor), count(*steps, "step")))
            .collect();
        out.styled(
            YELLOW,
            format_args!(
                "This takes back the work of several actors: {}.",
                actors.join(", ")
            ),
        );
        out.line("To take back only one's: overlayctl revert --actor NAME --since WHEN");
    }
    if report.sessions.len() > 1 && matches!(report.purpose, Purpose::Rewind { .. }) {
        let sessions = few(report.sessions.iter().map(ToString::to_string));
        out.styled(YELLOW, format_args!("This takes back the work of the sessions {sessions}. To take back only one: overlayctl revert {}", report.sessions[0]));
    }
}

/// All but the cautions, which are said only once.
fn consequences(out: &mut Out<'_>, report: &RestoreReport) {
    out.unrestored(&report.unrestored, &report.skipped);
    if !report.uncovered.is_empty() {
        out.styled(RED, "These are not taken back:");
        let paths = report.uncovered.iter();
        out.list(paths.map(|left| format!("{}: {}", left.path, left.reason)));
    }
    if !report.newer_work.is_empty() {
        out.styled(
            YELLOW,
            "These were changed after the plan was made, and were left as they are:",
        );
        out.list(report.newer_work.iter().map(ToString::to_string));
    }
    if !report.held_open.is_empty() {
        out.styled(YELLOW, "These programs have restored files open for writing or mapped. Restart them, or they may write their old state back:");
        let holders = report.held_open.iter();
        out.list(holders.map(|it| {
            format!(
                "pid {} {}: {}",
                it.pid,
                escape(&it.name),
                few(it.paths.iter().map(ToString::to_string))
            )
        }));
    }
    if !report.unlabelled.is_empty() {
        let paths = few(report.unlabelled.iter().map(ToString::to_string));
        out.line(format_args!(
            "The SELinux label of {paths} could not be set; `restorecon` gives the usual one."
        ));
    }
    if !report.elsewhere.is_empty() {
        out.line("What was done elsewhere stays; --outside takes it back:");
        out.list(super::log::elsewhere_lines(out, &report.elsewhere));
    }
    let outside = &report.outside;
    if !outside.changes.is_empty() {
        out.line(if outside.included {
            "Outside the mount:"
        } else {
            "These also differ from what hooks saved outside the mount; --outside puts them back:"
        });
        out.list(
            outside
                .changes
                .iter()
                .map(|change| format!("{:10} {}", word(change.action).0, change.path)),
        );
    }
    if !outside.irreversible.is_empty() {
        out.styled(
            if outside.included { RED } else { YELLOW },
            "No restore can take this back:",
        );
        out.list(outside.irreversible.iter().map(escape));
    }
    if !outside.unrestored.is_empty() && outside.included {
        out.styled(RED, "Cannot be restored outside the mount:");
        out.list(
            outside
                .unrestored
                .iter()
                .map(|left| format!("{}: {}", left.path, left.reason)),
        );
    }
}

/// What would be done. A dry run lists every path.
pub fn plan(out: &mut Out<'_>, report: &RestoreReport) {
    out.line(format_args!(
        "{} {}: {}",
        verbs(report)[0],
        object(&report.purpose),
        tally(&report.changes)
    ));
    out.list_up_to(
        if report.dry_run { usize::MAX } else { LISTED },
        lines(out, &report.changes, !report.dry_run),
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
    let reaches_outside = report.outside.included && !report.outside.changes.is_empty();
    if report.dry_run && (!report.changes.is_empty() || reaches_outside) {
        return plan(out, report);
    }
    let ([verb, done], object) = (verbs(report), object(&report.purpose));
    if report.rolled_back {
        out.line(format_args!("{verb} {object}: nothing stays changed."));
        return consequences(out, report);
    }
    match report.step.filter(|_| !report.changes.is_empty()) {
        Some(step) => out.line(format_args!(
            "{done} {object}: {}. This is step {step}.",
            tally(&report.changes)
        )),
        None => out.line(format_args!("{verb} {object}: {}.", tally(&[]))),
    }
    if !was_shown {
        cautions(out, report);
    }
    consequences(out, report);
    if report.step.is_some()
        && (!report.changes.is_empty() || reaches_outside)
        && matches!(
            report.purpose,
            Purpose::Rewind { .. } | Purpose::Restore { .. }
        )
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
            err.warn("the revert could not be completed, so it has been undone");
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
