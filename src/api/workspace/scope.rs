//! The part of the workspace that a command keeps to, and how its paths are written.
//!
//! With `scope = "repository"` that is the repository which holds the current directory. Paths in it
//! are written from its root, and all others in full.

use std::collections::BTreeMap;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Serialize;

use super::handle::Workspace;
use crate::api::report::PathName;
use crate::changes::summary::Filter;
use crate::changes::{Counts, PathChange, told};
use crate::error::Result;
use crate::history::{Checkout, History, Pattern, Selection};
use crate::policy::{Action, Rules, ScopeSetting};
use crate::store::{Instant, Seq, StepKind, StepSpan};
use crate::sys::RelPath;

/// How far a command looks beyond the repository.
#[derive(Debug, Default, Clone, Copy, clap::Args)]
pub struct Breadth {
    /// With `scope = "repository"`: cover the whole workspace
    #[arg(long)]
    pub all: bool,
    /// With `scope = "repository"`: add what the repository's agents did elsewhere in the workspace
    #[arg(long)]
    pub outside: bool,
}

/// What some steps did in one place beyond the repository. The numbers are of files.
#[derive(Debug, Default, Clone, Serialize, JsonSchema)]
pub struct ElsewhereReport {
    pub path: PathName,
    #[serde(flatten)]
    pub files: Counts,
}

#[derive(Debug, Default, Clone)]
pub(in crate::api) struct Scope {
    pub checkout: Checkout,
    /// All of it, under every name that it has had.
    pub selection: Selection,
    /// The rest of the workspace, if there is any.
    pub elsewhere: Option<Selection>,
    /// What is listed and taken back only if it is named.
    pub unlisted: Vec<RelPath>,
    /// The names that its top has had, the present one first.
    tops: Vec<RelPath>,
    place: PathBuf,
    is_outside: bool,
}

/// A workspace as one command sees it: a snapshot of its history, and the scope in that.
#[derive(Clone, Copy)]
pub(in crate::api) struct View<'a> {
    pub workspace: &'a Workspace,
    pub history: &'a History,
    pub scope: &'a Scope,
}

impl<'a> View<'a> {
    pub fn new(workspace: &'a Workspace, history: &'a History, scope: &'a Scope) -> Self {
        Self {
            workspace,
            history,
            scope,
        }
    }
}

impl Scope {
    /// For the workspace at `place`, when a command is run in another. Every path is written in full.
    pub fn outside(place: &std::path::Path) -> Self {
        Self {
            place: place.to_owned(),
            is_outside: true,
            ..Self::default()
        }
    }

    /// Just the directory `top`, whatever the settings say.
    pub fn of_directory(
        workspace: &Workspace,
        history: &History,
        top: &RelPath,
        since: Instant,
    ) -> Result<Self> {
        let names = history
            .renames()
            .former_names(std::slice::from_ref(top), since.seq)?;
        Ok(Self {
            tops: names.all().cloned().collect(),
            selection: Selection {
                included: vec![Pattern { names, glob: None }],
                top: top.clone(),
                ..Selection::default()
            },
            place: workspace.place().to_owned(),
            ..Self::default()
        })
    }

    pub fn top(&self) -> &RelPath {
        &self.selection.top
    }

    pub fn tops(&self) -> &[RelPath] {
        &self.tops
    }

    fn inside(&self, path: &RelPath) -> Option<RelPath> {
        let holding = self.tops.iter().filter(|top| path.within(top));
        match holding.max_by_key(|top| top.as_bytes().len()) {
            Some(top) => path.rebased(top, &RelPath::root()),
            None => (self.tops.is_empty() && !self.is_outside).then(|| path.clone()),
        }
    }

    /// Whether an agent that was started in `dir` works here.
    pub fn has_directory(&self, dir: &std::path::Path) -> bool {
        RelPath::below(&self.place, dir)
            .is_none_or(|inside| self.top().within(&inside) || self.selection.contains(&inside))
    }

    pub fn name(&self, path: &RelPath) -> PathName {
        self.inside(path).map_or_else(
            || PathName(self.place.join(path.as_path())),
            |inside| (&inside).into(),
        )
    }

    pub fn names<'a>(&self, paths: impl IntoIterator<Item = &'a RelPath>) -> Vec<PathName> {
        paths.into_iter().map(|path| self.name(path)).collect()
    }

    /// A change as a patch is to name it. What lies elsewhere is written from `/`.
    pub fn for_patch(&self, change: &PathChange) -> PathChange {
        change.renamed(|path| {
            self.inside(path)
                .or_else(|| RelPath::from_root(&self.place.join(path.as_path())))
                .unwrap_or_default()
        })
    }

    pub fn filter(&self) -> Filter {
        Filter {
            paths: self.selection.clone(),
            elsewhere: self.elsewhere.clone(),
            ..Filter::default()
        }
    }

    /// Sums changes up by the entry of the workspace's root that they lie in, the worst first.
    pub fn sum_up(&self, changes: &[PathChange]) -> Vec<ElsewhereReport> {
        let mut places = BTreeMap::<RelPath, (RelPath, Counts)>::new();
        for (change, _) in told(changes) {
            let key = change.path.ancestors().last().unwrap_or_default();
            let (common, files) = places
                .entry(key)
                .or_insert_with(|| (change.path.clone(), Counts::default()));
            *common = common.common_ancestor(&change.path);
            if !change.is_dir() {
                files.add(change);
            }
        }
        let named = |(common, files): (RelPath, _)| ElsewhereReport {
            path: PathName(self.place.join(common.as_path())),
            files,
        };
        let mut sums: Vec<ElsewhereReport> = places.into_values().map(named).collect();
        sums.sort_by_key(|sum| std::cmp::Reverse((sum.files.deleted, sum.files.modified)));
        sums
    }

    /// Its steps after `since` that may have reached elsewhere: those of agents, and restores.
    pub fn far_reaching_steps(&self, history: &History, since: Seq) -> Result<Vec<StepSpan>> {
        let mut spans = history
            .steps()
            .within(&self.selection, since)
            .collect::<Result<Vec<_>>>()?;
        spans.retain(|span| span.step.session.is_some() || span.step.kind != StepKind::Command);
        Ok(spans)
    }

    /// The outermost paths elsewhere that its steps have changed since an instant.
    pub fn reached_elsewhere(
        &self,
        history: &History,
        since: Instant,
    ) -> Result<Option<Selection>> {
        if self.elsewhere.is_none() {
            return Ok(None);
        }
        self.reached_by(history, &self.far_reaching_steps(history, since.seq)?)
    }

    pub fn reached_by(&self, history: &History, spans: &[StepSpan]) -> Result<Option<Selection>> {
        let Some(elsewhere) = &self.elsewhere else {
            return Ok(None);
        };
        let mut paths = Vec::new();
        for span in spans {
            let reach = history.steps().reach_in(span, elsewhere)?;
            paths.extend(reach.into_iter().map(|reach| reach.path));
        }
        Ok(Some(Selection {
            included: vec![Pattern::literal(paths)],
            ..elsewhere.clone()
        }))
    }
}

impl Workspace {
    pub(in crate::api) fn keeps_to_repository(&self) -> Result<bool> {
        Ok(self.settings()?.scope == Some(ScopeSetting::Repository))
    }

    /// The repository that holds the directory, or did. In no repository, it is the directory itself.
    pub(super) fn scope_top(&self, history: &History, instants: &[Instant]) -> Result<RelPath> {
        let repository = self.repository(history, instants)?.now;
        if !repository.is_root() {
            return Ok(repository);
        }
        // A repository of dotfiles does not make the whole home one project.
        let root = (!self.location().layout.is_home()).then(RelPath::root);
        for dir in self.here().ancestors().chain(root) {
            let git = dir.join(".git");
            if matches!(history.live_meta(&git), Ok(Some(_)))
                || history.renames().has_records_of(&git)?
            {
                return Ok(dir);
            }
        }
        Ok(self.here())
    }

    /// What `spare` rules cover. A wildcard stands for the names that have history.
    fn spared_paths(&self, history: &History) -> Result<Vec<RelPath>> {
        let (settings, mut paths) = (self.settings()?, Vec::new());
        let patterns = || settings.patterns(Action::Spare);
        for pattern in patterns().filter_map(|pattern| pattern.strip_prefix('/')) {
            let mut found = vec![RelPath::root()];
            for name in pattern.split_terminator('/') {
                for dir in std::mem::take(&mut found) {
                    let Some((start, _)) = name.split_once('*') else {
                        found.push(dir.join(name));
                        continue;
                    };
                    if let Some(id) = history.index.path_id(&dir)? {
                        let names = history.index.children_starting(id, start.as_bytes())?;
                        found.extend(names.iter().map(|name| dir.join(name)));
                    }
                }
            }
            paths.append(&mut found);
        }
        let rules =
            Rules::new(patterns().map(|pattern| (Action::Spare, pattern))).unwrap_or_default();
        paths.retain(|path| rules.find(Action::Spare, path, true).is_some());
        Ok(RelPath::outermost(&paths))
    }

    /// Where programs find the top of the usual scope.
    pub(in crate::api) fn scope_directory(&self) -> Result<PathBuf> {
        let top = self.scope(&self.snapshot()?, &[], false)?.selection.top;
        Ok(self.place_of(&top))
    }

    /// `instants` are those that the command is about, if any.
    pub(in crate::api) fn scope(
        &self,
        history: &History,
        instants: &[Instant],
        all: bool,
    ) -> Result<Scope> {
        if all && self.always_spares && self.keeps_to_repository()? {
            let mut scope = Scope {
                unlisted: self.spared_paths(history)?,
                ..Scope::default()
            };
            scope.selection.excluded = vec![Pattern::literal(scope.unlisted.clone())];
            return Ok(scope);
        }
        if all || !self.keeps_to_repository()? {
            return Ok(Scope::default());
        }
        let top = self.scope_top(history, instants)?;
        let since = instants.iter().copied().min().unwrap_or(history.base.start);
        let checkout = history.repositories().checkout(&top, since)?;
        let mut unlisted = self.spared_paths(history)?;
        unlisted.retain(|path| !top.within(path));
        let names = history
            .renames()
            .former_names(std::slice::from_ref(&top), Seq(0))?;
        let tops = names.all().cloned().collect();
        let own = [
            Pattern { names, glob: None },
            Pattern::literal(checkout.own.clone()),
        ];
        let hidden = [checkout.foreign.clone(), unlisted.clone()].concat();
        let common = Selection {
            shared_objects: checkout.git.as_ref().map(|git| git.objects()),
            ..Selection::default()
        };
        let elsewhere = Selection {
            excluded: [&own[..], &[Pattern::literal(unlisted.clone())]].concat(),
            exempt: checkout.foreign.clone(),
            skips_regenerable: true,
            ..common.clone()
        };
        Ok(Scope {
            elsewhere: (!top.is_root()).then_some(elsewhere),
            selection: Selection {
                included: own.into(),
                excluded: vec![Pattern::literal(hidden)],
                top,
                ..common
            },
            tops,
            place: self.place().to_owned(),
            is_outside: false,
            checkout,
            unlisted,
        })
    }
}
