//! What a rewind, undo, redo or revert will do, or has done.

use std::collections::{BTreeMap, BTreeSet};

use schemars::JsonSchema;
use serde::{Serialize, Serializer};

use super::conflicts::{ConflictReport, OverlapReport};
use crate::api::report::{
    Completion, PathName, PromptRef, Report, StepName, StepRef, Time, Unrestored, WorkName,
};
use crate::api::workspace::{ElsewhereReport, Scope};
use crate::rewind::commits::Commit;
use crate::rewind::{Doubts, RestoreOutcome, Verb};
use crate::sys::RelPath;
use crate::tree::Doubt;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum PathAction {
    Create,
    Modify,
    Move,
    Remove,
    Attributes,
}

#[derive(Debug, Clone, Serialize, JsonSchema)]
pub struct RestoredPath {
    pub path: PathName,
    pub action: PathAction,
    /// Where it is moved from.
    pub from: Option<PathName>,
}

/// Paths beyond the mount, which hooks saved.
#[derive(Debug, Default, Clone, Serialize, JsonSchema)]
pub struct OutsideReport {
    /// If not, the paths are only mentioned.
    pub included: bool,
    pub changes: Vec<RestoredPath>,
    pub unrestored: Vec<Unrestored>,
    /// What else the steps did, of which there is no copy.
    pub irreversible: Vec<String>,
}

#[derive(Debug, Clone, Serialize, JsonSchema)]
pub struct CommitReport {
    pub id: String,
    pub subject: String,
}

impl From<Commit> for CommitReport {
    fn from(Commit { id, subject }: Commit) -> Self {
        Self { id, subject }
    }
}

/// A program that has a restored file open for writing, or mapped. It may write its old state back.
#[derive(Debug, Clone, Serialize, JsonSchema)]
pub struct HolderReport {
    pub pid: u32,
    pub name: String,
    pub paths: BTreeSet<PathName>,
}

#[derive(Debug, Clone, Serialize, JsonSchema)]
pub struct KeptLog {
    pub path: PathName,
    /// The step that deleted or overwrote it, if one did. The revert is then incomplete.
    pub destroyed_by: Option<StepName>,
}

/// What a restore covers.
#[derive(Debug, Clone)]
pub enum RestoreScope {
    Workspace(PathName),
    /// A repository below the workspace's root, and the name that it had, if another.
    Repository(PathName, Option<PathName>),
    Paths,
}

/// What was asked for.
#[derive(Debug, Clone, Serialize, JsonSchema)]
#[serde(untagged)]
pub enum Purpose {
    Rewind {
        time: Time,
        scope: Vec<PathName>,
        #[serde(skip)]
        extent: RestoreScope,
    },
    Restore {
        scope: Vec<PathName>,
    },
    Undo {
        target: StepRef,
        /// Later steps that only fetched, pushed, refreshed git's index, wrote caches or appended to ignored files.
        passed_over: Vec<StepRef>,
        /// The ignored files that those steps appended to. They stay as they are.
        appended: Vec<PathName>,
        /// Later steps that appended to a file which goes back.
        also_taken_back: Vec<StepRef>,
        /// The step's commits that a remote has. They stay there, and in `refs/remotes`.
        pushed_commits: Vec<CommitReport>,
        #[serde(skip)]
        is_redo: bool,
        #[serde(skip)]
        extent: RestoreScope,
    },
    Revert {
        steps: Vec<StepRef>,
        /// The other checkouts that those worked in, if their work was merged into this one. They stay as they are.
        worktrees: Vec<PathName>,
        conflicts: Vec<ConflictReport>,
        /// The later steps that changed the same files.
        overlaps: Vec<StepRef>,
        /// The steps' commits that stay in their repository.
        kept_commits: Vec<CommitReport>,
        /// A remote has some of them.
        pushed: bool,
        /// The logs that programs have gone on writing to. They stay as they are.
        logs: Vec<KeptLog>,
        /// The ids as they were given.
        #[serde(skip)]
        named: Vec<WorkName>,
        /// Some conflict is not settled, so nothing can be changed.
        #[serde(skip)]
        is_blocked: bool,
        #[serde(skip)]
        leaves_markers: bool,
    },
    Merge(MergeSummary),
}

#[derive(Debug, Clone, Serialize, JsonSchema)]
pub struct MergeSummary {
    pub fork: PathName,
    /// The fork's changes since this time are meant.
    pub base: Time,
    pub conflicts: Vec<MergeConflict>,
    /// The fork's branch, and its commits that this checkout lacks. A merge brings none.
    pub branch: Option<String>,
    pub commits: Vec<CommitReport>,
    /// History has nothing of what these patterns match in the fork, so that is not merged.
    pub skip_rules: Vec<String>,
    /// Ignored logs that both sides have changed. They stay as they are here.
    pub kept_logs: Vec<PathName>,
    /// Some conflict is not settled, so nothing can be changed.
    #[serde(skip)]
    pub is_blocked: bool,
    #[serde(skip)]
    pub leaves_markers: bool,
}

#[derive(Debug, Clone, Serialize, JsonSchema)]
pub struct MergeConflict {
    pub path: PathName,
    pub reason: String,
    pub lines: Vec<OverlapReport>,
    #[serde(skip)]
    pub choice: crate::rewind::merge::ConflictChoice,
    #[serde(skip)]
    pub settlement: crate::rewind::choices::Settlement,
}

impl Purpose {
    /// Whether it is a rewind or a restore, rather than the taking back of steps.
    pub fn goes_back_in_time(&self) -> bool {
        matches!(self, Self::Rewind { .. } | Self::Restore { .. })
    }

    pub fn logs(&self) -> &[KeptLog] {
        match self {
            Self::Revert { logs, .. } => logs,
            _ => &[],
        }
    }

    pub fn conflicts(&self) -> &[ConflictReport] {
        match self {
            Self::Revert { conflicts, .. } => conflicts,
            _ => &[],
        }
    }
}

/// What a restore would do, or has done.
#[derive(Debug, Clone, Serialize, JsonSchema)]
pub struct RestoreReport {
    pub dry_run: bool,
    /// The step that the restore became.
    pub step: Option<StepName>,
    pub changes: Vec<RestoredPath>,
    pub unrestored: Vec<Unrestored>,
    /// Where the steps changed something that history does not cover.
    pub uncovered: Vec<Unrestored>,
    pub outside: OutsideReport,
    /// Left alone by a `skip` rule.
    pub skipped: Vec<PathName>,
    pub lost_commits: Vec<CommitReport>,
    /// Lock files that come back inside `.git`.
    pub lock_files: Vec<PathName>,
    /// Whose steps are taken back, and how many. JSON has the names.
    #[serde(serialize_with = "keys")]
    #[schemars(with = "Vec<String>")]
    pub actors: BTreeMap<String, usize>,
    /// The sessions among them.
    pub sessions: Vec<WorkName>,
    /// The prompts whose work is taken back, all or some of it. Oldest first.
    pub prompts: Vec<PromptRef>,
    /// What the steps did in the mount beyond the repository, which only `--outside` takes back.
    pub elsewhere: Vec<ElsewhereReport>,
    /// The branches of the repository's other worktrees. They are left alone, as are those worktrees.
    pub other_worktrees: Vec<String>,
    #[serde(flatten)]
    pub purpose: Purpose,
    /// Work that arrived after the plan was made. It was kept.
    pub newer_work: Vec<PathName>,
    pub held_open: Vec<HolderReport>,
    /// Restored, but for an SELinux label that could not be set.
    pub unlabelled: Vec<PathName>,
    /// A revert that could not be completed has been undone again.
    pub rolled_back: bool,
    /// It is a rewind that `--unseen` could take further, and it has left paths that changed unseen.
    #[serde(skip)]
    pub offers_unseen: bool,
    #[serde(skip)]
    pub has_unseen: bool,
}

fn keys<S: Serializer>(map: &BTreeMap<String, usize>, out: S) -> Result<S::Ok, S::Error> {
    out.collect_seq(map.keys())
}

impl Report for RestoreReport {
    fn completion(&self) -> Completion {
        let has_conflicts = matches!(self.purpose, Purpose::Revert { is_blocked, leaves_markers, .. } | Purpose::Merge(MergeSummary { is_blocked, leaves_markers, .. }) if is_blocked || leaves_markers);
        Completion::whole_if(self.has_every_path() && !has_conflicts && !self.rolled_back)
    }
}

fn restored_paths(
    changed: &BTreeMap<RelPath, Verb>,
    name: impl Fn(&RelPath) -> PathName,
) -> Vec<RestoredPath> {
    let one = |(path, verb): (&RelPath, &Verb)| {
        let (action, from) = match verb {
            Verb::Create => (PathAction::Create, None),
            Verb::Remove => (PathAction::Remove, None),
            Verb::Modify => (PathAction::Modify, None),
            Verb::Move { from } => (PathAction::Move, Some(name(from))),
            Verb::Attributes => (PathAction::Attributes, None),
        };
        RestoredPath {
            path: name(path),
            action,
            from,
        }
    };
    changed.iter().map(one).collect()
}

impl RestoreReport {
    /// Whether nothing that was asked for is beyond history.
    pub fn has_every_path(&self) -> bool {
        let outside = &self.outside;
        let is_whole_outside =
            !outside.included || (outside.unrestored.is_empty() && outside.irreversible.is_empty());
        let mut logs = self.purpose.logs().iter();
        is_whole_outside
            && self.unrestored.is_empty()
            && self.uncovered.is_empty()
            && logs.all(|log| log.destroyed_by.is_none())
    }

    /// How many paths in the workspace get `action`. Those of a `.git` are not counted.
    pub fn count(&self, action: PathAction) -> usize {
        let counts = |it: &&RestoredPath| it.action == action && !it.path.in_git_dir();
        self.changes.iter().filter(counts).count()
    }

    pub(super) fn set_inside(&mut self, outcome: &RestoreOutcome, scope: &Scope, doubts: &Doubts) {
        self.changes = restored_paths(&outcome.changed, |path| scope.name(path));
        let left: BTreeMap<_, _> = outcome.left.iter().chain(doubts).collect();
        self.has_unseen = left
            .values()
            .any(|doubt| matches!(doubt, Doubt::Gap(_) | Doubt::Entries(_) | Doubt::Unseen));
        self.unrestored = Unrestored::list(left, |path| scope.name(path));
        self.skipped = scope.names(&outcome.skipped);
        self.newer_work = scope.names(&outcome.spared);
        self.unlabelled = scope.names(&outcome.unlabelled);
    }

    pub(in crate::api) fn set_outside(&mut self, outcome: &RestoreOutcome) {
        self.outside.changes = restored_paths(&outcome.changed, PathName::outside);
        self.outside.unrestored = Unrestored::list(&outcome.left, PathName::outside);
    }

    /// Takes out all that would be done.
    pub(in crate::api) fn clear_changes(&mut self) {
        (self.changes, self.outside.changes, self.held_open) = Default::default();
        (self.lost_commits, self.lock_files, self.actors) = Default::default();
    }
}
