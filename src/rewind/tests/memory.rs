//! A tree in memory, whose changes are recorded in a store as the overlay would record them.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::rewind::WritableTree;
use crate::store::{Author, Body, Change, Class, Event, Extent, Op, Outcome, Saved, Store};
use crate::sys::{self, Alter, Ino, Kind, Meta, NewNode, RelPath, SetTime, Timestamp, errno};
use crate::tree::{Contents, Doubt, Extras, Names, Node, OpenFile, OrDoubt, Recipe, Storage, Tree};

/// Each path with its mode, its bytes, and the first name of its inode.
pub type Snapshot = BTreeMap<RelPath, (u32, Vec<u8>, RelPath)>;

/// `bytes` are a file's contents or a symlink's target.
#[derive(Clone)]
struct MemoryInode {
    meta: Meta,
    bytes: Vec<u8>,
}

#[derive(Default)]
struct Tables {
    names: BTreeMap<RelPath, Ino>,
    inodes: HashMap<Ino, MemoryInode>,
    author: Author,
}

#[derive(Clone)]
pub struct MemoryTree {
    tables: Arc<Mutex<Tables>>,
    store: Arc<Store>,
}

impl Tables {
    fn at(&mut self, path: &RelPath) -> io::Result<&mut MemoryInode> {
        self.names
            .get(path)
            .and_then(|ino| self.inodes.get_mut(ino))
            .ok_or_else(|| errno(sys::ENOENT))
    }

    fn children(&self, dir: &RelPath) -> impl Iterator<Item = &RelPath> {
        self.names
            .keys()
            .filter(move |path| !path.is_root() && path.parent() == *dir)
    }

    fn add(&mut self, path: &RelPath, mode: u32, bytes: Vec<u8>) {
        let (ino, now) = (Ino(self.inodes.len() as u64 + 1), Timestamp::now());
        let (uid, gid) = (sys::uid(), sys::gid());
        let size = bytes.len() as u64;
        let meta = Meta {
            ino,
            mode,
            uid,
            gid,
            size,
            nlink: 1,
            ctime: now,
            btime: now,
            mtime: now.0.into(),
            ..Meta::default()
        };
        self.inodes.insert(ino, MemoryInode { meta, bytes });
        self.names.insert(path.clone(), ino);
    }

    fn check_free(&mut self, path: &RelPath) -> io::Result<()> {
        if !self.at(&path.parent())?.meta.is_dir() {
            return Err(errno(sys::ENOTDIR));
        }
        if self.names.contains_key(path) {
            Err(errno(sys::EEXIST))
        } else {
            Ok(())
        }
    }

    /// The record of a change that is about to be made to what is at `path`.
    fn change(&mut self, op: Op, path: &RelPath) -> io::Result<Change> {
        let MemoryInode { meta, bytes } = self.at(path)?.clone();
        let mut change = Change::new(op, self.author, path.clone(), Class::Source, meta);
        change.xattrs = Some(Default::default());
        if meta.kind() == Kind::Symlink {
            change.link = Some(bytes);
        } else if meta.size > 0 && matches!(change.op, Op::Data | Op::Removed) {
            change.saved = Some(Saved {
                range: 0..meta.size,
                body: Body::Inline(vec![Extent { offset: 0, bytes }]),
            });
        }
        Ok(change)
    }
}

impl MemoryTree {
    pub fn new(store: Arc<Store>) -> Self {
        let mut tables = Tables::default();
        tables.add(&RelPath::root(), sys::S_IFDIR | 0o755, Vec::new());
        Self {
            tables: Arc::new(tables.into()),
            store,
        }
    }

    pub fn act_as(&self, author: Author) {
        self.tables.lock().author = author;
    }

    pub fn snapshot(&self) -> Snapshot {
        let Tables { names, inodes, .. } = &*self.tables.lock();
        let first_name = |ino: &Ino| {
            names
                .iter()
                .find(|(_, other)| *other == ino)
                .unwrap()
                .0
                .clone()
        };
        let describe = |ino: &Ino| {
            (
                inodes[ino].meta.mode,
                inodes[ino].bytes.clone(),
                first_name(ino),
            )
        };
        names
            .iter()
            .map(|(path, ino)| (path.clone(), describe(ino)))
            .collect()
    }

    /// Records changes that have been made, and gives their inode a new ctime.
    fn record(&self, tables: &mut Tables, changes: Vec<Change>) -> io::Result<()> {
        let (first, now) = (&changes[0], Timestamp::now());
        let ctime = if first.op == Op::Born {
            first.meta.ctime
        } else {
            now
        };
        let mut ctimes = vec![first.meta.ctime; changes.len() - 1];
        ctimes.push(ctime);
        tables.inodes.get_mut(&first.meta.ino).unwrap().meta.ctime = ctime;
        let seq = self
            .store
            .begin(&changes.into_iter().map(Event::from).collect::<Vec<_>>())?;
        self.store.finish(Outcome::new(seq, true, ctimes));
        Ok(())
    }
}

impl WritableTree for MemoryTree {
    fn meta(&mut self, path: &RelPath) -> io::Result<Option<Meta>> {
        Ok(self.tables.lock().at(path).ok().map(|inode| inode.meta))
    }

    fn make(&mut self, path: &RelPath, new: NewNode<'_>) -> io::Result<()> {
        let tables = &mut *self.tables.lock();
        tables.check_free(path)?;
        match new {
            NewNode::File { perm } => tables.add(path, sys::S_IFREG | perm, Vec::new()),
            NewNode::Dir { perm } => tables.add(path, sys::S_IFDIR | perm, Vec::new()),
            NewNode::Symlink { target } => {
                tables.add(path, sys::S_IFLNK | 0o777, target.as_encoded_bytes().into())
            }
            NewNode::Special { mode, .. } => tables.add(path, mode, Vec::new()),
        }
        let born = tables.change(Op::Born, path)?;
        self.record(tables, vec![born])
    }

    fn remove(&mut self, path: &RelPath, is_dir: bool) -> io::Result<()> {
        let tables = &mut *self.tables.lock();
        let removed = tables.change(Op::Removed, path)?;
        if removed.meta.is_dir() != is_dir || tables.children(path).next().is_some() {
            return Err(errno(sys::ENOTEMPTY));
        }
        tables.at(path)?.meta.nlink -= 1;
        tables.names.remove(path);
        self.record(tables, vec![removed])
    }

    fn rename(&mut self, from: &RelPath, to: &RelPath) -> io::Result<()> {
        let source = self.tables.lock().at(from)?.meta;
        if to.within(from) || from.within(to) {
            return Err(errno(sys::EINVAL));
        }
        match self.meta(to)? {
            Some(target) if target.ino == source.ino => return Ok(()),
            Some(_) => self.remove(to, source.is_dir())?,
            None => {}
        }
        let tables = &mut *self.tables.lock();
        tables.check_free(to)?;
        let left = tables.change(
            Op::MovedOut {
                to: to.clone(),
                arrives: 1,
            },
            from,
        )?;
        let names = std::mem::take(&mut tables.names).into_iter();
        tables.names = names
            .map(|(path, ino)| (path.rebased(from, to).unwrap_or(path), ino))
            .collect();
        let arrived = tables.change(
            Op::MovedIn {
                from: from.clone(),
                adopted: false,
            },
            to,
        )?;
        self.record(tables, vec![left, arrived])
    }

    fn link(&mut self, from: &RelPath, to: &RelPath) -> io::Result<()> {
        let tables = &mut *self.tables.lock();
        tables.check_free(to)?;
        let source = tables.change(Op::Attr, from)?;
        let linked = tables.change(Op::Linked { adopted: false }, from)?;
        if source.meta.is_dir() {
            return Err(errno(sys::EPERM));
        }
        tables.at(from)?.meta.nlink += 1;
        tables.names.insert(to.clone(), source.meta.ino);
        self.record(
            tables,
            vec![
                source,
                Change {
                    path: to.clone(),
                    ..linked
                },
            ],
        )
    }

    fn alter(&mut self, path: &RelPath, alter: Alter<'_>) -> io::Result<u64> {
        let tables = &mut *self.tables.lock();
        let change = tables.change(
            if alter.destroys().is_some() {
                Op::Data
            } else {
                Op::Attr
            },
            path,
        )?;
        let (MemoryInode { meta, bytes }, mut written) = (tables.at(path)?, 0);
        match alter {
            Alter::Write { offset, data } if meta.is_file() => {
                let range = offset as usize..offset as usize + data.len();
                bytes.resize(bytes.len().max(range.end), 0);
                bytes[range].copy_from_slice(data);
                written = data.len() as u64;
            }
            Alter::Truncate { size } if meta.is_file() => bytes.resize(size as usize, 0),
            Alter::Chmod { perm } if meta.kind() != Kind::Symlink => {
                meta.mode = meta.mode & sys::S_IFMT | perm
            }
            Alter::Times {
                mtime: SetTime::At(time),
                ..
            } => meta.mtime = time,
            _ => return Err(errno(sys::EOPNOTSUPP)),
        }
        meta.size = bytes.len() as u64;
        self.record(tables, vec![change]).map(|()| written)
    }
}

impl MemoryTree {
    fn bytes_of(&self, node: &Node) -> OrDoubt<Vec<u8>> {
        let mut tables = self.tables.lock();
        let inode = tables
            .at(&node.path)
            .ok()
            .filter(|it| it.meta.ctime == node.meta.ctime);
        Ok(inode.ok_or(Doubt::Changing)?.bytes.clone())
    }
}

impl Tree for MemoryTree {
    fn node(&self, path: &RelPath) -> OrDoubt<Option<Node>> {
        let meta = self.tables.lock().at(path).ok().map(|inode| inode.meta);
        Ok(meta.map(|meta| Node::live(path.clone(), meta)))
    }

    fn names(&self, dir: &Node) -> OrDoubt<Names> {
        let tables = self.tables.lock();
        Ok(tables
            .children(&dir.path)
            .map(|path| path.name().to_owned())
            .collect())
    }

    fn extras(&self, node: &Node) -> OrDoubt<Extras> {
        let link = (node.meta.kind() == Kind::Symlink).then(|| self.bytes_of(node));
        Ok(Extras {
            link: link.transpose()?,
            ..Extras::default()
        })
    }

    fn recipe(&self, file: &Node) -> OrDoubt<Recipe> {
        Ok(Recipe::of_live(file))
    }

    fn storage(&self) -> &dyn Storage {
        self
    }
}

impl Storage for MemoryTree {
    fn open(&self, base: &Node) -> OrDoubt<Box<dyn OpenFile + '_>> {
        let recipe = Recipe::of_bytes(self.bytes_of(base)?);
        Ok(Box::new(Contents::of(
            self,
            std::borrow::Cow::Owned(recipe),
        )))
    }
}
