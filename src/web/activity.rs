//! The latest steps, and the views of one step, prompt, session or span.

use maud::{Markup, html};

use super::page::{self, PageAnswer};
use super::visit::{EVERYWHERE, Visit};
use crate::api::{self, ChangeKind, LogItem, LogOptions, OutlineItem, StepReport, WorkName};
use crate::error::Result;
use crate::render::count;

const STEPS_LISTED: usize = 40;
const FILES_NAMED: usize = 3;

fn work_of(step: &StepReport) -> WorkName {
    step.prompt_id.unwrap_or(step.id.into())
}

/// Says so if the step's prompt has been taken back.
fn state_tag(step: &StepReport) -> Markup {
    let state = step.prompt_state.filter(|state| state.is_taken_back());
    html! { @if let Some(state) = state { " " span.tag.warn { (state.words()) } } }
}

/// What a step changed, in a line.
fn outline(step: &StepReport) -> Markup {
    let net = &step.net;
    html! {
        span.outline {
            @if net.is_large_deletion { span.tag.bad { "deleted " (count(net.own_counts.deleted, "path")) } }
            @if !step.refusals.is_empty() { span.tag.bad { (count(step.refusals.len(), "change")) " refused" } }
            @for OutlineItem { change, folded } in net.outline.iter().take(FILES_NAMED) {
                @if folded.is_some() && change.change != ChangeKind::Deleted { span.dim.path { (change.path.to_string()) } }
                @else { span.named { (page::letter(change.change)) (page::path(&change.path)) } }
            }
            @if net.outline.len() > FILES_NAMED { span.dim { (count(net.own_counts.total(), "path")) " in all" } }
            @for path in step.outside.iter().take(FILES_NAMED) { span.tag.warn { "outside: " (page::short(&path.0)) } }
            @for what in &step.irreversible { span.tag.warn { "cannot be taken back: " (what) } }
        }
    }
}

impl Visit<'_> {
    /// Newest first, and whether there are more.
    pub fn steps(&self, mut options: LogOptions) -> Result<(Vec<StepReport>, bool)> {
        let (mut steps, mut has_more) = (Vec::new(), false);
        (options.breadth, options.is_brief, options.hides_refreshes) = (EVERYWHERE, true, true);
        api::log(&self.workspace, &options)?.for_each(|item| {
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
                span.what { @if names_actor { (page::actor(&step.actor, step.session)) } code { (step.command) } (outline(step)) }
                (page::time(step.time))
            }
        }
    }

    /// Each prompt has its steps under it, wherever other work came between them.
    fn step_list(&self, steps: &[StepReport]) -> Markup {
        let mut groups: Vec<Vec<&StepReport>> = Vec::new();
        for step in steps {
            let work = work_of(step);
            match groups.iter_mut().find(|group| work_of(group[0]) == work) {
                Some(group) => group.push(step),
                None => groups.push(vec![step]),
            }
        }
        html! {
            @for group in groups {
                section.card {
                    @if let Some(prompt) = group[0].prompt_id {
                        a.item.prompt href=(self.to("work").and("id", prompt)) {
                            span.id { (prompt.to_string()) }
                            span.what { (page::actor(&group[0].actor, group[0].session)) strong { (group[0].prompt.as_deref().unwrap_or("(purged)")) } (state_tag(group[0])) }
                        }
                    }
                    @for step in group.iter().rev() { (self.step_row(step, step.prompt_id.is_none())) }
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
            @if steps.is_empty() {
                div.empty {
                    h2 { "Nothing has changed yet" }
                    p { "Work in that directory, or start an agent there. Each change shows up here as it happens." }
                    (page::command("overlayctl run -- claude"))
                }
            }
            (self.step_list(&steps))
            @if let Some(oldest) = steps.last().filter(|_| has_more) { nav.pager { a.button href=(self.to("").and("until", oldest.id)) { "Older" } } }
        };
        Ok(PageAnswer::Page(place, main))
    }

    pub fn work(&self) -> Result<PageAnswer> {
        let id: WorkName = self.query.required("id")?;
        let (mut steps, has_more) = self.steps(LogOptions {
            work: Some(id),
            limit: Some(STEPS_LISTED),
            ..LogOptions::default()
        })?;
        steps.reverse();
        let (first, place) = (steps.first(), api::place_of_work(&self.workspace, id)?);
        let title = match (id.noun(), first) {
            ("step", Some(step)) => step.command.clone(),
            ("prompt", Some(step)) => step.prompt.clone().unwrap_or_default(),
            ("session", Some(step)) => format!("A session of {}", step.actor),
            (_, Some(step)) => format!("Work of {}", step.actor),
            _ => "No net change".into(),
        };
        let revert = self.action("revert").and("id", id);
        let main = html! {
            @if self.query.text("done").is_some() {
                form.banner.good method="post" action=(revert.clone().with("undo", "1")) role="status" {
                    span { "Done, as step " (id.to_string()) "." }
                    button.primary type="submit" { "Undo" }
                }
            }
            div.heading data-selected=(id.to_string()) {
                div {
                    p.eyebrow {
                        (id.noun()) " " (id.to_string())
                        @if let Some(step) = first {
                            (page::actor(&step.actor, step.session))
                            @if id.noun() == "prompt" { (state_tag(step)) }
                            @for above in [step.prompt_id.filter(|_| id.noun() == "step"), step.session.filter(|&session| session != id)].into_iter().flatten() {
                                a href=(self.to("work").and("id", above)) { "in " (above.noun()) " " (above.to_string()) }
                            }
                            span { (page::time(step.time)) " to " (page::time(steps.iter().map(|step| step.end).max().unwrap_or(step.end))) }
                        }
                    }
                    h1.mono[id.noun() == "step"] { (title) }
                }
                div.actions {
                    a.button href=(self.to("files").with("at", format!("before {id}"))) { "Files before" }
                    a.button href=(self.action("rewind").with("when", format!("before {id}")).with("dir", &place)) { "Rewind to before" }
                    a.button.primary href=(revert) { "Revert " (if id.noun().ends_with('s') { "these " } else { "this " }) (id.noun()) }
                }
            }
            @if !["step", "prompt"].contains(&id.noun()) { (self.step_list(&steps)) } @else if id.noun() == "prompt" {
                section.card { @for step in &steps { (self.step_row(step, false)) } }
            }
            @if has_more { p.dim { "These are its last " (STEPS_LISTED) " steps. The changes below are those of all." } }
            @for refusal in steps.iter().flat_map(|step| &step.refusals).take(STEPS_LISTED) {
                p.banner.bad { span { "Refused: " (refusal.action) " " (page::path(&refusal.path)) " (" (refusal.rule) ")" } }
            }
            @for path in steps.iter().flat_map(|step| &step.outside).take(STEPS_LISTED) {
                p.banner.warn { span { "Saved outside the mount before it could be changed: " span.path { (page::short(&path.0)) } } }
            }
            (self.changes("work", first.filter(|step| step.session.is_some()).map(|_| &*place))?)
        };
        Ok(PageAnswer::Page(format!("{id} {title}"), main))
    }

    pub fn span(&self) -> Result<PageAnswer> {
        let (from, to): (String, String) =
            (self.query.required("from")?, self.query.required("to")?);
        let (steps, has_more) = self.steps(LogOptions {
            since: Some(from.clone()),
            until: Some(to.clone()),
            limit: Some(STEPS_LISTED),
            ..LogOptions::default()
        })?;
        let main = html! {
            div.heading {
                div {
                    p.eyebrow { "span" @if let Some((newest, oldest)) = steps.first().zip(steps.last()) { span { (page::time(oldest.time)) " to " (page::time(newest.end)) } } }
                    h1 { @if has_more { "Over " } (count(steps.len(), "step")) }
                }
                div.actions {
                    a.button href=(self.to("files").with("at", &from)) { "Files at its start" }
                    a.button.primary href=(self.action("rewind").with("when", &from)) { "Rewind to its start" }
                }
            }
            (self.step_list(&steps))
            (self.changes("span", None)?)
        };
        Ok(PageAnswer::Page("A span of time".into(), main))
    }
}
