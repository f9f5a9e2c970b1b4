//! `overlayctl ui`: history in the browser. Pages are made here from the API's reports, and one
//! script adds the timeline and the keys. Every action is a restore that a command could make too.

mod access;
mod actions;
mod activity;
mod address;
mod changes;
mod code;
mod files;
mod overview;
mod page;
mod search;
mod server;

pub use server::Server;

use std::path::PathBuf;

use maud::Markup;
use parking_lot::{Mutex, RwLock};

use crate::api::{self, Version, Workspace};
use crate::error::{Result, causes};
use crate::sys::Escaped;
use address::{Address, Query};

causes! {
    enum WebError {
        NoSuchPage => "there is no such page", "go back to the timeline", usage;
        BadParameter { name: &'static str } => "the address has no valid `{name}`", "go back to the timeline", usage;
        NoSuchChange { path: Escaped } => "{path} is not among those changes", "open them again";
        NoLongerTheAgent { agent: Escaped } => "the agent {agent} started this page, and its work is over", "run `overlayctl ui` yourself";
        PortInUse { port: u16 } => "port {port} is in use", "choose another with --port, or leave that out";
    }
}

/// Each one's name, media type and text.
const ASSETS: [(&str, &str, &str); 4] = [
    ("app.js", "text/javascript", include_str!("assets/app.js")),
    (
        "timeline.js",
        "text/javascript",
        include_str!("assets/timeline.js"),
    ),
    ("app.css", "text/css", include_str!("assets/app.css")),
    ("icon.svg", "image/svg+xml", include_str!("assets/icon.svg")),
];

/// What a request is answered with.
enum Answer {
    Page {
        title: String,
        main: Markup,
    },
    /// A part of a page, for the script to put in.
    Fragment(Markup),
    Json(serde_json::Value),
    Asset {
        kind: &'static str,
        text: &'static str,
    },
    File {
        name: PathBuf,
        version: Box<Version>,
    },
    Redirect(String),
}

struct App {
    /// Where it was started. That decides which workspace comes first.
    dir: PathBuf,
    /// The agent that started it, if one did.
    agent: Option<String>,
    overview: Mutex<overview::Overview>,
    /// Held alone by an action. The daemon would take this process's other requests for the restore's own.
    turn: RwLock<()>,
}

/// One request, with the workspace that it is about.
struct Visit<'a> {
    app: &'a App,
    query: &'a Query,
    workspace: Workspace,
}

impl Visit<'_> {
    /// An address in the same workspace.
    fn to(&self, page: &'static str) -> Address {
        Address::of(page).with("w", self.workspace.place())
    }
}

impl App {
    fn new(dir: PathBuf) -> Self {
        let places = [dir.clone()]
            .into_iter()
            .chain(api::list().into_iter().map(|listed| listed.workspace.0));
        let agent = places
            .filter(|dir| api::is_covered(dir))
            .find_map(|dir| api::own_agent(&Workspace::open(&dir).ok()?).ok()?);
        Self {
            dir,
            agent,
            overview: Mutex::default(),
            turn: RwLock::default(),
        }
    }

    fn visit<'a>(&'a self, query: &'a Query) -> Result<Option<Visit<'a>>> {
        let first = || {
            let mut all = api::list();
            all.sort_by_key(|listed| listed.state != api::MountState::Mounted);
            Workspace::open(&self.dir)
                .map(|own| own.place().to_owned())
                .ok()
                .or(all.into_iter().next().map(|listed| listed.workspace.0))
        };
        let Some(dir) = query.path("w").or_else(first) else {
            return Ok(None);
        };
        Ok(Some(Visit {
            app: self,
            query,
            workspace: Workspace::open(&dir)?,
        }))
    }

    fn answer(&self, page: &str, query: &Query, is_post: bool) -> Result<Answer> {
        let _turn = if is_post {
            (None, Some(self.turn.write()))
        } else {
            (Some(self.turn.read()), None)
        };
        if !is_post {
            if let Some(&(_, kind, text)) = ASSETS.iter().find(|(name, ..)| *name == page) {
                return Ok(Answer::Asset { kind, text });
            }
            if page == "timeline" {
                return Ok(Answer::Json(self.overview.lock().report(query)));
            }
        }
        let Some(visit) = self.visit(query)? else {
            return Ok(page::welcome());
        };
        match (page, is_post) {
            ("", false) => visit.activity(),
            ("work", false) => visit.work(),
            ("span", false) => visit.span(),
            ("patch", false) => visit.patch(),
            ("files", false) => visit.directory(),
            ("file", false) => visit.file(),
            ("raw", false) => visit.raw(),
            ("deleted", false) => visit.deleted(),
            ("search", false) => visit.search(),
            ("search-text", false) => visit.search_text(),
            ("preview", false) => visit.preview(),
            ("preview", true) => visit.act(),
            _ => Err(WebError::NoSuchPage.into()),
        }
    }
}
