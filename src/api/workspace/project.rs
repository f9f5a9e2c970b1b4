//! A project: a repository with its worktrees and submodules, whichever stores have their history.

use std::path::{Path, PathBuf};

use super::handle::{Workspace, locate};
use crate::api::report::WorkName;
use crate::client::Client;
use crate::error::Result;
use crate::fork::put_aside::PutAside;
use crate::history::History;
use crate::location::{Location, shared_git_of};
use crate::store::{Layout, SessionId, StepSpan, WorkId};
use crate::sys::{RelPath, Timestamp};

/// One checkout of a project. It may be gone.
#[derive(Debug, Clone)]
pub(in crate::api) struct ProjectCheckout {
    pub location: Location,
    pub top: RelPath,
    /// What its store has of earlier times is another project's.
    since: Timestamp,
}

impl ProjectCheckout {
    fn new(location: &Location, top: RelPath) -> Self {
        let link = location.layout.project_link();
        Self {
            location: location.clone(),
            top,
            since: link.map_or(Timestamp(0), |link| link.since),
        }
    }

    pub fn place(&self) -> PathBuf {
        let place = self.location.place().join(self.top.as_path());
        place.components().collect()
    }

    pub fn is_in(&self, workspace: &Workspace) -> bool {
        self.location.layout == workspace.location().layout
    }

    pub fn was_in_project(&self, time: Timestamp) -> bool {
        time >= self.since
    }

    /// Its workspace, as seen from the directory `inside` it.
    pub fn open(&self, inside: &RelPath) -> Result<Workspace> {
        let dir = self.place().join(inside.as_path()).components().collect();
        Ok(Workspace::with(Client::open(self.location.clone())?, dir))
    }
}

#[derive(Debug)]
pub(in crate::api) struct Project {
    /// The one that the command is run in.
    pub here: ProjectCheckout,
    /// The current directory, from the top of that.
    pub inside: RelPath,
    pub others: Vec<ProjectCheckout>,
    /// The git directory that they share. Without one, the directory that was copied.
    pub repository: PathBuf,
    /// If not, the others have the same files as this one.
    pub is_in_submodule: bool,
}

/// Steps that did their work in another checkout.
pub(in crate::api) struct WorkElsewhere {
    pub checkout: ProjectCheckout,
    /// The checkout's history, if it has a store of its own.
    pub history: Option<History>,
    pub spans: Vec<StepSpan>,
}

impl Project {
    /// The checkouts of one store in which some steps changed files, first the one that they ran in.
    /// If they changed none, it is only that one.
    pub fn places_of(
        &self,
        (workspace, history): (&Workspace, &History),
        spans: &[StepSpan],
    ) -> Result<Vec<&ProjectCheckout>> {
        let all = std::iter::once(&self.here).chain(&self.others);
        let all = Vec::from_iter(all.filter(|it| it.is_in(workspace)));
        if all.len() == 1 {
            return Ok(all);
        }
        let holding = |path: &RelPath| {
            let above = all.iter().filter(|it| path.within(&it.top));
            above.max_by_key(|it| it.top.as_bytes().len()).copied()
        };
        let ran_in = spans
            .iter()
            .find_map(|it| holding(it.step.directory.as_ref()?));
        let mut places = Vec::new();
        for &checkout in &all {
            for span in spans {
                let (then, reach) = history.repositories().work_in(span, &checkout.top)?;
                let mut paths = reach
                    .iter()
                    .filter_map(|it| it.path.rebased(&then, &checkout.top));
                if paths.any(|path| holding(&path).is_some_and(|it| it.top == checkout.top)) {
                    places.push(checkout);
                    break;
                }
            }
        }
        places.sort_by_key(|place| ran_in.is_none_or(|it| it.top != place.top));
        places.extend(ran_in.filter(|_| places.is_empty()));
        Ok(places)
    }

    /// Whether all that some steps of this store did lies beyond its checkouts, as in one with a store of its own.
    pub fn is_all_beyond(
        &self,
        (workspace, history): (&Workspace, &History),
        spans: &[StepSpan],
    ) -> Result<bool> {
        let all = std::iter::once(&self.here).chain(&self.others);
        let (own, others): (Vec<_>, Vec<_>) = all.partition(|it| it.is_in(workspace));
        for checkout in own.iter().filter(|_| !others.is_empty()) {
            for span in spans {
                if !history
                    .repositories()
                    .work_in(span, &checkout.top)?
                    .1
                    .is_empty()
                {
                    return Ok(false);
                }
            }
        }
        Ok(!others.is_empty())
    }

    /// Where the work that `id` names was done, unless that is here, or nowhere in the project.
    pub fn elsewhere(
        &self,
        (workspace, history): (&Workspace, &History),
        id: WorkId,
    ) -> Result<Option<WorkElsewhere>> {
        if self.others.is_empty() {
            return Ok(None);
        }
        let Ok(spans) = history.steps().of(id) else {
            return self.in_other_store(workspace, id, None);
        };
        if let Some(session) = spans.iter().find_map(|span| span.step.session_id())
            && self.is_all_beyond((workspace, history), &spans)?
            && let Some(work) = self.in_other_store(workspace, id, Some(session))?
        {
            return Ok(Some(work));
        }
        let places = self.places_of((workspace, history), &spans)?;
        let is_here = places.iter().any(|it| it.top == self.here.top);
        let place = places.first().filter(|_| !is_here);
        Ok(place.map(|&checkout| WorkElsewhere {
            checkout: checkout.clone(),
            history: None,
            spans,
        }))
    }

    /// The first that has changed files for `id`, or else any that has it. If this store has it too, in
    /// `session`, only the former will do.
    fn in_other_store(
        &self,
        workspace: &Workspace,
        id: WorkId,
        session: Option<SessionId>,
    ) -> Result<Option<WorkElsewhere>> {
        // Each store numbers its own steps.
        if matches!(id, WorkId::Step(_) | WorkId::Steps(..)) {
            return Ok(None);
        }
        let mut stores = Vec::from_iter(self.others.iter().filter(|it| !it.is_in(workspace)));
        stores.dedup_by(|one, other| one.location.layout == other.location.layout);
        let mut idle = None;
        for store in stores {
            let Ok(other) = store.open(&RelPath::root()) else {
                continue;
            };
            let Ok(mut history) = other.snapshot() else {
                continue;
            };
            if let Some(removed) = PutAside::of(&store.location, &history)? {
                history = removed.history(&store.location)?;
            }
            if let Ok(spans) = history.steps().of(id)
                && store.was_in_project(history.steps().bounds(&spans[0])?.1.time)
                && (session.is_none() || spans[0].step.session_id() == session)
                && let Some(&checkout) = self.places_of((&other, &history), &spans)?.first()
            {
                let is_idle = self.is_all_beyond((&other, &history), &spans)?;
                let work = WorkElsewhere {
                    checkout: checkout.clone(),
                    history: Some(history),
                    spans,
                };
                if !is_idle {
                    return Ok(Some(work));
                }
                idle.get_or_insert(work);
            }
        }
        Ok(idle.filter(|_| session.is_none()))
    }
}

/// The git directory that the checkout at `top` shares with others, or would.
fn shared_git(history: &History, top: &RelPath) -> Result<Option<PathBuf>> {
    let (repositories, dot_git) = (history.repositories(), top.join(".git"));
    let is_dir = matches!(history.live_meta(&dot_git), Ok(Some(meta)) if meta.is_dir());
    let Some(private) = repositories.pointers(&dot_git)?.pop().filter(|_| !is_dir) else {
        return Ok(repositories.place_of(&dot_git).filter(|_| is_dir));
    };
    // A submodule's lies in that of its parent.
    let outermost = private.ancestors().filter(|it| it.ends_with(".git")).last();
    let bare = private.parent().filter(|all| all.ends_with("worktrees"));
    Ok(outermost.or(bare.and_then(Path::parent)).map(Into::into))
}

/// The checkouts of the git directory `git` that lie in the workspace which has that.
fn checkouts_beside(
    location: &Location,
    history: &History,
    git: &Path,
) -> Result<Vec<ProjectCheckout>> {
    let Some(inside) = location.relative(git) else {
        return Ok(Vec::new());
    };
    let mut tops = history.repositories().worktrees(&inside)?;
    // Another repository may have taken the path since.
    tops.retain(|top| !top.join(".git").exists() || shared_git_of(top).as_deref() == Some(git));
    let mut tops = Vec::from_iter(tops.iter().filter_map(|top| location.relative(top)));
    if inside.name() == ".git" {
        tops.push(inside.parent());
    } else if !history.is_live(&inside.join("HEAD")) {
        // It is no bare repository, but a directory that was forked.
        tops.push(inside);
    }
    Ok(tops
        .into_iter()
        .map(|top| ProjectCheckout::new(location, top))
        .collect())
}

impl Workspace {
    pub(in crate::api) fn project(&self, history: &History) -> Result<Project> {
        let location = self.location();
        let mut top = self.scope_top(history, &[])?;
        let git = shared_git(history, &top)?;
        if git.is_none() && !self.keeps_to_repository()? {
            top = RelPath::root();
        }
        let here = ProjectCheckout::new(location, top);
        let link = location
            .layout
            .project_link()
            .filter(|_| here.top.is_root());
        let repository = link.map(|link| link.repository).or(git);
        let repository = repository.unwrap_or_else(|| here.place());
        let mut others = checkouts_beside(location, history, &repository)?;
        for other in location
            .linked()
            .iter()
            .filter(|it| it.layout.has_sessions())
        {
            if other.relative(&repository).is_some() {
                let keeper = ProjectCheckout::new(other, RelPath::root()).open(&RelPath::root());
                if let Ok(history) = keeper.and_then(|keeper| keeper.snapshot()) {
                    others.extend(checkouts_beside(other, &history, &repository)?);
                }
            } else if (other.layout.project_link()).is_some_and(|it| it.repository == repository) {
                others.push(ProjectCheckout::new(other, RelPath::root()));
            }
        }
        let key = |it: &ProjectCheckout| (it.location.layout.dir.clone(), it.top.clone());
        others.retain(|other| key(other) != key(&here));
        others.sort_by_key(key);
        others.dedup_by_key(|it| key(it));
        let private = history
            .repositories()
            .pointers(&here.top.join(".git"))?
            .pop();
        let is_linked =
            |private: &Path| private.parent().is_some_and(|it| it.ends_with("worktrees"));
        Ok(Project {
            inside: self
                .here()
                .rebased(&here.top, &RelPath::root())
                .unwrap_or_default(),
            is_in_submodule: private.is_some_and(|private| !is_linked(&private)),
            here,
            others,
            repository,
        })
    }

    /// Where to ask about a prompt or a session: here, or in the other checkout that it worked in.
    pub fn of_work(self, name: Option<WorkName>) -> Result<Self> {
        let home = name.map(|name| self.home_of(&self.snapshot()?, name.0));
        Ok(home.transpose()?.flatten().unwrap_or(self))
    }

    /// If `when` names work that another store has: the same directory in its checkout, and `typed` there.
    pub(in crate::api) fn home_of_instant(
        &self,
        when: &str,
        typed: &Path,
    ) -> Result<Option<(Self, PathBuf)>> {
        let is_linked = Layout::new(self.location().layout.project_store()).has_been_linked_to();
        let history = (is_linked && self.successor.is_none()).then(|| self.snapshot());
        let Some(history) = history.transpose()? else {
            return Ok(None);
        };
        let Some(id) = history.instants().work_at(when)? else {
            return Ok(None);
        };
        let project = self.project(&history)?;
        let work = project.elsewhere((self, &history), id)?;
        let Some(WorkElsewhere { checkout, .. }) = work.filter(|it| it.history.is_some()) else {
            return Ok(None);
        };
        let path = match locate(&self.dir, typed)?.strip_prefix(project.here.place()) {
            Ok(inside) if typed.has_root() => checkout.place().join(inside),
            _ => typed.into(),
        };
        Ok(Some((checkout.open(&project.inside)?, path)))
    }

    /// The same directory in the project's other checkout that `id` did its work in, if this one's
    /// commands would not show that.
    pub(in crate::api) fn home_of(&self, history: &History, id: WorkId) -> Result<Option<Self>> {
        let project = self.project(history)?;
        match project.elsewhere((self, history), id)? {
            Some(work) if work.history.is_some() || self.keeps_to_repository()? => {
                work.checkout.open(&project.inside).map(Some)
            }
            _ => Ok(None),
        }
    }
}
