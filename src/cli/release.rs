use serde_json::json;

use super::{Context, Exit, output};
use crate::daemon::protocol::{Reply, Request};
use crate::error::Result;
use crate::sys::escape;

pub fn run(context: &Context) -> Result<Exit> {
    let Reply::Released(agents) = context.session()?.call(Request::ReleaseBrake)? else {
        return Err(crate::daemon::unexpected());
    };
    if context.json {
        output::json(&json!({ "released": agents }));
    } else if agents.is_empty() {
        println!("The brake has stopped no agent.");
    } else {
        agents.iter().for_each(|agent| println!("{} may delete files again.", escape(agent)));
    }
    Ok(Exit::Done)
}
