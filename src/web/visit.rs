//! What all requests share, and the workspace that one of them is about.

use std::path::PathBuf;

use maud::{Markup, html};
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

/// The latest few things that pages refer to by a number.
pub struct Recent<T> {
    kept: std::collections::BTreeMap<u64, T>,
    last: u64,
}

impl<T> Recent<T> {
    const KEPT: u64 = 32;

    fn new() -> Mutex<Self> {
        let kept = Default::default();
        Mutex::new(Self { kept, last: 0 })
    }

    pub fn add(&mut self, item: T) -> u64 {
        self.last += 1;
        self.kept.insert(self.last, item);
        self.kept.remove(&self.last.saturating_sub(Self::KEPT));
        self.last
    }

    pub fn take(&mut self, number: u64) -> Option<T> {
        self.kept.remove(&number)
    }
}

/// What has become of an action. The page that it leads to has it at the top.
pub struct Notice {
    pub headline: String,
    /// The step that it became, and what taking that back is called.
    pub step: Option<(api::StepName, &'static str)>,
    pub is_whole: bool,
    pub details: Markup,
}

impl Notice {
    /// Of an action that has become no step.
    pub fn plain(headline: String, details: Markup) -> Self {
        Self {
            headline,
            step: None,
            is_whole: true,
            details,
        }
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
    /// What each preview showed. To confirm an older one gives a new preview.
    pub previews: Mutex<Recent<api::Shown>>,
    pub notices: Mutex<Recent<Notice>>,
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

    /// The one that the address names. `is_undone` if its step has been taken back since.
    pub fn notice(&self, is_undone: bool) -> Markup {
        let notices = self.app.notices.lock();
        html! {
            @if let Some(notice) = self.query.parsed("done").and_then(|number| notices.kept.get(&number)) {
                @match notice.step {
                    Some((step, _)) if is_undone => p.banner role="status" { "Step " (step.to_string()) " has been undone since." },
                    step => {
                        div.banner.good[notice.is_whole].warn[!notice.is_whole] role="status" {
                            span { (notice.headline) }
                            @if let Some((step, verb)) = step {
                                form method="post" action=(self.action("revert").and("id", step).with("undo", "1")) { button.primary data-key="u" { (verb) } }
                            }
                        }
                        (notice.details)
                    }
                }
            }
        }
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
            previews: Recent::new(),
            notices: Recent::new(),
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
