//! Which files other processes hold on to, by `/proc`. Nothing here asks a FUSE daemon.

use std::collections::BTreeMap;
use std::fs;
use std::num::NonZeroU64;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use nix::fcntl::AT_FDCWD;
use nix::libc;

use super::meta::{USUAL_FIELDS, device, statx_with};
use super::path::unescape;
use super::process;

/// A working directory or an open file.
#[derive(Debug, Clone)]
pub struct OpenPath {
    /// The link in `/proc`, and the path that it names for that process.
    pub link: PathBuf,
    pub path: PathBuf,
    pub is_writable: bool,
    pub device: u64,
    /// `None` before Linux 5.8.
    pub mount: Option<u64>,
    pub inode: u64,
    pub is_file: bool,
}

impl OpenPath {
    fn behind(link: PathBuf, is_writable: bool, is_wanted: impl Fn(&Path) -> bool) -> Option<Self> {
        let path = fs::read_link(&link).ok().filter(|path| is_wanted(path))?;
        let raw = statx_with(AT_FDCWD, &link, libc::AT_STATX_DONT_SYNC, USUAL_FIELDS).ok()?;
        let mount = (raw.stx_mask & libc::STATX_MNT_ID != 0).then_some(raw.stx_mnt_id);
        let is_file = u32::from(raw.stx_mode) & libc::S_IFMT == libc::S_IFREG;
        Some(Self {
            link,
            path,
            is_writable,
            device: device(&raw),
            mount,
            inode: raw.stx_ino,
            is_file,
        })
    }

    fn info(&self) -> String {
        let (mut path, fd) = (self.link.clone(), self.link.file_name().unwrap_or_default());
        path.pop();
        fs::read_to_string(path.with_file_name("fdinfo").join(fd)).unwrap_or_default()
    }

    /// Whether the process holds a lock through this descriptor.
    pub fn is_locked(&self) -> bool {
        self.info().lines().any(|line| line.starts_with("lock:"))
    }

    /// Whether the descriptor has `O_APPEND`.
    pub fn appends(&self) -> bool {
        self.info()
            .lines()
            .filter_map(|line| i32::from_str_radix(line.strip_prefix("flags:")?.trim(), 8).ok())
            .any(|flags| flags & libc::O_APPEND != 0)
    }
}

pub fn working_directory(pid: u32, is_wanted: impl Fn(&Path) -> bool) -> Option<OpenPath> {
    OpenPath::behind(format!("/proc/{pid}/cwd").into(), false, is_wanted)
}

/// The files that `pid` has open for writing, or with `all` in any way, at the paths that are wanted.
pub fn open_files(
    pid: u32,
    all: bool,
    is_wanted: impl Fn(&Path) -> bool,
) -> impl Iterator<Item = OpenPath> {
    fs::read_dir(format!("/proc/{pid}/fd"))
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(move |link| {
            let is_writable = link.metadata().ok()?.permissions().mode() & 0o200 != 0;
            (all || is_writable).then(|| OpenPath::behind(link.path(), is_writable, &is_wanted))?
        })
}

#[derive(Debug, Clone)]
pub struct Mapping {
    pub path: PathBuf,
    pub device: u64,
    pub inode: u64,
    pub is_shared: bool,
    pub is_writable: bool,
}

/// The files that `pid` has mapped at or below `dir`.
pub fn mappings_below(pid: u32, dir: &Path) -> Vec<Mapping> {
    // The kernel escapes a line break, and nothing else.
    let mut unescaped = dir.as_os_str().as_bytes().split(|&byte| byte == b'\n');
    let found = mappings_with(pid, unescaped.next().unwrap_or_default());
    Vec::from_iter(found.into_iter().filter(|it| it.path.starts_with(dir)))
}

/// The files that `pid` has in shared mappings.
pub fn shared_mappings_of(pid: u32) -> impl Iterator<Item = Mapping> {
    let found = mappings_with(pid, b"s ").into_iter();
    found.filter(|mapping| mapping.is_shared)
}

/// A desktop has many thousands of mappings, so only the lines with `text` in them are parsed.
fn mappings_with(pid: u32, text: &[u8]) -> Vec<Mapping> {
    let parse = |line: &[u8]| {
        let fields: Vec<_> = line.splitn(6, |&byte| byte == b' ').collect();
        let [_, perms, _, device, inode, path] = fields.try_into().ok()?;
        let inode: NonZeroU64 = str::from_utf8(inode).ok()?.parse().ok()?;
        let (major, minor) = str::from_utf8(device).ok()?.split_once(':')?;
        let hex = |digits| u32::from_str_radix(digits, 16).ok();
        Some(Mapping {
            path: unescape(path.trim_ascii_start()),
            device: libc::makedev(hex(major)?, hex(minor)?),
            inode: inode.get(),
            is_shared: perms.ends_with(b"s"),
            is_writable: perms.contains(&b'w'),
        })
    };
    let maps = fs::read(format!("/proc/{pid}/maps")).unwrap_or_default();
    let line_around = |at: usize| {
        let start = memchr::memrchr(b'\n', &maps[..at]).map_or(0, |before| before + 1);
        let end = memchr::memchr(b'\n', &maps[at..]).map_or(maps.len(), |rest| at + rest);
        start..end
    };
    let mut lines = Vec::from_iter(memchr::memmem::find_iter(&maps, text).map(line_around));
    lines.dedup();
    Vec::from_iter(lines.into_iter().filter_map(|line| parse(&maps[line])))
}

/// The files on `device` that some process has in a shared mapping, by inode.
pub fn shared_mappings(device: u64) -> BTreeMap<u64, PathBuf> {
    let shared = process::all()
        .flat_map(shared_mappings_of)
        .filter(|mapping| mapping.device == device);
    shared
        .map(|mapping| (mapping.inode, mapping.path))
        .collect()
}
