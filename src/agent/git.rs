//! Where a repository keeps what a git command may destroy, and what git's names stand for.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::location::{paths_in, repositories_above};
use crate::policy::git_files;

pub struct GitDirs {
    /// It holds this worktree's HEAD and index.
    pub own: PathBuf,
    /// All worktrees share it.
    pub common: PathBuf,
}

fn pointer(file: &Path) -> Option<PathBuf> {
    let contents = std::fs::read(file).ok()?;
    Some(git_files::pointer(file.parent()?, &contents))
}

impl GitDirs {
    /// Those of the repository that holds `dir`.
    pub fn of(dir: &Path) -> Option<Self> {
        let dot_git = repositories_above(dir).next()?.join(".git");
        let own = pointer(&dot_git).unwrap_or(dot_git);
        Some(Self {
            common: pointer(&own.join("commondir")).unwrap_or_else(|| own.clone()),
            own,
        })
    }

    fn ref_files(&self, name: &Path) -> [PathBuf; 2] {
        [self.common.join(name), self.common.join("logs").join(name)]
    }

    /// A linked worktree's HEAD, index and branch, and the stash. Other worktrees' branches are not among them.
    pub fn state(&self) -> Vec<PathBuf> {
        if self.own == self.common {
            return Vec::new();
        }
        let branch = std::fs::read(self.own.join("HEAD"))
            .ok()
            .and_then(|head| git_files::branch(&head));
        let refs = branch
            .iter()
            .map(|branch| branch.as_path())
            .chain(["refs/stash".as_ref()]);
        refs.flat_map(|name| self.ref_files(name))
            .chain([self.own.clone()])
            .collect()
    }

    /// The files of the branches and tags that `names` may mean.
    pub fn refs(&self, names: &[&str]) -> Vec<PathBuf> {
        let is_name = |name: &&&str| {
            self.own != self.common
                && !name.contains(char::is_whitespace)
                && !name.contains("..")
                && !name.starts_with('/')
        };
        let full = |name: &&str| {
            if name.starts_with("refs/") {
                vec![(*name).to_owned()]
            } else {
                vec![format!("refs/heads/{name}"), format!("refs/tags/{name}")]
            }
        };
        names
            .iter()
            .filter(is_name)
            .flat_map(full)
            .flat_map(|name| self.ref_files(name.as_ref()))
            .collect()
    }

    /// The worktrees that `names` may mean, each with its part of the git directory. Git takes the end of a path.
    pub fn worktrees(&self, dir: &Path, names: &[&str]) -> Vec<PathBuf> {
        let private = paths_in(&self.common.join("worktrees"));
        let named = |private: PathBuf| {
            let tree = pointer(&private.join("gitdir"))?.parent()?.to_owned();
            let is_meant = |name: &&str| {
                tree.ends_with(name)
                    || dir.join(name).canonicalize().is_ok_and(|path| path == tree)
                    || (*name == "prune" && !tree.exists())
            };
            names.iter().any(is_meant).then_some([tree, private])
        };
        private.filter_map(named).flatten().collect()
    }

    /// The directories on this machine that the remotes among `names` stand for.
    pub fn remotes(&self, dir: &Path, names: &[&str]) -> Vec<PathBuf> {
        let mut git = Command::new("git");
        git.args(["config", "--null", "--file"])
            .arg(self.common.join("config"))
            .args(["--get-regexp", r"^remote\..*\.(push)?url$"]);
        let listing = git
            .stdin(Stdio::null())
            .output()
            .map(|output| output.stdout)
            .unwrap_or_default();
        let local = |entry: &str| {
            let (key, url) = entry.split_once('\n')?;
            let remote = key.strip_prefix("remote.")?.rsplit_once('.')?.0;
            // A bare `git push` goes to `origin`.
            let is_meant = names.contains(&remote) || (names.len() == 1 && remote == "origin");
            Some(dir.join(url.trim_start_matches("file://")))
                .filter(|path| is_meant && path.is_dir())
        };
        String::from_utf8_lossy(&listing)
            .split('\0')
            .filter_map(local)
            .collect()
    }
}
