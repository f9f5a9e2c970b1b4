//! Goes back through the versions of one file, across renames, hard links and saves that replace its inode.
//!
//! Each version is made from the one after it, so the cost follows what was written.

use std::borrow::Cow;
use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::History;
use crate::error::Result;
use crate::store::{Author, BlobId, Change, Entry, Event, Instant, Op, Seq, StepId};
use crate::sys::{Meta, RelPath};
use crate::tree::{
    Blob, Contents, Doubt, LONGEST_TEXT, Node, OpenFile, OrDoubt, Recipe, RecipeBuilder, Split,
    Storage,
};

/// Programs that bring lines from somewhere else, rather than write them.
const CARRIERS: [&str; 11] = [
    "git",
    "jj",
    "hg",
    "sl",
    "svn",
    "cp",
    "mv",
    "rsync",
    "tar",
    "overlayctl",
    "overlayd",
];

/// A file as it was. The text is empty if there was no file, or it was no text.
#[derive(Clone)]
pub struct FileText {
    pub path: RelPath,
    pub at: Instant,
    pub meta: Option<Meta>,
    pub text: Arc<Vec<u8>>,
}

/// What one step did to a file in one go.
pub struct Revision {
    /// `None` if history cannot say.
    pub step: Option<StepId>,
    /// By git, a restore or a copy, so that its new lines may be older than it is.
    pub is_carried: bool,
    pub before: FileText,
    pub after: FileText,
}

/// Keeps the blobs of the last version that was read, since the next has most of them too.
struct RecentBlobs<'a> {
    history: &'a History,
    /// Of the version at hand, and of the one before.
    kept: RefCell<[HashMap<BlobId, Arc<Vec<u8>>>; 2]>,
}

impl Storage for RecentBlobs<'_> {
    fn blob(&self, blob: &Blob) -> OrDoubt<Arc<Vec<u8>>> {
        let ([own, last], id) = (&mut *self.kept.borrow_mut(), blob.piece.blob);
        let bytes = last
            .remove(&id)
            .map_or_else(|| self.history.blob(blob), Ok)?;
        own.insert(id, bytes.clone());
        Ok(bytes)
    }

    fn open(&self, base: &Node) -> OrDoubt<Box<dyn OpenFile + '_>> {
        self.history.open(base)
    }
}

impl Entry {
    /// The file that this entry changed, as it was just before. `None` if the name was free.
    pub fn node_before(&self) -> Option<Node> {
        let change = self.change().filter(|it| !it.op.is_arrival())?;
        let mut node = Node::new(change.path.clone(), self.just_before(), change.meta);
        node.later.first = Some(Arc::new(self.clone()));
        Some(node)
    }
}

impl RecentBlobs<'_> {
    /// The text before `entries`, which are newest first and lead to `after`.
    fn text_before(
        &self,
        node: &Node,
        entries: &[Entry],
        after: &FileText,
    ) -> OrDoubt<Arc<Vec<u8>>> {
        if !node.is_file() || node.meta.size > LONGEST_TEXT {
            return Ok(Arc::default());
        }
        self.history.check_open(node)?;
        let (mut draft, mut ctime) = (RecipeBuilder::new(node.meta.size), Some(node.meta.ctime));
        for change in entries.iter().rev().filter_map(Entry::change) {
            ctime = (ctime == Some(change.meta.ctime) && change.meta.same_inode(&node.meta))
                .then_some(change.ctime_after);
            if let Some(saved) = change.saved.as_ref().filter(|_| ctime.is_some()) {
                draft.lay(saved, change.class.is_regenerable())?;
            }
        }
        let leads_on = |it: Meta| {
            it.same_inode(&node.meta)
                && Some(it.ctime) == ctime
                && it.size == after.text.len() as u64
        };
        let mut contents = if draft.is_complete() {
            Contents::of(self, Cow::Owned(draft.finish(None)))
        } else if after.meta.is_some_and(leads_on) {
            let newer = Contents::of(self, Cow::Owned(Recipe::of_bytes(after.text.to_vec())));
            Contents::of(self, Cow::Owned(draft.finish(Some(node.clone())))).over(newer)
        } else {
            Contents::of(self, Cow::Owned(self.history.recipe(node, None)?))
        };
        let mut text = vec![0; node.meta.size as usize];
        contents.read(0, &mut text)?;
        self.kept
            .replace_with(|[own, _]| [HashMap::new(), std::mem::take(own)]);
        Ok(Arc::new(if memchr::memchr(0, &text).is_some() {
            Vec::new()
        } else {
            text
        }))
    }
}

impl History {
    pub fn file_text(&self, path: &RelPath, at: Instant) -> OrDoubt<FileText> {
        let node = self.node(path, at)?.filter(Node::is_file);
        Ok(FileText {
            path: path.clone(),
            at,
            meta: node.as_ref().map(|node| node.meta),
            text: Arc::new(self.text(node.as_ref())?.unwrap_or_default()),
        })
    }

    /// The last time between two positions that a directory above `path` came to be there, if it `counts`.
    pub(super) fn last_arrival_above(
        &self,
        path: &RelPath,
        during: [Seq; 2],
        counts: impl Fn(&Op) -> bool,
    ) -> Result<Option<Entry>> {
        let mut all = Vec::new();
        for dir in path.above().filter(|dir| !dir.is_root()) {
            let id = self.index.path_id(&dir)?;
            all.extend(id.map_or(Ok(Vec::new()), |id| {
                self.index.at_path(id, during[0], during[1])
            })?);
        }
        all.retain(|entry| {
            entry
                .change()
                .is_some_and(|it| it.meta.is_dir() && counts(&it.op))
        });
        Ok(all.into_iter().max_by_key(|entry| entry.seq))
    }

    /// The name that a file has come from, unless that was a save: a new file, or one put over another.
    fn came_from(&self, entry: &Entry, earlier: Option<&Entry>) -> Result<Option<RelPath>> {
        let Some(arrival) = entry.change() else {
            return Ok(None);
        };
        let from = match &arrival.op {
            Op::MovedIn { from, .. } => Some(from.clone()),
            Op::Linked { .. } => self.linked_from(arrival, entry.seq)?,
            _ => None,
        };
        let Some(from) = from else {
            return Ok(None);
        };
        let is_own_removal = |it: &Change| it.op == Op::Removed && it.by.step == arrival.by.step;
        if arrival.meta.is_dir() || earlier.and_then(Entry::change).is_some_and(is_own_removal) {
            return Ok(None);
        }
        let (span, id) = (
            self.index.step(arrival.by.step)?,
            self.index.path_id(&from)?,
        );
        let Some((span, id)) = span.zip(id) else {
            return Ok(None);
        };
        let first = self
            .index
            .first_at_path(id, span.first.previous(), Seq::END)?;
        let is_new = first
            .as_ref()
            .and_then(Entry::change)
            .is_some_and(|it| it.op == Op::Born && it.by.step == arrival.by.step);
        Ok((!is_new).then_some(from))
    }

    /// What was written to `file` through its other names between two positions, newest first.
    fn linked_writes(&self, file: Option<Meta>, after: Seq, before: Seq) -> Result<Vec<Entry>> {
        let Some(file) = file.filter(Meta::is_file) else {
            return Ok(Vec::new());
        };
        let is_own = |it: &Change| it.meta.same_inode(&file) && it.op != Op::Born && !it.is_death();
        let entries = self.index.of_inode_between(file.ino, after, before)?;
        let own = (entries.into_iter()).take_while(|it| it.change().is_some_and(is_own));
        let writes = |it: &Change| it.op == Op::Data && it.meta.has_other_names();
        Ok(own.filter(|it| it.change().is_some_and(writes)).collect())
    }

    /// The name that was linked to, which the record just before a link's has.
    fn linked_from(&self, link: &Change, seq: Seq) -> Result<Option<RelPath>> {
        let source = self.index.entry(seq.previous())?;
        let is_source = |it: &&Change| it.op == Op::Attr && it.meta.same_inode(&link.meta);
        let source = source.as_ref().and_then(Entry::change).filter(is_source);
        Ok(source.map(|it| it.path.clone()))
    }

    /// The records of a file after `since`, newest first, and what it was called before them.
    fn records_of(&self, file: &FileText, since: Seq) -> Result<(Vec<Entry>, RelPath)> {
        let (mut path, mut before, mut all) = (file.path.clone(), file.at.seq.plus(1), Vec::new());
        // The inode that had the name just before `before`.
        let mut held = file.meta;
        'name: loop {
            let moved = self.last_arrival_above(&path, [since, before], |op| {
                matches!(op, Op::MovedIn { .. })
            })?;
            let (after, id) = (
                moved.as_ref().map_or(since, |it| it.seq),
                self.index.path_id(&path)?,
            );
            let mut entries =
                id.map_or(Ok(Vec::new()), |id| self.index.at_path(id, after, before))?;
            entries.retain(|entry| {
                entry
                    .change()
                    .is_some_and(|it| !matches!(it.op, Op::Blind(_)))
            });
            while let Some(entry) = entries.pop() {
                // Any change through another name would have moved the ctime.
                let leads_on = |it: &Change| {
                    it.op == Op::Data
                        && !it.meta.has_other_names()
                        && held.is_some_and(|held| held.ctime == it.ctime_after)
                };
                if !entry.change().is_some_and(leads_on) {
                    all.extend(self.linked_writes(held, entry.seq, before)?);
                }
                held = entry.node_before().map(|node| node.meta);
                let from = self.came_from(&entry, entries.last())?;
                let is_link =
                    matches!(entry.change(), Some(it) if matches!(it.op, Op::Linked { .. }));
                before = entry.seq;
                // The name that was linked to has gone on, so no record takes the text from it.
                all.extend((!is_link || from.is_none()).then_some(entry));
                if let Some(from) = from {
                    path = from;
                    continue 'name;
                }
            }
            all.extend(self.linked_writes(held, after, before)?);
            match moved.as_ref().and_then(Entry::change) {
                Some(Change {
                    op: Op::MovedIn { from, .. },
                    path: to,
                    ..
                }) => (path, before) = (path.rebased(to, from).unwrap_or(path), after),
                _ => return Ok((all, path)),
            }
        }
    }

    /// Whether a process is a carrier, and whether the last command of its script is. A shell that has
    /// written a file and then becomes that command may keep its first description.
    fn is_carrier(&self, process: Seq) -> Result<[bool; 2]> {
        let Some(Event::Process { command, .. }) = self.index.entry(process)?.map(|it| it.event)
        else {
            return Ok([false; 2]);
        };
        let last = command.rsplit([';', '&']).next().unwrap_or_default();
        Ok([command.as_str(), last.trim_start()].map(|command| {
            let program = command.split([' ', '-']).next().unwrap_or_default();
            CARRIERS.contains(&program)
        }))
    }

    /// The step that made `after` out of `before` with no record at its path: through another hard
    /// link, or by bringing a whole directory.
    fn unrecorded(&self, before: FileText, after: &FileText) -> Result<Revision> {
        let during = [before.at.seq, after.at.seq.plus(1)];
        let mut entry = self.last_arrival_above(&after.path, during, |op| *op == Op::Born)?;
        if let Some(meta) = after.meta.filter(|_| entry.is_none()) {
            entry = self.index.last_of_inode(meta.ino, after.at.seq)?;
            entry.take_if(|it| {
                it.seq <= before.at.seq || it.change().is_none_or(|it| it.ctime_after != meta.ctime)
            });
        }
        let mut after = after.clone();
        after.at = entry.as_ref().map_or(after.at, Entry::instant);
        Ok(Revision {
            step: entry.and_then(|it| it.event.step()),
            is_carried: true,
            before,
            after,
        })
    }

    /// Visits what was done to `file` after `since`, newest first, while `each` returns true. Where a
    /// version is lost, the revisions on either side of it are one, by nobody known.
    pub fn revisions(
        &self,
        file: FileText,
        since: Seq,
        mut each: impl FnMut(Revision) -> bool,
    ) -> Result<()> {
        let (entries, first_name) = self.records_of(&file, since)?;
        let mut is_carrier = HashMap::new();
        let changes = entries.iter().filter_map(Entry::change);
        for process in HashSet::<_>::from_iter(changes.map(|it| it.by.process)) {
            is_carrier.insert(process, self.is_carrier(process)?);
        }
        let kind = |entry: &Entry| {
            let is_carried = |by: Author| is_carrier[&by.process][0];
            (
                entry.event.step(),
                entry
                    .change()
                    .is_some_and(|it| it.unseen.is_some() || is_carried(it.by)),
            )
        };
        let blobs = RecentBlobs {
            history: self,
            kept: RefCell::default(),
        };
        let (mut after, mut is_lost) = (file, false);
        // What a step wrote and then replaced may come back, as a commit on another branch does.
        let removes = |entry: &Entry| entry.change().is_some_and(|it| it.op == Op::Removed);
        for group in entries.chunk_by(|one, older| kind(one) == kind(older) && !removes(one)) {
            let (last, first) = (&group[0], &group[group.len() - 1]);
            let Some((change, oldest)) = last.change().zip(first.change()) else {
                continue;
            };
            let left =
                (!change.op.is_departure() && change.meta.is_file()).then_some(change.ctime_after);
            if !is_lost && left != after.meta.filter(Meta::is_file).map(|meta| meta.ctime) {
                match self.file_text(&change.path, last.instant()).split()? {
                    Ok(left)
                        if left.text != after.text
                            && !each(self.unrecorded(left.clone(), &after)?) =>
                    {
                        return Ok(());
                    }
                    Ok(left) => after = left,
                    Err(_) => is_lost = true,
                }
            }
            let node = first.node_before();
            let text = node.as_ref().map_or(Ok(Arc::default()), |node| {
                blobs.text_before(node, group, &after)
            });
            let Ok(text) = text.split()? else {
                is_lost = true;
                continue;
            };
            let before = FileText {
                path: oldest.path.clone(),
                at: first.just_before(),
                meta: node.map(|node| node.meta),
                text,
            };
            let ((step, is_carried), was_lost) = (kind(last), std::mem::take(&mut is_lost));
            after.at = last.instant();
            let revision = Revision {
                step: step.filter(|_| !was_lost),
                is_carried: is_carried
                    || was_lost
                    || (removes(first) && is_carrier[&oldest.by.process][1]),
                after: std::mem::replace(&mut after, before.clone()),
                before,
            };
            if !each(revision) {
                return Ok(());
            }
        }
        let start = self.base.start;
        let is_whole = since <= start.seq && after.at.seq > start.seq && !after.text.is_empty();
        let first = match is_whole
            .then(|| self.file_text(&first_name, start))
            .transpose()
            .split()?
        {
            Ok(Some(first)) if !is_lost && first.text != after.text => {
                self.unrecorded(first, &after)?
            }
            Ok(_) | Err(Doubt::Lost(_)) if !is_lost => return Ok(()),
            _ => {
                let (path, meta, text) = (first_name, None, Arc::default());
                let before = FileText {
                    path,
                    at: start,
                    meta,
                    text,
                };
                Revision {
                    step: None,
                    is_carried: false,
                    before,
                    after,
                }
            }
        };
        each(first);
        Ok(())
    }
}
