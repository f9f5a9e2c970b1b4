//! What all requests share, and the workspace that one of them is about.

use std::path::PathBuf;

use parking_lot::{Mutex, RwLock};

use super::address::{Address, Query};
use super::overview::Overview;
use crate::api::{self, Breadth, Workspace};
use crate::error::Result;

/// The page shows a whole workspace, whatever repository it was started in.
pub const EVERYWHERE: Breadth = Breadth {
    all: true,
    outside: false,
};

/// What the latest previews showed, by the stamp that each page has.
#[derive(Default)]
pub struct Previews {
    shown: std::collections::BTreeMap<u64, api::Shown>,
    last: u64,
}

impl Previews {
    /// To confirm an older one gives a new preview.
    const KEPT: u64 = 32;

    pub fn add(&mut self, shown: api::Shown) -> u64 {
        self.last += 1;
        self.shown.insert(self.last, shown);
        self.shown.remove(&self.last.saturating_sub(Self::KEPT));
        self.last
    }

    pub fn take(&mut self, stamp: u64) -> Option<api::Shown> {
        self.shown.remove(&stamp)
    }
}

pub struct App {
    /// Where it was started. That decides which workspace comes first.
    dir: PathBuf,
    /// The workspace of an address that names none. It stays the same, whatever becomes of its mount.
    usual: Mutex<Option<PathBuf>>,
    /// The agent that started it, if one did.
    pub agent: Option<String>,
    pub overview: Mutex<Overview>,
    pub previews: Mutex<Previews>,
    /// Held alone by an action. The daemon would take this process's other requests for the restore's own.
    pub turn: RwLock<()>,
}

/// One request, with the workspace that it is about.
pub struct Visit<'a> {
    pub app: &'a App,
    pub query: &'a Query,
    pub workspace: Workspace,
}

impl Visit<'_> {
    /// The preview of a `revert`, `restore` or `rewind`.
    pub fn action(&self, verb: &str) -> Address {
        self.to("preview").with("do", verb)
    }
    /// An address in the same workspace.
    pub fn to(&self, page: &'static str) -> Address {
        Address::of(page).with("w", self.workspace.place())
    }
}

impl App {
    pub fn new(dir: PathBuf) -> Self {
        let places = [dir.clone()]
            .into_iter()
            .chain(api::list().into_iter().map(|listed| listed.workspace.0));
        let agent = places
            .filter(|dir| api::is_covered(dir))
            .find_map(|dir| api::own_agent(&Workspace::open(&dir).ok()?).ok()?);
        Self {
            dir,
            usual: Mutex::default(),
            agent,
            overview: Mutex::default(),
            previews: Mutex::default(),
            turn: RwLock::default(),
        }
    }

    /// `query` with a workspace, unless nothing is covered yet.
    pub fn anchored(&self, query: Query) -> Query {
        if query.get("w").is_some() {
            return query;
        }
        let (mut all, mut usual) = (api::list(), self.usual.lock());
        all.retain(|listed| listed.covered_by.is_none());
        if !(all.iter()).any(|listed| Some(&listed.workspace.0) == usual.as_ref()) {
            let own = Workspace::open(&self.dir).map(|own| own.place().to_owned());
            let best = all.into_iter().min_by_key(|listed| {
                let is_around = self.dir.starts_with(&listed.workspace.0);
                (!is_around, listed.state != api::MountState::Mounted)
            });
            *usual = own.ok().or(best.map(|listed| listed.workspace.0));
        }
        match &*usual {
            Some(place) => query.with("w", place),
            None => query,
        }
    }

    /// `None` if the address has no workspace.
    pub fn visit<'a>(&'a self, query: &'a Query) -> Result<Option<Visit<'a>>> {
        let Some(dir) = query.path("w") else {
            return Ok(None);
        };
        Ok(Some(Visit {
            app: self,
            query,
            workspace: Workspace::open(&dir)?,
        }))
    }
}
