//! The thread that serves on a lone caller's core. `affinity` says why, and decides when.

use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering::SeqCst};

use parking_lot::{Condvar, Mutex};

use crate::sys::cores::{self, ThreadDefaults};

const NOWHERE: usize = usize::MAX;

/// The first serving thread to be free when it is wanted becomes the follower for good.
///
/// Its duty begins and ends under the pool's lock.
pub struct Follower {
    usual: ThreadDefaults,
    /// Its id, or 0.
    thread: AtomicU32,
    /// Where it is wanted, or `NOWHERE`.
    core: AtomicUsize,
    /// It is the one that reads.
    is_on_duty: AtomicBool,
    is_parked: AtomicBool,
    called: Condvar,
}

impl Follower {
    /// `None` where threads cannot follow.
    pub fn new() -> Option<Self> {
        let usual = ThreadDefaults::of_this_thread()?;
        cores::start_stand_in().ok()?;
        Some(Self {
            usual,
            thread: 0.into(),
            core: NOWHERE.into(),
            is_on_duty: false.into(),
            is_parked: true.into(),
            called: Condvar::new(),
        })
    }

    pub fn has_thread(&self) -> bool {
        self.thread.load(SeqCst) != 0
    }

    pub fn is_parked(&self) -> bool {
        self.is_parked.load(SeqCst)
    }

    pub fn is_on_duty(&self) -> bool {
        self.is_on_duty.load(SeqCst)
    }

    pub fn core(&self) -> Option<usize> {
        Some(self.core.load(SeqCst)).filter(|&core| core != NOWHERE)
    }

    pub fn move_to(&self, core: Option<usize>) {
        self.core.store(core.unwrap_or(NOWHERE), SeqCst);
        self.pin();
    }

    fn pin(&self) {
        if let thread @ 1.. = self.thread.load(SeqCst) {
            self.usual.pin(thread, self.core());
        }
    }

    /// Keeps the current thread off the follower's present core.
    pub fn avoid(&self) {
        self.usual.avoid(self.core());
    }

    /// Returns true if there was no follower yet, and the current thread must `become_idle`.
    pub fn begin_duty(&self) -> bool {
        self.is_on_duty.store(true, SeqCst);
        self.is_parked.store(false, SeqCst);
        self.called.notify_one();
        self.thread
            .compare_exchange(0, cores::thread_id(), SeqCst, SeqCst)
            .is_ok()
    }

    pub fn become_idle(&self) {
        self.usual.become_idle();
        self.pin();
    }

    /// Returns whether it was on duty.
    pub fn end_duty(&self) -> bool {
        self.is_on_duty.swap(false, SeqCst)
    }

    pub fn await_duty<T>(&self, pool_lock: &Mutex<T>) {
        if !self.is_on_duty() {
            self.called.wait_while(&mut pool_lock.lock(), |_| {
                self.is_parked.store(!self.is_on_duty(), SeqCst);
                self.is_parked()
            });
        }
    }
}
