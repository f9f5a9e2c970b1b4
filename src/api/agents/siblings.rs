//! Keeps a tool call with its prompt in the project's other checkouts, where those have mounts of their own.
//!
//! None of this may fail a call: those mounts save its changes in any case.

use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::agent::Tool;
use crate::api::mounts::served;
use crate::client::Client;
use crate::location::{Location, absolute};
use crate::protocol::{AgentNews, Reply, Request};
use crate::recorder::{Errand, ToolCall};
use crate::sys;

const PATIENCE: Duration = Duration::from_millis(250);
/// Following symlinks asks the mount about each name.
const MOST_WORDS: usize = 100;

pub(super) struct Siblings(Vec<Location>);

fn tell(location: &Location, news: AgentNews) -> Option<Reply> {
    let client = served(location.clone())?;
    client.patience.set(Some(PATIENCE));
    client.call(Request::Agent(news)).ok()
}

fn errand_in(reply: Option<Reply>) -> Option<Errand> {
    match reply? {
        Reply::Errand(errand) => errand,
        _ => None,
    }
}

fn own_errand(own: &Client, call: &ToolCall) -> Option<Errand> {
    errand_in(
        own.call(Request::Agent(AgentNews::ErrandOf(call.clone())))
            .ok(),
    )
}

/// The words of a call that may lead out of `dir`, as paths.
fn paths_in(tool: &Tool, dir: &Path) -> Vec<PathBuf> {
    let script = tool.script().unwrap_or_default();
    let mut words = Vec::from_iter(tool.directory().map(String::from));
    let dir = dir.join(tool.directory().unwrap_or_default());
    let quoted = shlex::split(&script).into_iter().flatten();
    words.extend(tool.files());
    words.extend(quoted.map(|word| word.trim_end_matches(';').into()));
    words.extend(
        script
            .split(|it: char| it.is_whitespace() || ";&|()<>\"'=".contains(it))
            .map(Into::into),
    );
    let path = |word: &String| match word.strip_prefix("~/").or(word.strip_prefix("$HOME/")) {
        Some(rest) => Some(sys::home().join(rest)),
        None => (word.starts_with('/') || word.contains("..")).then(|| dir.join(word)),
    };
    let paths = words.iter().filter_map(path).take(MOST_WORDS);
    paths.filter_map(|path| absolute(&path).ok()).collect()
}

impl Siblings {
    pub fn of(own: &Location) -> Self {
        let mounts = own.mounts_of_project().into_iter();
        Self(
            mounts
                .filter_map(|it| Location::mounted_at(&it.point))
                .collect(),
        )
    }

    /// What a call is for, if its agent has come here from one of these, and has had no prompt here since.
    pub fn errand(&self, own: &Client, call: &ToolCall, started_in: &[PathBuf]) -> Option<Errand> {
        let origin = self.holding(started_in).next()?;
        let errand = errand_in(tell(origin, AgentNews::ErrandOf(call.clone())))?;
        let is_latest = own_errand(own, call).is_none_or(|own| own.prompt <= errand.prompt);
        is_latest.then_some(errand)
    }

    fn holding(&self, paths: &[PathBuf]) -> impl Iterator<Item = &Location> {
        let all = self.0.iter();
        all.filter(|it| paths.iter().any(|path| path.starts_with(it.place())))
    }

    /// Announces a call that is open in `own` to those that it names.
    pub fn visit(&self, own: &Client, (tool, dir): (&Tool, &Path), call: &ToolCall) {
        if self.0.is_empty() {
            return;
        }
        for sibling in self.holding(&paths_in(tool, dir)) {
            let Some(errand) = own_errand(own, call) else {
                return;
            };
            let is_visit = true;
            tell(
                sibling,
                AgentNews::BeginErrand(call.clone(), Errand { is_visit, ..errand }),
            );
        }
    }

    /// A call may have begun in any of them. With no `id`, the turn has ended.
    pub fn leave(&self, conversation: &str, id: Option<&str>) {
        for sibling in &self.0 {
            let (conversation, id) = (conversation.into(), id.map(Into::into));
            tell(sibling, AgentNews::Leave { conversation, id });
        }
    }
}
