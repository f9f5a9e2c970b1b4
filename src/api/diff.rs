//! What changed between two instants, or in one step.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Serialize;

use super::{
    ChangeReport, Completion, Omission, PathName, Rendered, Report, StepName, Time, UseError,
    Workspace,
};
use crate::error::Result;
use crate::history::summary::leaves;
use crate::history::{Difference, History, HistoryError, PathChange};
use crate::store::StepId;
use crate::sys::RelPath;

#[derive(Debug, Default, Clone)]
pub struct DiffOptions {
    /// A step by itself means what it did. Any other WHEN is compared with `to`, or now.
    pub from: String,
    pub to: Option<String>,
    pub paths: Vec<PathBuf>,
    /// List what is inside `.git` too, although `git apply` refuses a patch that reaches there.
    pub includes_git: bool,
    /// Of a step, work out about this many changes at most.
    pub limit: Option<usize>,
}

/// What is compared.
#[derive(Debug, Clone, Serialize, JsonSchema)]
#[serde(untagged)]
pub enum Compared {
    Step {
        step: StepName,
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
    /// How many paths changed in each `.git` that is left out.
    pub in_git: BTreeMap<PathName, usize>,
    /// An age reached further back than history, which starts at this time.
    pub cut_short_at: Option<Time>,
    /// The paths that were asked for, which neither exist nor have any history.
    pub unknown: Vec<PathName>,
    history: History,
    changes: Vec<PathChange>,
    is_whole: Cell<bool>,
}

/// One change of a `Diff`.
#[derive(Clone, Copy)]
pub struct DiffEntry<'a> {
    diff: &'a Diff,
    change: &'a PathChange,
}

impl DiffEntry<'_> {
    pub fn report(&self) -> ChangeReport {
        ChangeReport::new(self.change, None)
    }

    pub fn patch(&self) -> Result<Rendered> {
        let rendered = self.diff.history.render(self.change)?;
        self.diff
            .is_whole
            .set(self.diff.is_whole.get() && rendered.omission != Some(Omission::Unknown));
        Ok(rendered)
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
            .map(|change| ChangeReport::new(change, None))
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

impl Workspace {
    pub fn diff(&self, options: &DiffOptions) -> Result<Diff> {
        let (paths, history) = (self.paths_or_all(&options.paths)?, self.snapshot()?);
        let names_since = |seq| {
            Ok::<Vec<RelPath>, crate::error::Error>(
                history
                    .former_names(&paths, seq)?
                    .since(seq)
                    .cloned()
                    .collect(),
            )
        };
        let mut cut_short_at = None;
        let mut resolve = |when: &str| {
            let resolved = self.resolve_for(&history, when, &[])?;
            cut_short_at = cut_short_at.or(resolved.is_cut_short.then_some(Time(resolved.at.time)));
            Ok::<_, crate::error::Error>(resolved.at)
        };
        let (changes, compared) = match (StepId::parse(&options.from), options.to.as_deref()) {
            (Some(id), None) => {
                let span = history.step(id)?;
                let (changes, _) = history.step_changes(
                    &span,
                    &names_since(span.first)?,
                    options.limit.unwrap_or(usize::MAX),
                )?;
                (changes, Compared::Step { step: StepName(id) })
            }
            (_, to) => {
                let from = resolve(&options.from)?;
                let to = to.filter(|to| *to != "now").map(|to| {
                    resolve(to).map_err(|err| match err.cause::<HistoryError>() {
                        Some(cause) if self.dir.join(to).exists() => UseError::PathAsTime {
                            cause: cause.to_string(),
                        }
                        .into(),
                        _ => err,
                    })
                });
                let to = to.transpose()?;
                let end = to.unwrap_or(History::NOW);
                let changes = history.changes(from, end, &names_since(from.min(end).seq)?)?;
                (
                    changes,
                    Compared::Instants {
                        from: Time(from.time),
                        to: to.map(|to| Time(to.time)),
                    },
                )
            }
        };
        let is_whole = !changes
            .iter()
            .any(|change| matches!(change.difference, Difference::Unknown(_)));
        let includes_git = options.includes_git || paths.iter().any(RelPath::in_git_dir);
        let (mut in_git, mut listed) = (BTreeMap::new(), Vec::new());
        for change in changes {
            let git = change
                .paths()
                .find_map(|path| PathName::from(path).git_dir());
            match git
                .filter(|_| !includes_git && !matches!(change.difference, Difference::Unknown(_)))
            {
                Some(git) => *in_git.entry(git).or_default() += 1,
                None => listed.push(change),
            }
        }
        let is_unknown = |path: &&RelPath| {
            !path.is_root()
                && matches!(
                    (history.live_meta(path), history.has_records_of(path)),
                    (Ok(None), Ok(false))
                )
        };
        Ok(Diff {
            unknown: paths.iter().filter(is_unknown).map(Into::into).collect(),
            compared,
            in_git,
            cut_short_at,
            history,
            changes: listed,
            is_whole: is_whole.into(),
        })
    }
}
