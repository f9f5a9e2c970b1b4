//! Git's own files, as they were at an instant.

use super::Repositories;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use crate::policy::git_index::{self, SHARED_PREFIX, Staging};
use crate::sys::RelPath;
use crate::tree::{Node, Tree};

const LONGEST_INDEX: u64 = 256 << 20;

/// What an index staged. `None` if it cannot be read.
pub fn staged(tree: &dyn Tree, index: &Node) -> Option<Vec<Staging>> {
    let scratch = tempfile::tempdir().ok()?;
    let copy = |node: &Node| {
        let file = scratch.path().join(node.path.name());
        let bytes = tree.bytes(node, LONGEST_INDEX).ok()??;
        std::fs::write(&file, bytes).ok().map(|()| file)
    };
    let file = copy(index)?;
    git_index::read(&file).or_else(|| {
        let dir = tree.node(&index.path.parent()).ok()??;
        for name in tree.names(&dir).ok()? {
            if name.as_bytes().starts_with(SHARED_PREFIX.as_bytes())
                && let Ok(Some(shared)) = tree.child(&dir, &name)
            {
                copy(&shared);
            }
        }
        git_index::read(&file)
    })
}

/// Whether the two are versions of a git index, and stage the same.
pub fn stage_the_same(one: (&dyn Tree, &Node), (tree, other): (&dyn Tree, &Node)) -> bool {
    other.path.in_git_dir()
        && other.path.name() == "index"
        && staged(one.0, one.1).is_some_and(|one| staged(tree, other) == Some(one))
}

impl Repositories<'_> {
    /// Where git finds a path of the workspace.
    pub fn place_of(self, path: &RelPath) -> Option<PathBuf> {
        Some(self.history.layout.identity()?.path.join(path.as_path()))
    }

    /// Asks git where a linked worktree or a submodule has these files now. They may lie outside the workspace.
    pub(super) fn git_paths<const N: usize>(
        self,
        worktree: &RelPath,
        names: [&str; N],
    ) -> Option<[PathBuf; N]> {
        let dir = self.place_of(worktree)?;
        let mut git = Command::new("git");
        git.arg("rev-parse").current_dir(&dir).env_remove("GIT_DIR");
        git.args(names.into_iter().flat_map(|name| ["--git-path", name]));
        let output = git.stdin(Stdio::null()).output().ok()?;
        let lines = output.stdout.split(|&byte| byte == b'\n').take(N);
        let paths = Vec::from_iter(lines.map(|line| dir.join(OsStr::from_bytes(line))));
        paths.try_into().ok().filter(|_| output.status.success())
    }
}
