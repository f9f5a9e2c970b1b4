//! Taking a name away, by unlink, rmdir or a rename over it, after saving the inode behind it.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;

use super::inodes::Handle;
use super::locks::Locked;
use super::operation::Operation;
use super::permit;
use super::place::Place;
use super::state::Recorder;
use crate::store::owner::READ;
use crate::store::{Body, Change, Event, HeldId, Op, Outcome, Saved, Uncounted};
use crate::sys::{self, Access, Dir, Ino, Meta, RelPath, Timestamp, xattr};

/// A file up to this size goes into the journal record, which costs less than moving it.
const COPY_BYTES: u64 = 64 << 10;

pub fn remove(op: &Operation<'_>, parent: Ino, name: &OsStr, is_dir: bool) -> io::Result<()> {
    let Recorder { locks, store, .. } = op.recorder;
    let dir = op.inodes.dir(parent)?;
    let seen = op.inodes.look(parent, &dir, name, 0)?;
    let locked = locks.lock(seen.ino);
    let place = op.place((parent, name), Some(seen.ino), seen.is_dir())?;
    permit::removal(op, &place, &seen)?;
    let mut victim = Victim::save(op, &locked, place, &seen, false)?;

    let _no_moves = locks.topology.read();
    op.keep_trace_of_gap(&victim.place, &dir);
    let record = op.begin(victim.record(&dir)?.as_slice())?;
    op.recorder.restore.note(&op.who, seen.ino);
    let removed = match victim.hold {
        Some(id) if !is_dir && store.held.take(id, Dir::of(&dir), name).is_ok() => {
            victim.is_held = true;
            Ok(())
        }
        _ => victim
            .hold()
            .and_then(|()| Dir::of(&dir).remove(name, is_dir)),
    };
    let ctime = victim.settle(removed.is_ok());
    if let Some(seq) = record {
        store.finish(Outcome::new(seq, removed.is_ok(), vec![ctime]));
    }
    removed
}

/// An inode that is about to lose a name.
pub struct Victim<'a> {
    op: &'a Operation<'a>,
    place: Place<'a>,
    meta: Meta,
    handle: Handle,
    /// Its record, still without path and directory time. `None` where nothing is captured.
    change: Option<Change>,
    /// The name under which the inode itself is to go into the store.
    hold: Option<HeldId>,
    is_held: bool,
    _uncounted: Option<Uncounted>,
}

impl<'a> Victim<'a> {
    /// `is_replaced` is for a rename over it.
    pub fn save(
        op: &'a Operation<'a>,
        locked: &Locked<'_>,
        place: Place<'a>,
        seen: &Meta,
        is_replaced: bool,
    ) -> io::Result<Self> {
        let (recorder, treatment) = (op.recorder, place.treatment);
        let has_bytes = seen.is_file() && seen.size > 0 && treatment.is_some();
        let access = Access::for_bytes(has_bytes);
        let mut victim = Self {
            op,
            place,
            meta: *seen,
            handle: op.inodes.open(locked, seen.ino, access)?,
            change: None,
            hold: None,
            is_held: false,
            _uncounted: None,
        };
        let Some(class) = treatment else {
            return Ok(victim);
        };
        let (mut file, place) = (victim.handle.file.clone(), &victim.place);
        has_bytes
            .then(|| recorder.check_unlocked(&file))
            .transpose()?;
        let xattrs =
            recorder.with_owner_access(op.inodes, locked, &file, || xattr::all(file.as_fd()))?;
        let mut meta = recorder.meta(&file)?;
        if meta.is_file() && meta.size > 0 && !has_bytes {
            victim.handle = op.inodes.open(locked, seen.ino, Access::Read)?;
            file = victim.handle.file.clone();
            meta = recorder.meta(&file)?;
        }
        op.at.note_unseen(place, &meta)?;
        op.check_seen(meta.ino)?;
        let link = sys::link_target(&file, &meta);
        let (class, exemption) =
            (recorder.coverage).terms_of_removal(&op.who, place, class, &meta, is_replaced);
        let mut change = Change {
            xattrs: Some(xattrs),
            link: link?,
            exemption,
            is_private: op.at.is_private(place, &file, &meta),
            ..Change::new(Op::Removed, op.who.author, RelPath::root(), class, meta)
        };
        let bytes = meta.size.min(meta.blocks * 512);
        victim._uncounted = exemption.map(|_| recorder.store.leave_uncounted(bytes));
        victim.save_contents(&mut change)?;
        (victim.meta, victim.change) = (meta, Some(change));
        Ok(victim)
    }

    fn save_contents(&mut self, change: &mut Change) -> io::Result<()> {
        let recorder = self.op.recorder;
        let (coverage, own, store) = (&recorder.coverage, &recorder.own, &recorder.store);
        let (meta, file) = (change.meta, &*self.handle.file);
        // Build tools keep each output under two names and drop the older. The bytes live on.
        let lives_on = change.class.is_regenerable()
            && meta.has_other_names()
            && self.op.at.names_of(meta.ino)?.len() > 1;
        let has_bytes = meta.is_file() && !lives_on;
        let size = if has_bytes { meta.size } else { 0 };
        let bytes = size.min(meta.blocks * 512);
        // An inode with another name could change through that, and one that the indexer cannot read is no use.
        let readable = own.uid == 0 || (meta.uid == own.uid && meta.mode & sys::S_IRUSR != 0);
        // One that only a directory closes to the owner would lie open in the store.
        let would_leak = change.is_private
            && (store.owner.as_ref()).is_some_and(|owner| owner.may_use(READ, file, &meta));
        let is_moved = size > COPY_BYTES
            && meta.nlink == 1
            && readable
            && !would_leak
            && coverage.store_is_near;
        let is_copied = !is_moved && size > COPY_BYTES;
        let copied = if is_copied { bytes } else { 0 };
        let loss = coverage.admit_removal(&self.op.who, &self.place, change, bytes, copied)?;
        self.hold = (is_moved && loss.is_none()).then(|| store.held.fresh_id());
        let range = 0..size;
        let whole = |body| Some(Saved { range, body });
        change.saved = match (loss, self.hold) {
            _ if size == 0 => None,
            (Some(loss), _) => whole(Body::Lost(loss)),
            (None, Some(id)) => whole(Body::Held { id, checksum: None }),
            (None, None) => Some(store.save(file, size, 0..size)?),
        };
        Ok(())
    }

    /// Its record, if it is captured. The caller holds `topology`.
    pub fn record(&mut self, dir: &File) -> io::Result<Option<Event>> {
        let Some(mut change) = self.change.take() else {
            return Ok(None);
        };
        change.path = self.op.at.current_path(&self.place)?;
        self.op.in_dir(dir, change).map(Some)
    }

    /// Links the inode into the store, or where that is not possible, as across a nested mount, copies it.
    pub fn hold(&mut self) -> io::Result<()> {
        let Some(id) = self.hold else { return Ok(()) };
        let (store, file) = (&self.op.recorder.store, &self.handle.file);
        self.is_held = store.held.link(id, file).is_ok();
        let make_durable = || {
            if !self.is_held {
                store.held.copy(id, file, 0..self.meta.size)?.0.sync_all()?;
            }
            store
                .is_strict()
                .then(|| store.held.dir.sync_all())
                .transpose()
        };
        make_durable().map(drop).map_err(|err| store.failure(err))
    }

    /// Brings the tables in line with what happened, and returns the inode's ctime.
    pub fn settle(self, is_removed: bool) -> Timestamp {
        let (recorder, meta) = (self.op.recorder, self.meta);
        match self.hold {
            Some(_) if is_removed => recorder.store.held_changed(),
            Some(id) => recorder.store.held.discard(id),
            None => {}
        }
        if is_removed && self.place.treatment.is_none() {
            self.op.note_loss(&self.place, &meta);
        }
        let ctime = if is_removed && !meta.has_other_names() {
            recorder.coverage.set_adopted(meta.ino, false);
            meta.ctime
        } else {
            recorder.ctime_of(&self.handle.file)
        };
        if is_removed {
            let name = (self.place.parent, self.place.name);
            let held = self.hold.filter(|_| self.is_held);
            self.op.inodes.unlinked(meta.ino, name, self.handle, held);
        }
        ctime
    }
}
