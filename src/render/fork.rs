//! Forks: a new one, the list, and a removal.

use super::log::amount;
use super::{BOLD, Out, PLAIN, RED, Render, YELLOW, count, few, note_start, only_if, short_path};
use crate::api::{ForkReport, ListedFork, RemovedFork, ReturningFork, joined, show_size};
use crate::sys::{escape, quoted};

fn on_branch(branch: Option<&String>) -> String {
    branch.map_or(String::new(), |it| {
        format!(", on the branch {}", escape(it))
    })
}

impl Render for ForkReport {
    fn render(&self, out: &mut Out<'_>) {
        let (files, size) = (count(self.files, "file"), show_size(self.bytes));
        out.line(format_args!(
            "Forked {} as of {} into {}{}: {files}, {size}.",
            short_path(&self.origin.0),
            self.time,
            short_path(&self.directory.0),
            on_branch(self.branch.as_ref())
        ));
        if self.has_own_repository {
            out.line("It has a copy of the repository, since no worktree could be added to that.");
        }
        let title = "History has expired or skips these, so they are as they are now:";
        out.section(YELLOW, title, &self.from_present);
        let title =
            "These lead to a repository outside, which the fork would share, so they are left out:";
        out.section(YELLOW, title, &self.detached);
        if !self.relocated.is_empty() {
            let paths = few(self.relocated.iter());
            out.line(format_args!(
                "These named the old directory, and now name the new one: {paths}"
            ));
        }
        out.unrestored(&self.unrestored, &[]);
        if let Some(conversation) = &self.conversation.made {
            super::retry::resumable(out, conversation, "", false);
        }
        let dir = quoted(&self.directory.0);
        out.line(format_args!(
            "To bring its work back: overlayctl merge {dir}"
        ));
    }

    fn remark(&self, err: &mut Out<'_>) {
        note_start(err, self.is_cut_short.then_some(self.time));
        if let Some(why) = &self.conversation.no_conversation {
            err.warn(format_args!(
                "the fork has the files, but not the conversation: {why}"
            ));
        }
    }
}

impl Render for Vec<ListedFork> {
    fn render(&self, out: &mut Out<'_>) {
        if self.is_empty() {
            out.line("No forks. `overlayctl fork WHEN DIR` makes one.");
        }
        for fork in self {
            let name = out.paint(BOLD, short_path(&fork.directory.0));
            let (branch, uncovered) = (
                on_branch(fork.branch.as_ref()),
                only_if(!fork.covered, " (not mounted)"),
            );
            out.line(format_args!("{name}{branch}{uncovered}"));
            let when = only_if(
                fork.when != "now",
                format_args!(" ({})", escape(&fork.when)),
            );
            let merged = fork
                .merged
                .map_or(String::new(), |it| format!(", merged up to {it}"));
            let origin = short_path(&fork.origin.0);
            out.line(format_args!(
                "  base      {origin} as of {}{when}{merged}",
                fork.time
            ));
            let sessions =
                joined(&fork.sessions, ", ") + &only_if(fork.sessions.is_empty(), "none");
            out.line(format_args!("  sessions  {sessions}"));
            let change = match fork.counts {
                None => "unknown: history no longer reaches back to its base".into(),
                Some(counts) if counts.total() == 0 => "none".into(),
                Some(counts) => amount(counts),
            };
            out.line(format_args!("  change    {change}"));
        }
    }
}

impl Render for RemovedFork {
    fn render(&self, out: &mut Out<'_>) {
        let branch = self
            .branch
            .iter()
            .map(|it| format!(" Its branch {} stays.", escape(it)));
        let (dir, branch) = (short_path(&self.removed.0), joined(branch, ""));
        match self.left.is_empty() {
            true => out.styled(PLAIN, format_args!("Removed the fork {dir}.{branch}")),
            false => out.section(
                RED,
                &format!("The fork {dir} is not all gone. These stay:"),
                &self.left,
            ),
        }
        let origin = short_path(&self.origin.0);
        out.line(format_args!(
            "To bring it back, in {origin}: overlayctl undo"
        ));
    }
}

impl Render for ReturningFork {
    fn render(&self, out: &mut Out<'_>) {
        let verb = if self.dry_run { "Undo" } else { "Undid" };
        out.line(format_args!(
            "{verb} the removal of the fork {}.",
            short_path(&self.fork.0)
        ));
    }
}
