//! Where in the tree a change lands, and how well it is kept there.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::sync::atomic::Ordering::SeqCst;

use super::Overlay;
use super::inodes::Name;
use crate::policy::{CACHE_TAG, Treatment, has_cache_tag};
use crate::store::Class;
use crate::sys::{Dir, Ino, Meta, RelPath};

#[derive(Debug)]
pub struct Place<'a> {
    pub parent: Ino,
    pub name: &'a OsStr,
    pub path: RelPath,
    pub treatment: Treatment,
    /// Only known in a home.
    pub is_in_repository: bool,
    /// How many directories had moved when `path` was worked out.
    moves: u64,
}

/// Of several names, the one that is kept best decides.
pub fn best_kept<'a, 'b>(places: &'a [Place<'b>]) -> Option<&'a Place<'b>> {
    places.iter().rev().max_by_key(|place| place.treatment)
}

impl Overlay {
    /// The place of `name` in `parent`, where `ino` is, if anything.
    pub(super) fn place<'a>(
        &self,
        parent: Ino,
        name: &'a OsStr,
        ino: Option<Ino>,
        is_dir: bool,
    ) -> io::Result<Place<'a>> {
        let moves = self.locks.dir_moves.load(SeqCst);
        if name == ".git" {
            self.inodes.lock().get(parent)?.has_git = true;
        }
        let mut route = self.inodes.lock().route(parent, name, ino)?;
        if !route.unchecked.is_empty() {
            for &dir in &route.unchecked {
                let tagged = self.dir(dir).is_ok_and(|dir| has_cache_tag(Dir::of(&dir)));
                let has_git = self.home.is_some()
                    && self
                        .dir(dir)
                        .is_ok_and(|dir| self.tree.numbering.at(&dir, ".git".as_ref()).is_ok());
                let mut inodes = self.inodes.lock();
                let node = inodes.get(dir)?;
                (node.tagged, node.has_git) = (Some(tagged), node.has_git || has_git);
            }
            route = self.inodes.lock().route(parent, name, ino)?;
        }
        let rules = self.guards.rules();
        let (treatment, rule) = rules.treatment(&route.path, is_dir, route.outermost_tag);
        rule.inspect(|rule| rule.hit());
        let treatment = match (treatment, route.innermost_adopted) {
            (None, Some(_)) => Some(Class::Source),
            (Some(Class::Regenerable { depth }), Some(adopted)) if depth <= adopted => {
                Some(Class::Source)
            }
            _ => treatment,
        };
        Ok(Place {
            parent,
            name,
            is_in_repository: route.is_in_repository,
            path: route.path,
            treatment,
            moves,
        })
    }

    /// The path for a record. The caller holds `topology`, so it stays true until that is written.
    pub(super) fn current_path(&self, place: &Place<'_>) -> io::Result<RelPath> {
        if place.moves == self.locks.dir_moves.load(SeqCst) {
            Ok(place.path.clone())
        } else {
            Ok(self
                .inodes
                .lock()
                .route(place.parent, place.name, None)?
                .path)
        }
    }

    /// Whether the store's reader could not read the inode that is at `place`.
    pub(super) fn is_private(&self, place: &Place<'_>, file: &File, meta: &Meta) -> bool {
        let owner = self
            .store
            .owner
            .as_ref()
            .filter(|owner| owner.uid != meta.uid);
        owner.is_some_and(|owner| {
            let _no_moves = self.locks.topology.read();
            !self
                .current_path(place)
                .is_ok_and(|path| owner.can_read(&mut self.tree.cursor(), &path, file, meta))
        })
    }

    /// Call after a change. A directory stays tagged once it is, or `rm -rf` would make all that it
    /// deletes after the tag precious.
    pub(super) fn recheck_tag(&self, place: &Place<'_>) {
        if place.name == CACHE_TAG
            && place.parent != Ino::ROOT
            && let Ok(dir) = self.inodes.lock().get(place.parent)
        {
            dir.tagged = dir.tagged.filter(|&tagged| tagged);
        }
    }

    /// The known names of an inode. The root has an empty one.
    pub(super) fn names_of(&self, ino: Ino) -> io::Result<Vec<Name>> {
        if ino == Ino::ROOT {
            Ok(vec![Name {
                parent: ino,
                name: OsStr::new("").into(),
            }])
        } else {
            Ok(self.inodes.lock().get(ino)?.names.clone())
        }
    }

    pub(super) fn path_of(&self, ino: Ino) -> Option<RelPath> {
        let name = self.names_of(ino).ok()?.into_iter().next()?;
        self.inodes
            .lock()
            .route(name.parent, &name.name, None)
            .ok()
            .map(|route| route.path)
    }

    /// Searches the tree, once, for names of `ino` that nobody has looked up. That is only needed
    /// for a file with hard links that is used after its known names are gone, or under a guard.
    pub(super) fn find_other_names(&self, ino: Ino) -> io::Result<()> {
        if self
            .inodes
            .lock()
            .get(ino)
            .map(|node| std::mem::replace(&mut node.searched, true))?
        {
            return Ok(());
        }
        self.find_names_in(ino, &[RelPath::root()])
    }

    /// The same at or below some paths only.
    pub(super) fn find_names_in(&self, ino: Ino, tops: &[RelPath]) -> io::Result<()> {
        let is_it = |top: &&RelPath| {
            self.tree
                .cursor()
                .meta(top)
                .is_ok_and(|meta| meta.is_some_and(|meta| meta.ino == ino))
        };
        let mut paths: Vec<RelPath> = tops.iter().filter(is_it).cloned().collect();
        for top in tops {
            crate::sys::cores::at_full_priority(|| {
                self.tree.scan(top, |path, meta| {
                    paths.extend((meta.ino == ino).then(|| path.clone()));
                    meta.ino != ino || paths.len() < meta.nlink as usize
                })
            })?;
        }
        paths.iter().for_each(|path| _ = self.resolve(path));
        Ok(())
    }

    /// Enters every inode on `path` into the table, and returns the last.
    pub fn resolve(&self, path: &RelPath) -> io::Result<Ino> {
        path.names().try_fold(Ino::ROOT, |dir, name| {
            Ok(self.observe(dir, &*self.dir(dir)?, name, 0)?.meta.ino)
        })
    }
}
