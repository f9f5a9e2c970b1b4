use std::path::PathBuf;

use serde_json::json;

use super::output::{self, count, json_rel};
use super::{Context, Exit};
use crate::daemon::protocol::{Reply, Request};
use crate::daemon::unexpected;
use crate::error::{Error, Result};
use crate::sys::{RelPath, escape};

/// Erase every saved version of some paths, such as a leaked secret
#[derive(Debug, clap::Args)]
#[command(
    after_help = "The files in the workspace are not touched. Change or delete them first, or the secret is saved again when you do."
)]
pub struct Args {
    /// Files or directories, in the workspace or saved from outside it
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Do not ask first
    #[arg(long, short)]
    yes: bool,
}

pub fn run(context: &Context, args: Args) -> Result<Exit> {
    let session = context.session()?;
    let (mut paths, mut outside) = (Vec::new(), Vec::new());
    for path in &args.paths {
        match context.path(&session, path) {
            Ok(inside) => paths.push(inside),
            Err(_) => outside.extend(RelPath::from_root(&context.locate_name(path)?)),
        }
    }
    session.authorize("purge history")?;
    let names = args.paths.iter().map(escape).collect::<Vec<_>>().join(", ");
    if !args.yes && (context.json || !output::can_ask()) {
        return Err(Error::usage("a purge cannot be undone, and there is no terminal to ask on", "add --yes"));
    }
    if !args.yes && !output::confirm(&format!("Erase all saved versions of {names}? This cannot be undone."))? {
        return Err(Error::refused("cancelled; nothing was erased", ""));
    }
    let Reply::Purged(purged) = session.call(Request::Purge { paths: paths.clone(), outside })? else {
        return Err(unexpected());
    };
    let history = session.history()?;
    let present: Vec<&RelPath> = paths.iter().filter(|path| matches!(history.live_meta(path), Ok(Some(_)))).collect();
    if context.json {
        let (copies, present): (Vec<_>, Vec<_>) =
            (purged.copies.iter().map(json_rel).collect(), present.into_iter().map(json_rel).collect());
        output::json(&json!({ "versions": purged.versions, "copies": copies, "still_in_workspace": present }));
    } else {
        println!(
            "Erased {} of {names}, and the command lines of the steps that changed them.",
            count(purged.versions, "saved version")
        );
        present.iter().for_each(|path| {
            println!("{path} is still in the workspace. Its present contents will be saved at its next change.")
        });
        if !purged.copies.is_empty() {
            println!("The history of these paths has some of the same bytes. Purge them too, to be rid of those:");
            output::list(purged.copies.iter().map(ToString::to_string), output::most_listed());
        }
    }
    Ok(Exit::complete_if(purged.copies.is_empty()))
}
