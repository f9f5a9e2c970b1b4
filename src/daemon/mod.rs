//! The life of a mount.
//!
//! `overlayd` is two processes. The supervisor holds the FUSE connection, the store's lock and the
//! socket, and does little else. The worker serves, and can die or be replaced without the
//! programs inside the mount noticing.

mod beneath;
mod bypass;
mod janitor;
mod prepare;
mod sandboxes;
mod supervisor;
mod worker;
mod worktrees;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::Parser;

use crate::error::{Context, Result};
use crate::host::{MountOptions, nested};
use crate::location::absolute;
use crate::store::Layout;
use crate::sys::{self, escape, mount};

/// Covers a directory and saves what each change destroys. `overlayctl mount` starts it for you.
#[derive(Debug, Parser)]
#[command(name = "overlayd", version)]
pub struct DaemonArguments {
    #[command(flatten)]
    mount: MountOptions,
    /// Serve the directory's owner as root, from a store under /var/lib that only root can change
    #[arg(long, conflicts_with = "store")]
    system: bool,
    /// Uncover DIR if its daemon has died, and exit
    #[arg(long)]
    clear: bool,
    #[arg(long, hide = true, value_enum)]
    role: Option<DaemonRole>,
    #[arg(long, hide = true)]
    bind: Vec<PathBuf>,
}

/// The ways in which RewindFS starts `overlayd` itself.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum DaemonRole {
    /// A supervisor that leaves the terminal, and reports on standard output once it serves.
    Background,
    Worker,
    /// Writes back a mount's shared mappings. A daemon must not use its own mount, here or for
    /// the next two: killed while it waited there, it could never exit.
    Flush,
    Uncover,
    /// Asks a mount for its size over and over, so that its daemon has requests to read.
    Probe,
    /// Finishes a rewind whose process has died.
    Finish,
    /// Makes the backups of one target.
    Backup,
    /// Uncovers a home whose daemon has died or been stopped.
    Janitor,
    /// Binds directories of the real tree, which is its standard input, over their places in the mount.
    Bind,
    /// Mounts a worktree that lies outside the workspace, or all such.
    CoverWorktrees,
    UncoverWorktrees,
}

/// `finish_restore` is given the mount point.
pub fn main(finish_restore: fn(&Path) -> Result<()>) -> ExitCode {
    let arguments = DaemonArguments::parse();
    init_logging();
    // A thread that dies alone could leave a request unanswered. The supervisor starts a new worker instead.
    std::panic::set_hook(Box::new(|panic| {
        tracing::error!("{panic}");
        std::process::abort()
    }));
    let MountOptions { dir, store, .. } = arguments.mount.clone();
    let dir = dir.unwrap_or_else(|| ".".into());
    let done = match arguments.role {
        _ if arguments.clear => absolute(&dir)
            .and_then(|dir| worktrees::clear_dead_mounts(&dir))
            .map(|()| ExitCode::SUCCESS),
        Some(DaemonRole::Worker) => worker::run(),
        Some(DaemonRole::Flush) => {
            mount::mounts()
                .iter()
                .flatten()
                .filter(|mount| mount.point == dir)
                .for_each(mount::Mount::flush_mappings);
            Ok(ExitCode::SUCCESS)
        }
        Some(DaemonRole::Uncover) => nested::uncover(&dir)
            .context(format_args!("cannot unmount {}", escape(&dir)))
            .map(|()| ExitCode::SUCCESS),
        Some(DaemonRole::Probe) => {
            let worker = std::os::unix::process::parent_id();
            while std::os::unix::process::parent_id() == worker && sys::mount::ask(&dir).is_ok() {}
            Ok(ExitCode::SUCCESS)
        }
        Some(DaemonRole::Finish) => finish_restore(&dir).map(|()| ExitCode::SUCCESS),
        Some(DaemonRole::Janitor) => janitor::run(&dir, &Layout::new(store.unwrap_or_default())),
        Some(DaemonRole::Backup) => crate::backup::serve().map(|()| ExitCode::SUCCESS),
        Some(DaemonRole::Bind) => bypass::run(&dir, &arguments.bind),
        Some(DaemonRole::CoverWorktrees) => {
            worktrees::cover_all(&store.unwrap_or_default(), arguments.mount.dir)
        }
        Some(DaemonRole::UncoverWorktrees) => worktrees::uncover_all(&store.unwrap_or_default()),
        background => supervisor::run(
            &arguments.mount,
            arguments.mount.kind(arguments.system),
            background.is_some(),
        ),
    };
    done.unwrap_or_else(|err| {
        let refusal = err.into_message();
        tracing::error!(hint = refusal.hint, "{}", refusal.cause);
        ExitCode::FAILURE
    })
}

fn init_logging() {
    use std::io::IsTerminal;
    use tracing_subscriber::filter::{LevelFilter, Targets};
    use tracing_subscriber::prelude::*;
    // fuser warns of each operation that is left to the kernel on purpose.
    let usual = || {
        Targets::new()
            .with_default(LevelFilter::INFO)
            .with_target("fuser", LevelFilter::ERROR)
    };
    let filter = std::env::var("OVERLAYD_LOG")
        .ok()
        .and_then(|targets| targets.parse().ok())
        .unwrap_or_else(usual);
    let most = filter
        .iter()
        .map(|(_, level)| level)
        .chain(filter.default_level())
        .max()
        .unwrap_or(LevelFilter::OFF);
    let journal = std::env::var_os("JOURNAL_STREAM")
        .filter(|_| std::env::var_os("NOTIFY_SOCKET").is_some())
        .and_then(|_| tracing_journald::layer().ok());
    let journal = journal.map(|layer| {
        layer
            .with_field_prefix(None)
            .with_syslog_identifier("overlayd".into())
    });
    let text = journal.is_none().then(|| {
        tracing_subscriber::fmt::layer()
            .with_writer(std::io::stderr)
            .with_ansi(std::io::stderr().is_terminal())
            .log_internal_errors(false)
    });
    _ = tracing_subscriber::registry()
        .with(most)
        .with(filter)
        .with(journal)
        .with(text)
        .try_init();
}
