//! The first page: the prompts that are new, and what can be done with each.

use std::path::Path;

use maud::{Markup, html};

use super::activity::{for_a_person, named_paths, nothing_yet};
use super::address::Address;
use super::page::{self, PageAnswer};
use super::visit::{Notice, Visit};
use crate::api::{self, LogOptions, NewPrompt, Seq, WorkName, Workspace, joined};
use crate::error::Result;
use crate::render::count;

impl Visit<'_> {
    fn new_prompt(&self, prompt: &NewPrompt) -> Markup {
        let (id, here) = (prompt.id, self.workspace.place());
        let home = |page| Address::of(page).with("w", &prompt.workspace);
        let (worktree, place) = (&prompt.place.own.dir, prompt.place.acting());
        html! {
            div.line {
                a.item href=(home("work").and("id", id)) {
                    span.id { (id.to_string()) }
                    span.what {
                        (page::actor(&prompt.actor, prompt.session))
                        strong.words { (prompt.text.as_deref().unwrap_or("(purged)")) }
                        (page::state(Some(prompt.state).filter(|state| state.is_taken_back())))
                        span.outline {
                            @if worktree != here { span.tag { (page::short(worktree)) } }
                            @if let Some(net) = &prompt.net { (named_paths(net)) } @else { span.dim { (count(prompt.step_count, "step")) } }
                        }
                    }
                    (page::time(prompt.end))
                }
                div.actions {
                    (page::accept_button(self.to("accept").with("of", &prompt.workspace), id, prompt.seen))
                    a.button data-key="r" title="Key: r" href=(page::acting("preview", id, place).with("do", "revert")) { "Revert" }
                    (page::retry_links(id, place))
                }
            }
        }
    }

    pub fn news(&self) -> Result<PageAnswer> {
        let news = api::news(&self.workspace, &for_a_person(LogOptions::default()))?;
        let place = page::short(self.workspace.place());
        let accept_all = (news.seen.iter().enumerate()).fold(
            self.to("accept"),
            |address, (at, (place, seen))| {
                address
                    .with(&format!("of{at}"), place)
                    .and(&format!("seen{at}"), seen.0)
            },
        );
        let is_any = !news.prompts.is_empty() || !news.steps.is_empty();
        let main = html! {
            (self.notice(false))
            div.heading data-live data-queue {
                h1 { "New in " span.path { (place) } }
                @if is_any { form.actions method="post" action=(accept_all) { button data-key="A" title="Key: A" { "Accept all" } } }
            }
            (page::unread(&news.unread))
            @if news.is_blank { (nothing_yet()) } @else if !is_any {
                div.empty { h2 { "Nothing is new" } a.button href=(self.to("activity")) { "See all activity" } }
            }
            @if !news.prompts.is_empty() { section.card.queue { @for prompt in &news.prompts { (self.new_prompt(prompt)) } } }
            @if news.has_more_prompts { p.note { "Older prompts are new too. They move up as you deal with these." } }
            @if !news.steps.is_empty() {
                div.subheading { h2 { "The latest steps of no prompt" } a.small href=(self.to("activity")) { "All activity" } }
                section.card { @for step in &news.steps { (self.step_row(step, true)) } }
            }
        };
        Ok(PageAnswer::Page(format!("New in {place}"), main))
    }

    /// The prompt `id` of the workspace `of`, or else all in `of0`, `of1` and so on.
    pub fn accept(&self) -> Result<PageAnswer> {
        self.check_may_act()?;
        let (options, mut accepted) = (for_a_person(LogOptions::default()), Vec::new());
        let mut accept = |place: &Path, names: &[WorkName], seen| -> Result<()> {
            let workspace = Workspace::open(place)?.without_spared();
            accepted.extend(api::accept(&workspace, names, &options, Some(Seq(seen)))?.accepted);
            Ok(())
        };
        if let Some(place) = self.query.path("of") {
            accept(
                &place,
                &[self.query.required("id")?],
                self.query.required("seen")?,
            )?;
        }
        let nth = |at| {
            self.query
                .path(&format!("of{at}"))
                .zip(self.query.parsed(&format!("seen{at}")))
        };
        for (place, seen) in (0..).map_while(nth) {
            accept(&place, &[], seen)?;
        }
        let headline = match accepted.len() {
            0 => "Marked as seen.".into(),
            1..=3 => format!(
                "Accepted {}.",
                joined(accepted.iter().map(|it| it.id), ", ")
            ),
            number => format!("Accepted {}.", count(number, "prompt")),
        };
        Ok(self.announce(self.to(""), Notice::plain(headline, html! {})))
    }
}
