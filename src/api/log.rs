//! The steps of history.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Serialize;

use super::{PathName, Report, StepName, Time, Workspace, names};
use crate::error::Result;
use crate::history::summary::{Filter, Summary};
use crate::history::{Difference, History, Ignores, PathChange};
use crate::store::{Seq, StepKind};
use crate::sys::{RelPath, Timestamp};

const USUAL_STEPS: usize = 50;
/// A brief listing does not work out more of one step's changes than this.
const CHANGES_COUNTED: usize = 2000;
/// A step that is followed is given once it has been quiet this long, and again if it then goes on.
const QUIET: Duration = Duration::from_millis(700);

#[derive(Debug, Default, Clone)]
pub struct LogOptions {
    pub paths: Vec<PathBuf>,
    pub actor: Option<String>,
    pub since: Option<String>,
    pub until: Option<String>,
    /// 0 means all. The default is 50, or all with `since`.
    pub limit: Option<usize>,
    /// For a person: very large steps are cut short, and changes say what they fold into.
    pub is_brief: bool,
}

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
    pub(super) fn new(change: &PathChange, ignores: Option<&Ignores<'_>>) -> Self {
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
            change.path.ancestors().filter(is_noise).last()
        });
        Self {
            path: (&change.path).into(),
            change: kind,
            from: change
                .paths()
                .next()
                .filter(|old| **old != change.path)
                .map(PathName::from),
            is_dir: change.is_dir(),
            detail,
            folds_into: top.as_ref().map(PathName::from),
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
    /// `command`, `rewind`, `revert`, `undo` or `redo`.
    pub kind: &'static str,
    /// The step that an undo or a redo is about.
    pub target: Option<StepName>,
    pub prompt: Option<String>,
    pub paths: Vec<PathName>,
    pub changes: Vec<ChangeReport>,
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
    pub(super) fn new(summary: &Summary, ignores: Option<&Ignores<'_>>) -> Self {
        let (step, changes) = (&summary.span.step, summary.leaves());
        let (kind, target) = match step.kind {
            StepKind::Command => ("command", None),
            StepKind::Rewind => ("rewind", None),
            StepKind::Revert => ("revert", None),
            StepKind::Undo { of, .. } => ("undo", Some(StepName(of))),
            StepKind::Redo { of, .. } => ("redo", Some(StepName(of))),
        };
        let refusals = summary.refusals.iter().map(|refusal| RefusalReport {
            path: (&refusal.path).into(),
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
            paths: names(
                changes
                    .iter()
                    .flat_map(|change| change.paths())
                    .collect::<BTreeSet<_>>(),
            ),
            changes: changes
                .iter()
                .map(|change| ChangeReport::new(change, ignores))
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

#[derive(Debug, Clone, Serialize, JsonSchema)]
pub struct CheckpointReport {
    pub name: String,
    pub time: Time,
    /// What the name meant until now.
    #[serde(skip)]
    pub was: Option<Time>,
}

impl Report for CheckpointReport {}

/// One line of the timeline.
#[derive(Debug)]
pub enum LogItem {
    Step(Box<StepReport>),
    Checkpoint(CheckpointReport),
    /// The limit was reached, and there are older steps.
    More,
    /// No step passes the filter. History began at this time.
    Nothing(Time),
}

/// Some steps of a snapshot of history. They are worked out as they are asked for.
pub struct Log {
    history: History,
    filter: Filter,
    limit: usize,
    is_brief: bool,
    has_checkpoints: bool,
}

impl Log {
    /// Gives `each` the timeline, newest first.
    pub fn for_each(&self, mut each: impl FnMut(LogItem) -> Result<()>) -> Result<()> {
        let (history, filter) = (&self.history, &self.filter);
        let ignores = self.is_brief.then(|| Ignores::new(history, History::NOW));
        let mut checkpoints = history
            .index
            .checkpoints(filter.since.max(history.base.start.seq.previous()))?;
        checkpoints.retain(|(_, at)| at.seq <= filter.until && self.has_checkpoints);
        let mut checkpoints_after = |seq: Seq| {
            let later = checkpoints
                .split_off(checkpoints.partition_point(|(_, at)| at.seq <= seq))
                .into_iter()
                .rev();
            later.map(|(name, at)| {
                LogItem::Checkpoint(CheckpointReport {
                    name,
                    time: Time(at.time),
                    was: None,
                })
            })
        };
        let (mut shown, mut oldest) = (0, Seq::END);
        for summary in history.summaries(filter).take(self.limit) {
            let summary = summary?;
            checkpoints_after(summary.span.last).try_for_each(&mut each)?;
            each(LogItem::Step(
                StepReport::new(&summary, ignores.as_ref()).into(),
            ))?;
            (shown, oldest) = (shown + 1, summary.span.last);
        }
        // Working out the next step only to see that it exists could cost more than all that was shown.
        if shown == self.limit
            && history
                .index
                .step_ending_before(oldest)?
                .is_some_and(|older| older.last > filter.since)
        {
            return each(LogItem::More);
        }
        checkpoints_after(Seq(0)).try_for_each(&mut each)?;
        if shown == 0 {
            each(LogItem::Nothing(Time(history.base.start.time)))
        } else {
            Ok(())
        }
    }

    pub fn steps(&self) -> Result<Vec<StepReport>> {
        let mut steps = Vec::new();
        self.for_each(|item| {
            steps.extend(if let LogItem::Step(step) = item {
                Some(*step)
            } else {
                None
            });
            Ok(())
        })?;
        Ok(steps)
    }
}

impl Workspace {
    pub fn log(&self, options: &LogOptions) -> Result<Log> {
        let history = self.snapshot()?;
        let since = options
            .since
            .as_deref()
            .map(|when| history.resolve_since(when))
            .transpose()?
            .map_or(Seq(0), |at| at.seq);
        let until = options
            .until
            .as_deref()
            .map(|when| history.resolve(when))
            .transpose()?;
        let filter = Filter {
            paths: history.former_names(&self.paths_or_all(&options.paths)?, since)?,
            actor: options.actor.clone(),
            since,
            until: until.map_or(Seq::END, |at| at.seq),
            most_changes: if options.is_brief {
                CHANGES_COUNTED
            } else {
                usize::MAX
            },
        };
        let usual = if options.since.is_some() {
            0
        } else {
            USUAL_STEPS
        };
        let limit = Some(options.limit.unwrap_or(usual))
            .filter(|&limit| limit > 0)
            .unwrap_or(usize::MAX);
        let has_checkpoints = options.actor.is_none() && options.paths.is_empty();
        Ok(Log {
            history,
            filter,
            limit,
            is_brief: options.is_brief,
            has_checkpoints,
        })
    }

    /// Gives `each` the latest steps oldest first, then each new one. It ends only by an error.
    pub fn follow(
        &self,
        options: &LogOptions,
        mut each: impl FnMut(StepReport) -> Result<()>,
    ) -> Result<()> {
        let limit = options.limit.or(options.since.is_none().then_some(10));
        let Log {
            mut history,
            mut filter,
            mut limit,
            ..
        } = self.log(&LogOptions {
            limit,
            ..options.clone()
        })?;
        loop {
            let (settled, ignores) = (
                Timestamp::now().minus(QUIET),
                options
                    .is_brief
                    .then(|| Ignores::new(&history, History::NOW)),
            );
            let mut latest = history
                .summaries(&filter)
                .take(limit)
                .collect::<Result<Vec<_>>>()?;
            while let Some(summary) = latest
                .pop()
                .filter(|summary| summary.ended <= settled || !latest.is_empty())
            {
                each(StepReport::new(&summary, ignores.as_ref()))?;
                filter.since = summary.span.last;
            }
            drop(ignores);
            // An open snapshot would keep the index's log from being folded in.
            drop(history);
            std::thread::sleep(QUIET / 2);
            (history, limit) = (self.snapshot()?, usize::MAX);
        }
    }

    /// Names this instant. With no name, it gets a numbered one.
    pub fn checkpoint(&self, name: Option<String>) -> Result<CheckpointReport> {
        self.set_checkpoint(name).map(|(report, _)| report)
    }

    pub(super) fn set_checkpoint(
        &self,
        name: Option<String>,
    ) -> Result<(CheckpointReport, crate::store::Instant)> {
        use crate::protocol::{Reply, Request};
        self.client.flush_mappings();
        let Reply::Checkpoint { name, at, was } = self.client.call(Request::Checkpoint { name })?
        else {
            return Err(crate::client::ClientError::Unexpected.into());
        };
        Ok((
            CheckpointReport {
                name,
                time: Time(at.time),
                was: was.map(Time),
            },
            at,
        ))
    }
}
