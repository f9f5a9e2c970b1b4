//! Git's own files as they were at an instant: what belongs to one worktree of a repository, and what to
//! the others that share its git directory.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use super::Repositories;
use crate::error::Result;
use crate::policy::git_files;
use crate::policy::git_index::{self, SHARED_PREFIX, Staging};
use crate::store::{Instant, Seq};
use crate::sys::RelPath;
use crate::tree::{NOW, Names, Node, Split, Tree};

/// A git directory that linked worktrees use.
#[derive(Debug, Clone)]
pub struct SharedGit {
    pub dir: RelPath,
    /// The branches that each worktree has had checked out. The main one has an empty name.
    branches: BTreeMap<OsString, BTreeSet<RelPath>>,
}

impl SharedGit {
    pub fn objects(&self) -> RelPath {
        self.dir.join("objects")
    }

    fn private_dir(&self, worktree: &OsString) -> RelPath {
        self.dir.join("worktrees").join(worktree)
    }

    /// The worktrees that a file in the git directory belongs to. An object belongs to none.
    pub fn owners(&self, path: &RelPath) -> Vec<OsString> {
        let mut owners = Vec::new();
        for (name, branches) in &self.branches {
            let has_it = |branch| git_files::ref_files(&self.dir, branch).contains(path);
            if (!name.is_empty() && path.within(&self.private_dir(name)))
                || branches.iter().any(has_it)
            {
                owners.push(name.clone());
            }
        }
        if owners.is_empty() && !path.within(&self.objects()) {
            owners.push(OsString::new());
        }
        owners
    }

    fn branches_of_others(&self, own: &OsString) -> BTreeSet<RelPath> {
        let others = self.branches.iter().filter(|(name, _)| *name != own);
        others.flat_map(|(_, branches)| branches.clone()).collect()
    }
}

/// A directory that a command keeps to. Without linked worktrees, that is all there is to it.
#[derive(Debug, Default, Clone)]
pub struct Checkout {
    pub dir: RelPath,
    pub git: Option<SharedGit>,
    /// What lies outside `dir`: a linked worktree's HEAD, index and branches, or a submodule's git directory.
    pub own: Vec<RelPath>,
    pub own_branches: BTreeSet<RelPath>,
    /// What lies in `dir` and belongs to other worktrees: their files, HEAD, index and branches.
    pub foreign: Vec<RelPath>,
    pub foreign_branches: BTreeSet<RelPath>,
}

impl Checkout {
    pub fn plain(dir: RelPath) -> Self {
        Self {
            dir,
            ..Self::default()
        }
    }

    /// What a restore of `dir` must leave alone.
    pub fn spared(&self) -> Vec<RelPath> {
        let objects = self.git.iter().map(SharedGit::objects);
        self.foreign.iter().cloned().chain(objects).collect()
    }
}

impl Repositories<'_> {
    /// The top of the repository that now holds `dir`. In none, it is the root.
    pub fn repository_of(self, dir: &RelPath) -> RelPath {
        dir.ancestors()
            .find(|top| self.history.is_live(&top.join(".git")))
            .unwrap_or_default()
    }

    /// The repository that holds `path`. In none, it is the workspace, or one directory of a home.
    pub fn project_of(self, path: &RelPath) -> RelPath {
        match self.repository_of(&path.parent()) {
            top if top.is_root() && self.history.layout.is_home() => path.top(),
            top => top,
        }
    }

    /// The live git directory whose objects go with `path`. A submodule's lies inside its parent's.
    pub fn git_holding(self, path: &RelPath) -> Option<RelPath> {
        let has = |dir: &RelPath, name| self.history.is_live(&dir.join(name));
        path.above()
            .find(|dir| has(dir, "objects") && has(dir, "refs"))
    }

    /// The commit that the HEAD in `git` stood for, if files say so.
    pub fn head(self, git: &RelPath, at: Instant) -> Result<Option<String>> {
        let mut id = self.history.file_at(&git.join("HEAD"), at)?;
        if let Some(branch) = id.as_deref().and_then(git_files::branch) {
            let common = self.pointed_to(&git.join("commondir"), at)?;
            let common = common.as_ref().unwrap_or(git);
            id = match self.history.file_at(&common.join(branch.as_path()), at)? {
                None => self.packed_ref_at(common, &branch, at)?,
                loose => loose,
            };
        }
        let id = id.map(|id| String::from_utf8_lossy(id.trim_ascii()).into_owned());
        Ok(id.filter(|id| id.len() >= 40 && id.bytes().all(|digit| digit.is_ascii_hexdigit())))
    }

    /// Where the `.git` or `gitdir` file at `file` points, if that is in the workspace.
    pub(super) fn pointed_to(self, file: &RelPath, at: Instant) -> Result<Option<RelPath>> {
        let contents = self.history.file_at(file, at)?;
        Ok(contents.and_then(|contents| self.target_of(file, &contents)))
    }

    fn target_of(self, file: &RelPath, contents: &[u8]) -> Option<RelPath> {
        let workspace = self.history.layout.identity()?.path;
        let target = git_files::pointer(&workspace.join(file.parent().as_path()), contents);
        RelPath::below(&workspace, &target)
    }

    /// What a small file held at `since`, whenever it was replaced or deleted after that, and now.
    pub(super) fn versions(self, file: &RelPath, since: Instant) -> Result<Vec<Vec<u8>>> {
        let mut instants = vec![since];
        if let Some(id) = self.index.path_id(file)? {
            let mut left = self.index.at_path(id, since.seq, Seq::END)?;
            left.retain(|entry| entry.change().is_some_and(|it| it.op.is_departure()));
            instants.extend(left.iter().map(|entry| entry.just_before()));
        }
        let versions = instants.into_iter().chain([NOW]);
        (versions.filter_map(|at| self.history.file_at(file, at).transpose())).collect()
    }

    fn branches_since(self, head: &RelPath, since: Instant) -> Result<BTreeSet<RelPath>> {
        let heads = self.versions(head, since)?;
        Ok(heads
            .iter()
            .filter_map(|it| git_files::branch(it))
            .collect())
    }

    /// Git's names for the linked worktrees that `git` has had since then.
    pub(super) fn worktree_names(self, git: &RelPath, since: Instant) -> Result<Names> {
        let worktrees = git.join("worktrees");
        let names = self.history.live_names(&worktrees).split()?;
        let mut names = names.unwrap_or_default();
        if let Some(id) = self.index.path_id(&worktrees)? {
            let touched = self.index.touched_children(id, since.seq)?;
            names.extend(touched.into_iter().map(|(name, _)| name));
        }
        Ok(names)
    }

    /// `None` unless `git` is there now, and has had a linked worktree since `since`.
    pub fn shared_git(self, git: &RelPath, since: Instant) -> Result<Option<SharedGit>> {
        let (worktrees, names) = (git.join("worktrees"), self.worktree_names(git, since)?);
        if names.is_empty() || !self.history.is_live(&git.join("HEAD")) {
            return Ok(None);
        }
        let main = self.branches_since(&git.join("HEAD"), since)?;
        let mut branches = BTreeMap::from([(OsString::new(), main)]);
        for name in names {
            let head = worktrees.join(&name).join("HEAD");
            branches.insert(name, self.branches_since(&head, since)?);
        }
        let dir = git.clone();
        Ok(Some(SharedGit { dir, branches }))
    }

    /// What the file of a packed ref would hold.
    pub fn packed_ref_at(
        self,
        git: &RelPath,
        name: &RelPath,
        at: Instant,
    ) -> Result<Option<Vec<u8>>> {
        let packed = self.history.file_at(&git.join("packed-refs"), at)?;
        Ok(packed.and_then(|packed| git_files::packed_ref(&packed, name)))
    }

    /// The worktree at `dir`, with the branches that it and the others have had since `since`.
    pub fn checkout(self, dir: &RelPath, since: Instant) -> Result<Checkout> {
        self.checkout_without(dir, since, &|_| false)
    }

    /// The same for the linked worktree that has the part `private` of a git directory, without its files.
    pub fn linked(self, private: &RelPath, since: Instant) -> Result<Option<Checkout>> {
        let Some(git) = self.shared_git(&private.parent().parent(), since)? else {
            return Ok(None);
        };
        let (name, mut checkout) = (private.name().to_owned(), Checkout::default());
        if let Some(own) = git.branches.get(&name) {
            checkout.own_branches = own - &git.branches_of_others(&name);
        }
        let branches = checkout.own_branches.iter();
        let refs = branches.flat_map(|branch| git_files::ref_files(&git.dir, branch));
        checkout.own = refs.chain([private.clone()]).collect();
        checkout.git = Some(git);
        Ok(Some(checkout))
    }

    /// The same for a restore that removes the linked worktrees of which `goes` says so, given their
    /// absolute paths. What git keeps of them is then not spared.
    pub fn checkout_without(
        self,
        dir: &RelPath,
        since: Instant,
        goes: &dyn Fn(&Path) -> bool,
    ) -> Result<Checkout> {
        let (dot_git, mut checkout) = (dir.join(".git"), Checkout::plain(dir.clone()));
        let mut private = self
            .pointed_to(&dot_git, NOW)?
            .or(self.pointed_to(&dot_git, since)?);
        // It may have been both made and removed since.
        if private.is_none()
            && !self.history.is_live(&dot_git)
            && let Some(last) = self.versions(&dot_git, since)?.pop()
        {
            private = self.target_of(&dot_git, &last);
        }
        let is_linked = |private: &RelPath| private.parent().name() == "worktrees";
        let separate = private
            .clone()
            .filter(|it| !is_linked(it) && !it.within(dir));
        // Whatever a `.git` file says, only a git directory goes back with it.
        let has_head =
            |git: &RelPath, at| matches!(self.history.node(&git.join("HEAD"), at), Ok(Some(_)));
        let separate = separate.filter(|git| has_head(git, NOW) || has_head(git, since));
        checkout.own.extend(separate.clone());
        if let Some(private) = private.filter(is_linked) {
            if let Some(linked) = self.linked(&private, since)? {
                checkout = Checkout {
                    dir: dir.clone(),
                    ..linked
                };
            }
        } else if let Some(mut git) = self.shared_git(&separate.unwrap_or(dot_git), since)? {
            for name in Vec::from_iter(git.branches.keys().cloned()) {
                let private = git.private_dir(&name);
                if let Some(contents) = self.history.file_at(&private.join("gitdir"), NOW)? {
                    let place = self.place_of(&private).unwrap_or(private.as_path().into());
                    let dot_git = git_files::pointer(&place, &contents);
                    if dot_git.parent().is_some_and(goes) {
                        git.branches.remove(&name);
                    }
                }
            }
            self.find_foreign(&git, &mut checkout)?;
            checkout.git = (!checkout.foreign.is_empty()).then_some(git);
        }
        Ok(checkout)
    }

    /// Only what is there now counts. What has been destroyed is for the main checkout to bring back.
    fn find_foreign(self, git: &SharedGit, checkout: &mut Checkout) -> Result<()> {
        let history = self.history;
        let exists = |path: &RelPath| history.is_live(path);
        for name in git.branches.keys().filter(|name| !name.is_empty()) {
            let private = git.private_dir(name);
            if !exists(&private.join("HEAD")) {
                continue;
            }
            let dot_git = self.pointed_to(&private.join("gitdir"), NOW)?;
            let nested = dot_git.filter(exists).map(|dot_git| dot_git.parent());
            let nested = nested.filter(|dir| dir.within(&checkout.dir) && *dir != checkout.dir);
            checkout.foreign.extend(nested.into_iter().chain([private]));
        }
        let stash = git_files::ref_files(&git.dir, &RelPath::root().join("refs/stash"));
        let stashes = history.file_at(&stash[1], NOW)?.unwrap_or_default();
        let stashes = String::from_utf8_lossy(&stashes);
        for branch in git.branches_of_others(&OsString::new()) {
            let files = git_files::ref_files(&git.dir, &branch);
            let loose = history.file_at(&git.dir.join(branch.as_path()), NOW)?;
            if loose.is_none() && self.packed_ref_at(&git.dir, &branch, NOW)?.is_none() {
                continue;
            }
            // All worktrees share one stash, whose entries say "On BRANCH:" or "WIP on BRANCH:".
            let name = branch.to_string();
            if stashes.contains(&format!("n {}: ", name.trim_start_matches("refs/heads/"))) {
                checkout.foreign.extend(stash.clone());
            }
            checkout.foreign.extend(files);
            checkout.foreign_branches.insert(branch);
        }
        Ok(())
    }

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

const LONGEST_INDEX: u64 = 256 << 20;

/// What an index staged. `None` if it cannot be read.
pub fn staged(tree: &dyn Tree, index: &Node) -> Option<Vec<Staging>> {
    read_index(tree, index, git_index::read)
}

/// Gives `read` a copy of an index, and if that is not enough, its shared part too.
pub fn read_index<T>(
    tree: &dyn Tree,
    index: &Node,
    read: impl Fn(&Path) -> Option<T>,
) -> Option<T> {
    let scratch = tempfile::tempdir().ok()?;
    let copy = |node: &Node| {
        let file = scratch.path().join(node.path.name());
        let bytes = tree.bytes(node, LONGEST_INDEX).ok()??;
        std::fs::write(&file, bytes).ok().map(|()| file)
    };
    let file = copy(index)?;
    read(&file).or_else(|| {
        let dir = tree.node(&index.path.parent()).ok()??;
        for name in tree.names(&dir).ok()? {
            if name.as_bytes().starts_with(SHARED_PREFIX.as_bytes())
                && let Ok(Some(shared)) = tree.child(&dir, &name)
            {
                copy(&shared);
            }
        }
        read(&file)
    })
}

/// Whether the two are versions of a git index, and stage the same.
pub fn stage_the_same(one: (&dyn Tree, &Node), (tree, other): (&dyn Tree, &Node)) -> bool {
    other.path.in_git_dir()
        && other.path.name() == "index"
        && staged(one.0, one.1).is_some_and(|one| staged(tree, other) == Some(one))
}
