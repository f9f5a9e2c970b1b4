//! Which paths git ignored at an instant, by the ignore files and the index of that instant.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use ignore::gitignore::{Gitignore, GitignoreBuilder};
use parking_lot::Mutex;

use super::History;
use crate::policy::git_index::{self, Staging};
use crate::store::Instant;
use crate::sys::RelPath;
use crate::tree::{Node, Tree};

const LONGEST_FILE: u64 = 1 << 20;

struct Level {
    dir: Option<Node>,
    patterns: Gitignore,
    repository: Option<GitRepository>,
    is_matched: bool,
}

struct GitRepository {
    /// Its `.git`.
    git: Node,
    /// Where the index is now, if `.git` only points to it.
    index_elsewhere: Option<PathBuf>,
    tracked: OnceLock<Vec<Staging>>,
}

pub struct Ignores<'a> {
    history: &'a History,
    at: Instant,
    global: Gitignore,
    levels: Mutex<HashMap<RelPath, Arc<Level>>>,
}

impl<'a> Ignores<'a> {
    pub fn new(history: &'a History, at: Instant) -> Self {
        Self {
            history,
            at,
            global: GitignoreBuilder::new(".").build_global().0,
            levels: Mutex::default(),
        }
    }

    /// What git tracks is not ignored, whatever the patterns say, and neither is a directory that
    /// holds any of that. What history cannot read counts as not ignored.
    pub fn covers(&self, path: &RelPath, is_dir: bool) -> bool {
        self.is_matched(path, is_dir) && !self.is_tracked(path)
    }

    pub fn is_tracked(&self, path: &RelPath) -> bool {
        let mut dirs = path.above().chain([RelPath::root()]);
        dirs.find_map(|top| {
            let inside = path.rebased(&top, &RelPath::root())?;
            Some(self.tracks(self.level(&top).repository.as_ref()?, &inside))
        }) == Some(true)
    }

    fn tracks(&self, repository: &GitRepository, inside: &RelPath) -> bool {
        let read = || match &repository.index_elsewhere {
            Some(file) => git_index::read(file),
            None => super::checkout::staged(
                &self.history.at(self.at),
                &self.child(Some(&repository.git), "index")?,
            ),
        };
        let tracked = repository
            .tracked
            .get_or_init(|| read().unwrap_or_default());
        let first_from = |name: &[u8]| {
            let at = tracked.partition_point(|entry| *entry.name < *name);
            tracked.get(at).map(|entry| &*entry.name)
        };
        let below = [inside.as_bytes(), b"/"].concat();
        first_from(inside.as_bytes()) == Some(inside.as_bytes())
            || first_from(&below).is_some_and(|name| name.starts_with(&below))
    }

    fn is_matched(&self, path: &RelPath, is_dir: bool) -> bool {
        if path.is_root() {
            return false;
        }
        let mut dir = path.parent();
        if self.level(&dir).is_matched {
            return true;
        }
        loop {
            let level = self.level(&dir);
            let inside = path.rebased(&dir, &RelPath::root()).unwrap_or_default();
            let verdict = level.patterns.matched(inside.as_path(), is_dir);
            if !verdict.is_none() {
                return verdict.is_ignore();
            }
            if level.repository.is_some() || dir.is_root() {
                return self.global.matched(inside.as_path(), is_dir).is_ignore();
            }
            dir = dir.parent();
        }
    }

    fn child(&self, dir: Option<&Node>, name: impl AsRef<std::ffi::OsStr>) -> Option<Node> {
        let dir = dir.filter(|dir| dir.is_dir())?;
        self.history.child(dir, name.as_ref()).ok()?
    }

    fn level(&self, path: &RelPath) -> Arc<Level> {
        if let Some(level) = self.levels.lock().get(path) {
            return level.clone();
        }
        let dir = if path.is_root() {
            self.history.root(self.at).ok()
        } else if self.level(&path.parent()).is_matched
            && self.level(&path.parent().parent()).is_matched
        {
            // Deep in an ignored tree there is nothing to learn.
            None
        } else {
            self.child(self.level(&path.parent()).dir.as_ref(), path.name())
        };
        let git = self.child(dir.as_ref(), ".git");
        // A repository in an ignored directory, as a worktree often is, has rules of its own.
        let is_matched = git.is_none() && self.is_matched(path, true);
        let elsewhere = git.as_ref().filter(|git| git.is_file()).and_then(|_| {
            let now = self.history.trail(path, self.at.seq).ok()?.home()?.clone();
            self.history
                .repositories()
                .git_paths(&now, ["info/exclude", "index"])
        });
        let recorded = [
            self.child(self.child(git.as_ref(), "info").as_ref(), "exclude"),
            self.child(dir.as_ref(), ".gitignore"),
        ];
        let recorded = recorded.iter().flatten().filter(|file| file.is_file());
        let exclude = elsewhere
            .iter()
            .filter_map(|[it, _]| std::fs::read(it).ok());
        let read = |file: &Node| self.history.at(file.at).bytes(file, LONGEST_FILE).ok()?;
        let mut builder = GitignoreBuilder::new(".");
        for bytes in exclude.chain(recorded.filter_map(read)) {
            let text = String::from_utf8_lossy(&bytes);
            for line in text.trim_start_matches('\u{feff}').lines() {
                _ = builder.add_line(None, line);
            }
        }
        let level = Arc::new(Level {
            dir,
            patterns: builder.build().unwrap_or_else(|_| Gitignore::empty()),
            repository: git.map(|git| GitRepository {
                git,
                index_elsewhere: elsewhere.map(|[_, index]| index),
                tracked: OnceLock::new(),
            }),
            is_matched,
        });
        self.levels.lock().insert(path.clone(), level.clone());
        level
    }
}
