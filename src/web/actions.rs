//! Carries out what a preview showed, or nothing, and says what has become of it.

use maud::{Markup, html};

use super::address::Address;
use super::conflicts::Conflicts;
use super::consequences::leftovers;
use super::error::WebError;
use super::page::{self, PageAnswer};
use super::plans::PlannedRestore;
use super::visit::{Notice, Visit};
use crate::api::{self, RestoreReport};
use crate::error::Result;

impl Visit<'_> {
    /// A server that has outlived its agent's call would pass for the user.
    pub fn check_may_act(&self) -> Result<()> {
        match &self.app.agent {
            Some(agent) if api::own_agent(&self.workspace)?.is_none() => {
                let agent = agent.into();
                Err(WebError::NoLongerTheAgent { agent }.into())
            }
            _ => Ok(()),
        }
    }

    /// Why the preview that was confirmed does not hold for `planned`. An undo needs none: it is a
    /// revert, which keeps later work or changes nothing.
    fn refusal(&self, planned: &mut PlannedRestore) -> Result<Option<&'static str>> {
        let is_undo = self.flag("undo") && self.query.text("do") == Some("revert");
        let stamp = self.query.parsed("stamp");
        let Some(shown) = stamp.and_then(|stamp| self.app.previews.lock().take(stamp)) else {
            let is_spent = stamp.is_some() || !is_undo;
            return Ok(is_spent.then_some("that preview is too old, or has been confirmed already"));
        };
        let is_outdated = shown.is_outdated(&planned.workspace, &mut planned.prepared)?;
        Ok(is_outdated.then_some("these files changed after that preview"))
    }

    /// Leads to `page`, with `notice` at its top.
    pub fn announce(&self, page: Address, notice: Notice) -> PageAnswer {
        let number = self.app.notices.lock().add(notice);
        PageAnswer::Redirect(page.and("done", number).to_string())
    }

    /// `more` is told along with it.
    fn outcome(&self, title: String, report: &RestoreReport, more: Markup) -> PageAnswer {
        let Some(step) = report.step.filter(|_| !report.rolled_back) else {
            let main = html! {
                div.heading {
                    div { p.eyebrow { (title) } h1 { "Nothing was changed" } }
                    a.button data-choice href=(Address::like("preview", self.query).without("stamp")) { "Preview it again" }
                }
                (leftovers(report))
                (Conflicts::of(&report.purpose).render(self.query))
            };
            return PageAnswer::Page(title, main);
        };
        let is_whole = report.has_every_path() && report.newer_work.is_empty();
        let undone = self.query.text("id").filter(|_| self.flag("undo"));
        let conflicts = Conflicts::of(&report.purpose);
        let marked = conflicts.marked();
        let notice = Notice {
            headline: match undone {
                _ if !is_whole => format!("Done in part, as step {step}."),
                Some(undone) => format!("Step {undone} has been undone."),
                None => format!("Done, as step {step}."),
            },
            step: Some((step, if undone.is_some() { "Redo" } else { "Undo" })),
            is_whole,
            details: html! {
                @if !marked.is_empty() { p.banner { span { "Both sides are between markers, for you to settle in an editor: " @for path in marked { (page::path(path)) " " } } } }
                (leftovers(report))
                (more)
            },
        };
        self.announce(self.to("work").and("id", step), notice)
    }

    pub fn act(&self) -> Result<PageAnswer> {
        self.check_may_act()?;
        let mut planned = self.plan(true)?;
        let refusal = self.refusal(&mut planned)?;
        if refusal.is_some() || !planned.has_work() || planned.conflicts().obstacle().is_some() {
            return self.show_preview(&planned, refusal);
        }
        let report = api::commit(&planned.workspace, planned.prepared, &|_, _| ())?;
        Ok(self.outcome(planned.title, &report, html! {}))
    }
}
