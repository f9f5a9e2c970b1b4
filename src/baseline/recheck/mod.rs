//! Compares the items with the tree as it was at each `Recheck` entry, and records what changed unseen.

mod compare;
mod finding;
mod later;
mod record;

use std::collections::{BTreeSet, HashSet};
use std::mem::discriminant;

use super::error::BaselineError;
use super::input::BaselineInput;
use super::pace::Pace;
use crate::error::Result;
use crate::history::History;
use crate::store::baseline::Inclusion;
use crate::store::{Event, Instant, Op, Seq};
use crate::sys::{Meta, RelPath};
use compare::Comparison;
use finding::{Recheck, UnseenChange, UnseenKind};

const MOST_ROUNDS: usize = 5;

/// Carries out the rechecks between two instants, and renews `history` if that adds to it.
/// Returns the paths that are to get items although they have no records.
pub fn recheck_all(
    input: &BaselineInput,
    history: &mut History,
    since: Instant,
    upto: Instant,
    pace: &mut Pace<'_>,
) -> Result<Vec<RelPath>> {
    let (mut rechecks, mut is_open, mut uncovered) = (Vec::<Recheck>::new(), false, Vec::new());
    if input.store().last_recheck() <= since.seq {
        return Ok(uncovered);
    }
    history.index.scan(since.seq, upto.seq, |entry| {
        let at = entry.instant();
        match (entry.event, rechecks.last_mut().filter(|_| is_open)) {
            (Event::Recheck { paths, gap }, Some(open)) => open.add(at, paths, gap),
            (Event::Recheck { paths, gap }, None) => {
                let mut recheck = Recheck::default();
                recheck.add(at, paths, gap);
                rechecks.push(recheck);
                is_open = true;
            }
            (Event::Change(change), Some(open))
                if !matches!(change.op, Op::Blind(_)) && change.concerns_baseline() =>
            {
                is_open = !open.covers(&change.path) && !open.routes.contains_key(&change.path);
            }
            _ => {}
        }
        Ok(())
    })?;
    for number in 0..rechecks.len() {
        let (mut findings, new) =
            compare_until_sure(input, history, since, &rechecks[number..], pace)?;
        uncovered.extend(new);
        uncovered.extend(take_expired(&mut findings, since, history.base.start));
        if !findings.is_empty() {
            record::write_step(input, history, since, &rechecks[number], findings)?;
            *history = input.history()?;
        }
    }
    Ok(uncovered)
}

/// What changed before the `start` of history may have had records, which the items never followed.
fn take_expired(findings: &mut Vec<UnseenChange>, since: Instant, start: Instant) -> Vec<RelPath> {
    let is_old = |it: &UnseenChange| since.seq < start.seq && it.time <= start.time;
    let is_tree = |it: &UnseenChange| matches!(it.found, UnseenKind::New(meta) if meta.is_dir());
    let trees = findings.iter().filter(|it| is_old(it) && is_tree(it));
    let trees = HashSet::<_>::from_iter(trees.map(|it| it.path.clone()));
    let is_expired = |it: &mut UnseenChange| {
        is_old(it) || (!trees.is_empty() && it.path.above().any(|dir| trees.contains(&dir)))
    };
    findings
        .extract_if(.., is_expired)
        .map(|it| it.path)
        .collect()
}

/// A change that passes the mount after the snapshot looks like an unseen one. The next snapshot has its record.
fn compare_until_sure(
    input: &BaselineInput,
    history: &mut History,
    since: Instant,
    rechecks: &[Recheck],
    pace: &mut Pace<'_>,
) -> Result<(Vec<UnseenChange>, Vec<RelPath>)> {
    let mut last = None;
    for _ in 0..MOST_ROUNDS {
        let compared = Comparison::run(input, history, since, rechecks, pace)?;
        // Evidence counts too, since its record has the directory's mode.
        let kind = |it: &UnseenChange| (discriminant(&it.found), it.is_only_evidence());
        let this = Vec::from_iter(compared.0.iter().map(|it| (it.path.clone(), kind(it))));
        let seen = history.latest()?.seq;
        *history = input.history()?;
        let (mut changed, mut has_links) = (BTreeSet::new(), false);
        // A directory that was replaced, or given its old mode, before it was looked at leaves no finding.
        let mut may_hide_dir = false;
        let (mut born, mut departures) = (HashSet::new(), Vec::new());
        history.index.scan(seen, Seq::END, |entry| {
            if let Some(change) = entry.change().filter(|it| !matches!(it.op, Op::Blind(_))) {
                has_links |=
                    change.meta.has_other_names() || matches!(change.op, Op::Linked { .. });
                changed.insert(change.path.clone());
                born.extend((change.op == Op::Born).then_some(change.meta.ino));
                let is_compared = change.concerns_baseline()
                    && !born.contains(&change.meta.ino)
                    && rechecks[0].covers(&change.path);
                may_hide_dir |= is_compared
                    && change.meta.is_dir()
                    && (change.op.is_departure() || change.alters());
                if is_compared && change.op.is_departure() {
                    departures.push((change.path.clone(), change.meta));
                }
            }
            Ok(())
        })?;
        let mut touched = this
            .iter()
            .flat_map(|(path, _)| path.ancestors().chain([RelPath::root()]));
        let may_differ = may_hide_dir || touched.any(|path| has_links || changed.contains(&path));
        let is_steady = !may_differ || last.as_ref() == Some(&this);
        if is_steady && !has_missed(input, history, seen, &departures, &compared.0)? {
            return Ok(compared);
        }
        last = Some(this);
    }
    Err(BaselineError::Restless.into())
}

/// Whether one of the names that have gone since `seen` had come unseen. It may have gone before its
/// directory was listed, and then there is no finding to show that the comparison is outdated.
fn has_missed(
    input: &BaselineInput,
    history: &History,
    seen: Seq,
    departures: &[(RelPath, Meta)],
    findings: &[UnseenChange],
) -> Result<bool> {
    let is_new = |it: &&UnseenChange| matches!(it.found, UnseenKind::New(_));
    let new = HashSet::<_>::from_iter(findings.iter().filter(is_new).map(|it| &it.path));
    for (path, meta) in departures {
        if input.row(path)?.is_some() || history.is_recorded(meta, seen)? {
            continue;
        }
        let dir = path.parent();
        let inclusion = input.row(&dir)?.and_then(|row| row.item.inclusion());
        if inclusion == Some(Inclusion::All) || new.contains(&dir) {
            return Ok(true);
        }
    }
    Ok(false)
}
