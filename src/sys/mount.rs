//! Mounting, unmounting and finding RewindFS mounts.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use nix::fcntl::{AT_FDCWD, OFlag, OpenHow, ResolveFlag, openat2};
use nix::libc;
use nix::mount::{MntFlags, MsFlags};

use super::meta::{USUAL_FIELDS, device, statx_with};
use super::path::unescape;
use super::socket::receive_fds;
use super::{check, user};

pub const FS_TYPE: &str = "fuse.rewindfs";
pub const HELPER: &str = "fusermount3";

/// A RewindFS mount. Its source is the path of its store.
#[derive(Debug, Clone)]
pub struct Mount {
    pub point: PathBuf,
    pub store: PathBuf,
    pub device: u64,
}

impl Mount {
    /// Whether the daemon is gone. This waits if it is only busy.
    pub fn is_dead(&self) -> bool {
        crate::wait::during("the mount to answer", || ask(&self.point)).is_err_and(|err| {
            matches!(
                err.raw_os_error(),
                Some(libc::ENOTCONN | libc::ECONNABORTED)
            )
        })
    }

    /// Has the kernel write back the pages of shared mappings, which no other call waits for.
    pub fn flush_mappings(&self) {
        // This starts the writeback of all files, also those of processes that are out of sight.
        _ = File::open(&self.point).map(nix::unistd::syncfs);
        for path in super::holders::shared_mappings(self.device).into_values() {
            _ = File::open(path).and_then(|file| file.sync_data());
        }
    }
}

/// Makes a request of the file system at `point` that the kernel never answers from its cache.
pub fn ask(point: &Path) -> io::Result<()> {
    Ok(nix::sys::statfs::statfs(point).map(drop)?)
}

/// The RewindFS mounts in sight, in the order they were made, without bind mounts of their parts.
pub fn mounts() -> io::Result<Vec<Mount>> {
    let mut table = table("thread-self")?;
    table.retain(|entry| entry.is_rewindfs && entry.root == Path::new("/"));
    let mount = |entry: TableEntry| Mount {
        point: entry.point,
        store: entry.source,
        device: entry.device,
    };
    Ok(table.into_iter().map(mount).collect())
}

/// A line of `/proc/PID/mountinfo`.
#[derive(Debug, Clone)]
pub struct TableEntry {
    pub id: u64,
    /// The id of the mount that it is attached to.
    pub parent: u64,
    pub device: u64,
    /// The directory of its file system that it shows.
    pub root: PathBuf,
    pub point: PathBuf,
    pub source: PathBuf,
    pub fs_type: String,
    pub is_read_only: bool,
    pub is_rewindfs: bool,
    pub allows_other: bool,
}

impl TableEntry {
    pub fn lies_below(&self, dir: &Path) -> bool {
        self.point.starts_with(dir) && self.point != dir
    }

    pub fn is_fuse(&self) -> bool {
        self.fs_type == "fuse" || self.fs_type.starts_with("fuse.")
    }
}

/// The mounts that a process sees, in the order they were made.
pub fn table(process: impl std::fmt::Display) -> io::Result<Vec<TableEntry>> {
    let table = std::fs::read(format!("/proc/{process}/mountinfo"))?;
    let lines = table.split(|&byte| byte == b'\n');
    Ok(lines.filter_map(parse_entry).collect())
}

fn parse_entry(line: &[u8]) -> Option<TableEntry> {
    let fields: Vec<&[u8]> = line.split(|&byte| byte == b' ').collect();
    let dash = fields
        .iter()
        .position(|field| *field == b"-")
        .filter(|&dash| dash >= 6)?;
    let has = |field: usize, option: &[u8]| {
        fields
            .get(field)
            .is_some_and(|list| list.split(|&byte| byte == b',').any(|it| it == option))
    };
    let (major, minor) = std::str::from_utf8(fields[2]).ok()?.split_once(':')?;
    Some(TableEntry {
        id: std::str::from_utf8(fields[0]).ok()?.parse().ok()?,
        parent: std::str::from_utf8(fields[1]).ok()?.parse().ok()?,
        device: libc::makedev(major.parse().ok()?, minor.parse().ok()?),
        root: unescape(fields[3]),
        point: unescape(fields[4]),
        source: unescape(fields.get(dash + 2)?),
        fs_type: String::from_utf8_lossy(fields.get(dash + 1)?).into_owned(),
        is_read_only: has(5, b"ro"),
        is_rewindfs: has(dash + 1, FS_TYPE.as_bytes()),
        allows_other: has(dash + 3, b"allow_other"),
    })
}

/// What `/proc/self/mounts` has for a RewindFS mount at `point`, between its source and its options.
pub fn listed(point: &Path) -> OsString {
    let escaped = |&byte: &u8| match byte {
        b' ' | b'\t' | b'\n' | b'\\' => format!("\\{byte:03o}").into_bytes(),
        _ => vec![byte],
    };
    let point = Vec::from_iter(point.as_os_str().as_bytes().iter().flat_map(escaped));
    OsString::from_vec([b" ", &point[..], b" ", FS_TYPE.as_bytes(), b" "].concat())
}

/// Opens a mount point, or the topmost mount on it, without asking its file system anything.
pub fn open_place(path: &Path) -> io::Result<OwnedFd> {
    let how = OpenHow::new()
        .flags(OFlag::O_PATH | OFlag::O_CLOEXEC)
        .resolve(ResolveFlag::RESOLVE_NO_SYMLINKS);
    Ok(openat2(AT_FDCWD, path, how)?)
}

/// What is at a mount point.
pub struct PlaceId {
    /// As in the table of mounts.
    pub mount: u64,
    /// The device and the number.
    pub inode: (u64, u64),
    /// The user and the group.
    pub owner: (u32, u32),
}

/// It waits for no server, so it works on a dead mount too.
pub fn identify(place: impl AsFd) -> io::Result<PlaceId> {
    let raw = statx_with(place.as_fd(), c"", libc::AT_STATX_DONT_SYNC, USUAL_FIELDS)?;
    Ok(PlaceId {
        mount: raw.stx_mnt_id,
        inode: (device(&raw), raw.stx_ino),
        owner: (raw.stx_uid, raw.stx_gid),
    })
}

/// A bind mount of `place` and all that is mounted in it, which is not attached anywhere yet.
pub fn copy(place: impl AsFd) -> io::Result<OwnedFd> {
    let flags = libc::OPEN_TREE_CLONE
        | libc::OPEN_TREE_CLOEXEC
        | (libc::AT_EMPTY_PATH | libc::AT_RECURSIVE) as u32;
    let place = place.as_fd().as_raw_fd();
    // SAFETY: the path is NUL-terminated, and the call returns a descriptor that nothing else owns.
    unsafe {
        let copy = check(libc::syscall(
            libc::SYS_open_tree,
            place,
            c"".as_ptr(),
            flags,
        ))?;
        Ok(OwnedFd::from_raw_fd(copy as i32))
    }
}

/// Takes a mount off with all that is mounted in it, and returns a copy.
pub fn take_off(mount: impl AsFd) -> io::Result<OwnedFd> {
    let (copy, path) = (copy(&mount)?, super::fd_path(mount.as_fd()));
    // Or what is mounted in it would be unmounted from its peers too, of which the copy is one.
    set_propagation(&path, MsFlags::MS_PRIVATE)?;
    nix::mount::umount2(&path, MntFlags::MNT_DETACH)?;
    Ok(copy)
}

/// For the mount at `path`, and all that is mounted in it.
pub(super) fn set_propagation(path: &Path, kind: MsFlags) -> io::Result<()> {
    let none = None::<&str>;
    Ok(nix::mount::mount(
        none,
        path,
        none,
        kind | MsFlags::MS_REC,
        none,
    )?)
}

pub fn attach(copy: impl AsFd, place: impl AsFd) -> io::Result<()> {
    let flags = libc::MOVE_MOUNT_F_EMPTY_PATH | libc::MOVE_MOUNT_T_EMPTY_PATH;
    let copy = copy.as_fd().as_raw_fd();
    let place = place.as_fd().as_raw_fd();
    let itself = c"".as_ptr();
    // SAFETY: the paths are NUL-terminated.
    check(unsafe { libc::syscall(libc::SYS_move_mount, copy, itself, place, itself, flags) })
        .map(drop)
}

/// Makes a mount read-only, with all that is mounted in it.
pub fn set_read_only(mount: impl AsFd) -> io::Result<()> {
    let read_only = libc::mount_attr {
        attr_set: libc::MOUNT_ATTR_RDONLY,
        attr_clr: 0,
        propagation: 0,
        userns_fd: 0,
    };
    // SAFETY: the path is NUL-terminated, and the struct outlives the call, which is told its size.
    check(unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            mount.as_fd().as_raw_fd(),
            c"".as_ptr(),
            libc::AT_RECURSIVE | libc::AT_EMPTY_PATH,
            &read_only,
            size_of_val(&read_only),
        )
    })
    .map(drop)
}

/// Mounts at `point` and returns the connection, on which the kernel's `INIT` is waiting.
pub fn mount(point: &Path, store: &Path, allow_other: bool) -> io::Result<OwnedFd> {
    let options = if allow_other {
        "default_permissions,allow_other"
    } else {
        "default_permissions"
    };
    mount_with(point, store, "rewindfs", options)
}

/// Mounts a file system that only this user can enter, and in which modes keep nobody out.
pub fn mount_view(point: &Path) -> io::Result<OwnedFd> {
    mount_with(point, "backup".as_ref(), "rewindfs-backup", "ro")
}

fn mount_with(point: &Path, store: &Path, subtype: &str, options: &str) -> io::Result<OwnedFd> {
    let inherited = nix::sys::statvfs::statvfs(point)?.flags();
    if user::is_root() {
        let device = File::options().read(true).write(true).open("/dev/fuse")?;
        let data = format!(
            "{options},fd={},rootmode=40000,user_id=0,group_id={}",
            device.as_raw_fd(),
            user::gid()
        );
        // Whatever the disk beneath forbids, the mount must forbid too.
        let flags = MsFlags::from_bits_truncate(inherited.bits())
            & (MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC);
        let kind = format!("fuse.{subtype}");
        nix::mount::mount(Some(store), point, Some(&*kind), flags, Some(&*data))?;
        return Ok(device.into());
    }
    let noexec = if inherited.contains(nix::sys::statvfs::FsFlags::ST_NOEXEC) {
        ",noexec"
    } else {
        ""
    };
    let mut options = format!("{options}{noexec},subtype={subtype},fsname=").into_bytes();
    for &byte in store.as_os_str().as_bytes() {
        options.extend(matches!(byte, b',' | b'\\').then_some(b'\\'));
        options.push(byte);
    }
    let (ours, theirs) = UnixStream::pair()?;
    let mut helper = Command::new(HELPER);
    helper.arg("-o").arg(OsString::from_vec(options));
    helper.env("_FUSE_COMMFD", "0").stdin(OwnedFd::from(theirs));
    run_helper(helper, point)?;
    receive_fds(&ours)?
        .pop()
        .ok_or_else(|| io::Error::other("fusermount3 returned no connection"))
}

/// Uncovers `point` at once. Processes that are inside keep the old mount until they leave.
pub fn detach(point: &Path) -> io::Result<()> {
    if user::is_root() {
        let flags = MntFlags::MNT_DETACH | MntFlags::UMOUNT_NOFOLLOW;
        return Ok(nix::mount::umount2(point, flags)?);
    }
    let mut helper = Command::new(HELPER);
    helper.args(["-u", "-z"]).stdin(Stdio::null());
    run_helper(helper, point)
}

fn run_helper(mut helper: Command, point: &Path) -> io::Result<()> {
    let output = helper.arg("--").arg(point).output().map_err(|err| {
        let cause = format!("cannot run {HELPER}: {}", super::describe(&err));
        io::Error::new(err.kind(), cause)
    })?;
    if output.status.success() {
        return Ok(());
    }
    let cause = String::from_utf8_lossy(&output.stderr);
    Err(io::Error::other(cause.trim()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escaped_paths_are_read_back() {
        let line = br"40 22 0:51 / /home/a/my\040project rw shared:7 - fuse.rewindfs /s/a\134b rw,user_id=0";
        let mount = parse_entry(line).unwrap();
        assert_eq!(mount.point, Path::new("/home/a/my project"));
        assert_eq!(mount.source, Path::new("/s/a\\b"));
        assert!(mount.is_rewindfs && !mount.is_read_only);
        assert!(
            !parse_entry(b"40 22 0:51 / /x rw - ext4 /dev/sda rw")
                .unwrap()
                .is_rewindfs
        );
    }
}
