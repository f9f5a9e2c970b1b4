//! Steps and their changes.

use std::collections::BTreeMap;

use anstyle::Style;

use super::{BOLD, CYAN, DIM, GREEN, Out, RED, Render, YELLOW, count, label, shortened};
use crate::api::{
    BisectReport, ChangeKind, ChangeReport, CheckpointReport, LogItem, RefusalReport, StepReport,
    Time, Trial,
};
use crate::sys::{escape, quoted};

const PATHS_SHOWN: usize = 8;

pub fn clock(time: Time) -> String {
    time.format("%Y-%m-%d %H:%M:%S")
}

/// The letter of `git diff --name-status`.
pub fn letter(change: &ChangeReport) -> (char, Style) {
    match change.change {
        ChangeKind::Added => ('A', GREEN),
        ChangeKind::Deleted => ('D', RED),
        ChangeKind::Modified | ChangeKind::Attributes => ('M', YELLOW),
        ChangeKind::Renamed => ('R', CYAN),
        ChangeKind::Unknown => ('?', DIM),
    }
}

pub fn change_name(change: &ChangeReport) -> String {
    let slash = if change.is_dir && !change.path.is_root() {
        "/"
    } else {
        ""
    };
    let detail = change
        .detail
        .as_ref()
        .map_or(String::new(), |detail| format!(" ({detail})"));
    change
        .paths()
        .map(|path| format!("{path}{slash}"))
        .collect::<Vec<_>>()
        .join(" -> ")
        + &detail
}

/// A line for each change. What is inside `.git` or ignored is one line for each such tree.
pub fn folded(out: &Out<'_>, changes: &[ChangeReport]) -> Vec<String> {
    let (mut lines, mut noise) = (Vec::new(), BTreeMap::<_, Vec<&ChangeReport>>::new());
    let line = |change: &ChangeReport| {
        format!(
            "{} {}",
            out.paint(letter(change).1, letter(change).0),
            change_name(change)
        )
    };
    for change in changes {
        match &change.folds_into {
            Some(top) => noise.entry(top).or_default().push(change),
            None => lines.push(line(change)),
        }
    }
    for (top, changes) in noise {
        let deleted = changes
            .iter()
            .filter(|change| change.change == ChangeKind::Deleted)
            .count();
        let deleted = if deleted > 0 {
            format!(", {deleted} deleted")
        } else {
            String::new()
        };
        lines.push(if let [only] = changes[..] {
            line(only)
        } else {
            out.paint(
                DIM,
                format_args!("· {top}/ ({}{deleted})", count(changes.len(), "path")),
            )
        });
    }
    lines
}

fn refusal_line(out: &Out<'_>, refusal: &RefusalReport) -> String {
    // A refused request of `overlayctl` has no path.
    let is_request = refusal.path.is_root() && refusal.action.contains(' ');
    let what = if is_request {
        escape(&refusal.action)
    } else {
        format!("{} {}", escape(&refusal.action), refusal.path)
    };
    format!(
        "{} {what} [{}] by pid {}: {:.60}",
        out.paint(RED, "refused:"),
        escape(&refusal.rule),
        refusal.pid,
        escape(&refusal.process)
    )
}

pub fn step(out: &mut Out<'_>, step: &StepReport, verbose: bool) {
    let target = step.target.map_or(String::new(), |of| format!(" ({of})"));
    let command = shortened(&step.command, if verbose { usize::MAX } else { 110 });
    let (id, actor) = (
        out.paint(YELLOW, format_args!("{:6}", step.id)),
        out.paint(BOLD, escape(&step.actor)),
    );
    out.line(format_args!(
        "{id} {}  {actor}  {command}{target}",
        clock(step.time)
    ));

    let most = if verbose { usize::MAX } else { PATHS_SHOWN };
    let cut = |mut lines: Vec<String>| {
        let more = lines.len().saturating_sub(most);
        lines.truncate(most);
        lines.extend(
            (more > 0)
                .then(|| out.paint(DIM, format_args!("… and {more} more; --verbose lists them"))),
        );
        lines
    };
    let mut body = Vec::new();
    if verbose {
        body.extend(
            step.prompt
                .iter()
                .map(|prompt| format!("prompt: {}", escape(prompt))),
        );
        body.extend(
            step.processes
                .iter()
                .map(|it| out.paint(DIM, format_args!("pid {}: {}", it.pid, escape(&it.command)))),
        );
    }
    body.extend(cut(folded(out, &step.changes)));
    body.extend(
        step.is_partial
            .then(|| out.paint(DIM, "… and more that were not counted")),
    );
    body.extend(cut(step
        .outside
        .iter()
        .map(|path| format!("{} {path}", out.paint(CYAN, "saved outside the mount:")))
        .collect()));
    body.extend(cut(step
        .refusals
        .iter()
        .map(|refusal| refusal_line(out, refusal))
        .collect()));
    body.extend(
        step.irreversible
            .iter()
            .map(|what| format!("{} {}", out.paint(RED, "cannot be undone:"), escape(what))),
    );
    body.iter()
        .for_each(|line| out.line(format_args!("       {line}")));
}

pub fn item(out: &mut Out<'_>, item: &LogItem, verbose: bool) {
    match item {
        LogItem::Step(report) => step(out, report, verbose),
        LogItem::Checkpoint(it) => out.styled(
            CYAN,
            format_args!(
                "{:6} {}  checkpoint {}",
                "--",
                clock(it.time),
                escape(&it.name)
            ),
        ),
        LogItem::More => out.styled(DIM, "… older steps follow; -n 0 lists them all"),
        LogItem::Nothing(start) => out.line(format_args!(
            "No such steps since history began, at {start}."
        )),
    }
}

impl Render for CheckpointReport {
    fn render(&self, out: &mut Out<'_>) {
        out.line(format_args!(
            "Checkpoint {0} is {1}. To come back: overlayctl rewind {0}",
            quoted(&self.name),
            self.time
        ));
    }

    fn remark(&self, err: &mut Out<'_>) {
        self.was.inspect(|was| {
            err.warn(format_args!(
                "the checkpoint {} has moved here from {}",
                quoted(&self.name),
                was.exact()
            ))
        });
    }
}

impl Render for Trial {
    fn render(&self, out: &mut Out<'_>) {
        if let Some(first) = self.lacks.first() {
            out.warn(format_args!(
                "the copy lacks {}, such as {}: {}",
                count(self.lacks.len(), "path"),
                first.path,
                first.reason
            ));
        }
        let name = self.after.as_ref().map_or_else(
            || format!("at {}", self.time),
            |step| format!("after {}", label(step)),
        );
        out.line(format_args!(
            "bisect: {name}: {}",
            self.passes.map_or("cannot tell", |passes| if passes {
                "passes"
            } else {
                "fails"
            })
        ));
    }
}

impl Render for BisectReport {
    fn render(&self, out: &mut Out<'_>) {
        out.line(if self.step.is_some() {
            "This step broke it:"
        } else {
            "One of these steps broke it; the command could not tell which:"
        });
        self.suspects
            .iter()
            .for_each(|suspect| step(out, suspect, false));
        if let Some(id) = self.step {
            out.line(format_args!(
                "To see it: overlayctl diff {id}\nTo take it back: overlayctl revert {id}"
            ));
        }
        if !self.copies_whole {
            out.styled(
                RED,
                "Some copies lacked paths that history cannot give, so this may be wrong.",
            );
        }
    }
}
