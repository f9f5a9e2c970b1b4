//! Follows a file as a person would: forward through renames and across saves that replace its inode,
//! and backward to what it, or a directory above it, was called before.

use std::collections::{BTreeMap, HashMap};

use parking_lot::Mutex;

use super::Renames;
use crate::error::Result;
use crate::store::{Change, Entry, Instant, Op, PathId, Seq, StepId, StepKind};
use crate::sys::RelPath;
use crate::tree::{OrDoubt, Split};

impl Renames<'_> {
    /// The next time after `seq` that the name `path` comes or goes, under whatever its directory is called by then.
    /// With `net_since`, steps after it that were undone do not count, nor do their undos.
    fn next_name_change(
        self,
        path: &RelPath,
        seq: Seq,
        net_since: Option<Seq>,
    ) -> Result<Option<Entry>> {
        let stays = self.history.trail(&path.parent(), seq)?.stays;
        self.index.find_named(&stays, path.name(), |_, _, change| {
            let is_undone = |since| self.cancels_out(change.by.step, &change.path, since);
            Ok(change.op.changes_name() && !net_since.map_or(Ok(false), is_undone)?)
        })
    }

    /// Where the file that was at `path` just after `seq` is now, or would be had it not been deleted.
    /// It is not followed through a change of name that `stops` at, given the record and its number.
    pub fn whereabouts(
        self,
        path: &RelPath,
        seq: Seq,
        stops: impl FnMut(&Change, Seq) -> bool,
    ) -> Result<RelPath> {
        self.follow_name(path, seq, Some(seq), stops)
    }

    /// The same to the end. Asking this of every version of a file costs no more than asking it of the first.
    pub fn home_of(self, path: &RelPath, seq: Seq) -> Result<RelPath> {
        Ok(self.way_of(path, seq)?.0)
    }

    /// The same, and whether all the records on the way have that name.
    pub fn way_of(self, path: &RelPath, seq: Seq) -> Result<Way> {
        let (mut passed, mut known, mut pairs) = (Vec::new(), None, None);
        let ways = &self.history.undone.ways;
        let home = self.whereabouts(path, seq, |change, at| {
            // Which records count depends on `seq` only by the pairs that lie after it.
            let key = (*pairs.get_or_insert_with(|| self.pairs_after(seq)), at);
            known = ways.lock().get(&key).cloned();
            passed.push((key, change.path.clone()));
            known.is_some()
        })?;
        let (home, mut has_kept_name) = known.unwrap_or((home, true));
        let (mut ways, mut later) = (ways.lock(), None);
        for (key, name) in passed.iter().rev() {
            has_kept_name &= later.replace(name).is_none_or(|later| later == name);
            ways.insert(*key, (home.clone(), has_kept_name));
        }
        Ok((home, has_kept_name && later.is_none_or(|it| it == path)))
    }

    /// How many steps cancel out after `since`. `cancels_out` must have been asked about that position.
    fn pairs_after(self, since: Seq) -> usize {
        let known = self.history.undone.pairs.lock();
        known.pairs.values().filter(|it| it.0 > since).count()
    }

    /// The same for the name that it had at `until`, whatever was undone later.
    pub fn whereabouts_at(self, path: &RelPath, seq: Seq, until: Seq) -> Result<RelPath> {
        self.follow_name(path, seq, None, |_, seq| seq > until)
    }

    fn follow_name(
        self,
        path: &RelPath,
        mut seq: Seq,
        net_since: Option<Seq>,
        mut stops: impl FnMut(&Change, Seq) -> bool,
    ) -> Result<RelPath> {
        let mut path = path.clone();
        while let Some(entry) = self.next_name_change(&path, seq, net_since)? {
            let Some(change) = entry.change().filter(|change| !stops(change, entry.seq)) else {
                break;
            };
            (path, seq) = (change.path.clone(), entry.seq);
            if let Op::MovedOut { to, arrives } = &change.op {
                // An editor moves the old file aside and writes a new one: that is no rename.
                let next = self.next_name_change(&path, seq, net_since)?;
                let is_save = *arrives == 1
                    && next.and_then(|next| Some(next.change()?.by.step)) == Some(change.by.step);
                if !is_save {
                    (path, seq) = (to.clone(), seq.plus((*arrives).into()));
                }
            }
        }
        self.place_now(&path, seq)
    }

    /// The steps that have put another file in the place of the one that was at `path` just after `seq`.
    /// A save is none: it takes the old inode away and makes the new one in the same step.
    pub fn replacers(self, path: &RelPath, seq: Seq) -> Result<Vec<StepId>> {
        let (mut arrivals, mut left_in) = (Vec::new(), None);
        self.whereabouts(path, seq, |change, seq| {
            if change.op.is_arrival() {
                arrivals.push((change.by.step, change.meta.ino, seq, left_in));
            }
            left_in = Some(change.by.step);
            false
        })?;
        let mut replacers = Vec::new();
        for (step, ino, arrived, left_in) in arrivals {
            let span = self.index.step(step)?;
            let Some(span) = span.filter(|span| span.step.kind == StepKind::Command) else {
                continue;
            };
            let during = (span.first.previous(), arrived.plus(1));
            let is_new = (self.index).has_change(ino, during, |_, it| it.op == Op::Born)?;
            replacers.extend((!is_new || left_in != Some(step)).then_some(step));
        }
        Ok(replacers)
    }

    /// What `path`, as of `seq`, is called now that directories have moved, even if some are gone.
    pub fn place_now(self, path: &RelPath, seq: Seq) -> Result<RelPath> {
        for dir in path.above() {
            let trail = self.history.trail(&dir, seq)?;
            if let Some(moved) = trail.home().and_then(|home| path.rebased(&dir, home)) {
                return Ok(moved);
            }
        }
        Ok(path.clone())
    }

    /// Where `path`, as of `at`, belongs once the live directories in `moves` have gone to their new
    /// places. A directory that took one of its names later has no say.
    pub fn place_after(
        self,
        path: &RelPath,
        at: Instant,
        moves: &BTreeMap<RelPath, RelPath>,
    ) -> OrDoubt<RelPath> {
        for dir in path.above() {
            if self.history.node(&dir, at)?.is_some_and(|it| it.is_dir())
                && let Some(home) = self.history.trail(&dir, at.seq)?.home()
                && let Some(moved) = path.rebased(&dir, moves.get(home).unwrap_or(home))
            {
                return Ok(moved);
            }
        }
        Ok(path.clone())
    }

    /// The renames to `path` or to a directory above it between two positions, newest first.
    fn arrivals(self, path: &RelPath, after: Seq, before: Seq) -> Result<Vec<Arrival>> {
        let (mut id, mut arrivals) = (PathId::ROOT, Vec::new());
        for name in path.names() {
            let Some(child) = self.index.child_id(id, name)? else {
                break;
            };
            id = child;
            for entry in self.index.at_path(id, after, before)? {
                if let Some(change) = entry.change()
                    && let Op::MovedIn { from, .. } = &change.op
                    && let Some(from) = path.rebased(&change.path, from)
                    && (change.meta.is_dir() || change.path == *path)
                {
                    arrivals.push(Arrival {
                        seq: entry.seq,
                        from,
                        is_of_directory: change.meta.is_dir(),
                    });
                }
            }
        }
        arrivals.sort_by_key(|arrival| std::cmp::Reverse(arrival.seq));
        Ok(arrivals)
    }

    /// Every name under which `paths` have history after `after`, their present ones included.
    pub fn former_names(self, paths: &[RelPath], after: Seq) -> Result<FormerNames> {
        let mut names = FormerNames::only(paths.iter().cloned()).0;
        let mut known: std::collections::HashMap<RelPath, Seq> = names.iter().cloned().collect();
        let mut next = 0;
        while let Some((path, until)) = names.get(next).cloned() {
            for Arrival { seq, from, .. } in self.arrivals(&path, after, until)? {
                if known.get(&from).is_none_or(|&until| until < seq) {
                    known.insert(from.clone(), seq);
                    names.push((from, seq));
                }
            }
            next += 1;
        }
        Ok(FormerNames(names, Default::default()))
    }

    /// Whether anything has been recorded at or below `path`, under any name that it has had.
    pub fn has_records_of(self, path: &RelPath) -> Result<bool> {
        for (name, _) in self.former_names(std::slice::from_ref(path), Seq(0))?.0 {
            if self.index.path_id(&name)?.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// What the directory that is now at `dir` was called just after `seq`, or if it is younger, at first.
    pub fn directory_origin(self, dir: &RelPath, seq: Seq) -> Result<RelPath> {
        let (mut path, mut before) = (dir.clone(), Seq::END);
        'earlier: loop {
            let arrivals = self.arrivals(&path, seq, before)?;
            for arrival in arrivals.into_iter().filter(|it| it.is_of_directory) {
                // What arrived may have left again, and another directory been made in its place.
                if self.history.trail(&path, arrival.seq)?.home() == Some(dir) {
                    (path, before) = (arrival.from, arrival.seq);
                    continue 'earlier;
                }
            }
            return Ok(path);
        }
    }

    /// Where the file or directory that is now at `path` was at `at`, if that is somewhere else.
    pub fn origin(self, path: &RelPath, at: Instant) -> Result<Option<RelPath>> {
        let names = self.former_names(std::slice::from_ref(path), at.seq)?;
        for (name, _) in names.0.into_iter().skip(1) {
            let Ok(Some(node)) = self.history.node(&name, at).split()? else {
                continue;
            };
            let now = if node.meta.is_dir() {
                self.history.home_of_dir(&node)?
            } else {
                Some(self.whereabouts_at(&name, at.seq, Seq::END)?)
            };
            if now.as_ref() == Some(path) && name != *path {
                return Ok(Some(name));
            }
        }
        Ok(None)
    }

    /// Whether what `step` did to `path` is half of a pair that lies wholly after `since`.
    fn cancels_out(self, step: StepId, path: &RelPath, since: Seq) -> Result<bool> {
        let _index_first = self.index.lock();
        let known = &mut *self.history.undone.pairs.lock();
        while known.reached.is_none_or(|reached| reached > since) {
            let reached = known.reached.unwrap_or(Seq::END);
            let Some(span) = self.index.step_ending_before(reached)? else {
                known.reached = Some(Seq(0));
                break;
            };
            known.reached = Some(span.last);
            let done = match span.step.kind {
                StepKind::Undo { of, scope } => {
                    known.unpaired.insert(of, (span.step.id, scope));
                    continue;
                }
                StepKind::Redo { of, .. } => of,
                _ => span.step.id,
            };
            if let Some((undo, scope)) = known.unpaired.remove(&done) {
                known
                    .pairs
                    .insert(span.step.id, (span.first, scope.clone()));
                known.pairs.insert(undo, (span.first, scope));
            }
        }
        let pair = known.pairs.get(&step);
        Ok(pair.is_some_and(|(began, scope)| *began > since && path.within(scope)))
    }
}

/// The names that some paths have had, each with the last position at which it held.
#[derive(Debug, Default, Clone)]
pub struct FormerNames(
    Vec<(RelPath, Seq)>,
    std::sync::OnceLock<rustc_hash::FxHashSet<RelPath>>,
);

impl FormerNames {
    pub fn only(paths: impl IntoIterator<Item = RelPath>) -> Self {
        let names = paths.into_iter().map(|path| (path, Seq::END));
        Self(names.collect(), Default::default())
    }

    /// Whether `path` lies within one of them.
    pub fn cover(&self, path: &RelPath) -> bool {
        if self.0.len() <= 16 {
            return path.within_any(self.all());
        }
        let names = self.1.get_or_init(|| self.all().cloned().collect());
        path.ancestors()
            .chain([RelPath::root()])
            .any(|above| names.contains(&above))
    }

    pub fn all(&self) -> impl Iterator<Item = &RelPath> {
        self.since(Seq(0))
    }

    /// The names that were still in use at `seq`, or came into use later.
    pub fn since(&self, seq: Seq) -> impl Iterator<Item = &RelPath> {
        let in_use = self.0.iter().filter(move |(_, until)| *until >= seq);
        in_use.map(|(path, _)| path)
    }
}

/// A rename that brought something to a path.
struct Arrival {
    seq: Seq,
    /// What the path was called before it.
    from: RelPath,
    is_of_directory: bool,
}

/// The steps that cancel out, one that was undone and its undo, as learnt by going back through the steps.
#[derive(Default)]
pub struct UndoneCache {
    pairs: Mutex<UndonePairs>,
    /// From a record on, by the number of steps that cancel out, and that record.
    ways: Mutex<HashMap<(usize, Seq), Way>>,
}

/// Where a file is now, and whether it has had one name all the way.
type Way = (RelPath, bool);

#[derive(Default)]
struct UndonePairs {
    /// The end of the oldest step seen.
    reached: Option<Seq>,
    /// Undos whose step is still to come, by that step.
    unpaired: HashMap<StepId, (StepId, RelPath)>,
    /// For both steps of a pair, where the first began and what the undo covered.
    pairs: HashMap<StepId, (Seq, RelPath)>,
}
