//! Where the two programs are. Root runs copies: those that `cargo install` puts into a home are its
//! owner's to replace, and go when the home is wiped.

use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::store::layout::remove_if_present;
use crate::sys;

const SYSTEM_BIN: &str = "/usr/local/bin";
/// This file says that the copies were made here, and so may be removed.
const MARK: &str = "/var/lib/overlayctl/installed-programs";
const NAMES: [&str; 2] = ["overlayd", "overlayctl"];

/// `overlayd` or `overlayctl`, which are installed side by side.
pub fn program(name: &str) -> PathBuf {
    std::env::current_exe()
        .ok()
        .map(|own| own.with_file_name(name))
        .filter(|path| path.exists())
        .unwrap_or_else(|| name.into())
}

/// Starts `overlayd` as one of the processes that RewindFS itself needs.
pub fn in_role(program: &Path, role: &str) -> Command {
    let mut command = Command::new(program);
    command.args(["--role", role]);
    command.stdin(Stdio::null()).stdout(Stdio::null());
    command
}

/// This very program, even if its file has been replaced or lies under the mount.
pub fn own_program(role: &str) -> Command {
    let mut command = in_role("/proc/self/exe".as_ref(), role);
    command.arg0("overlayd");
    command
}

/// Whether nobody but root can change what this path runs.
fn is_roots_alone(program: &Path) -> bool {
    let is_safe = |path: &Path| {
        path.metadata().is_ok_and(|meta| {
            meta.uid() == 0
                && (meta.mode() & 0o022 == 0 || (meta.is_dir() && meta.mode() & sys::S_ISVTX != 0))
        })
    };
    // Root's own home may be the one that is covered.
    program
        .canonicalize()
        .is_ok_and(|path| path.ancestors().all(is_safe) && !path.starts_with("/root"))
}

/// Whether a supervisor starts its workers from this path, so that an upgrade reaches them. A program
/// under the mount could not be started while no worker serves it.
pub fn may_start_workers(program: &Path, point: &Path, serves_another: bool) -> bool {
    !program.starts_with(point) && (!serves_another || is_roots_alone(program))
}

/// Whether this is the copy that `install` has made.
pub fn is_roots_copy(program: &Path) -> bool {
    program.parent() == Some(SYSTEM_BIN.as_ref()) && Path::new(MARK).exists()
}

/// The program for a system unit, once `install` has run.
pub fn for_system(name: &str) -> PathBuf {
    Some(program(name))
        .filter(|own| is_roots_alone(own))
        .unwrap_or_else(|| Path::new(SYSTEM_BIN).join(name))
}

/// Returns whether it had to copy anything.
pub fn install() -> io::Result<bool> {
    let mut has_copied = false;
    for (own, copy) in NAMES.map(|name| (program(name), for_system(name))) {
        if own == copy {
            continue;
        }
        let bytes = std::fs::read(&own)?;
        if std::fs::read(&copy).is_ok_and(|old| old == bytes) {
            continue;
        }
        std::fs::create_dir_all(SYSTEM_BIN)?;
        std::fs::create_dir_all(crate::location::SYSTEM_STATE)?;
        std::fs::write(MARK, "")?;
        crate::store::layout::replace_file(&copy, &bytes)?;
        std::fs::set_permissions(&copy, PermissionsExt::from_mode(0o755))?;
        has_copied = true;
    }
    Ok(has_copied)
}

pub fn uninstall() -> io::Result<()> {
    if Path::new(MARK).exists() {
        NAMES
            .iter()
            .try_for_each(|name| remove_if_present(&Path::new(SYSTEM_BIN).join(name)))?;
    }
    remove_if_present(MARK.as_ref())
}
