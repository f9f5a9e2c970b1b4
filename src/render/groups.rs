//! Prompts, sessions, deleted files and the list of checkpoints.

use super::log::{
    PATHS_SHOWN, clock, elsewhere_lines, heading, indented, irreversible_lines, outline,
    outside_lines,
};
use super::{DIM, Out, Render, count, prompt_label, shortened, state_tag};
use crate::api::{
    AcceptReport, CheckpointReport, DeletedReport, ForgetReport, GroupReport, show_size,
};
use crate::sys::{escape, quoted};

impl Render for Vec<GroupReport> {
    fn render(&self, out: &mut Out<'_>) {
        for group in self {
            let session = Some(group.session).filter(|session| *session != group.id);
            let heading = heading(out, group.id, group.time, &group.actor, session);
            let words = group.text.as_ref().map_or_else(
                || shortened(&group.command, 80),
                |text| format!("\"{}\"", shortened(text, 80)),
            );
            let mut size = count(group.steps.len(), "step");
            if session.is_none() && !group.prompts.is_empty() {
                size = format!("{}, {size}", count(group.prompts.len(), "prompt"));
            }
            if !group.is_here {
                size += &format!(", in {}", super::short_path(&group.worktree.0));
            }
            size.extend(
                group
                    .retried_from
                    .map(|from| format!("; retried from {from}")),
            );
            let size = out.paint(DIM, format_args!("({size})"));
            let state = state_tag(out, group.state);
            out.line(format_args!("{heading}  {words} {size}{state}"));
            let lister = format!("`overlayctl diff {} --name-status`", group.id);
            let mut body = elsewhere_lines(out, &group.elsewhere);
            body.extend(outline(out, &group.net, PATHS_SHOWN, &lister));
            body.extend(outside_lines(out, PATHS_SHOWN, group.outside.iter()));
            body.extend(irreversible_lines(out, &group.irreversible));
            if group.refusals > 0 {
                body.push(format!(
                    "guards refused {}",
                    count(group.refusals, "change")
                ));
            }
            indented(out, body);
        }
        if self.is_empty() {
            out.line("No agent has changed anything here. Prompts need its hooks, which `overlayctl setup AGENT` installs.");
        }
    }
}

impl Render for AcceptReport {
    fn render(&self, out: &mut Out<'_>) {
        if self.accepted.is_empty() {
            return out.line("No prompt is new.");
        }
        let prompts = count(self.accepted.len(), "prompt");
        out.line(format_args!("Accepted {prompts}:"));
        out.list(self.accepted.iter().map(prompt_label));
    }
}

impl Render for DeletedReport {
    fn render(&self, out: &mut Out<'_>) {
        for file in &self.files {
            let heading = heading(out, file.step, file.time, &file.actor, file.session);
            out.line(format_args!("{heading}  {}", file.path));
        }
        match self.files.first() {
            Some(file) if out.is_terminal && file.is_outside => out.styled(
                DIM,
                format_args!(
                    "To bring it back: overlayctl revert {} --outside",
                    file.step
                ),
            ),
            Some(file) if out.is_terminal => out.styled(
                DIM,
                format_args!(
                    "To bring one back: overlayctl restore {}",
                    quoted(&file.typed.0)
                ),
            ),
            None if self.unmatched.is_empty() => out.line("History has no deleted file."),
            _ => {}
        }
    }

    fn remark(&self, err: &mut Out<'_>) {
        self.unmatched.iter().for_each(|it| {
            err.warn(format_args!(
                "no deleted file matches {}; {}",
                it.typed,
                it.hint()
            ))
        });
        if self.has_earlier {
            err.line("Add --earlier to search the history from before this mount.");
        }
    }
}

impl Render for Vec<CheckpointReport> {
    fn render(&self, out: &mut Out<'_>) {
        self.iter()
            .for_each(|it| out.line(format_args!("{}  {}", clock(it.time), escape(&it.name))));
        if self.is_empty() {
            out.line("There are no checkpoints. `overlayctl checkpoint NAME` sets one.");
        }
    }
}

impl Render for ForgetReport {
    fn render(&self, out: &mut Out<'_>) {
        out.line(format_args!(
            "Deleted the history of {}, which took {}. Its files are untouched.",
            self.workspace,
            show_size(self.store_bytes)
        ));
    }
}
