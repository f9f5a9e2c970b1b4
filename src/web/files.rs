//! The tree at an instant, one file's versions, and the files that are gone.

use std::path::Path;

use maud::{Markup, html};

use super::address::Address;
use super::code;
use super::error::WebError;
use super::page::{self, PageAnswer};
use super::visit::{EVERYWHERE, Visit};
use crate::api::{
    self, ChangeKind, DeletedFile, LogOptions, PathName, StepReport, Version, show_size,
};
use crate::error::Result;

const NAMES_PER_PAGE: usize = 500;
const LINES_PER_PAGE: usize = 1500;
const LONGEST_SHOWN: u64 = 4 << 20;
const VERSIONS_LISTED: usize = 100;

/// A version in the list of a file's.
struct Stop<'a> {
    /// The step that made it, unless it is the oldest.
    step: Option<&'a StepReport>,
    when: String,
    path: PathName,
    is_there: bool,
}

/// Newest first. `steps` are those that changed the file which is now at `path`.
fn stops<'a>(steps: &'a [StepReport], mut path: PathName) -> Vec<Stop<'a>> {
    let (mut stops, mut was_there) = (Vec::new(), true);
    for step in steps {
        let changes = &step.net.changes;
        let change = changes
            .iter()
            .find(|it| it.path == path)
            .or(changes.first());
        path = change.map_or(path, |change| change.path.clone());
        let kind = change.map(|change| change.change);
        stops.push(Stop {
            step: Some(step),
            when: format!("after {}", step.id),
            path: path.clone(),
            is_there: kind != Some(ChangeKind::Deleted),
        });
        path = change.and_then(|it| it.from.clone()).unwrap_or(path);
        was_there = kind != Some(ChangeKind::Added);
    }
    let when = steps
        .last()
        .map_or("now".into(), |oldest| format!("before {}", oldest.id));
    stops.extend(was_there.then_some(Stop {
        step: None,
        when,
        path,
        is_there: true,
    }));
    stops
}

impl Visit<'_> {
    fn when(&self) -> &str {
        self.query.text("at").unwrap_or("now")
    }

    fn crumbs(&self, path: &Path, when: &str) -> Markup {
        let dirs: Vec<&Path> = path.ancestors().skip(1).collect();
        let name = |path: &Path| {
            path.file_name()
                .map_or_else(|| page::short(self.workspace.place()), crate::sys::escape)
        };
        html! { h1.mono { @for dir in dirs.iter().rev() { a href=(self.to("files").with("path", dir).with("at", when)) { (name(dir)) } span.dim { "/" } } (name(path)) } }
    }

    pub fn directory(&self) -> Result<PageAnswer> {
        let dir = self.query.path("path").unwrap_or_default();
        let when = self.when();
        let first = self.query.parsed("first").unwrap_or(0);
        let listing = api::listing(&self.workspace, when, &dir)?;
        let here = self.to("files").with("path", &dir);
        let rewind = self.action("rewind").with("when", listing.time.exact());
        let main = html! {
            div.heading {
                div { p.eyebrow { "files as of " (page::time(listing.time)) } (self.crumbs(&dir, when)) }
                div.actions {
                    form action=(here) { input name="at" value=(when) aria-label="Instant" title="A time such as 14:03, an age such as 10m, a checkpoint or a step"; button { "Go" } }
                    @if when != "now" { a.button.primary href=(if dir.as_os_str().is_empty() { rewind } else { rewind.with("path", &dir) }) { "Rewind to this" } }
                }
            }
            section.card {
                @if listing.names.is_empty() { p.note { "This directory was empty." } }
                @for name in listing.names.iter().skip(first).take(NAMES_PER_PAGE) {
                    @let at = name.last_seen.map_or(when.into(), |time| time.exact());
                    div.line.gone[name.last_seen.is_some()] {
                        a.item href=(self.to(if name.is_dir { "files" } else { "file" }).with("path", &name.path.0).with("at", at)) {
                            span.what {
                                span.path.name.directory[name.is_dir] { (crate::sys::escape(name.path.0.file_name().unwrap_or_default())) @if name.is_dir { "/" } }
                                @if name.is_link { span.tag { "symlink" } }
                                @if name.has_changed { span.tag { "changed since" } }
                                @if let Some(time) = name.last_seen { span.tag.bad { "deleted " (page::time(time)) } }
                                @if let Some(doubt) = &name.doubt { span.tag.warn { (doubt) } }
                            }
                            @if !name.is_dir { span.dim { (show_size(name.size)) } }
                        }
                        @if let Some(time) = name.last_seen { a.small href=(self.restore(&name.path).with("when", time.exact())) { "Restore" } }
                    }
                }
            }
            (page::pager(&here.with("at", when), first, NAMES_PER_PAGE, listing.names.len()))
        };
        Ok(PageAnswer::Page(PathName(dir).to_string(), main))
    }

    fn restore(&self, path: &PathName) -> Address {
        self.action("restore").with("path", &path.0)
    }

    fn contents(&self, path: &Path, version: &Version, raw: &Address) -> Result<Markup> {
        let head = version.head(LONGEST_SHOWN)?;
        let first = self.query.parsed("first").unwrap_or(0);
        let lines: Vec<&[u8]> = head.split_inclusive(|&byte| byte == b'\n').collect();
        let shown = lines.get(first..).unwrap_or_default();
        let is_picture = page::picture_type(path).is_some();
        Ok(html! {
            @if is_picture { div.pictures { figure { img src=(raw) alt="This version"; } } }
            @if head.is_empty() { p.note { "It is empty." } }
            @else if !head.contains(&0) {
                (code::listing(path, &shown[..shown.len().min(LINES_PER_PAGE)], first))
                (page::pager(&Address::like("file", self.query), first, LINES_PER_PAGE, lines.len()))
                @if version.size() > LONGEST_SHOWN { p.note { "Only its first " (show_size(LONGEST_SHOWN)) " are shown. The download has all." } }
            } @else if !is_picture { p.note { "It is not text. Download it to look at it." } }
        })
    }

    pub fn file(&self) -> Result<PageAnswer> {
        let path = PathName(self.query.required_path("path")?);
        let (steps, has_more) = self.steps(LogOptions {
            paths: vec![path.0.clone()],
            limit: Some(VERSIONS_LISTED),
            ..LogOptions::default()
        })?;
        let stops = stops(&steps, path.clone());
        let newest = stops
            .iter()
            .find(|stop| stop.is_there)
            .map(|stop| &*stop.when);
        let when = self.query.text("at").or(newest).unwrap_or("now");
        let named = stops.iter().position(|stop| stop.when == when);
        let then = named.map_or(&path, |at| &stops[at].path);
        let version = api::show(&self.workspace, when, &then.0)?;
        let is_made = |stop: &Stop<'_>| stop.step.is_none_or(|step| step.end <= version.time());
        let at = named.or_else(|| stops.iter().position(is_made));
        let of = |stop: &Stop<'_>| self.to("file").with("path", &path.0).with("at", &stop.when);
        let newer = at.and_then(|at| stops[..at].iter().rfind(|stop| stop.is_there));
        let older = at.and_then(|at| stops[at + 1..].iter().find(|stop| stop.is_there));
        let raw = self.to("raw").with("path", &then.0).with("at", when);
        let here = self.to("file").with("path", &path.0).with("at", when);
        let compare = |other: &Stop<'_>, is_older: bool| match is_older {
            true => here.clone().with("from", &other.when).with("to", when),
            false => here.clone().with("from", when).with("to", &other.when),
        };
        let body = match self.query.text("from") {
            None => self.contents(&then.0, &version, &raw)?,
            Some(_) => match self.with_change(|entry| self.one_diff(entry)) {
                Err(err) if matches!(err.cause(), Some(WebError::NoSuchChange { .. })) => {
                    html! { p.note { "The two versions are the same." } }
                }
                diff => diff?,
            },
        };
        let main = html! {
            div.heading {
                div { p.eyebrow { "as of " (page::time(version.time())) span { (show_size(version.size())) } } (self.crumbs(&then.0, when)) }
                div.actions {
                    span.group {
                        @if let Some(older) = older { a.button data-key="h" href=(of(older)) { "← Older" } }
                        @if let Some(newer) = newer { a.button data-key="l" href=(of(newer)) { "Newer →" } }
                    }
                    a.button href=(raw) download { "Download" }
                    a.button.primary href=(self.restore(&path).with("when", when)) { "Restore this version" }
                }
            }
            div.beside {
                aside.card aria-label="Versions" {
                    @for (number, stop) in stops.iter().enumerate() {
                        div.line.current[Some(number) == at] {
                            a.item href=(match stop.step { Some(step) if !stop.is_there => self.to("work").and("id", step.id), _ => of(stop) }) {
                                span.what {
                                    @if let Some(step) = stop.step {
                                        (page::actor(&step.actor, step.session)) (page::time(step.end))
                                        @if !stop.is_there { span.tag.bad { "deleted" } }
                                        span.outline.dim { (step.prompt.as_ref().unwrap_or(&step.command)) }
                                    } @else if has_more { "Before these" } @else { "The oldest version" }
                                }
                            }
                            @if stop.is_there && Some(number) != at { a.small href=(compare(stop, at.is_some_and(|at| number > at))) { "Compare" } }
                        }
                    }
                }
                section.card { @if self.query.text("from").is_some() { div.place { span { (self.query.text("from").unwrap_or_default()) " → " (self.query.text("to").unwrap_or("now")) } a.small href=(here) { "Whole file" } } } (body) }
            }
        };
        Ok(PageAnswer::Page(path.to_string(), main))
    }

    pub fn raw(&self) -> Result<PageAnswer> {
        let name = self.query.required_path("path")?;
        Ok(PageAnswer::File {
            version: api::show(&self.workspace, self.when(), &name)?.into(),
            name,
        })
    }

    pub fn deleted_files(&self) -> Result<Vec<DeletedFile>> {
        let options = LogOptions {
            breadth: EVERYWHERE,
            ..LogOptions::default()
        };
        Ok(api::deleted(&self.workspace, &options)?.files)
    }

    pub fn deleted_row(&self, file: &DeletedFile) -> Markup {
        html! {
            div.line {
                a.item href=(self.to("file").with("path", &file.path.0)) {
                    span.what { (page::path(&file.path)) span.outline { (page::actor(&file.actor, file.session)) code.dim { (file.command) } } }
                    (page::time(file.time))
                }
                a.small href=(self.restore(&file.path)) { "Restore" }
            }
        }
    }

    pub fn deleted(&self) -> Result<PageAnswer> {
        let files = self.deleted_files()?;
        let first = self.query.parsed("first").unwrap_or(0);
        let main = html! {
            div.heading { h1 { "Deleted from " span.path { (page::short(self.workspace.place())) } } }
            section.card {
                @if files.is_empty() { p.note { "No file has been deleted that is still gone." } }
                @for file in files.iter().skip(first).take(NAMES_PER_PAGE) { (self.deleted_row(file)) }
            }
            (page::pager(&self.to("deleted"), first, NAMES_PER_PAGE, files.len()))
        };
        Ok(PageAnswer::Page("Deleted files".into(), main))
    }
}
