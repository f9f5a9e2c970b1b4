//! Takes what steps staged out of a git index that must otherwise stay as it is.
//!
//! Invariant: an entry changes only if it is still as a step left it, and is in no later commit.

use std::collections::{BTreeMap, BTreeSet};

use crate::changes::PathChange;
use crate::error::Result;
use crate::history::{History, read_index};
use crate::policy::git_index::{self, Staging};
use crate::rewind::ask_git::ask_git;
use crate::rewind::goal::{Target, Want};
use crate::sys::{RelPath, Timestamp};
use crate::tree::{Node, Split};

/// The entries of each name. One in conflict has several.
type Entries = BTreeMap<Vec<u8>, Vec<Staging>>;

fn by_name(all: Vec<Staging>) -> Entries {
    let mut entries = Entries::new();
    for entry in all {
        entries.entry(entry.name.clone()).or_default().push(entry);
    }
    entries
}

pub fn is_index(path: &RelPath) -> bool {
    path.in_git_dir() && path.name() == "index"
}

/// Takes the change from `before` to `after` out of `draft`. `heads` are HEAD's entries then and now,
/// if it has moved.
fn take_back(draft: &mut Entries, [before, after]: [&Entries; 2], heads: Option<&[Entries; 2]>) {
    for name in BTreeSet::from_iter(before.keys().chain(after.keys())) {
        let (old, new) = (before.get(name), after.get(name));
        if old == new || draft.get(name) != new {
            continue;
        }
        let wanted = match heads.map(|heads| heads.each_ref().map(|head| head.get(name))) {
            // The merge that it was a conflict of is over.
            Some([_, now]) if old.is_some_and(|old| old[0].stage != 0) => now,
            Some([then, now]) if then != now => now,
            _ => old,
        };
        match wanted {
            Some(wanted) => draft.insert(name.clone(), wanted.clone()),
            None => draft.remove(name),
        };
    }
}

/// Whether the index has `name` as a directory, or one of its directories as a file.
fn collides(entries: &Entries, name: &[u8]) -> bool {
    let dir = [name, b"/"].concat();
    let below = entries.range(dir.clone()..).next();
    below.is_some_and(|(other, _)| other.starts_with(&dir))
        || memchr::memchr_iter(b'/', name).any(|end| entries.contains_key(&name[..end]))
}

struct LiveIndex<'a> {
    history: &'a History,
    git: RelPath,
}

impl LiveIndex<'_> {
    fn entries(&self, version: Option<&Node>) -> Option<Entries> {
        let read = |node: &Node| read_index(&self.history.at(node.at), node, git_index::read);
        version.map_or(Some(Vec::new()), read).map(by_name)
    }

    fn entries_of_commit(&self, commit: Option<&str>) -> Option<Entries> {
        let Some(commit) = commit else {
            return Some(Entries::new());
        };
        let list = ["ls-tree", "-r", "-z", "--full-tree", commit];
        let listed = ask_git(self.history, &self.git, &list, "")?;
        let lines = listed.split(|&byte| byte == 0).filter(|it| !it.is_empty());
        Option::from_iter(lines.map(Staging::from_tree_line)).map(by_name)
    }

    /// Those of the entries' objects that `git gc` has dropped.
    fn missing<'e>(&self, entries: impl Iterator<Item = &'e Staging>) -> Option<BTreeSet<String>> {
        let blobs = entries.filter(|entry| !entry.is_submodule() && !entry.is_intended);
        let input: String = blobs.map(|entry| entry.object_name() + "\n").collect();
        if input.is_empty() {
            return Some(BTreeSet::new());
        }
        let check = ["cat-file", "--batch-check"];
        let answer = String::from_utf8(ask_git(self.history, &self.git, &check, &input)?).ok()?;
        let missing = answer.lines().filter_map(|it| it.strip_suffix(" missing"));
        Some(missing.map(Into::into).collect())
    }

    /// `changes` are oldest first, each with the commit that HEAD was at before it.
    fn without(
        &self,
        live: &Node,
        head: Option<&str>,
        changes: &[(&PathChange, Option<String>)],
    ) -> Option<Vec<u8>> {
        let now = self.entries(Some(live))?;
        let mut draft = now.clone();
        for (change, then) in changes.iter().rev() {
            let [before, after] = [&change.before, &change.after].map(Option::as_ref);
            let heads = match then.as_deref() {
                then if then == head => None,
                then => Some([self.entries_of_commit(then)?, self.entries_of_commit(head)?]),
            };
            let versions = [&self.entries(before)?, &self.entries(after)?];
            take_back(&mut draft, versions, heads.as_ref());
        }
        let mut edits = Entries::new();
        for name in BTreeSet::from_iter(now.keys().chain(draft.keys())) {
            let wanted = draft.get(name);
            if wanted != now.get(name) && !(wanted.is_some() && collides(&draft, name)) {
                edits.insert(name.clone(), wanted.cloned().unwrap_or_default());
            }
        }
        let missing = self.missing(edits.values().flatten())?;
        edits.retain(|_, all| all.iter().all(|it| !missing.contains(&it.object_name())));
        let rewrite =
            |file: &_| git_index::rewritten(file, &edits, Timestamp::saturating(live.meta.mtime));
        (!edits.is_empty()).then(|| read_index(&self.history.at(live.at), live, rewrite))?
    }
}

/// The index without what `changes` to it staged, if that is another. They are oldest first.
pub fn unstage(history: &History, changes: &[&PathChange]) -> Result<Option<Target>> {
    let (path, at) = (&changes[0].path, history.instants().resolve("now")?);
    let Ok(Some(live)) = history.node(path, at).split()? else {
        return Ok(None);
    };
    let (git, repositories) = (path.parent(), history.repositories());
    let mut with_heads = Vec::new();
    for &change in changes {
        // An index that the step made had no version before, and its repository no commit.
        let head = change
            .before
            .as_ref()
            .map(|it| repositories.head(&git, it.at));
        with_heads.push((change, head.transpose()?.flatten()));
    }
    // A reftable is for git to read.
    let head = repositories.head(&git, at)?.or_else(|| {
        let named = ask_git(history, &git, &["rev-parse", "-q", "--verify", "HEAD"], "")?;
        String::from_utf8(named.trim_ascii().into()).ok()
    });
    let bytes = LiveIndex { history, git }.without(&live, head.as_deref(), &with_heads);
    Ok(bytes.map(|bytes| Target {
        path: path.clone(),
        want: Want::edited(&live, bytes),
        deep: false,
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each word is a name and a version, such as `a1`.
    fn entries(words: &str) -> Entries {
        let line = |word: &str| format!("100644 blob {}\t{}", word[1..].repeat(40), &word[..1]);
        let entry = |word| Staging::from_tree_line(line(word).as_bytes()).unwrap();
        by_name(words.split_whitespace().map(entry).collect())
    }

    #[test]
    fn only_entries_that_are_still_the_steps_own_go_back() {
        for (before, after, now, heads, wanted) in [
            ("a1", "a2 b1", "a2 b1 c1", None, "a1 c1"),
            ("a1", "a2", "a3", None, "a3"),
            ("a1 b2", "b1", "b1 c1", None, "a1 b2 c1"),
            ("a1", "a2 b1", "a2 b1", Some(["a1", "a2"]), "a2"),
            ("a1", "a3", "a3", Some(["a1", "a2"]), "a2"),
            ("a1 b1", "b2", "b2", Some(["a1 b1", "b1"]), "b1"),
        ] {
            let (mut draft, heads) = (entries(now), heads.map(|heads| heads.map(entries)));
            take_back(
                &mut draft,
                [&entries(before), &entries(after)],
                heads.as_ref(),
            );
            assert_eq!(draft, entries(wanted), "{before} to {after}, now {now}");
        }
    }
}
