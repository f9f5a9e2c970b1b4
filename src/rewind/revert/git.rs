//! Decides what a revert does to the git directories that its steps changed.
//!
//! Git's files depend on each other in ways that no merge can see: a later commit may need an object
//! that the step wrote. So a git directory goes back whole, or not at all. There are three exceptions: the
//! record of what remotes have always stays, what the steps staged goes in any case, and so does what
//! `rescue` finds to stand alone.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use super::conflict::Conflict;
use super::remotes::RepositoryChanges;
use super::rescue::Rescue;
use super::staging::{is_index, unstage};
use crate::changes::{self, Difference, PathChange};
use crate::error::Result;
use crate::history::{History, Selection, SharedGit};
use crate::rewind::commits::{Commit, commits_of, is_reflog};
use crate::rewind::goal::Target;
use crate::rewind::merge::{ConflictChoice, OnConflict};
use crate::rewind::rejection::Rejection;
use crate::store::{Instant, StepId, StepKind, StepSpan};
use crate::sys::{RelPath, escape};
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
    pub is_pushed: bool,
    /// Git's files that go back in part.
    pub targets: Vec<Target>,
    pub rescue: Rescue,
}

fn git_dir(change: &PathChange) -> Option<RelPath> {
    let outermost = |path: &RelPath| path.ancestors().filter(|it| it.name() == ".git").last();
    change.paths().find_map(outermost)
}

/// What the steps did to one git directory.
struct Touched<'a> {
    first: StepId,
    before: Instant,
    after: Instant,
    /// Oldest first.
    changes: Vec<&'a PathChange>,
    /// Some step was a restore, which talks to no remote.
    has_restore: bool,
}

impl<'a> Touched<'a> {
    /// The directory's own repository and those of its submodules, unless the steps made or removed them.
    fn repositories(&self, history: &'a History) -> Vec<RepositoryChanges<'a>> {
        let (mut by_git, mut holders) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::new());
        for &change in self.changes.iter().filter(|_| !self.has_restore) {
            let find = || history.repositories().git_holding(&change.path);
            if let Some(git) = holders.entry(change.path.parent()).or_insert_with(find) {
                by_git.entry(git.clone()).or_default().push(change);
            }
        }
        let before = self.before;
        by_git.retain(|git, _| matches!(history.node(&git.join("HEAD"), before), Ok(Some(_))));
        let repository = |(git, changes)| RepositoryChanges {
            history,
            git,
            before,
            changes,
        };
        by_git.into_iter().map(repository).collect()
    }

    /// Whether the steps did no more than `git add` or `git reset PATH` does.
    fn only_stage(&self, repositories: &[RepositoryChanges<'_>]) -> bool {
        let objects = Vec::from_iter(repositories.iter().map(|it| it.git.join("objects")));
        self.changes.iter().all(|change| match change.difference {
            Difference::Added => is_index(&change.path) || change.path.within_any(&objects),
            Difference::Modified => is_index(&change.path),
            _ => false,
        })
    }

    fn unstage(
        &self,
        history: &History,
        choice: OnConflict,
        outcome: &mut GitOutcome,
    ) -> Result<()> {
        let mut by_index = BTreeMap::<_, Vec<_>>::new();
        for &change in self.changes.iter().filter(|it| is_index(&it.path)) {
            if matches!(change.difference, Difference::Added | Difference::Modified) {
                by_index.entry(&change.path).or_default().push(change);
            }
        }
        for (index, changes) in by_index {
            let unstaged = unstage(history, &changes, choice)?;
            outcome.targets.extend(unstaged.targets);
            outcome.rescue.left.extend(unstaged.left.iter().map(|name| {
                let name = escape(OsStr::from_bytes(name));
                (index.clone(), format!("some of the steps' lines stay staged in {name}, since lines that were staged later overlap them; `git add` stages the file as it is now"))
            }));
        }
        Ok(())
    }

    fn commits(&self, history: &History) -> Result<Vec<Commit>> {
        let reflogs = self.changes.iter().filter(|it| is_reflog(&it.path));
        let commits = reflogs.map(|change| commits_of(history, change));
        Ok(commits.collect::<Result<Vec<_>>>()?.concat())
    }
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
    let matters = |change: &PathChange| {
        (shared.is_none() || owners(change).iter().any(|owner| own.contains(owner)))
            && !change.refreshes_index(history)
    };
    // Restores may have put it back as the steps left it. What lies between then counts for nothing.
    let is_after = |span: &StepSpan| span.first > touched.after.seq;
    let is_restored = (later.iter()).any(|it| is_after(it) && it.step.kind != StepKind::Command)
        && !changes::between(history, touched.after, NOW, &Selection::of([git.clone()]))?
            .iter()
            .any(matters);
    let counts = |it: &&StepSpan| it.last > touched.before.seq && !(is_restored && is_after(it));
    for span in later.iter().rev().filter(counts) {
        let limit = if shared.is_some() { usize::MAX } else { 64 };
        let (changes, _) = changes::sample(history, history.steps().reach(span, scope)?, limit)?;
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
    (choice, on_conflict): (GitChoice, OnConflict),
) -> Result<GitOutcome> {
    let mut dirs = BTreeMap::<RelPath, Touched<'_>>::new();
    for Rejection { changes, .. } in rejections.iter_mut() {
        changes.retain(|(change, _)| !change.refreshes_index(history));
    }
    for Rejection { span, changes } in rejections.iter().rev() {
        let (before, after) = history.steps().bounds(span)?;
        for (change, _) in changes {
            let Some(git) = git_dir(change) else { continue };
            let touched = dirs.entry(git).or_insert(Touched {
                first: span.step.id,
                before,
                after,
                changes: Vec::new(),
                has_restore: false,
            });
            touched.after = after;
            touched.has_restore |= span.step.kind != StepKind::Command;
            touched.changes.push(change);
        }
    }
    let (mut outcome, mut staying) = (GitOutcome::default(), Vec::new());
    for (git, mut touched) in dirs {
        let (repositories, mut pushed) = (touched.repositories(history), Vec::new());
        let (mut record, mut repacked) = (Vec::new(), Vec::new());
        for repository in &repositories {
            pushed.extend(repository.pushed()?);
            if repository.has_exchanged()? {
                let target = repository.repacked()?;
                record.extend(repository.record());
                record.extend(target.iter().map(|target| target.path.clone()));
                repacked.extend(target);
                staying.push((repository.git.join("objects"), Some(Difference::Added)));
            }
        }
        // The record is no worktree's own.
        let is_counted = |change: &&PathChange| {
            !change.path.within_any(&record) || change.path.name() == "packed-refs"
        };
        touched.changes.retain(is_counted);
        if choice != GitChoice::Keep && pushed.is_empty() {
            let shared = history.repositories().shared_git(&git, touched.before)?;
            let Some(reason) = changed_since(history, &git, &touched, shared.as_ref(), later)?
            else {
                staying.extend(shared.map(|shared| (shared.objects(), Some(Difference::Added))));
                staying.extend(record.into_iter().map(|path| (path, None)));
                outcome.targets.append(&mut repacked);
                continue;
            };
            if choice == GitChoice::TakeBack && !touched.only_stage(&repositories) {
                let reason =
                    format!("{reason}; --keep-git takes back the rest and leaves it alone");
                let conflict =
                    Conflict::new(git.clone(), touched.first, reason, ConflictChoice::Nothing);
                outcome.conflicts.push(conflict);
            }
        }
        if choice != GitChoice::Keep {
            touched.unstage(history, on_conflict, &mut outcome)?;
            for repository in &repositories {
                (outcome.rescue).add(repository, touched.first, touched.after)?;
            }
        }
        outcome.is_pushed |= !pushed.is_empty();
        for commit in touched.commits(history)?.into_iter().chain(pushed) {
            if outcome.kept_commits.iter().all(|kept| kept.id != commit.id) {
                outcome.kept_commits.push(commit);
            }
        }
        staying.push((git, None));
    }
    let is_rescued = |change: &PathChange| {
        let files = &outcome.rescue.files;
        match change.is_dir() {
            true => change.after.is_none() && files.iter().any(|file| file.within(&change.path)),
            false => change.paths().all(|path| files.contains(path)),
        }
    };
    let stays = |change: &PathChange| {
        !is_rescued(change)
            && staying.iter().any(|(dir, only)| {
                change.paths().any(|path| path.within(dir))
                    && only.as_ref().is_none_or(|only| *only == change.difference)
            })
    };
    rejections
        .iter_mut()
        .for_each(|rejection| rejection.changes.retain(|(change, _)| !stays(change)));
    Ok(outcome)
}
