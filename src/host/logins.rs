//! No mount may keep its owner from logging in.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::error::MountError;
use crate::error::Result;
use crate::sys;

const SELINUX: &str = "/sys/fs/selinux";

/// Whether `point` holds this user's home, or keys that sshd reads.
fn holds_keys(point: &Path) -> bool {
    let own = sys::user::home_of(sys::uid());
    let is_key_inside = |home: PathBuf| {
        ["authorized_keys", "authorized_keys2"].iter().any(|name| {
            let keys = home.join(".ssh").join(name).canonicalize();
            keys.is_ok_and(|keys| keys.starts_with(point))
        })
    };
    own.as_ref().is_some_and(|home| home.starts_with(point))
        || own
            .into_iter()
            .chain([sys::home(), point.to_owned()])
            .chain(point.ancestors().skip(1).map(Path::to_owned))
            .any(is_key_inside)
}

/// sshd reads a user's keys with root's real id, and the kernel lets that into a mount only with `allow_other`.
pub fn check_sshd_can_enter(point: &Path, allow_other: bool) -> Result<()> {
    let is_ones_own = point.metadata().is_ok_and(|meta| meta.uid() == 0) && sys::is_root();
    if !holds_keys(point) {
        Ok(())
    } else if allow_other || is_ones_own {
        check_selinux(point)
    } else {
        Err(MountError::ShutsSshdOut { root: point.into() }.into())
    }
}

/// SELinux gives every file on FUSE one label, which sshd may read only if a boolean of the policy says so.
pub fn check_selinux(home: &Path) -> Result<()> {
    // A boolean's file has its present value first, and then the pending one.
    let is_on = |name: &str| {
        std::fs::read(Path::new(SELINUX).join(name)).is_ok_and(|value| value.starts_with(b"1"))
    };
    if is_on("enforce") && !is_on("booleans/use_fusefs_home_dirs") {
        Err(MountError::SelinuxShutsSshdOut { root: home.into() }.into())
    } else {
        Ok(())
    }
}
