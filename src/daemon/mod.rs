//! The life of a mount.
//!
//! `overlayd` is two processes. The supervisor holds the FUSE connection, the store's lock and the
//! socket, and does little else. The worker serves, and can die or be replaced without the
//! programs inside the mount noticing.

pub mod boot_order;
mod bypass;
mod error;
pub mod exposure;
mod janitor;
pub mod logins;
pub mod nested;
pub mod preflight;
pub mod programs;
mod sandboxes;
pub mod service;
mod supervisor;
pub mod systemd;
mod worker;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::Parser;

pub use error::{MountError, RequestError};

use crate::error::{Context, Error, Result};
use crate::location::{Location, MountKind, absolute};
use crate::policy::{Durability, Settings};
use crate::protocol;
use crate::store::Layout;
use crate::sys::{escape, mount};

/// What `overlayd` and `overlayctl mount` both take.
#[derive(Debug, Default, Clone, clap::Args)]
pub struct MountOptions {
    /// The directory to cover [default: the current one]
    pub dir: Option<PathBuf>,
    /// Mount here instead of over DIR itself
    #[arg(long, value_name = "MOUNTPOINT")]
    pub at: Option<PathBuf>,
    /// Keep history here instead of under $XDG_STATE_HOME/overlayctl
    #[arg(long, value_name = "PATH")]
    pub store: Option<PathBuf>,
    /// The most that the store may take, such as 20G
    #[arg(long, value_name = "SIZE", value_parser = Settings::parse_quota)]
    pub quota: Option<u64>,
    /// When the journal is synced to disk
    #[arg(long, value_enum)]
    pub durability: Option<Durability>,
    /// Let other users and containers into the mount; the kernel checks their permissions
    #[arg(long)]
    pub allow_other: bool,
    /// Cover a whole home, by default your own. It needs root, and keeps history under /var/lib/overlayctl
    #[arg(long, conflicts_with = "at")]
    pub home: bool,
}

impl MountOptions {
    /// Under sudo, the home is that of whoever ran it.
    pub fn directory(&self) -> PathBuf {
        let invoker = || {
            Some(
                nix::unistd::User::from_name(&std::env::var("SUDO_USER").ok()?)
                    .ok()??
                    .dir,
            )
        };
        self.dir.clone().unwrap_or_else(|| {
            if self.home {
                invoker().unwrap_or_else(crate::sys::home)
            } else {
                ".".into()
            }
        })
    }

    pub fn kind(&self, system: bool) -> MountKind {
        match () {
            () if self.home => MountKind::Home,
            () if system => MountKind::System,
            () => MountKind::Own,
        }
    }
}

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
    role: Option<Role>,
    #[arg(long, hide = true)]
    bind: Vec<PathBuf>,
}

/// The ways in which RewindFS starts `overlayd` itself.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Role {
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
    let dir = arguments.mount.dir.clone().unwrap_or_else(|| ".".into());
    let done = match arguments.role {
        _ if arguments.clear => absolute(&dir)
            .and_then(|dir| preflight::clear_dead_mount(&dir))
            .map(|_| ExitCode::SUCCESS),
        Some(Role::Worker) => worker::run(),
        Some(Role::Flush) => {
            mount::mounts()
                .iter()
                .flatten()
                .filter(|mount| mount.point == dir)
                .for_each(mount::Mount::flush_mappings);
            Ok(ExitCode::SUCCESS)
        }
        Some(Role::Uncover) => nested::uncover(&dir)
            .context(format_args!("cannot unmount {}", escape(&dir)))
            .map(|()| ExitCode::SUCCESS),
        Some(Role::Probe) => {
            let worker = std::os::unix::process::parent_id();
            while std::os::unix::process::parent_id() == worker
                && nix::sys::statfs::statfs(&dir).is_ok()
            {}
            Ok(ExitCode::SUCCESS)
        }
        Some(Role::Finish) => finish_restore(&dir).map(|()| ExitCode::SUCCESS),
        Some(Role::Janitor) => janitor::run(
            &dir,
            &Layout::new(arguments.mount.store.clone().unwrap_or_default()),
        ),
        Some(Role::Backup) => crate::backup::serve().map(|()| ExitCode::SUCCESS),
        Some(Role::Bind) => bypass::run(&dir, &arguments.bind),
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

/// A file that exists from when a home is covered until its daemon ends in order, or the machine does.
pub fn cover_mark(home: &Path) -> PathBuf {
    Path::new("/run/overlayctl").join(Location::name_of(home))
}

/// `overlayd`, which is installed beside `overlayctl`.
pub fn program(name: &str) -> PathBuf {
    std::env::current_exe()
        .ok()
        .map(|own| own.with_file_name(name))
        .filter(|path| path.exists())
        .unwrap_or_else(|| name.into())
}

/// Starts a daemon in the background, and returns once it serves.
pub fn start(options: &MountOptions) -> Result<()> {
    use std::process::Stdio;
    let mut command = command(options);
    let spawned = command
        .args(["--role", "background"])
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn();
    let mut child =
        spawned.context("cannot run overlayd, which must be beside overlayctl or on the PATH")?;
    let report = crate::wait::during(
        "the daemon to open the store and recover its journal",
        || {
            child
                .stdout
                .as_mut()
                .and_then(|out| protocol::receive::<protocol::Answer<()>>(out).ok())
        },
    );
    report
        .ok_or(MountError::EndedEarly)?
        .map_err(Error::Refused)
}

/// The command line that runs a daemon with these options.
pub fn command(options: &MountOptions) -> std::process::Command {
    let mut command = std::process::Command::new(program("overlayd"));
    // An absolute path cannot be taken for an option.
    command.args(
        options
            .dir
            .iter()
            .map(|dir| absolute(dir).unwrap_or_else(|_| dir.clone())),
    );
    for (flag, path) in [("--at=", &options.at), ("--store=", &options.store)] {
        command.args(path.iter().map(|path| {
            [flag.as_ref(), path.as_os_str()]
                .into_iter()
                .collect::<std::ffi::OsString>()
        }));
    }
    command.args(options.quota.map(|bytes| format!("--quota={bytes}")));
    command.args(options.durability.map(|level| {
        if level == Durability::Strict {
            "--durability=strict"
        } else {
            "--durability=default"
        }
    }));
    command.args(options.allow_other.then_some("--allow-other"));
    command.args(options.home.then_some("--home"));
    command
}

/// For a command that has opened the store itself.
fn installed_backup_helper() -> std::process::Command {
    let mut command = std::process::Command::new(program("overlayd"));
    command.args(["--role", "backup"]);
    command
}

/// This very program, even if its file has been replaced or lies under the mount.
fn own_program(role: &str) -> std::process::Command {
    use std::os::unix::process::CommandExt;
    let mut command = std::process::Command::new("/proc/self/exe");
    command
        .arg0("overlayd")
        .args(["--role", role])
        .stdin(std::process::Stdio::null())
        .stdout(std::process::Stdio::null());
    command
}
