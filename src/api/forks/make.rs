//! Makes a fork: an instant as a new checkout.

use std::io::Write;
use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use serde::Serialize;

use super::conversation::{ConversationAt, ForkedConversation};
use super::find::{ForkError, checkout, git_dirs};
use super::pending::{PendingFork, Watcher, host_of};
use super::remove::expire_removed_forks;
use crate::api::report::{
    Completion, PathName, Progress, Report, Time, Unrestored, UseError, names,
};
use crate::api::workspace::{Workspace, locate};
use crate::client::ClientError;
use crate::error::{Context, Result};
use crate::fork::worktree::{Git, GitPaths, GitState, Missing, Worktree};
use crate::fork::{Listing, Moment, Relocation, check_room, copy, repoint_repositories};
use crate::history::History;
use crate::location::absolute;
use crate::policy::git_files;
use crate::store::{ForkId, ForkStart, Instant};
use crate::sys::{self, Dir, RelPath, RootDir, escape};

#[derive(Debug, Clone)]
pub struct ForkOptions {
    pub when: String,
    /// It must not exist, or be empty.
    pub dir: PathBuf,
    /// By default it is named after the directory.
    pub branch: Option<String>,
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct ForkReport {
    pub directory: PathName,
    pub origin: PathName,
    pub time: Time,
    /// The new branch, and the commit of a linked worktree.
    pub branch: Option<String>,
    pub commit: Option<String>,
    /// It has a copy of the repository, because that is gone, or this process may not write to it.
    pub has_own_repository: bool,
    pub files: u64,
    pub bytes: u64,
    /// Regenerable trees and skipped paths of which history has nothing. They are as they are now.
    pub from_present: Vec<PathName>,
    /// Links and generated files that named the old directory, and now name the new one.
    pub relocated: Vec<PathName>,
    /// What led to a repository outside the origin, and is left out so that the fork cannot change that.
    pub detached: Vec<PathName>,
    pub unrestored: Vec<Unrestored>,
    #[serde(flatten)]
    pub conversation: ForkedConversation,
    /// An age reached further back than history, and `time` is its start.
    #[serde(skip)]
    pub is_cut_short: bool,
}

impl Report for ForkReport {
    fn completion(&self) -> Completion {
        Completion::whole_if(self.unrestored.is_empty() && !self.conversation.is_lost)
    }
}

fn moment_of(workspace: &Workspace, history: History, at: Instant) -> Result<Moment<'_>> {
    let (root, quoted) = (workspace.place().into(), sys::quoted(workspace.place()));
    let live = workspace.client.tree().cloned();
    let live = live.ok_or(ClientError::WorkspaceGone { root, quoted })?;
    Moment::of_history(live, (history, at), || workspace.snapshot())
}

/// The repository that a fork becomes a worktree of.
struct Repository<'a> {
    common: Git,
    /// Where the origin's submodules had their git directories.
    modules: PathBuf,
    state: GitState,
    /// For a git directory outside the origin's workspace.
    elsewhere: Option<Moment<'a>>,
}

/// A checkout at an instant.
struct Source<'a> {
    workspace: &'a Workspace,
    moment: Moment<'a>,
    at: Instant,
    /// Its top, now and then.
    now: RelPath,
    then: RelPath,
}

impl Source<'_> {
    /// `None` unless it was a repository then and is one now. `other` is where to keep another workspace.
    fn repository<'b>(
        &mut self,
        other: &'b mut Option<Workspace>,
    ) -> Result<Option<Repository<'b>>> {
        let (workspace, dot_git) = (self.workspace, self.then.join(".git"));
        let Some(now) = git_dirs(&workspace.place_of(&self.now)) else {
            return Ok(None);
        };
        let common = Git(now.common.clone());
        let top = workspace.place_of(&self.then);
        let own = match (self.moment.read(&dot_git)?, self.moment.link(&dot_git)?) {
            (Some(pointer), _) => git_files::pointer(&top, &pointer),
            (_, Some(target)) => absolute(&git_files::pointer(&top, &target))?,
            (None, None) => workspace.place_of(&dot_git),
        };
        let (path, mut elsewhere) = match workspace.location().relative(&own) {
            Some(path) => (path, None),
            None => match Workspace::open(&own).ok().map(|it| &*other.insert(it)) {
                Some(other) => {
                    let history = other.rechecked_snapshot(true)?;
                    let at = history.instants().resolve(&self.at.time.exact())?;
                    (other.here(), Some(moment_of(other, history, at)?))
                }
                None => {
                    let root = RootDir::open("/".as_ref()).context("cannot open /")?;
                    (
                        RelPath::from_root(&own).unwrap_or_default(),
                        Some(Moment::present(root)),
                    )
                }
            },
        };
        let read = |moment: &mut Moment<'_>| -> Result<Option<GitState>> {
            if moment.read(&path.join("HEAD"))?.is_none() || !common.is_repository()? {
                return Ok(None);
            }
            let is_linked = moment.read(&path.join("commondir"))?.is_some();
            let common = if is_linked {
                path.parent().parent()
            } else {
                path.clone()
            };
            let own = path.clone();
            GitState::read(moment, GitPaths { own, common }).map(Some)
        };
        let state = match &mut elsewhere {
            Some(moment) => read(moment)?,
            None => read(&mut self.moment)?,
        };
        Ok(state.map(|state| Repository {
            common,
            modules: own.join("modules"),
            state,
            elsewhere,
        }))
    }

    /// Fills the draft, and makes git's part.
    fn build(
        &mut self,
        (pending, tree): (&PendingFork, &RootDir),
        mut repository: Option<Repository<'_>>,
        progress: Progress<'_>,
    ) -> Result<ForkReport> {
        let (workspace, worktree) = (self.workspace, pending.worktree.as_ref());
        let listing = Listing::of(&mut self.moment, &self.then, worktree.is_none())?;
        if !listing.has(&RelPath::root()) {
            let (dir, time) = (pending.start.origin.absolute().into(), Time(self.at.time));
            return Err(ForkError::NothingThen { dir, time }.into());
        }
        check_room(&listing, &self.moment, tree)?;
        let mut copied = copy(&listing, &mut self.moment, tree, progress)?;
        let real = workspace
            .location()
            .root
            .join(self.now.as_path())
            .components()
            .collect();
        let relocation = Relocation {
            from: vec![
                workspace.place_of(&self.then),
                workspace.place_of(&self.now),
                real,
            ],
            to: pending.dir().into(),
        };
        let mut relocated = relocation.apply(&listing, tree)?;
        let mut missing = Missing::new();
        let own_modules = worktree.map(|worktree| worktree.own().join("modules"));
        if let Some((worktree, repository)) = worktree.zip(repository.as_mut()) {
            let pointer = Dir::of(tree).create(".git", 0o666);
            (pointer.and_then(|mut file| file.write_all(&worktree.pointer())))
                .context("cannot write .git in the fork")?;
            let place = (pending.id, pending.dir());
            missing = match &mut repository.elsewhere {
                Some(moment) => worktree.register(place, moment, &repository.state)?,
                None => worktree.register(place, &mut self.moment, &repository.state)?,
            };
        }
        let modules = repository.as_ref().zip(own_modules.as_ref());
        let modules = modules.map(|(repository, own)| [&*repository.modules, &**own]);
        let detached = repoint_repositories((&listing, tree), &relocation, modules)?;
        relocated.retain(|path| !detached.contains(path));
        copied.finish()?;
        let mut unrestored =
            Unrestored::list(listing.left.iter().chain(&copied.left), PathName::from);
        unrestored.extend(
            missing
                .into_iter()
                .map(|(path, why)| Unrestored::new(PathName(path), why)),
        );
        Ok(ForkReport {
            directory: pending.dir().into(),
            origin: PathName(pending.start.origin.absolute()),
            time: Time(self.at.time),
            branch: pending.start.branch.clone(),
            commit: pending.start.commit.clone(),
            has_own_repository: false,
            files: copied.files,
            bytes: copied.bytes,
            from_present: names(&listing.from_present),
            relocated: names(&relocated),
            detached: names(&detached),
            unrestored,
            conversation: ForkedConversation::default(),
            is_cut_short: false,
        })
    }

    /// Returns once the fork has its name.
    fn make(
        &mut self,
        (pending, watcher): (&PendingFork, &mut Watcher),
        repository: Option<Repository<'_>>,
        progress: Progress<'_>,
    ) -> Result<ForkReport> {
        let host = host_of(pending.dir())?;
        let draft = pending.draft(host.as_ref())?;
        let tree = draft.make()?;
        let report = self.build((pending, &tree), repository, progress)?;
        watcher.tell_of_placing();
        draft.place().map(|()| report)
    }
}

/// Makes the directories above `dir`, and returns the new ones, innermost first.
fn make_parents(dir: &Path) -> Result<Vec<&Path>> {
    let new = Vec::from_iter(dir.ancestors().skip(1).take_while(|it| !it.exists()));
    let made = new.first().map_or(Ok(()), std::fs::create_dir_all);
    made.context(format_args!("cannot make {}", escape(dir)))?;
    Ok(new)
}

fn check_place(dir: &Path, origin: &Path, is_worktree: bool) -> Result<()> {
    let is_empty = std::fs::read_dir(dir).is_ok_and(|mut entries| entries.next().is_none());
    if dir.symlink_metadata().is_ok() && !is_empty {
        return Err(UseError::NotEmpty { dir: dir.into() }.into());
    }
    // The draft is made beneath any mount, where a sandbox's read-only view does not reach.
    let mut above = dir.ancestors().skip(1);
    if let Some(closed) = above
        .find(|it| it.exists())
        .filter(|it| !sys::may_write(it))
    {
        let (dir, closed) = (dir.into(), closed.into());
        return Err(ForkError::MayNotWrite { dir, closed }.into());
    }
    match RelPath::below(origin, dir) {
        Some(inside) if inside.is_root() || inside.in_git_dir() || !is_worktree => {
            Err(ForkError::InsideOrigin { dir: dir.into() }.into())
        }
        _ => Ok(()),
    }
}

/// Makes the whole fork, or nothing.
fn carry_out(
    mut source: Source<'_>,
    pending: &PendingFork,
    repository: Option<Repository<'_>>,
    progress: Progress<'_>,
) -> Result<ForkReport> {
    let (dir, mut parents) = (pending.dir(), Vec::new());
    let mut watcher = Watcher::start(pending).inspect_err(|_| _ = pending.discard())?;
    let made = make_parents(dir).and_then(|new| {
        parents = new;
        source.make((pending, &mut watcher), repository, progress)
    });
    let report = made.and_then(|report| {
        pending.finish().map(|()| report).map_err(|err| {
            _ = sys::remove_tree(dir);
            let (dir, failure) = (dir.into(), err.into_message());
            let (cause, hint) = (failure.cause, failure.hint);
            ForkError::NotCovered { dir, cause, hint }.into()
        })
    });
    if report.is_err() {
        _ = pending.discard();
        _ = parents.iter().try_for_each(std::fs::remove_dir);
    }
    watcher.dismiss();
    report
}

pub fn fork(
    workspace: &Workspace,
    options: &ForkOptions,
    progress: Progress<'_>,
) -> Result<ForkReport> {
    workspace.client.finish_pending()?;
    workspace.client.flush_mappings();
    let history = workspace.rechecked_snapshot(true)?;
    expire_removed_forks(&history)?;
    // Work of another checkout of the project is an instant of that one.
    if let Some(id) = history
        .instants()
        .work_named(options.when.trim_end_matches('+'))?
        && let Some(home) = workspace.home_of(&history, id)?
    {
        let dir = locate(&workspace.dir, &options.dir)?;
        return fork(
            &home,
            &ForkOptions {
                dir,
                ..options.clone()
            },
            progress,
        );
    }
    let resolved = workspace.resolve_for(&history, &options.when, &[])?;
    let (at, dir) = (resolved.at, locate(&workspace.dir, &options.dir)?);
    let now = checkout(workspace, &history, &[at])?;
    if now.is_root() && workspace.location().layout.is_home() {
        return Err(ForkError::WholeHome.into());
    }
    let conversation = ConversationAt::of(workspace, &history, &options.when)?;
    let (origin, mut other) = (workspace.place_of(&now), None);
    let mut source = Source {
        workspace,
        then: history.renames().directory_origin(&now, at.seq)?,
        moment: moment_of(workspace, history, at)?,
        at,
        now,
    };
    let mut repository = source.repository(&mut other)?;
    check_place(&dir, &origin, repository.is_some())?;
    let branch = options.branch.as_deref();
    let (mut worktree, is_reserved) = match &repository {
        Some(it) => Some(Worktree::reserve(&it.common, &dir, branch, &it.state)?),
        None if branch.is_some() => return Err(ForkError::NoRepository.into()),
        None => None,
    }
    .unzip();
    // An agent that may not write to the repository gets a copy of it.
    let mut refused = None;
    if is_reserved == Some(false) {
        if dir.starts_with(&origin) {
            let (dir, closed) = (dir.into(), origin.join(".git").into());
            return Err(ForkError::MayNotWrite { dir, closed }.into());
        }
        (repository, refused) = (None, worktree.take());
    }
    let pending = PendingFork {
        id: ForkId(
            getrandom::u64()
                .map_err(std::io::Error::other)
                .context("cannot choose a number")?,
        ),
        dir: dir.clone().into(),
        source: (source.then.clone(), at),
        start: ForkStart {
            top: RelPath::root(),
            origin: RelPath::from_root(&origin).unwrap_or_default(),
            time: at.time,
            when: options.when.clone(),
            branch: worktree.as_ref().map(|it| it.branch.clone()),
            commit: repository.as_ref().and_then(|it| it.state.commit.clone()),
        },
        worktree,
    };
    let mut report = carry_out(source, &pending, repository, progress)?;
    report.is_cut_short = resolved.is_cut_short;
    report.has_own_repository = dir.join(".git").is_dir();
    if let Some(worktree) = refused.filter(|_| report.has_own_repository) {
        Git(dir.join(".git")).start_branch(&worktree.branch)?;
        report.branch = Some(worktree.branch);
    }
    report.conversation = conversation.bring(&origin, &dir);
    Ok(report)
}
