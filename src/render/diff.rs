//! Patches, and their summaries.

use std::os::unix::ffi::OsStrExt;

use super::log::{change_name, letter};
use super::{BOLD, CYAN, DIM, GREEN, Out, RED, count};
use crate::api::{Detail, Diff, FileDiff, Hunk, Rendered};
use crate::error::Result;
use crate::sys::escape;

/// A line of a file, made safe for a terminal.
pub fn visible(line: &[u8]) -> String {
    let line = line.strip_suffix(b"\n").unwrap_or(line);
    let parts = line
        .strip_suffix(b"\r")
        .unwrap_or(line)
        .split(|&byte| byte == b'\t')
        .map(|part| escape(std::ffi::OsStr::from_bytes(part)));
    parts.collect::<Vec<_>>().join("\t") + if line.ends_with(b"\r") { "␍" } else { "" }
}

/// For a person.
pub fn hunk(out: &mut Out<'_>, hunk: &Hunk) {
    out.styled(CYAN, hunk.header());
    for (sign, line) in hunk.lines() {
        let shown = format!("{}{}", char::from(sign), visible(line));
        match sign {
            b' ' => out.line(shown),
            _ => out.styled(if sign == b'+' { GREEN } else { RED }, shown),
        }
        if !line.ends_with(b"\n") {
            out.line("\\ No newline at end of file");
        }
    }
}

/// For a person.
pub fn readable_patch(out: &mut Out<'_>, rendered: &Rendered) {
    rendered
        .remark
        .iter()
        .for_each(|remark| out.styled(DIM, format_args!("# {remark}")));
    for patch in &rendered.patches {
        patch.header.iter().for_each(|line| out.styled(BOLD, line));
        patch.hunks.iter().for_each(|each| hunk(out, each));
    }
}

/// Anything but a terminal gets the very bytes.
pub fn patch(out: &mut Out<'_>, rendered: &Rendered) {
    if out.is_terminal {
        readable_patch(out, rendered)
    } else {
        out.bytes(&rendered.to_bytes())
    }
}

fn stat(out: &mut Out<'_>, files: &[FileDiff]) {
    const BAR: usize = 40;
    let rows: Vec<_> = files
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
        Detail::Counts => stat(out, &diff.report(detail)?.changes),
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
    for (git, number) in &diff.folded {
        out.styled(
            DIM,
            format_args!(
                "# {git}/: {} changed; name it after -- to see them",
                count(*number, "path")
            ),
        );
    }
    out.flush()
}
