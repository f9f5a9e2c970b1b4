//! Changes to one open inode, and copies that keep holes.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;

use nix::errno::Errno;
use nix::fcntl::{self, AT_FDCWD, AtFlags, FallocateFlags, FcntlArg, OFlag, PosixFadviseAdvice};
use nix::libc;
use nix::sys::stat::{self, FchmodatFlags, Mode, UtimensatFlags};
use nix::sys::time::TimeSpec;
use nix::unistd::{self, Whence};

use super::clock::SECOND;
use super::dir::Access;
use super::{check, errno, or_by_path, xattr};

/// The unit in which holes are tracked.
pub const BLOCK: u64 = 4096;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SetTime {
    Keep,
    Now,
    At(i128),
}

impl SetTime {
    fn spec(self) -> TimeSpec {
        match self {
            Self::Keep => TimeSpec::UTIME_OMIT,
            Self::Now => TimeSpec::UTIME_NOW,
            Self::At(nanos) => TimeSpec::new(
                nanos.div_euclid(SECOND.into()) as i64,
                nanos.rem_euclid(SECOND.into()) as i64,
            ),
        }
    }
}

/// Every way to change an inode without touching its names.
#[derive(Debug, Clone, Copy)]
pub enum Alter<'a> {
    Write {
        offset: u64,
        data: &'a [u8],
    },
    Truncate {
        size: u64,
    },
    Allocate {
        offset: u64,
        len: u64,
        mode: i32,
    },
    Copy {
        from: &'a File,
        from_offset: u64,
        offset: u64,
        len: u64,
    },
    Chmod {
        perm: u32,
    },
    Chown {
        uid: Option<u32>,
        gid: Option<u32>,
    },
    Times {
        atime: SetTime,
        mtime: SetTime,
    },
    SetXattr {
        name: &'a OsStr,
        value: &'a [u8],
        flags: i32,
    },
    RemoveXattr {
        name: &'a OsStr,
    },
}

impl<'a> Alter<'a> {
    /// Takes one entry of `Xattrs`.
    pub fn set_xattr((name, value): (&'a Vec<u8>, &'a Vec<u8>)) -> Self {
        let (name, flags) = (OsStr::from_bytes(name), 0);
        Self::SetXattr { name, value, flags }
    }

    pub fn remove_xattr(name: &'a [u8]) -> Self {
        let name = OsStr::from_bytes(name);
        Self::RemoveXattr { name }
    }

    pub fn punch(range: Range<u64>) -> Self {
        let mode = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
        Self::Allocate {
            offset: range.start,
            len: range.end - range.start,
            mode,
        }
    }

    /// The bytes that this replaces, were the file endless. `None` if it leaves contents alone.
    pub fn destroys(&self) -> Option<Range<u64>> {
        let erases = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_ZERO_RANGE;
        match *self {
            Self::Write { offset, data } => Some(offset..offset + data.len() as u64),
            Self::Truncate { size } => Some(size..u64::MAX),
            Self::Allocate { offset, mode, .. } if mode & erases == 0 => Some(offset..offset),
            Self::Allocate { offset, len, .. } | Self::Copy { offset, len, .. } => {
                Some(offset..offset.saturating_add(len))
            }
            _ => None,
        }
    }

    /// Changes to contents need a writable descriptor; for the others `O_PATH` will do.
    pub fn access(&self) -> Access {
        self.destroys().map_or(Access::Path, |_| Access::ReadWrite)
    }

    /// Makes the change and returns the bytes written, which may fall short as `write(2)` does.
    pub fn apply(&self, file: &File) -> io::Result<u64> {
        match *self {
            Self::Write { offset, data } => {
                return file.write_at(data, offset).map(|written| written as u64);
            }
            Self::Copy {
                from,
                from_offset,
                offset,
                len,
            } => {
                let copy = || copy_range(from, from_offset, file, offset, len);
                return if len > 1 << 20 {
                    super::cores::at_full_priority(copy)
                } else {
                    copy()
                };
            }
            Self::Truncate { size } => file.set_len(size)?,
            Self::Allocate { offset, len, mode } => {
                let mode = FallocateFlags::from_bits_retain(mode);
                fcntl::fallocate(file, mode, offset as i64, len as i64)?;
            }
            Self::Chmod { perm } => {
                let mode = Mode::from_bits_truncate(perm);
                or_by_path(file.as_fd(), stat::fchmod(file, mode), |path| {
                    stat::fchmodat(AT_FDCWD, path, mode, FchmodatFlags::FollowSymlink)
                })?;
            }
            Self::Chown { uid, gid } => {
                let (uid, gid) = (uid.map(Into::into), gid.map(Into::into));
                unistd::fchownat(file, "", uid, gid, AtFlags::AT_EMPTY_PATH)?;
            }
            Self::Times { atime, mtime } => {
                let (atime, mtime) = (&atime.spec(), &mtime.spec());
                or_by_path(file.as_fd(), stat::futimens(file, atime, mtime), |path| {
                    stat::utimensat(AT_FDCWD, path, atime, mtime, UtimensatFlags::FollowSymlink)
                })?;
            }
            Self::SetXattr { name, value, flags } => xattr::set(file.as_fd(), name, value, flags)?,
            Self::RemoveXattr { name } => xattr::remove(file.as_fd(), name)?,
        }
        Ok(0)
    }
}

/// Fills as much of `buffer` as the file has from `offset` on.
pub fn read_up_to(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
    let mut filled = 0;
    while filled < buffer.len() {
        match file.read_at(&mut buffer[filled..], offset + filled as u64) {
            Ok(0) => break,
            Ok(read) => filled += read,
            Err(err) if err.kind() == io::ErrorKind::Interrupted => {}
            Err(err) => return Err(err),
        }
    }
    Ok(filled)
}

/// Copies up to `len` bytes, by reflink where the disk can. Stops early only at the source's end.
pub fn copy_range(
    from: &File,
    from_offset: u64,
    to: &File,
    offset: u64,
    len: u64,
) -> io::Result<u64> {
    let mut done = 0;
    let mut buffer = Vec::new();
    while done < len {
        let (mut source, mut target) = ((from_offset + done) as i64, (offset + done) as i64);
        let want = (len - done).min(1 << 30) as usize;
        let copied =
            match fcntl::copy_file_range(from, Some(&mut source), to, Some(&mut target), want) {
                Err(Errno::EXDEV | Errno::EINVAL | Errno::EOPNOTSUPP | Errno::ENOSYS) => {
                    buffer.resize(want.min(1 << 20), 0);
                    let read = read_up_to(from, &mut buffer, from_offset + done)?;
                    to.write_all_at(&buffer[..read], offset + done)?;
                    read
                }
                copied => copied?,
            };
        if copied == 0 {
            break;
        }
        done += copied as u64;
    }
    Ok(done)
}

/// `whence` is `SEEK_DATA` or `SEEK_HOLE`. The kernel answers the others without asking the daemon.
pub fn seek(file: &File, offset: u64, whence: i32) -> io::Result<u64> {
    let whence = match whence {
        libc::SEEK_DATA => Whence::SeekData,
        libc::SEEK_HOLE => Whence::SeekHole,
        _ => return Err(errno(libc::EINVAL)),
    };
    Ok(unistd::lseek(file, offset as i64, whence)? as u64)
}

fn next_data(file: &File, offset: u64) -> io::Result<u64> {
    match seek(file, offset, libc::SEEK_DATA) {
        Err(err) if err.raw_os_error() == Some(libc::ENXIO) => Ok(u64::MAX),
        found => found,
    }
}

pub fn is_hole(file: &File, range: Range<u64>) -> io::Result<bool> {
    Ok(next_data(file, range.start)? >= range.end)
}

/// The parts of `range` that are not holes.
pub fn data_extents(file: &File, range: Range<u64>) -> io::Result<Vec<Range<u64>>> {
    let mut extents = Vec::new();
    let mut at = range.start;
    while at < range.end {
        let start = next_data(file, at)?;
        if start >= range.end {
            break;
        }
        at = seek(file, start, libc::SEEK_HOLE)?.clamp(start + 1, range.end);
        extents.push(start..at);
    }
    Ok(extents)
}

/// Makes `to` share the blocks that hold `range` of `from`, at the same offsets.
pub fn reflink(from: &File, to: &File, range: Range<u64>) -> io::Result<()> {
    let start = range.start / BLOCK * BLOCK;
    let end = range
        .end
        .next_multiple_of(BLOCK)
        .min(from.metadata()?.len());
    let request = libc::file_clone_range {
        src_fd: from.as_raw_fd().into(),
        src_offset: start,
        src_length: end.saturating_sub(start),
        dest_offset: start,
    };
    // SAFETY: `request` is the struct that this ioctl reads, and outlives the call.
    check(unsafe { libc::ioctl(to.as_raw_fd(), libc::FICLONERANGE, &request) }).map(drop)
}

/// Whether another open file has a lock on this one, of `fcntl` or of `flock`.
pub fn is_locked(file: &File) -> bool {
    let mut whole = libc::flock {
        l_type: libc::F_WRLCK as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: 0,
        l_len: 0,
        l_pid: 0,
    };
    if fcntl::fcntl(file, FcntlArg::F_OFD_GETLK(&mut whole)).is_ok()
        && whole.l_type != libc::F_UNLCK as i16
    {
        return true;
    }
    // `flock` has no way to ask but to try.
    matches!(
        file.try_lock().map(|()| file.unlock()),
        Err(std::fs::TryLockError::WouldBlock)
    )
}

/// Has reads through `file` leave its atime alone. Only its owner and root can.
pub fn keep_atime(file: &File) {
    _ = fcntl::fcntl(file, FcntlArg::F_SETFL(OFlag::O_NOATIME));
}

/// Starts to write `range` to the disk. The next sync waits for that, and reports its errors.
pub fn start_writeback(file: &File, range: Range<u64>) {
    let (offset, len) = (range.start as i64, (range.end - range.start) as i64);
    // SAFETY: the call takes no pointers.
    unsafe { libc::sync_file_range(file.as_raw_fd(), offset, len, libc::SYNC_FILE_RANGE_WRITE) };
}

/// Has the kernel forget the pages of `file` that it has cached.
pub fn drop_cache(file: &File) {
    _ = fcntl::posix_fadvise(file, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED);
}

/// Syncs the whole file system that `file` is on.
pub fn sync_file_system(file: impl AsFd) -> io::Result<()> {
    Ok(unistd::syncfs(file)?)
}
