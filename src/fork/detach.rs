//! Cuts a plain copy of a tree off from the live worktrees.
//!
//! Git's records name worktrees by absolute paths. In a copy, `git worktree remove` would delete a live
//! one, and a commit in a copied worktree would move the live branch.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::listing::is_worktree_pointer;
use crate::error::{Context, Result};
use crate::location::paths_in;
use crate::policy::git_files;
use crate::sys::{self, RelPath, escape};

/// `copy` is one of the directory `origin`, and `dot_gits` are all that is called `.git` in it. A worktree
/// that was copied with its repository is joined to the copy. Returns the worktrees that are plain files now.
pub fn detach_worktrees(origin: &Path, copy: &Path, dot_gits: &[RelPath]) -> Result<Vec<RelPath>> {
    let leads_to = |file: &Path| -> Option<PathBuf> {
        let was_in = origin.join(file.parent()?.strip_prefix(copy).ok()?);
        let target = git_files::pointer(&was_in, &std::fs::read(file).ok()?);
        let copied = copy.join(target.strip_prefix(origin).ok()?);
        // A symlink on the way could lead out of the copy.
        (copied.canonicalize().ok()? == copied).then_some(copied)
    };
    let write = |file: &Path, start: &[u8], path: &Path| {
        std::fs::write(file, [start, path.as_os_str().as_bytes(), b"\n"].concat())
    };
    let dot_gits = dot_gits.iter().map(|it| (it, copy.join(it.as_path())));
    let (dirs, files): (Vec<_>, Vec<_>) = dot_gits
        .filter(|it| !it.1.is_symlink())
        .partition(|it| it.1.is_dir());
    let (mut joined, mut plain) = (Vec::new(), Vec::new());
    for (path, file) in files {
        if !std::fs::read(&file).is_ok_and(|contents| is_worktree_pointer(&contents)) {
            continue;
        }
        let own = leads_to(&file).filter(|own| leads_to(&own.join("gitdir")) == Some(file.clone()));
        let done = match &own {
            Some(own) => {
                write(&file, b"gitdir: ", own).and_then(|()| write(&own.join("gitdir"), b"", &file))
            }
            None => std::fs::remove_file(&file),
        };
        done.context(format_args!("cannot change {}", escape(&file)))?;
        plain.extend(own.is_none().then(|| path.parent()));
        joined.extend(own);
    }
    let lists = dirs.iter().map(|(_, git)| git.join("worktrees"));
    for own in lists
        .filter(|it| !it.is_symlink())
        .flat_map(|it| paths_in(&it))
    {
        if !joined.contains(&own) {
            sys::remove_tree(&own).context(format_args!("cannot remove {}", escape(&own)))?;
        }
    }
    Ok(plain)
}
