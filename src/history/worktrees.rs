//! The worktrees that a repository has had, and what steps did in one of them.

use std::path::PathBuf;

use super::{Reach, Repositories};
use crate::error::Result;
use crate::policy::git_files;
use crate::store::{Instant, StepSpan};
use crate::sys::RelPath;

impl Repositories<'_> {
    /// Where the `.git` or `gitdir` file at `file` has pointed, the latest last.
    pub fn pointers(self, file: &RelPath) -> Result<Vec<PathBuf>> {
        let dir = self.place_of(&file.parent()).unwrap_or_default();
        let versions = self.versions(file, self.history.base.start)?;
        let target = |contents: &Vec<u8>| git_files::pointer(&dir, contents);
        Ok(versions.iter().map(target).collect())
    }

    /// The linked worktrees of the git directory `git`, also those that have been removed.
    pub fn worktrees(self, git: &RelPath) -> Result<Vec<PathBuf>> {
        let mut tops = Vec::new();
        for name in self.worktree_names(git, self.history.base.start)? {
            let pointers = self.pointers(&git.join("worktrees").join(name).join("gitdir"))?;
            tops.extend(pointers.iter().filter_map(|it| it.parent().map(Into::into)));
        }
        Ok(tops)
    }

    /// The reflog of HEAD in each checkout that `git` has had, with where that is or was.
    pub fn reflogs(self, git: &RelPath) -> Result<Vec<(PathBuf, String)>> {
        let start = self.history.base.start;
        let mut checkouts = vec![(self.place_of(git), git.clone())];
        for name in self.worktree_names(git, start)? {
            let private = git.join("worktrees").join(name);
            checkouts.push((self.pointers(&private.join("gitdir"))?.pop(), private));
        }
        let mut all = Vec::new();
        for (dot_git, private) in checkouts {
            let reflog = self.versions(&private.join("logs/HEAD"), start)?.concat();
            let top = dot_git.and_then(|it| it.parent().map(PathBuf::from));
            all.extend(top.map(|top| (top, String::from_utf8_lossy(&reflog).into_owned())));
        }
        Ok(all)
    }

    pub fn is_checkout(self, top: &RelPath, at: Instant) -> bool {
        matches!(self.history.node(&top.join(".git"), at), Ok(Some(_)))
    }

    /// When git finished the worktree that a step made at `top`. It removes a lock last.
    fn finished_in(
        self,
        span: &StepSpan,
        top: &RelPath,
        ended: Instant,
    ) -> Result<Option<Instant>> {
        let private = self.pointed_to(&top.join(".git"), ended)?;
        let lock = private.map(|private| self.index.path_id(&private.join("locked")));
        let Some(lock) = lock.transpose()?.flatten() else {
            return Ok(None);
        };
        let entries = self.index.at_path(lock, span.first.previous(), ended.seq)?;
        Ok(entries.last().map(|entry| entry.instant()))
    }

    /// The files that a step reached in the checkout that is now at `top`, and what that was called
    /// then. To make or remove a worktree is no work in it.
    pub fn work_in(self, span: &StepSpan, top: &RelPath) -> Result<(RelPath, Vec<Reach>)> {
        let (history, (began, ended)) = (self.history, self.history.steps().bounds(span)?);
        let top = history.renames().directory_origin(top, span.last)?;
        let mut reach = history.steps().reach(span, std::slice::from_ref(&top))?;
        reach.retain(|reach| !reach.path.in_git_dir());
        let [was, is] = [began, ended].map(|at| top.is_root() || self.is_checkout(&top, at));
        if !is {
            reach.clear();
        } else if !was {
            let finished = self.finished_in(span, &top, ended)?.unwrap_or(ended);
            reach.retain(|reach| reach.after > finished);
            (reach.iter_mut()).for_each(|reach| reach.before = reach.before.max(finished));
        }
        Ok((top, reach))
    }
}
