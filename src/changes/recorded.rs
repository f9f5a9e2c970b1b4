//! The changes in one history: between two instants, or by some steps.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::change::{Difference, PathChange};
use super::net::net;
use super::renames;
use super::walk::{Walk, changes};
use crate::error::Result;
use crate::history::{
    FormerNames, History, Links, Logs, Pattern, Reach, RegenerableTrees, Selection, outermost,
};
use crate::policy::is_probe;
use crate::store::{Change, Instant, Seq, StepKind, StepSpan};
use crate::sys::RelPath;
use crate::tree::{Doubt, Lookup, Node, Split};

/// What differs in the selection.
pub fn between(
    history: &History,
    before: Instant,
    after: Instant,
    selection: &Selection,
) -> Result<Vec<PathChange>> {
    let tops = names_of_top(history, selection, [before, after])?;
    let (has_moved, mut under_either_name) = (tops[0] != tops[1], selection.clone());
    for top in tops.iter().filter(|_| has_moved) {
        for Pattern { names, glob } in &selection.included {
            let names =
                FormerNames::only(names.all().filter_map(|it| it.rebased(&selection.top, top)));
            let glob = glob.clone();
            under_either_name.included.push(Pattern { names, glob });
        }
    }
    let skip = |path: &RelPath, dir: Option<&Node>| is_left_out(history, selection, path, dir);
    let mut found = Vec::new();
    let (early, late) = (history.at(before), history.at(after));
    let since = if has_moved {
        History::NOW
    } else {
        before.min(after)
    };
    for root in selection.roots(since.seq) {
        let [old, new] = tops.each_ref().map(|top| {
            let moved = root.rebased(&selection.top, top).filter(|_| has_moved);
            moved.unwrap_or_else(|| root.clone())
        });
        found.extend(changes((&early, &old), (&late, &new), &skip)?);
    }
    finish(history, found, Some(&under_either_name))
}

/// The same, with the files that were changed through a hard link that lies beyond the selection,
/// or that has gone. If there is such a change, the selection is searched.
pub fn between_with_links(
    history: &History,
    before: Instant,
    after: Instant,
    selection: &Selection,
) -> Result<Vec<PathChange>> {
    let mut found = between(history, before, after, selection)?;
    let is_unlisted = |Change { path, meta, .. }: &Change| {
        !selection.contains(path)
            || !matches!(history.live_meta(path), Ok(Some(now)) if now.same_inode(meta))
    };
    add_links(history, [before, after], selection, is_unlisted, &mut found)?;
    Ok(found)
}

/// What differs in the selection from `at` until now, under every name that a file has.
pub fn since(history: &History, at: Instant, selection: &Selection) -> Result<Vec<PathChange>> {
    by_every_name(history, [at, History::NOW], selection)
}

/// The same between any two instants.
pub fn by_every_name(
    history: &History,
    instants: [Instant; 2],
    selection: &Selection,
) -> Result<Vec<PathChange>> {
    let mut found = between(history, instants[0], instants[1], selection)?;
    add_links(history, instants, selection, |_| true, &mut found)?;
    Ok(found)
}

/// Adds the files in the selection that were changed under another name, by a change that `counts`.
fn add_links(
    history: &History,
    instants: [Instant; 2],
    selection: &Selection,
    counts: impl Fn(&Change) -> bool,
    found: &mut Vec<PathChange>,
) -> Result<()> {
    let (at, roots) = (instants[0].min(instants[1]), selection.roots(Seq::END));
    let links = Links::changed_since(history, at, roots.into_iter().map(|it| (it, true)), counts)?;
    let listed: HashSet<RelPath> = found.iter().flat_map(PathChange::paths).cloned().collect();
    let (mut trees, mut more) = (RegenerableTrees::new(history), Vec::new());
    for path in links.all().filter(|path| selection.contains(path)) {
        if selection.skips_regenerable && trees.holding(&path.parent(), at).is_some() {
            continue;
        }
        let [old, new] = instants.map(|at| {
            let dir = history.renames().directory_origin(&path.parent(), at.seq);
            dir.map(|dir| dir.join(path.name()))
        });
        let (old, new, [early, late]) = (old?, new?, instants.map(|at| history.at(at)));
        if !listed.contains(&new) {
            more.extend(changes((&early, &old), (&late, &new), &|_, _| false)?);
        }
    }
    more.sort_by(|one, other| one.path.cmp(&other.path));
    found.append(&mut more);
    Ok(())
}

/// The net changes of a step in the selection.
pub fn of_step(
    history: &History,
    span: &StepSpan,
    selection: &Selection,
) -> Result<Vec<PathChange>> {
    let reach = history.steps().reach_in(span, selection)?;
    if !selection.top.is_root() && reach.iter().any(|reach| reach.deep) {
        let (before, after) = history.steps().bounds(span)?;
        let [old, new] = names_of_top(history, selection, [before, after])?;
        if old != new {
            return between(history, before, after, selection);
        }
    }
    let (logs, mut found) = (Logs::new(history), Vec::new());
    for change in compare(history, reach, Some(selection), usize::MAX)?.0 {
        let begins_output = span.step.kind == StepKind::Command
            && span.step.log.is_none()
            && !selection.is_named
            && logs.begins_output(change.before.as_ref(), change.after.as_ref())?;
        found.extend((!begins_output).then_some(change));
    }
    add_other_names(history, span, selection, &mut found)?;
    Ok(found)
}

/// Adds the other names of the files that a step wrote to. Only one name of each has the records, and
/// the kernel does not say which was used.
fn add_other_names(
    history: &History,
    span: &StepSpan,
    selection: &Selection,
    found: &mut Vec<PathChange>,
) -> Result<()> {
    // A package manager links every file of a cache, so only what came from the sources counts there.
    let is_written = |file: &Node, is_in_cache: bool| {
        let during = (span.first.previous(), span.last.plus(1));
        (history.index).has_change(file.meta.ino, during, |_, change| {
            let is_own = change.by.step == span.step.id && change.meta.same_inode(&file.meta);
            is_own && change.alters() && !(is_in_cache && change.class.is_regenerable())
        })
    };
    let (mut trees, mut names) = (RegenerableTrees::new(history), BTreeMap::new());
    for change in found.iter().filter(|it| !it.path.in_git_dir()) {
        if let Some(file) = change
            .before
            .as_ref()
            .filter(|it| it.meta.has_other_names())
            && !names.contains_key(&file.path)
            && is_written(file, change.regenerable_tree(&mut trees).is_some())?
        {
            names.extend(
                history
                    .names_of(file)?
                    .into_iter()
                    .map(|name| (name, file.at)),
            );
        }
    }
    for root in selection
        .roots(span.first)
        .into_iter()
        .filter(|_| selection.is_named)
    {
        if matches!(history.live_meta(&root), Ok(Some(now)) if now.has_other_names())
            && let (before, _) = history.steps().bounds(span)?
            && let Ok(Some(file)) = history.node(&root, before).split()?
            && file.meta.has_other_names()
            && is_written(&file, false)?
        {
            names.entry(root).or_insert(before);
        }
    }
    if names.is_empty() {
        return Ok(());
    }
    let listed: HashSet<RelPath> = found.iter().flat_map(PathChange::paths).cloned().collect();
    let (_, after) = history.steps().bounds(span)?;
    for (name, before) in names {
        let is_left_out =
            selection.skips_regenerable && trees.holding(&name.parent(), before).is_some();
        if selection.contains(&name) && !listed.contains(&name) && !is_left_out {
            let (early, late) = (history.at(before), history.at(after));
            let more = changes((&early, &name), (&late, &name), &|_, _| false)?;
            found.extend(more.into_iter().filter(PathChange::is_edit));
        }
    }
    Ok(())
}

/// The net changes of some steps, which are oldest first.
pub fn of_steps(
    history: &History,
    spans: &[StepSpan],
    selection: &Selection,
) -> Result<Vec<PathChange>> {
    let each = crate::progress::steps(spans).map(|span| of_step(history, span, selection));
    net(history, each.collect::<Result<_>>()?)
}

/// The net changes in the reach of steps between which nobody else changed those paths.
pub fn of_reach(history: &History, reach: Vec<Reach>) -> Result<Vec<PathChange>> {
    Ok(sample(history, reach, usize::MAX)?.0)
}

/// About the first `limit` of those, and whether there may be more. It tells cheaply what kind of step one is.
pub fn sample(
    history: &History,
    reach: Vec<Reach>,
    limit: usize,
) -> Result<(Vec<PathChange>, bool)> {
    compare(history, outermost(reach), None, limit)
}

/// What the selection's top was called at two instants.
fn names_of_top(
    history: &History,
    selection: &Selection,
    instants: [Instant; 2],
) -> Result<[RelPath; 2]> {
    let [old, new] = instants.map(|at| history.renames().directory_origin(&selection.top, at.seq));
    Ok([old?, new?])
}

fn is_left_out(
    history: &History,
    selection: &Selection,
    path: &RelPath,
    dir: Option<&Node>,
) -> bool {
    selection.excludes(path)
        || (selection.skips_regenerable && dir.is_some_and(|dir| history.is_regenerable(dir)))
}

fn compare(
    history: &History,
    mut reach: Vec<Reach>,
    selection: Option<&Selection>,
    limit: usize,
) -> Result<(Vec<PathChange>, bool)> {
    let skip = |path: &RelPath, dir: Option<&Node>| {
        selection.is_some_and(|selection| is_left_out(history, selection, path, dir))
    };
    let (mut walk, mut lookups) = (Walk::new(&skip, limit), <[Lookup; 2]>::default());
    let mut vanished = HashMap::new();
    // What git does to its own directory must not use up the limit.
    reach.sort_by_key(|reach| reach.path.in_git_dir());
    for reach in &reach {
        if walk.is_full() {
            break;
        }
        let (old, new) = (history.at(reach.before), history.at(reach.after));
        let before = lookups[0].node(&old, &reach.path, reach.before);
        let mut after = lookups[1].node(&new, &reach.path, reach.after);
        // The step left something there. If that has gone unseen since, the step did not delete it.
        if let (Ok(None), Some(inode)) = (&after, reach.left)
            && let Some(gap) = history.last_gap_after(reach.after)
        {
            after = Err(Doubt::Gap(gap).into());
            vanished.insert(inode, Doubt::Gap(gap));
        }
        walk.visit([&old, &new], &reach.path, [before, after], reach.deep)?;
    }
    let (is_partial, mut found) = (walk.is_full(), walk.found);
    // Nor did it delete what it renamed to such a path.
    for change in &mut found {
        if let (Difference::Deleted, Some(node)) = (&change.difference, &change.before)
            && let Some(doubt) = vanished.get(&node.meta.ino)
        {
            change.difference = Difference::Unknown(doubt.clone());
        }
    }
    Ok((finish(history, found, selection)?, is_partial))
}

fn finish(
    history: &History,
    found: Vec<PathChange>,
    selection: Option<&Selection>,
) -> Result<Vec<PathChange>> {
    let (mut changes, mut closed) = (renames::pair(history, found)?, HashSet::new());
    doubt_unseen_arrivals(history, &mut changes)?;
    changes.retain(|change| match change.difference {
        // Where a directory is unknown, so is whether a glob matches anything in it.
        Difference::Unknown(Doubt::Closed(_)) => closed.insert(change.path.clone()),
        Difference::Unknown(Doubt::Entries(_)) => true,
        _ => !is_probe(&change.path) && selection.is_none_or(|selection| change.lies_in(selection)),
    });
    Ok(changes)
}

/// A directory that has changed in a later gap, and of which there was no record before, may have
/// come only then, with all that is in it.
fn doubt_unseen_arrivals(history: &History, changes: &mut Vec<PathChange>) -> Result<()> {
    let mut doubted = BTreeMap::new();
    for change in changes
        .iter()
        .filter(|it| it.difference == Difference::Added)
    {
        if let Some(dir) = &change.after
            && dir.is_dir()
            && history.has_gap_after(dir.at)
            && !history.is_recorded(&dir.meta, dir.at.seq)?
            && let Some(doubt @ Doubt::Entries(_)) = history.directory_doubt(dir)?
        {
            doubted.insert(change.path.clone(), doubt);
        }
    }
    if doubted.is_empty() {
        return Ok(());
    }
    changes.retain(|change| match &change.difference {
        Difference::Added => !change.path.ancestors().any(|it| doubted.contains_key(&it)),
        Difference::Unknown(Doubt::Entries(_)) => !doubted.contains_key(&change.path),
        _ => true,
    });
    let unknown = |(path, doubt)| PathChange::unknown(&path, doubt);
    changes.extend(doubted.into_iter().map(unknown));
    Ok(())
}
