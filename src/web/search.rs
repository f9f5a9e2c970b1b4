//! One search for prompts, paths, deleted files and text.

use std::time::Duration;

use maud::{Markup, html};

use super::address::Address;
use super::page::{self, PageAnswer};
use super::visit::{EVERYWHERE, Visit};
use crate::api::{self, LogItem, LogOptions, Matches};
use crate::error::Result;
use crate::render::count;

const USUALLY_FOUND: usize = 30;
/// "Show more" asks for this many times as many.
const GROWTH: usize = 5;
/// That is ten seconds for the usual number of steps.
const PATIENCE_PER_STEP: Duration = Duration::from_millis(333);

impl Visit<'_> {
    /// How many results the address asks for in the section `name`.
    fn most_found(&self, name: &str) -> usize {
        let asked = self.query.parsed::<u32>(name).filter(|&most| most > 0);
        asked.map_or(USUALLY_FOUND, |most| most as usize)
    }

    fn more(&self, name: &str) -> Address {
        Address::like("search", self.query).and(name, self.most_found(name) * GROWTH)
    }

    fn found<T>(&self, name: &str, matches: &Matches<T>, row: impl Fn(&T) -> Markup) -> Markup {
        html! {
            section.card id=(name) {
                @if matches.first.is_empty() { p.note { @if matches.has_more { "None so far." } @else { "None." } } }
                @for found in &matches.first { (row(found)) }
                @if matches.has_more { p.note { "There may be more. " a href=(self.more(name)) { "Show more" } } }
            }
        }
    }

    pub fn includes_regenerable(&self) -> bool {
        self.query.text("regenerable").is_some()
    }

    /// Says that a list on the page `own` leaves out regenerable trees, if it does.
    pub fn regenerable_note(&self, own: &'static str) -> Markup {
        html! {
            @if !self.includes_regenerable() {
                span.dim { "without trees that tools can make again, such as node_modules" }
                a.small href=(Address::like(own, self.query).without("first").with("regenerable", "1")) { "Include them" }
            }
        }
    }

    pub fn search(&self) -> Result<PageAnswer> {
        let (text, workspace) = (self.query.required::<String>("q")?, &self.workspace);
        let (wanted, is_wide) = (text.trim(), self.includes_regenerable());
        let (prompts, unread) = api::find_prompts(workspace, wanted, self.most_found("prompts"))?;
        let paths = api::find_paths(workspace, wanted, self.most_found("files"), is_wide)?;
        let deleted = api::find_deleted(workspace, wanted, self.most_found("deleted"))?;
        let others = crate::api::list().into_iter().filter(|listed| {
            listed.workspace.0 != workspace.place() && listed.covered_by.is_none()
        });
        let main = html! {
            div.heading {
                div {
                    p.eyebrow {
                        "in " (page::short(workspace.place()))
                        @for other in others { a href=(self.to("search").with("w", &other.workspace.0).with("q", &text)) { "search " (page::short(&other.workspace.0)) } }
                    }
                    h1 { "“" (text) "”" }
                }
            }
            div.subheading { h2 { "Prompts" } }
            (page::unread(&unread))
            (self.found("prompts", &prompts, |prompt| html! {
                a.item href=(Address::of("work").with("w", &prompt.workspace).and("id", prompt.id)) { span.id { (prompt.id.to_string()) } span.what { (prompt.text) } (page::time(prompt.time)) }
            }))
            div.subheading.wraps { h2 { "Files" } (self.regenerable_note("search")) }
            (self.found("files", &paths, |path| html! { a.item href=(self.to("file").with("path", &path.0)) { (page::path(path)) } }))
            div.subheading { h2 { "Deleted files" } }
            (self.found("deleted", &deleted, |file| self.deleted_row(file)))
            div.subheading.wraps { h2 { "Steps that added or removed this text inside the mount" } (self.regenerable_note("search")) }
            details.card.bare #steps open data-src=(Address::like("search-text", self.query).with("w", workspace.place())) { summary {} div.body { p.note { "Searching…" } } }
        };
        Ok(PageAnswer::Page(text, main))
    }

    pub fn search_text(&self) -> Result<PageAnswer> {
        let (most, mut steps, mut has_more) = (self.most_found("steps"), Vec::new(), false);
        let options = LogOptions {
            search: self.query.get("q").map(ToOwned::to_owned),
            ignores_case: true,
            includes_regenerable: self.includes_regenerable(),
            limit: Some(most),
            patience: Some(PATIENCE_PER_STEP * most as u32),
            breadth: EVERYWHERE,
            is_brief: true,
            ..LogOptions::default()
        };
        let log = api::log(&self.workspace, &options)?;
        log.for_each(|item| {
            match item {
                LogItem::Step(step) => steps.push(self.step_row(&step, true)),
                item => has_more |= matches!(item, LogItem::More),
            }
            Ok(())
        })?;
        let unread = log.unread();
        Ok(PageAnswer::Fragment(html! {
            @for step in &steps { (step) }
            @if let Some(first) = unread.first() { p.note { (count(unread.len(), "version")) " could not be searched, such as one of " (first.to_string()) } }
            @if has_more { p.note { "Older steps have not been searched. " a href=(self.more("steps")) { "Show more" } } } @else if steps.is_empty() { p.note { "None." } }
        }))
    }
}
