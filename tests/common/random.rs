//! Seeded random operations of every kind on a small set of names, so that they collide often.

use std::ffi::{CString, OsStr};
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use nix::fcntl::{AT_FDCWD, AtFlags, FallocateFlags, RenameFlags};

const NAMES: [&[u8]; 5] = [b"a", b"b", b"c", b"d d", b"\xff\n"];

pub struct Chaos {
    pub dice: fastrand::Rng,
    root: PathBuf,
    /// Files that stay open across operations, rewinds and unlinks.
    open: Vec<File>,
    /// Whether modes may lock the owner out.
    pub hostile_modes: bool,
    /// What was done, for a failure's message.
    pub trace: Vec<String>,
}

impl Chaos {
    pub fn new(root: &Path, seed: u64) -> Self {
        Self {
            dice: fastrand::Rng::with_seed(seed),
            root: root.to_owned(),
            open: Vec::new(),
            hostile_modes: false,
            trace: Vec::new(),
        }
    }

    pub fn close_files(&mut self) {
        self.open.clear();
    }

    /// A path whose parent is a real directory. It mostly exists if `existing`, and never leads through a symlink.
    fn pick(&mut self, existing: bool) -> PathBuf {
        let mut path = self.root.clone();
        for depth in 0.. {
            let present: Vec<&[u8]> = NAMES
                .into_iter()
                .filter(|name| {
                    path.join(OsStr::from_bytes(name))
                        .symlink_metadata()
                        .is_ok()
                })
                .collect();
            let pool = if (existing || self.dice.bool()) && !present.is_empty() {
                present
            } else {
                NAMES.to_vec()
            };
            path.push(OsStr::from_bytes(pool[self.dice.usize(..pool.len())]));
            if depth == 3
                || self.dice.u8(..4) == 0
                || !path.symlink_metadata().is_ok_and(|meta| meta.is_dir())
            {
                break;
            }
        }
        path
    }

    fn amount(&mut self) -> u64 {
        match self.dice.u8(..20) {
            0 => self.dice.u64(1 << 20..3 << 20),
            1..4 => self.dice.u64(..200_000),
            4..8 => 4096 * self.dice.u64(..6),
            _ => self.dice.u64(..6000),
        }
    }

    fn bytes(&mut self) -> Vec<u8> {
        let mut bytes = vec![0; self.amount() as usize];
        if self.dice.u8(..8) > 0 {
            self.dice.fill(&mut bytes);
        }
        bytes
    }

    /// A regular file, newly opened or one that has been open for a while.
    fn file(&mut self) -> io::Result<File> {
        if !self.open.is_empty() && self.dice.u8(..3) == 0 {
            let at = self.dice.usize(..self.open.len());
            self.trace.push(format!("  (open file {at})"));
            return self.open[at].try_clone();
        }
        let path = self.pick(true);
        self.trace.push(format!(
            "  (file {:?})",
            path.strip_prefix(&self.root).unwrap()
        ));
        if !path.symlink_metadata()?.is_file() {
            return Err(io::Error::from_raw_os_error(libc::EINVAL));
        }
        File::options().read(true).write(true).open(path)
    }

    /// Makes one operation, and returns its errno if it failed.
    pub fn step(&mut self) -> Option<i32> {
        let (kind, old, new) = (self.dice.u8(..44), self.pick(true), self.pick(false));
        let (name, done) = self.operate(kind, &old, &new);
        let errno = done.err().map(|err| err.raw_os_error().unwrap_or(-1));
        self.trace.push(format!(
            "{name} old={:?} new={:?}: {errno:?}",
            old.strip_prefix(&self.root).unwrap(),
            new.strip_prefix(&self.root).unwrap()
        ));
        errno
    }

    fn operate(&mut self, kind: u8, old: &Path, new: &Path) -> (&'static str, io::Result<()>) {
        let (offset, len, bytes) = (self.amount(), self.amount() + 1, self.bytes());
        let create = |path: &Path| {
            File::options()
                .read(true)
                .write(true)
                .create(true)
                .truncate(true)
                .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK)
                .open(path)
        };
        let rename = |flags| Ok(nix::fcntl::renameat2(AT_FDCWD, old, AT_FDCWD, new, flags)?);
        let is_link = old.is_symlink();
        match kind {
            0..6 => (
                "write anew",
                create(new).and_then(|file| file.write_all_at(&bytes, 0)),
            ),
            6..10 => (
                "overwrite",
                self.file()
                    .and_then(|file| file.write_all_at(&bytes, offset)),
            ),
            10..12 => (
                "append",
                self.file()
                    .and_then(|file| file.write_all_at(&bytes, file.metadata()?.len())),
            ),
            12..14 => (
                "truncate",
                self.file().and_then(|file| file.set_len(offset)),
            ),
            14..16 => {
                let flags =
                    FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
                (
                    "punch",
                    self.file().and_then(|file| {
                        Ok(nix::fcntl::fallocate(
                            &file,
                            flags,
                            offset as i64,
                            len as i64,
                        )?)
                    }),
                )
            }
            16 => ("copy a range", self.copy(offset, len)),
            17 => (
                "store to a mapping",
                self.file()
                    .and_then(|file| store_mapped(&file, offset, &bytes)),
            ),
            18..22 => ("mkdir", fs::create_dir(new)),
            22..25 => ("unlink", fs::remove_file(old)),
            25 => ("rmdir", fs::remove_dir(old)),
            26 if self.dice.u8(..3) == 0 => ("remove a tree", remove_in_order(old)),
            26..31 => ("rename", rename(RenameFlags::empty())),
            31 => (
                "rename without replacing",
                rename(RenameFlags::RENAME_NOREPLACE),
            ),
            32 => ("exchange", rename(RenameFlags::RENAME_EXCHANGE)),
            33..36 => ("link", fs::hard_link(old, new)),
            36 => (
                "symlink",
                std::os::unix::fs::symlink(format!("nowhere-{offset}"), new),
            ),
            37 if offset % 2 == 0 => (
                "mkfifo",
                nix::unistd::mkfifo(new, nix::sys::stat::Mode::S_IRWXU).map_err(Into::into),
            ),
            37 => ("link a tmpfile", self.tmpfile(new, &bytes)),
            38 | 39 if !is_link => {
                let owner = if self.hostile_modes && self.dice.bool() {
                    0
                } else {
                    0o700
                };
                (
                    "chmod",
                    fs::set_permissions(
                        old,
                        PermissionsExt::from_mode(self.dice.u32(..0o10000) | owner),
                    ),
                )
            }
            40 => (
                "chown",
                std::os::unix::fs::lchown(old, Some(self.dice.u32(..3)), Some(self.dice.u32(..3))),
            ),
            41 => (
                "xattr",
                xattr(
                    old,
                    self.dice.u8(..2),
                    (offset % 3 > 0).then_some(&bytes[..bytes.len().min(40)]),
                ),
            ),
            42 => (
                "set times",
                self.file().and_then(|file| {
                    file.set_modified(
                        std::time::UNIX_EPOCH + std::time::Duration::from_secs(offset),
                    )
                }),
            ),
            _ => (
                "keep open",
                self.file()
                    .map(|file| self.open.insert(0, file))
                    .map(|()| self.open.truncate(3)),
            ),
        }
    }

    fn copy(&mut self, offset: u64, len: u64) -> io::Result<()> {
        let (from, to) = (self.file()?, self.file()?);
        let (mut read, mut written) = (0, offset as i64);
        // A file system that shares blocks may stop early, at the last whole one.
        let end = len.min(from.metadata()?.len()) as i64;
        loop {
            let left = (end - read) as usize;
            if nix::fcntl::copy_file_range(&from, Some(&mut read), &to, Some(&mut written), left)?
                == 0
                || read == end
            {
                return Ok(());
            }
        }
    }

    fn tmpfile(&mut self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        let file = File::options()
            .write(true)
            .custom_flags(libc::O_TMPFILE)
            .open(path.parent().unwrap())?;
        file.write_all_at(bytes, 0)?;
        Ok(nix::unistd::linkat(
            AT_FDCWD,
            format!("/proc/thread-self/fd/{}", file.as_raw_fd()).as_str(),
            AT_FDCWD,
            path,
            AtFlags::AT_SYMLINK_FOLLOW,
        )?)
    }
}

/// In sorted order, so that a failure half way leaves the same on any disk.
fn remove_in_order(path: &Path) -> io::Result<()> {
    if !path.symlink_metadata()?.is_dir() {
        return fs::remove_file(path);
    }
    let mut children: Vec<PathBuf> = fs::read_dir(path)?
        .flatten()
        .map(|entry| entry.path())
        .collect();
    children.sort();
    children
        .iter()
        .try_for_each(|child| remove_in_order(child))?;
    fs::remove_dir(path)
}

fn store_mapped(file: &File, offset: u64, bytes: &[u8]) -> io::Result<()> {
    let size = file.metadata()?.len() as usize;
    let start = offset as usize % size.max(1);
    // SAFETY: the mapping is the size of the file, which nothing else changes meanwhile, and the copy stays inside it.
    unsafe {
        let pages = libc::mmap(
            std::ptr::null_mut(),
            size,
            libc::PROT_READ | libc::PROT_WRITE,
            libc::MAP_SHARED,
            file.as_raw_fd(),
            0,
        );
        if pages == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        std::ptr::copy_nonoverlapping(
            bytes.as_ptr(),
            pages.cast::<u8>().add(start),
            bytes.len().min(size - start),
        );
        libc::munmap(pages, size);
    }
    Ok(())
}

fn xattr(path: &Path, which: u8, value: Option<&[u8]>) -> io::Result<()> {
    let (path, name) = (
        CString::new(path.as_os_str().as_bytes())?,
        CString::new(format!("user.x{which}"))?,
    );
    // SAFETY: the strings are NUL-terminated and the length is the value's.
    let result = unsafe {
        value.map_or_else(
            || libc::lremovexattr(path.as_ptr(), name.as_ptr()),
            |value| {
                libc::lsetxattr(
                    path.as_ptr(),
                    name.as_ptr(),
                    value.as_ptr().cast(),
                    value.len(),
                    0,
                )
            },
        )
    };
    if result == 0 {
        Ok(())
    } else {
        Err(io::Error::last_os_error())
    }
}
