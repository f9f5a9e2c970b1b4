//! Lets a fork be built beneath the mount, and come into the tree whole.
//!
//! The daemon makes and removes the draft's own directory, since a change by anyone else would count as
//! one from beneath. Nothing watches the inside. A `mkdir` of the fork then moves the draft into place,
//! so the kernel and the guards judge that as usual, and history has one record for all of it.

use std::collections::HashSet;
use std::fs::File;
use std::io;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::policy::draft_name;
use crate::sys::{self, Dir, NewNode, RelPath, RootDir};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum DraftAction {
    Make,
    /// The next `mkdir` of the fork moves it in.
    Offer,
    /// It must be empty.
    Remove,
}

/// The forks whose drafts are ready.
#[derive(Default)]
pub struct Drafts(Mutex<HashSet<RelPath>>);

impl Drafts {
    /// `None` unless a draft is offered for the place.
    pub(super) fn move_in(&self, fork: &RelPath, dir: &File) -> Option<io::Result<()>> {
        let (dir, flags) = (Dir::of(dir), sys::RENAME_NOREPLACE);
        let is_offered = self.0.lock().remove(fork);
        is_offered.then(|| dir.rename(draft_name(fork.name()), dir, fork.name(), flags))
    }

    /// Call with the rights of whoever asks, since the kernel has checked nothing.
    pub fn change(&self, tree: &RootDir, fork: &RelPath, action: DraftAction) -> io::Result<()> {
        let (mut cursor, name) = (tree.cursor(), draft_name(fork.name()));
        let parent = cursor.dir(&fork.parent())?;
        self.0.lock().remove(fork);
        match action {
            DraftAction::Make => parent.make(name.as_ref(), NewNode::PRIVATE_DIR).map(drop),
            DraftAction::Offer => parent.subdir(name).map(|_| {
                self.0.lock().insert(fork.clone());
            }),
            DraftAction::Remove => parent.remove(name, true),
        }
    }
}
