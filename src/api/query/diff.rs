//! What changed between two instants, or in one step.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Serialize;

use super::steps::ChangeReport;
use crate::api::report::{Completion, PathName, Report, Time, UseError, WorkName};
use crate::api::workspace::{Breadth, ElsewhereReport, Scope, Unmatched, Workspace};
use crate::error::Result;
use crate::history::patch::{Omission, Rendered};
use crate::history::summary::leaves;
use crate::history::{Difference, History, HistoryError, PathChange, RegenerableTrees};
use crate::rewind::undo::refreshes_index;
use crate::store::WorkId;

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
    pub breadth: Breadth,
    /// Of a step, work out about this many changes at most.
    pub limit: Option<usize>,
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
    #[serde(skip)]
    is_whole: bool,
}

impl DiffReport {
    /// With only the files, and their patches, that fit into about `room` bytes.
    pub fn abridged(mut self, mut room: usize) -> Self {
        const BYTES_PER_FILE: usize = 150;
        self.changes.truncate(room / BYTES_PER_FILE / 2);
        room -= self.changes.len() * BYTES_PER_FILE;
        for lines in self
            .changes
            .iter_mut()
            .filter_map(|file| file.lines.as_mut())
        {
            match room.checked_sub(lines.patch.as_ref().map_or(0, String::len)) {
                Some(left) => room = left,
                None => {
                    (lines.patch, lines.remark) = (
                        None,
                        Some("the patch is left out for its size; ask for fewer paths".into()),
                    )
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
    /// How many paths changed in each `.git` and each regenerable tree that is left out.
    pub folded: BTreeMap<PathName, usize>,
    /// An age reached further back than history, which starts at this time.
    pub cut_short_at: Option<Time>,
    /// The paths that were asked for, which neither exist nor have any history.
    pub unmatched: Vec<Unmatched>,
    /// What the steps did beyond the repository, and is left out.
    pub elsewhere: Vec<ElsewhereReport>,
    scope: Scope,
    history: History,
    changes: Vec<PathChange>,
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

/// One file of a diff. With hunk numbers, only those hunks of it.
#[derive(Debug, Clone)]
pub struct DiffPart {
    pub(in crate::api) change: PathChange,
    pub(in crate::api) hunks: Option<BTreeSet<usize>>,
}

impl DiffEntry<'_> {
    pub fn report(&self) -> ChangeReport {
        ChangeReport::new(self.change, &self.diff.scope, None)
    }

    pub fn patch(&self) -> Result<Rendered> {
        let rendered = self
            .diff
            .history
            .render(&self.diff.scope.for_patch(self.change))?;
        self.diff
            .is_whole
            .set(self.diff.is_whole.get() && rendered.omission != Some(Omission::Unknown));
        Ok(rendered)
    }

    /// The file before and after.
    pub fn sides(&self) -> [Option<Side>; 2] {
        [&self.change.before, &self.change.after].map(|node| {
            let node = node.as_ref().filter(|node| node.meta.is_file())?;
            let when = if node.at == History::NOW {
                "now".into()
            } else {
                node.at.time.exact()
            };
            Some(Side {
                path: self.diff.scope.name(&node.path),
                when,
                size: node.meta.size,
            })
        })
    }

    /// This change, or some of its hunks, for a revert to take back.
    pub fn part(&self, hunks: Option<BTreeSet<usize>>) -> DiffPart {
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
    pub fn entries(&self) -> impl Iterator<Item = DiffEntry<'_>> {
        self.changes
            .iter()
            .map(|change| DiffEntry { diff: self, change })
    }

    /// The changes, without those that go without saying.
    pub fn outline(&self) -> Vec<ChangeReport> {
        leaves(&self.changes)
            .into_iter()
            .map(|change| ChangeReport::new(change, &self.scope, None))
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
        let file = |entry: DiffEntry<'_>| {
            Ok(FileDiff {
                change: entry.report(),
                lines: (detail != Detail::Names)
                    .then(|| lines(entry))
                    .transpose()?,
            })
        };
        let changes = self
            .entries()
            .filter(|entry| !entry.change.is_dir())
            .map(file)
            .collect::<Result<_>>()?;
        Ok(DiffReport {
            compared: self.compared.clone(),
            changes,
            is_whole: self.is_whole.get(),
        })
    }
}

pub fn diff(workspace: &Workspace, options: &DiffOptions) -> Result<Diff> {
    let history = workspace.rechecked_snapshot(false)?;
    let specs = workspace.specs(&history, &options.paths)?;
    let mut cut_short_at = None;
    let mut resolve = |when: &str| {
        let resolved = workspace.resolve_for(&history, when, &[])?;
        cut_short_at = cut_short_at.or(resolved.is_cut_short.then_some(Time(resolved.at.time)));
        Ok::<_, crate::error::Error>(resolved.at)
    };
    let (scope, mut changes, mut elsewhere, compared) = match (
        options
            .work
            .map(|name| name.0)
            .or(history.work_named(&options.from)?),
        options.to.as_deref(),
    ) {
        (Some(id), None) => {
            let (scope, spans) = (
                workspace.scope(&history, &[history.bounds_of(id)?.0], options.breadth.all)?,
                history.steps_of(id)?,
            );
            let selection = workspace.select_following(&history, &scope, &specs)?;
            let limit = options.limit.unwrap_or(usize::MAX);
            let changes = history.work_changes(&spans, &selection, limit)?;
            let elsewhere = scope
                .elsewhere
                .iter()
                .filter(|_| !selection.is_named)
                .map(|rest| history.work_changes(&spans, rest, limit))
                .next()
                .transpose()?;
            let compared = match id {
                WorkId::Step(_) => Compared::Step { step: WorkName(id) },
                WorkId::Prompt(_) => Compared::Prompt {
                    prompt_id: WorkName(id),
                },
                WorkId::Session(_) => Compared::Session {
                    session: WorkName(id),
                },
            };
            (scope, changes, elsewhere.unwrap_or_default(), compared)
        }
        (_, to) => {
            let from = resolve(&options.from)?;
            let to = to.filter(|to| *to != "now").map(|to| {
                resolve(to).map_err(|err| match err.cause::<HistoryError>() {
                    Some(cause) if workspace.dir.join(to).exists() => UseError::PathAsTime {
                        cause: cause.to_string(),
                    }
                    .into(),
                    _ => err,
                })
            });
            let to = to.transpose()?;
            let end = to.unwrap_or(History::NOW);
            let scope = workspace.scope(&history, &[from], options.breadth.all)?;
            let selection = workspace.select_following(&history, &scope, &specs)?;
            let rest = if selection.is_named {
                None
            } else {
                scope.reached_elsewhere(&history, from.min(end))?
            };
            let elsewhere = rest
                .map(|rest| history.changes_in(from, end, &rest))
                .transpose()?
                .unwrap_or_default();
            (
                scope,
                history.changes_in(from, end, &selection)?,
                elsewhere,
                Compared::Instants {
                    from: Time(from.time),
                    to: to.map(|to| Time(to.time)),
                },
            )
        }
    };
    changes.retain(|change| !options.hides_refreshes || !refreshes_index(&history, change));
    if options.breadth.outside {
        changes.append(&mut elsewhere);
    }
    let is_whole = !changes
        .iter()
        .any(|change| matches!(change.difference, Difference::Unknown(_)));
    let (names_regenerable, names_git) = Workspace::names_noise(&history, &specs);
    let (mut folded, mut listed, mut trees) =
        (BTreeMap::new(), Vec::new(), RegenerableTrees::new(&history));
    for change in changes {
        let git = change
            .paths()
            .find_map(|path| scope.name(path).git_dir())
            .filter(|_| !options.includes_git && !names_git);
        let folds = options.folds_regenerable && !names_regenerable;
        let tree = git.or_else(|| {
            folds
                .then(|| trees.of(&change))?
                .map(|tree| scope.name(&tree))
        });
        match tree.filter(|_| !matches!(change.difference, Difference::Unknown(_))) {
            Some(tree) => *folded.entry(tree).or_default() += 1,
            None => listed.push(change),
        }
    }
    let mut unmatched = workspace.unmatched(&history, &scope, &specs)?;
    unmatched.retain(|it| !it.is_glob || listed.is_empty());
    Ok(Diff {
        unmatched,
        elsewhere: scope.sum_up(&elsewhere),
        compared,
        folded,
        cut_short_at,
        scope,
        history,
        changes: listed,
        is_whole: is_whole.into(),
    })
}
