//! Changes that bypass the mount: they are recorded as blind spots, and the kernel is told to
//! drop what it has cached of them.

use std::collections::HashSet;
use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::Overlay;
use crate::store::{Blind, Change, Event, Gap, GapCause};
use crate::sys::watch::{Notice, WatchId, Watcher};
use crate::sys::{self, Access, Dir, Ino, Timestamp};

/// Directories beyond this many are cached for a second only, which bounds the daemon's memory.
const MOST_WATCHES: usize = 100_000;

/// Something that the kernel may have cached wrongly. Telling it can wait on a request, so no
/// request handler may do that itself.
#[derive(Debug)]
pub enum Stale {
    Entry(Ino, OsString),
    Inode(Ino),
    Attributes(Ino),
    /// It looks changed, but that may be a change in progress. Pass it to `check_suspect`.
    Suspect(Ino),
    Everything,
    /// Nothing more is to be told. The sender is dropped once all before it has been.
    End(#[expect(dead_code, reason = "only its drop matters")] crossbeam_channel::Sender<()>),
}

#[derive(Debug)]
pub struct Watches {
    watcher: Watcher,
    dirs: Mutex<FxHashMap<WatchId, Ino>>,
    /// When events were last read. Held while they are dealt with.
    last_look: Mutex<Timestamp>,
}

impl Watches {
    pub fn new() -> io::Result<Self> {
        Ok(Self { watcher: Watcher::new()?, dirs: Mutex::default(), last_look: Timestamp::now().into() })
    }
}

impl Overlay {
    pub(super) fn watch(&self, ino: Ino, dir: &File) {
        let Some(watches) = &self.watches else { return };
        if !self.nodes.lock().get(ino).is_ok_and(|node| node.watched.is_none()) {
            return;
        }
        let mut dirs = watches.dirs.lock();
        if dirs.len() >= MOST_WATCHES && dirs.len() == dirs.capacity() {
            let mut nodes = self.nodes.lock();
            dirs.retain(|_, ino| nodes.get(*ino).is_ok_and(|node| node.watched == Some(true)));
        }
        let id =
            (dirs.len() < dirs.capacity().max(MOST_WATCHES)).then(|| watches.watcher.add(dir.as_fd()).ok()).flatten();
        dirs.extend(id.map(|id| (id, ino)));
        if let Ok(node) = self.nodes.lock().get(ino) {
            node.watched = Some(id.is_some());
        }
    }

    /// Becomes readable when there may be something for `look_beneath`.
    pub fn beneath_events(&self) -> Option<BorrowedFd<'_>> {
        self.watches.as_ref().map(|watches| watches.watcher.as_fd())
    }

    pub fn look_beneath(&self) -> io::Result<()> {
        let Some(watches) = &self.watches else { return Ok(()) };
        let mut last_look = watches.last_look.lock();
        let (since, now) = (*last_look, Timestamp::now());
        let notices: HashSet<Notice> = watches.watcher.drain()?.into_iter().collect();
        *last_look = now;
        if notices.is_empty() {
            return Ok(());
        }
        let _open = self.gate.read();
        // A cached descriptor may now lead out of the tree, or keep a deleted file alive.
        while self.close_unused() {}
        let mut events = Vec::new();
        for notice in notices {
            match notice {
                Notice::Changed { dir, name } => {
                    let dir = watches.dirs.lock().get(&dir).copied();
                    events.extend(dir.and_then(|dir| self.changed_beneath(dir, name)));
                }
                Notice::Overflow => {
                    events.push(Event::Gap(Gap { from: since, to: Timestamp::now(), cause: GapCause::Beneath }));
                    _ = self.stale.send(Stale::Everything);
                }
            }
        }
        events.chunks(256).try_for_each(|events| self.store.note(events).map(drop))
    }

    fn changed_beneath(&self, dir: Ino, name: OsString) -> Option<Event> {
        _ = self.stale.send(Stale::Inode(dir));
        let own = self.names_of(dir).ok()?.pop()?;
        let (parent, name) = if name == "." { (own.parent, own.name.into_os_string()) } else { (dir, name) };
        let now = self.dir(parent).and_then(|dir| self.tree.numbering.at(&dir, &name)).ok();
        let is_same_directory = now.is_some_and(|meta| self.is_known_directory(&meta, parent, &name));
        now.inspect(|meta| self.restore.note(None, meta.ino));
        if let Some(meta) = now.filter(|meta| self.nodes.lock().get(meta.ino).is_ok()) {
            // It may have been moved here, and be open or a working directory.
            let _locked = self.locks.lock(meta.ino);
            let found = self.dir(parent).and_then(|dir| self.observe(parent, &dir, &name, 0));
            if let (Ok(found), Ok(node)) = (found, self.nodes.lock().get(meta.ino)) {
                (node.stamp, node.saved_whole_at) = (super::nodes::stamp(&found.meta), None);
            }
            _ = self.stale.send(Stale::Inode(meta.ino));
        }
        let place = self.place(parent, &name, None, now.is_some_and(|meta| meta.is_dir())).ok()?;
        let event = place.treatment.map(|class| Change { class, ..Change::blind(Blind::Beneath, place.path) }.into());
        if !name.is_empty() && !is_same_directory {
            _ = self.stale.send(Stale::Entry(parent, name));
        }
        event
    }

    /// The name of such a directory is never invalidated. Before Linux 6.2 that would cut it off
    /// from its parent, so that `getcwd` fails inside it.
    fn is_known_directory(&self, meta: &sys::Meta, parent: Ino, name: &std::ffi::OsStr) -> bool {
        meta.is_dir() && self.nodes.lock().has_name(meta, parent, name)
    }

    /// Returns once the kernel has been told all that is waiting, or after `patience`.
    pub fn end_invalidations(&self, patience: std::time::Duration) {
        let (end, ended) = crossbeam_channel::bounded(0);
        _ = self.stale.send(Stale::End(end));
        _ = ended.recv_timeout(patience);
    }

    /// Finds changes that no event reports: in a directory that is not watched, or through a
    /// link outside the tree.
    pub fn check_suspect(&self, ino: Ino) -> io::Result<()> {
        let _open = self.gate.read();
        let locked = self.locks.lock(ino);
        let Some(name) = self.names_of(ino)?.pop() else { return Ok(()) };
        let meta = self.tree.numbering.of(self.open(&locked, ino, Access::Path)?.file)?;
        self.note_unseen(&self.place(name.parent, &name.name, Some(ino), false)?, &meta)
    }

    /// Has the kernel look these names up again.
    pub fn doubt_names(&self, names: [(Ino, &std::ffi::OsStr); 2]) {
        names.into_iter().for_each(|(dir, name)| _ = self.stale.send(Stale::Entry(dir, name.to_owned())));
    }

    /// Every inode that the kernel may have cached, with its names.
    pub fn everything(&self) -> impl Iterator<Item = Stale> {
        let inodes = self.nodes.lock().all();
        inodes.into_iter().flat_map(move |ino| {
            let names = self.names_of(ino).unwrap_or_default().into_iter().filter(move |name| {
                let now = self.dir(name.parent).and_then(|dir| self.tree.numbering.at(&dir, &name.name));
                !name.name.is_empty()
                    && !now.is_ok_and(|meta| meta.ino == ino && self.is_known_directory(&meta, name.parent, &name.name))
            });
            names.map(|name| Stale::Entry(name.parent, name.name.into_os_string())).chain([Stale::Inode(ino)])
        })
    }

    /// Enters the whole tree into the table, when taking over a mount from a daemon that has died:
    /// the kernel goes on using the numbers that it was given, and a number does not say where its inode is.
    /// Whatever changed after `since` is marked stale.
    pub fn inherit(&self, since: Timestamp) -> io::Result<()> {
        let mut dirs = vec![Ino::ROOT];
        while let Some(ino) = dirs.pop() {
            let Ok((names, dir)) = self.dir(ino).and_then(|dir| Ok((Dir::of(&dir).list()?, dir))) else { continue };
            let dir_changed = self.ctime_of(&dir) > since;
            for name in names {
                let Some(found) = sys::found(self.observe(ino, &dir, &name, 0)).ok().flatten() else { continue };
                let seen_before = std::mem::replace(&mut self.nodes.lock().get(found.meta.ino)?.inherited, true);
                dirs.extend((found.meta.is_dir() && !seen_before).then_some(found.meta.ino));
                // A write that the death cut short has failed, yet its bytes are in the kernel's cache.
                if found.meta.ctime > since || found.meta.is_file() {
                    _ = self.stale.send(Stale::Inode(found.meta.ino));
                    // The entries of an older directory have moved its ctime, so that says nothing of its name.
                    let only_filled = found.meta.is_dir()
                        && found.meta.btime <= since
                        && found.meta.mtime == found.meta.ctime.0.into();
                    if dir_changed && found.meta.ctime > since && !only_filled {
                        _ = self.stale.send(Stale::Entry(ino, name));
                    }
                }
            }
        }
        _ = self.stale.send(Stale::Inode(Ino::ROOT));
        Ok(())
    }
}
