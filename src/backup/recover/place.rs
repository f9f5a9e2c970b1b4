//! Moves restored files into the directory that is being recovered, and gives them what restic does not.
//!
//! Invariant: nothing that was in that directory is lost. What is in the way is moved aside.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use crate::backup::history_files::{SavedInode, Share};
use crate::sys::{self, Access, Alter, Cursor, Dir, Kind, Meta, NewNode, RelPath, SetTime};

pub struct Placer<'a> {
    pub dir: &'a Path,
    /// Where the files go that were in the way.
    pub aside: PathBuf,
}

/// Runs `work` while a directory of one's own can be written, whatever its mode. Moving one writes to it too.
pub fn opened<T>(dir: &Path, now: &Path, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let meta = dir.symlink_metadata()?;
    if !meta.is_dir() || meta.mode() & 0o700 == 0o700 {
        return work();
    }
    fs::set_permissions(dir, PermissionsExt::from_mode(0o700))?;
    let done = work()?;
    fs::set_permissions(now, meta.permissions()).map(|()| done)
}

fn is_same(one: &Path, other: &Path) -> io::Result<bool> {
    let (own, theirs) = (one.symlink_metadata()?, other.symlink_metadata()?);
    let hash = |path| {
        blake3::Hasher::new()
            .update_reader(File::open(path)?)
            .map(|it| it.finalize())
    };
    Ok(
        (own.file_type(), own.len()) == (theirs.file_type(), theirs.len())
            && one.read_link().ok() == other.read_link().ok()
            && (!own.is_file()
                || hash(one)
                    .ok()
                    .is_some_and(|own| Some(own) == hash(other).ok())),
    )
}

impl Placer<'_> {
    /// Moves `source` to `path`, whose directory is there. Two directories are merged. Without
    /// `replaces`, a file that is below `path` already stays.
    pub fn place(&self, source: &Path, path: &RelPath, replaces: bool) -> io::Result<()> {
        let (above, parent) = (
            source.parent().unwrap_or(source),
            self.dir.join(path.parent().as_path()),
        );
        let replaces = replaces || !source.symlink_metadata()?.is_dir();
        opened(above, above, || {
            opened(&parent, &parent, || self.merge(source, path, replaces))
        })
    }

    fn merge(&self, source: &Path, path: &RelPath, replaces: bool) -> io::Result<()> {
        let target = self.dir.join(path.as_path());
        match sys::found(target.symlink_metadata())? {
            Some(there) if there.is_dir() && source.symlink_metadata()?.is_dir() => {
                let merge_names = || {
                    let names = Dir::of(&Dir::open_path(source)?).list()?;
                    let merge = |name| self.merge(&source.join(name), &path.join(name), replaces);
                    names.iter().try_for_each(merge)
                };
                return opened(source, source, || opened(&target, &target, merge_names));
            }
            Some(_) if !replaces => return Ok(()),
            Some(_) if !is_same(source, &target)? => self.move_aside(&target, path)?,
            _ => {}
        }
        opened(source, &target, || fs::rename(source, &target))
    }

    fn move_aside(&self, target: &Path, path: &RelPath) -> io::Result<()> {
        let mut aside = self.aside.join(path.as_path());
        let mut maker = fs::DirBuilder::new();
        maker
            .recursive(true)
            .mode(0o700)
            .create(aside.parent().unwrap_or(&self.aside))?;
        while aside.symlink_metadata().is_ok() {
            aside.as_mut_os_string().push("~");
        }
        opened(target, &aside, || fs::rename(target, &aside))
    }
}

/// Adds hard links between parts, holes, sockets, the xattrs of read-only files, targets of symlinks
/// that are not UTF-8, and the attributes of directories that were merged.
pub fn amend<'a>(
    cursor: &mut Cursor,
    inodes: impl DoubleEndedIterator<Item = &'a SavedInode>,
) -> io::Result<()> {
    let mut linked = HashMap::new();
    // Each directory after all that is in it.
    for inode in inodes
        .rev()
        .filter(|it| matches!(it.share, Share::Whole | Share::Part))
    {
        let first = inode
            .meta
            .has_other_names()
            .then(|| *linked.entry(inode.meta.ino).or_insert(&inode.path));
        let amended = first
            .map_or(Ok(()), |first| link(cursor, first, &inode.path))
            .and_then(|()| amend_one(cursor, inode));
        match sys::found(amended) {
            Err(err) if sys::is_denied(&err) => {}
            amended => _ = amended?,
        }
    }
    Ok(())
}

/// It gets its own mode back when its turn comes.
fn writable_parent<'a>(cursor: &'a mut Cursor, path: &RelPath) -> io::Result<Dir<'a>> {
    Alter::Chmod { perm: 0o700 }.apply(&cursor.open(&path.parent(), Access::Path)?)?;
    cursor.dir(&path.parent())
}

fn link(cursor: &mut Cursor, first: &RelPath, path: &RelPath) -> io::Result<()> {
    const DRAFT: &str = ".rewindfs-linking";
    let source = cursor.open(first, Access::Path)?;
    let own = cursor.meta(path)?.map(|meta| meta.ino);
    if own == Some(cursor.tree().numbering.of(&source)?.ino) {
        return Ok(());
    }
    let dir = writable_parent(cursor, path)?;
    sys::found(dir.remove(DRAFT, false))?;
    dir.link(DRAFT, &source)?;
    dir.rename(DRAFT, dir, path.name(), 0)
}

fn is_zeros(file: &File, range: &std::ops::Range<u64>) -> io::Result<bool> {
    let mut buffer = vec![0; 1 << 20];
    for extent in sys::data_extents(file, range.clone())? {
        for start in extent.clone().step_by(buffer.len()) {
            let len = sys::read_up_to(file, &mut buffer, start)?.min((extent.end - start) as usize);
            if buffer[..len].iter().any(|&byte| byte != 0) {
                return Ok(false);
            }
        }
    }
    Ok(true)
}

fn amend_one(cursor: &mut Cursor, inode: &SavedInode) -> io::Result<()> {
    let SavedInode { path, meta, .. } = inode;
    let node = match (meta.kind(), &inode.link) {
        (Kind::Socket, _) if cursor.meta(path)?.is_none() => Some(NewNode::Special {
            mode: meta.mode,
            rdev: 0,
        }),
        (Kind::Symlink, Some(link)) if std::str::from_utf8(link).is_err() => {
            Some(NewNode::Symlink {
                target: OsStr::from_bytes(link),
            })
        }
        (Kind::Dir, _) => None,
        _ if inode.holes.is_empty() && inode.xattrs.is_empty() => return Ok(()),
        _ => None,
    };
    if let Some(node) = node {
        let dir = writable_parent(cursor, path)?;
        sys::found(dir.remove(path.name(), false))?;
        dir.make(path.name(), node)?;
    }
    let file = cursor.open(path, Access::Path)?;
    if cursor.tree().numbering.of(&file)?.kind() != meta.kind() {
        return Ok(());
    }
    let set_mode = |perm| match meta.kind() {
        Kind::Symlink => Ok(0),
        _ => Alter::Chmod { perm }.apply(&file),
    };
    if meta.is_dir() && sys::is_root() {
        let (uid, gid) = (Some(meta.uid), Some(meta.gid));
        _ = Alter::Chown { uid, gid }.apply(&file);
    }
    set_mode(0o700)?;
    if !inode.holes.is_empty() {
        let writable = sys::reopen(&file, Access::ReadWrite)?;
        for hole in &inode.holes {
            // Only whole blocks are freed.
            let end = match hole.end == meta.size {
                true => hole.end.next_multiple_of(sys::BLOCK),
                false => hole.end,
            };
            // A disk that has no holes keeps the zeros.
            let punch = Alter::punch(hole.start..end);
            _ = is_zeros(&writable, hole)?.then(|| punch.apply(&writable));
        }
    }
    for (name, value) in &inode.xattrs {
        // As for restic, a label that cannot be set here is no reason to fail.
        let (name, flags) = (OsStr::from_bytes(name), 0);
        _ = Alter::SetXattr { name, value, flags }.apply(&file);
    }
    if meta.is_dir() || meta.is_file() {
        set_mtime(meta).apply(&sys::reopen(&file, Access::Read)?)?;
    }
    set_mode(meta.perm()).map(drop)
}

fn set_mtime(meta: &Meta) -> Alter<'static> {
    let (atime, mtime) = (SetTime::Keep, SetTime::At(meta.mtime));
    Alter::Times { atime, mtime }
}
