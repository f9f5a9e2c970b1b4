//! What the planner is given: the trees that versions are wanted from, and the one that is there.

use super::goal::Times;
use super::plan::Mtime;
use crate::error::Result;
use crate::history::History;
use crate::policy::Rules;
use crate::store::Instant;
use crate::sys::RelPath;
use crate::tree::{Extras, Names, Node, OrDoubt, Recipe, Tree};

pub struct Sides<'a> {
    pub wanted: &'a dyn VersionSource,
    pub have: &'a dyn Tree,
    pub times: &'a dyn TimeRule,
    /// Every set of `skip` rules that has been in force since the wanted versions.
    pub skips: &'a [Rules],
    /// The history of `have`, if it has one.
    pub records: Option<&'a History>,
}

/// The wanted trees, and what is known of how the live files came from them. The defaults are for a
/// source that knows nothing of that.
pub trait VersionSource {
    fn tree(&self, at: Instant) -> Box<dyn Tree + '_>;

    /// A name that a wanted inode has in the live files. `likely` is tried first.
    fn home(&self, want: &Node, likely: Option<&Node>) -> OrDoubt<Option<Node>>;

    /// The names at or below which a directory may differ from its home. `None` for any.
    fn touched(&self, dir: &Node) -> OrDoubt<Option<Names>>;

    /// As `Tree::recipe`, without looking for the home again.
    fn recipe(&self, want: &Node, _home: Option<&Node>) -> OrDoubt<Recipe> {
        self.tree(want.at).recipe(want)
    }

    /// As `Tree::extras`, without looking for the home again.
    fn extras(&self, want: &Node, _home: Option<&Node>) -> OrDoubt<Extras> {
        self.tree(want.at).extras(want)
    }

    /// Fails if what is in the node may not be shown.
    fn check_open(&self, _want: &Node) -> OrDoubt<()> {
        Ok(())
    }

    /// The history, if the live files have come from the wanted trees by its records. The daemon can
    /// then put back from it what is another user's.
    fn history(&self) -> Option<&History> {
        None
    }
}

/// A file whose mtime is to be chosen.
#[derive(Clone, Copy)]
pub struct RestoredFile<'a> {
    pub path: &'a RelPath,
    pub want: &'a Node,
    /// The live inode that will serve as it.
    pub now: Option<&'a Node>,
    /// The path will look different.
    pub is_restored: bool,
    /// It has other bytes now.
    pub is_rewritten: bool,
}

/// Chooses mtimes. The defaults are for a rule that knows of no builds.
pub trait TimeRule {
    fn of_file(&self, file: RestoredFile<'_>, times: Times) -> Result<Mtime>;

    /// `is_filled` says that the plan changes something in it.
    fn of_dir(&self, _path: &RelPath, _want: &Node, _is_filled: bool, _: Times) -> Result<Mtime> {
        Ok(Mtime::Leave)
    }

    /// Whether the files in a directory that is moved back can be left with their times.
    fn keeps_times_in(&self, _path: &RelPath, _dir: &Node, _: Times) -> bool {
        true
    }

    /// Whether something that the plan leaves may have been built since `want` was at its path.
    fn was_built_since(&self, _path: &RelPath, _want: &Node) -> Result<bool> {
        Ok(false)
    }
}
