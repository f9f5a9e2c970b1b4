//! Revert, restore and rewind: the preview, and the request that carries it out.

use std::path::{Path, PathBuf};

use maud::{Markup, html};

use super::address::Address;
use super::error::WebError;
use super::page::{self, PageAnswer};
use super::visit::Visit;
use crate::api::{
    self, Breadth, Completion, HunkId, OnConflict, PathAction, PathName, Prepared, Purpose, Report,
    RestoreOptions, RestoreReport, RestoredPath, RevertOptions, RewindOptions, Shown, StepChoice,
    WorkName, Workspace,
};
use crate::error::Result;
use crate::render::{self, count};
use crate::sys::quoted;

const PATHS_LISTED: usize = 300;

/// A restore that is ready, and the command that does the same.
struct PlannedRestore {
    workspace: Workspace,
    prepared: Prepared,
    title: String,
    command: String,
}

fn command_line(dir: &Path, words: &[&str], paths: &[PathBuf]) -> String {
    let mut line = vec![format!("overlayctl -C {}", quoted(dir))];
    line.extend(words.iter().filter(|word| !word.is_empty()).map(quoted));
    line.extend((!paths.is_empty()).then(|| "--".into()));
    line.extend(paths.iter().map(quoted));
    line.join(" ")
}

fn paths(report: &RestoreReport) -> Markup {
    let outside = report
        .outside
        .changes
        .iter()
        .filter(|_| report.outside.included);
    let is_folded = |RestoredPath { path, .. }: &&RestoredPath| {
        let mut dirs = path.0.parent().into_iter().flatten();
        path.in_git_dir() || dirs.any(crate::policy::is_regenerable_name)
    };
    let (folded, own): (Vec<_>, Vec<_>) = report.changes.iter().chain(outside).partition(is_folded);
    html! {
        @if !own.is_empty() || !folded.is_empty() {
            div.subheading { h2 { (render::restore::tally(report)) } }
            section.card {
                @for change in own.iter().take(PATHS_LISTED) {
                    @let (word, class) = match change.action {
                        PathAction::Create => ("bring back", "added"),
                        PathAction::Remove => ("remove", "deleted"),
                        PathAction::Move => ("move", "renamed"),
                        PathAction::Modify => ("change", "modified"),
                        PathAction::Attributes => ("attributes", "modified"),
                    };
                    div.plain { span class={ "count verb " (class) } { (word) } span.what { @if let Some(from) = &change.from { (page::path(from)) " → " } (page::path(&change.path)) } }
                }
                @if own.len() > PATHS_LISTED { p.note { "and " (own.len() - PATHS_LISTED) " more" } }
                @if !folded.is_empty() { p.note { (count(folded.len(), "path")) " inside .git and regenerable directories" } }
            }
        }
    }
}

impl Visit<'_> {
    fn flag(&self, name: &'static str) -> bool {
        self.query.text(name).is_some()
    }

    /// `word`, if the address has the flag `name`.
    fn word(&self, name: &'static str, word: &'static str) -> &'static str {
        if self.flag(name) { word } else { "" }
    }

    fn plan(&self) -> Result<PlannedRestore> {
        let dir = self.query.path("dir");
        let dir = dir.as_deref().unwrap_or(self.workspace.place());
        let workspace = Workspace::open(dir)?;
        let paths = Vec::from_iter(self.query.path("path"));
        let named = paths.first().map(|path| PathName(path.clone()).to_string());
        let (title, command, prepared) = match self.query.text("do") {
            Some("revert") => {
                let (title, options) = self.revert(dir, paths, named)?;
                let prepared = api::prepare_revert(&workspace, &options)?;
                (title, options.command, prepared)
            }
            Some("restore") => {
                let named = named.ok_or(WebError::BadParameter { name: "path" })?;
                let from = self.query.text("when");
                let words = ["restore", self.word("when", "--from"), from.unwrap_or("")];
                let options = RestoreOptions {
                    command: command_line(dir, &words, &paths),
                    from: from.map(Into::into),
                    paths,
                };
                let prepared = api::prepare_restore(&workspace, &options)?;
                (format!("Restore {named}"), options.command, prepared)
            }
            Some("rewind") => {
                let options = self.rewind(dir, paths)?;
                let prepared = api::prepare_rewind(&workspace, &options)?;
                let named = named.unwrap_or_else(|| page::short(dir));
                (format!("Rewind {named}"), options.command, prepared)
            }
            _ => return Err(WebError::BadParameter { name: "do" }.into()),
        };
        Ok(PlannedRestore {
            workspace,
            prepared,
            title,
            command,
        })
    }

    /// Also returns its title.
    fn revert(
        &self,
        dir: &Path,
        paths: Vec<PathBuf>,
        named: Option<String>,
    ) -> Result<(String, RevertOptions)> {
        let id: WorkName = self.query.required("id")?;
        let outside = self.flag("outside") || self.flag("undo");
        let (on_conflict, settle) = match self.query.text("settle") {
            Some("ours") => (OnConflict::Ours, "--ours"),
            Some("theirs") => (OnConflict::Theirs, "--theirs"),
            Some("markers") => (OnConflict::Markers, "--markers"),
            _ => (OnConflict::Stop, ""),
        };
        let words = [
            "revert",
            &id.to_string(),
            "--all",
            self.word("hunk", "--patch"),
            settle,
            self.word("keep_git", "--keep-git"),
            if outside { "--outside" } else { "" },
        ];
        let command = command_line(dir, &words, &paths);
        let mut options = RevertOptions::new(StepChoice::Named(vec![id]), command);
        (options.on_conflict, options.keep_git) = (on_conflict, self.flag("keep_git"));
        options.breadth = Breadth { all: true, outside };
        let mut part = named.map_or(String::new(), |path| format!("{path} of "));
        match self.query.parsed("hunk").map(HunkId) {
            Some(hunk) => self.with_change(|entry| {
                let at = entry.patch()?.hunks().position(|it| it.id() == hunk);
                part = format!("hunk {} in {part}", at.ok_or(WebError::HunkChanged)? + 1);
                options.part = Some(entry.part(Some([hunk].into())));
                Ok(())
            })?,
            None => options.paths = paths,
        }
        Ok((format!("Revert {part}{} {id}", id.noun()), options))
    }

    fn rewind(&self, dir: &Path, paths: Vec<PathBuf>) -> Result<RewindOptions> {
        let when: String = self.query.required("when")?;
        let all = paths.is_empty() && dir == self.workspace.place();
        let words = [
            "rewind",
            &when,
            if all { "--all" } else { "" },
            self.word("keep_git", "--keep-git"),
            self.word("unseen", "--unseen"),
            self.word("outside", "--outside"),
        ];
        Ok(RewindOptions {
            command: command_line(dir, &words, &paths),
            when,
            paths,
            all,
            keep_git: self.flag("keep_git"),
            outside: self.flag("outside"),
            unseen: self.flag("unseen"),
            ..RewindOptions::default()
        })
    }

    /// What somebody should know of a restore, each with the choice that it leaves them.
    fn cautions(&self, report: &RestoreReport) -> Markup {
        let here = || {
            Address::like("preview", self.query)
                .without("stamp")
                .without("undo")
        };
        let (conflicts, logs) = (report.purpose.conflicts(), report.purpose.logs());
        let kept = match &report.purpose {
            Purpose::Revert { kept_commits, .. } => &kept_commits[..],
            _ => &[],
        };
        html! {
            @if !conflicts.is_empty() {
                div.banner.bad.stacked {
                    strong { (count(conflicts.len(), "conflict")) " with later work" }
                    @for conflict in conflicts.iter().take(PATHS_LISTED) {
                        span { (page::path(&conflict.path)) ": " (conflict.reason) }
                        pre { (both_sides(conflict)) }
                    }
                    div.actions {
                        @for (settle, label) in [("ours", "Keep what is there now"), ("theirs", "Take what was there before"), ("markers", "Keep both, with markers")] {
                            a.button.chosen[self.query.text("settle") == Some(settle)] href=(here().with("settle", settle)) { (label) }
                        }
                        @if conflicts.iter().any(|conflict| conflict.path.in_git_dir()) { a.button href=(here().with("keep_git", "1")) { "Leave .git alone" } }
                    }
                }
            }
            @if !report.unrestored.is_empty() {
                div.banner.bad.stacked {
                    strong { "History cannot restore " (count(report.unrestored.len(), "path")) }
                    @for left in report.unrestored.iter().take(PATHS_LISTED) { span { (page::path(&left.path)) ": " (left.reason) } }
                    @if report.offers_unseen && report.has_unseen { div.actions { a.button href=(here().with("unseen", "1")) { "Restore them from the baseline" } } }
                }
            }
            @let outside = if report.outside.included { &report.outside.unrestored[..] } else { &[] };
            @if !report.uncovered.is_empty() || !outside.is_empty() || !report.outside.irreversible.is_empty() {
                div.banner.bad.stacked {
                    strong { "Not taken back" }
                    @for left in report.uncovered.iter().chain(outside).take(PATHS_LISTED) { span { (page::path(&left.path)) ": " (left.reason) } }
                    @for what in report.outside.irreversible.iter().take(PATHS_LISTED) { span { (what) } }
                }
            }
            @if !logs.is_empty() {
                div.banner.warn.stacked {
                    strong { (render::restore::KEPT_LOGS) }
                    @for log in logs.iter().take(PATHS_LISTED) { span { (page::prose(&render::restore::kept_log_line(log))) } }
                }
            }
            @if !report.lost_commits.is_empty() {
                div.banner.warn { span { "Commits that go: " @for commit in &report.lost_commits { q { (commit.subject) } " " } } a.button href=(here().with("keep_git", "1")) { "Keep them" } }
            }
            @if !kept.is_empty() { p.banner { span { (page::prose(render::restore::kept_commits_note(report))) " " @for commit in kept { q { (commit.subject) } " " } } } }
            @if !report.elsewhere.is_empty() || (!report.outside.included && !report.outside.changes.is_empty()) {
                div.banner.warn {
                    span { "This leaves what was changed outside: " @for path in report.elsewhere.iter().map(|it| &it.path).chain(report.outside.changes.iter().map(|it| &it.path)).take(5) { span.path { (page::short(&path.0)) } " " } }
                    a.button href=(here().with("outside", "1")) { "Take that back too" }
                }
            }
            @if report.actors.len() > 1 || report.sessions.len() > 1 {
                p.banner.warn { span { "This takes back the work of several: " @for (actor, steps) in &report.actors { (page::actor(actor, None)) (count(*steps, "step")) " " } } }
            }
            @for holder in &report.held_open { p.banner.warn { (holder.name) " (pid " (holder.pid) ") has a file of these open, and may write its old state back. Stop it first." } }
            @if !report.newer_work.is_empty() { p.banner { span { "Newer work that was left alone: " @for path in report.newer_work.iter().take(PATHS_LISTED) { (page::path(path)) " " } } } }
        }
    }

    fn show_preview(&self, planned: PlannedRestore, is_stale: bool) -> Result<PageAnswer> {
        let (prepared, title, command) = (planned.prepared, planned.title, planned.command);
        let report = prepared.preview();
        let stamp = self.app.previews.lock().add(Shown::of(&prepared));
        let main = html! {
            @if is_stale { p.banner.bad role="alert" { "Nothing was changed, because these files changed after that preview. This is the new one." } }
            div.heading {
                div { p.eyebrow { "preview" @if let Purpose::Rewind { time, .. } = report.purpose { span { "back to " (page::time(time)) } } } h1 { (title) } }
                form.actions method="post" action=(Address::like("preview", self.query).and("stamp", stamp)) {
                    a.button data-cancel href=(self.to("")) { "Cancel" }
                    button.primary #confirm type="submit" disabled[!prepared.has_work()] { (title.split(' ').next().unwrap_or_default()) }
                }
            }
            (self.cautions(report))
            @if !prepared.has_work() && report.completion() == Completion::Done { p.banner { "There is nothing to do: those files already are as they would be." } }
            (paths(report))
            div.subheading { h2 { "The same in a terminal" } }
            (page::command(&command))
        };
        Ok(PageAnswer::Page(title, main))
    }

    pub fn preview(&self) -> Result<PageAnswer> {
        self.show_preview(self.plan()?, false)
    }

    /// An undo needs no preview: it is a revert, which keeps later work or changes nothing.
    pub fn act(&self) -> Result<PageAnswer> {
        // A server that has outlived its agent's call would pass for the user.
        if let Some(agent) = &self.app.agent
            && api::own_agent(&self.workspace)?.is_none()
        {
            let agent = agent.into();
            return Err(WebError::NoLongerTheAgent { agent }.into());
        }
        let mut action = self.plan()?;
        let is_undo = self.flag("undo") && self.query.text("do") == Some("revert");
        let stamp = self.query.parsed("stamp");
        let shown = stamp.and_then(|stamp| self.app.previews.lock().take(stamp));
        let is_stale = match shown {
            Some(shown) => shown.is_outdated(&action.workspace, &mut action.prepared)?,
            None => !is_undo,
        };
        if is_stale || !action.prepared.has_work() {
            return self.show_preview(action, is_stale);
        }
        let report = api::commit(&action.workspace, action.prepared, &|_, _| ())?;
        let done = report.step.filter(|_| !report.rolled_back);
        let is_whole = report.completion() == Completion::Done && report.newer_work.is_empty();
        if let Some(step) = done.filter(|_| is_whole) {
            let page = self.to("work").and("id", step).with("done", "1");
            return Ok(PageAnswer::Redirect(page.to_string()));
        }
        let main = html! {
            div.heading {
                div { p.eyebrow { (action.title) } h1 { @if done.is_some() { "Done, but not all of it" } @else { "Nothing was changed" } } }
                div.actions {
                    a.button href=(Address::like("preview", self.query).without("stamp")) { "Try again" }
                    @if let Some(step) = done {
                        form method="post" action=(self.action("revert").and("id", step).with("undo", "1")) { button.primary { "Undo" } }
                    }
                }
            }
            (self.cautions(&report))
            (paths(&report))
        };
        Ok(PageAnswer::Page(action.title, main))
    }
}

/// As the command line shows them.
fn both_sides(conflict: &api::ConflictReport) -> String {
    let mut text = Vec::new();
    let mut out = crate::render::Out::plain(&mut text);
    out.is_terminal = true;
    crate::render::conflict::changed_since(&mut out, conflict);
    crate::render::conflict::both_sides(&mut out, &conflict.lines, "before");
    drop(out);
    String::from_utf8_lossy(&text).into_owned()
}
