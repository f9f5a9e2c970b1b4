//! History at one instant, as a tree.

use std::borrow::Cow;
use std::ffi::OsStr;

use super::History;
use crate::error::Result;
use crate::store::{Instant, Layout, Seq};
use crate::sys::{Ino, RelPath, Timestamp};
use crate::tree::{
    Contents, Doubt, Extras, Mismatch, Names, Node, OpenFile, OrDoubt, Recipe, Stay, Storage, Tree,
};

#[derive(Clone, Copy)]
pub struct Past<'a> {
    history: &'a History,
    at: Instant,
}

impl History {
    pub fn at(&self, at: Instant) -> Past<'_> {
        Past { history: self, at }
    }

    /// Whether a live node has the contents and attributes that `want` had.
    pub fn equals_live(&self, want: &Node, live: &Node) -> OrDoubt<bool> {
        let mismatch = self.at(want.at).mismatch(want, (self.files(), live))?;
        Ok(mismatch.is_none())
    }

    /// The history in the store that the directory `top` had before this history began.
    pub fn preceded_by(self, store: &Layout, top: &RelPath) -> Result<Self> {
        let start = StartOfHistory {
            history: self,
            top: top.clone(),
        };
        Self::over(store, Box::new(start), Timestamp::now())
    }
}

impl Past<'_> {
    fn shares_history_with(&self, other: &dyn Tree) -> bool {
        std::ptr::addr_eq(self.history, other.storage())
    }

    /// Whether the two are one directory throughout, of which every change was recorded.
    fn is_recorded_between(&self, early: &Node, late: &Node) -> Result<bool> {
        let holds_it = |stay: &Stay| {
            stay.path == late.path
                && stay.after <= late.at.seq
                && (stay.before > late.at.seq || stay.before == Seq::END)
        };
        let has_gap = self.history.gaps.iter().any(|gap| {
            gap.to > early.at.time && gap.from < late.at.time && !gap.cause.is_partial()
        });
        Ok(!has_gap && self.history.trail_of(early)?.stays.iter().any(holds_it))
    }
}

impl Tree for Past<'_> {
    fn node(&self, path: &RelPath) -> OrDoubt<Option<Node>> {
        self.history.node(path, self.at)
    }

    fn child(&self, dir: &Node, name: &OsStr) -> OrDoubt<Option<Node>> {
        self.history.child(dir, name)
    }

    fn names(&self, dir: &Node) -> OrDoubt<Names> {
        self.history.candidates(dir)
    }

    fn extras(&self, node: &Node) -> OrDoubt<Extras> {
        self.history.extras_of(node)
    }

    fn recipe(&self, file: &Node) -> OrDoubt<Recipe> {
        self.history.recipe(file, None)
    }

    fn storage(&self) -> &dyn Storage {
        self.history
    }

    fn listing_doubt(&self, dir: &Node) -> Result<Option<Doubt>> {
        self.history.directory_doubt(dir)
    }

    fn differing_names(&self, dir: &Node, (tree, other): (&dyn Tree, &Node)) -> OrDoubt<Names> {
        let [early, late] = Node::in_order(dir, other);
        if self.shares_history_with(tree) && self.is_recorded_between(early, late)? {
            return Ok(self.history.touched(early)?);
        }
        Ok(&self.names(dir)? | &tree.names(other)?)
    }

    fn mismatch(
        &self,
        node: &Node,
        (tree, other): (&dyn Tree, &Node),
    ) -> OrDoubt<Option<Mismatch>> {
        if self.shares_history_with(tree) {
            self.history.mismatch(node, other)
        } else {
            crate::tree::mismatch_by_reading((self, node), (tree, other))
        }
    }
}

/// A directory as it was when a history began. To an earlier history of it, that is the live tree.
struct StartOfHistory {
    history: History,
    top: RelPath,
}

impl StartOfHistory {
    fn past(&self) -> Past<'_> {
        self.history.at(self.history.base.start)
    }

    /// The node as the later history has it.
    fn recorded(&self, path: &RelPath) -> OrDoubt<Option<Node>> {
        self.past().node(&self.top.join(path.as_path()))
    }

    fn recorded_as(&self, node: &Node) -> OrDoubt<Node> {
        Ok(self.recorded(&node.path)?.ok_or(Doubt::Changing)?)
    }
}

impl Tree for StartOfHistory {
    fn node(&self, path: &RelPath) -> OrDoubt<Option<Node>> {
        let Some(node) = self.recorded(path)? else {
            return Ok(None);
        };
        let mut meta = node.meta;
        if path.is_root() {
            meta.ino = Ino::ROOT;
        }
        // Later changes to a directory's entries have moved its times, and left no record of its own.
        if meta.is_dir() && meta.ctime > node.at.time {
            meta.mtime = self.history.mtime_of_dir(&node)?;
            meta.ctime = Timestamp::saturating(meta.mtime);
        }
        Ok(Some(Node::new(path.clone(), node.at, meta)))
    }

    fn names(&self, dir: &Node) -> OrDoubt<Names> {
        let Some(dir) = self.recorded(&dir.path)?.filter(|dir| dir.is_dir()) else {
            return Ok(Names::new());
        };
        let mut names = self.past().names(&dir)?;
        names.retain(|name| !matches!(self.past().child(&dir, name), Ok(None)));
        Ok(names)
    }

    fn extras(&self, node: &Node) -> OrDoubt<Extras> {
        self.past().extras(&self.recorded_as(node)?)
    }

    fn recipe(&self, file: &Node) -> OrDoubt<Recipe> {
        Ok(Recipe::of_live(file))
    }

    fn storage(&self) -> &dyn Storage {
        self
    }
}

impl Storage for StartOfHistory {
    fn open(&self, base: &Node) -> OrDoubt<Box<dyn OpenFile + '_>> {
        let recipe = self.past().recipe(&self.recorded_as(base)?)?;
        Ok(Box::new(Contents::of(&self.history, Cow::Owned(recipe))))
    }
}
