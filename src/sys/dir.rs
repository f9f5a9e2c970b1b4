//! Operations on one name in an open directory.

use std::ffi::{CStr, OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use nix::fcntl::{self, AT_FDCWD, AtFlags, FcntlArg, OFlag, RenameFlags};
use nix::libc;
use nix::sys::stat::{self, Mode, SFlag};
use nix::unistd::{self, UnlinkatFlags, Whence};

use super::{check, fd_path};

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
        let flags = OFlag::from_bits_retain(fcntl::fcntl(file, FcntlArg::F_GETFL)?);
        Ok(match () {
            () if flags.contains(OFlag::O_PATH) => Self::Path,
            () if flags.contains(OFlag::O_RDWR) => Self::ReadWrite,
            () => Self::Read,
        })
    }

    /// `Read` if the bytes are wanted.
    pub fn for_bytes(are_wanted: bool) -> Self {
        if are_wanted { Self::Read } else { Self::Path }
    }

    fn flags(self) -> OFlag {
        // Non-blocking, in case a FIFO has taken the place of the file.
        OFlag::O_CLOEXEC
            | match self {
                Self::Path => OFlag::O_PATH,
                Self::Read => OFlag::O_RDONLY | OFlag::O_NONBLOCK,
                Self::ReadWrite => OFlag::O_RDWR | OFlag::O_NONBLOCK,
            }
    }
}

/// Opens the inode behind `fd` again, whether or not it still has a name.
pub fn reopen(fd: impl AsFd, access: Access) -> io::Result<File> {
    Ok(fcntl::open(&fd_path(fd.as_fd()), access.flags(), Mode::empty())?.into())
}

#[derive(Debug, Clone, Copy)]
pub enum NewNode<'a> {
    File { perm: u32 },
    Dir { perm: u32 },
    Symlink { target: &'a OsStr },
    Special { mode: u32, rdev: u64 },
}

impl NewNode<'_> {
    pub const PRIVATE_DIR: Self = Self::Dir { perm: 0o700 };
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

impl<'a> DirEntry<'a> {
    /// Takes one `struct linux_dirent64` off the front.
    fn take(records: &mut &'a [u8]) -> Option<Self> {
        let (inode, rest) = records.split_first_chunk()?;
        let (next, rest) = rest.split_first_chunk()?;
        let (len, rest) = rest.split_first_chunk()?;
        let (kind, name) = rest.split_first()?;
        *records = records.get(u16::from_ne_bytes(*len).into()..)?;
        Some(Self {
            name: OsStr::from_bytes(CStr::from_bytes_until_nul(name).ok()?.to_bytes()),
            inode: u64::from_ne_bytes(*inode),
            format: u32::from(*kind) << 12,
            next: u64::from_ne_bytes(*next),
        })
    }
}

/// A borrowed directory descriptor. `O_PATH` is enough for everything but `read`.
#[derive(Debug, Clone, Copy)]
pub struct Dir<'a>(pub BorrowedFd<'a>);

impl<'a> Dir<'a> {
    pub fn of(fd: &'a impl AsFd) -> Self {
        Self(fd.as_fd())
    }

    pub fn open_path(path: &Path) -> io::Result<OwnedFd> {
        let flags = OFlag::O_DIRECTORY | OFlag::O_RDONLY | OFlag::O_CLOEXEC;
        Ok(fcntl::open(path, flags, Mode::empty())?)
    }

    pub fn open(self, name: impl AsRef<OsStr>, access: Access) -> io::Result<File> {
        self.open_with(name.as_ref(), access.flags(), 0)
    }

    pub fn subdir(self, name: impl AsRef<OsStr>) -> io::Result<File> {
        self.open_with(name.as_ref(), Access::Path.flags() | OFlag::O_DIRECTORY, 0)
    }

    pub fn create(self, name: impl AsRef<OsStr>, perm: u32) -> io::Result<File> {
        let flags = OFlag::O_RDWR | OFlag::O_CREAT | OFlag::O_EXCL;
        self.open_with(name.as_ref(), flags, perm)
    }

    pub fn tmpfile(self, perm: u32) -> io::Result<File> {
        self.open_with(".".as_ref(), OFlag::O_RDWR | OFlag::O_TMPFILE, perm)
    }

    fn open_with(self, name: &OsStr, flags: OFlag, perm: u32) -> io::Result<File> {
        let flags = flags | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
        Ok(fcntl::openat(self.0, name, flags, Mode::from_bits_truncate(perm))?.into())
    }

    /// Creates a node. A regular file comes back open.
    pub fn make(self, name: &OsStr, node: NewNode<'_>) -> io::Result<Option<File>> {
        match node {
            NewNode::File { perm } => return self.create(name, perm).map(Some),
            NewNode::Dir { perm } => stat::mkdirat(self.0, name, Mode::from_bits_truncate(perm))?,
            NewNode::Symlink { target } => unistd::symlinkat(target, self.0, name)?,
            NewNode::Special { mode, rdev } => {
                let kind = SFlag::from_bits_truncate(mode & libc::S_IFMT);
                stat::mknodat(self.0, name, kind, Mode::from_bits_truncate(mode), rdev)?;
            }
        }
        Ok(None)
    }

    pub fn remove(self, name: impl AsRef<OsStr>, is_dir: bool) -> io::Result<()> {
        let flag = if is_dir {
            UnlinkatFlags::RemoveDir
        } else {
            UnlinkatFlags::NoRemoveDir
        };
        Ok(unistd::unlinkat(self.0, name.as_ref(), flag)?)
    }

    pub fn rename(
        self,
        name: impl AsRef<OsStr>,
        to: Dir<'_>,
        new_name: impl AsRef<OsStr>,
        flags: u32,
    ) -> io::Result<()> {
        let (name, new_name) = (name.as_ref(), new_name.as_ref());
        let flags = RenameFlags::from_bits_retain(flags);
        Ok(fcntl::renameat2(self.0, name, to.0, new_name, flags)?)
    }

    /// Gives the inode behind `source` another name here.
    pub fn link(self, name: impl AsRef<OsStr>, source: impl AsFd) -> io::Result<()> {
        let (source, flags) = (fd_path(source.as_fd()), AtFlags::AT_SYMLINK_FOLLOW);
        unistd::linkat(AT_FDCWD, &source, self.0, name.as_ref(), flags)?;
        Ok(())
    }

    /// With an empty name, reads the link that the descriptor itself is open on.
    pub fn read_link(self, name: impl AsRef<OsStr>) -> io::Result<OsString> {
        Ok(fcntl::readlinkat(self.0, name.as_ref())?)
    }

    /// Feeds entries from `offset` on to `each` until it returns false. This moves the
    /// descriptor's position. `batch` is how many bytes to ask the kernel for at a time.
    pub fn read(
        self,
        offset: u64,
        batch: usize,
        mut each: impl FnMut(DirEntry<'_>) -> io::Result<bool>,
    ) -> io::Result<()> {
        // Nothing follows this offset. If a descriptor's first read is there, ext4 gives nothing for the next from 0 either.
        if offset == i64::MAX as u64 {
            return Ok(());
        }
        unistd::lseek(self.0, offset as i64, Whence::SeekSet)?;
        let mut buffer = Vec::<u8>::with_capacity(batch.max(1024));
        loop {
            let (fd, room) = (self.0.as_raw_fd(), buffer.capacity());
            // SAFETY: the call is told the buffer's capacity, and returns how much of it it has filled.
            unsafe {
                let len = check(libc::syscall(
                    libc::SYS_getdents64,
                    fd,
                    buffer.as_mut_ptr(),
                    room,
                ))?;
                buffer.set_len(len as usize);
            }
            if buffer.is_empty() {
                return Ok(());
            }
            let mut records = &buffer[..];
            while let Some(entry) = DirEntry::take(&mut records) {
                if !each(entry)? {
                    return Ok(());
                }
            }
        }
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
