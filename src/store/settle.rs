//! Decides from the disk whether a change that a crash interrupted took place.

use std::{fs, io};

use super::journal::Outcome;
use super::{Body, Change, Event, Held, Instant, Layout, Op};
use crate::sys::clock::SECOND;
use crate::sys::{Access, Alter, Cursor, Meta, RelPath, Timestamp};

/// A ctime this near the intent is the change's own. Any other is someone else's.
const OWN_CHANGE_WITHIN: i64 = SECOND;

/// This file says how long the journal is sure to be whole: for the boot that it names, or always.
const WHOLE_FOR: &str = "boot";
const ALWAYS: &[u8] = b"strict\n";

fn this_boot() -> Option<Vec<u8>> {
    let id = Some(crate::sys::boot_id()).filter(|id| !id.is_empty())?;
    Some(format!("{id}\n").into())
}

/// Call while the journal holds nothing that is unsynced.
pub fn note_durability(layout: &Layout, strict: bool) {
    let mark = if strict {
        Some(ALWAYS.to_vec())
    } else {
        this_boot()
    };
    let path = layout.file(WHOLE_FOR);
    if fs::read(&path).ok() != mark
        && mark.is_none_or(|mark| layout.publish(WHOLE_FOR, &mark).is_err())
    {
        _ = fs::remove_file(path);
    }
}

/// Whether records of changes that took place may have gone with the power.
pub fn may_have_lost_records(layout: &Layout) -> bool {
    !fs::read(layout.file(WHOLE_FOR)).is_ok_and(|mark| mark == ALWAYS || Some(mark) == this_boot())
}

/// With no tree to ask, the change counts as done, so that what it saved is kept. Unless the journal
/// `is_whole`, the disk may show later changes too, and no ctime there is taken for this one's.
pub fn settle(
    cursor: Option<&mut Cursor>,
    held: &Held,
    is_whole: bool,
    at: Instant,
    events: &[Event],
) -> io::Result<Outcome> {
    let changes: Vec<&Change> = events.iter().filter_map(Event::change).collect();
    let mut outcome = Outcome {
        seq: at.seq,
        done: true,
        time: at.time,
        ctimes: Vec::new(),
        born: None,
    };
    let Some(cursor) = cursor else {
        return Ok(outcome);
    };
    cursor.reset();
    for change in &changes {
        let now = cursor.meta(&change.path).ok().flatten();
        let is_there = now.is_some_and(|now| now.same_inode(&change.meta));
        match change.op {
            Op::Born => (outcome.done, outcome.born) = (now.is_some(), now),
            Op::Linked { .. } => outcome.done = is_there,
            Op::Removed | Op::MovedOut { .. } => outcome.done &= !is_there,
            // Taking back a change of contents or attributes that never happened does no harm.
            _ => {}
        }
    }
    let mut repaired = false;
    for change in &changes {
        let body = change.saved.as_ref().map(|saved| &saved.body);
        if let Some(Body::Held { id, .. }) = body.filter(|_| !outcome.done) {
            held.discard(*id);
            repaired = true;
        }
        let perm = change.meta.perm();
        let is_lifted = |now: Meta| {
            now.same_inode(&change.meta) && [perm | 0o600, perm | 0o100].contains(&now.perm())
        };
        if change.op == Op::Lifted && cursor.meta(&change.path)?.is_some_and(is_lifted) {
            Alter::Chmod { perm }.apply(&cursor.open(&change.path, Access::Path)?)?;
            repaired = true;
        }
    }

    let mut look = |path: &RelPath| cursor.meta(path).ok().flatten();
    let own = |time: Timestamp| is_whole && time.0.abs_diff(at.time.0) <= OWN_CHANGE_WITHIN as u64;
    for change in &changes {
        let place = match &change.op {
            Op::MovedOut { to, .. } if outcome.done => to,
            Op::MovedIn { from, .. } if !outcome.done => from,
            _ => &change.path,
        };
        let now = look(place).filter(|now| change.op == Op::Born || now.same_inode(&change.meta));
        let untouched =
            |now: &Meta| repaired && (now.size, now.mtime) == (change.meta.size, change.meta.mtime);
        let ctime = match now {
            Some(now) if own(now.ctime) || untouched(&now) => now.ctime,
            Some(now) if now.ctime == change.meta.ctime => now.ctime,
            // It has changed or gone unseen since, and no copy from before may pass for what the change left.
            _ if change.alters() => at.time.max(change.meta.ctime.plus(1)),
            _ => change.meta.ctime,
        };
        let dir_ctime = look(&change.path.parent()).map(|dir| dir.ctime);
        // The first entry of a move or a link leaves the ctime to the second.
        let last = changes.iter().rfind(|it| it.meta.ino == change.meta.ino);
        let is_first_half = outcome.done && last.is_some_and(|last| !std::ptr::eq(*last, *change));
        let after = if is_first_half {
            change.meta.ctime
        } else {
            ctime
        };
        outcome.ctimes.push(after);
        outcome.time = [Some(ctime), dir_ctime]
            .into_iter()
            .flatten()
            .filter(|&time| own(time))
            .fold(outcome.time, Timestamp::max);
    }
    Ok(outcome)
}
