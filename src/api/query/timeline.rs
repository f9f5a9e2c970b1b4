//! History at a glance: a lane for each session, at whatever scale is asked for.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use serde::Serialize;

use super::log::{LogOptions, log};
use super::states::{PromptState, States};
use crate::api::report::{PathName, StepName, Time, WorkName};
use crate::api::workspace::{Breadth, Workspace};
use crate::changes::summary::{Filter, NetSummary, Summary};
use crate::changes::{Counts, PathChange, is_large_deletion};
use crate::error::Result;
use crate::history::{ForkRecord, History, Logs, RegenerableTrees};
use crate::policy::{Action, Rules};
use crate::protocol::UNNAMED_CHECKPOINT;
use crate::rewind::commits::commits_of;
use crate::rewind::fate::{Fate, Fates};
use crate::store::{
    EntryKind, ForkEvent, ForkId, GapCause, PromptId, Seq, Step, StepId, StepKind, StepSpan, WorkId,
};
use crate::sys::{RelPath, Timestamp};

const MOST_LANES: usize = 100;
const MILLISECOND: i64 = 1_000_000;

/// Milliseconds since 1970, as a browser counts them.
pub type Millis = f64;

fn millis(time: Timestamp) -> Millis {
    time.0 as f64 / MILLISECOND as f64
}

/// A step, as of its entry `last`.
struct KnownStep {
    step: Step,
    last: Seq,
    from: Millis,
    to: Millis,
    /// Where it ran, or else a path that it changed.
    place: RelPath,
    /// The subjects of its commits.
    commits: Vec<String>,
    has_refusals: bool,
    /// That of its whole prompt, if it has one. `None` if no list of steps has it.
    effect: Option<Effect>,
}

/// What a prompt, or a step of none, has done in the end.
#[derive(Debug, Default, Clone, Copy, Serialize)]
pub struct Effect {
    pub paths: usize,
    pub deleted: usize,
    pub is_large_deletion: bool,
    /// It changed something beyond its repository.
    pub is_outside: bool,
}

/// The steps of one workspace, as far as they have been read. Keep it from one call to the next.
#[derive(Default)]
pub struct TimelineCache {
    generation: u64,
    steps: HashMap<StepId, KnownStep>,
    repositories: HashMap<RelPath, RelPath>,
    states: HashMap<PromptId, PromptState>,
    /// The prompts whose state may have changed.
    unjudged: BTreeSet<PromptId>,
    /// Those of other checkouts' prompts, whose merged work has been taken out of this one. `None` if that may have changed.
    taken_out: Option<HashMap<WorkName, PromptState>>,
    /// The store that numbers the project's prompts.
    project: PathBuf,
    /// How many reviews, checkpoints and records of forks there were.
    notes: [usize; 3],
    forks: Vec<TimelineFork>,
    /// The forks that lie in this workspace: each one's top, where it began, and its directory.
    fork_tops: Vec<(RelPath, Seq, PathName)>,
    checkpoints: Vec<TimelineMarker>,
    gaps: Vec<crate::store::Gap>,
    start: Timestamp,
    /// It changes whenever a step does, or anything else that a view tells.
    pub version: u64,
    /// Older steps have yet to be read.
    pub is_partial: bool,
}

/// A prompt or a step, or several that are too close to be told apart.
#[derive(Debug, Clone, Serialize)]
pub struct Block {
    /// `None` for several.
    pub id: Option<WorkName>,
    /// The range of its lane's steps that it stands for.
    pub range: WorkName,
    pub state: Option<PromptState>,
    pub from: Millis,
    pub to: Millis,
    pub label: String,
    pub steps: u32,
    /// Of several, the numbers are those of the largest deletion.
    #[serde(flatten)]
    pub effect: Effect,
    pub is_restore: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum MarkerKind {
    Checkpoint,
    Commit,
    Refusal,
    Merge,
}

#[derive(Debug, Clone, Serialize)]
pub struct TimelineMarker {
    pub kind: MarkerKind,
    pub at: Millis,
    pub label: String,
    pub step: Option<StepName>,
    /// Its instant, which a checkpoint's name may no longer mean.
    pub time: Option<Time>,
}

/// A fork that has been made of something in the workspace, and is still there.
#[derive(Debug, Clone, Serialize)]
pub struct TimelineFork {
    pub directory: PathName,
    /// The instant that it was made of.
    pub base: Millis,
    pub made: Millis,
    pub merges: Vec<TimelineMarker>,
}

#[derive(Debug, Default, Serialize)]
pub struct Lane {
    pub actor: String,
    pub session: Option<WorkName>,
    /// The fork that this work was done in.
    pub fork: Option<PathName>,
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

fn work_of(step: &Step) -> WorkId {
    step.prompt_id()
        .map_or(WorkId::Step(step.id), WorkId::Prompt)
}

impl KnownStep {
    fn of(history: &History, summary: &Summary) -> Result<Self> {
        let (span, mut commits) = (&summary.span, Vec::new());
        let is_reflog = |path: &RelPath| {
            path.name() == "HEAD" && path.parent().name() == "logs" && path.in_git_dir()
        };
        let is_own = |change: &&PathChange| !change.path.in_git_dir();
        for change in &summary.changes {
            if span.step.kind == StepKind::Command && is_reflog(&change.path) {
                let made = commits_of(history, change)?;
                commits.extend(made.into_iter().map(|it| it.subject));
            }
        }
        Ok(Self {
            step: span.step.clone(),
            last: span.last,
            from: millis(summary.began),
            to: millis(summary.ended),
            place: match (&span.step.directory, summary.changes.iter().find(is_own)) {
                (Some(dir), _) if span.step.session.is_some() => dir.clone(),
                (_, Some(change)) => change.path.clone(),
                (dir, None) => dir.clone().unwrap_or_default(),
            },
            commits,
            has_refusals: !summary.notes.refusals.is_empty(),
            effect: summary.is_notable(history).then(Effect::default),
        })
    }

    fn unshown(span: StepSpan) -> Self {
        Self {
            step: span.step,
            last: span.last,
            from: 0.0,
            to: 0.0,
            place: RelPath::root(),
            commits: Vec::new(),
            has_refusals: false,
            effect: None,
        }
    }

    fn block(&self, states: &HashMap<PromptId, PromptState>) -> Block {
        let words = self.step.prompt.as_ref().unwrap_or(&self.step.command);
        Block {
            id: Some(WorkName(work_of(&self.step))),
            range: WorkName(WorkId::Steps(self.step.id, Some(self.step.id))),
            state: self
                .step
                .prompt_id()
                .and_then(|id| states.get(&id).copied()),
            from: self.from,
            to: self.to,
            label: words.chars().take(160).collect(),
            steps: 1,
            effect: self.effect.unwrap_or_default(),
            is_restore: !matches!(self.step.kind, StepKind::Command | StepKind::Unseen { .. }),
        }
    }

    fn markers(&self) -> impl Iterator<Item = TimelineMarker> {
        let commits = self
            .commits
            .iter()
            .map(|subject| (MarkerKind::Commit, subject));
        let refusal = self
            .has_refusals
            .then_some((MarkerKind::Refusal, &self.step.command));
        commits.chain(refusal).map(|(kind, label)| TimelineMarker {
            kind,
            at: self.to,
            label: label.clone(),
            step: Some(StepName(self.step.id)),
            time: None,
        })
    }
}

impl Block {
    fn absorb(&mut self, other: &Self) {
        self.id = self.id.filter(|_| self.id == other.id);
        self.state = self.state.filter(|_| self.id.is_some());
        if let (WorkId::Steps(first, last), WorkId::Steps(from, to)) = (self.range.0, other.range.0)
        {
            self.range = WorkName(WorkId::Steps(first.min(from), last.max(to)));
        }
        (self.from, self.to) = (self.from.min(other.from), self.to.max(other.to));
        self.steps += other.steps;
        let loss = |effect: &Effect| (effect.is_large_deletion, effect.deleted);
        self.effect = Effect {
            is_outside: self.effect.is_outside || other.effect.is_outside,
            ..std::cmp::max_by_key(self.effect, other.effect, loss)
        };
        self.is_restore &= other.is_restore;
    }
}

/// The span that is drawn. What is less than `grain` apart and long is drawn as one.
#[derive(Clone, Copy)]
struct Window {
    from: Millis,
    to: Millis,
    grain: Millis,
}

impl Window {
    fn meets(self, from: Millis, to: Millis) -> bool {
        to >= self.from && from <= self.to
    }

    /// `steps` are one lane's, in order.
    fn blocks(self, steps: &[&KnownStep], states: &HashMap<PromptId, PromptState>) -> Vec<Block> {
        let (mut works, mut blocks) = (Vec::<Block>::new(), Vec::<Block>::new());
        let matters =
            |it: &&&KnownStep| self.meets(it.from, it.to) || it.step.prompt_id().is_some();
        for block in steps.iter().filter(matters).map(|step| step.block(states)) {
            match works.last_mut().filter(|last| last.id == block.id) {
                Some(prompt) => prompt.absorb(&block),
                None => works.push(block),
            }
        }
        works.retain(|work| self.meets(work.from, work.to));
        for work in works {
            let is_crowded = |last: &&mut Block| {
                let edge = last.id.map_or(last.to, |_| last.from);
                work.to - work.from < self.grain && work.from < edge + self.grain
            };
            match blocks.last_mut().filter(is_crowded) {
                Some(crowd) => crowd.absorb(&work),
                None => blocks.push(work),
            }
        }
        blocks
    }

    fn thinned(self, markers: impl Iterator<Item = TimelineMarker>) -> Vec<TimelineMarker> {
        let mut shown: Vec<_> = markers.filter(|it| self.meets(it.at, it.at)).collect();
        shown.dedup_by(|next, last| next.kind == last.kind && next.at - last.at < self.grain);
        shown
    }
}

impl TimelineCache {
    fn shown_steps(&self) -> impl Iterator<Item = &KnownStep> {
        self.steps.values().filter(|known| known.effect.is_some())
    }

    /// When the work of the last `stretch` before the latest step began, and when that ended.
    pub fn latest_work(&self, stretch: Millis) -> Option<(Millis, Millis)> {
        let end = self.shown_steps().map(|step| step.to).reduce(f64::max)?;
        let recent = self.shown_steps().filter(|step| step.to >= end - stretch);
        let start = recent.map(|step| step.from).fold(end, f64::min);
        Some((start.max(end - stretch), end))
    }

    /// Oldest first.
    pub fn forks(&self) -> &[TimelineFork] {
        &self.forks
    }

    /// Those of its prompts, also where one of `all` the workspaces has taken their merged work out.
    fn states_among(&self, all: &[&Self]) -> HashMap<PromptId, PromptState> {
        let mut states = self.states.clone();
        let of_project = all.iter().filter(|other| other.project == self.project);
        for (name, state) in of_project.flat_map(|other| other.taken_out.iter().flatten()) {
            if let WorkId::Prompt(id) = name.0 {
                states.insert(id, *state);
            }
        }
        states
    }

    /// What is less than `grain` apart and long is drawn as one. `all` are those of every workspace.
    pub fn timeline(&self, from: Millis, to: Millis, grain: Millis, all: &[&Self]) -> Timeline {
        let states = self.states_among(all);
        let (window, mut lanes) = (Window { from, to, grain }, Vec::new());
        let mut by_lane: BTreeMap<_, Vec<&KnownStep>> = BTreeMap::new();
        for known in self.shown_steps() {
            let mut forks = self.fork_tops.iter();
            let fork =
                forks.rfind(|(top, began, _)| known.last > *began && known.place.within(top));
            let session = known.step.session_id().map(WorkName::from);
            let lane = (session, &*known.step.actor, fork.map(|(.., dir)| dir));
            by_lane.entry(lane).or_default().push(known);
        }
        for ((session, actor, fork), mut steps) in by_lane {
            steps
                .sort_unstable_by(|a, b| a.from.total_cmp(&b.from).then(a.step.id.cmp(&b.step.id)));
            let blocks = window.blocks(&steps, &states);
            lanes.extend((!blocks.is_empty()).then(|| Lane {
                actor: actor.into(),
                session,
                fork: fork.cloned(),
                blocks,
                marks: window.thinned(steps.iter().flat_map(|step| step.markers())),
            }));
        }
        let more_lanes = lanes.len().saturating_sub(MOST_LANES);
        let first_session = lanes.partition_point(|lane| lane.session.is_none());
        lanes.drain(first_session..(first_session + more_lanes).min(lanes.len()));
        let gaps = self.gaps.iter().map(|gap| TimelineGap {
            from: millis(gap.from),
            to: millis(gap.to.min(Timestamp::now())),
            cause: gap.cause,
        });
        Timeline {
            start: millis(self.start),
            lanes,
            more_lanes,
            checkpoints: window.thinned(self.checkpoints.iter().cloned()),
            gaps: gaps.filter(|gap| window.meets(gap.from, gap.to)).collect(),
        }
    }

    /// Whether an agent's changes reach beyond the repository that its step was made in.
    fn strays(
        &mut self,
        history: &History,
        rules: &Rules,
        step: &Step,
        changes: &[PathChange],
    ) -> bool {
        let Some(dir) = step.directory.as_ref().filter(|_| step.session.is_some()) else {
            return false;
        };
        let own = (self.repositories.entry(dir.clone()))
            .or_insert_with(|| history.repositories().repository_of(dir));
        let mut trees = RegenerableTrees::new(history);
        changes.iter().any(|change| {
            !change.path.within(own)
                && !change.is_dir()
                && !change.path.in_git_dir()
                && rules.find(Action::Spare, &change.path, false).is_none()
                && change.regenerable_tree(&mut trees).is_none()
        })
    }

    /// Reads a step with the others of its prompt, since each can take back what another did.
    fn read(
        &mut self,
        (workspace, history): (&Workspace, &History),
        rules: &Rules,
        filter: &Filter,
        id: StepId,
    ) -> Result<()> {
        let Some(span) = history.index.step(id)? else {
            return Ok(());
        };
        if Logs::new(history).is_output(&span) {
            self.steps.insert(id, KnownStep::unshown(span));
            return Ok(());
        }
        let (mut summaries, mut steps) = (Vec::new(), Vec::new());
        for span in history.steps().of(work_of(&span.step))? {
            let summary = Summary::of(history, span, filter)?;
            steps.push(KnownStep::of(history, &summary)?);
            summaries.push(summary);
        }
        let changes = NetSummary::of(history, &mut summaries)?.changes;
        let counts = Counts::without_git(&changes);
        let mut outside = summaries.iter().flat_map(|step| &step.notes.outside);
        let effect = Effect {
            paths: counts.total(),
            deleted: counts.deleted,
            is_large_deletion: is_large_deletion(history, &changes),
            is_outside: outside.any(|path| !workspace.is_in_own_git(&path.absolute()))
                || self.strays(history, rules, &span.step, &changes),
        };
        self.unjudged.extend(span.step.prompt_id());
        for mut known in steps {
            if known.step.kind != StepKind::Command {
                self.unjudged.extend(self.states.keys());
                self.taken_out = None;
            }
            known.effect = known.effect.and(Some(effect));
            self.steps.insert(known.step.id, known);
        }
        Ok(())
    }

    /// Returns how many there have been.
    fn read_checkpoints(&mut self, history: &History) -> Result<usize> {
        let all = (history.instants()).checkpoints(history.base.start.seq.previous())?;
        let latest = HashMap::<_, _>::from_iter(all.iter().map(|(name, at)| (name, at.seq)));
        // Each `run` sets one without a name, and the start of its lane says as much.
        let named = (all.iter()).filter(|(name, _)| !name.starts_with(UNNAMED_CHECKPOINT));
        let markers = named.map(|(name, at)| TimelineMarker {
            kind: MarkerKind::Checkpoint,
            at: millis(at.time),
            label: match latest[name] == at.seq {
                true => name.clone(),
                false => format!("{name} (moved since)"),
            },
            step: None,
            time: Some(Time(at.time)),
        });
        self.checkpoints = markers.collect();
        Ok(all.len())
    }

    /// Returns how many records of them there are.
    fn read_forks(&mut self, workspace: &Workspace, history: &History) -> Result<usize> {
        let (records, mut forks) = (history.forks()?, Vec::<(ForkId, TimelineFork)>::new());
        let mut places = HashMap::new();
        self.fork_tops.clear();
        let has_merges = (records.iter()).any(|it| matches!(it.event, ForkEvent::Merged(_)));
        let fates = has_merges.then(|| Fates::load(history, &[])).transpose()?;
        let is_undone = |step: Option<StepId>| -> Result<bool> {
            let span = step.map_or(Ok(None), |id| history.index.step(id))?;
            let fate = fates.as_ref().zip(span).map(|(all, span)| all.of(&[span]));
            Ok(matches!(fate.transpose()?, Some(Fate::Gone)))
        };
        for ForkRecord { id, at, event } in &records {
            match event {
                ForkEvent::Forked { at: base, to, .. } => {
                    let fork = TimelineFork {
                        directory: PathName(to.absolute()),
                        base: millis(base.time),
                        made: millis(at.time),
                        merges: Vec::new(),
                    };
                    forks.retain(|(_, earlier)| earlier.directory != fork.directory);
                    forks.push((*id, fork));
                }
                ForkEvent::Began(start) => {
                    let now = workspace.place_of(&history.last_name_of(&start.top, at.seq)?);
                    places.insert(id.0, PathName(now.clone()));
                    (self.fork_tops).push((start.top.clone(), at.seq, PathName(now)));
                }
                ForkEvent::Merged(merge) if !is_undone(merge.step)? => {
                    for (_, fork) in forks.iter_mut().filter(|(own, _)| own == id) {
                        fork.merges.extend(merge.step.map(|step| TimelineMarker {
                            kind: MarkerKind::Merge,
                            at: millis(at.time),
                            label: fork.directory.to_string(),
                            step: Some(StepName(step)),
                            time: None,
                        }));
                    }
                }
                _ => {}
            }
        }
        let present = forks.into_iter().map(|(id, fork)| TimelineFork {
            directory: places.remove(&id.0).unwrap_or(fork.directory),
            ..fork
        });
        self.forks = present.filter(|fork| fork.directory.0.is_dir()).collect();
        Ok(records.len())
    }
}

/// Reads the steps that the cache lacks, newest first, for no longer than `patience`.
pub fn update_timeline(
    workspace: &Workspace,
    cache: &mut TimelineCache,
    patience: Duration,
) -> Result<()> {
    let (began, history) = (Instant::now(), workspace.snapshot()?);
    let rules = workspace.settings()?.path_rules()?;
    let (scope, start) = (workspace.scope(&history, &[], true)?, history.base.start);
    if cache.generation != history.generation {
        *cache = TimelineCache {
            generation: history.generation,
            version: cache.version + 1,
            ..TimelineCache::default()
        };
    }
    let notes = [
        history.index.of_kind(EntryKind::Review, start.seq)?.len(),
        cache.read_checkpoints(&history)?,
        cache.read_forks(workspace, &history)?,
    ];
    if notes[0] != cache.notes[0] {
        cache.unjudged.extend(cache.states.keys());
        cache.taken_out = None;
    }
    cache.version += u64::from(std::mem::replace(&mut cache.notes, notes) != notes);
    cache.gaps = history.gaps.iter().copied().collect();
    (cache.start, cache.is_partial) = (start.time, false);
    let (filter, mut is_newest) = (scope.filter(), true);
    for (id, last) in history.index.step_ends(start.seq)? {
        if cache.steps.get(&id).is_none_or(|known| known.last != last) {
            cache.version += u64::from(is_newest);
            cache.read((workspace, &history), &rules, &filter, id)?;
            if began.elapsed() > patience {
                cache.is_partial = true;
                break;
            }
        }
        is_newest = false;
    }
    let states = (!cache.unjudged.is_empty()).then(|| States::new(&history, &scope));
    if let Some(states) = states.transpose()? {
        let began = Instant::now();
        while let Some(id) = cache.unjudged.pop_last() {
            cache.states.insert(id, states.of(id)?);
            if began.elapsed() > patience / 4 {
                break;
            }
        }
    }
    cache.project = workspace.location().layout.project_store();
    if cache.taken_out.is_none() && notes[0] > 0 {
        let options = LogOptions {
            breadth: Breadth {
                all: true,
                outside: false,
            },
            ..LogOptions::default()
        };
        cache.taken_out = Some(log(workspace, &options)?.taken_out_of(&RelPath::root())?);
    }
    cache.is_partial |= !cache.unjudged.is_empty();
    Ok(())
}
