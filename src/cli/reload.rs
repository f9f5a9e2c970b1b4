use serde_json::json;

use super::output;
use super::{Context, Exit};
use crate::daemon::protocol::Request;
use crate::daemon::{Config, Session};
use crate::error::{Error, Result};

/// Have the daemon take up changed settings
#[derive(Debug, clap::Args)]
pub struct Args {
    /// Also replace the daemon's worker by the installed program. Nothing inside the mount notices
    #[arg(long)]
    restart: bool,
}

pub fn send_settings(session: &Session) -> Result<()> {
    session.call(Request::Reload(Config::of(&session.workspace)?)).map(drop)
}

pub fn run(context: &Context, args: Args) -> Result<Exit> {
    let session = context.session()?;
    send_settings(&session)?;
    // The old worker ends without an answer.
    if args.restart
        && let Err(refused @ Error::Refused(_)) = session.call(Request::Restart)
    {
        return Err(refused);
    }
    let info = session.info()?;
    if context.json {
        output::json(&json!({ "daemon_pid": session.is_served().then_some(info.pid), "version": info.version }));
    } else {
        println!(
            "The settings are in force{}.",
            if args.restart { format!(", in a new worker of release {}", info.version) } else { String::new() }
        );
    }
    Ok(Exit::Done)
}
