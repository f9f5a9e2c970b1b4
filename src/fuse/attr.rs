//! Conversions between the overlay's types and fuser's, errors included.

use std::io;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use fuser::{Errno, FileAttr, FileType, INodeNo, TimeOrNow};

use crate::overlay::{Found, Overlay};
use crate::sys::{self, BLOCK, Kind, Meta, SetTime};

/// How long the kernel may cache. A change from beneath is either reported or takes a second to show.
pub fn ttl(watched: bool) -> &'static Duration {
    if watched {
        &const { Duration::from_secs(86_400) }
    } else {
        &const { Duration::from_secs(1) }
    }
}

/// How long the kernel may cache an inode's attributes. Not at all has it ask at each `open`.
pub fn attr_ttl(overlay: &Overlay, found: &Found) -> &'static Duration {
    if overlay.guard().must_see_open(&found.meta) {
        &Duration::ZERO
    } else {
        ttl(found.inode_watched())
    }
}

/// The disk's errno passes through unchanged. ENOSYS alone must not: the kernel would take it to
/// mean that the operation is never supported.
pub fn errno(err: &io::Error) -> Errno {
    tracing::debug!(%err, "request failed");
    match err.raw_os_error() {
        Some(sys::ENOSYS) => Errno::from_i32(sys::EOPNOTSUPP),
        Some(code) => Errno::from_i32(code),
        None => Errno::EIO,
    }
}

fn system_time(nanos: i128) -> SystemTime {
    let span = Duration::new(
        (nanos.unsigned_abs() / 1_000_000_000) as u64,
        (nanos.unsigned_abs() % 1_000_000_000) as u32,
    );
    if nanos < 0 {
        UNIX_EPOCH.checked_sub(span)
    } else {
        UNIX_EPOCH.checked_add(span)
    }
    .unwrap_or(UNIX_EPOCH)
}

pub fn set_time(time: Option<TimeOrNow>) -> SetTime {
    match time {
        None => SetTime::Keep,
        Some(TimeOrNow::Now) => SetTime::Now,
        Some(TimeOrNow::SpecificTime(time)) => SetTime::At(match time.duration_since(UNIX_EPOCH) {
            Ok(after) => after.as_nanos() as i128,
            Err(before) => -(before.duration().as_nanos() as i128),
        }),
    }
}

pub fn attr(meta: &Meta) -> FileAttr {
    let (major, minor) = (sys::major(meta.rdev), sys::minor(meta.rdev));
    FileAttr {
        ino: INodeNo(meta.ino.0),
        size: meta.size,
        blocks: meta.blocks,
        atime: system_time(meta.atime),
        mtime: system_time(meta.mtime),
        ctime: system_time(meta.ctime.0.into()),
        crtime: system_time(meta.btime.0.into()),
        kind: match meta.kind() {
            Kind::File => FileType::RegularFile,
            Kind::Dir => FileType::Directory,
            Kind::Symlink => FileType::Symlink,
            Kind::Fifo => FileType::NamedPipe,
            Kind::Socket => FileType::Socket,
            Kind::Char => FileType::CharDevice,
            Kind::Block => FileType::BlockDevice,
        },
        perm: meta.perm() as u16,
        nlink: meta.nlink,
        uid: meta.uid,
        gid: meta.gid,
        // The kernel's 32-bit encoding.
        rdev: (minor & 0xff) | (major << 8) | ((minor & !0xff) << 12),
        // C libraries size their buffers by this, and every write costs a round trip.
        blksize: if meta.is_file() { 8 * BLOCK } else { BLOCK } as u32,
        flags: 0,
    }
}
