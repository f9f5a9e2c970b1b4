//! One read-only interface to a directory tree, whenever it was and wherever it is kept.
//!
//! A tree answers "what was at this path?" with a node, with nothing, or with a `Doubt` that says
//! why it cannot tell. Invariant: it never guesses.

mod contents;
mod doubt;
mod files;
mod node;
mod recipe;

use std::collections::{BTreeSet, VecDeque};
use std::ffi::{OsStr, OsString};

use crate::error::Result;
use crate::store::Instant;
use crate::sys::{Kind, RelPath};

pub use contents::{Contents, OpenFile, Storage, joined};
pub use doubt::{Doubt, DoubtOrError, OrDoubt, Split, failure};
pub use files::{LiveFiles, OnDisk};
pub use node::{Extras, NOW, Node, Stay, Trail};
pub use recipe::{Blob, Recipe, RecipeBuilder};

/// A longer file is summarised, not compared line by line.
pub const LONGEST_TEXT: u64 = 8 << 20;

pub type Names = BTreeSet<OsString>;

/// How two nodes differ. Times do not count, and neither does writing the same bytes again.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mismatch {
    /// Bytes, link target or type.
    Contents,
    /// Only mode, owner or xattrs.
    Attributes,
}

/// No method follows a symlink. A node is only good for the tree that it came from.
pub trait Tree {
    /// What is at `path`, if anything.
    fn node(&self, path: &RelPath) -> OrDoubt<Option<Node>>;

    /// Every name that `dir` may hold. `child` says which it does.
    fn names(&self, dir: &Node) -> OrDoubt<Names>;

    fn extras(&self, node: &Node) -> OrDoubt<Extras>;

    /// Where the bytes of a regular file are.
    fn recipe(&self, file: &Node) -> OrDoubt<Recipe>;

    /// What its recipes are read from.
    fn storage(&self) -> &dyn Storage;

    fn child(&self, dir: &Node, name: &OsStr) -> OrDoubt<Option<Node>> {
        self.node(&dir.path.join(name))
    }

    /// Why `names` may lack some that the directory had.
    fn listing_doubt(&self, _dir: &Node) -> Result<Option<Doubt>> {
        Ok(None)
    }

    /// The names at or below which `dir` may differ from a directory of another tree. Two instants
    /// of one history know that without listing either.
    fn differing_names(&self, dir: &Node, other: (&dyn Tree, &Node)) -> OrDoubt<Names> {
        Ok(&self.names(dir)? | &other.0.names(other.1)?)
    }

    /// `None` if `node` is the same as a node of another tree.
    fn mismatch(&self, node: &Node, other: (&dyn Tree, &Node)) -> OrDoubt<Option<Mismatch>> {
        mismatch_by_reading((self, node), other)
    }

    fn contents<'a>(&'a self, recipe: &'a Recipe) -> Contents<'a> {
        Contents::new(self.storage(), recipe)
    }

    /// The whole of a file, or `None` if it is longer than `limit`.
    fn bytes(&self, file: &Node, limit: u64) -> OrDoubt<Option<Vec<u8>>> {
        if file.meta.size > limit {
            return Ok(None);
        }
        let recipe = self.recipe(file)?;
        let mut bytes = vec![0; recipe.size as usize];
        self.contents(&recipe).read(0, &mut bytes)?;
        Ok(Some(bytes))
    }

    /// A file's text or a symlink's target. `None` for anything else, and for what is binary or too long.
    fn text(&self, node: &Node) -> OrDoubt<Option<Vec<u8>>> {
        Ok(match node.meta.kind() {
            Kind::File => self
                .bytes(node, LONGEST_TEXT)?
                .filter(|bytes| !bytes.contains(&0)),
            Kind::Symlink => self.extras(node)?.link,
            _ => None,
        })
    }

    /// Visits everything at and below `top`, nearest first. What is in doubt is passed over.
    fn scan(&self, top: Node, each: &mut dyn FnMut(&Node)) -> Result<()> {
        each(&top);
        let mut dirs = VecDeque::from_iter(top.meta.is_dir().then_some(top));
        while let Some(dir) = dirs.pop_front() {
            for name in self.names(&dir).split()?.unwrap_or_default() {
                if let Ok(Some(child)) = self.child(&dir, &name) {
                    each(&child);
                    dirs.extend(child.meta.is_dir().then_some(child));
                }
            }
        }
        Ok(())
    }
}

/// Finds paths in the trees of one history. It remembers the directory of the last, since neighbours come in a row.
#[derive(Default)]
pub struct Lookup(Option<(RelPath, Instant, Option<Node>)>);

impl Lookup {
    /// `tree` is that of the instant `at`.
    pub fn node(&mut self, tree: &dyn Tree, path: &RelPath, at: Instant) -> OrDoubt<Option<Node>> {
        if path.is_root() {
            return tree.node(path);
        }
        let parent = path.parent();
        let dir = match self.0.take() {
            Some((known, then, dir)) if known == parent && then == at => dir,
            _ => tree.node(&parent)?.filter(Node::is_dir),
        };
        let (.., dir) = self.0.insert((parent, at, dir));
        dir.as_ref()
            .map_or(Ok(None), |dir| tree.child(dir, path.name()))
    }
}

pub fn mismatch_by_reading(
    (own, node): (&(impl Tree + ?Sized), &Node),
    (tree, other): (&dyn Tree, &Node),
) -> OrDoubt<Option<Mismatch>> {
    let same_bytes = || {
        let (mine, theirs) = (own.recipe(node)?, tree.recipe(other)?);
        own.contents(&mine).is_start_of(&mut tree.contents(&theirs))
    };
    let extras = || Ok([own.extras(node)?, tree.extras(other)?]);
    mismatch_by([node, other], same_bytes, extras)
}

/// `Tree::mismatch`, given ways to compare the bytes and to get the extras. Each is used only if needed.
pub fn mismatch_by(
    nodes: [&Node; 2],
    same_bytes: impl FnOnce() -> OrDoubt<bool>,
    extras: impl FnOnce() -> OrDoubt<[Extras; 2]>,
) -> OrDoubt<Option<Mismatch>> {
    let [one, other] = nodes.map(|node| &node.meta);
    if (one.kind(), one.rdev) != (other.kind(), other.rdev)
        || (one.is_file() && (one.size != other.size || !same_bytes()?))
    {
        return Ok(Some(Mismatch::Contents));
    }
    let [own, theirs] = extras()?;
    if own.link != theirs.link {
        return Ok(Some(Mismatch::Contents));
    }
    let differs = nodes[0].permissions() != nodes[1].permissions() || own.xattrs != theirs.xattrs;
    Ok(differs.then_some(Mismatch::Attributes))
}
