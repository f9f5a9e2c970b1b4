//! Takes what steps staged out of a git index that must otherwise stay as it is.
//!
//! Invariant: only what a step staged goes, and only if it is in no later commit. From a file that has
//! been staged again, that is the step's lines.

use std::collections::{BTreeMap, BTreeSet};

use super::blobs::Blobs;
use crate::changes::PathChange;
use crate::error::Result;
use crate::history::{History, read_index};
use crate::lines::merge::{OnConflict, merge_text, with_part_in};
use crate::lines::{differ_only_in_layout, is_blank};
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
/// if it has moved. Returns the names that have been staged again, which it leaves.
fn take_back<'e>(
    draft: &mut Entries,
    [before, after]: [&'e Entries; 2],
    heads: Option<&[Entries; 2]>,
) -> Vec<&'e Vec<u8>> {
    let mut restaged = Vec::new();
    for name in BTreeSet::from_iter(before.keys().chain(after.keys())) {
        let (old, new) = (before.get(name), after.get(name));
        if old == new || draft.get(name) != new {
            restaged.extend((old != new && draft.get(name) != old).then_some(name));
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
    restaged
}

/// What an entry that has been staged again comes to.
#[derive(Default)]
struct Restaged {
    /// `None` if it stays as it is.
    replacement: Option<Option<Staging>>,
    /// Some of the step's lines stay, since later ones overlap them.
    has_conflict: bool,
}

/// Takes the change from `old` to `new` out of `now`, but for what has been `committed` since.
fn take_lines_back(
    blobs: &mut Blobs<'_>,
    [old, committed]: [Option<&Staging>; 2],
    [new, now]: [&Staging; 2],
    choice: OnConflict,
) -> Option<Restaged> {
    if committed == Some(now) || (old.is_none() && committed.is_some()) {
        return None;
    }
    let (after, ours) = (blobs.text(new)?, blobs.text(now)?);
    let old = old.filter(|old| !old.is_intended);
    let mut before = old.map_or(Some(Vec::new()), |old| blobs.text(old))?;
    if let Some(committed) = committed {
        before = with_part_in([&before, &after], &blobs.text(committed)?);
    }
    let is_theirs = choice == OnConflict::Theirs;
    let (replacement, has_conflict) = (Some(None), false);
    if old.is_none() && differ_only_in_layout(&after, &ours) {
        return Some(Restaged {
            replacement,
            has_conflict,
        });
    } else if old.is_none() && !is_theirs {
        return Some(Restaged {
            replacement: None,
            has_conflict: true,
        });
    }
    let way = if is_theirs { choice } else { OnConflict::Ours };
    let merged = merge_text([&after, &ours, &before], &[], way, "");
    if old.is_none() && is_blank(&merged.text) {
        return Some(Restaged {
            replacement,
            has_conflict,
        });
    }
    let mode = committed
        .or(old)
        .filter(|_| now.mode == new.mode && old.is_some_and(|it| it.mode != new.mode));
    let mode = mode.unwrap_or(now).mode;
    Some(Restaged {
        has_conflict: !is_theirs && !merged.overlaps.is_empty(),
        replacement: Some(Some(Staging {
            mode,
            ..blobs.add(now, merged.text)?
        })),
    })
}

/// The files that take what steps staged out of an index.
#[derive(Default)]
pub struct Unstaged {
    pub targets: Vec<Target>,
    /// The names under which some of it stays staged, although nobody has chosen that.
    pub left: BTreeSet<Vec<u8>>,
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
    choice: OnConflict,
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
    ) -> Option<Unstaged> {
        let now = self.entries(Some(live))?;
        let (mut blobs, mut left) = (Blobs::new(self.history, self.git.clone()), BTreeSet::new());
        let mut draft = now.clone();
        for (change, then) in changes.iter().rev() {
            let [before, after] = [&change.before, &change.after].map(Option::as_ref);
            let heads = match then.as_deref() {
                then if then == head => None,
                then => Some([self.entries_of_commit(then)?, self.entries_of_commit(head)?]),
            };
            let versions = [&self.entries(before)?, &self.entries(after)?];
            for name in take_back(&mut draft, versions, heads.as_ref()) {
                let entry = |entries: &Entries| entries.get(name).map(|all| all[0].clone());
                let ([old, new], now) = (versions.map(entry), entry(&draft));
                let committed = heads.as_ref().map(|heads| heads.each_ref().map(entry));
                let committed =
                    committed.and_then(|[then, now]| now.filter(|it| Some(it) != then.as_ref()));
                let Some((new, now)) = new.zip(now) else {
                    continue;
                };
                let sides = [old.as_ref(), committed.as_ref()];
                let merged = take_lines_back(&mut blobs, sides, [&new, &now], self.choice)
                    .unwrap_or_default();
                if merged.has_conflict && self.choice != OnConflict::Ours {
                    left.insert(name.clone());
                }
                match merged.replacement {
                    Some(Some(entry)) => _ = draft.insert(name.clone(), vec![entry]),
                    Some(None) => _ = draft.remove(name),
                    None => {}
                }
            }
        }
        let mut edits = Entries::new();
        for name in BTreeSet::from_iter(now.keys().chain(draft.keys())) {
            let wanted = draft.get(name);
            if wanted != now.get(name) && !(wanted.is_some() && collides(&draft, name)) {
                edits.insert(name.clone(), wanted.cloned().unwrap_or_default());
            }
        }
        let (mut missing, mut targets) = (self.missing(edits.values().flatten())?, Vec::new());
        missing.retain(|name| {
            blobs
                .target(name, live)
                .map(|it| targets.push(it))
                .is_none()
        });
        edits.retain(|_, all| all.iter().all(|it| !missing.contains(&it.object_name())));
        let rewrite =
            |file: &_| git_index::rewritten(file, &edits, Timestamp::saturating(live.meta.mtime));
        if !edits.is_empty() {
            let bytes = read_index(&self.history.at(live.at), live, rewrite)?;
            targets.push(Target {
                path: live.path.clone(),
                want: Want::edited(live, bytes),
                deep: false,
            });
        }
        Some(Unstaged { targets, left })
    }
}

/// Takes out what `changes` to an index staged. They are oldest first.
pub fn unstage(history: &History, changes: &[&PathChange], choice: OnConflict) -> Result<Unstaged> {
    let (path, at) = (&changes[0].path, history.instants().resolve("now")?);
    let Ok(Some(live)) = history.node(path, at).split()? else {
        return Ok(Unstaged::default());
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
    let index = LiveIndex {
        history,
        git,
        choice,
    };
    Ok(index
        .without(&live, head.as_deref(), &with_heads)
        .unwrap_or_default())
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
