//! Keeps other file systems in place when the directory that holds them is covered or uncovered.
//!
//! Beneath the cover, nobody could unmount one, and a user's FUSE mount would be closed to the daemon.
//! So root takes them off, and attaches them again on top. It takes them off first: a name that
//! changes its inode under the cover makes the kernel drop whatever is mounted on it.

use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::sys::mount::{self, TableEntry};
use crate::sys::thread::creating_as;
use crate::sys::{self, escape};

/// Mounts that have been taken off their places. Dropping this attaches them there again.
#[derive(Default)]
pub struct LiftedMounts {
    /// Of those on one place, the topmost comes first.
    mounts: Vec<(PathBuf, OwnedFd)>,
    /// Those that could not be taken.
    missed: Vec<TableEntry>,
}

/// Takes a mount off with all that is mounted in it, and returns a copy.
fn take(point: &Path, (uid, gid): (u32, u32)) -> io::Result<OwnedFd> {
    // For anyone but a directory's owner, the kernel asks for its ACL, which a dead mount cannot give.
    let open = || mount::open_place(point);
    mount::take_off(open().or_else(|_| creating_as(uid, gid, open))?)
}

impl LiftedMounts {
    /// Takes off those mounts below `dir` that are `wanted`. Only root can.
    pub fn from_below(dir: &Path, wanted: impl Fn(&TableEntry) -> bool) -> Self {
        let mut lifted = Self::default();
        let holder = mount::open_place(dir).and_then(mount::identify);
        let (Ok(holder), true) = (holder, sys::is_root()) else {
            return lifted;
        };
        let table = mount::table("thread-self").unwrap_or_default();
        let mut inner: Vec<&TableEntry> = table
            .iter()
            .filter(|entry| entry.parent == holder.mount && entry.lies_below(dir) && wanted(entry))
            .collect();
        inner.sort_by_key(|entry| &entry.point);
        for lowest in inner {
            let stack = std::iter::successors(Some(lowest), |below| {
                (table.iter()).find(|entry| entry.parent == below.id && entry.point == below.point)
            });
            for _ in stack {
                match take(&lowest.point, holder.owner) {
                    Ok(copy) => lifted.mounts.push((lowest.point.clone(), copy)),
                    Err(err) => {
                        tracing::warn!(%err, point = escape(&lowest.point), "cannot move a mount");
                        lifted.missed.push(lowest.clone());
                        break;
                    }
                }
            }
        }
        lifted
    }
}

impl Drop for LiftedMounts {
    fn drop(&mut self) {
        for (point, copy) in self.mounts.drain(..).rev() {
            let attached = mount::open_place(&point).and_then(|place| {
                // The directory of a `bypass` rule needs no bind once the cover has gone.
                let is_itself = mount::identify(&copy).ok().map(|copy| copy.inode)
                    == Some(mount::identify(&place)?.inode);
                if is_itself {
                    Ok(())
                } else {
                    mount::attach(&copy, &place)
                }
            });
            if let Err(err) = attached {
                tracing::error!(%err, point = escape(&point), "cannot put a mount back");
            }
        }
    }
}

/// Uncovers `point`, and leaves what is mounted below it in place.
pub fn uncover(point: &Path) -> io::Result<()> {
    let mut lifted = LiftedMounts::from_below(point, |_| true);
    let (uncovered, missed) = (mount::detach(point), std::mem::take(&mut lifted.missed));
    drop(lifted);
    uncovered?;
    // Through a dead mount, only what the kernel has cached can be reached. fstab may know the rest.
    for entry in missed.iter().filter(|entry| !entry.is_fuse()) {
        let mut again = Command::new("mount");
        again.arg("--target").arg(&entry.point);
        _ = again.stdin(Stdio::null()).stdout(Stdio::null()).status();
    }
    Ok(())
}

/// Whether `inner` is on a file system that is mounted below `home`, and so is no part of its cover.
pub fn lies_apart(home: &Path, inner: &Path) -> bool {
    let table = mount::table("thread-self").unwrap_or_default();
    table.iter().any(|entry| {
        !entry.is_rewindfs && entry.lies_below(home) && inner.starts_with(&entry.point)
    })
}
