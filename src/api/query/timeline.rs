//! History at a glance: a lane for each session, at whatever scale is asked for.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use serde::Serialize;

use crate::api::report::{StepName, WorkName};
use crate::api::workspace::Workspace;
use crate::error::Result;
use crate::history::{Digest, History};
use crate::policy::{Action, Rules};
use crate::rewind::review::commits_between;
use crate::store::GapCause;
use crate::store::{Seq, StepId};
use crate::sys::{RelPath, Timestamp};

/// A step that deletes this many files stands out.
pub const LARGE_DELETION: u32 = 20;
const MOST_LANES: usize = 100;
const MILLISECOND: i64 = 1_000_000;

/// Milliseconds since 1970, as a browser counts them.
pub type Millis = f64;

fn millis(time: Timestamp) -> Millis {
    time.0 as f64 / MILLISECOND as f64
}

/// A step with its last entry, and the subjects of its commits.
type KnownStep = (Seq, Digest, Vec<String>);

/// The steps of one workspace, as far as they have been read. Keep it from one call to the next.
#[derive(Default)]
pub struct TimelineCache {
    generation: u64,
    steps: HashMap<StepId, KnownStep>,
    repositories: HashMap<RelPath, RelPath>,
    checkpoints: Vec<(String, Timestamp)>,
    gaps: Vec<crate::store::Gap>,
    start: Timestamp,
    /// It changes whenever a step does.
    pub version: u64,
    /// Older steps have yet to be read.
    pub is_partial: bool,
}

/// A prompt or a step, or several that are too close to be told apart.
#[derive(Debug, Clone, Serialize)]
pub struct Block {
    /// `None` for several.
    pub id: Option<WorkName>,
    pub from: Millis,
    pub to: Millis,
    pub label: String,
    pub steps: u32,
    pub files: u32,
    pub deleted: u32,
    pub is_large_deletion: bool,
    pub is_outside: bool,
    pub is_restore: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum MarkerKind {
    Checkpoint,
    Commit,
    Refusal,
}

#[derive(Debug, Clone, Serialize)]
pub struct TimelineMarker {
    pub kind: MarkerKind,
    pub at: Millis,
    pub label: String,
    pub step: Option<StepName>,
}

#[derive(Debug, Default, Serialize)]
pub struct Lane {
    pub actor: String,
    pub session: Option<WorkName>,
    pub blocks: Vec<Block>,
    pub marks: Vec<TimelineMarker>,
}

#[derive(Debug, Serialize)]
pub struct TimelineGap {
    pub from: Millis,
    pub to: Millis,
    pub cause: GapCause,
}

#[derive(Debug, Serialize)]
pub struct Timeline {
    pub start: Millis,
    pub lanes: Vec<Lane>,
    /// How many more there are in this span.
    pub more_lanes: usize,
    pub checkpoints: Vec<TimelineMarker>,
    pub gaps: Vec<TimelineGap>,
}

impl Block {
    fn of(digest: &Digest) -> Self {
        let step = &digest.step;
        Self {
            id: Some(
                step.prompt_id()
                    .map_or(StepName(step.id).into(), Into::into),
            ),
            from: millis(digest.began),
            to: millis(digest.ended),
            label: step
                .prompt
                .as_ref()
                .unwrap_or(&step.command)
                .chars()
                .take(160)
                .collect(),
            steps: 1,
            files: digest.files,
            deleted: digest.deleted,
            is_large_deletion: digest.deleted >= LARGE_DELETION,
            is_outside: digest.is_outside,
            is_restore: !matches!(
                step.kind,
                crate::store::StepKind::Command | crate::store::StepKind::Unseen { .. }
            ),
        }
    }

    fn absorb(&mut self, other: &Self) {
        self.id = self.id.filter(|_| self.id == other.id);
        (self.from, self.to) = (self.from.min(other.from), self.to.max(other.to));
        (self.steps, self.files, self.deleted) = (
            self.steps + other.steps,
            self.files + other.files,
            self.deleted + other.deleted,
        );
        self.is_large_deletion |=
            other.is_large_deletion || (self.id.is_some() && self.deleted >= LARGE_DELETION);
        self.is_outside |= other.is_outside;
        self.is_restore &= other.is_restore;
    }
}

impl TimelineCache {
    /// When the work of the last `stretch` before the latest step began, and when that ended.
    pub fn latest_work(&self, stretch: Millis) -> Option<(Millis, Millis)> {
        let end = self
            .steps
            .values()
            .map(|(_, digest, _)| millis(digest.ended))
            .reduce(f64::max)?;
        let recent = self
            .steps
            .values()
            .filter(|(_, digest, _)| millis(digest.ended) >= end - stretch);
        Some((
            recent
                .map(|(_, digest, _)| millis(digest.began))
                .fold(end, f64::min)
                .max(end - stretch),
            end,
        ))
    }

    /// What is less than `grain` apart and long is drawn as one.
    pub fn timeline(&self, from: Millis, to: Millis, grain: Millis) -> Timeline {
        let mut by_lane: BTreeMap<(Option<WorkName>, &str), Vec<&KnownStep>> = BTreeMap::new();
        for known @ (_, digest, _) in self.steps.values() {
            by_lane
                .entry((digest.step.session_id().map(Into::into), &digest.step.actor))
                .or_default()
                .push(known);
        }
        let is_shown = |at: Millis| (from..=to).contains(&at);
        let thin = |mut marks: Vec<TimelineMarker>| {
            marks.retain(|mark| is_shown(mark.at));
            marks.dedup_by(|next, last| next.kind == last.kind && next.at - last.at < grain);
            marks
        };
        let mut lanes = Vec::new();
        for ((session, actor), mut steps) in by_lane {
            steps.sort_unstable_by_key(|(_, digest, _)| (digest.began, digest.step.id));
            let (mut works, mut marks) = (Vec::<Block>::new(), Vec::new());
            for (_, digest, commits) in steps {
                let is_near = millis(digest.ended) >= from && millis(digest.began) <= to;
                if !is_near && digest.step.prompt_id().is_none() {
                    continue;
                }
                let block = Block::of(digest);
                match works.last_mut().filter(|last| last.id == block.id) {
                    Some(prompt) => prompt.absorb(&block),
                    None => works.push(block),
                }
                let mark = |kind, label| TimelineMarker {
                    kind,
                    at: millis(digest.ended),
                    label,
                    step: Some(StepName(digest.step.id)),
                };
                marks.extend(
                    commits
                        .iter()
                        .map(|subject| mark(MarkerKind::Commit, subject.clone())),
                );
                marks.extend(
                    (digest.refusals > 0)
                        .then(|| mark(MarkerKind::Refusal, digest.step.command.clone())),
                );
            }
            let mut blocks = Vec::<Block>::new();
            for work in works
                .into_iter()
                .filter(|work| work.to >= from && work.from <= to)
            {
                let is_crowded = |last: &&mut Block| {
                    work.to - work.from < grain
                        && work.from
                            < if last.id.is_some() {
                                last.from
                            } else {
                                last.to
                            } + grain
                };
                match blocks.last_mut().filter(is_crowded) {
                    Some(crowd) => crowd.absorb(&work),
                    None => blocks.push(work),
                }
            }
            lanes.extend((!blocks.is_empty()).then(|| Lane {
                actor: actor.into(),
                session,
                blocks,
                marks: thin(marks),
            }));
        }
        let more_lanes = lanes.len().saturating_sub(MOST_LANES);
        let first_session = lanes
            .iter()
            .position(|lane| lane.session.is_some())
            .unwrap_or(lanes.len());
        lanes.drain(first_session..(first_session + more_lanes).min(lanes.len()));
        let checkpoint = |(name, at): &(String, Timestamp)| TimelineMarker {
            kind: MarkerKind::Checkpoint,
            at: millis(*at),
            label: name.clone(),
            step: None,
        };
        let gaps = self.gaps.iter().map(|gap| TimelineGap {
            from: millis(gap.from),
            to: millis(gap.to.min(Timestamp::now())),
            cause: gap.cause,
        });
        Timeline {
            start: millis(self.start),
            lanes,
            more_lanes,
            checkpoints: thin(self.checkpoints.iter().map(checkpoint).collect()),
            gaps: gaps
                .filter(|gap| gap.to >= from && gap.from <= to)
                .collect(),
        }
    }

    fn read(&mut self, history: &History, rules: &Rules, id: StepId) -> Result<()> {
        let Some(span) = history.index.step(id)? else {
            return Ok(());
        };
        let dir = span
            .step
            .directory
            .as_ref()
            .filter(|_| span.step.session.is_some());
        let own = dir.map(|dir| {
            self.repositories
                .entry(dir.clone())
                .or_insert_with(|| history.repository_of(dir))
                .clone()
        });
        let is_outside = |path: &RelPath| {
            own.as_ref().is_some_and(|own| {
                !path.within(own) && rules.find(Action::Spare, path, false).is_none()
            })
        };
        let (digest, mut commits) = (history.digest(span.clone(), is_outside)?, Vec::new());
        for reflog in digest
            .reflogs
            .iter()
            .filter(|_| digest.step.kind == crate::store::StepKind::Command)
        {
            let (before, after) = history.bounds(&span)?;
            commits.extend(
                commits_between(history, [(reflog, before), (reflog, after)])?
                    .into_iter()
                    .map(|commit| commit.subject),
            );
        }
        self.steps.insert(id, (span.last, digest, commits));
        Ok(())
    }
}

/// Reads the steps that the cache lacks, newest first, for no longer than `patience`.
pub fn update_timeline(
    workspace: &Workspace,
    cache: &mut TimelineCache,
    patience: Duration,
) -> Result<()> {
    let (began, history, rules) = (
        Instant::now(),
        workspace.snapshot()?,
        workspace.settings()?.path_rules()?,
    );
    if cache.generation != history.generation {
        *cache = TimelineCache {
            generation: history.generation,
            version: cache.version + 1,
            ..TimelineCache::default()
        };
    }
    let checkpoints = history.checkpoints(history.base.start.seq.previous())?;
    cache.checkpoints = checkpoints
        .into_iter()
        // Each `run` sets one without a name, and the start of its lane says as much.
        .filter(|(name, _)| !name.starts_with(crate::protocol::UNNAMED_CHECKPOINT))
        .map(|(name, at)| (name, at.time))
        .collect();
    (cache.gaps, cache.start, cache.is_partial) =
        (history.gaps.clone(), history.base.start.time, false);
    let mut is_newest = true;
    for (id, last) in history.index.step_ends(history.base.start.seq)? {
        if cache
            .steps
            .get(&id)
            .is_none_or(|(known, ..)| *known != last)
        {
            cache.version += u64::from(is_newest);
            cache.read(&history, &rules, id)?;
            if began.elapsed() > patience {
                cache.is_partial = true;
                break;
            }
        }
        is_newest = false;
    }
    Ok(())
}
