//! The repositories inside a fork. Each gets its own copy of its git directory, or is cut off from it.

use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::listing::{Listing, Source};
use super::relocate::{Relocation, replace};
use super::worktree::set_config;
use crate::error::{Context, Result};
use crate::location::absolute;
use crate::policy::git_files;
use crate::sys::{self, Kind, RelPath, RootDir};

/// What everyday commands write in a git directory. Some tools share these by symlinks.
const WRITTEN_BY_GIT: &[&str] = &[
    "HEAD",
    "config",
    "index",
    "logs",
    "modules",
    "objects",
    "packed-refs",
    "refs",
    "reftable",
];

/// Has each `.git` in `tree`, which is a copy of `listing`, lead to the fork's own copy. `modules` are
/// the submodules' directories of the origin and of the fork, if the fork is a linked worktree.
///
/// What leads to a repository outside the origin is taken out, since a commit would change that for
/// both. Returns those paths.
pub fn repoint_repositories(
    (listing, tree): (&Listing, &RootDir),
    relocation: &Relocation,
    modules: Option<[&Path; 2]>,
) -> Result<Vec<RelPath>> {
    let (mut cursor, mut detached) = (tree.cursor(), Vec::new());
    let place = sys::fd_path(tree.as_fd());
    for (path, item) in &listing.items {
        let (is_dot_git, kind) = (path.name() == ".git", item.meta.kind());
        let is_part =
            || path.parent().name() == ".git" && WRITTEN_BY_GIT.iter().any(|it| path.name() == *it);
        let written = match (kind, &item.source) {
            (Kind::File, _) if is_dot_git => std::fs::read(place.join(path.as_path())).ok(),
            (Kind::Symlink, Source::Recorded(parts)) if is_dot_git || is_part() => {
                parts.1.link.clone()
            }
            _ => None,
        };
        let Some(written) = written else { continue };
        let old = git_files::pointer(&relocation.from[0].join(path.parent().as_path()), &written);
        let real = absolute(&old)?;
        let in_modules = modules.and_then(|[from, to]| {
            let rest = old.strip_prefix(from).or(real.strip_prefix(from));
            Some(to.join(rest.ok()?))
        });
        let changed = match in_modules.clone().or_else(|| relocation.rebased(&real)) {
            Some(new) if kind == Kind::File => {
                let pointer = [b"gitdir: ", new.as_os_str().as_bytes(), b"\n"].concat();
                replace(&mut cursor, path, &pointer)
            }
            Some(new) if in_modules.is_some() => {
                replace(&mut cursor, path, new.as_os_str().as_bytes())
            }
            // It has been relocated like any other symlink.
            Some(_) => Ok(()),
            None => {
                detached.push(path.clone());
                std::fs::remove_file(place.join(path.as_path()))
            }
        };
        sys::found(changed).context(format_args!("cannot adapt {path} to the fork"))?;
        if let Some(own) = in_modules.filter(|_| is_dot_git) {
            let dir = relocation.to.join(path.parent().as_path());
            set_config(
                &own.join("config"),
                &["core.worktree".as_ref(), dir.as_os_str()],
            )?;
        }
    }
    Ok(detached)
}
