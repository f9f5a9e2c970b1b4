//! Steps as `log` tells them: who did what, and with which net effect.

use std::collections::{BTreeSet, HashSet};

use super::{Difference, History, PathChange, Selection};
use crate::error::Result;
use crate::store::{Event, Seq, StepKind, StepSpan, WorkId};
use crate::sys::{RelPath, Timestamp};

/// A step lists no more processes than this.
const MOST_PROCESSES: usize = 200;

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
    pub most_changes: usize,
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
            most_changes: usize::MAX,
        }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct GuardRefusal {
    pub path: RelPath,
    pub action: String,
    pub rule: String,
    pub process: (u32, String),
}

#[derive(Debug)]
pub struct Summary {
    pub span: StepSpan,
    pub began: Timestamp,
    pub ended: Timestamp,
    pub changes: Vec<PathChange>,
    pub elsewhere: Vec<PathChange>,
    /// There are more changes than the filter allowed.
    pub is_partial: bool,
    pub processes: Vec<(u32, String)>,
    pub refusals: Vec<GuardRefusal>,
    /// The outermost paths that were saved outside the mount, relative to `/`.
    pub outside: Vec<RelPath>,
    pub irreversible: Vec<String>,
}

/// The changes that say something of their own: a directory that came or went with its contents
/// goes without saying, and so does what merely moved along with one.
pub fn leaves(changes: &[PathChange]) -> Vec<&PathChange> {
    let parents: HashSet<RelPath> = changes
        .iter()
        .flat_map(PathChange::paths)
        .map(RelPath::parent)
        .collect();
    let moved: HashSet<Vec<RelPath>> = changes
        .iter()
        .filter(|change| change.is_dir())
        .map(|change| change.paths().cloned().collect())
        .collect();
    let is_implied = |change: &&PathChange| match change.difference {
        Difference::Added | Difference::Deleted => {
            change.is_dir() && parents.contains(&change.path)
        }
        Difference::Renamed { modified: false } => {
            change.paths().all(|path| path.name() == change.path.name())
                && moved.contains(&change.paths().map(RelPath::parent).collect::<Vec<_>>())
        }
        _ => false,
    };
    changes
        .iter()
        .filter(|change| !is_implied(change))
        .collect()
}

impl Summary {
    pub fn leaves(&self) -> Vec<&PathChange> {
        leaves(&self.changes)
    }

    pub fn has_effect(&self) -> bool {
        !(self.changes.is_empty()
            && self.elsewhere.is_empty()
            && self.refusals.is_empty()
            && self.outside.is_empty()
            && self.irreversible.is_empty())
    }
}

impl History {
    /// The steps that may pass the filter, newest first. None of them is worked out.
    pub fn candidate_steps<'a>(
        &'a self,
        filter: &'a Filter,
    ) -> impl Iterator<Item = Result<StepSpan>> + 'a {
        let spans = match filter.work.map(|id| self.steps_of(id)) {
            None => self.steps_in(&filter.paths, filter.since),
            Some(Ok(spans)) => Box::new(
                spans
                    .into_iter()
                    .rev()
                    .filter(|span| span.last > filter.since)
                    .map(Ok),
            ),
            Some(Err(err)) => Box::new(std::iter::once(Err(err))),
        };
        let is_unwanted = |span: &StepSpan| {
            span.first > filter.until
                || filter
                    .actor
                    .as_ref()
                    .is_some_and(|actor| *actor != span.step.actor)
        };
        spans.filter(move |span| !span.as_ref().is_ok_and(is_unwanted))
    }

    /// The steps that pass the filter and had some effect, newest first.
    pub fn summaries<'a>(
        &'a self,
        filter: &'a Filter,
    ) -> impl Iterator<Item = Result<Summary>> + 'a {
        let summaries = self
            .candidate_steps(filter)
            .map(|span| self.summary(span?, filter));
        summaries.filter(|summary| summary.as_ref().map_or(true, Summary::has_effect))
    }

    pub fn summary(&self, span: StepSpan, filter: &Filter) -> Result<Summary> {
        let (before, after) = self.bounds(&span)?;
        let (changes, is_partial) =
            self.step_changes_in(&span, &filter.paths, filter.most_changes)?;
        let elsewhere = filter
            .elsewhere
            .as_ref()
            .filter(|_| span.step.session.is_some() || span.step.kind != StepKind::Command);
        let elsewhere = elsewhere
            .map(|selection| self.step_changes_in(&span, selection, usize::MAX))
            .transpose()?
            .unwrap_or_default()
            .0;
        let (mut processes, mut refusals, mut outside, mut irreversible) = (
            BTreeSet::new(),
            Vec::new(),
            Vec::<RelPath>::new(),
            Vec::new(),
        );
        let roots = filter.paths.roots(span.first);
        self.index.of_step_near(&span, &roots, |entry| {
            processes.extend(
                entry
                    .change()
                    .map(|change| change.by.process)
                    .filter(|_| processes.len() < MOST_PROCESSES),
            );
            Ok(())
        })?;
        let is_unfiltered = !filter.paths.is_named || filter.paths.contains(&RelPath::root());
        self.index.notes_of_step(&span, |entry| {
            match entry.event {
                Event::Refused {
                    by,
                    path,
                    action,
                    rule,
                } if is_unfiltered || filter.paths.contains(&path) => {
                    refusals.push(GuardRefusal {
                        path,
                        action,
                        rule,
                        process: self.process(by.process)?.unwrap_or_default(),
                    });
                }
                Event::Outside(saved)
                    if is_unfiltered
                        && !saved.lacks_bytes()
                        && !outside.last().is_some_and(|last| saved.path.within(last)) =>
                {
                    outside.push(saved.path)
                }
                Event::Irreversible { what, .. } if is_unfiltered => irreversible.push(what),
                _ => {}
            }
            Ok(())
        })?;
        refusals.dedup();
        let processes = processes
            .into_iter()
            .filter_map(|seq| self.process(seq).transpose())
            .collect::<Result<_>>()?;
        let (began, ended) = match span.step.kind {
            StepKind::Unseen { from, to } => (from, to),
            _ => (before.time.plus(1), after.time),
        };
        Ok(Summary {
            span,
            began,
            ended,
            changes,
            elsewhere,
            is_partial,
            processes,
            refusals,
            outside,
            irreversible,
        })
    }

    fn process(&self, seq: Seq) -> Result<Option<(u32, String)>> {
        Ok(self.index.entry(seq)?.and_then(|entry| {
            if let Event::Process { pid, command } = entry.event {
                Some((pid, command))
            } else {
                None
            }
        }))
    }
}
