//! Decides when to serve a lone caller on the caller's own core.
//!
//! Most of a round trip can be the time it takes to wake the caller's core. That goes away if the two
//! share a core, but the kernel wakes the caller on an idle one. It counts a core as idle if only a
//! `SCHED_IDLE` thread runs there, so the pool keeps one such thread, the *follower*, to pin there.
//!
//! Invariant: the follower starves beside any other thread, so it is relieved at the first look that
//! finds somebody waiting for it, or finds a second caller or a crowded machine.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Instant;

use super::trial::StrategyTrial;
use crate::sys::process;

/// With this many requests between two looks, a caller does little else.
const MANY_REQUESTS: u64 = 3;
/// A caller that computes between its requests is followed through this many looks without one.
const MOST_PAUSE: u32 = 5;
/// After a second caller has turned up, this many looks pass before one is followed again.
const WARY_LOOKS: u32 = 4;
/// After a request has had to wait for a caller that computes, only busy callers are followed for this many.
const STRICT_LOOKS: u32 = 250;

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

/// What the watchdog finds, at short intervals.
#[derive(Debug, Default, Clone, Copy)]
pub struct Look {
    /// How many were served since the last look.
    pub requests: u64,
    pub is_following: bool,
    pub is_crowded: bool,
    /// None was served, though one has come.
    pub request_waits: bool,
}

#[derive(Default)]
pub struct CoreAffinity {
    caller: u32,
    /// For how many looks there has been no request.
    pause: u32,
    /// How many more looks each of these lasts.
    wary: u32,
    strict: u32,
    trial: StrategyTrial,
    /// When the lap began, unless something other than the trial has decided how it is run.
    lap_began: Option<Instant>,
}

impl CoreAffinity {
    /// Returns the core to serve on.
    pub fn look(&mut self, callers: &Callers, look: Look) -> Option<usize> {
        let caller = callers.0.swap(NOBODY, Relaxed);
        self.wary = if caller == SEVERAL || look.is_crowded {
            WARY_LOOKS
        } else {
            self.wary.saturating_sub(1)
        };
        self.strict = self.strict.saturating_sub(1);
        if look.requests == 0 && look.is_following {
            self.pause += 1;
        } else {
            (self.caller, self.pause) = (caller, 0);
        }
        let caller = (self.wary == 0 && self.caller != NOBODY)
            .then(|| process::stat(self.caller))
            .flatten();
        let is_running = caller.as_ref().is_some_and(|caller| caller.state == 'R');
        if look.is_following && look.request_waits && is_running {
            self.strict = STRICT_LOOKS;
        }
        let is_busy = look.requests >= if look.is_following { 1 } else { MANY_REQUESTS };
        let computes = is_running && self.strict == 0 && self.pause <= MOST_PAUSE;
        let core = caller
            .filter(|_| is_busy || computes)
            .map(|caller| caller.core);
        let is_wanted = self.end_lap(core.and(is_busy.then_some(look.requests)));
        core.filter(|_| is_wanted)
    }

    /// Returns whether the trial wants the next lap pinned. Without `requests`, this one does not count.
    fn end_lap(&mut self, requests: Option<u64>) -> bool {
        let began = std::mem::replace(&mut self.lap_began, requests.map(|_| Instant::now()));
        let pace = requests
            .zip(began)
            .map(|(requests, began)| requests as f64 / began.elapsed().as_secs_f64());
        self.trial.lap(pace)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether this thread, which is running, is still followed after each look.
    fn followed(looks: &[(&[u32], Look)]) -> Vec<bool> {
        let (mut affinity, callers) = (CoreAffinity::default(), Callers::default());
        let mut is_following = false;
        let after = |(threads, look): &(&[u32], Look)| {
            let own = crate::sys::cores::thread_id();
            threads.iter().for_each(|thread| callers.note(own + thread));
            is_following = affinity
                .look(
                    &callers,
                    Look {
                        is_following,
                        ..*look
                    },
                )
                .is_some();
            is_following
        };
        looks.iter().map(after).collect()
    }

    fn served(requests: u64) -> Look {
        Look {
            requests,
            ..Look::default()
        }
    }

    #[test]
    fn a_waiting_request_a_crowd_and_a_second_caller_each_end_the_following() {
        for second in [
            (
                &[][..],
                Look {
                    request_waits: true,
                    ..served(0)
                },
            ),
            (
                &[0],
                Look {
                    is_crowded: true,
                    ..served(9)
                },
            ),
            (&[0, 1], served(9)),
        ] {
            assert_eq!(followed(&[(&[0], served(9)), second]), [true, false]);
        }
    }

    #[test]
    fn a_caller_that_computes_is_followed_for_a_while_unless_that_made_somebody_wait() {
        let (one, none) = ((&[0][..], served(1)), (&[][..], served(0)));
        assert_eq!(
            followed(&[one, none, none, none, none, none, none]),
            [true, true, true, true, true, true, false]
        );
        let waits = (
            &[][..],
            Look {
                request_waits: true,
                ..served(0)
            },
        );
        assert_eq!(
            followed(&[one, waits, one, (&[0], served(9)), none]),
            [true, false, false, true, false]
        );
    }
}
