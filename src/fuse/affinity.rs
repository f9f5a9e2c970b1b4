//! Decides when to serve a lone caller on the caller's own core.
//!
//! Most of a round trip can be the time it takes to wake the caller's core. That goes away if the two
//! share a core, but the kernel wakes the caller on an idle one. It counts a core as idle if only a
//! `SCHED_IDLE` thread runs there, so the pool keeps one such thread, the *follower*, to pin there.
//!
//! Invariant: the follower starves beside any other thread, so it is relieved at the first look that
//! finds it stalled, or finds a second caller or a crowded machine.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Instant;

use super::trial::StrategyTrial;
use crate::sys::process;

/// A caller is worth following if it made this many requests between two looks.
const LEAST_REQUESTS: u64 = 3;
/// After a second caller has turned up, this many looks pass before one is followed again.
const WARY_LOOKS: u32 = 4;

const NOBODY: u32 = 0;
const SEVERAL: u32 = u32::MAX;

/// The thread that has made all requests since the last look.
#[derive(Default)]
pub struct Callers(AtomicU32);

impl Callers {
    /// `caller` is 0 for the kernel's own requests.
    pub fn note(&self, caller: u32) {
        let known = self.0.load(Relaxed);
        if caller != NOBODY && known != caller {
            self.0
                .store(if known == NOBODY { caller } else { SEVERAL }, Relaxed);
        }
    }
}

#[derive(Default)]
pub struct CoreAffinity {
    wary: u32,
    trial: StrategyTrial,
    /// When the lap began, unless something other than the trial has decided how it is run.
    lap_began: Option<Instant>,
}

impl CoreAffinity {
    /// Returns the core to serve on. Call at short intervals, with the number of requests since the last call.
    pub fn look(
        &mut self,
        callers: &Callers,
        requests: u64,
        is_following: bool,
        is_crowded: bool,
    ) -> Option<usize> {
        let caller = callers.0.swap(NOBODY, Relaxed);
        self.wary = if caller == SEVERAL || is_crowded {
            WARY_LOOKS
        } else {
            self.wary.saturating_sub(1)
        };
        let is_busy = requests >= if is_following { 1 } else { LEAST_REQUESTS };
        let may_follow = self.wary == 0 && caller != NOBODY && is_busy;
        let began = std::mem::replace(&mut self.lap_began, may_follow.then(Instant::now));
        let pace = began
            .filter(|_| may_follow)
            .map(|began| requests as f64 / began.elapsed().as_secs_f64());
        let is_wanted = self.trial.lap(pace) && may_follow;
        Some(is_wanted.then(|| process::stat(caller))??.core)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stall_a_crowd_and_a_second_caller_each_end_the_following() {
        let own = crate::sys::cores::thread_id();
        for (threads, requests, is_crowded) in [
            (&[][..], 0, false),
            (&[own], 9, true),
            (&[own, own + 1], 9, false),
        ] {
            let (mut affinity, callers) = (CoreAffinity::default(), Callers::default());
            callers.note(own);
            assert!(affinity.look(&callers, 9, false, false).is_some());
            threads.iter().for_each(|&thread| callers.note(thread));
            assert_eq!(affinity.look(&callers, requests, true, is_crowded), None);
        }
    }
}
