//! Operations on one name in an open directory.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use rustix::fs::{self, AtFlags, CWD, FileType, Mode, OFlags, RawDir, RenameFlags, SeekFrom};

use super::fd_path;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    /// Needs no permission on the inode, and opens devices and FIFOs without effect.
    Path,
    Read,
    ReadWrite,
}

impl Access {
    /// What `file` was opened for.
    pub fn of(file: impl AsFd) -> io::Result<Self> {
        let flags = fs::fcntl_getfl(file)?;
        Ok(match () {
            () if flags.contains(OFlags::PATH) => Self::Path,
            () if flags.contains(OFlags::RDWR) => Self::ReadWrite,
            () => Self::Read,
        })
    }

    fn flags(self) -> OFlags {
        // Non-blocking, in case a FIFO has taken the place of the file.
        OFlags::CLOEXEC
            | match self {
                Self::Path => OFlags::PATH,
                Self::Read => OFlags::RDONLY | OFlags::NONBLOCK,
                Self::ReadWrite => OFlags::RDWR | OFlags::NONBLOCK,
            }
    }
}

/// Opens the inode behind `fd` again, whether or not it still has a name.
pub fn reopen(fd: impl AsFd, access: Access) -> io::Result<File> {
    Ok(fs::open(fd_path(fd.as_fd()), access.flags(), Mode::empty())?.into())
}

#[derive(Debug, Clone, Copy)]
pub enum NewNode<'a> {
    File { perm: u32 },
    Dir { perm: u32 },
    Symlink { target: &'a OsStr },
    Special { mode: u32, rdev: u64 },
}

#[derive(Debug, Clone, Copy)]
pub struct DirEntry<'a> {
    pub name: &'a OsStr,
    /// The disk's own number, and the type as the `S_IFMT` bits of a mode.
    pub inode: u64,
    pub format: u32,
    /// Where a listing resumes after this entry.
    pub next: u64,
}

/// A borrowed directory descriptor. `O_PATH` is enough for everything but `read`.
#[derive(Debug, Clone, Copy)]
pub struct Dir<'a>(pub BorrowedFd<'a>);

impl<'a> Dir<'a> {
    pub fn of(fd: &'a impl AsFd) -> Self {
        Self(fd.as_fd())
    }

    pub fn open_path(path: &Path) -> io::Result<OwnedFd> {
        Ok(fs::open(
            path,
            OFlags::DIRECTORY | OFlags::RDONLY | OFlags::CLOEXEC,
            Mode::empty(),
        )?)
    }

    pub fn open(self, name: impl AsRef<OsStr>, access: Access) -> io::Result<File> {
        self.open_with(name.as_ref(), access.flags(), 0)
    }

    pub fn subdir(self, name: impl AsRef<OsStr>) -> io::Result<File> {
        self.open_with(name.as_ref(), Access::Path.flags() | OFlags::DIRECTORY, 0)
    }

    pub fn create(self, name: impl AsRef<OsStr>, perm: u32) -> io::Result<File> {
        self.open_with(
            name.as_ref(),
            OFlags::RDWR | OFlags::CREATE | OFlags::EXCL,
            perm,
        )
    }

    pub fn tmpfile(self, perm: u32) -> io::Result<File> {
        self.open_with(".".as_ref(), OFlags::RDWR | OFlags::TMPFILE, perm)
    }

    fn open_with(self, name: &OsStr, flags: OFlags, perm: u32) -> io::Result<File> {
        let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        Ok(fs::openat(self.0, name, flags, Mode::from_bits_truncate(perm))?.into())
    }

    /// Creates a node. A regular file comes back open.
    pub fn make(self, name: &OsStr, node: NewNode<'_>) -> io::Result<Option<File>> {
        match node {
            NewNode::File { perm } => return self.create(name, perm).map(Some),
            NewNode::Dir { perm } => fs::mkdirat(self.0, name, Mode::from_bits_truncate(perm))?,
            NewNode::Symlink { target } => fs::symlinkat(target, self.0, name)?,
            NewNode::Special { mode, rdev } => {
                fs::mknodat(
                    self.0,
                    name,
                    FileType::from_raw_mode(mode),
                    Mode::from_raw_mode(mode),
                    rdev,
                )?;
            }
        }
        Ok(None)
    }

    pub fn remove(self, name: impl AsRef<OsStr>, is_dir: bool) -> io::Result<()> {
        let flag = if is_dir {
            AtFlags::REMOVEDIR
        } else {
            AtFlags::empty()
        };
        Ok(fs::unlinkat(self.0, name.as_ref(), flag)?)
    }

    pub fn rename(
        self,
        name: impl AsRef<OsStr>,
        to: Dir<'_>,
        new_name: impl AsRef<OsStr>,
        flags: u32,
    ) -> io::Result<()> {
        Ok(fs::renameat_with(
            self.0,
            name.as_ref(),
            to.0,
            new_name.as_ref(),
            RenameFlags::from_bits_retain(flags),
        )?)
    }

    /// Gives the inode behind `source` another name here.
    pub fn link(self, name: impl AsRef<OsStr>, source: impl AsFd) -> io::Result<()> {
        Ok(fs::linkat(
            CWD,
            fd_path(source.as_fd()),
            self.0,
            name.as_ref(),
            AtFlags::SYMLINK_FOLLOW,
        )?)
    }

    /// With an empty name, reads the link that the descriptor itself is open on.
    pub fn read_link(self, name: impl AsRef<OsStr>) -> io::Result<OsString> {
        Ok(OsString::from_vec(
            fs::readlinkat(self.0, name.as_ref(), Vec::new())?.into_bytes(),
        ))
    }

    /// Feeds entries from `offset` on to `each` until it returns false. This moves the
    /// descriptor's position. `batch` is how many bytes to ask the kernel for at a time.
    pub fn read(
        self,
        offset: u64,
        batch: usize,
        mut each: impl FnMut(DirEntry<'_>) -> io::Result<bool>,
    ) -> io::Result<()> {
        fs::seek(self.0, SeekFrom::Start(offset))?;
        let mut buffer = Vec::with_capacity(batch.max(1024));
        let mut entries = RawDir::new(self.0, buffer.spare_capacity_mut());
        while let Some(entry) = entries.next().transpose()? {
            let (name, kind) = (
                OsStr::from_bytes(entry.file_name().to_bytes()),
                entry.file_type(),
            );
            let format = if kind == FileType::Unknown {
                0
            } else {
                kind.as_raw_mode()
            };
            if !each(DirEntry {
                name,
                inode: entry.ino(),
                format,
                next: entry.next_entry_cookie(),
            })? {
                break;
            }
        }
        Ok(())
    }

    /// Every name but `.` and `..`, sorted.
    pub fn list(self) -> io::Result<Vec<OsString>> {
        let mut names = Vec::new();
        Dir::of(&reopen(self.0, Access::Read)?).read(0, 32 << 10, |entry| {
            if entry.name != "." && entry.name != ".." {
                names.push(entry.name.to_owned());
            }
            Ok(true)
        })?;
        names.sort_unstable();
        Ok(names)
    }
}
