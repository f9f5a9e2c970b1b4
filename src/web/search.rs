//! One search for prompts, paths, deleted files and text.

use std::time::Duration;

use maud::{Markup, html};

use super::page::{self, PageAnswer};
use super::visit::Visit;
use crate::api::{self, LogOptions};
use crate::error::Result;

const MOST_FOUND: usize = 30;
const TEXT_PATIENCE: Duration = Duration::from_secs(10);

fn found(title: &str, rows: Vec<Markup>) -> Markup {
    html! {
        div.subheading { h2 { (title) } @if rows.len() >= MOST_FOUND { span.dim { "the first " (MOST_FOUND) } } }
        section.card { @if rows.is_empty() { p.note { "None." } } @for row in rows { (row) } }
    }
}

impl Visit<'_> {
    pub fn search(&self) -> Result<PageAnswer> {
        let (text, workspace) = (self.query.required::<String>("q")?, &self.workspace);
        let (wanted, lower) = (text.trim(), text.trim().to_lowercase());
        let prompts = api::find_prompts(workspace, wanted, MOST_FOUND)?.into_iter().map(|prompt| {
            html! { a.item href=(self.to("work").and("id", prompt.id)) { span.id { (prompt.id.to_string()) } span.what { (prompt.text) } (page::time(prompt.time)) } }
        });
        let paths = api::find_paths(workspace, wanted, MOST_FOUND)?.into_iter().map(|path| html! { a.item href=(self.to("file").with("path", &path.0)) { (page::path(&path)) } });
        let deleted = self.deleted_files()?;
        let deleted = deleted
            .iter()
            .filter(|file| file.path.to_string().to_lowercase().contains(&lower))
            .take(MOST_FOUND);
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
            (found("Prompts", prompts.collect()))
            (found("Files", paths.collect()))
            (found("Deleted files", deleted.map(|file| self.deleted_row(file)).collect()))
            div.subheading { h2 { "Steps that added or removed this text" } }
            details.card.bare open data-src=(self.to("search-text").with("q", &text)) { summary {} div.body { p.note { "Searching…" } } }
        };
        Ok(PageAnswer::Page(text, main))
    }

    pub fn search_text(&self) -> Result<PageAnswer> {
        let search = self.query.get("q").map(ToOwned::to_owned);
        let (steps, has_more) = self.steps(LogOptions {
            search,
            limit: Some(MOST_FOUND),
            patience: Some(TEXT_PATIENCE),
            ..LogOptions::default()
        })?;
        Ok(PageAnswer::Fragment(html! {
            @for step in &steps { (self.step_row(step, true)) }
            @if has_more { p.note { "Older steps have not been searched. " code { "overlayctl log -S" } " goes on." } } @else if steps.is_empty() { p.note { "None." } }
        }))
    }
}
