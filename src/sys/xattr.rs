//! Extended attributes of an open inode. `O_PATH` descriptors work too, symlinks included.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;

use rustix::fs::{self, XattrFlags};

use super::or_by_path;

pub type Xattrs = BTreeMap<Vec<u8>, Vec<u8>>;

/// With an empty buffer, returns the size of the value.
pub fn get(fd: BorrowedFd<'_>, name: &OsStr, buffer: &mut [u8]) -> io::Result<usize> {
    if buffer.is_empty() {
        return or_by_path(fd, fs::fgetxattr_query(fd, name), |path| {
            fs::getxattr_query(path, name)
        });
    }
    or_by_path(fd, fs::fgetxattr(fd, name, &mut *buffer), |path| {
        fs::getxattr(path, name, buffer)
    })
}

/// With an empty buffer, returns the size of the list.
pub fn list(fd: BorrowedFd<'_>, buffer: &mut [u8]) -> io::Result<usize> {
    if buffer.is_empty() {
        return or_by_path(fd, fs::flistxattr_query(fd), fs::listxattr_query);
    }
    or_by_path(fd, fs::flistxattr(fd, &mut *buffer), |path| {
        fs::listxattr(path, buffer)
    })
}

pub fn set(fd: BorrowedFd<'_>, name: &OsStr, value: &[u8], flags: i32) -> io::Result<()> {
    let flags = XattrFlags::from_bits_retain(flags as u32);
    or_by_path(fd, fs::fsetxattr(fd, name, value, flags), |path| {
        fs::setxattr(path, name, value, flags)
    })
}

pub fn remove(fd: BorrowedFd<'_>, name: &OsStr) -> io::Result<()> {
    or_by_path(fd, fs::fremovexattr(fd, name), |path| {
        fs::removexattr(path, name)
    })
}

fn sized(mut read: impl FnMut(&mut [u8]) -> io::Result<usize>) -> io::Result<Vec<u8>> {
    let mut buffer = vec![0; read(&mut [])?];
    if !buffer.is_empty() {
        let len = read(&mut buffer)?;
        buffer.truncate(len);
    }
    Ok(buffer)
}

pub fn all(fd: BorrowedFd<'_>) -> io::Result<Xattrs> {
    let names = match sized(|buffer| list(fd, buffer)) {
        Err(err) if err.raw_os_error() == Some(libc::EOPNOTSUPP) => Vec::new(),
        names => names?,
    };
    let named = names
        .split(|&byte| byte == 0)
        .filter(|name| !name.is_empty());
    named
        .map(|name| {
            Ok((
                name.to_vec(),
                sized(|buffer| get(fd, OsStr::from_bytes(name), buffer))?,
            ))
        })
        .collect()
}
