//! Lets a front end say how far a command has come. The work only counts, and shows nothing.

use std::any::Any;
use std::sync::OnceLock;

use parking_lot::Mutex;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Unit {
    Steps,
    Paths,
    Bytes,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Count {
    pub unit: Unit,
    pub done: u64,
    pub all: u64,
}

/// The counts that are under way, the outermost first, each with its number.
static COUNTS: Mutex<Vec<(u64, Count)>> = Mutex::new(Vec::new());

/// One count, until it is dropped.
pub struct Counter(u64);

impl Counter {
    pub fn new(unit: Unit) -> Self {
        let mut counts = COUNTS.lock();
        let number = counts.last().map_or(0, |(last, _)| last + 1);
        let (done, all) = (0, 0);
        counts.push((number, Count { unit, done, all }));
        Self(number)
    }

    pub fn set(&self, done: u64, all: u64) {
        if let Some((_, count)) = COUNTS.lock().iter_mut().find(|it| it.0 == self.0) {
            (count.done, count.all) = (done, all);
        }
    }
}

impl Drop for Counter {
    fn drop(&mut self) {
        COUNTS.lock().retain(|it| it.0 != self.0);
    }
}

/// Counts the items as steps while they are taken.
pub fn steps<T>(
    items: impl IntoIterator<IntoIter: ExactSizeIterator<Item = T>>,
) -> impl Iterator<Item = T> {
    let (items, counter) = (items.into_iter(), Counter::new(Unit::Steps));
    let all = items.len() as u64;
    items.zip(0..).map(move |(item, done)| {
        counter.set(done, all);
        item
    })
}

/// Set by a front end on a terminal. It stays off the screen until the result is dropped.
pub static LEAVE_SCREEN: OnceLock<fn() -> Box<dyn Any>> = OnceLock::new();

/// For `work` that waits for another program, which may use the terminal.
pub fn hidden<T>(work: impl FnOnce() -> T) -> T {
    let _left = LEAVE_SCREEN.get().map(|leave| leave());
    work()
}

/// The outermost count that has something left.
pub fn current() -> Option<Count> {
    let counts = COUNTS.lock();
    counts.iter().map(|it| it.1).find(|it| it.done < it.all)
}
