//! The names that hard-linked files have now. Nothing lists them, so directories are searched.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use super::inode::is_shut;
use super::steps::outermost;
use super::{History, Reach, Steps};
use crate::error::Result;
use crate::store::{Instant, Op, StepKind, StepSpan};
use crate::sys::{Ino, Meta, RelPath};
use crate::tree::{Node, Split, Tree};

/// What a search has found.
#[derive(Debug, Default)]
pub struct Links {
    names: HashMap<Ino, BTreeSet<RelPath>>,
    /// A directory of the user's own whose mode kept the search out.
    pub shut: Option<RelPath>,
}

impl Links {
    /// Finds the files that `count` at `tops`, and below those that are marked as deep.
    pub fn find(
        files: &dyn Tree,
        tops: impl IntoIterator<Item = (RelPath, bool)>,
        counts: impl Fn(&Meta) -> bool,
    ) -> Result<Self> {
        let mut links = Self::default();
        for (top, deep) in tops {
            let top = files.node(&top).split()?.ok().flatten();
            let Some(top) = top.filter(|top| deep || !top.meta.is_dir()) else {
                continue;
            };
            files.scan(top, &mut |Node { path, meta, .. }| {
                if is_shut(meta) {
                    links.shut.get_or_insert_with(|| path.clone());
                } else if !meta.is_dir() && counts(meta) {
                    let names = links.names.entry(meta.ino).or_default();
                    names.insert(path.clone());
                }
            })?;
        }
        Ok(links)
    }

    /// Finds the files that had several names at `at`, and have been changed since. Only the name
    /// that was used has a record of that. If there are none, nothing is searched.
    pub fn changed_since(
        history: &History,
        at: Instant,
        tops: impl IntoIterator<Item = (RelPath, bool)>,
    ) -> Result<Self> {
        let mut changed = HashSet::new();
        for ino in history.index.inodes_since(at.seq)? {
            let mut is_first = true;
            let is_changed = history.index.find_change(ino, at.seq, |_, change| {
                // A file that gets its second name later has a record at its first.
                let was_alone = std::mem::take(&mut is_first) && !change.meta.has_other_names();
                if was_alone || change.op == Op::Born || change.is_death() {
                    return Some(false);
                }
                // Without xattrs, it is the record of new times or of one more link.
                let is_altered =
                    change.op == Op::Attr && (change.xattrs.is_some() || change.unseen.is_some());
                (is_altered || change.op == Op::Data).then_some(true)
            })?;
            changed.extend((is_changed == Some(true)).then_some(ino));
        }
        if changed.is_empty() {
            return Ok(Self::default());
        }
        Self::find(history.files(), tops, |meta| changed.contains(&meta.ino))
    }

    pub fn of(&self, ino: Ino) -> impl Iterator<Item = &RelPath> {
        self.names.get(&ino).into_iter().flatten()
    }

    pub fn all(&self) -> impl Iterator<Item = &RelPath> {
        self.names.values().flatten()
    }
}

impl Steps<'_> {
    /// The step's reach, and the other names in the same project of the files that it wrote to. It
    /// changed those too, although no record names them.
    pub fn reach_through_links(self, span: &StepSpan, scope: &[RelPath]) -> Result<Vec<Reach>> {
        let mut reach = self.reach(span, scope)?;
        let mut written: BTreeMap<RelPath, Meta> = BTreeMap::new();
        self.index.of_step_near(span, scope, |entry| {
            let linked = entry.change().filter(|change| {
                matches!(change.op, Op::Data | Op::Attr)
                    && change.meta.has_other_names()
                    && !change.class.is_regenerable()
                    && change.path.within_any(scope)
            });
            written.extend(linked.map(|change| (change.path.clone(), change.meta)));
            Ok(())
        })?;
        if written.is_empty() {
            return Ok(reach);
        }
        // A restore writes to a file only if it covers all of its names, in whatever project.
        let project_of = |path: &RelPath| match scope.iter().find(|top| path.within(top)) {
            Some(top) if span.step.kind != StepKind::Command => top.clone(),
            _ => self.history.repositories().project_of(path),
        };
        let by_path: HashMap<&RelPath, &Reach> = reach.iter().map(|it| (&it.path, it)).collect();
        let mut projects: BTreeMap<RelPath, HashMap<Ino, (Meta, &Reach)>> = BTreeMap::new();
        for (path, meta) in written {
            if let Some(own) = path.ancestors().find_map(|above| by_path.get(&above)) {
                let files = projects.entry(project_of(&path)).or_default();
                files.insert(meta.ino, (meta, own));
            }
        }
        let mut others = Vec::new();
        for (project, files) in projects {
            let links = Links::find(self.history.files(), [(project.clone(), true)], |meta| {
                files.contains_key(&meta.ino)
            })?;
            for (meta, own) in files.values() {
                for name in links.of(meta.ino) {
                    let then = self.history.node(name, own.before).split()?;
                    if matches!(then, Ok(Some(node)) if node.meta.same_inode(meta))
                        && name.within_any(scope)
                        && project_of(name) == project
                    {
                        others.push(Reach {
                            path: name.clone(),
                            deep: false,
                            ..(*own).clone()
                        });
                    }
                }
            }
        }
        reach.extend(others);
        Ok(outermost(reach))
    }
}
