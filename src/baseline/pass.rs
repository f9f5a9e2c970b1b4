//! One move of the baseline: the edits that it has gathered, and what it has read of the live tree.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::changed::ChangedPaths;
use super::input::BaselineInput;
use super::pace::Pace;
use crate::error::Result;
use crate::history::History;
use crate::policy::Rules;
use crate::store::Instant;
use crate::store::baseline::{Holds, Item, ItemEdit, Omitted, Row};
use crate::sys::{Cursor, Meta, RelPath};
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
    /// Only kept during a correction.
    pub reads: Option<Reads>,
    pub rules: Arc<Rules>,
    edits: Vec<ItemEdit>,
    /// Paths that are not as their records say.
    pub suspects: Vec<RelPath>,
}

/// What a correction has read of the live tree.
#[derive(Default)]
pub struct Reads {
    pub visits: BTreeMap<RelPath, DirVisit>,
    /// Single paths that had no record, each with the mark that it gets if it has one later.
    pub lookups: ChangedPaths,
}

pub struct DirVisit {
    /// The directory's item before the visit.
    pub item: Item,
    pub is_listed: bool,
    /// Something in it was not where history had it, as happens when the directory has moved since.
    pub has_missed: bool,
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
            reads: None,
            rules: input.recorder.coverage.rules(),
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

    pub fn describe_dir(&mut self, dir: &Node, holds: Holds) -> Result<Item> {
        let item = self.describe(&self.history, dir, holds)?;
        self.check_place(dir)?;
        self.note_lookup(&dir.path, false).map(|()| item)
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

    /// `found` is what the live tree has in the place of `item`.
    pub fn visit(&mut self, dir: &RelPath, item: &Item, found: Option<&Node>) {
        if let Some(reads) = self.reads.as_mut().filter(|_| item.inclusion().is_some()) {
            let visit = reads.visits.entry(dir.clone()).or_insert_with(|| DirVisit {
                item: item.clone(),
                is_listed: false,
                has_missed: false,
            });
            visit.has_missed |= found.is_none_or(|found| !found.meta.same_inode(&item.meta));
        }
    }

    fn visit_of(&mut self, dir: &RelPath) -> Option<&mut DirVisit> {
        self.reads.as_mut()?.visits.get_mut(dir)
    }

    pub fn note_listing(&mut self, dir: &RelPath) {
        if let Some(visit) = self.visit_of(dir) {
            visit.is_listed = true;
        }
    }

    /// Without `is_deep`, only the attributes of a directory were read.
    pub fn note_lookup(&mut self, path: &RelPath, is_deep: bool) -> Result<()> {
        if let Some(reads) = &mut self.reads
            && !self.history.has_record_at(path, self.at.seq)?
        {
            reads.lookups.0.entry(path.clone()).or_default().is_deep |= is_deep;
        }
        Ok(())
    }

    pub fn note_miss(&mut self, dir: &RelPath) {
        if let Some(visit) = self.visit_of(dir) {
            visit.has_missed = true;
        }
    }

    /// Call right after reading something of `dir`.
    pub fn check_place(&mut self, dir: &Node) -> Result<()> {
        if self.reads.is_some() && self.history.is_at_home(dir).split()? == Ok(false) {
            self.note_miss(&dir.path);
        }
        Ok(())
    }
}
