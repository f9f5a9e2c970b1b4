//! Takes back steps from the middle of history and keeps the later work.
//!
//! The steps are taken back newest first, on a draft of the tree in memory. Only the finished
//! draft becomes a goal, so a conflict anywhere changes nothing.

mod arrival;
mod blobs;
mod chains;
mod conflict;
mod dirs;
mod files;
mod git;
mod later;
mod merged;
mod remotes;
mod rescue;
mod staging;

pub use arrival::CommitOrigins;
pub use conflict::Conflict;
pub use git::GitChoice;
pub use merged::{ForeignStep, revert_merged};
pub use remotes::{is_only_exchange, keep_remotes};

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use super::choices::Choices;
use super::goal::Goal;
use super::merge::{ConflictChoice, FileVersion};
use super::rejection::Rejection;
use crate::error::Result;
use crate::history::History;
use crate::store::{Instant, Seq, StepId, StepSpan};
use crate::sys::RelPath;
use crate::tree::{Doubt, Node, Split};

#[derive(Debug)]
pub struct Revert {
    pub goal: Goal,
    pub conflicts: Vec<Conflict>,
    /// The later steps that changed the same files.
    pub overlaps: Vec<StepSpan>,
    /// The steps' commits that stay in their repository.
    pub kept_commits: Vec<super::commits::Commit>,
    /// They stay because a remote has some of them.
    pub is_pushed: bool,
    /// What the steps destroyed in a repository that stays, each with how to get it back.
    pub left_in_git: Vec<(RelPath, String)>,
}

/// A file of the draft, known by the path that it has now.
struct DraftFile<'a> {
    place: RelPath,
    version: Option<FileVersion<'a>>,
    is_there_now: bool,
    is_changed: bool,
    step: StepId,
}

struct RevertDraft<'a> {
    history: &'a History,
    present: Instant,
    rejected: BTreeSet<StepId>,
    choices: Choices,
    files: BTreeMap<RelPath, DraftFile<'a>>,
    /// Directories to have as they were, or with `None`, to remove if nothing stays in them.
    dirs: BTreeMap<RelPath, Option<Node>>,
    /// Where the live directories go whose renames have been taken back.
    moves: BTreeMap<RelPath, RelPath>,
    /// Those of the step at hand, which count from the next one on.
    new_moves: BTreeMap<RelPath, RelPath>,
    /// The live directories whose attributes are taken back, wherever they go.
    altered: BTreeSet<RelPath>,
    /// The names that steps took away and the draft has brought back: when that was, and the key in
    /// `files`. A file that was renamed over another goes on under its old name.
    revived: BTreeMap<RelPath, Vec<(RangeInclusive<Seq>, RelPath)>>,
    conflicts: Vec<Conflict>,
    walks: later::Walks,
}

pub fn revert(
    history: &History,
    mut rejections: Vec<Rejection>,
    rejected: &[StepId],
    choices: impl Into<Choices>,
    git: GitChoice,
) -> Result<Revert> {
    rejections.sort_by_key(|rejection| std::cmp::Reverse(rejection.span.last));
    chains::join_long_chains(history, &mut rejections)?;
    let mut draft = RevertDraft::new(history, rejected, choices.into())?;
    let is_rejected = BTreeSet::from_iter(rejected);
    let firsts = rejections.iter().map(|rejection| rejection.span.first);
    let since = firsts.min().unwrap_or(draft.present.seq);
    let kept_around = |paths: Vec<&RelPath>| -> Result<Vec<StepSpan>> {
        let mut spans = history.steps().around(paths, since)?;
        spans.retain(|span| !is_rejected.contains(&span.step.id));
        Ok(spans)
    };
    let changes = rejections.iter().flat_map(|rejection| &rejection.changes);
    let changed = changes.map(|(change, _)| &change.path);
    let later = kept_around(changed.filter(|path| path.in_git_dir()).collect())?;
    let git = git::settle(history, &mut rejections, &later, (git, draft.choices.usual))?;
    draft.conflicts = git.conflicts;
    let mut touched = BTreeSet::new();
    for Rejection { span, changes } in crate::progress::steps(&rejections) {
        let (step, after) = (span.step.id, history.steps().bounds(span)?.1);
        for (change, hunks) in changes {
            touched.insert(change.path.clone());
            let taken = draft.take_back(step, after, change, hunks.as_ref());
            if let Err(doubt) = taken.split()? {
                draft.doubt(&change.path, step, &doubt);
            }
        }
        draft.moves.append(&mut draft.new_moves);
    }
    touched.extend(draft.files.keys().cloned());
    touched.retain(|path| !path.in_git_dir());
    let later = kept_around(touched.iter().collect())?;
    let overlaps = super::review::touching(history, later, since, |path| touched.contains(path))?;
    let targets = [draft.targets(), git.targets].concat();
    Ok(Revert {
        goal: Goal::partial(targets),
        conflicts: draft.conflicts,
        overlaps,
        kept_commits: git.kept_commits,
        is_pushed: git.is_pushed,
        left_in_git: git.rescue.left,
    })
}

impl<'a> RevertDraft<'a> {
    fn new(history: &'a History, rejected: &[StepId], choices: Choices) -> Result<Self> {
        Ok(Self {
            history,
            present: history.instants().resolve("now")?,
            rejected: rejected.iter().copied().collect(),
            choices,
            files: BTreeMap::new(),
            dirs: BTreeMap::new(),
            moves: BTreeMap::new(),
            new_moves: BTreeMap::new(),
            altered: BTreeSet::new(),
            revived: BTreeMap::new(),
            conflicts: Vec::new(),
            walks: Default::default(),
        })
    }

    fn conflict(
        &mut self,
        path: &RelPath,
        step: StepId,
        reason: impl Into<String>,
        choice: ConflictChoice,
    ) {
        self.conflicts
            .push(Conflict::new(path.clone(), step, reason.into(), choice));
    }

    fn doubt(&mut self, path: &RelPath, step: StepId, doubt: &Doubt) {
        self.conflicts
            .push(Conflict::of_doubt(path.clone(), step, doubt));
    }
}
