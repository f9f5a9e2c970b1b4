//! The commits that steps have made, and those that a plan takes out of a repository.

use std::collections::{BTreeMap, HashSet};

use super::ask_git::git_lines;
use super::goal::{Goal, Want};
use super::plan::{Plan, Verb};
use crate::changes::PathChange;
use crate::error::Result;
use crate::history::History;
use crate::sys::RelPath;
use crate::tree::Node;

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

pub fn is_reflog(path: &RelPath) -> bool {
    path.names()
        .skip_while(|name| *name != ".git")
        .any(|name| name == "logs")
        && path.name() != "stash"
}

fn text(bytes: Option<Vec<u8>>) -> String {
    String::from_utf8_lossy(&bytes.unwrap_or_default()).into_owned()
}

/// What a line of a reflog sets its ref to.
fn new_id(line: &str) -> Option<&str> {
    line.split(' ').nth(1)
}

/// The commits that the second version of a reflog has and the first has not.
fn gained(then: &str, now: &str) -> Vec<Commit> {
    let makes_commit = |action: &str| MAKES_COMMIT.iter().any(|verb| action.starts_with(verb));
    gained_by(makes_commit, then, now)
}

/// All commits that a reflog records.
pub fn made_in(reflog: &str) -> Vec<Commit> {
    gained("", reflog)
}

/// Those that are no copy of another.
pub fn written_in(reflog: &str) -> Vec<Commit> {
    gained_by(
        |action| matches!(action, "commit" | "commit (amend)"),
        "",
        reflog,
    )
}

fn gained_by(counts: impl Fn(&str) -> bool, then: &str, now: &str) -> Vec<Commit> {
    let known: HashSet<&str> = then.lines().filter_map(new_id).collect();
    let commit = |line: &str| {
        let (action, subject) = line.split_once('\t')?.1.split_once(": ")?;
        let makes_commit =
            counts(action) && !action.ends_with("(start)") && subject != "Fast-forward";
        Some(Commit {
            id: new_id(line)
                .filter(|id| makes_commit && !known.contains(id))?
                .into(),
            subject: subject.to_owned(),
        })
    };
    now.lines().filter_map(commit).collect()
}

fn versions(history: &History, change: &PathChange) -> Result<[String; 2]> {
    let read = |node: &Option<Node>| match node {
        Some(node) => history.file_at(&node.path, node.at).map(text),
        None => Ok(String::new()),
    };
    Ok([read(&change.before)?, read(&change.after)?])
}

/// The commits that a change to a reflog records.
pub fn commits_of(history: &History, change: &PathChange) -> Result<Vec<Commit>> {
    versions(history, change).map(|[then, now]| gained(&then, &now))
}

/// The ids of the commits that it takes its ref to for the first time, whoever made them.
pub fn tips_of(history: &History, change: &PathChange) -> Result<Vec<String>> {
    let versions = versions(history, change)?;
    let [then, now] =
        (versions.each_ref()).map(|it| HashSet::<_>::from_iter(it.lines().filter_map(new_id)));
    Ok(now.difference(&then).map(|&id| id.into()).collect())
}

/// What a file that the plan changes will hold.
fn wanted_text(history: &History, goal: &Goal, path: &RelPath) -> Result<String> {
    let covering = goal.targets.iter().filter(|target| target.covers(path));
    let Some(target) = covering.max_by_key(|target| target.path.as_bytes().len()) else {
        return Ok(String::new());
    };
    let source = history.source();
    Ok(text(match (&target.want, target.want.origin()) {
        (Want::Edited { bytes, .. }, _) => Some(bytes.clone()),
        (_, Some((from, at))) => {
            source.file_at(&path.rebased(&target.path, from).unwrap_or_default(), at)?
        }
        (_, None) => None,
    }))
}

/// The commits that the plan takes out of a reflog, and that no branch or tag has afterwards.
pub fn lost_commits(history: &History, goal: &Goal, plan: &Plan) -> Result<Vec<Commit>> {
    let (mut by_git, mut seen) = (BTreeMap::<RelPath, Vec<Commit>>::new(), HashSet::new());
    for (path, verb) in plan.summary.iter().filter(|(path, _)| is_reflog(path)) {
        let now = text(history.file_at(path, History::NOW)?);
        if matches!(verb, Verb::Modify | Verb::Remove) && !now.is_empty() {
            let commits = gained(&wanted_text(history, goal, path)?, &now).into_iter();
            let git = history.repositories().git_holding(path).unwrap_or_default();
            let commits = commits.filter(|it| seen.insert(it.id.clone()));
            by_git.entry(git).or_default().extend(commits);
        }
    }
    let mut lost = Vec::new();
    by_git.retain(|_, commits| !commits.is_empty());
    for (git, mut commits) in by_git {
        if let Some(unreached) = unreached(history, goal, plan, &git, &commits)? {
            let is_removed = |id: &str| {
                let (fan, rest) = id.split_at_checked(2).unwrap_or_default();
                plan.summary.get(&git.join("objects").join(fan).join(rest)) == Some(&Verb::Remove)
            };
            commits.retain(|commit| unreached.contains(&commit.id) || is_removed(&commit.id));
        }
        lost.append(&mut commits);
    }
    Ok(lost)
}

/// The ids of those `commits` that no ref will lead to. `None` if git cannot say.
fn unreached(
    history: &History,
    goal: &Goal,
    plan: &Plan,
    git: &RelPath,
    commits: &[Commit],
) -> Result<Option<HashSet<String>>> {
    let list_refs = ["for-each-ref", "--format=%(objectname) %(refname)"];
    let Some(refs) = git_lines(history, git, &list_refs, "") else {
        return Ok(None);
    };
    let packed = git.join("packed-refs");
    let is_planned = |path: &RelPath| plan.summary.contains_key(path);
    let stays = |name: &str| {
        let loose = git.join(name);
        let is_loose = history.is_live(&loose);
        !is_planned(if is_loose { &loose } else { &packed }) && !is_planned(&loose)
    };
    let staying = refs
        .iter()
        .filter_map(|line| line.split_once(' '))
        .filter(|(_, name)| stays(name));
    let mut tips: Vec<String> = staying.map(|(id, _)| id.into()).collect();
    for path in plan.summary.keys() {
        if path.within(&git.join("refs")) || *path == packed {
            let wanted = wanted_text(history, goal, path)?;
            tips.extend(wanted.split_whitespace().map(Into::into));
        }
    }
    let ids = commits
        .iter()
        .map(|commit| ("", &commit.id))
        .chain(tips.iter().map(|id| ("^", id)));
    let input: String = ids
        .filter(|(_, id)| id.len() >= 40 && id.bytes().all(|digit| digit.is_ascii_hexdigit()))
        .map(|(not, id)| format!("{not}{id}\n"))
        .collect();
    let list = ["rev-list", "--ignore-missing", "--stdin"];
    Ok(git_lines(history, git, &list, &input).map(HashSet::from_iter))
}
