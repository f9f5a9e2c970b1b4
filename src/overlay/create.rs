//! Operations that add a name. They destroy nothing, but a rewind must know to remove it.

use std::ffi::OsStr;
use std::fs::File;
use std::io;

use super::actors::Attribution;
use super::handles::{Handle, Orphan};
use super::inodes::generation;
use super::place::Place;
use super::{Caller, Found, Overlay};
use crate::store::{Change, Event, Op, Outcome};
use crate::sys::clock::seconds_up;
use crate::sys::{self, Access, Dir, Ino, Meta, NewNode};

impl Overlay {
    pub fn make(
        &self,
        caller: &Caller,
        parent: Ino,
        name: &OsStr,
        new: NewNode<'_>,
    ) -> io::Result<Found> {
        self.or_unsaved(caller, |caller| {
            self.capture_and_make(caller, parent, name, new)
        })
    }

    fn capture_and_make(
        &self,
        caller: &Caller,
        parent: Ino,
        name: &OsStr,
        new: NewNode<'_>,
    ) -> io::Result<Found> {
        let _open = self.locks.pass_gate()?;
        let who = self.attribute(caller, None)?;
        let dir = self.dir(parent)?;
        let is_dir = matches!(new, NewNode::Dir { .. });
        let place = self.place_for(&who, parent, name, None, is_dir)?;
        let is_mount_point = self.permit_creation(&who, &place.path, new)?;
        place
            .treatment
            .map(|class| self.admit(&who, &place, 0, class))
            .transpose()?;

        let no_moves = self.locks.topology.read();
        let record = self
            .arrival(Op::Born, &who, &place, &dir, Meta::default())?
            .map(|event| self.store.begin(&[event]))
            .transpose()?;
        let made = match self.build_and_move_in(&who, &place, &dir, is_dir) {
            true => Ok(None),
            false => self.creating(caller, || Dir::of(&dir).make(name, new)),
        };
        let made = made.and_then(|file| {
            Ok((
                file.as_ref().map_or_else(
                    || self.tree.numbering.at(&dir, name),
                    |file| self.tree.numbering.of(file),
                )?,
                file,
            ))
        });
        if let Some(seq) = record {
            let born = made.as_ref().ok().map(|(meta, _)| *meta);
            self.store.finish(Outcome {
                born,
                ..Outcome::new(
                    seq,
                    made.is_ok(),
                    born.iter().map(|meta| meta.ctime).collect(),
                )
            });
        }
        let (meta, file) = made?;
        let found = self.enter_new(&who, &meta, Some(&place))?;
        self.restore.note_birth(&who, meta.ino);
        self.guards.note_creation(meta.ino, is_mount_point);
        drop(no_moves);
        if let Some(file) = file {
            self.cache(meta.ino, file, Access::ReadWrite);
        }
        Ok(found)
    }

    /// A rewind builds a large directory in the store and has its `mkdir` move that into place:
    /// one record and one round trip instead of several for each file.
    fn build_and_move_in(
        &self,
        who: &Attribution,
        place: &Place<'_>,
        dir: &File,
        is_dir: bool,
    ) -> bool {
        let move_in = |stage| {
            Dir::of(&stage).rename(
                self.store.layout.staged_name(&place.path),
                Dir::of(dir),
                place.name,
                libc::RENAME_NOREPLACE,
            )
        };
        is_dir
            && who.is_rewind
            && who.agent.is_none()
            && Dir::open_path(&self.store.layout.stage())
                .and_then(move_in)
                .is_ok()
    }

    pub fn tmpfile(&self, caller: &Caller, parent: Ino, perm: u32) -> io::Result<Found> {
        let dir = self.dir(parent)?;
        let file = self.creating(caller, || Dir::of(&dir).tmpfile(perm))?;
        let meta = self.tree.numbering.of(&file)?;
        let found = self.enter_new(&Attribution::default(), &meta, None)?;
        self.handles.lock().orphans.insert(
            meta.ino,
            Orphan {
                handle: Handle {
                    file: file.into(),
                    access: Access::ReadWrite,
                },
                held: None,
            },
        );
        Ok(found)
    }

    pub fn link(&self, caller: &Caller, ino: Ino, parent: Ino, name: &OsStr) -> io::Result<Found> {
        self.or_unsaved(caller, |caller| {
            self.capture_and_link(caller, ino, parent, name)
        })
    }

    fn capture_and_link(
        &self,
        caller: &Caller,
        ino: Ino,
        parent: Ino,
        name: &OsStr,
    ) -> io::Result<Found> {
        let _open = self.locks.pass_gate()?;
        let who = self.attribute(caller, None)?;
        let dir = self.dir(parent)?;
        let locked = self.locks.lock(ino);
        let file = self.open(&locked, ino, Access::Path)?.file;
        let meta = self.describe(self.tree.numbering.of(&file)?)?.meta;
        let names = self.names_of(ino)?;
        let sources = names
            .iter()
            .map(|name| self.place_for(&who, name.parent, &name.name, Some(ino), false))
            .collect::<io::Result<Vec<_>>>()?;
        let mut place = self.place_for(&who, parent, name, None, false)?;
        self.permit(&who, &place.path, false, "create")?;
        self.permit_alter(caller, &who, &meta, &sources)?;

        let source = sources.iter().max_by_key(|source| source.treatment);
        let adopted = source
            .is_some_and(|source| super::rename::is_demotion(source.treatment, place.treatment));
        place.treatment = place
            .treatment
            .max(source.and_then(|source| source.treatment));
        place
            .treatment
            .map(|class| self.admit(&who, &place, 0, class))
            .transpose()?;
        let _no_moves = self.locks.topology.read();
        let mut events = Vec::new();
        if let Some((source, class)) = source.zip(place.treatment) {
            // A later write through the new name changes the old one too, so a rewind must look there.
            self.note_unseen(source, &meta)?;
            events.push(
                Change::new(
                    Op::Attr,
                    who.author,
                    self.current_path(source)?,
                    class,
                    meta,
                )
                .into(),
            );
        }
        let op = if meta.nlink == 0 {
            Op::Born
        } else {
            Op::Linked { adopted }
        };
        events.extend(self.arrival(op, &who, &place, &dir, meta)?);
        let record = (!events.is_empty())
            .then(|| self.store.begin(&events))
            .transpose()?;

        self.restore.note(Some(&who), ino);
        let linked = Dir::of(&dir).link(name, &file);
        let after = self.tree.numbering.of(&file);
        if let Some(seq) = record {
            let ctime = after.as_ref().map_or(meta.ctime, |after| after.ctime);
            // Both entries are one change, so the inode must not seem to change between them.
            let ctimes = if events.len() == 2 && linked.is_ok() {
                vec![meta.ctime, ctime]
            } else {
                vec![ctime; events.len()]
            };
            self.store.finish(Outcome {
                born: after.as_ref().ok().copied(),
                ..Outcome::new(seq, linked.is_ok(), ctimes)
            });
        }
        linked?;
        let after = after?;
        let mut inodes = self.inodes.lock();
        inodes.enter(&after, 1);
        inodes.add_name(&after, parent, name);
        inodes.adopted.extend(adopted.then_some(ino));
        drop(inodes);
        self.handles.lock().orphans.remove(&ino);
        self.describe(after)
    }

    fn arrival(
        &self,
        op: Op,
        who: &Attribution,
        place: &Place<'_>,
        dir: &File,
        meta: Meta,
    ) -> io::Result<Option<Event>> {
        let Some(class) = place.treatment else {
            return Ok(None);
        };
        let dir_mtime = Some(self.tree.numbering.of(dir)?.mtime);
        Ok(Some(
            Change {
                dir_mtime,
                ..Change::new(op, who.author, self.current_path(place)?, class, meta)
            }
            .into(),
        ))
    }

    fn creating<T>(
        &self,
        caller: &Caller,
        create: impl FnOnce() -> io::Result<T>,
    ) -> io::Result<T> {
        sys::thread::set_umask(caller.umask)?;
        let is_other = self.owner.0 == 0 && (caller.uid, caller.gid) != self.owner;
        let created = if is_other {
            sys::thread::creating_as(caller.uid, caller.gid, create)
        } else {
            create()
        };
        sys::thread::set_umask(super::OWN_UMASK)?;
        created
    }

    fn enter_new(
        &self,
        who: &Attribution,
        meta: &Meta,
        place: Option<&Place<'_>>,
    ) -> io::Result<Found> {
        let mut inodes = self.inodes.lock();
        // The number may have belonged to an inode that was deleted from beneath.
        inodes.enter(meta, 1);
        inodes.adopted.remove(&meta.ino);
        let closing = self.handles.lock().remove(meta.ino);
        let node = inodes.get(meta.ino)?;
        (node.step, node.changed_at, node.saved_whole_at) =
            (who.author.step, seconds_up(), Some(seconds_up()));
        place.inspect(|place| inodes.add_name(meta, place.parent, place.name));
        let watched = self.may_cache(inodes.get(place.map_or(Ino::ROOT, |place| place.parent))?);
        drop(inodes);
        drop(closing);
        Ok(Found {
            meta: *meta,
            generation: generation(meta),
            watched,
        })
    }
}
