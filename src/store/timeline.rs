//! From wall-clock times to positions in history.
//!
//! Times rise within an era. A new era begins when the clock is set back.

use super::{EntryKind, Event, Index, Instant, Seq};
use crate::error::Result;
use crate::sys::Timestamp;

#[derive(Debug, Clone, Copy)]
pub struct Era {
    /// The era's entries come after `start.seq`, and its clock began at `start.time`.
    pub start: Instant,
    pub end: Seq,
}

impl Index {
    /// Oldest first.
    pub fn eras(&self) -> Result<Vec<Era>> {
        let mut eras = vec![Era {
            start: self.base()?.keep_start,
            end: Seq::END,
        }];
        for entry in self.of_kind(EntryKind::ClockStep, eras[0].start.seq)? {
            if let (Event::ClockStep { to }, Some(last)) = (entry.event, eras.last_mut()) {
                last.end = entry.seq.previous();
                let (seq, end) = (last.end, Seq::END);
                let start = Instant { seq, time: to };
                eras.push(Era { start, end });
            }
        }
        Ok(eras)
    }

    /// The position that history had reached when the clock of `era` showed `time`.
    pub fn instant_in(&self, era: &Era, time: Timestamp) -> Result<Instant> {
        let mut low = era.start.seq;
        let mut high = self
            .entry_up_to(era.end)?
            .map_or(era.start.seq, |entry| entry.seq);
        while low < high {
            let middle = Seq(low.0 + (high.0 - low.0) / 2);
            match self.entry_after(middle)? {
                Some(entry) if entry.seq <= high && entry.time <= time => low = entry.seq,
                _ => high = middle,
            }
        }
        Ok(Instant { seq: low, time })
    }

    /// The same for the latest era that had begun by `time`. `None` before all history.
    pub fn instant_at(&self, time: Timestamp) -> Result<Option<Instant>> {
        self.eras()?
            .iter()
            .rfind(|era| era.start.time <= time)
            .map(|era| self.instant_in(era, time))
            .transpose()
    }
}
