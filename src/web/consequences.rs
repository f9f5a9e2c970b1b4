//! What somebody should know of a restore besides its paths.

use maud::{Markup, html};

use super::address::Address;
use super::page;
use crate::api::{CommitReport, Purpose, RestoreReport, Unrestored};
use crate::render::{self, count};

const LISTED: usize = 300;
const NAMED: usize = 5;

fn reasons<'a>(all: impl Iterator<Item = &'a Unrestored>) -> Markup {
    html! { @for left in all.take(LISTED) { span { (page::path(&left.path)) ": " (left.reason) } } }
}

fn subjects(commits: &[CommitReport]) -> Markup {
    html! { @for commit in commits.iter().take(LISTED) { " " q { (commit.subject) } } }
}

/// What it leaves undone. That holds before it and after.
pub fn leftovers(report: &RestoreReport) -> Markup {
    let outside = Some(&report.outside).filter(|it| it.included);
    let uncovered = Vec::from_iter(
        report
            .uncovered
            .iter()
            .chain(outside.iter().flat_map(|it| &it.unrestored)),
    );
    let logs = report.purpose.logs();
    html! {
        @if !report.unrestored.is_empty() {
            div.banner.bad.stacked { strong { "History cannot restore " (count(report.unrestored.len(), "path")) } (reasons(report.unrestored.iter())) }
        }
        @if !uncovered.is_empty() || !report.outside.irreversible.is_empty() {
            div.banner.bad.stacked {
                strong { "Not taken back" }
                (reasons(uncovered.into_iter()))
                @for what in report.outside.irreversible.iter().take(LISTED) { span { (what) } }
            }
        }
        @if !logs.is_empty() {
            div.banner.warn.stacked {
                strong { (render::restore::KEPT_LOGS) }
                @for log in logs.iter().take(LISTED) { span { (page::prose(&render::restore::kept_log_line(log))) } }
            }
        }
        @for holder in &report.held_open { p.banner.warn { (holder.name) " (pid " (holder.pid) ") has a file of these open, and may write its old state back." } }
        @if !report.newer_work.is_empty() { p.banner { span { "Newer work that was left alone: " @for path in report.newer_work.iter().take(LISTED) { (page::path(path)) " " } } } }
    }
}

/// What only a revert or a merge has to say.
fn of_purpose(report: &RestoreReport) -> Markup {
    html! {
        @match &report.purpose {
            Purpose::Revert { overlaps, kept_commits, worktrees, .. } => {
                @if !worktrees.is_empty() { p.banner { span { "That work was done in " (page::short(&worktrees[0].0)) " and merged here. Only this checkout's files go back." } } }
                @if !kept_commits.is_empty() { p.banner { span { (page::prose(render::restore::kept_commits_note(report))) (subjects(kept_commits)) } } }
                @if !overlaps.is_empty() {
                    div.banner.stacked {
                        span { (count(overlaps.len(), "later step")) " changed the same files. That work stays, unless you choose otherwise in a conflict." }
                        @for step in overlaps.iter().take(NAMED) { span.dim { (page::actor(&step.actor, None)) (render::label(step)) } }
                    }
                }
            }
            Purpose::Merge(merge) => {
                @if !merge.commits.is_empty() { p.banner { span { "This changes files and makes no commit. " code { "git merge" } " would keep the fork's commits instead:" (subjects(&merge.commits)) } } }
                @if !merge.skip_rules.is_empty() { p.banner.warn { "What a skip rule covers in the fork is not merged: " (merge.skip_rules.join(", ")) } }
            }
            _ => {
                @if report.actors.len() > 1 || report.sessions.len() > 1 {
                    p.banner.warn { span { "This takes back the work of several: " @for (actor, steps) in &report.actors { (page::actor(actor, None)) (count(*steps, "step")) " " } } }
                }
            }
        }
    }
}

/// For the preview at `here`, each with the choice that it leaves.
pub fn cautions(report: &RestoreReport, here: &Address) -> Markup {
    let offer = |flag, label| html! { a.button data-choice href=(here.clone().with(flag, "1")) { (label) } };
    let outside = report
        .outside
        .changes
        .iter()
        .filter(|_| !report.outside.included);
    let staying = Vec::from_iter(
        report
            .elsewhere
            .iter()
            .map(|it| &it.path)
            .chain(outside.map(|it| &it.path)),
    );
    html! {
        (leftovers(report))
        @if report.offers_unseen && report.has_unseen { div.banner { "Some of those changed without passing the mount." (offer("unseen", "Restore them from the baseline")) } }
        @if !report.lost_commits.is_empty() { div.banner.warn { span { "Commits that go:" (subjects(&report.lost_commits)) } (offer("keep_git", "Keep them")) } }
        @if !staying.is_empty() {
            div.banner.warn {
                span { "This leaves what was changed outside: " @for path in staying.iter().take(NAMED) { span.path { (page::short(&path.0)) } " " } }
                (offer("outside", "Take that back too"))
            }
        }
        (of_purpose(report))
    }
}
