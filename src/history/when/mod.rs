//! Turns a WHEN into an instant of history.

mod spelling;

use std::time::Duration;

use jiff::tz::TimeZone;

use super::{HistoryError, Instants};
use crate::error::{Error, Result};
use crate::store::{Instant, PromptId, Seq, WorkId};
use crate::sys::clock::SECOND;
use crate::sys::{RelPath, Timestamp};

pub use spelling::{Spelling, When, parse};

/// A time that the clock has shown twice is ambiguous if something was recorded this near its first showing.
const NEAR: Duration = Duration::from_secs(3600);

impl Instants<'_> {
    fn is_near(self, repository: &RelPath, seq: Seq) -> bool {
        let trail = self.history.trail(repository, seq).ok();
        let now = trail.and_then(|trail| Some(trail.stays.last()?.path.clone()));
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
        let is_near = |top: &RelPath, seq| self.is_near(top, seq);
        Ok(self.index.checkpoint(name, is_near)?.or(Some(any)))
    }
    pub fn resolve(self, text: &str) -> Result<Instant> {
        self.resolve_from(text, self.history.base.start)
    }

    /// The step, prompt or session that `text` names, unless a checkpoint has that name.
    pub fn work_named(self, text: &str) -> Result<Option<WorkId>> {
        let Some(id) = WorkId::parse(text) else {
            return Ok(None);
        };
        Ok(self.checkpoint(text)?.is_none().then_some(id))
    }

    /// The same, also if `text` means the end of that work.
    pub fn work_at(self, text: &str) -> Result<Option<WorkId>> {
        let Some((id, _)) = edge_of_work(text) else {
            return Ok(None);
        };
        Ok(self.checkpoint(text)?.is_none().then_some(id))
    }

    /// The prompt at whose beginning, or with `true` at whose end, the instant `text` is.
    pub fn prompt_at(self, text: &str) -> Result<Option<(PromptId, bool)>> {
        let edge = match edge_of_work(text) {
            Some((WorkId::Prompt(id), is_after)) => (id, is_after),
            Some((WorkId::Prompts(first, _), false)) => (first, false),
            Some((WorkId::Prompts(_, Some(last)), true)) => (last, true),
            _ => return Ok(None),
        };
        Ok(self.checkpoint(text)?.is_none().then_some(edge))
    }

    /// The beginning of a range of steps, for which a time before history means all of them.
    pub fn resolve_since(self, text: &str) -> Result<Instant> {
        let start = self.history.base.start;
        self.resolve(text)
            .or_else(|err| match parse(text, &Timestamp::now().zoned()) {
                Ok(When::Time { time, .. } | When::Age(time)) if time < start.time => Ok(start),
                _ => Err(err),
            })
    }

    /// For an instant from an earlier snapshot: a collection may have run since.
    pub fn check_has(self, at: Instant) -> Result<()> {
        not_before(at, self.history.base.keep_start).map(drop)
    }

    /// Whether `text` is an age that reaches back before `start`.
    pub fn is_too_old(self, text: &str, start: Instant) -> bool {
        matches!(parse(text, &Timestamp::now().zoned()), Ok(When::Age(time)) if time < start.time)
            && self.resolve_from(text, start).is_err()
    }

    /// `start` is the earliest instant that may come out.
    pub fn resolve_from(self, text: &str, start: Instant) -> Result<Instant> {
        self.resolve_in(text, start, TimeZone::system())
    }

    /// A WHEN that means `at` whatever happens later, unless the clock has shown its time twice.
    pub fn lasting_name(self, at: Instant, start: Instant) -> Result<Option<String>> {
        // What has happened since the snapshot was taken is no part of its "now".
        let name = at.time.min(self.history.last_instant()?.time).exact();
        let found = self.resolve_from(&name, start);
        Ok(found.is_ok_and(|found| found.seq == at.seq).then_some(name))
    }

    /// As `resolve_from`, for somebody whose clock is set to `zone`.
    pub fn resolve_in(self, text: &str, start: Instant, zone: TimeZone) -> Result<Instant> {
        // A name that one release accepts for a checkpoint may be a time to a later one.
        if let Some(at) = self.checkpoint(text)? {
            return not_before(at, start);
        }
        if let Some((id, is_after)) = edge_of_work(text) {
            let (before, after) = self.history.steps().bounds_of(id)?;
            return not_before(if is_after { after } else { before }, start);
        }
        let at = match parse(text, &Timestamp::now().zoned().with_time_zone(zone)) {
            Ok(When::Start) => start,
            Ok(When::Now) => Instant {
                seq: self.index.progress()?.last.seq,
                time: Timestamp::now(),
            },
            Ok(When::Step(id)) => self.history.steps().bounds_of(WorkId::Step(id))?.0,
            Ok(When::Time { time, precision }) => self.at_time(time, precision, start)?,
            Ok(When::Age(time)) => self.at_time(time, Duration::ZERO, start)?,
            Err(Spelling::Wrong(cause)) => return Err(HistoryError::BadTime { cause }.into()),
            Err(Spelling::Unknown) => {
                return Err(HistoryError::UnknownTime { text: text.into() }.into());
            }
        };
        not_before(at, start)
    }

    fn at_time(self, time: Timestamp, precision: Duration, start: Instant) -> Result<Instant> {
        let eras = self.index.eras()?;
        let (mut candidates, mut earlier) = (Vec::new(), None);
        let (now, last) = (Timestamp::now(), self.index.progress()?.last);
        for era in eras.iter().filter(|era| era.start.time <= time) {
            let at = self.index.instant_in(era, time)?;
            let previous = self.index.entry_up_to(at.seq)?;
            let next = self.index.entry_after(at.seq)?;
            let next = next.filter(|entry| entry.seq <= era.end);
            let mut neighbours = previous.iter().chain(&next);
            let is_near = neighbours.any(|it| it.time.0.abs_diff(time.0) < NEAR.as_nanos() as u64);
            // The clock may have been set back since the last record.
            let is_current = era.end == Seq::END && (time <= now || last.time <= now.plus(SECOND));
            if (is_current && time <= now) || (!is_current && is_near) {
                candidates.push(at);
            } else if !is_current && next.is_some() {
                earlier = Some(at);
            }
        }
        // Past the last record of an earlier era, a time that the present clock has shown means that.
        candidates.dedup_by_key(|at| at.seq);
        // `date`, run just after mounting, gives a second that began before history did.
        let before_history = || match start.time.minus(precision) < time {
            true => Ok(start),
            false => Err(too_early(time, start)),
        };
        let at = match (&candidates[..], earlier) {
            (&[at], _) | (&[], Some(at)) => at,
            ([], None) if time > Timestamp::now() => {
                return Err(HistoryError::InFuture { time }.into());
            }
            ([], None) => return before_history(),
            _ => return Err(HistoryError::ShownTwice { time }.into()),
        };
        if at.time < start.time && eras.len() == 1 {
            return before_history();
        }
        match self.history.base.thinned.iter().find(|(from, to)| {
            from.time < time
                && time < to.time
                && (from.seq.previous()..=to.seq).contains(&at.seq.max(from.seq))
        }) {
            Some((from, to)) => {
                let (from, to) = (from.time.exact(), to.time.exact());
                Err(HistoryError::Thinned { time, from, to }.into())
            }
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

fn not_before(at: Instant, start: Instant) -> Result<Instant> {
    if at.seq < start.seq {
        return Err(too_early(at.time, start));
    }
    Ok(at)
}

fn too_early(time: Timestamp, start: Instant) -> Error {
    let start = start.time;
    HistoryError::BeforeHistory { time, start }.into()
}
