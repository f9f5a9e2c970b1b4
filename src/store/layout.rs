//! The files of a store, its format version, and the workspace that it belongs to.

use std::ffi::OsString;
use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use super::{HeldId, StoreError};
use crate::error::{Context, Result};
use crate::sys::{self, RootDir, Timestamp, escape};

pub const FORMAT: u32 = 5;
pub const SOCKET: &str = "control";
const FORMAT_PREFIX: &str = "rewindfs store format ";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Layout {
    pub dir: PathBuf,
}

/// Which directory a store covers. The inode finds it again after a move.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Identity {
    pub path: PathBuf,
    pub inode: u64,
    pub born: Timestamp,
}

impl Identity {
    pub fn of(path: &Path, tree: &RootDir) -> io::Result<Self> {
        Ok(Self {
            path: path.to_owned(),
            inode: tree.numbering.root_inode(),
            born: tree.numbering.of(tree)?.btime,
        })
    }

    pub fn same_directory(&self, other: &Self) -> bool {
        (self.inode, self.born) == (other.inode, other.born) && self.born.0 != 0
    }
}

impl Layout {
    pub fn new(dir: impl Into<PathBuf>) -> Self {
        Self { dir: dir.into() }
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.dir.join(name)
    }

    pub fn journal(&self) -> PathBuf {
        self.file("journal")
    }

    pub fn held(&self) -> PathBuf {
        self.file("held")
    }

    pub fn held_file(&self, id: HeldId) -> PathBuf {
        self.held().join(id.0.to_string())
    }

    /// Where a rewind builds directories before they move into the tree.
    pub fn stage(&self) -> PathBuf {
        self.file("stage")
    }

    /// The name there of the directory that is meant for `path`.
    pub fn staged_name(&self, path: &sys::RelPath) -> String {
        blake3::hash(path.as_bytes()).to_hex().to_string()
    }

    pub fn packs(&self) -> PathBuf {
        self.file("packs")
    }

    pub fn ledger(&self, generation: u64) -> PathBuf {
        self.file(&format!("ledger-{generation}"))
    }

    pub fn index(&self, generation: u64) -> PathBuf {
        self.file(&format!("index-{generation}"))
    }

    /// The generation of ledger and index that is in use. Publishing a ledger starts a new one.
    pub fn generation(&self) -> io::Result<Option<u64>> {
        Ok(numbered(&self.dir, "ledger-")?
            .pop()
            .or(numbered(&self.dir, "index-")?.pop()))
    }

    /// The workspace's tree, with its inodes numbered as this store's history has them.
    pub fn numbered_tree(&self, mut tree: RootDir, may_write: bool) -> RootDir {
        tree.numbering
            .remember_subvolumes(self.file("subvolumes"), may_write);
        tree
    }

    pub fn exists(&self) -> bool {
        self.file("format").exists()
    }

    /// Whether it covers a whole home.
    pub fn is_home(&self) -> bool {
        self.file("home").exists()
    }

    pub fn set_home(&self, is_home: bool) -> io::Result<()> {
        match () {
            () if is_home == self.is_home() => Ok(()),
            () if is_home => self.publish("home", b""),
            () => remove_if_present(&self.file("home")),
        }
    }

    /// When the workspace was made as a fork. The baseline does not copy again what is as it was then.
    pub fn forked(&self) -> Option<Timestamp> {
        let text = fs::read_to_string(self.file("forked")).ok()?;
        text.trim().parse().ok().map(Timestamp)
    }

    pub fn set_forked(&self, time: Timestamp) -> io::Result<()> {
        self.publish("forked", format!("{}\n", time.0).as_bytes())
    }

    /// When a daemon last started on it, which makes the control socket anew.
    pub fn last_served(&self) -> Option<std::time::SystemTime> {
        self.file(SOCKET).metadata().ok()?.modified().ok()
    }

    /// Refuses, before anything is written, what this release cannot read. Returns the store's format.
    pub fn check_format(&self) -> Result<u32> {
        let place = escape(&self.dir);
        let text = fs::read(self.file("format"))
            .context(format_args!("cannot read the store at {place}"))?;
        let (text, store) = (String::from_utf8_lossy(&text), (&self.dir).into());
        let (version, own) = (text.strip_prefix(FORMAT_PREFIX), FORMAT);
        let line = format!("{FORMAT_PREFIX}{FORMAT}");
        match version.and_then(|version| version.trim().parse().ok()) {
            Some(found @ 1..=FORMAT) => Ok(found),
            Some(found) if found > FORMAT => {
                Err(StoreError::NewerFormat { store, found, own }.into())
            }
            _ => Err(StoreError::DamagedFormat { store, line }.into()),
        }
    }

    /// Call with the store's lock, before anything else is written. One rename is the whole
    /// migration, since values of every format stay readable. It keeps older releases out.
    pub(super) fn upgrade_format(&self) -> Result<()> {
        if self.check_format()? < FORMAT {
            let doing = format!("cannot upgrade the store at {}", escape(&self.dir));
            self.publish_format().context(doing)?;
        }
        Ok(())
    }

    fn publish_format(&self) -> io::Result<()> {
        self.publish("format", format!("{FORMAT_PREFIX}{FORMAT}\n").as_bytes())
    }

    /// Makes an empty store, unless one is there.
    pub fn create(&self) -> Result<()> {
        let place = escape(&self.dir);
        if !self.exists() {
            let doing = format!("cannot create the store at {place}");
            fs::DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(&self.dir)
                .context(&doing)?;
            let ours =
                |name: &OsString| name.as_bytes().starts_with(b"format") || name == "lost+found";
            let mut names = fs::read_dir(&self.dir).context(&doing)?.flatten();
            if names.any(|entry| !ours(&entry.file_name())) && !self.exists() {
                let dir = (&self.dir).into();
                return Err(StoreError::NotAStore { dir }.into());
            }
            fs::set_permissions(&self.dir, PermissionsExt::from_mode(0o700)).context(&doing)?;
            self.publish_format().context(&doing)?;
            self.dir.parent().map_or(Ok(()), sync_dir).context(&doing)?;
        }
        self.check_format().map(drop)
    }

    pub(super) fn create_directories(&self) -> io::Result<()> {
        for dir in [self.journal(), self.held(), self.packs(), self.retired()] {
            if !dir.exists() {
                fs::create_dir(dir)?;
                sync_dir(&self.dir)?;
            }
        }
        Ok(())
    }

    /// Replaces a small file, all or nothing.
    pub fn publish(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        replace_file(&self.file(name), bytes)
    }

    pub fn identity(&self) -> Option<Identity> {
        let bytes = fs::read(self.file("workspace")).ok()?;
        let mut parts = bytes.splitn(3, |&byte| byte == b'\n');
        let mut number = || str::from_utf8(parts.next()?).ok()?.parse::<i128>().ok();
        let (inode, born) = (number()? as u64, Timestamp::saturating(number()?));
        let path = OsString::from_vec(parts.next()?.to_vec()).into();
        Some(Identity { path, inode, born })
    }

    pub fn set_identity(&self, identity: &Identity) -> io::Result<()> {
        if self.identity().as_ref() == Some(identity) {
            return Ok(());
        }
        let head = format!("{}\n{}\n", identity.inode, identity.born.0);
        let path = identity.path.as_os_str().as_bytes();
        self.publish("workspace", &[head.as_bytes(), path].concat())
    }

    /// Opens the file that a lock is taken on. Reading it is enough to lock it.
    pub fn lock_file(&self, name: &str) -> io::Result<File> {
        File::open(self.file(name)).or_else(|_| self.open_to_append(name))
    }

    /// The file is made if it is missing.
    pub fn open_to_append(&self, name: &str) -> io::Result<File> {
        let path = self.file(name);
        File::options().append(true).create(true).open(path)
    }

    /// Takes the lock that lets one process at a time write the store.
    pub fn try_lock(&self) -> io::Result<Option<File>> {
        let file = self.lock_file("lock")?;
        match file.try_lock() {
            Ok(()) => Ok(Some(file)),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(err)) => Err(err),
        }
    }

    /// The bytes that the store takes on disk, without the retired files that only a reader keeps.
    pub fn disk_use(&self) -> u64 {
        let files = [self.dir.clone(), self.journal(), self.held(), self.packs()]
            .into_iter()
            .flat_map(|dir| fs::read_dir(dir).into_iter().flatten().flatten());
        files
            .filter_map(|entry| entry.metadata().ok())
            .map(|meta| meta.blocks() * 512)
            .sum()
    }
}

/// The numbers of the files in `dir` that are named `prefix` and a number, in order.
pub fn numbered(dir: &Path, prefix: &str) -> io::Result<Vec<u64>> {
    let mut numbers = Vec::new();
    for entry in sys::found(fs::read_dir(dir))?.into_iter().flatten() {
        let name = entry?.file_name();
        let digits = name.to_str().and_then(|name| name.strip_prefix(prefix));
        numbers.extend(digits.and_then(|digits| digits.parse::<u64>().ok()));
    }
    numbers.sort_unstable();
    Ok(numbers)
}

pub fn sync_dir(dir: &Path) -> io::Result<()> {
    match File::open(dir) {
        // The directory of the stores cannot be read. Syncing a new name's own file commits that name too.
        Err(err) if sys::is_denied(&err) => Ok(()),
        opened => opened?.sync_all(),
    }
}

pub fn remove_if_present(path: &Path) -> io::Result<()> {
    sys::found(fs::remove_file(path)).map(drop)
}

/// Writes under another name, syncs, renames and syncs the directory. The mode is kept.
pub fn replace_file(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let draft = path.with_added_extension(format!("new{}", std::process::id()));
    let old = fs::metadata(path).ok().map(|old| old.permissions());
    // Whoever opened it under a wider mode could read what is written afterwards.
    let mut options = File::options();
    options.write(true).create(true).truncate(true);
    options.mode(if old.is_some() { 0o600 } else { 0o666 });
    let written = options.open(&draft).and_then(|mut file| {
        old.map_or(Ok(()), |old| file.set_permissions(old))?;
        file.write_all(bytes)?;
        file.sync_all()?;
        fs::rename(&draft, path)
    });
    written.inspect_err(|_| _ = fs::remove_file(&draft))?;
    path.parent().map_or(Ok(()), sync_dir)
}

/// Fails once the file has been unlinked: what is written to it would be saved nowhere.
pub fn ensure_linked(file: &File) -> io::Result<()> {
    if sys::link_count(file)? == 0 {
        Err(sys::errno(sys::ENOENT))
    } else {
        Ok(())
    }
}
