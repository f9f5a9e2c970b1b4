//! Lists a checkout's forks, and shows what one has changed.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::find::{Fork, checkout, git_dirs};
use super::remove::expire_removed_forks;
use crate::api::query::{Diff, DiffOptions};
use crate::api::report::{PathName, Report, Time, WorkName};
use crate::api::workspace::{Scope, View, Workspace, locate};
use crate::changes::Counts;
use crate::error::{Error, Result};
use crate::fork::worktree::Git;
use crate::history::{History, Selection};
use crate::store::{ForkEvent, ForkId};

#[derive(Debug, Serialize)]
pub struct ListedFork {
    pub directory: PathName,
    pub origin: PathName,
    /// The branch that it has checked out now.
    pub branch: Option<String>,
    /// The instant that it was made of, as it was named and as a time.
    pub when: String,
    pub time: Time,
    pub made: Time,
    /// When it was last merged, which is its base since.
    pub merged: Option<Time>,
    pub sessions: BTreeSet<WorkName>,
    /// Since its base. `None` if history no longer reaches back to that.
    pub counts: Option<Counts>,
    /// Whether a mount covers it.
    pub covered: bool,
}

impl Report for Vec<ListedFork> {}

fn listed(fork: &Fork, from: &Path) -> Result<ListedFork> {
    let (history, base) = (&fork.history, fork.base_from(from));
    let (selection, mut sessions) = (Selection::of([fork.workspace.here()]), BTreeSet::new());
    for span in history.steps().within(&selection, fork.began.seq) {
        sessions.extend(span?.step.session_id().map(WorkName::from));
    }
    let has_base = base.seq >= history.base.start.seq;
    let changes = has_base.then(|| fork.changes(base, History::NOW));
    Ok(ListedFork {
        directory: fork.dir().into(),
        origin: PathName(fork.origin()),
        branch: git_dirs(fork.dir()).and_then(|git| Git(git.own).branch()),
        when: fork.start.when.clone(),
        time: Time(fork.start.time),
        made: Time(fork.began.time),
        merged: (base != fork.began).then_some(Time(base.time)),
        sessions,
        counts: changes.transpose()?.as_deref().map(Counts::of),
        covered: fork.workspace.location().mount.is_some(),
    })
}

/// Where the forks are, or were, that have been made of the checkout or of anything in it.
fn made_of(workspace: &Workspace) -> Result<Vec<(ForkId, PathBuf)>> {
    let history = workspace.snapshot()?;
    expire_removed_forks(&history)?;
    let (within, records) = (checkout(workspace, &history, &[])?, history.forks()?);
    let mut forks = Vec::new();
    for record in &records {
        if let ForkEvent::Forked { top, at, to } = &record.event
            && history.last_name_of(top, at.seq)?.within(&within)
        {
            let here = records.iter().find_map(|other| match &other.event {
                ForkEvent::Began(start) if other.id == record.id => {
                    Some((&start.top, other.at.seq))
                }
                _ => None,
            });
            let now = here
                .map(|(top, seq)| history.last_name_of(top, seq))
                .transpose()?;
            forks.push((
                record.id,
                now.map_or(to.absolute(), |it| workspace.place_of(&it)),
            ));
        }
    }
    Ok(forks)
}

/// Oldest first. Inside a fork, they are those of its origin too, and forks of forks are among them.
pub fn list_forks(workspace: &Workspace) -> Result<Vec<ListedFork>> {
    let top = workspace.place_of(&checkout(workspace, &workspace.snapshot()?, &[])?);
    let origin = Fork::find(&top)?.and_then(|fork| Workspace::open(&fork.origin()).ok());
    let mut due = made_of(workspace)?;
    due.extend(
        origin
            .as_ref()
            .map(made_of)
            .transpose()?
            .unwrap_or_default(),
    );
    let (mut all, mut seen) = (Vec::new(), BTreeSet::new());
    while let Some((id, dir)) = due.pop() {
        if seen.insert(id.0)
            && let Some(fork) = Fork::find(&dir)?.filter(|fork| fork.id == id)
        {
            all.push(listed(&fork, &fork.origin())?);
            due.extend(made_of(&fork.workspace)?);
        }
    }
    all.sort_by_key(|fork| fork.made);
    Ok(all)
}

/// Paths are those of the fork, unless they lead into it by themselves.
fn diff_of(fork: Fork, from: &Path, options: &DiffOptions) -> Result<Diff> {
    let (base, workspace) = (fork.base_from(from), &fork.workspace);
    let mut changes = fork.changes(base, History::NOW)?;
    let scope = Scope::of_directory(workspace, &fork.history, &workspace.here(), base)?;
    let inside = |path: &PathBuf| {
        let whole = locate(from, path).ok();
        whole
            .filter(|it| it.starts_with(fork.dir()))
            .unwrap_or(path.clone())
    };
    let specs = workspace.specs(
        &fork.history,
        &Vec::from_iter(options.paths.iter().map(inside)),
    )?;
    let view = View::new(workspace, &fork.history, &scope);
    let (selection, unmatched) = (view.select_following(&specs)?, view.unmatched(&specs)?);
    changes.retain(|change| change.lies_in(&selection));
    let mut diff = Diff::since(fork.history, scope, base, changes, options.white_space);
    diff.unmatched = unmatched;
    Ok(diff)
}

/// For a word that `diff` has refused with `refusal`: what the fork of that name has changed since its base.
pub fn diff_of_fork(dir: &Path, options: &DiffOptions, refusal: Error) -> Result<Diff> {
    match Fork::find(&locate(dir, options.from.as_ref())?) {
        Ok(Some(fork)) if options.to.is_none() => diff_of(fork, dir, options),
        _ => Err(refusal),
    }
}
