//! Where history is blind, and whether something changed there.

use std::collections::{BTreeSet, HashMap};
use std::ops::ControlFlow;
use std::sync::OnceLock;

use super::{Doubt, History, Node};
use crate::error::Result;
use crate::policy::{Action, Rules};
use crate::store::{Base, Blind, EntryKind, Event, Gap, GapCause, Index, Instant, Op, Seq};
use crate::sys::clock::{FILE_CLOCK_LAG, SECOND};
use crate::sys::{Meta, RelPath, Timestamp};

#[derive(Default)]
pub struct GapCache {
    /// For each path, the last time that it went blind, by cause.
    spots: OnceLock<HashMap<RelPath, [Seq; 2]>>,
    positions: OnceLock<Vec<GapPosition>>,
}

/// Where a gap lies among the entries, which its times do not tell once the clock has been wrong.
#[derive(Debug, Default, Clone, Copy)]
struct GapPosition {
    /// It began after this entry.
    after: Seq,
    /// The entry at which the clock was last set back before its end.
    clock_step: Seq,
}

pub fn load(index: &Index, base: &Base) -> Result<Vec<Gap>> {
    Ok(with_clock_steps(index, base)?
        .into_iter()
        .map(|(gap, _)| gap)
        .collect())
}

fn with_clock_steps(index: &Index, base: &Base) -> Result<Vec<(Gap, GapPosition)>> {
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
        (gap, GapPosition { after, clock_step })
    };
    for entry in entries {
        match entry.event {
            Event::Gap(gap) => {
                exposed.take_if(|open: &mut Gap| open.from == gap.from);
                gaps.push(placed(gap, step, last_closed));
            }
            Event::ClockStep { .. } => step = entry.seq,
            Event::Exposed { since } => {
                exposed = Some(Gap {
                    from: since,
                    to: Timestamp::MAX,
                    cause: GapCause::Beneath,
                })
            }
            Event::Closed { at, crashed } => {
                gaps.extend(
                    exposed
                        .take()
                        .map(|open| placed(Gap { to: at, ..open }, step, last_closed)),
                );
                last_closed = entry.seq;
                closed = Some(Gap {
                    from: at,
                    to: Timestamp::MAX,
                    cause: if crashed {
                        GapCause::Crash
                    } else {
                        GapCause::Unmounted
                    },
                });
            }
            _ => closed = None,
        }
    }
    gaps.extend(
        exposed
            .into_iter()
            .chain(closed)
            .map(|gap| placed(gap, step, last_closed)),
    );
    // If the clock was set back meanwhile, a change may carry any time up to the end or from the start on.
    for (
        gap,
        GapPosition {
            clock_step: step, ..
        },
    ) in &mut gaps
    {
        let is_open = gap.to == Timestamp::MAX;
        let end = if is_open { Timestamp::now() } else { gap.to };
        if end < gap.from {
            gap.from = end.plus(-86_400 * SECOND);
            *step = if is_open { Seq::END } else { *step };
        }
        if gap.cause == GapCause::Damage {
            gap.from = gap.from.plus(-FILE_CLOCK_LAG);
        }
    }
    gaps.retain(|(gap, place)| {
        gap.to > base.keep_start.time || place.clock_step > base.keep_start.seq
    });
    Ok(gaps)
}

impl History {
    /// Whether anything may have changed unseen since `at`, so that only a scan can tell.
    pub fn has_gap_after(&self, at: Instant) -> bool {
        self.gaps_since(at, Seq::END)
            .any(|(gap, since)| gap.to > since)
    }

    /// Each gap, with the time after which a change in it came after `at`. Once the clock has been
    /// set back, that is any time in the gap. One that began after the entry `seen` is left out.
    fn gaps_since(
        &self,
        at: Instant,
        seen: Seq,
    ) -> impl DoubleEndedIterator<Item = (Gap, Timestamp)> {
        // `load` has already read the same rows of the same snapshot.
        let places = self.blind.positions.get_or_init(|| {
            with_clock_steps(&self.index, &self.base)
                .into_iter()
                .flatten()
                .map(|(_, place)| place)
                .collect()
        });
        let place = |number: usize| places.get(number).copied().unwrap_or_default();
        let gaps = self.gaps.iter().enumerate();
        gaps.filter(move |(number, _)| place(*number).after < seen)
            .map(move |(number, &gap)| {
                let lag = if gap.cause == GapCause::Damage && at.time < gap.to {
                    FILE_CLOCK_LAG
                } else {
                    0
                };
                (
                    gap,
                    if place(number).clock_step > at.seq {
                        gap.from
                    } else {
                        at.time.plus(-lag)
                    },
                )
            })
    }

    /// `seen` is the entry that shows `time`.
    fn gap_with(&self, time: Timestamp, at: Instant, seen: Seq) -> Option<Gap> {
        // A ctime ahead of the clock was made before the clock was set back.
        self.gaps_since(at, seen)
            .rfind(|(gap, since)| {
                time > *since && gap.from < time && time <= gap.to.min(Timestamp::now())
            })
            .map(|(gap, _)| gap)
    }

    /// A change whose record went with the power can have a ctime from just before the crash. A
    /// directory's cannot be told from those that captured changes to its entries leave.
    fn gap_of(&self, meta: &Meta, at: Instant, seen: Seq) -> Option<Gap> {
        let latest = meta.ctime.plus(FILE_CLOCK_LAG);
        let just_after = |gap: &&Gap| {
            gap.cause == GapCause::Crash
                && meta.ctime <= gap.from
                && gap.from.max(at.time) < latest
                && at.time < gap.to
        };
        self.gap_with(meta.ctime, at, seen).or_else(|| {
            self.gaps
                .iter()
                .find(just_after)
                .copied()
                .filter(|_| !meta.is_dir())
        })
    }

    /// Whether the last record up to `seq` left the inode with this ctime.
    pub fn explains(&self, meta: &Meta, seq: Seq) -> Result<bool> {
        Ok(self
            .index
            .last_of_inode(meta.ino, seq)?
            .is_some_and(|entry| {
                entry
                    .change()
                    .is_some_and(|change| change.ctime_after == meta.ctime)
            }))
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
        match self.gap_of(meta, at, seen).map(Doubt::Gap).or(expired) {
            Some(doubt) if !self.explains(meta, at.seq)? => Ok(Some(doubt)),
            _ => Ok(None),
        }
    }

    pub fn went_blind(&self, path: &RelPath, cause: Blind, after: Seq) -> Result<bool> {
        Ok(self.last_blind(path, cause)? > after)
    }

    /// Zero if it never did.
    pub(super) fn last_blind(&self, path: &RelPath, cause: Blind) -> Result<Seq> {
        if self.blind.spots.get().is_none() {
            let mut spots: HashMap<RelPath, [Seq; 2]> = HashMap::new();
            for entry in self.index.of_kind(EntryKind::Blind, Seq(0))? {
                if let Event::Change(change) = entry.event
                    && let Op::Blind(cause) = change.op
                {
                    spots.entry(change.path).or_default()[cause as usize] = entry.seq;
                }
            }
            _ = self.blind.spots.set(spots);
        }
        Ok(self
            .blind
            .spots
            .get()
            .and_then(|spots| spots.get(path))
            .map_or(Seq(0), |last| last[cause as usize]))
    }

    /// Whether something live came about unseen since `at`. No record never means "delete it".
    pub fn appeared_unseen(&self, live: &Node, at: Instant) -> Result<Option<Doubt>> {
        // While capture goes on, a ctime alone proves nothing: a directory can arrive with its contents.
        let in_gap = self
            .gap_with(live.meta.ctime, at, Seq::END)
            .filter(|gap| !gap.cause.is_partial())
            .map(Doubt::Gap);
        let in_gap = if in_gap.is_some() && self.arrived_in_directory(live, at)? {
            None
        } else {
            in_gap
        };
        let Some(doubt) = in_gap.or(self
            .went_blind(&live.path, Blind::Beneath, at.seq)?
            .then_some(Doubt::Unseen))
        else {
            return Ok(None);
        };
        let last = self.index.last_of_inode(live.meta.ino, Seq::END)?;
        Ok(last
            .is_none_or(|entry| {
                entry
                    .change()
                    .is_none_or(|change| !change.meta.same_inode(&live.meta))
            })
            .then_some(doubt))
    }

    /// Whether a live file was last changed since `at`, at a time when nothing was recorded.
    pub fn changed_in_gap(&self, live: &Node, at: Instant) -> Result<bool> {
        let in_gap = self
            .gap_with(live.meta.ctime, at, Seq::END)
            .is_some_and(|gap| !gap.cause.is_partial());
        Ok(in_gap
            && !live.meta.is_dir()
            && !self.explains(&live.meta, Seq::END)?
            && !self.arrived_in_directory(live, at)?)
    }

    /// Whether a directory above was made after `live` last changed. A rewind builds directories in
    /// the store, which goes on while the daemon is down.
    fn arrived_in_directory(&self, live: &Node, at: Instant) -> Result<bool> {
        let (mut arrived, since_change) = (false, live.meta.ctime..=Timestamp::now());
        for dir in live
            .path
            .parent()
            .ancestors()
            .filter_map(|path| self.live_meta(&path).ok().flatten())
        {
            self.index.of_inode(dir.ino, at.seq, |entry| {
                arrived |= since_change.contains(&entry.time)
                    && entry.change().is_some_and(|change| {
                        change.op == Op::Born && change.meta.same_inode(&dir)
                    });
                Ok(if arrived {
                    ControlFlow::Break(())
                } else {
                    ControlFlow::Continue(())
                })
            })?;
        }
        Ok(arrived)
    }

    /// Why the listing or the attributes of a directory may be incomplete.
    pub fn directory_doubt(&self, dir: &Node) -> Result<Option<Doubt>> {
        if dir.is_implied || dir.later.changed_beneath || !self.has_gap_after(dir.at) {
            return Ok((dir.is_implied || dir.later.changed_beneath).then_some(Doubt::Unseen));
        }
        // Captured changes to its entries move a directory's ctime too.
        let own = self.gap_with(
            dir.meta.ctime,
            dir.at,
            dir.next_record().unwrap_or(Seq::END),
        );
        let own = if own.is_some_and(|gap| gap.cause.is_partial()) && !self.touched(dir)?.is_empty()
        {
            None
        } else {
            own
        };
        if own.is_some() && !self.explains(&dir.meta, dir.at.seq)? {
            return Ok(own.map(Doubt::Entries));
        }
        // The first change to its entries after a gap found the mtime that the gap left.
        let mut found = None;
        for (id, stay) in self
            .trail_of(dir)?
            .stays
            .iter()
            .filter_map(|stay| Some((stay.id?, stay)))
        {
            self.index
                .of_children(id, stay.after, stay.before, |entry| {
                    let mtime = entry
                        .change()
                        .and_then(|change| change.dir_mtime)
                        .map(Timestamp::saturating);
                    found = mtime
                        .and_then(|mtime| self.gap_with(mtime, dir.at, entry.seq))
                        .filter(|gap| !gap.cause.is_partial() && gap.to <= entry.time);
                    if let Some(mtime) = mtime.filter(|_| found.is_some())
                        && self.accounts_for_mtime(dir, mtime, entry.seq)?
                    {
                        found = None;
                    }
                    Ok(if found.is_some() {
                        ControlFlow::Break(())
                    } else {
                        ControlFlow::Continue(())
                    })
                })?;
            if found.is_some() {
                break;
            }
        }
        Ok(found.map(Doubt::Entries))
    }

    /// Every set of `skip` rules that has been in force since `at`.
    pub fn skips_since(&self, at: Instant) -> Result<Vec<Rules>> {
        let entries = self
            .index
            .last_of_kind(EntryKind::Skips, at.seq)?
            .into_iter()
            .chain(self.index.of_kind(EntryKind::Skips, at.seq)?);
        let sets: BTreeSet<Vec<String>> = entries
            .filter_map(|entry| {
                if let Event::Skips { patterns } = entry.event {
                    Some(patterns)
                } else {
                    None
                }
            })
            .collect();
        let sets = sets.iter().filter(|patterns| !patterns.is_empty());
        Ok(sets
            .filter_map(|patterns| {
                Rules::new(patterns.iter().map(|pattern| (Action::Skip, &**pattern))).ok()
            })
            .collect())
    }
}
