//! From what a user types to paths and instants of the workspace.

use std::path::{Path, PathBuf};

use super::handle::{Workspace, locate};
use crate::api::report::{Time, UseError};
use crate::error::Result;
use crate::history::History;
use crate::location::absolute;
use crate::policy::Action;
use crate::store::Instant;
use crate::sys::RelPath;

/// A directory that a command keeps to, and what it was called at the instant in question.
#[derive(Debug, Default, Clone)]
pub(in crate::api) struct Repository {
    pub now: RelPath,
    pub then: RelPath,
}

/// A WHEN, resolved.
#[derive(Debug, Clone, Copy)]
pub(in crate::api) struct Resolved {
    pub at: Instant,
    /// It was an age that reaches further back than history, and `at` is the start.
    pub is_cut_short: bool,
}

impl Resolved {
    pub fn cut_short_at(self) -> Option<Time> {
        self.is_cut_short.then_some(Time(self.at.time))
    }
}

impl Workspace {
    /// A path made absolute. A symlink at its end is meant itself.
    pub(in crate::api) fn locate_name(&self, path: &Path) -> Result<PathBuf> {
        let whole = self.dir.join(path);
        whole.parent().zip(whole.file_name()).map_or_else(
            || absolute(&whole),
            |(parent, name)| Ok(absolute(parent)?.join(name)),
        )
    }

    /// A path as the workspace calls it.
    pub(in crate::api) fn path(&self, path: &Path) -> Result<RelPath> {
        let location = self.location();
        // A directory that has since become a symlink is still the one that is meant.
        if let Some(literal) = location.relative(&self.dir.join(path)) {
            return Ok(literal);
        }
        let resolved = location
            .relative(&self.locate_name(path)?)
            .or(location.relative(&locate(&self.dir, path)?));
        let (path, place) = (path.into(), self.place().into());
        Ok(resolved.ok_or(UseError::OutsideWorkspace { path, place })?)
    }

    /// The repository that holds the directory, or else the whole workspace. One that had its
    /// `.git` at any of the `instants` counts, since deleting that is the kind of damage to undo.
    pub(in crate::api) fn repository(
        &self,
        history: &History,
        instants: &[Instant],
    ) -> Result<Repository> {
        let has_git =
            |dir: &RelPath, at| matches!(history.node(&dir.join(".git"), at), Ok(Some(_)));
        for now in self.here().ancestors() {
            let mut renamed_from = None;
            for &at in instants {
                let origin = history.renames().origin(&now, at)?;
                let then = origin.iter().chain([&now]).find(|then| has_git(then, at));
                if let Some(then) = then.cloned() {
                    return Ok(Repository { then, now });
                }
                renamed_from = renamed_from.or(origin);
            }
            if has_git(&now, History::NOW) {
                return Ok(Repository {
                    then: renamed_from.unwrap_or_else(|| now.clone()),
                    now,
                });
            }
        }
        Ok(Repository::default())
    }

    /// What `path` was called at `at`. A name that was in use then, in the same repository, means itself.
    pub(in crate::api) fn name_at(
        &self,
        history: &History,
        path: &RelPath,
        at: Instant,
    ) -> Result<RelPath> {
        let repository = self.repository(history, &[at])?;
        let literal = path
            .rebased(&repository.now, &repository.then)
            .unwrap_or_else(|| path.clone());
        let is_free = |path: &RelPath| matches!(history.node(path, at), Ok(None));
        if !is_free(&literal) {
            return Ok(literal);
        }
        // It may have been renamed itself, or deleted from a directory that was.
        for above in path.ancestors() {
            let origin = history.renames().origin(&above, at)?;
            if let Some(then) = origin.and_then(|origin| path.rebased(&above, &origin)) {
                return Ok(if is_free(&then) { literal } else { then });
            }
        }
        Ok(literal)
    }

    /// Paths under a `keep` rule reach further back than the rest.
    pub(in crate::api) fn resolve_for(
        &self,
        history: &History,
        when: &str,
        paths: &[RelPath],
    ) -> Result<Resolved> {
        let rules = self.settings()?.path_rules()?;
        let is_kept = |path| rules.find(Action::Keep, path, true).is_some();
        let start = if !paths.is_empty() && paths.iter().all(is_kept) {
            history.base.keep_start
        } else {
            history.base.start
        };
        let is_cut_short = history.instants().is_too_old(when, start);
        Ok(Resolved {
            at: if is_cut_short {
                start
            } else {
                history.instants().resolve_from(when, start)?
            },
            is_cut_short,
        })
    }
}
