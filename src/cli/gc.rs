use serde_json::json;

use super::output;
use super::{Context, Exit};
use crate::daemon::protocol::Request;
use crate::error::{Error, Result};
use crate::history::History;
use crate::history::when::{When, parse};
use crate::policy::units::show_size;
use crate::sys::Timestamp;

/// Apply retention and the quota now
#[derive(Debug, clap::Args)]
pub struct Args {
    /// Also drop all history before this, for good. With `now`, all of it
    #[arg(long, value_name = "WHEN")]
    before: Option<String>,
    /// Do not ask first
    #[arg(long, short)]
    yes: bool,
}

pub fn run(context: &Context, args: Args) -> Result<Exit> {
    let mut session = context.session()?;
    // A plain time needs no index, which on a full disk may not be possible to bring up to date.
    let before = args.before.as_deref().map(|when| match parse(when, &Timestamp::now().zoned()) {
        Ok(When::Now) => Ok(Timestamp::now()),
        Ok(When::Time { time, .. }) if time <= Timestamp::now() => Ok(time),
        _ => Ok::<_, Error>(session.history()?.resolve(when)?.time),
    });
    let before = before.transpose()?;
    if let Some(time) = before.filter(|_| !args.yes && !context.json && output::can_ask())
        && !output::confirm(&format!("Drop all history before {time}? This cannot be undone."))?
    {
        return Err(Error::refused("cancelled; nothing was dropped", ""));
    }
    session.discard_up_to = before;
    let layout = &session.workspace.layout;
    let was = layout.disk_use();
    session.call(Request::Collect { before })?;
    let start = History::open(layout, None, Timestamp::now())?.base.start.time;
    session.release();
    let now = layout.disk_use();
    if context.json {
        output::json(&json!({ "store_bytes_before": was, "store_bytes": now, "history_start": start.exact() }));
    } else {
        println!("The store went from {} to {}. History starts at {start}.", show_size(was), show_size(now));
    }
    Ok(Exit::Done)
}
