//! Switches for the ways in which the daemon schedules its threads, so that the benchmark can
//! measure each one on and off. `docs/performance.md` says what they do and gain.

#[derive(Debug, Clone, Copy)]
pub struct Scheduling {
    pub poll: bool,
    pub follow: bool,
    pub avoid: bool,
    pub closer: bool,
    pub flush: bool,
}

impl Scheduling {
    /// `OVERLAYD_SCHEDULING` lists those that are on, with commas. Without it, all are.
    pub fn from_environment() -> Self {
        let listed = std::env::var("OVERLAYD_SCHEDULING").unwrap_or_default();
        let is_on = |name| listed.is_empty() || listed.split(',').any(|each| each == name);
        Self {
            poll: is_on("poll"),
            follow: is_on("follow"),
            avoid: is_on("avoid"),
            closer: is_on("closer"),
            flush: is_on("flush"),
        }
    }
}
