//! Makes single actions of a plan, opening up modes that stand in their way.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;

use super::plan::{ActionKind, LABEL, Mtime, PlanAction, RangePatch, STASH, Wanted, stash_dir};
use super::writer::WritableTree;
use crate::error::{Context, Error, Result, describe};
use crate::recorder::{Edit, OUTDATED};
use crate::sys::{self, Alter, Ino, Kind, Meta, NewNode, RelPath, SetTime};
use crate::tree::{Contents, Doubt, DoubtOrError, Extras, OrDoubt, Recipe, Storage, failure};

/// A file up to this size is read into memory once, instead of being checked and then read again.
pub const IN_MEMORY: u64 = 8 << 20;

/// While one exists, its thread has no umask.
pub struct Executor<'a> {
    pub writer: &'a mut dyn WritableTree,
    /// Inodes whose mode was opened up to get at them, with their path and old mode.
    pub lifted: HashMap<Ino, (RelPath, u32)>,
    /// Setting an SELinux label has failed.
    pub cannot_label: bool,
    /// The paths that the daemon has put back.
    pub delegated: Vec<RelPath>,
    /// Names in the stash start with this, which no earlier attempt has used.
    pub batch: i64,
}

pub fn failed(source: io::Error) -> DoubtOrError {
    match source.raw_os_error() {
        // The mount has gone, so every other path would fail too.
        Some(sys::ENOTCONN | sys::ECONNABORTED) => Error::Io {
            doing: "the mount went away during the rewind".into(),
            source,
        }
        .into(),
        Some(OUTDATED) => Doubt::Changing.into(),
        _ => Doubt::Failed(describe(&source)).into(),
    }
}

impl<'a> Executor<'a> {
    pub fn new(writer: &'a mut dyn WritableTree) -> Result<Self> {
        sys::thread::set_umask(0).context("cannot set the umask")?;
        Ok(Self {
            writer,
            lifted: HashMap::new(),
            cannot_label: false,
            delegated: Vec::new(),
            batch: 0,
        })
    }

    /// Gives the owner `bits` on `path`, and full access to the directories down to it.
    pub fn lift(&mut self, path: &RelPath, bits: u32) -> bool {
        let mut lifted = false;
        let down: Vec<RelPath> = path.ancestors().chain([RelPath::root()]).collect();
        for (up, step) in down.into_iter().enumerate().rev() {
            let Ok(Some(meta)) = self.writer.meta(&step) else {
                break;
            };
            let needed = match meta.kind() {
                Kind::Dir if up <= 1 => 0o500 | bits,
                Kind::Dir => 0o500,
                _ => bits,
            };
            let perm = meta.perm() | needed;
            if perm != meta.perm()
                && meta.kind() != Kind::Symlink
                && self.writer.alter(&step, Alter::Chmod { perm }).is_ok()
            {
                self.lifted.entry(meta.ino).or_insert((step, meta.perm()));
                lifted = true;
            }
        }
        lifted
    }

    /// Runs `change`, and once more with modes lifted if those on `paths` stand in its way.
    fn with_owner_access<T>(
        &mut self,
        paths: &[&RelPath],
        change: impl Fn(&mut dyn WritableTree) -> io::Result<T>,
    ) -> io::Result<T> {
        let done = change(self.writer);
        let lift = |any, path: &&RelPath| self.lift(path, 0o600) | any;
        if done.as_ref().is_err_and(sys::is_denied) && paths.iter().fold(false, lift) {
            return change(self.writer);
        }
        done
    }

    pub fn make(&mut self, path: &RelPath, new: NewNode<'_>) -> OrDoubt<()> {
        self.with_owner_access(&[&path.parent()], |writer| writer.make(path, new))
            .map_err(failed)
    }

    pub fn link(&mut self, from: &RelPath, to: &RelPath) -> OrDoubt<()> {
        self.with_owner_access(&[&to.parent(), from], |writer| writer.link(from, to))
            .map_err(failed)
    }

    fn alter(&mut self, path: &RelPath, change: Alter<'_>) -> OrDoubt<u64> {
        self.try_alter(path, change).map_err(failed)
    }

    fn try_alter(&mut self, path: &RelPath, change: Alter<'_>) -> io::Result<u64> {
        self.with_owner_access(&[path], |writer| writer.alter(path, change))
    }

    pub fn remove(&mut self, path: &RelPath, is_dir: bool) -> OrDoubt<()> {
        sys::found(self.with_owner_access(&[&path.parent()], |writer| writer.remove(path, is_dir)))
            .map(drop)
            .map_err(failed)
    }

    pub fn rename(&mut self, from: &RelPath, to: &RelPath) -> OrDoubt<()> {
        // A directory that moves must be writable itself, for its `..`.
        let is_dir = matches!(self.writer.meta(from), Ok(Some(meta)) if meta.is_dir());
        let source = if is_dir { from.clone() } else { from.parent() };
        self.with_owner_access(&[&source, &to.parent()], |writer| writer.rename(from, to))
            .map_err(failed)
    }

    pub fn stashed(&self, number: usize) -> RelPath {
        stash_dir().join(format!("{}-{number}", self.batch))
    }

    /// Does `action` at `path`, which is its own unless it is being staged.
    pub fn perform(
        &mut self,
        storage: &dyn Storage,
        action: &PlanAction,
        path: &RelPath,
    ) -> OrDoubt<()> {
        let make_way = |executor: &mut Self| match action.replace {
            true => executor.remove(path, false),
            false => Ok(()),
        };
        match &action.kind {
            ActionKind::Remove { is_dir } => self.remove(path, *is_dir),
            ActionKind::Create(wanted, bytes) => {
                self.create(storage, path, wanted, bytes, action.replace)
            }
            ActionKind::Place(stashed) => {
                make_way(self)?;
                self.rename(&self.stashed(*stashed), path)
            }
            ActionKind::Link(to) => {
                let source = self.writer.meta(to).map_err(failed)?;
                source.ok_or(Doubt::Changing)?;
                make_way(self)?;
                self.link(to, path)
            }
            ActionKind::Patch(wanted, patch) => self.patch(storage, path, wanted, patch),
            ActionKind::Settle(wanted, now) => {
                self.settle(path, wanted, now.as_deref().unwrap_or(&just_made(0)))
            }
            ActionKind::Delegate(request) => {
                self.writer.delegate(request)?;
                self.delegated.push(request.path.clone());
                Ok(())
            }
        }
    }

    pub fn create(
        &mut self,
        storage: &dyn Storage,
        path: &RelPath,
        wanted: &Wanted,
        bytes: &Recipe,
        replace: bool,
    ) -> OrDoubt<()> {
        let meta = &wanted.meta;
        let size = if meta.is_file() { meta.size } else { 0 };
        let whole = Vec::from_iter(std::iter::once(0..size));
        let loaded = load(storage, bytes, &whole, replace)?;
        if replace {
            self.remove(path, false)?;
        }
        // Setuid and setgid come after the owner, and xattrs need write permission.
        let writable = 0o200 * u32::from(!wanted.extras.xattrs.is_empty());
        let perm = meta.perm() & 0o777 | writable;
        let new = match meta.kind() {
            Kind::File => NewNode::File { perm },
            // After a crash, nothing says that a directory above a target was made by this restore.
            Kind::Dir
                if (meta.uid, meta.gid) == (sys::uid(), sys::gid())
                    && wanted.extras.xattrs.is_empty() =>
            {
                NewNode::Dir {
                    perm: meta.perm() & 0o777 | 0o700,
                }
            }
            Kind::Dir => NewNode::PRIVATE_DIR,
            Kind::Symlink => NewNode::Symlink {
                target: OsStr::from_bytes(wanted.extras.link.as_deref().unwrap_or_default()),
            },
            _ => NewNode::Special {
                mode: meta.mode & !0o7000,
                rdev: meta.rdev,
            },
        };
        self.make(path, new)?;
        if meta.is_dir() {
            return Ok(());
        }
        let filled = match self.write(storage, path, bytes, &whole, loaded) {
            Ok(end) if end < size => self.alter(path, Alter::Truncate { size }),
            written => written,
        };
        // Half a file would be a version that never existed.
        filled.inspect_err(|_| _ = self.remove(path, false))?;
        let mode = if meta.is_file() {
            sys::S_IFREG | perm
        } else {
            meta.mode & !0o7000
        };
        self.settle(path, wanted, &just_made(mode))
    }

    fn patch(
        &mut self,
        storage: &dyn Storage,
        path: &RelPath,
        wanted: &Wanted,
        patch: &RangePatch,
    ) -> OrDoubt<()> {
        let (bytes, ranges) = (&patch.bytes, &patch.ranges);
        let (loaded, size) = (load(storage, bytes, ranges, true)?, wanted.meta.size);
        let mut edits = Vec::new();
        for range in ranges.iter().filter(|range| range.start < patch.size_now) {
            let mut at = range.start;
            let data = Contents::new(storage, bytes).data(range.clone())?;
            for data in data.into_iter().chain(Some(range.end..range.end)) {
                edits.extend((at < data.start).then_some(Edit::Hole(at..data.start)));
                at = data.end;
            }
        }
        let is_loaded = loaded.is_some();
        for (offset, bytes) in loaded.unwrap_or_default() {
            edits.push(Edit::Write { offset, bytes });
        }
        let staged = self.writer.stage(path, is_loaded.then_some(&edits));
        let is_staged = staged.map_err(failed)? && is_loaded;
        match self.try_alter(path, Alter::Truncate { size }) {
            // A program that is running, or another user's file, cannot be changed but can be replaced.
            Err(err) if matches!(err.raw_os_error(), Some(sys::ETXTBSY | sys::EACCES)) => {
                let draft = path.parent().join(format!("{STASH}-{}", self.batch));
                self.create(storage, &draft, wanted, bytes, false)?;
                return self.rename(&draft, path);
            }
            resized => resized.map_err(failed)?,
        };
        if is_staged {
            self.writer.drop_cache();
            return Ok(());
        }
        for edit in edits {
            edit.apply(size, |change| self.try_alter(path, change))
                .map_err(failed)?;
        }
        if is_loaded {
            Ok(())
        } else {
            self.write(storage, path, bytes, ranges, None).map(drop)
        }
    }

    /// Returns where the last data ends.
    fn write(
        &mut self,
        storage: &dyn Storage,
        path: &RelPath,
        bytes: &Recipe,
        ranges: &[Range<u64>],
        loaded: Option<Loaded>,
    ) -> OrDoubt<u64> {
        let mut end = 0;
        let mut put = |offset: u64, data: &[u8]| {
            end = offset + data.len() as u64;
            crate::recorder::write_all(offset, data, |change| self.try_alter(path, change))
                .map_err(failed)
        };
        if let Some(loaded) = loaded {
            loaded
                .iter()
                .try_for_each(|(offset, data)| put(*offset, data))?;
        } else {
            let mut contents = Contents::new(storage, bytes);
            ranges
                .iter()
                .try_for_each(|range| contents.stream(range.clone(), &mut put))?;
        }
        Ok(end)
    }

    /// Sets what it can, and reports the first thing that it could not.
    fn settle(
        &mut self,
        path: &RelPath,
        wanted: &Wanted,
        (have, had): &(Meta, Extras),
    ) -> OrDoubt<()> {
        let (meta, xattrs) = (&wanted.meta, &wanted.extras.xattrs);
        let mut changes = Vec::new();
        // A change of owner clears setuid and file capabilities, so it comes first.
        let chowns = (meta.uid, meta.gid) != (have.uid, have.gid);
        changes.extend(chowns.then_some(Alter::Chown {
            uid: (meta.uid != have.uid).then_some(meta.uid),
            gid: Some(meta.gid),
        }));
        let extra = had.xattrs.keys().filter(|name| !xattrs.contains_key(*name));
        changes.extend(extra.map(|name| Alter::remove_xattr(name)));
        let stale = xattrs
            .iter()
            .filter(|(name, value)| chowns || had.xattrs.get(*name) != Some(value));
        changes.extend(stale.map(Alter::set_xattr));
        if meta.kind() != Kind::Symlink
            && (meta.mode != have.mode
                || !changes.is_empty() && (meta.mode & 0o6000 != 0 || !xattrs.is_empty()))
        {
            changes.push(Alter::Chmod { perm: meta.perm() });
        }
        if let Mtime::Exactly(mtime) = wanted.mtime {
            let atime = if mtime == meta.mtime {
                SetTime::At(meta.atime)
            } else {
                SetTime::Keep
            };
            changes.push(Alter::Times {
                atime,
                mtime: SetTime::At(mtime),
            });
        }
        let mut first_failure = Ok(());
        for change in changes {
            let done = self.alter(path, change).map(drop);
            let is_label = matches!(change, Alter::SetXattr { name, .. } | Alter::RemoveXattr { name } if name == LABEL);
            match done {
                Err(DoubtOrError::Doubt(Doubt::Failed(_))) if is_label => self.cannot_label = true,
                Err(DoubtOrError::Doubt(Doubt::Failed(why)))
                    if matches!(change, Alter::Chown { .. }) =>
                {
                    let (uid, gid) = (meta.uid, meta.gid);
                    let why =
                        format!("it is back, but not with the owner and group {uid}:{gid}: {why}");
                    first_failure = first_failure.and(failure(why));
                }
                done => first_failure = first_failure.and(done),
            }
        }
        first_failure
    }
}

impl Drop for Executor<'_> {
    fn drop(&mut self) {
        _ = sys::thread::set_umask(crate::recorder::OWN_UMASK);
    }
}

/// The attributes of an inode that this process has just made.
fn just_made(mode: u32) -> (Meta, Extras) {
    let meta = Meta {
        mode,
        uid: sys::uid(),
        gid: sys::gid(),
        ..Meta::default()
    };
    (meta, Extras::default())
}

type Loaded = Vec<(u64, Vec<u8>)>;

/// Reads `ranges` before anything is touched. Large ones are only checked, and only if `must_check`.
fn load(
    storage: &dyn Storage,
    bytes: &Recipe,
    ranges: &[Range<u64>],
    must_check: bool,
) -> OrDoubt<Option<Loaded>> {
    let size: u64 = ranges.iter().map(|range| range.end - range.start).sum();
    let mut loaded = (size <= IN_MEMORY || bytes.is_literal()).then(Vec::new);
    if loaded.is_some() || must_check {
        let mut contents = Contents::new(storage, bytes);
        for range in ranges {
            contents.stream(range.clone(), |offset, data| {
                loaded
                    .iter_mut()
                    .for_each(|loaded| loaded.push((offset, data.to_vec())));
                Ok(())
            })?;
        }
    }
    Ok(loaded)
}
