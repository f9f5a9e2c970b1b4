//! Thins old history: between two step boundaries or checkpoints, only what is needed to get from
//! the later one back to the earlier one stays.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use super::entry::Sink;
use super::{Change, Entry, Event, Index, Instant, Op, Seq};
use crate::error::Result;
use crate::sys::{Ino, Timestamp};

/// A longer stretch is thinned in parts, which keeps memory flat.
const LONGEST_STRETCH: usize = 20_000;

pub struct Thinner {
    range: Range<Seq>,
    /// The instants that must stay exact.
    boundaries: BTreeSet<Seq>,
    stretch: Vec<Entry>,
    /// When the latest gap ended. An older directory mtime is evidence of an unseen change.
    gap_end: Timestamp,
    thinned: Vec<(Instant, Instant)>,
}

/// What a stretch has done to one inode so far.
#[derive(Default)]
struct InodeSummary {
    /// Positions in the stretch of the entries that stay.
    kept: Vec<usize>,
    born: bool,
    is_evidence: bool,
    has_xattrs: bool,
    /// The size before its first change of contents, and the ranges saved since.
    saved: Option<(u64, Vec<Range<u64>>)>,
}

impl InodeSummary {
    fn makes_needless(&self, change: &Change) -> bool {
        let covered = |(size, ranges): &(u64, Vec<Range<u64>>)| {
            let saved = change.saved.as_ref();
            let range = saved.map_or(0..0, |it| it.range.start..it.range.end.min(*size));
            let holds_it =
                |known: &Range<u64>| known.start <= range.start && range.end <= known.end;
            range.is_empty() || ranges.iter().any(holds_it)
        };
        match change.op {
            Op::Data => self.born || self.saved.as_ref().is_some_and(covered),
            Op::Attr | Op::Lifted => {
                self.born || (!self.kept.is_empty() && (self.has_xattrs || change.xattrs.is_none()))
            }
            _ => false,
        }
    }
}

impl Thinner {
    pub fn new(index: &Index, after: Seq, up_to: Seq) -> Result<Self> {
        let query = format!(
            "SELECT first - 1 FROM steps WHERE last > {0} AND first <= {1} UNION SELECT last FROM steps WHERE last > {0} AND first <= {1}",
            after.0, up_to.0
        );
        let boundaries = index.numbers(&query)?.into_iter().map(Seq).collect();
        Ok(Self {
            range: after.plus(1)..up_to.plus(1),
            boundaries,
            stretch: Vec::new(),
            gap_end: Timestamp(0),
            thinned: Vec::new(),
        })
    }

    pub fn push(&mut self, entry: Entry, sink: Sink<'_>) -> Result<()> {
        let thinnable = self.range.contains(&entry.seq)
            && (entry.change().is_some() && entry.event.step().is_some()
                || matches!(entry.event, Event::Process { .. }));
        let breaks = |last: &Entry| {
            let too_long = self.stretch.len() >= LONGEST_STRETCH && last.time != entry.time;
            too_long || self.boundaries.range(last.seq..entry.seq).next().is_some()
        };
        if !thinnable || self.stretch.last().is_some_and(breaks) {
            self.flush(sink)?;
        }
        if let Event::Gap(gap) = entry.event {
            self.gap_end = gap.to;
        }
        if !thinnable {
            return sink(entry);
        }
        self.stretch.push(entry);
        Ok(())
    }

    /// Returns the stretches that lost entries.
    pub fn finish(mut self, sink: Sink<'_>) -> Result<Vec<(Instant, Instant)>> {
        self.flush(sink)?;
        Ok(self.thinned)
    }

    fn flush(&mut self, sink: Sink<'_>) -> Result<()> {
        let (Some(first), Some(last)) = (self.stretch.first(), self.stretch.last()) else {
            return Ok(());
        };
        let span = (first.just_before(), last.instant());
        let mut entries: Vec<Option<Entry>> = self.stretch.drain(..).map(Some).collect();
        let mut lives: HashMap<Ino, InodeSummary> = HashMap::new();
        for position in 0..entries.len() {
            let (earlier, rest) = entries.split_at_mut(position);
            let Some(change) = rest[0].as_ref().and_then(Entry::change) else {
                continue;
            };
            let ino = change.meta.ino;
            if change.op == Op::Born {
                let life = lives.entry(ino).insert_entry(InodeSummary::default());
                life.into_mut().born = !change.meta.is_dir();
            }
            let life = lives.entry(ino).or_default();
            let previous = life.kept.last().and_then(|&at| earlier[at].as_mut());
            if let Some(Event::Change(previous)) = previous.map(|entry| &mut entry.event)
                && previous.ctime_after == change.meta.ctime
                && life.makes_needless(change)
            {
                // The inode's records must still join up, or it would seem to have changed unseen.
                previous.ctime_after = change.ctime_after;
                rest[0] = None;
                continue;
            }
            life.kept.push(position);
            life.has_xattrs |= change.xattrs.is_some();
            life.is_evidence |= change
                .dir_mtime
                .is_some_and(|mtime| mtime <= self.gap_end.0.into());
            if change.op == Op::Data {
                let (_, ranges) = life.saved.get_or_insert((change.meta.size, Vec::new()));
                ranges.extend(change.saved.as_ref().map(|saved| saved.range.clone()));
            }
            if change.is_death()
                && let Some(life) = lives.remove(&ino).filter(|it| it.born && !it.is_evidence)
            {
                life.kept.iter().for_each(|&at| entries[at] = None);
            }
        }
        if entries.iter().any(Option::is_none) {
            self.thinned.push(span);
        }
        entries.into_iter().flatten().try_for_each(sink)
    }
}
