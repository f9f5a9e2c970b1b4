//! Finds a fork by its directory, and what it has that a checkout lacks.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::agent::git::GitDirs;
use crate::api::report::Time;
use crate::api::workspace::Workspace;
use crate::changes::PathChange;
use crate::client::ClientError;
use crate::error::{Result, causes};
use crate::fork::merge::{Base, Bases, bases, changed, prefer_newer};
use crate::fork::worktree::Git;
use crate::history::History;
use crate::location::LocationError;
use crate::policy::git_index;
use crate::protocol::{Reply, Request};
use crate::store::{ForkEvent, ForkId, ForkStart, Instant};
use crate::sys::{Escaped, RelPath, quoted};

causes! {
    pub enum ForkError {
        NotAFork { dir: Escaped } => "{dir} is not a fork", "`overlayctl fork --list` shows the forks, and `overlayctl fork WHEN DIR` makes one";
        BaseExpired { dir: Escaped, time: Time } => "the history of {dir} no longer reaches back to its base, {time}",
            "commit its work there, and bring that in with `git merge`";
        Unrelated { dir: Escaped, origin: String } => "{dir} is not a fork of this project", "run this in {origin}, which it was made from";
        IntoItself { dir: Escaped, origin: String } => "{dir} cannot be merged into itself", "run this in {origin}, which it was made from";
        InsideOrigin { dir: Escaped } => "{dir} would be a part of what it is a fork of", "choose a directory outside it";
        MayNotWrite { dir: Escaped, closed: Escaped } => "{dir} cannot be made, because this process may not write to {closed}", "choose another directory";
        WholeHome => "this would fork the whole home", "run it in a repository or a directory";
        NoRepository => "--branch needs a repository, and there was none at that time, or is none now", "leave out --branch", usage;
        NothingThen { dir: Escaped, time: Time } => "history has no directory {dir} at {time}", "`overlayctl log` shows what there was when";
        NotCovered { dir: Escaped, cause: String, hint: String } => "{dir} could not be covered, so it has been taken away again: {cause}", "{hint}";
        PlaceTaken { dir: Escaped } => "the fork that was removed cannot come back, because there is something else at {dir}", "move that away first";
    }
}

/// The git directories of the checkout whose top is `dir`.
pub(super) fn git_dirs(dir: &Path) -> Option<GitDirs> {
    dir.join(".git").exists().then(|| GitDirs::of(dir))?
}

/// Returns the record's instant.
pub(super) fn note(workspace: &Workspace, id: ForkId, event: ForkEvent) -> Result<Instant> {
    let reply = workspace.client.call(Request::NoteFork { id, event });
    workspace.client.release();
    match reply? {
        Reply::At(at) => Ok(at),
        _ => Err(ClientError::Unexpected.into()),
    }
}

/// The top of what would be forked from the workspace's directory, or merged into.
pub(super) fn checkout(
    workspace: &Workspace,
    history: &History,
    at: &[Instant],
) -> Result<RelPath> {
    let repository = workspace.repository(history, at)?.now;
    let top = workspace.scope(history, at, false)?.top().clone();
    let top = if repository.is_root() {
        top
    } else {
        repository
    };
    if history.is_live(&top.join(".git")) {
        return Ok(top);
    }
    // Nothing but these records marks the top of a project that has no repository.
    let mut known = Vec::new();
    for record in history.forks()? {
        if let ForkEvent::Forked { top, .. } | ForkEvent::Began(ForkStart { top, .. }) =
            record.event
        {
            known.push(history.last_name_of(&top, record.at.seq)?);
        }
    }
    let mut above = workspace.here().ancestors();
    Ok(above.find(|dir| known.contains(dir)).unwrap_or(top))
}

pub(super) struct Fork {
    /// As seen from the fork's top.
    pub workspace: Workspace,
    pub history: History,
    pub id: ForkId,
    pub start: ForkStart,
    /// Its first base.
    pub began: Instant,
}

impl Fork {
    /// `None` unless `dir` is the top of a fork.
    pub fn find(dir: &Path) -> Result<Option<Self>> {
        let workspace = match Workspace::open(dir) {
            Err(err) if err.cause::<LocationError>().is_some() => return Ok(None),
            opened => opened?,
        };
        if !dir.is_dir() {
            return Ok(None);
        }
        let (history, git) = (workspace.rechecked_snapshot(false)?, git_dirs(dir));
        for record in history.forks()?.into_iter().rev() {
            let is_another = |git: &GitDirs| {
                git.own != git.common && Git(git.own.clone()).is_anothers(record.id)
            };
            if let ForkEvent::Began(start) = record.event
                && history.last_name_of(&start.top, record.at.seq)? == workspace.here()
                && !git.as_ref().is_some_and(is_another)
            {
                return Ok(Some(Self {
                    workspace,
                    history,
                    id: record.id,
                    start,
                    began: record.at,
                }));
            }
        }
        Ok(None)
    }

    pub fn open(dir: &Path) -> Result<Self> {
        Ok(Self::find(dir)?.ok_or(ForkError::NotAFork { dir: dir.into() })?)
    }

    pub fn dir(&self) -> &Path {
        &self.workspace.dir
    }

    pub fn origin(&self) -> PathBuf {
        self.start.origin.absolute()
    }

    /// The top of its origin and the instant that it was made of, if `history` is the origin's.
    pub fn origin_in(&self, history: &History) -> Result<Option<(RelPath, Instant)>> {
        for record in history.forks()?.into_iter().filter(|it| it.id == self.id) {
            if let ForkEvent::Forked { top, at, .. } = record.event {
                return Ok(Some((history.last_name_of(&top, at.seq)?, at)));
            }
        }
        Ok(None)
    }

    /// Its bases for the checkout `top`, which must be its origin or another of that project.
    pub fn bases_for(
        &self,
        workspace: &Workspace,
        history: &History,
        top: &RelPath,
    ) -> Result<Bases> {
        let (place, dir, origin) = (
            workspace.place_of(top),
            self.dir().into(),
            quoted(self.origin()),
        );
        let common = |dir: &Path| git_dirs(dir).map(|git| git.common);
        let ours = match self.origin_in(history)?.filter(|(origin, _)| origin == top) {
            _ if place == self.dir() => return Err(ForkError::IntoItself { dir, origin }.into()),
            Some((_, at)) => at,
            None => match Self::find(&place)? {
                Some(sibling) if sibling.start.origin == self.start.origin => sibling.began,
                _ if common(&place).is_some_and(|it| Some(it) == common(self.dir())) => {
                    history.latest()?
                }
                _ => return Err(ForkError::Unrelated { dir, origin }.into()),
            },
        };
        let theirs = self.began;
        let fork = (&self.history, &self.workspace.here());
        bases((history, top), fork, self.id, Base { theirs, ours })
    }

    /// The last of its bases for the checkout of `dir`, or if it has none there, for its origin.
    pub fn base_from(&self, dir: &Path) -> Instant {
        let base = |dir: &Path| -> Result<_> {
            let workspace = Workspace::open(dir)?;
            let history = workspace.snapshot()?;
            let top = checkout(&workspace, &history, &[])?;
            Ok(self.bases_for(&workspace, &history, &top)?.whole.pop())
        };
        let base = base(dir).or_else(|_| base(&self.origin())).ok().flatten();
        base.map_or(self.began, |base| base.theirs)
    }

    /// Its changes since `base`, or for the files that have a `newer` one, since that.
    pub fn changes_since(
        &self,
        (base, newer): (Instant, &BTreeMap<RelPath, Instant>),
        upto: Instant,
    ) -> Result<Vec<PathChange>> {
        let (mut changes, mut by_base) = (self.changes(base, upto)?, BTreeMap::new());
        for (name, at) in newer {
            let (_, files) = by_base.entry(at.seq).or_insert((*at, BTreeSet::new()));
            files.insert(self.workspace.here().join(name.as_path()));
        }
        for (at, files) in by_base.into_values() {
            prefer_newer(&mut changes, self.changes(at, upto)?, &files);
        }
        Ok(changes)
    }

    pub fn changes(&self, base: Instant, upto: Instant) -> Result<Vec<PathChange>> {
        if base.seq < self.history.base.start.seq {
            let (dir, time) = (self.dir().into(), Time(base.time));
            return Err(ForkError::BaseExpired { dir, time }.into());
        }
        let staged = git_dirs(self.dir()).and_then(|git| git_index::read(&git.own.join("index")));
        let names = staged
            .iter()
            .flatten()
            .map(|entry| Path::new(OsStr::from_bytes(&entry.name)));
        let tracked = Vec::from_iter(names.filter_map(RelPath::from_path));
        let rules = self.workspace.settings()?.path_rules()?;
        changed(
            &self.history,
            (&self.workspace.here(), &tracked),
            [base, upto],
            &rules,
        )
    }
}
