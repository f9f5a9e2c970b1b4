//! Stands in for restic: it keeps what a snapshot shows, and restores that with some damage.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File, Permissions};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use crate::backup::{Repository, Snapshot, SnapshotTree};
use crate::error::{Context, Result};
use crate::history::History;
use crate::sys::xattr::Xattrs;
use crate::sys::{Alter, Ino, Kind, Meta, RelPath, SetTime};

/// About what the kernel asks for at a time.
const READ_BYTES: u64 = 128 << 10;

/// One path, as restic would have saved it.
pub struct Stored {
    pub meta: Meta,
    /// Of a symlink, its target.
    pub bytes: Vec<u8>,
    pub xattrs: Xattrs,
}

/// By their paths from the top of the snapshot.
pub type Contents = BTreeMap<RelPath, Stored>;

/// A file that cannot be read is left out.
pub fn read(tree: &mut SnapshotTree, refresh: &dyn Fn() -> Result<History>) -> Contents {
    let mut contents = Contents::new();
    let mut due = Vec::from_iter(
        tree.children(tree.top)
            .map(|index| (RelPath::root(), index)),
    );
    while let Some((dir, index)) = due.pop() {
        if !tree.has(index) {
            continue;
        }
        let path = dir.join(&tree.manifest.items[index].name);
        let (meta, extras) = (tree.shown(index), tree.manifest.items[index].extras());
        let extras = extras.cloned().unwrap_or_default();
        due.extend(tree.children(index).map(|child| (path.clone(), child)));
        let offsets = (0..meta.size * u64::from(meta.is_file())).step_by(READ_BYTES as usize);
        let parts = offsets.map(|offset| tree.read(index, offset, READ_BYTES, refresh));
        if let Some(parts) = Option::<Vec<_>>::from_iter(parts) {
            let (bytes, xattrs) = (extras.link.unwrap_or_else(|| parts.concat()), extras.xattrs);
            contents.insert(
                path,
                Stored {
                    meta,
                    bytes,
                    xattrs,
                },
            );
        }
    }
    contents
}

pub struct Damaged<'a> {
    /// A snapshot's id is its position.
    pub snapshots: Vec<&'a Contents>,
    /// Decides what is damaged. With 0, nothing is.
    pub seed: u8,
}

impl Damaged<'_> {
    /// Half of the seeds damage the same bytes in every snapshot, as a pack that they share would.
    fn is_damaged(&self, snapshot: &Snapshot, path: &RelPath, stored: &Stored) -> bool {
        let mut hasher = DefaultHasher::new();
        let own = self.seed.is_multiple_of(2).then_some(&snapshot.id);
        // What history has in its pages differs from run to run, and a seed must replay.
        let bytes = path
            .as_bytes()
            .starts_with(b"files")
            .then_some(&stored.bytes);
        let is_list = path.as_bytes().starts_with(b"history/inodes/");
        let path = if is_list { path.parent() } else { path.clone() };
        (self.seed, own, path, bytes.map(Vec::len)).hash(&mut hasher);
        let odds = match stored.meta.kind() {
            Kind::File if !stored.bytes.is_empty() => 8,
            Kind::Dir => 40,
            _ => return false,
        };
        self.seed != 0 && hasher.finish().is_multiple_of(odds)
    }

    fn write(&self, snapshot: &Snapshot, tops: &[RelPath], dir: &Path) -> io::Result<Vec<RelPath>> {
        let is_picked =
            |path: &RelPath| path.within_any(tops) || tops.iter().any(|top| top.within(path));
        let contents = self.snapshots[snapshot.id.parse::<usize>().map_err(io::Error::other)?];
        let (mut damaged, mut made) = (Vec::new(), Vec::new());
        let mut first_names = HashMap::<Ino, PathBuf>::new();
        for (path, stored) in contents.iter().filter(|(path, _)| is_picked(path)) {
            let (place, Stored { meta, bytes, .. }) = (dir.join(path.as_path()), stored);
            if path.within_any(&damaged) {
                continue;
            }
            if let Some(first) = first_names.get(&meta.ino) {
                fs::hard_link(first, &place)?;
                continue;
            }
            let is_damaged = self.is_damaged(snapshot, path, stored);
            damaged.extend(is_damaged.then(|| path.clone()));
            match meta.kind() {
                Kind::Dir => fs::create_dir(&place)?,
                Kind::File if is_damaged => fs::write(&place, vec![0; bytes.len()])?,
                Kind::File => fs::write(&place, bytes)?,
                _ => symlink(std::ffi::OsStr::from_bytes(bytes), &place)?,
            }
            first_names.extend(meta.has_other_names().then(|| (meta.ino, place.clone())));
            made.extend((meta.kind() != Kind::Symlink).then_some((place, stored)));
        }
        for (place, Stored { meta, xattrs, .. }) in made.iter().rev() {
            let file = File::open(place)?;
            for (name, value) in xattrs {
                let (name, flags) = (std::ffi::OsStr::from_bytes(name), 0);
                Alter::SetXattr { name, value, flags }.apply(&file)?;
            }
            let (atime, mtime) = (SetTime::Keep, SetTime::At(meta.mtime));
            Alter::Times { atime, mtime }.apply(&file)?;
            file.set_permissions(Permissions::from_mode(meta.perm()))?;
        }
        Ok(damaged)
    }
}

impl Repository for Damaged<'_> {
    fn restore(
        &self,
        snapshot: &Snapshot,
        paths: &[RelPath],
        dir: &Path,
    ) -> Result<Option<Vec<RelPath>>> {
        self.write(snapshot, paths, dir)
            .map(Some)
            .context("cannot restore")
    }

    fn children(&self, _: &Snapshot, _: &RelPath) -> Vec<RelPath> {
        unreachable!("no restore stops early")
    }
}
