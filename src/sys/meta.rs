//! What `statx` says about an inode, under inode numbers that are unique in one tree.

use std::ffi::OsStr;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;

use minicbor::{Decode, Encode};
use nix::NixPath;
use nix::libc::{self, makedev, statx as Statx};
use nix::sys::statfs::{BTRFS_SUPER_MAGIC, FsType, OVERLAYFS_SUPER_MAGIC, fstatfs};
pub use nix::sys::statvfs::{Statvfs, fstatvfs};
use serde::{Deserialize, Serialize};

use super::clock::SECOND;
use super::subvolumes::{MOST_TAG, Subvolumes};
use super::{Access, Dir, Timestamp};

/// An inode number as the mount shows it. It is also the FUSE node id.
#[derive(
    Debug,
    Default,
    Clone,
    Copy,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    Encode,
    Decode,
)]
#[cbor(transparent)]
pub struct Ino(pub u64);

impl Ino {
    pub const ROOT: Self = Self(1);
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    File,
    Dir,
    Symlink,
    Fifo,
    Socket,
    Char,
    Block,
}

impl Kind {
    pub fn of(mode: u32) -> Self {
        match mode & libc::S_IFMT {
            libc::S_IFDIR => Self::Dir,
            libc::S_IFLNK => Self::Symlink,
            libc::S_IFIFO => Self::Fifo,
            libc::S_IFSOCK => Self::Socket,
            libc::S_IFCHR => Self::Char,
            libc::S_IFBLK => Self::Block,
            _ => Self::File,
        }
    }
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, Encode, Decode)]
pub struct Meta {
    #[n(0)]
    pub ino: Ino,
    #[n(1)]
    pub mode: u32,
    #[n(2)]
    pub uid: u32,
    #[n(3)]
    pub gid: u32,
    #[n(4)]
    pub nlink: u32,
    #[n(5)]
    pub rdev: u64,
    #[n(6)]
    pub size: u64,
    #[n(7)]
    pub blocks: u64,
    /// Programs can set atime and mtime to any year, so these two are wider than a `Timestamp`.
    #[n(8)]
    pub atime: i128,
    #[n(9)]
    pub mtime: i128,
    #[n(10)]
    pub ctime: Timestamp,
    /// Zero where the disk keeps no birth time, or as overlayfs does, changes it.
    #[n(11)]
    pub btime: Timestamp,
}

impl Meta {
    pub fn kind(&self) -> Kind {
        Kind::of(self.mode)
    }

    pub fn is_dir(&self) -> bool {
        self.kind() == Kind::Dir
    }

    pub fn is_file(&self) -> bool {
        self.kind() == Kind::File
    }

    pub fn perm(&self) -> u32 {
        self.mode & 0o7777
    }

    pub fn has_other_names(&self) -> bool {
        !self.is_dir() && self.nlink > 1
    }

    /// Inode numbers are reused, so the type must agree too, and the birth time where both have one.
    pub fn same_inode(&self, other: &Self) -> bool {
        (self.ino, self.kind()) == (other.ino, other.kind())
            && (self.btime == other.btime || self.btime.0 == 0 || other.btime.0 == 0)
    }
}

/// Maps device and inode to an `Ino`, the same way at every mount.
///
/// FUSE wants the root to be 1, so it swaps numbers with inode 1. A file system
/// mounted inside the tree gets a tag made from its device in the top 16 bits.
#[derive(Debug, Clone)]
pub struct Numbering {
    dev: u64,
    root: u64,
    kind: FsType,
    subvolumes: Option<Arc<Subvolumes>>,
}

impl Numbering {
    pub fn rooted_at(root: BorrowedFd<'_>) -> io::Result<Self> {
        let raw = statx(root, c"")?;
        Ok(Self {
            dev: device(&raw),
            root: raw.stx_ino,
            kind: fstatfs(root)?.filesystem_type(),
            subvolumes: None,
        })
    }

    /// Keeps the tags of btrfs subvolumes in `file`.
    pub fn remember_subvolumes(&mut self, file: std::path::PathBuf, may_write: bool) {
        self.subvolumes = Some(Arc::new(Subvolumes::new(file, may_write)));
    }

    pub fn root_inode(&self) -> u64 {
        self.root
    }

    pub fn is_on_btrfs(&self, ino: Ino, file: impl AsFd) -> bool {
        let kind = if ino.0 >> 48 == 0 {
            Ok(self.kind)
        } else {
            fstatfs(file).map(|disk| disk.filesystem_type())
        };
        kind == Ok(BTRFS_SUPER_MAGIC)
    }

    /// The inode is `name` in `dir`, or with an empty name, on the same device as `dir`.
    fn number(&self, dev: u64, ino: u64, dir: BorrowedFd<'_>, name: &OsStr) -> Ino {
        if dev == self.dev {
            return Ino(match ino {
                _ if ino == self.root => 1,
                1 => self.root,
                _ => ino,
            });
        }
        let id = || {
            let opened = (!name.is_empty())
                .then(|| Dir(dir).open(name, Access::Path))
                .transpose()
                .ok()?;
            let file = opened.as_ref().map_or(dir, AsFd::as_fd);
            fstatfs(file)
                .ok()
                .filter(|disk| disk.filesystem_type() == BTRFS_SUPER_MAGIC)?;
            Some(fstatvfs(file).ok()?.filesystem_id())
        };
        let usual = dev % MOST_TAG + 1;
        let tag = self.subvolumes.as_ref().map(|it| it.tag(dev, usual, id));
        Ino(ino ^ (tag.unwrap_or(usual) << 48))
    }

    pub fn of(&self, fd: impl AsFd) -> io::Result<Meta> {
        self.at(fd, "".as_ref())
    }

    pub fn at(&self, dir: impl AsFd, name: &OsStr) -> io::Result<Meta> {
        let raw = statx(dir.as_fd(), name)?;
        let ino = self.number(device(&raw), raw.stx_ino, dir.as_fd(), name);
        Ok(self.convert(&raw, ino))
    }

    /// The number for an inode that a listing of `dir` names.
    pub fn listed(&self, dir: impl AsFd, inode: u64) -> io::Result<Ino> {
        statx(dir.as_fd(), c"")
            .map(|raw| self.number(device(&raw), inode, dir.as_fd(), "".as_ref()))
    }

    fn convert(&self, raw: &Statx, ino: Ino) -> Meta {
        let born = raw.stx_mask & libc::STATX_BTIME != 0 && self.kind != OVERLAYFS_SUPER_MAGIC;
        Meta {
            ino,
            mode: raw.stx_mode.into(),
            uid: raw.stx_uid,
            gid: raw.stx_gid,
            nlink: raw.stx_nlink,
            rdev: makedev(raw.stx_rdev_major, raw.stx_rdev_minor),
            size: raw.stx_size,
            blocks: raw.stx_blocks,
            atime: nanos(raw.stx_atime),
            mtime: nanos(raw.stx_mtime),
            ctime: Timestamp::saturating(nanos(raw.stx_ctime)),
            btime: Timestamp::saturating(if born { nanos(raw.stx_btime) } else { 0 }),
        }
    }
}

fn nanos(time: libc::statx_timestamp) -> i128 {
    let stamp = i128::from(time.tv_sec) * i128::from(SECOND) + i128::from(time.tv_nsec);
    #[cfg(test)]
    let stamp = super::simulated::file_time(stamp);
    stamp
}

pub(super) fn device(raw: &Statx) -> u64 {
    makedev(raw.stx_dev_major, raw.stx_dev_minor)
}

pub(super) const USUAL_FIELDS: u32 =
    libc::STATX_BASIC_STATS | libc::STATX_BTIME | libc::STATX_MNT_ID;

fn statx(dir: BorrowedFd<'_>, name: &(impl NixPath + ?Sized)) -> io::Result<Statx> {
    statx_with(dir, name, libc::AT_SYMLINK_NOFOLLOW, USUAL_FIELDS)
}

/// An empty name stands for `dir` itself.
pub(super) fn statx_with(
    dir: BorrowedFd<'_>,
    name: &(impl NixPath + ?Sized),
    flags: i32,
    fields: u32,
) -> io::Result<Statx> {
    let flags = flags | libc::AT_EMPTY_PATH | libc::AT_NO_AUTOMOUNT;
    let mut raw = MaybeUninit::uninit();
    // SAFETY: the name is NUL-terminated, and a call that succeeds has written the whole struct.
    name.with_nix_path(|name| unsafe {
        let done = libc::statx(
            dir.as_raw_fd(),
            name.as_ptr(),
            flags,
            fields,
            raw.as_mut_ptr(),
        );
        super::check(done).map(|_| raw.assume_init())
    })?
}

/// Asks for nothing else. Once a file's times have been read, the kernel stamps its next write
/// precisely, which costs the disk a journal entry of its own.
pub fn link_count(file: impl AsFd) -> io::Result<u32> {
    Ok(statx_with(file.as_fd(), c"", 0, libc::STATX_NLINK)?.stx_nlink)
}

/// What tells that an open file has changed.
pub fn size_and_ctime(file: impl AsFd) -> io::Result<(u64, Timestamp)> {
    let raw = statx(file.as_fd(), c"")?;
    Ok((raw.stx_size, Timestamp::saturating(nanos(raw.stx_ctime))))
}

/// Whether two directories are on one mount, which `rename` and `link` require.
pub fn can_rename_between(one: impl AsFd, other: impl AsFd) -> bool {
    let mount = |dir: BorrowedFd<'_>| {
        statx(dir, c"")
            .map(|raw| (device(&raw), raw.stx_mnt_id))
            .ok()
    };
    mount(one.as_fd()).is_some_and(|one| Some(one) == mount(other.as_fd()))
}

/// The size of a disk and what an ordinary user may still write to it, in bytes.
#[derive(Debug, Clone, Copy)]
pub struct Space {
    pub total: u64,
    pub free: u64,
}

pub fn space(fd: impl AsFd) -> io::Result<Space> {
    #[cfg(test)]
    if let Some(free) = super::simulated::with(|it| it.free_bytes) {
        let total = super::simulated::Machine::DISK_BYTES;
        return Ok(Space { total, free });
    }
    let disk = fstatvfs(fd)?;
    Ok(Space {
        total: disk.blocks() * disk.fragment_size(),
        free: disk.blocks_available() * disk.fragment_size(),
    })
}
