//! One step, prompt, range or session as a whole, without working out more than a few of its steps.

use std::ops::Range;

use super::log::{Log, LogOptions, log};
use super::places::WorkPlace;
use super::states::{PromptState, States};
use super::steps::StepReport;
use crate::api::report::{StepRef, Time, WorkName};
use crate::api::workspace::Workspace;
use crate::changes::summary::{Notes, Summary};
use crate::error::Result;
use crate::store::{Seq, StepSpan, WorkId};
use crate::sys::RelPath;

#[derive(Debug)]
pub struct WorkReport {
    pub first: StepRef,
    pub session: Option<WorkName>,
    pub time: Time,
    pub end: Time,
    /// Of a prompt, or of a step that has been taken back.
    pub state: Option<PromptState>,
    pub place: WorkPlace,
    pub step_count: usize,
    /// Those that were asked for, oldest first.
    pub steps: Vec<StepReport>,
    /// All that were refused something, reached outside the mount or cannot be taken back.
    pub noted: Vec<StepReport>,
    /// How far history went.
    pub seen: Seq,
}

impl Log {
    /// When `spans`, which are oldest first, began and ended.
    pub(super) fn times_of(&self, spans: &[StepSpan]) -> Result<(Time, Time)> {
        let last = spans.iter().max_by_key(|span| span.last);
        let [first, last] = [&spans[0], last.unwrap_or(&spans[0])];
        let (first, last) = (
            Summary::times(&self.history, first)?,
            Summary::times(&self.history, last)?,
        );
        Ok((Time(first.0), Time(last.1)))
    }

    fn noted(&self, spans: &[StepSpan]) -> Result<Vec<StepReport>> {
        let (history, reporter, paths) = (&self.history, self.reporter(), &self.filter.paths);
        let mut noted = Vec::new();
        for span in spans {
            if !Notes::of(history, span, paths)?.is_empty() {
                let summary = Summary::of(history, span.clone(), &self.filter)?;
                noted.push(StepReport::new(&summary, paths, &reporter)?);
            }
        }
        Ok(noted)
    }
}

/// `listed` are the positions of the steps to work out. `options` say how.
pub fn work(
    workspace: &Workspace,
    id: WorkName,
    options: &LogOptions,
    listed: Range<usize>,
) -> Result<WorkReport> {
    let log = log(workspace, options)?;
    let (history, reporter, mut steps) = (&log.history, log.reporter(), Vec::new());
    let (spans, states) = (history.steps().of(id.0)?, States::new(history, &log.scope)?);
    for span in spans.iter().skip(listed.start).take(listed.len()) {
        if let Some(summary) = log.summary(span.clone(), None)? {
            let mut step = StepReport::new(&summary, &log.filter.paths, &reporter)?;
            let prompt = span.step.prompt_id();
            step.prompt_state = prompt.map(|id| states.of(id)).transpose()?;
            steps.push(step);
        }
    }
    let (time, end) = log.times_of(&spans)?;
    let mut place = WorkPlace::of(workspace, history, &spans[0])?;
    // Each store numbers its own steps, so there the id would mean another.
    (place.heir).take_if(|_| matches!(id.0, WorkId::Step(_) | WorkId::Steps(..)));
    let taken_out = match &place.heir {
        Some(heir) if heir.workspace == workspace.place() => log.taken_out_of(&RelPath::root())?,
        Some(heir) => super::log::log(&Workspace::open(&heir.workspace)?, options)?
            .taken_out_of(&RelPath::root())?,
        None => Default::default(),
    };
    Ok(WorkReport {
        first: (&spans[0]).into(),
        session: spans[0].step.session_id().map(Into::into),
        time,
        end,
        state: match id.0 {
            _ if taken_out.contains_key(&id) => Some(taken_out[&id]),
            WorkId::Prompt(id) => Some(states.of(id)?),
            WorkId::Step(_) => states.of_step(&spans[0])?,
            _ => None,
        },
        place,
        step_count: spans.len(),
        steps,
        noted: log.noted(&spans)?,
        seen: log.seen()?,
    })
}
