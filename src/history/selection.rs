//! The part of the tree that a question is about, and the steps in it.

use std::collections::{BTreeSet, HashSet};

use globset::GlobMatcher;

use super::{FormerNames, Reach, Steps};
use crate::error::Result;
use crate::store::{EntryKind, Event, Seq, StepId, StepSpan};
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
        let mut paths = rest.as_path().ancestors();
        self.glob.as_ref().is_none_or(|glob| {
            paths.any(|path| !path.as_os_str().is_empty() && glob.is_match(path))
        })
    }

    /// The same for many paths, of which neighbours tend to share a directory.
    pub fn matcher_below(&self) -> impl FnMut(&RelPath) -> bool {
        let mut last = (RelPath::root(), self.glob.is_none());
        move |rest| {
            let dir = rest.as_path().parent();
            if dir.is_some_and(|dir| dir.as_os_str() != last.0.as_path().as_os_str()) {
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

    /// The same for paths that were named.
    pub fn named(paths: impl IntoIterator<Item = RelPath>) -> Self {
        Self {
            is_named: true,
            ..Self::of(paths)
        }
    }

    /// The paths at or below which all of it lies, from `seq` on.
    pub fn roots(&self, seq: Seq) -> Vec<RelPath> {
        RelPath::outermost(self.included.iter().flat_map(|it| it.names.since(seq)))
    }

    pub fn excludes(&self, path: &RelPath) -> bool {
        let is_exempt = || path.within_any(&self.exempt);
        (self.skips_git && path.in_git_dir())
            || (self.excluded.iter().any(|pattern| pattern.matches(path)) && !is_exempt())
    }

    pub fn contains(&self, path: &RelPath) -> bool {
        self.included.iter().any(|pattern| pattern.matches(path)) && !self.excludes(path)
    }
}

impl<'a> Steps<'a> {
    /// At least the steps after `since` that changed one of `paths`, wherever it was then.
    pub fn around<'p>(
        self,
        paths: impl IntoIterator<Item = &'p RelPath>,
        since: Seq,
    ) -> Result<Vec<StepSpan>> {
        let tops = BTreeSet::from_iter(paths.into_iter().map(RelPath::top));
        let mut names = Vec::new();
        for top in &tops {
            let stays = self.history.trail(top, since)?.stays;
            names.extend(stays.into_iter().map(|stay| stay.path));
        }
        // Beyond a few directories, asking for each costs more than reading all steps.
        let near = if names.len() > 64 {
            Selection::default()
        } else {
            Selection::named(names)
        };
        self.within(&near, since).collect()
    }
    /// At least the steps after `since` that concern the selection, newest first. Steps elsewhere cost nothing.
    pub fn within(
        self,
        selection: &'a Selection,
        since: Seq,
    ) -> Box<dyn Iterator<Item = Result<StepSpan>> + 'a> {
        let since = since.max(self.history.base.start.seq);
        if selection.roots(since).iter().any(RelPath::is_root) {
            return Box::new(self.since(since));
        }
        let (mut seen, mut ready, mut upto, mut width) = (HashSet::new(), Vec::new(), None, 1024);
        // Looks back through ever longer stretches, so that the first steps come at once.
        let mut next = move || -> Result<Option<StepSpan>> {
            while ready.is_empty() && upto != Some(since) {
                let end = upto.map_or_else(|| self.history.latest().map(|at| at.seq), Ok)?;
                let after = since.max(Seq(end.0.saturating_sub(width)));
                (upto, width) = (Some(after), width.saturating_mul(4));
                let ids = self.steps_between(selection, after, end)?;
                for id in ids.into_iter().filter(|id| seen.insert(*id)) {
                    ready.extend(self.index.step(id)?);
                }
                ready.sort_by_key(|span: &StepSpan| span.last);
            }
            Ok(ready.pop())
        };
        Box::new(std::iter::from_fn(move || next().transpose()))
    }

    fn steps_between(self, selection: &Selection, after: Seq, upto: Seq) -> Result<Vec<StepId>> {
        let mut steps = Vec::new();
        for root in selection.roots(after) {
            steps.extend(self.index.steps_near(&root, after, upto)?);
            if !selection.is_named {
                steps.extend(self.index.steps_made_from(&root, after, upto)?);
            } else if let Ok(Some(file)) = self.history.live_meta(&root) {
                steps.extend(self.altering_linked(&file, [after, upto])?);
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
    pub fn reach_in(self, span: &StepSpan, selection: &Selection) -> Result<Vec<Reach>> {
        self.reach_where(
            span,
            &selection.roots(span.first),
            |change, is_deep| match is_deep {
                _ if selection.skips_regenerable && change.class.is_regenerable() => false,
                true => !selection.excludes(&change.path),
                false => selection.contains(&change.path),
            },
        )
    }
}
