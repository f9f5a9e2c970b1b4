//! Making a fork, the list of them, and one or two with what they have changed.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use maud::{Markup, html};

use super::actions::resume_note;
use super::address::Address;
use super::changes::{FILES_PER_PAGE, OPEN_FILES, diff_of_fork, of_change};
use super::error::WebError;
use super::page::{self, PageAnswer};
use super::visit::{Notice, Visit};
use crate::api::{
    self, ChangeReport, Completion, ForkOptions, ForkReport, ListedFork, Report, WorkName,
    Workspace,
};
use crate::error::{ErrorMessage, Result};
use crate::render::log::amount;
use crate::render::{count, few};
use crate::sys::escape;

fn name(fork: &ListedFork) -> String {
    escape(fork.directory.0.file_name().unwrap_or_default())
}

/// A directory beside `origin` that is not there yet.
fn vacant_place(origin: &Path, id: WorkName) -> PathBuf {
    let named = |suffix: String| {
        let mut name = origin.as_os_str().to_owned();
        name.push(format!("-{id}{suffix}"));
        PathBuf::from(name)
    };
    let mut places = std::iter::once(String::new())
        .chain((2..).map(|n| format!("-{n}")))
        .map(named);
    places
        .find(|place| place.symlink_metadata().is_err())
        .unwrap_or_default()
}

fn facts(fork: &ListedFork) -> Markup {
    html! {
        span.outline.dim {
            span { "of " (page::short(&fork.origin.0)) " at " (page::time(fork.time)) @if fork.when != "now" { " (" (fork.when) ")" } }
            @if let Some(branch) = &fork.branch { span { "branch " code { (branch) } } }
            @if let Some(time) = fork.merged { span { "merged up to " (page::time(time)) } }
            @if !fork.covered { span.tag.bad { "not recording" } }
            span { @match fork.counts {
                None => "history no longer reaches back to its base",
                Some(counts) if counts.total() == 0 => "no change",
                Some(counts) => (amount(counts)),
            } }
        }
    }
}

fn made(report: &ForkReport) -> Notice {
    let details = html! {
        @if !report.from_present.is_empty() { p.banner.warn { "History has expired or skips these, so they are as they are now: " (few(report.from_present.iter())) } }
        @if !report.unrestored.is_empty() { p.banner.bad { "History cannot give " (count(report.unrestored.len(), "path")) ": " (few(report.unrestored.iter())) } }
        @if let Some(why) = &report.conversation.no_conversation { p.banner.warn { span { "The fork has the files, but not the conversation: " (page::prose(why)) } } }
        @if let Some(conversation) = &report.conversation.made { (resume_note(conversation, "")) }
    };
    Notice {
        is_whole: report.completion() == Completion::Done,
        ..Notice::plain(
            format!("Forked into {}.", page::short(&report.directory.0)),
            details,
        )
    }
}

impl Visit<'_> {
    /// The instant before the prompt, unless the address asks for that after it.
    fn fork_instant(&self, id: WorkName) -> String {
        format!(
            "{} {id}",
            if self.flag("after") {
                "after"
            } else {
                "before"
            }
        )
    }

    fn fork_form(&self, failure: Option<ErrorMessage>) -> Result<PageAnswer> {
        let (id, origin): (WorkName, _) = (self.query.required("id")?, self.acting_dir());
        let into = self
            .query
            .path("into")
            .unwrap_or_else(|| vacant_place(&origin, id));
        let here = Address::like("fork", self.query).without("into");
        let title = format!("Fork {} {}", page::short(&origin), self.fork_instant(id));
        let main = html! {
            @if let Some(failure) = failure { p.banner.bad role="alert" { span { "No fork was made: " (page::prose(&failure.cause)) ". " (page::prose(&failure.hint)) } } }
            div.heading { div { p.eyebrow { "a new checkout, with what git ignores and the conversation" } h1 { (title) } } }
            form.actions.wide method="post" action=(here) {
                span.group {
                    a.button.chosen[!self.flag("after")] data-choice href=(here.clone().without("after")) { "Before " (id.to_string()) }
                    a.button.chosen[self.flag("after")] data-choice href=(here.clone().with("after", "1")) { "After it" }
                }
                input name="into" value=(into.display()) aria-label="Directory" required;
                (self.cancel())
                button.primary #confirm type="submit" data-key="y" { "Fork" }
            }
        };
        Ok(PageAnswer::Page(title, main))
    }

    pub fn ask_to_fork(&self) -> Result<PageAnswer> {
        self.fork_form(None)
    }

    pub fn fork(&self) -> Result<PageAnswer> {
        self.check_may_act()?;
        let typed = self.query.required_path("into")?;
        let in_home = std::env::home_dir().zip(typed.strip_prefix("~").ok());
        let options = ForkOptions {
            when: self.fork_instant(self.query.required("id")?),
            dir: in_home.map_or(typed.clone(), |(home, rest)| home.join(rest)),
            branch: None,
        };
        match api::fork(&Workspace::open(&self.acting_dir())?, &options, &|_, _| ()) {
            Ok(report) => Ok(self.announce(self.to("forks"), made(&report))),
            Err(err) => self.fork_form(Some(err.into_message())),
        }
    }

    fn merge_link(&self, fork: &ListedFork) -> Markup {
        let merge = Address::of("preview")
            .with("w", &fork.origin.0)
            .with("do", "merge");
        let merge = merge
            .with("dir", &fork.origin.0)
            .with("fork", &fork.directory.0);
        html! { a.button data-key="m" title="Key: m" href=(merge) { "Merge" } }
    }

    pub fn forks(&self) -> Result<PageAnswer> {
        let forks = api::list_forks(&self.workspace)?;
        let main = html! {
            (self.notice(false))
            div.heading data-live { h1 { "Forks of " span.path { (page::short(self.workspace.place())) } } }
            section.card.queue {
                @if forks.is_empty() { p.note { "There are none. Press Fork on a prompt, or run " code { "overlayctl fork WHEN DIR" } "." } }
                @for fork in forks.iter().rev() {
                    @let changes = self.to("compare").with("left", &fork.directory.0);
                    div.line {
                        a.item href=(changes) { span.what { strong.path { (page::short(&fork.directory.0)) } (facts(fork)) } }
                        div.actions {
                            @if let Some(other) = forks.iter().rfind(|it| it.origin == fork.origin && it.directory != fork.directory) {
                                a.button data-key="c" title="Key: c" href=(changes.clone().with("right", &other.directory.0)) { "Compare" }
                            }
                            (self.merge_link(fork))
                        }
                    }
                }
            }
        };
        Ok(PageAnswer::Page("Forks".into(), main))
    }

    /// The fork `left`, and beside it `right` if there is one, path by path.
    pub fn compare(&self) -> Result<PageAnswer> {
        let (forks, mut sides) = (api::list_forks(&self.workspace)?, Vec::new());
        let dirs = [
            Some(self.query.required_path("left")?),
            self.query.path("right"),
        ];
        // Another edit to a file changes no row, but its diff must be fetched again.
        let mut seen = Vec::new();
        for dir in dirs.iter().flatten() {
            let fork = forks.iter().find(|fork| fork.directory.0 == *dir);
            let fork = fork.ok_or(WebError::NoSuchFork { dir: dir.into() })?;
            let diff = diff_of_fork(dir, Default::default())?;
            seen.push(diff.seen()?.0);
            let files = diff
                .entries()
                .map(|entry| entry.report())
                .filter(|it| !it.is_dir);
            sides.push((
                fork,
                BTreeMap::from_iter(files.map(|it| (it.path.clone(), it))),
            ));
        }
        let paths = BTreeSet::from_iter(sides.iter().flat_map(|(_, files)| files.keys()));
        let (first, here) = (
            self.query.parsed("first").unwrap_or(0),
            Address::like("compare", self.query),
        );
        let file = |fork: &ListedFork, change: &ChangeReport, is_open: bool| {
            let dir = &fork.directory.0;
            let patch = Address::of("patch").with("w", dir).with("fork", dir);
            let patch = of_change(patch, change);
            html! {
                details.file open[is_open] data-src=(patch) {
                    summary.item { (page::letter(change.change)) span.what { @if let Some(from) = &change.from { (page::path(from)) " → " } (page::path(&change.path)) } }
                    div.body { p.note { "Reading…" } }
                }
            }
        };
        let others = forks.iter().filter(|fork| {
            fork.origin == sides[0].0.origin && !dirs.contains(&Some(fork.directory.0.clone()))
        });
        let title = api::joined(sides.iter().map(|(fork, _)| name(fork)), " and ");
        let main = html! {
            div.heading data-live data-seen=(api::joined(seen.iter(), " ")) {
                div {
                    p.eyebrow { "since its base" @for other in others { a href=(here.clone().without("first").with("right", &other.directory.0)) { "beside " (name(other)) } } }
                    h1 { (title) }
                }
            }
            div.compared.two[sides.len() == 2] {
                @for (fork, _) in &sides { div.card.line { div.item tabindex="0" { span.what { strong { (name(fork)) } (facts(fork)) } } div.actions { (self.merge_link(fork)) } } }
                @for (at, path) in paths.iter().skip(first).take(FILES_PER_PAGE).enumerate() {
                    @for (fork, files) in &sides {
                        @if let Some(change) = files.get(*path) { (file(fork, change, at < OPEN_FILES)) } @else { p.note { (page::path(path)) " is unchanged in " (name(fork)) } }
                    }
                }
            }
            (page::pager(&here, first, FILES_PER_PAGE, paths.len()))
        };
        Ok(PageAnswer::Page(title, main))
    }
}
