//! Changes to an inode's contents and attributes.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsFd;

use super::inodes::{Name, stamp};
use super::locks::Locked;
use super::operation::Operation;
use super::permit;
use super::place::{Place, best_kept};
use super::state::Recorder;
use crate::store::{
    Body, Change, Class, Exemption, INLINE_BYTES, Loss, Op, Outcome, Room, Saved, Seq,
};
use crate::sys::clock::seconds_up;
use crate::sys::xattr::{self, Xattrs};
use crate::sys::{self, Alter, BLOCK, Ino, Meta};

/// A small file is saved whole at its first change and again after this many seconds, so that its
/// versions do not depend on the live file, which may change unseen.
const WHOLE_EVERY: u32 = 60;

/// An inode, as it is just before a change.
struct InodeBefore<'a> {
    file: &'a File,
    meta: Meta,
    /// Present if the change may destroy them.
    xattrs: Option<Xattrs>,
}

/// About how much more of the disk the file takes afterwards.
fn growth(change: &Alter<'_>, meta: &Meta) -> u64 {
    let (offset, len) = match *change {
        Alter::Write { offset, data } => (offset, data.len() as u64),
        Alter::Allocate { mode, .. } if mode & sys::FALLOC_FL_PUNCH_HOLE != 0 => return 0,
        Alter::Copy { offset, len, .. } | Alter::Allocate { offset, len, .. } => (offset, len),
        _ => return 0,
    };
    offset
        .saturating_add(len)
        .saturating_sub(meta.size.max(offset))
}

/// A truncation by a restore also makes the edits that it has staged.
pub fn alter(op: &Operation<'_>, ino: Ino, change: Alter<'_>) -> io::Result<(u64, Meta)> {
    let locked = op.recorder.locks.lock(ino);
    let Alter::Truncate { size } = change else {
        return alter_locked(op, &locked, ino, change);
    };
    let edits = op.recorder.restore.take_staged(&op.who, ino);
    let mut altered = alter_locked(op, &locked, ino, change)?;
    let patched = edits.iter().try_for_each(|edit| {
        edit.apply(size, |change| {
            altered = alter_locked(op, &locked, ino, change)?;
            Ok(altered.0)
        })
    });
    if !edits.is_empty() {
        op.inodes.outdate_contents(ino);
    }
    patched.map(|()| altered)
}

fn alter_locked(
    op: &Operation<'_>,
    locked: &Locked<'_>,
    ino: Ino,
    change: Alter<'_>,
) -> io::Result<(u64, Meta)> {
    let (recorder, is_data) = (op.recorder, change.destroys().is_some());
    let file = &*op.inodes.open(locked, ino, change.access())?.file;
    let may_lose_xattrs = !is_data && !matches!(change, Alter::Times { .. });
    let read_xattrs =
        || recorder.with_owner_access(op.inodes, locked, file, || xattr::all(file.as_fd()));
    let xattrs = may_lose_xattrs.then(read_xattrs).transpose()?;
    let meta = recorder.meta(file)?;
    if is_data
        && op.caller.drops_privileges
        && let Some(perm) = op.caller.perm_after_write(&meta)
        && recorder.may_chmod(&meta)
    {
        alter_locked(op, locked, ino, Alter::Chmod { perm })?;
        op.inodes.outdate_attributes(ino);
        return alter_locked(op, locked, ino, change);
    }

    op.inodes.before_alter(&meta);
    let names = names_to_alter(op, &meta)?;
    let places = op.places(&names, &meta)?;
    // Refused writeback would lose the stores of every program that maps the page.
    if !op.caller.is_writeback {
        permit::names(op, &meta, &places, "change")?;
        is_data.then(|| recorder.check_unlocked(file)).transpose()?;
    }
    let destroyed = change.destroys().map_or(0, |range| {
        range.end.min(meta.size).saturating_sub(range.start)
    });
    let mut captured = None;
    if let Some(place) = best_kept(&places) {
        if destroyed > 0 {
            permit::loss(op, place, &meta, "overwrite")?;
        }
        if let Some(class) = place.treatment {
            let class = (recorder.coverage).class_for(&op.who, place, class, &meta, destroyed);
            op.at.note_unseen(place, &meta)?;
            captured = Some((place, class));
        } else if destroyed > 0 {
            op.note_loss(place, &meta);
        }
    }
    let is_writeback = op.caller.is_writeback;
    if !(recorder.restore).check_seen_for(op.inodes, &op.who, ino, &change, is_writeback)? {
        return Ok((0, meta));
    }
    let target = InodeBefore { file, meta, xattrs };
    let record = captured.map(|(place, class)| record(op, place, class, target, &change));
    let altered = apply(op, file, &meta, &change, record.transpose()?);
    places.iter().for_each(|place| op.at.recheck_tag(place));
    altered
}

/// Saves what the change destroys, and writes its intent. Also returns whether that has the whole file.
fn record(
    op: &Operation<'_>,
    place: &Place<'_>,
    class: Class,
    target: InodeBefore<'_>,
    change: &Alter<'_>,
) -> io::Result<(Seq, bool)> {
    let (recorder, meta) = (op.recorder, target.meta);
    (recorder.coverage).admit_growth(&op.who, place, growth(change, &meta))?;
    let (kind, (saved, room)) = match change.destroys() {
        Some(range) => {
            let (saved, room) = save(op, place, &target, class, range)?;
            let saved = match (saved, change) {
                (Some(saved), &Alter::Write { offset, data }) if saved.range != (0..meta.size) => {
                    saved.replaced_by(offset, data)
                }
                (saved, _) => saved,
            };
            (Op::Data, (saved, room))
        }
        None => (Op::Attr, (None, op.admit(place, 0, class)?)),
    };
    // A whole version must not depend on the live file for its xattrs either.
    let has_all = saved.as_ref().is_some_and(|it| it.range == (0..meta.size));
    let xattrs =
        (target.xattrs).or_else(|| has_all.then(|| xattr::all(target.file.as_fd()).ok())?);
    let is_private = op.at.is_private(place, target.file, &meta);
    let _no_moves = recorder.locks.topology.read();
    let entry = Change {
        is_private,
        exemption: (room == Room::BeyondQuota).then_some(Exemption::Yielding),
        saved,
        xattrs,
        ..op.change(kind, place, class, meta)?
    };
    let is_whole = entry.op == Op::Data && (meta.size == 0 || entry.saves_whole_file());
    Ok((recorder.store.begin(&[entry.into()])?, is_whole))
}

fn apply(
    op: &Operation<'_>,
    file: &File,
    meta: &Meta,
    change: &Alter<'_>,
    record: Option<(Seq, bool)>,
) -> io::Result<(u64, Meta)> {
    let Recorder {
        own,
        restore,
        store,
        ..
    } = op.recorder;
    restore.note(&op.who, meta.ino);
    let changed = change.apply(file);
    if op.caller.is_writeback && own.uid != 0 && meta.mode & (sys::S_ISUID | sys::S_ISGID) != 0 {
        // A store to a mapping keeps these bits, but the daemon's write has cleared them.
        _ = Alter::Chmod { perm: meta.perm() }.apply(file);
    }
    let after = op.recorder.meta(file);
    if let Some((seq, _)) = record {
        // A change of contents that failed may still have been made in part.
        let done = changed.is_ok() || change.destroys().is_some();
        let ctimes = after.iter().map(|after| after.ctime).collect();
        store.finish(Outcome::new(seq, done, ctimes));
    }
    let (after, now) = (after?, seconds_up());
    _ = op.at.known(meta.ino, |node| {
        (node.stamp, node.step, node.changed_at) = (stamp(&after), op.who.author.step, now);
        node.size = after.size;
        if let Some((_, true)) = record {
            node.saved_whole_at = Some(now);
        }
    });
    Ok((changed?, after))
}

/// The names under which a change to the inode shows. One without any needs no capture.
fn names_to_alter(op: &Operation<'_>, meta: &Meta) -> io::Result<Vec<Name>> {
    let (names, store) = (op.at.names_of(meta.ino)?, &op.recorder.store);
    if !names.is_empty() || meta.nlink == 0 || meta.is_dir() {
        return Ok(names);
    }
    let _uncounted = store.leave_uncounted(meta.size);
    match op.inodes.held_as(meta.ino) {
        Some(id) => store.held.detach(id).map_err(|err| store.failure(err))?,
        None => op.at.find_other_names(meta.ino)?,
    }
    op.at.names_of(meta.ino)
}

/// Saves `range`, or the whole of a small file.
fn save(
    op: &Operation<'_>,
    place: &Place<'_>,
    InodeBefore { file, meta, .. }: &InodeBefore<'_>,
    class: Class,
    range: Range<u64>,
) -> io::Result<(Option<Saved>, Room)> {
    let Recorder {
        coverage, store, ..
    } = op.recorder;
    let lost = |range, loss| Saved {
        range,
        body: Body::Lost(loss),
    };
    // Emptying an image is no write of its machine's.
    if coverage.is_disk_image(&op.who, place, meta) && range.end < u64::MAX {
        let room = op.admit(place, 0, class)?;
        return Ok((Some(lost(0..meta.size, Loss::DiskImage)), room));
    }
    let saved_whole_at = op.at.known(meta.ino, |node| node.saved_whole_at)?;
    let whole = meta.size <= INLINE_BYTES
        && !class.is_regenerable()
        && saved_whole_at.is_none_or(|at| seconds_up() > at + WHOLE_EVERY);
    let range = if whole {
        0..meta.size
    } else {
        range.start.min(meta.size)..range.end.min(meta.size)
    };
    let bytes = range.end - range.start;
    let room = op.admit(place, bytes.min(meta.blocks * 512), class)?;
    // An append destroys nothing, unless it fills the rest of a block that was a hole.
    let may_fill_hole = !meta.size.is_multiple_of(BLOCK)
        && meta.blocks * 512
            < meta.size.next_multiple_of(BLOCK) + BLOCK * u64::from(meta.size > INLINE_BYTES);
    if range.is_empty() && !(may_fill_hole && room != Room::None) {
        return Ok((None, room));
    }
    let _uncounted = (room == Room::BeyondQuota).then(|| store.leave_uncounted(bytes));
    let saved = match room {
        Room::None => lost(range, Loss::NotKept),
        _ => store.save(file, meta.size, range)?,
    };
    Ok((Some(saved).filter(|saved| !saved.range.is_empty()), room))
}
