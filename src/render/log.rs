//! Steps and their changes.

use std::fmt::Display;

use anstyle::Style;
use indicatif::HumanCount;

use super::{
    BOLD, CYAN, DIM, GREEN, Out, RED, Render, YELLOW, count, label, only_if, prompt_label,
    short_path, shortened, state_tag,
};
use crate::api::{
    BisectReport, ChangeKind, ChangeReport, CheckpointReport, Counts, ElsewhereReport, LogItem,
    NetChanges, OutlineItem, PathName, ProcessReport, PromptRef, RefusalReport, StepReport, Time,
    Trial, WorkName, joined,
};
use crate::sys::{escape, quoted};

pub const PATHS_SHOWN: usize = 8;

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
    let slash = only_if(change.is_dir && !change.path.is_root(), "/");
    let names = joined(change.paths().map(|path| format!("{path}{slash}")), " -> ");
    match &change.detail {
        Some(detail) => format!("{names} ({detail})"),
        None => names,
    }
}

/// How many paths, and how many of those are gone.
pub fn amount(counts: Counts) -> String {
    let paths = count(counts.total(), "path");
    match counts.deleted as u64 {
        0 => paths,
        deleted => format!("{paths}, {} deleted", HumanCount(deleted)),
    }
}

/// The first `most` lines of an outline. If those do not tell how much has changed, one more does,
/// and names `lister`, which lists it all.
pub fn outline(out: &Out<'_>, net: &NetChanges, most: usize, lister: &str) -> Vec<String> {
    let line = |OutlineItem { change, folded }: &OutlineItem| {
        let ((letter, style), name) = (letter(change), change_name(change));
        let is_git = change.path.in_git_dir() && change.change != ChangeKind::Deleted;
        let name = folded.filter(|_| !is_git).map_or(name.clone(), |inside| {
            format!("{name} ({})", amount(inside))
        });
        if folded.is_some() && change.change != ChangeKind::Deleted {
            out.paint(DIM, format_args!("· {name}"))
        } else {
            format!("{} {name}", out.paint(style, letter))
        }
    };
    let mut lines: Vec<String> = net.outline.iter().take(most).map(line).collect();
    let all = amount(net.own_counts);
    if net.outline.len() > most {
        lines.push(out.paint(DIM, format_args!("… {all} in all; {lister} lists them")));
    } else if net.is_large_deletion && lines.len() > 1 {
        lines.push(out.paint(DIM, format_args!("{all} in all")));
    }
    lines
}

/// A line for each of the first few places beyond the repository.
pub fn elsewhere_lines(out: &Out<'_>, places: &[ElsewhereReport]) -> Vec<String> {
    let line = |place: &ElsewhereReport| {
        let path = short_path(&place.path.0);
        let (files, deleted) = (place.files.total(), place.files.deleted);
        let (verb, style) = match deleted {
            0 => ("changed", YELLOW),
            _ if deleted == files => ("deleted", RED),
            _ => ("changed", RED),
        };
        let mut text = format!("also {verb} {path}");
        if files > 1 {
            text += &format!(", {}", count(files, "file"));
        }
        if (1..files).contains(&deleted) {
            text += &format!(", {} deleted", HumanCount(deleted as u64));
        }
        out.paint(style.bold(), text)
    };
    let mut lines = Vec::from_iter(places.iter().take(PATHS_SHOWN).map(line));
    if let more @ 1.. = places.len() - lines.len() {
        lines.push(format!("… and {}", count(more, "other place")));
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

/// The first `most` of some lines, and how many more there are.
fn first_of(
    out: &Out<'_>,
    most: usize,
    lines: impl ExactSizeIterator<Item = String>,
) -> Vec<String> {
    let more = lines.len().checked_sub(most).filter(|&more| more > 0);
    let more =
        more.map(|more| out.paint(DIM, format_args!("… and {more} more; --json lists them")));
    lines.take(most).chain(more).collect()
}

pub fn outside_lines<'a>(
    out: &Out<'_>,
    most: usize,
    paths: impl ExactSizeIterator<Item = &'a PathName>,
) -> Vec<String> {
    let saved = out.paint(CYAN, "saved outside the mount:");
    let mut paths = Vec::from_iter(paths.map(|path| path.git_dir().unwrap_or(path.clone())));
    paths.dedup();
    first_of(
        out,
        most,
        paths.iter().map(|path| format!("{saved} {path}")),
    )
}

pub fn irreversible_lines<'a>(
    out: &Out<'_>,
    effects: impl IntoIterator<Item = &'a String>,
) -> Vec<String> {
    let mark = out.paint(RED, "cannot be undone:");
    let line = |what: &String| format!("{mark} {}", escape(what));
    effects.into_iter().map(line).collect()
}

/// The first line of an item of a list. With a session, that follows the actor.
pub fn heading(
    out: &Out<'_>,
    id: impl Display,
    time: Time,
    actor: &str,
    session: Option<WorkName>,
) -> String {
    let session = session.map_or(String::new(), |id| format!(" {id}"));
    let (id, actor) = (
        out.paint(YELLOW, format_args!("{id:6}")),
        escape(actor) + &session,
    );
    format!("{id} {}  {}", clock(time), out.paint(BOLD, actor))
}

pub fn indented(out: &mut Out<'_>, lines: Vec<String>) {
    lines
        .iter()
        .for_each(|line| out.line(format_args!("       {line}")));
}

pub fn step(out: &mut Out<'_>, step: &StepReport, verbose: bool) {
    let (width, most) = if verbose {
        (usize::MAX, usize::MAX)
    } else {
        (110, PATHS_SHOWN)
    };
    let target = step.target.map_or(String::new(), |of| format!(" ({of})"));
    let heading = heading(out, step.id, step.time, &step.actor, step.session);
    out.line(format_args!(
        "{heading}  {}{target}",
        shortened(&step.command, width)
    ));
    let mut body = elsewhere_lines(out, &step.elsewhere);
    if verbose {
        let prompt = step.prompt.as_ref().filter(|_| step.prompt_id.is_none());
        body.extend(prompt.map(|prompt| format!("prompt: {}", escape(prompt))));
        for ProcessReport { pid, command } in &step.processes {
            body.push(out.paint(DIM, format_args!("pid {pid}: {}", escape(command))));
        }
    }
    body.extend(outline(out, &step.net, most, "--verbose"));
    body.extend(outside_lines(out, most, step.outside.iter()));
    let refusals = step.refusals.iter().map(|it| refusal_line(out, it));
    body.extend(first_of(out, most, refusals));
    body.extend(irreversible_lines(out, &step.irreversible));
    indented(out, body);
}

/// Writes the timeline with the steps of each prompt together, under a line that quotes it.
pub struct LogPrinter {
    verbose: bool,
    /// Steps are gathered this many at a time. With 1, each is written at once.
    batch: usize,
    waiting: Vec<StepReport>,
    /// The prompt of the step written last. `None` before the first.
    under: Option<Option<WorkName>>,
}

impl LogPrinter {
    pub fn new(verbose: bool, streams: bool) -> Self {
        Self {
            verbose,
            batch: if streams { 1 } else { 50 },
            waiting: Vec::new(),
            under: None,
        }
    }

    pub fn push(&mut self, out: &mut Out<'_>, item: LogItem) {
        if let LogItem::Step(step) = item {
            self.waiting.push(*step);
            if self.waiting.len() >= self.batch {
                self.flush(out);
            }
        } else {
            self.flush(out);
            other_item(out, &item);
        }
    }

    pub fn flush(&mut self, out: &mut Out<'_>) {
        let mut waiting = std::mem::take(&mut self.waiting);
        waiting.reverse();
        while let Some(first) = waiting.pop() {
            if self.under.is_some_and(|under| under != first.prompt_id) {
                out.line("");
            }
            if let Some(id) = first.prompt_id
                && self.under != Some(Some(id))
            {
                let width = if self.verbose { usize::MAX } else { 110 };
                let text = shortened(first.prompt.as_deref().unwrap_or_default(), width);
                let line = out.paint(CYAN, format_args!("{id:6} prompt: {text}"));
                let state = first.prompt_state.filter(|state| state.is_taken_back());
                let origin = first
                    .retried_from
                    .map(|from| format!(" (retried from {from})"));
                let origin = origin.map_or(String::new(), |text| out.paint(DIM, text));
                out.line(format_args!("{line}{origin}{}", state_tag(out, state)));
            }
            self.under = Some(first.prompt_id);
            step(out, &first, self.verbose);
            let is_with_it = |other: &mut StepReport| {
                first.prompt_id.is_some() && other.prompt_id == first.prompt_id
            };
            let rest = Vec::from_iter(waiting.extract_if(.., is_with_it));
            for other in rest.iter().rev() {
                step(out, other, self.verbose);
            }
        }
    }
}

fn other_item(out: &mut Out<'_>, item: &LogItem) {
    match item {
        LogItem::Step(_) => {}
        LogItem::Patch(patch) => super::patch::patch(out, patch),
        LogItem::Earlier(start) => {
            let lister = "`overlayctl log --earlier` lists its steps";
            let line = format!("Before {start}, this directory had a store of its own; {lister}.");
            out.styled(DIM, line);
        }
        LogItem::Checkpoint(it) => {
            let (time, name) = (clock(it.time), escape(&it.name));
            out.styled(CYAN, format_args!("{:6} {time}  checkpoint {name}", "--"));
        }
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
            let paths = count(self.lacks.len(), "path");
            out.warn(format_args!("the copy lacks {paths}, such as {first}"));
        }
        let name = match &self.after {
            Some(step) => format!("after {}", label(step)),
            None => format!("at {}", self.time),
        };
        let verdict = match self.passes {
            Some(true) => "passes",
            Some(false) => "fails",
            None => "cannot tell",
        };
        out.line(format_args!("bisect: {name}: {verdict}"));
    }
}

impl Render for BisectReport {
    fn render(&self, out: &mut Out<'_>) {
        out.line(if self.step.is_some() {
            "This step broke it:"
        } else {
            "One of these steps broke it; the command could not tell which:"
        });
        let mut steps = LogPrinter::new(false, true);
        for suspect in &self.suspects {
            steps.push(out, LogItem::Step(suspect.clone().into()));
        }
        if let Some(id) = self.step {
            out.line(format_args!(
                "To see it: overlayctl diff {id}\nTo take it back: overlayctl revert {id}"
            ));
        }
        if let Some(first) = self.suspects.first()
            && let Some(id) = first.prompt_id
            && self.suspects.iter().all(|step| step.prompt_id == Some(id))
        {
            let text = first.prompt.clone();
            let prompt = prompt_label(&PromptRef { id, text });
            out.line(format_args!(
                "To take back all of {prompt}: overlayctl revert {id}"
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
