use std::collections::BTreeMap;
use std::io::IsTerminal;
use std::path::PathBuf;

use serde_json::{Value, json};

use super::log::{change_json, change_name, letter};
use super::output::{self, Colour, Pager, count, paint};
use super::{Context, Exit};
use crate::error::{Error, Result};
use crate::history::patch::Rendered;
use crate::history::summary::leaves;
use crate::history::text::Hunk;
use crate::history::{Difference, History, PathChange};
use crate::store::StepId;
use crate::sys::{RelPath, escape};

/// Show what changed between two instants, or in one step
#[derive(Debug, clap::Args)]
#[command(
    after_help = "One step by itself (s42) shows what that step did. Any other single WHEN is compared with now.\n\
    The output is a patch that `git apply` and `git apply -R` take in the workspace's root. What a patch cannot\n\
    carry, such as a binary file or the inside of .git, is summed up in lines that start with #."
)]
pub struct Args {
    /// A time, an age, a checkpoint, a step or `start`
    when: String,
    /// The other instant [default: now]
    #[arg(value_name = "WHEN")]
    to: Option<String>,
    /// Only changes at or below these
    #[arg(last = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Count the changed lines of each file
    #[arg(long, conflicts_with = "name_status")]
    stat: bool,
    /// List the paths, each after A, D, M or R
    #[arg(long)]
    name_status: bool,
}

pub fn run(context: &Context, args: Args) -> Result<Exit> {
    let session = context.session()?;
    let paths = context.paths_or_all(&session, &args.paths)?;
    let history = session.history()?;
    session.release();
    let resolve_end = |when: &str| match history.resolve(when) {
        Err(Error::Refused(refusal)) if context.dir.join(when).exists() => {
            Err(Error::usage(refusal.cause, "put `--` before paths"))
        }
        at => at,
    };
    let (changes, mut fields) = match (StepId::parse(&args.when), args.to.as_deref()) {
        (Some(id), None) => {
            (history.step_changes(&history.step(id)?, &paths, usize::MAX)?.0, json!({ "step": id.to_string() }))
        }
        (_, to) => {
            let (from, to) = (history.resolve(&args.when)?, to.filter(|to| *to != "now").map(resolve_end).transpose()?);
            if std::io::stderr().is_terminal() && !context.json {
                eprintln!("From {} to {}", from.time, to.map_or("now".into(), |to| to.time.to_string()));
            }
            (
                history.changes(from, to.unwrap_or(History::NOW), &paths)?,
                json!({ "from": from.time.exact(), "to": to.map(|to| to.time.exact()) }),
            )
        }
    };
    // `git apply` refuses a patch that reaches into .git.
    let names_git = paths.iter().any(RelPath::in_git_dir);
    let (in_git, changes): (Vec<_>, Vec<_>) =
        changes.into_iter().partition(|change| !names_git && !context.json && change.paths().any(RelPath::in_git_dir));
    let mut repositories: BTreeMap<RelPath, usize> = BTreeMap::new();
    in_git
        .iter()
        .filter_map(|change| {
            change.paths().find_map(|path| path.ancestors().filter(|above| above.name() == ".git").last())
        })
        .for_each(|git| *repositories.entry(git).or_default() += 1);
    let exit = Exit::complete_if(!changes.iter().any(|change| matches!(change.difference, Difference::Unknown(_))));

    if context.json {
        let one = |change: &PathChange| {
            let mut document = change_json(change);
            if !args.name_status {
                let rendered = history.render(change)?;
                (document["added"], document["removed"], document["remark"]) =
                    (rendered.count(b'+').into(), rendered.count(b'-').into(), rendered.remark.clone().into());
                document["patch"] =
                    (!args.stat).then(|| String::from_utf8_lossy(&patch_text(&rendered, false)).into_owned()).into();
            }
            Ok(document)
        };
        fields["changes"] = changes.iter().filter(|change| !change.is_dir()).map(one).collect::<Result<Value>>()?;
        output::json(&fields);
        return Ok(exit);
    }
    let mut pager = Pager::start();
    if args.name_status {
        for change in leaves(&changes) {
            let names: Vec<String> =
                change.paths().map(|path| format!("{path}{}", if change.is_dir() { "/" } else { "" })).collect();
            pager.line(format_args!("{}\t{}", paint(letter(change).1, letter(change).0), names.join("\t")))?;
        }
    } else if args.stat {
        stat(&mut pager, &history, &changes)?;
    } else {
        changes.iter().try_for_each(|change| {
            pager.bytes(&patch_text(&history.render(change)?, std::io::stdout().is_terminal()))
        })?;
    }
    for (git, number) in repositories {
        pager.line(paint(
            Colour::Dim,
            format_args!("# {git}/: {} changed; name it after -- to see them", count(number, "path")),
        ))?;
    }
    pager.finish().map(|()| exit)
}

/// A line of a file, made safe for a terminal.
pub fn visible(line: &[u8]) -> String {
    use std::os::unix::ffi::OsStrExt;
    let line = line.strip_suffix(b"\n").unwrap_or(line);
    let parts = line
        .strip_suffix(b"\r")
        .unwrap_or(line)
        .split(|&byte| byte == b'\t')
        .map(|part| escape(std::ffi::OsStr::from_bytes(part)));
    parts.collect::<Vec<_>>().join("\t") + if line.ends_with(b"\r") { "␍" } else { "" }
}

pub fn hunk_text(hunk: &Hunk, for_terminal: bool) -> Vec<u8> {
    let mut text =
        format!("{}\n", if for_terminal { paint(Colour::Cyan, hunk.header()) } else { hunk.header() }).into_bytes();
    for (sign, line) in &hunk.lines {
        let shown = || format!("{}{}", char::from(*sign), visible(line));
        match sign {
            _ if !for_terminal => text.extend([&[*sign], line.strip_suffix(b"\n").unwrap_or(line)].concat()),
            b' ' => text.extend(shown().bytes()),
            _ => text.extend(paint(if *sign == b'+' { Colour::Green } else { Colour::Red }, shown()).bytes()),
        }
        text.extend(if line.ends_with(b"\n") { &b"\n"[..] } else { b"\n\\ No newline at end of file\n" });
    }
    text
}

pub fn patch_text(rendered: &Rendered, for_terminal: bool) -> Vec<u8> {
    let line =
        |colour, line: &str| format!("{}\n", if for_terminal { paint(colour, line) } else { line.into() }).into_bytes();
    let mut text: Vec<u8> =
        rendered.remark.iter().flat_map(|remark| line(Colour::Dim, &format!("# {remark}"))).collect();
    for patch in &rendered.patches {
        text.extend(patch.header.iter().flat_map(|header| line(Colour::Bold, header)));
        text.extend(patch.hunks.iter().flat_map(|hunk| hunk_text(hunk, for_terminal)));
    }
    text
}

fn stat(pager: &mut Pager, history: &History, changes: &[PathChange]) -> Result<()> {
    const BAR: usize = 40;
    let row = |change: &PathChange| {
        history.render(change).map(|it| {
            (
                change_name(change),
                it.count(b'+'),
                it.count(b'-'),
                it.remark.filter(|remark| remark.contains(": binary")).is_some(),
            )
        })
    };
    let rows = changes.iter().filter(|change| !change.is_dir()).map(row).collect::<Result<Vec<_>>>()?;
    let width = rows.iter().map(|(name, ..)| name.chars().count()).max().unwrap_or(0).min(70);
    let most = rows.iter().map(|(_, added, removed, _)| added + removed).max().unwrap_or(0).max(BAR);
    for (name, added, removed, is_binary) in &rows {
        let bar = |colour, sign: &str, lines: usize| paint(colour, sign.repeat((lines * BAR).div_ceil(most)));
        let amount = if *is_binary {
            "binary".into()
        } else {
            format!("{:6} {}{}", added + removed, bar(Colour::Green, "+", *added), bar(Colour::Red, "-", *removed))
        };
        pager.line(format_args!(" {name:width$} | {amount}"))?;
    }
    let (added, removed) = rows.iter().fold((0, 0), |(added, removed), row| (added + row.1, removed + row.2));
    if rows.is_empty() {
        Ok(())
    } else {
        pager.line(format_args!(
            " {} changed, {} added, {removed} removed",
            count(rows.len(), "file"),
            count(added, "line")
        ))
    }
}
