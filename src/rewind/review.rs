//! What someone should know before a plan is carried out.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use super::{Goal, Plan, Verb};
use crate::error::Result;
use crate::history::{History, Selection};
use crate::store::{Instant, Seq, SessionId, StepId, StepSpan};
use crate::sys::RelPath;

/// The reflog messages of operations that make a commit.
const MAKES_COMMIT: &[&str] = &[
    "commit",
    "merge",
    "cherry-pick",
    "revert",
    "am",
    "rebase",
    "pull",
];

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Commit {
    pub id: String,
    pub subject: String,
}

#[derive(Debug, Default)]
pub struct Cautions {
    /// Commits that the repository will no longer know of.
    pub commits: Vec<Commit>,
    /// Lock files that come back inside `.git`, and will stop git until they are deleted.
    pub locks: Vec<RelPath>,
    /// Whose steps are taken back.
    pub actors: BTreeMap<String, Vec<StepId>>,
    pub sessions: BTreeSet<SessionId>,
}

/// The commits that the reflog at `path` has gained since `at`.
pub fn commits_since(history: &History, path: &RelPath, at: Instant) -> Result<Vec<Commit>> {
    let former = history
        .origin(path, at)?
        .filter(|_| matches!(history.node(path, at), Ok(None)));
    commits_between(
        history,
        [(former.as_ref().unwrap_or(path), at), (path, History::NOW)],
    )
}

/// The commits that the second version of a reflog has and the first has not.
pub fn commits_between(
    history: &History,
    versions: [(&RelPath, Instant); 2],
) -> Result<Vec<Commit>> {
    let [then, now] =
        versions.map(|(path, at)| history.file_at(path, at).map(Option::unwrap_or_default));
    let (then, now) = (then?, now?);
    let (then, now) = (
        String::from_utf8_lossy(&then),
        String::from_utf8_lossy(&now),
    );
    let new_id = |line: &str| line.split(' ').nth(1).map(str::to_owned);
    let known: HashSet<String> = then.lines().filter_map(new_id).collect();
    let commit = |line: &str| {
        let (action, subject) = line.split_once('\t')?.1.split_once(": ")?;
        let makes_commit = MAKES_COMMIT.iter().any(|verb| action.starts_with(verb))
            && !action.ends_with("(start)")
            && subject != "Fast-forward";
        Some(Commit {
            id: new_id(line).filter(|id| makes_commit && !known.contains(id))?,
            subject: subject.to_owned(),
        })
    };
    Ok(now.lines().filter_map(commit).collect())
}

pub fn is_reflog(path: &RelPath) -> bool {
    path.names()
        .skip_while(|name| *name != ".git")
        .any(|name| name == "logs")
        && path.name() != "stash"
}

pub fn cautions(history: &History, goal: &Goal, plan: &Plan) -> Result<Cautions> {
    let mut cautions = Cautions::default();
    let Some(at) = goal.targets.iter().map(|target| target.want.at()).min() else {
        return Ok(cautions);
    };
    let mut seen = HashSet::new();
    for (path, verb) in plan.summary.iter().filter(|(path, _)| path.in_git_dir()) {
        if *verb == Verb::Create && path.as_bytes().ends_with(b".lock") {
            cautions.locks.push(path.clone());
        } else if is_reflog(path) && *verb != Verb::Create {
            cautions.commits.extend(
                commits_since(history, path, at)?
                    .into_iter()
                    .filter(|commit| seen.insert(commit.id.clone())),
            );
        }
    }

    let planned: BTreeSet<&RelPath> = plan
        .paths()
        .filter(|path| !(path.in_git_dir() && path.name() == "index"))
        .collect();
    let common = planned
        .iter()
        .map(|path| (*path).clone())
        .reduce(|common, path| common.common_ancestor(&path));
    let near = Selection {
        is_named: true,
        ..Selection::of(common)
    };
    let spans = history
        .steps_in(&near, at.seq)
        .collect::<Result<Vec<_>>>()?;
    let worker = |span: &StepSpan| (span.step.actor.clone(), span.step.session_id());
    // With one actor there is nothing to point out, and no need to read its steps.
    let is_alone = spans.iter().all(|span| worker(span) == worker(&spans[0]));
    for span in if is_alone {
        spans
    } else {
        touching(history, spans, at.seq, |path| planned.contains(path))?
    } {
        cautions.sessions.extend(span.step.session_id());
        cautions
            .actors
            .entry(span.step.actor)
            .or_default()
            .push(span.step.id);
    }
    Ok(cautions)
}

/// Those of `spans` that changed a path after `since` for which `matters` holds.
pub fn touching(
    history: &History,
    spans: Vec<StepSpan>,
    since: Seq,
    matters: impl Fn(&RelPath) -> bool,
) -> Result<Vec<StepSpan>> {
    let mut found = Vec::new();
    for span in spans {
        let mut touches = false;
        history.index.of_step(&span, |entry| {
            touches = touches
                || (entry.seq > since
                    && entry.change().is_some_and(|change| matters(&change.path)));
            Ok(())
        })?;
        found.extend(touches.then_some(span));
    }
    Ok(found)
}
