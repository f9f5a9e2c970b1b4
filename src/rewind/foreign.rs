//! A root daemon puts another user's file or directory back for the workspace's owner, who can neither
//! read nor give it away.
//!
//! The owner chooses only the path and the instant, and may be changing the tree meanwhile. So:
//! - Bytes and attributes come from history, and go only to the place that they had, in the very
//!   directories of other users that they were in.
//! - No live inode is changed. A file is made without a name, and linked when it is whole.
//! - Every directory is held by its inode, so that renaming one redirects nothing.

use std::collections::{BTreeSet, HashMap};
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;

use super::executor::failed;
use super::plan::{ForeignRestore, LABEL};
use crate::history::{ACL, History};
use crate::recorder::{Capture, write_all};
use crate::store::{Change, Entry, Op, Owner, Seq};
use crate::sys::xattr::{self, Xattrs};
use crate::sys::{self, Access, Alter, Dir, Ino, Kind, Meta, NewNode, RelPath, SetTime};
use crate::tree::{Doubt, DoubtOrError, Node, OrDoubt};

const WRITE: u32 = sys::W_OK as u32;

impl ForeignRestore {
    /// The caller of `capture` is root, with the pid of the process that restores.
    pub fn carry_out(&self, history: &History, capture: Capture<'_>, owner: &Owner) -> OrDoubt<()> {
        history.instants().check_has(self.at)?;
        let is_its_place = self.path == self.from
            || self.path == history.renames().place_now(&self.from, self.at.seq)?;
        if !is_its_place || self.path.is_root() {
            return Err(refused("it was not at this path"));
        }
        let mut restorer = Restorer {
            history,
            capture,
            owner,
            request: self,
            twins: HashMap::new(),
        };
        restorer.run()
    }
}

fn refused(why: &str) -> DoubtOrError {
    Doubt::Failed(format!(
        "it is another user's, and {why}, so only root can restore it"
    ))
    .into()
}

/// An inode that stays known to capture until this is dropped.
struct Pinned<'a> {
    capture: Capture<'a>,
    path: RelPath,
    meta: Meta,
}

impl Drop for Pinned<'_> {
    fn drop(&mut self) {
        self.capture.at.inodes.unpin(self.meta.ino, 1);
    }
}

struct Restorer<'a> {
    history: &'a History,
    capture: Capture<'a>,
    owner: &'a Owner,
    request: &'a ForeignRestore,
    /// For each wanted inode with several names, the live one that serves as it.
    twins: HashMap<Ino, Pinned<'a>>,
}

impl<'a> Restorer<'a> {
    fn run(&mut self) -> OrDoubt<()> {
        let ForeignRestore { path, from, at, .. } = self.request;
        let want = self.history.node(from, *at)?;
        let dir = self.directory_of(path, from)?;
        let is_foreign = |meta: &Meta| meta.uid != self.owner.uid;
        let mut above = from.above();
        let is_in_foreign = above.any(
            |dir| matches!(self.history.node(&dir, *at), Ok(Some(dir)) if is_foreign(&dir.meta)),
        );
        if !is_in_foreign && !want.as_ref().is_some_and(|want| is_foreign(&want.meta)) {
            return Err(Doubt::Failed("it is no other user's".into()).into());
        }
        if let (Some(want), Some(twin)) = (&want, &self.request.twin)
            && matches!(self.history.node(twin, *at)?, Some(then) if then.meta.same_inode(&want.meta))
            && let Some(live) = self.child(&self.directory_of(twin, twin)?, twin.name())?
            && self.is_as_wanted(want, &live)?
        {
            self.twins.insert(want.meta.ino, live);
        }
        self.entry(&dir, path.name(), want)
    }

    fn pin(&self, path: RelPath, meta: Meta) -> Pinned<'a> {
        Pinned {
            capture: self.capture,
            path,
            meta,
        }
    }

    fn root(&self) -> OrDoubt<Pinned<'a>> {
        let recorder = self.capture.at.recorder;
        let meta = recorder.meta(recorder.tree.root()).map_err(failed)?;
        Ok(self.pin(RelPath::root(), meta))
    }

    fn names_in(&self, dir: Ino) -> OrDoubt<Vec<OsString>> {
        let dir = self.capture.at.inodes.dir(dir).map_err(failed)?;
        Dir::of(&dir).list().map_err(failed)
    }

    fn xattrs(&self, ino: Ino) -> OrDoubt<Xattrs> {
        let at = self.capture.at;
        let locks = &at.recorder.locks;
        let opened = at.inodes.open(&locks.lock(ino), ino, Access::Path);
        xattr::all(opened.map_err(failed)?.file.as_fd()).map_err(failed)
    }

    fn child(&self, dir: &Pinned<'_>, name: &OsStr) -> OrDoubt<Option<Pinned<'a>>> {
        let found = sys::found(self.capture.at.look(dir.meta.ino, name, 1)).map_err(failed)?;
        Ok(found.map(|found| self.pin(dir.path.join(name), found)))
    }

    /// The live directory that holds `path`, if it and those above are the ones that held `from`.
    /// Those that are missing are made.
    fn directory_of(&self, path: &RelPath, from: &RelPath) -> OrDoubt<Pinned<'a>> {
        let mut wanted = Vec::new();
        for dir in from.above() {
            let node = self.history.node(&dir, self.request.at)?;
            let known = node.filter(|node| node.meta.is_dir() && !node.is_implied);
            wanted.push(known.ok_or(Doubt::Unseen)?);
        }
        // The owner's own directories may have moved, and so be more or fewer.
        let names: Vec<&OsStr> = path.names().rev().skip(1).collect();
        let is_own = |meta: &Meta| meta.uid == self.owner.uid;
        if !wanted.iter().skip(names.len()).all(|dir| is_own(&dir.meta)) {
            return Err(refused("its directory has moved"));
        }
        let mut dir = self.root()?;
        for (level, name) in names.into_iter().enumerate().rev() {
            dir = match (self.child(&dir, name)?, wanted.get(level)) {
                (Some(live), want)
                    if is_own(&live.meta) && want.is_none_or(|want| is_own(&want.meta)) =>
                {
                    live
                }
                (Some(live), Some(want)) if self.is_its_directory(want, &live)? => live,
                (None, Some(want)) => {
                    let made = self.make(&dir, name, want, NewNode::PRIVATE_DIR)?;
                    self.settle(&made, want).map(|()| made)?
                }
                _ => return Err(refused("its directory is no longer the same")),
            };
        }
        Ok(dir)
    }

    /// Whether `live` is the wanted directory or was made in its place, and lets in the same users.
    fn is_its_directory(&self, want: &Node, live: &Pinned<'_>) -> OrDoubt<bool> {
        let (old, new) = (&want.meta, &live.meta);
        let is_made_there = |_: &Entry, change: &Change| {
            change.op == Op::Born && change.path == live.path && change.meta.same_inode(new)
        };
        let since = (want.at.seq, Seq::END);
        let index = &self.history.index;
        let is_it = old.same_inode(new) || index.has_change(new.ino, since, is_made_there)?;
        let acl = self.xattrs(new.ino)?.remove(ACL);
        Ok(is_it
            && (old.mode, old.uid, old.gid) == (new.mode, new.uid, new.gid)
            && self.history.extras_of(want)?.xattrs.remove(ACL) == acl)
    }

    fn is_as_wanted(&self, want: &Node, live: &Pinned<'_>) -> OrDoubt<bool> {
        let live = Node::live(live.path.clone(), live.meta);
        Ok(want.permissions() == live.permissions() && self.history.equals_live(want, &live)?)
    }

    /// Makes `name` in `dir` what is wanted.
    fn entry(&mut self, dir: &Pinned<'_>, name: &OsStr, want: Option<Node>) -> OrDoubt<()> {
        let done = match (want, self.child(dir, name)?) {
            (None, None) => return Ok(()),
            (None, Some(live)) => self.remove(dir, live),
            (Some(want), _) if want.is_implied => Err(Doubt::Unseen.into()),
            (Some(want), live) if want.meta.is_dir() => self.directory(dir, name, &want, live),
            (Some(want), live) => self.file(dir, name, &want, live),
        };
        self.capture.at.inodes.outdate_name(dir.meta.ino, name);
        done
    }

    fn remove(&self, dir: &Pinned<'_>, live: Pinned<'_>) -> OrDoubt<()> {
        let (node, meta) = (Node::live(live.path.clone(), live.meta), live.meta);
        if let Some(doubt) = self.history.appeared_unseen(&node, self.request.at)? {
            return Err(doubt.into());
        }
        if meta.is_dir() {
            // The owner could have put any directory there, to have it emptied.
            let acl = self.xattrs(dir.meta.ino)?.remove(ACL);
            if self.owner.may(WRITE, &dir.meta, acl.as_deref()) {
                return Err(refused("a directory is in the way"));
            }
            for name in self.names_in(meta.ino)? {
                self.child(&live, &name)?
                    .map_or(Ok(()), |inner| self.remove(&live, inner))?;
            }
        }
        let (parent, name) = (dir.meta.ino, live.path.name());
        let removed = self.capture.remove(parent, name, meta.is_dir());
        self.capture.at.inodes.outdate_name(parent, name);
        removed.map_err(failed)
    }

    fn directory(
        &mut self,
        parent: &Pinned<'_>,
        name: &OsStr,
        want: &Node,
        live: Option<Pinned<'a>>,
    ) -> OrDoubt<()> {
        let live = match live {
            None if self.request.may_move && want.path == self.request.from => {
                self.move_back(parent, name, want)?
            }
            live => live,
        };
        let (dir, is_new) = match live {
            Some(live) if self.is_its_directory(want, &live)? => (live, false),
            Some(live) if live.meta.same_inode(&want.meta) => {
                return Err(refused("its mode or owner has changed"));
            }
            live => {
                live.map_or(Ok(()), |live| self.remove(parent, live))?;
                (self.make(parent, name, want, NewNode::PRIVATE_DIR)?, true)
            }
        };
        let mut done = Ok(());
        if self.request.deep {
            let mut names: BTreeSet<_> = self.history.candidates(want)?;
            names.extend(self.names_in(dir.meta.ino)?);
            for name in names {
                let inner = self.history.child(want, &name);
                done = done.and(inner.and_then(|inner| self.entry(&dir, &name, inner)));
            }
            let doubt = self.history.directory_doubt(want)?;
            done = done.and(doubt.map_or(Ok(()), |doubt| Err(doubt.into())));
        }
        if is_new {
            done.and(self.settle(&dir, want))
        } else {
            done
        }
    }

    /// Only between directories of the owner's, who could not move it across them.
    fn move_back(&self, to: &Pinned<'_>, name: &OsStr, want: &Node) -> OrDoubt<Option<Pinned<'a>>> {
        let home = self.history.home_of_dir(want)?.ok_or(Doubt::Changing)?;
        let mut from = self.root()?;
        for name in home.parent().names() {
            let own = self
                .child(&from, name)?
                .filter(|dir| dir.meta.uid == self.owner.uid);
            from = own.ok_or_else(|| refused("it has moved into another user's directory"))?;
        }
        self.child(&from, home.name())?
            .filter(|live| live.meta.same_inode(&want.meta))
            .ok_or(Doubt::Changing)?;
        let (old, new) = ((from.meta.ino, home.name()), (to.meta.ino, name));
        let moved = self.capture.rename(old, new, sys::RENAME_NOREPLACE);
        self.capture.at.inodes.outdate_name(old.0, old.1);
        moved.map_err(failed)?;
        self.child(to, name)
    }

    fn file(
        &mut self,
        dir: &Pinned<'_>,
        name: &OsStr,
        want: &Node,
        live: Option<Pinned<'a>>,
    ) -> OrDoubt<()> {
        let twin = self.twins.remove(&want.meta.ino);
        let is_right = match (&live, &twin) {
            (Some(live), Some(twin)) => live.meta.ino == twin.meta.ino,
            (Some(live), None) => self.is_as_wanted(want, live)?,
            (None, _) => false,
        };
        let inode = match live {
            Some(live) if is_right => live,
            live => self.replace((dir, name), want, live, twin)?,
        };
        if want.meta.has_other_names() {
            self.twins.insert(want.meta.ino, inode);
        }
        Ok(())
    }

    fn replace(
        &self,
        (dir, name): (&Pinned<'_>, &OsStr),
        want: &Node,
        live: Option<Pinned<'_>>,
        twin: Option<Pinned<'a>>,
    ) -> OrDoubt<Pinned<'a>> {
        let (meta, extras) = (&want.meta, self.history.extras_of(want)?);
        // Root may have removed it because of what it lets others do.
        if meta.mode & (sys::S_ISUID | sys::S_ISGID) != 0
            || extras.xattrs.contains_key(&b"security.capability"[..])
            || matches!(meta.kind(), Kind::Char | Kind::Block)
        {
            return Err(refused("it grants privileges"));
        }
        let whole = match twin {
            None if meta.is_file() => Some(self.unnamed_copy(dir, want)?),
            twin => twin,
        };
        live.map_or(Ok(()), |live| self.remove(dir, live))?;
        if let Some(whole) = whole {
            let linked = self.capture.link(whole.meta.ino, dir.meta.ino, name);
            return Ok(self.pin(dir.path.join(name), linked.map_err(failed)?));
        }
        let new = match &extras.link {
            Some(target) => NewNode::Symlink {
                target: OsStr::from_bytes(target),
            },
            None => NewNode::Special {
                mode: meta.mode & sys::S_IFMT,
                rdev: 0,
            },
        };
        let made = self.make(dir, name, want, new)?;
        self.settle(&made, want).map(|()| made)
    }

    fn unnamed_copy(&self, dir: &Pinned<'_>, want: &Node) -> OrDoubt<Pinned<'a>> {
        let recipe = self.history.recipe(want, None)?;
        let made = self.capture.tmpfile(dir.meta.ino, 0o600);
        let file = self.pin(RelPath::root(), made.map_err(failed)?);
        let mut contents = self.history.contents(&recipe);
        contents.stream(0..recipe.size, |offset, data| {
            write_all(offset, data, |change| self.alter(&file, change)).map_err(failed)
        })?;
        self.alter(&file, Alter::Truncate { size: recipe.size })
            .map_err(failed)?;
        self.settle(&file, want).map(|()| file)
    }

    /// Makes an inode that only root can use.
    fn make(
        &self,
        dir: &Pinned<'_>,
        name: &OsStr,
        want: &Node,
        new: NewNode<'_>,
    ) -> OrDoubt<Pinned<'a>> {
        let made = self.capture.make(dir.meta.ino, name, new);
        self.capture.at.inodes.outdate_name(dir.meta.ino, name);
        let made = self.pin(dir.path.join(name), made.map_err(failed)?);
        // It was found by its name, which the owner may have given to something else.
        let is_new = (made.meta.uid, made.meta.kind()) == (0, want.meta.kind())
            && (!made.meta.is_dir() || self.names_in(made.meta.ino)?.is_empty());
        is_new.then_some(made).ok_or(Doubt::Changing.into())
    }

    fn alter(&self, inode: &Pinned<'_>, change: Alter<'_>) -> io::Result<u64> {
        Ok(self.capture.alter(inode.meta.ino, change)?.0)
    }

    /// Gives a new inode its attributes. First it loses the ACLs that it has inherited.
    fn settle(&self, inode: &Pinned<'_>, want: &Node) -> OrDoubt<()> {
        let (meta, xattrs) = (&want.meta, self.history.extras_of(want)?.xattrs);
        let inherited = self.xattrs(inode.meta.ino)?;
        let inherited = inherited.keys().filter(|name| *name != LABEL.as_bytes());
        let mut changes = Vec::from_iter(inherited.map(|name| Alter::remove_xattr(name)));
        changes.push(Alter::Chown {
            uid: Some(meta.uid),
            gid: Some(meta.gid),
        });
        changes.extend(xattrs.iter().map(Alter::set_xattr));
        changes
            .extend((meta.kind() != Kind::Symlink).then_some(Alter::Chmod { perm: meta.perm() }));
        changes.extend((!self.request.is_fresh).then_some(Alter::Times {
            atime: SetTime::At(meta.atime),
            mtime: SetTime::At(meta.mtime),
        }));
        let mut changes = changes.into_iter();
        changes.try_for_each(|change| self.alter(inode, change).map(drop).map_err(failed))
    }
}
