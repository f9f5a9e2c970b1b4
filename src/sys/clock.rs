//! Wall-clock instants, and the coarser clock with which the kernel stamps files.

use std::fmt;
use std::time::Duration;

use minicbor::{Decode, Encode};
use nix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

/// Nanoseconds since 1970.
#[derive(
    Debug,
    Default,
    Clone,
    Copy,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    Encode,
    Decode,
)]
#[cbor(transparent)]
pub struct Timestamp(pub i64);

pub const SECOND: i64 = 1_000_000_000;
/// The most by which a file's ctime can lie before the change that set it.
pub const FILE_CLOCK_LAG: i64 = SECOND / 100;

fn read(clock: ClockId) -> i64 {
    #[cfg(test)]
    if let Some((now, uptime)) = super::simulated::with(|it| (it.now(), it.uptime)) {
        return if clock == ClockId::CLOCK_REALTIME {
            now
        } else {
            uptime
        };
    }
    clock_gettime(clock).map_or(0, |time| time.tv_sec() * SECOND + time.tv_nsec())
}

/// Nanoseconds since boot, suspend included. It never steps.
pub fn uptime() -> i64 {
    read(ClockId::CLOCK_BOOTTIME)
}

/// Returns once any file changed from here on is sure to get a ctime after `instant`.
pub fn wait_for_file_clock(instant: Timestamp) {
    #[cfg(test)]
    if super::simulated::with(|it| it.wait(FILE_CLOCK_LAG / 2)).is_some() {
        return;
    }
    // Bounded, because the wall clock may step back meanwhile.
    for _ in 0..100 {
        if read(ClockId::CLOCK_REALTIME_COARSE) > instant.0 {
            return;
        }
        std::thread::sleep(Duration::from_micros(500));
    }
}

impl Timestamp {
    pub const MAX: Self = Self(i64::MAX);

    pub fn now() -> Self {
        Self(read(ClockId::CLOCK_REALTIME))
    }

    pub fn saturating(nanos: i128) -> Self {
        Self(nanos.clamp(i64::MIN.into(), i64::MAX.into()) as i64)
    }

    pub fn plus(self, nanos: i64) -> Self {
        Self(self.0.saturating_add(nanos))
    }

    pub fn minus(self, span: Duration) -> Self {
        Self::saturating(i128::from(self.0) - span.as_nanos() as i128)
    }

    pub fn zoned(self) -> jiff::ZonedDateTime {
        let instant = jiff::Timestamp::from_nanosecond(self.0.into()).unwrap_or_default();
        instant.to_zoned_datetime(jiff::tz::TimeZone::system())
    }

    /// RFC 3339 with every digit, so that it names the same instant when read back.
    pub fn exact(self) -> String {
        self.zoned()
            .strftime("%Y-%m-%dT%H:%M:%S%.9f%:z")
            .to_string()
    }
}

impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.zoned().strftime("%Y-%m-%d %H:%M:%S%.3f %:z").fmt(f)
    }
}

/// Leaves out suspend, and is several times cheaper than `uptime`.
pub fn seconds_up() -> u32 {
    (read(ClockId::CLOCK_MONOTONIC_COARSE) / SECOND) as u32
}
