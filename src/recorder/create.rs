//! Operations that add a name. They destroy nothing, but a rewind must know to remove it.

use std::ffi::OsStr;
use std::fs::File;
use std::io;

use super::caller::OWN_UMASK;
use super::coverage::is_demotion;
use super::operation::Operation;
use super::permit;
use super::place::Place;
use super::state::Recorder;
use crate::store::{Op, Outcome};
use crate::sys::clock::seconds_up;
use crate::sys::{self, Access, Dir, Ino, Meta, NewNode};

pub fn make(op: &Operation<'_>, parent: Ino, name: &OsStr, new: NewNode<'_>) -> io::Result<Meta> {
    let (recorder, dir) = (op.recorder, op.inodes.dir(parent)?);
    let is_dir = matches!(new, NewNode::Dir { .. });
    let place = op.place((parent, name), None, is_dir)?;
    let is_mount_point = permit::creation(op, &place.path, new)?;
    let admit = |class| op.admit(&place, 0, class);
    place.treatment.map(admit).transpose()?;

    let _no_moves = recorder.locks.topology.read();
    op.keep_trace_of_gap(&place, &dir);
    let birth = |class| op.in_dir(&dir, op.change(Op::Born, &place, class, Meta::default())?);
    let record = op.begin(place.treatment.map(birth).transpose()?.as_slice())?;
    let draft = is_dir.then(|| recorder.drafts.move_in(&place.path, &dir));
    let made = if let Some(moved) = draft.flatten() {
        moved.map(|()| None)
    } else if is_dir && move_in_staged(op, &place, &dir) {
        Ok(None)
    } else {
        as_caller(op, || Dir::of(&dir).make(name, new))
    };
    let made = made.and_then(|file| match &file {
        Some(open) => Ok((recorder.meta(open)?, file)),
        None => Ok((recorder.tree.numbering.at(&dir, name)?, file)),
    });
    if let Some(seq) = record {
        let born = made.as_ref().ok().map(|(meta, _)| *meta);
        let ctimes = born.iter().map(|meta| meta.ctime).collect();
        let outcome = Outcome::new(seq, made.is_ok(), ctimes);
        recorder.store.finish(Outcome { born, ..outcome });
    }
    let (meta, file) = made?;
    enter_new(op, &meta, Some((parent, name)), file)?;
    recorder.restore.note_birth(&op.who, meta.ino);
    recorder.guards.note_creation(meta.ino, is_mount_point);
    Ok(meta)
}

/// A rewind builds a large directory in the store and has its `mkdir` move that into place:
/// one record and one round trip instead of several for each file.
fn move_in_staged(op: &Operation<'_>, place: &Place<'_>, dir: &File) -> bool {
    let layout = &op.recorder.store.layout;
    let move_in = |stage| {
        let staged = layout.staged_name(&place.path);
        Dir::of(&stage).rename(staged, Dir::of(dir), place.name, sys::RENAME_NOREPLACE)
    };
    op.who.is_rewind
        && op.who.agent.is_none()
        && Dir::open_path(&layout.stage()).and_then(move_in).is_ok()
}

pub fn tmpfile(op: &Operation<'_>, parent: Ino, perm: u32) -> io::Result<Meta> {
    let dir = op.inodes.dir(parent)?;
    let file = as_caller(op, || Dir::of(&dir).tmpfile(perm))?;
    let meta = op.recorder.meta(&file)?;
    enter_new(op, &meta, None, Some(file)).map(|()| meta)
}

pub fn link(op: &Operation<'_>, ino: Ino, parent: Ino, name: &OsStr) -> io::Result<Meta> {
    let Recorder { locks, store, .. } = op.recorder;
    let dir = op.inodes.dir(parent)?;
    let locked = locks.lock(ino);
    let file = op.inodes.open(&locked, ino, Access::Path)?.file;
    let (mut meta, names) = (op.recorder.meta(&file)?, op.at.names_of(ino)?);
    if names.is_empty() && op.inodes.held_as(ino).is_some() {
        meta.nlink = 0;
    }
    let sources = op.places(&names, &meta)?;
    let mut place = op.place((parent, name), None, false)?;
    permit::path(op, &place.path, false, "create")?;
    permit::names(op, &meta, &sources, "change")?;

    let source = sources.iter().max_by_key(|source| source.treatment);
    let before = source.and_then(|source| source.treatment);
    let adopted = is_demotion(before, place.treatment);
    place.treatment = place.treatment.max(before);
    let admit = |class| op.admit(&place, 0, class);
    place.treatment.map(admit).transpose()?;
    let _no_moves = locks.topology.read();
    op.keep_trace_of_gap(&place, &dir);
    let mut events = Vec::new();
    if let Some(class) = place.treatment {
        // A later write through the new name changes the old one too, so a rewind must look there.
        if let Some(source) = source {
            op.at.note_unseen(source, &meta)?;
            events.push(op.change(Op::Attr, source, class, meta)?.into());
        }
        let arrival = if meta.nlink == 0 {
            Op::Born
        } else {
            Op::Linked { adopted }
        };
        events.push(op.in_dir(&dir, op.change(arrival, &place, class, meta)?)?);
    }
    let record = op.begin(&events)?;

    op.recorder.restore.note(&op.who, ino);
    let linked = Dir::of(&dir).link(name, &file);
    let after = op.recorder.meta(&file);
    if let Some(seq) = record {
        let born = after.as_ref().ok().copied();
        let mut ctimes = vec![born.unwrap_or(meta).ctime; events.len()];
        // Both entries are one change, so the inode must not seem to change between them.
        if events.len() == 2 && linked.is_ok() {
            ctimes[0] = meta.ctime;
        }
        let outcome = Outcome::new(seq, linked.is_ok(), ctimes);
        store.finish(Outcome { born, ..outcome });
    }
    let after = linked.and(after)?;
    if adopted {
        op.recorder.coverage.set_adopted(ino, true);
    }
    op.inodes.linked(&after, parent, name);
    Ok(after)
}

/// Creates with the caller's umask, user and group.
fn as_caller<T>(op: &Operation<'_>, create: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let (caller, own) = (op.caller, &op.recorder.own);
    sys::thread::set_umask(caller.umask)?;
    let created = if own.uid == 0 && (caller.uid, caller.gid) != (own.uid, own.gid) {
        sys::thread::creating_as(caller.uid, caller.gid, create)
    } else {
        create()
    };
    sys::thread::set_umask(OWN_UMASK)?;
    created
}

fn enter_new(
    op: &Operation<'_>,
    meta: &Meta,
    name: Option<(Ino, &OsStr)>,
    file: Option<File>,
) -> io::Result<()> {
    // The number may have belonged to an inode that was deleted from beneath.
    op.recorder.coverage.set_adopted(meta.ino, false);
    op.inodes.born(meta, name, file);
    let (step, now) = (op.who.author.step, seconds_up());
    op.at.known(meta.ino, |node| {
        (node.step, node.changed_at, node.saved_whole_at) = (step, now, Some(now))
    })
}
