//! Where history is blind, and whether something changed there.

use std::collections::{BTreeSet, HashMap};
use std::ops::ControlFlow;
use std::sync::OnceLock;

use super::History;
use crate::error::Result;
use crate::policy::{Action, Rules};
use crate::store::{
    Base, Blind, Change, Entry, EntryKind, Event, Gap, GapCause, Index, Instant, Op, Seq, StepId,
};
use crate::sys::clock::{FILE_CLOCK_LAG, SECOND};
use crate::sys::{Meta, RelPath, Timestamp};
use crate::tree::{Doubt, Node, Split};

pub type BlindSpots = OnceLock<Markers>;

#[derive(Default)]
pub struct Markers {
    /// For each path, the last time that it went blind, by cause.
    last: HashMap<RelPath, [Seq; 2]>,
    /// Each step's first since the start of history.
    pub first: HashMap<StepId, Seq>,
}

/// Oldest first. One that is still open ends at `Timestamp::MAX`.
pub struct RecordedGaps(Vec<(Gap, GapPosition)>);

/// Where a gap lies among the entries, which its times do not tell once the clock has been wrong.
#[derive(Debug, Default, Clone, Copy)]
struct GapPosition {
    /// It began after this entry.
    after: Seq,
    /// The entry at which the clock was last set back before its end.
    clock_step: Seq,
    /// The first such entry after its end. From there on its times may seem to lie ahead.
    next_clock_step: Option<Seq>,
}

impl RecordedGaps {
    pub fn load(index: &Index, base: &Base) -> Result<Self> {
        let open_gap = |from, cause| Gap::new(from..Timestamp::MAX, cause);
        let mut entries = Vec::new();
        for kind in [EntryKind::Gap, EntryKind::Capture, EntryKind::ClockStep] {
            entries.extend(index.of_kind(kind, Seq(0))?);
        }
        entries.sort_by_key(|entry| entry.seq);
        let (mut gaps, mut exposed, mut closed, mut step) = (Vec::new(), None, None, Seq(0));
        let mut last_closed = Seq(0);
        let placed = |gap: Gap, clock_step, last_closed| {
            let is_closed = matches!(gap.cause, GapCause::Unmounted | GapCause::Crash);
            let after = if is_closed { last_closed } else { Seq(0) };
            (
                gap,
                GapPosition {
                    after,
                    clock_step,
                    next_clock_step: None,
                },
            )
        };
        for entry in entries {
            match entry.event {
                Event::Gap(gap) => {
                    exposed.take_if(|open: &mut Gap| open.from == gap.from);
                    gaps.push(placed(gap, step, last_closed));
                }
                Event::ClockStep { .. } => {
                    step = entry.seq;
                    for (_, place) in &mut gaps {
                        place.next_clock_step.get_or_insert(step);
                    }
                }
                Event::Exposed { since } => exposed = Some(open_gap(since, GapCause::Beneath)),
                Event::Closed { at, crashed } => {
                    let ended = exposed.take().map(|open| Gap { to: at, ..open });
                    gaps.extend(ended.map(|gap| placed(gap, step, last_closed)));
                    last_closed = entry.seq;
                    closed = Some(open_gap(at, GapCause::of_closing(crashed)));
                }
                _ => closed = None,
            }
        }
        let open = exposed.into_iter().chain(closed);
        gaps.extend(open.map(|gap| placed(gap, step, last_closed)));
        // If the clock was set back meanwhile, a change may carry any time up to the end or from the start on.
        for (gap, position) in &mut gaps {
            let is_open = gap.to == Timestamp::MAX;
            let end = if is_open { Timestamp::now() } else { gap.to };
            if end < gap.from {
                gap.from = end.plus(-86_400 * SECOND);
                position.clock_step = if is_open {
                    Seq::END
                } else {
                    position.clock_step
                };
            }
            if gap.cause == GapCause::Damage {
                gap.from = gap.from.plus(-FILE_CLOCK_LAG);
            }
        }
        gaps.retain(|(gap, place)| {
            gap.to > base.keep_start.time || place.clock_step > base.keep_start.seq
        });
        Ok(Self(gaps))
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &Gap> {
        self.0.iter().map(|(gap, _)| gap)
    }

    /// Each gap, with the time after which a change in it came after `at`. Once the clock has been
    /// set back, that is any time in the gap. One that began after the entry `seen` is left out.
    fn since(&self, at: Instant, seen: Seq) -> impl DoubleEndedIterator<Item = (Gap, Timestamp)> {
        let counts = move |(_, place): &&(Gap, GapPosition)| {
            place.after < seen && place.next_clock_step.is_none_or(|step| step > at.seq)
        };
        self.0
            .iter()
            .filter(counts)
            .map(move |&(gap, place)| match gap.cause {
                _ if place.clock_step > at.seq => (gap, gap.from),
                GapCause::Damage if at.time < gap.to => (gap, at.time.plus(-FILE_CLOCK_LAG)),
                _ => (gap, at.time),
            })
    }

    /// The one that `time` lies in, after `at`. `seen` is the entry that shows that time.
    fn with(&self, time: Timestamp, at: Instant, seen: Seq) -> Option<Gap> {
        let holds = |(gap, since): &(Gap, Timestamp)| {
            // A ctime ahead of the clock was made before the clock was set back.
            let is_open = gap.to == Timestamp::MAX;
            let end = if is_open { Timestamp::now() } else { gap.to };
            time > *since && gap.from < time && time <= end
        };
        self.since(at, seen).rfind(holds).map(|(gap, _)| gap)
    }

    /// A change whose record went with the power can have a ctime from just before the crash. A
    /// directory's cannot be told from those that captured changes to its entries leave.
    fn of(&self, meta: &Meta, at: Instant, seen: Seq) -> Option<Gap> {
        let just_after = |gap: &Gap| {
            gap.cause == GapCause::Crash
                && !meta.is_dir()
                && meta.ctime <= gap.from
                && gap.from.max(at.time) < meta.ctime.plus(FILE_CLOCK_LAG)
                && at.time < gap.to
        };
        let mut later = self.since(at, Seq::END).map(|(gap, _)| gap);
        (self.with(meta.ctime, at, seen)).or_else(|| later.find(just_after))
    }
}

impl History {
    /// Whether anything may have changed unseen since `at`, so that only a scan can tell.
    pub fn has_gap_after(&self, at: Instant) -> bool {
        self.last_gap_after(at).is_some()
    }

    pub fn last_gap_after(&self, at: Instant) -> Option<Gap> {
        let mut gaps = self.gaps.since(at, Seq::END);
        gaps.rfind(|(gap, since)| gap.to > *since)
            .map(|(gap, _)| gap)
    }

    /// Whether the last record up to `seq` left the inode with this ctime.
    pub fn explains(&self, meta: &Meta, seq: Seq) -> Result<bool> {
        let last = self.index.last_of_inode(meta.ino, seq)?;
        Ok(last.and_then(|entry| Some(entry.change()?.ctime_after)) == Some(meta.ctime))
    }

    /// `meta` is the first sight of an inode after `at`, in the entry `seen`. Says why it may not have
    /// been so at `at`.
    pub(super) fn changed_unseen(
        &self,
        meta: &Meta,
        at: Instant,
        seen: Seq,
    ) -> Result<Option<Doubt>> {
        // Before the start, only the records of kept paths are left.
        let expired = (at.seq < self.base.start.seq && meta.ctime > at.time)
            .then_some(Doubt::Lost(crate::store::Loss::Expired));
        match self.gaps.of(meta, at, seen).map(Doubt::Gap).or(expired) {
            Some(doubt) if !self.explains(meta, at.seq)? => Ok(Some(doubt)),
            _ => Ok(None),
        }
    }

    pub fn went_blind(&self, path: &RelPath, cause: Blind, after: Seq) -> Result<bool> {
        Ok(self.last_blind(path, cause)? > after)
    }

    /// Zero if it never did.
    pub(super) fn last_blind(&self, path: &RelPath, cause: Blind) -> Result<Seq> {
        let last = self.markers()?.last.get(path);
        Ok(last.map_or(Seq(0), |last| last[cause as usize]))
    }

    pub(super) fn markers(&self) -> Result<&Markers> {
        if let Some(known) = self.blind.get() {
            return Ok(known);
        }
        let mut markers = Markers::default();
        for entry in self.index.of_kind(EntryKind::Blind, Seq(0))? {
            if let Event::Change(change) = entry.event
                && let Op::Blind(cause) = change.op
            {
                if entry.seq > self.base.start.seq {
                    markers.first.entry(change.by.step).or_insert(entry.seq);
                }
                markers.last.entry(change.path).or_default()[cause as usize] = entry.seq;
            }
        }
        Ok(self.blind.get_or_init(|| markers))
    }

    /// Whether something live came about unseen since `at`. No record never means "delete it".
    pub fn appeared_unseen(&self, live: &Node, at: Instant) -> Result<Option<Doubt>> {
        let doubt = match self.gap_of_live(live, at)? {
            Some(gap) => Doubt::Gap(gap),
            None if self.went_blind(&live.path, Blind::Beneath, at.seq)? => Doubt::Unseen,
            None => return Ok(None),
        };
        Ok((!self.is_recorded(&live.meta, Seq::END)?).then_some(doubt))
    }

    /// Whether the inode has a record up to `seq`.
    pub fn is_recorded(&self, inode: &Meta, seq: Seq) -> Result<bool> {
        let last = self.index.last_of_inode(inode.ino, seq)?;
        let last = last.and_then(|entry| Some(entry.change()?.meta));
        Ok(last.is_some_and(|meta| meta.same_inode(inode)))
    }

    /// Whether a live file was last changed since `at`, at a time when nothing was recorded.
    pub fn changed_in_gap(&self, live: &Node, at: Instant) -> Result<bool> {
        Ok(!live.meta.is_dir()
            && self.gap_of_live(live, at)?.is_some()
            && !self.explains(&live.meta, Seq::END)?)
    }

    /// The gap since `at` in which something live last changed, unless a directory above was made
    /// after that. A rewind builds directories in the store, which goes on while the daemon is down.
    fn gap_of_live(&self, live: &Node, at: Instant) -> Result<Option<Gap>> {
        // While capture goes on, a ctime alone proves nothing: a directory can arrive with its contents.
        let gap = self.gaps.with(live.meta.ctime, at, Seq::END);
        let gap = gap.filter(|gap| !gap.cause.is_partial());
        for path in live.path.above().take_while(|_| gap.is_some()) {
            let Ok(Some(dir)) = self.live_meta(&path) else {
                continue;
            };
            let is_birth = |entry: &Entry, change: &Change| {
                (live.meta.ctime..=Timestamp::now()).contains(&entry.time)
                    && change.op == Op::Born
                    && change.meta.same_inode(&dir)
            };
            if (self.index).has_change(dir.ino, (at.seq, Seq::END), is_birth)? {
                return Ok(None);
            }
        }
        Ok(gap)
    }

    /// The doubt of a directory that has moved to a path which has gone with no record: in a gap, or as a
    /// regenerable tree of a recovered workspace, or because the backup lacked it.
    fn out_of_sight(&self, dir: &Node) -> Result<Option<Doubt>> {
        let trail = self.trail_of(dir)?;
        let Some(last) = trail.stays.last().filter(|it| it.path != dir.path) else {
            return Ok(None);
        };
        let (home, departs) = (&last.path, |_, it: &Change| Ok(it.op.is_departure()));
        let has_vanished = match last.before {
            Seq::END => matches!(self.live_meta(home), Ok(None)),
            // Without a record of its own, it was gone when a directory above it was removed.
            end => (self
                .index
                .find_at(last.id, (last.after, end.plus(1)), departs)?)
            .is_none(),
        };
        if !has_vanished {
            return Ok(None);
        }
        let skips = |rules: &Rules| rules.find(Action::Skip, home, true).is_some();
        if self.skips_since(dir.at)?.iter().any(skips) {
            return Ok(Some(Doubt::Unseen));
        }
        if let Some(gap) = self.last_gap_after(dir.at) {
            return Ok(Some(Doubt::Entries(gap)));
        }
        for above in home.ancestors() {
            if self.went_blind(&above, Blind::Beneath, dir.at.seq)? {
                return Ok(Some(Doubt::Unseen));
            }
        }
        Ok(None)
    }

    /// Each time that a directory itself has been seen since its instant, with the entry that saw it.
    fn sights_of(&self, dir: &Node) -> Result<Vec<(Meta, Seq)>> {
        if dir.next_record().is_none() {
            return Ok(vec![(dir.meta, Seq::END)]);
        }
        let mut sights = Vec::new();
        let has_ended = self.follow(dir, |seq, change| {
            sights.push((change.meta, seq));
            true
        })?;
        if !has_ended
            && let Some(home) = self.trail_of(dir)?.home()
            && let Ok(Some(now)) = self.live_meta(home)
        {
            sights.extend(now.same_inode(&dir.meta).then_some((now, Seq::END)));
        }
        Ok(sights)
    }

    /// Why the listing or the attributes of a directory may be incomplete.
    pub fn directory_doubt(&self, dir: &Node) -> Result<Option<Doubt>> {
        if dir.is_implied || dir.later.changed_beneath || self.outdated_since(dir)?.is_some() {
            return Ok(Some(Doubt::Unseen));
        }
        let vanished = self.out_of_sight(dir)?;
        if vanished.is_some() || !self.has_gap_after(dir.at) {
            return Ok(vanished);
        }
        // Captured changes to its entries move a directory's ctime too.
        let mut explained_by = dir.at.seq;
        for (meta, seen) in self.sights_of(dir)? {
            if let Some(own) = self.gaps.with(meta.ctime, dir.at, seen)
                && (!own.cause.is_partial() || self.touched(dir)?.is_empty())
                && !self.explains(&meta, explained_by)?
            {
                return Ok(Some(Doubt::Entries(own)));
            }
            explained_by = seen;
        }
        // The first change to its entries after a gap found the mtime that the gap left.
        let mut found = None;
        for stay in &self.trail_of(dir)?.stays {
            let Some(id) = stay.id.filter(|_| found.is_none()) else {
                continue;
            };
            self.index
                .of_children(id, stay.after, stay.before, |entry| {
                    if let Some(mtime) = entry.change().and_then(|change| change.dir_mtime)
                        && let mtime = Timestamp::saturating(mtime)
                        && let Some(gap) = self.gaps.with(mtime, dir.at, entry.seq)
                        && !gap.cause.is_partial()
                        && !(gap.from..gap.to).contains(&entry.time)
                        && !self.accounts_for_mtime(dir, mtime, entry.seq)?
                    {
                        found = Some(Doubt::Entries(gap));
                        return Ok(ControlFlow::Break(()));
                    }
                    Ok(ControlFlow::Continue(()))
                })?;
        }
        // Only the baseline knows of a new mode, once such a change has moved the ctime on.
        if found.is_none() && self.index.hides_attributes_of(&dir.meta, dir.at.seq)? {
            return Ok(Some(Doubt::Unseen));
        }
        Ok(found)
    }

    /// For a path that seems to have been free at `at`: the directory from which it may have gone unseen since.
    pub fn absence_doubt(&self, path: &RelPath, at: Instant) -> Result<Option<(RelPath, Doubt)>> {
        for name in path.ancestors().take_while(|_| self.has_gap_after(at)) {
            let is_free = matches!(self.node(&name, at).split()?, Ok(None));
            let dir = self.node(&name.parent(), at).split()?.ok().flatten();
            let Some(dir) = dir.filter(|dir| is_free && dir.is_dir()) else {
                continue;
            };
            let stays = &self.trail_of(&dir)?.stays;
            let first = self
                .index
                .find_named(stays, name.name(), |_, _, _| Ok(true))?;
            let is_before = |gap: &Gap| first.as_ref().is_some_and(|it| it.time <= gap.from);
            let doubt = self.directory_doubt(&dir)?;
            let doubt = doubt.filter(|it| matches!(it, Doubt::Entries(gap) if !is_before(gap)));
            return Ok(doubt.map(|doubt| (dir.path, doubt)));
        }
        Ok(None)
    }

    /// Every set of `skip` rules that has been in force since `at`.
    pub fn skips_since(&self, at: Instant) -> Result<Vec<Rules>> {
        let then = self.index.last_of_kind(EntryKind::Skips, at.seq)?;
        let since = self.index.of_kind(EntryKind::Skips, at.seq)?;
        let patterns = |entry: Entry| match entry.event {
            Event::Skips { patterns } if !patterns.is_empty() => Some(patterns),
            _ => None,
        };
        let sets = BTreeSet::from_iter(then.into_iter().chain(since).filter_map(patterns));
        let rules = |set: Vec<String>| Rules::new(set.iter().map(|it| (Action::Skip, &**it))).ok();
        Ok(sets.into_iter().filter_map(rules).collect())
    }
}
