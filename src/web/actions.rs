//! Carries out what a preview showed, or nothing, and says what has become of it.

use maud::{Markup, html};

use super::address::Address;
use super::conflicts::Conflicts;
use super::consequences::leftovers;
use super::error::WebError;
use super::page::{self, PageAnswer};
use super::plans::{Action, PlannedRestore};
use super::visit::{Notice, Visit};
use crate::api::{self, Completion, Report, RestoreReport, Resumable};
use crate::error::Result;
use crate::render::retry::{guards, resume_line};

/// How to go on with a new conversation. `prefix` goes before the agent's command.
pub fn resume_note(conversation: &Resumable, prefix: &str) -> Markup {
    html! {
        @if let Some(line) = resume_line(conversation, prefix, false) {
            div.subheading { h2 { "To go on with the conversation" } }
            div #resume { (page::command(&line)) }
            @if !conversation.prompt.is_empty() {
                div.subheading { h2 { "It ends before this prompt" } }
                (page::command(&conversation.prompt))
            }
        }
    }
}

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
        let is_outdated = planned.differs_from(&shown)?;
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
        let (workspace, title) = (&planned.workspace, planned.title);
        let (report, more) = match planned.action {
            Action::Restore(files) => (api::commit(workspace, *files, &|_, _| ())?, None),
            Action::Merge(merge) => {
                let (report, is_outdated) = merge.commit(workspace, &|_, _| ())?;
                let is_done = !is_outdated && report.completion() == Completion::Done;
                (report, is_done.then(|| html! {}))
            }
            Action::Retry(retry) => {
                let report = retry.commit(workspace, &|_, _| ())?;
                let note = (!report.has_failed())
                    .then(|| resume_note(&report.conversation, &guards(&report)));
                (report.files, note)
            }
        };
        Ok(match more {
            Some(more) if report.step.is_none() => self.announce(
                self.to(""),
                Notice::plain("Done. No file had to change.".into(), more),
            ),
            more => self.outcome(title, &report, more.unwrap_or_default()),
        })
    }
}
