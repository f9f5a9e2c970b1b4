//! Where a removed fork waits, with its git directory, in case the removal is undone.
//!
//! The tree is only renamed, so it keeps its inodes, and its history goes on if it comes back.

use std::path::{Path, PathBuf};

use super::moment::Moment;
use super::worktree::{Git, copy_missing};
use crate::error::{Context, Result};
use crate::history::History;
use crate::location::{Location, paths_in};
use crate::policy::{Action, CACHE_TAG, Rules, git_files, is_regenerable_name};
use crate::store::{ForkEvent, ForkId};
use crate::sys::{self, RelPath, RootDir, Timestamp, escape};

pub struct PutAside(PathBuf);

fn name(id: ForkId) -> String {
    format!(".removed-fork-{}", id.0)
}

fn copy_dir(from: &Path, to: &Path) -> Result<()> {
    let source = RootDir::open(from).context(format_args!("cannot read {}", escape(from)))?;
    let mut missing = copy_missing(&mut Moment::present(source), &RelPath::root(), to)?;
    missing.pop_first().map_or(Ok(()), |(path, doubt)| {
        let path = from.join(path.strip_prefix(to).unwrap_or(&path));
        Err(std::io::Error::other(doubt.to_string()))
            .context(format_args!("cannot copy {}", escape(&path)))
    })
}

impl PutAside {
    /// In the fork's store, or if that is on another disk, beside the fork.
    pub fn plan(fork: &Path, store: &Path, id: ForkId) -> Self {
        let dirs = RootDir::open(fork).ok().zip(RootDir::open(store).ok());
        let is_near = dirs.is_some_and(|(fork, store)| sys::can_rename_between(fork, store));
        let dir = if is_near {
            store
        } else {
            fork.parent().unwrap_or(fork)
        };
        Self(dir.join(name(id)))
    }

    /// `None` unless that fork is waiting at `place`.
    pub fn found(place: &Path, id: ForkId) -> Option<Self> {
        let kept = Self(place.to_owned());
        (place.ends_with(name(id)) && kept.tree().is_dir()).then_some(kept)
    }

    /// The fork that had the mount at `location`, whose history that is, if it has been removed.
    pub fn of(location: &Location, history: &History) -> Result<Option<Self>> {
        if location.root.exists() {
            return Ok(None);
        }
        let mut records = history.forks()?.into_iter();
        let began =
            records.rfind(|it| matches!(&it.event, ForkEvent::Began(start) if start.top.is_root()));
        let dirs = [Some(location.layout.dir.as_path()), location.root.parent()];
        let mut dirs = dirs.into_iter().flatten();
        Ok(began.and_then(|it| dirs.find_map(|dir| Self::found(&dir.join(name(it.id)), it.id))))
    }

    /// Without the tree, history cannot give a file that the fork did not change again.
    pub fn history(&self, location: &Location) -> Result<History> {
        let (layout, tree) = (&location.layout, RootDir::open(&self.tree()));
        let tree = layout.numbered_tree(tree.context("cannot open the removed fork")?, false);
        History::open(layout, Some(&tree), Timestamp::now())
    }

    pub fn place(&self) -> &Path {
        &self.0
    }

    pub fn tree(&self) -> PathBuf {
        self.0.join("tree")
    }

    fn git(&self) -> PathBuf {
        self.0.join("git")
    }

    /// Where its git directory belongs.
    pub fn git_place(&self) -> Option<PathBuf> {
        let pointer = std::fs::read(self.tree().join(".git")).ok()?;
        (self.git().exists()).then(|| git_files::pointer(&self.tree(), &pointer))
    }

    /// That place, if something else has it. An `undo` in the repository may have put its own back.
    pub fn taken_git_place(&self, id: ForkId) -> Option<PathBuf> {
        self.git_place()
            .filter(|it| Git(it.clone()).is_anothers(id))
    }

    pub fn take(&self, fork: &Path, git_dir: Option<&Path>) -> Result<()> {
        let (doing, git_dir) = (
            format!("cannot remove {}", escape(fork)),
            git_dir.filter(|it| it.exists()),
        );
        std::fs::create_dir_all(&self.0).context(&doing)?;
        let moved = git_dir.map_or(Ok(()), |dir| copy_dir(dir, &self.git()));
        let moved = moved.and_then(|()| std::fs::rename(fork, self.tree()).context(&doing));
        moved.inspect_err(|_| {
            _ = sys::remove_tree(&self.git());
            _ = std::fs::remove_dir(&self.0);
        })?;
        git_dir.map_or(Ok(()), sys::remove_tree).context(doing)
    }

    pub fn give_back(&self, fork: &Path) -> Result<()> {
        if let Some(place) = self.git_place() {
            // Half of it would be in the way of the next try.
            let is_new = !place.exists();
            let copied = copy_dir(&self.git(), &place);
            if copied.is_err() && is_new {
                _ = sys::remove_tree(&place);
            }
            copied?;
        }
        (fork.parent().map_or(Ok(()), std::fs::create_dir_all))
            .and_then(|()| std::fs::rename(self.tree(), fork))
            .context(format_args!("cannot bring back {}", escape(fork)))?;
        self.delete()
    }

    pub fn delete(&self) -> Result<()> {
        sys::remove_tree(&self.0).context(format_args!("cannot delete {}", escape(&self.0)))
    }

    fn holds_kept(&self, path: &Path, rules: &Rules) -> bool {
        let is_dir = path.is_dir() && !path.is_symlink();
        let name = RelPath::below(&self.tree(), path).unwrap_or_default();
        rules.find(Action::Keep, &name, is_dir).is_some()
            || (is_dir && paths_in(path).any(|inner| self.holds_kept(&inner, rules)))
    }

    /// A tree stays if a `keep` rule covers anything in it.
    pub fn delete_regenerable(&self, rules: &Rules) -> Result<()> {
        let mut due = vec![self.tree()];
        while let Some(dir) = due.pop() {
            for dir in paths_in(&dir).filter(|it| it.is_dir() && !it.is_symlink()) {
                let is_tree = dir.file_name().is_some_and(is_regenerable_name)
                    || dir.join(CACHE_TAG).exists();
                if !is_tree {
                    due.push(dir);
                } else if !self.holds_kept(&dir, rules) {
                    sys::remove_tree(&dir)
                        .context(format_args!("cannot delete {}", escape(&dir)))?;
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_keep_rule_saves_a_regenerable_tree() {
        let scratch = tempfile::tempdir().unwrap();
        let kept = PutAside(scratch.path().into());
        let dirs = ["node_modules/mine", "web/node_modules/other"].map(|it| kept.tree().join(it));
        for dir in &dirs {
            std::fs::create_dir_all(dir).unwrap();
        }
        let rules = Rules::new([(Action::Keep, "node_modules/mine")]).unwrap();
        kept.delete_regenerable(&rules).unwrap();
        assert_eq!(dirs.map(|it| it.exists()), [true, false]);
    }
}
