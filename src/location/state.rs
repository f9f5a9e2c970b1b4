//! The directory of a user's stores, and how it outlives a recursive delete of the home.
//!
//! An ordinary user's has mode 0300. Names that are known still open, but nothing can list it, so
//! nothing that walks the home finds the stores. No mode stops root, whose stores lie outside the home.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs;
use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use crate::sys;

/// Has the names in the directory, a line each.
const NAMES: &str = "names";
const SHELTERED: u32 = 0o300;

pub fn state_dir() -> PathBuf {
    sys::xdg_dir("XDG_STATE_HOME", ".local/state").join("overlayctl")
}

/// Where root's stores go in place of the state directory, if that is in the home. It must be on
/// the same file system: in a container, the home may be all that is kept.
pub fn roots_dir() -> Option<PathBuf> {
    let home = sys::home();
    let (above, name) = home
        .parent()
        .zip(home.file_name())
        .filter(|_| sys::is_root() && state_dir().starts_with(&home))?;
    let above = above.parent().map_or(Path::new("/var/lib"), |_| above);
    let meta = above
        .metadata()
        .ok()
        .filter(|meta| meta.uid() == 0 && meta.mode() & 0o022 == 0)?;
    let dir = above.join(format!("overlayctl-{}", name.display()));
    (dir.exists()
        || home
            .metadata()
            .is_ok_and(|home| home.uid() == 0 && home.dev() == meta.dev()))
    .then_some(dir)
}

fn recorded(dir: &Path) -> BTreeSet<OsString> {
    fs::read_to_string(dir.join(NAMES))
        .unwrap_or_default()
        .lines()
        .map(OsString::from)
        .collect()
}

fn listed(dir: &Path) -> impl Iterator<Item = OsString> {
    fs::read_dir(dir)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.file_name())
}

/// The stores in a directory, and the symlinks that lead to those elsewhere. Some may be gone.
pub fn entries(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let (names, dir): (BTreeSet<OsString>, _) =
        (listed(dir).chain(recorded(dir)).collect(), dir.to_owned());
    names.into_iter().map(move |name| dir.join(name))
}

/// Notes a new name in the state directory, and those that are there unnoted.
pub fn note(entry: &Path) -> std::io::Result<()> {
    let (Some(dir), Some(name)) = (entry.parent(), entry.file_name()) else {
        return Ok(());
    };
    let new: BTreeSet<OsString> = &listed(dir).chain([name.to_owned()]).collect() - &recorded(dir);
    let lines: String = new
        .iter()
        .filter_map(|name| name.to_str())
        .filter(|name| *name != NAMES)
        .map(|name| format!("{name}\n"))
        .collect();
    if lines.is_empty() {
        return Ok(());
    }
    let mut file = fs::File::options()
        .append(true)
        .create(true)
        .open(dir.join(NAMES))?;
    file.write_all(lines.as_bytes())
        .and_then(|()| file.sync_all())
}

/// If the store is in the state directory, hides that from whatever walks the home.
pub fn shelter(store: &Path) {
    let dir = state_dir();
    if store.parent() == dir.canonicalize().ok().as_deref() {
        let sheltered = note(store)
            .and_then(|()| fs::set_permissions(&dir, PermissionsExt::from_mode(SHELTERED)));
        _ = sheltered.inspect_err(
            |err| tracing::warn!(%err, "cannot keep a recursive delete from the store"),
        );
    }
}

/// Once the last store has gone, the directory is an ordinary one again.
pub fn unshelter_if_empty() {
    let dir = state_dir();
    if !entries(&dir).any(|entry| entry.join("format").exists() && !entry.is_symlink()) {
        _ = fs::set_permissions(dir, PermissionsExt::from_mode(0o700));
    }
}
