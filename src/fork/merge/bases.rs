//! Finds how much of a fork a checkout has already.
//!
//! Each merge moves the base on, but only for as long as it stays: `undo`, `rewind` and `revert` can all
//! take one back. In doubt it counts as taken back. An older base can only bring a conflict, where a
//! newer one would leave work out. Of one that is taken back in part, each file that stays keeps its base.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use super::sides::Base;
use crate::changes::{self, PathChange};
use crate::error::Result;
use crate::history::{History, Selection};
use crate::rewind::fate::{Fate, Fates};
use crate::rewind::merge::{FileVersion, OnConflict, merge, same_contents};
use crate::store::{ForkEvent, ForkId, ForkMerge, Instant, Seq, StepId, StepKind, StepSpan};
use crate::sys::RelPath;
use crate::tree::{OrDoubt, Split};

type Version<'a> = Option<FileVersion<'a>>;
type Restores = Vec<(StepSpan, [Instant; 2])>;

/// What a checkout has of a fork.
pub struct Bases {
    /// Oldest first. There is at least one.
    pub whole: Vec<Base>,
    /// The files that it has as of a later instant of the fork, by their paths from the top.
    pub newer: BTreeMap<RelPath, Instant>,
}

/// What is left of a merge.
#[derive(Default)]
struct Remains {
    is_taken_back: bool,
    /// For the files that it changed, whether that stays.
    files: Vec<(RelPath, bool)>,
}

fn version<'a>(history: &'a History, path: &RelPath, at: Instant) -> OrDoubt<Version<'a>> {
    let node = history.node(path, at)?.filter(|node| !node.is_dir());
    Ok(node.map(|node| FileVersion {
        tree: Rc::new(history.at(at)),
        node,
        edit: None,
    }))
}

fn is_same<'a>(one: &Version<'a>, other: &Version<'a>) -> OrDoubt<bool> {
    let perm = |version: &Version<'a>| version.as_ref().map(FileVersion::perm);
    Ok(perm(one) == perm(other) && same_contents(one.as_ref(), other.as_ref())?)
}

/// Whether `now` has all that was changed between `before` and `after`.
fn has_change<'a>([before, after]: &[Version<'a>; 2], now: &Version<'a>) -> OrDoubt<bool> {
    if now.is_none() || after.is_none() {
        return Ok(now.is_none() && after.is_none());
    }
    let sides = [before.as_ref(), now.as_ref(), after.as_ref()];
    let merged = merge(sides, OnConflict::Stop, "", false)?;
    Ok(merged.conflict.is_none()
        && merged
            .replacement
            .map_or(Ok(true), |new| is_same(&new, now))?)
}

/// Whether the later `restores` have left the change that `path` had when a merge `ended`.
/// It may have moved, but not back to another of that merge's `paths`.
fn stays_at<'a>(
    history: &'a History,
    (path, ended): (&RelPath, Instant),
    before: Version<'a>,
    (restores, paths): (&Restores, &BTreeSet<&RelPath>),
) -> OrDoubt<bool> {
    let change = [before, version(history, path, ended)?];
    let mut stays = true;
    for (span, [before, after]) in restores {
        let place = |at: &Instant| match change[1] {
            Some(_) => (history.renames()).whereabouts_at(path, ended.seq, at.seq),
            None => Ok(path.clone()),
        };
        let (from, to) = (place(before)?, place(after)?);
        let is_moved_back = to != *path && paths.contains(&to);
        let (old, new) = (
            version(history, &from, *before)?,
            version(history, if is_moved_back { &from } else { &to }, *after)?,
        );
        if is_same(&old, &new)? {
            continue;
        } else if has_change(&change, &new)? {
            stays = true;
        } else if span.step.kind == StepKind::Rewind
            || (span.step.kind != StepKind::Merge
                && (has_change(&change, &old)? || is_same(&new, &change[0])?))
        {
            stays = false;
        }
    }
    Ok(stays)
}

/// At least those after `since` that concern the paths, oldest first. One that was undone next is left out,
/// and so is that undo.
fn restores<'p>(
    history: &History,
    paths: impl IntoIterator<Item = &'p RelPath>,
    since: Seq,
) -> Result<Restores> {
    let (steps, mut restores) = (history.steps(), Restores::new());
    for span in steps.around(paths, since)?.into_iter().rev() {
        let is_undone = |(last, _): &mut (StepSpan, _)| matches!(span.step.kind, StepKind::Undo { of, .. } if of == last.step.id);
        if !matches!(span.step.kind, StepKind::Command | StepKind::Unseen { .. })
            && restores.pop_if(is_undone).is_none()
        {
            let bounds = steps.bounds(&span)?.into();
            restores.push((span, bounds));
        }
    }
    Ok(restores)
}

fn remains_of_step(history: &History, step: StepId) -> Result<Remains> {
    let (start, mut remains) = (history.base.start.seq, Remains::default());
    let Some(merge) = history.index.step(step)?.filter(|span| span.first > start) else {
        // No restore reaches back that far.
        return Ok(remains);
    };
    let changes = changes::of_step(history, &merge, &Selection::default())?;
    let paths = BTreeSet::from_iter(changes.iter().flat_map(PathChange::paths));
    let restores = restores(history, paths.iter().copied(), merge.last)?;
    // A merge that made only directories has no file to tell by.
    let mut last_words = restores
        .iter()
        .rev()
        .filter_map(|(span, _)| match span.step.kind {
            StepKind::Undo { of, .. } if of == step => Some(false),
            StepKind::Redo { of, .. } if of == step => Some(true),
            _ => None,
        });
    let is_undone = last_words.next() == Some(false);
    let (began, ended) = history.steps().bounds(&merge)?;
    for &path in &paths {
        let check = || {
            let before = version(history, path, began)?;
            stays_at(history, (path, ended), before, (&restores, &paths))
        };
        let stays = !is_undone && (restores.is_empty() || check().split()? == Ok(true));
        remains.files.push((path.clone(), stays));
    }
    remains.is_taken_back = is_undone || remains.files.iter().any(|(_, stays)| !stays);
    Ok(remains)
}

/// A merge that has changed no file lasts for as long as the work that it found there.
fn remains_of_settling(
    (history, top): (&History, &RelPath),
    (theirs, their_top): (&History, &RelPath),
    (merge, at): (&ForkMerge, Instant),
) -> Result<Remains> {
    let mut remains = Remains::default();
    if merge.from.seq < theirs.base.start.seq || at.seq < history.base.start.seq {
        return Ok(remains);
    }
    let selection = Selection {
        top: their_top.clone(),
        skips_regenerable: true,
        skips_git: true,
        ..Selection::of([their_top.clone()])
    };
    let changes = changes::by_every_name(theirs, [merge.from, merge.upto], &selection)?;
    let paths = changes.iter().flat_map(PathChange::paths);
    let paths = Vec::from_iter(paths.filter_map(|it| Some((it.rebased(their_top, top)?, it))));
    let ours = BTreeSet::from_iter(paths.iter().map(|it| &it.0));
    let restores = restores(history, ours.iter().copied(), at.seq)?;
    for (path, their_path) in paths.iter().filter(|_| !restores.is_empty()) {
        let check = || {
            let before = version(theirs, their_path, merge.from)?;
            stays_at(history, (path, at), before, (&restores, &ours))
        };
        remains.is_taken_back |= check().split()? == Ok(false);
    }
    Ok(remains)
}

fn remains(
    ours @ (history, _): (&History, &RelPath),
    theirs: (&History, &RelPath),
    (merge, at): (&ForkMerge, Instant),
) -> Result<Remains> {
    let Some(step) = merge.step else {
        return remains_of_settling(ours, theirs, (merge, at));
    };
    match history.index.step(step)? {
        Some(span) if history.steps().only_touches(&span)?.is_some() => {
            let mut remains = remains_of_settling(ours, theirs, (merge, at))?;
            remains.is_taken_back |= Fates::load(history, &[])?.of(&[span])? != Fate::Stands;
            Ok(remains)
        }
        _ => remains_of_step(history, step),
    }
}

/// `first`, and the merges of the fork into the checkout `top` that are still in effect.
pub fn bases(
    (history, top): (&History, &RelPath),
    theirs: (&History, &RelPath),
    fork: ForkId,
    first: Base,
) -> Result<Bases> {
    let (mut whole, mut reached) = (vec![first], first.theirs.seq);
    let (mut newer, mut lacking) = (BTreeMap::new(), BTreeSet::new());
    for record in history.forks()?.into_iter().filter(|it| it.id == fork) {
        let ForkEvent::Merged(merge) = &record.event else {
            continue;
        };
        if merge.upto.seq <= reached || history.last_name_of(&merge.into, record.at.seq)? != *top {
            continue;
        }
        let remains = remains((history, top), theirs, (merge, record.at))?;
        if merge.from.seq <= reached && !remains.is_taken_back {
            let (theirs, ours) = (merge.upto, record.at);
            whole.push(Base { theirs, ours });
            reached = theirs.seq;
            newer.clear();
            lacking.clear();
            continue;
        }
        for (path, stays) in remains.files {
            let Some(name) = path.rebased(&merge.into, &RelPath::root()) else {
                continue;
            };
            if !stays {
                lacking.insert(name);
            } else if merge.from.seq <= reached || !lacking.contains(&name) {
                lacking.remove(&name);
                newer.insert(name, merge.upto);
            }
        }
    }
    Ok(Bases { whole, newer })
}
