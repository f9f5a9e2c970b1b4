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
use crate::sys::{self, escape, quoted};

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
    let installed = sys::is_root() || sys::process::find_program(HELPER).is_some();
    if installed {
        Ok(())
    } else {
        Err(MountError::HelperMissing.into())
    }
}

pub fn check_allow_other() -> Result<()> {
    let allowed = sys::is_root()
        || std::fs::read_to_string("/etc/fuse.conf")
            .is_ok_and(|text| text.lines().any(|line| line.trim() == "user_allow_other"));
    if allowed {
        Ok(())
    } else {
        Err(MountError::AllowOtherForbidden.into())
    }
}

/// Uncovers `point` if its daemon has died. Returns whether it did.
pub fn clear_dead_mount(point: &Path) -> Result<bool> {
    let mut cleared = false;
    while mount::mounts()
        .context("cannot read the mount table")?
        .iter()
        .any(|mount| mount.point == point && mount.is_dead())
    {
        nested::uncover(point).context(format_args!(
            "cannot clear the dead mount at {}",
            escape(point)
        ))?;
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
    for mount in mount::mounts().context("cannot read the mount table")? {
        let (place, store) = (escape(&mount.point), Layout::new(&mount.store));
        if mount.point == point && !store.exists() {
            // Its store was erased, so it refuses every change. Mounting again is the cure.
            nested::uncover(point).context(format_args!("cannot uncover {place}"))?;
        } else if mount.point == point
            || store
                .identity()
                .is_some_and(|identity| identity.path == root)
        {
            return Err(MountError::AlreadyMounted {
                root: root.into(),
                place: quoted(&mount.point),
            }
            .into());
        } else if is_home && nested::lies_apart(root, &mount.point) {
            continue;
        } else if [root, point].iter().any(|dir| {
            dir.starts_with(&mount.point)
                && !(store.is_home() && nested::lies_apart(&mount.point, dir))
        }) {
            return Err(MountError::AlreadyCovered {
                root: root.into(),
                place: (&mount.point).into(),
            }
            .into());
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
    let holders = Views::of_bare(root).lock_holders();
    let named = holders.iter().map(|(process, file)| {
        format!(
            "pid {} {} ({})",
            process.pid,
            escape(&process.name),
            escape(file)
        )
    });
    if holders.is_empty() {
        Ok(())
    } else {
        Err(MountError::LocksHeld {
            holders: named.collect::<Vec<_>>().join("; "),
        }
        .into())
    }
}

pub fn lock_store(layout: &Layout) -> Result<File> {
    crate::wait::during("another process to let go of the store", || {
        wait_for_store(layout)
    })
}

fn wait_for_store(layout: &Layout) -> Result<File> {
    let began = Instant::now();
    loop {
        if let Some(lock) = layout.try_lock().context(format_args!(
            "cannot lock the store at {}",
            escape(&layout.dir)
        ))? {
            return Ok(lock);
        }
        if began.elapsed() > LOCK_PATIENCE
            || protocol::connect(layout).is_ok_and(|_| began.elapsed() > Duration::from_secs(2))
        {
            return Err(MountError::StoreInUse {
                store: (&layout.dir).into(),
            }
            .into());
        }
        std::thread::sleep(Duration::from_millis(10));
    }
}
