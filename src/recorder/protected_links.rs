//! Has `protect` follow symlinks, as where `~/.ssh` leads into a repository of dotfiles.
//!
//! Changes arrive under a file's real name only, so each link that matters is looked up beforehand.

use std::path::{Component, Path};

use crate::policy::{Action, Rules};
use crate::store::Layout;
use crate::sys::{Cursor, RelPath, RootDir};

/// As many as the kernel follows.
const MOST_LINKS: usize = 40;

/// The real name of `path`, as seen from `dir`. `None` if it leaves the workspace, which is at `root`.
fn resolve(
    cursor: &mut Cursor,
    root: &Path,
    mut dir: RelPath,
    path: &Path,
    links: &mut usize,
) -> Option<RelPath> {
    // Beyond the workspace only names are compared, since the daemon must not reach the tree by its path.
    let mut outside = path.is_absolute().then(std::path::PathBuf::new);
    for part in path.components() {
        if outside.is_none() && part == Component::ParentDir && dir.is_root() {
            outside = Some(root.to_owned());
        }
        if let Some(place) = &mut outside {
            match part {
                Component::ParentDir => _ = place.pop(),
                _ => place.push(part),
            }
            if place == root {
                (outside, dir) = (None, RelPath::root());
            }
            continue;
        }
        dir = match part {
            Component::ParentDir => dir.parent(),
            Component::Normal(name) => match cursor.dir(&dir).and_then(|open| open.read_link(name))
            {
                Ok(target) => {
                    *links = links.checked_sub(1)?;
                    resolve(cursor, root, dir, target.as_ref(), links)?
                }
                Err(_) => dir.join(name),
            },
            _ => dir,
        };
    }
    outside.is_none().then_some(dir)
}

/// Call for a name that may be a symlink. Returns whether more is protected now.
pub fn follow(tree: &RootDir, layout: &Layout, rules: &Rules, path: &RelPath) -> bool {
    let real = || {
        let root = layout.identity()?.path;
        let (cursor, links) = (&mut tree.cursor(), &mut { MOST_LINKS });
        resolve(cursor, &root, RelPath::root(), path.as_path(), links)
    };
    let target = rules.protects_through(path).then(real).flatten();
    target.is_some_and(|target| target != *path && rules.add_link(path.clone(), target))
}

/// Follows the links that anchored patterns name or match. Any other is followed when a program does.
pub fn follow_anchored(tree: &RootDir, layout: &Layout, rules: &Rules) {
    let areas: Vec<RelPath> = rules.areas(Action::Protect).collect();
    for area in areas {
        follow(tree, layout, rules, &area);
        for name in tree.cursor().list(&area).unwrap_or_default() {
            follow(tree, layout, rules, &area.join(name));
        }
    }
}
