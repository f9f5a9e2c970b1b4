//! What a remote has, and the record of that in `refs/remotes`. No revert or undo takes either back.

use std::collections::{BTreeSet, HashSet};

use crate::changes::{self, Difference, PathChange};
use crate::error::Result;
use crate::history::{History, Selection};
use crate::policy::git_files;
use crate::rewind::ask_git::git_lines;
use crate::rewind::commits::{Commit, commits_of, is_reflog, tips_of};
use crate::rewind::goal::{Goal, Target, Want};
use crate::store::{Event, Instant, Seq, StepKind, StepSpan};
use crate::sys::RelPath;
use crate::sys::clock::SECOND;
use crate::tree::{NOW, Split};

/// The words of git commands that write `refs/remotes` as a remote tells them.
const EXCHANGES: &[&str] = &["push", "fetch", "pull", "prune"];

/// What commands did to a repository that was there before them, and still is.
pub struct RepositoryChanges<'a> {
    pub history: &'a History,
    /// The directory that has its objects and refs.
    pub git: RelPath,
    pub before: Instant,
    pub changes: Vec<&'a PathChange>,
}

impl RepositoryChanges<'_> {
    /// The files that say what the remotes have.
    pub fn record(&self) -> [RelPath; 4] {
        ["refs/remotes", "logs/refs/remotes", "FETCH_HEAD", "shallow"].map(|it| self.git.join(it))
    }

    /// Whether the record changed because a remote did, and not as by `git remote remove` or `rm`.
    pub fn has_exchanged(&self) -> Result<bool> {
        let ([refs, logs, ..], index) = (self.record(), &self.history.index);
        for change in self.changes.iter().filter(|change| !change.is_dir()) {
            let size = |node: &Option<crate::tree::Node>| node.as_ref().map(|it| it.meta.size);
            if change.path.within(&logs)
                && matches!(change.difference, Difference::Added | Difference::Modified)
                && size(&change.after) > size(&change.before)
            {
                return Ok(true);
            }
            let is_ref = change.path.within(&refs) || change.path == self.packed_refs();
            let Some(id) = index.path_id(&change.path)?.filter(|_| is_ref) else {
                continue;
            };
            for entry in index.at_path(id, self.before.seq, Seq::END)? {
                let process = entry.change().map(|change| index.entry(change.by.process));
                if let Some(process) = process.transpose()?.flatten()
                    && let Event::Process { command, .. } = process.event
                    && let mut words = command.split(' ')
                    && words.next().is_some_and(|it| it.ends_with("git"))
                    && words.any(|word| EXCHANGES.contains(&word))
                {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    pub fn packed_refs(&self) -> RelPath {
        self.git.join("packed-refs")
    }

    /// `packed-refs` as it was, but for the remotes' refs. `None` if the commands left it alone.
    pub fn repacked(&self) -> Result<Option<Target>> {
        let (history, path) = (self.history, self.packed_refs());
        let live = history.node(&path, history.instants().resolve("now")?);
        let is_changed = self.changes.iter().any(|change| change.path == path);
        let Some(live) = live.split()?.ok().flatten().filter(|_| is_changed) else {
            return Ok(None);
        };
        let [then, now] = [self.before, NOW].map(|at| history.file_at(&path, at));
        let [then, now] = [then?, now?].map(Option::unwrap_or_default);
        let (want, deep) = (
            Want::edited(&live, git_files::with_remotes_of(&then, &now)),
            false,
        );
        Ok(Some(Target { path, want, deep }))
    }

    /// The commits that remote refs have been set to since, each with the message of the reflog.
    fn exchanged(&self) -> Vec<(Commit, String)> {
        let since = format!("--since=@{} +0000", self.before.time.0 / SECOND);
        let format = "--format=%H%x00%s%x00%gs";
        let list = [
            "log",
            "-g",
            "--remotes",
            "--no-show-signature",
            &since,
            format,
        ];
        let entry = |line: &String| {
            let mut fields = line.split('\0').map(str::to_owned);
            let (id, subject) = (fields.next()?, fields.next()?);
            Some((Commit { id, subject }, fields.next()?))
        };
        let lines = git_lines(self.history, &self.git, &list, "").unwrap_or_default();
        lines.iter().filter_map(entry).collect()
    }

    /// The commits that they made or merged, and that a remote has.
    pub fn pushed(&self) -> Result<Vec<Commit>> {
        let (history, record, table) = (self.history, self.record(), self.git.join("reftable"));
        let (mut made, mut tips) = (Vec::new(), HashSet::new());
        for change in &self.changes {
            if is_reflog(&change.path) && !change.path.within_any(&record) {
                made.extend(commits_of(history, change)?);
                tips.extend(tips_of(history, change)?);
            }
        }
        // It holds the remotes' refs and all others in the same files.
        let has_table = self.changes.iter().any(|it| it.path.within(&table));
        if tips.is_empty() && !has_table {
            return Ok(Vec::new());
        }
        let input: String = made.iter().map(|it| format!("{}\n", it.id)).collect();
        let list = ["rev-list", "--stdin", "--not", "--remotes"];
        match git_lines(history, &self.git, &list, &input) {
            Some(unpushed) => made.retain(|commit| !unpushed.contains(&commit.id)),
            None if self.has_exchanged()? => {}
            None => made.clear(),
        }
        let is_push = |(commit, message): &(Commit, String)| {
            message == "update by push" && (has_table || tips.contains(&commit.id))
        };
        made.extend(self.exchanged().into_iter().filter(is_push).map(|it| it.0));
        Ok(made)
    }
}

/// The git directories that hold some of `paths`, and were there `before`.
fn repositories_of<'p>(
    history: &History,
    paths: impl Iterator<Item = &'p RelPath>,
    before: Instant,
) -> BTreeSet<RelPath> {
    let dirs = BTreeSet::from_iter(
        paths
            .filter(|it| it.in_git_dir())
            .map(|it| it.parent().join("HEAD")),
    );
    let mut all = BTreeSet::from_iter(
        dirs.iter()
            .filter_map(|it| history.repositories().git_holding(it)),
    );
    all.retain(|git| matches!(history.node(&git.join("HEAD"), before), Ok(Some(_))));
    all
}

/// Whether a step has done no more than a fetch or a push does.
pub fn is_only_exchange(history: &History, span: &StepSpan) -> Result<bool> {
    let reach = history.steps().reach(span, &[RelPath::root()])?;
    if span.step.kind != StepKind::Command || !reach.iter().all(|it| it.path.in_git_dir()) {
        return Ok(false);
    }
    let (before, mut all) = (
        history.steps().bounds(span)?.0,
        changes::of_reach(history, reach)?,
    );
    all.retain(|change| !change.is_dir() && !change.refreshes_index(history));
    let mut rest = Vec::from_iter(&all);
    for git in repositories_of(history, all.iter().map(|it| &it.path), before) {
        let (objects, fetched) = (git.join("objects"), git.join("FETCH_HEAD"));
        let changes = Vec::from_iter(&all);
        let repository = RepositoryChanges {
            history,
            git,
            before,
            changes,
        };
        if repository.has_exchanged()? || all.iter().any(|it| it.path == fetched) {
            let record = repository.record();
            rest.retain(|it| {
                let is_fetched = it.path.within(&objects) && it.after.is_some();
                !it.path.within_any(&record) && !is_fetched
            });
        }
    }
    Ok(rest.is_empty() && !all.is_empty())
}

/// Has the `goal` of undoing a step leave the record of what remotes have, and the objects that this
/// needs, if they have been talked to since it began. Returns the step's commits that a remote has.
pub fn keep_remotes(history: &History, span: &StepSpan, goal: &mut Goal) -> Result<Vec<Commit>> {
    let (before, after) = history.steps().bounds(span)?;
    // What a restore itself did to the record is no news from a remote.
    let since = if span.step.kind == StepKind::Command {
        before
    } else {
        after
    };
    let mut pushed = Vec::new();
    for git in repositories_of(history, goal.targets.iter().map(|it| &it.path), before) {
        let (objects, whole) = (git.join("objects"), Selection::of([git.clone()]));
        let mut repository = RepositoryChanges {
            history,
            git,
            before: since,
            changes: Vec::new(),
        };
        let (record, packed) = (repository.record(), repository.packed_refs());
        let selection = Selection::of(record.iter().chain([&packed]).cloned());
        let later = changes::between(history, since, NOW, &selection)?;
        repository.changes = Vec::from_iter(&later);
        if !repository.has_exchanged()? {
            continue;
        }
        let own = changes::of_step(history, span, &whole)?;
        (repository.before, repository.changes) = (before, Vec::from_iter(&own));
        pushed.extend(repository.pushed()?);
        let repacked = repository.repacked()?;
        let spared = record.into_iter().chain(repacked.as_ref().map(|_| packed));
        goal.spare(history, &Vec::from_iter(spared))?;
        let is_new_object = |target: &Target| {
            let was = target
                .want
                .origin()
                .map(|(from, at)| history.node(from, at));
            target.path.within(&objects) && matches!(was, Some(Ok(None)))
        };
        goal.targets.retain(|target| !is_new_object(target));
        goal.targets.extend(repacked);
    }
    let mut seen = HashSet::new();
    pushed.retain(|commit| seen.insert(commit.id.clone()));
    Ok(pushed)
}
