//! Which paths git ignored at an instant, by the ignore files of that instant.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use ignore::gitignore::{Gitignore, GitignoreBuilder};

use super::{History, Node};
use crate::store::Instant;
use crate::sys::RelPath;

const LONGEST_FILE: u64 = 1 << 20;

struct Level {
    dir: Option<Node>,
    patterns: Gitignore,
    is_repository: bool,
    is_ignored: bool,
}

pub struct Ignores<'a> {
    history: &'a History,
    at: Instant,
    global: Gitignore,
    levels: RefCell<HashMap<RelPath, Rc<Level>>>,
}

impl<'a> Ignores<'a> {
    pub fn new(history: &'a History, at: Instant) -> Self {
        Self { history, at, global: GitignoreBuilder::new(".").build_global().0, levels: RefCell::default() }
    }

    /// What history cannot read counts as not ignored.
    pub fn covers(&self, path: &RelPath, is_dir: bool) -> bool {
        if path.is_root() {
            return false;
        }
        let mut dir = path.parent();
        if self.level(&dir).is_ignored {
            return true;
        }
        loop {
            let level = self.level(&dir);
            let inside = path.rebased(&dir, &RelPath::root()).unwrap_or_default();
            let verdict = level.patterns.matched(inside.as_path(), is_dir);
            if !verdict.is_none() {
                return verdict.is_ignore();
            }
            if level.is_repository || dir.is_root() {
                return self.global.matched(inside.as_path(), is_dir).is_ignore();
            }
            dir = dir.parent();
        }
    }

    fn level(&self, path: &RelPath) -> Rc<Level> {
        if let Some(level) = self.levels.borrow().get(path) {
            return level.clone();
        }
        let child = |dir: &Option<Node>, name: &str| {
            self.history.child(dir.as_ref().filter(|dir| dir.meta.is_dir())?, name.as_ref()).ok()?
        };
        let is_ignored = self.covers(path, true);
        let dir = match path.is_root() {
            true => self.history.root(self.at).ok(),
            false if is_ignored => None,
            false => self
                .level(&path.parent())
                .dir
                .as_ref()
                .filter(|dir| dir.meta.is_dir())
                .and_then(|dir| self.history.child(dir, path.name()).ok()?),
        };
        let git = child(&dir, ".git");
        let mut builder = GitignoreBuilder::new(".");
        for file in [child(&child(&git, "info"), "exclude"), child(&dir, ".gitignore")]
            .iter()
            .flatten()
            .filter(|file| file.meta.is_file())
        {
            let bytes = self.history.bytes(file, LONGEST_FILE).ok().flatten().unwrap_or_default();
            String::from_utf8_lossy(&bytes)
                .trim_start_matches('\u{feff}')
                .lines()
                .for_each(|line| _ = builder.add_line(None, line));
        }
        let level = Rc::new(Level {
            dir,
            patterns: builder.build().unwrap_or_else(|_| Gitignore::empty()),
            is_repository: git.is_some(),
            is_ignored,
        });
        self.levels.borrow_mut().insert(path.clone(), level.clone());
        level
    }
}
