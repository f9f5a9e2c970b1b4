//! The page that asks before files change: the very lines that will, and what is in the way.

use maud::{Markup, html};

use super::address::Address;
use super::changes::{MOST_LINES, hunk_list};
use super::consequences::cautions;
use super::page::{self, PageAnswer};
use super::plans::{Action, PlannedRestore};
use super::visit::Visit;
use crate::api::{
    Completion, PathAction, PathName, PlannedPatch, Purpose, Report, RestoredPath, RetryReport,
    Shown,
};
use crate::error::Result;
use crate::render::{self, count};

const PATHS_PER_PAGE: usize = 300;
const PROMPTS_LISTED: usize = 20;
/// The lines of this many paths come with the page, and those of others when they are opened.
const PATHS_OPEN: usize = 12;
const LINES_AT_FIRST: usize = 300;

fn is_folded(RestoredPath { path, .. }: &&RestoredPath) -> bool {
    let mut dirs = path.0.parent().into_iter().flatten();
    path.in_git_dir() || dirs.any(crate::policy::is_regenerable_name)
}

fn verb(action: PathAction, is_merge: bool) -> Markup {
    let (word, class) = match action {
        PathAction::Create if is_merge => ("add", "added"),
        PathAction::Create => ("bring back", "added"),
        PathAction::Remove => ("remove", "deleted"),
        PathAction::Move => ("move", "renamed"),
        PathAction::Modify => ("change", "modified"),
        PathAction::Attributes => ("attributes", "modified"),
    };
    html! { span class={ "count verb " (class) } { (word) } }
}

fn conversation_note(retry: &RetryReport) -> Markup {
    html! {
        p.banner { span { "A new conversation will have the turns before " q.words { (retry.conversation.prompt) } ". The original stays as it is." } }
        @if let Some(agent) = &retry.still_running {
            p.banner.warn { "Its agent is still running (pid " (agent.pid) "). Quit it: it keeps the old conversation, and may go on changing files." }
        }
    }
}

impl Visit<'_> {
    fn lines_address(&self, path: &PathName) -> Address {
        Address::like("planned", self.query).with("show", &path.0)
    }

    fn planned_lines(&self, path: &PathName, patch: &PlannedPatch, room: usize) -> Markup {
        let (first, hunks) = (
            self.query.parsed("hunks_from").unwrap_or(0),
            Vec::from_iter(&patch.hunks),
        );
        let more = self.lines_address(path);
        let (lines, is_cut) = hunk_list(&path.0, &hunks, (first, room), &more, |_| html! {});
        html! {
            (lines)
            @for remark in &patch.remarks { p.note { (remark) } }
            @if is_cut { p.note { "The rest of that hunk is too long to show." } }
            @if hunks.is_empty() && patch.remarks.is_empty() { p.note { "No line changes." } }
        }
    }

    /// One path's lines, which were not opened with the preview.
    pub fn planned(&self) -> Result<PageAnswer> {
        let (planned, path) = (
            self.plan(false)?,
            PathName(self.query.required_path("show")?),
        );
        let patches = planned.files().patches(&planned.workspace, &[&path])?;
        Ok(PageAnswer::Fragment(self.planned_lines(
            &path,
            &patches[0],
            MOST_LINES,
        )))
    }

    fn planned_paths(&self, planned: &PlannedRestore, here: &Address) -> Result<Markup> {
        let report = planned.files().preview();
        let outside = report
            .outside
            .changes
            .iter()
            .filter(|_| report.outside.included);
        let (folded, own): (Vec<_>, Vec<_>) =
            report.changes.iter().chain(outside).partition(is_folded);
        let first = self.query.parsed("first").unwrap_or(0);
        let listed = || own.iter().skip(first).take(PATHS_PER_PAGE);
        let open = Vec::from_iter(listed().take(PATHS_OPEN).map(|change| &change.path));
        let patches = planned.files().patches(&planned.workspace, &open)?;
        Ok(html! {
            @if !own.is_empty() || !folded.is_empty() {
                div.subheading { h2 { (render::restore::tally(report)) } span.dim { "from what is there now" } (page::layouts()) }
                @for (at, change) in listed().enumerate() {
                    @let patch = patches.get(at);
                    details.file open[patch.is_some_and(|it| !it.hunks.is_empty() || !it.remarks.is_empty())] data-src=[patch.is_none().then(|| self.lines_address(&change.path))] {
                        summary.item {
                            (verb(change.action, matches!(report.purpose, Purpose::Merge(_))))
                            span.what { @if let Some(from) = &change.from { (page::path(from)) " → " } (page::path(&change.path)) }
                        }
                        div.body { @if let Some(patch) = patch { (self.planned_lines(&change.path, patch, LINES_AT_FIRST)) } @else { p.note { "Reading…" } } }
                    }
                }
                (page::pager(here, first, PATHS_PER_PAGE, own.len()))
                @if !folded.is_empty() { p.note { (count(folded.len(), "path")) " inside .git and regenerable directories" } }
            }
        })
    }

    /// `refusal` says why the preview before it was not carried out.
    pub fn show_preview(
        &self,
        planned: &PlannedRestore,
        refusal: Option<&str>,
    ) -> Result<PageAnswer> {
        let (report, title, conflicts) = (
            planned.files().preview(),
            &planned.title,
            planned.conflicts(),
        );
        let here = Address::like("preview", self.query).without("stamp");
        let obstacle = conflicts.obstacle().or_else(|| match planned.has_work() {
            true => None,
            false if report.completion() != Completion::Done => {
                Some("None of it can be done.".into())
            }
            false if conflicts.flag() != Some(String::new()) => {
                Some("With these choices, no file changes.".into())
            }
            false => {
                Some("There is nothing to do: those files already are as they would be.".into())
            }
        });
        let paths = self.planned_paths(planned, &here)?;
        let stamp = self.app.previews.lock().add(Shown::of(planned.files()));
        let main = html! {
            @if let Some(refusal) = refusal { p.banner.bad role="alert" { "Nothing was changed, because " (refusal) ". This is the new one." } }
            div.heading {
                div { p.eyebrow { "preview" @if let Purpose::Rewind { time, .. } = report.purpose { span { "back to " (page::time(time)) } } } h1 { (title) } }
                form.actions method="post" action=(here.clone().and("stamp", stamp)) {
                    @if let Some(obstacle) = &obstacle { span.dim #obstacle { (obstacle) } }
                    (self.cancel())
                    button.primary #confirm type="submit" data-key="y" disabled[obstacle.is_some()] { (title.split(' ').next().unwrap_or_default()) }
                }
            }
            @if !report.prompts.is_empty() && !matches!(report.purpose, Purpose::Merge(_)) {
                section.card {
                    @for prompt in report.prompts.iter().take(PROMPTS_LISTED) { div.plain.prompt { span.id { (prompt.id.to_string()) } strong.what { (prompt.text.as_deref().unwrap_or("(purged)")) } } }
                    @if report.prompts.len() > PROMPTS_LISTED { p.note { "and " (count(report.prompts.len() - PROMPTS_LISTED, "more prompt")) } }
                }
            }
            @if let Action::Retry(retry) = &planned.action { (conversation_note(retry.preview())) }
            (cautions(report, &here))
            (conflicts.render(self.query))
            (paths)
            @if let Some(command) = planned.command_line() {
                div.subheading { h2 { "The same in a terminal" } }
                (page::command(&command))
            }
        };
        Ok(PageAnswer::Page(title.clone(), main))
    }

    /// The script leads it to the view that came before, if there was one.
    pub fn cancel(&self) -> Markup {
        let subject = match self.query.text("id") {
            Some(id) => self.to("work").with("id", id),
            None => self.to(""),
        };
        html! { a.button data-cancel data-key="Escape" href=(subject) { "Cancel" } }
    }

    pub fn preview(&self) -> Result<PageAnswer> {
        self.show_preview(&self.plan(false)?, None)
    }
}
