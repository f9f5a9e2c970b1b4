//! Works out the paths of an inode, and how each is kept.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::mem::replace;
use std::sync::atomic::Ordering::SeqCst;

use super::inodes::{Inodes, KnownInode, Name, stamp};
use super::place::Place;
use super::protected_links;
use super::state::Recorder;
use crate::policy::{CACHE_TAG, has_cache_tag};
use crate::store::{Blind, Change};
use crate::sys::{self, Dir, Ino, Meta, RelPath};

#[derive(Clone, Copy)]
pub struct Locator<'a> {
    pub recorder: &'a Recorder,
    pub inodes: &'a dyn Inodes,
}

impl Locator<'_> {
    /// Fails with ESTALE if the inode is not in the table.
    pub fn known<T>(&self, ino: Ino, with: impl FnOnce(&mut KnownInode) -> T) -> io::Result<T> {
        self.inodes.table().lock().known(ino).map(with)
    }

    /// The place of `name` in `parent`, where `ino` is, if anything.
    pub fn place<'a>(
        &self,
        parent: Ino,
        name: &'a OsStr,
        ino: Option<Ino>,
        is_dir: bool,
    ) -> io::Result<Place<'a>> {
        let Recorder { coverage, tree, .. } = self.recorder;
        let moves = self.recorder.locks.dir_moves.load(SeqCst);
        if name == ".git" {
            self.known(parent, |dir| dir.has_git = true)?;
        }
        let trace = || {
            let table = self.inodes.table().lock();
            table.route((parent, name, ino), &coverage.adopted.read())
        };
        let mut route = trace()?;
        if !route.unchecked.is_empty() {
            for &ino in &route.unchecked {
                let dir = self.inodes.dir(ino).ok();
                let tagged = dir.as_ref().is_some_and(|dir| has_cache_tag(Dir::of(dir)));
                let has_git = coverage.is_home
                    && dir.is_some_and(|dir| tree.numbering.at(&dir, ".git".as_ref()).is_ok());
                self.known(ino, |dir| {
                    (dir.tagged, dir.has_git) = (Some(tagged), dir.has_git || has_git)
                })?;
            }
            route = trace()?;
        }
        Ok(Place {
            parent,
            name,
            treatment: coverage.treatment(&route, is_dir),
            is_in_repository: route.is_in_repository,
            path: route.path,
            moves,
        })
    }

    /// The path for a record. The caller holds `topology`, so it stays true until that is written.
    pub(super) fn current_path(&self, place: &Place<'_>) -> io::Result<RelPath> {
        if place.moves == self.recorder.locks.dir_moves.load(SeqCst) {
            Ok(place.path.clone())
        } else {
            self.inodes.table().lock().path_in(place.parent, place.name)
        }
    }

    /// Whether the store's reader could not read the inode that is at `place`.
    pub(super) fn is_private(&self, place: &Place<'_>, file: &File, meta: &Meta) -> bool {
        let Recorder { store, tree, .. } = self.recorder;
        let owner = store.owner.as_ref().filter(|owner| owner.uid != meta.uid);
        owner.is_some_and(|owner| {
            let _no_moves = self.recorder.locks.topology.read();
            let path = self.current_path(place);
            !path.is_ok_and(|path| owner.can_read(&mut tree.cursor(), &path, file, meta))
        })
    }

    /// Call after a change. A directory stays tagged once it is, or `rm -rf` would make all that it
    /// deletes after the tag precious.
    pub(super) fn recheck_tag(&self, place: &Place<'_>) {
        if place.name == CACHE_TAG && place.parent != Ino::ROOT {
            _ = self.known(place.parent, |dir| dir.tagged.take_if(|tagged| !*tagged));
        }
    }

    /// Records that the file is not as the daemon left it, ahead of a record that builds on it.
    pub fn note_unseen(&self, place: &Place<'_>, meta: &Meta) -> io::Result<()> {
        let Recorder { store, restore, .. } = self.recorder;
        if let Ok(true) = self.known(meta.ino, |node| node.has_changed(meta)) {
            let blind = Change::blind(Blind::Beneath, place.path.clone());
            store
                .note(&[blind.into()])
                .map_err(|err| store.failure(err))?;
            _ = self.known(meta.ino, |node| {
                (node.stamp, node.saved_whole_at) = (stamp(meta), None)
            });
            restore.note_unseen(meta.ino);
            self.inodes.outdate_contents(meta.ino);
        }
        Ok(())
    }

    /// A failure need not stop anything: history has a gap while any process is beneath the mount.
    pub fn record_unseen_or_log(&self) {
        if let Err(err) = self.inodes.record_unseen() {
            tracing::error!(%err, "cannot record a change from beneath the mount");
        }
    }

    /// The known names of an inode. The root has an empty one.
    pub fn names_of(&self, ino: Ino) -> io::Result<Vec<Name>> {
        if ino == Ino::ROOT {
            Ok(vec![Name::new(ino, OsStr::new(""))])
        } else {
            self.known(ino, |node| node.names.clone())
        }
    }

    pub fn paths_of(&self, ino: Ino) -> Vec<RelPath> {
        let (names, table) = (self.names_of(ino), self.inodes.table().lock());
        let path = |name: &Name| table.path_in(name.parent, &name.name).ok();
        names.iter().flatten().filter_map(path).collect()
    }

    /// Has `protect` cover what the inode leads to, if it is a symlink. Returns whether that is news.
    pub fn protect_target(&self, ino: Ino) -> bool {
        let Recorder {
            tree,
            store,
            guards,
            ..
        } = self.recorder;
        let rules = guards.rules().clone();
        let follow = |path: &&RelPath| protected_links::follow(tree, &store.layout, &rules, path);
        guards.has_protected() && self.paths_of(ino).iter().filter(follow).count() > 0
    }

    /// Searches the tree, once, for names of `ino` that nobody has looked up. That is only needed
    /// for a file with hard links that is used after its known names are gone, or under a guard.
    pub fn find_other_names(&self, ino: Ino) -> io::Result<()> {
        if self.known(ino, |node| replace(&mut node.searched, true))? {
            return Ok(());
        }
        self.find_names_in(ino, &[RelPath::root()])
    }

    /// The same at or below some paths only.
    pub fn find_names_in(&self, ino: Ino, tops: &[RelPath]) -> io::Result<()> {
        let tree = &self.recorder.tree;
        let is_it =
            |top: &&RelPath| matches!(tree.cursor().meta(top), Ok(Some(meta)) if meta.ino == ino);
        let mut paths: Vec<RelPath> = tops.iter().filter(is_it).cloned().collect();
        for top in tops {
            sys::cores::at_full_priority(|| {
                tree.scan(top, |path, meta| {
                    paths.extend((meta.ino == ino).then(|| path.clone()));
                    meta.ino != ino || paths.len() < meta.nlink as usize
                })
            })?;
        }
        paths.iter().for_each(|path| _ = self.resolve(path));
        Ok(())
    }

    /// Enters `name` into the table with this many pins.
    pub fn look(&self, parent: Ino, name: &OsStr, pins: u64) -> io::Result<Meta> {
        self.inodes
            .look(parent, &*self.inodes.dir(parent)?, name, pins)
    }

    /// Enters every inode on `path` into the table, and returns the last.
    pub fn resolve(&self, path: &RelPath) -> io::Result<Ino> {
        let mut names = path.names();
        names.try_fold(Ino::ROOT, |dir, name| Ok(self.look(dir, name, 0)?.ino))
    }
}
