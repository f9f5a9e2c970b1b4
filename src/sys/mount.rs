//! Mounting, unmounting and finding RewindFS mounts.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

use nix::errno::Errno;
use nix::mount::{MntFlags, MsFlags};
use nix::unistd::{getegid, geteuid};

use super::socket::receive_fds;

pub const FS_TYPE: &str = "fuse.rewindfs";
pub const HELPER: &str = "fusermount3";

/// A line of `/proc/self/mountinfo`. The source of a RewindFS mount is the path of its store.
#[derive(Debug, Clone)]
pub struct Mount {
    pub point: PathBuf,
    pub store: PathBuf,
    pub device: u64,
}

impl Mount {
    /// Whether the daemon is gone. This waits if it is only busy.
    pub fn is_dead(&self) -> bool {
        matches!(nix::sys::statfs::statfs(&self.point), Err(Errno::ENOTCONN | Errno::ECONNABORTED))
    }
}

/// The RewindFS mounts in sight, in the order they were made, without bind mounts of their parts.
pub fn mounts() -> io::Result<Vec<Mount>> {
    let table = std::fs::read("/proc/thread-self/mountinfo")?;
    Ok(table.split(|&byte| byte == b'\n').filter_map(parse_mount).collect())
}

fn parse_mount(line: &[u8]) -> Option<Mount> {
    let fields: Vec<&[u8]> = line.split(|&byte| byte == b' ').collect();
    let dash = fields.iter().position(|field| *field == b"-")?;
    if *fields.get(dash + 1)? != FS_TYPE.as_bytes() || *fields.get(3)? != b"/" {
        return None;
    }
    let (major, minor) = std::str::from_utf8(fields[2]).ok()?.split_once(':')?;
    let device = libc::makedev(major.parse().ok()?, minor.parse().ok()?);
    Some(Mount { point: unescape(fields.get(4)?), store: unescape(fields.get(dash + 2)?), device })
}

/// Undoes the `\ooo` escapes of the kernel's tables.
pub(super) fn unescape(mut field: &[u8]) -> PathBuf {
    let mut bytes = Vec::new();
    while let Some((&byte, rest)) = field.split_first() {
        let octal = rest.get(..3).and_then(|digits| u8::from_str_radix(std::str::from_utf8(digits).ok()?, 8).ok());
        match octal {
            Some(value) if byte == b'\\' => (bytes.push(value), field = &rest[3..]),
            _ => (bytes.push(byte), field = rest),
        };
    }
    OsString::from_vec(bytes).into()
}

/// Mounts at `point` and returns the connection, on which the kernel's `INIT` is waiting.
pub fn mount(point: &Path, store: &Path, allow_other: bool) -> io::Result<OwnedFd> {
    let options = if allow_other { "default_permissions,allow_other" } else { "default_permissions" };
    let inherited = nix::sys::statvfs::statvfs(point)?.flags();
    if geteuid().is_root() {
        let device = File::options().read(true).write(true).open("/dev/fuse")?;
        let data = format!("{options},fd={},rootmode=40000,user_id=0,group_id={}", device.as_raw_fd(), getegid());
        // Whatever the disk beneath forbids, the mount must forbid too.
        let flags = MsFlags::from_bits_truncate(inherited.bits())
            & (MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC);
        nix::mount::mount(Some(store), point, Some(FS_TYPE), flags, Some(data.as_str()))?;
        return Ok(device.into());
    }
    let noexec = if inherited.contains(nix::sys::statvfs::FsFlags::ST_NOEXEC) { ",noexec" } else { "" };
    let mut options = format!("{options}{noexec},subtype=rewindfs,fsname=").into_bytes();
    for &byte in store.as_os_str().as_bytes() {
        options.extend(matches!(byte, b',' | b'\\').then_some(b'\\'));
        options.push(byte);
    }
    let (ours, theirs) = UnixStream::pair()?;
    let mut helper = Command::new(HELPER);
    helper.arg("-o").arg(OsString::from_vec(options)).arg("--").arg(point);
    succeeded(helper.env("_FUSE_COMMFD", "0").stdin(OwnedFd::from(theirs)).output())?;
    drop(helper);
    receive_fds(&ours)?.pop().ok_or_else(|| io::Error::other("fusermount3 returned no connection"))
}

/// Uncovers `point` at once. Processes that are inside keep the old mount until they leave.
pub fn detach(point: &Path) -> io::Result<()> {
    if geteuid().is_root() {
        return Ok(nix::mount::umount2(point, MntFlags::MNT_DETACH | MntFlags::UMOUNT_NOFOLLOW)?);
    }
    succeeded(Command::new(HELPER).args(["-u", "-z", "--"]).arg(point).stdin(Stdio::null()).output())
}

fn succeeded(output: io::Result<Output>) -> io::Result<()> {
    let output = output
        .map_err(|err| io::Error::new(err.kind(), format!("cannot run {HELPER}: {}", crate::error::describe(&err))))?;
    if output.status.success() {
        Ok(())
    } else {
        Err(io::Error::other(String::from_utf8_lossy(&output.stderr).trim().to_owned()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escaped_paths_are_read_back() {
        let line = br"40 22 0:51 / /home/a/my\040project rw shared:7 - fuse.rewindfs /s/a\134b rw,user_id=0";
        let mount = parse_mount(line).unwrap();
        assert_eq!(mount.point, Path::new("/home/a/my project"));
        assert_eq!(mount.store, Path::new("/s/a\\b"));
        assert!(parse_mount(b"40 22 0:51 / /x rw - ext4 /dev/sda rw").is_none());
    }
}
