//! Taking a name away, by unlink, rmdir or a rename over it, after saving the inode behind it.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStringExt;

use super::actors::Attribution;
use super::handles::{Handle, Orphan};
use super::locks::Locked;
use super::place::Place;
use super::{Caller, Overlay};
use crate::store::owner::READ;
use crate::store::{
    Body, Change, Event, Exemption, HeldId, Loss, Need, Op, Outcome, Room, Saved, Uncounted,
};
use crate::sys::{Access, Dir, Ino, Kind, Meta, RelPath, Timestamp, xattr};

/// A file up to this size goes into the journal record, which costs less than moving it.
const COPY_BYTES: u64 = 64 << 10;

/// An inode that is about to lose a name.
pub struct Victim {
    pub meta: Meta,
    handle: Handle,
    /// Its record, still without path and directory time. `None` where nothing is captured.
    change: Option<Change>,
    /// The name under which the inode itself is to go into the store.
    hold: Option<HeldId>,
    is_held: bool,
    _uncounted: Option<Uncounted>,
}

impl Overlay {
    pub fn remove(
        &self,
        caller: &Caller,
        parent: Ino,
        name: &OsStr,
        is_dir: bool,
    ) -> io::Result<()> {
        self.or_unsaved(caller, |caller| {
            self.capture_and_remove(caller, parent, name, is_dir)
        })
    }

    fn capture_and_remove(
        &self,
        caller: &Caller,
        parent: Ino,
        name: &OsStr,
        is_dir: bool,
    ) -> io::Result<()> {
        let _open = self.locks.pass_gate()?;
        let who = self.attribute(caller, None)?;
        let dir = self.dir(parent)?;
        let seen = self.observe(parent, &dir, name, 0)?.meta;
        let locked = self.locks.lock(seen.ino);
        let place = self.place_for(&who, parent, name, Some(seen.ino), seen.is_dir())?;
        self.permit_removal(&who, &place, &seen)?;
        let mut victim = self.save_victim(&locked, &who, &place, &seen, false)?;

        let _no_moves = self.locks.topology.read();
        let record = self
            .removal(&mut victim, &place, &dir)?
            .map(|event| self.store.begin(&[event]))
            .transpose()?;
        self.restore.note(Some(&who), seen.ino);
        let removed = match victim.hold {
            Some(id) if !is_dir && self.store.held.take(id, Dir::of(&dir), name).is_ok() => {
                victim.is_held = true;
                Ok(())
            }
            _ => self
                .hold(&mut victim)
                .and_then(|()| Dir::of(&dir).remove(name, is_dir)),
        };
        let ctime = self.settle_victim(victim, &place, removed.is_ok());
        if let Some(seq) = record {
            self.store
                .finish(Outcome::new(seq, removed.is_ok(), vec![ctime]));
        }
        removed
    }

    /// Whether `git worktree remove` has just emptied the workspace. It goes on to remove the directory
    /// itself, which fails while that is a mount point.
    pub fn is_removed_worktree(&self, caller: &Caller, parent: Ino) -> bool {
        parent == Ino::ROOT
            && self.actors.removes_worktree(caller.pid)
            && self
                .tree
                .cursor()
                .list(&RelPath::root())
                .is_ok_and(|names| names.is_empty())
    }

    pub(super) fn save_victim(
        &self,
        locked: &Locked<'_>,
        who: &Attribution,
        place: &Place<'_>,
        seen: &Meta,
        is_replaced: bool,
    ) -> io::Result<Victim> {
        let has_bytes = seen.is_file() && seen.size > 0 && place.treatment.is_some();
        let mut handle = self.open(
            locked,
            seen.ino,
            if has_bytes {
                Access::Read
            } else {
                Access::Path
            },
        )?;
        if has_bytes {
            self.check_unlocked(&handle.file)?;
        }
        let Some(class) = place.treatment else {
            return Ok(Victim {
                meta: *seen,
                handle,
                change: None,
                hold: None,
                _uncounted: None,
                is_held: false,
            });
        };
        let xattrs =
            Some(self.with_owner_access(locked, &handle.file, || xattr::all(handle.file.as_fd()))?);
        let mut meta = self.tree.numbering.of(&handle.file)?;
        if meta.is_file() && meta.size > 0 && !has_bytes {
            handle = self.open(locked, seen.ino, Access::Read)?;
            meta = self.tree.numbering.of(&handle.file)?;
        }
        self.note_unseen(place, &meta)?;
        self.check_seen(who, meta.ino)?;
        let link = (meta.kind() == Kind::Symlink)
            .then(|| Dir::of(&handle.file).read_link(""))
            .transpose()?
            .map(OsStringExt::into_vec);
        let (class, exemption) = self.terms_of_removal(who, place, class, &meta, is_replaced);
        let mut change = Change {
            xattrs,
            link,
            exemption,
            is_private: self.is_private(place, &handle.file, &meta),
            ..Change::new(Op::Removed, who.author, RelPath::root(), class, meta)
        };
        let uncounted =
            exemption.map(|_| self.store.leave_uncounted(meta.size.min(meta.blocks * 512)));
        let hold = self.save_contents(who, place, &handle.file, &mut change)?;
        Ok(Victim {
            meta,
            handle,
            _uncounted: uncounted,
            change: Some(change),
            hold,
            is_held: false,
        })
    }

    /// Returns the name under which the inode itself is to go into the store, if it is.
    fn save_contents(
        &self,
        who: &Attribution,
        place: &Place<'_>,
        file: &File,
        change: &mut Change,
    ) -> io::Result<Option<HeldId>> {
        let (meta, class) = (change.meta, change.class);
        // Build tools keep each output under two names and drop the older. The bytes live on.
        let lives_on =
            class.is_regenerable() && meta.has_other_names() && self.names_of(meta.ino)?.len() > 1;
        let size = if meta.is_file() && !lives_on {
            meta.size
        } else {
            0
        };
        let bytes = size.min(meta.blocks * 512);
        // An inode with another name could change through that, and one that the indexer cannot read is no use.
        let readable =
            self.owner.0 == 0 || (meta.uid == self.owner.0 && meta.mode & libc::S_IRUSR != 0);
        // One that only a directory closes to the owner would lie open in the store.
        let would_leak = change.is_private
            && self
                .store
                .owner
                .as_ref()
                .is_some_and(|owner| owner.may_use(READ, file, &meta));
        let is_moved =
            size > COPY_BYTES && meta.nlink == 1 && readable && !would_leak && self.store_is_near;
        let copied = if is_moved || size <= COPY_BYTES {
            0
        } else {
            bytes
        };
        let yields = change.exemption == Some(Exemption::Yielding);
        let loss = if change.exemption.is_none() {
            let need = Need {
                is_removal: true,
                ..who.need(bytes, class)
            };
            match self.find_room(who, place, need)? {
                Room::None => Some(Loss::Expired),
                room => {
                    change.exemption = (room == Room::BeyondQuota).then_some(Exemption::Yielding);
                    None
                }
            }
        } else if yields && self.gives_space_back(who, place, bytes) {
            Some(Loss::NoRoom)
        } else if self.store.has_room_for_deletion(copied) || who.is_rewind {
            None
        } else if yields {
            Some(self.without_room_for(bytes)?)
        } else {
            return Err(self.store.refuse(bytes, false));
        };
        let whole = |body| {
            Some(Saved {
                range: 0..size,
                body,
            })
        };
        let hold = (is_moved && loss.is_none()).then(|| self.store.held.fresh_id());
        change.saved = match (loss, hold) {
            _ if size == 0 => None,
            (Some(loss), _) => whole(Body::Lost(loss)),
            (None, Some(id)) => whole(Body::Held { id, checksum: None }),
            (None, None) => Some(self.store.save(file, size, 0..size)?),
        };
        Ok(hold)
    }

    /// The victim's record. The caller holds `topology`.
    pub(super) fn removal(
        &self,
        victim: &mut Victim,
        place: &Place<'_>,
        dir: &File,
    ) -> io::Result<Option<Event>> {
        let Some(change) = victim.change.take() else {
            return Ok(None);
        };
        Ok(Some(
            Change {
                path: self.current_path(place)?,
                dir_mtime: Some(self.tree.numbering.of(dir)?.mtime),
                ..change
            }
            .into(),
        ))
    }

    /// Links the victim into the store, or where that is not possible, as across a nested mount, copies it.
    pub(super) fn hold(&self, victim: &mut Victim) -> io::Result<()> {
        let Some(id) = victim.hold else { return Ok(()) };
        let held = &self.store.held;
        victim.is_held = held.link(id, &victim.handle.file).is_ok();
        let copied = if victim.is_held {
            Ok(())
        } else {
            held.copy(id, &victim.handle.file, 0..victim.meta.size)
                .and_then(|(copy, _)| copy.sync_all())
        };
        let durable = copied.and_then(|()| {
            if self.store.is_strict() {
                held.dir.sync_all()
            } else {
                Ok(())
            }
        });
        durable.map_err(|err| self.store.failure(err))
    }

    /// Brings the tables in line with what happened, and returns the inode's ctime.
    pub(super) fn settle_victim(
        &self,
        victim: Victim,
        place: &Place<'_>,
        removed: bool,
    ) -> Timestamp {
        let Victim {
            meta,
            handle,
            hold,
            is_held,
            ..
        } = victim;
        match hold {
            Some(_) if removed => self.store.held_changed(),
            Some(id) => self.store.held.discard(id),
            None => {}
        }
        let ctime = if removed && !meta.has_other_names() {
            meta.ctime
        } else {
            self.ctime_of(&handle.file)
        };
        if removed {
            let mut inodes = self.inodes.lock();
            inodes.remove_name(meta.ino, place.parent, place.name);
            if !meta.has_other_names() {
                inodes.adopted.remove(&meta.ino);
            }
            if inodes.get(meta.ino).is_ok_and(|node| node.names.is_empty()) {
                self.handles.lock().orphans.insert(
                    meta.ino,
                    Orphan {
                        handle,
                        held: hold.filter(|_| is_held),
                    },
                );
            }
        }
        ctime
    }
}
