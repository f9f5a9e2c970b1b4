//! A plan: a value that a dry run prints and a real run applies.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::goal::Times;
use crate::store::Instant;
use crate::sys::{Ino, Meta, RelPath, Timestamp};
use crate::tree::{Doubt, Extras, Node, Recipe, Tree};

/// The directory, in the root, where inodes wait while their names are swapped around.
pub const STASH: &str = ".rewindfs-moving";

pub fn stash_dir() -> RelPath {
    RelPath::root().join(STASH)
}

/// The xattr that holds a file's SELinux label. Policy, not the owner, decides whether it can be set.
pub const LABEL: &str = "security.selinux";

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Verb {
    Create,
    Remove,
    Modify,
    Move { from: RelPath },
    Attributes,
}

impl Verb {
    /// For putting something at a path, where it may `replace` another thing.
    pub fn putting(replace: bool) -> Self {
        if replace { Self::Modify } else { Self::Create }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mtime {
    Leave,
    Exactly(i128),
    /// A time just now, in the order of this old one. Planning replaces it by `Exactly`.
    Fresh(i128),
}

/// The attributes that an inode is to have.
#[derive(Debug, Clone)]
pub struct Wanted {
    pub meta: Meta,
    pub extras: Extras,
    pub mtime: Mtime,
}

/// Asks for `path` to be as `from` was at `at`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ForeignRestore {
    pub path: RelPath,
    pub from: RelPath,
    pub at: Instant,
    pub deep: bool,
    /// A file gets the present time instead of its old one.
    pub is_fresh: bool,
    /// A directory that lives elsewhere is moved back, not copied.
    pub may_move: bool,
    /// Another name that the file had, and that is already as it should be.
    pub twin: Option<RelPath>,
}

impl ForeignRestore {
    pub fn new(path: &RelPath, from: &RelPath, at: Instant, deep: bool) -> Self {
        Self {
            path: path.clone(),
            from: from.clone(),
            at,
            deep,
            is_fresh: false,
            may_move: false,
            twin: None,
        }
    }
}

/// Puts something into the stash. Paths here are those of the tree before the plan.
#[derive(Debug)]
pub enum Stash {
    /// A file that is built from a live one, before that changes.
    Copy(Box<Wanted>, Recipe),
    Link(RelPath),
    Move(RelPath),
}

/// Paths here are those of the tree as the earlier actions leave it.
#[derive(Debug)]
pub struct PlanAction {
    pub path: RelPath,
    pub kind: ActionKind,
    /// Something that is not a directory is in the way. It goes only once the bytes are known to be good.
    pub replace: bool,
}

#[derive(Debug)]
pub enum ActionKind {
    Remove {
        is_dir: bool,
    },
    Create(Box<Wanted>, Recipe),
    /// Brings in the stash's entry of this number.
    Place(usize),
    /// Makes one more name for the file at this path.
    Link(RelPath),
    Patch(Box<Wanted>, RangePatch),
    /// With how the inode is now, or `None` for a directory that the plan has made.
    Settle(Box<Wanted>, Option<Box<(Meta, Extras)>>),
    /// Has the daemon put back what is another user's, at or below the path.
    Delegate(Box<ForeignRestore>),
}

/// Changes a file in place, so that those who have it open see it.
#[derive(Debug)]
pub struct RangePatch {
    pub bytes: Recipe,
    pub ranges: Vec<Range<u64>>,
    pub size_now: u64,
}

#[derive(Debug, Default)]
pub struct Plan {
    pub stash: Vec<Stash>,
    pub actions: Vec<PlanAction>,
    /// Modes that lock the owner out, set once all has been verified.
    pub finally: Vec<(RelPath, u32)>,
    /// The inodes whose mode was lifted and that the plan itself will put right.
    pub owned: HashSet<Ino>,
    pub summary: BTreeMap<RelPath, Verb>,
    /// Names in the summary that change only because they share a file with the path beside them.
    pub other_names: Vec<(RelPath, RelPath)>,
    pub replaces: Versions,
    /// What history cannot restore.
    pub left: BTreeMap<RelPath, Doubt>,
    /// What a `skip` rule keeps the plan away from.
    pub skipped: Vec<RelPath>,
    /// What newer work keeps it away from.
    pub spared: Vec<RelPath>,
    /// Where the SELinux label differs, and cannot be set.
    pub unlabelled: Vec<RelPath>,
    made: Option<std::time::Instant>,
    pub times: Times,
}

impl Plan {
    pub fn new(times: Times) -> Self {
        Self {
            made: Some(std::time::Instant::now()),
            times,
            ..Self::default()
        }
    }

    /// Adds an action, and leaves the summary as it is.
    pub(super) fn push(&mut self, path: &RelPath, kind: ActionKind, replace: bool) {
        let path = path.clone();
        self.actions.push(PlanAction {
            path,
            kind,
            replace,
        });
    }

    pub(super) fn add(&mut self, verb: Verb, path: &RelPath, kind: ActionKind, replace: bool) {
        self.summary.insert(path.clone(), verb);
        self.push(path, kind, replace);
    }

    /// Puts `path` into the summary, unless it is there.
    pub(super) fn list(&mut self, path: &RelPath, verb: Verb) {
        self.summary.entry(path.clone()).or_insert(verb);
    }

    /// The paths that it changes, with those that things move away from.
    pub fn paths(&self) -> impl Iterator<Item = &RelPath> {
        let moved_from = self.summary.values().filter_map(|verb| match verb {
            Verb::Move { from } => Some(from),
            _ => None,
        });
        self.summary.keys().chain(moved_from)
    }

    /// Whether it was made just now. Its fresh times go stale.
    pub fn is_fresh(&self) -> bool {
        self.made.is_some_and(|made| made.elapsed().as_secs() < 1)
    }

    /// Gives out the fresh times: a nanosecond apart, in their old order, and ending now.
    pub(super) fn assign_fresh_times(&mut self) {
        let stashed = self.stash.iter_mut().filter_map(|stash| match stash {
            Stash::Copy(wanted, _) => Some(wanted),
            _ => None,
        });
        let actions = self.actions.iter_mut();
        let wanted = actions.filter_map(|action| match &mut action.kind {
            ActionKind::Create(wanted, _)
            | ActionKind::Patch(wanted, _)
            | ActionKind::Settle(wanted, _) => Some(wanted),
            _ => None,
        });
        let fresh = stashed.chain(wanted).filter_map(|it| match it.mtime {
            Mtime::Fresh(old) => Some((old, &mut it.mtime)),
            _ => None,
        });
        let mut fresh = Vec::from_iter(fresh);
        fresh.sort_by_key(|(old, _)| std::cmp::Reverse(*old));
        let now = i128::from(Timestamp::now().0);
        for (age, same) in fresh.chunk_by_mut(|a, b| a.0 == b.0).enumerate() {
            same.iter_mut()
                .for_each(|(_, mtime)| **mtime = Mtime::Exactly(now - age as i128));
        }
    }
}

#[derive(Debug, Default)]
pub struct RestoreOutcome {
    pub changed: BTreeMap<RelPath, Verb>,
    /// What is not as the goal wants it, and why.
    pub left: BTreeMap<RelPath, Doubt>,
    pub skipped: Vec<RelPath>,
    /// What somebody changed after the goal was planned. It was left as they made it.
    pub spared: Vec<RelPath>,
    /// These were restored, but for their SELinux label.
    pub unlabelled: Vec<RelPath>,
}

impl RestoreOutcome {
    /// What carrying out `plan` should give.
    pub fn of(plan: &Plan) -> Self {
        Self {
            changed: plan.summary.clone(),
            left: plan.left.clone(),
            skipped: plan.skipped.clone(),
            ..Self::default()
        }
    }
}

/// For each path of a plan, the live inodes that lose bytes, attributes or their name there. A restore
/// replaces no other.
#[derive(Debug, Default, Clone)]
pub struct Versions(BTreeMap<RelPath, Vec<Node>>);

fn is_same_version(one: &Meta, other: &Meta) -> bool {
    // A name that comes or goes elsewhere moves the ctime alone, and a directory's entries have versions of their own.
    let same_bytes = (one.size, one.mtime) == (other.size, other.mtime)
        && (one.ctime == other.ctime || one.nlink != other.nlink);
    one.same_inode(other)
        && (one.mode, one.uid, one.gid) == (other.mode, other.uid, other.gid)
        && (one.is_dir() || same_bytes)
}

impl Versions {
    /// With `None`, nothing is at the path.
    pub(super) fn add(&mut self, path: &RelPath, live: Option<&Node>) {
        let versions = self.0.entry(path.clone()).or_default();
        versions.extend(live.cloned());
    }

    /// Whether each of them is still there.
    pub fn are_in(&self, files: &dyn Tree) -> bool {
        self.0.values().flatten().all(|then| matches!(files.node(&then.path), Ok(Some(now)) if is_same_version(&then.meta, &now.meta)))
    }

    /// The paths at which these replace something that the `shown` ones did not, with what that is.
    pub fn beyond<'a>(
        &'a self,
        shown: &'a Self,
    ) -> impl Iterator<Item = (&'a RelPath, &'a Vec<Node>)> {
        let has = |nodes: &[Node], now: &Node| {
            nodes
                .iter()
                .any(|then| is_same_version(&then.meta, &now.meta))
        };
        self.0.iter().filter(move |(path, versions)| {
            let shown = shown.0.get(path);
            !shown.is_some_and(|shown| versions.iter().all(|now| has(shown, now)))
        })
    }
}
