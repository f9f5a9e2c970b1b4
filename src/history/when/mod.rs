//! Turns a WHEN into an instant of history.

mod spelling;

use super::Instants;
use std::time::Duration;

pub use spelling::{Spelling, When, parse};

use super::HistoryError;
use crate::error::{Error, Result};
use crate::store::{Instant, Seq, WorkId};
use crate::sys::{RelPath, Timestamp};

/// A time that the clock has shown twice is ambiguous if something was recorded this near its first showing.
const NEAR: Duration = Duration::from_secs(3600);

impl Instants<'_> {
    fn is_near(self, repository: &RelPath, seq: Seq) -> bool {
        let now = self
            .history
            .trail(repository, seq)
            .ok()
            .and_then(|trail| Some(trail.stays.last()?.path.clone()));
        now.iter()
            .chain([repository])
            .any(|top| self.history.vantage.within(top) || top.within(&self.history.vantage))
    }

    /// Oldest first.
    pub fn checkpoints(self, after: Seq) -> Result<Vec<(String, Instant)>> {
        self.index
            .checkpoints(after, |top, seq| self.is_near(top, seq))
    }

    /// Another repository's name for an instant will do, if this one has not used it.
    fn checkpoint(self, name: &str) -> Result<Option<Instant>> {
        let Some(any) = self.index.checkpoint(name, |_, _| true)? else {
            return Ok(None);
        };
        Ok(self
            .index
            .checkpoint(name, |top, seq| self.is_near(top, seq))?
            .or(Some(any)))
    }
    pub fn resolve(self, text: &str) -> Result<Instant> {
        self.resolve_from(text, self.history.base.start)
    }

    /// The step, prompt or session that `text` names, unless a checkpoint has that name.
    pub fn work_named(self, text: &str) -> Result<Option<WorkId>> {
        let id = WorkId::parse(text);
        Ok(if id.is_some() && self.checkpoint(text)?.is_none() {
            id
        } else {
            None
        })
    }

    /// The beginning of a range of steps, for which a time before history means all of them.
    pub fn resolve_since(self, text: &str) -> Result<Instant> {
        self.resolve(text)
            .or_else(|err| match parse(text, &Timestamp::now().zoned()) {
                Ok(When::Time { time, .. } | When::Age(time))
                    if time < self.history.base.start.time =>
                {
                    Ok(self.history.base.start)
                }
                _ => Err(err),
            })
    }

    /// For an instant from an earlier snapshot: a collection may have run since.
    pub fn check_has(self, at: Instant) -> Result<()> {
        if at.seq < self.history.base.keep_start.seq {
            Err(too_early(at.time, self.history.base.keep_start))
        } else {
            Ok(())
        }
    }

    /// Whether `text` is an age that reaches back before `start`.
    pub fn is_too_old(self, text: &str, start: Instant) -> bool {
        matches!(parse(text, &Timestamp::now().zoned()), Ok(When::Age(time)) if time < start.time)
            && self.resolve_from(text, start).is_err()
    }

    /// `start` is the earliest instant that may come out.
    pub fn resolve_from(self, text: &str, start: Instant) -> Result<Instant> {
        // A name that one release accepts for a checkpoint may be a time to a later one.
        if let Some(at) = self.checkpoint(text)? {
            return if at.seq < start.seq {
                Err(too_early(at.time, start))
            } else {
                Ok(at)
            };
        }
        if let Some((id, is_after)) = edge_of_work(text) {
            let (before, after) = self.history.steps().bounds_of(id)?;
            let at = if is_after { after } else { before };
            return if at.seq < start.seq {
                Err(too_early(at.time, start))
            } else {
                Ok(at)
            };
        }
        let at = match parse(text, &Timestamp::now().zoned()) {
            Ok(When::Start) => start,
            Ok(When::Now) => Instant {
                seq: self.index.progress()?.last.seq,
                time: Timestamp::now(),
            },
            Ok(When::Step(id)) => {
                self.history
                    .steps()
                    .bounds(&self.history.steps().get(id)?)?
                    .0
            }
            Ok(When::Time { time, precision }) => self.at_time(time, precision, start)?,
            Ok(When::Age(time)) => self.at_time(time, Duration::ZERO, start)?,
            Err(Spelling::Wrong(cause)) => return Err(HistoryError::BadTime { cause }.into()),
            Err(Spelling::Unknown) => {
                return Err(HistoryError::UnknownTime { text: text.into() }.into());
            }
        };
        if at.seq < start.seq {
            Err(too_early(at.time, start))
        } else {
            Ok(at)
        }
    }

    fn at_time(self, time: Timestamp, precision: Duration, start: Instant) -> Result<Instant> {
        let eras = self.index.eras()?;
        let (mut candidates, mut earlier) = (Vec::new(), None);
        for era in eras.iter().filter(|era| era.start.time <= time) {
            let at = self.index.instant_in(era, time)?;
            let neighbours = [
                self.index.entry_up_to(at.seq)?,
                self.index
                    .entry_after(at.seq)?
                    .filter(|entry| entry.seq <= era.end),
            ];
            let is_near = neighbours
                .iter()
                .flatten()
                .any(|entry| entry.time.0.abs_diff(time.0) < NEAR.as_nanos() as u64);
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
                return Err(HistoryError::InFuture { time }.into());
            }
            // `date`, run just after mounting, gives a second that began before history did.
            ([], None) if start.time.minus(precision) < time => return Ok(start),
            ([], None) => return Err(too_early(time, start)),
            _ => return Err(HistoryError::ShownTwice { time }.into()),
        };
        if at.time < start.time && eras.len() == 1 {
            return if start.time.minus(precision) < time {
                Ok(start)
            } else {
                Err(too_early(time, start))
            };
        }
        match self.history.base.thinned.iter().find(|(from, to)| {
            from.time < time
                && time < to.time
                && (from.seq.previous()..=to.seq).contains(&at.seq.max(from.seq))
        }) {
            Some((from, to)) => Err(HistoryError::Thinned {
                time,
                from: from.time.exact(),
                to: to.time.exact(),
            }
            .into()),
            None => Ok(at),
        }
    }
}

/// Reads `p7`, `before p7`, `after p7` and `p7+`, and says whether the end is meant. These are not
/// among the spellings that no checkpoint may have, since the first release allowed them as names.
fn edge_of_work(text: &str) -> Option<(WorkId, bool)> {
    let text = text.trim().to_lowercase();
    let after = text.strip_prefix("after ").or(text.strip_suffix('+'));
    let id = after.or(text.strip_prefix("before ")).unwrap_or(&text);
    Some((WorkId::parse(id.trim())?, after.is_some()))
}

fn too_early(time: Timestamp, start: Instant) -> Error {
    HistoryError::BeforeHistory {
        time,
        start: start.time,
    }
    .into()
}
