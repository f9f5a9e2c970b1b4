//! Changes that bypass the mount: they are recorded as blind spots, and the kernel is told to
//! drop what it has cached of them.

use std::collections::HashSet;
use std::ffi::OsString;
use std::fs::File;
use std::io;

use super::inodes::stamp;
use super::{Overlay, Stale};
use crate::store::{Blind, Change, Event, Gap, GapCause};
use crate::sys::watch::Notice;
use crate::sys::{self, Access, Dir, Ino, Timestamp};

impl Overlay {
    pub(super) fn watch(&self, ino: Ino, dir: &File) {
        if self.beneath.watch(&self.inodes, ino, dir)
            && self.beneath.is_exposed()
            && let Ok(meta) = self.tree.numbering.of(dir)
            && let Ok(node) = self.inodes.lock().get(ino)
        {
            super::order::note_watch(node, &meta);
        }
    }

    /// Records what has changed beneath the mount since the last call.
    pub fn look_beneath(&self) -> io::Result<()> {
        self.beneath
            .with_notices(|since, notices| self.record_notices(since, notices))
    }

    /// A failure need not stop anything: history has a gap while any process is beneath.
    pub fn look_beneath_or_log(&self) {
        _ = self.look_beneath().inspect_err(
            |err| tracing::error!(%err, "cannot record a change from beneath the mount"),
        );
    }

    fn record_notices(&self, since: Timestamp, notices: HashSet<Notice>) -> io::Result<()> {
        let _open = self.locks.gate.read();
        // A cached descriptor may now lead out of the tree, or keep a deleted file alive.
        while self.close_unused() {}
        let mut events = Vec::new();
        for notice in notices {
            match notice {
                Notice::Changed {
                    dir,
                    name,
                    only_attributes,
                } => {
                    let dir = self.beneath.directory(dir);
                    events.extend(
                        dir.and_then(|dir| self.changed_beneath(dir, name, only_attributes)),
                    );
                }
                Notice::Overflow => {
                    events.push(Event::Gap(Gap {
                        from: since,
                        to: Timestamp::now(),
                        cause: GapCause::Beneath,
                    }));
                    self.beneath.invalidate(Stale::Everything);
                }
            }
        }
        events
            .chunks(256)
            .try_for_each(|events| self.store.note(events).map(drop))
    }

    fn changed_beneath(&self, dir: Ino, name: OsString, only_attributes: bool) -> Option<Event> {
        self.beneath.invalidate(Stale::Inode(dir));
        let own = self.names_of(dir).ok()?.pop()?;
        let (parent, name) = if name == "." {
            (own.parent, own.name.into_os_string())
        } else {
            (dir, name)
        };
        let now = self
            .dir(parent)
            .and_then(|dir| self.tree.numbering.at(&dir, &name))
            .ok();
        let is_same_directory =
            now.is_some_and(|meta| self.is_known_directory(&meta, parent, &name));
        now.inspect(|meta| self.restore.note(None, meta.ino));
        if let Some(meta) = now.filter(|meta| self.inodes.lock().get(meta.ino).is_ok()) {
            // It may have been moved here, and be open or a working directory.
            let _locked = self.locks.lock(meta.ino);
            let found = self
                .dir(parent)
                .and_then(|dir| self.observe(parent, &dir, &name, 0));
            let mut keeps_contents = false;
            if let (Ok(found), Ok(node)) = (found, self.inodes.lock().get(meta.ino)) {
                keeps_contents = only_attributes && node.stamp == stamp(&found.meta);
                (node.stamp, node.saved_whole_at) = (stamp(&found.meta), None);
            }
            self.beneath.invalidate(if keeps_contents {
                Stale::Attributes(meta.ino)
            } else {
                Stale::Inode(meta.ino)
            });
        }
        let place = self
            .place(parent, &name, None, now.is_some_and(|meta| meta.is_dir()))
            .ok()?;
        let event = place.treatment.map(|class| {
            Change {
                class,
                ..Change::blind(Blind::Beneath, place.path)
            }
            .into()
        });
        if !name.is_empty() && !is_same_directory {
            self.beneath.invalidate(Stale::Entry(parent, name));
        }
        event
    }

    /// The name of such a directory is never invalidated. Before Linux 6.2 that would cut it off
    /// from its parent, so that `getcwd` fails inside it.
    fn is_known_directory(&self, meta: &sys::Meta, parent: Ino, name: &std::ffi::OsStr) -> bool {
        meta.is_dir() && self.inodes.lock().has_name(meta, parent, name)
    }

    /// Finds changes that no event reports: in a directory that is not watched, or through a
    /// link outside the tree.
    pub fn check_suspect(&self, ino: Ino) -> io::Result<()> {
        let _open = self.locks.gate.read();
        let locked = self.locks.lock(ino);
        let Some(name) = self.names_of(ino)?.pop() else {
            return Ok(());
        };
        let meta = self
            .tree
            .numbering
            .of(self.open(&locked, ino, Access::Path)?.file)?;
        self.note_unseen(
            &self.place(name.parent, &name.name, Some(ino), false)?,
            &meta,
        )
    }

    /// Has the kernel look these names up again.
    pub fn doubt_names(&self, names: [(Ino, &std::ffi::OsStr); 2]) {
        names
            .into_iter()
            .for_each(|(dir, name)| self.beneath.invalidate(Stale::Entry(dir, name.to_owned())));
    }

    /// Every inode that the kernel may have cached, with its names.
    pub fn everything(&self) -> impl Iterator<Item = Stale> {
        let inodes = self.inodes.lock().all();
        inodes.into_iter().flat_map(move |ino| {
            let names = self
                .names_of(ino)
                .unwrap_or_default()
                .into_iter()
                .filter(move |name| {
                    let now = self
                        .dir(name.parent)
                        .and_then(|dir| self.tree.numbering.at(&dir, &name.name));
                    !name.name.is_empty()
                        && !now.is_ok_and(|meta| {
                            meta.ino == ino
                                && self.is_known_directory(&meta, name.parent, &name.name)
                        })
                });
            names
                .map(|name| Stale::Entry(name.parent, name.name.into_os_string()))
                .chain([Stale::Inode(ino)])
        })
    }

    /// Enters the whole tree into the table, when taking over a mount from a daemon that has died:
    /// the kernel goes on using the numbers that it was given, and a number does not say where its inode is.
    /// Whatever changed after `since` is marked stale.
    pub fn inherit(&self, since: Timestamp) -> io::Result<()> {
        let (mut dirs, cached) = (vec![Ino::ROOT], self.take_over_cache());
        while let Some(ino) = dirs.pop() {
            let Ok((names, dir)) = self
                .dir(ino)
                .and_then(|dir| Ok((Dir::of(&dir).list()?, dir)))
            else {
                continue;
            };
            let dir_changed = self.ctime_of(&dir) > since;
            for name in names {
                let Some(found) = sys::found(self.observe(ino, &dir, &name, 0)).ok().flatten()
                else {
                    continue;
                };
                let seen_before =
                    std::mem::replace(&mut self.inodes.lock().get(found.meta.ino)?.inherited, true);
                dirs.extend((found.meta.is_dir() && !seen_before).then_some(found.meta.ino));
                // A write that the death cut short has failed, yet its bytes are in the kernel's cache.
                if found.meta.ctime > since || found.meta.is_file() {
                    let is_cached_right = cached.get(&found.meta.ino) == Some(&stamp(&found.meta));
                    self.beneath
                        .invalidate(if found.meta.is_file() && is_cached_right {
                            Stale::Attributes(found.meta.ino)
                        } else {
                            Stale::Inode(found.meta.ino)
                        });
                    // The entries of an older directory have moved its ctime, so that says nothing of its name.
                    let only_filled = found.meta.is_dir()
                        && found.meta.btime <= since
                        && found.meta.mtime == found.meta.ctime.0.into();
                    if dir_changed && found.meta.ctime > since && !only_filled {
                        self.beneath.invalidate(Stale::Entry(ino, name));
                    }
                }
            }
        }
        self.beneath.invalidate(Stale::Inode(Ino::ROOT));
        Ok(())
    }
}
