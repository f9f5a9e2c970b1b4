//! Steps as `log` tells them: who did what, and with which net effect.

use std::collections::{BTreeSet, HashSet};

use super::{Difference, History, PathChange};
use crate::error::Result;
use crate::store::{Event, Seq, StepSpan};
use crate::sys::{RelPath, Timestamp};

/// A step lists no more processes than this.
const MOST_PROCESSES: usize = 200;

#[derive(Debug, Clone)]
pub struct Filter {
    pub paths: super::FormerNames,
    pub actor: Option<String>,
    pub since: Seq,
    pub until: Seq,
    pub most_changes: usize,
}

impl Default for Filter {
    fn default() -> Self {
        Self {
            paths: super::FormerNames::everything(),
            actor: None,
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
}

impl History {
    /// The steps that pass the filter and had some effect, newest first.
    pub fn summaries<'a>(
        &'a self,
        filter: &'a Filter,
    ) -> impl Iterator<Item = Result<Summary>> + 'a {
        let wanted = |span: &Result<StepSpan>| !matches!(span, Ok(span) if span.first > filter.until || filter.actor.as_ref().is_some_and(|actor| *actor != span.step.actor));
        let has_effect = |summary: &Result<Summary>| !matches!(summary, Ok(s) if s.changes.is_empty() && s.refusals.is_empty() && s.outside.is_empty() && s.irreversible.is_empty());
        self.steps(filter.since)
            .filter(wanted)
            .map(|span| self.summary(span?, filter))
            .filter(has_effect)
    }

    pub fn summary(&self, span: StepSpan, filter: &Filter) -> Result<Summary> {
        let (before, after) = self.bounds(&span)?;
        let scope: Vec<RelPath> = filter.paths.since(span.first).cloned().collect();
        let (changes, is_partial) = self.step_changes(&span, &scope, filter.most_changes)?;
        let (mut processes, mut refusals, mut outside, mut irreversible) = (
            BTreeSet::new(),
            Vec::new(),
            Vec::<RelPath>::new(),
            Vec::new(),
        );
        let is_unfiltered = scope.iter().any(RelPath::is_root);
        self.index.of_step(&span, |entry| {
            match entry.event {
                Event::Change(change) if processes.len() < MOST_PROCESSES => {
                    _ = processes.insert(change.by.process)
                }
                Event::Refused {
                    by,
                    path,
                    action,
                    rule,
                } if scope.iter().any(|scope| path.within(scope)) => {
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
        Ok(Summary {
            span,
            began: before.time.plus(1),
            ended: after.time,
            changes,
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
