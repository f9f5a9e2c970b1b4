//! The options of a mount, and starting a daemon with them.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use super::error::MountError;
use super::programs::program;
use crate::error::{Context, Error, Result};
use crate::location::{Location, MountKind, absolute};
use crate::policy::{Durability, Settings};
use crate::wire;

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
    /// The usual ones for `dir`.
    pub fn of(dir: PathBuf) -> Self {
        Self {
            dir: Some(dir),
            ..Self::default()
        }
    }
    /// Under sudo, the home is that of whoever ran it.
    pub fn directory(&self) -> PathBuf {
        let invoker = || crate::sys::user::home_of_name(&std::env::var("SUDO_USER").ok()?);
        match &self.dir {
            Some(dir) => dir.clone(),
            None if self.home => invoker().unwrap_or_else(crate::sys::home),
            None => ".".into(),
        }
    }

    pub fn kind(&self, system: bool) -> MountKind {
        match () {
            () if self.home => MountKind::Home,
            () if system => MountKind::System,
            () => MountKind::Own,
        }
    }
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
    let receive = || wire::receive::<wire::Answer<()>>(child.stdout.as_mut()?).ok();
    let report = crate::wait::during(
        "the daemon to open the store and recover its journal",
        receive,
    );
    report
        .ok_or(MountError::EndedEarly)?
        .map_err(Error::Refused)
}

/// The command line that runs a daemon with these options.
pub fn command(options: &MountOptions) -> std::process::Command {
    let mut command = std::process::Command::new(program("overlayd"));
    if let Some(dir) = &options.dir {
        // An absolute path cannot be taken for an option.
        command.arg(absolute(dir).unwrap_or_else(|_| dir.clone()));
    }
    for (flag, path) in [("--at=", &options.at), ("--store=", &options.store)] {
        let word = |path: &Path| OsString::from_iter([flag.as_ref(), path.as_os_str()]);
        command.args(path.as_deref().map(word));
    }
    command.args(options.quota.map(|bytes| format!("--quota={bytes}")));
    command.args(options.durability.map(|level| match level {
        Durability::Strict => "--durability=strict",
        Durability::Default => "--durability=default",
    }));
    command.args(options.allow_other.then_some("--allow-other"));
    command.args(options.home.then_some("--home"));
    command
}

/// A file that exists from when a home is covered until its daemon ends in order, or the machine does.
pub fn cover_mark(home: &Path) -> PathBuf {
    Path::new("/run/overlayctl").join(Location::name_of(home))
}
