use std::path::PathBuf;
use std::time::Duration;

use serde_json::{Value, json};

use super::output::{self, count};
use super::restore::{left_json, print_left};
use super::{Context, Exit};
use crate::daemon::protocol::{Drill, Request};
use crate::error::{Context as _, Error, Result};
use crate::history::{Difference, Doubt, History};
use crate::policy::units::show_size;
use crate::rewind::export::export;
use crate::store::{Instant, Loss};
use crate::sys::{self, Dir, RelPath, Timestamp, escape};

const USUAL_AGE: Duration = Duration::from_secs(86_400);

/// Rehearse a restore in a scratch directory, and check it against the recorded hashes
#[derive(Debug, clap::Args)]
pub struct Args {
    /// The instant to restore [default: a day ago, or the start of history if that is later]
    when: Option<String>,
    /// Restore the whole tree, not only what differs from now
    #[arg(long)]
    full: bool,
    /// Make the scratch directory here [default: in $TMPDIR, or else /var/tmp]
    #[arg(long, value_name = "DIR")]
    scratch: Option<PathBuf>,
}

pub fn to_json(drill: &Drill) -> Value {
    json!({ "ran": drill.ran.exact(), "restored": drill.restored.exact(), "ok": drill.failures == 0, "files": drill.files, "bytes": drill.bytes, "seconds": drill.seconds, "failures": drill.failures })
}

pub fn describe(drill: &Drill) -> String {
    let verdict =
        if drill.failures == 0 { "passed".into() } else { format!("FAILED for {}", count(drill.failures, "path")) };
    format!(
        "{verdict}; restored {} ({}) as of {} in {:.2} s",
        count(drill.files, "file"),
        show_size(drill.bytes),
        drill.restored,
        drill.seconds
    )
}

fn usual_instant(history: &History) -> Result<Instant> {
    let day_ago = Timestamp::now().minus(USUAL_AGE);
    // Inside thinned history, only the end of a stretch can be restored.
    let thinned =
        history.base.thinned.iter().find(|(from, to)| from.time < day_ago && day_ago < to.time).map(|(_, to)| *to);
    Ok(thinned.or(history.index.instant_at(day_ago)?).map_or(history.base.start, |at| at.max(history.base.start)))
}

pub fn run(context: &Context, args: Args) -> Result<Exit> {
    let session = &context.session()?;
    let (began, history) = (std::time::Instant::now(), session.history()?);
    let at = args.when.as_deref().map_or_else(|| usual_instant(&history), |when| history.resolve(when))?;
    let changes = history.changes(at, History::NOW, &[RelPath::root()])?;
    let differing = changes.iter().filter(|change| !change.is_dir()).filter_map(|change| change.before.as_ref());
    let needed: u64 = differing.clone().map(|node| node.meta.size.min(node.meta.blocks * 512)).sum();
    let unknown = changes
        .iter()
        .filter(|change| matches!(change.difference, Difference::Unknown(_)))
        .map(|change| change.path.clone());
    let paths: Vec<RelPath> = if args.full {
        vec![RelPath::root()]
    } else {
        differing.map(|node| node.path.clone()).chain(unknown).collect()
    };

    let scratch = super::export::Scratch::new(context, session, args.scratch.as_deref())?;
    let parent = scratch.path();
    if Dir::open_path(&parent).and_then(sys::space).context("cannot use the scratch directory")?.free / 2 < needed {
        return Err(Error::refused(
            format!("{} has too little room for a restore of {}", escape(&parent), show_size(needed)),
            "choose another place with --scratch, or a later time",
        ));
    }
    let mut exported = output::with_progress(|progress| export(&history, at, &paths, &scratch.path(), progress))?;
    // History is known to be blind in gaps and after expiry. A drill fails where it should have delivered.
    let blind = exported
        .outcome
        .left
        .extract_if(.., |_, doubt| !matches!(doubt, Doubt::Failed(_) | Doubt::Lost(Loss::Damaged)))
        .count();
    let left = &exported.outcome.left;
    let drill = Drill {
        ran: Timestamp::now(),
        restored: at.time,
        files: exported.files,
        bytes: exported.bytes,
        seconds: began.elapsed().as_secs_f64(),
        failures: left.len() as u64,
    };
    session.call(Request::Drilled(drill.clone()))?;
    if !context.json {
        println!("Drill of {}: {}.", escape(session.workspace.place()), describe(&drill));
        print_left(left, &[]);
        if blind > 0 {
            println!(
                "Not rehearsed: {} that history is known not to have; `overlayctl rewind {} --dry-run` lists them.",
                count(blind, "path"),
                at.time.exact()
            );
        }
    }
    let mut document = to_json(&drill);
    (document["unrestored"], document["not_in_history"]) = (left_json(left), blind.into());
    if context.json {
        output::json(&document);
    }
    Ok(Exit::complete_if(left.is_empty()))
}
