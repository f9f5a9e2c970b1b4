//! Sizes and spans of time as people write them.

use std::time::Duration;

/// Splits `1.5G` into its number and its unit, in lower case.
fn split(text: &str) -> Option<(f64, String)> {
    let text = text.trim();
    let (number, unit) = text.split_at(
        text.find(|c: char| !c.is_ascii_digit() && c != '.')
            .unwrap_or(text.len()),
    );
    Some((number.parse().ok()?, unit.trim().to_ascii_lowercase()))
}

/// `200M`, `1.5 GiB`, `10GB` or bytes. Every unit is a power of 1024.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let size = split(text).and_then(|(number, unit)| {
        let prefix = unit
            .strip_suffix("ib")
            .filter(|prefix| !prefix.is_empty())
            .or(unit.strip_suffix('b'))
            .unwrap_or(&unit);
        let power = ["", "k", "m", "g", "t"]
            .iter()
            .position(|known| *known == prefix)?;
        Some(number * 1024f64.powi(power as i32)).filter(|bytes| *bytes < 2f64.powi(60))
    });
    size.map(|bytes| bytes as u64)
        .ok_or_else(|| format!("{text:?} is not a size; write it like \"500M\" or \"20G\""))
}

pub fn show_size(bytes: u64) -> String {
    indicatif::BinaryBytes(bytes).to_string()
}

/// `10m`, `2 hours`, `1h30m`, `a day`, `6mo`. A day is 24 hours, a month 30 days and a year 365.
/// An `M` that `may_be_months` is read as months, the reading that loses nothing.
pub fn parse_span(text: &str) -> Result<Duration, String> {
    let lower = if may_be_months(text) {
        text.replace('M', "mo")
    } else {
        text.to_owned()
    }
    .trim()
    .to_ascii_lowercase();
    let spelled = lower
        .strip_prefix("an ")
        .or(lower.strip_prefix("a "))
        .map(|unit| format!("1 {unit}"));
    let fraction = || {
        let (number, unit) = split(&lower)?;
        Duration::try_from_secs_f64(number * parse_exact(&format!("1{unit}"))?.as_secs_f64()).ok()
    };
    parse_exact(spelled.as_ref().unwrap_or(&lower))
        .or_else(fraction)
        .ok_or_else(|| {
            format!(
                "{:?} is not a span of time; write it like \"90min\", \"12h\", \"30d\" or \"6mo\"",
                text.trim()
            )
        })
}

/// Whether it has the unit `M`, which is months to systemd and minutes to others, with no hours or
/// seconds beside it to settle that.
pub fn may_be_months(text: &str) -> bool {
    let units = || text.split(|c: char| !c.is_ascii_alphabetic());
    units().any(|unit| unit == "M") && !units().any(|unit| unit.starts_with(['h', 'H', 's', 'S']))
}

pub fn months_or_minutes(text: &str) -> String {
    let number = split(text)
        .filter(|(_, unit)| unit.starts_with('m'))
        .map_or(6.0, |(number, _)| number);
    format!(
        "{:?} is ambiguous: write \"{number}mo\" for months or \"{number}min\" for minutes",
        text.trim()
    )
}

/// Whether its `m` or `ms` is a likely slip for months: a year's worth or less, alone or after years.
pub fn is_a_few_m(text: &str) -> bool {
    let after_years = text.split_once('y').map_or(text, |(_, rest)| {
        rest.trim_start_matches(|c: char| !c.is_ascii_digit())
    });
    split(after_years).is_some_and(|(number, unit)| {
        ["m", "ms"].contains(&&*unit) && number > 0.0 && number <= 12.0
    })
}

fn parse_exact(text: &str) -> Option<Duration> {
    let span = jiff::fmt::friendly::SpanParser::new()
        .parse_span(text)
        .ok()?;
    let days = u64::try_from(i64::from(span.get_years()) * 365 + i64::from(span.get_months()) * 30)
        .ok()?;
    let rest = span
        .years(0)
        .months(0)
        .to_duration(jiff::SpanRelativeTo::days_are_24_hours())
        .ok()?;
    Some(Duration::try_from(rest).ok()? + Duration::from_secs(days * 86_400))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_in_every_usual_spelling() {
        for (text, bytes) in [
            ("200M", 200 << 20),
            ("1.5 GiB", 3 << 29),
            ("10gb", 10 << 30),
            ("512", 512),
            ("4k", 4096),
        ] {
            assert_eq!(parse_size(text), Ok(bytes), "{text}");
        }
        for bad in ["", "M", "-1G", "1,5G", "10 apples", "9999999T"] {
            assert!(parse_size(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn spans_are_read_in_every_usual_spelling() {
        for (text, seconds) in [
            ("10m", 600),
            ("2 hours", 7200),
            ("1h30m", 5400),
            ("a day", 86_400),
            ("1.5d", 129_600),
            ("2 weeks", 1_209_600),
            ("6mo", 180 * 86_400),
            ("6 months", 180 * 86_400),
            ("1 year", 365 * 86_400),
            ("6M", 180 * 86_400),
            ("1H30M", 5400),
            ("10 MINUTES", 600),
        ] {
            assert_eq!(parse_span(text), Ok(Duration::from_secs(seconds)), "{text}");
        }
        for bad in ["", "10", "-5m", "soon"] {
            assert!(parse_span(bad).is_err(), "{bad}");
        }
    }
}
