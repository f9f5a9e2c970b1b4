//! Changes to an inode's contents and attributes: check, capture, change.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsFd;

use super::actors::Attribution;
use super::inodes::{Name, stamp};
use super::locks::Locked;
use super::place::{Place, best_kept};
use super::{Caller, Found, Overlay};
use crate::store::{
    Blind, Body, Change, Class, Exemption, INLINE_BYTES, Loss, Op, Outcome, Room, Saved,
};
use crate::sys::clock::seconds_up;
use crate::sys::{Access, Alter, BLOCK, Ino, Meta, xattr};

/// A small file is saved whole at its first change and again after this many seconds, so that its
/// versions do not depend on the live file, which may change unseen.
const WHOLE_EVERY: u32 = 60;

/// About how much more of the disk the file takes afterwards.
fn growth(change: &Alter<'_>, meta: &Meta) -> u64 {
    let (offset, len) = match *change {
        Alter::Write { offset, data } => (offset, data.len() as u64),
        Alter::Allocate { mode, .. } if mode & libc::FALLOC_FL_PUNCH_HOLE != 0 => return 0,
        Alter::Copy { offset, len, .. } | Alter::Allocate { offset, len, .. } => (offset, len),
        _ => return 0,
    };
    offset
        .saturating_add(len)
        .saturating_sub(meta.size.max(offset))
}

impl Overlay {
    /// Returns the bytes written and the inode afterwards. A program's writes go through `write`.
    pub fn alter(&self, caller: &Caller, ino: Ino, change: Alter<'_>) -> io::Result<(u64, Found)> {
        self.or_unsaved(caller, |caller| self.capture_and_alter(caller, ino, change))
    }

    fn capture_and_alter(
        &self,
        caller: &Caller,
        ino: Ino,
        change: Alter<'_>,
    ) -> io::Result<(u64, Found)> {
        let _open = self.locks.pass_gate()?;
        let who = self.attribute(caller, Some(ino))?;
        let locked = self.locks.lock(ino);
        let Alter::Truncate { size } = change else {
            return self.alter_locked(caller, &who, &locked, ino, change);
        };
        let (edits, mut altered) = (
            self.restore.take_staged(&who, ino),
            self.alter_locked(caller, &who, &locked, ino, change)?,
        );
        let patched = edits.iter().try_for_each(|edit| {
            edit.apply(size, |change| {
                altered = self.alter_locked(caller, &who, &locked, ino, change)?;
                Ok(altered.0)
            })
        });
        if !edits.is_empty() {
            self.beneath.invalidate(super::Stale::Inode(ino));
        }
        patched.map(|()| altered)
    }

    fn alter_locked(
        &self,
        caller: &Caller,
        who: &Attribution,
        locked: &Locked<'_>,
        ino: Ino,
        change: Alter<'_>,
    ) -> io::Result<(u64, Found)> {
        let file = self
            .open(
                locked,
                ino,
                if change.destroys().is_some() {
                    Access::ReadWrite
                } else {
                    Access::Path
                },
            )?
            .file;
        let may_lose_xattrs = matches!(
            change,
            Alter::Chmod { .. }
                | Alter::Chown { .. }
                | Alter::SetXattr { .. }
                | Alter::RemoveXattr { .. }
        );
        let xattrs = may_lose_xattrs
            .then(|| self.with_owner_access(locked, &file, || xattr::all(file.as_fd())))
            .transpose()?;
        let meta = self.tree.numbering.of(&file)?;
        if caller.drops_privileges
            && let Some(perm) = caller
                .perm_after_write(&meta)
                .filter(|_| self.may_chmod(&meta))
        {
            let caller = &Caller {
                drops_privileges: false,
                ..*caller
            };
            self.alter_locked(caller, who, locked, ino, Alter::Chmod { perm })?;
            self.beneath.invalidate(super::Stale::Attributes(ino));
            return self.alter_locked(caller, who, locked, ino, change);
        }

        self.note_attributes(&meta);
        let names = self.names_to_alter(locked, &meta)?;
        let places = names
            .iter()
            .map(|name| self.place_for(who, name.parent, &name.name, Some(ino), meta.is_dir()))
            .collect::<io::Result<Vec<_>>>()?;
        self.permit_alter(caller, who, &meta, &places)?;
        // Refused writeback would lose the stores of every program that maps the page.
        if change.destroys().is_some() && !caller.is_writeback {
            self.check_unlocked(&file)?;
        }
        let place = best_kept(&places);
        let destroyed = change.destroys().map_or(0, |range| {
            range.end.min(meta.size).saturating_sub(range.start)
        });
        place.filter(|_| destroyed > 0).map_or(Ok(()), |place| {
            self.check_brake(who, place, &meta, "overwrite")
        })?;
        let captured = place.and_then(|place| {
            Some((
                place,
                self.class_for(who, place, place.treatment?, &meta, destroyed),
            ))
        });
        captured.map_or(Ok(()), |(place, _)| self.note_unseen(place, &meta))?;
        if !self.check_seen_for(who, ino, &change, caller.is_writeback)? {
            return Ok((0, self.describe(meta)?));
        }
        let record = match captured {
            Some((place, class)) => {
                self.admit_growth(who, place, growth(&change, &meta))?;
                let (saved, room) = match change.destroys() {
                    Some(range) => self.save_overwritten(who, place, &file, &meta, class, range)?,
                    None => (None, self.admit(who, place, 0, class)?),
                };
                let op = if change.destroys().is_some() {
                    Op::Data
                } else {
                    Op::Attr
                };
                let is_private = self.is_private(place, &file, &meta);
                let _no_moves = self.locks.topology.read();
                let entry = Change {
                    is_private,
                    exemption: (room == Room::BeyondQuota).then_some(Exemption::Yielding),
                    saved,
                    xattrs,
                    ..Change::new(op, who.author, self.current_path(place)?, class, meta)
                };
                let whole = entry.op == Op::Data && (meta.size == 0 || entry.saves_whole_file());
                Some((self.store.begin(&[entry.into()])?, whole))
            }
            None => None,
        };

        self.restore.note(Some(who), ino);
        let changed = change.apply(&file);
        if caller.is_writeback
            && self.owner.0 != 0
            && meta.mode & (libc::S_ISUID | libc::S_ISGID) != 0
        {
            // A store to a mapping keeps these bits, but the daemon's write has cleared them.
            _ = Alter::Chmod { perm: meta.perm() }.apply(&file);
        }
        let after = self.tree.numbering.of(&file);
        if let Some((seq, _)) = record {
            // A change of contents that failed may still have been made in part.
            let done = changed.is_ok() || change.destroys().is_some();
            self.store.finish(Outcome::new(
                seq,
                done,
                after.iter().map(|after| after.ctime).collect(),
            ));
        }
        let after = after?;
        if let Ok(node) = self.inodes.lock().get(ino) {
            (node.stamp, node.step, node.changed_at) =
                (stamp(&after), who.author.step, seconds_up());
            node.saved_whole_at = record
                .filter(|(_, whole)| *whole)
                .map(|_| node.changed_at)
                .or(node.saved_whole_at);
        }
        places.iter().for_each(|place| self.recheck_tag(place));
        Ok((changed?, self.describe(after)?))
    }

    /// The names under which a change to the inode shows. One without any needs no capture.
    fn names_to_alter(&self, _: &Locked<'_>, meta: &Meta) -> io::Result<Vec<Name>> {
        let names = self.names_of(meta.ino)?;
        if !names.is_empty() || meta.nlink == 0 || meta.is_dir() {
            return Ok(names);
        }
        let held = self
            .handles
            .lock()
            .orphans
            .get(&meta.ino)
            .and_then(|orphan| orphan.held);
        let _uncounted = self.store.leave_uncounted(meta.size);
        match held {
            Some(id) => self
                .store
                .held
                .detach(id)
                .map_err(|err| self.store.failure(err))?,
            None => self.find_other_names(meta.ino)?,
        }
        self.names_of(meta.ino)
    }

    /// Records that the file is not as the daemon left it, ahead of a record that builds on it.
    pub(super) fn note_unseen(&self, place: &Place<'_>, meta: &Meta) -> io::Result<()> {
        let unseen = meta.is_file()
            && self
                .inodes
                .lock()
                .get(meta.ino)
                .is_ok_and(|node| node.stamp != stamp(meta));
        if unseen {
            self.store
                .note(&[Change::blind(Blind::Beneath, place.path.clone()).into()])
                .map_err(|err| self.store.failure(err))?;
            if let Ok(node) = self.inodes.lock().get(meta.ino) {
                (node.stamp, node.saved_whole_at) = (stamp(meta), None);
            }
            self.restore.note(None, meta.ino);
            self.beneath.invalidate(super::Stale::Inode(meta.ino));
        }
        Ok(())
    }

    fn save_overwritten(
        &self,
        who: &Attribution,
        place: &Place<'_>,
        file: &File,
        meta: &Meta,
        class: Class,
        range: Range<u64>,
    ) -> io::Result<(Option<Saved>, Room)> {
        // Emptying an image is no write of its machine's.
        if self.is_disk_image(who, place, meta) && range.end < u64::MAX {
            let lost = Saved {
                range: 0..meta.size,
                body: Body::Lost(Loss::DiskImage),
            };
            return Ok((Some(lost), self.admit(who, place, 0, class)?));
        }
        let saved_whole_at = self.inodes.lock().get(meta.ino)?.saved_whole_at;
        let whole = meta.size <= INLINE_BYTES
            && !class.is_regenerable()
            && saved_whole_at.is_none_or(|at| seconds_up() > at + WHOLE_EVERY);
        let range = if whole {
            0..meta.size
        } else {
            range.start.min(meta.size)..range.end.min(meta.size)
        };
        let room = self.admit(
            who,
            place,
            (range.end - range.start).min(meta.blocks * 512),
            class,
        )?;
        let wanted = room != Room::None;
        // An append destroys nothing, unless it fills the rest of a block that was a hole.
        let may_fill_hole = !meta.size.is_multiple_of(BLOCK)
            && meta.blocks * 512
                < meta.size.next_multiple_of(BLOCK) + BLOCK * u64::from(meta.size > INLINE_BYTES);
        if range.is_empty() && !(may_fill_hole && wanted) {
            return Ok((None, room));
        }
        let _uncounted = (room == Room::BeyondQuota)
            .then(|| self.store.leave_uncounted(range.end - range.start));
        let saved = if wanted {
            self.store.save(file, meta.size, range)?
        } else {
            Saved {
                range,
                body: Body::Lost(Loss::Expired),
            }
        };
        Ok((Some(saved).filter(|saved| !saved.range.is_empty()), room))
    }

    pub fn copy(
        &self,
        caller: &Caller,
        from: Ino,
        from_offset: u64,
        to: Ino,
        offset: u64,
        len: u64,
    ) -> io::Result<u64> {
        let from = self.handle(from, Access::Read)?;
        // Only what will really be overwritten is worth saving, and the reply has 32 bits.
        let len = len
            .min(from.metadata()?.len().saturating_sub(from_offset))
            .min(1 << 30);
        if len == 0 {
            Ok(0)
        } else {
            Ok(self
                .alter(
                    caller,
                    to,
                    Alter::Copy {
                        from: &from,
                        from_offset,
                        offset,
                        len,
                    },
                )?
                .0)
        }
    }

    fn may_chmod(&self, meta: &Meta) -> bool {
        [0, meta.uid].contains(&self.owner.0)
    }

    /// Changes the mode as a write by an ordinary user does.
    /// Returns false where the daemon may not. The disk then does it when it writes.
    pub fn drop_privileges(&self, caller: &Caller, ino: Ino) -> io::Result<bool> {
        let meta = self.getattr(ino)?.meta;
        if let Some(perm) = caller.perm_after_write(&meta) {
            if !self.may_chmod(&meta) {
                return Ok(false);
            }
            self.alter(caller, ino, Alter::Chmod { perm })?;
            self.beneath.invalidate(super::Stale::Attributes(ino));
        }
        Ok(true)
    }
}
