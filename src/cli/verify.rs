use serde_json::{Value, json};

use super::output::{self, count, json_rel};
use super::{Context, Exit};
use crate::daemon::protocol::{Reply, Request};
use crate::daemon::{preflight, unexpected};
use crate::error::Result;
use crate::store::{self, Part};

/// Check every record and every saved byte in the store
#[derive(Debug, clap::Args)]
pub struct Args {
    /// Rebuild a damaged index from the ledger, or a damaged ledger from the index
    #[arg(long)]
    repair: bool,
}

pub fn run(context: &Context, args: Args) -> Result<Exit> {
    let session = context.session()?;
    let reply = match session.call(Request::Verify { repair: args.repair }) {
        // The index may be too damaged for the store to open.
        Err(err) if args.repair && store::is_damage(&err) && !session.is_served() => {
            session.release();
            preflight::lock_store(&session.workspace.layout)
                .and_then(|_lock| store::remove_index(&session.workspace.layout))?;
            session.call(Request::Verify { repair: true })
        }
        reply => reply,
    };
    let Reply::Verdict(verdict) = reply? else { return Err(unexpected()) };
    let repairable = verdict.index_damaged || verdict.ledger_damaged;
    let lost = verdict.problems.iter().any(|problem| matches!(problem.part, Part::Blob | Part::Journal));
    let sound = verdict.problems.is_empty() || (args.repair && !lost);
    if context.json {
        let problem = |problem: &store::Problem| json!({ "part": problem.part, "path": problem.path.as_ref().map(json_rel), "time": problem.time.map(|time| time.exact()), "problem": problem.what });
        let problems: Value = verdict.problems.iter().map(problem).collect();
        output::json(
            &json!({ "ok": sound, "entries": verdict.entries, "blobs": verdict.blobs, "problems": problems, "unlisted": verdict.unlisted, "repaired": args.repair && repairable }),
        );
        return Ok(Exit::complete_if(sound));
    }
    let found = if verdict.problems.is_empty() {
        "no damage".into()
    } else {
        count(verdict.problems.len() as u64 + verdict.unlisted, "problem")
    };
    println!("Checked {} and {}: {found}.", count(verdict.entries, "entry"), count(verdict.blobs, "blob"));
    let line = |problem: &store::Problem| {
        let (path, time) =
            (problem.path.as_ref().map(|path| format!(" {path}")), problem.time.map(|time| format!(" at {time}")));
        format!(
            "{}{}{}: {}",
            format!("{:?}", problem.part).to_lowercase(),
            path.unwrap_or_default(),
            time.unwrap_or_default(),
            problem.what
        )
    };
    output::list(verdict.problems.iter().map(line), output::most_listed());
    if repairable {
        println!(
            "{}",
            if args.repair {
                "Rebuilt the damaged one of ledger and index."
            } else {
                "Run `overlayctl verify --repair`: ledger and index can each be rebuilt from the other."
            }
        );
    }
    if !args.repair && !repairable && verdict.problems.iter().any(|problem| problem.part == Part::Blob) {
        println!("Run `overlayctl verify --repair` first: the index may only have lost track of these bytes.");
    }
    if lost {
        println!(
            "A rewind will leave the lost versions out and say so. `overlayctl gc --before WHEN` drops them for good."
        );
    }
    Ok(Exit::complete_if(sound))
}
