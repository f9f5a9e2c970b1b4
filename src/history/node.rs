//! What was at a path at an instant, and where a directory has been since.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::sync::Arc;

use parking_lot::Mutex;

use super::History;
use crate::error::Result;
use crate::store::{Blind, Change, Entry, Instant, Loss, Op, PathId, Seq};
use crate::sys::{Ino, Meta, RelPath, Timestamp};
use crate::tree::{Doubt, Names, Node, OrDoubt, Stay, Trail};

/// The first evidence about a name after an instant.
enum Evidence {
    Taken(Box<Node>),
    /// The name was free, up to this entry if any.
    Free(Seq),
}

impl History {
    pub(super) fn trail_of<'a>(&self, dir: &'a Node) -> Result<&'a Trail> {
        if let Some(known) = dir.later.trail.get() {
            return Ok(known);
        }
        let trail = Arc::new(self.trail(&dir.path, dir.at.seq)?);
        Ok(dir.later.trail.get_or_init(|| trail))
    }

    pub fn root(&self, at: Instant) -> OrDoubt<Node> {
        let Some(live) = self.files.node(&RelPath::root())? else {
            // The workspace has been deleted. If the baseline had it, a record says what it was.
            let implied = Node::implied(RelPath::root(), at);
            let last = self.index.last_of_inode(Ino::ROOT, Seq::END)?;
            let last = last.as_ref().filter(|entry| entry.seq > at.seq);
            if last.and_then(|entry| entry.change()?.unseen).is_none() {
                return Ok(implied);
            }
            let mut known = Node::new(implied.path, at, implied.meta);
            known.meta.ino = Ino::ROOT;
            return self.with_first_record(known, None);
        };
        let mut node = self.seen_live(RelPath::root(), at, live)?;
        let marker = self.last_blind(&node.path, Blind::Beneath)?;
        node.later.changed_beneath = marker > at.seq && !self.was_rechecked(&node.meta, marker)?;
        Ok(node)
    }

    /// The node at `path`, given that no record mentions the name and that it is now `live`.
    fn seen_live(&self, path: RelPath, at: Instant, live: Node) -> OrDoubt<Node> {
        let mut node = Node::new(path, at, live.meta);
        node.later.seen_at = Some(live.path);
        self.with_first_record(node, None)
    }

    /// What was at `path`, if anything.
    pub fn node(&self, path: &RelPath, at: Instant) -> OrDoubt<Option<Node>> {
        descend(Some(self.root(at)?), path, |dir, name| {
            self.child(dir, name)
        })
    }

    pub fn child(&self, dir: &Node, name: &OsStr) -> OrDoubt<Option<Node>> {
        let ((evidence, blind), at) = (self.first_evidence(dir, name)?, dir.at);
        let mut node = match evidence {
            Evidence::Taken(node) => *node,
            Evidence::Free(until)
                if (blind.is_some() || self.has_gap_after(at))
                    && self.was_directory(dir, name, until)? =>
            {
                return Ok(Some(Node::implied(dir.path.join(name), at)));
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
        let unseen = self.changed_unseen(&node.meta, at, seen)?;
        if let Some(doubt) = blind.map(doubt_of).or(unseen) {
            return Err(doubt.into());
        }
        if self.outdated_since(&node)?.is_some() || self.came_unseen(dir, &node)? {
            return Err(Doubt::Unseen.into());
        }
        let changed_since_sync = node.later.first.is_none()
            && at != Self::NOW
            && node.meta.ctime > self.synced
            && node.meta.ctime <= Timestamp::now();
        if changed_since_sync && !self.explains(&node.meta, Seq::END)? {
            return Err(Doubt::Changing.into());
        }
        Ok(Some(node))
    }

    /// Whether the first record of a file that seems to have been in `dir` shows its only name elsewhere.
    fn came_unseen(&self, dir: &Node, file: &Node) -> Result<bool> {
        let first = file.later.first.as_deref().and_then(Entry::change);
        let first = first.filter(|it| !it.meta.has_other_names() && !it.op.is_arrival());
        let Some(first) = first.filter(|_| self.has_gap_after(file.at)) else {
            return Ok(false);
        };
        let mut stays = self.trail_of(dir)?.stays.iter();
        Ok(!stays.any(|stay| stay.path.join(file.path.name()) == first.path))
    }

    /// What the first evidence says was at a name, whether or not history was blind in between.
    pub fn sighting(&self, dir: &Node, name: &OsStr) -> OrDoubt<Option<Node>> {
        Ok(match self.first_evidence(dir, name)?.0 {
            Evidence::Taken(node) => Some(*node),
            Evidence::Free(_) => None,
        })
    }

    /// The same, if the name was `seen` at some time between the instant and this snapshot. It reads no live file.
    pub fn child_given(
        &self,
        dir: &Node,
        name: &OsStr,
        seen: Option<Meta>,
    ) -> OrDoubt<Option<Node>> {
        self.check_open(dir)?;
        let trail = self.trail_of(dir)?;
        let is_evidence = |_: &Stay, _, change: &Change| Ok(!matches!(change.op, Op::Blind(_)));
        let record = self.index.find_named(&trail.stays, name, is_evidence)?;
        let change = record.as_ref().and_then(Entry::change);
        let Some(meta) = change.map_or(seen, |it| (!it.op.is_arrival()).then_some(it.meta)) else {
            return Ok(None);
        };
        let mut node = Node::new(dir.path.join(name), dir.at, meta);
        node.later.seen_at = trail
            .home()
            .filter(|_| record.is_none())
            .map(|it| it.join(name));
        self.with_first_record(node, record).map(Some)
    }

    /// As `sighting`, for a whole path.
    pub fn sighting_at(&self, path: &RelPath, at: Instant) -> OrDoubt<Option<Node>> {
        let root = Some(self.root(at)?).filter(|root| root.later.seen_at.is_some());
        descend(root, path, |dir, name| self.sighting(dir, name))
    }

    fn first_evidence(&self, dir: &Node, name: &OsStr) -> OrDoubt<(Evidence, Option<Blind>)> {
        self.check_open(dir)?;
        let (trail, path, mut blind) = (self.trail_of(dir)?, dir.path.join(name), None);
        let is_evidence = |stay: &Stay, seq, change: &Change| {
            let Op::Blind(cause) = change.op else {
                return Ok(true);
            };
            let is_settled = cause == Blind::Beneath
                && change.unseen.is_none()
                && (self.was_rechecked(&dir.meta, seq)?
                    || self.was_successor_rechecked(stay, seq)?);
            blind = if is_settled { blind } else { Some(cause) };
            Ok(false)
        };
        let is_past = dir.at != Self::NOW;
        let stays = if is_past { &trail.stays[..] } else { &[] };
        let record = self.index.find_named(stays, name, is_evidence)?;
        let live = |home: &RelPath| self.files.node(&home.join(name));
        let node = match record.as_ref().and_then(|it| Some((it.seq, it.change()?))) {
            Some((seq, change)) if change.op.is_arrival() => {
                return Ok((Evidence::Free(seq), blind));
            }
            Some((_, change)) => {
                self.with_first_record(Node::new(path, dir.at, change.meta), record)?
            }
            None => match trail.home().map_or(Ok(None), live)? {
                Some(live) => self.seen_live(path, dir.at, live)?,
                None => return Ok((Evidence::Free(Seq::END), blind)),
            },
        };
        Ok((Evidence::Taken(Box::new(node)), blind))
    }

    /// Takes the attributes from the inode's first record, which may be under another of its names.
    fn with_first_record(&self, mut node: Node, at_path: Option<Entry>) -> OrDoubt<Node> {
        let own = |entry: &Entry, change: &Change| {
            change.meta.same_inode(&node.meta).then(|| entry.clone())
        };
        let mut first = None;
        if node.at != Self::NOW {
            first = self.index.find_change(node.meta.ino, node.at.seq, own)?;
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
        let Some(top) = self.index.id_in(stay, name)? else {
            return Ok(false);
        };
        let (mut dirs, before, mut visited) = (vec![top], until.min(stay.before), 0);
        if (self.last_below(top, before)?).is_some_and(|last| last <= stay.after) {
            return Ok(false);
        }
        while let Some(id) = dirs.pop() {
            for (_, child) in self.index.touched_children(id, stay.after)? {
                visited += 1;
                let first = self.index.first_at_path(child, stay.after, before)?;
                let first = first.as_ref().filter(|entry| entry.event.step().is_some());
                if matches!(first.and_then(Entry::change), Some(it) if !it.op.is_arrival()) {
                    return Ok(true);
                }
                dirs.push(child);
            }
        }
        if visited > 0 {
            let mut searches = self.trails.searches.lock();
            searches.entry((top, before)).or_default().visited += visited;
        }
        Ok(false)
    }

    /// The last record below a path before a position, once searches there have cost enough to make
    /// that worth knowing. A tree that came later would otherwise be searched for each earlier step.
    fn last_below(&self, top: PathId, before: Seq) -> Result<Option<Seq>> {
        const WORTH: usize = 1000;
        let known = self.trails.searches.lock().get(&(top, before)).copied();
        let known = known.unwrap_or_default();
        if known.last.is_some() || known.visited < WORTH {
            return Ok(known.last);
        }
        let (mut dirs, mut last) = (vec![top], Seq(0));
        while let Some(id) = dirs.pop() {
            for (_, child) in self.index.touched_children(id, Seq(0))? {
                let entry = self.index.last_at_path(child, before)?;
                last = entry.map_or(last, |entry| last.max(entry.seq));
                dirs.push(child);
            }
        }
        let last = Some(last);
        (self.trails.searches.lock()).insert((top, before), Searches { last, ..known });
        Ok(last)
    }

    /// The names in `dir` at or below which something has been recorded since.
    pub fn touched(&self, dir: &Node) -> Result<Names> {
        let mut names = Names::new();
        for stay in &self.trail_of(dir)?.stays {
            names.extend(self.index.touched_in(stay)?.into_iter().map(|it| it.0));
        }
        Ok(names)
    }

    /// Every name that `dir` may have held. `child` says which it did.
    pub fn candidates(&self, dir: &Node) -> OrDoubt<Names> {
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

    /// The mtime that a directory had, which every later change to its entries has moved.
    pub fn mtime_of_dir(&self, dir: &Node) -> Result<i128> {
        let (mut earliest, mut mtime) = (dir.next_record().unwrap_or(Seq::END), dir.meta.mtime);
        for stay in &self.trail_of(dir)?.stays {
            for (_, child) in self.index.touched_in(stay)? {
                let during = (stay.after, stay.before.min(earliest));
                self.index.find_at(Some(child), during, |seq, change| {
                    (earliest, mtime) = change.dir_mtime.map_or((earliest, mtime), |it| (seq, it));
                    Ok(change.dir_mtime.is_some())
                })?;
            }
        }
        Ok(mtime)
    }

    fn recorded_dir(&self, path: &RelPath, parent: PathId) -> Result<Recorded> {
        if let Some(known) = self.trails.dirs.lock().get(path) {
            return Ok(known.clone());
        }
        let arrival = |entry: &Entry| match entry.change().map(|change| &change.op) {
            Some(Op::MovedOut { to, arrives }) => {
                Some((to.clone(), entry.seq.plus((*arrives).into())))
            }
            _ => None,
        };
        let mut found = None;
        if let Some(id) = self.index.child_id(parent, path.name())? {
            let entries = self.index.departures(id)?;
            found = Some((id, entries.iter().map(|it| (it.seq, arrival(it))).collect()));
        }
        self.trails.dirs.lock().insert(path.clone(), found.clone());
        Ok(found)
    }

    /// The trail of the directory that was at `path` just after `seq`.
    pub fn trail(&self, path: &RelPath, seq: Seq) -> Result<Trail> {
        let (mut path, mut after) = (path.clone(), seq);
        let mut stays = Vec::new();
        loop {
            let (mut id, mut above) = (Some(PathId::ROOT), RelPath::root());
            let mut first: Option<(RelPath, Departure)> = None;
            for name in path.names() {
                above.push(name);
                let recorded = id
                    .take()
                    .map_or(Ok(None), |dir| self.recorded_dir(&above, dir));
                let Some((found, departures)) = recorded? else {
                    break;
                };
                id = Some(found);
                let next = departures.get(departures.partition_point(|(seq, _)| *seq <= after));
                if let Some(next) =
                    next.filter(|next| first.as_ref().is_none_or(|(_, first)| next.0 < first.0))
                {
                    first = Some((above.clone(), next.clone()));
                }
            }
            stays.push(Stay {
                path: path.clone(),
                id,
                after,
                before: first.as_ref().map_or(Seq::END, |(_, (seq, _))| *seq),
            });
            let Some((moved, arrival)) = first.and_then(|(from, (_, to))| {
                to.and_then(|(to, arrival)| Some((path.rebased(&from, &to)?, arrival)))
            }) else {
                return Ok(Trail { stays });
            };
            (path, after) = (moved, arrival);
        }
    }

    /// What the name `path`, as it was just after `seq`, is called now that directories have moved.
    pub fn carried_forward(&self, path: &RelPath, seq: Seq) -> Result<Option<RelPath>> {
        let trail = self.trail(&path.parent(), seq)?;
        Ok(trail.home().map(|dir| dir.join(path.name())))
    }
}

fn descend(
    root: Option<Node>,
    path: &RelPath,
    child: impl Fn(&Node, &OsStr) -> OrDoubt<Option<Node>>,
) -> OrDoubt<Option<Node>> {
    path.names().try_fold(root, |dir, name| {
        let dir = dir.filter(|dir| dir.is_dir());
        dir.map_or(Ok(None), |dir| child(&dir, name))
    })
}

fn doubt_of(cause: Blind) -> Doubt {
    match cause {
        Blind::Beneath => Doubt::Unseen,
        Blind::Expired => Doubt::Lost(Loss::Expired),
    }
}

/// When a directory left a path, and if it moved, where to and when it arrived.
type Departure = (Seq, Option<(RelPath, Seq)>);

type Recorded = Option<(PathId, Arc<[Departure]>)>;

#[derive(Default)]
pub struct TrailCache {
    dirs: Mutex<HashMap<RelPath, Recorded>>,
    searches: Mutex<HashMap<(PathId, Seq), Searches>>,
}

/// Those for a record below a path and before a position, which found none.
#[derive(Default, Clone, Copy)]
struct Searches {
    visited: usize,
    last: Option<Seq>,
}
