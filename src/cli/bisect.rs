use std::ffi::OsString;
use std::process::{Command, Stdio};

use serde_json::json;

use super::export::{Scratch, write_tree};
use super::output::{self, count};
use super::undo::label;
use super::{Context, Exit, log};
use crate::daemon::Session;
use crate::error::{Context as _, Error, Result};
use crate::history::summary::Filter;
use crate::history::{History, Ignores};
use crate::store::{Instant, StepSpan};
use crate::sys::escape;

/// As for `git bisect run`.
const CANNOT_TEST: i32 = 125;

/// Find the step that broke a command. It runs on copies, so the workspace is left alone
#[derive(Debug, clap::Args)]
pub struct Args {
    /// An instant at which the command still passed
    #[arg(long, value_name = "WHEN")]
    since: String,
    /// An instant at which it fails
    #[arg(long, value_name = "WHEN", default_value = "now")]
    until: String,
    /// Make the copies here [default: in $TMPDIR, or else /var/tmp]
    #[arg(long, value_name = "DIR")]
    scratch: Option<std::path::PathBuf>,
    /// It exits 0 if the tree is good, 125 if it cannot tell, and otherwise if it is bad
    #[arg(last = true, required = true, value_name = "CMD")]
    command: Vec<OsString>,
}

/// `None` if the command cannot tell.
fn passes(context: &Context, session: &Session, args: &Args, at: Instant, name: &str) -> Result<Option<bool>> {
    let scratch = Scratch::new(context, session, args.scratch.as_deref())?;
    let left = write_tree(session, at, &scratch.path())?.outcome.left;
    session.release();
    if let Some((path, doubt)) = left.first_key_value() {
        output::warn(format_args!("the copy lacks {}, such as {path}: {doubt}", count(left.len(), "path")));
    }
    let dir = scratch.path().join(session.workspace.relative(&context.dir).unwrap_or_default().as_path());
    // A script of the workspace is run as it was then.
    let program = session
        .workspace
        .relative(args.command[0].as_ref())
        .map_or_else(|| args.command[0].clone(), |inside| scratch.path().join(inside.as_path()).into());
    let verdict = match Command::new(&program)
        .args(&args.command[1..])
        .current_dir(&dir)
        .env("PWD", &dir)
        .stdin(Stdio::null())
        .stdout(std::io::stderr())
        .status()
    {
        Ok(status) => Some(status.success()).filter(|_| status.code() != Some(CANNOT_TEST)),
        Err(_) if !dir.exists() || program.as_encoded_bytes().contains(&b'/') => Some(false),
        Err(err) => return Err(err).context(format_args!("cannot run {}", escape(&program))),
    };
    eprintln!("bisect: {name}: {}", verdict.map_or("cannot tell", |passes| if passes { "passes" } else { "fails" }));
    Ok(verdict)
}

pub fn run(context: &Context, args: Args) -> Result<Exit> {
    let session = context.session()?;
    let history = session.history()?;
    let (since, until) = (history.resolve_since(&args.since)?, history.resolve(&args.until)?);
    let filter = Filter { since: since.seq, until: until.seq, most_changes: 1, ..Filter::default() };
    let mut steps: Vec<(StepSpan, Instant)> = Vec::new();
    for summary in
        history.summaries(&filter).filter(|summary| !matches!(summary, Ok(summary) if summary.changes.is_empty()))
    {
        let span = summary?.span;
        steps.insert(0, (span.clone(), history.bounds(&span)?.1.min(until)));
    }
    drop(history);
    let Some((last, end)) = steps.last() else {
        return Err(Error::refused(format!("nothing has changed since {}", since.time), "choose an earlier --since"));
    };
    if passes(context, &session, &args, *end, &format!("after {}", label(last)))? != Some(false) {
        return Err(Error::refused(
            "the command does not fail after the last step",
            "it must fail on a copy of the workspace too; does it use absolute paths?",
        ));
    }
    if passes(context, &session, &args, since, &format!("at {}", since.time))? != Some(true) {
        return Err(Error::refused(
            format!("the command does not pass at {} either", since.time),
            "choose an earlier --since",
        ));
    }

    // The culprit is among `suspects`, and the tree after the last of them is bad.
    let (mut suspects, mut untestable) = (0..steps.len(), Vec::new());
    loop {
        let testable: Vec<usize> = (suspects.start..suspects.end - 1).filter(|at| !untestable.contains(at)).collect();
        let Some(&middle) = testable.get(testable.len().saturating_sub(1) / 2) else { break };
        match passes(context, &session, &args, steps[middle].1, &format!("after {}", label(&steps[middle].0)))? {
            Some(true) => suspects.start = middle + 1,
            Some(false) => suspects.end = middle + 1,
            None => untestable.push(middle),
        }
    }
    let history = session.history()?;
    let found = steps[suspects]
        .iter()
        .map(|(span, _)| history.summary(span.clone(), &Filter::default()))
        .collect::<Result<Vec<_>>>()?;
    if context.json {
        output::json(
            &json!({ "step": if let [only] = &found[..] { Some(only.span.step.id.to_string()) } else { None }, "suspects": found.iter().map(log::to_json).collect::<Vec<_>>() }),
        );
    } else {
        println!(
            "{}",
            if found.len() == 1 {
                "This step broke it:"
            } else {
                "One of these steps broke it; the command could not tell which:"
            }
        );
        let ignores = Ignores::new(&history, History::NOW);
        found.iter().flat_map(|summary| log::lines(summary, &ignores, false)).for_each(|line| println!("{line}"));
        if let [only] = &found[..] {
            println!("To see it: overlayctl diff {0}\nTo take it back: overlayctl revert {0}", only.span.step.id);
        }
    }
    Ok(Exit::complete_if(found.len() == 1))
}
