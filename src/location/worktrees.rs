//! Finds the linked worktrees of a workspace's repositories, and the stores that those have of their own.

use std::path::{Path, PathBuf};

use super::place::{Location, absolute, paths_in};
use crate::error::{Context, Result};
use crate::policy::git_files;
use crate::store::{Identity, Layout, ProjectLink};
use crate::sys::mount::{self, Mount};
use crate::sys::{RootDir, Timestamp, escape};

/// A mount looks this far among the directories in its root for repositories.
pub const MOST_REPOSITORIES: usize = 200;

fn pointer(file: &Path) -> Option<PathBuf> {
    let contents = file.is_file().then(|| std::fs::read(file))?.ok()?;
    Some(git_files::pointer(file.parent()?, &contents))
}

/// The git directory that the linked worktree at `top` shares. It does not look into that.
pub fn shared_git_of(top: &Path) -> Option<PathBuf> {
    let private = pointer(&top.join(".git"))?;
    let all = private.parent().filter(|all| all.ends_with("worktrees"))?;
    absolute(all.parent()?).ok()
}

/// A checkout that is to have a store of its own, and its place in a project.
pub struct Joining {
    pub top: PathBuf,
    /// The workspace that has the repository.
    pub project: Location,
    pub repository: PathBuf,
}

impl Joining {
    /// If `top` is a linked worktree of a repository in another workspace.
    pub fn of_worktree(top: &Path) -> Option<Self> {
        let repository = shared_git_of(top)?;
        let project = Location::find(&repository).ok()?;
        project.relative(top).is_none().then(|| Self {
            top: top.to_owned(),
            project,
            repository,
        })
    }

    /// Links the checkout's store to the project's. `follows` is as in `ProjectLink`.
    pub fn link(&self, layout: &Layout, follows: bool) -> Result<()> {
        let (store, old) = (self.project.layout.project_store(), layout.project_link());
        let is_same = |old: &ProjectLink| old.store == store && old.repository == self.repository;
        // A repository that has been moved is no other project.
        let since = match &old {
            Some(old) if !is_same(old) && old.repository.exists() => Timestamp::now(),
            old => old.as_ref().map_or(Timestamp(0), |old| old.since),
        };
        let link = ProjectLink {
            store,
            repository: self.repository.clone(),
            since,
            follows,
        };
        let is_known = old.as_ref() == Some(&link) && Layout::new(&link.store).has_been_linked_to();
        if is_known || link.store == layout.dir {
            return Ok(());
        }
        (layout.set_project_link(&link)).context("cannot write to the store")
    }

    /// Gives it a linked store, unless it has one. Hooks can save to that before anything is mounted.
    pub fn enrol(&self) -> Result<()> {
        let top = &self.top;
        let known = Location::with_root(top, &[]).or_else(|| Location::moved_to(top));
        let layout = known.map_or_else(|| Location::usual_store(top), |it| it.layout);
        if !layout.exists() {
            layout.create()?;
            RootDir::open(top)
                .and_then(|tree| layout.set_identity(&Identity::of(top, &tree)?))
                .context(format_args!("cannot make a store for {}", escape(top)))?;
            super::state::shelter(&absolute(&layout.dir)?);
        }
        self.link(&layout, true)
    }
}

impl Location {
    /// The linked worktrees that lie outside, of the repository at its root or of those just below.
    pub fn outer_worktrees(&self) -> Vec<PathBuf> {
        let place = self.place();
        let mut gits = vec![place.join(".git"), place.to_owned()];
        if !gits[0].exists() && !self.layout.is_home() {
            gits.extend(
                paths_in(place)
                    .take(MOST_REPOSITORIES)
                    .map(|it| it.join(".git")),
            );
        }
        let worktree = |private: PathBuf| {
            let top = absolute(pointer(&private.join("gitdir"))?.parent()?).ok()?;
            // Git is still filling it, or it has gone and another has its path.
            let is_made = std::fs::read(private.join("locked"))
                .map_or(true, |reason| reason.trim_ascii() != b"initializing");
            let is_own = self.relative(&shared_git_of(&top)?).is_some();
            (is_made && is_own && self.relative(&top).is_none()).then_some(top)
        };
        let private = gits.iter().flat_map(|git| paths_in(&git.join("worktrees")));
        private.filter_map(worktree).collect()
    }

    /// The other workspaces that number their prompts with this one, also those that are gone.
    pub fn linked(&self) -> Vec<Self> {
        let project = self.layout.project_store();
        if !Layout::new(&project).has_been_linked_to() {
            return Vec::new();
        }
        let mut all = Self::all();
        all.retain(|it| it.layout != self.layout && it.layout.project_store() == project);
        all
    }

    /// Those of them that are mounted and unmounted with this one.
    pub fn followers(&self) -> Vec<Self> {
        let follows = |link: ProjectLink| link.follows && link.store == self.layout.dir;
        let mut all = self.linked();
        all.retain(|it| it.layout.project_link().is_some_and(follows));
        all
    }

    /// All mounts but those of the project's other checkouts, which a hook treats as ordinary directories.
    pub fn mounts_beyond_project(&self) -> Vec<Mount> {
        let (mut mounts, others) = (
            mount::mounts().unwrap_or_default(),
            self.mounts_of_project(),
        );
        mounts.retain(|mount| others.iter().all(|other| other.store != mount.store));
        mounts
    }

    /// The mounts of the project's other checkouts.
    pub fn mounts_of_project(&self) -> Vec<Mount> {
        let project = self.layout.project_store();
        if !Layout::new(&project).has_been_linked_to() {
            return Vec::new();
        }
        let mut mounts = mount::mounts().unwrap_or_default();
        mounts.retain(|mount| {
            let store = Layout::new(&mount.store);
            store != self.layout && store.project_store() == project
        });
        mounts
    }
}
