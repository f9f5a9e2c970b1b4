//! `ui`.

use serde::Serialize;

use super::Cli;
use crate::api::{Completion, Report};
use crate::error::Result;
use crate::render::{Out, Render};
use crate::web::Server;

/// Show the timeline of all your workspaces in the browser, and take things back there
#[derive(Debug, clap::Args)]
#[command(
    after_help = "It listens on loopback only, until Ctrl-C. From another machine, use: ssh -L PORT:127.0.0.1:PORT HOST"
)]
pub struct UiArgs {
    /// Listen on this port [default: any free one]
    #[arg(long, value_name = "N")]
    port: Option<u16>,
    /// Only print the address
    #[arg(long)]
    no_open: bool,
}

#[derive(Serialize)]
struct Listening {
    url: String,
    port: u16,
}

impl Report for Listening {}

impl Render for Listening {
    fn render(&self, out: &mut Out<'_>) {
        out.line(&self.url);
    }

    fn remark(&self, err: &mut Out<'_>) {
        err.line("Whoever has this address can read and change your files. Ctrl-C ends it.");
        if std::env::var_os("SSH_CONNECTION").is_some() {
            err.line(format_args!(
                "On your own machine, first run: ssh -N -L {0}:127.0.0.1:{0} HOST",
                self.port
            ));
        }
    }
}

pub fn run(cli: &Cli, args: &UiArgs) -> Result<Completion> {
    let server = Server::bind(cli.dir.clone(), args.port.unwrap_or(0))?;
    cli.show(&Listening {
        url: server.address(),
        port: server.port,
    })?;
    // Without a screen, a browser would take over the terminal.
    if !args.no_open
        && ["DISPLAY", "WAYLAND_DISPLAY", "BROWSER"]
            .iter()
            .any(|name| std::env::var_os(name).is_some())
    {
        server.open_browser()?;
    }
    server.serve().map(|()| Completion::Done)
}
