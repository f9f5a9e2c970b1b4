//! A conflict: whose work is in the way, and the lines of both sides.

use anstyle::Style;

use super::patch::visible;
use super::{GREEN, Out, RED, count, few, shortened};
use crate::api::{ConflictReport, LaterWork, OverlapReport};

/// On a terminal, one side's lines end after this many.
const SHOWN_LINES: usize = 12;
const SHOWN_CONFLICTS: usize = 10;

/// The prompts and steps in the way, such as `p7 "add retries"`.
pub fn later_work(conflict: &ConflictReport) -> Option<String> {
    let name = |work: &LaterWork| match work.prompt_id.zip(work.prompt.as_ref()) {
        Some((id, text)) => format!("{id} \"{}\"", shortened(text, 60)),
        None => format!(
            "{} ({}) by {}",
            work.step,
            shortened(&work.command, 60),
            shortened(&work.actor, 20)
        ),
    };
    let mut names = Vec::<String>::new();
    for name in conflict.later.iter().map(name) {
        names.extend((!names.contains(&name)).then_some(name));
    }
    (!names.is_empty()).then(|| few(names.iter()))
}

fn side(out: &mut Out<'_>, title: &str, (sign, style): (char, Style), lines: &[String]) {
    if lines.is_empty() {
        return out.line(format_args!("    {title}: nothing"));
    }
    out.line(format_args!("    {title}:"));
    let most = if out.is_terminal {
        SHOWN_LINES
    } else {
        usize::MAX
    };
    for line in lines.iter().take(most) {
        out.styled(
            style,
            format_args!("    {sign} {}", visible(line.as_bytes())),
        );
    }
    if let more @ 1.. = lines.len().saturating_sub(most) {
        out.line(format_args!(
            "      … and {}; --json has all",
            count(more, "more line")
        ));
    }
}

/// Each conflict's `first_line`, and on a terminal only for the first few, its `details`.
pub fn list<C>(
    out: &mut Out<'_>,
    all: &[C],
    first_line: impl Fn(&C) -> String,
    details: impl Fn(&mut Out<'_>, &C),
) {
    out.styled(
        RED,
        format_args!(
            "Nothing was changed, because of {}:",
            count(all.len(), "conflict")
        ),
    );
    let detailed = if out.is_terminal {
        SHOWN_CONFLICTS
    } else {
        all.len()
    };
    for conflict in all.iter().take(detailed) {
        out.line(format_args!("  {}", first_line(conflict)));
        details(out, conflict);
    }
    out.list(all.iter().skip(detailed).map(first_line));
}

pub fn changed_since(out: &mut Out<'_>, conflict: &ConflictReport) {
    later_work(conflict).inspect(|work| out.line(format_args!("    changed since by {work}")));
}

/// For a conflict that stops a restore.
pub fn both_sides(out: &mut Out<'_>, lines: &[OverlapReport], their_title: &str) {
    for OverlapReport {
        line, ours, theirs, ..
    } in lines
    {
        side(out, &format!("now, at line {line}"), ('-', RED), ours);
        side(out, their_title, ('+', GREEN), theirs);
    }
}

/// For one that was settled: the later work that goes.
pub fn dropped(out: &mut Out<'_>, lines: &[OverlapReport]) {
    for OverlapReport { line, dropped, .. } in lines.iter().filter(|it| !it.dropped.is_empty()) {
        let number = count(dropped.len(), "line");
        side(
            out,
            &format!("--theirs drops {number} of later work, at line {line}"),
            ('-', RED),
            dropped,
        );
    }
}
