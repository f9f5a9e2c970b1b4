//! The one list of a project's prompts, or sessions, from all of its checkouts.

use std::collections::{HashMap, HashSet};

use super::groups::{GroupReport, Grouping};
use super::log::{Log, LogOptions, log};
use super::states::PromptState;
use crate::api::report::{PathName, WorkName};
use crate::api::workspace::{Project, ProjectCheckout, Workspace};
use crate::error::Result;
use crate::rewind::fate::{Fate, Fates};
use crate::store::{EntryKind, Event, Review, StepSpan};
use crate::sys::RelPath;

/// The groups of one checkout's log, each with the place of its work, and whether that is this checkout.
fn placed(
    project: &Project,
    (workspace, checkout): (&Workspace, &ProjectCheckout),
    log: &Log,
    grouping: Grouping,
) -> Result<Vec<(bool, GroupReport)>> {
    let (history, mut placed) = (&log.history, Vec::new());
    for mut group in log.groups(grouping)? {
        let mut spans = history.steps().all_of(group.id.0)?;
        spans.sort_by_key(|span| span.first);
        let homes = project.places_of((workspace, history), &spans)?;
        let home = homes.first().copied().unwrap_or(checkout);
        // It may have run in a submodule, or in one of a workspace's many repositories.
        let ran_in = spans.iter().find_map(|span| span.step.directory.as_ref());
        let is_known = |top: &RelPath| {
            let mut all = project.others.iter().chain([&project.here]);
            top.is_root() || all.any(|it| it.is_in(workspace) && it.top == *top)
        };
        let inner = ran_in.and_then(|dir| {
            let top = history.repositories().repository_of(dir);
            (!is_known(&top) && (top.within(&home.top) || !dir.within(&home.top))).then_some(top)
        });
        let place = workspace.place_of(inner.as_ref().unwrap_or(&home.top));
        (group.is_here, group.worktree) = (place == project.here.place(), PathName(place));
        let is_at_home =
            home.top == checkout.top && !project.is_all_beyond((workspace, history), &spans)?;
        placed.push((is_at_home, group));
    }
    Ok(placed)
}

impl Log {
    /// The states of the prompts whose merged work has been taken out of the checkout at `top`.
    pub(super) fn taken_out_of(&self, top: &RelPath) -> Result<HashMap<WorkName, PromptState>> {
        let (history, mut states) = (&self.history, HashMap::new());
        let fates = Fates::load(history, &self.scope.unlisted)?;
        for entry in (history.index).of_kind(EntryKind::Review, history.base.start.seq)? {
            if let Event::Review(review) = entry.event
                && let Review::TakenBack(reversal) = *review
                && let Some(step) = reversal.by.filter(|_| !reversal.merged.is_empty())
                && let Some(span) = history.index.step(step)?
                && !history.repositories().work_in(&span, top)?.1.is_empty()
            {
                let is_whole = reversal.partly.is_empty() && reversal.except.is_empty();
                let state = match fates.of(&[span])? {
                    Fate::Gone => continue,
                    Fate::Stands if is_whole => PromptState::Reverted,
                    _ => PromptState::PartlyReverted,
                };
                states.extend(reversal.merged.into_iter().map(|id| (id.into(), state)));
            }
        }
        Ok(states)
    }

    /// The same options for another checkout, where a checkpoint or a step may mean something else.
    /// `None` if they ask for nothing there.
    fn options_elsewhere(&self) -> Result<Option<LogOptions>> {
        let (instants, mut options) = (self.history.instants(), self.options.clone());
        if options.work.is_some()
            || options
                .paths
                .iter()
                .any(|it| it.has_root() || it.starts_with(".."))
        {
            return Ok(None);
        }
        if let Some(since) = &mut options.since
            && let Ok(at) = instants.resolve(since)
        {
            *since = at.time.exact();
        }
        if let Some(until) = &mut options.until {
            *until = instants.resolve(until)?.time.exact();
        }
        Ok(Some(options))
    }

    /// Those of its own `workspace`, and of the other checkouts of the project.
    pub fn project_groups(
        &self,
        workspace: &Workspace,
        grouping: Grouping,
    ) -> Result<Vec<GroupReport>> {
        let project = workspace.project(&self.history)?;
        let mut all = placed(&project, (workspace, &project.here), self, grouping)?;
        // An earlier store is of one checkout.
        let options = self
            .options_elsewhere()?
            .filter(|_| workspace.successor.is_none());
        let mut whole_stores =
            Vec::from_iter(self.scope.elsewhere.is_none().then_some(&project.here));
        for (other, options) in project
            .others
            .iter()
            .filter_map(|it| Some((it, options.as_ref()?)))
        {
            if (whole_stores.iter()).any(|it| it.location.layout == other.location.layout) {
                continue;
            }
            let mut listed = || {
                let theirs = other.open(&project.inside)?;
                let begins_later = |until: &String| {
                    theirs
                        .snapshot()
                        .is_ok_and(|it| it.instants().resolve(until).is_err())
                };
                if options.until.as_ref().is_some_and(begins_later) {
                    return Ok(Vec::new());
                }
                let log = log(&theirs, options)?;
                whole_stores.extend(log.scope.elsewhere.is_none().then_some(other));
                placed(&project, (&theirs, other), &log, grouping)
            };
            match listed() {
                Ok(mut groups) => {
                    // An id that this store has for other work means that. They come from before the two were linked.
                    let is_taken = |group: &GroupReport| {
                        let own = self.history.steps().of(group.id.0).unwrap_or_default();
                        let is_other = |span: &StepSpan| {
                            span.step.session_id().map(Into::into) != Some(group.session)
                        };
                        !other.is_in(workspace) && own.iter().any(is_other)
                    };
                    groups.retain(|(_, it)| other.was_in_project(it.end.0) && !is_taken(it));
                    all.append(&mut groups);
                }
                Err(err) => self.note_unlisted(PathName(other.place()), &err),
            }
        }
        // Each is told as its own checkout tells it.
        all.sort_by_key(|(is_at_home, _)| !is_at_home);
        let mut seen = HashSet::new();
        let mut groups = Vec::from_iter(all.into_iter().map(|(_, group)| group));
        groups.retain(|group| seen.insert(group.id));
        if !project.others.is_empty() {
            let states = self.taken_out_of(&project.here.top)?;
            for group in &mut groups {
                group.state = states.get(&group.id).copied().or(group.state);
            }
            groups.sort_by_key(|group| std::cmp::Reverse(group.end.0));
        }
        groups.truncate(self.limit);
        Ok(groups)
    }
}
