//! What became of an inode after an instant: its records, and whether and where it still lives.

use std::collections::HashMap;
use std::ops::ControlFlow;

use parking_lot::Mutex;

use super::{Doubt, Extras, History, Node, OrDoubt};
use crate::error::Result;
use crate::store::{Change, Instant, Op, Seq};
use crate::sys::{self, Ino, Kind, Meta, RelPath, Timestamp, clock};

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
    /// Visits the inode's records after `node.at` until `each` breaks. Returns whether it met the inode's end.
    pub fn follow(
        &self,
        node: &Node,
        mut each: impl FnMut(Seq, &Change) -> ControlFlow<()>,
    ) -> Result<bool> {
        let Some((seq, first)) = node
            .later
            .first
            .as_ref()
            .and_then(|entry| Some((entry.seq, entry.change()?)))
        else {
            return Ok(false);
        };
        let mut ended = first.is_death();
        if each(seq, first).is_continue() && !ended {
            self.index.of_inode(node.meta.ino, seq, |entry| {
                let Some(change) = entry
                    .change()
                    .filter(|change| change.op != Op::Born && change.meta.same_inode(&node.meta))
                else {
                    // Its number has been reused, so it ended unseen.
                    ended = true;
                    return Ok(ControlFlow::Break(()));
                };
                ended = change.is_death();
                Ok(if each(entry.seq, change).is_break() || ended {
                    ControlFlow::Break(())
                } else {
                    ControlFlow::Continue(())
                })
            })?;
        }
        Ok(ended)
    }

    /// A name that the inode has now, if it lives. `likely` is tried first.
    pub fn home(&self, node: &Node, likely: Option<&Node>) -> OrDoubt<Option<Node>> {
        if node.meta.is_dir() {
            let home = self.home_of_dir(node)?;
            let live = home.map_or(Ok(None), |home| self.files.node(&home))?;
            return Ok(live.filter(|live| live.meta.is_dir()));
        }
        let mut names: HashMap<RelPath, Seq> = HashMap::new();
        let note_name = |seq, change: &Change| {
            match names.get_mut(&change.path) {
                _ if change.op.is_departure() => _ = names.remove(&change.path),
                Some(last) => *last = seq,
                None => _ = names.insert(change.path.clone(), seq),
            }
            ControlFlow::Continue(())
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
        let Some((first, root)) = node
            .later
            .first
            .as_ref()
            .zip(self.files.node(&RelPath::root())?)
        else {
            return Ok(None);
        };
        let since = node.at.time.min(first.time).plus(-clock::SECOND);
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
        match memo
            .as_ref()
            .map(|scan| (scan.paths.get(&node.meta.ino), &scan.shut))
        {
            // A rewind opens it up and looks again.
            Some((None, Some(shut))) => Err(Doubt::Unreadable(shut.clone()).into()),
            found => Ok(found.and_then(|(path, _)| path.cloned())),
        }
    }

    /// `home` is where the inode lives now. It is only read if no record has the answer.
    pub fn extras(&self, node: &Node, home: Option<&Node>) -> OrDoubt<Extras> {
        self.extras_from(node, || Ok(home.cloned()))
    }

    fn extras_from(
        &self,
        node: &Node,
        home: impl FnOnce() -> OrDoubt<Option<Node>>,
    ) -> OrDoubt<Extras> {
        let (mut xattrs, mut link) = (None, None);
        let is_link = node.meta.kind() == Kind::Symlink;
        self.follow(node, |_, change| {
            xattrs = xattrs.take().or_else(|| change.xattrs.clone());
            link = link.take().or_else(|| change.link.clone());
            if xattrs.is_some() && link.is_some() == is_link {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        })?;
        let is_known = xattrs.is_some() && link.is_some() == is_link;
        let live = match if is_known { None } else { home()? } {
            Some(home) => self.files.extras(&home)?,
            None if is_link && link.is_none() => return Err(Doubt::Unseen.into()),
            None => Extras::default(),
        };
        Ok(Extras {
            xattrs: xattrs.unwrap_or(live.xattrs),
            link: link.or(live.link),
        })
    }

    /// The extras of a node, wherever it lives now.
    pub fn extras_of(&self, node: &Node) -> OrDoubt<Extras> {
        self.extras_from(node, || self.home(node, None))
    }

    /// Whether a record shows that a live inode was already there at `at`.
    pub fn existed_at(&self, meta: &Meta, at: Instant) -> Result<bool> {
        let mut existed = false;
        self.index.of_inode(meta.ino, at.seq, |entry| {
            let Some(change) = entry.change().filter(|change| change.meta.same_inode(meta)) else {
                return Ok(ControlFlow::Continue(()));
            };
            existed = change.op != Op::Born && !change.is_death();
            // A death shows that this was an earlier inode, made within the same clock tick.
            Ok(if change.op == Op::Born {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            })
        })?;
        Ok(existed)
    }
}
