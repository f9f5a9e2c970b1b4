//! Follows a path backward: what it was called before it, or a directory above it, was renamed.

use super::Renames;
use crate::error::Result;
use crate::store::{Instant, Op, PathId, Seq};
use crate::sys::RelPath;
use crate::tree::Split;

/// The names that some paths have had, each with the last position at which it held.
#[derive(Debug, Default, Clone)]
pub struct FormerNames(
    Vec<(RelPath, Seq)>,
    std::sync::OnceLock<rustc_hash::FxHashSet<RelPath>>,
);

impl FormerNames {
    pub fn only(paths: impl IntoIterator<Item = RelPath>) -> Self {
        let names = paths.into_iter().map(|path| (path, Seq::END));
        Self(names.collect(), Default::default())
    }

    /// Whether `path` lies within one of them.
    pub fn cover(&self, path: &RelPath) -> bool {
        if self.0.len() <= 16 {
            return path.within_any(self.all());
        }
        let names = self.1.get_or_init(|| self.all().cloned().collect());
        path.ancestors()
            .chain([RelPath::root()])
            .any(|above| names.contains(&above))
    }

    pub fn all(&self) -> impl Iterator<Item = &RelPath> {
        self.since(Seq(0))
    }

    /// The names that were still in use at `seq`, or came into use later.
    pub fn since(&self, seq: Seq) -> impl Iterator<Item = &RelPath> {
        let in_use = self.0.iter().filter(move |(_, until)| *until >= seq);
        in_use.map(|(path, _)| path)
    }
}

/// A rename that brought something to a path.
struct Arrival {
    seq: Seq,
    /// What the path was called before it.
    from: RelPath,
    is_of_directory: bool,
}

impl Renames<'_> {
    /// The renames to `path` or to a directory above it between two positions, newest first.
    fn arrivals(self, path: &RelPath, after: Seq, before: Seq) -> Result<Vec<Arrival>> {
        let (mut id, mut arrivals) = (PathId::ROOT, Vec::new());
        for name in path.names() {
            let Some(child) = self.index.child_id(id, name)? else {
                break;
            };
            id = child;
            for entry in self.index.at_path(id, after, before)? {
                if let Some(change) = entry.change()
                    && let Op::MovedIn { from, .. } = &change.op
                    && let Some(from) = path.rebased(&change.path, from)
                    && (change.meta.is_dir() || change.path == *path)
                {
                    arrivals.push(Arrival {
                        seq: entry.seq,
                        from,
                        is_of_directory: change.meta.is_dir(),
                    });
                }
            }
        }
        arrivals.sort_by_key(|arrival| std::cmp::Reverse(arrival.seq));
        Ok(arrivals)
    }

    /// Every name under which `paths` have history after `after`, their present ones included.
    pub fn former_names(self, paths: &[RelPath], after: Seq) -> Result<FormerNames> {
        let mut names = FormerNames::only(paths.iter().cloned()).0;
        let mut known: std::collections::HashMap<RelPath, Seq> = names.iter().cloned().collect();
        let mut next = 0;
        while let Some((path, until)) = names.get(next).cloned() {
            for Arrival { seq, from, .. } in self.arrivals(&path, after, until)? {
                if known.get(&from).is_none_or(|&until| until < seq) {
                    known.insert(from.clone(), seq);
                    names.push((from, seq));
                }
            }
            next += 1;
        }
        Ok(FormerNames(names, Default::default()))
    }

    /// Whether anything has been recorded at or below `path`, under any name that it has had.
    pub fn has_records_of(self, path: &RelPath) -> Result<bool> {
        for (name, _) in self.former_names(std::slice::from_ref(path), Seq(0))?.0 {
            if self.index.path_id(&name)?.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// What the directory that is now at `dir` was called just after `seq`, or if it is younger, at first.
    pub fn directory_origin(self, dir: &RelPath, seq: Seq) -> Result<RelPath> {
        let (mut path, mut before) = (dir.clone(), Seq::END);
        'earlier: loop {
            let arrivals = self.arrivals(&path, seq, before)?;
            for arrival in arrivals.into_iter().filter(|it| it.is_of_directory) {
                // What arrived may have left again, and another directory been made in its place.
                if self.history.trail(&path, arrival.seq)?.home() == Some(dir) {
                    (path, before) = (arrival.from, arrival.seq);
                    continue 'earlier;
                }
            }
            return Ok(path);
        }
    }

    /// Where the file or directory that is now at `path` was at `at`, if that is somewhere else.
    pub fn origin(self, path: &RelPath, at: Instant) -> Result<Option<RelPath>> {
        let names = self.former_names(std::slice::from_ref(path), at.seq)?;
        for (name, _) in names.0.into_iter().skip(1) {
            let Ok(Some(node)) = self.history.node(&name, at).split()? else {
                continue;
            };
            let now = if node.meta.is_dir() {
                self.history.home_of_dir(&node)?
            } else {
                Some(self.whereabouts_at(&name, at.seq, Seq::END)?)
            };
            if now.as_ref() == Some(path) && name != *path {
                return Ok(Some(name));
            }
        }
        Ok(None)
    }
}
