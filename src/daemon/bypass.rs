//! Binds the directories of `bypass` rules from beneath a home over their places in the mount.
//!
//! The owner of the home chooses these paths, so neither end follows a symlink.

use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use rustix::mount::{MoveMountFlags, OpenTreeFlags, move_mount, open_tree};

use crate::error::{Context, Result};
use crate::sys::{self, RelPath, Tree, mount};

/// Those of `paths` that are directories in `tree`, and are not bound yet.
pub fn unbound(tree: &Tree, point: &Path, mut paths: Vec<RelPath>) -> Vec<RelPath> {
    let table = mount::table("thread-self").unwrap_or_default();
    let is_bound = |path: &RelPath| {
        table
            .iter()
            .any(|entry| entry.point == point.join(path.as_path()))
    };
    paths.retain(|path| tree.cursor().dir(path).is_ok() && !is_bound(path));
    paths
}

pub fn run(point: &Path, paths: &[PathBuf]) -> Result<ExitCode> {
    const DOING: &str = "cannot bind a directory from beneath the mount";
    let real = std::io::stdin()
        .as_fd()
        .try_clone_to_owned()
        .and_then(Tree::new)
        .context(DOING)?;
    let (mut real, mut covered) = (real.cursor(), Tree::open(point).context(DOING)?.cursor());
    for path in paths.iter().filter_map(|path| RelPath::from_path(path)) {
        let mut bind = || {
            let flags = OpenTreeFlags::OPEN_TREE_CLONE
                | OpenTreeFlags::OPEN_TREE_CLOEXEC
                | OpenTreeFlags::AT_EMPTY_PATH
                | OpenTreeFlags::AT_RECURSIVE;
            let copy = open_tree(real.dir(&path)?.0, "", flags)?;
            Ok(move_mount(
                copy,
                "",
                covered.dir(&path)?.0,
                "",
                MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH,
            )?)
        };
        _ = sys::found(bind()).inspect_err(|err| tracing::error!(%err, %path, "{DOING}"));
    }
    Ok(ExitCode::SUCCESS)
}
