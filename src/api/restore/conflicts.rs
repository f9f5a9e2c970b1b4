//! What is in the way of a revert, as a report has it.

use schemars::JsonSchema;
use serde::Serialize;

use crate::api::report::{PathName, StepName, WorkName};
use crate::lines::Lines;
use crate::rewind::merge::{ConflictChoice, OnConflict, Overlap};
use crate::rewind::revert::Conflict;
use crate::store::Step;

#[derive(Debug, Clone, Serialize, JsonSchema)]
pub struct ConflictReport {
    pub path: PathName,
    /// The step in whose taking back it arose.
    pub step: StepName,
    pub reason: String,
    /// The work that is in the way, oldest first.
    pub later: Vec<LaterWork>,
    pub lines: Vec<OverlapReport>,
    #[serde(skip)]
    pub choice: ConflictChoice,
}

#[derive(Debug, Clone, Serialize, JsonSchema)]
pub struct LaterWork {
    pub step: StepName,
    pub prompt_id: Option<WorkName>,
    pub prompt: Option<String>,
    pub actor: String,
    pub command: String,
}

/// One place that both sides have changed. Lines are without their endings.
#[derive(Debug, Clone, Serialize, JsonSchema)]
pub struct OverlapReport {
    /// Where `ours` starts, from 1.
    pub line: usize,
    /// What is there now.
    pub ours: Vec<String>,
    /// What was there before the step.
    pub theirs: Vec<String>,
    /// With `--theirs`, the lines of later work that go.
    pub dropped: Vec<String>,
}

impl From<&Step> for LaterWork {
    fn from(step: &Step) -> Self {
        Self {
            step: StepName(step.id),
            prompt_id: step.prompt_id().map(Into::into),
            prompt: step.prompt.clone(),
            actor: step.actor.clone(),
            command: step.command.clone(),
        }
    }
}

impl OverlapReport {
    pub(in crate::api) fn all(overlaps: &[Overlap], on_conflict: OnConflict) -> Vec<Self> {
        overlaps
            .iter()
            .map(|it| Self::new(it, on_conflict))
            .collect()
    }

    fn new(overlap: &Overlap, on_conflict: OnConflict) -> Self {
        let lines = |text: &[u8]| {
            let bare = |line| {
                String::from_utf8_lossy(line)
                    .trim_end_matches(['\r', '\n'])
                    .into()
            };
            Lines::of(text).all().into_iter().map(bare).collect()
        };
        let drops = on_conflict == OnConflict::Theirs;
        Self {
            line: overlap.line,
            ours: lines(&overlap.ours),
            theirs: lines(&overlap.theirs),
            dropped: lines(if drops { &overlap.dropped } else { &[] }),
        }
    }
}

impl ConflictReport {
    pub(in crate::api) fn new(
        path: PathName,
        conflict: &Conflict,
        on_conflict: OnConflict,
    ) -> Self {
        Self {
            path,
            step: StepName(conflict.step),
            reason: conflict.reason.clone(),
            later: conflict.later.iter().map(Into::into).collect(),
            lines: OverlapReport::all(&conflict.overlaps, on_conflict),
            choice: conflict.choice,
        }
    }
}
