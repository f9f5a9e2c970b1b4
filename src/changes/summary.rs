//! Steps as `log` tells them: who did what, and with which net effect.

use std::collections::BTreeSet;
use std::mem::take;

use super::change::PathChange;
use super::net::net;
use super::recorded::of_step;
use crate::error::Result;
use crate::history::{History, Logs, Selection};
use crate::store::{Event, Seq, StepKind, StepSpan, WorkId};
use crate::sys::{RelPath, Timestamp};

/// A step lists no more processes than this.
const MOST_PROCESSES: usize = 200;

/// Which steps are meant, and which of their changes.
#[derive(Debug, Clone)]
pub struct Filter {
    pub paths: Selection,
    /// Where else an agent's changes are worth telling.
    pub elsewhere: Option<Selection>,
    pub actor: Option<String>,
    /// Only the steps of this prompt or session.
    pub work: Option<WorkId>,
    pub since: Seq,
    pub until: Seq,
}

impl Default for Filter {
    fn default() -> Self {
        Self {
            paths: Selection::default(),
            elsewhere: None,
            actor: None,
            work: None,
            since: Seq(0),
            until: Seq::END,
        }
    }
}

impl Filter {
    /// The steps that may pass, newest first. None of them is worked out.
    pub fn candidates<'a>(
        &'a self,
        history: &'a History,
    ) -> Result<impl Iterator<Item = Result<StepSpan>> + 'a> {
        let spans = match self.work {
            None => history.steps().within(&self.paths, self.since),
            Some(id) => Box::new(history.steps().of(id)?.into_iter().rev().map(Ok)),
        };
        let (logs, is_asked_for) = (
            Logs::new(history),
            self.paths.is_named || self.work.is_some(),
        );
        let passes =
            move |span: &StepSpan| self.admits(span) && (is_asked_for || !logs.is_output(span));
        Ok(spans.filter(move |span| span.as_ref().map_or(true, &passes)))
    }

    /// Whether the step is of the time and the actor that are meant.
    pub fn admits(&self, span: &StepSpan) -> bool {
        span.last > self.since
            && span.first <= self.until
            && self
                .actor
                .as_ref()
                .is_none_or(|actor| *actor == span.step.actor)
    }
}

/// A pid, and its command.
pub type PidAndCommand = (u32, String);

#[derive(Debug, Clone, PartialEq)]
pub struct GuardRefusal {
    pub path: RelPath,
    pub action: String,
    pub rule: String,
    pub process: PidAndCommand,
}

/// What is recorded of a step besides its changes.
#[derive(Debug, Default)]
pub struct Notes {
    pub refusals: Vec<GuardRefusal>,
    /// The outermost paths that were saved outside the mount, relative to `/`.
    pub outside: Vec<RelPath>,
    pub irreversible: Vec<String>,
}

impl Notes {
    pub fn of(history: &History, span: &StepSpan, paths: &Selection) -> Result<Self> {
        let mut notes = Self::default();
        let is_unfiltered = !paths.is_named || paths.contains(&RelPath::root());
        history.index.notes_of_step(span, |entry| {
            match entry.event {
                Event::Refused {
                    by,
                    path,
                    action,
                    rule,
                } if is_unfiltered || paths.contains(&path) => notes.refusals.push(GuardRefusal {
                    path,
                    action,
                    rule,
                    process: process(history, by.process)?.unwrap_or_default(),
                }),
                Event::Outside(saved) if is_unfiltered && !saved.lacks_bytes() => {
                    // A hook also notes each name that its command might make, and most are never made.
                    let is_real =
                        saved.meta.is_some() || saved.path.absolute().symlink_metadata().is_ok();
                    let is_inner =
                        matches!(notes.outside.last(), Some(last) if saved.path.within(last));
                    if is_real && !is_inner {
                        notes.outside.push(saved.path);
                    }
                }
                Event::Irreversible { what, .. } if is_unfiltered => notes.irreversible.push(what),
                _ => {}
            }
            Ok(())
        })?;
        notes.refusals.dedup();
        Ok(notes)
    }

    pub fn is_empty(&self) -> bool {
        self.refusals.is_empty() && self.outside.is_empty() && self.irreversible.is_empty()
    }
}

/// What one step did.
#[derive(Debug)]
pub struct Summary {
    pub span: StepSpan,
    pub began: Timestamp,
    pub ended: Timestamp,
    pub changes: Vec<PathChange>,
    pub elsewhere: Vec<PathChange>,
    pub notes: Notes,
    /// It has settled the conflicts of a merge, or opened them again, and changed no file.
    only_settles: bool,
}

impl Summary {
    /// When a step began and ended.
    pub fn times(history: &History, span: &StepSpan) -> Result<(Timestamp, Timestamp)> {
        let (before, after) = history.steps().bounds(span)?;
        Ok(match span.step.kind {
            StepKind::Unseen { from, to } => (from, to),
            _ => (before.time.plus(1), after.time),
        })
    }

    pub fn of(history: &History, span: StepSpan, filter: &Filter) -> Result<Self> {
        let (began, ended) = Self::times(history, &span)?;
        let reaches_far = span.step.session.is_some() || span.step.kind != StepKind::Command;
        let touched = history.steps().only_touches(&span)?;
        Ok(Self {
            only_settles: touched.is_some_and(|dir| filter.paths.contains(&dir)),
            changes: of_step(history, &span, &filter.paths)?,
            elsewhere: match &filter.elsewhere {
                Some(elsewhere) if reaches_far => of_step(history, &span, elsewhere)?,
                _ => Vec::new(),
            },
            notes: Notes::of(history, &span, &filter.paths)?,
            span,
            began,
            ended,
        })
    }

    pub fn has_effect(&self) -> bool {
        self.only_settles
            || !(self.changes.is_empty() && self.elsewhere.is_empty() && self.notes.is_empty())
    }

    /// Whether it did more than have git refresh its index.
    pub fn is_notable(&self, history: &History) -> bool {
        let mut changes = self.changes.iter().chain(&self.elsewhere);
        self.only_settles
            || !self.notes.is_empty()
            || changes.any(|change| !change.refreshes_index(history))
    }

    /// The processes that changed something at or near `paths`.
    pub fn processes(&self, history: &History, paths: &Selection) -> Result<Vec<PidAndCommand>> {
        let (roots, mut entries) = (paths.roots(self.span.first), BTreeSet::new());
        history.index.of_step_near(&self.span, &roots, |entry| {
            let change = entry.change().filter(|_| entries.len() < MOST_PROCESSES);
            entries.extend(change.map(|change| change.by.process));
            Ok(())
        })?;
        entries
            .into_iter()
            .filter_map(|seq| process(history, seq).transpose())
            .collect()
    }
}

/// What several steps did together.
pub struct NetSummary {
    pub changes: Vec<PathChange>,
    pub elsewhere: Vec<PathChange>,
    pub refusals: usize,
}

impl NetSummary {
    /// Takes the changes out of `steps`, which are oldest first.
    pub fn of(history: &History, steps: &mut [Summary]) -> Result<Self> {
        let (changes, elsewhere) = (steps.iter_mut())
            .map(|step| (take(&mut step.changes), take(&mut step.elsewhere)))
            .unzip();
        Ok(Self {
            changes: net(history, changes)?,
            elsewhere: net(history, elsewhere)?,
            refusals: steps.iter().map(|step| step.notes.refusals.len()).sum(),
        })
    }
}

fn process(history: &History, seq: Seq) -> Result<Option<PidAndCommand>> {
    Ok(match history.index.entry(seq)?.map(|entry| entry.event) {
        Some(Event::Process { pid, command }) => Some((pid, command)),
        _ => None,
    })
}
