//! Where a removed fork waits, with its git directory, in case the removal is undone.
//!
//! The tree is only renamed, so it keeps its inodes, and its history goes on if it comes back.

use std::path::{Path, PathBuf};

use super::moment::Moment;
use super::worktree::copy_missing;
use crate::error::{Context, Result};
use crate::policy::{CACHE_TAG, git_files, is_regenerable_name};
use crate::store::ForkId;
use crate::sys::{self, RelPath, RootDir, escape};

pub struct PutAside(PathBuf);

fn name(id: ForkId) -> String {
    format!(".removed-fork-{}", id.0)
}

fn copy_dir(from: &Path, to: &Path) -> Result<()> {
    let source = RootDir::open(from).context(format_args!("cannot read {}", escape(from)))?;
    copy_missing(&mut Moment::present(source), &RelPath::root(), to)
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
        (self.git_place().iter()).try_for_each(|place| copy_dir(&self.git(), place))?;
        (fork.parent().map_or(Ok(()), std::fs::create_dir_all))
            .and_then(|()| std::fs::rename(self.tree(), fork))
            .context(format_args!("cannot bring back {}", escape(fork)))?;
        self.delete()
    }

    pub fn delete(&self) -> Result<()> {
        sys::remove_tree(&self.0).context(format_args!("cannot delete {}", escape(&self.0)))
    }

    pub fn delete_regenerable(&self) -> Result<()> {
        let mut due = vec![self.tree()];
        while let Some(dir) = due.pop() {
            let inner =
                crate::location::paths_in(&dir).filter(|it| it.is_dir() && !it.is_symlink());
            for dir in inner {
                if dir.file_name().is_some_and(is_regenerable_name) || dir.join(CACHE_TAG).exists()
                {
                    sys::remove_tree(&dir)
                        .context(format_args!("cannot delete {}", escape(&dir)))?;
                } else {
                    due.push(dir);
                }
            }
        }
        Ok(())
    }
}
