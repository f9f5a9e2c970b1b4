//! Changes that bypass the mount: they are recorded as blind spots, and the kernel is told to
//! drop what it has cached of them.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::io;

use super::inodes::SharedTable;
use super::stale::{Stale, StaleQueue};
use super::watches::Watches;
use crate::recorder::{Locator, Name, stamp};
use crate::store::{Blind, Change, Event, Gap, GapCause};
use crate::sys::watch::Notice;
use crate::sys::{Access, Ino, Meta, Timestamp};

#[derive(Clone, Copy)]
pub struct Unseen<'a> {
    pub(super) at: Locator<'a>,
    pub(super) table: &'a SharedTable,
    pub(super) stale: &'a StaleQueue,
}

impl Unseen<'_> {
    /// Records the events that have come since the look at `since`. The caller has passed the gate.
    pub(super) fn record(
        &self,
        watches: &Watches,
        since: Timestamp,
        notices: HashSet<Notice>,
    ) -> io::Result<()> {
        let mut events = Vec::new();
        for notice in notices {
            match notice {
                Notice::Changed {
                    dir,
                    name,
                    only_attributes,
                } => {
                    let dir = watches.directory(dir);
                    events.extend(dir.and_then(|dir| self.changed(dir, name, only_attributes)));
                }
                Notice::Overflow => {
                    let gap = Gap::new(since..Timestamp::now(), GapCause::Beneath);
                    events.push(Event::Gap(gap));
                    self.stale.push(Stale::Everything);
                }
            }
        }
        let store = &self.at.recorder.store;
        (events.chunks(256)).try_for_each(|events| store.note(events).map(drop))
    }

    fn stat(&self, parent: Ino, name: &OsStr) -> Option<Meta> {
        let dir = self.at.inodes.dir(parent).ok()?;
        self.at.recorder.tree.numbering.at(&dir, name).ok()
    }

    fn changed(&self, dir: Ino, name: OsString, only_attributes: bool) -> Option<Event> {
        let at = self.at;
        self.stale.push(Stale::Inode(dir));
        let own = at.names_of(dir).ok()?.pop()?;
        let (parent, name) = if name == "." {
            (own.parent, own.name.into_os_string())
        } else {
            (dir, name)
        };
        let now = self.stat(parent, &name);
        let is_same_directory =
            now.is_some_and(|meta| self.is_known_directory(&meta, parent, &name));
        now.inspect(|meta| at.recorder.restore.note_unseen(meta.ino));
        let is_known = |ino| at.known(ino, |_| ()).is_ok() || self.table.lock().is_awaited(ino);
        if let Some(meta) = now.filter(|meta| is_known(meta.ino)) {
            // It may have been moved here, and be open or a working directory.
            let _locked = at.recorder.locks.lock(meta.ino);
            let keeps_contents = at.look(parent, &name, 0).and_then(|found| {
                at.known(meta.ino, |node| {
                    node.saved_whole_at = None;
                    std::mem::replace(&mut node.stamp, stamp(&found)) == stamp(&found)
                })
            });
            self.stale.push(match keeps_contents {
                Ok(true) if only_attributes => Stale::Attributes(meta.ino),
                _ => Stale::Inode(meta.ino),
            });
        }
        let is_dir = now.is_some_and(|meta| meta.is_dir());
        let place = at.place(parent, &name, None, is_dir).ok()?;
        let (treatment, blind) = (place.treatment, Change::blind(Blind::Beneath, place.path));
        if !name.is_empty() && !is_same_directory {
            self.stale.push(Stale::Entry(parent, name));
        }
        treatment.map(|class| Change { class, ..blind }.into())
    }

    /// The name of such a directory is never invalidated. Before Linux 6.2 that would cut it off
    /// from its parent, so that `getcwd` fails inside it.
    fn is_known_directory(&self, meta: &Meta, parent: Ino, name: &OsStr) -> bool {
        let table = self.table.lock();
        let was_its = || (table.awaited_names(meta.ino).iter()).any(|it| it.is(parent, name));
        meta.is_dir() && (table.has_name(meta, parent, name) || was_its())
    }

    /// Finds changes that no event reports: in a directory that is not watched, or through a
    /// link outside the tree.
    pub fn check_suspect(&self, ino: Ino) -> io::Result<()> {
        let Locator { recorder, inodes } = self.at;
        let _open = recorder.locks.gate.read();
        let locked = recorder.locks.lock(ino);
        let Some(name) = self.at.names_of(ino)?.pop() else {
            return Ok(());
        };
        let meta = recorder.meta(&inodes.open(&locked, ino, Access::Path)?.file)?;
        let place = self.at.place(name.parent, &name.name, Some(ino), false)?;
        self.at.note_unseen(&place, &meta)
    }

    /// Every inode that the kernel may have cached, with its names.
    pub fn everything(self) -> impl Iterator<Item = Stale> {
        let inodes = self.table.lock().all();
        inodes.into_iter().flat_map(move |ino| {
            let mut names = self.at.names_of(ino).unwrap_or_default();
            names.retain(|Name { parent, name }| {
                let is_it =
                    |meta: Meta| meta.ino == ino && self.is_known_directory(&meta, *parent, name);
                !name.is_empty() && !self.stat(*parent, name).is_some_and(is_it)
            });
            let entry = |name: Name| Stale::Entry(name.parent, name.name.into_os_string());
            names.into_iter().map(entry).chain([Stale::Inode(ino)])
        })
    }
}
