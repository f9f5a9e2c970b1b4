//! The draft of a merge: what becomes of each file and directory that the fork has changed.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};

use super::sides::Sides;
use crate::changes::PathChange;
use crate::rewind::choices::Choices;
use crate::rewind::merge::{ConflictChoice, FileVersion, OnConflict};
use crate::sys::xattr::Xattrs;
use crate::sys::{Meta, RelPath};
use crate::tree::{Doubt, Node};

#[derive(Debug, Clone)]
pub struct Conflict {
    /// In the checkout that is merged into.
    pub path: RelPath,
    pub reason: String,
    pub choice: ConflictChoice,
    pub overlaps: Vec<crate::rewind::merge::Overlap>,
}

pub(super) enum Outcome<'a> {
    /// It only moves.
    Same,
    Gone,
    /// With the attributes that it is to have, which may be the other side's.
    File(Box<FileVersion<'a>>, u32, Xattrs),
    Dir(Box<Node>),
}

pub(super) struct DraftEntry<'a> {
    /// Where it is in the checkout, or would be. `None` if it is new.
    pub live: Option<RelPath>,
    /// Its path in the fork, if the fork has put it there. Otherwise it stays with its directory.
    pub named: Option<RelPath>,
    pub outcome: Outcome<'a>,
}

/// Paths of the fork are relative to its top, and those of the checkout to its workspace.
pub(super) struct MergeDraft<'a> {
    pub sides: &'a Sides<'a>,
    pub choices: Choices,
    /// Whether a file that has moved here is followed although another has taken its name.
    pub follows_displaced: bool,
    /// The fork's top at the base and now.
    pub their_tops: [RelPath; 2],
    /// What the fork's new and moved paths were called at the base.
    names_before: HashMap<RelPath, Option<RelPath>>,
    pub entries: Vec<DraftEntry<'a>>,
    /// The entry of each live path that has one.
    pub by_live: BTreeMap<RelPath, usize>,
    pub located: RefCell<HashMap<RelPath, RelPath>>,
    pub conflicts: Vec<Conflict>,
    pub kept_logs: Vec<RelPath>,
    pub has_merged_lines: bool,
}

impl<'a> MergeDraft<'a> {
    pub fn new(sides: &'a Sides<'a>, changes: &[PathChange], choices: Choices) -> Self {
        let mut draft = Self {
            sides,
            choices,
            follows_displaced: false,
            their_tops: sides.their_tops(),
            names_before: HashMap::new(),
            entries: Vec::new(),
            by_live: BTreeMap::new(),
            located: RefCell::default(),
            conflicts: Vec::new(),
            kept_logs: Vec::new(),
            has_merged_lines: false,
        };
        for change in changes {
            if let [before, Some(after)] = draft.names(change) {
                draft.names_before.insert(after, before);
            }
        }
        draft
    }

    /// The fork's names for something, before and after a change.
    pub fn names(&self, change: &PathChange) -> [Option<RelPath>; 2] {
        [(&change.before, 0), (&change.after, 1)].map(|(node, side)| {
            (node.as_ref()?.path).rebased(&self.their_tops[side], &RelPath::root())
        })
    }

    pub fn name_before(&self, name: &RelPath) -> Option<RelPath> {
        let known = self.names_before.get(name).cloned();
        known.unwrap_or_else(|| Some(name.clone()))
    }

    pub fn live(&self, path: &RelPath) -> Option<Meta> {
        self.sides.ours.live_meta(path).ok().flatten()
    }

    pub fn add(&mut self, entry: DraftEntry<'a>) {
        let number = self.entries.len();
        (self.by_live).extend(entry.live.clone().map(|live| (live, number)));
        self.entries.push(entry);
    }

    pub fn entry_at(&self, live: &RelPath) -> Option<&DraftEntry<'a>> {
        self.by_live.get(live).map(|&at| &self.entries[at])
    }

    /// Returns whether it is to be settled for the fork.
    pub fn conflict(
        &mut self,
        path: &RelPath,
        reason: impl ToString,
        choice: ConflictChoice,
    ) -> bool {
        self.conflicts.push(Conflict {
            path: path.clone(),
            reason: reason.to_string(),
            choice,
            overlaps: Vec::new(),
        });
        self.choices.at(path, None) == OnConflict::Theirs
    }

    pub fn doubt(&mut self, path: &RelPath, doubt: &Doubt) {
        let choice = match doubt {
            Doubt::Changing => ConflictChoice::Retry,
            _ => ConflictChoice::Nothing,
        };
        self.conflict(path, doubt, choice);
    }
}
