//! Every use case, once. A method takes options, and returns a report or an error.
//!
//! Invariant: nothing here prints or asks. A report is what `--json` prints; its fields that are
//! skipped there are for the other renderers.

mod backup;
mod bisect;
mod browse;
mod deleted;
mod diff;
mod doctor;
mod earlier;
mod edge;
mod error;
mod export;
mod forget;
mod groups;
mod hooks;
mod init;
mod log;
mod maintenance;
mod mount;
mod outside;
mod paths;
mod pathspec;
mod recording;
mod restore;
mod revert;
mod rewind;
mod rules;
mod run;
mod scope;
mod service;
mod show;
mod status;
mod steps;
mod timeline;
mod values;

use std::path::{Path, PathBuf};

pub use backup::*;
pub use bisect::*;

pub use deleted::*;
pub use diff::*;
pub use doctor::*;
pub use edge::*;
pub use error::UseError;
pub use export::*;
pub use forget::*;
pub use groups::*;
pub use hooks::*;
pub use init::*;
pub use log::*;
pub use maintenance::*;
pub use mount::*;
pub use pathspec::Unmatched;
pub use recording::*;
pub use restore::*;
pub use revert::*;
pub use rewind::*;
pub use rules::*;
pub use run::*;
pub use scope::{Breadth, ElsewhereReport};
pub use service::*;
pub use show::Version;
pub use status::*;
pub use steps::*;
pub use timeline::*;
pub use values::*;

pub use crate::agent::uncommitted::GuardKind;
pub use crate::agent::{Product, Tool};
pub use crate::history::patch::{Omission, Rendered};
pub use crate::history::text::Hunk;
pub use crate::host::MountOptions;
pub use crate::policy::Action;
pub use crate::policy::units::show_size;
pub use crate::rewind::merge::OnConflict;
pub use crate::rewind::revert::Cure;
pub use crate::store::baseline::Omitted;

use crate::baseline::CatchUp;
use crate::client::Client;
use crate::error::Result;
use crate::location::{Location, absolute};
use crate::policy::Settings;
use crate::protocol::Config;

const RECHECK_PATIENCE: std::time::Duration = std::time::Duration::from_millis(500);

/// A workspace, as seen from one directory in it.
pub struct Workspace {
    client: Client,
    /// Relative paths start here, and it decides which repository is meant.
    dir: PathBuf,
    /// Set if this is the history from before a larger mount took the directory over.
    successor: Option<Box<earlier::Successor>>,
    settings: std::cell::OnceCell<Settings>,
}

/// Hears how many of how many parts of a long job are done.
pub type Progress<'a> = &'a dyn Fn(usize, usize);

/// How a use case that did not fail ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Completion {
    Done,
    /// There were conflicts, damage, or paths that history cannot give. The report lists them.
    Incomplete,
    /// A check that was asked for did not pass.
    Failed,
    /// As the command that was run for the user did.
    Child(u8),
}

impl Completion {
    fn whole_if(is_whole: bool) -> Self {
        if is_whole {
            Self::Done
        } else {
            Self::Incomplete
        }
    }

    pub fn exit_code(self) -> u8 {
        match self {
            Self::Done => 0,
            Self::Failed => 1,
            Self::Incomplete => 3,
            Self::Child(code) => code,
        }
    }
}

pub trait Report: serde::Serialize {
    fn completion(&self) -> Completion {
        Completion::Done
    }
}

/// `path` as seen from `dir`, with its symlinks resolved.
pub fn locate(dir: &Path, path: &Path) -> Result<PathBuf> {
    absolute(&dir.join(path))
}

impl Workspace {
    /// Finds the workspace that holds `dir`.
    pub fn open(dir: &Path) -> Result<Self> {
        let dir = absolute(dir)?;
        Ok(Self::with(Client::open(Location::find(&dir)?)?, dir))
    }

    fn with(client: Client, dir: PathBuf) -> Self {
        Self {
            client,
            dir,
            successor: None,
            settings: Default::default(),
        }
    }

    /// The settings in force, which an agent cannot have changed.
    fn settings(&self) -> Result<Settings> {
        if let Some(known) = self.settings.get() {
            return Ok(known.clone());
        }
        let mut settings = Config::last_used(&self.location().layout).settings()?;
        if self.location().settings_source().is_anothers() {
            settings.distrust();
        }
        Ok(self.settings.get_or_init(|| settings).clone())
    }

    fn location(&self) -> &Location {
        &self.client.workspace
    }

    /// Where programs find the tree.
    pub fn place(&self) -> &Path {
        self.location().place()
    }

    /// A snapshot for reading, which holds no lock however long it is kept.
    fn snapshot(&self) -> Result<crate::history::History> {
        if let Some(successor) = &self.successor {
            return successor.history_of(&self.client);
        }
        let history = self.history();
        self.client.release();
        history
    }

    /// A snapshot that also has what the baseline knows of changes that did not pass the mount.
    /// Whoever only looks does not wait long for that.
    fn rechecked_snapshot(&self, is_needed: bool) -> Result<crate::history::History> {
        if self.successor.is_none() {
            let (goal, patience) = if is_needed {
                (CatchUp::RecheckedIfBlind, None)
            } else {
                (CatchUp::Rechecked, Some(RECHECK_PATIENCE))
            };
            self.client.catch_up(goal, patience)?;
        }
        self.snapshot()
    }

    fn history(&self) -> Result<crate::history::History> {
        let mut history = self.client.history()?;
        history.vantage = self.here();
        Ok(history)
    }
}

/// Whether a mount holds `dir`.
pub fn is_covered(dir: &Path) -> bool {
    Location::mounted_at(dir).is_some()
}

/// The pids of daemons that have been stopped. Whatever uses their mounts waits until they go on.
pub fn stopped_daemons() -> Vec<u32> {
    crate::client::stopped_daemons()
        .map(|stat| stat.id.pid)
        .collect()
}
