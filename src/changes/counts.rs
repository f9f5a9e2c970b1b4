//! Which changes are listed, and how many there are. Nothing else counts changes.

use std::collections::HashSet;
use std::mem::discriminant;

use schemars::JsonSchema;
use serde::Serialize;

use super::change::{Difference, PathChange};
use crate::history::{History, RegenerableTrees};
use crate::sys::RelPath;

/// A deletion of this many files stands out.
pub const LARGE_DELETION: usize = 20;

/// Numbers of paths.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, JsonSchema)]
pub struct Counts {
    pub added: usize,
    /// Also those that were renamed, and those of which it is unknown how they changed.
    pub modified: usize,
    pub deleted: usize,
}

impl Counts {
    pub fn of(changes: &[PathChange]) -> Self {
        let mut counts = Self::default();
        told(changes).for_each(|(change, _)| counts.add(change));
        counts
    }

    /// What a person is told: the inside of a `.git` counts only if all of that is gone.
    pub fn without_git(changes: &[PathChange]) -> Self {
        let is_lost =
            |it: &&PathChange| it.difference == Difference::Deleted && it.path.name() == ".git";
        let lost = Vec::from_iter(changes.iter().filter(is_lost).map(|it| &it.path));
        let mut counts = Self::default();
        for (change, _) in told(changes) {
            if !change.path.in_git_dir() || change.path.within_any(lost.iter().copied()) {
                counts.add(change);
            }
        }
        counts
    }

    /// For a change that `told` gave.
    pub fn add(&mut self, change: &PathChange) {
        *match change.difference {
            Difference::Added => &mut self.added,
            Difference::Deleted => &mut self.deleted,
            _ => &mut self.modified,
        } += 1;
    }

    pub fn total(self) -> usize {
        self.added + self.modified + self.deleted
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Told {
    Listed,
    /// A directory that came or went with its contents goes without saying.
    OnlyCounted,
}

/// The changes that count. What merely moved along with its directory does not, and a path that
/// changed twice in one way, with somebody else's change in between, counts once.
pub fn told(changes: &[PathChange]) -> impl Iterator<Item = (&PathChange, Told)> {
    let parents: HashSet<RelPath> = (changes.iter().flat_map(PathChange::paths))
        .map(RelPath::parent)
        .collect();
    let moved: HashSet<Vec<RelPath>> = (changes.iter().filter(|change| change.is_dir()))
        .map(|change| change.paths().cloned().collect())
        .collect();
    let mut seen = HashSet::new();
    changes.iter().filter_map(move |change| {
        let told = match change.difference {
            Difference::Renamed { modified: false }
                if change.paths().all(|path| path.name() == change.path.name())
                    && moved.contains(&Vec::from_iter(change.paths().map(RelPath::parent))) =>
            {
                return None;
            }
            Difference::Added | Difference::Deleted
                if change.is_dir() && parents.contains(&change.path) =>
            {
                Told::OnlyCounted
            }
            _ => Told::Listed,
        };
        let way = (
            change.paths().next(),
            &change.path,
            discriminant(&change.difference),
        );
        seen.insert(way).then_some((change, told))
    })
}

/// The changes that say something of their own.
pub fn leaves(changes: &[PathChange]) -> impl Iterator<Item = &PathChange> {
    told(changes).filter_map(|(change, told)| (told == Told::Listed).then_some(change))
}

/// Whether a whole `.git` is gone, or many files. What git and build tools clear away in their own trees is no loss.
pub fn is_large_deletion(history: &History, changes: &[PathChange]) -> bool {
    let mut trees = RegenerableTrees::new(history);
    let deleted = || {
        changes
            .iter()
            .filter(|change| change.difference == Difference::Deleted)
    };
    let mut lost = deleted().filter(|change| {
        !change.is_dir()
            && !change.path.in_git_dir()
            && change.regenerable_tree(&mut trees).is_none()
    });
    deleted().any(|change| change.is_dir() && change.path.name() == ".git")
        || lost.nth(LARGE_DELETION - 1).is_some()
}
