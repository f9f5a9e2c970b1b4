//! Reports of steps and of their changes.

use std::collections::BTreeSet;

use schemars::JsonSchema;
use serde::Serialize;

use crate::api::report::{PathName, StepName, Time, WorkName};
use crate::api::workspace::{ElsewhereReport, Scope};
use crate::history::summary::Summary;
use crate::history::{Difference, Ignores, PathChange};
use crate::store::StepKind;
use crate::sys::RelPath;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ChangeKind {
    Added,
    Deleted,
    Modified,
    Attributes,
    Renamed,
    Unknown,
}

/// The net change of one path.
#[derive(Debug, Clone, Serialize, JsonSchema)]
pub struct ChangeReport {
    pub path: PathName,
    pub change: ChangeKind,
    /// The name before a rename.
    pub from: Option<PathName>,
    #[serde(skip)]
    pub is_dir: bool,
    /// What the kind leaves unsaid.
    #[serde(skip)]
    pub detail: Option<String>,
    /// The `.git` or the ignored tree that it is a part of.
    #[serde(skip)]
    pub folds_into: Option<PathName>,
}

impl ChangeReport {
    pub(in crate::api) fn new(
        change: &PathChange,
        scope: &Scope,
        ignores: Option<&Ignores<'_>>,
    ) -> Self {
        let (kind, detail) = match &change.difference {
            Difference::Added => (ChangeKind::Added, None),
            Difference::Deleted => (ChangeKind::Deleted, None),
            Difference::Modified => (ChangeKind::Modified, None),
            Difference::Attributes => (ChangeKind::Attributes, Some("attributes".into())),
            Difference::Renamed { modified } => {
                (ChangeKind::Renamed, modified.then(|| "modified".into()))
            }
            Difference::Unknown(doubt) => (ChangeKind::Unknown, Some(doubt.to_string())),
        };
        let top = ignores.and_then(|ignores| {
            let is_noise = |path: &RelPath| {
                path.name() == ".git"
                    || ignores.covers(path, *path != change.path || change.is_dir())
            };
            change
                .path
                .ancestors()
                .take_while(|above| !scope.tops().contains(above))
                .filter(is_noise)
                .last()
        });
        let path = scope.name(&change.path);
        Self {
            from: change
                .paths()
                .next()
                .map(|old| scope.name(old))
                .filter(|old| *old != path),
            path,
            change: kind,
            is_dir: change.is_dir(),
            detail,
            folds_into: top.map(|top| scope.name(&top)),
        }
    }

    /// The name before a rename, and the path.
    pub fn paths(&self) -> impl Iterator<Item = &PathName> {
        self.from.iter().chain([&self.path])
    }
}

#[derive(Debug, Clone, Serialize, JsonSchema)]
pub struct ProcessReport {
    pub pid: u32,
    pub command: String,
}

/// A change that a guard refused.
#[derive(Debug, Clone, Serialize, JsonSchema)]
pub struct RefusalReport {
    pub path: PathName,
    pub action: String,
    pub rule: String,
    pub pid: u32,
    pub process: String,
}

#[derive(Debug, Clone, Serialize, JsonSchema)]
pub struct StepReport {
    pub id: StepName,
    pub time: Time,
    pub end: Time,
    pub actor: String,
    pub command: String,
    /// `command`, `rewind`, `revert`, `undo`, `redo`, or `unseen` for what did not pass the mount.
    pub kind: &'static str,
    /// The step that an undo or a redo is about.
    pub target: Option<StepName>,
    pub prompt: Option<String>,
    pub prompt_id: Option<WorkName>,
    pub session: Option<WorkName>,
    pub paths: Vec<PathName>,
    pub changes: Vec<ChangeReport>,
    /// What an agent did in the mount beyond the repository.
    pub elsewhere: Vec<ElsewhereReport>,
    /// Only if patches were asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub patch: Option<String>,
    pub processes: Vec<ProcessReport>,
    pub refusals: Vec<RefusalReport>,
    /// What hooks saved outside the mount.
    pub outside: Vec<PathName>,
    /// Effects that no restore can take back.
    pub irreversible: Vec<String>,
    /// It has more changes than were counted.
    #[serde(skip)]
    pub is_partial: bool,
}

impl StepReport {
    pub(in crate::api) fn new(
        summary: &Summary,
        scope: &Scope,
        ignores: Option<&Ignores<'_>>,
    ) -> Self {
        let (step, changes) = (&summary.span.step, summary.leaves());
        let (kind, target) = match step.kind {
            StepKind::Command => ("command", None),
            StepKind::Rewind => ("rewind", None),
            StepKind::Unseen { .. } => ("unseen", None),
            StepKind::Revert => ("revert", None),
            StepKind::Undo { of, .. } => ("undo", Some(StepName(of))),
            StepKind::Redo { of, .. } => ("redo", Some(StepName(of))),
        };
        let refusals = summary.refusals.iter().map(|refusal| RefusalReport {
            path: if refusal.path.is_root() {
                PathName::default()
            } else {
                scope.name(&refusal.path)
            },
            action: refusal.action.clone(),
            rule: refusal.rule.clone(),
            pid: refusal.process.0,
            process: refusal.process.1.clone(),
        });
        Self {
            id: StepName(step.id),
            time: Time(summary.began),
            end: Time(summary.ended),
            actor: step.actor.clone(),
            command: step.command.clone(),
            kind,
            target,
            prompt: step.prompt.clone(),
            prompt_id: step.prompt_id().map(Into::into),
            session: step.session_id().map(Into::into),
            elsewhere: scope.sum_up(&summary.elsewhere),
            patch: None,
            paths: Vec::from_iter(BTreeSet::from_iter(
                scope.names(changes.iter().flat_map(|change| change.paths())),
            )),
            changes: changes
                .iter()
                .map(|change| ChangeReport::new(change, scope, ignores))
                .collect(),
            processes: summary
                .processes
                .iter()
                .cloned()
                .map(|(pid, command)| ProcessReport { pid, command })
                .collect(),
            refusals: refusals.collect(),
            outside: summary
                .outside
                .iter()
                .map(|path| PathName(path.absolute()))
                .collect(),
            irreversible: summary.irreversible.clone(),
            is_partial: summary.is_partial,
        }
    }
}

impl StepReport {
    /// With only its first few changes and processes, for a reader with little room.
    pub fn abridged(mut self) -> Self {
        const FEW: usize = 20;
        self.changes
            .sort_by_key(|change| change.folds_into.is_some());
        self.changes.truncate(FEW);
        self.processes.truncate(FEW / 4);
        self.refusals.truncate(FEW);
        self.paths = self
            .changes
            .iter()
            .flat_map(ChangeReport::paths)
            .cloned()
            .collect();
        self
    }
}
