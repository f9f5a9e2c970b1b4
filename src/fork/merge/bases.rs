//! Finds how much of a fork a checkout has already.
//!
//! Each merge moves the base on, but only for as long as it stays: `undo`, `rewind` and `revert` can all
//! take one back. In doubt it counts as taken back. An older base can only bring a conflict, where a
//! newer one would leave work out.

use std::collections::BTreeSet;
use std::rc::Rc;

use super::sides::Base;
use crate::changes::{self, PathChange};
use crate::error::Result;
use crate::history::{History, Selection};
use crate::rewind::merge::{FileVersion, OnConflict, merge, same_contents};
use crate::store::{ForkEvent, ForkId, Instant, StepId, StepKind, StepSpan};
use crate::sys::RelPath;
use crate::tree::{OrDoubt, Split};

type Version<'a> = Option<FileVersion<'a>>;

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

/// Whether the later `restores` have left what a merge did to `path` between two instants.
fn stays_at(
    history: &History,
    (path, [began, ended]): (&RelPath, [Instant; 2]),
    restores: &[(StepSpan, [Instant; 2])],
) -> OrDoubt<bool> {
    let change = [
        version(history, path, began)?,
        version(history, path, ended)?,
    ];
    let mut stays = true;
    for (span, [before, after]) in restores {
        let path = match change[1] {
            Some(_) => (history.renames()).whereabouts_at(path, ended.seq, before.seq)?,
            None => path.clone(),
        };
        let (old, new) = (
            version(history, &path, *before)?,
            version(history, &path, *after)?,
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

fn stays(history: &History, step: StepId) -> Result<bool> {
    let (steps, start) = (history.steps(), history.base.start.seq);
    let Some(merge) = history.index.step(step)?.filter(|span| span.first > start) else {
        // No restore reaches back that far.
        return Ok(true);
    };
    let changes = changes::of_step(history, &merge, &Selection::default())?;
    let paths = BTreeSet::from_iter(changes.iter().flat_map(PathChange::paths));
    let mut restores = Vec::new();
    for span in steps
        .around(paths.iter().copied(), merge.last)?
        .into_iter()
        .rev()
    {
        if !matches!(span.step.kind, StepKind::Command | StepKind::Unseen { .. }) {
            let bounds = steps.bounds(&span)?.into();
            restores.push((span, bounds));
        }
    }
    // A merge that made only directories has no file to tell by.
    let mut last_words = restores
        .iter()
        .rev()
        .filter_map(|(span, _)| match span.step.kind {
            StepKind::Undo { of, .. } if of == step => Some(false),
            StepKind::Redo { of, .. } if of == step => Some(true),
            _ => None,
        });
    if last_words.next() == Some(false) {
        return Ok(false);
    }
    let bounds = steps.bounds(&merge)?.into();
    for path in paths.into_iter().filter(|_| !restores.is_empty()) {
        if stays_at(history, (path, bounds), &restores).split()? != Ok(true) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// `first`, and the merges of the fork into the checkout `top` that are still in effect.
pub fn bases(history: &History, top: &RelPath, fork: ForkId, first: Base) -> Result<Vec<Base>> {
    let (mut bases, mut reached) = (vec![first], first.theirs.seq);
    for record in history.forks()?.into_iter().filter(|it| it.id == fork) {
        if let ForkEvent::Merged(merge) = record.event
            && (merge.from.seq..merge.upto.seq).contains(&reached)
            && history.last_name_of(&merge.into, record.at.seq)? == *top
            && merge.step.map_or(Ok(true), |step| stays(history, step))?
        {
            let (theirs, ours) = (merge.upto, record.at);
            bases.push(Base { theirs, ours });
            reached = theirs.seq;
        }
    }
    Ok(bases)
}
