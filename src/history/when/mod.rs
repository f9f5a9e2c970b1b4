//! Turns a WHEN into an instant of history.

mod spelling;

use std::time::Duration;

pub use spelling::{Spelling, When, parse};

use super::History;
use crate::error::{Error, Result};
use crate::store::{Instant, Seq};
use crate::sys::{Timestamp, escape};

const FORMS: &str = "write a time (14:03, \"2026-12-25 14:03\", \"yesterday 17:00\"), an age (10m), a checkpoint, a step (s42) or start";
/// A time that the clock has shown twice is ambiguous if something was recorded this near its first showing.
const NEAR: Duration = Duration::from_secs(3600);

impl History {
    pub fn resolve(&self, text: &str) -> Result<Instant> {
        self.resolve_from(text, self.base.start)
    }

    /// The beginning of a range of steps, for which a time before history means all of them.
    pub fn resolve_since(&self, text: &str) -> Result<Instant> {
        self.resolve(text).or_else(|err| match parse(text, &Timestamp::now().zoned()) {
            Ok(When::Time { time, .. }) if time < self.base.start.time => Ok(self.base.start),
            _ => Err(err),
        })
    }

    /// `start` is the earliest instant that may come out.
    pub fn resolve_from(&self, text: &str, start: Instant) -> Result<Instant> {
        let at = match parse(text, &Timestamp::now().zoned()) {
            Ok(When::Start) => start,
            Ok(When::Now) => Instant { seq: self.index.progress()?.last.seq, time: Timestamp::now() },
            Ok(When::Step(id)) => self.bounds(&self.step(id)?)?.0,
            Ok(When::Time { time, precision }) => self.at_time(time, precision, start)?,
            Err(Spelling::Wrong(cause)) => return Err(Error::usage(cause, FORMS)),
            Err(Spelling::Unknown) => self.index.checkpoint(text)?.ok_or_else(|| {
                Error::usage(format!("\"{}\" is neither a time nor a checkpoint", escape(text)), FORMS)
            })?,
        };
        if at.seq < start.seq { Err(too_early(at.time, start)) } else { Ok(at) }
    }

    fn at_time(&self, time: Timestamp, precision: Duration, start: Instant) -> Result<Instant> {
        let eras = self.index.eras()?;
        let (mut candidates, mut earlier) = (Vec::new(), None);
        for era in eras.iter().filter(|era| era.start.time <= time) {
            let at = self.index.instant_in(era, time)?;
            let neighbours =
                [self.index.entry_up_to(at.seq)?, self.index.entry_after(at.seq)?.filter(|entry| entry.seq <= era.end)];
            let is_near =
                neighbours.iter().flatten().any(|entry| entry.time.0.abs_diff(time.0) < NEAR.as_nanos() as u64);
            let is_current = era.end == Seq::END;
            if (is_current && time <= Timestamp::now()) || (!is_current && is_near) {
                candidates.push(at);
            } else if !is_current && neighbours[1].is_some() {
                earlier = Some(at);
            }
        }
        // Past the last record of an earlier era, a time that the present clock has shown means that.
        candidates.dedup_by_key(|at| at.seq);
        let at = match (&candidates[..], earlier) {
            (&[at], _) | (&[], Some(at)) => at,
            ([], None) if time > Timestamp::now() => {
                return Err(Error::refused(
                    format!("{time} is in the future"),
                    "for an earlier day, add it: \"yesterday 17:00\" or \"2026-12-25 14:03\"",
                ));
            }
            // `date`, run just after mounting, gives a second that began before history did.
            ([], None) if start.time.minus(precision) < time => return Ok(start),
            ([], None) => return Err(too_early(time, start)),
            _ => {
                return Err(Error::refused(
                    format!("{time} is ambiguous: the clock was set back, and showed it twice"),
                    "name a step or a checkpoint from `overlayctl log` instead",
                ));
            }
        };
        if at.time < start.time && eras.len() == 1 {
            return if start.time.minus(precision) < time { Ok(start) } else { Err(too_early(time, start)) };
        }
        match self.base.thinned.iter().find(|(from, to)| {
            from.time < time && time < to.time && (from.seq.previous()..=to.seq).contains(&at.seq.max(from.seq))
        }) {
            Some((from, to)) => Err(Error::refused(
                format!("history around {time} has been thinned to whole steps"),
                format!(
                    "the nearest instants that it can restore exactly are {} and {}",
                    from.time.exact(),
                    to.time.exact()
                ),
            )),
            None => Ok(at),
        }
    }
}

fn too_early(time: Timestamp, start: Instant) -> Error {
    Error::refused(
        format!("{time} is before history, which starts at {}", start.time),
        "choose a later time, or `start`",
    )
}
