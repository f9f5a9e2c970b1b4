//! Makes the same random calls on the mount and on a plain directory, and compares.

use std::ffi::{CString, OsStr};
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirEntryExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::random::Chaos;
use super::{Workspace, assert_same, snapshot};
use nix::fcntl::{AT_FDCWD, FallocateFlags, RenameFlags};
use nix::sys::statfs::{XFS_SUPER_MAGIC, statfs};
use nix::unistd::{AccessFlags, Whence};

/// Calls that mostly look or fail, on paths that need not make sense.
struct Prober {
    dice: fastrand::Rng,
    root: PathBuf,
}

impl Prober {
    fn name(&mut self) -> PathBuf {
        let names: [&[u8]; 5] = [b"a", b"b", b"c", b"d d", b"\xff\n"];
        let mut path = PathBuf::new();
        for _ in 0..[1, 1, 1, 2, 2, 3][self.dice.usize(..6)] {
            path.push(OsStr::from_bytes(names[self.dice.usize(..names.len())]));
        }
        match self.dice.u8(..24) {
            0 => path.join("n".repeat(256)),
            1 => path.join("."),
            2 => path.join(""),
            3 => path.join(".."),
            _ => path,
        }
    }

    fn probe(&mut self) -> String {
        let (kind, one, other) = (self.dice.u8(..16), self.name(), self.name());
        let result = self.call(kind, &self.root.join(&one), &self.root.join(&other));
        format!(
            "probe {kind} on {one:?} and {other:?}: {:?}",
            result.map_err(|err| err.raw_os_error())
        )
    }

    fn call(&mut self, kind: u8, path: &Path, other: &Path) -> io::Result<String> {
        let (offset, len, choice) = (
            self.dice.u64(..20_000),
            self.dice.usize(..20_000),
            self.dice.usize(..60),
        );
        let open = |write, flags| {
            File::options()
                .read(true)
                .write(write)
                .custom_flags(flags | libc::O_NONBLOCK)
                .open(path)
        };
        let done = |()| String::new();
        match kind {
            0 | 1 => path.symlink_metadata().map(|meta| {
                let size = if meta.is_dir() { 0 } else { meta.len() };
                format!(
                    "{:o} {} {}:{} {size}",
                    meta.mode(),
                    meta.nlink(),
                    meta.uid(),
                    meta.gid()
                )
            }),
            2 | 3 => {
                let describe = |entry: fs::DirEntry| {
                    let agrees = entry.metadata().map(|meta| meta.ino() == entry.ino()).ok();
                    Ok(format!(
                        "{:?} {:?} {agrees:?}",
                        entry.file_name(),
                        entry.file_type()?.is_dir()
                    ))
                };
                let mut entries = fs::read_dir(path)?
                    .map(|entry| describe(entry?))
                    .collect::<io::Result<Vec<_>>>()?;
                entries.sort();
                Ok(entries.join(", "))
            }
            4 => {
                let mut bytes = vec![0; len];
                let read = open(false, 0)?.read_at(&mut bytes, offset)?;
                Ok(blake3::hash(&bytes[..read]).to_string())
            }
            5 => fs::read_link(path).map(|target| format!("{target:?}")),
            6 => Ok(
                nix::unistd::access(path, AccessFlags::from_bits_truncate(choice as i32 % 8))
                    .map(done)?,
            ),
            7 => {
                let flags = [
                    libc::O_DIRECTORY,
                    libc::O_NOFOLLOW,
                    libc::O_CREAT | libc::O_EXCL,
                    libc::O_TRUNC,
                ];
                open(choice % 3 > 0, flags[choice % 4]).map(drop).map(done)
            }
            8 if path.is_file() => {
                let whence = [Whence::SeekData, Whence::SeekHole, Whence::SeekEnd][choice % 3];
                let from_end = (path.metadata()?.len() + offset % 2) as i64;
                Ok(nix::unistd::lseek(open(false, 0)?, from_end, whence)?.to_string())
            }
            9 => {
                let (path, mut value) = (CString::new(path.as_os_str().as_bytes())?, [0u8; 64]);
                let name = [c"user.x0", c"user.x1", c"trusted.x", c"unknown.x"][choice % 4];
                // SAFETY: the strings are NUL-terminated and the length is less than the buffer's.
                let len = unsafe {
                    libc::lgetxattr(
                        path.as_ptr(),
                        name.as_ptr(),
                        value.as_mut_ptr().cast(),
                        choice,
                    )
                };
                if len < 0 {
                    Err(io::Error::last_os_error())
                } else {
                    Ok(format!("{len} {value:?}"))
                }
            }
            10 => Ok(nix::unistd::truncate(
                path,
                if choice == 0 { i64::MAX } else { offset as i64 },
            )
            .map(done)?),
            11 => {
                let flags = [
                    RenameFlags::empty(),
                    RenameFlags::RENAME_NOREPLACE,
                    RenameFlags::RENAME_EXCHANGE,
                ];
                Ok(
                    nix::fcntl::renameat2(AT_FDCWD, path, AT_FDCWD, other, flags[choice % 3])
                        .map(done)?,
                )
            }
            12 => fs::hard_link(path, other).map(done),
            13 => fs::remove_dir(path).map(done),
            14 => {
                // Without `KEEP_SIZE`, punching is refused.
                let flags = FallocateFlags::FALLOC_FL_PUNCH_HOLE;
                let flags = if choice % 2 == 0 {
                    flags
                } else {
                    flags | FallocateFlags::FALLOC_FL_KEEP_SIZE
                };
                Ok(nix::fcntl::fallocate(
                    open(choice % 3 > 0, 0)?,
                    flags,
                    offset as i64,
                    len as i64,
                )
                .map(done)?)
            }
            _ => fs::create_dir(path).map(done),
        }
    }
}

pub fn bare_dir(w: &Workspace) -> PathBuf {
    let bare = w.home.join("bare");
    fs::create_dir(&bare).unwrap();
    bare
}

/// A store to a mapping fills as much of a hole as the kernel keeps in one piece, which is more on
/// most disks than on the mount. So the bytes must be equal, and the disk's holes must be holes.
/// On xfs, a hole that was allocated ahead counts as data once it has been read.
#[track_caller]
fn assert_alike(got: &Path, wanted: &Path, when: &str) {
    let (mut got_tree, wanted_tree) = (snapshot(got), snapshot(wanted));
    for (name, item) in &mut got_tree {
        let Some(other) = wanted_tree
            .get(name)
            .filter(|other| other.extents != item.extents)
        else {
            continue;
        };
        let within = |inner: &(u64, u64)| {
            other
                .extents
                .iter()
                .any(|outer| outer.0 <= inner.0 && inner.1 <= outer.1)
        };
        let is_xfs = statfs(wanted).unwrap().filesystem_type() == XFS_SUPER_MAGIC;
        if (is_xfs || item.extents.iter().all(within))
            && fs::read(got.join(name)).unwrap() == fs::read(wanted.join(name)).unwrap()
        {
            (item.extents, item.hash) = (other.extents.clone(), other.hash.clone());
        }
    }
    assert_same(&got_tree, &wanted_tree, when);
}

pub fn random_calls_agree(w: &Workspace, seed: u64, as_user: bool) {
    let bare = bare_dir(w);
    let mut sides = [&w.dir, &bare].map(|root| {
        let mut chaos = Chaos::new(root, seed);
        chaos.hostile_modes = as_user;
        (
            chaos,
            Prober {
                dice: fastrand::Rng::with_seed(!seed),
                root: root.clone(),
            },
        )
    });
    for round in 0..2 {
        w.mount(&[]);
        for step in 0..300 {
            let [got, wanted] = sides.each_mut().map(|(chaos, prober)| {
                chaos.step();
                [
                    std::mem::take(&mut chaos.trace),
                    vec![prober.probe(), prober.probe()],
                ]
                .concat()
            });
            let when = format!("seed {seed}, round {round}, step {step}");
            assert_eq!(got, wanted, "{when}");
            if step % 20 == 19 {
                assert_alike(&w.dir, &bare, &when);
            }
        }
        sides.iter_mut().for_each(|(chaos, _)| chaos.close_files());
        w.unmount();
        assert_alike(&w.dir, &bare, &format!("seed {seed}, beneath the mount"));
    }
}
