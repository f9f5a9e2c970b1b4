//! The tree at an instant, one file's versions, and the files that are gone.

use std::path::Path;

use maud::{Markup, html};

use super::address::Address;
use super::code;
use super::error::WebError;
use super::page::{self, PageAnswer};
use super::visit::Visit;
use crate::api::{
    self, BlameOptions, BlamedLine, Breadth, DeletedFile, ListedVersion, LogOptions, PathName,
    Version, VersionName, Versions, VersionsOptions, Zone, show_size,
};
use crate::error::{Error, Result};

const NAMES_PER_PAGE: usize = 500;
const LINES_PER_PAGE: usize = 1500;
const LONGEST_SHOWN: u64 = 4 << 20;
const VERSIONS_PER_PAGE: usize = 100;

/// Why a part of a page is missing.
fn excuse(err: Error) -> Markup {
    html! { p.note { (page::prose(&err.into_message().cause)) } }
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
        let zone = self.query.text("zone").map(|name| Zone {
            name,
            minutes: self.query.parsed("offset").unwrap_or(0),
        });
        let listing = api::listing(&self.workspace, when, zone, &dir)?;
        // A time that the page itself wrote is in the server's zone, so only a typed one is put back.
        let typed = zone.map(|_| when);
        let when = if when == "now" { when } else { &listing.when };
        let here = self.to("files").with("path", &dir);
        let rewind = self.action("rewind").with("when", &listing.when);
        let main = html! {
            div.heading data-live[when == "now"] {
                div { p.eyebrow { "files as of " (page::time(listing.time)) } (self.crumbs(&dir, when)) }
                div.actions {
                    form action=(here) { input type="hidden" name="zone"; input type="hidden" name="offset"; input name="at" value=[typed] placeholder="14:03, 10m, s12" aria-label="Instant" title="A time such as 14:03, an age such as 10m, a checkpoint or a step"; button { "Go" } }
                    @if when != "now" { a.button.primary href=(if dir.as_os_str().is_empty() { rewind } else { rewind.with("path", &dir) }) { "Rewind to this" } }
                }
            }
            section.card {
                @if listing.names.is_empty() { p.note { "This directory was empty." } }
                @for name in listing.names.iter().skip(first).take(NAMES_PER_PAGE) {
                    @let view = if name.is_dir { "files" } else { "file" };
                    div.line.gone[name.deleted.is_some()] {
                        a.item href=(name.deleted.as_ref().map_or_else(|| self.to(view).with("path", &name.path.0).with("at", when), |(_, last)| self.at_version(view, last))) {
                            span.what {
                                span.path.name.directory[name.is_dir] { (crate::sys::escape(name.path.0.file_name().unwrap_or_default())) @if name.is_dir { "/" } }
                                @if name.is_link { span.tag { "symlink" } }
                                @if name.has_changed { span.tag { "changed since" } }
                                @if let Some((time, _)) = &name.deleted { span.tag.bad { "deleted " (page::time(*time)) } }
                                @if let Some(doubt) = &name.doubt { span.tag.warn { (doubt) } }
                            }
                            @if !name.is_dir { span.dim { (show_size(name.size)) } }
                        }
                        @if let Some((_, last)) = &name.deleted { a.small href=(self.restore(&last.path).with("when", &last.when)) { "Restore" } }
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

    fn at_version(&self, page: &'static str, name: &VersionName) -> Address {
        self.to(page)
            .with("path", &name.path.0)
            .with("at", &name.when)
    }

    /// The lines of one page, and how many come before them.
    fn page_of_lines<'a>(&self, text: &'a [u8]) -> (Vec<&'a [u8]>, usize) {
        let first = self.query.parsed("first").unwrap_or(0);
        let lines = text.split_inclusive(|&byte| byte == b'\n');
        (lines.skip(first).take(LINES_PER_PAGE).collect(), first)
    }

    fn contents(&self, name: &VersionName, version: &Version) -> Result<Markup> {
        let (head, path) = (version.head(LONGEST_SHOWN)?, &name.path.0);
        let (lines, first) = self.page_of_lines(&head);
        let all = head.split_inclusive(|&byte| byte == b'\n').count();
        let is_picture = page::picture_type(path).is_some();
        Ok(html! {
            @if is_picture { div.pictures { figure { img src=(self.at_version("raw", name)) alt="This version"; } } }
            @if head.is_empty() { p.note { "It is empty." } }
            @else if !head.contains(&0) {
                // Blame may take a while, so the lines come first without it.
                details.bare open data-src=(self.at_version("blame", name).and("first", first)) { summary {} div.body { (code::listing(path, &lines, first, Vec::new())) } }
                (page::pager(&self.at_version("file", name), first.min(all), LINES_PER_PAGE, all))
                @if version.size() > LONGEST_SHOWN { p.note { "Only its first " (show_size(LONGEST_SHOWN)) " are shown. The download has all." } }
            } @else if !is_picture { p.note { "It is not text. Download it to look at it." } }
        })
    }

    /// Leads to the line's prompt, or else its step. Only the first of a run of lines has words.
    fn margin(&self, line: &BlamedLine, begins_run: bool) -> Markup {
        let Some(work) = line.prompt_id.or(line.step.map(Into::into)) else {
            let words = if line.is_unknown() {
                "writer unknown"
            } else {
                "older than history"
            };
            return html! { span.margin.first[begins_run] { @if begins_run { (words) } } };
        };
        let mut address = self.to("work").and("id", work);
        if let Some(checkout) = &line.checkout {
            address = address.with("w", &checkout.0);
        }
        let words = line.prompt.as_ref().or(line.command.as_ref());
        html! {
            a.margin.first[begins_run] href=(address) title=[words.filter(|_| begins_run)] aria-label=[(!begins_run).then(|| work.to_string())] tabindex=[(!begins_run).then_some(-1)] {
                @if begins_run { (page::actor(line.actor.as_deref().unwrap_or_default(), line.session)) span.id { (work.to_string()) } " " (words.map_or("", |words| words)) }
            }
        }
    }

    /// One page of a version's lines, with who wrote each.
    pub fn blame(&self) -> Result<PageAnswer> {
        let path = self.query.required_path("path")?;
        let head = api::show(&self.workspace, self.when(), &path)?.head(LONGEST_SHOWN)?;
        let (lines, first) = self.page_of_lines(&head);
        let options = BlameOptions {
            path: path.clone(),
            lines: Some(format!("{},+{LINES_PER_PAGE}", first.saturating_add(1))),
            at: Some(self.when().into()),
        };
        let (blamed, failure) = match api::blame(&self.workspace, &options) {
            Ok(report) => (report.lines, None),
            Err(err) => (Vec::new(), Some(excuse(err))),
        };
        let writer = |line: &BlamedLine| {
            let work = line.prompt_id.or(line.step.map(Into::into));
            (work, line.is_unknown(), line.checkout.clone())
        };
        let runs = blamed.chunk_by(|one, next| writer(one) == writer(next));
        let margins = runs.flat_map(|run| run.iter().enumerate());
        let margins = margins.map(|(at, line)| self.margin(line, at == 0));
        Ok(PageAnswer::Fragment(html! {
            (code::listing(&path, &lines, first, margins.collect()))
            @if let Some(failure) = failure { (failure) }
        }))
    }

    fn version_row(&self, versions: &Versions, listed: &ListedVersion) -> Markup {
        let is_chosen = Some(listed.number) == versions.chosen;
        let here = self.at_version("file", &versions.name);
        let (from, to) = match Some(listed.number) > versions.chosen {
            true => (&listed.name, &versions.name),
            false => (&versions.name, &listed.name),
        };
        let compare = (here
            .with("from_path", &from.path.0)
            .with("from", &from.when))
        .with("to_path", &to.path.0)
        .with("to", &to.when);
        let address = match &listed.author {
            Some(author) if listed.is_deleted => self.to("work").and("id", author.step),
            _ => self.at_version("file", &listed.name),
        };
        html! {
            div.line.current[is_chosen] {
                a.item href=(address) aria-current=[is_chosen.then_some("true")] {
                    span.what {
                        @if let Some(author) = &listed.author { (page::actor(&author.actor, author.session)) (page::time(author.time)) } @else { "The oldest version" }
                        @if listed.is_current { span.tag.good { "current" } }
                        @if listed.is_deleted { span.tag.bad { "deleted" } }
                        @if listed.is_unchanged { span.tag { "unchanged" } }
                        @if let Some(from) = &listed.renamed_from { span.outline { (page::path(from)) " → " (page::path(&listed.name.path)) } }
                        @if let Some(author) = &listed.author { span.words.dim { (author.words) } }
                    }
                }
                @if !listed.is_deleted && !is_chosen && versions.chosen.is_some() { a.small href=(compare) { "Compare" } }
            }
        }
    }

    fn version_list(&self, versions: &Versions) -> Markup {
        let here = self.at_version("file", &versions.name);
        let first = versions.listed.first().map_or(0, |listed| listed.number);
        let end = first + versions.listed.len();
        html! {
            aside.card aria-label="Versions" {
                @if versions.total > VERSIONS_PER_PAGE {
                    p.note {
                        (first + 1) " to " (end) " of " (versions.total)
                        @if first > 0 { a.small href=(here.clone().and("versions", first - 1)) { "Later ones" } }
                        @if end < versions.total { a.small href=(here.and("versions", end)) { "Earlier ones" } }
                    }
                }
                @for listed in &versions.listed { (self.version_row(versions, listed)) }
                @if let Some(namesake) = versions.namesake.as_ref().filter(|_| end == versions.total) {
                    a.item href=(self.at_version("file", namesake)) { span.what { "Another file was " (page::path(&namesake.path)) " before" } }
                }
            }
        }
    }

    /// The change between the two versions that the address names, if it names two.
    pub fn diff_of_versions(&self) -> Result<Option<api::Diff>> {
        let Some((old, new)) = self.query.path("from_path").zip(self.query.path("to_path")) else {
            return Ok(None);
        };
        let (from, to): (String, String) =
            (self.query.required("from")?, self.query.required("to")?);
        api::diff_of_versions(&self.workspace, [(&old, &from), (&new, &to)]).map(Some)
    }

    fn comparison(&self, chosen: &VersionName) -> Result<Markup> {
        let lines = match self.with_change(|entry| self.one_diff(entry)) {
            Err(err) if matches!(err.cause(), Some(WebError::NoSuchChange { .. })) => {
                html! { p.note { "The two versions are the same." } }
            }
            lines => lines?,
        };
        let is_newer = self.query.text("to") == self.query.text("at");
        Ok(html! {
            div.place {
                span { @if is_newer { "From the older version to this one" } @else { "From this version to the newer one" } }
                a.small href=(self.at_version("file", chosen)) { "Whole file" }
            }
            (lines)
        })
    }

    pub fn file(&self) -> Result<PageAnswer> {
        let options = VersionsOptions {
            path: self.query.required_path("path")?,
            at: self.query.text("at").map(Into::into),
            first: self.query.parsed("versions"),
            per_page: VERSIONS_PER_PAGE,
        };
        let versions = api::versions(&self.workspace, &options)?;
        let (list, name) = (self.version_list(&versions), &versions.name);
        let (version, body) = match versions.version {
            Ok(version) => {
                let body = match self.query.text("from") {
                    None => self.contents(name, &version),
                    Some(_) => self.comparison(name),
                };
                (Some(version), body)
            }
            Err(err) => (None, Err(err)),
        };
        // Its list follows new work, while the version that is open stays.
        let pinned = Address::like("file", self.query)
            .with("path", &name.path.0)
            .with("at", &name.when);
        let main = html! {
            div.heading data-live=(pinned) {
                div {
                    @if let Some(version) = &version { p.eyebrow { "as of " (page::time(version.time())) span { (show_size(version.size())) } } }
                    (self.crumbs(&name.path.0, &name.when))
                }
                div.actions {
                    span.group {
                        @if let Some(older) = &versions.older { a.button data-key="h" href=(self.at_version("file", older)) { "← Older" } }
                        @if let Some(newer) = &versions.newer { a.button data-key="l" href=(self.at_version("file", newer)) { "Newer →" } }
                    }
                    @if version.is_some() {
                        a.button href=(self.at_version("raw", name)) download { "Download" }
                        a.button.primary href=(self.restore(&versions.restores_to).with("when", &name.when)) { "Restore this version" }
                    }
                }
            }
            div.beside { (list) section.card { (body.unwrap_or_else(excuse)) } }
        };
        Ok(PageAnswer::Page(name.path.to_string(), main))
    }

    /// Leads from a change to the version that it made, or else to the last one of what it deleted.
    pub fn version_of_change(&self) -> Result<PageAnswer> {
        let address = self.with_change(|entry| {
            let ([before, after], file) = (entry.sides(), self.to("file"));
            Ok(match after.or(before) {
                Some(side) => file.with("path", &side.path.0).with("at", &side.when),
                None => file.with("path", &entry.report().path.0),
            })
        })?;
        Ok(PageAnswer::Redirect(address.to_string()))
    }

    pub fn raw(&self) -> Result<PageAnswer> {
        let name = self.query.required_path("path")?;
        Ok(PageAnswer::File {
            version: api::show(&self.workspace, self.when(), &name)?.into(),
            name,
        })
    }

    pub fn deleted_row(&self, file: &DeletedFile) -> Markup {
        let (look, action, verb) = match file.is_outside {
            true => {
                let revert = self.action("revert").and("id", file.step);
                (
                    self.to("work").and("id", file.step),
                    revert.with("outside", "1"),
                    "Revert its step",
                )
            }
            false => (
                self.to("file").with("path", &file.path.0),
                self.restore(&file.path),
                "Restore",
            ),
        };
        html! {
            div.line {
                a.item href=(look) {
                    span.what {
                        (page::path(&file.path))
                        @if file.is_outside { span.tag.warn { "outside the mount, saved before this step" } }
                        @if file.is_regenerable { span.tag { "regenerable" } }
                        span.outline { (page::actor(&file.actor, file.session)) code.dim { (file.command) } }
                    }
                    (page::time(file.time))
                }
                a.small href=(action) { (verb) }
            }
        }
    }

    pub fn deleted(&self) -> Result<PageAnswer> {
        let options = LogOptions {
            breadth: Breadth {
                all: true,
                outside: true,
            },
            includes_regenerable: self.includes_regenerable(),
            ..LogOptions::default()
        };
        let files = api::deleted(&self.workspace, &options)?.files;
        let first = self.query.parsed("first").unwrap_or(0);
        let main = html! {
            div.heading data-live { div { h1 { "Deleted from " span.path { (page::short(self.workspace.place())) } } p.eyebrow { (self.regenerable_note("deleted")) } } }
            section.card {
                @if files.is_empty() { p.note { "No file has been deleted that is still gone." } }
                @for file in files.iter().skip(first).take(NAMES_PER_PAGE) { (self.deleted_row(file)) }
            }
            (page::pager(&Address::like("deleted", self.query), first, NAMES_PER_PAGE, files.len()))
        };
        Ok(PageAnswer::Page("Deleted files".into(), main))
    }
}
