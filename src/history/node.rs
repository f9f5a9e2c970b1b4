//! What was at a path at an instant.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::ops::ControlFlow;
use std::sync::Arc;

use super::History;
use crate::error::Result;
use crate::store::{Blind, Entry, Instant, Loss, Op, PathId, Seq};
use crate::sys::Ino;
use crate::sys::{Meta, RelPath, Timestamp};
use crate::tree::{Doubt, Node, OrDoubt, Trail};

/// The first evidence about a name after an instant.
enum Evidence {
    Record(Entry),
    Live(RelPath, Meta),
    /// The name was free, up to this entry if any.
    Free(Seq),
}

/// A node that is known from the live file at `home`.
fn seen_at(home: RelPath, mut node: Node) -> Node {
    node.later.seen_at = Some(home);
    node
}

impl History {
    pub(super) fn trail_of<'a>(&self, dir: &'a Node) -> Result<&'a Trail> {
        let trail = dir
            .later
            .trail
            .get()
            .cloned()
            .map_or_else(|| self.trail(&dir.path, dir.at.seq).map(Arc::new), Ok)?;
        Ok(dir.later.trail.get_or_init(|| trail))
    }

    pub fn root(&self, at: Instant) -> OrDoubt<Node> {
        let root = RelPath::root();
        let Some(meta) = self.live_meta(&root)? else {
            // The workspace has been deleted. If the baseline had it, a record says what it was.
            let implied = Node::implied(root.clone(), at);
            let known = self.with_first_record(
                Node::new(
                    root,
                    at,
                    Meta {
                        ino: Ino::ROOT,
                        ..implied.meta
                    },
                ),
                None,
            )?;
            let last = self.index.last_of_inode(Ino::ROOT, Seq::END)?;
            let is_known = last.is_some_and(|entry| {
                entry.seq > at.seq && entry.change().is_some_and(|change| change.unseen.is_some())
            });
            return Ok(if is_known { known } else { implied });
        };
        let mut node =
            self.with_first_record(seen_at(root.clone(), Node::new(root, at, meta)), None)?;
        let marker = self.last_blind(&node.path, Blind::Beneath)?;
        node.later.changed_beneath =
            marker > at.seq && !self.was_rechecked(&node.meta, marker, Seq::END)?;
        Ok(node)
    }

    /// What was at `path`, if anything.
    pub fn node(&self, path: &RelPath, at: Instant) -> OrDoubt<Option<Node>> {
        let mut node = self.root(at)?;
        for name in path.names() {
            let Some(child) = (if node.meta.is_dir() {
                self.child(&node, name)?
            } else {
                None
            }) else {
                return Ok(None);
            };
            node = child;
        }
        Ok(Some(node))
    }

    pub fn child(&self, dir: &Node, name: &OsStr) -> OrDoubt<Option<Node>> {
        let (path, at) = (dir.path.join(name), dir.at);
        let (sight, blind) = self.first_evidence(dir, name)?;
        let mut node = match sight {
            Evidence::Record(entry) => match entry.change().map(|change| change.meta) {
                Some(meta) => self.with_first_record(Node::new(path, at, meta), Some(entry))?,
                None => return Ok(None),
            },
            Evidence::Live(home, meta) => {
                self.with_first_record(seen_at(home, Node::new(path, at, meta)), None)?
            }
            Evidence::Free(until)
                if (blind.is_some() || self.has_gap_after(at))
                    && self.was_directory(dir, name, until)? =>
            {
                return Ok(Some(Node::implied(path, at)));
            }
            Evidence::Free(_) => {
                return blind.map_or(Ok(None), |cause| Err(doubt_of(cause).into()));
            }
        };
        if node.meta.is_dir() {
            for stay in &self.trail_of(&node)?.stays {
                if self.went_blind(&stay.path, Blind::Expired, stay.after)? {
                    return Err(Doubt::Lost(Loss::Expired).into());
                }
            }
            node.later.changed_beneath = blind.is_some();
            return Ok(Some(node));
        }
        let seen = node.next_record().unwrap_or(Seq::END);
        if let Some(doubt) = blind
            .map(doubt_of)
            .or(self.changed_unseen(&node.meta, at, seen)?)
        {
            return Err(doubt.into());
        }
        let changed_since_sync = node.later.first.is_none()
            && at != Self::NOW
            && node.meta.ctime > self.synced
            && node.meta.ctime <= Timestamp::now();
        if changed_since_sync && !self.explains(&node.meta, Seq::END)? {
            Err(Doubt::Changing.into())
        } else {
            Ok(Some(node))
        }
    }

    /// What the first evidence says was at a name, whether or not history was blind in between.
    pub fn sighting(&self, dir: &Node, name: &OsStr) -> OrDoubt<Option<Node>> {
        let (path, at) = (dir.path.join(name), dir.at);
        let (node, record) = match self.first_evidence(dir, name)?.0 {
            Evidence::Record(entry) => (
                Node::new(
                    path,
                    at,
                    entry.change().map(|change| change.meta).unwrap_or_default(),
                ),
                Some(entry),
            ),
            Evidence::Live(home, meta) => (seen_at(home, Node::new(path, at, meta)), None),
            Evidence::Free(_) => return Ok(None),
        };
        self.with_first_record(node, record).map(Some)
    }

    /// The same for a whole path.
    pub fn sighting_at(&self, path: &RelPath, at: Instant) -> OrDoubt<Option<Node>> {
        let root = Some(self.root(at)?).filter(|root| root.later.seen_at.is_some());
        path.names().try_fold(root, |dir, name| {
            dir.filter(|dir| dir.meta.is_dir())
                .map_or(Ok(None), |dir| self.sighting(&dir, name))
        })
    }

    fn first_evidence(&self, dir: &Node, name: &OsStr) -> OrDoubt<(Evidence, Option<Blind>)> {
        self.check_open(dir)?;
        let trail = self.trail_of(dir)?;
        let mut blind = None;
        for stay in trail.stays.iter().filter(|_| dir.at != Self::NOW) {
            let Some(id) = stay
                .id
                .map(|dir| self.index.child_id(dir, name))
                .transpose()?
                .flatten()
            else {
                continue;
            };
            let mut after = stay.after;
            while let Some(entry) = self.index.first_at_path(id, after, stay.before)? {
                match entry.change().map(|change| &change.op) {
                    Some(Op::Blind(cause)) => {
                        let may_be_settled = *cause == Blind::Beneath
                            && entry.change().is_some_and(|change| change.unseen.is_none());
                        if !(may_be_settled
                            && (self.was_rechecked(&dir.meta, entry.seq, Seq::END)?
                                || self.was_successor_rechecked(stay, entry.seq)?))
                        {
                            blind = Some(*cause);
                        }
                        after = entry.seq;
                    }
                    Some(op) if op.is_arrival() => return Ok((Evidence::Free(entry.seq), blind)),
                    _ => return Ok((Evidence::Record(entry), blind)),
                }
            }
        }
        let home = trail.home().map(|home| home.join(name));
        let live = home
            .as_ref()
            .map(|home| self.live_meta(home))
            .transpose()?
            .flatten();
        Ok((
            home.zip(live)
                .map_or(Evidence::Free(Seq::END), |(home, meta)| {
                    Evidence::Live(home, meta)
                }),
            blind,
        ))
    }

    /// Takes the attributes from the inode's first record, which may be under another of its names.
    fn with_first_record(&self, mut node: Node, at_path: Option<Entry>) -> OrDoubt<Node> {
        let mut first = None;
        if node.at != Self::NOW {
            self.index.of_inode(node.meta.ino, node.at.seq, |entry| {
                first = Some(entry).filter(|entry| {
                    entry
                        .change()
                        .is_some_and(|change| change.meta.same_inode(&node.meta))
                });
                Ok(if first.is_some() {
                    ControlFlow::Break(())
                } else {
                    ControlFlow::Continue(())
                })
            })?;
        }
        // An unseen move can be found at its two ends by two rechecks, the new name first.
        // A directory that took another's place also has that one's record.
        let is_older = |found: &Entry, first: &Entry| {
            let changes = found.change().zip(first.change());
            changes.is_some_and(|(found, first)| {
                found.unseen.is_some()
                    && (first.op == Op::Born
                        || found.meta.is_dir()
                        || found.meta.ctime < first.meta.ctime)
            })
        };
        first.take_if(|first| at_path.as_ref().is_some_and(|found| is_older(found, first)));
        node.later.first = first.or(at_path).map(Arc::new);
        match node.later.first.as_deref().and_then(Entry::change) {
            // It was made later, and came to this path unseen.
            Some(change) if change.op == Op::Born && !node.meta.is_dir() => {
                return Err(Doubt::Unseen.into());
            }
            Some(change) => node.meta = change.meta,
            None => {}
        }
        Ok(node)
    }

    /// Whether a record below `name`, from before `until`, shows that a directory was there.
    fn was_directory(&self, dir: &Node, name: &OsStr, until: Seq) -> Result<bool> {
        let stay = &self.trail_of(dir)?.stays[0];
        let mut dirs: Vec<PathId> = stay
            .id
            .map(|dir| self.index.child_id(dir, name))
            .transpose()?
            .flatten()
            .into_iter()
            .collect();
        while let Some(id) = dirs.pop() {
            for (_, child) in self.index.touched_children(id, stay.after)? {
                if self
                    .index
                    .first_at_path(child, stay.after, until.min(stay.before))?
                    .is_some_and(|entry| {
                        entry.change().is_some_and(|change| {
                            !change.op.is_arrival() && entry.event.step().is_some()
                        })
                    })
                {
                    return Ok(true);
                }
                dirs.push(child);
            }
        }
        Ok(false)
    }

    /// The names in `dir` at or below which something has been recorded since.
    pub fn touched(&self, dir: &Node) -> Result<BTreeSet<OsString>> {
        let mut names = BTreeSet::new();
        for stay in &self.trail_of(dir)?.stays {
            names.extend(
                stay.id
                    .map(|id| self.index.touched_children(id, stay.after))
                    .transpose()?
                    .into_iter()
                    .flatten()
                    .map(|(name, _)| name),
            );
        }
        Ok(names)
    }

    /// Every name that `dir` may have held. `child` says which it did.
    pub fn candidates(&self, dir: &Node) -> OrDoubt<BTreeSet<OsString>> {
        self.check_open(dir)?;
        let mut names = self.touched(dir)?;
        if let Some(home) = self.trail_of(dir)?.home() {
            names.extend(self.live_names(home)?);
        }
        Ok(names)
    }

    /// Where a directory is now, unless it was removed.
    pub fn home_of_dir(&self, dir: &Node) -> Result<Option<RelPath>> {
        Ok(self.trail_of(dir)?.home().cloned())
    }

    /// Whether what is read below a directory's home comes from that directory. It does not if the
    /// directory moved between this snapshot and the first such read.
    pub fn is_at_home(&self, dir: &Node) -> OrDoubt<bool> {
        let Some(home) = self.trail_of(dir)?.home().filter(|home| !home.is_root()) else {
            return Ok(true);
        };
        let entered = self.live_meta(&home.join("."))?;
        Ok(entered.is_some_and(|meta| meta.same_inode(&dir.meta)))
    }

    /// The mtime that a directory had, which every later change to its entries has moved.
    pub fn mtime_of_dir(&self, dir: &Node) -> Result<i128> {
        let mut earliest = (
            dir.later.first.as_ref().map_or(Seq::END, |entry| entry.seq),
            dir.meta.mtime,
        );
        for stay in &self.trail_of(dir)?.stays {
            for (_, child) in stay
                .id
                .map(|id| self.index.touched_children(id, stay.after))
                .transpose()?
                .into_iter()
                .flatten()
            {
                let mut after = stay.after;
                while let Some(entry) =
                    self.index
                        .first_at_path(child, after, stay.before.min(earliest.0))?
                {
                    after = entry.seq;
                    earliest = entry
                        .change()
                        .and_then(|change| change.dir_mtime)
                        .map_or(earliest, |mtime| (entry.seq, mtime));
                }
            }
        }
        Ok(earliest.1)
    }
}

fn doubt_of(cause: Blind) -> Doubt {
    match cause {
        Blind::Beneath => Doubt::Unseen,
        Blind::Expired => Doubt::Lost(Loss::Expired),
    }
}
