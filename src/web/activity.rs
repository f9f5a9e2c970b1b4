//! The latest steps, and the views of one step, prompt, session or span.

use maud::{Markup, html};

use super::address::Address;
use super::changes::OPEN_FILES;
use super::error::WebError;
use super::page::{self, PageAnswer};
use super::visit::{EVERYWHERE, Visit};
use crate::api::{
    self, ChangeKind, Compared, LogItem, LogOptions, NetChanges, OutlineItem, PathName, StepReport,
    WorkName, WorkReport, Workspace,
};
use crate::error::Result;
use crate::render::count;

const STEPS_LISTED: usize = 40;
const FILES_NAMED: usize = 3;
/// The changes of more steps than this follow their page.
const STEPS_AWAITED: usize = 200;

fn work_of(step: &StepReport) -> WorkName {
    step.prompt_id.unwrap_or(step.id.into())
}

pub fn for_a_person(options: LogOptions) -> LogOptions {
    LogOptions {
        breadth: EVERYWHERE,
        is_brief: true,
        hides_refreshes: true,
        ..options
    }
}

pub fn nothing_yet() -> Markup {
    html! {
        div.empty {
            h2 { "Nothing has changed yet" }
            p { "Work in that directory, or start an agent there. Each change shows up here as it happens." }
            (page::command("overlayctl run -- claude"))
        }
    }
}

/// The first few paths of a change.
pub fn named_paths(net: &NetChanges) -> Markup {
    html! {
        @if net.is_large_deletion { span.tag.bad { "deleted " (count(net.own_counts.deleted, "path")) } }
        @for OutlineItem { change, folded } in net.outline.iter().take(FILES_NAMED) {
            @if folded.is_some() && change.change != ChangeKind::Deleted { span.dim.path { (change.path.to_string()) } }
            @else { span.named { (page::letter(change.change)) (page::path(&change.path)) } }
        }
        @if net.outline.len() > FILES_NAMED { span.dim { (count(net.own_counts.total(), "path")) " in all" } }
    }
}

/// What was saved outside the mount for a step, unless a worktree's commit only reached its own repository.
fn outside<'a>(workspace: &Workspace, step: &'a StepReport) -> impl Iterator<Item = &'a PathName> {
    (step.outside.iter()).filter(|path| !workspace.is_in_own_git(&path.0))
}

/// What a step changed, in a line.
fn outline(workspace: &Workspace, step: &StepReport) -> Markup {
    html! {
        span.outline {
            @if !step.refusals.is_empty() { span.tag.bad { (count(step.refusals.len(), "change")) " refused" } }
            (named_paths(&step.net))
            @for path in outside(workspace, step).take(FILES_NAMED) { span.tag.warn { "outside: " (page::short(&path.0)) } }
            @for what in &step.irreversible { span.tag.warn { "cannot be taken back: " (what) } }
        }
    }
}

/// The first of some warnings, and how many more there are.
fn warnings(tone: &str, all: impl Iterator<Item = Markup>) -> Markup {
    let all = Vec::from_iter(all);
    html! {
        @if !all.is_empty() {
            div class={ "banner stacked " (tone) } {
                @for warning in all.iter().take(STEPS_LISTED) { span { (warning) } }
                @if all.len() > STEPS_LISTED { span { "and " (all.len() - STEPS_LISTED) " more" } }
            }
        }
    }
}

/// Those of all its steps, whichever are listed.
fn warnings_of(workspace: &Workspace, work: &WorkReport) -> Markup {
    let steps = || work.noted.iter();
    let refusals = steps().flat_map(|step| &step.refusals);
    let outside =
        std::collections::BTreeSet::from_iter(steps().flat_map(|step| outside(workspace, step)));
    html! {
        (warnings("bad", refusals.map(|it| html! { "Refused: " (it.action) " " (page::path(&it.path)) " (" (it.rule) ")" })))
        (warnings("warn", steps().flat_map(|step| &step.irreversible).map(|what| html! { "Cannot be taken back: " (what) })))
        (warnings("warn", outside.iter().map(|path| html! { "Saved outside the mount before it could be changed: " span.path { (page::short(&path.0)) } })))
    }
}

impl Visit<'_> {
    /// Newest first, and whether there are more.
    pub fn steps(&self, options: LogOptions) -> Result<(Vec<StepReport>, bool)> {
        let (mut steps, mut has_more) = (Vec::new(), false);
        api::log(&self.workspace, &for_a_person(options))?.for_each(|item| {
            match item {
                LogItem::Step(step) => steps.push(*step),
                LogItem::More => has_more = true,
                _ => {}
            }
            Ok(())
        })?;
        Ok((steps, has_more))
    }

    pub fn step_row(&self, step: &StepReport, names_actor: bool) -> Markup {
        html! {
            a.item.step href=(self.to("work").and("id", step.id)) {
                span.id { (step.id.to_string()) }
                span.what { @if names_actor { (page::actor(&step.actor, step.session)) } code { (step.command) } (outline(&self.workspace, step)) }
                (page::time(step.time))
            }
        }
    }

    /// Each prompt has its steps under it, wherever other work came between them.
    pub fn step_list(&self, steps: &[StepReport]) -> Markup {
        let mut groups: Vec<Vec<&StepReport>> = Vec::new();
        for step in steps {
            let work = work_of(step);
            match groups.iter_mut().find(|group| work_of(group[0]) == work) {
                Some(group) => group.push(step),
                None => groups.push(vec![step]),
            }
        }
        for group in &mut groups {
            group.sort_by_key(|step| step.time);
        }
        html! {
            @for group in groups {
                section.card {
                    @if let Some(prompt) = group[0].prompt_id {
                        a.item.prompt href=(self.to("work").and("id", prompt)) {
                            span.id { (prompt.to_string()) }
                            span.what { (page::actor(&group[0].actor, group[0].session)) strong { (group[0].prompt.as_deref().unwrap_or("(purged)")) } (page::state(group[0].prompt_state)) }
                        }
                    }
                    @for step in &group { (self.step_row(step, step.prompt_id.is_none())) }
                }
            }
        }
    }

    pub fn activity(&self) -> Result<PageAnswer> {
        let until = self.query.text("until").map(str::to_owned);
        let (steps, has_more) = self.steps(LogOptions {
            limit: Some(STEPS_LISTED),
            until: until.clone(),
            ..LogOptions::default()
        })?;
        let place = page::short(self.workspace.place());
        let main = html! {
            div.heading data-live[until.is_none()] { h1 { "Activity in " span.path { (place) } } }
            @if steps.is_empty() { (nothing_yet()) }
            (self.step_list(&steps))
            @if let Some(oldest) = steps.last().filter(|_| has_more) { nav.pager { a.button href=(self.to("activity").and("until", oldest.id)) { "Older" } } }
        };
        Ok(PageAnswer::Page(place, main))
    }

    fn accept_button(&self, id: WorkName, work: &WorkReport) -> Markup {
        let is_open = matches!(
            work.state,
            Some(api::PromptState::New | api::PromptState::PartlyReverted)
        );
        html! { @if is_open { (page::accept_button(self.to("accept").with("of", self.workspace.place()), id, work.seen)) } }
    }

    fn work_heading(&self, id: WorkName, work: &WorkReport, title: &str) -> Markup {
        let prompt = work.first.prompt.as_ref().map(|prompt| prompt.id);
        let above = [
            prompt.filter(|_| id.noun() == "step"),
            work.session.filter(|&session| session != id),
        ];
        // An agent's work is taken back as the command would in its repository.
        let (place, own) = (work.place.acting(), &work.place.own.dir);
        let revert = match work.session {
            Some(_) => page::acting("preview", id, place).with("do", "revert"),
            None => self.action("revert").and("id", id),
        };
        html! {
            div.heading data-live data-selected=(id.to_string()) {
                div {
                    p.eyebrow {
                        (id.noun()) " " (id.to_string())
                        (page::actor(&work.first.actor, work.session))
                        (page::state(work.state))
                        @for above in above.into_iter().flatten() { a href=(self.to("work").and("id", above)) { "in " (above.noun()) " " (above.to_string()) } }
                        span { (page::time(work.time)) " to " (page::time(work.end)) }
                    }
                    h1.mono[id.noun() == "step"] { (title) }
                }
                div.actions {
                    a.button href=(self.to("files").with("at", format!("before {id}"))) { "Files before" }
                    a.button href=(self.action("rewind").with("when", format!("before {id}")).with("dir", own)) { "Rewind to before" }
                    @if id.noun() == "prompt" {
                        (self.accept_button(id, work))
                        (page::retry_links(id, place))
                    }
                    @if work.state != Some(api::PromptState::Reverted) {
                        a.button.primary data-key="r" href=(revert) { "Revert " (if id.noun().ends_with('s') { "these " } else { "this " }) (id.noun()) }
                    }
                }
            }
        }
    }

    pub fn work(&self) -> Result<PageAnswer> {
        let id: WorkName = self.query.required("id")?;
        let first: usize = self.query.parsed("steps_from").unwrap_or(0);
        let (options, listed) = (
            for_a_person(LogOptions::default()),
            first..first.saturating_add(STEPS_LISTED),
        );
        let work = match api::work(&self.workspace, id, &options, listed) {
            Ok(work) => work,
            // A project's prompts and sessions have one list of ids, whichever store has them.
            Err(err) => {
                let home = Workspace::open(self.workspace.place())?.of_work(Some(id))?;
                let there = Address::like("work", self.query).with("w", home.place());
                let is_elsewhere = home.place() != self.workspace.place();
                let redirect = is_elsewhere.then(|| PageAnswer::Redirect(there.to_string()));
                return redirect.ok_or(err);
            }
        };
        let actor = if work.first.actor == "user" {
            "yours"
        } else {
            &work.first.actor
        };
        let title = match (id.noun(), &work.first.prompt) {
            ("step", _) => work.first.command.clone(),
            ("prompt", Some(prompt)) => prompt.text.clone().unwrap_or("(purged)".into()),
            ("session", _) => format!("A session of {actor}"),
            _ => format!("{} of {actor}", count(work.step_count, "step")),
        };
        let own = work.session.map(|_| &*work.place.own.dir);
        let here = || Address::like("work", self.query).without("done");
        let changes = if work.step_count <= STEPS_AWAITED {
            self.changes(&self.listed_diff()?, "work", own, OPEN_FILES)
        } else {
            let address = Address::like("changes", self.query);
            let address = own
                .iter()
                .fold(address, |address, own| address.with("own", own));
            html! { details.bare open data-src=(address) { summary {} div.body { p.note { "Adding up the changes of " (count(work.step_count, "step")) "…" } } } }
        };
        let main = html! {
            (self.notice(work.state == Some(api::PromptState::Reverted)))
            (self.work_heading(id, &work, &title))
            (warnings_of(&self.workspace, &work))
            @if !["step", "prompt"].contains(&id.noun()) { (self.step_list(&work.steps)) } @else if id.noun() == "prompt" {
                section.card { @for step in &work.steps { (self.step_row(step, false)) } }
            }
            (page::pager_by("steps_from", &here(), first, STEPS_LISTED, work.step_count))
            (changes)
        };
        Ok(PageAnswer::Page(format!("{id} {title}"), main))
    }

    pub fn span(&self) -> Result<PageAnswer> {
        let (from, to): (String, String) =
            (self.query.required("from")?, self.query.required("to")?);
        let (steps, has_more) = self.steps(LogOptions {
            since: Some(from),
            until: Some(to),
            limit: Some(STEPS_LISTED),
            ..LogOptions::default()
        })?;
        let diff = self.listed_diff()?;
        let Compared::Instants { from, to } = diff.compared else {
            return Err(WebError::BadParameter { name: "from" }.into());
        };
        // A step that goes on changes no row, but the diffs must be fetched again.
        let seen = to.is_none().then(|| diff.seen()).transpose()?;
        let main = html! {
            div.heading data-live data-seen=[seen.map(|it| it.0)] data-from=(from.exact()) data-to=[to.map(|to| to.exact())] {
                div {
                    p.eyebrow { "span" span { (page::time(from)) " to " @if let Some(to) = to { (page::time(to)) } @else { "now" } } }
                    h1 { @if has_more { "Over " } (count(steps.len(), "step")) }
                }
                div.actions {
                    a.button href=(self.to("files").with("at", from.exact())) { "Files at its start" }
                    a.button.primary href=(self.action("rewind").with("when", from.exact())) { "Rewind to its start" }
                }
            }
            (self.step_list(&steps))
            (self.changes(&diff, "span", None, OPEN_FILES))
        };
        Ok(PageAnswer::Page("A span of time".into(), main))
    }
}
