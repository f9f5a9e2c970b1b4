//! Prompts, sessions, deleted files and the list of checkpoints.

use super::log::{clock, elsewhere_lines, outline};
use super::{BOLD, CYAN, DIM, Out, Render, YELLOW, count, shortened};
use crate::api::{CheckpointReport, DeletedReport, ForgetReport, GroupReport, show_size};
use crate::sys::{escape, quoted};

const PATHS_SHOWN: usize = 8;

impl Render for Vec<GroupReport> {
    fn render(&self, out: &mut Out<'_>) {
        for group in self {
            let is_session = group.id == group.session;
            let actor = if is_session {
                escape(&group.actor)
            } else {
                format!("{} {}", escape(&group.actor), group.session)
            };
            let words = group.text.as_ref().map_or_else(
                || shortened(&group.command, 80),
                |text| format!("\"{}\"", shortened(text, 80)),
            );
            let prompts = (is_session && !group.prompts.is_empty())
                .then(|| format!("{}, ", count(group.prompts.len(), "prompt")));
            let size = out.paint(
                DIM,
                format_args!(
                    "({}{})",
                    prompts.unwrap_or_default(),
                    count(group.steps.len(), "step")
                ),
            );
            out.line(format_args!(
                "{} {}  {}  {words} {size}",
                out.paint(YELLOW, format_args!("{:6}", group.id)),
                clock(group.time),
                out.paint(BOLD, actor)
            ));
            let lister = format!("`overlayctl diff {} --name-status`", group.id);
            let mut body = elsewhere_lines(out, &group.elsewhere);
            body.extend(outline(out, &group.net, PATHS_SHOWN, &lister));
            body.extend(
                group
                    .outside
                    .iter()
                    .take(PATHS_SHOWN)
                    .map(|path| format!("{} {path}", out.paint(CYAN, "saved outside the mount:"))),
            );
            body.extend(
                (group.refusals > 0)
                    .then(|| format!("guards refused {}", count(group.refusals, "change"))),
            );
            body.iter()
                .for_each(|line| out.line(format_args!("       {line}")));
        }
        if self.is_empty() {
            out.line("No agent has changed anything here. Prompts need its hooks, which `overlayctl setup AGENT` installs.");
        }
    }
}

impl Render for DeletedReport {
    fn render(&self, out: &mut Out<'_>) {
        for file in &self.files {
            let session = file.session.map_or(String::new(), |id| format!(" {id}"));
            let (step, actor) = (
                out.paint(YELLOW, format_args!("{:6}", file.step)),
                out.paint(BOLD, escape(&file.actor) + &session),
            );
            out.line(format_args!(
                "{step} {}  {actor}  {}",
                clock(file.time),
                file.path
            ));
        }
        match self.files.first() {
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
