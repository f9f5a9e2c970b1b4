//! The time that a hook has left.

use std::cell::Cell;
use std::time::{Duration, Instant};

pub struct Budget {
    end: Cell<Instant>,
    /// Tells whoever watches this process how long to wait for it from now on.
    announce: fn(Duration),
}

impl Budget {
    pub fn new(length: Duration, announce: fn(Duration)) -> Self {
        Self {
            end: Cell::new(Instant::now() + length),
            announce,
        }
    }

    pub fn end(&self) -> Instant {
        self.end.get()
    }

    fn left(&self) -> Duration {
        self.end().saturating_duration_since(Instant::now())
    }

    /// The instant at which a third of what is left will have gone.
    pub fn third(&self) -> Instant {
        Instant::now() + self.left() / 3
    }

    /// For work that may never return. If it has not by `limit`, the process is ended while there is time to try another way.
    pub fn hurry<T>(&self, limit: Instant, work: impl FnOnce() -> T) -> T {
        (self.announce)(limit.saturating_duration_since(Instant::now()));
        let done = work();
        (self.announce)(self.left());
        done
    }

    /// For work that has a timeout of its own, `longest`, and does not count.
    pub fn pause<T>(&self, longest: Duration, work: impl FnOnce() -> T) -> T {
        let left = self.left();
        (self.announce)(left + longest);
        let done = work();
        self.end.set(Instant::now() + left);
        (self.announce)(left);
        done
    }
}
