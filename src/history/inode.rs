//! What became of an inode after an instant: its records, and whether and where it still lives.

use std::collections::HashMap;

use parking_lot::Mutex;

use super::History;
use crate::error::Result;
use crate::store::{Change, Entry, EntryKind, Instant, Op, Seq};
use crate::sys::{self, Ino, Kind, Meta, RelPath, Timestamp, clock};
use crate::tree::{Doubt, Extras, Node, OrDoubt};

#[derive(Default)]
pub struct ScanCache(Mutex<Option<Scan>>);

/// What a scan of the tree found.
struct Scan {
    since: Timestamp,
    /// The files whose ctime is after that.
    paths: HashMap<Ino, RelPath>,
    /// A directory of the user's own whose mode kept the scan out.
    shut: Option<RelPath>,
}

/// Whether a directory of the user's own has a mode that keeps them out.
pub(super) fn is_shut(meta: &Meta) -> bool {
    let is_own = || Some(meta.uid).filter(|&uid| uid != 0) == Some(sys::uid());
    meta.is_dir() && meta.mode & 0o500 != 0o500 && is_own()
}

impl History {
    /// Visits the inode's records after `node.at` while `each` returns true. Returns whether it met the inode's end.
    pub fn follow(&self, node: &Node, mut each: impl FnMut(Seq, &Change) -> bool) -> Result<bool> {
        let first = node.later.first.as_deref();
        let Some((seq, first)) = first.and_then(|entry| Some((entry.seq, entry.change()?))) else {
            return Ok(false);
        };
        if !each(seq, first) || first.is_death() {
            return Ok(first.is_death());
        }
        let ends = |entry: &Entry, change: &Change| {
            if change.op == Op::Born || !change.meta.same_inode(&node.meta) {
                // Its number has been reused, so it ended unseen.
                return Some(true);
            }
            (!each(entry.seq, change) || change.is_death()).then_some(change.is_death())
        };
        Ok(self.index.find_change(node.meta.ino, seq, ends)? == Some(true))
    }

    /// A name that the inode has now, if it lives. `likely` is tried first.
    pub fn home(&self, node: &Node, likely: Option<&Node>) -> OrDoubt<Option<Node>> {
        if node.meta.is_dir() {
            let home = self.home_of_dir(node)?;
            let live = home.map_or(Ok(None), |home| self.files.node(&home))?;
            return Ok(live.filter(|live| live.is_dir()));
        }
        let mut names: HashMap<RelPath, Seq> = HashMap::new();
        let note_name = |seq, change: &Change| {
            match names.get_mut(&change.path) {
                _ if change.op.is_departure() => _ = names.remove(&change.path),
                Some(last) => *last = seq,
                None => _ = names.insert(change.path.clone(), seq),
            }
            true
        };
        if self.follow(node, note_name)? {
            return Ok(None);
        }
        if let Some(likely) = likely.filter(|live| live.meta.same_inode(&node.meta)) {
            return Ok(Some(likely.clone()));
        }
        let check = |path: Option<RelPath>| -> OrDoubt<Option<Node>> {
            let live = path.map_or(Ok(None), |path| self.files.node(&path))?;
            Ok(live.filter(|live| live.meta.same_inode(&node.meta)))
        };
        if let Some(home) = check(node.later.seen_at.clone())? {
            return Ok(Some(home));
        }
        let mut names: Vec<_> = names.into_iter().collect();
        names.sort();
        for (path, seq) in names {
            if let Some(home) = check(self.carried_forward(&path, seq)?)? {
                return Ok(Some(home));
            }
        }
        check(self.search(node)?)
    }

    /// Nothing lists the hard links that were made before history began, so the tree is searched
    /// for them, once. Losing a name has given the inode a new ctime.
    fn search(&self, node: &Node) -> OrDoubt<Option<RelPath>> {
        let root = self.files.node(&RelPath::root())?;
        let Some((first, root)) = node.later.first.as_ref().zip(root) else {
            return Ok(None);
        };
        let since = match self.index.last_of_kind(EntryKind::ClockStep, Seq::END)? {
            // That ctime may then be any.
            Some(step) if step.seq > node.at.seq => Timestamp(0),
            _ => node.at.time.min(first.time).plus(-clock::SECOND),
        };
        let mut memo = self.strays.0.lock();
        if memo.as_ref().is_none_or(|scan| scan.since > since) {
            // A second search takes in all of history, so that there is no third.
            let since = if memo.is_some() {
                self.base.keep_start.time.min(since)
            } else {
                since
            };
            let (mut paths, mut shut) = (HashMap::new(), None);
            self.files.scan(root, &mut |found| {
                if !found.meta.is_dir() && found.meta.ctime >= since {
                    paths.insert(found.meta.ino, found.path.clone());
                } else if is_shut(&found.meta) {
                    shut.get_or_insert_with(|| found.path.clone());
                }
            })?;
            *memo = Some(Scan { since, paths, shut });
        }
        let ino = node.meta.ino;
        match memo.as_ref().map(|it| (it.paths.get(&ino), &it.shut)) {
            // A rewind opens it up and looks again.
            Some((None, Some(shut))) => Err(Doubt::Unreadable(shut.clone()).into()),
            found => Ok(found.and_then(|(path, _)| path.cloned())),
        }
    }

    /// `home` is where the inode lives now, if that is known. It is only read if no record has the answer.
    pub fn extras(&self, node: &Node, home: Option<&Node>) -> OrDoubt<Extras> {
        let (mut xattrs, mut link) = (None, None);
        let is_link = node.meta.kind() == Kind::Symlink;
        let (mut copy, mut ctime, mut unjoined) = (None, node.meta.ctime, None);
        let has_ended = self.follow(node, |seq, change| {
            if xattrs.is_none() && change.meta.ctime != ctime && change.unseen.is_none() {
                unjoined.get_or_insert((change.meta, seq));
            }
            ctime = change.ctime_after;
            if xattrs.is_none() && change.xattrs.is_some() && change.unseen.is_some() {
                copy = Some(change.clone());
            }
            xattrs = xattrs.take().or_else(|| change.xattrs.clone());
            link = link.take().or_else(|| change.link.clone());
            xattrs.is_none() || link.is_some() != is_link
        })?;
        let sets_attributes = |change: &Change| change.op == Op::Attr && change.alters();
        if let Some(copy) = copy.filter(|_| !node.is_dir())
            && self.is_outdated(&copy, node.at, sets_attributes)?
        {
            return Err(Doubt::Unseen.into());
        }
        let is_known = xattrs.is_some() && link.is_some() == is_link;
        let home = match home {
            _ if is_known => None,
            None => self.home(node, None)?,
            known => known.cloned(),
        };
        let live = match &home {
            Some(home) => self.files.extras(home)?,
            None if is_link && link.is_none() => return Err(Doubt::Unseen.into()),
            // It has gone unseen, and what a step had made of its xattrs went with it.
            None if xattrs.is_none() && !has_ended && self.had_xattrs_set(node)? => {
                return Err(Doubt::Unseen.into());
            }
            None => Extras::default(),
        };
        let now = home.filter(|home| xattrs.is_none() && home.meta.ctime != ctime);
        let unjoined = unjoined.or(now.map(|now| (now.meta, Seq::END)));
        let xattrs = xattrs.unwrap_or(live.xattrs);
        // They are from after an unseen change, which may have set them. Any file may have a label.
        if let Some((found, seq)) = unjoined.filter(|_| !node.is_dir())
            && xattrs.keys().any(|name| name.starts_with(b"user."))
            && let Some(doubt) = self.changed_unseen(&found, node.at, seq)?
        {
            return Err(doubt.into());
        }
        Ok(Extras {
            xattrs,
            link: link.or(live.link),
        })
    }

    fn had_xattrs_set(&self, file: &Node) -> Result<bool> {
        let during = (Seq(0), file.at.seq.plus(1));
        self.index.has_change(file.meta.ino, during, |_, change| {
            change.op == Op::Attr && change.xattrs.is_some() && change.meta.same_inode(&file.meta)
        })
    }

    /// The extras of a node, wherever it lives now.
    pub fn extras_of(&self, node: &Node) -> OrDoubt<Extras> {
        self.extras(node, None)
    }

    /// Whether a record shows that a live inode was already there at `at`.
    pub fn existed_at(&self, meta: &Meta, at: Instant) -> Result<bool> {
        let mut existed = false;
        self.index.find_change(meta.ino, at.seq, |_, change| {
            change.meta.same_inode(meta).then_some(())?;
            // A death shows that this was an earlier inode, made within the same clock tick.
            existed = change.op != Op::Born && !change.is_death();
            (change.op == Op::Born).then_some(())
        })?;
        Ok(existed)
    }
}
