//! Compares two trees, name by name.

use super::change::{Difference, PathChange};
use crate::error::Result;
use crate::sys::RelPath;
use crate::tree::{Doubt, DoubtOrError, Names, Node, OrDoubt, Split, Tree};

/// Says whether a path is left out, with all below it. It is given the directory there, if there is one.
pub type Skip<'a> = &'a dyn Fn(&RelPath, Option<&Node>) -> bool;

/// What differs between a path of one tree and a path of another, and below them. A rename is a
/// deletion and an addition here, since only history can tell that the two are one file.
pub fn changes(
    (before, old): (&dyn Tree, &RelPath),
    (after, new): (&dyn Tree, &RelPath),
    skip: Skip<'_>,
) -> Result<Vec<PathChange>> {
    let mut walk = Walk::new(skip, usize::MAX);
    let nodes = [before.node(old), after.node(new)];
    walk.visit([before, after], new, nodes, true)?;
    Ok(walk.found)
}

/// Collects changes, up to a limit.
pub struct Walk<'a> {
    skip: Skip<'a>,
    limit: usize,
    pub found: Vec<PathChange>,
}

fn directory(node: &Option<Node>) -> Option<&Node> {
    node.as_ref().filter(|node| node.is_dir())
}

impl<'a> Walk<'a> {
    pub fn new(skip: Skip<'a>, limit: usize) -> Self {
        Self {
            skip,
            limit,
            found: Vec::new(),
        }
    }

    pub fn is_full(&self) -> bool {
        self.found.len() >= self.limit
    }

    /// `nodes` are what the two trees have at `path`. With `deep`, it goes on below them.
    pub fn visit(
        &mut self,
        trees: [&dyn Tree; 2],
        path: &RelPath,
        nodes: [OrDoubt<Option<Node>>; 2],
        deep: bool,
    ) -> Result<()> {
        // If a skip came first, a reader could guess the names in a closed directory by excluding them.
        for node in &nodes {
            if let Err(DoubtOrError::Doubt(closed @ Doubt::Closed(_))) = node {
                self.found.push(PathChange::unknown(path, closed.clone()));
                return Ok(());
            }
        }
        if (self.skip)(path, nodes.iter().rev().flatten().find_map(directory)) {
            // A directory that is left out for what it holds may have changed places with a symlink.
            let [before, after] = nodes.map(|node| node.ok().flatten().filter(|it| !it.is_dir()));
            let change = before
                .map(PathChange::deleted)
                .or(after.map(PathChange::added));
            self.found
                .extend(change.filter(|_| !(self.skip)(path, None)));
            return Ok(());
        }
        let [before, after] = nodes;
        let (before, after) = match (before.split()?, after.split()?) {
            (Ok(before), Ok(after)) => (before, after),
            (Err(doubt), _) | (_, Err(doubt)) => {
                self.found.push(PathChange::unknown(path, doubt));
                return Ok(());
            }
        };
        let dirs = [&before, &after].map(|node| directory(node).filter(|_| deep).cloned());
        match (before, after) {
            (Some(before), Some(after)) if before.meta.is_dir() == after.meta.is_dir() => {
                let difference = Difference::of(trees[0].mismatch(&before, (trees[1], &after)))?;
                let change = difference.map(|it| PathChange::of_pair(it, before, after));
                self.found.extend(change);
            }
            (before, after) => {
                self.found.extend(before.map(PathChange::deleted));
                self.found.extend(after.map(PathChange::added));
            }
        }
        self.descend(trees, path, &dirs)
    }

    fn note(&mut self, path: &RelPath, doubt: Option<Doubt>) {
        let change = doubt.map(|doubt| PathChange::unknown(path, doubt));
        self.found.extend(change);
    }

    fn descend(
        &mut self,
        trees: [&dyn Tree; 2],
        path: &RelPath,
        dirs: &[Option<Node>; 2],
    ) -> Result<()> {
        let names = match dirs {
            [Some(before), Some(after)] => {
                let doubt = unseen_departures([(trees[0], before), (trees[1], after)])?;
                self.note(path, doubt);
                trees[0].differing_names(before, (trees[1], after))
            }
            [Some(dir), None] | [None, Some(dir)] => {
                let tree = trees[usize::from(dirs[0].is_none())];
                let doubt = tree.listing_doubt(dir)?;
                let doubt =
                    doubt.filter(|it| matches!(it, Doubt::Entries(_)) || dir.later.changed_beneath);
                self.note(path, doubt);
                tree.names(dir)
            }
            [None, None] => return Ok(()),
        };
        let names = names.split()?.unwrap_or_else(|doubt| {
            self.found.push(PathChange::unknown(path, doubt));
            Names::new()
        });
        for name in names {
            if self.is_full() {
                break;
            }
            let child = |side: usize| match &dirs[side] {
                Some(dir) => trees[side].child(dir, &name),
                None => Ok(None),
            };
            self.visit(trees, &path.join(&name), [child(0), child(1)], true)?;
        }
        Ok(())
    }
}

/// Whether names may have left a directory unseen between the instants of the two trees.
fn unseen_departures(mut sides: [(&dyn Tree, &Node); 2]) -> Result<Option<Doubt>> {
    sides.sort_by_key(|(_, dir)| dir.at);
    let [(tree, early), (_, late)] = sides;
    let doubt = tree.listing_doubt(early)?;
    Ok(doubt.filter(|doubt| matches!(doubt, Doubt::Entries(gap) if gap.from < late.at.time)))
}
