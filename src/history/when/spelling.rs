//! The spellings of WHEN. This needs no history, only the present time and zone.

use std::time::Duration;

use jiff::ZonedDateTime;
use jiff::civil::{Date, DateTime, Time};
use jiff::tz::{AmbiguousOffset, Offset};

use crate::policy::units::{may_be_months, months_or_minutes, parse_span};
use crate::store::StepId;
use crate::sys::{Timestamp, escape};

pub const LONGEST: usize = 200;
const SECOND: Duration = Duration::from_secs(1);
const MONTHS: [&str; 12] = [
    "january",
    "february",
    "march",
    "april",
    "may",
    "june",
    "july",
    "august",
    "september",
    "october",
    "november",
    "december",
];
const WEEKDAYS: [&str; 7] = [
    "monday",
    "tuesday",
    "wednesday",
    "thursday",
    "friday",
    "saturday",
    "sunday",
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum When {
    /// `precision` is the span that the spelling stands for: a minute for `14:03`.
    Time {
        time: Timestamp,
        precision: Duration,
    },
    /// An age, as the time that it reaches back to.
    Age(Timestamp),
    Step(StepId),
    Start,
    Now,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Spelling {
    /// It is no time, and may be a checkpoint's name.
    Unknown,
    /// It is meant as a time, but does not name exactly one.
    Wrong(String),
}

fn wrong<T>(cause: String) -> Result<T, Spelling> {
    Err(Spelling::Wrong(cause))
}

fn instant(nanos: i128, precision: Duration) -> When {
    let time = Timestamp::saturating(nanos);
    When::Time { time, precision }
}

pub fn parse(text: &str, now: &ZonedDateTime) -> Result<When, Spelling> {
    let text = text.trim();
    let lower = text.to_ascii_lowercase();
    if text.is_empty() || text.len() > LONGEST {
        return wrong(format!("a time has 1 to {LONGEST} characters"));
    }
    match &*lower {
        "start" => return Ok(When::Start),
        "now" => return Ok(When::Now),
        _ => {}
    }
    if let Some(step) = StepId::parse(text) {
        return Ok(When::Step(step));
    }
    if let Some(when) = unix_seconds(text) {
        return when;
    }
    let precision = if text.contains(['.', ',']) && !text.contains(", ") {
        Duration::ZERO
    } else {
        SECOND
    };
    if let Some(exact) = text.parse::<jiff::Timestamp>().ok().or_else(|| {
        jiff::fmt::rfc2822::DateTimeParser::new()
            .parse_timestamp(text)
            .ok()
            .filter(|_| text.contains(['+', '-']))
    }) {
        return Ok(instant(exact.as_nanosecond(), precision));
    }
    let age = lower
        .strip_suffix("ago")
        .or(lower.strip_prefix('-'))
        .or((!lower.contains(':')).then_some(&*lower));
    if let Some(age) = age.and_then(|age| parse_span(age).ok()) {
        if may_be_months(text) {
            return wrong(months_or_minutes(text));
        }
        return Ok(When::Age(Timestamp::saturating(
            now.timestamp().as_nanosecond() - age.as_nanos() as i128,
        )));
    }
    Words::read(&lower)
        .ok_or(Spelling::Unknown)?
        .instant(text, now)
}

fn unix_seconds(text: &str) -> Option<Result<When, Spelling>> {
    let number = text.strip_prefix('@').unwrap_or(text);
    let (whole, fraction) = number.split_once(['.', ',']).unwrap_or((number, ""));
    let mut digits = whole.bytes().chain(fraction.bytes());
    if whole.is_empty() || !digits.all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    if whole.len() < 9 && number == text {
        return Some(wrong(format!(
            "{text} is ambiguous: it could be an age without its unit, a step without its `s`, or a time of day"
        )));
    }
    if whole.len() > 11 {
        return Some(wrong(format!("{text} is too large for seconds since 1970")));
    }
    let nanos = format!("{whole}{fraction:0<9.9}").parse().ok()?;
    let precision = SECOND * u32::from(fraction.is_empty());
    Some(Ok(instant(nanos, precision)))
}

/// The parts of a date and time, in whatever order `date`, git or a person gives them.
#[derive(Debug, Default)]
struct Words {
    date: Option<String>,
    days_ago: Option<i32>,
    year: Option<i16>,
    month: Option<i8>,
    day: Option<i8>,
    clock: Option<String>,
    afternoon: Option<bool>,
    offset: Option<Offset>,
    zone: Option<String>,
}

fn set<T>(slot: &mut Option<T>, value: T) -> Option<()> {
    slot.replace(value).is_none().then_some(())
}

fn name_in(names: &[&str], word: &str) -> Option<usize> {
    names
        .iter()
        .position(|name| word.len() >= 3 && name.starts_with(word))
}

fn offset(word: &str) -> Option<Offset> {
    let sign = match word.chars().next()? {
        '+' => 1,
        '-' => -1,
        _ => return None,
    };
    let digits = word[1..].replace(':', "");
    let number: i32 = digits.parse::<u16>().ok()?.into();
    let (hours, minutes) = if digits.len() <= 2 {
        (number, 0)
    } else {
        (number / 100, number % 100)
    };
    Offset::from_seconds(sign * (hours * 3600 + minutes * 60)).ok()
}

impl Words {
    fn read(text: &str) -> Option<Self> {
        let mut words = Self::default();
        // The T of `2026-12-25T14:03` parts two words.
        let is_iso = text.as_bytes().get(10) == Some(&b't') && text.as_bytes()[4] == b'-';
        let text = if is_iso {
            text.replacen('t', " ", 1)
        } else {
            text.replace(", ", " ")
        };
        let parts: Vec<&str> = text
            .split_whitespace()
            .filter(|word| *word != "at")
            .collect();
        for (at, &word) in parts.iter().enumerate() {
            let half = word
                .strip_suffix("am")
                .map(|rest| (rest, false))
                .or(word.strip_suffix("pm").map(|rest| (rest, true)));
            let half = half.filter(|(rest, _)| {
                rest.bytes()
                    .all(|byte| byte.is_ascii_digit() || byte == b':')
            });
            let word = half.map_or(word, |(rest, _)| rest);
            half.map_or(Some(()), |(_, afternoon)| {
                set(&mut words.afternoon, afternoon)
            })?;
            let numeric = word.starts_with(|c: char| c.is_ascii_digit());
            let is_hour = half.is_some() || matches!(parts.get(at + 1), Some(&"am" | &"pm"));
            match word {
                "" => {}
                "today" | "yesterday" => set(&mut words.days_ago, i32::from(word == "yesterday"))?,
                "utc" | "gmt" | "z" => set(&mut words.offset, Offset::UTC)?,
                _ if numeric && (word.contains(':') || is_hour) => {
                    let (clock, zone) =
                        word.split_at(word.find(['+', '-', 'z']).unwrap_or(word.len()));
                    set(&mut words.clock, clock.replace(',', "."))?;
                    match zone {
                        "" => {}
                        "z" => set(&mut words.offset, Offset::UTC)?,
                        _ => set(&mut words.offset, offset(zone)?)?,
                    }
                }
                _ if numeric && word.contains(['-', '/']) => set(&mut words.date, word.to_owned())?,
                _ if numeric && word.len() == 4 => set(&mut words.year, word.parse().ok()?)?,
                _ if numeric => set(&mut words.day, word.parse().ok()?)?,
                _ if word.starts_with(['+', '-']) => set(&mut words.offset, offset(word)?)?,
                _ if name_in(&WEEKDAYS, word).is_some()
                    && parts.iter().any(|other| name_in(&MONTHS, other).is_some()) => {}
                _ => match name_in(&MONTHS, word) {
                    Some(month) => set(&mut words.month, month as i8 + 1)?,
                    None if words.clock.is_some()
                        && word.len() <= 5
                        && word.bytes().all(|byte| byte.is_ascii_alphabetic()) =>
                    {
                        set(&mut words.zone, word.to_ascii_uppercase())?
                    }
                    None => return None,
                },
            }
        }
        let names_day = u8::from(words.date.is_some())
            + u8::from(words.days_ago.is_some())
            + u8::from(words.month.is_some());
        let is_date = words.date.as_ref().is_none_or(|date| {
            date.bytes()
                .all(|byte| byte.is_ascii_digit() || b"-/".contains(&byte))
                && date.split(['-', '/']).count() == 3
        });
        let parts_fit = words.month.is_some() == words.day.is_some()
            && (words.year.is_none() || words.month.is_some())
            && (words.afternoon.is_none() || words.clock.is_some());
        (names_day <= 1 && (names_day == 1 || words.clock.is_some()) && is_date && parts_fit)
            .then_some(words)
    }

    fn day(&self, now: &ZonedDateTime) -> Option<Date> {
        match (&self.date, self.month.zip(self.day)) {
            (Some(date), _) => Date::strptime("%Y-%m-%d", date.replace('/', "-")).ok(),
            (None, Some((month, day))) => {
                Date::new(self.year.unwrap_or(now.year()), month, day).ok()
            }
            (None, None) => now
                .date()
                .checked_sub(jiff::Span::new().days(self.days_ago.unwrap_or(0)))
                .ok(),
        }
    }

    fn time(&self) -> Option<(Time, Duration)> {
        let Some(clock) = &self.clock else {
            return Some((Time::midnight(), 86_400 * SECOND));
        };
        let (whole, fraction) = clock.split_once('.').unwrap_or((clock, ""));
        let fields = whole
            .split(':')
            .map(|field| field.parse::<i8>().ok())
            .collect::<Option<Vec<_>>>()
            .filter(|fields| fields.len() <= 3 && (fraction.is_empty() || fields.len() == 3))?;
        let hour = match self.afternoon {
            Some(afternoon) => {
                Some(fields[0]).filter(|hour| (1..=12).contains(hour))? % 12
                    + 12 * i8::from(afternoon)
            }
            None => fields[0],
        };
        let field = |at: usize| fields.get(at).copied().unwrap_or(0);
        let nanos = format!("{fraction:0<9.9}").parse().ok()?;
        let precision = match fraction {
            "" => SECOND * 60u32.pow(3 - fields.len() as u32),
            _ => Duration::ZERO,
        };
        Some((Time::new(hour, field(1), field(2), nanos).ok()?, precision))
    }

    fn instant(&self, text: &str, now: &ZonedDateTime) -> Result<When, Spelling> {
        let text = escape(text);
        if matches!(&self.date, Some(date) if date.find(['-', '/']) != Some(4)) {
            return wrong(format!(
                "{text} is ambiguous: write the year first, as in 2026-12-25"
            ));
        }
        if self.days_ago.is_some() && self.clock.is_none() {
            return wrong(format!(
                "{text} is a whole day: add a time, as in \"{text} 17:00\""
            ));
        }
        let Some((day, (time, precision))) = self.day(now).zip(self.time()) else {
            return wrong(format!("there is no such date or time as {text}"));
        };
        let (civil, zone) = (DateTime::from_parts(day, time), now.time_zone());
        let offsets = match (self.offset, zone.to_ambiguous_timestamp(civil).offset()) {
            (Some(offset), _) | (None, AmbiguousOffset::Unambiguous { offset }) => vec![offset],
            (None, AmbiguousOffset::Fold { before, after }) => vec![before, after],
            (None, AmbiguousOffset::Gap { .. }) => {
                return wrong(format!(
                    "{text} did not exist here: the clocks went forward"
                ));
            }
        };
        let named = |instant: &jiff::Timestamp| {
            self.zone
                .as_ref()
                .is_none_or(|name| zone.to_offset_info(*instant).abbreviation() == name)
        };
        let instants = offsets.iter().filter_map(|it| it.to_timestamp(civil).ok());
        match Vec::from_iter(instants.filter(named))[..] {
            [only] => Ok(instant(only.as_nanosecond(), precision)),
            [] => wrong(format!(
                "the zone in {text} is not the local one, and such names are ambiguous; give an offset such as +01:00"
            )),
            _ => wrong(format!(
                "{text} is ambiguous: the clocks went back, and it came twice; add the offset, {} or {}",
                offsets[0], offsets[1]
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GOOD: &[(&str, &str)] = &[
        (
            "2026-12-25T13:03:07.123456789Z",
            "2026-12-25T13:03:07.123456789Z",
        ),
        ("2026-12-25T14:03:07,5+01:00", "2026-12-25T13:03:07.5Z"),
        ("2026-12-25 14:03:07.250 +01:00", "2026-12-25T13:03:07.25Z"),
        ("2026-12-25 14:03", "2026-12-25T13:03:00Z"),
        ("2026-12-25T14:03", "2026-12-25T13:03:00Z"),
        ("2026-12-24", "2026-12-23T23:00:00Z"),
        ("14:03", "2026-12-25T13:03:00Z"),
        ("2:03pm", "2026-12-25T13:03:00Z"),
        ("2 PM", "2026-12-25T13:00:00Z"),
        ("12:10am", "2026-12-24T23:10:00Z"),
        ("yesterday 17:00", "2026-12-24T16:00:00Z"),
        ("yesterday at 5pm", "2026-12-24T16:00:00Z"),
        ("Fri Dec 25 14:03:07 CET 2026", "2026-12-25T13:03:07Z"),
        ("Fri Dec 25 02:03:07 PM UTC 2026", "2026-12-25T14:03:07Z"),
        ("Fri 25 Dec 2026 02:03:07 PM CET", "2026-12-25T13:03:07Z"),
        ("Sun Oct 25 02:30:00 CEST 2026", "2026-10-25T00:30:00Z"),
        ("Fri Dec 25 14:03:07 2026 -0500", "2026-12-25T19:03:07Z"),
        ("Fri, 25 Dec 2026 14:03:07 +0100", "2026-12-25T13:03:07Z"),
        ("@1798203787.5", "2026-12-25T13:03:07.5Z"),
        ("1798203787", "2026-12-25T13:03:07Z"),
        ("10m", "2026-12-25T14:50:00Z"),
        ("2 hours ago", "2026-12-25T13:00:00Z"),
        ("an hour ago", "2026-12-25T14:00:00Z"),
    ];

    fn now() -> ZonedDateTime {
        let berlin = jiff::tz::TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
        "2026-12-25T15:00:00Z"
            .parse::<jiff::Timestamp>()
            .unwrap()
            .to_zoned_datetime(berlin)
    }

    #[test]
    fn every_spelling_names_its_instant() {
        for (text, wanted) in GOOD {
            let Ok(When::Time { time, .. } | When::Age(time)) = parse(text, &now()) else {
                panic!("{text}: {:?}", parse(text, &now()))
            };
            assert_eq!(
                i128::from(time.0),
                wanted.parse::<jiff::Timestamp>().unwrap().as_nanosecond(),
                "{text}"
            );
        }
        assert_eq!(parse("s42", &now()), Ok(When::Step(StepId(42))));
    }

    #[test]
    fn what_is_ambiguous_or_impossible_is_refused_with_the_reason() {
        for (text, reason) in [
            ("2026-10-25 02:30", "came twice"),
            ("2026-03-29 02:30", "did not exist"),
            ("01/02/2026", "year first"),
            ("10", "ambiguous"),
            ("6M", "months"),
            ("25:00", "no such"),
            ("13:00pm", "no such"),
            ("2026-02-30", "no such"),
            ("yesterday", "add a time"),
            ("Fri Dec 25 14:03:07 IST 2026", "not the local one"),
            ("1798203787000", "too large"),
        ] {
            assert!(
                matches!(parse(text, &now()), Err(Spelling::Wrong(cause)) if cause.contains(reason)),
                "{text}: {:?}",
                parse(text, &now())
            );
        }
    }

    #[test]
    fn names_are_left_for_checkpoints() {
        for name in [
            "banana",
            "before-refactor",
            "v1.2",
            "may",
            "monday",
            "spam",
            "2-fix",
            "step 3",
            "s",
        ] {
            assert_eq!(parse(name, &now()), Err(Spelling::Unknown), "{name}");
        }
    }

    #[test]
    fn fuzzed_spellings_never_panic_and_read_back_exactly() {
        let mut dice = fastrand::Rng::with_seed(2);
        for round in 0..crate::fuzz::rounds(60_000) {
            let bytes = crate::fuzz::mutate(&mut dice, GOOD[round % GOOD.len()].0.as_bytes());
            if let Ok(When::Time { time, .. }) = parse(&String::from_utf8_lossy(&bytes), &now())
                && time.0 > 0
            {
                assert!(
                    matches!(parse(&time.exact(), &now()), Ok(When::Time { time: again, .. }) if again == time),
                    "{}",
                    time.exact()
                );
            }
        }
    }
}
