//! What is in the way of a revert, as a report has it.

use schemars::JsonSchema;
use serde::Serialize;

use crate::api::report::{PathName, StepName, WorkName};
use crate::lines::Lines;
use crate::rewind::choices::Settlement;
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
    #[serde(skip)]
    pub settlement: Settlement,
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
    /// An earlier merge has left its markers there.
    #[serde(skip)]
    pub has_markers: bool,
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
    pub(in crate::api) fn all(overlaps: &[Overlap], settlement: &Settlement) -> Vec<Self> {
        // The one choice of a whole file is that of each overlap.
        let each = overlaps.iter().zip(settlement.parts.iter().cycle());
        each.map(|(overlap, (_, way))| Self::new(overlap, *way))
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
            has_markers: overlap.has_markers,
            ours: lines(&overlap.ours),
            theirs: lines(&overlap.theirs),
            dropped: lines(if drops { &overlap.dropped } else { &[] }),
        }
    }
}

impl ConflictReport {
    pub(in crate::api) fn new(path: PathName, conflict: &Conflict, settlement: Settlement) -> Self {
        Self {
            path,
            step: StepName(conflict.step),
            reason: conflict.reason.clone(),
            later: conflict.later.iter().map(Into::into).collect(),
            lines: OverlapReport::all(&conflict.overlaps, &settlement),
            settlement,
            choice: conflict.choice,
        }
    }
}
