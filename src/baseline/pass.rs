//! One move of the baseline, and the edits that it has gathered.

use std::sync::Arc;

use super::input::BaselineInput;
use super::pace::Pace;
use crate::error::Result;
use crate::history::History;
use crate::policy::Rules;
use crate::store::Instant;
use crate::store::baseline::{Holds, Item, ItemEdit, Omitted, Row};
use crate::sys::{Cursor, Meta, RelPath, Timestamp};
use crate::tree::{Node, Split};

const EDITS_AT_ONCE: usize = 4000;

/// One move of the baseline, to the instant `at`.
pub struct Pass<'a, 'b> {
    pub input: &'a BaselineInput,
    pub history: Arc<History>,
    /// A later snapshot, for files that have changed since `history` was taken.
    pub later: Option<Arc<History>>,
    pub at: Instant,
    pub pace: &'a mut Pace<'b>,
    /// How many more bytes may be copied, and how many have been since the last commit.
    pub room: i64,
    pub unsynced: u64,
    pub cursor: Cursor,
    pub rules: Arc<Rules>,
    /// In a fork with a store of its own: when it was made.
    pub forked: Option<Timestamp>,
    edits: Vec<ItemEdit>,
    /// Paths that are not as their records say.
    pub suspects: Vec<RelPath>,
}

impl<'a, 'b> Pass<'a, 'b> {
    pub fn new(
        input: &'a BaselineInput,
        history: History,
        at: Instant,
        pace: &'a mut Pace<'b>,
    ) -> Self {
        Self {
            input,
            history: Arc::new(history),
            later: None,
            at,
            pace,
            room: input.store().baseline_room(),
            unsynced: 0,
            cursor: input.recorder.tree.cursor(),
            rules: input.recorder.coverage.rules(),
            forked: input.store().layout.forked(),
            edits: Vec::new(),
            suspects: Vec::new(),
        }
    }

    pub fn push(&mut self, edit: ItemEdit) -> Result<()> {
        self.edits.push(edit);
        if self.edits.len() >= EDITS_AT_ONCE {
            self.commit()
        } else {
            Ok(())
        }
    }

    pub fn put(&mut self, path: &RelPath, item: Item, is_due: bool) -> Result<()> {
        self.push(ItemEdit::Put(path.clone(), Row { item, is_due }.into()))
    }

    pub fn commit(&mut self) -> Result<()> {
        if self.edits.is_empty() && self.unsynced == 0 {
            return Ok(());
        }
        let store = self.input.store();
        store.commit_baseline(std::mem::take(&mut self.edits))?;
        (self.room, self.unsynced) = (store.baseline_room(), 0);
        Ok(())
    }

    /// An item with all but the contents.
    pub fn describe(&self, history: &History, node: &Node, holds: Holds) -> Result<Item> {
        let extras = history.extras_of(node).split()?;
        let is_whole = extras.is_ok() || node.meta.is_dir();
        let extras = extras.unwrap_or_default();
        let item = Item {
            meta: node.meta,
            xattrs: extras.xattrs,
            link: extras.link,
            seq: self.at.seq,
            holds,
        };
        Ok(if is_whole {
            item
        } else {
            item.without(Omitted::Changing)
        })
    }

    pub fn describe_dir(&self, dir: &Node, holds: Holds) -> Result<Item> {
        self.describe(&self.history, dir, holds)
    }

    pub fn bare(&self, meta: Meta, why: Omitted) -> Item {
        Item {
            meta,
            xattrs: Default::default(),
            link: None,
            seq: self.at.seq,
            holds: Holds::Nothing(why),
        }
    }

    /// Gives the path an item that only says why it has no copy.
    pub fn omit(&mut self, node: &Node, why: Omitted) -> Result<()> {
        self.put(&node.path, self.bare(node.meta, why), false)
    }
}
