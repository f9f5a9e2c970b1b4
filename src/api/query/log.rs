//! The steps of history.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Serialize;

use super::changes::Reporter;
use super::states::States;
use super::steps::StepReport;
use crate::api::report::{Completion, PathName, Report, Time, Unrestored, UseError, WorkName};
use crate::api::workspace::{Breadth, Scope, Unmatched, View, Workspace};
use crate::changes::Search;
use crate::changes::patch::{Omission, Rendered};
use crate::changes::summary::{Filter, Summary};
use crate::error::Result;
use crate::history::{History, RegenerableTrees};
use crate::protocol::{Reply, Request};
use crate::store::{Instant, Seq, StepSpan};
use crate::sys::{RelPath, Timestamp};
use crate::tree::Split;

const USUAL_STEPS: usize = 50;
/// A step that is followed is given once it has been quiet this long, and again if it then goes on.
const QUIET: Duration = Duration::from_millis(700);

#[derive(Debug, Default, Clone, clap::Args)]
pub struct LogOptions {
    /// Only what changed at or below these, under any name that they have had. Globs and ':!PATH' work
    #[arg(value_name = "PATH")]
    pub paths: Vec<PathBuf>,
    /// Show each step's patch
    #[arg(id = "patch", short = 'p', long = "patch")]
    pub with_patches: bool,
    /// Only changes that alter how often TEXT occurs in a file
    #[arg(short = 'S', value_name = "TEXT", allow_hyphen_values = true, conflicts_with_all = ["deleted", "follow"])]
    pub search: Option<OsString>,
    /// Let -S match in any case
    #[arg(short = 'i', long = "ignore-case", requires = "search")]
    pub ignores_case: bool,
    /// Let -p, -S and --deleted look into trees that tools can make again, such as node_modules
    #[arg(long = "regenerable")]
    pub includes_regenerable: bool,
    /// With --prompts: also those that changed no file
    #[arg(long = "empty", requires = "prompts", conflicts_with_all = ["paths", "search"])]
    pub includes_empty: bool,
    /// Only the steps of this prompt, range or session
    #[arg(long = "of", value_name = "ID")]
    pub work: Option<WorkName>,
    /// Only the steps of this agent, or of `user`
    #[arg(long, value_name = "NAME")]
    pub actor: Option<String>,
    /// Only steps that ended after this
    #[arg(long, value_name = "WHEN")]
    pub since: Option<String>,
    /// Only steps that began before this
    #[arg(long, value_name = "WHEN")]
    pub until: Option<String>,
    /// At most this many, or with 0 all [default: 50, or all with --since, --of, -S or --deleted]
    #[arg(short = 'n', long, value_name = "COUNT")]
    pub limit: Option<usize>,
    #[arg(skip)]
    pub breadth: Breadth,
    /// Leave out the steps in which git only refreshed its index.
    #[arg(skip)]
    pub hides_refreshes: bool,
    /// Stop after this long, as if the limit had been reached.
    #[arg(skip)]
    pub patience: Option<Duration>,
    /// For a person: outlines fold `.git`, ignored trees and large deleted directories.
    #[arg(skip)]
    pub is_brief: bool,
    /// Only what awaits review, and these prompts.
    #[arg(skip)]
    pub only_new_and: Option<BTreeSet<WorkName>>,
}

impl LogOptions {
    /// The steps that they ask for, in all paths.
    pub(super) fn filter(&self, history: &History) -> Result<Filter> {
        let (since, until) = (self.since.as_deref(), self.until.as_deref());
        let since = since.map(|when| history.instants().resolve_since(when));
        let until = until.map(|when| history.instants().resolve(when));
        Ok(Filter {
            actor: self.actor.clone(),
            work: self.work.map(|name| name.0),
            since: since.transpose()?.map_or(Seq(0), |at| at.seq),
            until: until.transpose()?.map_or(Seq::END, |at| at.seq),
            ..Filter::default()
        })
    }

    /// How many are listed.
    pub(super) fn most(&self, usual: usize) -> usize {
        match self.limit {
            Some(0) => usize::MAX,
            limit => limit.unwrap_or(usual),
        }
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

impl CheckpointReport {
    fn of((name, at): (String, Instant)) -> Self {
        Self {
            name,
            time: Time(at.time),
            was: None,
        }
    }
}

impl Report for CheckpointReport {}
impl Report for Vec<CheckpointReport> {}

/// One part of the timeline.
#[derive(Debug)]
pub enum LogItem {
    Step(Box<StepReport>),
    /// One file's patch in the step before it.
    Patch(Rendered),
    Checkpoint(CheckpointReport),
    /// The limit was reached, and there are older steps.
    More,
    /// No step passes the filter. History began at this time.
    Nothing(Time),
    /// The directory has a history of its own from before this time.
    Earlier(Time),
}

/// Some steps of a snapshot of history. They are worked out as they are asked for.
pub struct Log {
    /// The paths that were asked for and match nothing.
    pub unmatched: Vec<Unmatched>,
    pub(in crate::api) history: History,
    pub(in crate::api) scope: Scope,
    pub(in crate::api) filter: Filter,
    pub(in crate::api) limit: usize,
    pub(in crate::api) options: LogOptions,
    /// Patches leave out `.git`, and regenerable trees, unless these say that they were asked for.
    shows_noise: (bool, bool),
    has_earlier: bool,
    /// What could not be searched or shown.
    unread: RefCell<Vec<Unrestored>>,
}

impl Log {
    pub(in crate::api) fn reporter(&self) -> Reporter<'_> {
        Reporter::new(&self.history, &self.scope, self.options.is_brief)
    }

    /// `None` for a step that turns out to be of no interest.
    pub(super) fn summary(
        &self,
        span: StepSpan,
        search: Option<&Search<'_>>,
    ) -> Result<Option<Summary>> {
        let mut summary = Summary::of(&self.history, span, &self.filter)?;
        if self.options.breadth.outside {
            summary.changes.append(&mut summary.elsewhere);
        }
        if self.options.hides_refreshes && !summary.is_notable(&self.history) {
            return Ok(None);
        }
        let Some(search) = search else {
            return Ok(Some(summary).filter(Summary::has_effect));
        };
        let mut files = std::mem::take(&mut summary.changes);
        files.retain(|change| !change.is_dir());
        for (matches, change) in search.matches(&files).into_iter().zip(files) {
            match matches.split()? {
                Ok(matches) => summary.changes.extend(matches.then_some(change)),
                Err(doubt) => self.note_unread(&change.path, doubt.to_string()),
            }
        }
        Ok(Some(summary).filter(|summary| !summary.changes.is_empty()))
    }

    pub(in crate::api) fn search(&self) -> Option<Search<'_>> {
        let text = self.options.search.as_ref()?;
        Some(Search::new(
            &self.history,
            text.as_encoded_bytes(),
            self.options.ignores_case,
        ))
    }

    fn note_unread(&self, path: &RelPath, reason: String) {
        let unread = Unrestored::new(self.scope.name(path), reason);
        self.unread.borrow_mut().push(unread);
    }

    pub(super) fn note_unlisted(&self, checkout: PathName, why: &crate::error::Error) {
        (self.unread.borrow_mut()).push(Unrestored::new(checkout, why));
    }

    /// The versions that history could not give, of those that have been asked for so far.
    pub fn unread(&self) -> Vec<Unrestored> {
        self.unread.borrow().clone()
    }

    /// How far history went when it was made.
    pub fn seen(&self) -> Result<Seq> {
        Ok(self.history.latest()?.seq)
    }

    pub fn completion(&self) -> Completion {
        Completion::whole_if(self.unread.borrow().is_empty())
    }

    fn patches(
        &self,
        summary: &Summary,
        each: &mut impl FnMut(LogItem) -> Result<()>,
    ) -> Result<()> {
        let mut trees = RegenerableTrees::new(&self.history);
        let (shows_regenerable, shows_git) = self.shows_noise;
        for change in &summary.changes {
            if change.is_dir()
                || (!shows_git && change.path.in_git_dir())
                || (!shows_regenerable && change.regenerable_tree(&mut trees).is_some())
            {
                continue;
            }
            let patch = Rendered::of(&self.history, &self.scope.for_patch(change))?;
            if patch.omission == Some(Omission::Unknown) {
                self.note_unread(&change.path, "history cannot give its lines".into());
            }
            each(LogItem::Patch(patch))?;
        }
        Ok(())
    }

    /// Gives `each` the timeline, newest first.
    pub fn for_each(&self, mut each: impl FnMut(LogItem) -> Result<()>) -> Result<()> {
        let (history, filter, options) = (&self.history, &self.filter, &self.options);
        let is_whole = options.actor.is_none()
            && options.paths.is_empty()
            && options.work.is_none()
            && options.search.is_none();
        let mut checkpoints = history
            .instants()
            .checkpoints(filter.since.max(history.base.start.seq.previous()))?;
        checkpoints.retain(|(_, at)| at.seq <= filter.until && is_whole);
        let mut checkpoints_after = |seq: Seq| {
            let later = checkpoints.split_off(checkpoints.partition_point(|(_, at)| at.seq <= seq));
            let newest_first = later.into_iter().rev();
            newest_first.map(|it| LogItem::Checkpoint(CheckpointReport::of(it)))
        };
        let (reporter, search, mut shown) = (self.reporter(), self.search(), 0);
        let (began, states) = (
            std::time::Instant::now(),
            States::new(history, &self.scope)?,
        );
        for span in filter.candidates(history)? {
            // Working out the next step only to see that it counts could cost more than all that was shown.
            if shown == self.limit || options.patience.is_some_and(|it| began.elapsed() > it) {
                return each(LogItem::More);
            }
            let span = span?;
            if let Some(kept) = &options.only_new_and
                && !states.awaits_review(&span, kept)?
            {
                continue;
            }
            let Some(summary) = self.summary(span, search.as_ref())? else {
                continue;
            };
            checkpoints_after(summary.span.last).try_for_each(&mut each)?;
            let mut step = StepReport::new(&summary, &filter.paths, &reporter)?;
            let prompt = summary.span.step.prompt_id();
            let session = summary.span.step.session_id();
            step.retried_from = session.and_then(|id| states.retried_from(id));
            step.prompt_state = prompt.map(|id| states.of(id)).transpose()?;
            each(LogItem::Step(step.into()))?;
            if options.with_patches {
                self.patches(&summary, &mut each)?;
            }
            shown += 1;
        }
        checkpoints_after(Seq(0)).try_for_each(&mut each)?;
        let start = Time(history.base.start.time);
        if shown == 0 {
            each(LogItem::Nothing(start))?;
        }
        if self.has_earlier {
            each(LogItem::Earlier(start))?;
        }
        Ok(())
    }

    pub fn steps(&self) -> Result<Vec<StepReport>> {
        let mut steps = Vec::<StepReport>::new();
        self.for_each(|item| {
            match (item, steps.last_mut()) {
                (LogItem::Step(step), _) => steps.push(StepReport {
                    patch: self.options.with_patches.then(String::new),
                    ..*step
                }),
                (LogItem::Patch(patch), Some(step)) => step
                    .patch
                    .get_or_insert_default()
                    .push_str(&String::from_utf8_lossy(&patch.to_bytes())),
                _ => {}
            }
            Ok(())
        })?;
        Ok(steps)
    }
}

pub fn log(workspace: &Workspace, options: &LogOptions) -> Result<Log> {
    if options.search.as_ref().is_some_and(|text| text.is_empty()) {
        return Err(UseError::EmptySearch.into());
    }
    let history = workspace.rechecked_snapshot(false)?;
    let steps = options.filter(&history)?;
    let scope = workspace.scope(&history, &[], options.breadth.all)?;
    let view = View::new(workspace, &history, &scope);
    let specs = workspace.specs(&history, &options.paths)?;
    let (names_regenerable, names_git) = view.names_noise(&specs);
    let shows_noise = (names_regenerable || options.includes_regenerable, names_git);
    let mut paths = view.select_following(&specs)?;
    if options.search.is_some() {
        (paths.skips_regenerable, paths.skips_git) = (!shows_noise.0, !shows_noise.1);
    }
    let filter = Filter {
        elsewhere: scope
            .elsewhere
            .clone()
            .filter(|_| !paths.is_named && (options.search.is_none() || options.breadth.outside)),
        paths,
        ..steps
    };
    let is_narrowed = options.since.is_some() || options.search.is_some() || options.work.is_some();
    Ok(Log {
        unmatched: view.unmatched(&specs)?,
        has_earlier: workspace.earlier_store(&history)?.is_some(),
        limit: options.most(if is_narrowed { usize::MAX } else { USUAL_STEPS }),
        options: options.clone(),
        unread: RefCell::default(),
        history,
        scope,
        filter,
        shows_noise,
    })
}

/// Gives `each` the latest steps oldest first, then each new one. It ends only by an error.
pub fn follow(
    workspace: &Workspace,
    options: &LogOptions,
    mut each: impl FnMut(StepReport) -> Result<()>,
) -> Result<()> {
    let mut options = options.clone();
    options.limit = options.limit.or(options.since.is_none().then_some(10));
    let mut log = log(workspace, &options)?;
    loop {
        let (settled, mut latest) = (Timestamp::now().minus(QUIET), Vec::new());
        let reporter = log.reporter();
        for span in log.filter.candidates(&log.history)? {
            if latest.len() == log.limit {
                break;
            }
            latest.extend(log.summary(span?, None)?);
        }
        let mut since = log.filter.since;
        while let Some(summary) = latest
            .pop()
            .filter(|summary| summary.ended <= settled || !latest.is_empty())
        {
            each(StepReport::new(&summary, &log.filter.paths, &reporter)?)?;
            since = since.max(summary.span.last);
        }
        drop(reporter);
        // An open snapshot would keep the index's log from being folded in.
        drop(log.history);
        std::thread::sleep(QUIET / 2);
        log.history = workspace.snapshot()?;
        (log.filter.since, log.limit) = (since, usize::MAX);
    }
}

/// What each checkpoint's name means now, newest first.
pub fn checkpoints(workspace: &Workspace) -> Result<Vec<CheckpointReport>> {
    let (history, mut seen) = (workspace.snapshot()?, std::collections::HashSet::new());
    let since = history.base.keep_start.seq.previous();
    let all = history.instants().checkpoints(since)?.into_iter().rev();
    let latest = all.filter(|(name, _)| seen.insert(name.clone()));
    Ok(latest.map(CheckpointReport::of).collect())
}

/// Names this instant. With no name, it gets a numbered one.
pub fn checkpoint(workspace: &Workspace, name: Option<String>) -> Result<CheckpointReport> {
    set_checkpoint(workspace, name).map(|(report, _)| report)
}

pub(in crate::api) fn set_checkpoint(
    workspace: &Workspace,
    name: Option<String>,
) -> Result<(CheckpointReport, Instant)> {
    // The daemon takes the repository from where this process stands.
    _ = workspace
        .keeps_to_repository()?
        .then(|| std::env::set_current_dir(&workspace.dir));
    workspace.client.flush_mappings();
    let Reply::Checkpoint { name, at, was } =
        workspace.client.call(Request::Checkpoint { name })?
    else {
        return Err(crate::client::ClientError::Unexpected.into());
    };
    let (time, was) = (Time(at.time), was.map(Time));
    Ok((CheckpointReport { name, time, was }, at))
}
