//! Decides what a revert does to the git directories that its steps changed.
//!
//! Git's files depend on each other in ways that no merge can see: a later commit may need an object
//! that the step wrote. So a git directory goes back whole, or not at all.

use std::collections::{BTreeMap, BTreeSet};

use super::conflict::Conflict;
use crate::changes::{self, Difference, PathChange};
use crate::error::Result;
use crate::history::{History, Selection, SharedGit};
use crate::rewind::commits::{Commit, commits_of, is_reflog};
use crate::rewind::merge::ConflictChoice;
use crate::rewind::rejection::Rejection;
use crate::store::{Instant, StepId, StepSpan};
use crate::sys::RelPath;
use crate::tree::NOW;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum GitChoice {
    /// It is a conflict if it has changed since.
    TakeBack,
    KeepIfChanged,
    Keep,
}

#[derive(Debug, Default)]
pub struct GitOutcome {
    pub conflicts: Vec<Conflict>,
    pub kept_commits: Vec<Commit>,
}

fn git_dir(change: &PathChange) -> Option<RelPath> {
    let outermost = |path: &RelPath| path.ancestors().filter(|it| it.name() == ".git").last();
    change.paths().find_map(outermost)
}

/// What the steps did to one git directory.
struct Touched<'a> {
    first: StepId,
    before: Instant,
    changes: Vec<&'a PathChange>,
}

/// Why it cannot go back. What other worktrees did to their own files and branches does not count.
fn changed_since(
    history: &History,
    git: &RelPath,
    touched: &Touched<'_>,
    shared: Option<&SharedGit>,
    later: &[StepSpan],
) -> Result<Option<String>> {
    let owners = |change: &PathChange| match shared {
        Some(shared) if !change.is_dir() => shared.owners(&change.path),
        _ => Vec::new(),
    };
    let own = BTreeSet::from_iter(touched.changes.iter().copied().flat_map(owners));
    let scope = std::slice::from_ref(git);
    for span in later.iter().rev().filter(|it| it.last > touched.before.seq) {
        let limit = if shared.is_some() { usize::MAX } else { 64 };
        let (changes, _) = changes::sample(history, history.steps().reach(span, scope)?, limit)?;
        let matters = |change: &PathChange| {
            (shared.is_none() || owners(change).iter().any(|owner| own.contains(owner)))
                && !change.refreshes_index(history)
        };
        if changes.iter().any(matters) {
            return Ok(Some(format!(
                "step {} by {} has changed the repository since",
                span.step.id, span.step.actor
            )));
        }
    }
    let changes = || changes::between(history, touched.before, NOW, &Selection::of([git.clone()]));
    let is_blind =
        history.has_gap_after(touched.before) && changes()?.iter().any(PathChange::is_unknown);
    Ok(is_blind.then(|| "the repository has changed unseen since".into()))
}

/// Takes out of `rejections`, which are newest first, the changes to git's files that stay.
pub fn settle(
    history: &History,
    rejections: &mut [Rejection],
    later: &[StepSpan],
    choice: GitChoice,
) -> Result<GitOutcome> {
    let mut dirs = BTreeMap::<RelPath, Touched<'_>>::new();
    for Rejection { changes, .. } in rejections.iter_mut() {
        changes.retain(|(change, _)| !change.refreshes_index(history));
    }
    for Rejection { span, changes } in rejections.iter().rev() {
        let before = history.steps().bounds(span)?.0;
        for (change, _) in changes {
            let Some(git) = git_dir(change) else { continue };
            let touched = dirs.entry(git).or_insert(Touched {
                first: span.step.id,
                before,
                changes: Vec::new(),
            });
            touched.changes.push(change);
        }
    }
    let (mut outcome, mut staying) = (GitOutcome::default(), Vec::new());
    for (git, touched) in dirs {
        let shared = history.repositories().shared_git(&git, touched.before)?;
        let reason = if choice == GitChoice::Keep {
            None
        } else {
            changed_since(history, &git, &touched, shared.as_ref(), later)?
        };
        if choice != GitChoice::Keep && reason.is_none() {
            staying.extend(shared.map(|shared| (shared.objects(), Some(Difference::Added))));
            continue;
        }
        if let Some(reason) = reason.filter(|_| choice == GitChoice::TakeBack) {
            let reason = format!("{reason}; --keep-git takes back the rest and leaves it alone");
            let conflict =
                Conflict::new(git.clone(), touched.first, reason, ConflictChoice::Nothing);
            outcome.conflicts.push(conflict);
        }
        for change in touched.changes.iter().filter(|it| is_reflog(&it.path)) {
            for commit in commits_of(history, change)? {
                if !outcome.kept_commits.contains(&commit) {
                    outcome.kept_commits.push(commit);
                }
            }
        }
        staying.push((git, None));
    }
    let stays = |change: &PathChange| {
        staying.iter().any(|(dir, only)| {
            change.paths().any(|path| path.within(dir))
                && only.as_ref().is_none_or(|only| *only == change.difference)
        })
    };
    rejections
        .iter_mut()
        .for_each(|rejection| rejection.changes.retain(|(change, _)| !stays(change)));
    Ok(outcome)
}
