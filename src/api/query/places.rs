//! Where work was done, and where it is taken back once that checkout is gone.

use std::path::{Path, PathBuf};

use crate::api::workspace::Workspace;
use crate::client::Client;
use crate::error::Result;
use crate::history::History;
use crate::location::Location;
use crate::store::StepSpan;
use crate::sys::RelPath;

/// A directory to run a command in, and the workspace that covers it.
#[derive(Debug, Clone)]
pub struct CommandPlace {
    pub workspace: PathBuf,
    pub dir: PathBuf,
}

#[derive(Debug, Clone)]
pub struct WorkPlace {
    /// The top of the checkout that it worked in, or else the workspace. It may be gone.
    pub own: CommandPlace,
    /// If that was a worktree or a fork and is gone, the main checkout, where its work was merged.
    pub heir: Option<CommandPlace>,
}

/// The checkout that has the git directory `shared`. Without git, that is the checkout itself.
fn checkout_of(shared: &Path) -> Option<CommandPlace> {
    let git = shared.ancestors().find(|it| it.ends_with(".git"));
    let dir = git.map_or(Some(shared), Path::parent)?;
    let workspace = Location::find(dir).ok().filter(|_| dir.is_dir())?;
    Some(CommandPlace {
        workspace: workspace.place().into(),
        dir: dir.into(),
    })
}

impl WorkPlace {
    pub(super) fn of(workspace: &Workspace, history: &History, span: &StepSpan) -> Result<Self> {
        let first = history.index.entry(span.first)?;
        let first_dir = || Some(first.as_ref()?.change()?.path.parent());
        let ran_in = span.step.directory.clone().or_else(first_dir);
        let (repositories, began) = (history.repositories(), history.steps().bounds(span)?.0);
        // The step itself may have made its `.git`, or deleted that.
        let is_top = |top: &RelPath| {
            history.is_live(&top.join(".git")) || repositories.is_checkout(top, began)
        };
        let then = ran_in.and_then(|dir| dir.ancestors().find(is_top));
        let then = then.unwrap_or_default();
        let top = match history.is_live(&then) {
            true => then,
            false => history.last_name_of(&then, began.seq)?,
        };
        let dir = workspace.place_of(&top);
        let shared = match dir.is_dir() {
            true => None,
            false if top.is_root() => workspace.linked_repository(),
            false => repositories.pointers(&top.join(".git"))?.pop(),
        };
        let workspace = workspace.place().into();
        Ok(Self {
            own: CommandPlace { workspace, dir },
            heir: shared.as_deref().and_then(checkout_of),
        })
    }

    /// Where a prompt or a session of it is taken back.
    pub fn acting(&self) -> &CommandPlace {
        self.heir.as_ref().unwrap_or(&self.own)
    }
}

impl Workspace {
    fn linked_repository(&self) -> Option<PathBuf> {
        Some(self.location().layout.project_link()?.repository)
    }

    /// Whether a path outside the mount lies in the repository that this worktree belongs to, which each commit changes.
    pub fn is_in_own_git(&self, path: &Path) -> bool {
        (self.linked_repository()).is_some_and(|git| git.ends_with(".git") && path.starts_with(git))
    }

    /// The other workspaces of its project that agents have worked in, each by its place.
    pub(super) fn other_stores(&self) -> impl Iterator<Item = (PathBuf, Result<Self>)> + use<> {
        let linked = self.location().linked().into_iter();
        linked.filter(|it| it.layout.has_sessions()).map(|other| {
            let place = other.place().to_owned();
            let opened = Client::open(other).map(|client| Self::with(client, place.clone()));
            (place, opened.map(Self::without_spared))
        })
    }
}
