//! Whether an agent may change a path.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use super::{Action, Rules, git_index};
use crate::store::{Guard, Staged};
use crate::sys::{self, RelPath};

/// An actor that is not the user, with the guards that it runs under.
#[derive(Debug, Default, Clone)]
pub struct Agent {
    pub name: String,
    read_only: Vec<RelPath>,
    files: BTreeSet<RelPath>,
    staged: Vec<Staged>,
}

/// Why a change is refused.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Objection {
    pub rule: String,
    pub errno: i32,
}

impl Objection {
    pub fn new(rule: impl Into<String>) -> Self {
        Self {
            rule: rule.into(),
            errno: sys::EPERM,
        }
    }
}

/// The SQLite database to which `path` belongs, if its name has one of these endings.
fn database_of(path: &RelPath, endings: &[&str]) -> Option<RelPath> {
    let name = path.name().as_bytes();
    let stem = endings
        .iter()
        .find_map(|ending| name.strip_suffix(ending.as_bytes()));
    Some(
        path.parent()
            .join(OsStr::from_bytes(stem.filter(|stem| !stem.is_empty())?)),
    )
}

/// The database whose latest commits may be only in `path`. Whatever guards it, guards that too.
pub fn database_logged_in(path: &RelPath) -> Option<RelPath> {
    database_of(path, &["-wal", "-journal"])
}

/// The database whose users meet in `path`. Its readers write to that, but none may take it away.
pub fn database_shared_in(path: &RelPath) -> Option<RelPath> {
    database_of(path, &["-shm"])
}

impl Agent {
    pub fn new(name: &str, guard: Option<&Guard>) -> Self {
        let mut agent = Self {
            name: name.to_owned(),
            ..Self::default()
        };
        match guard.cloned() {
            Some(Guard::Tree(dirs)) => agent.read_only = dirs,
            Some(Guard::Files { paths, staged }) => {
                (agent.files, agent.staged) = (paths.into_iter().collect(), staged)
            }
            None => {}
        }
        agent
    }

    pub fn is_guarded(&self) -> bool {
        !(self.read_only.is_empty() && self.files.is_empty() && self.staged.is_empty())
    }

    /// Whether the guard of its run covers `path`. `carries_children` is as for `objection`.
    pub fn guards(&self, path: &RelPath, carries_children: bool) -> bool {
        self.guard_objection(path, carries_children).is_some()
            || database_logged_in(path).is_some_and(|database| self.files.contains(&database))
    }

    /// Judges a change to `path`. `carries_children` is for the move of a directory.
    pub fn objection(
        &self,
        rules: &Rules,
        path: &RelPath,
        is_dir: bool,
        carries_children: bool,
    ) -> Option<Objection> {
        self.guard_objection(path, carries_children).or_else(|| {
            let rule = rules.find(Action::Protect, path, is_dir)?;
            rule.hit();
            Some(Objection::new(format!("protect {}", rule.pattern)))
        })
    }

    fn guard_objection(&self, path: &RelPath, carries_children: bool) -> Option<Objection> {
        let touches =
            |guarded: &RelPath| path.within(guarded) || (carries_children && guarded.within(path));
        if self.read_only.iter().any(touches) {
            return Some(Objection {
                rule: "--guard tree (uncommitted work)".into(),
                errno: sys::EROFS,
            });
        }
        if path.ancestors().any(|path| self.files.contains(&path))
            || (carries_children && self.files.iter().any(touches))
        {
            return Some(Objection::new("--guard files (uncommitted work)"));
        }
        self.staged
            .iter()
            .any(|staged| touches(&staged.index))
            .then(|| Objection::new("--guard files (staged work)"))
    }

    /// Whether `path` is a git index with staged work that is guarded.
    pub fn guards_index(&self, path: &RelPath) -> bool {
        self.staged.iter().any(|staged| staged.index == *path)
    }

    /// Whether `entries`, as the new index at `path`, still stage all that was staged.
    pub fn keeps_staged(&self, path: &RelPath, entries: &[git_index::Staging]) -> bool {
        self.staged
            .iter()
            .filter(|staged| staged.index == *path)
            .all(|staged| {
                let at = entries.partition_point(|entry| entry.name < staged.name);
                entries
                    .get(at)
                    .filter(|entry| entry.name == staged.name)
                    .map(|entry| &entry.object)
                    == staged.object.as_ref()
            })
    }
}
