//! Reports of steps.

use std::collections::BTreeSet;

use schemars::JsonSchema;
use serde::Serialize;

use super::changes::{ChangeReport, NetChanges, Reporter};
use super::states::PromptState;
use crate::api::report::{PathName, StepName, Time, WorkName};
use crate::api::workspace::ElsewhereReport;
use crate::changes::summary::Summary;
use crate::error::Result;
use crate::history::Selection;
use crate::store::StepKind;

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
    /// Only in the steps of a log.
    #[serde(skip)]
    pub prompt_state: Option<PromptState>,
    pub session: Option<WorkName>,
    /// The prompt before which its session's conversation was taken from another.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retried_from: Option<WorkName>,
    pub paths: Vec<PathName>,
    #[serde(flatten)]
    pub net: NetChanges,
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
}

impl StepReport {
    /// `paths` are those that the summary is of.
    pub(in crate::api) fn new(
        summary: &Summary,
        paths: &Selection,
        reporter: &Reporter<'_>,
    ) -> Result<Self> {
        let (step, notes, scope) = (&summary.span.step, &summary.notes, reporter.scope);
        let net = reporter.net(&summary.changes);
        let processes = summary.processes(reporter.history, paths)?.into_iter();
        let (kind, target) = match step.kind {
            StepKind::Command => ("command", None),
            StepKind::Rewind => ("rewind", None),
            StepKind::Unseen { .. } => ("unseen", None),
            StepKind::Merge => ("merge", None),
            StepKind::RemoveFork => ("remove_fork", None),
            StepKind::Revert => ("revert", None),
            StepKind::Undo { of, .. } => ("undo", Some(StepName(of))),
            StepKind::Redo { of, .. } => ("redo", Some(StepName(of))),
        };
        let refusals = notes.refusals.iter().map(|refusal| RefusalReport {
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
        Ok(Self {
            id: StepName(step.id),
            time: Time(summary.began),
            end: Time(summary.ended),
            actor: step.actor.clone(),
            command: step.command.clone(),
            kind,
            target,
            prompt: step.prompt.clone(),
            prompt_id: step.prompt_id().map(Into::into),
            prompt_state: None,
            retried_from: None,
            session: step.session_id().map(Into::into),
            elsewhere: scope.sum_up(&summary.elsewhere),
            patch: None,
            paths: paths_of(&net.changes),
            net,
            processes: processes
                .map(|(pid, command)| ProcessReport { pid, command })
                .collect(),
            refusals: refusals.collect(),
            outside: notes.outside.iter().map(PathName::outside).collect(),
            irreversible: notes.irreversible.clone(),
        })
    }

    /// With only the first few lines of its outline and its first processes, for a reader with little room.
    pub fn abridged(mut self) -> Self {
        const FEW: usize = 20;
        let first = self.net.outline.iter().take(FEW);
        self.net.changes = first.map(|item| item.change.clone()).collect();
        self.paths = paths_of(&self.net.changes);
        self.processes.truncate(FEW / 4);
        self.refusals.truncate(FEW);
        self
    }
}

fn paths_of(changes: &[ChangeReport]) -> Vec<PathName> {
    let paths: BTreeSet<_> = changes.iter().flat_map(ChangeReport::paths).collect();
    paths.into_iter().cloned().collect()
}
