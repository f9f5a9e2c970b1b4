//! Which snapshots stay. Each holds all history up to its instant, so few are needed.

use std::time::Duration;

use super::snapshots::Snapshot;
use crate::store::days::{count_back, midnight};
use crate::sys::Timestamp;
use crate::sys::clock::SECOND;

const HOUR: i64 = 3600 * SECOND;

/// Those of `snapshots`, which are oldest first, that can go. Only whole ones take the place of a whole one.
pub fn expired(
    snapshots: &[Snapshot],
    now: Timestamp,
    thin_after: Duration,
    history: Duration,
) -> Vec<&Snapshot> {
    let whole = Vec::from_iter(snapshots.iter().filter(|it| !it.is_incomplete()));
    let mut gone = replaced(&Vec::from_iter(snapshots), now, thin_after, history);
    gone.retain(|it| it.is_incomplete());
    gone.extend(replaced(&whole, now, thin_after, history));
    gone
}

/// There stay the latest, one for each hour up to `thin_after`, and one for each day up to `history`.
/// So do, at any age, the last ones before the workspace lost half of its files for good: it may have been wiped.
fn replaced<'a>(
    snapshots: &[&'a Snapshot],
    now: Timestamp,
    thin_after: Duration,
    history: Duration,
) -> Vec<&'a Snapshot> {
    let Some(latest) = snapshots.last() else {
        return Vec::new();
    };
    let (mut before_wipes, mut left) = (Vec::new(), latest.files);
    let mut earlier = snapshots;
    while let Some(mut at) = earlier.iter().rposition(|it| it.files > 2 * left) {
        before_wipes.push(at);
        // A wipe takes time, and a snapshot may have caught it half done.
        while at > 0 && snapshots[at - 1].files > snapshots[at].files {
            at -= 1;
            before_wipes.push(at);
        }
        (earlier, left) = (&snapshots[..at], snapshots[at].files);
    }
    // A snapshot follows a change, so the days that have one are those on which the workspace was in use.
    let mut days: Vec<Timestamp> = snapshots
        .iter()
        .rev()
        .filter(|it| it.time <= now)
        .map(|it| midnight(it.time))
        .collect();
    days.dedup();
    let [thin_before, drop_before] = [thin_after, history]
        .map(|age| count_back(now, age, days.iter().copied()).map(|(time, _)| time));
    let period = |snapshot: &Snapshot| {
        snapshot.time.0
            / if Some(snapshot.time) < thin_before {
                24 * HOUR
            } else {
                HOUR
            }
    };
    let is_expired = |(at, pair): &(usize, &[&Snapshot])| {
        !before_wipes.contains(at)
            && (Some(pair[0].time) < drop_before || period(pair[0]) == period(pair[1]))
    };
    snapshots
        .windows(2)
        .enumerate()
        .filter(is_expired)
        .map(|(_, pair)| pair[0])
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAY: Duration = Duration::from_secs(86_400);

    /// Each is an age in minutes and a number of files, which is 999 for an incomplete one. Returns the ages of those that stay.
    fn staying(all: &[(i64, u64)]) -> Vec<i64> {
        staying_for(30 * DAY, all)
    }

    fn staying_for(history: Duration, all: &[(i64, u64)]) -> Vec<i64> {
        let now = Timestamp(1000 * 24 * HOUR - 1);
        let snapshot = |&(age, files): &(i64, u64)| Snapshot {
            id: age.to_string(),
            time: now.plus(-age * 60 * SECOND),
            files,
            missing: Some(files % 1000 / 999),
            ..Snapshot::default()
        };
        let snapshots: Vec<Snapshot> = all.iter().map(snapshot).collect();
        let gone = expired(&snapshots, now, 7 * DAY, history);
        snapshots
            .iter()
            .filter(|it| !gone.contains(it))
            .map(|it| it.id.parse().unwrap())
            .collect()
    }

    #[test]
    fn snapshots_thin_out_with_age() {
        let daily = (1..40).rev().map(|day| day * 1440);
        let ages = daily
            .flat_map(|age| [age + 100, age])
            .chain([130, 125, 70, 10, 5]);
        let staying_ages = staying(&ages.map(|age| (age, 100)).collect::<Vec<_>>());
        let thinned = (8..=30).rev().map(|day| day * 1440);
        let hourly = (1..=7).rev().flat_map(|day| [day * 1440 + 100, day * 1440]);
        assert_eq!(
            staying_ages,
            thinned
                .chain(hourly)
                .chain([125, 70, 5])
                .collect::<Vec<_>>()
        );
        assert_eq!(staying(&[(900_000, 100)]), [900_000]);
    }

    #[test]
    fn an_incomplete_snapshot_never_takes_the_place_of_a_whole_one() {
        let days = (1..40).rev().map(|day| (day * 1440, 999));
        let all = Vec::from_iter([(90_010, 900), (90_005, 900)].into_iter().chain(days));
        assert_eq!(staying(&all)[..2], [90_005, 30 * 1440]);
        assert_eq!(staying(&[(20, 900), (15, 999), (10, 999)]), [20, 10]);
        assert_eq!(staying(&[(20, 900), (15, 999), (10, 900)]), [10]);
    }

    #[test]
    fn neither_a_holiday_nor_a_wrong_clock_expires_a_snapshot() {
        for ages in [[60_200, 60_100, 60_000, 5], [2_000, 100, 5, -2_000_000]] {
            assert_eq!(staying(&ages.map(|age| (age, 100))), ages);
        }
    }

    #[test]
    fn the_last_snapshot_before_a_wipe_never_expires() {
        let staying = |all: &[(i64, u64)]| staying_for(DAY / 2, all);
        assert_eq!(
            staying(&[
                (90_020, 90),
                (90_010, 100),
                (90_005, 40),
                (90_000, 0),
                (5, 3)
            ]),
            [90_010, 90_005, 5]
        );
        assert_eq!(
            staying(&[(90_010, 101), (90_005, 100), (5, 0)]),
            [90_010, 90_005, 5]
        );
        assert_eq!(
            staying(&[(90_010, 1000), (90_005, 0), (90_000, 3), (5, 1)]),
            [90_010, 90_000, 5]
        );
    }
}
