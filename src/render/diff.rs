//! A diff, as patches, as numbers of lines or as names.

use super::log::{amount, change_name, letter};
use super::patch::patch;
use super::{DIM, GREEN, Out, RED, count};
use crate::api::{Counts, Detail, Diff, DiffReport, joined};
use crate::error::Result;

fn stat(out: &mut Out<'_>, report: &DiffReport, counts: Counts) {
    const BAR: usize = 40;
    let rows: Vec<_> = report
        .changes
        .iter()
        .filter_map(|file| Some((change_name(&file.change), file.lines.as_ref()?)))
        .collect();
    let (mut width, mut most, mut added, mut removed) = (0, BAR, 0, 0);
    for (name, lines) in &rows {
        width = width.max(name.chars().count().min(70));
        most = most.max(lines.added + lines.removed);
        (added, removed) = (added + lines.added, removed + lines.removed);
    }
    for (name, lines) in &rows {
        let bar = |style, sign: &str, lines: usize| {
            out.paint(style, sign.repeat((lines * BAR).div_ceil(most)))
        };
        let amount = match &lines.remark {
            _ if lines.is_binary => "binary".into(),
            Some(remark) if lines.is_unknown => remark.clone(),
            _ => format!(
                "{:6} {}{}",
                lines.added + lines.removed,
                bar(GREEN, "+", lines.added),
                bar(RED, "-", lines.removed)
            ),
        };
        out.line(format_args!(" {name:width$} | {amount}"));
    }
    if !rows.is_empty() {
        out.line(format_args!(
            " {} changed, {} added, {removed} removed",
            count(rows.len(), "file"),
            count(added, "line")
        ));
    }
    if counts.total() > rows.len() {
        let all = amount(counts);
        out.styled(DIM, format_args!("# {all} in all, directories included"));
    }
}

pub fn diff(out: &mut Out<'_>, diff: &Diff, detail: Detail) -> Result<()> {
    match detail {
        Detail::Names => {
            for change in diff.outline() {
                let ((letter, style), slash) =
                    (letter(&change), if change.is_dir { "/" } else { "" });
                let names = joined(change.paths().map(|path| format!("{path}{slash}")), "\t");
                out.line(format_args!("{}\t{names}", out.paint(style, letter)));
            }
        }
        Detail::Counts => stat(out, &diff.report(detail)?, diff.own_counts),
        Detail::Patches => {
            for entry in diff.entries() {
                patch(out, &entry.patch()?);
                out.check()?;
            }
        }
    }
    for line in super::log::elsewhere_lines(out, &diff.elsewhere) {
        out.line(format_args!("# {line}; --outside shows it"));
    }
    for (git, counts) in &diff.folded {
        let amount = amount(*counts);
        let line = format!("# {git}/: {amount}; name it after -- to see them");
        out.styled(DIM, line);
    }
    out.flush()
}
