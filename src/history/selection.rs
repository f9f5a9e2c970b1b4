//! The part of the tree that a question is about, and the steps and changes in it.

use std::collections::{BTreeSet, HashSet};

use globset::GlobMatcher;

use super::changes::Walk;
use super::{FormerNames, History, PathChange, Reach};
use crate::error::Result;
use crate::store::{EntryKind, Event, Instant, Seq, StepSpan};
use crate::sys::RelPath;

/// A path with all below it, or with a glob, what that matches below the path.
#[derive(Debug, Clone)]
pub struct Pattern {
    pub names: FormerNames,
    pub glob: Option<GlobMatcher>,
}

impl Pattern {
    /// Just these paths, whatever they were called before.
    pub fn literal(paths: impl IntoIterator<Item = RelPath>) -> Self {
        Self {
            names: FormerNames::only(paths),
            glob: None,
        }
    }

    /// Whether it matches `rest`, which is a path below one of its names.
    pub fn matches_below(&self, rest: &RelPath) -> bool {
        self.glob.as_ref().is_none_or(|glob| {
            let mut paths = rest
                .as_path()
                .ancestors()
                .filter(|path| !path.as_os_str().is_empty());
            paths.any(|path| glob.is_match(path))
        })
    }

    /// The same for many paths, of which neighbours tend to share a directory.
    pub fn matcher_below(&self) -> impl FnMut(&RelPath) -> bool {
        let mut last = (RelPath::root(), self.glob.is_none());
        move |rest| {
            if rest
                .as_path()
                .parent()
                .is_some_and(|dir| dir.as_os_str() != last.0.as_path().as_os_str())
            {
                last = (rest.parent(), self.matches_below(&rest.parent()));
            }
            self.glob
                .as_ref()
                .is_none_or(|glob| !rest.is_root() && (last.1 || glob.is_match(rest.as_path())))
        }
    }

    pub fn matches(&self, path: &RelPath) -> bool {
        if self.glob.is_none() {
            return self.names.cover(path);
        }
        self.names.all().any(|name| {
            path.rebased(name, &RelPath::root())
                .is_some_and(|rest| self.matches_below(&rest))
        })
    }
}

#[derive(Debug, Clone)]
pub struct Selection {
    pub included: Vec<Pattern>,
    pub excluded: Vec<Pattern>,
    /// A directory that is looked at from inside, so that moving it is no change.
    pub top: RelPath,
    /// The user named paths. If not, it takes in the steps that were made from it, too.
    pub is_named: bool,
    pub skips_regenerable: bool,
    pub skips_git: bool,
    /// These are not excluded after all.
    pub exempt: Vec<RelPath>,
    /// Git's objects, where worktrees share them. A new one is nobody's change.
    pub shared_objects: Option<RelPath>,
}

impl Default for Selection {
    fn default() -> Self {
        Self::of([RelPath::root()])
    }
}

impl Selection {
    pub fn of(paths: impl IntoIterator<Item = RelPath>) -> Self {
        Self {
            included: vec![Pattern::literal(paths)],
            excluded: Vec::new(),
            top: RelPath::root(),
            is_named: false,
            skips_regenerable: false,
            skips_git: false,
            exempt: Vec::new(),
            shared_objects: None,
        }
    }

    /// The paths at or below which all of it lies, from `seq` on.
    pub fn roots(&self, seq: Seq) -> Vec<RelPath> {
        RelPath::outermost(
            self.included
                .iter()
                .flat_map(|pattern| pattern.names.since(seq)),
        )
    }

    pub fn excludes(&self, path: &RelPath) -> bool {
        let is_exempt = || self.exempt.iter().any(|exempt| path.within(exempt));
        (self.skips_git && path.in_git_dir())
            || (self.excluded.iter().any(|pattern| pattern.matches(path)) && !is_exempt())
    }

    pub fn contains(&self, path: &RelPath) -> bool {
        self.included.iter().any(|pattern| pattern.matches(path)) && !self.excludes(path)
    }

    /// Whether either end of the change is in it.
    pub fn has(&self, change: &PathChange) -> bool {
        let is_new_object = change.before.is_none()
            && self
                .shared_objects
                .as_ref()
                .is_some_and(|objects| change.path.within(objects));
        !is_new_object && change.paths().any(|path| self.contains(path))
    }
}

impl History {
    /// At least the steps after `since` that changed one of `paths`, wherever it was then.
    pub fn steps_around<'a>(
        &self,
        paths: impl IntoIterator<Item = &'a RelPath>,
        since: Seq,
    ) -> Result<Vec<StepSpan>> {
        let tops: BTreeSet<RelPath> = paths
            .into_iter()
            .map(|path| path.ancestors().last().unwrap_or_default())
            .collect();
        let mut names = Vec::new();
        for top in &tops {
            names.extend(
                self.trail(top, since)?
                    .stays
                    .into_iter()
                    .map(|stay| stay.path),
            );
        }
        // Beyond a few directories, asking for each costs more than reading all steps.
        let near = if names.len() > 64 {
            Selection::default()
        } else {
            Selection {
                is_named: true,
                ..Selection::of(names)
            }
        };
        self.steps_in(&near, since).collect()
    }
    /// At least the steps after `since` that concern the selection, newest first. Steps elsewhere cost nothing.
    pub fn steps_in<'a>(
        &'a self,
        selection: &'a Selection,
        since: Seq,
    ) -> Box<dyn Iterator<Item = Result<StepSpan>> + 'a> {
        let since = since.max(self.base.start.seq);
        if selection.roots(since).iter().any(RelPath::is_root) {
            return Box::new(self.steps(since));
        }
        let (mut seen, mut ready, mut upto, mut width) = (HashSet::new(), Vec::new(), None, 1024);
        // Looks back through ever longer stretches, so that the first steps come at once.
        let mut next = move || -> Result<Option<StepSpan>> {
            while ready.is_empty() && upto != Some(since) {
                let end = upto.map_or_else(|| self.latest().map(|at| at.seq), Ok)?;
                let after = since.max(Seq(end.0.saturating_sub(width)));
                (upto, width) = (Some(after), width.saturating_mul(4));
                for id in self
                    .steps_between(selection, after, end)?
                    .into_iter()
                    .filter(|id| seen.insert(*id))
                {
                    ready.extend(self.index.step(id)?);
                }
                ready.sort_by_key(|span: &StepSpan| span.last);
            }
            Ok(ready.pop())
        };
        Box::new(std::iter::from_fn(move || next().transpose()))
    }

    fn steps_between(
        &self,
        selection: &Selection,
        after: Seq,
        upto: Seq,
    ) -> Result<Vec<crate::store::StepId>> {
        let mut steps = Vec::new();
        for root in selection.roots(after) {
            steps.extend(self.index.steps_near(&root, after, upto)?);
            if !selection.is_named {
                steps.extend(self.index.steps_made_from(&root, after, upto)?);
            }
        }
        for entry in self.index.of_kind(EntryKind::Refusal, after)? {
            if let Event::Refused { by, path, .. } = &entry.event
                && entry.seq <= upto
                && selection.contains(path)
            {
                steps.push(by.step);
            }
        }
        Ok(steps)
    }

    /// The outermost paths that the step changed in the selection.
    pub fn reach_in(&self, span: &StepSpan, selection: &Selection) -> Result<Vec<Reach>> {
        self.reach_where(span, &selection.roots(span.first), |change, is_deep| {
            let is_skipped = selection.skips_regenerable && change.class.is_regenerable();
            !is_skipped
                && if is_deep {
                    !selection.excludes(&change.path)
                } else {
                    selection.contains(&change.path)
                }
        })
    }

    /// What the selection's top was called at two instants, if it moved between them.
    fn move_of_top(
        &self,
        selection: &Selection,
        instants: [Instant; 2],
    ) -> Result<Option<[RelPath; 2]>> {
        let [old, new] = instants.map(|at| self.directory_origin(&selection.top, at.seq));
        Ok(Some([old?, new?]).filter(|[old, new]| old != new))
    }

    /// The net changes of a step in the selection, or about the first `limit`, and whether there may be more.
    pub fn step_changes_in(
        &self,
        span: &StepSpan,
        selection: &Selection,
        limit: usize,
    ) -> Result<(Vec<PathChange>, bool)> {
        let reach = self.reach_in(span, selection)?;
        if !selection.top.is_root() && reach.iter().any(|reach| reach.deep) {
            let (before, after) = self.bounds(span)?;
            if self.move_of_top(selection, [before, after])?.is_some() {
                return Ok((self.changes_in(before, after, selection)?, false));
            }
        }
        Walk::new(self, limit).within(selection).over(reach)
    }

    /// What differs in the selection.
    pub fn changes_in(
        &self,
        before: Instant,
        after: Instant,
        selection: &Selection,
    ) -> Result<Vec<PathChange>> {
        let (moved, mut under_either_name) = (
            self.move_of_top(selection, [before, after])?,
            selection.clone(),
        );
        for (top, pattern) in moved
            .iter()
            .flatten()
            .flat_map(|top| selection.included.iter().map(move |pattern| (top, pattern)))
        {
            let names = pattern
                .names
                .all()
                .filter_map(|name| name.rebased(&selection.top, top));
            under_either_name.included.push(Pattern {
                glob: pattern.glob.clone(),
                ..Pattern::literal(names)
            });
        }
        let mut walk = Walk::new(self, usize::MAX).within(&under_either_name);
        if let Some([old, new]) = moved {
            for root in selection.roots(Seq::END) {
                let [old, new] = [&old, &new].map(|top| {
                    root.rebased(&selection.top, top)
                        .unwrap_or_else(|| root.clone())
                });
                walk.compare_across((&old, before), (&new, after))?;
            }
        } else {
            for root in selection.roots(before.min(after).seq) {
                walk.compare(&root, before, after, true)?;
            }
        }
        walk.finish()
    }
}
