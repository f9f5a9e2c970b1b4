//! Keeps a change from beneath the mount ahead of a later captured one in history.
//!
//! The captured change would otherwise pass for the first, and the baseline would drop its copy of
//! what was there before both. None of this costs anything unless some process is beneath the mount.

use std::io;

use super::Overlay;
use super::inodes::{Inode, InodeTable, stamp};
use super::place::Place;
use crate::sys::{Ino, Meta};

/// What is known of the time before a directory was watched, of which no event tells.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum BeforeWatch {
    #[default]
    Unknown,
    /// It, or a file in it, seems to have changed then.
    Changed,
    /// It has had its recheck. One is enough, which bounds the cost of a false alarm.
    Rechecked,
}

fn suspect(dir: &mut Inode) {
    if dir.before_watch == BeforeWatch::Unknown {
        dir.before_watch = BeforeWatch::Changed;
    }
}

/// The watch on its parent does not tell even of a directory's mode.
fn has_changed_unwatched(node: &Inode, meta: &Meta) -> bool {
    meta.is_dir() && node.watched.is_none() && node.stamp != stamp(meta)
}

/// Call when a directory has got its watch.
pub fn note_watch(dir: &mut Inode, meta: &Meta) {
    if dir.before_watch == BeforeWatch::Rechecked {
        dir.before_watch = BeforeWatch::Unknown;
    }
    if dir.stamp != stamp(meta) {
        suspect(dir);
    }
}

impl Overlay {
    /// Call before a change, with no lock held. Events are otherwise read in batches.
    pub(super) fn record_earlier_events(&self) {
        if self.beneath.is_exposed() {
            self.look_beneath_or_log();
        }
    }

    /// Call when a name in `parent` has been looked at. `is_new` says that the table lacked its inode.
    pub(super) fn note_sight(
        &self,
        inodes: &mut InodeTable,
        parent: Ino,
        meta: &Meta,
        is_new: bool,
    ) -> io::Result<()> {
        if !self.beneath.was_exposed_at(meta.ctime) {
            return Ok(());
        }
        let dir = inodes.get(if meta.is_dir() { meta.ino } else { parent })?;
        if is_new || has_changed_unwatched(dir, meta) {
            suspect(dir);
        }
        Ok(())
    }

    /// Call before changing an inode's attributes, for which the kernel looks up no name.
    pub(super) fn note_attributes(&self, meta: &Meta) {
        if self.beneath.was_exposed_at(meta.ctime)
            && let Ok(node) = self.inodes.lock().get(meta.ino)
            && has_changed_unwatched(node, meta)
        {
            suspect(node);
        }
    }

    /// Call before recording a change at `place`, where `ino` is, if anything.
    pub(super) fn recheck_unwatched(&self, place: &Place<'_>, ino: Option<Ino>) -> io::Result<()> {
        if !self.beneath.is_exposed() || place.treatment.is_none_or(|it| it.is_regenerable()) {
            return Ok(());
        }
        let changed: Vec<Ino> = {
            let mut inodes = self.inodes.lock();
            let mut way: Vec<Ino> = ino.into_iter().collect();
            way.extend(inodes.ancestors(place.parent));
            way.retain(|&ino| {
                inodes
                    .get(ino)
                    .is_ok_and(|node| node.before_watch == BeforeWatch::Changed)
            });
            way
        };
        let Some(&outermost) = changed.last() else {
            return Ok(());
        };
        let _no_moves = self.locks.topology.read();
        self.store
            .recheck(self.path_of(outermost).into_iter().collect(), None)
            .map_err(|err| self.store.failure(err))?;
        for ino in changed {
            if let Ok(node) = self.inodes.lock().get(ino) {
                node.before_watch = BeforeWatch::Rechecked;
            }
        }
        Ok(())
    }
}
