//! What changed between two instants, or in one step.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Serialize;

use super::changes::ChangeReport;
use crate::api::report::{Completion, PathName, Report, Time, UseError, WorkName};
use crate::api::workspace::{
    Breadth, ElsewhereReport, Resolved, Scope, Unmatched, View, Workspace,
};
use crate::changes::patch::{Omission, Rendered};
use crate::changes::{self, Counts, Difference, PathChange, leaves, told};
use crate::error::Result;
use crate::history::text::{HunkId, WhiteSpace};
use crate::history::{History, HistoryError, RegenerableTrees};
use crate::store::{Instant, WorkId};
use crate::tree::Node;

#[derive(Debug, Default, Clone)]
pub struct DiffOptions {
    /// A step, a prompt or a session by itself means what it did. Any other WHEN is compared with `to`, or now.
    pub from: String,
    pub to: Option<String>,
    /// In place of `from`, and whatever checkpoints there are.
    pub work: Option<WorkName>,
    /// Leave out that git refreshed its index.
    pub hides_refreshes: bool,
    pub paths: Vec<PathBuf>,
    /// List what is inside `.git` too, although `git apply` refuses a patch that reaches there.
    pub includes_git: bool,
    /// Only count the changes in trees that tools can make again, unless a path leads into one.
    pub folds_regenerable: bool,
    pub white_space: WhiteSpace,
    pub breadth: Breadth,
}

/// What is compared.
#[derive(Debug, Clone, Serialize, JsonSchema)]
#[serde(untagged)]
pub enum Compared {
    Step {
        step: WorkName,
    },
    Prompt {
        prompt_id: WorkName,
    },
    Session {
        session: WorkName,
    },
    /// No `to` means now.
    Instants {
        from: Time,
        to: Option<Time>,
    },
}

/// How much a report says of each file.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Detail {
    Names,
    Counts,
    Patches,
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct FileDiff {
    #[serde(flatten)]
    pub change: ChangeReport,
    #[serde(flatten)]
    pub lines: Option<LineChanges>,
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct LineChanges {
    pub added: usize,
    pub removed: usize,
    /// What a patch cannot say.
    pub remark: Option<String>,
    pub patch: Option<String>,
    #[serde(skip)]
    pub is_binary: bool,
    /// History cannot give the lines.
    #[serde(skip)]
    pub is_unknown: bool,
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct DiffReport {
    #[serde(flatten)]
    pub compared: Compared,
    pub changes: Vec<FileDiff>,
    /// Of all paths, also of directories and of what `changes` leaves out.
    pub counts: Counts,
    #[serde(skip)]
    is_whole: bool,
}

impl DiffReport {
    /// With only the files, and their patches, that fit into about `room` bytes.
    pub fn abridged(mut self, mut room: usize) -> Self {
        const BYTES_PER_FILE: usize = 150;
        self.changes.truncate(room / BYTES_PER_FILE / 2);
        room -= self.changes.len() * BYTES_PER_FILE;
        for lines in self.changes.iter_mut().flat_map(|file| &mut file.lines) {
            match room.checked_sub(lines.patch.as_ref().map_or(0, String::len)) {
                Some(left) => room = left,
                None => {
                    let remark = "the patch is left out for its size; ask for fewer paths";
                    (lines.patch, lines.remark) = (None, Some(remark.into()));
                }
            }
        }
        self
    }
}

impl Report for DiffReport {
    fn completion(&self) -> Completion {
        Completion::whole_if(self.is_whole)
    }
}

/// The changes. Their patches are worked out as they are asked for.
pub struct Diff {
    pub compared: Compared,
    /// Of all its changes, the folded ones too.
    pub counts: Counts,
    /// The same without git's own files, unless those were asked for.
    pub own_counts: Counts,
    /// How many paths changed in each `.git` and each regenerable tree that is left out.
    pub folded: BTreeMap<PathName, Counts>,
    /// An age reached further back than history, which starts at this time.
    pub cut_short_at: Option<Time>,
    /// The paths that were asked for, which neither exist nor have any history.
    pub unmatched: Vec<Unmatched>,
    /// What the steps did beyond the repository, and is left out.
    pub elsewhere: Vec<ElsewhereReport>,
    scope: Scope,
    history: History,
    changes: Vec<PathChange>,
    white_space: WhiteSpace,
    is_whole: Cell<bool>,
}

/// A version of a file, as `show` finds it.
#[derive(Debug, Clone)]
pub struct Side {
    pub path: PathName,
    pub when: String,
    pub size: u64,
}

/// One change of a `Diff`.
#[derive(Clone, Copy)]
pub struct DiffEntry<'a> {
    diff: &'a Diff,
    change: &'a PathChange,
}

/// One file of a diff. With hunks, only those.
#[derive(Debug, Clone)]
pub struct DiffPart {
    pub(in crate::api) change: PathChange,
    pub(in crate::api) hunks: Option<BTreeSet<HunkId>>,
}

impl DiffEntry<'_> {
    pub fn report(&self) -> ChangeReport {
        ChangeReport::new(self.change, &self.diff.scope)
    }

    pub fn patch(&self) -> Result<Rendered> {
        let change = self.diff.scope.for_patch(self.change);
        let rendered = Rendered::with(&self.diff.history, &change, self.diff.white_space)?;
        if rendered.omission == Some(Omission::Unknown) {
            self.diff.is_whole.set(false);
        }
        Ok(rendered)
    }

    /// The file before and after.
    pub fn sides(&self) -> [Option<Side>; 2] {
        [&self.change.before, &self.change.after].map(|node| {
            let node = node.as_ref().filter(|node| node.meta.is_file())?;
            let at = match node.at == History::NOW {
                true => self.diff.history.last_instant().ok()?,
                false => node.at,
            };
            Some(Side {
                path: self.diff.scope.name(&node.path),
                when: at.time.exact(),
                size: node.meta.size,
            })
        })
    }

    /// The permissions before and after, if they differ.
    pub fn modes(&self) -> Option<[u32; 2]> {
        self.change.modes()
    }

    /// This change, or some of its hunks, for a revert to take back.
    pub fn part(&self, hunks: Option<BTreeSet<HunkId>>) -> DiffPart {
        DiffPart {
            change: self.change.clone(),
            hunks,
        }
    }

    /// Whether it is a file before and after, so that its hunks can be taken back one by one.
    pub fn is_edit(&self) -> bool {
        self.change.is_edit()
    }
}

impl Diff {
    /// Of changes from `from` until now that have been found by other means.
    pub(in crate::api) fn since(
        history: History,
        scope: Scope,
        from: Instant,
        mut changes: Vec<PathChange>,
        white_space: WhiteSpace,
    ) -> Self {
        changes.retain(|change| !is_ignored(&history, change, white_space));
        let (from, to) = (Time(from.time), None);
        Self {
            white_space,
            compared: Compared::Instants { from, to },
            counts: Counts::of(&changes),
            own_counts: Counts::of(&changes),
            folded: BTreeMap::new(),
            cut_short_at: None,
            unmatched: Vec::new(),
            elsewhere: Vec::new(),
            is_whole: (!changes.iter().any(PathChange::is_unknown)).into(),
            scope,
            history,
            changes,
        }
    }

    /// How far history went when it was made.
    pub fn seen(&self) -> Result<crate::store::Seq> {
        Ok(self.history.latest()?.seq)
    }

    pub fn entries(&self) -> impl Iterator<Item = DiffEntry<'_>> {
        self.changes
            .iter()
            .map(|change| DiffEntry { diff: self, change })
    }

    /// The changes, without those that go without saying.
    pub fn outline(&self) -> Vec<ChangeReport> {
        leaves(&self.changes)
            .map(|change| ChangeReport::new(change, &self.scope))
            .collect()
    }

    /// It counts the patches that have been asked for so far.
    pub fn completion(&self) -> Completion {
        Completion::whole_if(self.is_whole.get())
    }

    pub fn report(&self, detail: Detail) -> Result<DiffReport> {
        let lines = |entry: DiffEntry<'_>| {
            entry.patch().map(|rendered| LineChanges {
                added: rendered.count(b'+'),
                removed: rendered.count(b'-'),
                patch: (detail == Detail::Patches)
                    .then(|| String::from_utf8_lossy(&rendered.to_bytes()).into_owned()),
                is_binary: rendered.omission == Some(Omission::BinaryOrLarge),
                is_unknown: rendered.omission == Some(Omission::Unknown),
                remark: rendered.remark,
            })
        };
        let mut changes = Vec::new();
        for entry in self.entries().filter(|entry| !entry.change.is_dir()) {
            let lines = (detail != Detail::Names).then(|| lines(entry));
            let (change, lines) = (entry.report(), lines.transpose()?);
            changes.push(FileDiff { change, lines });
        }
        Ok(DiffReport {
            compared: self.compared.clone(),
            changes,
            counts: self.counts,
            is_whole: self.is_whole.get(),
        })
    }
}

/// What a diff is of.
enum DiffSubject {
    Work(WorkId),
    /// No end means now.
    Between(Resolved, Option<Resolved>),
}

impl DiffSubject {
    fn of(workspace: &Workspace, history: &History, options: &DiffOptions) -> Result<Self> {
        let named = history.instants().work_named(&options.from)?;
        if let (Some(id), None) = (options.work.map(|name| name.0).or(named), &options.to) {
            return Ok(Self::Work(id));
        }
        let from = workspace.resolve_for(history, &options.from, &[])?;
        let Some(to) = options.to.as_deref().filter(|to| *to != "now") else {
            return Ok(Self::Between(from, None));
        };
        match workspace.resolve_for(history, to, &[]) {
            Ok(to) => Ok(Self::Between(from, Some(to))),
            Err(err) => match err.cause::<HistoryError>().map(ToString::to_string) {
                Some(cause) if workspace.dir.join(to).exists() => {
                    Err(UseError::PathAsTime { cause }.into())
                }
                _ => Err(err),
            },
        }
    }
}

/// Whether it is a change of white space alone, and those are to be left out.
fn is_ignored(history: &History, change: &PathChange, white_space: WhiteSpace) -> bool {
    let (before, after) = (change.before.as_ref(), change.after.as_ref());
    white_space == WhiteSpace::Ignored
        && change.difference == Difference::Modified
        && change.is_edit()
        && before.map(Node::permissions) == after.map(Node::permissions)
        && matches!(history.hunks_with(before, after, white_space), Ok(Some(hunks)) if hunks.is_empty())
}

pub fn diff(workspace: &Workspace, options: &DiffOptions) -> Result<Diff> {
    let history = workspace.rechecked_snapshot(false)?;
    if (options.to.is_some() || history.instants().work_named(&options.from)?.is_none())
        && let Some((home, _)) = workspace.home_of_instant(&options.from, ".".as_ref())?
    {
        return diff(&home, options);
    }
    let subject = DiffSubject::of(workspace, &history, options)?;
    if let DiffSubject::Work(id) = subject
        && !(options.breadth.all && history.steps().of(id).is_ok())
        && let Some(home) = workspace.home_of(&history, id)?
    {
        return diff_in(&home, home.rechecked_snapshot(false)?, subject, options);
    }
    diff_in(workspace, history, subject, options)
}

fn diff_in(
    workspace: &Workspace,
    history: History,
    subject: DiffSubject,
    options: &DiffOptions,
) -> Result<Diff> {
    let specs = workspace.specs(&history, &options.paths)?;
    let start = match subject {
        DiffSubject::Work(id) => history.steps().bounds_of(id)?.0,
        DiffSubject::Between(from, _) => from.at,
    };
    let scope = workspace.scope(&history, &[start], options.breadth.all)?;
    let view = View::new(workspace, &history, &scope);
    let selection = view.select_following(&specs)?;
    let (mut changes, mut elsewhere, mut cut_short_at) = (Vec::new(), Vec::new(), None);
    let compared = match subject {
        DiffSubject::Work(id) => {
            let (spans, name) = (history.steps().of(id)?, WorkName(id));
            changes.extend(changes::of_steps(&history, &spans, &selection)?);
            if !selection.is_named
                && let Some(rest) = &scope.elsewhere
            {
                elsewhere = changes::of_steps(&history, &spans, rest)?;
            }
            match id {
                WorkId::Step(_) | WorkId::Steps(..) => Compared::Step { step: name },
                WorkId::Prompt(_) | WorkId::Prompts(..) => Compared::Prompt { prompt_id: name },
                WorkId::Session(_) => Compared::Session { session: name },
            }
        }
        DiffSubject::Between(from, to) => {
            let end = to.map_or(History::NOW, |to| to.at);
            changes.extend(changes::between_with_links(
                &history, start, end, &selection,
            )?);
            if !selection.is_named
                && let Some(rest) = scope.reached_elsewhere(&history, start.min(end))?
            {
                elsewhere = changes::between(&history, start, end, &rest)?;
            }
            cut_short_at = from.cut_short_at().or(to.and_then(Resolved::cut_short_at));
            let (from, to) = (Time(start.time), to.map(|to| Time(to.at.time)));
            Compared::Instants { from, to }
        }
    };
    if options.breadth.outside {
        changes.append(&mut elsewhere);
    }
    changes.retain(|change| !is_ignored(&history, change, options.white_space));
    let (names_regenerable, names_git) = view.names_noise(&specs);
    let mut trees = RegenerableTrees::new(&history);
    let mut folds_into = |change: &PathChange| {
        let git = change.paths().find_map(|path| scope.name(path).git_dir());
        let tree = git
            .filter(|_| !options.includes_git && !names_git)
            .or_else(|| {
                let folds = options.folds_regenerable && !names_regenerable;
                let tree = folds.then(|| change.regenerable_tree(&mut trees))?;
                tree.map(|tree| scope.name(&tree))
            });
        tree.filter(|_| !change.is_unknown())
    };
    let (mut counts, mut folded) = (Counts::default(), BTreeMap::<_, Counts>::new());
    for (change, _) in told(&changes) {
        counts.add(change);
        if let Some(tree) = folds_into(change) {
            folded.entry(tree).or_default().add(change);
        }
    }
    let own_counts = match names_git {
        true => counts,
        false => Counts::without_git(&changes),
    };
    let is_hidden =
        |change: &PathChange| options.hides_refreshes && change.refreshes_index(&history);
    changes.retain(|change| folds_into(change).is_none() && !is_hidden(change));
    let mut unmatched = view.unmatched(&specs)?;
    unmatched.retain(|it| !it.is_glob || changes.is_empty());
    Ok(Diff {
        unmatched,
        elsewhere: scope.sum_up(&elsewhere),
        is_whole: (!changes.iter().any(PathChange::is_unknown)).into(),
        white_space: options.white_space,
        compared,
        counts,
        own_counts,
        folded,
        cut_short_at,
        scope,
        history,
        changes,
    })
}
