//! The age of history, in days on which the workspace was in use. A holiday adds nothing to it, and
//! a wrong clock adds a day.

use std::time::Duration;

use minicbor::{Decode, Encode};

use super::query::{sql, unsigned};
use super::{Entry, Index, Instant, Seq};
use crate::error::Result;
use crate::sys::Timestamp;
use crate::sys::clock::SECOND;

pub const DAY: Duration = Duration::from_secs(86_400);
const NANOS: i64 = 86_400 * SECOND;

/// A day on which some step was made. If the clock was set back, a day can come again.
#[derive(Debug, Clone, Copy, PartialEq, Encode, Decode)]
pub struct DayInUse {
    #[n(0)]
    pub first: Seq,
    #[n(1)]
    pub midnight: Timestamp,
}

/// The start of the day, in UTC.
pub fn midnight(time: Timestamp) -> Timestamp {
    time.plus(-time.0.rem_euclid(NANOS))
}

/// The time that lies `age` before `now`, if only today and the `earlier` days count. Those are
/// midnights, newest first. Also gives the position of the day that it lies in, unless that is today.
pub fn count_back(
    now: Timestamp,
    age: Duration,
    earlier: impl Iterator<Item = Timestamp>,
) -> Option<(Timestamp, Option<usize>)> {
    let today = midnight(now);
    let Some(mut left) = age.checked_sub(Duration::from_nanos((now.0 - today.0) as u64 + 1)) else {
        return Some((now.minus(age), None));
    };
    for (position, day) in earlier.enumerate().skip_while(|(_, day)| *day == today) {
        match left.checked_sub(DAY) {
            Some(rest) => left = rest,
            None => return Some((day.plus(NANOS - 1).minus(left), Some(position))),
        }
    }
    None
}

impl Index {
    /// Oldest first.
    pub(super) fn days(&self) -> Result<Vec<DayInUse>> {
        let query = "SELECT first, midnight FROM days ORDER BY first";
        self.rows(query, [], |row| {
            let (first, midnight) = (Seq(unsigned(row, 0)?), Timestamp(row.get(1)?));
            Ok(DayInUse { first, midnight })
        })
    }

    /// Takes over the days of entries that have been dropped.
    pub(super) fn set_days(&self, days: &[DayInUse]) -> Result<()> {
        if let Some(last) = days.last() {
            self.run("DELETE FROM days WHERE first <= ?", [sql(last.first)])?;
            self.run(
                "DELETE FROM days WHERE first > ? AND midnight = ?",
                [sql(last.first), last.midnight.0],
            )?;
        }
        days.iter().try_for_each(|day| self.add_day(*day))
    }

    fn add_day(&self, day: DayInUse) -> Result<()> {
        let values = [sql(day.first), day.midnight.0];
        self.run("INSERT INTO days VALUES (?, ?)", values).map(drop)
    }

    pub(super) fn add_days<'a>(&self, entries: impl Iterator<Item = &'a Entry>) -> Result<()> {
        let mut last = self.days()?.pop();
        // What changed unseen has no true time.
        let is_use = |entry: &&Entry| {
            entry.event.step().is_some()
                && entry.change().is_none_or(|change| change.unseen.is_none())
        };
        for entry in entries.filter(is_use) {
            let day = DayInUse {
                first: entry.seq,
                midnight: midnight(entry.time),
            };
            if last.is_none_or(|last| last.first < day.first && last.midnight != day.midnight) {
                self.add_day(day)?;
                last = Some(day);
            }
        }
        Ok(())
    }

    /// For an index that was made before format 3.
    pub(super) fn find_days(&self) -> Result<()> {
        if !self.days()?.is_empty() {
            return Ok(());
        }
        let mut starts: Vec<Entry> = Vec::new();
        let query = "entries WHERE seq IN (SELECT first FROM steps) ORDER BY seq";
        self.visit(query, [], |entry| {
            let last = starts.last().map(|last| midnight(last.time));
            starts.extend((last != Some(midnight(entry.time))).then_some(entry));
            Ok(())
        })?;
        self.add_days(starts.iter())
    }

    /// The instant that is `age` old. History has nothing before the default.
    pub fn ago(&self, age: Duration) -> Result<Instant> {
        let mut days = self.days()?;
        days.reverse();
        let found = match count_back(Timestamp::now(), age, days.iter().map(|day| day.midnight)) {
            None => None,
            Some((time, None)) => self.instant_at(time)?,
            // The clock may have shown that time again since, and all history lies before a later era.
            Some((time, Some(position))) => (self.eras()?.iter())
                .find(|era| era.end >= days[position].first)
                .filter(|era| era.start.seq < days[position].first || era.start.time <= time)
                .map(|era| self.instant_in(era, time.max(era.start.time)))
                .transpose()?,
        };
        Ok(found.unwrap_or_default())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// All in hours.
    fn back(now: i64, age: u64, days: &[i64]) -> Option<i64> {
        let hour = NANOS / 24;
        let days = days.iter().map(|day| Timestamp(day * NANOS));
        count_back(Timestamp(now * hour), Duration::from_secs(age * 3600), days)
            .map(|(time, _)| time.0 / hour)
    }

    #[test]
    fn with_daily_use_it_is_the_wall_clock() {
        for age in 0..=77 {
            assert_eq!(back(77, age, &[3, 2, 1, 0]), Some(77 - age as i64));
        }
        assert_eq!(back(77, 78, &[3, 2, 1, 0]), None);
    }

    #[test]
    fn days_without_use_do_not_count() {
        assert_eq!(back(40 * 24 + 9, 24, &[1, 0]), Some(33));
        assert_eq!(back(40 * 24 + 9, 30 * 24, &[40, 1, 0]), None);
    }
}
