//! Checks whether a directory can be mounted, and clears what a dead daemon has left.

use std::fs::File;
use std::path::Path;
use std::time::{Duration, Instant};

use super::error::MountError;
use super::exposure::Views;
use super::nested;
use crate::error::{Context, Result, describe};
use crate::protocol;
use crate::store::Layout;
use crate::sys::mount::{self, HELPER};
use crate::sys::{self, Escaped, escape, quoted};

const READING_MOUNTS: &str = "cannot read the mount table";
/// How long to wait for a command, or a daemon that is ending, to let go of the store.
const LOCK_PATIENCE: Duration = Duration::from_secs(15);

pub fn check_device() -> Result<()> {
    let Err(err) = File::options().read(true).write(true).open("/dev/fuse") else {
        return Ok(());
    };
    let cause = describe(&err);
    Err(if sys::is_denied(&err) {
        MountError::DeviceDenied { cause }
    } else {
        MountError::DeviceMissing { cause }
    }
    .into())
}

pub fn check_helper() -> Result<()> {
    if !sys::is_root() && sys::process::find_program(HELPER).is_none() {
        return Err(MountError::HelperMissing.into());
    }
    Ok(())
}

pub fn check_allow_other() -> Result<()> {
    let settings = std::fs::read_to_string("/etc/fuse.conf").unwrap_or_default();
    if !sys::is_root() && !settings.lines().any(|it| it.trim() == "user_allow_other") {
        return Err(MountError::AllowOtherForbidden.into());
    }
    Ok(())
}

/// Uncovers `point` if its daemon has died. Returns whether it did.
pub fn clear_dead_mount(point: &Path) -> Result<bool> {
    let is_dead = |mount: &mount::Mount| mount.point == point && mount.is_dead();
    let (mut cleared, place) = (false, escape(point));
    while mount::mounts().context(READING_MOUNTS)?.iter().any(is_dead) {
        nested::uncover(point).context(format_args!("cannot clear the dead mount at {place}"))?;
        cleared = true;
    }
    Ok(cleared)
}

pub fn check_directory(dir: &Path) -> Result<()> {
    match std::fs::metadata(dir) {
        Ok(meta) if meta.is_dir() => Ok(()),
        Ok(_) => Err(MountError::NotADirectory { path: dir.into() }.into()),
        Err(err) if err.kind() == std::io::ErrorKind::NotFound => {
            Err(MountError::NoDirectory { path: dir.into() }.into())
        }
        Err(err) => Err(err).context(format_args!("cannot use {}", escape(dir))),
    }
}

pub fn check_overlap(root: &Path, point: &Path, is_home: bool) -> Result<()> {
    for mount in mount::mounts().context(READING_MOUNTS)? {
        let (place, store) = (escape(&mount.point), Layout::new(&mount.store));
        if mount.point == point && !store.exists() {
            // Its store was erased, so it refuses every change. Mounting again is the cure.
            nested::uncover(point).context(format_args!("cannot uncover {place}"))?;
        } else if mount.point == point || store.identity().is_some_and(|it| it.path == root) {
            let (root, place) = (root.into(), quoted(&mount.point));
            return Err(MountError::AlreadyMounted { root, place }.into());
        } else if is_home && nested::lies_apart(root, &mount.point) {
            continue;
        } else if [root, point].iter().any(|dir| {
            dir.starts_with(&mount.point)
                && !(store.is_home() && nested::lies_apart(&mount.point, dir))
        }) {
            let (root, place) = (root.into(), mount.point.into());
            return Err(MountError::AlreadyCovered { root, place }.into());
        } else if [root, point].iter().any(|dir| mount.point.starts_with(dir)) {
            return Err(MountError::MountedInside {
                root: root.into(),
                quoted: quoted(&mount.point),
                place: mount.point.into(),
            }
            .into());
        }
    }
    Ok(())
}

/// Locks and shared mappings do not cross the mount, so a program inside would not see those of one beneath.
pub fn check_no_locks(root: &Path) -> Result<()> {
    let mut holders = Vec::new();
    for (process, file) in Views::of_bare(root).lock_holders() {
        holders.push(format!("{process} ({})", escape(file)));
    }
    if holders.is_empty() {
        return Ok(());
    }
    let holders = holders.join("; ");
    Err(MountError::LocksHeld { holders }.into())
}

pub fn lock_store(layout: &Layout) -> Result<File> {
    let (began, store) = (Instant::now(), Escaped::from(&layout.dir));
    let doing = format!("cannot lock the store at {store}");
    crate::wait::during("another process to let go of the store", || {
        loop {
            if let Some(lock) = layout.try_lock().context(&doing)? {
                return Ok(lock);
            }
            if began.elapsed() > LOCK_PATIENCE
                || protocol::connect(layout).is_ok_and(|_| began.elapsed() > Duration::from_secs(2))
            {
                return Err(MountError::StoreInUse { store }.into());
            }
            std::thread::sleep(Duration::from_millis(10));
        }
    })
}
