//! How one path differs between two trees.

use crate::error::Result;
use crate::history::{History, RegenerableTrees, Selection};
use crate::sys::RelPath;
use crate::tree::{Doubt, Mismatch, Node, OrDoubt, Split};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Difference {
    Added,
    Deleted,
    /// Contents, link target or type.
    Modified,
    /// Only mode, owner or xattrs.
    Attributes,
    /// `before.path` says from where.
    Renamed {
        modified: bool,
    },
    Unknown(Doubt),
}

impl Difference {
    /// Of two nodes at one path. `None` if they are the same.
    pub(super) fn of(mismatch: OrDoubt<Option<Mismatch>>) -> Result<Option<Self>> {
        Ok(match mismatch.split()? {
            Ok(None) => None,
            Ok(Some(Mismatch::Contents)) => Some(Self::Modified),
            Ok(Some(Mismatch::Attributes)) => Some(Self::Attributes),
            Err(doubt) => Some(Self::Unknown(doubt)),
        })
    }
}

#[derive(Debug, Clone)]
pub struct PathChange {
    pub path: RelPath,
    pub difference: Difference,
    pub before: Option<Node>,
    pub after: Option<Node>,
}

impl PathChange {
    pub fn added(node: Node) -> Self {
        Self {
            path: node.path.clone(),
            difference: Difference::Added,
            before: None,
            after: Some(node),
        }
    }

    /// `after` has the path.
    pub(super) fn of_pair(difference: Difference, before: Node, after: Node) -> Self {
        Self {
            difference,
            before: Some(before),
            ..Self::added(after)
        }
    }

    /// From one version of a file to another, whatever their paths. `None` if they are the same.
    pub fn between(
        history: &History,
        before: Option<Node>,
        after: Option<Node>,
    ) -> Result<Option<Self>> {
        let (before, after) = match (before, after) {
            (Some(before), Some(after)) => (before, after),
            (before, after) => return Ok(before.map(Self::deleted).or(after.map(Self::added))),
        };
        let difference = Difference::of(history.mismatch(&before, &after))?;
        Ok(difference.map(|difference| Self::of_pair(difference, before, after)))
    }

    pub fn deleted(node: Node) -> Self {
        Self {
            path: node.path.clone(),
            difference: Difference::Deleted,
            before: Some(node),
            after: None,
        }
    }

    /// All that has changed in a directory that the reader could not look into is that directory's change.
    pub(super) fn unknown(path: &RelPath, doubt: Doubt) -> Self {
        let path = match &doubt {
            Doubt::Closed(dir) => dir.clone(),
            _ => path.clone(),
        };
        Self {
            path,
            difference: Difference::Unknown(doubt),
            before: None,
            after: None,
        }
    }

    pub(super) fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.before.iter().chain(&self.after)
    }

    pub fn is_dir(&self) -> bool {
        self.nodes().next().is_some() && self.nodes().all(|node| node.meta.is_dir())
    }

    /// Whether it is a regular file before and after.
    pub fn is_edit(&self) -> bool {
        self.nodes().filter(|node| node.is_file()).count() == 2
    }

    /// The permissions of a file before and after, if they differ.
    pub fn modes(&self) -> Option<[u32; 2]> {
        let [old, new] = [self.before.as_ref()?, self.after.as_ref()?].map(|it| it.meta.perm());
        (old != new && self.is_edit()).then_some([old, new])
    }

    pub fn is_unknown(&self) -> bool {
        matches!(self.difference, Difference::Unknown(_))
    }

    /// The path, and for a rename the one that it had before.
    pub fn paths(&self) -> impl Iterator<Item = &RelPath> {
        self.before
            .iter()
            .map(|node| &node.path)
            .filter(|old| **old != self.path)
            .chain([&self.path])
    }

    /// The same change under other names. It is only good for rendering.
    pub fn renamed(&self, name: impl Fn(&RelPath) -> RelPath) -> Self {
        let mut change = self.clone();
        change.path = name(&self.path);
        for node in change.before.iter_mut().chain(&mut change.after) {
            node.path = name(&node.path);
        }
        change
    }

    /// Whether either end of it is in the selection.
    pub fn lies_in(&self, selection: &Selection) -> bool {
        let objects = selection.shared_objects.as_ref();
        let is_new_object =
            self.before.is_none() && objects.is_some_and(|objects| self.path.within(objects));
        !is_new_object && self.paths().any(|path| selection.contains(path))
    }

    /// The regenerable tree that it lies in. What was moved into one, or out of one, does not.
    pub fn regenerable_tree(&self, trees: &mut RegenerableTrees<'_>) -> Option<RelPath> {
        let tree_of = |node: &Node| match node.meta.is_dir() {
            true => trees.holding(&node.path, node.at),
            false => trees.holding(&node.path.parent(), node.at),
        };
        self.nodes().map(tree_of).reduce(Option::and)?
    }

    /// Whether it is to a git index, and leaves what is staged as it was.
    pub fn refreshes_index(&self, history: &History) -> bool {
        let nodes = self.before.as_ref().zip(self.after.as_ref());
        nodes.is_some_and(|(before, after)| {
            crate::history::stage_the_same(
                (&history.at(before.at), before),
                (&history.at(after.at), after),
            )
        })
    }

    /// A change that an earlier snapshot worked out, as `history` has it.
    pub fn afresh(self, history: &History) -> Result<Self> {
        let again = |node: Option<Node>| {
            node.map_or(Ok(None), |node| {
                history.node(&node.path, node.at).or_refuse(&node.path)
            })
        };
        Ok(Self {
            before: again(self.before)?,
            after: again(self.after)?,
            ..self
        })
    }
}
