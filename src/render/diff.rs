//! A diff, as patches, as numbers of lines or as names.

use super::log::{amount, change_name, letter};
use super::patch::patch;
use super::{DIM, GREEN, Out, RED, count};
use crate::api::{Detail, Diff, DiffReport};
use crate::error::Result;

fn stat(out: &mut Out<'_>, report: &DiffReport) {
    const BAR: usize = 40;
    let rows: Vec<_> = report
        .changes
        .iter()
        .filter_map(|file| Some((change_name(&file.change), file.lines.as_ref()?)))
        .collect();
    let width = rows
        .iter()
        .map(|(name, _)| name.chars().count())
        .max()
        .unwrap_or(0)
        .min(70);
    let most = rows
        .iter()
        .map(|(_, lines)| lines.added + lines.removed)
        .max()
        .unwrap_or(0)
        .max(BAR);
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
        let (added, removed) = rows.iter().fold((0, 0), |(added, removed), (_, lines)| {
            (added + lines.added, removed + lines.removed)
        });
        out.line(format_args!(
            " {} changed, {} added, {removed} removed",
            count(rows.len(), "file"),
            count(added, "line")
        ));
    }
    if report.counts.total() > rows.len() {
        let all = amount(report.counts);
        out.styled(DIM, format_args!("# {all} in all, directories included"));
    }
}

pub fn diff(out: &mut Out<'_>, diff: &Diff, detail: Detail) -> Result<()> {
    match detail {
        Detail::Names => {
            for change in diff.outline() {
                let names: Vec<String> = change
                    .paths()
                    .map(|path| format!("{path}{}", if change.is_dir { "/" } else { "" }))
                    .collect();
                out.line(format_args!(
                    "{}\t{}",
                    out.paint(letter(&change).1, letter(&change).0),
                    names.join("\t")
                ));
            }
        }
        Detail::Counts => stat(out, &diff.report(detail)?),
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
        out.styled(
            DIM,
            format_args!(
                "# {git}/: {}; name it after -- to see them",
                amount(*counts)
            ),
        );
    }
    out.flush()
}
