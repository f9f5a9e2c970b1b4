//! A workspace as a command holds it: its client, its settings and snapshots of its history.

use crate::baseline::CatchUp;
use crate::client::Client;
use crate::error::Result;
use crate::location::{Location, absolute};
use crate::policy::Settings;
use crate::protocol::Config;
use std::path::{Path, PathBuf};

use crate::history::History;
use crate::protocol::Request;
use crate::sys::RelPath;

const RECHECK_PATIENCE: std::time::Duration = std::time::Duration::from_millis(500);

/// A workspace, as seen from one directory in it.
pub struct Workspace {
    pub(in crate::api) client: Client,
    /// Relative paths start here, and it decides which repository is meant.
    pub(in crate::api) dir: PathBuf,
    /// Set if this is the history from before a larger mount took the directory over.
    pub(in crate::api) successor: Option<Box<Successor>>,
    pub(super) settings: std::cell::OnceCell<Settings>,
    /// Whether `--all` too leaves out what `spare` rules cover.
    pub(super) always_spares: bool,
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

    pub(in crate::api) fn with(client: Client, dir: PathBuf) -> Self {
        Self {
            client,
            dir,
            successor: None,
            settings: Default::default(),
            always_spares: false,
        }
    }

    /// For a view of all repositories at once, which agrees with that of each: what `spare` rules
    /// cover, such as an agent's own records, is nobody's work.
    pub fn without_spared(self) -> Self {
        Self {
            always_spares: true,
            ..self
        }
    }

    /// The settings in force, which an agent cannot have changed.
    pub(in crate::api) fn settings(&self) -> Result<Settings> {
        if let Some(known) = self.settings.get() {
            return Ok(known.clone());
        }
        let mut settings = Config::last_used(&self.location().layout).settings()?;
        if self.location().settings_source().is_anothers() {
            settings.distrust();
        }
        Ok(self.settings.get_or_init(|| settings).clone())
    }

    pub(in crate::api) fn location(&self) -> &Location {
        &self.client.workspace
    }

    /// Where programs find the tree.
    pub fn place(&self) -> &Path {
        self.location().place()
    }

    /// Where programs find a path of the tree.
    pub(in crate::api) fn place_of(&self, path: &RelPath) -> PathBuf {
        self.place().join(path.as_path()).components().collect()
    }

    /// A snapshot for reading, which holds no lock however long it is kept.
    pub(in crate::api) fn snapshot(&self) -> Result<History> {
        if let Some(successor) = &self.successor {
            return successor.history_of(&self.client);
        }
        let history = self.history();
        self.client.release();
        history
    }

    /// A snapshot that also has what the baseline knows of changes that did not pass the mount.
    /// Whoever only looks does not wait long for that.
    pub(in crate::api) fn rechecked_snapshot(&self, is_needed: bool) -> Result<History> {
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

    pub(in crate::api) fn history(&self) -> Result<History> {
        let mut history = self.client.history()?;
        history.vantage = self.here();
        Ok(history)
    }

    pub(in crate::api) fn here(&self) -> RelPath {
        self.location().relative(&self.dir).unwrap_or_default()
    }

    /// The workspace that changes are made in.
    pub(in crate::api) fn acting(&self) -> &Self {
        self.successor
            .as_ref()
            .map_or(self, |successor| &successor.workspace)
    }

    /// Call before a question, so that with nothing mounted it does not keep the store locked.
    pub fn pause(&self) {
        self.acting().client.release();
    }
}

/// The workspace that has taken a project over.
pub(in crate::api) struct Successor {
    pub workspace: Workspace,
    /// Where the project is in it now, and where it was at first.
    pub now: RelPath,
    pub then: RelPath,
}

impl Successor {
    pub fn history_of(&self, earlier: &Client) -> Result<History> {
        let layout = &earlier.workspace.layout;
        if std::fs::read_dir(layout.journal()).is_ok_and(|mut segments| segments.next().is_some()) {
            earlier.call(Request::Sync)?;
            earlier.release();
        }
        self.workspace.snapshot()?.preceded_by(layout, &self.then)
    }
}
