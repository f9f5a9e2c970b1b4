//! Where a command runs: its directory, its workspace, and the repository that it is in.

use std::path::{Path, PathBuf};

use crate::daemon::{Session, Workspace, absolute};
use crate::error::{Error, Result};
use crate::history::History;
use crate::store::Instant;
use crate::sys::{RelPath, escape};

pub struct Context {
    pub dir: PathBuf,
    pub json: bool,
}

impl Context {
    pub fn new(dir: Option<PathBuf>, json: bool) -> Result<Self> {
        Ok(Self { dir: absolute(dir.as_deref().unwrap_or(".".as_ref()))?, json })
    }

    /// A path from the command line, made absolute.
    pub fn locate(&self, path: &Path) -> Result<PathBuf> {
        absolute(&self.dir.join(path))
    }

    /// The same, but a symlink at the end is meant itself.
    pub fn locate_name(&self, path: &Path) -> Result<PathBuf> {
        let whole = self.dir.join(path);
        whole
            .parent()
            .zip(whole.file_name())
            .map_or_else(|| absolute(&whole), |(parent, name)| Ok(absolute(parent)?.join(name)))
    }

    pub fn session(&self) -> Result<Session> {
        Session::open(Workspace::find(&self.dir)?)
    }

    /// A path from the command line, as the workspace calls it.
    pub fn path(&self, session: &Session, path: &Path) -> Result<RelPath> {
        let workspace = &session.workspace;
        // A directory that has since become a symlink is still the one that is meant.
        let literal = workspace.relative(&self.dir.join(path));
        let found = literal.map_or_else(
            || Ok::<_, Error>(workspace.relative(&self.locate_name(path)?).or(workspace.relative(&self.locate(path)?))),
            |path| Ok(Some(path)),
        )?;
        found.ok_or_else(|| {
            Error::refused(
                format!("{} is outside the workspace {}", escape(path), escape(workspace.place())),
                "name a path inside it",
            )
        })
    }

    pub fn paths(&self, session: &Session, paths: &[PathBuf]) -> Result<Vec<RelPath>> {
        paths.iter().map(|path| self.path(session, path)).collect()
    }

    /// The paths, or the whole workspace if there are none.
    pub fn paths_or_all(&self, session: &Session, paths: &[PathBuf]) -> Result<Vec<RelPath>> {
        if paths.is_empty() { Ok(vec![RelPath::root()]) } else { self.paths(session, paths) }
    }

    /// The repository that the command was run in, or else the whole workspace. One that had its
    /// `.git` at any of the `instants` counts, since deleting that is the kind of damage to undo.
    pub fn repository(&self, session: &Session, history: &History, instants: &[Instant]) -> RelPath {
        let is_repository = |dir: &RelPath| {
            instants.iter().chain([&History::NOW]).any(|&at| matches!(history.node(&dir.join(".git"), at), Ok(Some(_))))
        };
        session.workspace.relative(&self.dir).and_then(|here| here.ancestors().find(is_repository)).unwrap_or_default()
    }
}
