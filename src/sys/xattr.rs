//! Extended attributes of an open inode. `O_PATH` descriptors work too, symlinks included.

use std::collections::BTreeMap;
use std::ffi::{CString, OsStr};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;

use nix::errno::Errno;
use nix::{NixPath, libc};

use super::or_by_path;

pub type Xattrs = BTreeMap<Vec<u8>, Vec<u8>>;

/// Makes the first call on a descriptor, or the second on its path, with these further arguments.
macro_rules! call {
    ($by_fd:ident, $by_path:ident, $fd:ident $(, $argument:expr)*) => {
        or_by_path($fd, Errno::result(libc::$by_fd($fd.as_raw_fd() $(, $argument)*)), |path| {
            path.with_nix_path(|path| Errno::result(libc::$by_path(path.as_ptr() $(, $argument)*)))?
        })
    };
}

/// With an empty buffer, returns the size of the value.
pub fn get(fd: BorrowedFd<'_>, name: &OsStr, buffer: &mut [u8]) -> io::Result<usize> {
    let (name, out) = (CString::new(name.as_bytes())?, buffer.as_mut_ptr().cast());
    // SAFETY: the name is NUL-terminated, and the call is told the buffer's length.
    Ok(unsafe { call!(fgetxattr, getxattr, fd, name.as_ptr(), out, buffer.len()) }? as usize)
}

/// With an empty buffer, returns the size of the list.
pub fn list(fd: BorrowedFd<'_>, buffer: &mut [u8]) -> io::Result<usize> {
    let out = buffer.as_mut_ptr().cast();
    // SAFETY: the call is told the buffer's length.
    Ok(unsafe { call!(flistxattr, listxattr, fd, out, buffer.len()) }? as usize)
}

pub fn set(fd: BorrowedFd<'_>, name: &OsStr, value: &[u8], flags: i32) -> io::Result<()> {
    let (name, bytes) = (CString::new(name.as_bytes())?, value.as_ptr().cast());
    // SAFETY: the name is NUL-terminated, and the call is told the value's length.
    unsafe {
        call!(
            fsetxattr,
            setxattr,
            fd,
            name.as_ptr(),
            bytes,
            value.len(),
            flags
        )
    }
    .map(drop)
}

pub fn remove(fd: BorrowedFd<'_>, name: &OsStr) -> io::Result<()> {
    let name = CString::new(name.as_bytes())?;
    // SAFETY: the name is NUL-terminated.
    unsafe { call!(fremovexattr, removexattr, fd, name.as_ptr()) }.map(drop)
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
    let mut all = Xattrs::new();
    for name in names.split(|&byte| byte == 0).filter(|it| !it.is_empty()) {
        let value = sized(|buffer| get(fd, OsStr::from_bytes(name), buffer))?;
        all.insert(name.to_vec(), value);
    }
    Ok(all)
}
