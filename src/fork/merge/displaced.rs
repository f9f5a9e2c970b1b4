//! Renames that a list of changes hides, because the old name has been used again or the new one was in use.
//!
//! Editors and tools rename a file aside to save it, so a name stands for the same file as long as it has
//! much the same lines.

use std::collections::{HashMap, HashSet};

use crate::changes::{Difference, PathChange};
use crate::error::Result;
use crate::history::History;
use crate::store::{Op, Seq};
use crate::sys::RelPath;
use crate::tree::Node;

/// Whether `new` has at least half of the lines of `old`.
fn is_alike(old: &[u8], new: &[u8]) -> bool {
    let [old, new] = [old, new].map(|text| {
        let lines = text.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii);
        HashSet::<_>::from_iter(lines.filter(|line| !line.is_empty()))
    });
    old.intersection(&new).count() * 2 >= old.len()
}

/// Whether `new` has next to none of the words of `old`, so that no change to `old` is about it.
pub(super) fn is_rewritten(old: &[u8], new: &[u8]) -> bool {
    let [old, new] = [old, new].map(|text| {
        let words = text.split(|byte| byte.is_ascii() && !byte.is_ascii_alphanumeric());
        HashSet::<_>::from_iter(words.filter(|word| !word.is_empty()))
    });
    old.len() >= 5 && old.intersection(&new).count() * 10 < old.len()
}

/// Whether `new`, which has the name of the file `old`, is another file and no later version of it.
pub(super) fn is_displaced(history: &History, old: &Node, new: &Node) -> bool {
    let text = |node| history.text(Some(node)).ok().flatten();
    old.is_file()
        && new.is_file()
        && !old.meta.same_inode(&new.meta)
        && !text(old)
            .zip(text(new))
            .is_some_and(|(old, new)| is_alike(&old, &new))
}

/// Where the renames up to `until` have taken a file, by the present names of directories. `None` if
/// that is its own name, or one like `a.orig`, which only keeps a copy.
pub(super) fn new_place(history: &History, file: &Node, until: Seq) -> Result<Option<RelPath>> {
    let (renames, mut moves) = (history.renames(), Vec::new());
    history.follow(file, |seq, change| {
        if let Op::MovedIn { from, .. } = &change.op
            && seq <= until
        {
            let from = change.meta.has_other_names().then(|| from.clone());
            moves.push((from, change.path.clone(), seq));
        }
        seq < until
    })?;
    let (mut path, mut since) = (file.path.clone(), file.at.seq);
    for (from, to, seq) in moves {
        // Another of its hard links may be the one that moved.
        let from = from.map(|from| renames.place_now(&from, seq)).transpose()?;
        if from.is_none() || from == Some(renames.place_now(&path, since)?) {
            (path, since) = (to, seq);
        }
    }
    let old = renames.place_now(&file.path, file.at.seq)?;
    let new = renames.whereabouts_at(&path, since, until)?;
    Ok((new != file.path && !marks_copy(&old, &new)).then_some(new))
}

/// Whether the name of `new` is that of `old` with an ending such as `.orig` or `~`.
fn marks_copy(old: &RelPath, new: &RelPath) -> bool {
    let ending = new
        .name()
        .as_encoded_bytes()
        .strip_prefix(old.name().as_encoded_bytes());
    ending
        .and_then(<[u8]>::first)
        .is_some_and(|it| !it.is_ascii_alphanumeric())
}

/// If `file` was renamed to `copy` and its name was then used again, where that name has gone by `until`.
fn successor(
    history: &History,
    file: &Node,
    copy: &RelPath,
    until: Seq,
) -> Result<Option<RelPath>> {
    let mut left = None;
    history.follow(file, |seq, change| {
        if matches!(&change.op, Op::MovedOut { to, .. } if to.name() == copy.name()) {
            left = Some((change.path.clone(), seq));
        }
        left.is_none() && seq < until
    })?;
    let Some((name, since)) = left else {
        return Ok(None);
    };
    let renames = history.renames();
    let mut is_used = false;
    renames.whereabouts(&name, since, |_, seq| {
        is_used = seq <= until;
        true
    })?;
    is_used
        .then(|| renames.whereabouts_at(&name, since, until))
        .transpose()
}

/// The same changes, where no file counts as renamed to the copy that a save has kept of it. What was
/// saved is the file, and that has since been renamed or deleted.
pub(super) fn without_moves_to_copies(
    history: &History,
    changes: &[PathChange],
    until: Seq,
) -> Result<Vec<PathChange>> {
    let (mut all, renames) = (changes.to_vec(), history.renames());
    for (number, change) in changes.iter().enumerate() {
        let (Some(file), Some(copy)) = (&change.before, &change.after) else {
            continue;
        };
        let is_copy = file.is_file() && marks_copy(&file.path, &copy.path);
        let place = is_copy.then(|| successor(history, file, &copy.path, until));
        let Some(place) = place.transpose()?.flatten() else {
            continue;
        };
        let is_there = |it: &Node| {
            renames
                .place_now(&it.path, it.at.seq)
                .is_ok_and(|it| it == place)
        };
        all[number] = PathChange::added(copy.clone());
        match all
            .iter_mut()
            .find(|it| it.before.is_none() && it.after.as_ref().is_some_and(is_there))
        {
            Some(new) => {
                (new.before, new.difference) =
                    (Some(file.clone()), Difference::Renamed { modified: true })
            }
            None => all.push(PathChange::deleted(file.clone())),
        }
    }
    Ok(all)
}

/// The same changes, with those renames told as such.
pub(super) fn with_hidden_renames(
    history: &History,
    changes: &[PathChange],
    until: Seq,
) -> Result<Vec<PathChange>> {
    let (mut leaving, mut arriving) = (Vec::new(), HashMap::new());
    for (number, change) in changes.iter().enumerate().filter(|(_, it)| !it.is_dir()) {
        let (before, after) = (change.before.as_ref(), change.after.as_ref());
        if (before.zip(after)).is_some_and(|(old, new)| {
            change.difference != Difference::Modified || !is_displaced(history, old, new)
        }) {
            continue;
        }
        leaving.extend(before.map(|file| (number, file)));
        if let Some(file) = after {
            arriving.insert(
                history.renames().place_now(&file.path, file.at.seq)?,
                number,
            );
        }
    }
    let (mut has_left, mut came_from) = (HashSet::new(), HashMap::new());
    for (number, file) in leaving {
        if let Some(to) = new_place(history, file, until)?.and_then(|it| arriving.remove(&it)) {
            has_left.insert(number);
            came_from.insert(to, file);
        }
    }
    let mut all = Vec::new();
    for (number, change) in changes.iter().enumerate() {
        let (has_left, before) = (has_left.contains(&number), came_from.remove(&number));
        if !has_left && before.is_none() {
            all.push(change.clone());
            continue;
        }
        all.extend(
            change
                .before
                .clone()
                .filter(|_| !has_left)
                .map(PathChange::deleted),
        );
        let renamed = Difference::Renamed { modified: true };
        all.extend(change.after.is_some().then(|| PathChange {
            difference: before.map_or(Difference::Added, |_| renamed),
            before: before.cloned(),
            ..change.clone()
        }));
    }
    Ok(all)
}
