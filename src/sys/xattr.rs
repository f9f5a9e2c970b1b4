//! Extended attributes of an open inode. `O_PATH` descriptors work too, symlinks included.

use std::collections::BTreeMap;
use std::ffi::{CString, OsStr};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use super::{check, fd_path};

pub type Xattrs = BTreeMap<Vec<u8>, Vec<u8>>;

/// Tries the call that takes a descriptor, then the one that takes a path.
fn call(
    fd: BorrowedFd<'_>,
    by_fd: impl FnOnce(i32) -> isize,
    by_path: impl FnOnce(*const libc::c_char) -> isize,
) -> io::Result<usize> {
    match check(by_fd(fd.as_raw_fd())) {
        Err(err) if err.raw_os_error() == Some(libc::EBADF) => {
            let path = CString::new(fd_path(fd).into_os_string().into_vec())?;
            check(by_path(path.as_ptr()))
        }
        done => done,
    }
    .map(|len| len as usize)
}

/// With an empty buffer, returns the size of the value.
pub fn get(fd: BorrowedFd<'_>, name: &OsStr, buffer: &mut [u8]) -> io::Result<usize> {
    let (name, out, len) = (CString::new(name.as_bytes())?, buffer.as_mut_ptr().cast(), buffer.len());
    // SAFETY: the strings are NUL-terminated and `out` has room for `len` bytes.
    call(
        fd,
        |fd| unsafe { libc::fgetxattr(fd, name.as_ptr(), out, len) },
        |path| unsafe { libc::getxattr(path, name.as_ptr(), out, len) },
    )
}

/// With an empty buffer, returns the size of the list.
pub fn list(fd: BorrowedFd<'_>, buffer: &mut [u8]) -> io::Result<usize> {
    let (out, len) = (buffer.as_mut_ptr().cast(), buffer.len());
    // SAFETY: the path is NUL-terminated and `out` has room for `len` bytes.
    call(fd, |fd| unsafe { libc::flistxattr(fd, out, len) }, |path| unsafe { libc::listxattr(path, out, len) })
}

pub fn set(fd: BorrowedFd<'_>, name: &OsStr, value: &[u8], flags: i32) -> io::Result<()> {
    let (name, data, len) = (CString::new(name.as_bytes())?, value.as_ptr().cast(), value.len());
    // SAFETY: the strings are NUL-terminated and `data` points at `len` bytes.
    call(
        fd,
        |fd| unsafe { libc::fsetxattr(fd, name.as_ptr(), data, len, flags) as isize },
        |path| unsafe { libc::setxattr(path, name.as_ptr(), data, len, flags) as isize },
    )
    .map(drop)
}

pub fn remove(fd: BorrowedFd<'_>, name: &OsStr) -> io::Result<()> {
    let name = CString::new(name.as_bytes())?;
    // SAFETY: the strings are NUL-terminated.
    call(
        fd,
        |fd| unsafe { libc::fremovexattr(fd, name.as_ptr()) as isize },
        |path| unsafe { libc::removexattr(path, name.as_ptr()) as isize },
    )
    .map(drop)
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
    let named = names.split(|&byte| byte == 0).filter(|name| !name.is_empty());
    named.map(|name| Ok((name.to_vec(), sized(|buffer| get(fd, OsStr::from_bytes(name), buffer))?))).collect()
}
