//! Keeps the baseline's work out of the way of the user's programs, and within a caller's patience.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use super::error::BaselineError;
use crate::error::Result;
use crate::sys;

/// After each stretch of work in which it had to wait for a core, it rests. A low priority would
/// not do: it counts only among the processes of one session or service.
const STRETCH: Duration = Duration::from_millis(10);
const REST: Duration = Duration::from_millis(10);
/// A rest lasts this many times as long as the work before it.
const REST_FACTOR: u32 = 24;
const LONGEST_REST: Duration = Duration::from_secs(2);

/// What others want of the background thread.
#[derive(Debug, Default)]
pub struct Urgency {
    waiting: AtomicUsize,
    has_ended: AtomicBool,
}

/// While this lives, the background thread does not rest.
pub struct Hurry<'a>(&'a Urgency);

impl Drop for Hurry<'_> {
    fn drop(&mut self) {
        self.0.waiting.fetch_sub(1, SeqCst);
    }
}

impl Urgency {
    pub fn hurry(&self) -> Hurry<'_> {
        self.waiting.fetch_add(1, SeqCst);
        Hurry(self)
    }

    pub fn end(&self) {
        self.has_ended.store(true, SeqCst);
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended.load(SeqCst)
    }
}

pub struct Pace<'a> {
    deadline: Option<Instant>,
    background: Option<&'a Urgency>,
    /// When this stretch began, and how long the thread had run and waited for a core by then.
    stretch: (Instant, [Duration; 2]),
}

impl<'a> Pace<'a> {
    pub fn until(deadline: Option<Instant>) -> Self {
        Self {
            deadline,
            background: None,
            stretch: (Instant::now(), Default::default()),
        }
    }

    pub fn in_background(urgency: &'a Urgency) -> Self {
        Self {
            deadline: None,
            background: Some(urgency),
            stretch: (Instant::now(), sys::thread::times()),
        }
    }

    pub fn is_out_of_time(&self) -> bool {
        self.deadline
            .is_some_and(|deadline| Instant::now() > deadline)
            || self.background.is_some_and(Urgency::has_ended)
    }

    /// Call often, and with no lock of the store's.
    pub fn tick(&mut self) -> Result<()> {
        if self.is_out_of_time() {
            return Err(BaselineError::OutOfTime.into());
        }
        let Some(urgency) = self
            .background
            .filter(|_| self.stretch.0.elapsed() >= STRETCH)
        else {
            return Ok(());
        };
        let (now, before) = (sys::thread::times(), self.stretch.1);
        let [ran, waited] = [0, 1].map(|which| now[which].saturating_sub(before[which]));
        if waited > ran / 2 {
            let until = Instant::now() + (ran * REST_FACTOR).min(LONGEST_REST);
            while Instant::now() < until && urgency.waiting.load(SeqCst) == 0 {
                std::thread::sleep(REST);
            }
        }
        self.stretch = (Instant::now(), sys::thread::times());
        Ok(())
    }
}
