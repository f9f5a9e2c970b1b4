//! Hears of changes that other processes make in chosen directories.
//!
//! This is fanotify rather than inotify, because its events say whether this process caused
//! them, even without privileges (Linux 5.13).

use std::ffi::{CStr, OsStr, OsString};
use std::fs::File;
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd};
use std::os::unix::ffi::OsStrExt;

use nix::libc;
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};

use super::check;

/// Identifies a watched directory in events: a hash of its file handle.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct WatchId(u64);

#[derive(Debug, PartialEq, Eq, Hash)]
pub enum Notice {
    /// `name` is `.` when the directory's own attributes changed.
    Changed {
        dir: WatchId,
        name: OsString,
        only_attributes: bool,
    },
    /// Events came faster than they were read, and some were dropped.
    Overflow,
}

#[derive(Debug)]
pub struct Watcher(File);

const EVENTS: u64 = libc::FAN_CREATE
    | libc::FAN_DELETE
    | libc::FAN_MOVE
    | libc::FAN_MODIFY
    | libc::FAN_ATTRIB
    | libc::FAN_ONDIR
    | libc::FAN_EVENT_ON_CHILD;

impl Watcher {
    pub fn new() -> io::Result<Self> {
        let flags = libc::FAN_CLOEXEC | libc::FAN_NONBLOCK | libc::FAN_REPORT_DFID_NAME;
        // SAFETY: the call takes no pointers, and returns a descriptor that nothing else owns.
        unsafe {
            Ok(Self(File::from_raw_fd(check(libc::fanotify_init(
                flags, 0,
            ))?)))
        }
    }

    pub fn add(&self, dir: BorrowedFd<'_>) -> io::Result<WatchId> {
        // A `struct file_handle`: the length, the type, then up to 128 bytes.
        let mut handle = [0u32; 34];
        handle[0] = 128;
        let mut mount = 0;
        // SAFETY: the paths are NUL-terminated, and `handle` has the room that its first word says.
        unsafe {
            check(libc::name_to_handle_at(
                dir.as_raw_fd(),
                c"".as_ptr(),
                handle.as_mut_ptr().cast(),
                &mut mount,
                libc::AT_EMPTY_PATH,
            ))?;
            check(libc::fanotify_mark(
                self.0.as_raw_fd(),
                libc::FAN_MARK_ADD,
                EVENTS,
                dir.as_raw_fd(),
                c".".as_ptr(),
            ))?;
        }
        let bytes: Vec<u8> = handle.iter().flat_map(|word| word.to_ne_bytes()).collect();
        Ok(watch_id(&bytes[..8 + handle[0] as usize]))
    }

    /// Takes the events that are waiting, without those that this process caused.
    pub fn drain(&self) -> io::Result<Vec<Notice>> {
        let own = std::process::id();
        let mut notices = Vec::new();
        let mut buffer = [0; 8 << 10];
        loop {
            let len = match (&self.0).read(&mut buffer) {
                Err(err) if err.kind() == io::ErrorKind::WouldBlock => return Ok(notices),
                len => len?,
            };
            let mut events = &buffer[..len];
            while let Some(event) =
                word(events, 0).and_then(|len| events.get(..len.max(1) as usize))
            {
                if word(event, 8).is_some_and(|mask| u64::from(mask) & libc::FAN_Q_OVERFLOW != 0) {
                    notices.push(Notice::Overflow);
                } else if word(event, 20) != Some(own) {
                    notices.extend(parse(event));
                }
                events = &events[event.len()..];
            }
            if len < buffer.len() / 2 {
                return Ok(notices);
            }
        }
    }
}

impl AsFd for Watcher {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn word(bytes: &[u8], at: usize) -> Option<u32> {
    bytes
        .get(at..)?
        .first_chunk()
        .copied()
        .map(u32::from_ne_bytes)
}

/// After 24 bytes of metadata come 4 of record header, 8 of file system id, the handle and the name.
fn parse(event: &[u8]) -> Option<Notice> {
    let record = event.get(36..)?;
    let (handle, name) = record.split_at_checked(8 + word(record, 0)? as usize)?;
    let name = CStr::from_bytes_until_nul(name).map_or(&b"."[..], CStr::to_bytes);
    Some(Notice::Changed {
        dir: watch_id(handle),
        name: OsStr::from_bytes(name).to_owned(),
        only_attributes: u64::from(word(event, 8)?) == libc::FAN_ATTRIB,
    })
}

fn watch_id(handle: &[u8]) -> WatchId {
    let mut hasher = DefaultHasher::new();
    hasher.write(handle);
    WatchId(hasher.finish())
}

/// Hears of new directories, whoever makes them. This is inotify.
pub struct NewDirectories(Inotify);

impl NewDirectories {
    pub fn new() -> io::Result<Self> {
        Ok(Self(Inotify::init(InitFlags::IN_CLOEXEC)?))
    }

    pub fn watch(&self, dir: BorrowedFd<'_>) -> io::Result<()> {
        let kinds = AddWatchFlags::IN_CREATE | AddWatchFlags::IN_MOVED_TO;
        Ok(self.0.add_watch(&super::fd_path(dir), kinds).map(drop)?)
    }

    /// Returns once there may be one in a watched directory.
    pub fn wait(&self) -> io::Result<()> {
        let may_matter = AddWatchFlags::IN_ISDIR | AddWatchFlags::IN_Q_OVERFLOW;
        while !(self.0.read_events()?.iter()).any(|event| event.mask.intersects(may_matter)) {}
        Ok(())
    }
}
