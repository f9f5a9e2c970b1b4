use serde_json::json;

use super::output::{self, quoted};
use super::{Context, Exit};
use crate::daemon::Session;
use crate::daemon::protocol::{Reply, Request};
use crate::error::Result;
use crate::store::Instant;

/// Name this instant, to rewind to it later
#[derive(Debug, clap::Args)]
pub struct Args {
    /// A name that has been used before moves to this instant [default: a numbered one]
    name: Option<String>,
}

pub fn set(session: &Session, name: Option<String>) -> Result<(String, Instant)> {
    session.flush_mappings();
    let Reply::Checkpoint { name, at, was } = session.call(Request::Checkpoint { name })? else {
        return Err(crate::daemon::unexpected());
    };
    if let Some(was) = was {
        output::warn(format_args!("the checkpoint {} has moved here from {}", quoted(&name), was.exact()));
    }
    Ok((name, at))
}

pub fn run(context: &Context, args: Args) -> Result<Exit> {
    let (name, at) = set(&context.session()?, args.name)?;
    if context.json {
        output::json(&json!({ "name": name, "time": at.time.exact() }));
    } else {
        println!("Checkpoint {0} is {1}. To come back: overlayctl rewind {0}", quoted(&name), at.time);
    }
    Ok(Exit::Done)
}
